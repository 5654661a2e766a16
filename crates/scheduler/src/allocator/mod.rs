//! The deciding part of an allocator.

mod allocations;
mod capacity;
mod decide;
mod defrag;
mod directives;
mod eviction_cost;
mod failure_cache;
mod inter_pod;
mod lost_work;
mod movable;
mod node_victims;
pub mod plugin_limits;
mod preempt;
mod request;
mod reservations;
mod reserve;
mod room_search;
mod shortage;
mod victims;
mod view;

use std::time::Duration;

use berth_fairness::Ceiling;
use berth_model::batch::{Batch, Group, GroupResult, Plan, PlannedGroup, WaitFor};
use berth_model::changes::{Changes, NodeState};
use berth_model::durations::{PastRun, RunHistory};
use berth_model::node::NodeId;
use berth_model::pod::{LaneId, PodUid};
use berth_model::reservation::ReservationId;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet, limits};
use berth_planner::Policy;

pub use self::capacity::Allowance;
pub use self::defrag::{Defragmentation, Move};
pub use self::movable::{MOVES_PER_MEMBER, MOVES_PER_POD};
use self::request::GroupRequest;
use self::view::View;

/// An unschedulable gang can cost a search, and queue-binding waits only so long for a batch.
const UNSCHEDULABLE_GANGS_MAX: usize = 16;
/// Bounds the nodes and allocations that one batch's searches visit, so that it is answered in time.
const EFFORT_MAX: usize = 3_000_000;
/// A batch is ordered as if every group will start, so after a refusal the other queues' groups are
/// out of turn. With more queues than this, each has too few groups in the batch to lose much.
const STRICT_ORDER_QUEUES_MAX: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub policy: Policy,
    /// How much of the cluster may be reserved for groups that have waited long. Zero is none.
    pub reservation_percent: f64,
    /// The grace period of a pod that names none.
    pub default_grace: Duration,
    /// The most pods that are moved in any hour.
    pub moves_per_hour: usize,
}

impl Options {
    /// Kubernetes' default grace period.
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(limits::DEFAULT_GRACE_SECONDS as u64);
}

impl Default for Options {
    fn default() -> Self {
        Self {
            policy: Policy::default(),
            reservation_percent: 2.0,
            default_grace: Self::DEFAULT_GRACE,
            moves_per_hour: 120,
        }
    }
}

#[allow(clippy::large_enum_variant, reason = "an event is handled at once, and never stored")]
pub enum Event {
    /// The ledger changed. Never sent between `Offered` and its answer.
    Changed(Changes),
    Offered(Batch),
    /// Whether each group of the last `Commit` was accepted. An unknown outcome counts as false.
    Committed(Vec<bool>),
}

pub enum Effect {
    Commit(Plan),
    /// The view of these objects may be wrong, until the next `Changed` updates them.
    Reread {
        nodes: Vec<NodeId>,
        pods: Vec<PodUid>,
        reservations: Vec<ReservationId>,
    },
    /// One result for each directive, and then one for each group.
    Answer(Vec<GroupResult>),
}

pub struct Core {
    view: View,
    /// The batch's results, should the commit succeed.
    results: Vec<GroupResult>,
    /// The groups being committed, each with its position in `results`.
    uncommitted: Vec<(usize, PlannedGroup)>,
}

impl Core {
    pub fn new(options: Options) -> Self {
        Self { view: View::new(options), results: Vec::new(), uncommitted: Vec::new() }
    }

    /// Shows the packing policy pods that arrived before this core was started.
    pub fn record_past_demand(&mut self, shape: &Shape, pods: u64) {
        self.view.planner.record_arrivals(shape, pods);
    }

    /// Shows the estimates of durations the runs that ended before this core was started.
    pub fn set_past_runs(&mut self, runs: &[PastRun]) {
        self.view.history = RunHistory::of(runs);
    }

