//! Other schedulers' kinds that stand for one of Berth's.

use berth_model::error::FieldError;
use berth_model::{HashSet, names};
use serde_json::{Map, Value, json};

use super::metadata::Metadata;
use super::table::{POD_GROUP_APIS, POD_GROUP_FIELDS, kai_class};
use crate::json::{items, text};
use crate::typed::entry;

pub const KUEUE: &str = "kueue.x-k8s.io";
pub const VOLCANO: &str = "scheduling.volcano.sh";
pub const KAI: &str = "scheduling.run.ai";

/// Fields of a PodGroup that repeat its PriorityClass, or say where it came from.
const FILLED_IN_BY_KUBERNETES: [&str; 4] =
    ["priority", "preemptionPolicy", "workloadRef", "podGroupTemplateRef"];

pub fn api_group(manifest: &Value) -> &str {
    manifest["apiVersion"]
        .as_str()
        .and_then(|api| api.split_once('/'))
        .map_or("", |(group, _)| group)
}

/// Whether only `berth import` takes the object.
pub fn is_foreign_queue(manifest: &Value) -> bool {
    let kind = text(&manifest["kind"]);
    matches!(kind, "Queue" | "ClusterQueue" | "Cohort" | "ResourceFlavor")
        && [KUEUE, VOLCANO, KAI].contains(&api_group(manifest))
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
        ("WorkloadPriorityClass", KUEUE) => {
            let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata(), "value": manifest["value"]});
            Some((class, Ok(Vec::new())))
        }
        _ => None,
    }
}

/// The value of the class that one of KAI's PodGroups names, if that class is built into KAI.
pub fn kai_priority_of_group(manifest: &Value) -> Option<i32> {
    let class = manifest["spec"]["priorityClassName"].as_str()?;
    kai_class(class).filter(|_| manifest["kind"] == "PodGroup" && api_group(manifest) == KAI)
}

/// The first field of a PodGroup's spec that is a hard constraint which Berth cannot honour.
fn unsupported_field(spec: &Value) -> Option<&'static str> {
    let is_hard = |network: &Value| network.is_object() && network["mode"] != "soft";
    let subgroups = items(&spec["subGroups"]);
    let requires_domain =
        |group: &Value| !text(&group["topologyConstraint"]["requiredTopologyLevel"]).is_empty();
    let checks = [
        ("spec.networkTopology", is_hard(&spec["networkTopology"])),
        ("spec.subGroupPolicy", !items(&spec["subGroupPolicy"]).is_empty()),
        ("spec.subGroups.topologyConstraint", subgroups.iter().any(requires_domain)),
        ("spec.parentCompositePodGroupName", spec["parentCompositePodGroupName"].is_string()),
    ];
    checks.into_iter().find(|(_, applies)| *applies).map(|(field, _)| field)
}

/// Volcano's tasks and KAI's innermost subgroups are roles.
fn role_minimums(spec: &Value) -> Map<String, Value> {
    let tasks = Vec::from_iter(spec["minTaskMember"].as_object().into_iter().flatten());
    let of_tasks =
        tasks.iter().filter_map(|(_, minimum)| minimum.as_u64()).fold(0, u64::saturating_add);
    // Volcano ignores the tasks' minimums if they add up to more than the group's.
    let tasks = tasks.into_iter().filter(|_| of_tasks <= spec["minMember"].as_u64().unwrap_or(0));
    let subgroups = items(&spec["subGroups"]);
    let parents: HashSet<&str> =
        subgroups.iter().filter_map(|group| group["parent"].as_str()).collect();
    let innermost = subgroups.iter().map(|group| (text(&group["name"]), &group["minMember"]));
    let innermost =
        innermost.filter(|(name, minimum)| !parents.contains(name) && !minimum.is_null());
    let roles = tasks.map(|(name, minimum)| (name.as_str(), minimum)).chain(innermost);
    roles.map(|(name, minimum)| (name.to_lowercase(), minimum.clone())).collect()
}

fn fill_binding(group: &Value, spec: &mut Value) -> Result<Vec<FieldError>, FieldError> {
    let metadata = Metadata::of(group)?;
    let given = &group["spec"];
    if let Some(field) =
        metadata.unsupported.first().map(String::as_str).or(unsupported_field(given))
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
    // Volcano's and Kubeflow's controllers copy a job's annotations to its PodGroup.
    if let Some(level) = metadata.annotations.get(names::REQUIRED_TOPOLOGY)
        && spec["topology"]["required"].is_null()
    {
        spec["topology"]["required"] = level.as_str().into();
    }
    if let Some(levels) = metadata.annotations.get(names::PREFERRED_TOPOLOGY)
        && spec["topology"]["preferred"].is_null()
    {
        spec["topology"]["preferred"] = levels.split(',').map(str::trim).collect();
    }
    let roles = role_minimums(given);
    if !roles.is_empty() {
        spec["minPerRole"] = roles.into();
    }
    if let Some(queue) = metadata.queue().filter(|_| spec.get("queue").is_none()) {
        spec["queue"] = queue.into();
    }
    let is_read = |key: &str| {
        ["minResources", "minTaskMember", "subGroups", "disruptionMode"].contains(&key)
            || FILLED_IN_BY_KUBERNETES.contains(&key)
            || POD_GROUP_FIELDS.iter().any(|(from, _)| from[1..].split('/').next() == Some(key))
    };
    let others = given.as_object().into_iter().flatten().filter(|(key, _)| !is_read(key));
    let mut warnings: Vec<_> =
        others.map(|(key, _)| FieldError::new(entry("spec", key), "is ignored")).collect();
    if api_group(group) == VOLCANO && given["minResources"].is_object() {
        let cause = "is set aside in its queue only on Kubernetes; here, groups may start that their queue cannot then complete";
        warnings.push(FieldError::new("spec.minResources", cause));
    }
    if given["disruptionMode"] == "PodGroup" || given["disruptionMode"]["all"].is_object() {
        let cause = "holds only for minCount pods; any further ones may be evicted singly";
        warnings.push(FieldError::new("spec.disruptionMode", cause));
    }
    Ok(warnings)
}
