//! A process that can be told from a later one with the same pid.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

/// Its pid, its start time and the boot, as text.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Process(pub String);

impl Process {
    /// `None` once it has ended, even if nobody has reaped it.
    pub fn of(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let (state, threads, started) = (*fields.first()?, *fields.get(17)?, *fields.get(19)?);
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        (state != "Z" || threads != "1").then(|| Self(format!("{pid} {started} {}", boot.trim())))
    }

    pub fn pid(&self) -> u32 {
        self.0.split(' ').next().and_then(|pid| pid.parse().ok()).unwrap_or_default()
    }

    pub fn is_of_this_boot(&self) -> bool {
        Self::of(std::process::id())
            .is_some_and(|own| own.0.rsplit(' ').next() == self.0.rsplit(' ').next())
    }

    pub fn is_running(&self) -> bool {
        Self::of(self.pid()).as_ref() == Some(self)
    }

    /// One that has ended is no error.
    pub fn signal(&self, signal: Signal) -> std::io::Result<()> {
        let pid = Pid::from_raw(self.pid() as i32).filter(|_| self.is_running());
        match pid.map(|pid| kill_process(pid, signal)) {
            Some(Err(error)) if error != rustix::io::Errno::SRCH => Err(error.into()),
            _ => Ok(()),
        }
    }
}
