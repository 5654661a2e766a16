//! Starts each process, and starts it again whenever it ends.

use std::ffi::OsString;
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use berth_runtime::settings::Sources;
use berth_runtime::{Settings, Shutdown};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use super::dir::{DataDir, write_private};
use super::postgres::Postgres;
use super::process::{self, Recorded};
use super::state::State;
use super::{POLL_EVERY, READY_WITHIN, is_ready, nats, postgres};
use crate::commands::serve::Service;
use crate::output;

pub const SUPERVISOR: &str = "supervisor";
pub const AGENT: &str = "agent";
const RESTART_PAUSE_MIN: Duration = Duration::from_millis(20);
const RESTART_PAUSE_MAX: Duration = Duration::from_secs(1);
/// A process that fails this often before everything is ready is not going to start. Postgres
/// refuses to until the children of a killed predecessor have gone.
const FAILED_STARTS_MAX: u32 = 8;
/// A log this large is set aside.
const LOG_BYTES_MAX: u64 = 32 << 20;
const LOOK_AT_LOGS_EVERY: Duration = Duration::from_secs(10);

/// What to run, checked before anything is started.
pub struct Plan {
    pub program: PathBuf,
    postgres_bin: PathBuf,
    nats_server: PathBuf,
    listen: Option<SocketAddr>,
    monitor: SocketAddr,
    config: Option<PathBuf>,
    services: Vec<(String, Service)>,
    kubeconfig: Option<PathBuf>,
    has_idle_routes: bool,
    /// Settings for the agent alone, as variables.
    agent: Vec<(&'static str, OsString)>,
}

impl Plan {
    pub fn new(
        dir: &DataDir,
        listen: Option<SocketAddr>,
        allocators: u32,
        config: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let (postgres_bin, nats_server) = match (postgres::find(dir), nats::find()) {
            (Some(postgres_bin), Some(nats_server)) => (postgres_bin, nats_server),
            (postgres_bin, nats_server) => {
                let package = postgres::data_version(dir)
                    .map_or("postgresql".to_owned(), |version| format!("postgresql-{version}"));
                let missing = [
                    postgres_bin.is_none().then_some(package.as_str()),
                    nats_server.is_none().then_some("nats-server"),
                ];
                let missing: Vec<&str> = missing.into_iter().flatten().collect();
                let sudo = if rustix::process::geteuid().is_root() { "" } else { "sudo " };
                bail!(
                    "{} must be installed first. On Debian or Ubuntu:\n  {sudo}apt-get install -y {}",
                    missing.join(" and "),
                    missing.join(" ")
                );
            }
        };
        let sources = Sources::read(config, &[])?;
        let settings = sources.settings_without_servers()?;
        crate::commands::config::warn_of_ignored(&sources);
        anyhow::ensure!(
            settings.tls.is_none() || settings.tls_listen.is_some(),
            "`berth up` keeps a plain port for this machine, so a certificate needs tls_listen too, such as 0.0.0.0:7443"
        );
        let Settings { database, nats, nats_security: security, .. } = &settings;
        anyhow::ensure!(
            database.password.is_none() && nats.password.is_none() && security.is_empty(),
            "`berth up` runs its own Postgres and NATS, so their passwords and certificates cannot be set; `berth serve` takes them"
        );
        // Each process needs a port of its own.
        let monitor = SocketAddr::new(
            settings.monitor_listen.map_or([127, 0, 0, 1].into(), |address| address.ip()),
            0,
        );
        let listen = listen.or(sources.is_given("listen").then_some(settings.listen));

        let mut agent = vec![("BERTH_STATE_DIR", dir.agent().into())];
        agent.extend(
            (!sources.is_given("plugin_dir")).then(|| ("BERTH_PLUGIN_DIR", dir.plugins().into())),
        );

        let singles = [
            Service::Gateway,
            Service::PodAssignment,
            Service::QueueBinding,
            Service::DeviceRegistry,
        ];
        let allocators =
            (0..allocators).map(|number| (format!("allocator-{number}"), Service::Allocator));
        let services = singles
            .into_iter()
            .map(|service| (service.name().to_owned(), service))
            .chain(allocators)
            .collect();
        Ok(Self {
            program: std::env::current_exe().context("finding the berth program")?,
            postgres_bin,
            nats_server,
            listen,
            monitor,
            config: config.map(Path::to_owned),
            services,
            kubeconfig: None,
            has_idle_routes: settings.kubernetes.webhook.is_none()
                && !settings.kubernetes.routes.is_empty(),
            agent,
        })
    }

