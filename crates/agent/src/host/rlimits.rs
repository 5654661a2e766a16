//! The limits on locked memory and open files, of which NCCL needs more than systemd and Docker give.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

/// Linux's default ceiling.
const OPEN_FILES: u64 = 1 << 20;

/// `None` means no limit.
pub struct GpuRlimits {
    pub locked_bytes: Option<u64>,
    pub open_files: Option<u64>,
}

impl GpuRlimits {
    /// The most that this process may give itself without privileges.
    fn inherited() -> Self {
        Self {
            locked_bytes: getrlimit(Resource::Memlock).maximum,
            open_files: getrlimit(Resource::Nofile).maximum.map(|files| files.min(OPEN_FILES)),
        }
    }

    /// The most that root may give on this machine. In a sandbox, not even root may raise a limit.
    pub fn of_root() -> Self {
        if !capability_is_in_bounding_set(CapabilitySet::SYS_RESOURCE).unwrap_or(false) {
            return Self::inherited();
        }
        let ceiling = std::fs::read_to_string("/proc/sys/fs/nr_open").unwrap_or_default();
        let open_files = ceiling.trim().parse().unwrap_or(OPEN_FILES).min(OPEN_FILES);
        Self { locked_bytes: None, open_files: Some(open_files) }
    }

    /// What a plain process of this agent gets.
    pub fn of_processes() -> Self {
        if super::is_root() { Self::of_root() } else { Self::inherited() }
    }

    /// Sets the calling process's limits. Root in a user namespace may be refused, and then gets
    /// what it inherited.
    pub fn raise() {
        for limits in [Self::inherited(), Self::of_processes()] {
            for (resource, amount) in
                [(Resource::Memlock, limits.locked_bytes), (Resource::Nofile, limits.open_files)]
            {
                let _ = setrlimit(resource, Rlimit { current: amount, maximum: amount });
            }
        }
    }
}
