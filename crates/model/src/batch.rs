//! What queue-binding asks of an allocator, and what comes back.

use std::sync::Arc;

use crate::{LaneId, Placement, PodUid, Reason, Shape};

/// Groups to place, in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub groups: Vec<Group>,
}

/// `need` of these members are placed together, or none is. A lone pod is a group of one.
#[derive(Clone, Debug)]
pub struct Group {
    pub queue: Arc<str>,
    pub need: usize,
    /// Oldest first.
    pub members: Vec<Member>,
    /// Whether a refusal should say why, which costs a look at every class of node.
    pub explain: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub uid: PodUid,
    pub lane: LaneId,
    pub shape: Arc<Shape>,
    /// It has not been offered before, so the policy should learn from it.
    pub first_try: bool,
}

/// A group with a place for each chosen member, not yet committed.
#[derive(Clone, Debug)]
pub struct PlannedGroup {
    pub queue: Arc<str>,
    pub members: Vec<(Member, Placement)>,
}

/// The changes that could let a refused group start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WaitFor {
    pub room: bool,
    pub quota: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Committed.
    Placed(Vec<PodUid>),
    Refused {
        wait_for: WaitFor,
        reason: Option<Reason>,
    },
    /// Nothing was decided, because the ledger had moved on or the batch ran long.
    Retry,
}
