//! How a pod is to be run on this node, or why it may not be.

mod fence;
mod image;
mod network;
mod security;
pub mod variables;

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_devices::Manager;
use berth_model::cards::ContainerRole;
use berth_model::error::FieldError;
use berth_model::quantity::Quantity;
use berth_model::resize::Limits;
use berth_model::run::{DeviceAllocation, DesiredRun};
use berth_model::{limits, names};
use berth_settings::AgentSettings;
pub use fence::{Fence, ordinals};
pub use image::{Image, Volume};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
pub use network::Network;
pub use security::Security;
use serde::{Deserialize, Serialize};
pub use variables::RUN_VARIABLE;

use crate::accounts::Account;
use crate::gpus::Survey;
use crate::host::{self, Bounds};

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// In the order in which they start.
    pub containers: Vec<ContainerPlan>,
    pub restart: Restart,
    pub grace_seconds: u64,
    pub deadline_seconds: Option<u64>,
    /// `None` if every container has an image.
    pub account: Option<Account>,
    #[serde(default)]
    pub network: Network,
    pub temp_dir: PathBuf,
    pub docker_socket: PathBuf,
    /// Empty for all.
    #[serde(default)]
    pub cores: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restart {
    Always,
    OnFailure,
    Never,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerPlan {
    pub name: String,
    pub role: ContainerRole,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub working_dir: Option<String>,
    pub limits: Limits,
    #[serde(default)]
    pub bounds: Bounds,
    /// A plugin must agree before each start.
    pub needs_clearance: bool,
    /// Without one, it is a plain process.
    pub image: Option<Image>,
    #[serde(default)]
    pub fence: Option<Fence>,
}

/// The parts of the node that a plan depends on.
pub struct Planner<'a> {
    pub settings: &'a AgentSettings,
    pub account: Option<Account>,
    pub network: Network,
    pub survey: &'a Survey,
    pub allocations: &'a [DeviceAllocation],
    pub manager: &'a Manager,
    pub node: &'a str,
    pub address: &'a str,
}

/// One container, and the pod that it is in.
#[derive(Clone, Copy)]
struct Subject<'a> {
    order: &'a DesiredRun,
    pod: &'a Pod,
    spec: &'a PodSpec,
    container: &'a Container,
}

fn not_allowed(field: &str, what: &str, setting: &str) -> FieldError {
    FieldError::new(field, format!("this node does not allow {what}; its agent's setting is {setting}"))
}

impl Planner<'_> {
    /// Its devices must have been allocated.
    pub fn plan(&self, order: &DesiredRun, pod: &Pod, spec: &PodSpec) -> Result<Plan, FieldError> {
        let containers = berth_manifest::containers(spec).map(|(field, container, role)| {
            self.container(Subject { order, pod, spec, container }, role)
                .map_err(|fault| fault.under(&field))
        });
        let seconds = |given: Option<i64>| given.and_then(|seconds| u64::try_from(seconds).ok());
        Ok(Plan {
            containers: containers.collect::<Result<_, _>>()?,
            restart: match spec.restart_policy.as_deref() {
                None | Some("" | "Always") => Restart::Always,
                Some("OnFailure") => Restart::OnFailure,
                Some("Never") => Restart::Never,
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
            temp_dir: std::env::temp_dir(),
            cores: order.controls.cores.clone(),
            docker_socket: self.settings.docker_socket.clone(),
        })
    }

    fn container(&self, subject: Subject, role: ContainerRole) -> Result<ContainerPlan, FieldError> {
        let Subject { order, pod, spec, container } = subject;
        let options = self
            .manager
            .run_options(order.id, &container.name)
            .map_err(|cause| FieldError::new("resources", cause))?;
        let options = options.unwrap_or_default();
        let image = container.image.as_deref().filter(|image| !image.is_empty());
        let variables = self.variables(subject, &options.envs, image.is_some())?;
        let expanded = |words: &Option<Vec<String>>| {
            words.iter().flatten().map(|word| variables::expand(word, &variables)).collect()
        };
        let annotations = pod.metadata.annotations.as_ref().filter(|_| image.is_none());
        let callers_dir = annotations.and_then(|all| all.get(names::PREFERRED_DIR)).cloned();
        let plan = ContainerPlan {
            name: container.name.clone(),
            role,
            command: expanded(&container.command),
            args: expanded(&container.args),
            working_dir: container
                .working_dir
                .clone()
                .filter(|dir| !dir.is_empty())
                .or(callers_dir),
            limits: berth_manifest::limits_of(spec, container),
            bounds: host::bounds(self.settings, subject.booked_memory_bytes()),
            needs_clearance: self.manager.needs_pre_start(order.id, &container.name),
            image: image.map(|image| self.image(subject, image, options)).transpose()?,
            fence: image.is_none().then(|| self.fence(subject)).flatten(),
            variables,
        };
        if plan.image.is_none() {
            self.check_process(subject, &plan)?;
        }
        Ok(plan)
    }

    fn check_process(&self, subject: Subject, plan: &ContainerPlan) -> Result<(), FieldError> {
        if !self.settings.allow.processes {
            return Err(not_allowed("image", "plain processes", "allow_processes"));
        }
        if plan.command.is_empty() && plan.args.is_empty() {
            return Err(FieldError::new("command", "is needed, since there is no image"));
        }
        if subject.container.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty()) {
            return Err(FieldError::new(
                "volumeMounts",
                "a plain process cannot mount volumes; give it an image",
            ));
        }
        self.account.iter().try_for_each(|account| security::check_process(subject, account))
    }
}

impl Subject<'_> {
    fn booked_memory_bytes(self) -> i128 {
        let resources = [&self.container.resources, &self.spec.resources].into_iter().flatten();
        let lists = resources.flat_map(|given| [&given.requests, &given.limits]).flatten();
        let mut amounts = lists.filter_map(|list| list.get(names::MEMORY));
        amounts
            .find_map(|amount| amount.0.trim().parse::<Quantity>().ok())
            .map_or(0, |size| size.units())
    }

    fn cards(self) -> impl Iterator<Item = berth_model::placement::Grant> {
        self.order.cards.iter().filter(move |card| card.container == self.container.name).cloned()
    }
}
