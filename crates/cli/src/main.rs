//! `berth`: the commands, and through `berth serve` every service.

mod columns;
mod commands;
mod connection;
mod header;
mod input;
mod kinds;
mod output;
mod pod_output;
mod write;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    address, apply, audit, bundled, capacity, config, dashboard, delete, describe, device_stub,
    doctor, drift, explain, get, health, import, join, login, logs, maintenance, migrate, node,
    operator, queue, resize, run, serve, shadow, simulate, status, token, top, up, usage, wait,
    webhook,
};

/// A GPU cluster scheduler on one transactional ledger.
#[derive(Parser)]
#[command(
    name = "berth",
    version,
    after_help = "Examples:
  berth up --detach                    Start everything on this machine
  berth run --gpus 0.5 -- python x.py  Queue a command, and see its output
  berth example | berth apply -f -     Add nodes, queues and pods
  berth get pods -A -o wide            See where they went, and why any wait
  berth example | berth simulate -f -  Try the same with no servers"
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
    Run(Box<run::Run>),
    Logs(logs::Logs),
    Top(top::Top),
    Apply(apply::Apply),
    Delete(delete::Delete),
    Get(get::Get),
    Describe(describe::Describe),
    Explain(explain::Explain),
    Capacity(capacity::Capacity),
    Resize(resize::Resize),
    Wait(wait::Wait),
    #[command(subcommand)]
    Queue(queue::Queue),
    Join(join::Join),
    Address(address::Address),
    Doctor(doctor::Doctor),
    Node(node::Node),
    /// Let a node take no new pods
    #[command(after_help = "Examples:\n  berth cordon gpu-1")]
    Cordon(maintenance::NodeArgs),
    /// Let a node take pods again
    #[command(after_help = "Examples:\n  berth uncordon gpu-1")]
    Uncordon(maintenance::NodeArgs),
    Drain(maintenance::Drain),
    DeviceStub(device_stub::DeviceStub),
    Usage(usage::Usage),
    Status(status::Status),
    Dashboard(dashboard::Dashboard),
    Audit(audit::Audit),
    Simulate(simulate::Simulate),
    #[command(subcommand)]
    Token(token::Token),
    Login(login::Login),
    /// Forget the server and token that `berth login` saved
    Logout,
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Examples:\n  berth crds | kubectl apply -f -")]
    Crds,
    Webhook(webhook::Webhook),
    Import(import::Import),
    Shadow(shadow::Shadow),
    Drift(drift::Drift),
    #[command(subcommand)]
    Operator(operator::Operator),
    Migrate(migrate::Migrate),
    Config(config::Config),
    Health(health::Health),
    /// Print an example: a small lab with three teams, GPU shares and gangs
    #[command(after_help = "Examples:\n  berth example | berth apply -f -")]
    Example,
    /// Print a shell's completion script
    #[command(after_help = "Examples:\n  source <(berth completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
    #[command(name = berth_agent::SUPERVISE_COMMAND, hide = true)]
    SupervisePod {
        dir: std::path::PathBuf,
    },
    #[command(name = berth_agent::ENTER_COMMAND, hide = true)]
    EnterPod,
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Up(command) => command.run(),
        Command::Down(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Run(command) => match command.run() {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
        Command::Logs(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Join(command) => command.run(),
        Command::Address(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Cordon(nodes) => nodes.run("cordon"),
        Command::Uncordon(nodes) => nodes.run("uncordon"),
        Command::Drain(command) => command.run(),
        Command::DeviceStub(command) => command.run(),
        Command::SupervisePod { dir } => berth_agent::supervise(dir),
        Command::EnterPod => return berth_agent::enter(),
        Command::Apply(command) => command.run(),
        Command::Delete(command) => command.run(),
        Command::Get(command) => command.run(),
        Command::Describe(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Capacity(command) => command.run(),
        Command::Resize(command) => command.run(),
        Command::Node(command) => command.run(),
        Command::Queue(command) => command.run(),
        Command::Usage(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Audit(command) => command.run(),
        Command::Simulate(command) => command.run(),
        Command::Wait(command) => command.run(),
        Command::Token(command) => command.run(),
        Command::Login(command) => command.run(),
        Command::Logout => login::logout(),
        Command::Crds => bundled::crds(),
        Command::Webhook(command) => command.run(),
        Command::Import(command) => command.run(),
        Command::Shadow(command) => command.run(),
        Command::Drift(command) => command.run(),
        Command::Operator(command) => command.run(),
        Command::Migrate(command) => command.run(),
        Command::Dashboard(command) => command.run(),
        Command::Config(command) => command.run(),
        Command::Health(command) => command.run(),
        Command::Example => bundled::example(),
        Command::Completions { shell } => bundled::completions(shell, Cli::command()),
    };
    match result.map_err(anyhow::Error::downcast::<clap::Error>) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Ok(usage)) => usage.exit(),
        Err(Err(error)) => {
            output::note(format_args!("error: {}", berth_runtime::describe(&*error)));
            ExitCode::FAILURE
        }
    }
}

/// A mistake in the arguments that clap cannot see, which also exits with 2.
fn usage_error(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).into()
}

fn current_thread_runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
