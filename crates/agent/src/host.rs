//! What the agent reads from its machine, where the settings are silent.

use std::collections::BTreeMap;
use std::net::{ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use berth_model::{Amounts, names};
use berth_runtime::host_name;
use berth_runtime::settings::AgentSettings;
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Whom plain processes run as.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// If it is a folder.
    pub home: Option<PathBuf>,
}

pub fn account(wanted: Option<&str>) -> anyhow::Result<Account> {
    const NOBODY: u32 = 65_534;
    let own = Uid::effective();
    let bare = |uid: u32, gid| Account { name: uid.to_string(), uid, gid, home: None };
    let known = |user: User| Account {
        name: user.name,
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        home: Some(user.dir).filter(|dir| dir.is_dir()),
    };
    let by_uid = |uid: u32, gid| {
        User::from_uid(uid.into()).ok().flatten().map_or_else(|| bare(uid, gid), known)
    };
    let account = match wanted.map(|name| (name, name.parse())) {
        None if own.is_root() => by_uid(NOBODY, NOBODY),
        None => by_uid(own.as_raw(), nix::unistd::getegid().as_raw()),
        Some((_, Ok(uid))) => by_uid(uid, uid),
        Some((name, Err(_))) => known(
            User::from_name(name)?
                .with_context(|| format!("pod_user: there is no user {name:?}"))?,
        ),
    };
    ensure!(
        own.is_root() || account.uid == own.as_raw(),
        "pod_user: only root can run pods as {}",
        account.name
    );
    Ok(account)
}

pub fn node_name() -> String {
    let spelt =
        host_name().to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    Some(spelt.trim_matches(['-', '.']))
        .filter(|name| !name.is_empty())
        .unwrap_or("localhost")
        .to_owned()
}

/// The same for every agent that this machine ever runs.
pub fn machine() -> String {
    let id = std::fs::read("/etc/machine-id").unwrap_or_default();
    hex::encode(&Sha256::new().chain_update(id).chain_update(host_name()).finalize()[..16])
}

/// Its own address on the way to the gateway. Nothing is sent.
pub fn address_toward(server: &str) -> String {
    let found = || {
        let uri = berth_runtime::http::parse_server(server).ok()?;
        let gateway = (uri.host()?.trim_matches(['[', ']']), uri.port_u16().unwrap_or(443))
            .to_socket_addrs()
            .ok()?
            .min()?;
        let socket =
            UdpSocket::bind(if gateway.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(gateway).and_then(|()| socket.local_addr()).ok()
    };
    found().map_or_else(host_name, |own| own.ip().to_string())
}

/// As Kubernetes spells it.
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
    own_cores().into_iter().map(|core| (core, numa_of(core))).collect()
}

pub fn own_cores() -> Vec<u32> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    (0..berth_model::CORES_MAX).filter(|core| allowed.is_set(*core as usize)).collect()
}

pub fn capacity(settings: &AgentSettings) -> Amounts {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as i128;
    let system = rustix::system::sysinfo();
    let memory = i128::from(system.totalram) * i128::from(system.mem_unit);
    let amounts = [
        (names::CPU, settings.node_cpu.map_or(cores * 1000, |cpu| cpu.millis())),
        (names::MEMORY, settings.node_memory.map_or(memory, |memory| memory.units())),
        (names::PODS, settings.node_pods.into()),
    ];
    let disk = rustix::fs::statvfs(std::env::temp_dir())
        .map(|disk| i128::from(disk.f_blocks) * i128::from(disk.f_frsize));
    amounts.into_iter().chain(disk.map(|bytes| (names::EPHEMERAL_STORAGE, bytes))).collect()
}

pub fn default_state_dir() -> anyhow::Result<PathBuf> {
    if Uid::effective().is_root() {
        return Ok("/var/lib/berth-agent".into());
    }
    let home = std::env::home_dir()
        .context("there is no home folder to keep checkpoints in; pass --state-dir")?;
    Ok(home.join(".local/state/berth-agent"))
}

/// Unmodified plugins look where the kubelet's is, which only root can make.
pub fn default_plugin_dir(state_dir: &Path) -> PathBuf {
    let root = if Uid::effective().is_root() { Path::new("/var/lib/kubelet") } else { state_dir };
    root.join("device-plugins")
}
