//! cgroups, and the limits that pods inherit.

use super::Findings;
use crate::host::rlimits::GpuRlimits;
use crate::{host, supervisor};

/// A job with eight cards and its data loaders passes the usual 1,024 at once.
const OPEN_FILES_MIN: u64 = 65_536;

pub fn check_cgroups(findings: &mut Findings) {
    let version = if supervisor::has_cgroups_v2() { 2 } else { 1 };
    if supervisor::can_create_cgroups() {
        return findings
            .ok("cgroups", format!("version {version}, so processes are limited and fenced"));
    }
    let remedy =
        if host::is_root() { "mount /sys/fs/cgroup for writing" } else { "run the agent as root" };
    findings.warn("cgroups", "none can be made, so processes have no limits and no fence", remedy);
}

pub fn check_limits(findings: &mut Findings) {
    let GpuRlimits { locked_bytes, open_files } = GpuRlimits::of_processes();
    match locked_bytes {
        None => findings.ok("limits", "pods with cards may lock any amount of memory"),
        Some(bytes) => findings.warn(
            "limits",
            format!(
                "pods may lock only {} KiB of memory, which is too little for NCCL over InfiniBand",
                bytes >> 10
            ),
            "start the agent with LimitMEMLOCK=infinity, or after ulimit -l unlimited",
        ),
    }
    match open_files.filter(|count| *count < OPEN_FILES_MIN) {
        None => findings.ok("limits", "pods with cards may open enough files"),
        Some(count) => findings.warn(
            "limits",
            format!("pods may open only {count} files"),
            "start the agent with LimitNOFILE=1048576, or after ulimit -n 1048576",
        ),
    }
}
