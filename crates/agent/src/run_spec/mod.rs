//! Resolves a pod into the [`RunSpec`] that its supervisor runs, or says why this node refuses the pod.
//!
//! A `RunSpec` is stored in the run's folder, so a new field needs `serde(default)`.

mod checks;
mod data;
pub mod env;
mod fence;
pub mod files;
mod gpus;
mod image;
mod network;
mod security;

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_devices::Manager;
use berth_model::cards::ContainerRole;
use berth_model::error::FieldError;
use berth_model::inputs::{Attachment, RunInputs};
use berth_model::placement::Grant;
use berth_model::quantity::Quantity;
use berth_model::resize::Limits;
use berth_model::run::{DesiredRun, DeviceAllocation};
use berth_model::signals::WarningSignal;
use berth_model::{is_default, limits, names};
use berth_settings::AgentSettings;
pub use checks::{Action, Checks, Probe};
pub use data::{RegistryLogin, VolumeFile};
pub use fence::Fence;
pub use gpus::{is_gpu, visible_ordinals};
pub use image::{Image, Volume};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
pub use network::Network;
pub use security::Security;
use serde::{Deserialize, Serialize};

use crate::gpus::GpuSample;
use crate::host::accounts::Account;
use crate::host::{self, DefaultLimits};
use crate::injection::DockerSupport;
use crate::shares::Caps;

#[derive(Clone, Serialize, Deserialize)]
pub struct RunSpec {
    /// In start order.
    pub containers: Vec<ContainerSpec>,
    pub restart: RestartPolicy,
    pub grace_seconds: u64,
    pub deadline_seconds: Option<u64>,
    /// `None` if every container has an image, and there is no output file.
    pub account: Option<Account>,
    #[serde(default)]
    pub network: Network,
    /// The folder in which the container's temporary folder is made.
    #[serde(rename = "temp_dir")]
    pub temp_root: PathBuf,
    pub docker_socket: PathBuf,
    /// The cores that the pod may use. Empty for all.
    #[serde(default)]
    pub cores: Vec<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rendezvous_port: Option<u16>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub warning_signal: Option<WarningSignal>,
    /// An absolute path, which is opened as `account`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub output_file: Option<PathBuf>,
    /// Those of the pod's attachments that lie in the run's folder.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attachments: Vec<Attachment>,
}

/// What a client may attach to.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Console {
    pub has_stdin: bool,
    /// The container waits for a client before it starts, and its input ends when that client's does.
    pub needs_client: bool,
    pub has_tty: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RestartPolicy {
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerSpec {
    pub name: String,
    pub role: ContainerRole,
    pub command: Vec<String>,
    pub args: Vec<String>,
    #[serde(rename = "variables")]
    pub env: BTreeMap<String, String>,
    pub working_dir: Option<String>,
    pub limits: Limits,
    #[serde(default, rename = "bounds")]
    pub default_limits: DefaultLimits,
    /// Whether a device plugin's `PreStartContainer` must succeed before each start.
    #[serde(rename = "needs_clearance")]
    pub needs_pre_start: bool,
    /// `None` for a plain process.
    pub image: Option<Image>,
    #[serde(default)]
    pub fence: Option<Fence>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_gpus: bool,
    /// The groups that may open the container's cards.
    #[serde(default, skip_serializing_if = "is_default")]
    pub device_groups: Vec<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub console: Console,
    #[serde(default, skip_serializing_if = "is_default")]
    pub checks: Checks,
}

/// The parts of the node that a [`RunSpec`] depends on.
pub struct Resolver<'a> {
    pub settings: &'a AgentSettings,
    pub account: Option<Account>,
    pub network: Network,
    pub gpus: &'a GpuSample,
    pub caps: &'a Caps,
    pub docker: DockerSupport,
    /// For a pod that has cards and no gang.
    pub rendezvous_port: Option<u16>,
    pub allocations: &'a [DeviceAllocation],
    pub devices: &'a Manager,
    pub inputs: &'a RunInputs,
    pub node_name: &'a str,
    pub address: &'a str,
    /// The gateway's URL.
    pub server: &'a str,
}

/// One container, and the pod that it is in.
#[derive(Clone, Copy)]
struct ContainerContext<'a> {
    desired: &'a DesiredRun,
    pod: &'a Pod,
    spec: &'a PodSpec,
    container: &'a Container,
}

fn not_allowed(field: &str, what: &str, setting: &str) -> FieldError {
    FieldError::new(
        field,
        format!("this node does not allow {what}; its agent's setting is {setting}"),
    )
}

