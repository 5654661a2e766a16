//! Keeps a user to the queues, priorities and work that are theirs, and their processes to their account.

use std::sync::Arc;

use berth_ledger::Result;
use berth_model::accounts::RunsAs;
use berth_model::catalog::queue_label_field;
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::object::{Kind, Object, Spec};
use berth_model::pod::PodDraft;

use super::publisher::Publisher;

impl Publisher<'_> {
    /// Writes into a pod or Job whose it is, and whom its plain processes run as.
    pub fn set_submitter(&self, object: &mut Object) {
        let Some(pod) = object.pod_mut() else { return };
        let shape = Arc::make_mut(&mut pod.shape);
        shape.set_submitter(Some(self.origin.caller.name.as_str().into()));
        if pod.has_processes
            && let Some(runs_as) = RunsAs::of(&self.origin.caller)
        {
            shape.set_runs_as(Some(runs_as));
        }
    }

    /// Work runs as its submitter, so no other user may edit it.
    pub fn check_submitter(&self, object: &Object, submitter: Option<&str>) -> Result<()> {
        let caller = &self.origin.caller;
        if caller.is_administrator() || submitter == Some(&caller.name) {
            return Ok(());
        }
        let noun = if object.key.kind == Kind::Job { "Job" } else { "pod" };
        let cause = format!(
            "is taken by a {noun} that another token submitted, and only that token may change it"
        );
        Err(FieldError::forbidden("metadata.name", cause)
            .in_object(object.index, &object.key)
            .into())
    }

    /// A binding that is applied by itself overrides its pods' queue, and can be moved to another.
    fn granted_priority(&self, object: &Object, pod: &PodDraft, wanted: i32) -> Result<i32> {
        let queue = if let Spec::Job(job) = &object.spec
            && let Some(binding) = &job.binding
        {
            Some(binding.spec.queue.as_str())
        } else if pod.binding().is_none() {
            Some(pod.queue())
        } else {
            None
        };
        let granted = self.origin.caller.granted_priority(&self.catalog, queue, wanted);
        Ok(granted.map_err(|error| object.pod_error(error))?)
    }

    /// Work that is edited must not take one queue's priority along to another.
    pub fn check_kept_priority(&self, object: &Object, pod: &PodDraft, kept: i32) -> Result<()> {
        if self.granted_priority(object, pod, kept)? == kept {
            return Ok(());
        }
        let cause = "is more than it would get in this queue; delete it first";
        Err(object.pod_error(FieldError::forbidden("spec.priority", cause)).into())
    }

    /// The priority of a new pod or Job. Warns of whatever the pod will not get.
    pub fn admit_priority(&mut self, object: &Object, pod: &PodDraft) -> Result<i32> {
        let wanted = self.catalog.pod_priority(pod).map_err(|error| object.pod_error(error))?;
        let granted = self.granted_priority(object, pod, wanted)?;
        if let Some(warning) = self.catalog.warning_for(&object.key.namespace, pod) {
            self.warn(object.pod_error(warning));
        } else if granted < wanted {
            let cause = format!(
                "is {wanted}, and counts as {granted}, the most that a PriorityClass or the queue's maxPriority offers"
            );
            self.warn(object.pod_error(FieldError::new("spec.priority", cause)));
        }
        Ok(granted)
    }

    /// For bindings, pods and Jobs. A pod's queue is that of its binding, if it names one.
    pub async fn check_queues(&mut self, objects: &[Object]) -> Result<()> {
        let caller = &self.origin.caller;
        if caller.is_administrator() {
            return Ok(());
        }
        let named = objects
            .iter()
            .filter_map(|object| Some((object.key.namespace.as_str(), object.pod()?.0.binding()?)));
        let bindings = self.tx.objects(Kind::QueueBinding, &Vec::from_iter(named)).await?;
        for object in objects {
            let namespace = &object.key.namespace;
            let check = |field: String, queue: &str| {
                let checked = caller.check_queue(&self.catalog, namespace, queue);
                checked.map_err(|cause| {
                    FieldError::forbidden(field, cause).in_object(object.index, &object.key)
                })
            };
            if let Spec::Binding(binding) = &object.spec {
                check("spec.queue".into(), &binding.queue)?;
            }
            if let Spec::Job(job) = &object.spec
                && let Some(binding) = &job.binding
            {
                check(queue_label_field(), &binding.spec.queue)?;
            }
            let Some((pod, _)) = object.pod() else { continue };
            let Some(binding) = pod.binding() else {
                check(queue_label_field(), pod.queue())?;
                continue;
            };
            // With no such binding, the pod waits until someone who may use a queue makes it.
            if let Some(queue) =
                bindings.get(namespace, binding).and_then(|row| row.queue.as_deref())
            {
                check(format!("metadata.labels[{}]", names::BINDING_LABEL), queue)?;
            }
        }
        Ok(())
    }
}
