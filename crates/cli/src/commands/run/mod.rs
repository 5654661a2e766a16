//! `berth run` and `berth shell`.

mod environment;
mod foreground;
mod options;
mod upload;

use std::process::ExitCode;

use berth_api::RunRequest;

pub use self::options::{RunOptions, parse_pair, submit};
use crate::follow::Prefix;
use crate::streams::console::Console;
use crate::{output, streams};

/// Queue a command, show its output, and exit with its code
///
/// Ctrl-C is passed on to the command, and a second one deletes the pod. A plain process runs as
/// your token's account, with this shell's variables, in this same folder, which its node must have
/// unless you pass --upload.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth run --gpus 0.5 -- python train.py
  berth run --gpus 2 --queue vision --image pytorch/pytorch -- nvidia-smi
  berth run --nodes 4 --gpus 8 -- torchrun --nproc-per-node 8 train.py
  berth run --detach --name sweep --array 0-29%4 --gpus 1 -- ./sweep.sh
  berth run --detach --after sweep --time 2h --output %j.out -- python report.py")]
pub struct Run {
    #[command(flatten)]
    console: Console,
    /// Print its pods' names once it is queued, or an array's own, and leave it
    #[arg(short, long, conflicts_with_all = ["stdin", "tty"])]
    detach: bool,
    #[command(flatten)]
    prefix: Prefix,
    #[arg(value_name = "CMD", required_unless_present = "image", trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    options: RunOptions,
}

impl Run {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Console { stdin, tty } = self.console;
        let (client, request) = self.options.request(self.command)?;
        let request = RunRequest { stdin, tty, ..request };
        if !self.detach {
            return foreground::run(&client, &request, self.prefix);
        }
        let (job, pods) = submit(&client, &request)?;
        output::print(if pods.is_empty() { job.name } else { pods.join("\n") })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Queue your shell, and work in it at this terminal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth shell --gpus 1 --time 2h
  berth shell --gpus 0.5 --image pytorch/pytorch")]
pub struct Shell {
    #[command(flatten)]
    options: RunOptions,
}

impl Shell {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (client, request) = self.options.request(streams::shell(&[]))?;
        foreground::run(
            &client,
            &RunRequest { stdin: true, tty: true, ..request },
            Prefix::default(),
        )
    }
}
