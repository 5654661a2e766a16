//! The deciding part of an allocator.

mod asking;
mod capacity;
mod claims;
mod clearing;
mod cost;
mod decide;
mod held_room;
mod lessons;
mod loss;
mod neighbours;
mod orders;
mod preempt;
mod reserve;
mod shortage;
mod unusable;
mod victims;
mod view;

use berth_fairness::Ceiling;
use berth_model::batch::{Batch, Group, Plan, PlannedGroup, GroupResult, WaitFor};
use berth_model::changes::{Changes, NodeState};
use berth_model::node::NodeId;
use berth_model::pod::{LaneId, PodUid};
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};
use berth_planner::Policy;

use self::asking::Asking;
pub use self::capacity::Allowance;
use self::view::View;

/// Each can cost a search, and the batch must be answered before its sender gives up.
const REFUSED_GANGS_MAX: usize = 16;
/// Nodes and claims looked at for victims and holds, likewise.
const EFFORT_MAX: usize = 3_000_000;
/// A batch is ordered as if every group will start, so after a refusal the other queues' groups are
/// out of turn. With more queues than this, each has too few groups in the batch to lose much.
const QUEUES_KEPT_IN_STEP: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub policy: Policy,
    /// Of the cluster, how much may be held for groups that have waited long. Zero is none.
    pub hold_percent: f64,
    /// For a pod that names no grace period.
    pub default_grace: Millis,
}

impl Options {
    /// Kubernetes' default.
    pub const LIVE_GRACE: Millis = berth_model::limits::DEFAULT_GRACE_SECONDS as Millis * 1000;
}

impl Default for Options {
    fn default() -> Self {
        Self { policy: Policy::default(), hold_percent: 2.0, default_grace: Self::LIVE_GRACE }
    }
}

#[allow(clippy::large_enum_variant, reason = "an event is handled at once, and never stored")]
pub enum Event {
    /// Never between `Offered` and its answer.
    Changed(Changes),
    Offered(Batch),
    /// For each group of the last `Commit`, whether it was done. If that is unknown, say no.
    Committed(Vec<bool>),
}

pub enum Effect {
    Commit(Plan),
    /// The view of these is wrong, or may be, until the next `Changed` restates them.
    Reread {
        nodes: Vec<NodeId>,
        pods: Vec<PodUid>,
        holds: Vec<PodUid>,
    },
    /// For each order, and then each group.
    Answer(Vec<GroupResult>),
}

pub struct Core {
    view: View,
    /// The verdicts that stand if the commit succeeds.
    verdicts: Vec<GroupResult>,
    /// What is being committed, each with its position among the verdicts.
    uncommitted: Vec<(usize, PlannedGroup)>,
}

impl Core {
    pub fn new(options: Options) -> Self {
        Self { view: View::new(options), verdicts: Vec::new(), uncommitted: Vec::new() }
    }

    /// Tells the policy of pods that arrived before this core was there to see them.
    pub fn remember(&mut self, shape: &Shape, pods: u64) {
        self.view.planner.learn(shape, pods);
    }