    pub fn add_agent(&mut self, fake_gpus: Option<String>) {
        self.services.push((AGENT.to_owned(), Service::Agent));
        self.agent.extend(fake_gpus.map(|cards| ("BERTH_FAKE_GPUS", cards.into())));
    }

    pub fn add_bridge(&mut self, kubeconfig: &Path) -> anyhow::Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(berth_kube::Api::connect(Some(kubeconfig)))?;
        self.services.push((Service::KubeBridge.name().to_owned(), Service::KubeBridge));
        self.kubeconfig = Some(kubeconfig.to_owned());
        if self.has_idle_routes {
            output::note(
                "warning: only the admission webhook routes pods to Berth, and webhook_listen is not set; see `berth webhook --help`",
            );
        }
        Ok(())
    }

    /// Whether the one that runs has these processes, and whichever of these options were given.
    pub fn is_that_of(&self, dir: &DataDir) -> bool {
        let (names, recorded) = (dir.recorded_names(), std::fs::read_to_string(dir.options()));
        names.len() == self.services.len() + 2
            && self.services.iter().all(|(name, _)| names.contains(name))
            && recorded.ok().is_none_or(|text| {
                self.options().iter().all(|own| text.lines().any(|line| line == own))
            })
    }

    fn options(&self) -> Vec<String> {
        let files = [("config", &self.config), ("kubeconfig", &self.kubeconfig)].into_iter();
        let files = files.filter_map(|(name, file)| {
            Some(format!("{name}={:?}", file.as_ref()?.canonicalize().ok()?))
        });
        let cards = self.agent.iter().filter(|(name, _)| *name == "BERTH_FAKE_GPUS");
        files.chain(cards.map(|(_, cards)| format!("fake-gpus={cards:?}"))).collect()
    }
}

type Launcher = Box<dyn Fn() -> anyhow::Result<Command> + Send>;

/// The caller holds the folder's lock. Returns after SIGTERM or SIGINT, with everything stopped.
pub fn run(
    dir: &DataDir,
    plan: &Plan,
    on_ready: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let shutdown = runtime.block_on(async { berth_runtime::shutdown_on_signal() })?;
    Recorded::write(dir, SUPERVISOR, std::process::id())?;
    process::stop_all(dir)?;
    write_private(&dir.options(), &plan.options().join("\n"))?;
    let launchers = launchers(dir, plan)?;
    let result = runtime.block_on(supervise(dir, launchers, &shutdown, on_ready));
    process::stop_all(dir)?;
    // The children are reaped here, in case nothing above this process would.
    while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
    result
}

fn launchers(dir: &DataDir, plan: &Plan) -> anyhow::Result<Vec<(String, Launcher)>> {
    let state = Arc::new(State::settle(dir, plan.listen)?);
    let postgres = Postgres::prepare(&plan.postgres_bin, dir, &state)?;
    let (database_url, nats_url) = (state.database_url(), state.nats_url());
    let urls = [("BERTH_DATABASE_URL", database_url.as_str()), ("BERTH_NATS_URL", &nats_url)];
    dir.write_env(
        &[[("BERTH_SERVER", state.server().as_str()), ("BERTH_TOKEN", &state.token)], urls]
            .concat(),
    )?;

    let (for_postgres, clients) = (state.clone(), plan.services.len());
    let (for_nats, nats_server, nats_dir) = (state.clone(), plan.nats_server.clone(), dir.clone());
    let mut launchers: Vec<(String, Launcher)> = vec![
        (postgres::NAME.to_owned(), Box::new(move || Ok(postgres.command(&for_postgres, clients)))),
        (
            nats::NAME.to_owned(),
            Box::new(move || nats::command(&nats_server, &nats_dir, &for_nats)),
        ),
    ];
    for (name, service) in plan.services.iter().cloned() {
        let (program, state, instance) = (plan.program.clone(), state.clone(), name.clone());
        let (monitor, config, agent) = (plan.monitor, plan.config.clone(), plan.agent.clone());
        let kubeconfig = plan.kubeconfig.clone();
        let launcher = move || {
            let mut command = Command::new(&program);
            command
                .args(["serve", service.name()])
                .env("BERTH_INSTANCE", &instance)
                .env("BERTH_MONITOR_LISTEN", monitor.to_string())
                .envs(config.iter().map(|file| ("BERTH_CONFIG", file)))
                .envs(kubeconfig.iter().map(|file| ("BERTH_KUBECONFIG", file)))
                .env_remove("OTEL_SERVICE_NAME")
                .env_remove("BERTH_TOKEN");
            if service == Service::Agent {
                command
                    .envs(agent.clone())
                    .env("BERTH_SERVER", state.server())
                    .env("BERTH_TOKEN", &state.token);
                return Ok(command);
            }
            command
                .env("BERTH_DATABASE_URL", state.database_url())
                .env("BERTH_NATS_URL", state.nats_url());
            if service == Service::Gateway {
                command
                    .env("BERTH_LISTEN", state.gateway.to_string())
                    .env("BERTH_ADMIN_TOKEN", &state.token);
            }
            Ok(command)
        };
        launchers.push((name, Box::new(launcher)));
    }
    Ok(launchers)
}

