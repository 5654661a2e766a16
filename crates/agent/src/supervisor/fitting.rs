//! Keeps running containers on the cores, and within the limits, that the ledger gives them.

use std::time::Duration;

use anyhow::{Context, ensure};
use berth_model::resize::{Limits, ResizeResult};
use berth_model::HashSet;
use berth_runtime::Process;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::cgroup::Cgroup;
use super::{State, Supervisor};
use crate::processes;

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A thread that starts during one pass may have the old cores, and is met in the next.
const PASSES_MAX: usize = 8;

#[derive(Clone, PartialEq)]
pub struct Fitting {
    /// Empty for all.
    pub cores: Vec<u32>,
    /// Of each container.
    pub limits: Vec<Limits>,
}

pub fn cpu_set(cores: &[u32]) -> CpuSet {
    let mut set = CpuSet::new();
    cores
        .iter()
        .filter(|core| (**core as usize) < CpuSet::MAX_CPU)
        .for_each(|core| set.set(*core as usize));
    set
}

/// `root`, all that descends from it, and the orphans of its process group.
fn family(root: &Process) -> Vec<procfs::process::Stat> {
    let (stats, root) = (processes::stats(), root.pid() as i32);
    let descends = |pid| {
        processes::lineage(pid, |pid| stats.get(&pid).map(|own| own.ppid)).any(|pid| pid == root)
    };
    stats.values().filter(|stat| stat.pgrp == root || descends(stat.pid)).cloned().collect()
}

/// Moves every thread of every process below this one, which is all of a pod's plain processes.
fn move_threads(cores: &[u32]) -> anyhow::Result<()> {
    let (own, set, mut moved) = (
        Process::of(std::process::id()).context("reading /proc")?,
        cpu_set(cores),
        HashSet::default(),
    );
    for _ in 0..PASSES_MAX {
        let others = family(&own).into_iter().filter(|stat| stat.pid as u32 != own.pid());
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
    /// With the number of the resize that it answers, if one is waiting.
    fn wanted(&self) -> Option<(Fitting, Option<u32>)> {
        let (mut wanted, status) = (self.fitting.clone(), &self.record.status);
        let answered = status.resized.as_ref();
        let resize = self.controls.resize.as_ref();
        if resize.zip(answered).is_some_and(|(order, answer)| order.number == answer.number) {
            return None;
        }
        for (limits, container) in wanted.limits.iter_mut().zip(&status.containers) {
            *limits = resize
                .and_then(|order| order.limits.get(&container.name))
                .copied()
                .unwrap_or(*limits);
        }
        wanted.cores = self.controls.cores.clone().unwrap_or(wanted.cores);
        (resize.is_some() || wanted != self.fitting)
            .then(|| (wanted, resize.map(|order| order.number)))
    }
}

impl Supervisor {
    /// What a container that starts now gets. No change is applied until the guard is dropped.
    pub(super) async fn fitting_for_start(&self) -> (Fitting, tokio::sync::MutexGuard<'_, ()>) {
        let guard = self.refitting.lock().await;
        (self.state.borrow().fitting.clone(), guard)
    }

    pub(super) async fn keep_fitting(&self) {
        loop {
            self.until(|state| state.wanted().is_some()).await;
            let guard = self.refitting.lock().await;
            let before = self.state.borrow().fitting.clone();
            let Some((wanted, number)) = self.state.borrow().wanted() else { continue };
            let failure =
                self.refit(&before, &wanted).await.err().map(|error| format!("{error:#}"));
            if failure.is_some() {
                let _ = self.refit(&wanted, &before).await;
            }
            let must_retry = failure.is_some() && number.is_none();
            self.state.send_modify(|state| {
                state.fitting = if failure.is_some() { before } else { wanted };
                let answer = number.map(|number| ResizeResult { number, failure });
                state.record.status.resized = answer.or(state.record.status.resized.take());
            });
            drop(guard);
            if must_retry {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    async fn refit(&self, from: &Fitting, to: &Fitting) -> anyhow::Result<()> {
        let all = crate::host::own_cores();
        let cores =
            (from.cores != to.cores).then_some(if to.cores.is_empty() { &all } else { &to.cores });
        for (at, container) in self.plan.containers.iter().enumerate() {
            let Some(root) = self.state.borrow().record.roots.get(&container.name).cloned() else {
                continue;
            };
            let limits = Some(to.limits[at]).filter(|limits| *limits != from.limits[at]);
            let lowered =
                to.limits[at].memory_bytes.filter(|new| Some(*new) < from.limits[at].memory_bytes);
            if let Some(bytes) = lowered {
                // Under cgroup v2 the kernel would take the limit, and kill the container.
                let used =
                    family(&root).iter().map(|stat| stat.rss).sum::<u64>() * procfs::page_size();
                ensure!(
                    used <= bytes as u64,
                    "container {} uses {} MiB, which is more than {} MiB",
                    container.name,
                    used >> 20,
                    bytes >> 20
                );
            }
            let applied = match (&container.image, limits) {
                (Some(_), _) if limits.is_some() || cores.is_some() => {
                    self.update_container(container, limits, cores).await
                }
                (None, Some(limits)) => Cgroup::of(self.dir.id, &container.name).update(limits),
                _ => Ok(()),
            };
            applied.with_context(|| format!("changing container {}", container.name))?;
        }
        cores.map_or(Ok(()), |cores| move_threads(cores))
    }
}
