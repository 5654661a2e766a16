//! `berth`: the commands, and through `berth serve` every service.

mod columns;
mod commands;
mod connection;
mod exit_codes;
mod follow;
mod header;
mod input;
mod job;
mod kinds;
mod output;
mod streams;
mod write;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    address, apply, audit, bundled, capacity, config, control, cp, dashboard, defrag, delete,
    describe, device_stub, doctor, drift, exec, explain, get, health, import, jobs, join, login,
    logs, maintenance, migrate, node, notebook, operator, port_forward, queue, report, reserve,
    resize, run, secret, serve, shadow, simulate, slurm, ssh, status, token, top, up, usage, wait,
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
    Shell(Box<run::Shell>),
    Notebook(Box<notebook::Notebook>),
    Jobs(jobs::Jobs),
    Report(report::Report),
    Logs(logs::Logs),
    /// Stop your jobs, and keep their record and output
    #[command(
        after_help = "Examples:\n  berth cancel train sweep-7\n  berth cancel --state pending\n  berth cancel --all"
    )]
    Cancel(control::Selection),
    /// Keep your waiting jobs from starting
    #[command(after_help = "Examples:\n  berth hold sweep")]
    Hold(control::Selection),
    /// Let your held jobs start
    #[command(after_help = "Examples:\n  berth release sweep")]
    Release(control::Selection),
    Exec(exec::Exec),
    Attach(exec::Attach),
    Cp(cp::Cp),
    PortForward(port_forward::PortForward),
    SshConfig(ssh::SshConfig),
    #[command(subcommand)]
    Secret(secret::Secret),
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
    Reserve(reserve::Reserve),
    Defrag(defrag::Defrag),
    Join(join::Join),
    Address(address::Address),
    Doctor(doctor::Doctor),
    Node(node::Node),
    Cordon(maintenance::Cordon),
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
    #[command(subcommand)]
    Slurm(slurm::Slurm),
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
    #[command(name = ssh::PROXY_COMMAND, hide = true)]
    SshProxy(ssh::SshProxy),
    #[command(name = berth_agent::SUPERVISE_COMMAND, hide = true)]
    SupervisePod {
        dir: std::path::PathBuf,
    },
    #[command(name = berth_agent::ENTER_COMMAND, hide = true)]
    EnterPod,
}

fn main() -> ExitCode {
    if let Some(exit_code) = berth_slurm::run_if_called(connection::client_from_environment) {
        return exit_code;
    }
    let result = match Cli::parse().command {
        Command::Up(command) => command.run(),
        Command::Down(command) => command.run(),
        Command::Serve(command) => command.run(),
        Command::Run(command) => return command.run().unwrap_or_else(fail),
        Command::Shell(command) => return command.run().unwrap_or_else(fail),
        Command::Exec(command) => return command.run().unwrap_or_else(fail),
        Command::Attach(command) => return command.run().unwrap_or_else(fail),
        Command::Notebook(command) => command.run(),
        Command::Jobs(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Cancel(jobs) => jobs.run(&control::CANCEL),
        Command::Hold(jobs) => jobs.run(&control::HOLD),
        Command::Release(jobs) => jobs.run(&control::RELEASE),
        Command::Cp(command) => command.run(),
        Command::PortForward(command) => command.run(),
        Command::SshConfig(command) => command.run(),
        Command::SshProxy(command) => command.run(),
        Command::Secret(command) => command.run(),
        Command::Logs(command) => command.run(),
        Command::Top(command) => command.run(),
        Command::Join(command) => command.run(),
        Command::Address(command) => command.run(),
        Command::Doctor(command) => command.run(),
        Command::Cordon(nodes) => nodes.run(),
        Command::Uncordon(nodes) => nodes.run("uncordon", None),
        Command::Drain(command) => command.run(),
        Command::DeviceStub(command) => command.run(),
        Command::SupervisePod { dir } => berth_agent::supervise(dir),
        Command::EnterPod => return berth_agent::enter(),
        Command::Apply(command) => command.run(),
        Command::Delete(command) => command.run(),
        Command::Get(command) => command.run(),
        Command::Describe(command) => command.run(),
        Command::Explain(command) => command.run(),
        Command::Reserve(command) => command.run(),
        Command::Defrag(command) => command.run(),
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
        Command::Slurm(command) => command.run(),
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
    result.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn fail(error: anyhow::Error) -> ExitCode {
    match error.downcast::<clap::Error>() {
        Ok(usage) => usage.exit(),
        Err(error) => {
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
