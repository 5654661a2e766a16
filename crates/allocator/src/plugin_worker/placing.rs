//! Places one group that asks for plugins: the plugins' capacity narrows the nodes, the core plans,
//! the plugins allocate their parts, and the ledger commits it all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use berth_bus::{Code, Failure, Topic};
use berth_ledger::Epoch;
use berth_manifest::plugin_answer::Capacities;
use berth_model::batch::{Group, GroupResult, Member, Plan, WaitFor};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_scheduler::allocator::Core;
use serde_json::Value;

use super::plugins_of;
use crate::observe::{self, BatchTimes};
use crate::placer::DryRun;
use crate::plugins::{LeaseGuard, UsageChange};
use crate::service::Service;

/// What a pod asks of one plugin.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct PluginRequest {
    plugin: String,
    json: String,
}

impl PluginRequest {
    fn all_of(shape: &Shape) -> impl Iterator<Item = Self> {
        shape.plugins.clone().into_iter().map(|(plugin, json)| Self { plugin, json })
    }

    fn is_made_by(&self, member: &Member) -> bool {
        member.shape.plugins.get(&self.plugin) == Some(&self.json)
    }

    fn parsed(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }
}

struct NodeMembers {
    node: NodeId,
    pods: Vec<PodUid>,
}

/// The members that a plan puts on each node, by plugin request and node name.
type Demand = BTreeMap<(PluginRequest, String), NodeMembers>;

