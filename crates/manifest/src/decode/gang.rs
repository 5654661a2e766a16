//! The bindings that no manifest spells out: that of a Job or another owner, and that which a pod
//! describes in its own annotations.

use berth_model::error::FieldError;
use berth_model::job::JobBinding;
use berth_model::labels::Labels;
use berth_model::queue::BindingSpec;
use berth_model::{limits, names};
use serde_json::{Value, json};

use super::extras::strategy_of_job;
use super::queueing::{check_sole_layout, topology};
use super::raw;
use super::syntax::{duration_annotation, quoted};
use super::typed::entry;
use crate::conventions::Said;
use crate::{Surroundings, text};

fn field(annotation: &str) -> String {
    entry("metadata.annotations", annotation)
}

pub fn owned_by(owner: &Value) -> Value {
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner["metadata"]["name"], "controller": true}])
}

fn min_member(annotations: &Labels, width: u32) -> Result<u32, FieldError> {
    let width = width.max(1);
    let most = width.min(limits::GANG_MEMBERS);
    match annotations.get(names::MIN_MEMBER) {
        None if width == most => Ok(width),
        None => {
            let cause = format!("makes a gang of {width}, and the limit is {most}; set the annotation {}", names::MIN_MEMBER);
            Err(FieldError::new("spec.parallelism", cause))
        }
        Some(text) => text.trim().parse().ok().filter(|n| (1..=most).contains(n)).ok_or_else(|| {
            let cause = format!("{} is not a whole number from 1 to {most}, the most pods that can start together", quoted(text));
            FieldError::new(field(names::MIN_MEMBER), cause)
        }),
    }
}

fn binding(
    (namespace, name): (&str, String),
    queue: &str,
    annotations: &Labels,
    min_member: u32,
    owner: Option<&Value>,
) -> Result<JobBinding, FieldError> {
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
    check_sole_layout(&field(names::STRATEGY), &spec)?;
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
    Ok(JobBinding { name, spec, manifest: raw(&manifest) })
}

pub fn of_pod(namespace: &str, said: &Said) -> Result<Option<JobBinding>, FieldError> {
    let Some(name) = said.binding().filter(|_| said.declares_gang) else { return Ok(None) };
    let (queue, size) =
        (said.queue().unwrap_or(names::DEFAULT_QUEUE), min_member(&said.annotations, u32::MAX)?);
    binding((namespace, name.to_owned()), queue, &said.annotations, size, None).map(Some)
}

/// The templates of an owner's pods, and how many pods it starts together, if it is of a kind that does.
fn members(owner: &Value) -> (Vec<&Value>, Option<u32>) {
    let (spec, count) =
        (&owner["spec"], |value: &Value| value.as_u64().map(|n| n.min(u32::MAX.into()) as u32));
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
        lists.filter_map(|(_, roles)| roles.as_object()).flat_map(|own| own.values()).collect();
    if roles.is_empty() {
        return (vec![&spec["template"]], None);
    }
    // A launcher may be created only once its workers run.
    let launches_late = spec["launcherCreationPolicy"] == "WaitForWorkersReady";
    let replicas =
        roles.iter().map(|role| count(&role["replicas"]).unwrap_or(1)).fold(0, u32::saturating_add);
    let least = count(&spec["runPolicy"]["schedulingPolicy"]["minAvailable"])
        .or(count(&spec["elasticPolicy"]["minReplicas"]));
    let width = least.unwrap_or(replicas.saturating_sub(launches_late.into()));
    (roles.into_iter().map(|role| &role["template"]).collect(), Some(width))
}

/// `said` is the owner's own, and is left naming the binding and the queue that its pods get.
pub fn of_owner(
    owner: &Value,
    said: &mut Said,
    surroundings: &Surroundings,
    warnings: &mut Vec<FieldError>,
) -> Result<Option<JobBinding>, FieldError> {
    let (namespace, (templates, width)) = (text(&owner["metadata"]["namespace"]), members(owner));
    let templates: Vec<Said> = templates.into_iter().filter_map(|own| Said::of(own).ok()).collect();
    let (is_job, mut annotations) = (owner["kind"] == "Job", said.annotations.clone());
    let makes_gang = width.is_some() && (said.queue().is_some() || !is_job);
    if !makes_gang && !said.declares_gang {
        for key in [
            names::MIN_MEMBER,
            names::REQUIRED_TOPOLOGY,
            names::PREFERRED_TOPOLOGY,
            names::REPLACE_WITHIN,
        ] {
            let label = names::QUEUE_LABEL;
            match annotations.remove(key) {
                // Running its pods anywhere would ignore a hard constraint.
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
    let named = [&*said].into_iter().chain(&templates).find(|own| own.queue().is_some());
    let queue = named.and_then(|own| {
        surroundings.cluster_queue(namespace, own).or(own.queue().map(str::to_owned))
    });
    said.labels.extend(queue.clone().map(|queue| (names::QUEUE_LABEL.to_owned(), queue)));
    // With a strategy alone its pods stay independent, and have a binding only to be counted by.
    if !makes_gang && !said.declares_gang && strategy_of_job(&annotations)?.is_none() {
        return Ok(None);
    }
    for key in [names::REQUIRED_TOPOLOGY, names::PREFERRED_TOPOLOGY] {
        let of_template = templates.iter().find_map(|own| own.annotations.get(key));
        of_template
            .into_iter()
            .for_each(|value| _ = annotations.entry(key.to_owned()).or_insert(value.clone()));
    }
    let is_whole = makes_gang && !(is_job && said.is_loose);
    let size = match is_whole || annotations.contains_key(names::MIN_MEMBER) {
        true => min_member(&annotations, width.unwrap_or(u32::MAX))?,
        false => 1,
    };
    let name = format!("queuebinding-{}", text(&owner["metadata"]["name"]));
    said.labels.entry(names::BINDING_LABEL.to_owned()).or_insert(name.clone());
    binding(
        (namespace, name),
        queue
            .as_ref()
            .or(surroundings.default_queue.as_ref())
            .map_or(names::DEFAULT_QUEUE, String::as_str),
        &annotations,
        size,
        Some(owner),
    )
    .map(Some)
}
