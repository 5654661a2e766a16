//! The driver's own limit on a cgroup's GPU memory, which holds for any program, but needs R615,
//! cgroups v2 and root. A container's cgroup exists only once the container runs, so the library
//! covers its first moments, and also managed memory, which the driver leaves out.

use std::path::{Path, PathBuf};

use berth_model::HashMap;
use berth_model::run::RunId;

use super::Cap;
use crate::gpus::Gpus;
use crate::host::processes;

struct Limit {
    /// The process whose cgroup it is. A container that restarts may get a new cgroup of the same name.
    pid: u32,
    memory_mib: Vec<u32>,
    is_set: bool,
}

#[derive(Default)]
pub struct DriverLimits {
    /// By run and container, the last limit that was asked of the driver.
    limits: HashMap<RunId, HashMap<String, Limit>>,
}

impl DriverLimits {
    /// The folder of the process's cgroup, on a machine with version 2.
    pub fn cgroup_of(host_root: &Path, pid: u32) -> Option<PathBuf> {
        let root = Some(host_root.join("sys/fs/cgroup"))
            .filter(|root| root.join("cgroup.controllers").exists())?;
        let (path, _) =
            processes::cgroups(pid).into_iter().find(|(_, is_version_2)| *is_version_2)?;
        Some(root.join(path.trim_start_matches('/')))
    }

    /// `cgroup` is that of the container's process `pid`, and has no other container's processes.
    pub async fn set(&mut self, gpus: &Gpus, run: RunId, cap: &Cap, pid: u32, cgroup: &Path) {
        let memory_mib: Vec<u32> = cap.cards.iter().map(|card| card.memory_mib).collect();
        let of_run = self.limits.entry(run).or_default();
        if of_run
            .get(&cap.container)
            .is_some_and(|last| last.pid == pid && last.memory_mib == memory_mib)
        {
            return;
        }
        let mut is_set = true;
        for card in &cap.cards {
            is_set &= gpus.limit_memory(&card.id, cgroup, u64::from(card.memory_mib) << 20).await;
        }
        of_run.insert(cap.container.clone(), Limit { pid, memory_mib, is_set });
    }

    /// Whether each container of the run that has been seen is limited.
    pub fn cover(&self, run: RunId) -> bool {
        self.limits.get(&run).is_some_and(|of_run| of_run.values().all(|limit| limit.is_set))
    }

    pub fn retain(&mut self, runs: &[RunId]) {
        self.limits.retain(|run, _| runs.contains(run));
    }
}
