//! Pid files, and stopping the processes that they name.
//!
//! A pid may have passed to another process since it was written, so each is kept with its start
//! time, and only a process that has both is ever signalled.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use berth_runtime::Process;
use rustix::process::Signal;

use super::dir::DataDir;
use super::plan::AGENT;
use super::supervisor::SUPERVISOR;
use super::{nats, postgres};

pub const STOP_WITHIN: Duration = Duration::from_secs(15);

pub struct Recorded(Process);

impl Recorded {
    /// The supervisor gets no pid file: `run/*.pid` are the processes that it restarts.
    pub fn write(dir: &DataDir, name: &str, pid: u32) -> anyhow::Result<()> {
        let write = |extension, text: String| {
            let (draft, path) = (
                dir.run().join(format!("{name}.new")),
                dir.run().join(format!("{name}.{extension}")),
            );
            fs::write(&draft, text)
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("writing {}", path.display()))
        };
        write("identity", Process::of(pid).map(|process| process.0).unwrap_or_default())?;
        if name == SUPERVISOR { Ok(()) } else { write("pid", format!("{pid}\n")) }
    }

    /// The process, if it still runs.
    pub fn find(dir: &DataDir, name: &str) -> Option<Self> {
        let identity = fs::read_to_string(dir.run().join(format!("{name}.identity"))).ok()?;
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

    fn has_ended_within(&self, patience: Duration) -> bool {
        let started = Instant::now();
        while self.is_running() && started.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(10));
        }
        !self.is_running()
    }

    /// Asks with `signal`, and after `patience` insists.
    pub fn stop(&self, signal: Signal, patience: Duration) -> anyhow::Result<()> {
        self.signal(signal)?;
        self.signal(Signal::CONT)?;
        if !self.has_ended_within(patience) {
            self.signal(Signal::KILL)?;
            ensure!(self.has_ended_within(STOP_WITHIN), "process {} does not stop", self.pid());
        }
        Ok(())
    }
}

/// Stops the services, then NATS and Postgres, and removes their pid files. Gives how many ran.
pub fn stop_all(dir: &DataDir) -> anyhow::Result<usize> {
    let mut names = dir.recorded_names();
    names.sort_by_key(|name| {
        (name == postgres::NAME, name == nats::NAME, name != AGENT, name != "gateway")
    });
    let mut stopped = 0;
    for name in names {
        if let Some(process) = Recorded::find(dir, &name) {
            // SIGTERM would have Postgres wait for its clients.
            process.stop(
                if name == postgres::NAME { Signal::INT } else { Signal::TERM },
                STOP_WITHIN,
            )?;
            stopped += 1;
        }
        for extension in ["pid", "identity"] {
            let _ = fs::remove_file(dir.run().join(format!("{name}.{extension}")));
        }
    }
    Ok(stopped)
}
