//! Stored objects as Kubernetes-shaped JSON: the manifest as submitted, and what Berth adds.

use std::collections::BTreeSet;

use berth_model::amounts::format_amount;
use berth_model::names;
use berth_model::node_info::{Lease, NodeInfo};
use berth_model::pod::Outcome;
use berth_model::queue::{BindingPhase, QueueMode};
use berth_model::reason::{Cause, Reason};
use berth_model::records::{
    BindingRecord, ChangeRecord, DeviceRecord, EventRecord, JobRecord, NodeRecord, PodRecord,
    QueueRecord, ReservationRecord, RuleRecord, Stored, TerminatingPod,
};
use berth_model::time::{format_moment, millis};
use serde_json::{Map, Value, json};

use crate::json::take;
use crate::run_status;

/// The field of a node's status that lists the resources allocated on the node.
pub const NODE_ALLOCATED: &str = "allocated";
/// The field of a node's status that lists the models of the GPUs in its ResourceSlices.
pub const NODE_GPU_MODELS: &str = "gpuModels";

/// A `List` is written in pieces, so that its items need not all be in memory.
pub const LIST_START: &str = r#"{"apiVersion":"v1","kind":"List","items":["#;
pub const LIST_END: &str = "]}";

pub fn stored(stored: &Stored) -> Value {
    let mut object: Value = serde_json::from_str(&stored.manifest).unwrap_or_default();
    object["metadata"]["uid"] = stored.uid.to_string().into();
    if let Some(created) = &stored.created {
        object["metadata"]["creationTimestamp"] = created.as_str().into();
    }
    object
}

pub fn pod(record: &PodRecord) -> Value {
    let mut pod = stored(&record.stored);
    let patch = record
        .assignment
        .patch
        .as_ref()
        .and_then(|patch| serde_json::from_str::<json_patch::Patch>(patch.get()).ok());
    if let Some(patch) = patch {
        json_patch::patch(&mut pod, &patch).expect("a rule's patch only adds fields to the spec");
    }
    pod["metadata"]["name"] = record.name.as_str().into();
    let submitted = pod["metadata"]["annotations"].take();
    pod["metadata"]["annotations"] = pod_annotations(record, submitted).into();
    let declares_priority =
        pod["spec"]["priorityClassName"].is_string() || pod["spec"]["priority"].is_i64();
    if record.priority != 0 || declares_priority {
        pod["spec"]["priority"] = record.priority.into();
    }

    let mut condition = json!({"type": "PodScheduled", "status": "True"});
    let mut phase = record.outcome.map(Outcome::phase);
    if let Some(node) = &record.node {
        pod["spec"]["nodeName"] = node.as_str().into();
        phase.get_or_insert("Running");
    } else {
        let queued = || {
            Reason::new(Cause::Queued, format!("waiting its turn in queue \"{}\"", record.queue))
        };
        condition["status"] = "False".into();
        // An evicted prebound pod's manifest still names the node that the pod has left.
        take(&mut pod["spec"], "nodeName");
        if record.outcome.is_none() {
            let reason = record.reason.clone().unwrap_or_else(queued);
            condition["reason"] = reason.cause.to_string().into();
            condition["message"] = reason.message.into();
        }
    }
    let mut conditions = vec![condition];
    if record.is_terminating {
        conditions.push(json!({"type": "DisruptionTarget", "status": "True", "reason": "Evicted", "message": "it keeps its place until its grace period ends"}));
    }
    if let Some(idle) = record.idle {
        conditions.push(json!({"type": "Idle", "status": "True", "reason": "GpusIdle", "message": idle.warning()}));
    }
    if record.is_resizing {
        conditions.push(json!({"type": "PodResizeInProgress", "status": "True", "message": "its agent has yet to apply a resize"}));
    }
    pod["status"] = json!({"phase": phase.unwrap_or("Pending"), "conditions": conditions});
    if let Some(started) = &record.started {
        pod["status"]["startTime"] = started.as_str().into();
    }
    if let Some(run) = &record.status {
        run_status::add(run, &mut pod["status"]);
    }
    pod
}

