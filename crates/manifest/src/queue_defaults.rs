//! Gives a new pod its queue's default time, CPU and memory, and holds it to the queue's greatest time.
//!
//! The defaults join the pod's patch, as what rules add does, so the stored manifest stays as submitted.

use std::sync::Arc;
use std::time::Duration;

use berth_model::error::{FieldError, Refusal};
use berth_model::names;
use berth_model::object::Object;
use berth_model::pod::PodDraft;
use berth_model::queue::PodDefaults;
use berth_model::shape::Shape;
use berth_model::time::format_span;
use serde_json::{Value, json};

use crate::decode::reshape;

/// Leaves alone a pod that arrives with a node, which skips its queue.
pub fn apply_queue_defaults(
    object: &mut Object,
    queue: &str,
    defaults: PodDefaults,
) -> Result<(), Refusal> {
    let Some((pod, manifest)) = object.pod() else { return Ok(()) };
    if defaults == PodDefaults::default() || pod.node.is_some() || pod.outcome.is_some() {
        return Ok(());
    }
    let manifest = serde_json::from_str(manifest.get()).unwrap_or_default();
    let patched = with_defaults(pod, manifest, queue, defaults);
    if let Some((patched, pod)) =
        patched.map_err(|error| object.pod_error(error))?.zip(object.pod_mut())
    {
        *pod = patched;
    }
    Ok(())
}

/// `None` if the pod leaves nothing out.
fn with_defaults(
    pod: &PodDraft,
    mut manifest: Value,
    queue: &str,
    defaults: PodDefaults,
) -> Result<Option<PodDraft>, FieldError> {
    let mut added = Vec::new();
    let mut add =
        |path: String, value: Value| added.push(json!({"op": "add", "path": path, "value": value}));
    if let Some(time) = time_limit(&manifest, queue, defaults)? {
        add("/spec/activeDeadlineSeconds".into(), time.as_secs().into());
    }
    if let Some((position, resources)) = resources(&manifest, &pod.shape, defaults) {
        add(format!("/spec/containers/{position}/resources"), resources);
    }
    if added.is_empty() {
        return Ok(None);
    }

    let of_rules = pod.assignment.patch.as_ref().map_or("[]", |patch| patch.get());
    let mut operations: Vec<Value> = serde_json::from_str(of_rules).unwrap_or_default();
    operations.extend(added);
    let patch: json_patch::Patch =
        serde_json::from_value(operations.into()).expect("each operation is an add");
    json_patch::patch(&mut manifest, &patch).expect("the parent of each field exists");

    let mut pod = pod.clone();
    pod.shape = Arc::new(reshape(&manifest, &pod.shape)?);
    pod.assignment.patch = serde_json::value::to_raw_value(&patch).ok();
    Ok(Some(pod))
}

/// The limit to add, if the pod has none.
fn time_limit(
    pod: &Value,
    queue: &str,
    defaults: PodDefaults,
) -> Result<Option<Duration>, FieldError> {
    let given = pod["spec"]["activeDeadlineSeconds"].as_u64().map(Duration::from_secs);
    match (given, defaults.max_time) {
        (Some(given), Some(most)) if given > most => {
            let [given, most] = [given, most].map(|time| format_span(time.as_secs_f64()));
            let cause = format!("is {given}, and the maxTime of queue \"{queue}\" is {most}");
            Err(FieldError::new("spec.activeDeadlineSeconds", cause))
        }
        (Some(_), _) => Ok(None),
        (None, most) => Ok(defaults.time.into_iter().chain(most).min()),
    }
}

/// The position and the new `resources` of the first container with cards. CPU is only requested,
/// so that idle cores can still be used. Memory is limited too.
fn resources(pod: &Value, shape: &Shape, defaults: PodDefaults) -> Option<(usize, Value)> {
    let gpu_milli = shape.gpu_milli();
    let has_cards =
        |container: &Value| shape.cards.iter().any(|cards| container["name"] == *cards.container);
    let containers = crate::items(&pod["spec"]["containers"]);
    let position = containers.iter().position(has_cards).filter(|_| gpu_milli > 0)?;
    let amount = |resource: &str, per_gpu: Option<i64>| {
        per_gpu
            .filter(|_| shape.resources.get(resource) == 0)
            .map(|each| (i128::from(each) * gpu_milli / 1000).max(1))
    };

    let given = &containers[position]["resources"];
    let mut resources = given.clone();
    if let Some(milli) = amount(names::CPU, defaults.cpu_milli_per_gpu)
        && given["limits"][names::CPU].is_null()
    {
        resources["requests"][names::CPU] = format!("{milli}m").into();
    }
    if let Some(bytes) = amount(names::MEMORY, defaults.memory_bytes_per_gpu) {
        resources["limits"][names::MEMORY] = format!("{}Mi", (bytes >> 20).max(1)).into();
    }
    (resources != *given).then_some((position, resources))
}
