//! How a pod is to be run on this node, or why it may not be.

mod image;
pub mod variables;

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_devices::Manager;
use berth_model::{Fault, Limits, Role, RunOrder, limits, names};
use berth_runtime::settings::AgentSettings;
pub use image::{Image, Volume};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde::{Deserialize, Serialize};
pub use variables::RUN_VARIABLE;

use crate::host::Account;

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// In the order in which they start.
    pub containers: Vec<ContainerPlan>,
    pub restart: Restart,
    pub grace_seconds: u64,
    pub deadline_seconds: Option<u64>,
    pub account: Account,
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
    pub role: Role,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub variables: BTreeMap<String, String>,
    pub working_dir: Option<String>,
    /// For a plain process with no working folder: used if it can be entered.
    pub preferred_dir: Option<String>,
    pub limits: Limits,
    /// A plugin must agree before each start.
    pub needs_clearance: bool,
    /// Without one, it is a plain process.
    pub image: Option<Image>,
}

/// The parts of the node that a plan depends on.
pub struct Planner<'a> {
    pub settings: &'a AgentSettings,
    pub account: &'a Account,
    pub manager: &'a Manager,
    pub node: &'a str,
    pub address: &'a str,
}

/// One container, and the pod that it is in.
#[derive(Clone, Copy)]
struct Subject<'a> {
    order: &'a RunOrder,
    pod: &'a Pod,
    spec: &'a PodSpec,
    container: &'a Container,
}

fn not_allowed(field: &str, what: &str, setting: &str) -> Fault {
    Fault::new(field, format!("this node does not allow {what}; its agent's setting is {setting}"))
}

impl Planner<'_> {
    /// Its devices must have been allocated.
    pub fn plan(&self, order: &RunOrder, pod: &Pod) -> Result<Plan, Fault> {
        let spec = pod.spec.as_ref().ok_or_else(|| Fault::new("spec", "is missing"))?;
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
                    return Err(Fault::new(
                        "spec.restartPolicy",
                        "is not Always, OnFailure or Never",
                    ));
                }
            },
            grace_seconds: seconds(spec.termination_grace_period_seconds)
                .unwrap_or(limits::DEFAULT_GRACE_SECONDS.into()),
            deadline_seconds: seconds(spec.active_deadline_seconds),
            account: self.account.clone(),
            temp_dir: std::env::temp_dir(),
            cores: order.wishes.cores.clone(),
            docker_socket: self.settings.docker_socket.clone(),
        })
    }

    fn container(&self, subject: Subject, role: Role) -> Result<ContainerPlan, Fault> {
        let Subject { order, pod, spec, container } = subject;
        let options = self
            .manager
            .run_options(order.id, &container.name)
            .map_err(|cause| Fault::new("resources", cause))?;
        let options = options.unwrap_or_default();
        let image = container.image.as_deref().filter(|image| !image.is_empty());
        let variables = self.variables(subject, &options.envs, image.is_some())?;
        let expanded = |words: &Option<Vec<String>>| {
            words.iter().flatten().map(|word| variables::expand(word, &variables)).collect()
        };
        let plan = ContainerPlan {
            name: container.name.clone(),
            role,
            command: expanded(&container.command),
            args: expanded(&container.args),
            working_dir: container.working_dir.clone().filter(|dir| !dir.is_empty()),
            preferred_dir: pod
                .metadata
                .annotations
                .as_ref()
                .and_then(|all| all.get(names::PREFERRED_DIR))
                .cloned(),
            limits: berth_manifest::limits_of(spec, container),
            needs_clearance: self.manager.needs_pre_start(order.id, &container.name),
            image: image.map(|image| self.image(subject, image, options)).transpose()?,
            variables,
        };
        if plan.image.is_none() {
            self.check_process(subject, &plan)?;
        }
        Ok(plan)
    }

    fn check_process(&self, subject: Subject, plan: &ContainerPlan) -> Result<(), Fault> {
        if !self.settings.allow.processes {
            return Err(not_allowed("image", "plain processes", "allow_processes"));
        }
        if plan.command.is_empty() && plan.args.is_empty() {
            return Err(Fault::new("command", "is needed, since there is no image"));
        }
        if subject.container.volume_mounts.as_ref().is_some_and(|mounts| !mounts.is_empty()) {
            return Err(Fault::new(
                "volumeMounts",
                "a plain process cannot mount volumes; give it an image",
            ));
        }
        if subject.is_privileged() {
            return Err(Fault::new("securityContext", "a plain process cannot be privileged"));
        }
        match subject.user().0.filter(|uid| *uid != i64::from(self.account.uid)) {
            Some(_) => Err(not_allowed(
                "securityContext.runAsUser",
                &format!("any user but {}", self.account.name),
                "pod_user",
            )),
            None => Ok(()),
        }
    }
}

impl Subject<'_> {
    /// (user, group), where the container or its pod names them.
    fn user(self) -> (Option<i64>, Option<i64>) {
        let (own, shared) =
            (self.container.security_context.as_ref(), self.spec.security_context.as_ref());
        (
            own.and_then(|own| own.run_as_user).or(shared.and_then(|own| own.run_as_user)),
            own.and_then(|own| own.run_as_group).or(shared.and_then(|own| own.run_as_group)),
        )
    }

    fn is_privileged(self) -> bool {
        let security = self.container.security_context.clone().unwrap_or_default();
        let adds =
            security.capabilities.and_then(|own| own.add).is_some_and(|added| !added.is_empty());
        adds || [security.privileged, self.spec.host_pid, self.spec.host_ipc].contains(&Some(true))
    }

    fn cards(self) -> impl Iterator<Item = berth_model::Grant> {
        self.order.cards.iter().filter(move |card| card.container == self.container.name).cloned()
    }
}
