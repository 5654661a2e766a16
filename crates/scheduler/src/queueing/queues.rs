//! The queues, and the reasons to wait that need no allocator.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_fairness::QueueTree;
use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::changes::{Changes, QueueState};
use berth_model::pod::Lane;
use berth_model::queue::{BindingKey, QueueBlocker, QueueMode, QueueOrder, QueueSpec};
use berth_model::reason::{Cause, Reason, counted};
use berth_model::reservation::{Reservation, ReservationId};

use super::backlog::Gang;

#[derive(Default)]
pub struct Queues {
    pub states: BTreeMap<String, QueueState>,
    /// The tree is charged each queue's usage, and the reservations that pods were evicted for.
    pub tree: QueueTree,
    pub node_count: usize,
    /// The queue and the charge of each reservation that pods were evicted for.
    preemptions: BTreeMap<ReservationId, (Arc<str>, Amounts)>,
    /// For each queue, a priority below which no evictable pod runs there.
    lowest_priorities: HashMap<String, i32>,
}

impl Queues {
    /// Returns whether any queue was added, removed or given other settings.
    pub fn apply(&mut self, changes: &Changes) -> bool {
        let mut is_reconfigured = !changes.removed_queues.is_empty();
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
                _ => is_reconfigured = true,
            }
        }
        self.tree.update_past_usage(&changes.queues);
        if let Some(capacity) = &changes.capacity {
            self.node_count = capacity.nodes;
            self.rebuild_tree(capacity.amounts.clone());
        } else if is_reconfigured {
            self.rebuild_tree(self.tree.capacity().clone());
        }
        is_reconfigured
    }

    fn rebuild_tree(&mut self, capacity: Amounts) {
        let mut tree = QueueTree::new(self.states.values(), capacity);
        let used = self.states.values().map(|queue| (&*queue.name, &queue.used));
        let reserved = self.preemptions.values().map(|(queue, charge)| (&**queue, charge));
        for (queue, charge) in used.chain(reserved) {
            tree.charge(tree.leaf_or_unknown(queue), charge, false, 1);
        }
        self.tree = tree;
    }

    fn charge(&mut self, queue: &str, amounts: &Amounts, sign: i128) {
        self.tree.charge(self.tree.leaf_or_unknown(queue), amounts, false, sign);
    }

    /// A group that pods were evicted for counts as running already.
    pub fn add_reservation(&mut self, reservation: &Reservation) {
        if !reservation.is_preemption {
            return;
        }
        let mut charge = Amounts::default();
        for placement in reservation.placements() {
            charge.add_all(&placement.charge(), 1);
        }
        self.charge(&reservation.queue, &charge, 1);
        self.preemptions.insert(reservation.id(), (reservation.queue.clone(), charge));
    }

    pub fn remove_reservation(&mut self, reservation: &Reservation) {
        if let Some((queue, charge)) = self.preemptions.remove(&reservation.id()) {
            self.charge(&queue, &charge, -1);
        }
    }

    /// Records that a pod of `priority` has started in `queue`.
    pub fn record_start(&mut self, queue: &str, priority: i32) {
        if let Some(lowest) = self.lowest_priorities.get_mut(queue) {
            *lowest = priority.min(*lowest);
        }
    }

    /// Records whether an allocator saw any pod below `priority` running in `queue`.
    pub fn record_lower_priority_pods(&mut self, queue: &str, priority: i32, were_seen: bool) {
        let lowest = self.lowest_priorities.entry(queue.to_owned()).or_insert(priority);
        *lowest = if were_seen {
            (*lowest).min(priority.saturating_sub(1))
        } else {
            priority.max(*lowest)
        };
    }

    pub fn has_lower_priority_pods(&self, queue: &str, priority: i32) -> bool {
        self.lowest_priorities.get(queue).is_some_and(|lowest| *lowest < priority)
    }

    pub fn mode(&self, queue: &str) -> QueueMode {
        self.tree.mode(self.tree.leaf_or_unknown(queue)).0
    }

    pub fn is_strict(&self, queue: &str) -> bool {
        self.order(queue) == QueueOrder::Strict
    }

    fn order(&self, queue: &str) -> QueueOrder {
        self.states.get(queue).map(|state| state.spec.order).unwrap_or_default()
    }

    /// Who takes turns with the queue's other people for a pod of `lane`.
    pub fn person_of<'l>(&self, queue: &str, lane: &'l Lane) -> &'l str {
        lane.person(self.order(queue))
    }

    pub fn reserve_after(&self, queue: &str) -> Duration {
        self.tree.reserve_after(self.tree.leaf_or_unknown(queue))
    }

    /// Why pods of `namespace` cannot start in `queue`.
    pub fn blocker(&self, queue: &str, namespace: &str) -> Option<Reason> {
        let spec = self.states.get(queue).map(|state| &state.spec);
        let (mode, set_by) = self.tree.mode(self.tree.leaf_or_unknown(queue));
        let blocker = QueueBlocker::on_start(spec, mode, namespace)?;
        let message = match (blocker, spec) {
            (QueueBlocker::NotOpenTo(_), Some(QueueSpec { namespace_selector: Some(_), .. })) => {
                format!("queue \"{queue}\" {blocker}, which its namespaceSelector does not select")
            }
            (QueueBlocker::NotOpenTo(_), Some(QueueSpec { namespaces, .. })) => format!(
                "queue \"{queue}\" {blocker}, only to {} ({})",
                counted(namespaces.len(), "namespace"),
                namespaces[..namespaces.len().min(5)].join(", ")
            ),
            (QueueBlocker::Paused | QueueBlocker::Draining, _) if set_by != queue => {
                format!("queue \"{set_by}\", above queue \"{queue}\", {blocker}")
            }
            _ => format!("queue \"{queue}\" {blocker}"),
        };
        Some(Reason::new(blocker.cause(), message))
    }

    pub fn priority_caps(&self) -> HashMap<String, i32> {
        let cap =
            |name: &String| Some((name.clone(), self.tree.max_priority(self.tree.leaf(name)?)?));
        self.states.keys().filter_map(cap).collect()
    }

    /// Why no member of a gang can start.
    pub fn gang_blocker(&self, key: &BindingKey, gang: &Gang) -> Option<Reason> {
        let Some(binding) = &gang.binding else {
            let message = format!("QueueBinding {key} does not exist");
            return Some(Reason::new(Cause::BindingNotFound, message));
        };
        self.blocker(&binding.spec.queue, &key.namespace)
    }
}

/// `member_blocker` is why some member that has been submitted is not among the `unblocked`.
pub fn gang_incomplete(
    key: &BindingKey,
    gang: &Gang,
    unblocked: usize,
    member_blocker: Option<&Reason>,
) -> Reason {
    let have = gang.started() + unblocked;
    let minimum = gang.started() + gang.missing_members();
    let others = member_blocker
        .map(|reason| format!("; another member cannot start: {}", reason.message))
        .unwrap_or_default();
    Reason::new(
        Cause::GangIncomplete,
        format!("gang {key} has {have} of the {minimum} members that must start together{others}"),
    )
}

pub fn role_incomplete(key: &BindingKey, role: &str, missing: usize) -> Reason {
    let members = counted(missing, "more member");
    Reason::new(
        Cause::GangIncomplete,
        format!("gang {key} needs {members} of the role \"{role}\" to start"),
    )
}
