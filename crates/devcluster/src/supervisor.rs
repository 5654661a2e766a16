//! Starts each process, and starts it again whenever it ends.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use berth_runtime::Shutdown;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use super::dir::{DataDir, write_private};
use super::plan::{Launcher, Plan, launchers};
use super::process::{self, Recorded};
use super::{POLL_EVERY, READY_WITHIN, is_ready};
use crate::output;

pub const SUPERVISOR: &str = "supervisor";
const RESTART_PAUSE_MIN: Duration = Duration::from_millis(20);
const RESTART_PAUSE_MAX: Duration = Duration::from_secs(1);
/// A process that fails this often before everything is ready is not going to start. Postgres
/// refuses to until the children of a killed predecessor have gone.
const FAILED_STARTS_MAX: u32 = 8;
/// A log this large is set aside.
const LOG_BYTES_MAX: u64 = 32 << 20;
const LOOK_AT_LOGS_EVERY: Duration = Duration::from_secs(10);

/// The caller holds the folder's lock. Returns after SIGTERM or SIGINT, with everything stopped.
pub fn run(
    dir: &DataDir,
    plan: &Plan,
    on_ready: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let shutdown = runtime.block_on(async { berth_runtime::shutdown_on_signal() })?;
    Recorded::write(dir, SUPERVISOR, std::process::id())?;
    process::stop_all(dir)?;
    write_private(&dir.options(), &plan.options().join("\n"))?;
    let launchers = launchers(dir, plan)?;
    let result = runtime.block_on(supervise(dir, launchers, &shutdown, on_ready));
    process::stop_all(dir)?;
    // The children are reaped here, in case nothing above this process would.
    while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
    result
}

async fn supervise(
    dir: &DataDir,
    launchers: Vec<(String, Launcher)>,
    shutdown: &Shutdown,
    on_ready: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (failures, mut failed) = mpsc::channel(1);
    let (mut keepers, count) = (JoinSet::new(), launchers.len());
    for (name, launcher) in launchers {
        keepers.spawn(keep_small(dir.log(&name)));
        keepers.spawn(keep_running(dir.clone(), name, launcher, failures.clone()));
    }
    let became_ready = async {
        loop {
            let dir = dir.clone();
            if spawn_blocking(move || dir.recorded_names().len() == count && is_ready(&dir)).await?
            {
                return anyhow::Ok(());
            }
            tokio::time::sleep(POLL_EVERY).await;
        }
    };
    let started = tokio::select! {
        () = shutdown.cancelled() => Ok(()),
        Some(name) = failed.recv() => Err(anyhow!("{name} does not start. The end of {}:\n{}", dir.log(&name).display(), dir.log_tail(&name))),
        ready = tokio::time::timeout(READY_WITHIN, became_ready) => {
            let late = |_| Err(anyhow!("Berth did not become ready; see the logs in {}", dir.logs().display()));
            ready.unwrap_or_else(late).and_then(|()| dir.announce()).and_then(|()| on_ready())
        }
    };
    if started.is_ok() {
        shutdown.cancelled().await;
    }
    keepers.shutdown().await;
    started
}

/// Its process has it open for appending, so it is copied and emptied, not renamed.
async fn keep_small(log: PathBuf) {
    loop {
        if log.metadata().is_ok_and(|log| log.len() > LOG_BYTES_MAX) {
            // On a full disk the copy fails, and the room is wanted all the more.
            let _ = std::fs::copy(&log, log.with_added_extension("old"));
            let _ = File::create(&log);
        }
        tokio::time::sleep(LOOK_AT_LOGS_EVERY).await;
    }
}

async fn keep_running(
    dir: DataDir,
    name: String,
    launcher: Launcher,
    failures: mpsc::Sender<String>,
) {
    let (mut pause, mut failed_starts) = (RESTART_PAUSE_MIN, 0);
    loop {
        let started = Instant::now();
        let ended = match launcher().and_then(|command| start(&dir, &name, command)) {
            Ok(mut child) => child
                .wait()
                .await
                .map_or_else(|error| error.to_string(), |status| status.to_string()),
            Err(error) => berth_runtime::describe(&*error),
        };
        if dir.is_announced() {
            output::note(format_args!("{name} ended ({ended}); starting it again"));
        }
        if started.elapsed() > RESTART_PAUSE_MAX {
            pause = RESTART_PAUSE_MIN;
        }
        failed_starts += 1;
        if failed_starts == FAILED_STARTS_MAX {
            let _ = failures.try_send(name.clone());
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(RESTART_PAUSE_MAX);
    }
}

/// In a process group of its own, so that Ctrl-C reaches only the supervisor, which stops things in
/// order. It outlives a killed supervisor, and the next `up` or `down` finds it by its pid file.
fn start(dir: &DataDir, name: &str, mut command: Command) -> anyhow::Result<tokio::process::Child> {
    let path = dir.log(name);
    let mut log = File::options()
        .create(true)
        .append(true)
        .open(&path)
        .with_context(|| format!("opening {}", path.display()))?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0);
    let program = command.get_program().to_owned();
    let mut child = tokio::process::Command::from(command).spawn().inspect_err(|error| {
        let _ = std::io::Write::write_fmt(
            &mut log,
            format_args!("running {}: {error}\n", program.display()),
        );
    })?;
    // A process that cannot be found again must not be left running.
    Recorded::write(dir, name, child.id().unwrap_or_default())
        .inspect_err(|_| drop(child.start_kill()))?;
    Ok(child)
}
