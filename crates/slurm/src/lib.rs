//! Slurm's commands, as a front end to the gateway's API.
//!
//! A job is a pod, or a gang with one pod for each node. Each pod runs [`node`], which starts the
//! batch script and the tasks of steps. What only these commands need to know of a job is in its
//! [`details`].

mod attended;
mod cluster;
mod commands;
mod details;
mod hidden_commands;
mod job;
mod links;
mod node;
mod output;
mod selection;
mod status;
mod steps;
mod submit;
mod table;

use std::path::Path;
use std::process::ExitCode;

use berth_client::Client;

pub use self::links::{COMMANDS, link};
use self::output::{Context, UsageError};

/// Finds the cluster, as `berth` does.
pub type Connect = fn() -> anyhow::Result<Client>;

/// `None` unless this program was started as one of Slurm's commands, or as a part of one of their jobs.
pub fn run_if_called(connect: Connect) -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let program = arguments.next()?;
    let name = Path::new(&program).file_name()?.to_str()?;
    let command = match COMMANDS.into_iter().find(|command| *command == name) {
        Some(command) => command,
        None => arguments
            .next()
            .and_then(|word| hidden_commands::ALL.into_iter().find(|command| word == *command))?,
    };
    let context = Context { command, connect };
    let words = arguments
        .map(|word| word.into_string().map_err(|word| anyhow::anyhow!("{word:?} is not UTF-8")));
    let result = words.collect::<anyhow::Result<Vec<_>>>().and_then(|words| run(context, &words));
    Some(ExitCode::from(result.unwrap_or_else(|error| fail(context, &error))))
}

fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    match context.command {
        "sbatch" => commands::sbatch::run(context, words),
        "srun" => commands::srun::run(context, words),
        "salloc" => commands::salloc::run(context, words),
        "squeue" => commands::squeue::run(context, words),
        "scancel" => commands::scancel::run(context, words),
        "sacct" => commands::sacct::run(context, words),
        "sinfo" => commands::sinfo::run(context, words),
        "scontrol" => commands::scontrol::run(context, words),
        "sacctmgr" => commands::sacctmgr::run(context, words),
        hidden_commands::WATCH_COMMAND => attended::watch(context, words),
        _ => node::run(context, words),
    }
}

fn fail(context: Context, error: &anyhow::Error) -> u8 {
    let kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    if kind == Some(std::io::ErrorKind::BrokenPipe) {
        return output::BROKEN_PIPE;
    }
    context.error(format_args!("{error:#}"));
    let submits = ["sbatch", "srun", "salloc"].contains(&context.command);
    if submits && error.is::<UsageError>() { 255 } else { 1 }
}
