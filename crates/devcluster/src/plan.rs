//! What `berth up` runs, checked before anything is started.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use berth_settings::{Settings, Sources};

use crate::dir::DataDir;
use crate::names::{
    AGENT, ALLOCATOR, DEVICE_REGISTRY, GATEWAY, KUBE_BRIDGE, POD_ASSIGNMENT, QUEUE_BINDING,
};
use crate::{nats, postgres};

/// The flags of `berth up` that shape the cluster.
pub struct Options {
    pub listen: Option<SocketAddr>,
    pub allocators: u32,
    pub no_agent: bool,
    pub fake_gpus: Option<String>,
    /// With a kubeconfig, kube-bridge runs in place of the agent.
    pub kubeconfig: Option<PathBuf>,
    pub config: Option<PathBuf>,
}

impl Options {
    pub(crate) fn pass_files_to(&self, command: &mut Command) {
        if let Some(file) = &self.config {
            command.env("BERTH_CONFIG", file);
        }
        if let Some(file) = &self.kubeconfig {
            command.env("BERTH_KUBECONFIG", file);
        }
    }

    /// The lines of the options file, by which a later `berth up` knows what is running.
    pub(crate) fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (name, file) in [("config", &self.config), ("kubeconfig", &self.kubeconfig)] {
            if let Some(Ok(path)) = file.as_deref().map(Path::canonicalize) {
                lines.push(format!("{name}={path:?}"));
            }
        }
        if let Some(cards) = &self.fake_gpus {
            lines.push(format!("fake-gpus={cards:?}"));
        }
        lines
    }
}

/// One process of a service.
pub(crate) struct Instance {
    pub name: String,
    pub service: &'static str,
}

impl Instance {
    fn sole(service: &'static str) -> Self {
        Self { name: service.to_owned(), service }
    }
}

pub struct Plan {
    pub(crate) options: Options,
    /// The `berth` binary.
    pub(crate) program: PathBuf,
    pub(crate) postgres_bin: PathBuf,
    pub(crate) nats_server: PathBuf,
    /// The gateway's address, if a flag or a setting gives one.
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) monitor_listen: SocketAddr,
    pub(crate) instances: Vec<Instance>,
    /// The name of this machine's node, if an agent runs.
    pub(crate) local_node: Option<String>,
    /// The agent's plugin folder, unless the settings give one.
    pub(crate) plugin_dir: Option<PathBuf>,
    pub(crate) gateway_dir: PathBuf,
}

impl Plan {
    /// `warn` shows a line to the user.
    pub fn new(dir: &DataDir, options: Options, warn: fn(String)) -> anyhow::Result<Self> {
        let (postgres_bin, nats_server) = find_servers(dir)?;
        let mut sources = Sources::read(options.config.as_deref(), &[])?;
        if !sources.is_given("gateway_dir") {
            sources.set("gateway_dir", dir.gateway_dir().display().to_string(), "--dir");
        }
        let settings = sources.settings_without_servers()?;
        for name in &sources.ignored {
            warn(format!("warning: {name} is not a setting, and is ignored"));
        }
        check_settings(&settings)?;
        let listen =
            options.listen.or(sources.is_given("listen").then_some(settings.gateway.listen));
        if let Some(listen) = listen {
            settings.gateway.check_plain_listen(listen)?;
        }
        let monitor_ip =
            settings.monitor_listen.map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip());

        let mut instances = Vec::from(
            [GATEWAY, POD_ASSIGNMENT, QUEUE_BINDING, DEVICE_REGISTRY].map(Instance::sole),
        );
        for number in 0..options.allocators {
            instances.push(Instance { name: format!("{ALLOCATOR}-{number}"), service: ALLOCATOR });
        }
        let mut local_node = None;
        if let Some(kubeconfig) = &options.kubeconfig {
            check_kubeconfig(kubeconfig)?;
            instances.push(Instance::sole(KUBE_BRIDGE));
            if settings.kubernetes.webhook.is_none() && !settings.kubernetes.pod_routing.is_empty()
            {
                warn("warning: only the admission webhook routes pods to Berth, and webhook_listen is not set; see `berth webhook --help`".to_owned());
            }
        } else if !options.no_agent {
            instances.push(Instance::sole(AGENT));
            local_node = Some(settings.agent.node_name.unwrap_or_else(berth_agent::node_name));
        }
        Ok(Self {
            options,
            program: std::env::current_exe().context("finding the berth program")?,
            postgres_bin,
            nats_server,
            listen,
            // Port 0 gives each process a different port.
            monitor_listen: SocketAddr::new(monitor_ip, 0),
            instances,
            local_node,
            plugin_dir: (!sources.is_given("plugin_dir")).then(|| dir.plugin_dir()),
            gateway_dir: settings.gateway.dir.unwrap_or_default(),
        })
    }

    /// Whether the cluster in `dir` has this plan's processes, and each option that was given.
    pub(crate) fn matches_running(&self, dir: &DataDir) -> bool {
        let server = dir.read_env().map(|gateway| gateway.server).unwrap_or_default();
        let has_same_port = self.options.listen.is_none_or(|listen| {
            listen.port() == 0 || server.ends_with(&format!(":{}", listen.port()))
        });
        // Postgres and NATS are the other two.
        let names = dir.process_names();
        let has_same_processes = names.len() == self.instances.len() + 2
            && self.instances.iter().all(|instance| names.contains(&instance.name));
        let has_same_options =
            std::fs::read_to_string(dir.options_file()).ok().is_none_or(|text| {
                self.options.lines().iter().all(|option| text.lines().any(|line| line == option))
            });
        has_same_port && has_same_processes && has_same_options
    }
}

/// The folder of Postgres's programs, and the program nats-server.
fn find_servers(dir: &DataDir) -> anyhow::Result<(PathBuf, PathBuf)> {
    let postgres_bin = postgres::find(dir);
    let nats_server = nats::find();
    let mut missing = Vec::new();
    if postgres_bin.is_none() {
        missing.push(match postgres::data_version(dir) {
            Some(version) => format!("postgresql-{version}"),
            None => "postgresql".to_owned(),
        });
    }
    if nats_server.is_none() {
        missing.push("nats-server".to_owned());
    }
    let Some(found) = postgres_bin.zip(nats_server) else {
        let sudo = if rustix::process::geteuid().is_root() { "" } else { "sudo " };
        bail!(
            "{} must be installed first. On Debian or Ubuntu:\n  {sudo}apt-get install -y {}",
            missing.join(" and "),
            missing.join(" ")
        );
    };
    Ok(found)
}

fn check_settings(settings: &Settings) -> anyhow::Result<()> {
    anyhow::ensure!(
        settings.gateway.tls.is_none() || settings.gateway.tls_listen.is_some(),
        "`berth up` keeps a plain port for this machine, so a certificate needs tls_listen too, such as 0.0.0.0:7443"
    );
    let Settings { database, nats, nats_security: security, .. } = settings;
    anyhow::ensure!(
        database.password.is_none() && nats.password.is_none() && security.is_empty(),
        "`berth up` runs its own Postgres and NATS, so their passwords and certificates cannot be set; `berth serve` takes them"
    );
    Ok(())
}

fn check_kubeconfig(file: &Path) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(berth_kube::Api::connect(Some(file)))?;
    Ok(())
}
