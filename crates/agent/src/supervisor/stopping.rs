//! Stopping all of a container's processes, and not only its first.
//!
//! The first process is often a shell, which dies of SIGTERM at once, while the shell's child is
//! still saving its work.

use std::time::Duration;

use berth_model::HashSet;
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::resize::process_tree;
use crate::host::processes;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "ksh", "busybox"];

/// The children of `parent` that have yet to end. If `parent` reaps orphans, each of its descendants is
/// one of these children, or descends from one.
pub fn live_children(parent: i32) -> Vec<Stat> {
    let all = processes::stats().into_values();
    all.filter(|stat| stat.ppid == parent && stat.state != 'Z').collect()
}

/// The process groups that have been sent SIGTERM.
#[derive(Default)]
pub struct TerminatedGroups(HashSet<i32>);

impl TerminatedGroups {
    /// Each group gets one SIGTERM, since many programs quit at once on a second.
    pub fn terminate(&mut self, group: i32) {
        if let Some(leader) = Pid::from_raw(group).filter(|_| self.0.insert(group)) {
            let _ = kill_process_group(leader, Signal::TERM);
        }
    }
}

fn has_signal(mask: u64, signal: Signal) -> bool {
    mask & 1 << (signal.as_raw() - 1) != 0
}

fn ignores_sigterm(pid: i32) -> bool {
    Process::new(pid)
        .and_then(|process| process.status())
        .is_ok_and(|status| has_signal(status.sigign, Signal::TERM))
}

/// Whether SIGTERM would end the process without reaching its children. A shell always counts, since
/// a shell catches SIGTERM for any `trap`.
fn is_wrapper(pid: i32) -> procfs::ProcResult<bool> {
    let process = Process::new(pid)?;
    let program = process.exe()?;
    let is_shell = SHELLS.iter().any(|shell| program.ends_with(shell));
    let status = process.status()?;
    Ok(is_shell || !has_signal(status.sigcgt | status.sigign, Signal::TERM))
}

/// Docker ends a container with its first process. If the first process is a wrapper, it is frozen
/// until the other processes have had their SIGTERM and have ended. Does nothing, and gives false, if
/// there is no wrapper or the supervisor may not signal the wrapper.
pub async fn terminate_wrapped(init: u32) -> bool {
    let children = live_children(init as i32);
    let Some(first) = children.iter().min_by_key(|stat| stat.starttime) else { return false };
    let Some(wrapper) = Pid::from_raw(first.pid) else { return false };
    if !is_wrapper(first.pid).unwrap_or(false) || kill_process(wrapper, Signal::STOP).is_err() {
        return false;
    }
    // A helper that ignores SIGTERM, as Python's multiprocessing has, ends only with its parent.
    let mut helpers = live_children(first.pid);
    helpers.retain(|stat| ignores_sigterm(stat.pid));
    let mut terminated = TerminatedGroups::default();
    loop {
        let mut rest = live_children(init as i32);
        rest.retain(|stat| stat.pid != first.pid);
        rest.extend(live_children(first.pid));
        rest.retain(|stat| helpers.iter().all(|helper| helper.pid != stat.pid));
        if rest.is_empty() {
            break;
        }
        for stat in rest {
            terminated.terminate(stat.pgrp);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    let _ = kill_process(wrapper, Signal::TERM);
    let _ = kill_process(wrapper, Signal::CONT);
    true
}

/// Signals each process of the container that has a handler for `signal`, and no other: a shell or a
/// launcher around the program would die of it, and take the program along. False if none was reached.
pub fn signal_handlers(main_process: &berth_runtime::Process, signal: Signal) -> bool {
    let has_handler = |stat: &Stat| {
        let status = Process::new(stat.pid).and_then(|process| process.status());
        status.is_ok_and(|status| has_signal(status.sigcgt, signal))
    };
    let handlers = process_tree(main_process).into_iter().filter(has_handler);
    let pids = handlers.filter_map(|stat| Pid::from_raw(stat.pid));
    pids.filter(|pid| kill_process(*pid, signal).is_ok()).count() > 0
}

/// `send` reaches a plain process's whole group, but only the first process of a container.
pub fn signal_first_process(
    main_process: &berth_runtime::Process,
    has_image: bool,
    signal: Signal,
    send: impl Fn(Signal),
) {
    if has_image {
        send(signal);
    } else if let Some(pid) =
        Pid::from_raw(main_process.pid() as i32).filter(|_| main_process.is_running())
    {
        let _ = kill_process(pid, signal);
    }
}
