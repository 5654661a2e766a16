//! The model's journal, and the news that a reader makes of it.

use std::collections::BTreeSet;

use berth_ledger::Interest;
use berth_model::allocation::Allocation;
use berth_model::changes::{Changes, NodeState, QueueState, Churn};
use berth_model::inter_pod::ChangedPods;
use berth_model::node::{Capacity, NodeId};
use berth_model::pod::{PodUid, QueuedPod, PodPhase};
use berth_model::queue::BindingKey;

use super::model::Model;

/// What one write touched.
#[derive(Clone, Default)]
pub struct Entry {
    pub nodes: BTreeSet<NodeId>,
    pub freed_nodes: BTreeSet<NodeId>,
    pub queues: BTreeSet<String>,
    pub freed_queues: BTreeSet<String>,
    pub bindings: BTreeSet<BindingKey>,
    pub holds: BTreeSet<PodUid>,
    pub pods: BTreeSet<PodUid>,
    pub inventory: bool,
    pub claims: bool,
    pub churn: Churn,
    pub neighbours: ChangedPods,
}

impl Entry {
    /// The claim was made, or released.
    pub fn note(&mut self, claim: &Allocation) {
        self.nodes.insert(claim.placement.node);
        self.queues.insert(claim.queue.to_string());
        self.pods.insert(claim.pod);
        self.claims = true;
    }
}

#[derive(Default)]
pub struct Cursor {
    /// How much of the journal it has read. With `None` it reads everything afresh.
    pub seen: Option<usize>,
    pub skipped: Vec<usize>,
    pub doubted: Entry,
}

/// Those of `keys` that are found, and the keys of the rest.
fn look_up<K, V>(keys: BTreeSet<K>, find: impl Fn(&K) -> Option<V>) -> (Vec<V>, Vec<K>) {
    let found = keys.iter().filter_map(&find).collect();
    (found, keys.into_iter().filter(|key| find(key).is_none()).collect())
}

impl Model {
    pub fn read(&self, cursor: &mut Cursor, interest: Interest) -> Changes {
        let next = Cursor { seen: Some(self.journal.len()), ..Cursor::default() };
        let Cursor { seen, skipped, doubted: mut wanted } = std::mem::replace(cursor, next);
        let (is_allocating, reset) = (interest == Interest::Allocating, seen.is_none());
        let mut changes = Changes { reset, has_writes: reset, now: self.clock, ..Changes::default() };
        let unseen = seen.unwrap_or(self.journal.len())..self.journal.len();
        for entry in unseen.filter(|at| !skipped.contains(at)).map(|at| self.journal[at].clone()) {
            wanted.nodes.extend(match interest {
                Interest::Queueing { nodes: true } => entry.freed_nodes,
                Interest::Queueing { nodes: false } => BTreeSet::new(),
                _ => entry.nodes,
            });
            wanted.pods.extend(entry.pods.into_iter().filter(|_| entry.claims || !is_allocating));
            wanted.queues.extend(entry.queues);
            wanted.freed_queues.extend(entry.freed_queues);
            wanted.bindings.extend(entry.bindings);
            wanted.holds.extend(entry.holds);
            wanted.inventory |= entry.inventory;
            changes.churn.started += entry.churn.started;
            changes.churn.ended += entry.churn.ended;
            changes.neighbours.absorb(&entry.neighbours);
            changes.has_writes = true;
        }
        if reset {
            wanted = self.everything(is_allocating);
        }

        if !is_allocating {
            (changes.pods, changes.removed_pods) = look_up(wanted.pods, |uid| self.queued(*uid));
        } else if changes.has_writes || wanted.claims {
            (changes.claims, changes.removed_allocations) =
                look_up(wanted.pods, |uid| Some(self.claims.get(uid)?.claim.clone()));
            changes.edition = Some(self.edition);
        }
        (changes.holds, changes.removed_reservations) =
            look_up(wanted.holds, |id| self.holds.get(id).cloned());
        changes.bindings = wanted.bindings.iter().map(|key| self.bindings[key].clone()).collect();
        changes.capacity = wanted.inventory.then(|| Capacity::of(self.books.nodes.values()));
        changes.freed_queues = wanted.freed_queues.into_iter().collect();
        let queue = |name: String| QueueState {
            spec: self.catalog.queues[&name].clone(),
            used: self.books.queues[&name].used.clone(),
            is_over_budget: false,
            name,
        };
        let node = |id| NodeState {
            id,
            spec: self.nodes[&id].clone(),
            book: self.books.nodes[&id].clone(),
        };
        changes.queues = wanted.queues.into_iter().map(queue).collect();
        changes.nodes = wanted.nodes.into_iter().map(node).collect();
        changes
    }

    fn everything(&self, is_allocating: bool) -> Entry {
        let queued = self.pods.keys().copied().filter(|uid| self.queued(*uid).is_some());
        Entry {
            nodes: self.nodes.keys().copied().filter(|_| is_allocating).collect(),
            queues: self.catalog.queues.keys().cloned().collect(),
            bindings: self.bindings.keys().cloned().collect(),
            holds: self.holds.keys().copied().collect(),
            pods: if is_allocating {
                self.claims.keys().copied().collect()
            } else {
                queued.collect()
            },
            inventory: true,
            ..Entry::default()
        }
    }

    /// Only a pod that waits, or is of a gang, matters to a queue.
    fn queued(&self, uid: PodUid) -> Option<QueuedPod> {
        let pod = self.pods.get(&uid)?;
        let stage = match (pod.outcome, self.claims.get(&uid)) {
            (Some(outcome), _) => PodPhase::Finished(outcome),
            (None, Some(claim)) if claim.stays() => PodPhase::Placed,
            (None, Some(_)) => PodPhase::Leaving,
            (None, None) => PodPhase::Waiting,
        };
        let matters = stage == PodPhase::Waiting || pod.queued.lane.binding.is_some();
        matters.then(|| QueuedPod { stage, ..pod.queued.clone() })
    }
}
