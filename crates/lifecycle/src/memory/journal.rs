//! The journal of a ledger in memory, and the changes that a service reads from it.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::changes::{Changes, NodeState, QueueState};
use berth_model::node::{Capacity, NodeId};
use berth_model::pod::{PodPhase, PodUid, QueuedPod};
use berth_model::time::Timestamp;

use super::MemoryLedger;
use crate::feed::Interest;
use crate::journal::{JournalEntry, Touched};

#[derive(Clone, Debug, Default)]
pub struct MemoryJournal {
    pub entries: Vec<JournalEntry>,
}

/// One reader's place in a [`MemoryJournal`].
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    /// How many entries have been read. With `None`, everything is read afresh.
    pub position: Option<usize>,
    /// The entries that the reader has applied already.
    pub skipped: Vec<usize>,
    /// What to read again, whether or not an entry lists it.
    pub invalidated: Touched,
    pub invalidated_pods: Vec<PodUid>,
}

impl MemoryJournal {
    /// What has changed since the cursor, which moves to the end.
    pub fn read(
        &self,
        ledger: &MemoryLedger,
        cursor: &mut Cursor,
        interest: Interest,
        now: Timestamp,
    ) -> Changes {
        let end = Cursor { position: Some(self.entries.len()), ..Cursor::default() };
        let Cursor { position, skipped, invalidated, invalidated_pods } =
            std::mem::replace(cursor, end);
        let reset = position.is_none();
        let mut has_writes = reset;
        let mut touched = Touched::default();
        let mut pods = BTreeSet::from_iter(invalidated_pods);
        for at in position.unwrap_or(self.entries.len())..self.entries.len() {
            let entry = &self.entries[at];
            if skipped.contains(&at) {
                continue;
            }
            if entry.touched.allocations || interest != Interest::Allocating {
                pods.extend(&entry.pods);
            }
            touched.merge(entry.touched.clone());
            has_writes = true;
        }
        match interest {
            Interest::Counting | Interest::Allocating => {}
            Interest::Queueing { nodes: true } => touched.nodes.clone_from(&touched.freed_nodes),
            Interest::Queueing { nodes: false } => touched.nodes.clear(),
        }
        touched.merge(invalidated);
        if reset {
            pods = ledger.touch_everything(&mut touched, interest);
        }
        ledger.changes(
            touched,
            pods,
            interest,
            Changes { reset, has_writes, now, ..Changes::default() },
        )
    }
}

impl MemoryLedger {
    /// Gives the pods that the reader wants.
    fn touch_everything(&self, touched: &mut Touched, interest: Interest) -> BTreeSet<PodUid> {
        let state = &self.state;
        touched.inventory = true;
        touched.advance_reservations = true;
        touched.queues = state.queues.keys().cloned().collect();
        touched.bindings = state.bindings.keys().cloned().collect();
        touched.reservations = state.reservations.keys().copied().collect();
        if let Interest::Queueing { .. } = interest {
            let pods = state.pods().map(|pod| pod.uid);
            return pods.filter(|uid| self.waiting_or_gang_member(*uid).is_some()).collect();
        }
        touched.nodes = state.node_ids.values().copied().collect();
        state.allocations().map(|allocation| allocation.owner.pod).collect()
    }

    fn changes(
        &self,
        touched: Touched,
        pods: BTreeSet<PodUid>,
        interest: Interest,
        mut changes: Changes,
    ) -> Changes {
        let state = &self.state;
        changes.churn = touched.churn;
        changes.has_new_idle_pods = touched.idle_pods;
        changes.advance_reservations =
            touched.advance_reservations.then(|| self.advance_reservations.clone());
        changes.changed_pods = touched.changed_pods;
        changes.freed_queues = touched.freed_queues.into_iter().collect();
        (changes.nodes, changes.removed_nodes) = look_up(touched.nodes, |id| self.node_state(*id));
        (changes.queues, changes.removed_queues) =
            look_up(touched.queues, |name| self.queue_state(name));
        match interest {
            Interest::Counting => return changes,
            Interest::Queueing { .. } => {
                (changes.pods, changes.removed_pods) =
                    look_up(pods, |uid| self.waiting_or_gang_member(*uid));
            }
            Interest::Allocating if changes.has_writes || touched.allocations => {
                (changes.allocations, changes.removed_allocations) =
                    look_up(pods, |uid| Some(Arc::new(state.allocation_of(*uid)?.view())));
                changes.plan_version = Some(state.plan_version);
            }
            Interest::Allocating => {}
        }
        (changes.bindings, changes.removed_bindings) =
            look_up(touched.bindings, |key| state.bindings.get(key).cloned());
        (changes.reservations, changes.removed_reservations) =
            look_up(touched.reservations, |id| state.reservations.get(id).cloned());
        if touched.inventory {
            let nodes = state.usage.nodes.values().filter(|node| node.generation > 0);
            changes.capacity = Some(Capacity::of(nodes));
        }
        changes
    }

    fn node_state(&self, id: NodeId) -> Option<NodeState> {
        let spec = self.state.node_specs.get(self.state.node_name(id))?.clone();
        Some(NodeState { id, spec, usage: self.state.usage.nodes.get(&id)?.clone() })
    }

    fn queue_state(&self, name: &str) -> Option<QueueState> {
        Some(QueueState {
            name: name.to_owned(),
            spec: self.state.queues.get(name)?.clone(),
            used: self.state.usage.queues.get(name)?.used.clone(),
            is_over_budget: false,
            past_usage: None,
        })
    }

    /// No other pod matters to queue-binding.
    fn waiting_or_gang_member(&self, uid: PodUid) -> Option<QueuedPod> {
        let pod = self.queued_pod(uid)?;
        let is_between_runs = matches!(pod.phase, PodPhase::Waiting | PodPhase::Terminating);
        (is_between_runs || pod.lane.binding.is_some()).then_some(pod)
    }
}

/// The values of those `keys` that are found, and the keys of the rest.
fn look_up<K, V>(keys: BTreeSet<K>, find: impl Fn(&K) -> Option<V>) -> (Vec<V>, Vec<K>) {
    let mut found = Vec::new();
    let mut missing = Vec::new();
    for key in keys {
        match find(&key) {
            Some(value) => found.push(value),
            None => missing.push(key),
        }
    }
    (found, missing)
}
