//! The agent on a node of Kubernetes. The agent replaces the vendor's device plugin, and gives
//! each container the cards that the ledger chose, whichever ids the kubelet asks for.

mod allocate;
mod api;
mod files;
mod injection;
mod plugins;
mod shares;
mod startup;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_client::agent::AgentClient;
use berth_model::names;
use berth_model::node_info::{Health, NodeInfo};
use berth_model::run::{DesiredState, RunEvent, RunStatus};
use berth_runtime::Shutdown;
use berth_settings::AgentSettings;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::watch;

use self::files::{CachedDesiredState, ServedPods};
use crate::gateway::{self, Connection, Reporter};
use crate::gpus::{Gpus, card_of};
use crate::shares::Caps;
use crate::{host, store};

const POLL_INTERVAL: Duration = Duration::from_secs(5);
const CDI_INTERVAL: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
enum Stage {
    /// With what the agent lacks, if that is a fault.
    Waiting {
        missing: Option<&'static str>,
    },
    Serving,
}

pub struct KubeletAgent {
    settings: AgentSettings,
    name: String,
    kubelet_dir: PathBuf,
    state_dir: PathBuf,
    client: AgentClient,
    gpus: Gpus,
    caps: Caps,
    stage: Mutex<Stage>,
    reporter: Reporter,
    desired: watch::Sender<Arc<DesiredState>>,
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
            gpus: Gpus::start(&settings, &state_dir).await,
            caps: Caps::new(&settings, &state_dir)?,
            stage: Mutex::new(Stage::Waiting { missing: Some("Kubelet") }),
            served: store::read::<ServedPods>(&state_dir).unwrap_or_default().into(),
            reporter: Reporter::default(),
            desired: watch::Sender::new(
                store::read(&state_dir)
                    .map(|CachedDesiredState(desired)| Arc::new(desired))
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

    async fn kubelets_pods(self: &Arc<Self>) -> Result<Value, String> {
        let agent = self.clone();
        let pods = tokio::task::spawn_blocking(move || api::pods(&agent.settings)).await;
        pods.map_err(|error| error.to_string())?.map_err(|error| berth_runtime::describe(&*error))
    }

    /// An agent with no cards to serve has nothing to do, and so is ready.
    pub fn readiness(&self) -> berth_runtime::Readiness {
        match *self.stage.lock() {
            Stage::Waiting { missing } => missing.map(|name| (name, false)).into_iter().collect(),
            Stage::Serving => {
                vec![
                    ("Gateway", self.reporter.is_connected()),
                    ("Kubelet", *self.is_registered.borrow()),
                ]
            }
        }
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
        match shutdown.run_until_cancelled(self.wait_for_cards()).await {
            Some(found) => found?,
            None => return Ok(()),
        }
        *self.stage.lock() = Stage::Serving;
        let mut plugins = self.plugins();
        let reporting = async {
            self.find_preallocated_cards().await;
            // Each of the DaemonSet's pods has a different host name, so the id uses the node's name.
            self.reporter
                .run(&self.client, format!("kubelet-of-{}", self.name), || self.info())
                .await
        };
        let apply = |desired| self.apply_desired_state(desired);
        let mut vendors_pod = None;
        tokio::select! {
            Err(error) = reporting => return Err(error),
            Err(error) = gateway::poll_desired_state(&self.client, &self.reporter, &self.state_dir, apply) => return Err(error),
            Err(error) = self.serve_kubelet(&mut plugins) => return Err(error),
            _ = async { tokio::join!(self.acknowledge_runs(), self.refresh_cards(), self.enforce_shares()) } => {}
            found = self.wait_for_vendors_pod(true) => vendors_pod = found,
            () = shutdown.cancelled() => {}
        }
        gateway::report_shutdown(&self.client).await;
        if shutdown.is_cancelled() {
            return Ok(());
        }

        if vendors_pod == Some(startup::VendorsPod::DraDriver) {
            anyhow::bail!("NVIDIA's DRA driver has come to this node, so the agent starts afresh");
        }
        tracing::warn!(
            "a vendor's device plugin has come to this node, so the agent leaves the cards to it"
        );
        *self.stage.lock() = Stage::Waiting { missing: None };
        // When any connection for a resource ends, a kubelet drops the resource's newest plugin. So
        // the plugin for whole cards stays open.
        let [_for_cards, for_slots] = plugins;
        drop(for_slots);
        match shutdown.run_until_cancelled(self.wait_for_vendors_pod(false)).await {
            Some(_) => {
                anyhow::bail!("the vendor's device plugin has left, so the agent starts afresh")
            }
            None => Ok(()),
        }
    }

    fn apply_desired_state(&self, desired: DesiredState) {
        self.gpus.follow(&desired);
        let mut cached = CachedDesiredState(desired.clone());
        for run in &mut cached.0.runs {
            self.caps.update(run);
            run.pod.take();
        }
        if let Err(error) = store::write(&self.state_dir, &cached) {
            tracing::warn!("{error:#}");
        }
        self.desired.send_replace(Arc::new(desired));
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
        let mut next_cdi_check = Instant::now();
        loop {
            // A restart of the machine removes the spec, and the kubelet restarts containers unasked.
            if Instant::now() >= next_cdi_check {
                next_cdi_check = Instant::now() + CDI_INTERVAL;
                if let Err(error) = self.prepare_cdi(&[]) {
                    tracing::warn!("{error:#}");
                }
            }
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

    /// The id of the card that a vendor's plugin calls `UUID`, `UUID::SLICE`, `INDEX`, or on GKE
    /// `nvidiaMINOR` or `nvidiaMINOR/SLICE`.
    fn card_named(&self, name: &str) -> String {
        let name = card_of(name).split('/').next().unwrap_or_default();
        let sample = self.gpus.latest();
        let by_file = sample
            .files
            .iter()
            .find(|(_, files)| matches!(&files[..], [file] if file.path.ends_with(name)));
        let by_index = name.parse().ok().and_then(|index: usize| sample.cards().get(index));
        by_file
            .map(|(id, _)| id.as_str())
            .or(by_index.map(|card| card.id.as_str()))
            .unwrap_or(name)
            .to_owned()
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
                .map(|id| self.card_named(&id))
                .collect();
            return;
        }
    }
}
