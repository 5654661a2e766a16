//! Implied bindings: the binding of a Job or another owner, and the binding that a pod's
//! annotations declare.

use berth_model::error::FieldError;
use berth_model::job::ImpliedBinding;
use berth_model::labels::Labels;
use berth_model::queue::BindingSpec;
use berth_model::{limits, names};
use serde_json::{Value, json};

use super::annotations::strategy_of_job;
use super::queueing::{check_strategy_without_topology, topology};
use super::raw;
use crate::conventions::Metadata;
use crate::json::text;
use crate::related::RelatedObjects;
use crate::syntax::{duration_annotation, quoted};
use crate::typed::entry;

fn field(annotation: &str) -> String {
    entry("metadata.annotations", annotation)
}

pub fn owned_by(owner: &Value) -> Value {
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"], "controller": true}])
}

fn min_member(annotations: &Labels, pod_count: u32) -> Result<u32, FieldError> {
    let pod_count = pod_count.max(1);
    let most = pod_count.min(limits::GANG_MEMBERS);
    match annotations.get(names::MIN_MEMBER) {
        None if pod_count == most => Ok(pod_count),
        None => {
            let cause = format!("makes a gang of {pod_count}, and the limit is {most}; set the annotation {}", names::MIN_MEMBER);
            Err(FieldError::new("spec.parallelism", cause))
        }
        Some(text) => text.trim().parse().ok().filter(|n| (1..=most).contains(n)).ok_or_else(|| {
            let cause = format!("{} is not a whole number from 1 to {most}, the most pods that can start together", quoted(text));
            FieldError::new(field(names::MIN_MEMBER), cause)
        }),
    }
}

fn binding(
    namespace: &str,
    name: String,
    queue: &str,
    annotations: &Labels,
    min_member: u32,
    owner: Option<&Value>,
) -> Result<ImpliedBinding, FieldError> {
    let given = |key| annotations.get(key).map(String::as_str);
    let preferred =
        given(names::PREFERRED_TOPOLOGY).unwrap_or_default().split(',').map(str::trim).collect();
    let spec = BindingSpec {
        queue: queue.to_owned(),
        min_member,
        topology: topology(
            (&field(names::REQUIRED_TOPOLOGY), given(names::REQUIRED_TOPOLOGY)),
            (&field(names::PREFERRED_TOPOLOGY), preferred),
        )?,
        replace_within: duration_annotation(annotations, names::REPLACE_WITHIN)?,
        strategy: strategy_of_job(annotations)?,
        ..BindingSpec::default()
    };
    check_strategy_without_topology(&field(names::STRATEGY), &spec)?;
    let mut manifest = json!({
        "apiVersion": names::API_VERSION,
        "kind": "QueueBinding",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"queue": queue, "minMember": spec.min_member},
    });
    if let Some(owner) = owner {
        manifest["metadata"]["ownerReferences"] = owned_by(owner);
        manifest["spec"]["jobRef"] = json!({
            "apiVersion": owner["apiVersion"], "kind": owner["kind"], "namespace": namespace, "name": owner["metadata"]["name"],
        });
    }
    if !spec.topology.is_empty() {
        manifest["spec"]["topology"] = json!(spec.topology);
    }
    if let Some(strategy) = spec.strategy {
        manifest["spec"]["strategy"] = json!(strategy);
    }
    if let Some(within) = given(names::REPLACE_WITHIN) {
        manifest["spec"]["replaceWithin"] = within.into();
    }
    Ok(ImpliedBinding { name, spec, manifest: raw(&manifest) })
}

pub fn of_pod(namespace: &str, metadata: &Metadata) -> Result<Option<ImpliedBinding>, FieldError> {
    let Some(name) = metadata.binding().filter(|_| metadata.declares_gang) else { return Ok(None) };
    let queue = metadata.queue().unwrap_or(names::DEFAULT_QUEUE);
    let size = min_member(&metadata.annotations, u32::MAX)?;
    binding(namespace, name.to_owned(), queue, &metadata.annotations, size, None).map(Some)
}

