//! What queue-binding asks of an allocator, and what comes back.

use std::time::Duration;
use std::sync::Arc;

use crate::allocation::{Eviction, AllocationMeta};
use crate::pod::{LaneId, PodUid};
use crate::queue::BindingKey;
use crate::reason::Reason;
use crate::reservation::{Reservation, ReservationId};
use crate::shape::Shape;
use crate::time::Timestamp;
use crate::placement::Placement;

/// Orders to carry out, or else groups to place in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub directives: Vec<Directive>,
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Directive {
    /// Its group no longer waits, or can no longer start.
    EndReservation(ReservationId),
    /// Evict what is left of it.
    ReleaseGang(Arc<BindingKey>),
    /// Evict what runs in this queue.
    Drain(Arc<str>),
}

/// `need` of these members are placed together, or none is. A lone pod is a group of one.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub queue: Arc<str>,
    pub min_members: usize,
    /// Oldest first.
    pub members: Vec<Member>,
    pub priority: i32,
    pub gang: Option<Arc<BindingKey>>,
    /// All of the gang that wait, whom a topology domain had better have room for.
    pub waiting: usize,
    pub may_reserve: MayReserve,
    /// When its first pod began to wait. `None` is just now.
    pub queued_at: Option<Timestamp>,
    /// Whether a refusal should say why, which costs a look at every class of node.
    pub explain: bool,
}

/// Whether room may be held for a group that cannot start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MayReserve {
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
    pub duration: Option<Duration>,
    /// How often it has been evicted.
    pub evictions: u32,
    /// It has not been offered before, so the policy should learn from it.
    pub first_try: bool,
}

/// What an allocator would commit.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Of the holds and evictions that it knew. Any change to those voids the plan.
    pub plan_version: i64,
    pub groups: Vec<PlannedGroup>,
    /// The pods that it knew to be placed on the nodes that it evicts for. Any other there may have
    /// taken room that the victims were to complete.
    pub known_pods: crate::HashSet<PodUid>,
    /// What resource plugins have given to members.
    pub plugin_parts: crate::HashMap<PodUid, crate::plugins::PluginParts>,
}

/// All that is done for one group or order: it commits whole or not at all.
#[derive(Clone, Debug, Default)]
pub struct PlannedGroup {
    pub queue: Arc<str>,
    /// Those that start, on `terms` but each with its own tenure.
    pub members: Vec<(Member, Placement)>,
    pub meta: AllocationMeta,
    pub evictions: Vec<Eviction>,
    pub ended_reservations: Vec<ReservationId>,
    pub reservation: Option<Arc<Reservation>>,
}

impl PlannedGroup {
    pub fn only_places(&self) -> bool {
        self.evictions.is_empty() && self.ended_reservations.is_empty() && self.reservation.is_none()
    }

    /// How many start, or have room held.
    pub fn size(&self) -> usize {
        self.members.len() + self.reservation.as_ref().map_or(0, |reservation| reservation.members.len())
    }

    /// Those on which it holds room that pods are evicted for.
    pub fn preempted_nodes(&self) -> impl Iterator<Item = crate::node::NodeId> {
        let reservations = self.reservation.iter().filter(|reservation| reservation.is_preemption);
        reservations.flat_map(|reservation| reservation.placements()).map(|placement| placement.node)
    }

    pub fn meta_of(&self, member: &Member) -> AllocationMeta {
        let (preemption, attributes) = (member.shape.preemption, member.shape.attributes.clone());
        AllocationMeta { preemption, attributes, evictions: member.evictions, ..self.meta.clone() }
    }
}

/// The changes that could let a refused group start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitFor {
    pub capacity: bool,
    pub quota: bool,
    /// A pod that its ports, affinity or spread take account of, to start, end or be relabelled.
    pub other_pods: bool,
    /// It may evict, and found too few victims.
    pub victims: bool,
    /// Some pod of a lower priority runs in its queue.
    pub has_lower_priority_pods: bool,
    pub reservation: ReservationNeed,
    /// A victim's minimum run time or a backfill's duration ends then, or an eviction is worth its cost.
    pub time: Option<Timestamp>,
    /// A pod of its shape that ends by then may fit in held room.
    pub backfill_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReservationNeed {
    /// It has a hold, or one would not help.
    #[default]
    NotNeeded,
    /// It was not allowed one, or too much is held already.
    Wanted,
    /// The nodes that would do are held for others.
    Contended,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupResult {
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
