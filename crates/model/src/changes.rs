//! Changes read from the ledger. Each carries whole state, so applying one twice is harmless.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::advance::AdvanceReservation;
use crate::allocation::Allocation;
use crate::amounts::Amounts;
use crate::inter_pod::ChangedPods;
use crate::node::{Capacity, NodeId, NodeSpec};
use crate::pod::{PodUid, QueuedPod};
use crate::queue::{Binding, BindingKey, QueueSpec};
use crate::reservation::{Reservation, ReservationId};
use crate::time::Timestamp;
use crate::usage::NodeUsage;

#[derive(Clone, Debug)]
pub struct NodeState {
    pub id: NodeId,
    pub spec: Arc<NodeSpec>,
    pub usage: NodeUsage,
}

#[derive(Clone, Debug)]
pub struct QueueState {
    pub name: String,
    pub spec: QueueSpec,
    /// The usage of this queue's pods, without the pods of its descendants.
    pub used: Amounts,
    pub is_over_budget: bool,
    /// The share of the cluster that the queue has borrowed, as a decaying mean. `None` if its past does not count.
    pub past_usage: Option<f64>,
}

impl QueueState {
    /// Whether the two differ at most in usage.
    pub fn has_same_settings(&self, other: &Self) -> bool {
        self.spec == other.spec && self.is_over_budget == other.is_over_budget
    }
}

/// How many pods started and ended, which tells the packing policy how long holes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Churn {
    pub started: u64,
    pub ended: u64,
}

/// What has changed since the last read. The allocator gets every node that changed; queue-binding
/// gets only the nodes that could now take more.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// These changes are the whole state, and replace everything that came before.
    pub reset: bool,
    pub now: Timestamp,
    /// Set when nodes have been added, removed or updated.
    pub capacity: Option<Capacity>,
    pub nodes: Vec<NodeState>,
    pub removed_nodes: Vec<NodeId>,
    pub queues: Vec<QueueState>,
    /// The names among `queues` whose usage fell, or whose settings were updated.
    pub freed_queues: Vec<String>,
    pub removed_queues: Vec<String>,
    pub bindings: Vec<Binding>,
    pub removed_bindings: Vec<BindingKey>,
    pub pods: Vec<QueuedPod>,
    pub removed_pods: Vec<PodUid>,
    pub allocations: Vec<Arc<Allocation>>,
    pub removed_allocations: Vec<PodUid>,
    /// The pods that have left a node, arrived prebound, or been relabelled while placed.
    pub changed_pods: ChangedPods,
    pub reservations: Vec<Arc<Reservation>>,
    pub removed_reservations: Vec<ReservationId>,
    /// All of them, oldest first, if any has changed.
    pub advance_reservations: Option<Vec<AdvanceReservation>>,
    /// Some pod has become idle, and gives way to waiting work.
    pub has_new_idle_pods: bool,
    /// Set when the version may have changed. See [`crate::batch::Plan`].
    pub plan_version: Option<i64>,
    pub churn: Churn,
    /// Anything at all was written, so the numbers in a waiting pod's reason may be out of date.
    pub has_writes: bool,
}
