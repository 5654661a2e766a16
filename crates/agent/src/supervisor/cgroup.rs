//! The cgroups of plain processes, of either version: their limits, and their fence.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_fence::DeviceNumber;
use berth_model::resize::Limits;
use berth_model::run::RunId;

use crate::host::CGROUP_ROOT;

/// Begins the name of each supervisor's systemd scope.
pub const SCOPE_PREFIX: &str = "berth-pod-";
const CONTROLLERS: [&str; 4] = ["cpu", "memory", "pids", "devices"];
const PERIOD_MICROS: i64 = 100_000;
const QUOTA_MICROS_MIN: i64 = 1000;

/// The cgroups of one container: a folder for each controller in version 1, and one for all in version 2.
pub struct Cgroup {
    name: String,
    /// The folders in which something has been set, for the process to join.
    pub dirs: Vec<PathBuf>,
    oom_kills_before: u64,
}

pub fn cgroup_name(id: RunId, container: &str) -> String {
    format!("berth-{id}-{container}")
}

pub fn is_version_2() -> bool {
    Path::new(CGROUP_ROOT).join("cgroup.controllers").exists()
}

/// The calling process's cgroup. Version 2 names no controller.
fn current(controller: Option<&str>) -> Option<PathBuf> {
    let all = procfs::process::Process::myself().and_then(|process| process.cgroups()).ok()?;
    let found = all.into_iter().find(|cgroup| match controller {
        Some(name) => cgroup.controllers.iter().any(|listed| listed == name),
        None => cgroup.hierarchy == 0,
    })?;
    let root = Path::new(CGROUP_ROOT).join(controller.unwrap_or_default());
    Some(root.join(found.pathname.trim_start_matches('/'))).filter(|dir| dir.is_dir())
}

/// In version 2, the scope that systemd has delegated to this supervisor.
fn scope() -> Option<PathBuf> {
    let is_scope = |dir: &&Path| {
        dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(SCOPE_PREFIX))
    };
    current(None)?.ancestors().find(is_scope).map(Path::to_owned)
}

/// In version 2 a cgroup with processes cannot limit its children, so with no scope the
/// parent is directly below the root.
fn parent(controller: &str) -> PathBuf {
    if is_version_2() {
        return scope().unwrap_or_else(|| Path::new(CGROUP_ROOT).join("berth"));
    }
    current(Some(controller)).unwrap_or_else(|| Path::new(CGROUP_ROOT).join(controller))
}

/// Lets the children of `parent` have a controller of version 2.
fn enable(parent: &Path, controller: &str) -> std::io::Result<()> {
    let enable_below =
        |dir: &Path| fs::write(dir.join("cgroup.subtree_control"), format!("+{controller}"));
    if scope().is_some() {
        let leaf = parent.join("supervisor");
        fs::create_dir_all(&leaf)?;
        fs::write(leaf.join("cgroup.procs"), "0")?;
    } else {
        enable_below(Path::new(CGROUP_ROOT))?;
    }
    enable_below(parent)
}

