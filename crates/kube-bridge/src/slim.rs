//! Objects cut down to what affects scheduling, so that other changes cause no work, and no
//! container's variables reach the ledger.

use berth_manifest::{items, text};
use berth_model::names;
use berth_model::quantity::Quantity;
use serde_json::{Value, json};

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
        ![LAST_APPLIED, names::DEVICES].contains(&key)
    });
    if object["metadata"]["annotations"].as_object().is_some_and(serde_json::Map::is_empty) {
        keep(object.get_mut("metadata"), |key| key != "annotations");
    }
}

/// The pod as JSON, without its node and its status.
pub fn pod(mut pod: Value) -> String {
    let status = pod["status"].take();
    keep(Some(&mut pod), |key| key != "status");
    metadata(&mut pod, &["ownerReferences"]);
    keep(pod.get_mut("spec"), |key| {
        !["nodeName", "ephemeralContainers", "securityContext", "imagePullSecrets"].contains(&key)
    });
    for (list, statuses) in
        [("containers", "containerStatuses"), ("initContainers", "initContainerStatuses")]
    {
        for container in
            pod["spec"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
        {
            keep(Some(container), |key| CONTAINER_FIELDS.contains(&key));
            if let Some(container_status) =
                items(&status[statuses]).iter().find(|entry| entry["name"] == container["name"])
            {
                charge_resize(container, container_status, &status);
            }
        }
    }
    if let Some(volumes) = pod["spec"].get_mut("volumes").and_then(Value::as_array_mut) {
        volumes.retain(|volume| LOCAL_VOLUMES.iter().all(|kind| volume.get(kind).is_none()));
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
    object
}

pub fn owner(mut object: Value) -> Value {
    fn drop_containers(value: &mut Value) {
        keep(Some(value), |key| !["containers", "initContainers", "volumes"].contains(&key));
        match value {
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    drop_containers(field);
                }
            }
            Value::Array(items) => {
                for item in items {
                    drop_containers(item);
                }
            }
            _ => {}
        }
    }
    let has_ended = |condition: &Value| {
        condition["status"] == "True" && ["Complete", "Failed"].contains(&text(&condition["type"]))
    };
    let is_over = items(&object["status"]["conditions"]).iter().any(has_ended)
        || object["metadata"]["deletionTimestamp"].is_string();
    object["status"] = json!({"isOver": is_over});
    metadata(&mut object, &["uid", "ownerReferences"]);
    if let Some(spec) = object.get_mut("spec") {
        drop_containers(spec);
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
