//! Holds a user to the queues and priorities that are theirs, and their processes to their account.

use std::sync::Arc;

use berth_model::accounts::RunsAs;
use berth_model::catalog::queue_label_field;
use berth_model::error::FieldError;
use berth_model::object::{Kind, Object, Spec};
use berth_model::pod::PodDraft;

use super::Publisher;
use crate::Result;

impl Publisher<'_> {
    /// Writes into each pod and Job that has plain processes whom they run as.
    pub(super) fn set_runs_as(&self, objects: &mut [Object]) {
        let Some(runs_as) = RunsAs::of(&self.origin.caller) else { return };
        for pod in objects.iter_mut().filter_map(Object::pod_mut).filter(|pod| pod.has_processes) {
            Arc::make_mut(&mut pod.shape).set_runs_as(Some(runs_as.clone()));
        }
    }

    /// A binding that is applied by itself overrides its pods' queue, and can be moved to another.
    fn granted_priority(&self, object: &Object, pod: &PodDraft, wanted: i32) -> Result<i32> {
        let queue = match &object.spec {
            Spec::Job(job) if job.binding.is_some() => {
                job.binding.as_ref().map(|made| made.spec.queue.as_str())
            }
            _ => pod.binding().is_none().then(|| pod.queue()),
        };
        let granted = self.origin.caller.granted_priority(&self.catalog, queue, wanted);
        Ok(granted.map_err(|fault| object.pod_error(fault))?)
    }

    /// For work that is edited. It must not take one queue's priority along to another.
    pub(super) fn check_kept_priority(
        &self,
        object: &Object,
        pod: &PodDraft,
        kept: i32,
    ) -> Result<()> {
        if self.granted_priority(object, pod, kept)? == kept {
            return Ok(());
        }
        let cause = "is more than it would get in this queue; delete it first";
        Err(object.pod_error(FieldError::forbidden("spec.priority", cause)).into())
    }

    /// The priority of a new pod or Job. It warns of whatever the pod will not get.
    pub(super) fn admit_priority(&mut self, object: &Object, pod: &PodDraft) -> Result<i32> {
        let wanted = self.catalog.pod_priority(pod).map_err(|fault| object.pod_error(fault))?;
        let granted = self.granted_priority(object, pod, wanted)?;
        let lowered = (granted < wanted).then(|| {
            let cause = format!(
                "is {wanted}, and counts as {granted}, the most that a PriorityClass or the queue's maxPriority offers"
            );
            FieldError::new("spec.priority", cause)
        });
        if let Some(doubt) = self.catalog.warning_for(&object.key.namespace, pod).or(lowered) {
            self.warn(object.pod_error(doubt));
        }
        Ok(granted)
    }

    /// For bindings, pods and Jobs. A pod's queue is that of its binding, if it names one that exists.
    pub(super) async fn check_queues(&mut self, objects: &[Object]) -> Result<()> {
        let caller = &self.origin.caller;
        if caller.is_administrator() {
            return Ok(());
        }
        let named = objects
            .iter()
            .filter_map(|object| Some((object.key.namespace.as_str(), object.pod()?.0.binding()?)));
        let bindings = self.write.existing(Kind::QueueBinding, &named.collect::<Vec<_>>()).await?;
        for object in objects {
            let namespace = &object.key.namespace;
            let check = |field: String, queue: &str| {
                let checked = caller.check_queue(&self.catalog, namespace, queue);
                checked
                    .map_err(|cause| FieldError::forbidden(field, cause).of(object.index, &object.key))
            };
            match &object.spec {
                Spec::Binding(binding) => check("spec.queue".into(), &binding.queue)?,
                Spec::Job(job) => job
                    .binding
                    .iter()
                    .try_for_each(|own| check(queue_label_field(), &own.spec.queue))?,
                _ => {}
            }
            let Some((pod, _)) = object.pod() else { continue };
            match pod
                .binding()
                .map(|name| bindings.get(namespace, name).and_then(|row| row.queue.as_deref()))
            {
                None => check(queue_label_field(), pod.queue())?,
                Some(Some(queue)) => {
                    check(format!("metadata.labels[{}]", berth_model::names::BINDING_LABEL), queue)?
                }
                // It waits until someone who may use a queue makes the binding.
                Some(None) => {}
            }
        }
        Ok(())
    }
}
