//! CPU and memory limits for plain processes, by cgroups of either version, where the agent may make them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_model::{Limits, RunId};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 2] = ["cpu", "memory"];
const PERIOD_MICROS: i64 = 100_000;
const QUOTA_MICROS_MIN: i64 = 1000;

pub struct Cgroup {
    pub dirs: Vec<PathBuf>,
    kills_before: u64,
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

/// In version 1, below the agent's own. In version 2 no cgroup with processes may have children.
fn parent(controller: &str) -> PathBuf {
    if is_unified() {
        return Path::new(ROOT).join("berth");
    }
    let (root, own) = (
        Path::new(ROOT).join(controller),
        procfs::process::Process::myself().and_then(|own| own.cgroups()),
    );
    let own =
        own.into_iter().flatten().find(|own| own.controllers.iter().any(|name| name == controller));
    own.map(|own| root.join(own.pathname.trim_start_matches('/')))
        .filter(|dir| dir.is_dir())
        .unwrap_or(root)
}

pub fn can_limit() -> bool {
    let root = if is_unified() { PathBuf::from(ROOT) } else { parent("memory") };
    rustix::fs::access(root, rustix::fs::Access::WRITE_OK).is_ok()
}

pub fn remove_all(id: RunId) {
    let prefix = format!("berth-{id}-");
    let all = CONTROLLERS
        .into_iter()
        .flat_map(|controller| parent(controller).read_dir())
        .flatten()
        .flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .for_each(|entry| drop(fs::remove_dir(entry.path())));
}

/// The first setting is the limit. The second keeps it from being met by swapping, where there is swap.
fn settings(controller: &str, limits: Limits) -> Option<Vec<(&'static str, String)>> {
    let quota =
        || Some(limits.cpu_milli?.saturating_mul(PERIOD_MICROS / 1000).max(QUOTA_MICROS_MIN));
    let bytes = || Some(limits.memory_bytes?.to_string());
    Some(match (controller, is_unified()) {
        ("cpu", true) => vec![("cpu.max", format!("{} {PERIOD_MICROS}", quota()?))],
        ("cpu", false) => vec![("cpu.cfs_quota_us", quota()?.to_string())],
        (_, true) => vec![("memory.max", bytes()?), ("memory.swap.max", "0".into())],
        (_, false) => {
            vec![("memory.limit_in_bytes", bytes()?), ("memory.memsw.limit_in_bytes", bytes()?)]
        }
    })
}

/// Changes the limits that a running container has. One that could not be set at its start stays unset.
pub fn update(id: RunId, container: &str, limits: Limits) -> anyhow::Result<()> {
    for controller in CONTROLLERS {
        let dir = parent(controller).join(format!("berth-{id}-{container}"));
        let Some(settings) = settings(controller, limits).filter(|_| dir.is_dir()) else {
            continue;
        };
        let write = |(file, value): &(&str, String)| fs::write(dir.join(file), value);
        // The limit with swap may never be the lower, so it goes first to rise, and last to fall.
        let with_swap = || settings[1..].iter().for_each(|setting| drop(write(setting)));
        with_swap();
        write(&settings[0]).with_context(|| format!("setting {}", settings[0].0))?;
        with_swap();
    }
    Ok(())
}

impl Cgroup {
    /// With none of the limits that cannot be set.
    pub fn create(id: RunId, container: &str, limits: Limits) -> Self {
        let make = |controller: &str| {
            let (settings, parent) = (settings(controller, limits)?, parent(controller));
            let dir = parent.join(format!("berth-{id}-{container}"));
            fs::create_dir_all(&dir).ok()?;
            for above in [Path::new(ROOT), &parent].into_iter().filter(|_| is_unified()) {
                fs::write(above.join("cgroup.subtree_control"), format!("+{controller}")).ok()?;
            }
            let written: Vec<bool> = settings
                .iter()
                .map(|(file, value)| fs::write(dir.join(file), value).is_ok())
                .collect();
            written[0].then_some(dir)
        };
        let mut cgroup =
            Self { dirs: CONTROLLERS.into_iter().filter_map(make).collect(), kills_before: 0 };
        cgroup.kills_before = cgroup.kills();
        cgroup
    }

    fn kills(&self) -> u64 {
        let files = self
            .dirs
            .iter()
            .flat_map(|dir| ["memory.events", "memory.oom_control"].map(|file| dir.join(file)));
        let count = |text: String| {
            text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
        };
        files.filter_map(|file| fs::read_to_string(file).ok()).find_map(count).unwrap_or(0)
    }

    pub fn was_out_of_memory(&self) -> bool {
        self.kills() > self.kills_before
    }
}
