//! A container with an image, run by Docker.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use backon::Retryable;
use berth_model::{ContainerState, Exit, Limits, RunId, core_list};
use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::models::{
    ContainerCreateBody, ContainerUpdateBody, DeviceMapping, DeviceRequest, HostConfig,
    HostConfigLogConfig, Mount, MountType,
};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, CreateImageOptions, KillContainerOptions,
    ListContainersOptions, RemoveContainerOptions,
};
use futures_util::{StreamExt, TryStreamExt};
use rustix::process::Signal;
use tokio::sync::{MutexGuard, mpsc};

use super::{Supervisor, exit_of};
use crate::link::pauses;
use crate::plan::{ContainerPlan, Image, Volume};

const RUN_LABEL: &str = "berth.dev/run";
const ANSWER_WITHIN_SECONDS: u64 = 120;
/// Docker's own 64 MiB is too little for PyTorch's data loaders. What is used counts as memory.
const SHARED_MEMORY_BYTES: i64 = 1 << 30;

async fn connect(socket: &Path) -> Result<Docker, Error> {
    Docker::connect_with_unix(
        &socket.to_string_lossy(),
        ANSWER_WITHIN_SECONDS,
        bollard::API_DEFAULT_VERSION,
    )?
    .negotiate_version()
    .await
}

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

/// Through any outage of the daemon, since the container may be running meanwhile.
async fn remove(docker: &Docker, name: &str) {
    let remove = || {
        docker.remove_container(
            name,
            Some(RemoveContainerOptions { force: true, v: true, link: false }),
        )
    };
    let _ = remove.retry(pauses()).when(|error| !is_missing(error)).await;
}

/// If the run `is_known` to have containers, it waits for the daemon.
pub async fn remove_all(socket: &Path, id: RunId, is_known: bool) {
    let list = async || {
        let (docker, filters) = (
            connect(socket).await?,
            Some([("label".to_owned(), vec![format!("{RUN_LABEL}={id}")])].into()),
        );
        docker
            .list_containers(Some(ListContainersOptions {
                all: true,
                filters,
                ..Default::default()
            }))
            .await
            .map(|all| (all, docker))
    };
    let Ok((listed, docker)) = list.retry(pauses()).when(|_| is_known).await else { return };
    for name in listed.into_iter().filter_map(|container| container.id) {
        remove(&docker, &name).await;
    }
}

impl Supervisor {
    pub(super) async fn run_in_docker(
        &self,
        at: usize,
        image: &Image,
        mut signals: mpsc::UnboundedReceiver<Signal>,
    ) -> anyhow::Result<Exit> {
        let (container, socket) = (&self.plan.containers[at], &self.plan.docker_socket);
        let docker = connect(socket)
            .await
            .with_context(|| format!("reaching Docker at {}", socket.display()))?;
        tokio::select! {
            pulled = self.pull(at, &docker, image) => pulled.with_context(|| format!("getting the image {}", image.name))?,
            Some(signal) = signals.recv() => return Ok(exit_of(128 + signal.as_raw(), false)),
        }
        let (name, (fitting, starting)) = (self.name_of(container), self.fitting_for_start().await);
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let body = self.body(container, image, (fitting.limits[at], &fitting.cores))?;
        let exit = async {
            docker.create_container(Some(options), body).await.context("creating the container")?;
            self.run_created(at, &docker, &name, (signals, starting)).await
        };
        let exit = exit.await;
        remove(&docker, &name).await;
        exit
    }

    fn name_of(&self, container: &ContainerPlan) -> String {
        format!("berth-{}-{}", self.dir.id, container.name)
    }

