//! News from the ledger. It carries whole state, so hearing it twice is harmless.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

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
    /// By its own pods, not those of the queues below it.
    pub used: Amounts,
    pub is_over_budget: bool,
}

impl QueueState {
    /// Whether only its use differs.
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

/// What differs from the last look. The allocator hears of every node that changed;
/// queue-binding, only of those that could now take more.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// This is everything: forget what came before.
    pub reset: bool,
    pub now: Timestamp,
    /// Given when nodes have come, gone or been restated.
    pub capacity: Option<Capacity>,
    pub nodes: Vec<NodeState>,
    pub removed_nodes: Vec<NodeId>,
    pub queues: Vec<QueueState>,
    /// Those of `queues` whose use fell, or that were restated.
    pub freed_queues: Vec<String>,
    pub removed_queues: Vec<String>,
    pub bindings: Vec<Binding>,
    pub removed_bindings: Vec<BindingKey>,
    pub pods: Vec<QueuedPod>,
    pub removed_pods: Vec<PodUid>,
    pub allocations: Vec<Arc<Allocation>>,
    pub removed_allocations: Vec<PodUid>,
    /// The pods that have left a node, arrived with one, or been relabelled on one.
    pub changed_pods: ChangedPods,
    pub reservations: Vec<Arc<Reservation>>,
    pub removed_reservations: Vec<ReservationId>,
    /// Given when it may have changed. See [`crate::batch::Plan`].
    pub plan_version: Option<i64>,
    pub churn: Churn,
    /// Anything at all was written, so the numbers in a waiting pod's reason may be out of date.
    pub has_writes: bool,
}
