//! `berth exec` and `berth attach`.

use std::process::ExitCode;

use berth_api::Resource;
use berth_api::streams::Control;
use berth_manifest::containers_of;
use serde_json::Value;

use crate::job::{Job, Scope};
use crate::kinds::Target;
use crate::output;
use crate::streams::console::Console;
use crate::streams::{self, block_on};

fn join(pod: &Job, request: &Control, console: Console) -> anyhow::Result<ExitCode> {
    block_on(async { console.join_with_signals(streams::open(pod, request).await?).await })
        .map(ExitCode::from)
}

/// Run a command in a running pod, as its user and with its variables, cards and limits
///
/// Exits with the command's code. Only the pod's submitter and administrators may.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth exec train -- nvidia-smi
  berth exec train -it -- bash")]
pub struct Exec {
    /// A pod; of a gang or a Job, the first that runs
    #[arg(value_name = "POD")]
    name: String,
    #[command(flatten)]
    console: Console,
    /// [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    scope: Scope,
}

impl Exec {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self { name, console, container, command, scope } = self;
        let request = Control::Exec { container, command, terminal: console.terminal() };
        join(&scope.job(&name)?.running_pod()?, &request, console)
    }
}

/// Go back to the input and terminal of a pod that was started with -i or -t
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth attach sh-1f0c9a2e")]
pub struct Attach {
    #[arg(value_name = "POD")]
    name: String,
    /// [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

impl Attach {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let pod = self.scope.job(&self.name)?.running_pod()?;
        let mut console = Console::default();
        for manifest in
            Target::of(Resource::Pods).fetch(&pod.client, Some(&pod.namespace), Some(&pod.name))?
        {
            let manifest: Value = serde_json::from_str(manifest.get())?;
            let named = self.container.as_ref().and_then(|name| {
                containers_of(&manifest).find(|container| container["name"] == **name)
            });
            let container = named.unwrap_or(&manifest["spec"]["containers"][0]);
            console = Console { stdin: container["stdin"] == true, tty: container["tty"] == true };
        }
        if console.stdin && !console.tty {
            output::note(format_args!(
                "berth: it has no terminal, so its output goes to `berth logs -f {}`",
                pod.name
            ));
        }
        join(
            &pod,
            &Control::Attach { container: self.container, terminal: console.terminal() },
            console,
        )
    }
}
