//! From a desired run to a running supervisor. Devices are allocated, and recorded in the ledger,
//! before anything starts.

use std::collections::BTreeMap;

use berth_devices::{AllocationError, ContainerRequest, PodRequest};
use berth_model::error::FieldError;
use berth_model::inputs::RunInputs;
use berth_model::names;
use berth_model::quantity::Quantity;
use berth_model::run::{DesiredRun, DeviceAllocation, GangRank, RunEvent, RunOptions, RunStatus};
use berth_model::text::sanitize;
use berth_runtime::Process;
use k8s_openapi::api::core::v1::{Container, Pod};
use serde::Deserialize;

use super::transfers::{self, Attachments};
use crate::gpus::is_nvidia;
use crate::host::accounts::AccountError;
use crate::host::ports;
use crate::injection::DockerSupport;
use crate::node::Node;
use crate::node::state::{NodeState, Phase};
use crate::overcommit::overcommitted_card;
use crate::run_spec::{Network, Resolver, RunSpec, is_gpu};
use crate::store::{self, Checkpoint, RunDir};
use crate::supervisor;

/// The kubelet's word for a Secret or a ConfigMap that cannot be had.
const CONFIG_ERROR: &str = "CreateContainerConfigError";

/// Gives the supervisor, or the event that says why the run did not start. The future may be dropped
/// at any await.
pub async fn start(node: &Node, dir: &RunDir, desired: &DesiredRun) -> Result<Process, RunEvent> {
    let _ = node.state.subscribe().wait_for(NodeState::may_start_pods).await;
    if let Some(card) = card_in_use(node, desired) {
        return Err(RunEvent::Rejected(format!("card {card} is still in use")));
    }
    node.update_run(desired.id, |run| run.phase = Phase::Active);

    let pod = Pod::deserialize(&desired.pod).map_err(|error| failed("InvalidPod", error))?;
    let request = device_request(node, desired, &pod);
    let allocations = node.devices.allocate(&request).await.map_err(|error| match error {
        AllocationError::Unavailable { .. } => RunEvent::Rejected(error.to_string()),
        _ => failed("UnexpectedAdmissionError", error),
    })?;
    let refused = |error| failed(CONFIG_ERROR, error);
    let inputs = transfers::fetch_inputs(node, desired).await.map_err(refused)?;
    let spec = resolve_spec(node, desired, &pod, &allocations, &inputs).await?;
    let attachments =
        Attachments::fetch(node, desired, &spec.attachments).await.map_err(refused)?;

    let is_known_to_ledger = |allocation: &DeviceAllocation| {
        allocation.resource == names::GPU && allocation.options == RunOptions::default()
    };
    if !allocations.iter().all(is_known_to_ledger)
        && !node.reporter.send(desired.id, RunEvent::DevicesAllocated(allocations.clone())).await
    {
        return Err(failed("UnexpectedAdmissionError", "the ledger did not accept its devices"));
    }
    let supervisor = store::write(&dir.path, &Checkpoint { desired: desired.clone(), allocations })
        .and_then(|()| store::write(&dir.path, &spec))
        .and_then(|()| attachments.write(dir))
        .and_then(|()| supervisor::launch(dir, node.has_scopes))
        .map_err(|error| RunEvent::Rejected(node.readiness.record_failure(&error)))?;
    node.readiness.record_start();
    Ok(supervisor)
}

/// Records a checkpoint's `allocations` in the device manager. Cards that came from no plugin are
/// named only in `desired`.
pub fn restore_devices(node: &Node, desired: &DesiredRun, mut allocations: Vec<DeviceAllocation>) {
    let request =
        device_request(node, desired, &Pod::deserialize(&desired.pod).unwrap_or_default());
    if allocations.is_empty() && desired.has_started {
        let with_cards = request.containers.iter().filter(|container| !container.cards.is_empty());
        allocations.extend(with_cards.map(|container| DeviceAllocation {
            container: container.name.clone(),
            resource: names::GPU.into(),
            ids: container.cards.clone(),
            options: RunOptions::default(),
        }));
    }
    if !allocations.is_empty() {
        node.devices.restore(desired.id, request.with_allocations(allocations));
    }
}

fn failed(reason: &str, cause: impl ToString) -> RunEvent {
    RunEvent::Status(RunStatus::failed(reason, sanitize(&cause.to_string())))
}

/// A card of `desired` that the node's active runs leave too little of.
fn card_in_use<'d>(node: &Node, desired: &'d DesiredRun) -> Option<&'d str> {
    let sample = node.gpus.latest();
    let state = node.state.borrow();
    let active = state.active_runs().filter_map(|run| run.desired.as_deref());
    overcommitted_card(desired, active, sample.cards())
}

