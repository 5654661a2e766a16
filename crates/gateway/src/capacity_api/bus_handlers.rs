//! The bus requests that the gateway serves. Each is an apply or a delete, so that nodes and pods
//! have one way in and one way out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::Manifest;
use berth_bus::{Failure, Server, Topic, pb};
use berth_ledger::{Content, Filter};
use berth_manifest::{Intake, identify};
use berth_model::access::Caller;
use berth_model::object::Kind;
use berth_model::pod::Outcome;
use berth_model::reason::counted;
use berth_model::records::PodRecord;
use berth_model::request::{Change, Removal};
use berth_model::{limits, names};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{call_bus, or_default};
use crate::Gateway;
use crate::error::ApiError;
use crate::staged_write::StagedWrite;

const PLACED_WITHIN: Duration = Duration::from_secs(10);
const POLL_EVERY: Duration = Duration::from_millis(20);
/// Marks the Jobs that a rollback may delete.
const ALLOCATED_ON: &str = "berth.dev/allocated-on";
/// The share of a machine's memory that a node offers, unless the request gives a capacity.
const MEMORY_PERCENT: u128 = 80;

pub async fn serve(server: &mut Server, gateway: &Arc<Gateway>) -> anyhow::Result<()> {
    server.serve(gateway.clone(), add_node).await?;
    server.serve(gateway.clone(), remove_node).await?;
    server.serve(gateway.clone(), allocate).await?;
    server.serve(gateway.clone(), roll_back).await?;
    Ok(())
}

fn caller(actor: &str) -> Caller {
    Caller::administrator(if actor.is_empty() { "(bus)" } else { actor })
}

fn job_named(namespace: &str, name: &str) -> Value {
    json!(Manifest::named("batch/v1", "Job", Some(or_default(namespace)), name))
}

impl Gateway {
    /// Returns whether the object was created.
    async fn apply_one(&self, actor: &str, manifest: &Value) -> Result<bool, ApiError> {
        let caller = caller(actor);
        let mut write = StagedWrite::new(self, &caller, Uuid::now_v7())?;
        if let Some(object) = Intake::default().admit(manifest.to_string().as_bytes())? {
            write.add(Content::of(&object), object.key.kind == Kind::Node, &object).await?;
        }
        Ok(write.finish(Ok(1)).await?.results.as_bytes() == [Change::Created as u8])
    }

    async fn delete_one(
        &self,
        actor: &str,
        manifest: &Value,
        force: bool,
    ) -> Result<pb::Removed, ApiError> {
        let caller = caller(actor);
        let mut write = StagedWrite::new(self, &caller, Uuid::now_v7())?;
        if let Some(key) = identify(0, manifest)? {
            write
                .add(Content::Removals, key.kind == Kind::Node, &Removal { index: 0, key, force })
                .await?;
        }
        Ok(pb::Removed {
            existed: write.finish(Ok(1)).await?.results.as_bytes() == [Change::Deleted as u8],
        })
    }

    async fn stored(&self, manifest: &Value) -> Result<Option<Value>, ApiError> {
        let Some(key) = identify(0, manifest)? else { return Ok(None) };
        let filter = Filter {
            namespaces: Some(vec![key.namespace]),
            name: Some(key.name),
            ..Filter::default()
        };
        let found = self.ledger.stored_objects(key.kind, &filter).try_next().await?;
        Ok(found.map(|(_, stored)| berth_manifest::render::stored(&stored)))
    }
}

async fn add_node(
    gateway: Arc<Gateway>,
    mut request: pb::AddNode,
) -> Result<pb::NodeResources, Failure> {
    let machine = [
        (names::CPU, request.cpus.into()),
        (names::MEMORY, u128::from(request.memory_bytes) * MEMORY_PERCENT / 100),
    ];
    for (resource, amount) in machine.into_iter().filter(|(_, amount)| *amount > 0) {
        request.capacity.entry(resource.to_owned()).or_insert_with(|| amount.to_string());
    }
    let annotations = request
        .plugins
        .iter()
        .map(|(name, resource)| (format!("{}{name}", names::PLUGIN_PREFIX), json!(resource.text)));
    let metadata = json!({"name": request.name, "labels": request.labels, "annotations": Value::from_iter(annotations)});
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"allocatable": request.capacity}});
    if gateway.stored(&node).await?.is_none() {
        gateway.apply_one(&request.actor, &node).await?;
    }
    let wanted =
        pb::GetNodeResources { nodes: vec![request.name], brief: true, ..Default::default() };
    Ok(call_bus(&gateway.bus, &wanted).await?.nodes.pop().unwrap_or_default())
}

async fn remove_node(
    gateway: Arc<Gateway>,
    request: pb::RemoveNode,
) -> Result<pb::Removed, Failure> {
    let node = json!(Manifest::named("v1", "Node", None, &request.name));
    Ok(gateway.delete_one(&request.actor, &node, request.force).await?)
}

