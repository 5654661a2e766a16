//! The queues and priority classes that other objects refer to, and checks of the references.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::amounts::format_amount;
use crate::error::{FieldError, Refusal};
use crate::flavor::apply_flavors;
use crate::idle::IdlePolicy;
use crate::object::{Kind, Object, Spec};
use crate::pod::PodDraft;
use crate::queue::{BindingSpec, LocalQueue, PodDefaults, QueueBlocker, QueueSpec};
use crate::{limits, names};

pub use crate::priority_class::PriorityClass;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub queues: BTreeMap<String, QueueSpec>,
    pub classes: BTreeMap<String, PriorityClass>,
}

impl Default for Catalog {
    /// What every cluster starts with.
    fn default() -> Self {
        let class = |name: &str, value| {
            (name.into(), PriorityClass { value, global_default: false, never_preempts: false })
        };
        Self {
            queues: [(names::DEFAULT_QUEUE.into(), QueueSpec::default())].into(),
            classes: [
                class("system-cluster-critical", 2_000_000_000),
                class("system-node-critical", 2_000_001_000),
            ]
            .into(),
        }
    }
}

impl Catalog {
    /// Adds the queues and classes among `objects`, which may refer to each other in any order.
    pub fn extend(&mut self, objects: &[Object]) -> Result<(), Refusal> {
        for object in objects {
            let name = &object.key.name;
            match &object.spec {
                Spec::Queue(queue) => {
                    self.queues.insert(name.clone(), queue.clone());
                }
                Spec::PriorityClass(class) => {
                    let old = self.classes.insert(name.clone(), *class);
                    if let Some(old) = old.filter(|old| old.value != class.value) {
                        let cause =
                            format!("is {} and cannot change; delete the class first", old.value);
                        return Err(
                            FieldError::new("value", cause).in_object(object.index, &object.key)
                        );
                    }
                }
                _ => {}
            }
        }
        for object in objects {
            let checked = match &object.spec {
                Spec::Queue(_) => self
                    .check_ancestry(&object.key.name)
                    .and_then(|()| self.check_local_queues(&object.key.name)),
                Spec::PriorityClass(class) if class.global_default => {
                    self.check_sole_default(&object.key.name)
                }
                _ => Ok(()),
            };
            checked.map_err(|error| error.in_object(object.index, &object.key))?;
        }
        self.check_guarantees(objects)
    }