pub fn can_create_cgroups() -> bool {
    let root = if is_version_2() { PathBuf::from(CGROUP_ROOT) } else { parent("memory") };
    rustix::fs::access(root, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Removes a run's cgroups. In a scope, systemd removes them.
pub fn remove_all(id: RunId) {
    let prefix = format!("berth-{id}-");
    for controller in CONTROLLERS {
        for entry in parent(controller).read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(&prefix) {
                let _ = fs::remove_dir(entry.path());
            }
        }
    }
}

impl Cgroup {
    /// Nothing is made until something is set.
    pub fn of(id: RunId, container: &str) -> Self {
        let mut cgroup =
            Self { name: cgroup_name(id, container), dirs: Vec::new(), oom_kills_before: 0 };
        cgroup.oom_kills_before = cgroup.oom_kills();
        cgroup
    }

    fn dir(&self, controller: &str) -> PathBuf {
        parent(controller).join(&self.name)
    }

    /// The process joins the folder only if `set` works there.
    fn make(
        &mut self,
        controller: &str,
        set: impl FnOnce(&Path) -> std::io::Result<()>,
    ) -> anyhow::Result<()> {
        let dir = self.dir(controller);
        let make = || {
            // Where no controller is mounted, plain files would be made, and would limit nothing.
            if !is_version_2() {
                fs::metadata(parent(controller).join("cgroup.procs"))?;
            }
            fs::create_dir_all(&dir)?;
            // Version 2 has no controller for devices.
            if is_version_2() && controller != "devices" {
                enable(&parent(controller), controller)?;
            }
            set(&dir)
        };
        make().with_context(|| format!("in the cgroups at {}", parent(controller).display()))?;
        if !self.dirs.contains(&dir) {
            self.dirs.push(dir);
        }
        Ok(())
    }

    pub fn limit_cpu(&mut self, milli: i64) -> anyhow::Result<()> {
        let quota = milli.saturating_mul(PERIOD_MICROS / 1000).max(QUOTA_MICROS_MIN);
        self.make("cpu", |dir| {
            if is_version_2() {
                fs::write(dir.join("cpu.max"), format!("{quota} {PERIOD_MICROS}"))
            } else {
                fs::write(dir.join("cpu.cfs_quota_us"), quota.to_string())
            }
        })
    }

    /// Where there is swap, the limit cannot be met by swapping.
    pub fn limit_memory(&mut self, bytes: i64) -> anyhow::Result<()> {
        let bytes = bytes.to_string();
        let file = if is_version_2() { "memory.max" } else { "memory.limit_in_bytes" };
        let swap_file =
            if is_version_2() { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" };
        // Version 2 limits swap alone, and version 1 the sum of memory and swap.
        let swap = if is_version_2() { "0" } else { &bytes };
        self.make("memory", |dir| {
            // The limit with swap may never be below the plain limit, so the swap file is written
            // first for a raise, and last for a cut.
            let _ = fs::write(dir.join(swap_file), swap);
            fs::write(dir.join(file), &bytes)?;
            let _ = fs::write(dir.join(swap_file), swap);
            Ok(())
        })
    }

    pub fn limit_pids(&mut self, count_max: i64) -> anyhow::Result<()> {
        self.make("pids", |dir| fs::write(dir.join("pids.max"), count_max.to_string()))
    }

    /// On a kernel with the `dmem` controller, the driver's limit needs that on down to the leaf.
    pub fn count_gpu_memory(&mut self) {
        if is_version_2() {
            let _ = self.make("dmem", |_| Ok(()));
        }
    }

    pub fn fence(&mut self, denied: &[DeviceNumber]) -> anyhow::Result<()> {
        let deny = if is_version_2() { berth_fence::deny_in_v2 } else { berth_fence::deny_in_v1 };
        self.make("devices", |dir| deny(dir, denied))
    }

    /// Changes a running container's limits. A limit that could not be set at the start stays unset.
    pub fn update(&mut self, limits: Limits) -> anyhow::Result<()> {
        let cpu_file = if is_version_2() { "cpu.max" } else { "cpu.cfs_quota_us" };
        if let Some(milli) = limits.cpu_milli.filter(|_| self.dir("cpu").join(cpu_file).exists()) {
            self.limit_cpu(milli).context("setting its CPU limit")?;
        }
        if let Some(bytes) =
            limits.memory_bytes.filter(|_| self.dir("memory").join("memory.stat").exists())
        {
            self.limit_memory(bytes).context("setting its memory limit")?;
        }
        Ok(())
    }

    fn oom_kills(&self) -> u64 {
        let file = if is_version_2() { "memory.events" } else { "memory.oom_control" };
        let text = fs::read_to_string(self.dir("memory").join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    pub fn was_out_of_memory(&self) -> bool {
        self.oom_kills() > self.oom_kills_before
    }
}