/// An owner's pod templates, and how many pods start together if the owner's kind defines that.
fn members(owner: &Value) -> (Vec<&Value>, Option<u32>) {
    let spec = &owner["spec"];
    let count = |value: &Value| value.as_u64().map(|n| n.min(u32::MAX.into()) as u32);
    if owner["kind"] == "Job" && owner["apiVersion"] == "batch/v1" {
        let parallelism = count(&spec["parallelism"]).unwrap_or(1);
        return (
            vec![&spec["template"]],
            Some(parallelism.min(count(&spec["completions"]).unwrap_or(u32::MAX))),
        );
    }
    // Kubeflow's jobs: pytorchReplicaSpecs, tfReplicaSpecs, mpiReplicaSpecs and so on.
    let lists =
        spec.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("ReplicaSpecs"));
    let roles: Vec<&Value> =
        lists.filter_map(|(_, roles)| roles.as_object()).flat_map(|roles| roles.values()).collect();
    if roles.is_empty() {
        return (vec![&spec["template"]], None);
    }
    // A launcher may be created only once its workers run.
    let launches_late = spec["launcherCreationPolicy"] == "WaitForWorkersReady";
    let replicas =
        roles.iter().map(|role| count(&role["replicas"]).unwrap_or(1)).fold(0, u32::saturating_add);
    let least = count(&spec["runPolicy"]["schedulingPolicy"]["minAvailable"])
        .or(count(&spec["elasticPolicy"]["minReplicas"]));
    let pod_count = least.unwrap_or(replicas.saturating_sub(launches_late.into()));
    (roles.into_iter().map(|role| &role["template"]).collect(), Some(pod_count))
}

/// `metadata` is the owner's, and is updated to name the binding and queue of the owner's pods.
pub fn of_owner(
    owner: &Value,
    metadata: &mut Metadata,
    related: &RelatedObjects,
    warnings: &mut Vec<FieldError>,
) -> Result<Option<ImpliedBinding>, FieldError> {
    let namespace = text(&owner["metadata"]["namespace"]);
    let (templates, pod_count) = members(owner);
    let templates: Vec<Metadata> =
        templates.into_iter().filter_map(|template| Metadata::of(template).ok()).collect();
    let is_job = owner["kind"] == "Job";
    let mut annotations = metadata.annotations.clone();
    let makes_gang = pod_count.is_some() && (metadata.queue().is_some() || !is_job);
    if !makes_gang && !metadata.declares_gang {
        for key in [
            names::MIN_MEMBER,
            names::REQUIRED_TOPOLOGY,
            names::PREFERRED_TOPOLOGY,
            names::REPLACE_WITHIN,
        ] {
            let label = names::QUEUE_LABEL;
            match annotations.remove(key) {
                // Running the pods anywhere would ignore a hard constraint.
                Some(_) if key == names::REQUIRED_TOPOLOGY => {
                    return Err(FieldError::new(
                        field(key),
                        format!("needs a gang: label the Job with {label}"),
                    ));
                }
                Some(_) => warnings.push(FieldError::new(
                    field(key),
                    format!("has no effect: only a Job with the label {label} is a gang"),
                )),
                None => {}
            }
        }
    }
    let named = [&*metadata].into_iter().chain(&templates).find(|source| source.queue().is_some());
    let queue = named.and_then(|source| {
        related.cluster_queue(namespace, source).or(source.queue().map(str::to_owned))
    });
    if let Some(queue) = &queue {
        metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue.clone());
    }
    // A Job that names a placement strategy but is not a gang still gets a QueueBinding: its pods
    // start independently, but the strategy counts them by their QueueBinding.
    if !makes_gang && !metadata.declares_gang && strategy_of_job(&annotations)?.is_none() {
        return Ok(None);
    }
    for key in [names::REQUIRED_TOPOLOGY, names::PREFERRED_TOPOLOGY] {
        if let Some(value) = templates.iter().find_map(|template| template.annotations.get(key)) {
            annotations.entry(key.to_owned()).or_insert(value.clone());
        }
    }
    let is_whole = makes_gang && !(is_job && metadata.has_independent_pods);
    let size = if is_whole || annotations.contains_key(names::MIN_MEMBER) {
        min_member(&annotations, pod_count.unwrap_or(u32::MAX))?
    } else {
        1
    };
    let name = format!("queuebinding-{}", text(&owner["metadata"]["name"]));
    metadata.labels.entry(names::BINDING_LABEL.to_owned()).or_insert(name.clone());
    binding(
        namespace,
        name,
        queue
            .as_ref()
            .or(related.default_queue.as_ref())
            .map_or(names::DEFAULT_QUEUE, String::as_str),
        &annotations,
        size,
        Some(owner),
    )
    .map(Some)
}
