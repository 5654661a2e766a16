//! What `berth up` runs, and the command of each process.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, bail};
use berth_settings::Settings;
use berth_runtime::http::{is_exposed, parse_server};
use berth_settings::Sources;

use super::dir::DataDir;
use super::postgres::Postgres;
use super::state::State;
use super::{nats, postgres};
use crate::commands::serve::Service;
use crate::output;

pub const AGENT: &str = "agent";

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
    node_name: String,
    gateway_dir: PathBuf,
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
        let mut sources = Sources::read(config, &[])?;
        if !sources.is_given("gateway_dir") {
            sources.set("gateway_dir", dir.gateway().display().to_string(), "--dir");
        }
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
        listen.iter().try_for_each(|listen| settings.check_plain_listen(*listen))?;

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
            node_name: settings.agent.node_name.unwrap_or_else(berth_agent::node_name),
            gateway_dir: settings.gateway_dir.unwrap_or_default(),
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
        let names = dir.recorded_names();
        let recorded = std::fs::read_to_string(dir.options());
        names.len() == self.services.len() + 2
            && self.services.iter().all(|(name, _)| names.contains(name))
            && recorded.ok().is_none_or(|text| {
                self.options().iter().all(|option| text.lines().any(|line| line == option))
            })
    }

    pub fn options(&self) -> Vec<String> {
        let files = [("config", &self.config), ("kubeconfig", &self.kubeconfig)].into_iter();
        let files = files.filter_map(|(name, file)| {
            Some(format!("{name}={:?}", file.as_ref()?.canonicalize().ok()?))
        });
        let cards = self.agent.iter().filter(|(name, _)| *name == "BERTH_FAKE_GPUS");
        files.chain(cards.map(|(_, cards)| format!("fake-gpus={cards:?}"))).collect()
    }
}

pub type Launcher = Box<dyn Fn() -> anyhow::Result<Command> + Send>;

pub fn launchers(dir: &DataDir, plan: &Plan) -> anyhow::Result<Vec<(String, Launcher)>> {
    let state = Arc::new(State::settle(dir, plan.listen)?);
    let postgres = Postgres::prepare(&plan.postgres_bin, dir, &state)?;
    let database_url = state.database_url();
    let nats_url = state.nats_url();
    let server = state.server();
    let mut variables = vec![
        ("BERTH_SERVER", server.as_str()),
        ("BERTH_TOKEN", &state.token),
        ("BERTH_DATABASE_URL", &database_url),
        ("BERTH_NATS_URL", &nats_url),
    ];
    variables
        .extend(is_exposed(&parse_server(&server)?).then_some(("BERTH_ALLOW_PLAIN_HTTP", "true")));
    dir.write_env(&variables)?;

    let for_postgres = state.clone();
    let clients = plan.services.len();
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
        let gateway_dir = plan.gateway_dir.clone();
        let has_agent = plan.services.iter().any(|(_, service)| *service == Service::Agent);
        let local_node = has_agent.then(|| plan.node_name.clone());
        let launcher = move || {
            let mut command = Command::new(&program);
            command
                .args(["serve", service.name()])
                .env("BERTH_INSTANCE", &instance)
                .env("BERTH_MONITOR_LISTEN", monitor.to_string())
                .env("BERTH_GATEWAY_DIR", &gateway_dir)
                .envs(config.iter().map(|file| ("BERTH_CONFIG", file)))
                .envs(kubeconfig.iter().map(|file| ("BERTH_KUBECONFIG", file)))
                .env_remove("OTEL_SERVICE_NAME")
                .env_remove("BERTH_TOKEN");
            if service == Service::Agent {
                command
                    .envs(agent.clone())
                    .env("BERTH_SERVER", state.server())
                    .env("BERTH_TOKEN", &state.node_token)
                    .env_remove("BERTH_DATABASE_URL")
                    .env_remove("BERTH_NATS_URL");
                return Ok(command);
            }
            command
                .env("BERTH_DATABASE_URL", state.database_url())
                .env("BERTH_NATS_URL", state.nats_url());
            if service == Service::Gateway {
                command
                    .env("BERTH_LISTEN", state.gateway.to_string())
                    .env("BERTH_ADMIN_TOKEN", &state.token);
                if let Some(node) = &local_node {
                    command
                        .env("BERTH_LOCAL_NODE", node)
                        .env("BERTH_LOCAL_NODE_TOKEN", &state.node_token);
                }
            }
            Ok(command)
        };
        launchers.push((name, Box::new(launcher)));
    }
    Ok(launchers)
}