fn pod_annotations(record: &PodRecord, submitted: Value) -> Map<String, Value> {
    let mut annotations = match submitted {
        Value::Object(annotations) => annotations,
        _ => Map::new(),
    };
    let list = |rules: &[String]| (!rules.is_empty()).then(|| rules.join(","));
    let has_cards = !record.grants.is_empty();
    let params = record
        .plugin_allocations
        .iter()
        .map(|(plugin, part)| (plugin.clone(), part.params.clone()));
    let params: Map<String, Value> = params.collect();
    let written = [
        (names::CORES, (!record.cores.is_empty()).then(|| json!(record.cores).to_string())),
        (names::RESOURCE_PARAMS, (!params.is_empty()).then(|| json!(params).to_string())),
        (names::ASSIGNED_QUEUE, Some(record.queue.clone())),
        (names::DEVICES, has_cards.then(|| serde_json::to_string(&record.grants).ok()).flatten()),
        (names::PREEMPTIONS, (record.evictions > 0).then(|| record.evictions.to_string())),
        (names::MOVES, (record.moves > 0).then(|| record.moves.to_string())),
        (names::SUBMITTED_BY, record.submitted_by.clone()),
        (names::TRACE_ID, record.trace_id.clone()),
        (names::APPLIED_RULES, list(&record.assignment.applied)),
        (names::MATCHING_RULES, list(&record.assignment.matching)),
        (
            names::PLACED_AT,
            record.placed_after.map(|delay| (millis(delay) as f64 / 1000.0).to_string()),
        ),
    ];
    let index = record
        .job_index
        .map(|index| ("batch.kubernetes.io/job-completion-index", Some(index.to_string())));
    let patched = record.annotations.iter().map(|(key, value)| (key.as_str(), value.clone()));
    for (key, value) in patched.chain(index).chain(written) {
        match value {
            Some(value) => annotations.insert(key.to_owned(), value.into()),
            None => annotations.remove(key),
        };
    }
    annotations
}

pub fn node(record: &NodeRecord) -> Value {
    let mut node = stored(&record.stored);
    if let Some((lease, info)) = &record.agent {
        add_agent(*lease, info, &mut node);
        add_failed_cards(info, &mut node);
    }
    let status = &mut node["status"];
    if status["allocatable"].as_object().is_none_or(Map::is_empty) {
        status["allocatable"] = status["capacity"].as_object().cloned().unwrap_or_default().into();
    }
    let capacity = record.usage.capacity_with_gpus();
    for (resource, _) in
        record.usage.adjustments.iter().flat_map(|adjustment| adjustment.capacity.iter())
    {
        status["allocatable"][resource] = format_amount(resource, capacity.get(resource)).into();
    }
    // The node's manifest does not list the GPUs of its ResourceSlices.
    if record.usage.cards_need_claims() {
        let models = BTreeSet::from_iter(record.usage.devices.iter().flat_map(|it| it.models()));
        status["allocatable"][names::GPU] =
            format_amount(names::GPU, capacity.get(names::GPU)).into();
        status[NODE_GPU_MODELS] = json!(models);
    }
    let mut allocated = record.usage.used.to_quantities();
    let milli = record.usage.cards.iter().map(|card| match card.used.milli {
        milli @ 1000.. => i128::from(milli),
        _ => i128::from(1000 - card.unallocated().usable_milli()),
    });
    if !record.usage.cards.is_empty() {
        allocated
            .insert(names::GPU.to_owned(), format_amount(names::GPU, milli.sum::<i128>() * 1000));
    }
    status[NODE_ALLOCATED] = json!(allocated);
    node
}

fn add_failed_cards(info: &NodeInfo, node: &mut Value) {
    let failed = info.cards().iter().filter_map(|card| {
        let why = card.health.fault()?;
        Some(json!({"id": card.id, "message": why}))
    });
    let failed: Vec<Value> = failed.collect();
    if !failed.is_empty() {
        node["status"]["failedCards"] = failed.into();
    }
}

fn add_agent(lease: Lease, info: &NodeInfo, node: &mut Value) {
    if info.serves_kubelet {
        let status = if lease == Lease::Ready { "True" } else { "False" };
        node["status"]["conditions"] = json!([{"type": "Ready", "status": status, "message": format!("its agent is {}", lease.name())}]);
        return;
    }
    for (key, value) in info.labels(node["metadata"]["name"].as_str().unwrap_or_default()) {
        node["metadata"]["labels"][key] = value.into();
    }
    let (status, reason, message) = match lease {
        Lease::Ready => match &info.problem {
            Some(problem) => ("False", "CannotStartPods", problem.as_str()),
            None => ("True", "AgentReady", "its agent is heard from"),
        },
        Lease::Silent => ("False", "AgentSilent", "its agent is silent, so it takes no new pods"),
        Lease::Lost => {
            ("False", "AgentLost", "its agent has been silent so long that its pods were requeued")
        }
    };
    node["status"] = json!({
        "capacity": info.capacity_with_gpus().to_quantities(),
        "allocatable": info.allocatable().to_quantities(),
        "conditions": [{"type": "Ready", "status": status, "reason": reason, "message": message}],
        "addresses": [{"type": "InternalIP", "address": info.address}],
    });
}

pub fn device(DeviceRecord { node, model, resource, card, info, pods }: &DeviceRecord) -> Value {
    let kind =
        if resource == names::GPU { String::new() } else { resource.replace('/', ".") + "." };
    let mut device = json!({
        "apiVersion": names::API_VERSION,
        "kind": "Device",
        "metadata": {"name": format!("{node}.{kind}{}", card.id)},
        "spec": {"nodeName": node, "id": card.id, "resource": resource, "model": model, "memoryMiB": card.memory_mib},
        "status": {"present": card.present, "milli": card.used.milli, "memoryMiB": card.used.memory_mib, "pods": pods},
    });
    if let Some(info) = info {
        device["spec"]["model"] = info.model.as_str().into();
        device["spec"]["numaNode"] = info.numa.into();
        device["spec"]["links"] = json!(info.links);
        device["status"]["health"] = info.health.word().into();
        if let Some(why) = info.health.fault() {
            device["status"]["message"] = why.into();
        }
    }
    device
}

