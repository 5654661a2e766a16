//! Pid files, and stopping the processes that they name.
//!
//! A pid may have passed to another process since it was written, so each is kept with its start
//! time, and only a process that has both is ever signalled.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use berth_runtime::Process;
use rustix::process::Signal;

use crate::dir::DataDir;
use crate::names::{AGENT, GATEWAY, NATS, POSTGRES, SUPERVISOR};

const GRACE_PERIOD: Duration = Duration::from_secs(15);
/// The supervisor first stops its children, one at a time.
const SUPERVISOR_GRACE_PERIOD: Duration = Duration::from_secs(60);

/// A live process that the run folder names.
pub struct TrackedProcess(Process);

impl TrackedProcess {
    /// The supervisor gets no pid file: `run/*.pid` are the processes that it restarts.
    pub fn record(dir: &DataDir, name: &str, pid: u32) -> anyhow::Result<()> {
        let write = |extension, text: String| {
            let draft = dir.run_dir().join(format!("{name}.new"));
            let path = dir.run_dir().join(format!("{name}.{extension}"));
            fs::write(&draft, text)
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("writing {}", path.display()))
        };
        write("identity", Process::of(pid).map(|process| process.0).unwrap_or_default())?;
        if name == SUPERVISOR { Ok(()) } else { write("pid", format!("{pid}\n")) }
    }

    /// The process, if it still runs.
    pub fn find(dir: &DataDir, name: &str) -> Option<Self> {
        let identity = fs::read_to_string(dir.run_dir().join(format!("{name}.identity"))).ok()?;
        Some(Self(Process(identity))).filter(Self::is_running)
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    fn is_running(&self) -> bool {
        self.0.is_running()
    }

    fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        self.0.signal(signal).with_context(|| format!("signalling process {}", self.pid()))
    }

    fn has_ended_within(&self, timeout: Duration) -> bool {
        let started = Instant::now();
        while self.is_running() && started.elapsed() < timeout {
            std::thread::sleep(Duration::from_millis(10));
        }
        !self.is_running()
    }

    /// Sends `signal`, and SIGKILL after `grace_period`.
    fn stop(&self, signal: Signal, grace_period: Duration) -> anyhow::Result<()> {
        self.signal(signal)?;
        self.signal(Signal::CONT)?;
        if !self.has_ended_within(grace_period) {
            self.signal(Signal::KILL)?;
            ensure!(self.has_ended_within(GRACE_PERIOD), "process {} does not stop", self.pid());
        }
        Ok(())
    }
}

/// Stops the cluster in `dir`. Returns whether any of its processes was running.
pub fn stop(dir: &DataDir) -> anyhow::Result<bool> {
    let supervisor = TrackedProcess::find(dir, SUPERVISOR);
    if let Some(supervisor) = &supervisor {
        supervisor.stop(Signal::TERM, SUPERVISOR_GRACE_PERIOD)?;
    }
    // A supervisor that was killed leaves its children behind.
    let orphans = stop_children(dir)?;
    Ok(supervisor.is_some() || orphans > 0)
}

/// Stops the services, then NATS and Postgres, and removes their pid files. Returns how many ran.
pub fn stop_children(dir: &DataDir) -> anyhow::Result<usize> {
    let mut names = dir.process_names();
    names.sort_by_key(|name| (name == POSTGRES, name == NATS, name != AGENT, name != GATEWAY));
    let mut stopped = 0;
    for name in names {
        if let Some(process) = TrackedProcess::find(dir, &name) {
            // SIGTERM would have Postgres wait for its clients.
            let signal = if name == POSTGRES { Signal::INT } else { Signal::TERM };
            process.stop(signal, GRACE_PERIOD)?;
            stopped += 1;
        }
        for extension in ["pid", "identity"] {
            let _ = fs::remove_file(dir.run_dir().join(format!("{name}.{extension}")));
        }
    }
    Ok(stopped)
}
