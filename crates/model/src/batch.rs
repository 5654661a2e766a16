//! What queue-binding asks of an allocator, and what the allocator answers.

use std::sync::Arc;
use std::time::Duration;

use crate::allocation::{AllocationMeta, Eviction};
use crate::node::NodeId;
use crate::placement::Placement;
use crate::plugins::PluginAllocations;
use crate::pod::{LaneId, PodUid};
use crate::queue::BindingKey;
use crate::reason::Reason;
use crate::reservation::{Reservation, ReservationId};
use crate::shape::Shape;
use crate::time::Timestamp;
use crate::{HashMap, HashSet};

/// Directives to carry out, or else groups to place in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub directives: Vec<Directive>,
    pub groups: Vec<Group>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Directive {
    /// The reservation's group no longer waits, or can no longer start.
    EndReservation(ReservationId),
    /// Evict the remaining members of a gang whose lost member was not replaced in time.
    EvictBrokenGang(Arc<BindingKey>),
    /// Evict what runs in this queue.
    Drain(Arc<str>),
    /// Evict what runs on the nodes whose maintenance is near.
    ClearForMaintenance,
}

/// `min_members` of the members are placed together, or none is. A lone pod is a group of one.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub queue: Arc<str>,
    pub min_members: usize,
    /// Oldest first.
    pub members: Vec<Member>,
    pub priority: i32,
    pub gang: Option<Arc<BindingKey>>,
    /// How many members of the gang wait. A topology domain that fits all of them is preferred.
    pub waiting: usize,
    pub may_reserve: MayReserve,
    /// When the group's first pod began to wait. `None` means just now.
    pub queued_at: Option<Timestamp>,
    /// Whether an unschedulable result should say why, which costs a look at every class of node.
    pub explain: bool,
    /// The reservations of colleagues in its queue whose turn comes after this group's.
    pub ahead_of: Vec<ReservationId>,
}

impl Group {
    pub fn asks_for_plugins(&self) -> bool {
        self.members.iter().any(|member| !member.shape.plugins.is_empty())
    }
}

/// Whether capacity may be reserved for a group that cannot start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MayReserve {
    #[default]
    No,
    /// Only while all reservations stay within the configured percentage of the cluster.
    WithinReservationPercent,
    /// The group replaces lost members of a running gang.
    Always,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub uid: PodUid,
    pub lane: LaneId,
    pub shape: Arc<Shape>,
    pub duration: Option<Duration>,
    /// How often the pod has been evicted.
    pub evictions: u32,
    /// The pod has not been offered before, so the packing policy should count its arrival.
    pub first_try: bool,
}

/// What an allocator would commit.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The version of the reservations and evictions that the plan saw. A later one voids the plan.
    pub plan_version: i64,
    pub groups: Vec<PlannedGroup>,
    /// The pods that the plan saw on its preempted nodes. Any other pod on those nodes may have
    /// taken capacity that the preemptor needs beside the victims'. For a group that waits on
    /// resource plugins, also the placed members of its gang.
    pub known_pods: HashSet<PodUid>,
    /// What resource plugins have given to members.
    pub plugin_allocations: HashMap<PodUid, PluginAllocations>,
}

impl Plan {
    /// Pods that wait on resource plugins are placed beside the batches. Their commit raises the
    /// plan version, which voids a batch that was planned without them.
    pub fn is_outside_batch(&self) -> bool {
        !self.plugin_allocations.is_empty()
    }

    /// Whether committing `group`, which is one of this plan's, voids the plans made before.
    pub fn raises_version(&self, group: &PlannedGroup) -> bool {
        self.is_outside_batch() || !group.only_places()
    }
}

/// The writes for one group or directive. They commit together or not at all.
#[derive(Clone, Debug, Default)]
pub struct PlannedGroup {
    pub queue: Arc<str>,
    /// The members that start. [`Self::meta_of`] gives each one's metadata.
    pub members: Vec<(Member, Placement)>,
    pub meta: AllocationMeta,
    pub evictions: Vec<Eviction>,
    pub ended_reservations: Vec<ReservationId>,
    pub reservation: Option<Arc<Reservation>>,
    /// The next place of each evicted pod that is moved.
    pub moves: Vec<Arc<Reservation>>,
}

impl PlannedGroup {
    pub fn only_places(&self) -> bool {
        self.evictions.is_empty()
            && self.ended_reservations.is_empty()
            && self.reservation.is_none()
    }

    /// The group's reservation, and those of the pods that it moves.
    pub fn new_reservations(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.reservation.iter().chain(&self.moves)
    }

    pub fn member_uids(&self) -> Vec<PodUid> {
        self.members.iter().map(|(member, _)| member.uid).collect()
    }

    /// How many members start or get a reservation.
    pub fn size(&self) -> usize {
        self.members.len()
            + self.reservation.as_ref().map_or(0, |reservation| reservation.members.len())
    }

    /// The nodes on which the group reserves capacity that pods are evicted from.
    pub fn preempted_nodes(&self) -> impl Iterator<Item = NodeId> {
        let reservations = self.new_reservations().filter(|reservation| reservation.is_preemption);
        reservations
            .flat_map(|reservation| reservation.placements())
            .map(|placement| placement.node)
    }

    pub fn meta_of(&self, member: &Member) -> AllocationMeta {
        AllocationMeta {
            preemption: member.shape.preemption,
            attributes: member.shape.attributes.clone(),
            evictions: member.evictions,
            movable: member.shape.preemption.is_movable.then(|| member.shape.clone()),
            ..self.meta.clone()
        }
    }
}

/// The changes that could let a refused group start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitFor {
    pub capacity: bool,
    pub quota: bool,
    /// The start, end or relabelling of a pod that the group's ports, affinity or spread depend on.
    pub other_pods: bool,
    /// The group may evict, and found too few victims.
    pub victims: bool,
    /// Some pod of a lower priority runs in the group's queue.
    pub has_lower_priority_pods: bool,
    /// Some pods are movable, so capacity that is freed on any node may help.
    pub moves: bool,
    pub reservation: ReservationNeed,
    /// When a victim's minimum run time or a backfill's duration ends, or an eviction becomes worth
    /// its cost.
    pub time: Option<Timestamp>,
    /// A pod of the same shape that ends by this time may fit in reserved capacity.
    pub backfill_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReservationNeed {
    /// The group has a reservation, or a reservation would not help.
    #[default]
    NotNeeded,
    /// The group was not allowed a reservation, or too much is reserved already.
    Wanted,
    /// The suitable nodes are reserved for other groups.
    Contended,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupResult {
    /// Committed.
    Placed(Vec<PodUid>),
    /// A reservation or a directive was committed. The details arrive as changes from the ledger.
    Done,
    Unschedulable {
        wait_for: WaitFor,
        reason: Option<Reason>,
    },
    /// Not looked at, because the batch's order had become stale or the batch ran long.
    Deferred,
    /// Nothing was decided, because the ledger had moved on.
    Retry,
}
