//! `berth serve`.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use backon::{ConstantBuilder, Retryable};
use berth_bus::{Bus, ConnectError, pb};
use berth_ledger::Ledger;
use berth_runtime::trace::Tracing;
use berth_runtime::{Monitor, Settings, Shutdown, describe};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::config::SettingsArgs;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const LEDGER_CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// Work that is cut off after this is rolled back, and done again by the next process.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Service {
    Gateway,
    PodAssignment,
    QueueBinding,
    Allocator,
    DeviceRegistry,
    /// Mirrors a Kubernetes cluster, and binds and evicts its pods
    KubeBridge,
    /// Installs Berth as GPUManagers say; it needs only a kubeconfig
    Operator,
    /// A node: it runs pods, and talks only to the gateway
    Agent,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::PodAssignment => "pod-assignment",
            Self::QueueBinding => "queue-binding",
            Self::Allocator => "allocator",
            Self::DeviceRegistry => "device-registry",
            Self::KubeBridge => "kube-bridge",
            Self::Operator => "operator",
            Self::Agent => "agent",
        }
    }

    fn default_monitor_port(self) -> u16 {
        match self {
            Self::Gateway => 7421,
            Self::PodAssignment => 7422,
            Self::QueueBinding => 7423,
            Self::Allocator => 7424,
            Self::DeviceRegistry => 7425,
            Self::Agent => 7426,
            Self::KubeBridge => 7427,
            Self::Operator => 7428,
        }
    }
}

/// Run one service, against a Postgres and a NATS of your own, or a node's agent
///
/// Secrets have no flags. Give database_url, nats_url and admin_token in the file, or as BERTH_DATABASE_URL,
/// BERTH_NATS_URL and BERTH_ADMIN_TOKEN. An agent needs only BERTH_SERVER and BERTH_TOKEN. Traces follow the standard OTEL_* variables.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  export BERTH_DATABASE_URL=postgres://berth:PASSWORD@db/berth BERTH_NATS_URL=nats://bus:4222
  berth serve allocator
  berth serve gateway --config /etc/berth/berth.toml --gateway-dir gateway --tls-listen 0.0.0.0:7443
  berth serve agent --node-name gpu-1
  berth serve agent --node-name demo --fake-gpus 8xA100 --state-dir demo --plugin-dir demo/plugins")]
pub struct Serve {
    service: Service,
    #[command(flatten)]
    settings: SettingsArgs,
}

impl Serve {
    pub fn run(self) -> anyhow::Result<()> {
        let instance =
            format!("{}-{}", self.service.name(), hex::encode(rand::random::<[u8; 3]>()));
        let sources = self.settings.read()?;
        let settings = match self.service {
            Service::Agent | Service::Operator => sources.settings_without_servers()?,
            _ => sources.settings(&instance)?,
        };
        berth_runtime::start_logging(&settings);
        for name in &sources.ignored {
            tracing::warn!("{name} is not a setting, and is ignored");
        }
        if self.service != Service::Gateway {
            // After a panic a service cannot trust its state in memory, and a new process rebuilds
            // that state. The gateway has no such state.
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                report(panic);
                std::process::exit(101);
            }));
        }
        if [Service::Agent, Service::Operator].contains(&self.service) {
            let runtime = crate::current_thread_runtime()?;
            let result = match self.service {
                Service::Agent => runtime.block_on(serve_agent(&settings)),
                _ => runtime.block_on(serve_operator(&settings)),
            };
            runtime.shutdown_background();
            return result;
        }
        // Each connection takes a file, and the usual soft limit is 1,024.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
            .context("raising the limit on open files")?;
        let runtime = tokio::runtime::Runtime::new()?;
        let tracing =
            runtime.block_on(async { Tracing::start(self.service.name(), &settings.instance) })?;
        let result = runtime.block_on(serve(self.service, &settings));
        tracing.stop();
        runtime.shutdown_background();
        result
    }
}

async fn serve_agent(settings: &Settings) -> anyhow::Result<()> {
    let shutdown = berth_runtime::shutdown_on_signal()?;
    let monitor =
        Monitor::start(settings, Service::Agent.name(), Service::Agent.default_monitor_port());
    if let Some(kubelet_dir) = settings.agent.kubelet_dir.clone() {
        let agent = berth_agent::KubeletAgent::new(settings.agent.clone(), kubelet_dir).await?;
        let probed = agent.clone();
        monitor
            .await?
            .set_readiness_probe(move || Box::pin(std::future::ready(probed.readiness())));
        return agent.run(&shutdown).await;
    }
    let agent = berth_agent::Agent::new(settings.agent.clone()).await?;
    let monitor = monitor.await?;
    let probed = agent.clone();
    monitor.set_readiness_probe(move || {
        Box::pin(std::future::ready(vec![("Gateway", probed.is_connected())]))
    });
    agent.run(&shutdown).await?;
    tracing::info!("agent has stopped; its pods go on running");
    Ok(())
}