/// How many devices of each plugin's resource the container asks for. Cards are not counted.
fn device_limits(container: &Container) -> BTreeMap<String, usize> {
    let lists =
        container.resources.iter().flat_map(|resources| [&resources.limits, &resources.requests]);
    let devices = lists.flatten().flatten().filter(|(name, _)| {
        name.contains('/')
            && !name.starts_with("berth.dev/")
            && !berth_manifest::is_gpu_resource(name)
    });
    devices
        .filter_map(|(name, count)| {
            Some((name.clone(), count.0.trim().parse::<Quantity>().ok()?.units() as usize))
        })
        .collect()
}

/// The request prefers devices on the NUMA nodes of the pod's cards.
fn device_request(node: &Node, desired: &DesiredRun, pod: &Pod) -> PodRequest {
    let containers =
        pod.spec.iter().flat_map(berth_manifest::containers).map(|(_, container, role)| {
            let cards = desired.cards.iter().filter(|card| card.container == container.name);
            ContainerRequest {
                name: container.name.clone(),
                role,
                limits: device_limits(container),
                cards: cards.map(|card| card.id.clone()).collect(),
            }
        });
    let node_cards = node.devices.devices().remove(names::GPU).unwrap_or_default();
    let cards = desired.cards.iter().filter_map(|card| node_cards.get(&card.id));
    PodRequest {
        id: desired.id,
        namespace: pod.metadata.namespace.clone().unwrap_or_default(),
        name: pod.metadata.name.clone().unwrap_or_default(),
        containers: containers.collect(),
        numa: cards.flat_map(|card| card.numa.clone()).collect(),
    }
}

/// Gives a port for a pod with cards and no gang. A gang's port is booked in the ledger, and a gang
/// that is given back gets another.
fn book_port(node: &Node, desired: &DesiredRun, has_gpus: bool) -> Result<Option<u16>, String> {
    match &desired.gang {
        Some(GangRank { rank: 0, port, .. }) if ports::is_in_use(*port) => {
            Err(format!("its gang's port {port} is in use"))
        }
        None if has_gpus => {
            let is_booked =
                |port| node.state.borrow().active_runs().any(|run| run.port == Some(port));
            let port = ports::free_rendezvous_port(desired.id.pod.0.as_u128(), is_booked);
            node.update_run(desired.id, |run| run.port = port);
            Ok(port)
        }
        _ => Ok(None),
    }
}

/// A report that returns a pod carries the node's info too, so the pod is not placed here again.
async fn resolve_spec(
    node: &Node,
    desired: &DesiredRun,
    pod: &Pod,
    allocations: &[DeviceAllocation],
    inputs: &RunInputs,
) -> Result<RunSpec, RunEvent> {
    let cannot_run = |error: FieldError| failed("CannotRunHere", error);
    let spec =
        pod.spec.as_ref().ok_or_else(|| cannot_run(FieldError::new("spec", "is missing")))?;
    let images: Vec<&str> = berth_manifest::containers(spec)
        .map(|(_, container, _)| container.image.as_deref().unwrap_or_default())
        .collect();
    let needs_account =
        images.contains(&"") || desired.pod["metadata"]["annotations"][names::OUTPUT].is_string();
    let needs_docker =
        node.settings.allow.containers && images.iter().any(|image| !image.is_empty());
    if let Some(problem) = node.readiness.check(needs_docker) {
        return Err(RunEvent::Rejected(problem));
    }

    let mut account = None;
    if needs_account {
        account = match node.accounts.resolve(desired.submitter.as_ref()).await {
            Ok(account) => Some(account),
            Err(AccountError::Missing(why)) => return Err(RunEvent::Rejected(why)),
            Err(AccountError::Forbidden(why)) => return Err(failed("CannotRunHere", why)),
        };
    }
    let mut network = Network::default();
    if needs_docker {
        network = Network::prepare(&node.settings, desired, spec).await.map_err(cannot_run)?;
    }
    let gpus = node.gpus.latest();
    let has_nvidia_devices = allocations.iter().any(|devices| is_nvidia(&devices.resource));
    let mut docker = DockerSupport::default();
    if needs_docker && has_nvidia_devices {
        docker = DockerSupport::find(&node.settings).await.map_err(|error| {
            let error = anyhow::Error::new(error).context("asking Docker what it supports");
            RunEvent::Rejected(node.readiness.record_failure(&error))
        })?;
    }
    let has_gpus = allocations.iter().any(|devices| is_gpu(&devices.resource));
    let resolver = Resolver {
        rendezvous_port: book_port(node, desired, has_gpus).map_err(RunEvent::Rejected)?,
        docker,
        caps: &node.caps,
        settings: &node.settings,
        account,
        network,
        gpus: &gpus,
        allocations,
        devices: &node.devices,
        inputs,
        node_name: &node.name,
        server: &node.server,
        address: &node.static_info.address,
    };
    resolver.resolve(desired, pod, spec).map_err(cannot_run)
}
