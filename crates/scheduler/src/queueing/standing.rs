//! The queues, and what keeps pods waiting that no allocator need be asked about.

use std::collections::BTreeMap;

use berth_fairness::Tree;
use berth_model::amounts::Amounts;
use berth_model::changes::{Changes, QueueState};
use berth_model::pod::PodUid;
use berth_model::queue::{BindingKey, QueueBlocker, QueueMode, QueueSpec};
use berth_model::reason::{Cause, Reason, counted};
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::HashMap;

use super::backlog::Gang;

#[derive(Default)]
pub struct Queues {
    pub states: BTreeMap<String, QueueState>,
    /// Charged each queue's book, and the holds that pods were evicted for.
    pub tree: Tree,
    pub nodes: usize,
    preemptions: BTreeMap<PodUid, (std::sync::Arc<str>, Amounts)>,
    /// No pod that could be evicted runs in the queue below this priority.
    lowest_priorities: HashMap<String, i32>,
}

impl Queues {
    /// Whether any queue has come, gone or been set otherwise.
    pub fn take_in(&mut self, changes: &Changes) -> bool {
        let mut is_restated = !changes.removed_queues.is_empty();
        for name in &changes.removed_queues {
            self.states.remove(name);
            self.lowest_priorities.remove(name);
        }
        for queue in &changes.queues {
            match self.states.insert(queue.name.clone(), queue.clone()) {
                Some(old) if old.has_same_settings(queue) => {
                    self.charge(&queue.name, &old.used, -1);
                    self.charge(&queue.name, &queue.used, 1);
                }
                _ => is_restated = true,
            }
        }
        self.nodes = changes.capacity.as_ref().map_or(self.nodes, |capacity| capacity.nodes);
        if is_restated || changes.capacity.is_some() {
            let capacity =
                changes.capacity.as_ref().map_or(self.tree.capacity(), |own| &own.amounts);
            let mut tree = Tree::new(self.states.values(), capacity.clone());
            let books = self.states.values().map(|queue| (&*queue.name, &queue.used));
            for (queue, used) in
                books.chain(self.preemptions.values().map(|(queue, ask)| (&**queue, ask)))
            {
                tree.charge(tree.seat_of_claim(queue), used, false, 1);
            }
            self.tree = tree;
        }
        is_restated
    }

    fn charge(&mut self, queue: &str, amounts: &Amounts, sign: i128) {
        self.tree.charge(self.tree.seat_of_claim(queue), amounts, false, sign);
    }

    pub fn count_hold(&mut self, hold: &Reservation, sign: i128) {
        if hold.is_preemption {
            let mut ask = Amounts::default();
            hold.placements().for_each(|placement| ask.add_all(&placement.charge(), 1));
            self.charge(&hold.queue, &ask, sign);
            match sign {
                1 => self.preemptions.insert(hold.id(), (hold.queue.clone(), ask)),
                _ => self.preemptions.remove(&hold.id()),
            };
        }
    }

    /// A pod of this priority has started.
    pub fn note_priority(&mut self, queue: &str, priority: i32) {
        if let Some(lowest) = self.lowest_priorities.get_mut(queue) {
            *lowest = priority.min(*lowest);
        }
    }

    /// An allocator has seen whether anything runs in the queue below `priority`.
    pub fn note_outranking(&mut self, queue: &str, priority: i32, has_lower_priority_pods: bool) {
        let lowest = self.lowest_priorities.entry(queue.to_owned()).or_insert(priority);
        *lowest = if has_lower_priority_pods {
            (*lowest).min(priority.saturating_sub(1))
        } else {
            priority.max(*lowest)
        };
    }

    pub fn has_lower_priority_pods(&self, queue: &str, priority: i32) -> bool {
        self.lowest_priorities.get(queue).is_some_and(|lowest| *lowest < priority)
    }

    pub fn mode(&self, queue: &str) -> QueueMode {
        self.tree.mode(self.tree.seat_of_claim(queue)).0
    }

    pub fn reserve_after(&self, queue: &str) -> Millis {
        self.tree.reserve_after(self.tree.seat_of_claim(queue))
    }

    /// Why pods of `namespace` cannot start in `queue`.
    pub fn bar(&self, queue: &str, namespace: &str) -> Option<Reason> {
        let spec = self.states.get(queue).map(|state| &state.spec);
        let (mode, set_by) = self.tree.mode(self.tree.seat_of_claim(queue));
        let bar = QueueBlocker::on_start(spec, mode, namespace)?;
        let message = match (bar, spec) {
            (QueueBlocker::NotOpenTo(_), Some(QueueSpec { namespaces, .. })) => format!(
                "queue \"{queue}\" {bar}, only to {} ({})",
                counted(namespaces.len(), "namespace"),
                namespaces[..namespaces.len().min(5)].join(", ")
            ),
            (QueueBlocker::Paused | QueueBlocker::Draining, _) if set_by != queue => {
                format!("queue \"{set_by}\", above queue \"{queue}\", {bar}")
            }
            _ => format!("queue \"{queue}\" {bar}"),
        };
        Some(Reason::new(bar.cause(), message))
    }

    pub fn priority_caps(&self) -> HashMap<String, i32> {
        let cap =
            |name: &String| Some((name.clone(), self.tree.max_priority(self.tree.seat(name)?)?));
        self.states.keys().filter_map(cap).collect()
    }

    /// Why no member of a gang can start.
    pub fn bar_gang(&self, key: &BindingKey, gang: &Gang) -> Option<Reason> {
        let Some(binding) = &gang.binding else {
            return Some(Reason::new(
                Cause::BindingNotFound,
                format!("QueueBinding {key} does not exist"),
            ));
        };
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