async fn serve_operator(settings: &Settings) -> anyhow::Result<()> {
    let shutdown = berth_runtime::shutdown_on_signal()?;
    let api = berth_kube::Api::connect(settings.kubernetes.kubeconfig.as_deref()).await?;
    let monitor = Monitor::start(
        settings,
        Service::Operator.name(),
        Service::Operator.default_monitor_port(),
    )
    .await?;
    let is_watching = Arc::new(AtomicBool::new(false));
    let probed = is_watching.clone();
    monitor.set_readiness_probe(move || {
        Box::pin(std::future::ready(vec![("Kubernetes", probed.load(Ordering::Relaxed))]))
    });
    shutdown
        .run_until_cancelled(berth_operator::run(api, settings.operator.clone(), is_watching))
        .await;
    Ok(())
}

async fn serve(service: Service, settings: &Settings) -> anyhow::Result<()> {
    let shutdown = berth_runtime::shutdown_on_signal()?;
    let monitor = Monitor::start(settings, service.name(), service.default_monitor_port()).await?;
    let Some(started) = shutdown.run_until_cancelled(start(service, settings, &shutdown)).await
    else {
        return Ok(());
    };
    let Running { ledger, bus, mut tasks } = started?;
    let probed = (ledger.clone(), bus.clone());
    monitor.set_readiness_probe(move || {
        let (ledger, bus) = probed.clone();
        Box::pin(async move {
            vec![("Postgres", ledger.is_reachable().await), ("NATS", bus.is_connected())]
        })
    });
    tracing::info!(instance = settings.instance, "{} is ready", service.name());

    let heartbeat = pb::Heartbeat {
        service: service.name().to_owned(),
        instance: settings.instance.clone(),
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        leaving: false,
        monitor: monitor.address(),
    };
    let mut heartbeats = std::pin::pin!(bus.send_heartbeats(&shutdown, heartbeat));
    tokio::select! {
        () = &mut heartbeats => {}
        () = ledger.wait_for_failover() => return restart_process(),
        _ = tasks.join_next() => {
            if !shutdown.is_cancelled() {
                bail!("a task of {} ended unexpectedly", service.name());
            }
            heartbeats.await;
        }
    }
    if timeout(SHUTDOWN_TIMEOUT, tasks.join_all()).await.is_err() {
        tracing::warn!("stopping with work unfinished; it will be rolled back");
    }
    bus.flush().await;
    let _ = timeout(LEDGER_CLOSE_TIMEOUT, ledger.close()).await;
    tracing::info!("{} has stopped", service.name());
    Ok(())
}

/// Replaces this process with a new one, which loses nothing that a kill would not.
fn restart_process() -> anyhow::Result<()> {
    tracing::warn!("Postgres is back, perhaps as another server; starting afresh");
    let program = std::env::current_exe().context("finding the berth program")?;
    Err(Command::new(program).args(std::env::args_os().skip(1)).exec()).context("starting afresh")
}

struct Running {
    ledger: Ledger,
    bus: Bus,
    tasks: JoinSet<()>,
}

/// Waits for Postgres and NATS for as long as it takes, but not through a wrong password.
async fn start(
    service: Service,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<Running> {
    let backoff = ConstantBuilder::new().with_delay(RETRY_INTERVAL).without_max_times();
    let mut last_reason = String::new();
    let mut log_wait = |error: &(dyn std::error::Error + 'static)| {
        let reason = describe(error);
        if reason != last_reason {
            tracing::info!("waiting: {reason}");
            last_reason = reason;
        }
    };
    let is_transient = |error: &berth_ledger::Error| error.is_outage() || error.is_contention();

    let connect = || Bus::connect(&settings.nats, &settings.nats_security, &settings.instance);
    let bus = connect
        .retry(backoff)
        .when(ConnectError::is_transient)
        .notify(|error, _| log_wait(error))
        .await?;
    let attempt = || async {
        let ledger = Ledger::connect(&settings.database, &settings.instance).await?;
        let install_bus = bus.for_install(ledger.install_id().await?).await?;
        let store = ledger.clone();
        let bus = install_bus.clone();
        let tasks = match service {
            Service::Gateway => berth_gateway::start(store, bus, settings, shutdown).await,
            Service::PodAssignment => {
                berth_pod_assignment::start(store, bus, settings, shutdown).await
            }
            Service::KubeBridge => berth_kube_bridge::start(store, bus, settings, shutdown).await,
            Service::QueueBinding => {
                berth_queue_binding::start(store, bus, settings, shutdown).await
            }
            Service::Allocator => berth_allocator::start(store, bus, settings, shutdown).await,
            Service::DeviceRegistry => berth_device_registry::start(store, bus, shutdown).await,
            Service::Agent | Service::Operator => {
                unreachable!("the agent and the operator have no ledger")
            }
        };
        anyhow::Ok(Running { ledger, bus: install_bus, tasks: tasks? })
    };
    let attempts =
        attempt.retry(backoff).when(|error| error.downcast_ref().is_some_and(is_transient));
    attempts.notify(|error, _| log_wait(&**error)).await
}
