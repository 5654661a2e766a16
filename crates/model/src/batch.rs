//! What queue-binding asks of an allocator, and what comes back.

use std::sync::Arc;

use crate::{BindingKey, Eviction, Hold, LaneId, Millis, Placement, PodUid, Reason, Shape, Terms};

/// Orders to carry out, or else groups to place in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub orders: Vec<Order>,
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Order {
    /// Its group no longer waits, or can no longer start.
    EndHold(PodUid),
    /// Evict what is left of it.
    ReleaseGang(Arc<BindingKey>),
    /// Evict what runs in this queue.
    Drain(Arc<str>),
}

/// `need` of these members are placed together, or none is. A lone pod is a group of one.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub queue: Arc<str>,
    pub need: usize,
    /// Oldest first.
    pub members: Vec<Member>,
    pub priority: i32,
    pub gang: Option<Arc<BindingKey>>,
    /// All of the gang that wait, whom a topology domain had better have room for.
    pub waiting: usize,
    pub may_hold: MayHold,
    /// When its first pod began to wait. `None` is just now.
    pub since: Option<Millis>,
    /// Whether a refusal should say why, which costs a look at every class of node.
    pub explain: bool,
}

/// Whether room may be held for a group that cannot start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MayHold {
    #[default]
    No,
    WithinBound,
    /// It replaces lost members of a running gang.
    Always,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub uid: PodUid,
    pub lane: LaneId,
    pub shape: Arc<Shape>,
    pub duration: Option<Millis>,
    /// How often it has been evicted.
    pub evictions: u32,
    /// It has not been offered before, so the policy should learn from it.
    pub first_try: bool,
}

/// What an allocator would commit.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Of the holds and evictions that it knew. Any change to those voids the plan.
    pub edition: i64,
    pub groups: Vec<PlannedGroup>,
    /// The pods that it knew to be placed on the nodes that it evicts for. Any other there may have
    /// taken room that the victims were to complete.
    pub known_pods: crate::HashSet<PodUid>,
    /// What resource plugins have given to members.
    pub plugin_parts: crate::HashMap<PodUid, crate::PluginParts>,
}

/// All that is done for one group or order: it commits whole or not at all.
#[derive(Clone, Debug, Default)]
pub struct PlannedGroup {
    pub queue: Arc<str>,
    /// Those that start, on `terms` but each with its own tenure.
    pub members: Vec<(Member, Placement)>,
    pub terms: Terms,
    pub evictions: Vec<Eviction>,
    pub ended_holds: Vec<PodUid>,
    pub hold: Option<Arc<Hold>>,
}

impl PlannedGroup {
    pub fn only_places(&self) -> bool {
        self.evictions.is_empty() && self.ended_holds.is_empty() && self.hold.is_none()
    }

    /// How many start, or have room held.
    pub fn size(&self) -> usize {
        self.members.len() + self.hold.as_ref().map_or(0, |hold| hold.members.len())
    }

    /// Those on which it holds room that pods are evicted for.
    pub fn preempted_nodes(&self) -> impl Iterator<Item = crate::NodeId> {
        let holds = self.hold.iter().filter(|hold| hold.is_preemption);
        holds.flat_map(|hold| hold.placements()).map(|placement| placement.node)
    }

    pub fn terms_of(&self, member: &Member) -> Terms {
        let (tenure, presence) = (member.shape.tenure, member.shape.presence.0.clone());
        Terms { tenure, presence, evictions: member.evictions, ..self.terms.clone() }
    }
}

/// The changes that could let a refused group start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitFor {
    pub room: bool,
    pub quota: bool,
    /// A pod that its ports, affinity or spread take account of, to start, end or be relabelled.
    pub neighbours: bool,
    /// It may evict, and found too few victims.
    pub victims: bool,
    /// Some pod of a lower priority runs in its queue.
    pub outranks_some: bool,
    pub hold: HoldOutlook,
    /// A victim's minimum run time or a backfill's duration ends then, or an eviction is worth its cost.
    pub time: Option<Millis>,
    /// A pod of its shape that ends by then may fit in held room.
    pub backfill_until: Option<Millis>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HoldOutlook {
    /// It has a hold, or one would not help.
    #[default]
    Needless,
    /// It was not allowed one, or too much is held already.
    Wanted,
    /// The nodes that would do are held for others.
    Crowded,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Committed.
    Placed(Vec<PodUid>),
    /// A hold, or an order, was committed. The ledger tells the rest.
    Done,
    Refused {
        wait_for: WaitFor,
        reason: Option<Reason>,
    },
    /// Not looked at, because the order of the batch no longer held or it ran long.
    Deferred,
    /// Nothing was decided, because the ledger had moved on.
    Retry,
}
