//! Resizing a running pod, and rolling a resize back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{RequestId, RunningPod};
use berth_lifecycle::resize::{ResizeAction, ResizeOutcome, ResizeTicket, Undo};
use berth_model::plugins::PluginAllocations;
use serde_json::Value;

use super::{Reply, check_name, has_sign, plugin_request, request_id};
use crate::plugins::{LeaseGuard, UsageChange};
use crate::service::Service;

const AGENT_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(25);
const CHANGED: pb::Resized = pb::Resized { changed: true, pending: false };

type PodName<'a> = (&'a str, &'a str);

fn pod_name<'a>(namespace: &'a str, name: &'a str) -> Reply<PodName<'a>> {
    let namespace =
        if namespace.is_empty() { berth_model::names::DEFAULT_NAMESPACE } else { namespace };
    check_name("namespace", namespace).and(check_name("name", name)).map(|()| (namespace, name))
}

pub async fn resize(service: Arc<Service>, request: pb::Resize) -> Reply<pb::Resized> {
    let pod = pod_name(&request.namespace, &request.name)?;
    let is_relative = has_sign(&request.resources) || !request.plugins.is_empty();
    let id = request_id(&request, &request.actor, &request.call, is_relative)?;
    match (request.resources.is_empty(), request.plugins.is_empty()) {
        (false, true) => {}
        (true, false) => return service.reallocate(id, pod, &request.plugins).await,
        _ => {
            return Err(Failure::invalid(
                "resize either resources or plugins, not both in one call",
            ));
        }
    }
    let action =
        ResizeAction::Resources { container: &request.container, changes: &request.resources };
    let ticket = service.ledger.resize(id, pod, action).await?;
    let resized = service.await_agent(pod, ticket, AGENT_TIMEOUT).await?;
    if !resized.pending {
        return Ok(resized);
    }
    service
        .ledger
        .resize(RequestId { id: None, ..id }, pod, ResizeAction::GiveUp(ticket.number))
        .await?;
    service.await_agent(pod, ticket, Duration::ZERO).await
}

pub async fn roll_back(service: Arc<Service>, request: pb::RollBackResize) -> Reply<pb::Resized> {
    let pod = pod_name(&request.namespace, &request.name)?;
    let id = request_id(&request, &request.actor, "", false)?;
    if let Some(Undo::Plugins { deltas, .. }) = service.ledger.running_pod(pod).await?.undo {
        return service.roll_back_plugin_allocations(id, pod, deltas).await;
    }
    let ticket = service.ledger.resize(id, pod, ResizeAction::RollBack).await?;
    service.await_agent(pod, ticket, AGENT_TIMEOUT).await
}

impl Service {
    async fn await_agent(
        &self,
        pod: PodName<'_>,
        ticket: ResizeTicket,
        timeout: Duration,
    ) -> Reply<pb::Resized> {
        self.bus.notify(Topic::Objects).await;
        let began = Instant::now();
        loop {
            let pending = match self.ledger.resize_outcome(ticket).await? {
                ResizeOutcome::Failed(why) => {
                    return Err(Failure::invalid(format!(
                        "Pod {}/{}: was not resized: {why}",
                        pod.0, pod.1
                    )));
                }
                ResizeOutcome::Pending => true,
                ResizeOutcome::Applied => false,
            };
            if !pending || began.elapsed() >= timeout {
                return Ok(pb::Resized { changed: ticket.is_change, pending });
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Syncs the pod's node in each plugin, and records the intent to change the node's usage there.
    async fn record_intents<T>(
        &self,
        lease: &LeaseGuard,
        running: &RunningPod,
        plugins: &BTreeMap<String, T>,
    ) -> Reply<Vec<i64>> {
        let (node_id, node_name) = &running.node;
        for name in plugins.keys() {
            self.plugins.get(name)?.sync_node(&self.ledger, lease, node_name).await?;
        }
        let targets = Vec::from_iter(plugins.keys().map(|name| (name.as_str(), *node_id)));
        Ok(lease.record_intents(&targets, false).await?)
    }

    async fn commit_plugin_allocations(
        &self,
        lease: &LeaseGuard,
        intents: &[i64],
        id: RequestId<'_>,
        pod: PodName<'_>,
        ticket: ResizeTicket,
        allocations: (&PluginAllocations, Option<Undo>),
    ) -> Reply<pb::Resized> {
        lease.check().await?;
        self.ledger.reallocate(id, pod, ticket, allocations).await?;
        lease.clear_intents(intents).await?;
        self.bus.notify(Topic::Objects).await;
        Ok(CHANGED)
    }

    async fn reallocate(
        &self,
        id: RequestId<'_>,
        pod: PodName<'_>,
        changes: &BTreeMap<String, pb::Json>,
    ) -> Reply<pb::Resized> {
        for name in changes.keys() {
            self.plugins.get(name)?;
        }
        let lease = LeaseGuard::acquire(&self.ledger, changes.keys()).await?;
        if self.ledger.earlier_response::<ResizeTicket>(id.id).await?.is_some() {
            return Ok(CHANGED);
        }
        let running = self.ledger.running_pod(pod).await?;
        if let Some(name) =
            changes.keys().find(|name| !running.plugin_allocations.contains_key(*name))
        {
            return Err(Failure::invalid(format!(
                "Pod {}/{}: has nothing of resource plugin {name}",
                pod.0, pod.1
            )));
        }
        let intents = self.record_intents(&lease, &running, changes).await?;
        let mut allocations = running.plugin_allocations.clone();
        let mut deltas = BTreeMap::new();
        let node = &running.node.1;
        for (name, change) in changes {
            let plugin = self.plugins.get(name)?;
            let change = plugin_request("plugins", Some(change))?;
            let (allocation, delta) = plugin.realloc(node, &allocations[name], &change).await?;
            plugin.set_usage(node, &[&delta], UsageChange::Add).await?;
            allocations.insert(name.clone(), allocation);
            deltas.insert(name.clone(), delta);
        }
        let undo = Some(Undo::Plugins { allocations: running.plugin_allocations, deltas });
        self.commit_plugin_allocations(
            &lease,
            &intents,
            id,
            pod,
            running.ticket,
            (&allocations, undo),
        )
        .await
    }

    async fn roll_back_plugin_allocations(
        &self,
        id: RequestId<'_>,
        pod: PodName<'_>,
        expected_deltas: BTreeMap<String, Value>,
    ) -> Reply<pb::Resized> {
        let lease = LeaseGuard::acquire(&self.ledger, expected_deltas.keys()).await?;
        let running = self.ledger.running_pod(pod).await?;
        let allocations = match &running.undo {
            Some(Undo::Plugins { allocations, deltas }) if *deltas == expected_deltas => {
                allocations
            }
            _ => return Ok(pb::Resized::default()),
        };
        let intents = self.record_intents(&lease, &running, &expected_deltas).await?;
        for (name, delta) in &expected_deltas {
            self.plugins
                .get(name)?
                .set_usage(&running.node.1, &[delta], UsageChange::Subtract)
                .await?;
        }
        self.commit_plugin_allocations(
            &lease,
            &intents,
            id,
            pod,
            running.ticket,
            (allocations, None),
        )
        .await
    }
}
