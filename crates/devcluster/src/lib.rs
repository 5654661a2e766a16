//! `berth up` and `berth down`: a private Postgres, a private NATS and every service, supervised.

mod dir;
mod nats;
mod plan;
mod postgres;
mod process;
mod state;
mod supervisor;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use berth_settings::FakeGpus;
pub use dir::{DataDir, shell_word, write_private};
use rustix::process::Signal;

use self::plan::{AGENT, Plan};
use self::process::Recorded;
use self::supervisor::SUPERVISOR;
use crate::commands::serve::Service;
use crate::output;

/// Postgres may have a long log to replay.
const READY_WITHIN: Duration = Duration::from_secs(300);
const STOP_WITHIN: Duration = Duration::from_secs(60);
const POLL_EVERY: Duration = Duration::from_millis(25);

/// Start Postgres, NATS, every service and an agent on this machine, and restart any that dies
///
/// The services inherit BERTH_* and OTEL_* variables; `berth config` lists the settings.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth up --detach
  berth up --detach --fake-gpus 8xA100
  berth up --detach --kubeconfig ~/.kube/config
  berth up --dir /srv/berth --allocators 2 --listen 127.0.0.1:0
  BERTH_POLICY=spread berth up")]
pub struct Up {
    /// Where the data lives [default: $BERTH_DIR, or ~/.local/share/berth]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// The gateway's address; port 0 takes a free one [default: 127.0.0.1:7420, if it is free]
    #[arg(long, env = "BERTH_LISTEN", value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// How many allocators to run
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=32))]
    allocators: u32,
    /// Do not make this machine a node
    #[arg(long)]
    no_agent: bool,
    /// Give this machine pretend cards in place of its own, such as 8xA100
    #[arg(long, value_name = "CARDS", conflicts_with = "no_agent", value_parser = |text: &str| text.parse::<FakeGpus>().map(|_| text.to_owned()))]
    fake_gpus: Option<String>,
    /// Schedule this Kubernetes cluster. This machine is then no node of its own
    #[arg(long, env = "BERTH_KUBECONFIG", value_name = "FILE", conflicts_with = "fake_gpus")]
    kubeconfig: Option<PathBuf>,
    /// A TOML file of settings for the services
    #[arg(long, env = "BERTH_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Return once everything is ready, and leave it running
    #[arg(short, long)]
    detach: bool,
    /// This process is the one that `--detach` leaves running.
    #[arg(long, hide = true)]
    detached: bool,
}

impl Up {
    pub fn run(self) -> anyhow::Result<()> {
        let dir = DataDir::new(self.dir.clone())?;
        let mut plan = Plan::new(&dir, self.listen, self.allocators, self.config.as_deref())?;
        if let Some(file) = &self.kubeconfig {
            plan.add_bridge(file)?;
        } else if !self.no_agent {
            plan.add_agent(self.fake_gpus.clone());
        }
        dir.create()?;
        if self.detach {
            return self.leave_running(&dir, &plan);
        }
        if self.detached {
            rustix::process::setsid().context("leaving the terminal")?;
        }
        let Some(_lock) = dir.lock()? else {
            bail!("Berth is already running in {}", dir.path().display())
        };
        supervisor::run(&dir, &plan, || {
            // A link signs its reader in, so it must not reach a log.
            announce(&dir, "up", !self.detached && std::env::var_os("JOURNAL_STREAM").is_none())?;
            output::note("Press Ctrl-C to stop it.");
            sd_notify::notify(&[sd_notify::NotifyState::Ready]).context("telling systemd")
        })
    }