async fn supervise(
    dir: &DataDir,
    launchers: Vec<(String, Launcher)>,
    shutdown: &Shutdown,
    on_ready: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (failures, mut failed) = mpsc::channel(1);
    let (mut keepers, count) = (JoinSet::new(), launchers.len());
    for (name, launcher) in launchers {
        keepers.spawn(keep_small(dir.log(&name)));
        keepers.spawn(keep_running(dir.clone(), name, launcher, failures.clone()));
    }
    let became_ready = async {
        loop {
            let dir = dir.clone();
            if spawn_blocking(move || dir.recorded_names().len() == count && is_ready(&dir)).await?
            {
                return anyhow::Ok(());
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let started = tokio::select! {
        () = shutdown.cancelled() => Ok(()),
        Some(name) = failed.recv() => Err(anyhow!("{name} does not start. The end of {}:\n{}", dir.log(&name).display(), dir.log_tail(&name))),
        ready = tokio::time::timeout(READY_WITHIN, became_ready) => {
            let late = |_| Err(anyhow!("Berth did not become ready; see the logs in {}", dir.logs().display()));
            ready.unwrap_or_else(late).and_then(|()| dir.announce()).and_then(|()| on_ready())
        }
    };
    if started.is_ok() {
        shutdown.cancelled().await;
    }
    keepers.shutdown().await;
    started
}

/// Its process has it open for appending, so it is copied and emptied, not renamed.
async fn keep_small(log: PathBuf) {
    loop {
        if log.metadata().is_ok_and(|log| log.len() > LOG_BYTES_MAX) {
            // On a full disk the copy fails, and the room is wanted all the more.
            let _ = std::fs::copy(&log, log.with_added_extension("old"));
            let _ = File::create(&log);
        }
        tokio::time::sleep(LOOK_AT_LOGS_EVERY).await;
    }
}

async fn keep_running(
    dir: DataDir,
    name: String,
    launcher: Launcher,
    failures: mpsc::Sender<String>,
) {
    let (mut pause, mut failed_starts) = (RESTART_PAUSE_MIN, 0);
    loop {
        let started = Instant::now();
        let ended = match launcher().and_then(|command| start(&dir, &name, command)) {
            Ok(mut child) => child
                .wait()
                .await
                .map_or_else(|error| error.to_string(), |status| status.to_string()),
            Err(error) => berth_runtime::describe(&*error),
        };
        if dir.is_announced() {
            output::note(format_args!("{name} ended ({ended}); starting it again"));
        }
        if started.elapsed() > RESTART_PAUSE_MAX {
            pause = RESTART_PAUSE_MIN;
        }
        failed_starts += 1;
        if failed_starts == FAILED_STARTS_MAX {
            let _ = failures.try_send(name.clone());
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(RESTART_PAUSE_MAX);
    }
}

/// In a process group of its own, so that Ctrl-C reaches only the supervisor, which stops things in
/// order. It outlives a killed supervisor, and the next `up` or `down` finds it by its pid file.
fn start(dir: &DataDir, name: &str, mut command: Command) -> anyhow::Result<tokio::process::Child> {
    let path = dir.log(name);
    let mut log = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("opening {}", path.display()))?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
    let program = command.get_program().to_owned();
    let mut child = tokio::process::Command::from(command).spawn().inspect_err(|error| {
        let _ = std::io::Write::write_fmt(
            &mut log,
            format_args!("running {}: {error}\n", program.display()),
        );
    })?;
    // A process that cannot be found again must not be left running.
    Recorded::write(dir, name, child.id().unwrap_or_default())
        .inspect_err(|_| drop(child.start_kill()))?;
    Ok(child)
}
