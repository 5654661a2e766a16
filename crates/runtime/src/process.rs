//! A process's identity, which survives the reuse of its pid.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// `PID START_TIME BOOT_ID`.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Process(pub String);

impl Process {
    /// `None` once the process has exited, even if not yet reaped.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let state = *fields.first()?;
        let threads = *fields.get(17)?;
        let started = *fields.get(19)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        (state != "Z" || threads != "1").then(|| Self(format!("{pid} {started} {}", boot.trim())))
    }

    pub fn pid(&self) -> u32 {
        self.0.split(' ').next().and_then(|pid| pid.parse().ok()).unwrap_or_default()
    }

    pub fn is_of_this_boot(&self) -> bool {
        Self::of(std::process::id())
            .is_some_and(|current| current.0.rsplit(' ').next() == self.0.rsplit(' ').next())
    }

    pub fn is_running(&self) -> bool {
        Self::of(self.pid()).as_ref() == Some(self)
    }

    /// Signalling a process that has exited is not an error.
    pub fn signal(&self, signal: Signal) -> std::io::Result<()> {
        let pid = Pid::from_raw(self.pid() as i32).filter(|_| self.is_running());
        match pid.map(|pid| kill_process(pid, signal)) {
            Some(Err(error)) if error != rustix::io::Errno::SRCH => Err(error.into()),
            _ => Ok(()),
        }
    }
}
