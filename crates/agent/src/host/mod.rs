//! The agent's machine, and the defaults that are derived from it.

pub mod accounts;
pub mod docker;
pub mod loopback;
pub mod ports;
pub mod processes;
pub mod rlimits;

use std::collections::BTreeMap;
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_model::amounts::Amounts;
use berth_model::names;
use berth_runtime::{host_name, http, network};
use berth_settings::AgentSettings;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const CGROUP_ROOT: &str = "/sys/fs/cgroup";
const GIB: i128 = 1 << 30;

/// The limits of a container that sets none itself.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DefaultLimits {
    pub memory_bytes: i64,
    /// Processes and threads.
    pub pids: i64,
    /// When the machine runs out of memory, pods are killed before the agent, and first the pods
    /// that requested no memory.
    pub oom_score_adjustment: i64,
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether systemd is this machine's init, and so the owner of its cgroups.
pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub fn node_name() -> String {
    let sanitized =
        host_name().to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    Some(sanitized.trim_matches(['-', '.']))
        .filter(|name| !name.is_empty())
        .unwrap_or("localhost")
        .to_owned()
}

/// An id that is the same for every agent that this machine ever runs.
pub fn machine_id() -> String {
    let id = std::fs::read("/etc/machine-id").unwrap_or_default();
    hex::encode(&Sha256::new().chain_update(id).chain_update(host_name()).finalize()[..16])
}

/// Where other nodes reach this node: the source address of its route to the gateway, unless that
/// address is loopback.
pub fn address(server: &str) -> String {
    let toward_gateway = || {
        let uri = http::parse_server(server).ok()?;
        let gateway = (http::host_of(&uri), uri.port_u16().unwrap_or(443));
        network::address_toward(gateway.to_socket_addrs().ok()?.min()?)
    };
    let found = match toward_gateway() {
        Some(ip) if ip.is_loopback() => network::outward_address().or(Some(ip)),
        other => other,
    };
    found.map_or_else(host_name, |ip| ip.to_string())
}

/// The CPU architecture, as Kubernetes spells it.
pub fn architecture() -> String {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
    .replace('_', "-")
}

/// The cores that this process may use, each with its NUMA node.
pub fn cores() -> BTreeMap<u32, Option<u32>> {
    let numa_of = |core: u32| {
        let entries = std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
        entries
            .flatten()
            .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
    };
    allowed_cores().into_iter().map(|core| (core, numa_of(core))).collect()
}

pub fn allowed_cores() -> Vec<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..berth_model::cpu_pinning::CORES_MAX).filter(|core| allowed.is_set(*core as usize)).collect()
}

/// The machine's memory in bytes, less a twentieth for the system, from 1 GiB to 16 GiB.
fn unreserved_memory() -> i128 {
    let system = rustix::system::sysinfo();
    let total = i128::from(system.totalram) * i128::from(system.mem_unit);
    let reserve = (total / 20).clamp(GIB, 16 * GIB).min(total / 4);
    (total - reserve) >> 20 << 20
}

fn allocatable_memory(settings: &AgentSettings) -> i128 {
    settings.node_memory.map_or_else(unreserved_memory, |memory| memory.units())
}

/// What a card with no memory of its own offers: three quarters of the machine's, or what
/// `node_memory` leaves.
pub fn unified_memory_mib(settings: &AgentSettings) -> u32 {
    let all = unreserved_memory();
    let of_node = settings.node_memory.map_or(all / 4, |memory| memory.units());
    ((all - of_node).max(0) >> 20) as u32
}

pub fn default_limits(settings: &AgentSettings, requested_memory_bytes: i128) -> DefaultLimits {
    const PIDS_MAX: i64 = 32_768;
    let kernel_limit = |name: &str| {
        let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?;
        text.trim().parse::<i64>().ok()
    };
    let eighths =
        ["pid_max", "threads-max"].into_iter().filter_map(kernel_limit).map(|limit| limit / 8);
    let memory = settings
        .default_container_memory
        .map_or(allocatable_memory(settings), |memory| memory.units());
    DefaultLimits {
        memory_bytes: memory.max(requested_memory_bytes).try_into().unwrap_or(i64::MAX),
        oom_score_adjustment: if requested_memory_bytes > 0 { 100 } else { 1000 },
        pids: settings
            .default_container_pids
            .map_or(eighths.fold(PIDS_MAX, i64::min), |pids| pids.get().into()),
    }
}

pub fn capacity(settings: &AgentSettings) -> Amounts {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as i128;
    let amounts = [
        (names::CPU, settings.node_cpu.map_or(cores * 1000, |cpu| cpu.millis())),
        (names::MEMORY, allocatable_memory(settings)),
        (names::PODS, settings.node_pods.into()),
    ];
    let disk = rustix::fs::statvfs(std::env::temp_dir())
        .map(|disk| i128::from(disk.f_blocks) * i128::from(disk.f_frsize));
    amounts.into_iter().chain(disk.map(|bytes| (names::EPHEMERAL_STORAGE, bytes))).collect()
}

pub fn default_state_dir() -> anyhow::Result<PathBuf> {
    if is_root() {
        return Ok("/var/lib/berth-agent".into());
    }
    let home = std::env::home_dir()
        .context("there is no home folder to keep checkpoints in; pass --state-dir")?;
    Ok(home.join(".local/state/berth-agent"))
}

/// Unmodified plugins use the kubelet's folder, which only root can create.
pub fn default_plugin_dir(state_dir: &Path) -> PathBuf {
    let root = if is_root() { Path::new("/var/lib/kubelet") } else { state_dir };
    root.join("device-plugins")
}
