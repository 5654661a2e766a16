//! Brings a plugin's records into line with the ledger: the nodes, their capacity and their usage.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Code, Failure};
use berth_ledger::{DeclaredNode, Ledger, PluginNode, SentNode};
use berth_manifest::plugin_answer::PluginNodeInfo;
use serde_json::Value;
use tokio::time::sleep;

use super::{LeaseGuard, Plugin, UsageChange};

/// No further node is begun under one lease after this long, so that others can get the lease.
const SYNC_TIME_MAX: Duration = Duration::from_secs(2);
const FAILURES_MAX: usize = 3;
const PAUSE_WHEN_IDLE: Duration = Duration::from_secs(1);
/// Long enough for an allocator that waits for the lease to get it.
const PAUSE_AFTER_SYNC: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

fn parsed(request: &Option<String>) -> Value {
    request.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

#[derive(Default)]
struct SyncOutcome {
    unsynced_nodes: BTreeSet<String>,
    last_failure: Option<Failure>,
}

impl Plugin {
    /// Keeps sending the plugin changed nodes and released pods, whether or not any pod asks for it.
    pub async fn reconcile(self: Arc<Self>, ledger: Ledger) {
        let mut last_warning = None;
        loop {
            let round = self.reconcile_once(&ledger).await;
            let warning = match &round {
                Err(failure) if failure.code() != Code::Busy => Some(failure.message.clone()),
                _ => None,
            };
            if let Some(message) = &warning
                && warning != last_warning
            {
                tracing::warn!("{message}");
            }
            last_warning = warning;
            sleep(round.unwrap_or(PAUSE_AFTER_FAILURE)).await;
        }
    }

    /// Returns how long to pause.
    async fn reconcile_once(&self, ledger: &Ledger) -> Result<Duration, Failure> {
        if ledger.nodes_to_sync(&self.name).await?.is_empty() {
            return Ok(PAUSE_WHEN_IDLE);
        }
        let lease = LeaseGuard::acquire(ledger, [&self.name]).await?;
        self.sync(ledger, &lease).await?.last_failure.map_or(Ok(PAUSE_AFTER_SYNC), Err)
    }

    async fn sync(&self, ledger: &Ledger, lease: &LeaseGuard) -> Result<SyncOutcome, Failure> {
        let began = Instant::now();
        let mut outcome = SyncOutcome::default();
        let mut failures = 0;
        for name in ledger.nodes_to_sync(&self.name).await? {
            if began.elapsed() >= SYNC_TIME_MAX || failures >= FAILURES_MAX {
                outcome.unsynced_nodes.insert(name);
            } else if let Err(failure) = self.sync_node(ledger, lease, &name).await {
                failures += 1;
                outcome.last_failure = Some(failure);
                outcome.unsynced_nodes.insert(name);
            }
        }
        Ok(outcome)
    }

    /// Syncs, and returns the nodes on which the plugin's records can be trusted. A failure on one
    /// node does not stop the others.
    pub async fn synced_nodes(
        &self,
        ledger: &Ledger,
        lease: &LeaseGuard,
    ) -> Result<Vec<String>, Failure> {
        let SyncOutcome { unsynced_nodes, last_failure } = self.sync(ledger, lease).await?;
        let mut nodes = ledger.nodes_sent_to_plugin(&self.name).await?;
        nodes.retain(|node| !unsynced_nodes.contains(node));
        match last_failure {
            Some(failure) if nodes.is_empty() => Err(failure),
            _ => Ok(nodes),
        }
    }

    pub async fn sync_node(
        &self,
        ledger: &Ledger,
        lease: &LeaseGuard,
        name: &str,
    ) -> Result<PluginNode, Failure> {
        let mut node = ledger.plugin_node(&self.name, name).await?;
        let key = (self.name.as_str(), name);
        let id = node.declared.as_ref().map(|declared| declared.id);
        if node.last_sent.take_if(|sent| Some(sent.id) != id).is_some() {
            // A call whose answer was lost may have removed the node already. The plugin then
            // answers other calls, but none about this node.
            if let Err(failure) = self.remove_node(name).await
                && (self.info(name, &[]).await.is_ok() || self.metric_descriptions().await.is_err())
            {
                return Err(failure);
            }
            lease.mark_synced(key, &node, self.timeout).await?;
            node.workloads.clear();
            node.invalidations.clear();
        }
        let Some(declared) = &node.declared else { return Ok(node) };
        let is_synced = node.invalidations.is_empty()
            && node.last_sent.as_ref().is_some_and(|sent| {
                sent.generation == declared.generation && sent.request == declared.request
            });
        if is_synced {
            return Ok(node);
        }
        if !node.invalidations.is_empty() {
            self.repair(name, &node).await?;
        }
        let mut sent = match node.last_sent.take() {
            Some(sent) => sent,
            None => self.send_node(name, declared).await?,
        };
        if declared.request.is_some() && sent.request != declared.request {
            let request = parsed(&declared.request);
            (_, sent.capacity) = self.set_capacity(name, &request, UsageChange::Replace).await?;
        }
        sent.request.clone_from(&declared.request);
        node.last_sent = Some(sent);
        lease.check().await?;
        lease.mark_synced(key, &node, self.timeout).await?;
        Ok(node)
    }

    async fn send_node(&self, name: &str, declared: &DeclaredNode) -> Result<SentNode, Failure> {
        let (request, capacity) =
            match self.add_node(name, declared, &parsed(&declared.request)).await {
                Ok(capacity) => (declared.request.clone(), capacity),
                // The plugin may have the node already, from a call whose answer was lost.
                Err(failure) => (None, self.fix(name, &[]).await.map_err(|_| failure)?.capacity),
            };
        Ok(SentNode {
            id: declared.id,
            generation: declared.generation,
            request,
            capacity,
            adjustments: Default::default(),
        })
    }

    /// Sets a node's usage to the sum of its allocations, and adds the node again if the plugin has
    /// lost it.
    pub async fn repair(&self, name: &str, node: &PluginNode) -> Result<PluginNodeInfo, Failure> {
        let Some((declared, sent)) = node.declared.as_ref().zip(node.last_sent.as_ref()) else {
            return Ok(PluginNodeInfo::default());
        };
        let failure = match self.fix(name, &node.usage()).await {
            Ok(info) if !node.is_capacity_invalid || info.capacity == sent.capacity => {
                return Ok(info);
            }
            Ok(info) => {
                self.restore(name, &sent.capacity, &info.usage).await?;
                return Ok(PluginNodeInfo { capacity: sent.capacity.clone(), ..info });
            }
            Err(failure) => failure,
        };
        let capacity =
            self.add_node(name, declared, &parsed(&sent.request)).await.map_err(|_| failure)?;
        if capacity != sent.capacity {
            self.restore(name, &sent.capacity, &self.info(name, &[]).await?.usage).await?;
        }
        let info = self.fix(name, &node.usage()).await?;
        Ok(PluginNodeInfo { differences: vec!["the plugin had lost the node".to_owned()], ..info })
    }
}
