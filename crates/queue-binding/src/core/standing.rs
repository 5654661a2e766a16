//! What keeps pods waiting that no allocator need be asked about.

use berth_model::{BindingKey, Cause, HashMap, QueueSpec, Reason, counted, limits};

use super::backlog::Gang;

#[derive(Default)]
pub struct Queues(pub HashMap<String, QueueSpec>);

impl Queues {
    /// Why pods of `namespace` cannot start in `queue`.
    pub fn bar(&self, queue: &str, namespace: &str) -> Option<Reason> {
        let Some(spec) = self.0.get(queue) else {
            return Some(Reason::new(
                Cause::QueueNotFound,
                format!("queue \"{queue}\" does not exist"),
            ));
        };
        if spec.closed {
            return Some(Reason::new(Cause::QueueClosed, format!("queue \"{queue}\" is closed")));
        }
        if !spec.allows(namespace) {
            let (count, first) = (
                counted(spec.namespaces.len(), "namespace"),
                &spec.namespaces[..spec.namespaces.len().min(5)],
            );
            let message = format!(
                "queue \"{queue}\" is open to {count} ({}), and not to namespace \"{namespace}\"",
                first.join(", ")
            );
            return Some(Reason::new(Cause::QueueNotAllowed, message));
        }
        let ancestors =
            std::iter::successors(spec.parent.as_ref(), |name| self.0.get(*name)?.parent.as_ref());
        let mut ancestors = ancestors.take(limits::NESTING);
        let limited =
            ancestors.find(|name| self.0.get(*name).is_some_and(|spec| !spec.limit.is_empty()))?;
        let message = format!(
            "queue \"{queue}\" is under queue \"{limited}\", which has a limit; Berth does not support \
             limits on parent queues yet and will not ignore one"
        );
        Some(Reason::new(Cause::UnsupportedConstraint, message))
    }

    pub fn priority_caps(&self) -> HashMap<String, i32> {
        self.0.iter().filter_map(|(name, spec)| Some((name.clone(), spec.max_priority?))).collect()
    }

    /// Why no member of a gang can start.
    pub fn bar_gang(&self, key: &BindingKey, gang: &Gang) -> Option<Reason> {
        let Some(binding) = &gang.binding else {
            return Some(Reason::new(
                Cause::BindingNotFound,
                format!("QueueBinding {key} does not exist"),
            ));
        };
        if let Some(label) = &binding.spec.required_topology {
            let message = format!(
                "QueueBinding {key} requires the topology {label}, which Berth does not support yet and will not ignore"
            );
            return Some(Reason::new(Cause::UnsupportedConstraint, message));
        }
        self.bar(&binding.spec.queue, &key.namespace)
    }
}

/// `blocked` is why some member that has been submitted cannot be counted.
pub fn incomplete(key: &BindingKey, gang: &Gang, ready: usize, blocked: Option<&Reason>) -> Reason {
    let (have, minimum) = (gang.started() + ready, gang.started() + gang.need());
    let others = blocked
        .map(|reason| format!("; another member cannot start: {}", reason.message))
        .unwrap_or_default();
    Reason::new(
        Cause::GangIncomplete,
        format!("gang {key} has {have} of the {minimum} members that must start together{others}"),
    )
}
