//! Keeps a group's plan within what its resource plugins have free.
//!
//! The core knows only which nodes a pod may not use. Where it puts more members on a node than a
//! plugin allows, the node is excluded for all but the members that fit, and the core plans again.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::batch::{Group, GroupResult, Member, Plan, WaitFor};
use berth_model::node::NodeId;
use berth_model::pod::{LaneId, PodUid};
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::strategy::StrategyKind;

use super::Core;

/// What a pod asks of one plugin.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PluginRequest {
    pub plugin: String,
    pub json: String,
}

impl PluginRequest {
    pub fn of_group(group: &Group) -> BTreeSet<Self> {
        group.members.iter().flat_map(|member| Self::of_shape(&member.shape)).collect()
    }

    fn of_shape(shape: &Shape) -> impl Iterator<Item = Self> {
        shape.plugins.clone().into_iter().map(|(plugin, json)| Self { plugin, json })
    }

    fn is_made_by(&self, member: &Member) -> bool {
        member.shape.plugins.get(&self.plugin) == Some(&self.json)
    }
}

/// How many more pods with one request a plugin can take.
pub struct PluginCapacity {
    /// A node that is absent takes no pods.
    pub by_node: BTreeMap<String, u64>,
    /// Less than the sum over the nodes, if they share one pool.
    pub total: u64,
}

/// The plugins' answers for each request of one group.
#[derive(Default)]
pub struct PluginLimits(pub BTreeMap<PluginRequest, PluginCapacity>);

pub struct NodeMembers {
    pub node: NodeId,
    pub pods: Vec<PodUid>,
}

/// The members that a plan puts on each node, by plugin request and node name.
pub type PluginDemand = BTreeMap<(PluginRequest, String), NodeMembers>;

pub enum PlanCheck {
    Within(PluginDemand),
    /// More nodes have been excluded for some members.
    PlanAgain,
    /// The group's result needs no commit.
    Decided(GroupResult),
}

impl PluginLimits {
    fn copies_on(&self, request: &PluginRequest, node: &str) -> usize {
        self.0[request].by_node.get(node).copied().unwrap_or(0) as usize
    }

    /// Must precede each plan, since the core refuses a pod whose plugins have not answered.
    pub fn exclude_full_nodes(&self, core: &Core, group: &mut Group) {
        for request in self.0.keys() {
            let nodes = core.nodes().iter().map(|node| node.spec.name.as_str());
            let full = Vec::from_iter(nodes.filter(|node| self.copies_on(request, node) == 0));
            exclude_nodes(group, &full, |member| request.is_made_by(member));
        }
    }

    /// `plan` is the core's plan for `group` alone.
    pub fn check(&self, core: &Core, group: &mut Group, plan: &Plan) -> PlanCheck {
        let demand = demand_of(core, group, plan);
        if let Some(result) = self.total_exceeded(&demand) {
            return PlanCheck::Decided(result);
        }
        let mut is_within = true;
        for ((request, node), NodeMembers { pods, .. }) in &demand {
            let copies = self.copies_on(request, node);
            if pods.len() <= copies {
                continue;
            }
            let before = group.members.clone();
            let kept = if takes_whole_count_per_node(core, group) {
                Vec::new()
            } else {
                members_to_keep(group, node, pods, copies)
            };
            exclude_nodes(group, &[node], |member| {
                request.is_made_by(member) && !kept.contains(&member.uid)
            });
            let is_unchanged = (before.iter().zip(&group.members))
                .all(|(old, new)| old.shape.fit_key_ref() == new.shape.fit_key_ref());
            if is_unchanged {
                return PlanCheck::Decided(GroupResult::Retry);
            }
            is_within = false;
        }
        if is_within { PlanCheck::Within(demand) } else { PlanCheck::PlanAgain }
    }

    /// The result for a group that needs more of some plugin than the whole cluster has.
    fn total_exceeded(&self, demand: &PluginDemand) -> Option<GroupResult> {
        for (request, PluginCapacity { total, .. }) in &self.0 {
            let of_request = demand.iter().filter(|((other, _), _)| other == request);
            let needed: usize = of_request.map(|(_, members)| members.pods.len()).sum();
            if needed as u64 > *total {
                let message = format!(
                    "{} must start together, and resource plugin {} has capacity for {total}",
                    counted(needed, "pod"),
                    request.plugin
                );
                return Some(GroupResult::Unschedulable {
                    wait_for: WaitFor { capacity: true, ..WaitFor::default() },
                    reason: Some(Reason::new(Cause::InsufficientResources, message)),
                });
            }
        }
        None
    }
}

