//! Places one group that asks for plugins: the plugins' capacity narrows the nodes, the core plans,
//! the plugins allocate their resources, and the ledger commits it all.

use std::sync::Arc;
use std::time::SystemTime;

use berth_bus::{Code, Failure, Topic};
use berth_ledger::{Epoch, PluginLease};
use berth_model::batch::{Group, GroupResult, Plan, WaitFor};
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason};
use berth_scheduler::allocator::plugin_limits::{
    NodeMembers, PlanCheck, PluginCapacity, PluginDemand, PluginLimits, PluginRequest,
};
use serde_json::Value;

use super::plugins_of;
use crate::observe::{self, BatchTimes};
use crate::placer::DryRun;
use crate::plugins::{LeaseGuard, UsageChange};
use crate::service::Service;

fn parsed(request: &PluginRequest) -> Value {
    serde_json::from_str(&request.json).unwrap_or_default()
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
            DryRun::WouldCommit(plan) => {
                self.commit(epoch, &group, &plan, None, SystemTime::now()).await
            }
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
        let requests = PluginRequest::of_group(&group);
        let mut limits = PluginLimits::default();
        for plugin in plugins {
            let nodes = plugin.synced_nodes(&self.ledger, lease).await?;
            for request in requests.iter().filter(|request| request.plugin == plugin.name) {
                let answer = plugin.capacities(&nodes, &parsed(request)).await?;
                let by_node = answer.nodes.into_iter().map(|(node, fit)| (node, fit.copies));
                let capacity = PluginCapacity { by_node: by_node.collect(), total: answer.total };
                limits.0.insert(request.clone(), capacity);
            }
        }
        let (mut plan, demand) = match self.plan_within(&mut group, &limits).await? {
            (DryRun::WouldCommit(plan), demand) => (plan, demand),
            (DryRun::Decided(result), _) => return Ok(result),
        };
        if plan.groups[0].members.is_empty() {
            return self.commit(epoch, &group, &plan, None, received).await;
        }

        let targets: Vec<_> = demand
            .iter()
            .map(|((request, _), members)| (request.plugin.as_str(), members.node))
            .collect();
        let intents = lease.record_intents(&targets, false).await?;
        for ((request, node), NodeMembers { pods, .. }) in &demand {
            let plugin = self.plugins.get(&request.plugin)?;
            let allocations =
                plugin.calculate_allocations(node, pods.len(), &parsed(request)).await?;
            let workloads =
                Vec::from_iter(allocations.iter().map(|allocation| &allocation.workload));
            plugin.set_usage(node, &workloads, UsageChange::Add).await?;
            for (pod, allocation) in pods.iter().zip(allocations) {
                plan.plugin_allocations
                    .entry(*pod)
                    .or_default()
                    .insert(plugin.name.clone(), allocation);
            }
        }
        let result = self.commit(epoch, &group, &plan, Some(lease), received).await?;
        if result != GroupResult::Retry {
            // An intent that is left behind only causes a needless repair.
            let _ = lease.clear_intents(&intents).await;
        }
        Ok(result)
    }

    async fn plan_within(
        &self,
        group: &mut Group,
        limits: &PluginLimits,
    ) -> Result<(DryRun, PluginDemand), Failure> {
        let decided = |result| Ok((DryRun::Decided(result), PluginDemand::new()));
        loop {
            let mut placer = self.synced_placer().await?;
            limits.exclude_full_nodes(&placer.core, group);
            let plan = match placer.dry_run(group.clone()).await? {
                DryRun::WouldCommit(plan) => plan,
                DryRun::Decided(result) => return decided(result),
            };
            match limits.check(&placer.core, group, &plan) {
                PlanCheck::Within(demand) => return Ok((DryRun::WouldCommit(plan), demand)),
                PlanCheck::Decided(result) => return decided(result),
                PlanCheck::PlanAgain => {}
            }
        }
    }

    /// Commits outside any batch, so both cores learn of the commit from the journal. `lease` is
    /// the one under which the plan's plugin allocations were made, if it has any.
    async fn commit(
        &self,
        epoch: Epoch,
        group: &Group,
        plan: &Plan,
        lease: Option<&PluginLease>,
        received: SystemTime,
    ) -> Result<GroupResult, Failure> {
        let times = BatchTimes { received, planned: SystemTime::now() };
        // The placer is locked first: a batch that had it would wait for the exclusive commit.
        let mut placer = self.placer.lock().await;
        let exclusive = self.ledger.begin_exclusive_commit(epoch, lease).await?;
        // Batches have gone on while the plugins were asked.
        placer.catch_up().await?;
        if !placer.core.still_allows(group, plan) {
            return Ok(GroupResult::Retry);
        }
        let committed = exclusive.commit(plan).await?;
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