    /// `queue`, and then the queues above it.
    pub fn ancestry<'a>(&'a self, queue: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::successors(Some(queue), |name| self.queues.get(*name)?.parent.as_deref())
    }

    /// `queue` and its descendants.
    pub fn subtree<'a>(&'a self, queue: &'a str) -> impl Iterator<Item = &'a str> {
        let names = self.queues.keys().map(String::as_str);
        names.filter(move |name| self.ancestry(name).any(|ancestor| ancestor == queue))
    }

    /// A queue's guarantee, or else its limit, must cover the sum of its descendants' guarantees.
    fn check_guarantees(&self, objects: &[Object]) -> Result<(), Refusal> {
        let mut guaranteed_below: BTreeMap<(&str, &str), i128> = BTreeMap::new();
        for (name, spec) in &self.queues {
            for (resource, amount) in spec.guaranteed.iter() {
                for ancestor in self.ancestry(name).skip(1) {
                    *guaranteed_below.entry((ancestor, resource)).or_default() += amount;
                    if self.queues[ancestor].guaranteed.named(resource).is_some() {
                        break;
                    }
                }
            }
        }
        for ((parent, resource), sum) in guaranteed_below {
            let spec = &self.queues[parent];
            let (field, most) = match spec.guaranteed.named(resource) {
                Some(guarantee) => ("guarantee", Some(guarantee)),
                None => ("limit", spec.limit.named(resource)),
            };
            let Some(most) = most.filter(|most| *most < sum) else { continue };
            let is_to_blame = |object: &&Object| {
                object.key.kind == Kind::Queue
                    && self.ancestry(&object.key.name).any(|name| name == parent)
            };
            if let Some(object) = objects.iter().rfind(is_to_blame) {
                let sum = format_amount(resource, sum);
                let most = format_amount(resource, most);
                let cause = format!(
                    "the queues under \"{parent}\" are guaranteed {sum} {resource} in all, which is more than its {field} of {most}"
                );
                return Err(
                    FieldError::new("spec.guaranteed", cause).in_object(object.index, &object.key)
                );
            }
        }
        Ok(())
    }

    /// Copies `never_preempts` from the PriorityClass into a pod, a Job or a binding.
    pub fn apply_preemption_policy(&self, object: &mut Object) {
        let forbids =
            |class: Option<&PriorityClass>| class.is_some_and(|class| class.never_preempts);
        if let Spec::Binding(binding) = &mut object.spec {
            binding.never_preempts =
                forbids(binding.priority_class.as_ref().and_then(|name| self.classes.get(name)));
        }
        if let Some(pod) = object.pod_mut() {
            self.apply_class(pod);
        }
    }

    /// Gives a pod the part in evictions that follows from its priority.
    pub fn apply_class(&self, pod: &mut PodDraft) {
        if pod
            .non_preemptible_from
            .is_some_and(|from| self.pod_priority(pod).is_ok_and(|priority| priority >= from))
        {
            Arc::make_mut(&mut pod.shape).preemption.non_preemptible = true;
        }
        let class = match (&pod.priority_class, pod.priority) {
            (Some(name), _) => self.classes.get(name),
            (None, None) => self.classes.values().find(|class| class.global_default),
            (None, Some(_)) => None,
        };
        if class.is_some_and(|class| class.never_preempts) {
            Arc::make_mut(&mut pod.shape).preemption.never_preempts = true;
        }
    }

    fn check_ancestry(&self, queue: &str) -> Result<(), FieldError> {
        let mut chain = vec![queue];
        let mut parent = self.queues[queue].parent.as_deref();
        while let Some(name) = parent {
            let spec = self.queues.get(name).ok_or_else(|| no_such_queue("spec.parent", name))?;
            let is_cycle = chain.contains(&name);
            chain.push(name);
            if is_cycle || chain.len() > limits::NESTING {
                let problem = if is_cycle { "makes a cycle" } else { "nests queues too deeply" };
                return Err(FieldError::new(
                    "spec.parent",
                    format!("{problem}: {}", chain.join(" -> ")),
                ));
            }
            parent = spec.parent.as_deref();
        }
        Ok(())
    }

    fn check_local_queues(&self, queue: &str) -> Result<(), FieldError> {
        let listed = &self.queues[queue].local_queues;
        if listed.is_empty() {
            return Ok(());
        }
        for (other, spec) in self.queues.iter().filter(|(other, _)| *other != queue) {
            if let Some(LocalQueue { namespace, name }) =
                listed.intersection(&spec.local_queues).next()
            {
                let cause = format!("{namespace}/{name} is a name of queue \"{other}\" already");
                return Err(FieldError::new("spec.localQueues", cause));
            }
        }
        Ok(())
    }

    /// The queue that has `name` among its local queues in `namespace`.
    pub fn queue_behind(&self, namespace: &str, name: &str) -> Option<&str> {
        let mut queues =
            self.queues.iter().filter(|(_, spec)| !spec.local_queues.is_empty()).peekable();
        queues.peek()?;
        let local = LocalQueue { namespace: namespace.to_owned(), name: name.to_owned() };
        queues.find(|(_, spec)| spec.local_queues.contains(&local)).map(|(queue, _)| queue.as_str())
    }

    /// Replaces the name of a local queue, in a pod, a Job or a binding, with that of its queue.
    pub fn resolve_local_queue(&self, object: &mut Object) {
        let namespace = object.key.namespace.clone();
        let binding = match &mut object.spec {
            Spec::Binding(binding) => Some(binding),
            Spec::Job(job) => job.binding.as_mut().map(|binding| &mut binding.spec),
            _ => None,
        };
        if let Some(binding) = binding
            && let Some(queue) = self.queue_behind(&namespace, &binding.queue)
        {
            binding.queue = queue.to_owned();
        }
        if let Some(pod) = object.pod_mut()
            && let Some(queue) = self.queue_behind(&namespace, pod.queue())
        {
            pod.queue = Some(queue.to_owned());
        }
    }

    /// `queue` is the pod's, or its binding's. A pod that has a node is left as it is.
    pub fn apply_flavors(&self, queue: &str, pod: &mut PodDraft) {
        if let Some(spec) = self.queues.get(queue).filter(|_| pod.node.is_none()) {
            apply_flavors(&spec.flavors, &mut pod.shape);
        }
    }

    fn check_sole_default(&self, name: &str) -> Result<(), FieldError> {
        match self.classes.iter().find(|(other, class)| class.global_default && *other != name) {
            Some((other, _)) => {
                Err(FieldError::new("globalDefault", format!("\"{other}\" is the default already")))
            }
            None => Ok(()),
        }
    }

    fn class_value(&self, name: &str) -> Result<i32, FieldError> {
        let missing = || {
            FieldError::new(
                "spec.priorityClassName",
                format!("no PriorityClass is named \"{name}\""),
            )
        };
        self.classes.get(name).map(|class| class.value).ok_or_else(missing)
    }

    pub fn default_priority(&self) -> i32 {
        self.classes.values().find(|class| class.global_default).map_or(0, |class| class.value)
    }

    /// The highest priority that a pod gets by default, or by a class that is not a system class.
    pub fn highest_offered_priority(&self) -> i32 {
        let values = self.classes.values().map(|class| class.value);
        let offered = values.filter(|value| *value <= limits::USER_PRIORITY_MAX);
        offered.fold(self.default_priority(), i32::max)
    }

    /// The lowest `maxPriority` of `queue` and its ancestors.
    pub fn max_priority(&self, queue: &str) -> Option<i32> {
        self.ancestry(queue).filter_map(|name| self.queues.get(name)?.max_priority).min()
    }

    /// Each default is that of the nearest queue that has it. The greatest time is the lowest of all.
    pub fn pod_defaults(&self, queue: &str) -> PodDefaults {
        let specs = self.ancestry(queue).filter_map(|name| self.queues.get(name));
        specs.fold(PodDefaults::default(), |near, far| PodDefaults {
            time: near.time.or(far.pods.time),
            max_time: near.max_time.into_iter().chain(far.pods.max_time).min(),
            cpu_milli_per_gpu: near.cpu_milli_per_gpu.or(far.pods.cpu_milli_per_gpu),
            memory_bytes_per_gpu: near.memory_bytes_per_gpu.or(far.pods.memory_bytes_per_gpu),
        })
    }

    pub fn idle_policy(&self, queue: &str) -> IdlePolicy {
        self.ancestry(queue).find_map(|name| self.queues.get(name)?.idle).unwrap_or_default()
    }

    /// The half-life of `queue`'s past usage, which its parent sets. `None` if it is not counted.
    pub fn usage_half_life(&self, queue: &str, of_top_level: Option<Duration>) -> Option<Duration> {
        match &self.queues.get(queue)?.parent {
            Some(parent) => self.queues.get(parent)?.usage_half_life,
            None => of_top_level,
        }
    }

    pub fn pod_priority(&self, pod: &PodDraft) -> Result<i32, FieldError> {
        let Some(class) = &pod.priority_class else {
            return Ok(pod.priority.unwrap_or_else(|| self.default_priority()));
        };
        match (self.class_value(class), pod.priority) {
            (Ok(value), Some(written)) if value != written => {
                let cause = format!("is {written}, but PriorityClass \"{class}\" is {value}");
                Err(FieldError::new("spec.priority", cause))
            }
            // A pod copied from a cluster carries its class's value, but not the class.
            (Err(_), Some(written)) => Ok(written),
            (value, _) => value,
        }
    }

    /// Checks a binding's references, and returns the value of its PriorityClass, if any.
    pub fn binding_priority(&self, binding: &BindingSpec) -> Result<Option<i32>, FieldError> {
        self.require_queue("spec.queue", &binding.queue)?;
        let value =
            |class| self.class_value(class).or_else(|error| binding.built_in_priority.ok_or(error));
        binding.priority_class.as_deref().map(value).transpose()
    }

    pub fn check_job_binding(&self, binding: &BindingSpec) -> Result<(), FieldError> {
        self.require_queue(&queue_label_field(), &binding.queue)
    }

    fn require_queue(&self, field: &str, queue: &str) -> Result<(), FieldError> {
        self.queues.get(queue).map(drop).ok_or_else(|| no_such_queue(field, queue))
    }

    /// Why pods of `namespace` cannot start in `queue`, however much capacity is free.
    pub fn blocker(&self, namespace: &str, queue: &str) -> Option<String> {
        let blocker = QueueBlocker::on_entry(self.queues.get(queue), namespace)?;
        Some(format!("queue \"{queue}\" {blocker}"))
    }

    /// A warning if the pod's queue will block the pod or cap its priority. The pod is accepted all
    /// the same, since the queue may change.
    pub fn warning_for(&self, namespace: &str, pod: &PodDraft) -> Option<FieldError> {
        if pod.node.is_some() || pod.outcome.is_some() {
            return None;
        }
        let queue = pod.queue();
        if let Some(blocker) = self.blocker(namespace, queue).filter(|_| pod.binding().is_none()) {
            return Some(FieldError::new(
                queue_label_field(),
                format!("{blocker}; the pod will wait"),
            ));
        }
        let cap = self.queues.get(queue)?.max_priority?;
        let priority = self.pod_priority(pod).ok()?;
        let cause = || format!("is {priority}, but queue \"{queue}\" caps it at {cap}");
        (priority > cap).then(|| FieldError::new("spec.priority", cause()))
    }
}

pub fn queue_label_field() -> String {
    format!("metadata.labels[{}]", names::QUEUE_LABEL)
}

fn no_such_queue(field: &str, queue: &str) -> FieldError {
    FieldError::new(field, format!("queue \"{queue}\" does not exist"))
}