    fn leave_running(&self, dir: &DataDir, plan: &Plan) -> anyhow::Result<()> {
        // A supervisor that was killed a moment ago is waited for here, not mistaken for a live one.
        if dir.lock()?.is_none() {
            wait_until_ready(dir, || Ok(()))?;
            let server = dir.read_env().map(|(server, _)| server).unwrap_or_default();
            let same_port = self.listen.is_none_or(|listen| {
                listen.port() == 0 || server.ends_with(&format!(":{}", listen.port()))
            });
            let is_same = same_port && plan.is_that_of(dir);
            ensure!(
                is_same,
                "Berth is already running in {} with other options; run `berth down` first",
                dir.path().display()
            );
            return announce(dir, "already up", true);
        }

        let log =
            std::fs::File::create(dir.log(SUPERVISOR)).context("opening the supervisor's log")?;
        let mut command = Command::new(&plan.program);
        command
            .args(["up", "--detached", "--allocators", &self.allocators.to_string(), "--dir"])
            .arg(dir.path());
        command.args(self.listen.map(|listen| format!("--listen={listen}")));
        command.args(self.no_agent.then_some("--no-agent"));
        command.args(self.fake_gpus.iter().map(|cards| format!("--fake-gpus={cards}")));
        command.envs(self.kubeconfig.iter().map(|file| ("BERTH_KUBECONFIG", file)));
        command.envs(self.config.iter().map(|file| ("BERTH_CONFIG", file)));
        let mut supervisor = command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .context("starting the supervisor")?;
        wait_until_ready(dir, || match supervisor.try_wait()? {
            Some(_) => bail!("{}", dir.log_tail(SUPERVISOR).trim_start_matches("error: ")),
            None => Ok(()),
        })?;
        announce(dir, "up", true)
    }
}

fn wait_until_ready(
    dir: &DataDir,
    mut check: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let started = Instant::now();
    while !(dir.is_announced() && is_ready(dir)) {
        check()?;
        ensure!(
            started.elapsed() < READY_WITHIN,
            "Berth did not become ready; see the logs in {}",
            dir.logs().display()
        );
        std::thread::sleep(POLL_EVERY);
    }
    Ok(())
}

/// Whether the gateway has heard from each service that now runs, and one of them leads.
fn is_ready(dir: &DataDir) -> bool {
    let status =
        dir.read_env().and_then(|(server, token)| DataDir::client(&server, &token).ok()?.probe());
    let Some(status) = status.filter(|status| status.leader.is_some()) else { return false };
    let has_bridge = Recorded::find(dir, Service::KubeBridge.name()).is_some();
    if has_bridge && status.kubernetes.as_ref().is_none_or(|own| own.bridge.is_none()) {
        return false;
    }
    let joined = std::fs::read_to_string(dir.agent().join(berth_agent::JOINED_FILE));
    let has_joined = |pid: u32| joined.as_ref().is_ok_and(|by| *by == pid.to_string());
    dir.recorded_names().iter().all(|name| {
        let is_heard = |pid| {
            [postgres::NAME, nats::NAME].contains(&name.as_str())
                || status.services.iter().any(|service| service.pid == pid)
                || (name == AGENT && has_joined(pid))
        };
        Recorded::find(dir, name).is_some_and(|process| is_heard(process.pid()))
    })
}

fn announce(dir: &DataDir, state: &str, with_link: bool) -> anyhow::Result<()> {
    let (server, token) = dir.read_env().context("reading the env file")?;
    output::print(format_args!(
        "Berth is {state} at {server}, with its data and logs in {}.",
        dir.path().display()
    ))?;
    if with_link {
        let link = crate::commands::dashboard::link(&DataDir::client(&server, &token)?);
        output::print(format_args!(
            "The dashboard: {}",
            link.unwrap_or_else(|_| "run `berth dashboard` for a link".to_owned())
        ))?;
    }
    if !dir.is_default() {
        output::print(format_args!(
            "To use it from this shell: . {}",
            dir::shell_word(&dir.env().display().to_string())
        ))?;
    }
    Ok(())
}

/// Stop everything that `berth up` started. The data stays, and pods go on running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth down
  berth down --dir /srv/berth")]
pub struct Down {
    /// [default: $BERTH_DIR, or ~/.local/share/berth]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
}

impl Down {
    pub fn run(self) -> anyhow::Result<()> {
        let dir = DataDir::new(self.dir)?;
        let supervisor = Recorded::find(&dir, SUPERVISOR);
        if let Some(supervisor) = &supervisor {
            supervisor.stop(Signal::TERM, STOP_WITHIN)?;
        }
        // Whatever a killed supervisor left behind.
        let orphans = process::stop_all(&dir)?;
        let state =
            if supervisor.is_some() || orphans > 0 { "has stopped" } else { "is not running" };
        if let pods @ 1.. = berth_agent::running_pods(&dir.agent()) {
            output::note(format_args!(
                "This machine still runs {}, which the next `berth up` adopts.",
                berth_model::reason::counted(pods, "pod")
            ));
        }
        output::print(format_args!("Berth {state} in {}.", dir.path().display()))
    }
}