fn demand_of(core: &Core, group: &Group, plan: &Plan) -> PluginDemand {
    let planned = &plan.groups[0];
    let placed = planned.members.iter().map(|(member, placement)| (member.uid, placement.node));
    let reserved = planned
        .reservation
        .iter()
        .flat_map(|reservation| &reservation.members)
        .map(|(uid, placement)| (*uid, placement.node));
    let nodes: BTreeMap<PodUid, NodeId> = placed.chain(reserved).collect();
    let mut demand = PluginDemand::new();
    for member in &group.members {
        let Some(&node) = nodes.get(&member.uid) else { continue };
        let name = core.node_name(node).unwrap_or_default();
        for request in PluginRequest::of_shape(&member.shape) {
            let on_node = demand.entry((request, name.to_owned()));
            on_node.or_insert(NodeMembers { node, pods: Vec::new() }).pods.push(member.uid);
        }
    }
    demand
}

/// Under these strategies, a node that cannot take its count of members takes none.
fn takes_whole_count_per_node(core: &Core, group: &Group) -> bool {
    let binding = group.gang.as_ref().and_then(|gang| core.view.bindings.get(gang));
    let strategy = binding.and_then(|binding| binding.spec.strategy);
    strategy
        .is_some_and(|strategy| matches!(strategy.kind, StrategyKind::Each | StrategyKind::Fill))
}

/// The `copies` members that may still use `node`, on which the plan has put `planned`.
///
/// Members of one lane can stand in for each other. Those with the most excluded nodes are kept, or
/// else the same few would be kept everywhere, and the rest nowhere.
fn members_to_keep(group: &Group, node: &str, planned: &[PodUid], copies: usize) -> Vec<PodUid> {
    let planned: BTreeSet<&PodUid> = planned.iter().collect();
    let planned_members = group.members.iter().filter(|member| planned.contains(&member.uid));
    let lanes: BTreeSet<LaneId> = planned_members.map(|member| member.lane).collect();
    let mut candidates = Vec::new();
    for member in group.members.iter().filter(|member| lanes.contains(&member.lane)) {
        let excluded = member.shape.constraints.plugin_excluded_nodes.as_ref();
        if !excluded.is_some_and(|nodes| nodes.contains(node)) {
            let exclusions = excluded.map_or(0, BTreeSet::len);
            candidates.push((Reverse((exclusions, planned.contains(&member.uid))), member.uid));
        }
    }
    candidates.sort_by_key(|(rank, _)| *rank);
    candidates.into_iter().take(copies).map(|(_, uid)| uid).collect()
}

/// Rules `nodes` out for the affected members. Members that shared a shape still share one.
fn exclude_nodes(group: &mut Group, nodes: &[&str], is_affected: impl Fn(&Member) -> bool) {
    let mut replacements: Vec<(Arc<Shape>, Arc<Shape>)> = Vec::new();
    for member in group.members.iter_mut().filter(|member| is_affected(member)) {
        if let Some((_, new)) = replacements.iter().find(|(old, _)| Arc::ptr_eq(old, &member.shape))
        {
            member.shape = new.clone();
            continue;
        }
        let mut shape = Shape::clone(&member.shape);
        let constraints = Arc::make_mut(&mut shape.constraints);
        let excluded = constraints.plugin_excluded_nodes.get_or_insert_default();
        excluded.extend(nodes.iter().map(|node| (*node).to_owned()));
        let old = std::mem::replace(&mut member.shape, Arc::new(shape));
        replacements.push((old, member.shape.clone()));
    }
}

#[cfg(test)]
mod tests {
    use berth_model::allocation::Allocation;
    use berth_model::amounts::Amounts;
    use berth_model::batch::Batch;
    use berth_model::changes::{Changes, NodeState, QueueState};
    use berth_model::names;
    use berth_model::node::{Capacity, NodeSpec};
    use berth_model::queue::{Binding, BindingKey, BindingSpec, QueueSpec};
    use berth_model::strategy::Strategy;
    use berth_model::time::Timestamp;
    use berth_model::usage::NodeUsage;

    use super::*;
    use crate::allocator::{Effect, Event, Options};

    fn cores(count: i128) -> Amounts {
        Amounts::from_iter([(names::CPU, count * 1000)])
    }

    fn gang_key() -> BindingKey {
        BindingKey::new("default", "gang")
    }

