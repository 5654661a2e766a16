//! Starts each process, and starts it again whenever it ends.

use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures_util::future::join_all;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::dir::{DataDir, write_private};
use crate::launch::{Component, Launcher};
use crate::names::SUPERVISOR;
use crate::plan::Plan;
use crate::process::{self, TrackedProcess};
use crate::readiness::{self, POLL_INTERVAL, READY_TIMEOUT};

const BACKOFF_MIN: Duration = Duration::from_millis(20);
const BACKOFF_MAX: Duration = Duration::from_secs(1);
/// A process that fails this often before everything is ready is not going to start. A few failures
/// are normal: Postgres refuses to start until the children of a killed predecessor have gone.
const FAILED_STARTS_MAX: u32 = 8;
/// A larger log is rotated.
const LOG_BYTES_MAX: u64 = 32 << 20;
const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Runs the cluster until SIGTERM or SIGINT, and returns with everything stopped.
///
/// `note` shows a line to the user.
pub fn supervise(
    dir: &DataDir,
    plan: &Plan,
    note: fn(String),
    on_ready: &dyn Fn() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let Some(_lock) = dir.lock()? else {
        bail!("Berth is already running in {}", dir.path().display())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let shutdown = runtime.block_on(async { berth_runtime::shutdown_on_signal() })?;
    TrackedProcess::record(dir, SUPERVISOR, std::process::id())?;
    process::stop_children(dir)?;
    write_private(&dir.options_file(), &plan.options.lines().join("\n"))?;
    let (failures, mut failed) = mpsc::channel(1);
    let supervisor = &Supervisor { dir, launcher: Launcher::prepare(dir, plan)?, failures, note };
    let components = Component::all_of(plan);

    let children = join_all(components.iter().map(|&component| async move {
        tokio::join!(rotate_log(dir.log_file(component.name())), supervisor.keep_running(component))
    }));
    let startup = async {
        tokio::select! {
            Some(name) = failed.recv() => Err(does_not_start(dir, &name)),
            ready = wait_until_ready(dir, components.len()) => ready.and_then(|()| on_ready()),
        }
    };
    let result = runtime.block_on(async {
        tokio::select! {
            () = shutdown.cancelled() => Ok(()),
            Err(error) = startup => Err(error),
            _ = children => unreachable!("processes are restarted for ever"),
        }
    });
    process::stop_children(dir)?;
    // The children are reaped here, in case nothing above this process would.
    while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
    result
}

fn does_not_start(dir: &DataDir, name: &str) -> anyhow::Error {
    let log = dir.log_file(name);
    anyhow!("{name} does not start. The end of {}:\n{}", log.display(), dir.log_tail(name))
}

async fn wait_until_ready(dir: &DataDir, process_count: usize) -> anyhow::Result<()> {
    let poll = async {
        loop {
            let dir = dir.clone();
            let is_ready =
                move || dir.process_names().len() == process_count && readiness::is_ready(&dir);
            if spawn_blocking(is_ready).await? {
                return anyhow::Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(READY_TIMEOUT, poll).await.map_err(|_| readiness::timed_out(dir))??;
    readiness::mark_ready(dir)
}

/// A process has its log open for appending, so the log is copied and emptied, not renamed.
async fn rotate_log(log: PathBuf) {
    loop {
        if log.metadata().is_ok_and(|log| log.len() > LOG_BYTES_MAX) {
            // On a full disk the copy fails, and emptying the log matters all the more.
            let _ = std::fs::copy(&log, log.with_added_extension("old"));
            let _ = File::create(&log);
        }
        tokio::time::sleep(LOG_CHECK_INTERVAL).await;
    }
}

struct Supervisor<'a> {
    dir: &'a DataDir,
    launcher: Launcher<'a>,
    /// Gets the name of each process that reaches [`FAILED_STARTS_MAX`].
    failures: mpsc::Sender<String>,
    note: fn(String),
}

impl Supervisor<'_> {
    async fn keep_running(&self, component: Component<'_>) {
        let name = component.name();
        let mut backoff = BACKOFF_MIN;
        let mut failed_starts = 0;
        loop {
            let started = Instant::now();
            let child =
                self.launcher.command(component).and_then(|command| spawn(self.dir, name, command));
            let outcome = match child {
                Ok(mut child) => match child.wait().await {
                    Ok(status) => status.to_string(),
                    Err(error) => error.to_string(),
                },
                Err(error) => berth_runtime::describe(&*error),
            };
            if readiness::is_marked_ready(self.dir) {
                (self.note)(format!("{name} ended ({outcome}); starting it again"));
            }
            if started.elapsed() > BACKOFF_MAX {
                backoff = BACKOFF_MIN;
            }
            failed_starts += 1;
            if failed_starts == FAILED_STARTS_MAX {
                let _ = self.failures.try_send(name.to_owned());
            }
            tokio::time::sleep(backoff).await;
            backoff = (backoff * 2).min(BACKOFF_MAX);
        }
    }
}

/// The child gets a new process group, so that Ctrl-C reaches only the supervisor, which stops things
/// in order. A child outlives a killed supervisor, and the next `up` or `down` finds it by pid file.
fn spawn(dir: &DataDir, name: &str, mut command: Command) -> anyhow::Result<tokio::process::Child> {
    let path = dir.log_file(name);
    let mut log = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("opening {}", path.display()))?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
    let program = command.get_program().to_owned();
    let mut child = tokio::process::Command::from(command).spawn().inspect_err(|error| {
        let _ = writeln!(log, "running {}: {error}", program.display());
    })?;
    if let Err(error) = TrackedProcess::record(dir, name, child.id().unwrap_or_default()) {
        // A process that cannot be found again must not be left running.
        let _ = child.start_kill();
        return Err(error);
    }
    Ok(child)
}
