//! `berth`: the commands, and through `berth serve` every service.

mod client;
mod commands;
mod input;
mod output;
mod up;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::commands::{apply, audit, delete, get, serve, simulate, status};

/// A GPU cluster scheduler on one transactional ledger.
#[derive(Parser)]
#[command(
    name = "berth",
    version,
    after_help = "Examples:
  berth up --detach                  Start everything on this machine
  berth apply -f examples/lab.yaml   Add nodes, queues and pods
  berth get pods -A -o wide          See where they went, and why any wait
  berth simulate -f examples/lab.yaml   Try the same with no servers"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Up(up::Up),
    Down(up::Down),
    Serve(serve::Serve),
    Apply(apply::Apply),
    Delete(delete::Delete),
    Get(get::Get),
    Status(status::Status),
    Audit(audit::Audit),
    Simulate(simulate::Simulate),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Up(command) => command.run(),
        Command::Down(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Apply(command) => command.run(),
        Command::Delete(command) => command.run(),
        Command::Get(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Audit(command) => command.run(),
        Command::Simulate(command) => command.run(),
    };
    match result.map_err(anyhow::Error::downcast::<clap::Error>) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Ok(wrong_call)) => wrong_call.exit(),
        Err(Err(error)) => {
            output::note(format_args!("error: {}", berth_runtime::describe(&*error)));
            ExitCode::FAILURE
        }
    }
}

/// A mistake in the arguments that clap cannot see, which also exits with 2.
fn wrong_call(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}
