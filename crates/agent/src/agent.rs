//! The agent of a node without Kubernetes: its start, its background tasks and its end.

use std::sync::Arc;
use std::time::Duration;

use berth_client::agent::AgentError;
use berth_devices::{SocketDirs, Sockets};
use berth_runtime::Shutdown;
use berth_settings::AgentSettings;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use inotify::{EventStream, Inotify};
use rustix::process::{DumpableBehavior, Signal};

use crate::node::{Node, info, metrics};
use crate::store::{self, PluginResources, SupervisorRecord};
use crate::{gateway, host, reconcile, supervisor};

const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// Bounds the work that a plugin whose devices keep changing can cause.
const DEVICE_REFRESH_INTERVAL_MIN: Duration = Duration::from_millis(50);

type FileEvents = EventStream<Vec<u8>>;

pub struct Agent {
    node: Arc<Node>,
}

impl Agent {
    pub async fn new(settings: AgentSettings) -> anyhow::Result<Arc<Self>> {
        // The agent's environment has its token, and a pod may run as the same user.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        Ok(Arc::new(Self { node: Arc::new(Node::new(settings).await?) }))
    }

    pub fn is_connected(&self) -> bool {
        self.node.reporter.is_connected()
    }

    /// Needs a runtime with one thread, since the agent counts on nothing else happening between two
    /// awaits. Pods go on running after this returns.
    pub fn run<'a>(&'a self, shutdown: &'a Shutdown) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(run(&self.node, shutdown))
    }
}

async fn run(node: &Arc<Node>, shutdown: &Shutdown) -> anyhow::Result<()> {
    let _lock = store::lock(&node.state_dir)?;
    node.devices.set_builtin_devices(info::builtin_devices(&node.gpus.latest()));
    let _sockets = open_plugin_sockets(node).await?;
    let file_events = start_inotify(node);
    node.readiness.check(false);
    reconcile::adopt_runs(node);
    if node.settings.allow.processes && !node.has_scopes && !supervisor::can_create_cgroups() {
        tracing::warn!(
            "this agent may not make cgroups, so plain processes have no limits and no fence"
        );
    }

    let reporting = node.reporter.run(&node.client, host::machine_id(), || node.info());
    let reconciling =
        gateway::poll_desired_state(&node.client, &node.reporter, &node.state_dir, |desired| {
            reconcile::apply(node, desired)
        });
    let monitoring = async {
        tokio::join!(
            wake_workers(node, file_events),
            refresh_devices(node),
            refresh_accounts(node),
            metrics::collect(node)
        )
    };
    let error = tokio::select! {
        Err(error) = reporting => Some(error),
        Err(error) = reconciling => Some(error),
        _ = monitoring => None,
        () = shutdown.cancelled() => None,
    };
    if let Some(error) = error {
        if is_replaced_from_another_machine(&error) {
            stop_supervisors(node);
        }
        return Err(error);
    }
    gateway::report_shutdown(&node.client).await;
    Ok(())
}

/// A newer agent on this machine adopts the pods. An agent on another machine has had the pods
/// requeued, so the copies here must stop.
fn is_replaced_from_another_machine(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(AgentError::OtherAgent(why)) if !why.contains(&host::machine_id()))
}

fn stop_supervisors(node: &Node) {
    for run in node.state.borrow().runs.values() {
        if let Some(record) = store::read::<SupervisorRecord>(&run.dir.path) {
            let _ = record.supervisor.signal(Signal::TERM);
        }
    }
}

async fn open_plugin_sockets(node: &Node) -> anyhow::Result<Option<Sockets>> {
    let settings = &node.settings;
    if !settings.device_plugins {
        return Ok(None);
    }
    let plugins =
        settings.plugin_dir.clone().unwrap_or_else(|| host::default_plugin_dir(&node.state_dir));
    let mut dirs = SocketDirs::from_plugin_dir(std::path::absolute(plugins)?);
    dirs.registry =
        std::path::absolute(settings.plugin_registry_dir.as_ref().unwrap_or(&dirs.registry))?;
    dirs.pod_resources =
        std::path::absolute(settings.pod_resources_dir.as_ref().unwrap_or(&dirs.pod_resources))?;
    if let Some(PluginResources(resources)) = store::read(&node.state_dir) {
        for resource in resources {
            node.devices.expect_plugin(&resource);
        }
    }
    Sockets::open(&node.devices, &dirs).await.map(Some)
}

fn start_inotify(node: &Node) -> Option<FileEvents> {
    match Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 4096])) {
        Ok(events) => {
            let _ = node.watches.set(events.watches());
            Some(events)
        }
        Err(error) => {
            tracing::warn!(
                "pods' files cannot be watched, so changes in their status are noticed later: {error}"
            );
            None
        }
    }
}

/// Wakes a run's worker whenever a file in the run's folder changes.
async fn wake_workers(node: &Node, events: Option<FileEvents>) {
    let Some(mut events) = events else { return };
    while let Some(event) = events.next().await {
        let watch = event.ok().map(|event| event.wd);
        for run in node.state.borrow().runs.values() {
            if run.watch == watch {
                run.changed.notify_one();
            }
        }
    }
}

async fn refresh_accounts(node: &Node) {
    loop {
        tokio::time::sleep(REFRESH_INTERVAL).await;
        node.accounts.recheck_missing().await;
        node.reporter.recheck_info();
    }
}

async fn refresh_devices(node: &Node) {
    let mut changes = node.devices.changes();
    let mut samples = node.gpus.samples.clone();
    let mut last_stored = None;
    loop {
        tokio::select! {
            Ok(()) = samples.changed() => {
                node.devices.set_builtin_devices(info::builtin_devices(&node.gpus.latest()));
            }
            _ = changes.changed() => {}
            () = tokio::time::sleep(REFRESH_INTERVAL) => {}
        }
        node.readiness.check(false);
        node.reporter.recheck_info();
        let resources = node.devices.plugin_resources();
        if last_stored.as_ref() != Some(&resources) {
            let _ = store::write(&node.state_dir, &PluginResources(resources.clone()));
            last_stored = Some(resources);
        }
        tokio::time::sleep(DEVICE_REFRESH_INTERVAL_MIN).await;
    }
}
