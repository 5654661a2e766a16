//! `berth up` and `berth down`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use berth_devcluster::{DataDir, Options, Plan, Started};
use berth_model::reason::counted;
use berth_model::shell::shell_word;
use berth_settings::FakeGpus;

use crate::output;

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
        let Self {
            dir,
            listen,
            allocators,
            no_agent,
            fake_gpus,
            kubeconfig,
            config,
            detach,
            detached,
        } = self;
        let dir = DataDir::new(dir)?;
        let options = Options { listen, allocators, no_agent, fake_gpus, kubeconfig, config };
        let plan = Plan::new(&dir, options, output::note)?;
        dir.create()?;
        if detach {
            let state = match berth_devcluster::start_detached(&dir, &plan)? {
                Started::Now => "up",
                Started::Earlier => "already up",
            };
            return print_summary(&dir, state, true);
        }
        if detached {
            rustix::process::setsid().context("leaving the terminal")?;
        }
        berth_devcluster::supervise(&dir, &plan, output::note, &|| {
            // A link signs its reader in, so a link must not reach a log.
            let is_logged = detached || std::env::var_os("JOURNAL_STREAM").is_some();
            print_summary(&dir, "up", !is_logged)?;
            output::note("Press Ctrl-C to stop it.");
            sd_notify::notify(&[sd_notify::NotifyState::Ready]).context("telling systemd")
        })
    }
}

fn print_summary(dir: &DataDir, state: &str, with_link: bool) -> anyhow::Result<()> {
    let gateway = dir.read_env().context("reading the env file")?;
    output::print(format_args!(
        "Berth is {state} at {}, with its data and logs in {}.",
        gateway.server,
        dir.path().display()
    ))?;
    if with_link {
        let link = gateway.client()?.login_link();
        let link = link.unwrap_or_else(|_| "run `berth dashboard` for a link".to_owned());
        output::print(format_args!("The dashboard: {link}"))?;
    }
    if !dir.is_default() {
        let env_file = shell_word(&dir.env_file().display().to_string());
        output::print(format_args!("To use it from this shell: . {env_file}"))?;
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
        let was_running = berth_devcluster::stop(&dir)?;
        let pods = berth_agent::running_pods(&dir.agent_dir());
        if pods > 0 {
            output::note(format_args!(
                "This machine still runs {}, which the next `berth up` adopts.",
                counted(pods, "pod")
            ));
        }
        let state = if was_running { "has stopped" } else { "is not running" };
        output::print(format_args!("Berth {state} in {}.", dir.path().display()))
    }
}