/// A Job whose gang is `count` copies of the pod, in the pod's queue. The gang evicts nobody.
fn job_for(request: &pb::Allocate) -> Result<Value, Failure> {
    let pod = request.pod.clone().unwrap_or_default();
    let object = Intake::default().admit(pod.text.as_bytes()).map_err(Failure::invalid)?;
    let object = object.filter(|object| object.key.kind == Kind::Pod);
    let (draft, _) = object
        .as_ref()
        .and_then(|object| object.pod())
        .ok_or_else(|| Failure::invalid("pod: must be a Pod"))?;
    if !(1..=limits::ALLOCATED_AT_ONCE).contains(&request.count) {
        return Err(Failure::invalid(format!(
            "count: is {}, not 1 to {}",
            request.count,
            limits::ALLOCATED_AT_ONCE
        )));
    }
    if draft.binding().is_some() {
        return Err(Failure::invalid(
            "pod: may not name a QueueBinding, since its copies get their own",
        ));
    }
    let mut pod = pod.value("pod")?;
    let mut job = job_named(&request.namespace, &request.name);
    pod["spec"]["preemptionPolicy"] = "Never".into();
    let terms = &mut pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    let on_this_node = json!({"key": "metadata.name", "operator": "In", "values": [request.node]});
    let narrowed =
        terms.as_array().cloned().unwrap_or_else(|| vec![json!({})]).into_iter().map(|mut term| {
            term["matchFields"] = term["matchFields"]
                .as_array()
                .into_iter()
                .flatten()
                .chain([&on_this_node])
                .cloned()
                .collect();
            term
        });
    *terms = narrowed.collect();
    let metadata =
        json!({"labels": pod["metadata"]["labels"], "annotations": pod["metadata"]["annotations"]});
    job["metadata"]["labels"] = json!({names::QUEUE_LABEL: draft.queue()});
    job["metadata"]["annotations"] = json!({ALLOCATED_ON: request.node});
    job["spec"] = json!({"parallelism": request.count, "template": {"metadata": metadata, "spec": pod["spec"]}});
    Ok(job)
}

async fn check_capacity(
    gateway: &Gateway,
    request: &pb::Allocate,
    job: &Value,
) -> Result<(), Failure> {
    let free = call_bus(
        &gateway.bus,
        &pb::GetDeployCapacity {
            pod: Some(job.into()),
            nodes: vec![request.node.clone()],
            related: Vec::new(),
        },
    )
    .await?;
    let limit = match free.nodes.first() {
        _ if free.total >= request.count.into() => return Ok(()),
        _ if !free.blocker.is_empty() => free.blocker,
        None => "the pod does not accept that node".to_owned(),
        Some(node) if node.copies < request.count.into() => format!("{} runs out", node.limit),
        Some(_) => format!("queue {:?}: {}", free.queue, free.queue_limit),
    };
    let wanted = counted(request.count, "pod");
    Err(Failure::invalid(format!(
        "insufficient capacity for {wanted} on node {}, which takes {}: {limit}",
        request.node, free.total
    )))
}

async fn allocate(gateway: Arc<Gateway>, request: pb::Allocate) -> Result<pb::Allocated, Failure> {
    let job = job_for(&request)?;
    match gateway.stored(&job).await? {
        None => check_capacity(&gateway, &request, &job).await?,
        Some(stored) if stored["spec"] == job["spec"] => {}
        Some(_) => {
            return Err(Failure::invalid(format!(
                "name: {:?} is taken by another Job",
                request.name
            )));
        }
    }
    let is_new = gateway.apply_one(&request.actor, &job).await?;

    let namespace = or_default(&request.namespace);
    let started_at = Instant::now();
    let filter = Filter {
        namespaces: Some(vec![namespace.to_owned()]),
        job: Some(request.name.clone()),
        ..Filter::default()
    };
    loop {
        let mut pods: Vec<PodRecord> =
            gateway.ledger.pods(&filter).map_ok(|(_, pod)| pod).try_collect().await?;
        let has_run = is_new && pods.iter().all(|pod| pod.node.is_some());
        // A short pod may have ended before the first poll of the very request that created it.
        pods.retain(|pod| {
            pod.outcome.is_none() || (has_run && pod.outcome == Some(Outcome::Succeeded))
        });
        if pods.len() < request.count as usize {
            return Err(Failure::invalid(format!(
                "name: allocation {:?} is over: {} of its {} have ended or been deleted",
                request.name,
                request.count as usize - pods.len(),
                counted(request.count, "pod")
            )));
        }
        let Some(waiting) = pods.iter().find(|pod| pod.node.is_none() || pod.is_terminating) else {
            let params = |pod: PodRecord| pb::EngineParams {
                pod: format!("{namespace}/{}", pod.name),
                cards: pod.grants.into_iter().map(|grant| grant.id).collect(),
                cores: pod.cores.into_keys().collect(),
                plugins: pod
                    .plugin_allocations
                    .into_iter()
                    .map(|(name, part)| (name, (&part.params).into()))
                    .collect(),
            };
            return Ok(pb::Allocated { pods: pods.into_iter().map(params).collect() });
        };
        if started_at.elapsed() > PLACED_WITHIN {
            let why = waiting
                .reason
                .as_ref()
                .map_or("other pods were ahead of it", |reason| &reason.message);
            let actor = caller(&request.actor).name;
            if is_new
                && gateway.ledger.delete_unstarted_job(namespace, &request.name, &actor).await?
            {
                gateway.bus.notify(Topic::Objects).await;
                return Err(Failure::invalid(format!(
                    "it was not placed in time, and was rolled back: {why}"
                )));
            }
            return Err(Failure::invalid(format!(
                "pod {} was not placed in time, and the allocation is left as it is: {why}",
                waiting.name
            )));
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}

async fn roll_back(
    gateway: Arc<Gateway>,
    request: pb::RollBackAllocation,
) -> Result<pb::Removed, Failure> {
    let job = job_named(&request.namespace, &request.name);
    match gateway.stored(&job).await? {
        None => Ok(pb::Removed { existed: false }),
        Some(stored) if stored["metadata"]["annotations"][ALLOCATED_ON].is_null() => {
            Err(Failure::invalid(format!("name: Job {:?} is not an allocation", request.name)))
        }
        Some(_) => Ok(gateway.delete_one(&request.actor, &job, false).await?),
    }
}
