//! Brings a plugin's books into line with the ledger: its nodes, their capacity and their usage.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Code, Failure};
use berth_ledger::{PluginNode, PluginTurn, StatedNode, TURN_LASTS, ToldNode};
use berth_manifest::plugin_answer::NodeInfo;
use serde_json::Value;
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::{Plugin, UsageChange};
use crate::service::Service;

/// Longer than a dead allocator's turn lasts.
const TURN_WITHIN: Duration = Duration::from_secs(5);
const ASK_EVERY: Duration = Duration::from_millis(20);
/// No more nodes are begun in one turn after this, so that others get theirs.
const SETTLE_FOR: Duration = Duration::from_secs(2);
const FAILURES_MAX: usize = 3;
const LOOK_EVERY: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// It is renewed until it is dropped.
pub struct Turn {
    turn: Arc<PluginTurn>,
    renewing: AbortHandle,
}

impl std::ops::Deref for Turn {
    type Target = PluginTurn;

    fn deref(&self) -> &PluginTurn {
        &self.turn
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.renewing.abort();
        let turn = self.turn.clone();
        tokio::spawn(async move { turn.end().await });
    }
}

impl Turn {
    /// For just before the ledger is told what a plugin said.
    pub async fn check(&self) -> Result<(), Failure> {
        let lost =
            || Failure::new(Code::Busy, "another allocator has taken over a resource plugin");
        self.renew().await?.then_some(()).ok_or_else(lost)
    }
}

fn parsed(request: &Option<String>) -> Value {
    request.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Service {
    pub async fn turn<'a>(
        &self,
        plugins: impl IntoIterator<Item = &'a String>,
    ) -> Result<Turn, Failure> {
        let (plugins, began) = (Vec::from_iter(plugins.into_iter().cloned()), Instant::now());
        loop {
            if let Some(turn) = self.ledger.take_plugin_turn(plugins.clone()).await?.map(Arc::new) {
                let kept = turn.clone();
                let renewing = tokio::spawn(async move {
                    loop {
                        sleep(TURN_LASTS / 3).await;
                        let _ = kept.renew().await;
                    }
                });
                return Ok(Turn { turn, renewing: renewing.abort_handle() });
            }
            if began.elapsed() > TURN_WITHIN {
                return Err(Failure::new(
                    Code::Busy,
                    format!("resource plugin {} is busy", plugins.join(" or ")),
                ));
            }
            sleep(ASK_EVERY).await;
        }
    }

    /// Tells a plugin of nodes and of released pods, whether or not any pod asks for it.
    pub async fn tend(self: Arc<Self>, plugin: Arc<Plugin>) {
        let mut said = None;
        loop {
            let round = async {
                if self.ledger.unsettled_nodes(&plugin.name).await?.is_empty() {
                    return Ok(LOOK_EVERY);
                }
                let (_, failure) = self.settle(&self.turn([&plugin.name]).await?, &plugin).await?;
                failure.map_or(Ok(5 * ASK_EVERY), Err)
            };
            let round: Result<Duration, Failure> = round.await;
            let trouble = round
                .as_ref()
                .err()
                .filter(|own| own.code() != Code::Busy)
                .map(|own| own.message.clone());
            trouble
                .iter()
                .filter(|_| trouble != said)
                .for_each(|trouble| tracing::warn!("{trouble}"));
            said = trouble;
            sleep(round.unwrap_or(PAUSE_AFTER_FAILURE)).await;
        }
    }

    /// The nodes that are left unsettled, and the last failure.
    async fn settle(
        &self,
        turn: &Turn,
        plugin: &Plugin,
    ) -> Result<(BTreeSet<String>, Option<Failure>), Failure> {
        let (began, mut left, mut failures) = (Instant::now(), BTreeSet::new(), Vec::new());
        for name in self.ledger.unsettled_nodes(&plugin.name).await? {
            let has_time = began.elapsed() < SETTLE_FOR && failures.len() < FAILURES_MAX;
            if !has_time
                || self
                    .settle_node(turn, plugin, &name)
                    .await
                    .map_err(|own| failures.push(own))
                    .is_err()
            {
                left.insert(name);
            }
        }
        Ok((left, failures.pop()))
    }

    /// The nodes on which the plugin's books can be trusted. One node's trouble does not stop the others.
    pub async fn settled_nodes(
        &self,
        turn: &Turn,
        plugin: &Plugin,
    ) -> Result<Vec<String>, Failure> {
        let (left, failure) = self.settle(turn, plugin).await?;
        let mut nodes = self.ledger.told_nodes(&plugin.name).await?;
        nodes.retain(|node| !left.contains(node));
        failure.filter(|_| nodes.is_empty()).map_or(Ok(nodes), Err)
    }

    pub async fn settle_node(
        &self,
        turn: &Turn,
        plugin: &Plugin,
        name: &str,
    ) -> Result<PluginNode, Failure> {
        let mut node = self.ledger.plugin_node(&plugin.name, name).await?;
        let (key, id) =
            ((plugin.name.as_str(), name), node.stated.as_ref().map(|stated| stated.id));
        if node.told.take_if(|told| Some(told.id) != id).is_some() {
            // It may be gone already, by a call whose answer was lost: then the plugin works, but not on this node.
            if let Err(failure) = plugin.remove_node(name).await
                && (plugin.info(name, &[]).await.is_ok()
                    || plugin.metric_descriptions().await.is_err())
            {
                return Err(failure);
            }
            turn.settle(key, &node, plugin.timeout).await?;
            (node.workloads, node.doubts) = Default::default();
        }
        let Some(stated) = &node.stated else { return Ok(node) };
        let is_settled = node.doubts.is_empty()
            && node.told.as_ref().is_some_and(|told| {
                (told.generation, &told.request) == (stated.generation, &stated.request)
            });
        if is_settled {
            return Ok(node);
        }
        if !node.doubts.is_empty() {
            plugin.repair(name, &node).await?;
        }
        let mut told = match node.told.take() {
            Some(told) => told,
            None => plugin.tell_of(name, stated).await?,
        };
        if stated.request.is_some() && told.request != stated.request {
            told.capacity =
                plugin.set_capacity(name, &parsed(&stated.request), UsageChange::Replace).await?.1;
        }
        told.request.clone_from(&stated.request);
        node.told = Some(told);
        turn.check().await?;
        turn.settle(key, &node, plugin.timeout).await?;
        Ok(node)
    }
}

