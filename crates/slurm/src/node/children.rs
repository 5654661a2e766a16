//! The processes of a job on one node: starting them, waiting for them, and stopping them.

use std::cell::{Cell, RefCell};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use berth_model::{HashMap, HashSet};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use procfs::process::Stat;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot};

use crate::status::Status;
use crate::steps::protocol::Usage;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub type Ending = LocalBoxFuture<'static, (Status, Usage)>;

#[derive(Default)]
struct Reaper {
    awaited: RefCell<HashMap<Pid, oneshot::Sender<(Status, Usage)>>>,
    has_reaped: Notify,
}

/// Orphans become this process's children, so every process of the job descends from one of these.
pub struct Children {
    reaper: Rc<Reaper>,
    /// Each group gets one SIGTERM, since many programs quit at once on a second.
    terminated: RefCell<HashSet<Pid>>,
    pub is_stopping: Cell<bool>,
}

/// The CPU time of all children that have been waited for, and the memory of the largest.
fn used_so_far() -> (u64, u64) {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or((0, 0), |used| {
        ((used.user_time() + used.system_time()).num_milliseconds() as u64, used.max_rss() as u64)
    })
}

fn processes() -> impl Iterator<Item = Stat> {
    procfs::process::all_processes()
        .into_iter()
        .flatten()
        .filter_map(|process| process.ok()?.stat().ok())
}

impl Reaper {
    /// Gives whether any child is left.
    fn reap(&self) -> bool {
        loop {
            let (cpu_before, peak_before) = used_so_far();
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                other => return other.is_ok(),
            };
            // The kernel keeps one peak for all children, so only one that raises it is known.
            let (cpu, peak) = used_so_far();
            let usage = Usage {
                cpu_millis: cpu - cpu_before,
                peak_memory_kib: (peak > peak_before).then_some(peak),
            };
            if let Some(sender) = self.awaited.borrow_mut().remove(&pid) {
                let _ = sender
                    .send((Status::of(status.exit_status(), status.terminating_signal()), usage));
            }
        }
    }
}

impl Children {
    pub fn adopt() -> std::io::Result<Self> {
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let reaper = Rc::new(Reaper::default());
        let mut endings = signal(SignalKind::child())?;
        let shared = reaper.clone();
        tokio::task::spawn_local(async move {
            while endings.recv().await.is_some() {
                shared.reap();
                shared.has_reaped.notify_one();
            }
        });
        Ok(Self { reaper, terminated: RefCell::default(), is_stopping: Cell::default() })
    }

    /// The command must come to lead a process group.
    #[allow(clippy::zombie_processes, reason = "the reaper waits for every child")]
    pub fn start(&self, command: &mut Command) -> std::io::Result<(Pid, Ending)> {
        let pid = Pid::from_child(&command.spawn()?);
        let (sender, ended) = oneshot::channel();
        self.reaper.awaited.borrow_mut().insert(pid, sender);
        Ok((pid, ended.map(Result::unwrap_or_default).boxed_local()))
    }

    pub fn terminate(&self, group: Pid) {
        if self.terminated.borrow_mut().insert(group) {
            let _ = kill_process_group(group, Signal::TERM)
                .and_then(|()| kill_process_group(group, Signal::CONT));
        }
    }

    /// Returns once no child is left.
    pub async fn terminate_all(&self) {
        self.is_stopping.set(true);
        let me = std::process::id() as i32;
        while self.reaper.reap() {
            for child in processes().filter(|stat| stat.ppid == me && stat.pgrp != me) {
                let Some(group) = Pid::from_raw(child.pgrp) else { continue };
                // A shell at a terminal ignores SIGTERM.
                if child.tty_nr != 0 && !self.terminated.borrow().contains(&group) {
                    let _ = kill_process_group(group, Signal::HUP);
                }
                self.terminate(group);
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, self.reaper.has_reaped.notified()).await;
        }
    }
}

/// An `srun` would pass the signal on to tasks that get it anyway.
pub fn signal_group_but_srun(group: Pid, signal: Signal) {
    let members = processes().filter(|stat| stat.pgrp == group.as_raw_pid() && stat.comm != "srun");
    for pid in members.filter_map(|stat| Pid::from_raw(stat.pid)) {
        let _ = kill_process(pid, signal);
    }
}
