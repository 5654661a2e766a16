//! Sends the ledger's changes to the two cores.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_lifecycle::journal::Touched;
use berth_model::changes::{Changes, Churn, NodeState};
use berth_model::node::NodeId;
use berth_model::pod::{PodUid, QueuedPod};
use berth_model::reservation::Reservation;
use berth_scheduler::{allocator, queueing};

use super::World;

/// What has been written since the cores were last notified.
#[derive(Default)]
pub struct PendingChanges {
    pub touched: Touched,
    /// The pods that arrived, were evicted or ended, oldest event first. The journal would
    /// also list placed pods, which queue-binding learns of from the allocator's answer.
    pub pods: Vec<usize>,
    /// The pods whose allocations began or ended other than by the allocator's commit.
    pub allocations: Vec<usize>,
}

impl World<'_> {
    /// `extra` has whatever the journal does not cover.
    pub(super) fn notify_cores(&mut self, extra: Changes) {
        let pending = std::mem::take(&mut self.pending_changes);
        let mut changes = self.changes(&pending.touched, &pending.touched.nodes, extra);

        let mut for_allocator = changes.clone();
        for &number in &pending.allocations {
            match &self.pods[number].allocation {
                Some(allocation) => for_allocator.allocations.push(allocation.clone()),
                None => for_allocator.removed_allocations.push(PodUid::numbered(number)),
            }
        }
        self.allocator.step(allocator::Event::Changed(for_allocator));

        changes.freed_queues = changes.queues.iter().map(|queue| queue.name.clone()).collect();
        changes.pods = self.queued_pods(&pending.pods);
        self.step_queueing(queueing::Event::Changed(changes));

        // A long simulation would otherwise keep a row for every pod that it has ever run.
        for number in pending.pods {
            self.ledger.prune_pod(PodUid::numbered(number));
        }
    }

    /// The allocator needs no notification of its commits.
    pub(super) fn notify_queueing_of_commit(&mut self) {
        let PendingChanges { touched, pods, .. } = std::mem::take(&mut self.pending_changes);
        let extra = Changes { pods: self.queued_pods(&pods), ..Changes::default() };
        let changes = self.changes(&touched, &touched.freed_nodes, extra);
        self.step_queueing(queueing::Event::Changed(changes));
    }

    /// A reservation that one plan both makes and ends leaves no trace in the journal, but groups
    /// that were refused in between may now fit on its nodes.
    pub(super) fn notify_if_ended(&mut self, reservation: &Arc<Reservation>) {
        let stored = self.ledger.state.reservations.get(&reservation.id());
        if !stored.is_some_and(|stored| Arc::ptr_eq(stored, reservation)) {
            let nodes = reservation.placements().map(|placement| placement.node);
            self.pending_changes.touched.freed_nodes.extend(nodes);
        }
    }

    fn queued_pods(&self, numbers: &[usize]) -> Vec<QueuedPod> {
        numbers
            .iter()
            .filter_map(|number| self.ledger.queued_pod(PodUid::numbered(*number)))
            .collect()
    }

    /// The part of a notification that both cores get.
    fn changes(&self, touched: &Touched, nodes: &BTreeSet<NodeId>, extra: Changes) -> Changes {
        let state = &self.ledger.state;
        let nodes = nodes.iter().filter_map(|&id| {
            let spec = self.scenario.start.nodes.get(id.0 as usize)?.spec.clone()?;
            Some(NodeState { id, spec, usage: state.usage.nodes[&id].clone() })
        });
        let mut changes = Changes {
            now: self.now,
            nodes: nodes.collect(),
            queues: touched.queues.iter().filter_map(|name| self.queue_state(name)).collect(),
            // The allocator has counted the pods that it started.
            churn: Churn { started: 0, ended: touched.churn.ended },
            changed_pods: touched.changed_pods.clone(),
            has_new_idle_pods: touched.idle_pods,
            has_writes: true,
            ..extra
        };
        for id in &touched.reservations {
            match state.reservations.get(id) {
                Some(reservation) => changes.reservations.push(reservation.clone()),
                None => changes.removed_reservations.push(*id),
            }
        }
        changes
    }
}
