//! News from the ledger. It carries whole state, so hearing it twice is harmless.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Amounts, Binding, BindingKey, Capacity, Claim, Hold, Millis, Neighbours, NodeBook, NodeId,
    NodeSpec, PodUid, QueueSpec, QueuedPod,
};

#[derive(Clone, Debug)]
pub struct NodeState {
    pub id: NodeId,
    pub spec: Arc<NodeSpec>,
    pub book: NodeBook,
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
    pub fn is_set_as(&self, other: &Self) -> bool {
        self.spec == other.spec && self.is_over_budget == other.is_over_budget
    }
}

/// How many pods started and ended, which tells the packing policy how long holes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turnover {
    pub started: u64,
    pub ended: u64,
}

/// What differs from the last look. The allocator hears of every node that changed;
/// queue-binding, only of those that could now take more.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// This is everything: forget what came before.
    pub reset: bool,
    pub now: Millis,
    /// Given when nodes have come, gone or been restated.
    pub capacity: Option<Capacity>,
    pub nodes: Vec<NodeState>,
    pub removed_nodes: Vec<NodeId>,
    pub queues: Vec<QueueState>,
    /// Those of `queues` whose use fell, or that were restated.
    pub eased_queues: Vec<String>,
    pub removed_queues: Vec<String>,
    pub bindings: Vec<Binding>,
    pub removed_bindings: Vec<BindingKey>,
    pub pods: Vec<QueuedPod>,
    pub removed_pods: Vec<PodUid>,
    pub claims: Vec<Arc<Claim>>,
    pub removed_claims: Vec<PodUid>,
    /// The pods that have left a node, arrived with one, or been relabelled on one.
    pub neighbours: Neighbours,
    pub holds: Vec<Arc<Hold>>,
    pub removed_holds: Vec<PodUid>,
    /// Given when it may have changed. See [`crate::Plan`].
    pub edition: Option<i64>,
    pub turnover: Turnover,
    /// Anything at all was written, so the numbers in a waiting pod's reason may be out of date.
    pub stirred: bool,
}
