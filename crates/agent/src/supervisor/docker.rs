//! A container with an image, run by Docker.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use backon::Retryable;
use berth_model::cpu_pinning::core_list;
use berth_model::resize::Limits;
use berth_model::run::{Exit, RunId};
use bollard::Docker;

use bollard::errors::Error;
use bollard::models::ContainerUpdateBody;
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, KillContainerOptions, ListContainersOptions,
    RemoveContainerOptions,
};
use futures_util::StreamExt;
use rustix::process::Signal;
use tokio::sync::{MutexGuard, mpsc};

use super::console::{AttachedClient, terminal_for};
use super::docker_config::{RUN_LABEL, cpu_quota};
use super::stdio::{Input, Stdio, Terminal, output_of_docker};
use super::stopping::terminate_wrapped;
use super::{Supervisor, exit_of};
use crate::host::docker::connect;
use crate::host::rlimits::GpuRlimits;
use crate::retry::backoff_policy;
use crate::run_spec::{ContainerSpec, Image};

fn is_missing(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code: 404, .. })
}

async fn is_rootless(docker: &Docker) -> bool {
    let options = docker.info().await.ok().and_then(|info| info.security_options);
    options.into_iter().flatten().any(|option| option == "name=rootless")
}

/// Retries through any outage of the daemon, since the container may be running meanwhile.
async fn remove(docker: &Docker, name: &str) {
    let remove = || {
        docker.remove_container(
            name,
            Some(RemoveContainerOptions { force: true, v: true, link: false }),
        )
    };
    let _ = remove.retry(backoff_policy()).when(|error| !is_missing(error)).await;
}

/// Removes a run's containers. Waits for the daemon only if the run is known to have containers.
pub async fn remove_all(socket: &Path, id: RunId, has_containers: bool) {
    let list = async || {
        let docker = connect(socket).await?;
        let filters = Some([("label".to_owned(), vec![format!("{RUN_LABEL}={id}")])].into());
        docker
            .list_containers(Some(ListContainersOptions {
                all: true,
                filters,
                ..Default::default()
            }))
            .await
            .map(|all| (all, docker))
    };
    let Ok((listed, docker)) = list.retry(backoff_policy()).when(|_| has_containers).await else {
        return;
    };
    for name in listed.into_iter().filter_map(|container| container.id) {
        remove(&docker, &name).await;
    }
}

impl Supervisor {
    pub(super) async fn run_in_docker(
        &self,
        index: usize,
        image: &Image,
        mut signals: mpsc::UnboundedReceiver<Signal>,
        client: &mut Option<AttachedClient>,
    ) -> anyhow::Result<Exit> {
        let container = &mut self.spec.containers[index].clone();
        let terminal = terminal_for(container, client);
        container
            .env
            .extend(terminal.as_ref().map(|terminal| ("TERM".to_owned(), terminal.name.clone())));
        let socket = &self.spec.docker_socket;
        let docker = connect(socket)
            .await
            .with_context(|| format!("reaching Docker at {}", socket.display()))?;
        let found = tokio::select! {
            pulled = self.pull(index, &docker, image) => pulled.with_context(|| format!("getting the image {}", image.name))?,
            Some(signal) = signals.recv() => return Ok(exit_of(128 + signal.as_raw(), false)),
        };
        let of_image = found.config.unwrap_or_default();
        // Docker without root cannot raise a limit, and would not start the container.
        let rlimits = (container.has_gpus && !is_rootless(&docker).await).then(GpuRlimits::of_root);
        if let Some(why) = &self.spec.network.unfiltered_reason {
            self.record_unenforced("the guard on its network", why);
        }
        let name = self.name_of(container);
        let (applied, resize_lock) = self.limits_for_start().await;
        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let mut body = self.create_body(
            container,
            image,
            &of_image,
            rlimits,
            applied.limits[index],
            &applied.cores,
        )?;
        if let Some((host, terminal)) = body.host_config.as_mut().zip(terminal) {
            host.console_size = Some(vec![terminal.size.rows.into(), terminal.size.columns.into()]);
        }
        let exit = async {
            let created = docker.create_container(Some(options), body).await;
            // Docker drops a limit that its kernel lacks, with only a warning.
            for warning in created.context("creating the container")?.warnings {
                if warning.contains("discarded") {
                    self.record_unenforced("a limit", &warning);
                }
            }
            self.run_created(index, &docker, &name, signals, resize_lock, client).await
        };
        let exit = exit.await;
        remove(&docker, &name).await;
        exit
    }

    pub(super) fn name_of(&self, container: &ContainerSpec) -> String {
        format!("berth-{}-{}", self.dir.id, container.name)
    }

    pub(super) async fn update_container(
        &self,
        container: &ContainerSpec,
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
        match connect(&self.spec.docker_socket)
            .await?
            .update_container(&self.name_of(container), update)
            .await
        {
            Err(error) if !is_missing(&error) => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn run_created(
        &self,
        index: usize,
        docker: &Docker,
        name: &str,
        mut signals: mpsc::UnboundedReceiver<Signal>,
        resize_lock: MutexGuard<'_, ()>,
        client: &mut Option<AttachedClient>,
    ) -> anyhow::Result<Exit> {
        let console = self.spec.containers[index].console;
        let options = AttachContainerOptions {
            stream: true,
            stdin: console.has_stdin,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached = docker
            .attach_container(name, Some(options))
            .await
            .context("attaching to the container")?;
        let stdio = Stdio {
            input: Input::Socket(attached.input),
            output: output_of_docker(attached.output),
            terminal: console
                .has_tty
                .then(|| Terminal::OfContainer(docker.clone(), name.to_owned())),
        };
        docker.start_container(name, None).await.context("starting the container")?;
        let state = async || {
            docker.inspect_container(name, None).await.map(|found| found.state.unwrap_or_default())
        };
        let init = state().await.ok().and_then(|state| state.pid).unwrap_or(0) as u32;
        if self
            .spec
            .network
            .loopback_filter
            .as_ref()
            .is_some_and(|loopback_filter| !loopback_filter.covers(init))
        {
            bail!("Docker did not put it in the cgroup that keeps it from the node's loopback");
        }
        self.mark_running(index, init);
        drop(resize_lock);

        let ending = async {
            self.run_console(index, stdio, client).await;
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
            while let Some(mut signal) = signals.recv().await {
                // A shell at a terminal is no wrapper, and passes the SIGHUP that follows to its jobs.
                if signal == Signal::TERM && init != 0 && !console.has_tty {
                    tokio::select! {
                        is_done = terminate_wrapped(init) => if is_done { continue },
                        () = async { while signals.recv().await.is_some_and(|next| next != Signal::KILL) {} } => signal = Signal::KILL,
                    }
                }
                let kill = || {
                    docker.kill_container(
                        name,
                        Some(KillContainerOptions { signal: signal.as_raw().to_string() }),
                    )
                };
                let _ = kill.retry(backoff_policy()).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            exit = ending => exit,
            never = signalling => never,
        }
    }
}
