//! Pods.

use std::sync::Arc;

use berth_model::{
    Fault, HashSet, Labels, NamedCard, Outcome, PodDraft, Shape, Tenure, limits, names,
};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::Value;

use super::blockers::{blocker, repels_other_pods};
use super::constraints::constraints;
use super::extras::{pins_cpu, plugin_requests};
use super::resources::{charge, containers};
use super::syntax::{check_name, check_short_name, duration_annotation, quoted};
use super::typed::{entry, typed};
use super::{Notes, check_metadata};

pub fn decode(manifest: &Value, status: &Value, notes: &mut Notes) -> Result<PodDraft, Fault> {
    let pod: Pod = notes.lenient(typed(manifest))?;
    let (labels, annotations) = check_metadata(pod.metadata)?;
    let spec = pod.spec.unwrap_or_default();
    let shape = shape(&spec, &manifest["spec"], &labels, &annotations)?;

    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let (node, priority_class) = (given(&spec.node_name), given(&spec.priority_class_name));
    node.iter().try_for_each(|node| check_name("spec.nodeName", node))?;
    priority_class.iter().try_for_each(|class| check_name("spec.priorityClassName", class))?;
    let outcome = status["phase"].as_str().and_then(Outcome::of_phase);

    let mut named_cards = Vec::new();
    if node.is_some() && outcome.is_none() {
        named_cards = check_fact(&shape, &annotations)?;
        if let Some(plugin) = shape.plugins.keys().next() {
            let field = entry("metadata.annotations", &format!("{}{plugin}", names::PLUGIN_PREFIX));
            notes.warn(&field, "is not booked, since the pod arrives with its node");
        }
        if repels_other_pods(&spec) {
            notes.warn(
                "spec.affinity.podAntiAffinity",
                "is not enforced against the pods that Berth places beside it",
            );
        }
    } else if let Some(blocker) = shape.blocker.as_ref().filter(|_| outcome.is_none()) {
        notes.warn("", format!("will wait: {}", blocker.message));
    }
    Ok(PodDraft {
        labels,
        shape: Arc::new(shape),
        priority: spec.priority,
        priority_class,
        duration_millis: duration_annotation(&annotations, names::DURATION)?,
        submit_at_millis: duration_annotation(&annotations, names::SUBMIT_AT)?.unwrap_or(0),
        runs_for_millis: duration_annotation(&annotations, names::RUNS_FOR)?,
        node,
        named_cards,
        outcome,
        assignment: Default::default(),
    })
}

/// The shape of a Pod manifest, such as one that rules have changed.
pub fn shape_of_pod(manifest: &Value) -> Result<Shape, Fault> {
    let (pod, _): (Pod, _) = typed(manifest)?;
    shape(
        &pod.spec.unwrap_or_default(),
        &manifest["spec"],
        &pod.metadata.labels.unwrap_or_default(),
        &pod.metadata.annotations.unwrap_or_default(),
    )
}

fn shape(
    spec: &PodSpec,
    raw_spec: &Value,
    labels: &Labels,
    annotations: &Labels,
) -> Result<Shape, Fault> {
    if spec.containers.is_empty() {
        return Err(Fault::new("spec.containers", "needs at least one container"));
    }
    let mut names = HashSet::default();
    for (field, container, _) in containers(spec) {
        check_short_name("name", &container.name).map_err(|fault| fault.under(&field))?;
        if !names.insert(&container.name) {
            return Err(Fault::new("name", format!("{} is used twice", quoted(&container.name)))
                .under(&field));
        }
    }
    let (resources, cards) = charge(spec)?;
    let constraints = constraints(&spec.node_selector, &spec.affinity, &spec.tolerations);
    let constraints = Arc::new(constraints.map_err(|fault| fault.under("spec"))?);
    Ok(Shape {
        pins_cpu: pins_cpu(annotations, &resources)?,
        plugins: plugin_requests(annotations)?,
        resources: Arc::new(resources),
        cards,
        constraints,
        blocker: blocker(spec, raw_spec),
        tenure: tenure(spec, labels)?,
    })
}

fn tenure(spec: &PodSpec, labels: &Labels) -> Result<Tenure, Fault> {
    let is_fixed = match labels.get(names::PREEMPTIBLE_LABEL).map(String::as_str) {
        None | Some("true") => false,
        Some("false") => true,
        Some(other) => {
            let cause = format!("is {}, not \"true\" or \"false\"", quoted(other));
            return Err(Fault::new(entry("metadata.labels", names::PREEMPTIBLE_LABEL), cause));
        }
    };
    let grace = |seconds: i64| {
        let within_limit = u32::try_from(seconds)
            .ok()
            .filter(|own| u64::from(*own) * 1000 <= limits::DURATION_MILLIS);
        within_limit.ok_or_else(|| {
            Fault::new(
                "spec.terminationGracePeriodSeconds",
                format!("is {seconds}, not 0 to 100 years"),
            )
        })
    };
    Ok(Tenure {
        is_fixed,
        never_preempts: super::queueing::never_preempts(
            "spec.preemptionPolicy",
            spec.preemption_policy.as_deref(),
        )?,
        grace_seconds: spec.termination_grace_period_seconds.map(grace).transpose()?,
    })
}

/// Only a fact's devices annotation is believed: on any other pod it is left from an old attempt.
fn check_fact(shape: &Shape, annotations: &Labels) -> Result<Vec<NamedCard>, Fault> {
    let cards: u64 = shape.cards.iter().map(|ask| u64::from(ask.count)).sum();
    if cards > limits::CARDS_PER_NODE.into() {
        let cause = format!(
            "the pod would hold {cards} cards, and a node has at most {}",
            limits::CARDS_PER_NODE
        );
        return Err(Fault::new("spec.nodeName", cause));
    }
    let Some(text) = annotations.get(names::DEVICES) else { return Ok(Vec::new()) };
    serde_json::from_str(text).map_err(|error| {
        Fault::new(entry("metadata.annotations", names::DEVICES), error.to_string())
    })
}