    /// Each node has the CPU for the whole gang, so only the plugin keeps members apart.
    fn core_with_nodes(count: usize, strategy: Option<Strategy>) -> Core {
        let node = |number: usize| NodeState {
            id: NodeId(number as i64),
            spec: Arc::new(NodeSpec { name: format!("n{number}"), ..NodeSpec::default() }),
            usage: NodeUsage { capacity: cores(64), ..NodeUsage::default() },
        };
        let nodes = Vec::from_iter((0..count).map(node));
        let queue = QueueState {
            name: names::DEFAULT_QUEUE.to_owned(),
            spec: QueueSpec::default(),
            used: Amounts::default(),
            is_over_budget: false,
            past_usage: None,
        };
        let spec = BindingSpec { strategy, ..BindingSpec::default() };
        let mut core = Core::new(Options::default());
        core.step(Event::Changed(Changes {
            capacity: Some(Capacity::of(nodes.iter().map(|node| &node.usage))),
            nodes,
            queues: vec![queue],
            bindings: vec![Binding::new(gang_key(), spec, None)],
            ..Changes::default()
        }));
        core
    }

    fn gang(size: usize) -> Group {
        let shape = Arc::new(Shape {
            resources: Arc::new(cores(1)),
            plugins: [("seats".to_owned(), "{}".to_owned())].into(),
            ..Shape::default()
        });
        let member = |number| Member {
            uid: PodUid::numbered(number),
            lane: LaneId(Default::default()),
            shape: shape.clone(),
            duration: None,
            evictions: 0,
            first_try: false,
        };
        Group {
            queue: names::DEFAULT_QUEUE.into(),
            min_members: size,
            members: (0..size).map(member).collect(),
            gang: Some(Arc::new(gang_key())),
            waiting: size,
            ..Group::default()
        }
    }

    /// How many members each node gets, or `None` if the gang must wait.
    fn place(size: usize, seats: &[u64], strategy: Option<Strategy>) -> Option<Vec<u64>> {
        let mut group = gang(size);
        let by_node = seats.iter().enumerate().map(|(node, seats)| (format!("n{node}"), *seats));
        let capacity = PluginCapacity { by_node: by_node.collect(), total: seats.iter().sum() };
        let request = PluginRequest::of_group(&group).pop_first().unwrap();
        let limits = PluginLimits([(request, capacity)].into());
        loop {
            let mut core = core_with_nodes(seats.len(), strategy);
            limits.exclude_full_nodes(&core, &mut group);
            let batch = Batch { directives: Vec::new(), groups: vec![group.clone()] };
            let Some(Effect::Commit(plan)) = core.step(Event::Offered(batch)).pop() else {
                return None;
            };
            match limits.check(&core, &mut group, &plan) {
                PlanCheck::PlanAgain => {}
                PlanCheck::Decided(_) => return None,
                PlanCheck::Within(demand) => {
                    let mut counts = vec![0; seats.len()];
                    for NodeMembers { node, pods } in demand.into_values() {
                        counts[node.0 as usize] = pods.len() as u64;
                    }
                    return Some(counts);
                }
            }
        }
    }

    #[test]
    fn a_gang_can_take_every_seat_and_no_more() {
        for seats in [&[2, 1][..], &[1, 2], &[2, 2], &[2, 2, 2], &[1, 3, 0, 2], &[3, 1, 1, 4, 2]] {
            let total = seats.iter().sum::<u64>() as usize;
            assert_eq!(place(total, seats, None).as_deref(), Some(seats));
            assert_eq!(place(total + 1, seats, None), None, "{seats:?}");
        }
    }

    #[test]
    fn a_node_with_too_few_seats_for_a_strategys_count_takes_no_member() {
        for kind in [StrategyKind::Each, StrategyKind::Fill] {
            let strategy = Some(Strategy { kind, per_node: Some(2), nodes: None });
            assert_eq!(place(2, &[1, 2], strategy), Some(vec![0, 2]), "{kind}");
            assert_eq!(place(2, &[2, 1], strategy), Some(vec![2, 0]), "{kind}");
            assert_eq!(place(2, &[1, 1], strategy), None, "{kind}");
        }
    }

    #[test]
    fn a_gangs_plan_is_void_once_another_member_has_started() {
        let mut group = gang(2);
        exclude_nodes(&mut group, &[], |_| true);
        let batch = Batch { directives: Vec::new(), groups: vec![group.clone()] };
        let effect = core_with_nodes(2, None).step(Event::Offered(batch)).pop();
        let Some(Effect::Commit(plan)) = effect else { panic!("the gang fits") };

        let mut core = core_with_nodes(2, None);
        assert!(core.still_allows(&group, &plan));
        let planned = &plan.groups[0];
        let (member, placement) = &planned.members[0];
        let started = Allocation {
            pod: PodUid::numbered(2),
            queue: planned.queue.clone(),
            placement: placement.clone(),
            meta: planned.meta_of(member),
            started_at: Timestamp::default(),
            ends_at: None,
            grace_ends_at: None,
        };
        let allocations = vec![Arc::new(started)];
        core.step(Event::Changed(Changes { allocations, ..Changes::default() }));
        assert!(!core.still_allows(&group, &plan));
    }
}
