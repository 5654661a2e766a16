//! Places one group that asks for plugins: their capacity narrows the nodes, the core plans, the
//! plugins book their parts, and the ledger commits it all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use berth_bus::{Code, Failure, Topic};
use berth_ledger::Epoch;
use berth_manifest::plugin_answer::Capacities;
use berth_model::batch::{Group, Plan, GroupResult, WaitFor};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use serde_json::Value;

use super::desk::plugins_of;
use super::{Turn, UsageChange};
use crate::observe::{self, Times};
use crate::placer::{Placer, Trial};
use crate::service::Service;

/// A plugin, and a request to it.
type Ask = (String, String);
/// The members that a plan puts on each node, for each ask.
type Spread = BTreeMap<(Ask, String), (NodeId, Vec<PodUid>)>;

fn asks_of(shape: &Shape) -> impl Iterator<Item = Ask> {
    shape.plugins.clone().into_iter()
}

fn parsed((_, request): &Ask) -> Value {
    serde_json::from_str(request).unwrap_or_default()
}

fn spread(placer: &Placer, group: &Group, plan: &Plan) -> Spread {
    let (mut spread, planned) = (Spread::new(), &plan.groups[0]);
    let placed = planned.members.iter().map(|(member, at)| (member.uid, at.node));
    let held = planned.hold.iter().flat_map(|hold| &hold.members).map(|(uid, at)| (*uid, at.node));
    let nodes: BTreeMap<PodUid, NodeId> = placed.chain(held).collect();
    for (member, node) in
        group.members.iter().filter_map(|member| Some((member, *nodes.get(&member.uid)?)))
    {
        let name = placer.core.node_name(node).unwrap_or_default();
        for ask in asks_of(&member.shape) {
            spread.entry((ask, name.to_owned())).or_insert((node, Vec::new())).1.push(member.uid);
        }
    }
    spread
}

/// Rules `nodes` out for the members that `is_affected`, and for those keeps like shapes shared.
fn bar(group: &mut Group, nodes: &[&str], is_affected: impl Fn(PodUid, &Shape) -> bool) {
    let mut narrowed: Vec<(Arc<Shape>, Arc<Shape>)> = Vec::new();
    for member in group.members.iter_mut().filter(|member| is_affected(member.uid, &member.shape)) {
        let at = narrowed
            .iter()
            .position(|(old, _)| Arc::ptr_eq(old, &member.shape))
            .unwrap_or_else(|| {
                let mut shape = Shape::clone(&member.shape);
                let barred = Arc::make_mut(&mut shape.constraints).barred.get_or_insert_default();
                barred.extend(nodes.iter().map(|node| (*node).to_owned()));
                narrowed.push((member.shape.clone(), Arc::new(shape)));
                narrowed.len() - 1
            });
        member.shape = narrowed[at].1.clone();
    }
}

impl Service {
    /// `turn` is taken when first needed, and kept for the next group.
    pub(super) async fn place_with_plugins(
        &self,
        epoch: Epoch,
        mut group: Group,
        turn: &mut Option<Turn>,
    ) -> GroupResult {
        // A policy cannot weigh what a plugin rules out, and a refusal may be passed on later.
        group.members.iter_mut().for_each(|member| member.first_try = false);
        group.explain = true;
        match self.try_to_place(epoch, group.clone(), turn).await {
            Ok(verdict) => verdict,
            Err(failure) if failure.code() == Code::Invalid => {
                let reason = Reason::new(Cause::PluginUnavailable, failure.message);
                self.refuse(epoch, group, reason).await.unwrap_or(GroupResult::Retry)
            }
            Err(failure) => {
                tracing::debug!("placing with plugins: {}", failure.message);
                GroupResult::Refused { wait_for: WaitFor::default(), reason: None }
            }
        }
    }

    /// Through the core, which gives up any room that is held for the group.
    async fn refuse(
        &self,
        epoch: Epoch,
        mut group: Group,
        reason: Reason,
    ) -> Result<GroupResult, Failure> {
        for member in group.members.iter_mut().filter(|member| !member.shape.plugins.is_empty()) {
            Arc::make_mut(&mut member.shape).blocker = Some(reason.clone());
        }
        let trial = self.current().await?.try_out(group.clone()).await?;
        match trial {
            Trial::Plan(plan) => self.commit(epoch, &group, &plan, SystemTime::now()).await,
            Trial::GroupResult(verdict) => Ok(verdict),
        }
    }