impl Plugin {
    async fn tell_of(&self, name: &str, stated: &StatedNode) -> Result<ToldNode, Failure> {
        let (request, capacity) = match self.add_node(name, stated, &parsed(&stated.request)).await
        {
            Ok(capacity) => (stated.request.clone(), capacity),
            // It may have the node already, from a call whose answer was lost.
            Err(failure) => (None, self.fix(name, &[]).await.map_err(|_| failure)?.capacity),
        };
        Ok(ToldNode {
            id: stated.id,
            generation: stated.generation,
            request,
            capacity,
            adjustments: Default::default(),
        })
    }

    /// Sets its usage to the sum of the claims. If it has lost the node, adds that again.
    pub async fn repair(&self, name: &str, node: &PluginNode) -> Result<NodeInfo, Failure> {
        let (Some(stated), Some(told)) = (&node.stated, &node.told) else {
            return Ok(NodeInfo::default());
        };
        let failure = match self.fix(name, &node.usage()).await {
            Ok(info) if !node.doubts_capacity || info.capacity == told.capacity => return Ok(info),
            Ok(info) => {
                self.restore(name, &told.capacity, &info.usage).await?;
                return Ok(NodeInfo { capacity: told.capacity.clone(), ..info });
            }
            Err(failure) => failure,
        };
        if self.add_node(name, stated, &parsed(&told.request)).await.map_err(|_| failure)?
            != told.capacity
        {
            self.restore(name, &told.capacity, &self.info(name, &[]).await?.usage).await?;
        }
        let info = self.fix(name, &node.usage()).await?;
        Ok(NodeInfo { differences: vec!["the plugin had lost the node".to_owned()], ..info })
    }
}