impl Resolver<'_> {
    /// The pod's devices must have been allocated. Also writes the files of its caps.
    pub fn resolve(
        &self,
        desired: &DesiredRun,
        pod: &Pod,
        spec: &PodSpec,
    ) -> Result<RunSpec, FieldError> {
        let containers = berth_manifest::containers(spec).map(|(field, container, role)| {
            self.container(ContainerContext { desired, pod, spec, container }, role)
                .map_err(|error| error.under(&field))
        });
        let seconds = |given: Option<i64>| given.and_then(|seconds| u64::try_from(seconds).ok());
        let containers: Vec<ContainerSpec> = containers.collect::<Result<_, _>>()?;
        let files = [Attachment::Upload, Attachment::Input].into_iter();
        Ok(RunSpec {
            warning_signal: berth_manifest::warning_signal(&berth_manifest::labels_in(
                &desired.pod["metadata"]["annotations"],
            ))?,
            output_file: self.output_file(desired, containers.first())?,
            attachments: files.filter(|kind| files::has_attachment(desired, *kind)).collect(),
            containers,
            restart: match spec.restart_policy.as_deref() {
                None | Some("" | "Always") => RestartPolicy::Always,
                Some("OnFailure") => RestartPolicy::OnFailure,
                Some("Never") => RestartPolicy::Never,
                Some(_) => {
                    return Err(FieldError::new(
                        "spec.restartPolicy",
                        "is not Always, OnFailure or Never",
                    ));
                }
            },
            grace_seconds: seconds(spec.termination_grace_period_seconds)
                .unwrap_or(limits::DEFAULT_GRACE_SECONDS.into()),
            deadline_seconds: seconds(spec.active_deadline_seconds),
            account: self.account.clone(),
            network: self.network.clone(),
            temp_root: std::env::temp_dir(),
            cores: desired.controls.cores.clone(),
            rendezvous_port: self.rendezvous_port,
            docker_socket: self.settings.docker_socket.clone(),
        })
    }

    fn container(
        &self,
        context: ContainerContext,
        role: ContainerRole,
    ) -> Result<ContainerSpec, FieldError> {
        let ContainerContext { desired, pod, spec, container } = context;
        let options = self
            .devices
            .run_options(desired.id, &container.name)
            .map_err(|cause| FieldError::new("resources", cause))?;
        let options = options.unwrap_or_default();
        let image = container.image.as_deref().filter(|image| !image.is_empty());
        let env = self.env(context, &options.envs, image.is_some())?;
        let expanded = |words: &Option<Vec<String>>| {
            words.iter().flatten().map(|word| env::expand(word, &env)).collect()
        };
        let annotations = pod.metadata.annotations.as_ref().filter(|_| image.is_none());
        let preferred_dir = annotations.and_then(|all| all.get(names::PREFERRED_DIR)).cloned();
        let mut resolved = ContainerSpec {
            name: container.name.clone(),
            role,
            command: expanded(&container.command),
            args: expanded(&container.args),
            working_dir: container
                .working_dir
                .clone()
                .filter(|dir| !dir.is_empty())
                .or(preferred_dir),
            limits: berth_manifest::limits_of(spec, container),
            default_limits: host::default_limits(self.settings, context.requested_memory_bytes()),
            needs_pre_start: self.devices.needs_pre_start(desired.id, &container.name),
            image: image.map(|image| self.image(context, image, options)).transpose()?,
            fence: image.is_none().then(|| self.fence(context)).flatten(),
            has_gpus: self.gpus_of(context).next().is_some(),
            device_groups: self.device_groups(context),
            console: Console {
                has_stdin: container.stdin == Some(true),
                needs_client: container.stdin == Some(true) && container.stdin_once == Some(true),
                has_tty: container.tty == Some(true),
            },
            checks: Checks::of(container, image.is_none() || host::is_root()),
            env,
        };
        resolved.mount_attachments(desired);
        if resolved.image.is_none() {
            self.check_process(context, &resolved)?;
        }
        self.add_gpus(context, &mut resolved)
            .map_err(|error| FieldError::new("resources", format!("{error:#}")))?;
        Ok(resolved)
    }

    fn check_process(
        &self,
        context: ContainerContext,
        resolved: &ContainerSpec,
    ) -> Result<(), FieldError> {
        if !self.settings.allow.processes {
            return Err(not_allowed("image", "plain processes", "allow_processes"));
        }
        if resolved.command.is_empty() && resolved.args.is_empty() {
            return Err(FieldError::new("command", "is needed, since there is no image"));
        }
        if context.container.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty()) {
            return Err(FieldError::new(
                "volumeMounts",
                "a plain process cannot mount volumes; give it an image",
            ));
        }
        match &self.account {
            Some(account) => security::check_process(context, account),
            None => Ok(()),
        }
    }
}

impl ContainerContext<'_> {
    fn requested_memory_bytes(self) -> i128 {
        let resources = [&self.container.resources, &self.spec.resources].into_iter().flatten();
        let lists =
            resources.flat_map(|resources| [&resources.requests, &resources.limits]).flatten();
        let mut amounts = lists.filter_map(|list| list.get(names::MEMORY));
        amounts
            .find_map(|amount| amount.0.trim().parse::<Quantity>().ok())
            .map_or(0, |size| size.units())
    }

    fn cards(self) -> impl Iterator<Item = Grant> {
        self.desired.cards.iter().filter(move |card| card.container == self.container.name).cloned()
    }
}