    /// Shows the whole workload in advance to a policy that is defined that way.
    pub fn foresee<'a>(&mut self, workload: impl Iterator<Item = &'a Shape>) {
        self.view.planner.foresee(workload);
    }

    pub fn now(&self) -> Millis {
        self.view.now
    }

    /// Their books show only the room that no hold needs.
    pub fn nodes(&self) -> &[NodeState] {
        self.view.planner.nodes()
    }

    pub fn is_placed(&self, pod: PodUid) -> bool {
        self.view.claims.get(pod).is_some()
    }

    pub fn node_name(&self, id: NodeId) -> Option<&str> {
        self.view.planner.node(id).map(|node| node.spec.name.as_str())
    }

    /// The fewest pods that, by ending soonest, would make room for `group`; `None` if none would.
    pub fn in_the_way(&mut self, group: &Group) -> Option<Vec<PodUid>> {
        reserve::in_the_way(&mut self.view, group)
    }

    /// The ceilings that a group's queue puts on it, once the pods that are leaving have gone.
    pub fn ceilings(&self, group: &Group) -> Vec<Ceiling> {
        Asking::new(&self.view, group)
            .map_or(Vec::new(), |asking| asking.ceilings(&self.view.tree, false))
    }

    /// Whether what the commit does not check still allows a group that was planned a while ago:
    /// ports, pod affinity, spread, and the guarantees of other queues.
    pub fn still_allows(&self, group: &Group, planned: &PlannedGroup) -> bool {
        let Some(asking) = Asking::new(&self.view, group) else { return false };
        let placements = planned.members.iter().map(|(_, placement)| placement);
        let places = planned.members.iter().map(|(member, placement)| (&*member.shape, placement));
        asking.has_quota_for(&self.view.tree, placements)
            && asking.company.is_none_or(|company| self.view.planner.suits(company, places))
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        match event {
            Event::Changed(changes) => {
                self.view.take_in(changes);
                Vec::new()
            }
            Event::Offered(batch) => self.plan(batch),
            Event::Committed(done) => self.settle(&done),
        }
    }

    fn plan(&mut self, batch: Batch) -> Vec<Effect> {
        for order in &batch.orders {
            let planned = orders::carry_out(&mut self.view, order);
            self.record(GroupResult::Done, Some(planned).filter(|planned| !planned.only_places()));
        }
        self.plan_groups(&batch.groups);
        if self.uncommitted.is_empty() {
            return self.settle(&[]);
        }
        let groups: Vec<_> = self.uncommitted.iter().map(|(_, group)| group.clone()).collect();
        let nodes = groups.iter().flat_map(PlannedGroup::preempted_nodes);
        let there = nodes.flat_map(|node| self.view.claims.on(node));
        let staying = there.filter(|claim| !claim.is_leaving).map(|claim| claim.pod);
        let victims = groups.iter().flat_map(|group| &group.evictions).map(|own| own.pod);
        let (edition, known_pods) = (self.view.edition, staying.chain(victims).collect());
        vec![Effect::Commit(Plan { edition, groups, known_pods, ..Plan::default() })]
    }

    fn record(&mut self, verdict: GroupResult, planned: Option<PlannedGroup>) {
        self.uncommitted.extend(planned.map(|planned| (self.verdicts.len(), planned)));
        self.verdicts.push(verdict);
    }

    fn plan_groups(&mut self, groups: &[Group]) {
        let queues: HashSet<&str> = groups.iter().map(|group| &*group.queue).collect();
        let keeps_in_step = queues.len() <= QUEUES_KEPT_IN_STEP;
        let mut refused_lanes: HashMap<LaneId, WaitFor> = HashMap::default();
        let (mut refused_gangs, mut refused_queue, mut is_over) = (0, None, false);
        self.view.begin_batch();
        for group in groups {
            for member in group.members.iter().filter(|member| member.first_try) {
                self.view.planner.learn(&member.shape, 1);
            }
            let lone_lane = match &group.members[..] {
                [member] if self.view.holds.of(member.uid).is_none() => Some(member.lane),
                _ => None,
            };
            is_over |= refused_gangs >= REFUSED_GANGS_MAX || self.view.effort > EFFORT_MAX;
            let is_out_of_turn = refused_queue.is_some_and(|queue| queue != &group.queue);
            let (verdict, planned) = match lone_lane.and_then(|lane| refused_lanes.get(&lane)) {
                Some(&wait_for) => (GroupResult::Refused { wait_for, reason: None }, None),
                None if is_over || is_out_of_turn => (GroupResult::Deferred, None),
                None => decide::decide(&mut self.view, group),
            };
            match &verdict {
                GroupResult::Refused { wait_for, .. } => {
                    refused_lanes.extend(lone_lane.map(|lane| (lane, *wait_for)));
                    refused_gangs += usize::from(group.members.len() > 1);
                    refused_queue = refused_queue.or(keeps_in_step.then_some(&group.queue));
                }
                GroupResult::Deferred => {}
                // It has taken the turn that its queue was owed.
                _ => is_over |= refused_queue.is_some() && queues.len() > 1,
            }
            self.record(verdict, planned);
        }
    }

    fn settle(&mut self, done: &[bool]) -> Vec<Effect> {
        let mut verdicts = std::mem::take(&mut self.verdicts);
        let (mut nodes, mut pods, mut holds) = (Vec::new(), Vec::new(), Vec::new());
        let (mut first_lost, mut is_new_edition) = (None, false);
        for (at, (position, group)) in std::mem::take(&mut self.uncommitted).into_iter().enumerate()
        {
            if done.get(at) == Some(&true) {
                is_new_edition |= !group.only_places();
                continue;
            }
            nodes.extend(group.members.iter().map(|(_, placement)| placement.node));
            pods.extend(group.members.iter().map(|(member, _)| member.uid));
            pods.extend(group.evictions.iter().map(|eviction| eviction.pod));
            holds.extend(group.ended_reservations.into_iter().chain(group.hold.map(|hold| hold.id())));
            verdicts[position] = GroupResult::Retry;
            first_lost.get_or_insert(position);
        }
        self.view.edition += i64::from(is_new_edition);
        let Some(first_lost) = first_lost else { return vec![Effect::Answer(verdicts)] };
        // These were refused for want of room that turned out not to be taken.
        for verdict in &mut verdicts[first_lost..] {
            if matches!(verdict, GroupResult::Refused { .. }) {
                *verdict = GroupResult::Retry;
            }
        }
        vec![Effect::Reread { nodes, pods, holds }, Effect::Answer(verdicts)]
    }
}
