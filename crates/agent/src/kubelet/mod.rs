//! The agent on a node of Kubernetes. It takes the place of the vendor's device plugin, and gives
//! each container the cards that the ledger chose, whichever ids the kubelet asks for.

mod allocate;
mod plugins;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_model::node_info::{Health, NodeInfo};
use berth_model::run::{DesiredState, RunEvent, RunStatus};
use berth_model::names;
use berth_runtime::Shutdown;
use berth_settings::AgentSettings;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::allocate::{Booked, Served};
use crate::gpus::Gpus;
use crate::link::Link;
use crate::reporter::Reporter;
use crate::{host, store};

const LOOK_EVERY: Duration = Duration::from_secs(5);

pub struct KubeletAgent {
    settings: AgentSettings,
    name: String,
    kubelet_dir: PathBuf,
    state_dir: PathBuf,
    link: Link,
    gpus: Gpus,
    reporter: Reporter,
    orders: watch::Sender<DesiredState>,
    is_registered: watch::Sender<bool>,
    /// Locked through each call, which the kubelet makes one at a time anyway.
    served: tokio::sync::Mutex<Served>,
    /// Cards that pods were given before this agent came, and still have.
    inherited: Mutex<BTreeSet<String>>,
}

impl KubeletAgent {
    pub async fn new(settings: AgentSettings, kubelet_dir: PathBuf) -> anyhow::Result<Arc<Self>> {
        let (link, name, _) = Link::of(&settings)?;
        let sockets = kubelet_dir.join(plugins::FOLDER);
        anyhow::ensure!(sockets.is_dir(), "kubelet_dir: there is no folder {}", sockets.display());
        let state_dir = settings.state_dir.clone().map_or_else(host::default_state_dir, Ok)?;
        Ok(Arc::new(Self {
            gpus: Gpus::start(&settings).await,
            served: store::read::<Served>(&state_dir).unwrap_or_default().into(),
            reporter: Reporter::default(),
            orders: watch::Sender::new(
                store::read(&state_dir).map(|Booked(orders)| orders).unwrap_or_default(),
            ),
            is_registered: watch::Sender::new(false),
            inherited: Mutex::default(),
            settings,
            name,
            kubelet_dir,
            state_dir,
            link,
        }))
    }

    fn has_cards(&self) -> bool {
        !self.gpus.latest().cards().is_empty()
    }

    /// While it has nothing to do, it needs nothing.
    pub fn needs(&self) -> berth_runtime::Readiness {
        let needs =
            [("Gateway", self.reporter.is_connected()), ("Kubelet", *self.is_registered.borrow())];
        needs.into_iter().filter(|_| self.has_cards()).collect()
    }

    /// It serves the kubelet whether or not the gateway can be reached.
    pub async fn run(self: &Arc<Self>, shutdown: &Shutdown) -> anyhow::Result<()> {
        let _lock = store::lock(&self.state_dir)?;
        // It would otherwise push aside a vendor's plugin that does see the cards.
        while !self.has_cards() {
            tracing::info!("this node shows no NVIDIA GPU, so it is left as it is");
            let mut surveys = self.gpus.surveys.clone();
            tokio::select! {
                Ok(()) = async { surveys.wait_for(|survey| !survey.cards().is_empty()).await.map(drop) } => {}
                () = shutdown.cancelled() => return Ok(()),
            }
        }
        let reporting = async {
            self.find_inherited().await;
            // Each of the DaemonSet's pods has a host name of its own.
            self.reporter
                .run(&self.link, format!("kubelet-of-{}", self.name), || self.facts())
                .await
        };
        let take = |orders| self.take_orders(orders);
        tokio::select! {
            Err(error) = reporting => return Err(error),
            Err(error) = self.reporter.follow_orders(&self.link, &self.state_dir, take) => return Err(error),
            Err(error) = self.serve_kubelet() => return Err(error),
            _ = async { tokio::join!(self.acknowledge(), self.follow_cards()) } => {}
            () = shutdown.cancelled() => {}
        }
        self.link.say_goodbye().await;
        Ok(())
    }

    fn take_orders(&self, mut orders: DesiredState) {
        for run in &mut orders.runs {
            run.pod.take();
        }
        let booked = Booked(orders);
        if let Err(error) = store::write(&self.state_dir, &booked) {
            tracing::warn!("{error:#}");
        }
        self.orders.send_replace(booked.0);
    }

    fn facts(&self) -> NodeInfo {
        let mut cards = self.gpus.latest().cards().to_vec();
        let inherited = self.inherited.lock();
        cards
            .iter_mut()
            .filter(|card| card.is_healthy() && inherited.contains(&card.id))
            .for_each(|card| card.health = Health::Unreachable);
        NodeInfo {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            architecture: host::architecture(),
            has_fake_cards: self.settings.fake_gpus.is_some(),
            serves_kubelet: true,
            devices: [(names::GPU.to_owned(), cards)].into(),
            ..NodeInfo::default()
        }
    }

    /// No pod is bound here until this has been said of it, since one that the kubelet admits
    /// while its plugin is away fails for good.
    async fn acknowledge(&self) {
        let (mut orders, mut is_registered) =
            (self.orders.subscribe(), self.is_registered.subscribe());
        while orders.changed().await.is_ok() && is_registered.wait_for(|own| *own).await.is_ok() {
            let new: Vec<_> = orders
                .borrow_and_update()
                .runs
                .iter()
                .filter(|run| !run.has_started)
                .map(|run| run.id)
                .collect();
            futures_util::future::join_all(
                new.into_iter()
                    .map(|id| self.reporter.tell(id, RunEvent::Status(RunStatus::default()))),
            )
            .await;
        }
    }

    async fn follow_cards(&self) {
        let mut surveys = self.gpus.surveys.clone();
        loop {
            tokio::select! {
                Ok(()) = surveys.changed() => {}
                () = tokio::time::sleep(LOOK_EVERY) => {}
            }
            if !self.inherited.lock().is_empty() {
                self.find_inherited().await;
            }
            self.reporter.look_at_facts();
        }
    }

    /// Waits for the kubelet, since until it answers no card is known to be free.
    async fn find_inherited(&self) {
        loop {
            let served = self.served.lock().await;
            let Ok(pods) = self
                .listed()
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
            *self.inherited.lock() = devices
                .filter(|own| own.resource_name == names::GPU)
                .flat_map(|own| own.device_ids)
                .collect();
            return;
        }
    }
}
