//! `salloc`: runs a command here, with a job in which its `srun`s make steps.

use std::os::unix::process::ExitStatusExt;

use anyhow::Context as _;
use rustix::process::{Pid, Signal, kill_process};

use crate::attended::{self, Allocation};
use crate::details::Kind;
use crate::node;
use crate::output::{self, Context, Operands, variable};
use crate::status::Status;
use crate::steps::connect::NodeLink;
use crate::steps::interrupts::Interrupts;
use crate::submit::Submission;
use crate::submit::options::{self, Options};
use crate::submit::variables::is_setting;

async fn run_command(
    context: Context,
    words: &[String],
    allocation: &Allocation,
    attending: &mut NodeLink,
    interrupts: &mut Interrupts,
) -> anyhow::Result<Status> {
    let mut command = tokio::process::Command::new(&words[0]);
    for name in
        output::environment().keys().filter(|name| name.starts_with("SLURM_") && !is_setting(name))
    {
        command.env_remove(name);
    }
    command
        .args(&words[1..])
        .envs(&allocation.variables)
        .envs(node::variables::of_job(&allocation.job));
    let mut child = command.spawn().with_context(|| format!("cannot run {}", words[0]))?;
    let mut is_running = true;
    loop {
        tokio::select! {
            status = child.wait() => return status.map(|status| Status::of(status.code(), status.signal())).map_err(Into::into),
            None = attending.receiver.next(), if is_running => {
                is_running = false;
                let why = allocation.running.why_ended(&allocation.running.first_pod).await?;
                context.note(format_args!("Job allocation {} has been revoked: {}", allocation.running.number, why.unwrap_or("it cannot be reached".into())));
            }
            // A Ctrl-C has reached the command too.
            signal = interrupts.next() => {
                let signal = Signal::from_named_raw(signal).filter(|signal| *signal != Signal::INT);
                if let Some((pid, signal)) = child.id().and_then(|id| Pid::from_raw(id as i32)).zip(signal) {
                    let _ = kill_process(pid, signal);
                }
            }
        }
    }
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = options::flags_of("salloc");
    let Some(mut parsed) =
        context.parse(&flags, words, Operands::Command("[COMMAND [ARGUMENT...]]"))?
    else {
        return Ok(0);
    };
    let mut command = std::mem::take(&mut parsed.operands);
    if command.is_empty() {
        command.push(variable("SHELL").unwrap_or("/bin/sh".to_owned()));
    }
    options::check_one_memory_flag(parsed.flags.iter())?;
    let mut options = Options::default();
    options.add(options::of_variables(&flags, "SALLOC_", None)?)?;
    options.add(parsed)?;
    let note = |what: &str, allocation: &Allocation| {
        if !options.has("quiet") {
            context.note(format_args!("{what} job allocation {}", allocation.running.number));
        }
    };

    let kind = if options.has("no-shell") { Kind::Unattended } else { Kind::Attended };
    let submission =
        Submission { options: &options, kind, name: "interactive", command: None, script: None };
    crate::steps::block_on(async {
        let mut interrupts = Interrupts::listen()?;
        let allocation = Allocation::make(context, submission, &mut interrupts).await?;
        note("Granted", &allocation);
        if kind == Kind::Unattended {
            return Ok(0);
        }
        if let Some(folder) = options.get("chdir") {
            std::env::set_current_dir(folder)
                .unwrap_or_else(|error| context.warn(format_args!("--chdir: {folder}: {error}")));
        }
        let mut attending = allocation.attend().await;
        let result =
            run_command(context, &command, &allocation, &mut attending, &mut interrupts).await;
        note("Relinquishing", &allocation);
        attended::release(
            attending,
            result.as_ref().map_or(Status::exited(1), |status| *status),
            &mut interrupts,
        )
        .await;
        result.map(Status::exit_code)
    })
}
