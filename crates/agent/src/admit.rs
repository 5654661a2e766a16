//! From an order to a running supervisor: devices are allocated, and booked, before anything starts.

use std::collections::BTreeMap;

use berth_devices::{AllocationError, ContainerAsk, PodAsk};
use berth_model::error::FieldError;
use berth_model::quantity::Quantity;
use berth_model::run::{DeviceAllocation, RunEvent, RunOptions, DesiredRun, RunStatus, sanitize};
use berth_model::names;
use berth_runtime::Process;
use k8s_openapi::api::core::v1::{Container, Pod};
use serde::Deserialize;

use crate::accounts::Refusal;
use crate::node::{Agent, Phase, Work};
use crate::overbooking::overbooked_card;
use crate::plan::{Network, Plan, Planner};
use crate::store::{self, Checkpoint, RunDir};
use crate::supervisor;

fn failed(reason: &str, cause: impl ToString) -> RunEvent {
    RunEvent::Status(RunStatus::failed(reason, sanitize(&cause.to_string())))
}

fn device_limits(container: &Container) -> BTreeMap<String, usize> {
    let lists =
        container.resources.iter().flat_map(|own| [&own.limits, &own.requests]).flatten().flatten();
    let devices = lists.filter(|(name, _)| {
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

/// Its other devices would rather be beside its cards.
fn ask_of(agent: &Agent, order: &DesiredRun, pod: &Pod) -> PodAsk {
    let containers =
        pod.spec.iter().flat_map(berth_manifest::containers).map(|(_, container, role)| {
            let cards = order
                .cards
                .iter()
                .filter(|card| card.container == container.name)
                .map(|card| card.id.clone());
            ContainerAsk {
                name: container.name.clone(),
                role,
                limits: device_limits(container),
                cards: cards.collect(),
            }
        });
    let cards = agent.manager.devices().remove(names::GPU).unwrap_or_default();
    PodAsk {
        id: order.id,
        namespace: pod.metadata.namespace.clone().unwrap_or_default(),
        name: pod.metadata.name.clone().unwrap_or_default(),
        containers: containers.collect(),
        numa: order
            .cards
            .iter()
            .filter_map(|own| cards.get(&own.id))
            .flat_map(|card| card.numa.clone())
            .collect(),
    }
}

/// Marks what a checkpoint says that a run has. Cards that no plugin gave are in its order alone.
pub fn restore(agent: &Agent, order: &DesiredRun, mut allocations: Vec<DeviceAllocation>) {
    let ask = ask_of(agent, order, &Pod::deserialize(&order.pod).unwrap_or_default());
    if allocations.is_empty() && order.has_started {
        let with_cards = ask.containers.iter().filter(|own| !own.cards.is_empty());
        allocations.extend(with_cards.map(|own| DeviceAllocation {
            container: own.name.clone(),
            resource: names::GPU.into(),
            ids: own.cards.clone(),
            options: RunOptions::default(),
        }));
    }
    if !allocations.is_empty() {
        agent.manager.restore(order.id, ask.holding(allocations));
    }
}

impl Work {
    /// Not while a stale pod runs, or one whose devices are unknown.
    fn may_start_pods(&self) -> bool {
        let mut live = self.runs.iter().filter(|(_, run)| run.phase == Phase::Live);
        self.orders.as_ref().is_some_and(|orders| {
            live.all(|(id, run)| run.order.is_some() && orders.of(*id).is_some())
        })
    }

    fn live_orders(&self) -> impl Iterator<Item = &DesiredRun> {
        let live = self.runs.values().filter(|run| run.phase == Phase::Live);
        live.filter_map(|run| run.order.as_deref())
    }
}

/// The report that gives a pod back carries the node's facts, so the pod is not sent here again.
async fn plan(
    agent: &Agent,
    order: &DesiredRun,
    pod: &Pod,
    allocations: &[DeviceAllocation],
) -> Result<Plan, RunEvent> {
    let cannot_run = |fault: FieldError| failed("CannotRunHere", fault);
    let spec = pod.spec.as_ref().ok_or_else(|| cannot_run(FieldError::new("spec", "is missing")))?;
    let images: Vec<&str> = berth_manifest::containers(spec)
        .map(|(_, container, _)| container.image.as_deref().unwrap_or_default())
        .collect();
    let has_processes = images.contains(&"");
    let needs_docker =
        agent.settings.allow.containers && images.iter().any(|image| !image.is_empty());
    if let Some(trouble) = agent.readiness.check(needs_docker) {
        return Err(RunEvent::Returned(trouble));
    }

    let mut account = None;
    if has_processes {
        account = match agent.accounts.of(order.submitter.as_ref()).await {
            Ok(account) => Some(account),
            Err(Refusal::Missing(why)) => return Err(RunEvent::Returned(why)),
            Err(Refusal::Forbidden(why)) => return Err(failed("CannotRunHere", why)),
        };
    }
    let mut network = Network::default();
    if needs_docker {
        network = Network::prepare(&agent.settings, order, spec).await.map_err(cannot_run)?;
    }
    let planner = Planner {
        settings: &agent.settings,
        account,
        network,
        survey: &agent.gpus.latest(),
        allocations,
        manager: &agent.manager,
        node: &agent.name,
        address: &agent.machine.address,
    };
    planner.plan(order, pod, spec).map_err(cannot_run)
}

/// If it does not start, gives what to tell the ledger. It may be dropped at any await.
pub async fn start(agent: &Agent, dir: &RunDir, order: &DesiredRun) -> Result<Process, RunEvent> {
    let _ = agent.work.subscribe().wait_for(Work::may_start_pods).await;
    let survey = agent.gpus.latest();
    if let Some(card) = overbooked_card(order, agent.work.borrow().live_orders(), survey.cards()) {
        return Err(RunEvent::Returned(format!("card {card} is still in use")));
    }
    agent.change_run(order.id, |run| run.phase = Phase::Live);

    let pod = Pod::deserialize(&order.pod).map_err(|error| failed("InvalidPod", error))?;
    let allocations =
        agent.manager.allocate(&ask_of(agent, order, &pod)).await.map_err(|error| match error {
            AllocationError::Unavailable { .. } => RunEvent::Returned(error.to_string()),
            _ => failed("UnexpectedAdmissionError", error),
        })?;
    let plan = plan(agent, order, &pod, &allocations).await?;

    let is_booked =
        |own: &DeviceAllocation| own.resource == names::GPU && own.options == RunOptions::default();
    if !allocations.iter().all(is_booked)
        && !agent.reporter.tell(order.id, RunEvent::Booked(allocations.clone())).await
    {
        return Err(failed("UnexpectedAdmissionError", "the ledger did not accept its devices"));
    }
    let stored = store::write(&dir.path, &Checkpoint { order: order.clone(), allocations })
        .and_then(|()| store::write(&dir.path, &plan));
    let launched = stored.and_then(|()| supervisor::launch(dir, agent.has_scopes));
    let supervisor =
        launched.map_err(|error| RunEvent::Returned(agent.readiness.note_failure(&error)))?;
    agent.readiness.note_start();
    Ok(supervisor)
}
