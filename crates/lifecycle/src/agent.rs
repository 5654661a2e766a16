//! A node's agent, and the rules of its lease.

use std::sync::Arc;
use std::time::Duration;

use berth_model::amounts::Amounts;
use berth_model::names;
use berth_model::node::{Inventory, NodeSpec};
use berth_model::node_info::{Lease, NodeInfo};
use berth_model::time::Timestamp;
use uuid::Uuid;

use crate::rejection::Rejection;

/// With this many nodes silent and none ready, the fault is more likely in the control plane.
const ALL_SILENT_MIN: usize = 3;

#[derive(Clone, Debug)]
pub struct AgentRow {
    pub machine: String,
    /// The one start of the agent that may act as the node. `None` once the agent has shut down.
    pub instance_id: Option<Uuid>,
    pub lease: Lease,
    pub last_heartbeat: Timestamp,
    pub info: Arc<NodeInfo>,
}

impl AgentRow {
    /// Whether pods may be placed on the agent's node. A kubelet must have registered its cards.
    pub fn can_run_pods(&self, node: &NodeSpec) -> bool {
        let has_registered_cards =
            |offered: &Amounts| self.info.cards().is_empty() || offered.get(names::GPU_SLOT) > 0;
        self.lease == Lease::Ready
            && self.info.problem.is_none()
            && self.info.serves_kubelet == node.is_mirrored()
            && node.kubelet_allocatable.as_ref().is_none_or(has_registered_cards)
    }

    /// On a node of Kubernetes, everything but the cards is as the kubelet reports it.
    pub fn inventory_of(&self, node: &NodeSpec) -> Inventory {
        let inventory = self.info.inventory();
        match node.kubelet_allocatable.clone() {
            Some(capacity) => {
                Inventory { capacity, model: node.gpu_model().to_owned(), ..inventory }
            }
            None => inventory,
        }
    }

    /// The node with what its agent reports. Off Kubernetes, the agent's labels win.
    pub fn applied_to(&self, mut node: NodeSpec) -> NodeSpec {
        if !node.is_mirrored() {
            node.labels.extend(self.info.labels(&node.name));
        }
        node.accounts = self.info.accounts.clone();
        node.is_not_ready = !self.can_run_pods(&node);
        node
    }
}

/// Why `calling` is not the node's agent. Processes' ids rise with time, and the ledger has an
/// older one than the caller's only after a backup was restored.
pub fn not_the_agent(known: Option<Uuid>, machine: &str, calling: Uuid) -> Rejection {
    if known > Some(calling) {
        Rejection::OtherAgent(format!(
            "another agent, on machine {machine}, has taken over as this node"
        ))
    } else {
        Rejection::NotJoined
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LeaseTimeouts {
    pub silent_after: Duration,
    pub lost_after: Duration,
}

/// The present stretch of time in which heartbeats could get through. Silence counts only within
/// it, so that an outage of the control plane costs no node its pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeartbeatWindow {
    pub opened_at: Timestamp,
    pub last_batch_at: Timestamp,
}

/// How many agents have each kind of lease.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeaseCounts {
    pub ready: usize,
    pub silent: usize,
}

/// What decides one agent's next lease.
#[derive(Clone, Copy, Debug)]
pub struct LeaseStatus {
    pub lease: Lease,
    pub last_heartbeat: Timestamp,
    /// The batch of heartbeats at hand has one from the agent.
    pub is_in_batch: bool,
    pub has_pods: bool,
}

impl HeartbeatWindow {
    /// The window once another batch of heartbeats has come. A gap between batches opens a new one.
    pub fn extended(self, now: Timestamp, counts: LeaseCounts, timeouts: LeaseTimeouts) -> Self {
        let had_gap = now.since(self.last_batch_at) > timeouts.silent_after / 3;
        let are_all_silent = counts.ready == 0 && counts.silent >= ALL_SILENT_MIN;
        let opened_at = if had_gap || are_all_silent { now } else { self.opened_at };
        Self { opened_at, last_batch_at: now }
    }

    /// The agent's next lease, if something must be done. A lost node is due while it has pods.
    pub fn next_lease(self, agent: LeaseStatus, timeouts: LeaseTimeouts) -> Option<Lease> {
        let silence = self.last_batch_at.since(agent.last_heartbeat.max(self.opened_at));
        match agent.lease {
            Lease::Silent | Lease::Lost if agent.is_in_batch => Some(Lease::Ready),
            Lease::Ready if silence > timeouts.silent_after => Some(Lease::Silent),
            Lease::Silent if silence > timeouts.lost_after => Some(Lease::Lost),
            Lease::Lost if agent.has_pods => Some(Lease::Lost),
            Lease::Ready | Lease::Silent | Lease::Lost => None,
        }
    }
}
