//! Holds a user to the queues that are theirs.

use berth_model::{Fault, Kind, Object, Spec, queue_label_field};

use super::Publisher;
use crate::Result;

impl Publisher<'_> {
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
                    .map_err(|cause| Fault::forbidden(field, cause).of(object.index, &object.key))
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
