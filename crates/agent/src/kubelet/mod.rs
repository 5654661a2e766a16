//! The agent on a node of Kubernetes. The agent replaces the vendor's device plugin, and gives
//! each container the cards that the ledger chose, whichever ids the kubelet asks for.

mod allocate;
mod api;
mod files;
mod plugins;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_client::agent::AgentClient;
use berth_model::names;
use berth_model::node_info::{Health, NodeInfo};
use berth_model::run::{DesiredState, RunEvent, RunStatus};
use berth_runtime::Shutdown;
use berth_settings::AgentSettings;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tokio::sync::watch;

use self::files::{CachedDesiredState, ServedPods};
use crate::gateway::{self, Connection, Reporter};
use crate::gpus::Gpus;
use crate::{host, store};

const POLL_INTERVAL: Duration = Duration::from_secs(5);

pub struct KubeletAgent {
    settings: AgentSettings,
    name: String,
    kubelet_dir: PathBuf,
    state_dir: PathBuf,
    client: AgentClient,
    gpus: Gpus,
    reporter: Reporter,
    desired: watch::Sender<DesiredState>,
    is_registered: watch::Sender<bool>,
    /// Locked through each `Allocate`, which the kubelet makes one at a time anyway.
    served: tokio::sync::Mutex<ServedPods>,
    /// The cards that pods were given before this agent was installed, and still have.
    preallocated_cards: Mutex<BTreeSet<String>>,
}

impl KubeletAgent {
    pub async fn new(settings: AgentSettings, kubelet_dir: PathBuf) -> anyhow::Result<Arc<Self>> {
        let Connection { client, node_name: name, .. } = gateway::connect(&settings)?;
        let sockets = kubelet_dir.join(plugins::PLUGIN_DIR);
        anyhow::ensure!(sockets.is_dir(), "kubelet_dir: there is no folder {}", sockets.display());
        let state_dir = settings.state_dir.clone().map_or_else(host::default_state_dir, Ok)?;
        Ok(Arc::new(Self {
            gpus: Gpus::start(&settings).await,
            served: store::read::<ServedPods>(&state_dir).unwrap_or_default().into(),
            reporter: Reporter::default(),
            desired: watch::Sender::new(
                store::read(&state_dir)
                    .map(|CachedDesiredState(desired)| desired)
                    .unwrap_or_default(),
            ),
            is_registered: watch::Sender::new(false),
            preallocated_cards: Mutex::default(),
            settings,
            name,
            kubelet_dir,
            state_dir,
            client,
        }))
    }

    fn has_cards(&self) -> bool {
        !self.gpus.latest().cards().is_empty()
    }

    /// An agent on a node with no cards has nothing to do, and so is always ready.
    pub fn readiness(&self) -> berth_runtime::Readiness {
        let dependencies =
            [("Gateway", self.reporter.is_connected()), ("Kubelet", *self.is_registered.borrow())];
        dependencies.into_iter().filter(|_| self.has_cards()).collect()
    }

    /// Serves the kubelet whether or not the gateway can be reached.
    pub fn run<'a>(
        self: &'a Arc<Self>,
        shutdown: &'a Shutdown,
    ) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(self.run_until(shutdown))
    }

    async fn run_until(self: &Arc<Self>, shutdown: &Shutdown) -> anyhow::Result<()> {
        let _lock = store::lock(&self.state_dir)?;
        // The agent would otherwise displace a vendor's plugin that does see the cards.
        while !self.has_cards() {
            tracing::info!("this node shows no NVIDIA GPU, so it is left as it is");
            let mut samples = self.gpus.samples.clone();
            tokio::select! {
                Ok(()) = async { samples.wait_for(|sample| !sample.cards().is_empty()).await.map(drop) } => {}
                () = shutdown.cancelled() => return Ok(()),
            }
        }
        let reporting = async {
            self.find_preallocated_cards().await;
            // Each of the DaemonSet's pods has a different host name, so the id uses the node's name.
            self.reporter
                .run(&self.client, format!("kubelet-of-{}", self.name), || self.info())
                .await
        };
        let apply = |desired| self.apply_desired_state(desired);
        tokio::select! {
            Err(error) = reporting => return Err(error),
            Err(error) = gateway::poll_desired_state(&self.client, &self.reporter, &self.state_dir, apply) => return Err(error),
            Err(error) = self.serve_kubelet() => return Err(error),
            _ = async { tokio::join!(self.acknowledge_runs(), self.refresh_cards()) } => {}
            () = shutdown.cancelled() => {}
        }
        gateway::report_shutdown(&self.client).await;
        Ok(())
    }

    fn apply_desired_state(&self, mut desired: DesiredState) {
        for run in &mut desired.runs {
            run.pod.take();
        }
        let cached = CachedDesiredState(desired);
        if let Err(error) = store::write(&self.state_dir, &cached) {
            tracing::warn!("{error:#}");
        }
        self.desired.send_replace(cached.0);
    }

    fn info(&self) -> NodeInfo {
        let mut cards = self.gpus.latest().cards().to_vec();
        let preallocated_cards = self.preallocated_cards.lock();
        for card in &mut cards {
            if card.is_healthy() && preallocated_cards.contains(&card.id) {
                card.health = Health::Unreachable;
            }
        }
        NodeInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            architecture: host::architecture(),
            has_fake_cards: self.settings.fake_gpus.is_some(),
            serves_kubelet: true,
            devices: [(names::GPU.to_owned(), cards)].into(),
            ..NodeInfo::default()
        }
    }

    /// Sends a first status for each new run, once the plugins are registered. No pod is bound here
    /// before that, since a pod that the kubelet admits while its plugin is away fails for good.
    async fn acknowledge_runs(&self) {
        let mut desired = self.desired.subscribe();
        let mut is_registered = self.is_registered.subscribe();
        while desired.changed().await.is_ok()
            && is_registered.wait_for(|is_registered| *is_registered).await.is_ok()
        {
            let new: Vec<_> = desired
                .borrow_and_update()
                .runs
                .iter()
                .filter(|run| !run.has_started)
                .map(|run| run.id)
                .collect();
            let acknowledge = |id| self.reporter.send(id, RunEvent::Status(RunStatus::default()));
            join_all(new.into_iter().map(acknowledge)).await;
        }
    }

    async fn refresh_cards(&self) {
        let mut samples = self.gpus.samples.clone();
        loop {
            tokio::select! {
                Ok(()) = samples.changed() => {}
                () = tokio::time::sleep(POLL_INTERVAL) => {}
            }
            if !self.preallocated_cards.lock().is_empty() {
                self.find_preallocated_cards().await;
            }
            self.reporter.recheck_info();
        }
    }

    /// Waits for the kubelet, since until it answers no card is known to be free.
    async fn find_preallocated_cards(&self) {
        loop {
            let served = self.served.lock().await;
            let Ok(pods) = api::pod_resources(&self.kubelet_dir)
                .await
                .inspect_err(|why| tracing::warn!("waiting for the kubelet: {why}"))
            else {
                drop(served);
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let others = pods.into_iter().filter(|pod| !served.has(&pod.namespace, &pod.name));
            let devices =
                others.flat_map(|pod| pod.containers).flat_map(|container| container.devices);
            *self.preallocated_cards.lock() = devices
                .filter(|devices| devices.resource_name == names::GPU)
                .flat_map(|devices| devices.device_ids)
                .collect();
            return;
        }
    }
}
