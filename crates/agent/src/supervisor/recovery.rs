//! How an agent finds running supervisors, and cleans up after a supervisor that has died.

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_model::run::RunId;
use berth_runtime::Process;
use procfs::process::LimitValue;
use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use sha2::{Digest, Sha256};

use super::{SUPERVISE_COMMAND, cgroup, docker};
use crate::host::processes;
use crate::run_spec::RunSpec;
use crate::run_spec::env::RUN_ID;
use crate::store::{self, RunDir, SupervisorRecord};

/// Finds supervisors by their arguments, which works even if their records are damaged or gone.
pub fn find_all() -> Vec<(RunDir, Process)> {
    let agent_uid = rustix::process::geteuid().as_raw();
    // A container's process may have the same user, and any arguments.
    let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let as_supervisor = |process: procfs::process::Process| {
        let [_, command, dir] = &process.cmdline().ok()?[..] else { return None };
        let is_supervisor = command == SUPERVISE_COMMAND
            && process.status().ok()?.euid == agent_uid
            && namespace(&process.pid.to_string()) == namespace("self");
        if !is_supervisor {
            return None;
        }
        RunDir::at(PathBuf::from(dir)).zip(Process::of(process.pid as u32))
    };
    processes::all().filter_map(as_supervisor).collect()
}

/// Removes whatever a dead supervisor has left. Returns only once no process of the run is left.
pub async fn clean_up(dir: &RunDir, docker_socket: &Path) {
    let record: Option<SupervisorRecord> = store::read(&dir.path);
    let has_images = store::read::<RunSpec>(&dir.path)
        .map(|spec| spec.containers.iter().any(|container| container.image.is_some()));
    if has_images != Some(false) {
        docker::remove_all(docker_socket, dir.id, has_images.is_some() && docker_socket.exists())
            .await;
    }
    while kill_orphans(dir.id, record.as_ref()) > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    cgroup::remove_all(dir.id);
    if let Some(scratch) = record.and_then(|record| record.scratch) {
        let _ = std::fs::remove_dir_all(scratch);
    }
}

/// A run's marker is a huge limit on file locks, which Linux does not enforce. Every process
/// inherits the limit, even one that clears its environment, leaves its session and loses its parent.
fn marker_rlimit(id: RunId) -> u64 {
    let digest = Sha256::digest(id.to_string());
    u64::from_le_bytes(digest[..8].try_into().expect("8 bytes")) >> 2 | 1 << 62
}

/// Marks this process, and all its descendants, as the run's.
pub fn mark_process(id: RunId) {
    let marker = Some(marker_rlimit(id));
    // If the hard limit is lower, only the environment and the session identify the run's processes.
    let _ = setrlimit(Resource::Locks, Rlimit { current: marker, maximum: marker });
}

/// Kills the processes of a run whose supervisor has died, and gives their number.
fn kill_orphans(id: RunId, record: Option<&SupervisorRecord>) -> usize {
    // No process can be given the pid of a session that still has members.
    let session = record
        .map(|record| &record.supervisor)
        .filter(|leader| leader.is_of_this_boot() && Process::of(leader.pid()).is_none())
        .map(|leader| leader.pid() as i32);
    let stats = processes::stats();
    let main_processes = record.into_iter().flat_map(|record| record.main_processes.values());
    let main_pids: Vec<i32> =
        main_processes.filter(|main| main.is_running()).map(|main| main.pid() as i32).collect();
    let id_text = id.to_string();
    let marker = marker_rlimit(id);
    let is_marked = |process: &procfs::process::Process| {
        let limit = process.limits().map(|limits| limits.max_file_locks.hard_limit);
        matches!(limit, Ok(LimitValue::Value(limit)) if limit == marker)
    };
    let is_of_run = |process: &procfs::process::Process| {
        let env = process.environ().unwrap_or_default();
        env.get(std::ffi::OsStr::new(RUN_ID)).is_some_and(|value| *value == *id_text)
            || is_marked(process)
            || stats.get(&process.pid).is_some_and(|stat| Some(stat.session) == session)
            || processes::ancestry(process.pid, |pid| stats.get(&pid).map(|stat| stat.ppid))
                .any(|pid| main_pids.contains(&pid))
    };
    let orphans: Vec<Process> = processes::all()
        .filter(is_of_run)
        .filter_map(|process| Process::of(process.pid as u32))
        .collect();
    orphans.iter().filter(|process| process.signal(Signal::KILL).is_ok()).count()
}
