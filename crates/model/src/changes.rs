//! News from the ledger. It carries whole state, so hearing it twice is harmless.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Amounts, Binding, BindingKey, NodeBook, NodeId, NodeSpec, PodUid, QueueSpec, QueuedPod,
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
    pub used: Amounts,
}

/// How many pods started and ended, which tells the packing policy how long holes last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turnover {
    pub started: u64,
    pub ended: u64,
}

/// What differs from the last look. The allocator hears of every node and queue that changed;
/// queue-binding, only of those that could now take more.
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// This is everything: forget what came before.
    pub reset: bool,
    pub nodes: Vec<NodeState>,
    pub removed_nodes: Vec<NodeId>,
    pub queues: Vec<QueueState>,
    pub removed_queues: Vec<String>,
    pub bindings: Vec<Binding>,
    pub removed_bindings: Vec<BindingKey>,
    pub pods: Vec<QueuedPod>,
    pub removed_pods: Vec<PodUid>,
    pub turnover: Turnover,
    /// Anything at all was written, so the numbers in a waiting pod's reason may be out of date.
    pub stirred: bool,
}
