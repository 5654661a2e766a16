//! The request with which Docker creates a container.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_model::cpu_pinning::core_list;
use berth_model::resize::Limits;
use bollard::models::{
    ContainerCreateBody, DeviceMapping, DeviceRequest, HostConfig, HostConfigLogConfig,
    ImageConfig, Mount, MountTmpfsOptions, MountType, ResourcesUlimits,
};

use super::Supervisor;
use crate::host::DefaultLimits;
use crate::host::rlimits::GpuRlimits;
use crate::run_spec::{ContainerSpec, Image, Network, Security, Volume, VolumeFile};

pub const RUN_LABEL: &str = "berth.dev/run";
/// Docker's default of 64 MiB is too little for PyTorch's data loaders. Shared memory in use counts
/// toward the memory limit.
const SHARED_MEMORY_BYTES: i64 = 1 << 30;

/// The user, in Docker's form. `of_image` is the image's user, which may be a name, and have a group.
fn user(security: &Security, of_image: &str) -> anyhow::Result<Option<String>> {
    let of_image = of_image.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    let user = security.user.map_or(of_image.to_owned(), |uid| uid.to_string());
    ensure!(
        !security.must_not_be_root || user.parse::<u32>().is_ok_and(|uid| uid != 0),
        "securityContext.runAsNonRoot: it would run as {user:?}, which may be root; set runAsUser"
    );
    Ok(match security.group {
        Some(group) => Some(format!("{user}:{group}")),
        None => security.user.map(|_| user),
    })
}

fn env(container: &ContainerSpec, image: &Image, of_image: &ImageConfig) -> Vec<String> {
    const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";
    let mut env = container.env.clone();
    if let Some(dir) = &image.library_dir {
        let mut variables =
            of_image.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let of_image =
            variables.find(|(name, _)| *name == LIBRARY_PATH).map(|(_, value)| value.to_owned());
        let given = env.remove(LIBRARY_PATH).or(of_image).filter(|dirs| !dirs.is_empty());
        env.insert(LIBRARY_PATH.into(), given.map_or(dir.clone(), |dirs| format!("{dirs}:{dir}")));
    }
    env.iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn ulimits(limits: GpuRlimits) -> Vec<ResourcesUlimits> {
    let ulimit = |(name, amount): (&str, Option<u64>)| {
        let amount = Some(amount.and_then(|amount| amount.try_into().ok()).unwrap_or(-1));
        ResourcesUlimits { name: Some(name.into()), soft: amount, hard: amount }
    };
    [("memlock", limits.locked_bytes), ("nofile", limits.open_files)].map(ulimit).into()
}

impl Supervisor {
    pub(super) fn create_body(
        &self,
        container: &ContainerSpec,
        image: &Image,
        of_image: &ImageConfig,
        rlimits: Option<GpuRlimits>,
        limits: Limits,
        cores: &[u32],
    ) -> anyhow::Result<ContainerCreateBody> {
        let non_empty = |words: &Vec<String>| Some(words.clone()).filter(|words| !words.is_empty());
        let labels = image
            .options
            .annotations
            .clone()
            .into_iter()
            .chain([(RUN_LABEL.to_owned(), self.dir.id.to_string())]);
        let of_devices = container.device_groups.iter().copied().map(i64::from);
        let groups = image.security.supplemental_groups.iter().copied().chain(of_devices);
        Ok(ContainerCreateBody {
            image: Some(image.name.clone()),
            entrypoint: non_empty(&container.command),
            cmd: non_empty(&container.args),
            env: Some(env(container, image, of_image)),
            working_dir: container.working_dir.clone(),
            open_stdin: Some(container.console.has_stdin),
            stdin_once: Some(container.console.needs_client),
            tty: Some(container.console.has_tty),
            user: user(&image.security, of_image.user.as_deref().unwrap_or_default())?,
            labels: Some(labels.collect()),
            host_config: Some(HostConfig {
                mounts: Some(self.mounts(image)?),
                cpuset_cpus: (!cores.is_empty()).then(|| core_list(cores)),
                ulimits: rlimits.map(ulimits),
                group_add: Some(groups.map(|gid| gid.to_string()).collect()),
                ..host_config(limits, container.default_limits, image, &self.spec.network)
            }),
            ..Default::default()
        })
    }

    fn mounts(&self, image: &Image) -> anyhow::Result<Vec<Mount>> {
        let mount = |target: &String, source: Option<String>, is_read_only| Mount {
            target: Some(target.clone()),
            typ: Some(if source.is_some() { MountType::BIND } else { MountType::TMPFS }),
            source,
            read_only: Some(is_read_only),
            ..Default::default()
        };
        let of_host =
            image.options.mounts.iter().map(|(target, host)| {
                mount(target, Some(host.host_path.clone()), host.is_read_only)
            });
        let mut mounts: Vec<Mount> = of_host.collect();
        for (target, (volume, is_read_only)) in &image.volumes {
            let (Volume::Empty(name) | Volume::Files(name, _)) = volume else {
                let size_bytes = match volume {
                    Volume::BoundedMemory(bytes) => Some(*bytes),
                    _ => None,
                };
                let tmpfs_options = Some(MountTmpfsOptions { size_bytes, ..Default::default() });
                mounts.push(Mount { tmpfs_options, ..mount(target, None, *is_read_only) });
                continue;
            };
            let dir = self.dir.volumes().join(name);
            crate::store::create_dir(&dir)?;
            std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777))
                .context("opening a volume to the container")?;
            if let Volume::Files(_, files) = volume {
                write_files(&dir, files).with_context(|| format!("writing the volume {name}"))?;
            }
            mounts.push(mount(target, Some(dir.display().to_string()), *is_read_only));
        }
        Ok(mounts)
    }
}

