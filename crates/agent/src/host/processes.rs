//! The machine's processes, as `/proc` shows them.

use berth_model::HashMap;
use berth_runtime::Process;
use procfs::process::Stat;

const DEPTH_MAX: usize = 256;

/// A process that is never running, in place of one that cannot be found.
pub fn no_process() -> Process {
    Process(String::new())
}

pub fn all() -> impl Iterator<Item = procfs::process::Process> {
    procfs::process::all_processes().into_iter().flatten().flatten()
}

pub fn stats() -> HashMap<i32, Stat> {
    all().filter_map(|process| Some((process.pid, process.stat().ok()?))).collect()
}

pub fn parent_of(pid: i32) -> Option<i32> {
    Some(procfs::process::Process::new(pid).ok()?.stat().ok()?.ppid)
}

/// `pid` itself, its parent, and so on.
pub fn ancestry(pid: i32, parent_of: impl Fn(i32) -> Option<i32>) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(pid), move |pid| parent_of(*pid)).take(DEPTH_MAX)
}

/// The paths of a process's cgroups, each with whether it is of version 2.
pub fn cgroups(pid: u32) -> Vec<(String, bool)> {
    let all = procfs::process::Process::new(pid as i32).and_then(|process| process.cgroups());
    all.into_iter().flatten().map(|cgroup| (cgroup.pathname, cgroup.hierarchy == 0)).collect()
}
