//! Objects cut down to what affects scheduling, so that other changes cause no work, and no
//! container's variables reach the ledger.

use berth_manifest::{WorkloadKind, items, text};
use berth_model::names;
use berth_model::quantity::Quantity;
use serde_json::{Value, json};

use crate::annotations::{ADOPTED, KEEP_POD, KUEUE_GATES, ROOM_HELD};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const CONTAINER_FIELDS: [&str; 5] = ["name", "image", "resources", "ports", "restartPolicy"];
const LOCAL_VOLUMES: [&str; 7] =
    ["projected", "configMap", "secret", "emptyDir", "downwardAPI", "hostPath", "image"];

fn keep(object: Option<&mut Value>, is_kept: impl Fn(&str) -> bool) {
    if let Some(fields) = object.and_then(Value::as_object_mut) {
        fields.retain(|key, _| is_kept(key));
    }
}

fn metadata(object: &mut Value, more: &[&str]) {
    let usual = ["name", "namespace", "labels", "annotations"];
    keep(object.get_mut("metadata"), |key| usual.contains(&key) || more.contains(&key));
    keep(object.pointer_mut("/metadata/annotations"), |key| {
        ![LAST_APPLIED, names::DEVICES, ADOPTED, ROOM_HELD].contains(&key)
            && KEEP_POD.iter().all(|(written, _)| key != *written)
    });
    if object["metadata"]["annotations"].as_object().is_some_and(serde_json::Map::is_empty) {
        keep(object.get_mut("metadata"), |key| key != "annotations");
    }
}

/// Kueue's gates are left out, since Berth lifts them itself once it has placed the pod.
fn pod_spec(spec: &mut Value) {
    keep(Some(spec), |key| {
        !["ephemeralContainers", "securityContext", "imagePullSecrets"].contains(&key)
    });
    for list in ["containers", "initContainers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            keep(Some(container), |key| CONTAINER_FIELDS.contains(&key));
        }
    }
    if let Some(volumes) = spec.get_mut("volumes").and_then(Value::as_array_mut) {
        volumes.retain(|volume| LOCAL_VOLUMES.iter().all(|kind| volume.get(kind).is_none()));
    }
    if let Some(gates) = spec.get_mut("schedulingGates").and_then(Value::as_array_mut) {
        gates.retain(|gate| !KUEUE_GATES.contains(&text(&gate["name"])));
    }
}

/// The pod as JSON, without its node and its status.
pub fn pod(mut pod: Value) -> String {
    let status = pod["status"].take();
    keep(Some(&mut pod), |key| key != "status");
    metadata(&mut pod, &["ownerReferences"]);
    keep(pod.get_mut("spec"), |key| key != "nodeName");
    pod_spec(&mut pod["spec"]);
    for (list, statuses) in
        [("containers", "containerStatuses"), ("initContainers", "initContainerStatuses")]
    {
        for container in
            pod["spec"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
        {
            if let Some(container_status) =
                items(&status[statuses]).iter().find(|entry| entry["name"] == container["name"])
            {
                charge_resize(container, container_status, &status);
            }
        }
    }
    // Postgres cannot read a NUL in JSON.
    pod.to_string().replace("\\u0000", "\\ufffd")
}

/// While a resize is under way the larger size counts, unless the kubelet has refused the resize for good.
fn charge_resize(container: &mut Value, status: &Value, pod_status: &Value) {
    let is_infeasible = items(&pod_status["conditions"]).iter().any(|condition| {
        condition["type"] == "PodResizePending" && condition["reason"] == "Infeasible"
    });
    for resource in [names::CPU, names::MEMORY] {
        let size = |amount: &&Value| text(amount).parse::<Quantity>().ok();
        let requested = &container["resources"]["requests"][resource];
        let actual =
            [&status["resources"]["requests"][resource], &status["allocatedResources"][resource]]
                .into_iter()
                .max_by_key(size);
        let Some(actual) = actual.filter(|actual| {
            size(actual) > size(&requested) || (is_infeasible && actual.is_string())
        }) else {
            continue;
        };
        container["resources"]["requests"][resource] = actual.clone();
        keep(container["resources"].get_mut("limits"), |key| key != resource);
    }
}

pub fn node(mut node: Value) -> Value {
    let offered = Some(node["status"]["allocatable"].take())
        .filter(Value::is_object)
        .unwrap_or_else(|| node["status"]["capacity"].take());
    node["status"] = json!({"allocatable": offered});
    metadata(&mut node, &[]);
    keep(node.pointer_mut("/metadata/annotations"), |key| key.contains("berth.dev/"));
    keep(node.get_mut("spec"), |key| ["taints", "unschedulable"].contains(&key));
    node
}

pub fn declared(mut object: Value) -> Value {
    keep(Some(&mut object), |key| key != "status");
    metadata(&mut object, &["ownerReferences"]);
    object
}

pub fn related_object(mut object: Value) -> Value {
    metadata(&mut object, &["uid", "deletionTimestamp"]);
    keep(object.get_mut("status"), |key| ["phase", "disruptionsAllowed"].contains(&key));
    if let Some(job_set) = object.pointer_mut("/spec/template") {
        templates(job_set, true);
    }
    object
}

/// Cuts down the pod templates anywhere in `value`. Without `keeps_containers`, only their metadata
/// is of use.
fn templates(value: &mut Value, keeps_containers: bool) {
    if value["containers"].is_array() {
        if keeps_containers {
            pod_spec(value);
        } else {
            keep(Some(value), |key| key == "schedulerName");
        }
        return;
    }
    let children: Vec<&mut Value> = match value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    for child in children {
        templates(child, keeps_containers);
    }
}

/// `kind` is the owner's row in the table of workloads. Of the status, only the counts are left.
pub fn owner(mut object: Value, kind: Option<&WorkloadKind>) -> Value {
    keep(object.get_mut("status"), |key| kind.is_some_and(|kind| kind.counts_by_status(key)));
    metadata(&mut object, &["uid", "ownerReferences", "creationTimestamp"]);
    if let Some(spec) = object.get_mut("spec") {
        templates(spec, kind.is_some_and(|kind| kind.suspend.is_some()));
    }
    object
}

/// Of a pod that Berth cannot parse, the fields by which the kubelet charges resources.
pub fn bare_pod(mut pod: Value) -> Value {
    keep(pod.get_mut("metadata"), |key| ["name", "namespace"].contains(&key));
    keep(pod.get_mut("spec"), |key| {
        ["containers", "initContainers", "overhead", "resources", "priority"].contains(&key)
    });
    for list in ["containers", "initContainers"] {
        for container in
            pod["spec"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
        {
            for amounts in ["/resources/requests", "/resources/limits"] {
                keep(container.pointer_mut(amounts), |key| {
                    key == names::GPU || !berth_manifest::is_gpu_resource(key)
                });
            }
        }
    }
    pod
}