fn write_files(dir: &Path, files: &BTreeMap<String, VolumeFile>) -> anyhow::Result<()> {
    for (relative, VolumeFile { content, mode }) in files {
        let path = dir.join(relative);
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        // A container that starts again finds the file, which may be read-only.
        if !path.exists() {
            std::fs::write(&path, BASE64_STANDARD.decode(content)?)?;
            std::fs::set_permissions(&path, PermissionsExt::from_mode(*mode))?;
        }
    }
    Ok(())
}

pub fn cpu_quota(limits: Limits) -> Option<i64> {
    const CPU_MILLI_MIN: i64 = 10;
    limits.cpu_milli.map(|milli| milli.max(CPU_MILLI_MIN).saturating_mul(100))
}

/// Raw sockets read and forge any traffic of their network. A service on a low port of the host
/// network passes for root's.
fn dropped_capabilities(security: &Security, network: &Network) -> Vec<String> {
    let unsafe_here =
        ["NET_RAW"].into_iter().chain(network.is_host().then_some("NET_BIND_SERVICE"));
    let is_added =
        |name: &str| security.added_capabilities.iter().any(|added| added.ends_with(name));
    let dropped = unsafe_here.filter(|name| !is_added(name)).map(str::to_owned);
    dropped.chain(security.dropped_capabilities.clone()).collect()
}

fn host_config(
    limits: Limits,
    default_limits: DefaultLimits,
    image: &Image,
    network: &Network,
) -> HostConfig {
    let security = &image.security;
    let devices = image.options.devices.iter().map(|(path, device)| DeviceMapping {
        path_on_host: Some(device.host_path.clone()),
        path_in_container: Some(path.clone()),
        cgroup_permissions: Some(if device.permissions.is_empty() {
            "rwm".into()
        } else {
            device.permissions.clone()
        }),
    });
    let request = |driver: &str, ids: Vec<String>, capabilities| {
        (!ids.is_empty()).then(|| DeviceRequest {
            driver: Some(driver.into()),
            device_ids: Some(ids),
            capabilities,
            ..Default::default()
        })
    };
    let by_cdi = request("cdi", image.options.cdi_devices.iter().cloned().collect(), None);
    let by_toolkit =
        request("nvidia", image.nvidia_devices.clone(), Some(vec![vec!["gpu".to_owned()]]));
    let requests = Vec::from_iter(by_cdi.into_iter().chain(by_toolkit));
    let host = |is_shared: bool| is_shared.then(|| "host".to_owned());
    let memory_bytes = limits.memory_bytes.unwrap_or(default_limits.memory_bytes);
    let mut options =
        Vec::from_iter(security.unconfined.iter().map(|name| format!("{name}=unconfined")));
    if !(security.is_privileged || security.may_escalate) {
        options.push("no-new-privileges".to_owned());
    }
    HostConfig {
        // As process 1, a program would ignore any signal that it has no handler for.
        init: Some(true),
        network_mode: Some(network.name.clone()),
        cgroup_parent: network
            .loopback_filter
            .as_ref()
            .map(|loopback_filter| loopback_filter.cgroup_parent.clone()),
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        cpu_quota: cpu_quota(limits),
        memory: Some(memory_bytes),
        memory_swap: Some(memory_bytes),
        pids_limit: Some(default_limits.pids),
        oom_score_adj: Some(default_limits.oom_score_adjustment),
        shm_size: Some(limits.memory_bytes.unwrap_or(SHARED_MEMORY_BYTES)),
        devices: Some(devices.collect()),
        device_requests: (!requests.is_empty()).then_some(requests),
        annotations: Some(image.options.annotations.clone().into_iter().collect()),
        privileged: Some(security.is_privileged),
        security_opt: Some(options),
        readonly_rootfs: Some(security.has_read_only_root),
        pid_mode: host(security.shares_host_pids),
        ipc_mode: host(security.shares_host_ipc),
        cap_add: Some(security.added_capabilities.clone()),
        cap_drop: Some(dropped_capabilities(security, network)),
        ..Default::default()
    }
}