    pub(super) async fn update_container(
        &self,
        container: &ContainerPlan,
        limits: Option<Limits>,
        cores: Option<&Vec<u32>>,
    ) -> anyhow::Result<()> {
        let limits = limits.unwrap_or_default();
        let update = ContainerUpdateBody {
            cpu_quota: cpu_quota(limits),
            memory: limits.memory_bytes,
            memory_swap: limits.memory_bytes,
            cpuset_cpus: cores.map(core_list),
            ..Default::default()
        };
        match connect(&self.plan.docker_socket)
            .await?
            .update_container(&self.name_of(container), update)
            .await
        {
            Err(error) if !is_missing(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn pull(&self, at: usize, docker: &Docker, image: &Image) -> anyhow::Result<()> {
        let is_here = docker.inspect_image(&image.name).await.is_ok();
        match image.pull_policy.as_deref() {
            Some("Never") if !is_here => {
                bail!("it is not on this node, and imagePullPolicy is Never")
            }
            policy if is_here && policy != Some("Always") => return Ok(()),
            _ => self.set_state(at, ContainerState::Waiting("PullingImage".into())),
        }
        // With no tag, Docker would pull every one.
        let has_tag = image.name.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
        let options = CreateImageOptions {
            from_image: Some(image.name.clone()),
            tag: (!has_tag).then(|| "latest".into()),
            ..Default::default()
        };
        Ok(docker.create_image(Some(options), None, None).try_for_each(async |_| Ok(())).await?)
    }

    async fn run_created(
        &self,
        at: usize,
        docker: &Docker,
        name: &str,
        (mut signals, starting): (mpsc::UnboundedReceiver<Signal>, MutexGuard<'_, ()>),
    ) -> anyhow::Result<Exit> {
        let options = AttachContainerOptions {
            stream: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let mut output = docker
            .attach_container(name, Some(options))
            .await
            .context("attaching to the container")?
            .output;
        docker.start_container(name, None).await.context("starting the container")?;
        let state = async || {
            docker.inspect_container(name, None).await.map(|found| found.state.unwrap_or_default())
        };
        self.has_started(at, state().await.ok().and_then(|state| state.pid).unwrap_or(0) as u32);
        drop(starting);

        let ending = async {
            while let Some(Ok(printed)) = output.next().await {
                self.print(at, matches!(printed, LogOutput::StdErr { .. }), printed.as_ref()).await;
            }
            loop {
                let _ = docker.wait_container(name, None).next().await;
                match state().await {
                    Ok(state) if state.running != Some(true) => {
                        return Ok(exit_of(
                            state.exit_code.unwrap_or(1) as i32,
                            state.oom_killed == Some(true),
                        ));
                    }
                    Err(error) if is_missing(&error) => {
                        bail!("the container was removed from outside")
                    }
                    _ => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            }
        };
        let signalling = async {
            while let Some(signal) = signals.recv().await {
                let kill = || {
                    docker.kill_container(
                        name,
                        Some(KillContainerOptions { signal: signal.as_raw().to_string() }),
                    )
                };
                let _ = kill.retry(pauses()).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            exit = ending => exit,
            never = signalling => never,
        }
    }

    fn body(
        &self,
        container: &ContainerPlan,
        image: &Image,
        (limits, cores): (Limits, &[u32]),
    ) -> anyhow::Result<ContainerCreateBody> {
        let given = |words: &Vec<String>| Some(words.clone()).filter(|words| !words.is_empty());
        let labels = image
            .options
            .annotations
            .clone()
            .into_iter()
            .chain([(RUN_LABEL.to_owned(), self.dir.id.to_string())]);
        Ok(ContainerCreateBody {
            image: Some(image.name.clone()),
            entrypoint: given(&container.command),
            cmd: given(&container.args),
            env: Some(
                container.variables.iter().map(|(name, value)| format!("{name}={value}")).collect(),
            ),
            working_dir: container.working_dir.clone(),
            user: image.user.clone(),
            labels: Some(labels.collect()),
            host_config: Some(HostConfig {
                mounts: Some(self.mounts(image)?),
                cpuset_cpus: (!cores.is_empty()).then(|| core_list(cores)),
                ..host_config(limits, image)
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
        let of_host = image
            .options
            .mounts
            .iter()
            .map(|(target, own)| mount(target, Some(own.host_path.clone()), own.is_read_only));
        let mut mounts: Vec<Mount> = of_host.collect();
        for (target, (volume, is_read_only)) in &image.volumes {
            let Volume::Empty(name) = volume else {
                mounts.push(mount(target, None, *is_read_only));
                continue;
            };
            let dir = self.dir.path.join("volumes").join(name);
            crate::store::create(&dir)?;
            std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o777))
                .context("opening a volume to the container")?;
            mounts.push(mount(target, Some(dir.display().to_string()), *is_read_only));
        }
        Ok(mounts)
    }
}

fn cpu_quota(limits: Limits) -> Option<i64> {
    const CPU_MILLI_MIN: i64 = 10;
    limits.cpu_milli.map(|milli| milli.max(CPU_MILLI_MIN).saturating_mul(100))
}

fn host_config(limits: Limits, image: &Image) -> HostConfig {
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
    let has_cards_by_cdi =
        image.options.cdi_devices.iter().any(|name| name.contains("nvidia.com/"));
    let requests =
        Vec::from_iter(by_cdi.into_iter().chain(by_toolkit.filter(|_| !has_cards_by_cdi)));
    let host = |is_shared: bool| is_shared.then(|| "host".to_owned());
    HostConfig {
        // As process 1, a program would ignore any signal that it has no handler for.
        init: Some(true),
        network_mode: Some(image.network.clone()),
        log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
        cpu_quota: cpu_quota(limits),
        memory: limits.memory_bytes,
        memory_swap: limits.memory_bytes,
        shm_size: Some(limits.memory_bytes.unwrap_or(SHARED_MEMORY_BYTES)),
        devices: Some(devices.collect()),
        device_requests: (!requests.is_empty()).then_some(requests),
        annotations: Some(image.options.annotations.clone().into_iter().collect()),
        privileged: Some(image.is_privileged),
        security_opt: (!image.is_privileged).then(|| vec!["no-new-privileges".to_owned()]),
        readonly_rootfs: Some(image.has_read_only_root),
        pid_mode: host(image.shares_host_pids),
        ipc_mode: host(image.shares_host_ipc),
        cap_add: Some(image.added_capabilities.clone()),
        cap_drop: Some(image.dropped_capabilities.clone()),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drivers that Docker is asked to use for a pod with one card.
    fn drivers_beside(cdi_device: &str) -> Vec<String> {
        let mut image = Image { nvidia_devices: vec!["GPU-0".into()], ..Image::default() };
        image.options.cdi_devices.extend([cdi_device.to_owned()]);
        let requests = host_config(Limits::default(), &image).device_requests.unwrap();
        requests.into_iter().filter_map(|request| request.driver).collect()
    }

    #[test]
    fn a_cdi_device_replaces_the_toolkits_cards_only_if_it_is_a_card() {
        assert_eq!(drivers_beside("example.com/nic=0"), ["cdi", "nvidia"]);
        assert_eq!(drivers_beside("nvidia.com/gpu=GPU-0"), ["cdi"]);
    }
}
