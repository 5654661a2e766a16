//! Stopping all of a container's processes, and not only its first.
//!
//! That one is often a shell, which dies of SIGTERM at once, while the program that it started is
//! still saving its work.

use std::time::Duration;

use berth_model::HashSet;
use procfs::process::Stat;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::processes;

const LOOK_EVERY: Duration = Duration::from_millis(200);

/// The children of `parent` that have yet to end. If it reaps orphans, any process below it has one
/// of these above it, or is one.
pub fn living_children(parent: i32) -> Vec<Stat> {
    let all = processes::stats().into_values();
    all.filter(|stat| stat.ppid == parent && stat.state != 'Z').collect()
}

/// The process groups that have been sent SIGTERM.
#[derive(Default)]
pub struct Told(HashSet<i32>);

impl Told {
    /// Each group is told once, since many programs take a second SIGTERM as the order to quit now.
    pub fn tell(&mut self, group: i32) {
        if let Some(leader) = Pid::from_raw(group).filter(|_| self.0.insert(group)) {
            let _ = kill_process_group(leader, Signal::TERM);
        }
    }
}

fn catches_sigterm(pid: i32) -> Option<bool> {
    let status = procfs::process::Process::new(pid).ok()?.status().ok()?;
    Some((status.sigcgt | status.sigign) & 1 << (Signal::TERM.as_raw() - 1) != 0)
}

/// Docker ends a container with its first process. If that would die of SIGTERM, it is frozen until
/// the others have had theirs and have ended. Gives false, having done nothing, if it has a handler,
/// or is out of this supervisor's reach.
pub async fn stop_behind_wrapper(init: u32) -> bool {
    let children = living_children(init as i32);
    let Some(first) = children.iter().min_by_key(|stat| stat.starttime) else { return false };
    let Some(wrapper) = Pid::from_raw(first.pid) else { return false };
    if catches_sigterm(first.pid) != Some(false) || kill_process(wrapper, Signal::STOP).is_err() {
        return false;
    }
    let mut told = Told::default();
    loop {
        let mut rest = living_children(init as i32);
        rest.retain(|stat| stat.pid != first.pid);
        rest.extend(living_children(first.pid));
        if rest.is_empty() {
            break;
        }
        for stat in rest {
            told.tell(stat.pgrp);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    let _ = kill_process(wrapper, Signal::TERM);
    let _ = kill_process(wrapper, Signal::CONT);
    true
}