fn demand_of(core: &Core, group: &Group, plan: &Plan) -> Demand {
    let planned = &plan.groups[0];
    let placed = planned.members.iter().map(|(member, placement)| (member.uid, placement.node));
    let reserved = planned
        .reservation
        .iter()
        .flat_map(|reservation| &reservation.members)
        .map(|(uid, placement)| (*uid, placement.node));
    let nodes: BTreeMap<PodUid, NodeId> = placed.chain(reserved).collect();
    let mut demand = Demand::new();
    for member in &group.members {
        let Some(&node) = nodes.get(&member.uid) else { continue };
        let name = core.node_name(node).unwrap_or_default();
        for request in PluginRequest::all_of(&member.shape) {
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

/// The result for a group that needs more of some plugin than the whole cluster has.
fn total_exceeded(
    demand: &Demand,
    capacities: &BTreeMap<PluginRequest, Capacities>,
) -> Option<GroupResult> {
    for (request, Capacities { total, .. }) in capacities {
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

impl Service {
    /// `lease` is acquired when first needed, and kept for the next group.
    pub(super) async fn place_with_plugins(
        &self,
        epoch: Epoch,
        mut group: Group,
        lease: &mut Option<LeaseGuard>,
    ) -> GroupResult {
        // A packing policy cannot weigh what a plugin rules out, so it must not learn from these pods.
        for member in &mut group.members {
            member.first_try = false;
        }
        // A refusal may be passed on with a later batch, which could need the reason.
        group.explain = true;
        match self.try_to_place(epoch, group.clone(), lease).await {
            Ok(result) => result,
            Err(failure) if failure.code() == Code::Invalid => {
                let reason = Reason::new(Cause::PluginUnavailable, failure.message);
                self.mark_unschedulable(epoch, group, reason).await.unwrap_or(GroupResult::Retry)
            }
            Err(failure) => {
                tracing::debug!("placing with plugins: {}", failure.message);
                GroupResult::Unschedulable { wait_for: WaitFor::default(), reason: None }
            }
        }
    }

    /// Goes through the core, which ends any reservation that the group has.
    async fn mark_unschedulable(
        &self,
        epoch: Epoch,
        mut group: Group,
        reason: Reason,
    ) -> Result<GroupResult, Failure> {
        for member in group.members.iter_mut().filter(|member| !member.shape.plugins.is_empty()) {
            Arc::make_mut(&mut member.shape).blocker = Some(reason.clone());
        }
        let dry_run = self.synced_placer().await?.dry_run(group.clone()).await?;
        match dry_run {
            DryRun::WouldCommit(plan) => self.commit(epoch, &group, &plan, SystemTime::now()).await,
            DryRun::Decided(result) => Ok(result),
        }
    }

    async fn try_to_place(
        &self,
        epoch: Epoch,
        mut group: Group,
        lease: &mut Option<LeaseGuard>,
    ) -> Result<GroupResult, Failure> {
        let received = SystemTime::now();
        let names = plugins_of(&group);
        let plugins =
            names.iter().map(|name| self.plugins.get(name)).collect::<Result<Vec<_>, _>>()?;
        let lease = match lease {
            Some(lease) => lease,
            None => lease.insert(LeaseGuard::acquire(&self.ledger, &names).await?),
        };
        let requests: BTreeSet<PluginRequest> =
            group.members.iter().flat_map(|member| PluginRequest::all_of(&member.shape)).collect();
        let mut capacities = BTreeMap::new();
        for plugin in plugins {
            let nodes = plugin.synced_nodes(&self.ledger, lease).await?;
            for request in requests.iter().filter(|request| request.plugin == plugin.name) {
                capacities
                    .insert(request.clone(), plugin.capacities(&nodes, &request.parsed()).await?);
            }
        }
        let (mut plan, demand) = match self.plan_within(&mut group, &capacities).await? {
            (DryRun::WouldCommit(plan), demand) => (plan, demand),
            (DryRun::Decided(result), _) => return Ok(result),
        };
        if plan.groups[0].members.is_empty() {
            return self.commit(epoch, &group, &plan, received).await;
        }

        let targets: Vec<_> = demand
            .iter()
            .map(|((request, _), members)| (request.plugin.as_str(), members.node))
            .collect();
        let intents = lease.record_intents(&targets, false).await?;
        for ((request, node), NodeMembers { pods, .. }) in &demand {
            let plugin = self.plugins.get(&request.plugin)?;
            let parts = plugin.deploy(node, pods.len(), &request.parsed()).await?;
            let workloads = Vec::from_iter(parts.iter().map(|part| &part.workload));
            plugin.set_usage(node, &workloads, UsageChange::Add).await?;
            for (pod, part) in pods.iter().zip(parts) {
                plan.plugin_allocations.entry(*pod).or_default().insert(plugin.name.clone(), part);
            }
        }
        lease.check().await?;
        let result = self.commit(epoch, &group, &plan, received).await?;
        if result != GroupResult::Retry {
            // An intent that is left behind only causes a needless repair.
            let _ = lease.clear_intents(&intents).await;
        }
        Ok(result)
    }

    /// The core knows only which nodes are excluded. Where it puts more members on a node than a
    /// plugin allows, the node is excluded for all but the members that fit, and the core plans again.
    async fn plan_within(
        &self,
        group: &mut Group,
        capacities: &BTreeMap<PluginRequest, Capacities>,
    ) -> Result<(DryRun, Demand), Failure> {
        let copies_on = |request: &PluginRequest, node: &str| {
            capacities[request].nodes.get(node).map_or(0, |fit| fit.copies) as usize
        };
        let decided = |result| Ok((DryRun::Decided(result), Demand::new()));
        loop {
            let mut placer = self.synced_placer().await?;
            if group.members.iter().any(|member| placer.core.has_allocation(member.uid)) {
                return decided(GroupResult::Retry);
            }
            for request in capacities.keys() {
                let nodes = placer.core.nodes().iter().map(|node| node.spec.name.as_str());
                let full = Vec::from_iter(nodes.filter(|node| copies_on(request, node) == 0));
                exclude_nodes(group, &full, |member| request.is_made_by(member));
            }
            let plan = match placer.dry_run(group.clone()).await? {
                DryRun::WouldCommit(plan) => plan,
                DryRun::Decided(result) => return decided(result),
            };
            let demand = demand_of(&placer.core, group, &plan);
            if let Some(result) = total_exceeded(&demand, capacities) {
                return decided(result);
            }
            let mut is_within = true;
            for ((request, node), NodeMembers { pods, .. }) in &demand {
                let copies = copies_on(request, node);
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
                    return decided(GroupResult::Retry);
                }
                is_within = false;
            }
            if is_within {
                return Ok((DryRun::WouldCommit(plan), demand));
            }
        }
    }

    /// Commits outside any batch, so both cores learn of the commit from the journal.
    async fn commit(
        &self,
        epoch: Epoch,
        group: &Group,
        plan: &Plan,
        received: SystemTime,
    ) -> Result<GroupResult, Failure> {
        let times = BatchTimes { received, planned: SystemTime::now() };
        // Batches have gone on while the plugins were asked. The lock keeps batches out from here on.
        let placer = self.synced_placer().await?;
        if !placer.core.still_allows(group, &plan.groups[0]) {
            return Ok(GroupResult::Retry);
        }
        let committed = self.ledger.commit(epoch, plan).await?;
        observe::committed(&plan.groups, &committed, times, &placer.core);
        drop(placer);
        self.bus.notify(Topic::Placed).await;
        let members: Vec<PodUid> =
            plan.groups[0].members.iter().map(|(member, _)| member.uid).collect();
        Ok(match committed.accepted[..] {
            [true] if members.is_empty() => GroupResult::Done,
            [true] => GroupResult::Placed(members),
            _ => GroupResult::Retry,
        })
    }
}
