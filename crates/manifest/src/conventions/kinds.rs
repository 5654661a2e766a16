//! Other schedulers' kinds that stand for one of Berth's.

use berth_model::error::FieldError;
use berth_model::names;
use serde_json::{Value, json};

use super::metadata::Metadata;
use super::table::{POD_GROUP_APIS, POD_GROUP_FIELDS};
use crate::json::take;
use crate::typed::entry;

pub fn api_group(manifest: &Value) -> &str {
    manifest["apiVersion"]
        .as_str()
        .and_then(|api| api.split_once('/'))
        .map_or("", |(group, _)| group)
}

/// Converts another scheduler's object to Berth's equivalent kind, with a warning for each field
/// that is ignored. `None` for any other kind.
pub fn to_native_kind(manifest: &Value) -> Option<(Value, Result<Vec<FieldError>, FieldError>)> {
    let metadata = || json!({"name": manifest["metadata"]["name"], "namespace": manifest["metadata"]["namespace"]});
    match (manifest["kind"].as_str()?, api_group(manifest)) {
        ("PodGroup", group) if POD_GROUP_APIS.contains(&group) => {
            let mut binding = json!({"apiVersion": names::API_VERSION, "kind": "QueueBinding", "metadata": metadata(), "spec": {}});
            let ignored = fill_binding(manifest, &mut binding["spec"]);
            Some((binding, ignored))
        }
        ("WorkloadPriorityClass", "kueue.x-k8s.io") => {
            let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata(), "value": manifest["value"]});
            Some((class, Ok(Vec::new())))
        }
        _ => None,
    }
}

fn fill_binding(group: &Value, spec: &mut Value) -> Result<Vec<FieldError>, FieldError> {
    let metadata = Metadata::of(group)?;
    let given = &group["spec"];
    let is_hard =
        given["networkTopology"].is_object() && given["networkTopology"]["mode"] != "soft";
    if let Some(field) = metadata
        .unsupported
        .first()
        .map(String::as_str)
        .or(is_hard.then_some("spec.networkTopology"))
    {
        return Err(FieldError::new(
            field,
            "is a hard constraint that Berth cannot honour, and will not ignore",
        ));
    }
    for (from, to) in POD_GROUP_FIELDS {
        if let Some(value) = given.pointer(from).filter(|value| **value != "" && **value != 0) {
            *to[1..].split('/').fold(&mut *spec, |parent, key| &mut parent[key]) = value.clone();
        }
    }
    // Berth would only validate `resources`, and a PodGroup may list names that no pod can request.
    take(spec, "resources");
    if let Some(queue) = metadata.queue().filter(|_| spec.get("queue").is_none()) {
        spec["queue"] = queue.into();
    }
    let is_read = |key: &str| {
        POD_GROUP_FIELDS.iter().any(|(from, _)| from[1..].split('/').next() == Some(key))
    };
    let others = given.as_object().into_iter().flatten().filter(|(key, _)| !is_read(key));
    Ok(others.map(|(key, _)| FieldError::new(entry("spec", key), "is ignored")).collect())
}
