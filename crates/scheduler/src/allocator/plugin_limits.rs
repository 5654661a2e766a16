//! Keeps a group's plan within what its resource plugins have free.
//!
//! The core knows only which nodes a pod may not use. Where it puts more members on a node than a
//! plugin allows, the node is excluded for all but the members that fit, and the core plans again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::batch::{Group, GroupResult, Member, Plan, WaitFor};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;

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
            exclude_nodes(group, &[node], |member| {
                request.is_made_by(member) && !pods[..copies].contains(&member.uid)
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
