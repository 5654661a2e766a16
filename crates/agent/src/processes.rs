//! What `/proc` says of pods' processes.

use std::path::PathBuf;

use berth_model::run::RunId;
use berth_model::HashMap;
use berth_runtime::Process;
use procfs::process::{LimitValue, Stat};
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use sha2::{Digest, Sha256};

use crate::plan::RUN_VARIABLE;
use crate::store::{Record, RunDir};

const DEPTH_MAX: usize = 256;

fn all() -> impl Iterator<Item = procfs::process::Process> {
    procfs::process::all_processes().into_iter().flatten().flatten()
}

pub fn stats() -> HashMap<i32, Stat> {
    all().filter_map(|process| Some((process.pid, process.stat().ok()?))).collect()
}

pub fn parent_of(pid: i32) -> Option<i32> {
    Some(procfs::process::Process::new(pid).ok()?.stat().ok()?.ppid)
}

/// The process itself, its parent, and so on.
pub fn lineage(pid: i32, parent_of: impl Fn(i32) -> Option<i32>) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(pid), move |pid| parent_of(*pid)).take(DEPTH_MAX)
}

/// Found by their arguments, for when the files that name them are damaged or gone.
pub fn supervisors() -> Vec<(RunDir, Process)> {
    let own = rustix::process::geteuid().as_raw();
    // A container may have the same user, and any arguments.
    let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let supervisor = |process: procfs::process::Process| {
        let [_, command, dir] = &process.cmdline().ok()?[..] else { return None };
        let is_ours = command == crate::SUPERVISE_COMMAND
            && process.status().ok()?.euid == own
            && namespace(&process.pid.to_string()) == namespace("self");
        is_ours.then(|| RunDir::at(PathBuf::from(dir)).zip(Process::of(process.pid as u32)))?
    };
    all().filter_map(supervisor).collect()
}

/// A huge limit on file locks, which Linux does not enforce. Every process inherits it, even one that
/// clears its variables, leaves its session and loses its parent.
fn mark_of(id: RunId) -> u64 {
    let digest = Sha256::digest(id.to_string());
    u64::from_le_bytes(digest[..8].try_into().expect("8 bytes")) >> 2 | 1 << 62
}

/// Marks this process, and all that it starts, as the run's.
pub fn mark_as(id: RunId) {
    let mark = Some(mark_of(id));
    // Under a lower limit, only a run's variable and its session tell its processes.
    let _ = setrlimit(Resource::Locks, Rlimit { current: mark, maximum: mark });
}

/// Kills what is left of a run whose supervisor has died, and gives how many processes that was.
pub fn kill_leftovers(id: RunId, record: Option<&Record>) -> usize {
    let roots = record.into_iter().flat_map(|record| record.roots.values());
    // No process can be given the pid of a session that still has members.
    let leader = record
        .map(|record| &record.supervisor)
        .filter(|own| own.is_of_this_boot() && Process::of(own.pid()).is_none());
    let session = leader.map(|leader| leader.pid() as i32);
    let (stats, marker) = (stats(), id.to_string());
    let roots: Vec<i32> =
        roots.filter(|root| root.is_running()).map(|root| root.pid() as i32).collect();
    let mark = mark_of(id);
    let is_marked = |process: &procfs::process::Process| {
        let limit = process.limits().map(|limits| limits.max_file_locks.hard_limit);
        matches!(limit, Ok(LimitValue::Value(limit)) if limit == mark)
    };
    let is_of_run = |process: &procfs::process::Process| {
        let variables = process.environ().unwrap_or_default();
        variables.get(std::ffi::OsStr::new(RUN_VARIABLE)).is_some_and(|value| *value == *marker)
            || is_marked(process)
            || stats.get(&process.pid).is_some_and(|stat| Some(stat.session) == session)
            || lineage(process.pid, |pid| stats.get(&pid).map(|stat| stat.ppid))
                .any(|pid| roots.contains(&pid))
    };
    let left: Vec<Process> =
        all().filter(is_of_run).filter_map(|process| Process::of(process.pid as u32)).collect();
    left.iter().filter(|process| process.signal(Signal::KILL).is_ok()).count()
}