    async fn try_to_place(
        &self,
        epoch: Epoch,
        mut group: Group,
        turn: &mut Option<Turn>,
    ) -> Result<GroupResult, Failure> {
        let (names, received) = (plugins_of(&group), SystemTime::now());
        let plugins =
            names.iter().map(|name| self.plugins.get(name)).collect::<Result<Vec<_>, _>>()?;
        let turn = match turn {
            Some(turn) => turn,
            None => turn.insert(self.turn(&names).await?),
        };
        let asks: BTreeSet<Ask> =
            group.members.iter().flat_map(|member| asks_of(&member.shape)).collect();
        let mut capacities = BTreeMap::new();
        for plugin in plugins {
            let nodes = self.settled_nodes(turn, plugin).await?;
            for ask in asks.iter().filter(|ask| ask.0 == plugin.name) {
                capacities.insert(ask.clone(), plugin.capacities(&nodes, &parsed(ask)).await?);
            }
        }
        let (mut plan, spread) = match self.plan_within(&mut group, &capacities).await? {
            (Trial::Plan(plan), spread) => (plan, spread),
            (Trial::GroupResult(verdict), _) => return Ok(verdict),
        };
        if plan.groups[0].members.is_empty() {
            return self.commit(epoch, &group, &plan, received).await;
        }

        let places: Vec<_> =
            spread.iter().map(|(((plugin, _), _), (node, _))| (plugin.as_str(), *node)).collect();
        let intents = turn.intend(&places, false).await?;
        for ((ask, node), (_, pods)) in &spread {
            let plugin = self.plugins.get(&ask.0)?;
            let parts = plugin.deploy(node, pods.len(), &parsed(ask)).await?;
            plugin
                .set_usage(
                    node,
                    &Vec::from_iter(parts.iter().map(|part| &part.workload)),
                    UsageChange::Add,
                )
                .await?;
            for (pod, part) in pods.iter().zip(parts) {
                plan.plugin_parts.entry(*pod).or_default().insert(plugin.name.clone(), part);
            }
        }
        turn.check().await?;
        let verdict = self.commit(epoch, &group, &plan, received).await?;
        if verdict != GroupResult::Retry {
            // If this fails, books that are right are repaired.
            let _ = turn.fulfil(&intents).await;
        }
        Ok(verdict)
    }

    /// The core knows only which nodes are barred. Where it puts more members on a node than a plugin
    /// allows, that node is barred to all but those that fit, and it plans again.
    async fn plan_within(
        &self,
        group: &mut Group,
        capacities: &BTreeMap<Ask, Capacities>,
    ) -> Result<(Trial, Spread), Failure> {
        let room = |ask: &Ask, node: &str| {
            capacities[ask].nodes.get(node).map_or(0, |own| own.copies) as usize
        };
        let makes = |shape: &Shape, ask: &Ask| shape.plugins.get(&ask.0) == Some(&ask.1);
        let verdict = |verdict| Ok((Trial::GroupResult(verdict), Spread::new()));
        loop {
            let mut placer = self.current().await?;
            if group.members.iter().any(|member| placer.core.is_placed(member.uid)) {
                return verdict(GroupResult::Retry);
            }
            for ask in capacities.keys() {
                let nodes = placer.core.nodes().iter().map(|node| node.spec.name.as_str());
                bar(
                    group,
                    &Vec::from_iter(nodes.filter(|node| room(ask, node) == 0)),
                    |_, shape| makes(shape, ask),
                );
            }
            let plan = match placer.try_out(group.clone()).await? {
                Trial::Plan(plan) => plan,
                Trial::GroupResult(own) => return verdict(own),
            };
            let (spread, mut is_within) = (spread(&placer, group, &plan), true);
            for (ask, Capacities { total, .. }) in capacities {
                let needed: usize = spread
                    .iter()
                    .filter(|(key, _)| key.0 == *ask)
                    .map(|(_, own)| own.1.len())
                    .sum();
                if needed as u64 > *total {
                    let message = format!(
                        "{} must start together, and resource plugin {} has capacity for {total}",
                        counted(needed, "pod"),
                        ask.0
                    );
                    let reason = Some(Reason::new(Cause::InsufficientResources, message));
                    return verdict(GroupResult::Refused {
                        wait_for: WaitFor { room: true, ..WaitFor::default() },
                        reason,
                    });
                }
            }
            for ((ask, node), (_, pods)) in
                spread.iter().filter(|((ask, node), own)| own.1.len() > room(ask, node))
            {
                let (kept, before) = (&pods[..room(ask, node)], group.members.clone());
                bar(group, &[node], |pod, shape| makes(shape, ask) && !kept.contains(&pod));
                if before.iter().zip(&group.members).all(|(old, new)| old.shape == new.shape) {
                    return verdict(GroupResult::Retry);
                }
                is_within = false;
            }
            if is_within {
                return Ok((Trial::Plan(plan), spread));
            }
        }
    }

    /// Both cores hear of it from the journal.
    async fn commit(
        &self,
        epoch: Epoch,
        group: &Group,
        plan: &Plan,
        received: SystemTime,
    ) -> Result<GroupResult, Failure> {
        let times = Times { received, planned: SystemTime::now() };
        // Batches have gone on while the plugins were asked. The lock keeps them out from here on.
        let placer = self.current().await?;
        if !placer.core.still_allows(group, &plan.groups[0]) {
            return Ok(GroupResult::Retry);
        }
        let done = self.ledger.commit(epoch, plan).await?;
        observe::committed(&plan.groups, &done, times, |id| placer.core.node_name(id));
        drop(placer);
        self.bus.announce(Topic::Placed).await;
        let members: Vec<PodUid> =
            plan.groups[0].members.iter().map(|(member, _)| member.uid).collect();
        Ok(match done.placed[..] {
            [true] if members.is_empty() => GroupResult::Done,
            [true] => GroupResult::Placed(members),
            _ => GroupResult::Retry,
        })
    }
}
