//! Keeps running containers on the cores, and within the limits, that the ledger gives them.

use std::time::Duration;

use anyhow::{Context, ensure};
use berth_model::HashSet;
use berth_model::resize::{Limits, ResizeResult};
use berth_runtime::Process;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::cgroup::Cgroup;
use super::{State, Supervisor};
use crate::host::processes;

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A thread that starts during one pass may have the old cores, and is moved in the next pass.
const PASSES_MAX: usize = 8;

#[derive(Clone, PartialEq)]
pub struct CgroupLimits {
    /// The cores that the pod may use. Empty for all.
    pub cores: Vec<u32>,
    /// The limits of each container, in the order of the spec.
    pub limits: Vec<Limits>,
}

pub fn cpu_set(cores: &[u32]) -> CpuSet {
    let mut set = CpuSet::new();
    for core in cores.iter().map(|core| *core as usize).filter(|core| *core < CpuSet::MAX_CPU) {
        set.set(core);
    }
    set
}

/// `main_process`, its descendants, and the orphans of its process group.
pub fn process_tree(main_process: &Process) -> Vec<procfs::process::Stat> {
    let stats = processes::stats();
    let main_process = main_process.pid() as i32;
    let descends = |pid| {
        processes::ancestry(pid, |pid| stats.get(&pid).map(|stat| stat.ppid))
            .any(|pid| pid == main_process)
    };
    stats.values().filter(|stat| stat.pgrp == main_process || descends(stat.pid)).cloned().collect()
}

/// Moves every thread of every process below the supervisor, which covers all of a pod's plain processes.
fn move_threads(cores: &[u32]) -> anyhow::Result<()> {
    let supervisor = Process::of(std::process::id()).context("reading /proc")?;
    let set = cpu_set(cores);
    let mut moved = HashSet::default();
    for _ in 0..PASSES_MAX {
        let others = process_tree(&supervisor)
            .into_iter()
            .filter(|stat| stat.pid as u32 != supervisor.pid());
        let threads = others
            .filter_map(|stat| procfs::process::Process::new(stat.pid).ok()?.tasks().ok())
            .flatten();
        let new: Vec<i32> =
            threads.flatten().map(|task| task.tid).filter(|tid| moved.insert(*tid)).collect();
        if new.is_empty() {
            break;
        }
        for thread in new {
            match sched_setaffinity(Pid::from_raw(thread), &set) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(error).context("moving a thread to its cores"),
            }
        }
    }
    Ok(())
}

impl State {
    /// The limits to change to, if any, with the number of the resize that asks for the change.
    fn desired(&self) -> Option<(CgroupLimits, Option<u32>)> {
        let mut desired = self.applied.clone();
        let status = &self.record.status;
        let answered = status.resized.as_ref();
        let resize = self.controls.resize.as_ref();
        if resize.zip(answered).is_some_and(|(request, answer)| request.number == answer.number) {
            return None;
        }
        for (limits, container) in desired.limits.iter_mut().zip(&status.containers) {
            *limits = resize
                .and_then(|request| request.limits.get(&container.name))
                .copied()
                .unwrap_or(*limits);
        }
        desired.cores = self.controls.cores.clone().unwrap_or(desired.cores);
        (resize.is_some() || desired != self.applied)
            .then(|| (desired, resize.map(|request| request.number)))
    }
}

impl Supervisor {
    /// The limits for a container that starts now. No resize is applied until the guard is dropped.
    pub(super) async fn limits_for_start(&self) -> (CgroupLimits, tokio::sync::MutexGuard<'_, ()>) {
        let lock = self.resize_lock.lock().await;
        (self.state.borrow().applied.clone(), lock)
    }

    pub(super) async fn reconcile_limits(&self) {
        loop {
            self.wait_until(|state| state.desired().is_some()).await;
            let lock = self.resize_lock.lock().await;
            let before = self.state.borrow().applied.clone();
            let Some((desired, number)) = self.state.borrow().desired() else { continue };
            let failure =
                self.apply_limits(&before, &desired).await.err().map(|error| format!("{error:#}"));
            if failure.is_some() {
                let _ = self.apply_limits(&desired, &before).await;
            }
            let must_retry = failure.is_some() && number.is_none();
            self.state.send_modify(|state| {
                state.applied = if failure.is_some() { before } else { desired };
                let answer = number.map(|number| ResizeResult { number, failure });
                state.record.status.resized = answer.or(state.record.status.resized.take());
            });
            drop(lock);
            if must_retry {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    async fn apply_limits(&self, from: &CgroupLimits, to: &CgroupLimits) -> anyhow::Result<()> {
        let all = crate::host::allowed_cores();
        let cores =
            (from.cores != to.cores).then_some(if to.cores.is_empty() { &all } else { &to.cores });
        for (index, container) in self.spec.containers.iter().enumerate() {
            let Some(main_process) =
                self.state.borrow().record.main_processes.get(&container.name).cloned()
            else {
                continue;
            };
            let limits = Some(to.limits[index]).filter(|limits| *limits != from.limits[index]);
            let lowered = to.limits[index]
                .memory_bytes
                .filter(|new| Some(*new) < from.limits[index].memory_bytes);
            if let Some(bytes) = lowered {
                // Under cgroup v2 the kernel would accept a limit below the usage, and kill the container.
                let used = process_tree(&main_process).iter().map(|stat| stat.rss).sum::<u64>()
                    * procfs::page_size();
                ensure!(
                    used <= bytes as u64,
                    "container {} uses {} MiB, which is more than {} MiB",
                    container.name,
                    used >> 20,
                    bytes >> 20
                );
            }
            let result = match (&container.image, limits) {
                (Some(_), _) if limits.is_some() || cores.is_some() => {
                    self.update_container(container, limits, cores).await
                }
                (None, Some(limits)) => Cgroup::of(self.dir.id, &container.name).update(limits),
                _ => Ok(()),
            };
            result.with_context(|| format!("changing container {}", container.name))?;
        }
        cores.map_or(Ok(()), |cores| move_threads(cores))
    }
}