pub fn queue(record: &QueueRecord) -> Value {
    let mut queue = stored(&record.stored);
    let mut used = record.used.to_quantities();
    for limited in queue["spec"]["limit"].as_object().into_iter().flat_map(Map::keys) {
        used.entry(limited.clone()).or_insert_with(|| "0".to_owned());
    }
    let running = record.used.get(names::PODS) as i64;
    let state = match record.mode {
        _ if record.is_terminating => "Terminating".to_owned(),
        QueueMode::Active if queue["spec"]["closed"] == true => "Closed".to_owned(),
        QueueMode::Active if record.is_over_budget => "OverBudget".to_owned(),
        QueueMode::Active => "Ready".to_owned(),
        mode => format!("{mode:?}"),
    };
    queue["status"] = json!({
        "state": state,
        "guaranteed": record.guarantee.to_quantities(),
        "share": record.share.to_quantities(),
        "used": used,
        "demand": record.demand.to_quantities(),
        "running": running,
        "pending": record.waiting,
    });
    if let Some(standing) = record.standing {
        queue["status"]["standing"] = ((standing * 100.0).round() / 100.0).into();
    }
    if let Some(spent) = record.spent {
        queue["status"]["gpuHoursSpent"] = spent.into();
    }
    queue
}

pub fn reservation(record: &ReservationRecord) -> Value {
    let mut object = stored(&record.stored);
    let reservation = &record.reservation;
    object["status"] = json!({
        "state": record.state(),
        "end": format_moment(reservation.end()),
        "members": reservation.count,
        "missing": record.missing,
        "nodes": record.nodes,
        "running": record.running,
    });
    object
}

pub fn event(EventRecord { id, time, namespace, pod, reason, message }: &EventRecord) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": id, "namespace": namespace, "creationTimestamp": time},
        "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": pod},
        "reason": reason,
        "message": message,
    })
}

pub fn binding(record: &BindingRecord) -> Value {
    let mut binding = stored(&record.stored);
    let phase = format!("{:?}", BindingPhase::of(record.scheduled, record.waiting));
    binding["status"] =
        json!({"phase": phase, "scheduled": record.scheduled, "pending": record.waiting});
    binding
}

pub fn terminating_pod(pod: &TerminatingPod) -> Value {
    let annotations = json!({names::ASSIGNED_QUEUE: pod.queue, names::DEVICES: pod.devices});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"uid": pod.uid, "namespace": pod.namespace, "name": pod.name, "deletionTimestamp": pod.deadline, "annotations": annotations},
        "spec": {"nodeName": pod.node},
        "status": {"phase": "Running"},
    })
}

pub fn job(record: &JobRecord) -> Value {
    let mut job = stored(&record.stored);
    let conditions = record.outcome.iter().map(|outcome| match outcome {
        Outcome::Succeeded => json!({"type": "Complete", "status": "True"}),
        Outcome::Failed => match &record.failure {
            Some((reason, message)) => {
                json!({"type": "Failed", "status": "True", "reason": reason, "message": message})
            }
            None => json!({"type": "Failed", "status": "True"}),
        },
    });
    let progress = &record.progress;
    job["status"] = json!({
        "submittedBy": record.submitted_by,
        "active": progress.active,
        "succeeded": progress.succeeded,
        "failed": progress.failed,
        "conditions": conditions.collect::<Vec<_>>(),
    });
    if !progress.failed_indexes.is_empty() {
        job["status"]["failedIndexes"] = progress.failed_indexes.to_string().into();
    }
    if let Some(reason) = progress.gates.reason().filter(|_| record.outcome.is_none()) {
        job["status"]["reason"] = reason.cause.to_string().into();
        job["status"]["message"] = reason.message.into();
    }
    if let Some(at) = progress.retry_at.filter(|_| record.outcome.is_none()) {
        let at = std::time::UNIX_EPOCH + std::time::Duration::from_millis(at.as_millis());
        job["status"]["retryTime"] = humantime::format_rfc3339_seconds(at).to_string().into();
    }
    job
}

pub fn rule(record: &RuleRecord) -> Value {
    let mut rule = stored(&record.stored);
    rule["status"] = json!({"matchingPods": record.matching_pods});
    rule
}

pub fn change(record: &ChangeRecord) -> Value {
    let ChangeRecord { id, time, actor, action, kind, namespace, name, trace_id } = record;
    json!({
        "apiVersion": names::API_VERSION,
        "kind": "Change",
        "metadata": {"name": id, "creationTimestamp": time},
        "actor": actor,
        "action": action,
        "object": {"kind": kind, "namespace": namespace, "name": name},
        "traceId": trace_id,
    })
}
