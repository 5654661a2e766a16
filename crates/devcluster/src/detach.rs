//! Starts a supervisor that outlives the command.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, bail, ensure};

use crate::dir::DataDir;
use crate::names::SUPERVISOR;
use crate::plan::Plan;
use crate::readiness::{self, POLL_INTERVAL, READY_TIMEOUT};

pub enum Started {
    Now,
    /// A cluster with the same options was running already.
    Earlier,
}

/// Returns once the cluster is ready.
pub fn start_detached(dir: &DataDir, plan: &Plan) -> anyhow::Result<Started> {
    // The lock waits for a supervisor that was killed a moment ago, which is not a live one.
    if dir.lock()?.is_none() {
        wait_until_ready(dir, None)?;
        ensure!(
            plan.matches_running(dir),
            "Berth is already running in {} with other options; run `berth down` first",
            dir.path().display()
        );
        return Ok(Started::Earlier);
    }

    let log = File::create(dir.log_file(SUPERVISOR)).context("opening the supervisor's log")?;
    let mut supervisor = supervisor_command(dir, plan)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .context("starting the supervisor")?;
    wait_until_ready(dir, Some(&mut supervisor))?;
    Ok(Started::Now)
}

fn supervisor_command(dir: &DataDir, plan: &Plan) -> Command {
    let options = &plan.options;
    let mut command = Command::new(&plan.program);
    command
        .args(["up", "--detached", "--allocators", &options.allocators.to_string(), "--dir"])
        .arg(dir.path());
    if let Some(listen) = options.listen {
        command.arg(format!("--listen={listen}"));
    }
    if options.no_agent {
        command.arg("--no-agent");
    }
    if let Some(cards) = &options.fake_gpus {
        command.arg(format!("--fake-gpus={cards}"));
    }
    options.pass_files_to(&mut command);
    command
}

/// Fails as soon as `supervisor` exits, with the end of its log.
fn wait_until_ready(dir: &DataDir, mut supervisor: Option<&mut Child>) -> anyhow::Result<()> {
    let started = Instant::now();
    while !(readiness::is_marked_ready(dir) && readiness::is_ready(dir)) {
        if let Some(supervisor) = &mut supervisor
            && supervisor.try_wait()?.is_some()
        {
            bail!("{}", dir.log_tail(SUPERVISOR).trim_start_matches("error: "));
        }
        if started.elapsed() >= READY_TIMEOUT {
            return Err(readiness::timed_out(dir));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
