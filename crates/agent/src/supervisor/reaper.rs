//! Waits for the supervisor's children.

use std::cell::RefCell;
use std::time::Duration;

use berth_model::HashMap;
use rustix::process::{Pid, Signal, WaitOptions, kill_process};
use tokio::sync::{Notify, oneshot};

use crate::host::processes;

/// A pod's orphans become the supervisor's children, so the supervisor must wait for any child at all.
#[derive(Default)]
pub struct Reaper {
    awaited: RefCell<HashMap<Pid, oneshot::Sender<i32>>>,
    pub has_reaped: Notify,
}

impl Reaper {
    /// The receiver gets the child's exit code.
    pub fn watch(&self, child: Pid) -> oneshot::Receiver<i32> {
        let (sender, code) = oneshot::channel();
        self.awaited.borrow_mut().insert(child, sender);
        code
    }

    pub async fn reap(&self, mut children: tokio::signal::unix::Signal) {
        loop {
            self.reap_exited();
            self.has_reaped.notify_waiters();
            children.recv().await;
        }
    }

    /// Reaps the children that have ended, and gives whether any child is left.
    fn reap_exited(&self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                other => return other.is_ok(),
            };
            let code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            if let Some(sender) = self.awaited.borrow_mut().remove(&pid) {
                let _ = sender.send(code.unwrap_or(1));
            }
        }
    }

    /// No process may outlive its pod, since the pod's cards are about to go to another pod.
    pub async fn kill_remaining(&self) {
        while self.reap_exited() {
            let children = processes::stats()
                .into_values()
                .filter(|stat| stat.ppid as u32 == std::process::id());
            for pid in children.filter_map(|stat| Pid::from_raw(stat.pid)) {
                let _ = kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}
