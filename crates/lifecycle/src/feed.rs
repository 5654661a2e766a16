//! What a service reads from the journal.

/// The kinds of change that a reader wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Every node and queue that changed.
    Counting,
    /// Nodes and queues, and also bindings, allocations and reservations.
    Allocating,
    /// Pods, bindings, queues and reservations. With `nodes`, also the nodes that freed capacity.
    Queueing { nodes: bool },
}
