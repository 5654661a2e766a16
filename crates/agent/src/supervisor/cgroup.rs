//! The cgroups of plain processes, of either version: their limits, and their fence.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_fence::DeviceNumber;
use berth_model::resize::Limits;
use berth_model::run::RunId;

use super::launch::SCOPE_PREFIX;

pub const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 4] = ["cpu", "memory", "pids", "devices"];
const PERIOD_MICROS: i64 = 100_000;
const QUOTA_MICROS_MIN: i64 = 1000;

/// Those of one container: a folder for each controller in version 1, and one for all in version 2.
pub struct Cgroup {
    name: String,
    /// The ones that something has been set in, for the process to join.
    pub dirs: Vec<PathBuf>,
    kills_before: u64,
}

fn is_version_2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// This process's own. Version 2 names no controller.
fn current(controller: Option<&str>) -> Option<PathBuf> {
    let all = procfs::process::Process::myself().and_then(|process| process.cgroups()).ok()?;
    let found = all.into_iter().find(|cgroup| match controller {
        Some(name) => cgroup.controllers.iter().any(|listed| listed == name),
        None => cgroup.hierarchy == 0,
    })?;
    let root = Path::new(ROOT).join(controller.unwrap_or_default());
    Some(root.join(found.pathname.trim_start_matches('/'))).filter(|dir| dir.is_dir())
}

/// In version 2, the scope that systemd has delegated to this supervisor.
fn scope() -> Option<PathBuf> {
    let is_scope = |dir: &&Path| {
        dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(SCOPE_PREFIX))
    };
    current(None)?.ancestors().find(is_scope).map(Path::to_owned)
}

/// In version 2 a cgroup with processes cannot limit its children, so with no scope it is at the root.
fn parent(controller: &str) -> PathBuf {
    if is_version_2() {
        return scope().unwrap_or_else(|| Path::new(ROOT).join("berth"));
    }
    current(Some(controller)).unwrap_or_else(|| Path::new(ROOT).join(controller))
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
        enable_below(Path::new(ROOT))?;
    }
    enable_below(parent)
}

pub fn can_limit() -> bool {
    let root = if is_version_2() { PathBuf::from(ROOT) } else { parent("memory") };
    rustix::fs::access(root, rustix::fs::Access::WRITE_OK).is_ok()
}

/// systemd removes those in a scope.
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
            Self { name: format!("berth-{id}-{container}"), dirs: Vec::new(), kills_before: 0 };
        cgroup.kills_before = cgroup.kills();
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
        self.make("cpu", |dir| match is_version_2() {
            true => fs::write(dir.join("cpu.max"), format!("{quota} {PERIOD_MICROS}")),
            false => fs::write(dir.join("cpu.cfs_quota_us"), quota.to_string()),
        })
    }

    /// Where there is swap, the limit cannot be met by swapping.
    pub fn limit_memory(&mut self, bytes: i64) -> anyhow::Result<()> {
        let bytes = bytes.to_string();
        let (file, swap_file, swap) = match is_version_2() {
            true => ("memory.max", "memory.swap.max", "0"),
            false => ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", &*bytes),
        };
        self.make("memory", |dir| {
            // The limit with swap may never be the lower, so it goes first to rise, and last to fall.
            let _ = fs::write(dir.join(swap_file), swap);
            fs::write(dir.join(file), &bytes)?;
            let _ = fs::write(dir.join(swap_file), swap);
            Ok(())
        })
    }

    pub fn limit_pids(&mut self, most: i64) -> anyhow::Result<()> {
        self.make("pids", |dir| fs::write(dir.join("pids.max"), most.to_string()))
    }

    pub fn fence(&mut self, denied: &[DeviceNumber]) -> anyhow::Result<()> {
        self.make("devices", |dir| match is_version_2() {
            true => berth_fence::deny_in_v2(dir, denied),
            false => berth_fence::deny_in_v1(dir, denied),
        })
    }

    /// Changes the limits that a running container has. One that could not be set at its start stays unset.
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

    fn kills(&self) -> u64 {
        let file = if is_version_2() { "memory.events" } else { "memory.oom_control" };
        let text = fs::read_to_string(self.dir("memory").join(file)).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
    }

    pub fn was_out_of_memory(&self) -> bool {
        self.kills() > self.kills_before
    }
}