    /// Shows the whole workload in advance to a policy that is defined that way.
    pub fn set_expected_workload<'a>(&mut self, workload: impl Iterator<Item = &'a Shape>) {
        self.view.planner.preload_workload(workload);
    }

    pub fn now(&self) -> Timestamp {
        self.view.now
    }

    /// The nodes, with reserved capacity shown as in use.
    pub fn nodes(&self) -> &[NodeState] {
        self.view.planner.nodes()
    }

    pub fn queue_of(&self, pod: PodUid) -> Option<&str> {
        self.view.allocations.get(pod).map(|running| &*running.queue)
    }

    pub fn node_name(&self, id: NodeId) -> Option<&str> {
        self.view.planner.node(id).map(|node| node.spec.name.as_str())
    }

    /// The fewest pods that, by ending soonest, would let `group` fit; `None` if no pods would.
    pub fn blocking_pods(&mut self, group: &Group) -> Option<Vec<PodUid>> {
        reserve::blocking_pods(&mut self.view, group)
    }

    /// The ceilings that a group's queue puts on the group, once terminating pods have gone.
    pub fn ceilings(&self, group: &Group) -> Vec<Ceiling> {
        GroupRequest::new(&self.view, group)
            .map_or(Vec::new(), |request| request.ceilings(&self.view.tree, false))
    }

    /// Whether a plan that was made a while ago, for `group` alone, still satisfies what the commit
    /// does not check: ports, pod affinity, spread, volumes, the gang's topology and strategy, and
    /// the guarantees of other queues.
    pub fn still_allows(&mut self, group: &Group, plan: &Plan) -> bool {
        // The group's own reservation would otherwise be charged to its queue beside its pods.
        let ended = plan.groups[0].ended_reservations.iter();
        let lifted = Vec::from_iter(ended.filter_map(|id| self.view.end_reservation(*id)));
        let is_allowed = self.allows(group, plan);
        for reservation in lifted {
            self.view.add_reservation(reservation);
        }
        is_allowed
    }

    fn allows(&self, group: &Group, plan: &Plan) -> bool {
        let Some(request) = GroupRequest::new(&self.view, group) else { return false };
        let mut gang = group.gang.iter().flat_map(|gang| self.view.allocations.of_gang(gang));
        if !gang.all(|running| plan.known_pods.contains(&running.pod)) {
            return false;
        }
        let planned = &plan.groups[0];
        let placements = planned.members.iter().map(|(_, placement)| placement);
        let members = planned.members.iter().map(|(member, placement)| (&*member.shape, placement));
        request.has_quota_for(&self.view.tree, placements)
            && request
                .inter_pod
                .is_none_or(|inter_pod| self.view.planner.satisfies_inter_pod(inter_pod, members))
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        match event {
            Event::Changed(changes) => {
                self.view.apply(changes);
                Vec::new()
            }
            Event::Offered(batch) => self.plan(batch),
            Event::Committed(accepted) => self.finish_batch(&accepted),
        }
    }

    fn plan(&mut self, batch: Batch) -> Vec<Effect> {
        for directive in &batch.directives {
            let planned = directives::execute(&mut self.view, directive);
            self.record(GroupResult::Done, Some(planned).filter(|planned| !planned.only_places()));
        }
        self.plan_groups(&batch.groups);
        if self.uncommitted.is_empty() {
            return self.finish_batch(&[]);
        }
        let groups: Vec<_> = self.uncommitted.iter().map(|(_, group)| group.clone()).collect();
        let staying = groups
            .iter()
            .flat_map(PlannedGroup::preempted_nodes)
            .flat_map(|node| self.view.allocations.on(node))
            .filter(|running| !running.is_terminating)
            .map(|running| running.pod);
        let victims = groups.iter().flat_map(|group| &group.evictions).map(|eviction| eviction.pod);
        let gang_members = (batch.groups.iter().filter(|group| group.asks_for_plugins()))
            .filter_map(|group| group.gang.as_ref())
            .flat_map(|gang| self.view.allocations.of_gang(gang))
            .map(|running| running.pod);
        let known_pods = staying.chain(victims).chain(gang_members).collect();
        let plan_version = self.view.plan_version;
        vec![Effect::Commit(Plan { plan_version, groups, known_pods, ..Plan::default() })]
    }

    fn record(&mut self, result: GroupResult, planned: Option<PlannedGroup>) {
        if let Some(planned) = planned {
            self.uncommitted.push((self.results.len(), planned));
        }
        self.results.push(result);
    }

    fn plan_groups(&mut self, groups: &[Group]) {
        let queues: HashSet<&str> = groups.iter().map(|group| &*group.queue).collect();
        let is_order_strict = queues.len() <= STRICT_ORDER_QUEUES_MAX;
        let mut unschedulable_lanes: HashMap<LaneId, WaitFor> = HashMap::default();
        let mut unschedulable_gangs = 0;
        let mut blocked_queue = None;
        let mut defers_the_rest = false;
        self.view.begin_batch();
        for group in groups {
            for member in group.members.iter().filter(|member| member.first_try) {
                self.view.planner.record_arrivals(&member.shape, 1);
            }
            let lone_lane = match &group.members[..] {
                [member] if self.view.reservations.of(member.uid).is_none() => Some(member.lane),
                _ => None,
            };
            defers_the_rest |=
                unschedulable_gangs >= UNSCHEDULABLE_GANGS_MAX || self.view.effort > EFFORT_MAX;
            let is_out_of_turn = blocked_queue.is_some_and(|queue| queue != &group.queue);
            let (result, planned) = match lone_lane.and_then(|lane| unschedulable_lanes.get(&lane))
            {
                Some(&wait_for) => (GroupResult::Unschedulable { wait_for, reason: None }, None),
                None if defers_the_rest || is_out_of_turn => (GroupResult::Deferred, None),
                None => decide::decide(&mut self.view, group),
            };
            match &result {
                GroupResult::Unschedulable { wait_for, .. } => {
                    if let Some(lane) = lone_lane {
                        unschedulable_lanes.insert(lane, *wait_for);
                    }
                    unschedulable_gangs += usize::from(group.members.len() > 1);
                    if is_order_strict {
                        blocked_queue.get_or_insert(&group.queue);
                    }
                }
                GroupResult::Deferred => {}
                // After a refusal, this group has taken the turn that its queue was owed.
                GroupResult::Placed(_) | GroupResult::Done | GroupResult::Retry => {
                    defers_the_rest |= blocked_queue.is_some() && queues.len() > 1;
                }
            }
            self.record(result, planned);
        }
    }

    fn finish_batch(&mut self, accepted: &[bool]) -> Vec<Effect> {
        let mut results = std::mem::take(&mut self.results);
        let mut nodes = Vec::new();
        let mut pods = Vec::new();
        let mut reservations = Vec::new();
        let mut first_rejected = None;
        let mut is_new_version = false;
        let uncommitted = std::mem::take(&mut self.uncommitted);
        for (index, (position, group)) in uncommitted.into_iter().enumerate() {
            if accepted.get(index) == Some(&true) {
                is_new_version |= !group.only_places();
                continue;
            }
            nodes.extend(group.members.iter().map(|(_, placement)| placement.node));
            pods.extend(group.members.iter().map(|(member, _)| member.uid));
            pods.extend(group.evictions.iter().map(|eviction| eviction.pod));
            reservations.extend(group.new_reservations().map(|reservation| reservation.id()));
            reservations.extend(group.ended_reservations);

            results[position] = GroupResult::Retry;
            first_rejected.get_or_insert(position);
        }
        self.view.plan_version += i64::from(is_new_version);
        let Some(first_rejected) = first_rejected else { return vec![Effect::Answer(results)] };
        // Later groups were refused for lack of capacity that turned out not to be taken.
        for result in &mut results[first_rejected..] {
            if matches!(result, GroupResult::Unschedulable { .. }) {
                *result = GroupResult::Retry;
            }
        }
        vec![Effect::Reread { nodes, pods, reservations }, Effect::Answer(results)]
    }
}
