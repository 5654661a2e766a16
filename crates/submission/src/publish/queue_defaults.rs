//! Queues' defaults for new pods, and keeping work from slipping past a queue's greatest time.

use berth_ledger::Result;
use berth_model::error::FieldError;
use berth_model::is_default;
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::BindingKey;

use super::publisher::Publisher;

impl Publisher<'_> {
    fn has_pod_defaults(&self) -> bool {
        self.catalog.queues.values().any(|queue| !is_default(&queue.pods))
    }

    /// For each object, the queue of its pods: that of their binding, if it exists.
    async fn queues_of(&mut self, objects: &[&Object]) -> Result<Vec<String>> {
        let named = objects
            .iter()
            .filter_map(|object| Some((object.key.namespace.as_str(), object.pod()?.0.binding()?)));
        let bindings = self.tx.objects(Kind::QueueBinding, &Vec::from_iter(named)).await?;
        let queue_of = |object: &Object| {
            let (pod, _) = object.pod()?;
            let binding = pod.binding().and_then(|name| bindings.get(&object.key.namespace, name));
            Some(
                binding.and_then(|row| row.queue.clone()).unwrap_or_else(|| pod.queue().to_owned()),
            )
        };
        Ok(objects.iter().map(|object| queue_of(object).unwrap_or_default()).collect())
    }

    pub async fn apply_queue_defaults(&mut self, objects: &mut [Object]) -> Result<()> {
        let has_flavors = self.catalog.queues.values().any(|queue| !queue.flavors.is_empty());
        if !has_flavors && !self.has_pod_defaults() {
            return Ok(());
        }
        let queues = self.queues_of(&Vec::from_iter(&*objects)).await?;
        for (object, queue) in objects.iter_mut().zip(queues) {
            berth_manifest::apply_queue_defaults(
                object,
                &queue,
                self.catalog.pod_defaults(&queue),
            )?;
            if let Some(pod) = object.pod_mut() {
                self.catalog.apply_flavors(&queue, pod);
            }
        }
        Ok(())
    }

    fn check_no_max_time(&self, object: &Object, queue: &str) -> Result<()> {
        if self.origin.caller.is_administrator()
            || self.catalog.pod_defaults(queue).max_time.is_none()
        {
            return Ok(());
        }
        let cause =
            format!("moves pods to queue \"{queue}\", which has a maxTime; submit them there anew");
        Err(FieldError::forbidden("", cause).in_object(object.index, &object.key).into())
    }

    /// For a pod or a Job whose queue or binding is being changed. Its time limit was set when it
    /// was submitted, and stays.
    pub async fn check_move(&mut self, object: &Object) -> Result<()> {
        if !self.has_pod_defaults() {
            return Ok(());
        }
        let queue = self.queues_of(&[object]).await?.remove(0);
        self.check_no_max_time(object, &queue)
    }

    /// A binding that is new, or that changes its queue, moves the pods that name it.
    pub async fn check_binding_move(&mut self, object: &Object) -> Result<()> {
        let Spec::Binding(binding) = &object.spec else { return Ok(()) };
        let Err(refusal) = self.check_no_max_time(object, &binding.queue) else { return Ok(()) };
        let key = BindingKey::new(&object.key.namespace, &object.key.name);
        let stored = self.tx.object(Kind::QueueBinding, &key.namespace, &key.name).await?;
        let keeps_queue = stored.is_some_and(|row| row.queue.as_ref() == Some(&binding.queue));
        if keeps_queue || self.tx.count_members(&[key]).await? == [0] {
            Ok(())
        } else {
            Err(refusal)
        }
    }
}
