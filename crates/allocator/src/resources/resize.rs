//! Resizing a running pod, and taking that back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{Asker, ResizeOutcome, ResizeTicket, ResizeWish, RunningPod, Undo};
use berth_model::plugins::PluginParts;
use serde_json::Value;

use super::{Reply, asker, check_name, has_sign, plugin_request};
use crate::plugins::{Turn, UsageChange};
use crate::service::Service;

const AGENT_ANSWERS_WITHIN: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(25);
const CHANGED: pb::Resized = pb::Resized { changed: true, pending: false };

type PodName<'a> = (&'a str, &'a str);

fn pod_name<'a>(namespace: &'a str, name: &'a str) -> Reply<PodName<'a>> {
    let namespace =
        if namespace.is_empty() { berth_model::names::DEFAULT_NAMESPACE } else { namespace };
    check_name("namespace", namespace).and(check_name("name", name)).map(|()| (namespace, name))
}

pub async fn resize(service: Arc<Service>, request: pb::Resize) -> Reply<pb::Resized> {
    let pod = pod_name(&request.namespace, &request.name)?;
    let adds_up = has_sign(&request.resources) || !request.plugins.is_empty();
    let asker = asker(&request, (&request.actor, &request.call), adds_up)?;
    match (request.resources.is_empty(), request.plugins.is_empty()) {
        (false, true) => {}
        (true, false) => return service.reallocate(asker, pod, &request.plugins).await,
        _ => {
            return Err(Failure::invalid(
                "give either resources or plugins, since only an agent applies the former",
            ));
        }
    }
    let wish = ResizeWish::Resources { container: &request.container, changes: &request.resources };
    let ticket = service.ledger.resize(asker, pod, wish).await?;
    let resized = service.await_agent(pod, ticket, AGENT_ANSWERS_WITHIN).await?;
    if !resized.pending {
        return Ok(resized);
    }
    service
        .ledger
        .resize(Asker { call: None, ..asker }, pod, ResizeWish::GiveUp(ticket.number))
        .await?;
    service.await_agent(pod, ticket, Duration::ZERO).await
}

pub async fn roll_back(service: Arc<Service>, request: pb::RollBackResize) -> Reply<pb::Resized> {
    let (pod, asker) = (
        pod_name(&request.namespace, &request.name)?,
        asker(&request, (&request.actor, ""), false)?,
    );
    if let Some(Undo::Plugins { deltas, .. }) = service.ledger.running_pod(pod).await?.undo {
        return service.take_back_parts(asker, pod, deltas).await;
    }
    let ticket = service.ledger.resize(asker, pod, ResizeWish::RollBack).await?;
    service.await_agent(pod, ticket, AGENT_ANSWERS_WITHIN).await
}

impl Service {
    async fn await_agent(
        &self,
        pod: PodName<'_>,
        ticket: ResizeTicket,
        within: Duration,
    ) -> Reply<pb::Resized> {
        self.bus.announce(Topic::Objects).await;
        let began = Instant::now();
        loop {
            let pending = match self.ledger.resize_outcome(ticket).await? {
                ResizeOutcome::Failed(why) => {
                    return Err(Failure::invalid(format!(
                        "Pod {}/{}: was not resized: {why}",
                        pod.0, pod.1
                    )));
                }
                outcome => matches!(outcome, ResizeOutcome::Pending),
            };
            if !pending || began.elapsed() >= within {
                return Ok(pb::Resized { changed: ticket.is_change, pending });
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Settles the pod's node in each plugin, and records the intent to change it there.
    async fn prepare<T>(
        &self,
        turn: &Turn,
        running: &RunningPod,
        plugins: &BTreeMap<String, T>,
    ) -> Reply<Vec<i64>> {
        for name in plugins.keys() {
            self.settle_node(turn, self.plugins.get(name)?, &running.node.1).await?;
        }
        Ok(turn
            .intend(
                &Vec::from_iter(plugins.keys().map(|name| (name.as_str(), running.node.0))),
                false,
            )
            .await?)
    }

    async fn conclude(
        &self,
        (turn, intents): (&Turn, &[i64]),
        (asker, pod): (Asker<'_>, PodName<'_>),
        ticket: ResizeTicket,
        parts: (&PluginParts, Option<Undo>),
    ) -> Reply<pb::Resized> {
        turn.check().await?;
        self.ledger.reallocate(asker, pod, ticket, parts).await?;
        turn.fulfil(intents).await?;
        self.bus.announce(Topic::Objects).await;
        Ok(CHANGED)
    }

    async fn reallocate(
        &self,
        asker: Asker<'_>,
        pod: PodName<'_>,
        changes: &BTreeMap<String, pb::Json>,
    ) -> Reply<pb::Resized> {
        changes.keys().try_for_each(|name| self.plugins.get(name).map(drop))?;
        let turn = self.turn(changes.keys()).await?;
        if self.ledger.earlier_answer::<ResizeTicket>(asker.call).await?.is_some() {
            return Ok(CHANGED);
        }
        let running = self.ledger.running_pod(pod).await?;
        if let Some(name) = changes.keys().find(|name| !running.parts.contains_key(*name)) {
            return Err(Failure::invalid(format!(
                "Pod {}/{}: has nothing of resource plugin {name}",
                pod.0, pod.1
            )));
        }
        let intents = self.prepare(&turn, &running, changes).await?;
        let (mut parts, mut deltas, node) =
            (running.parts.clone(), BTreeMap::new(), &running.node.1);
        for (name, change) in changes {
            let (plugin, change) =
                (self.plugins.get(name)?, plugin_request("plugins", Some(change))?);
            let (part, delta) = plugin.realloc(node, &parts[name], &change).await?;
            plugin.set_usage(node, &[&delta], UsageChange::Add).await?;
            parts.insert(name.clone(), part);
            deltas.insert(name.clone(), delta);
        }
        let undo = Some(Undo::Plugins { parts: running.parts, deltas });
        self.conclude((&turn, &intents), (asker, pod), running.ticket, (&parts, undo)).await
    }

    async fn take_back_parts(
        &self,
        asker: Asker<'_>,
        pod: PodName<'_>,
        seen: BTreeMap<String, Value>,
    ) -> Reply<pb::Resized> {
        let turn = self.turn(seen.keys()).await?;
        let running = self.ledger.running_pod(pod).await?;
        let parts = match &running.undo {
            Some(Undo::Plugins { parts, deltas }) if *deltas == seen => parts,
            _ => return Ok(pb::Resized::default()),
        };
        let intents = self.prepare(&turn, &running, &seen).await?;
        for (name, delta) in &seen {
            self.plugins
                .get(name)?
                .set_usage(&running.node.1, &[delta], UsageChange::Subtract)
                .await?;
        }
        self.conclude((&turn, &intents), (asker, pod), running.ticket, (parts, None)).await
    }
}
