//! Pods.

use std::sync::Arc;

use berth_model::constraints::{Models, Platform};
use berth_model::error::FieldError;
use berth_model::inter_pod::{Badge, InterPodRules, PodAttributes};
use berth_model::job::JobBinding;
use berth_model::labels::Labels;
use berth_model::pod::{Outcome, PodDraft};
use berth_model::prebound::NamedCard;
use berth_model::reason::{Cause, Reason};
use berth_model::shape::{Shape, PreemptionPolicy};
use berth_model::{HashSet, limits, names};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::Value;

use super::blockers::blocker;
use super::constraints::constraints;
use super::extras::{pins_cpu, plugin_requests};
use super::inter_pod::{forget_completion_index, inter_pod};
use super::resources::{charge, containers};
use super::syntax::{check_name, check_short_name, duration_annotation, quoted};
use super::typed::{entry, typed};
use super::{Notes, check_metadata, gang};
use crate::Around;
use crate::conventions::{Said, Swap, in_berths_resources};

/// A manifest in Berth's own terms.
struct Native {
    namespace: String,
    /// As submitted.
    labels: Labels,
    said: Said,
    spec: PodSpec,
    swaps: Vec<Swap>,
}

fn native(manifest: &Value, around: &Around, notes: &mut Notes) -> Result<Native, FieldError> {
    let mut pod: Pod = notes.lenient(typed(manifest))?;
    let namespace =
        pod.metadata.namespace.take().unwrap_or_else(|| names::DEFAULT_NAMESPACE.into());
    let (labels, annotations) = check_metadata(pod.metadata)?;
    let (mut said, mut spec) =
        (Said::new(labels.clone(), annotations, manifest)?, pod.spec.unwrap_or_default());
    said.inherit(&around.inherited);
    said.labels.extend(around.queue.clone().map(|queue| (names::QUEUE_LABEL.to_owned(), queue)));
    if let Some(queue) = around.default_queue.clone().filter(|_| said.queue().is_none()) {
        said.labels.insert(names::QUEUE_LABEL.to_owned(), queue);
    }
    notes.0.append(&mut said.warnings);
    let swaps = in_berths_resources(&mut spec, &said.annotations, &mut notes.0)?;
    Ok(Native { namespace, labels, said, spec, swaps })
}

/// With the binding that the pod describes itself, if it does.
pub fn decode(
    manifest: &Value,
    status: &Value,
    around: Around,
    notes: &mut Notes,
) -> Result<(PodDraft, Option<JobBinding>), FieldError> {
    let pod = native(manifest, &around, notes)?;
    let implied = gang::of_pod(&pod.namespace, &pod.said)?;
    let shape = shape(&pod, around)?;
    let Native { labels, said, spec, .. } = pod;
    let annotations = &said.annotations;

    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let (priority_class, priority) = match said.priority_class.clone() {
        Some((class, _))
            if given(&spec.priority_class_name).as_ref() == Some(&class)
                && spec.priority.is_some() =>
        {
            (Some(class), spec.priority)
        }
        Some((_, Some(value))) => (None, Some(value)),
        Some((class, None)) => (Some(class), None),
        None => (given(&spec.priority_class_name), spec.priority),
    };
    let node = given(&spec.node_name);
    node.iter().try_for_each(|node| check_name("spec.nodeName", node))?;
    priority_class.iter().try_for_each(|class| check_name("spec.priorityClassName", class))?;
    let outcome = status["phase"].as_str().and_then(Outcome::of_phase);

    let mut named_cards = Vec::new();
    if node.is_some() && outcome.is_none() {
        named_cards = check_fact(&shape, annotations)?;
        if let Some(plugin) = shape.plugins.keys().next() {
            let field = entry("metadata.annotations", &format!("{}{plugin}", names::PLUGIN_PREFIX));
            notes.warn(&field, "is not booked, since the pod arrives with its node");
        }
    } else if let Some(blocker) = shape.blocker.as_ref().filter(|_| outcome.is_none()) {
        notes.warn("", format!("will wait: {}", blocker.message));
    }
    let draft = PodDraft {
        labels,
        queue: said.queue().map(str::to_owned),
        binding: said.binding().map(str::to_owned),
        shape: Arc::new(shape),
        has_processes: containers(&spec).any(|(_, container, _)| given(&container.image).is_none()),
        priority,
        priority_class,
        duration_millis: duration_annotation(annotations, names::DURATION)?,
        submit_after: duration_annotation(annotations, names::SUBMIT_AT)?.unwrap_or(0),
        runs_for: duration_annotation(annotations, names::RUNS_FOR)?,
        node,
        named_cards,
        outcome,
        assignment: Default::default(),
    };
    Ok((draft, implied))
}

/// The shape of a pod whose spec has been changed, as by rules, since it had the shape `before`.
pub fn reshape(manifest: &Value, before: &Shape) -> Result<Shape, FieldError> {
    let around = Around::of(before);
    let mut shape = shape(&native(manifest, &around, &mut Notes::default())?, around)?;
    // These, and a blocker, may have come from its owner, its class or its token.
    Arc::make_mut(&mut shape.constraints).models = before.constraints.models.clone();
    shape.set_runs_as(before.constraints.runs_as.clone());
    let inherited = before.blocker.clone().filter(|own| own.cause == Cause::UnsupportedConstraint);
    Ok(Shape { preemption: before.preemption, blocker: shape.blocker.take().or(inherited), ..shape })
}

/// The containers whose GPU resources a kubelet cannot be given, and what the pod should be told.
pub fn swaps_for(manifest: &Value) -> Result<(Vec<Swap>, Vec<FieldError>), FieldError> {
    let (around, mut notes) = (Around::default(), Notes::default());
    let pod = native(manifest, &around, &mut notes)?;
    charge(&pod.spec)?;
    notes.0.retain(|note| !note.cause.starts_with("unknown field"));
    Ok((pod.swaps, notes.0))
}

fn models(annotations: &Labels) -> Models {
    let [wanted, refused] = [names::GPU_MODELS, names::NOT_GPU_MODELS].map(|key| {
        let parts = annotations.get(key).into_iter().flat_map(|list| list.split(','));
        parts
            .map(|part| part.trim().to_lowercase().replace(' ', "-"))
            .filter(|part| !part.is_empty())
            .collect()
    });
    Models { wanted, refused }
}

fn shape(pod: &Native, around: Around) -> Result<Shape, FieldError> {
    let Native { namespace, said, spec, .. } = pod;
    if spec.containers.is_empty() {
        return Err(FieldError::new("spec.containers", "needs at least one container"));
    }
    let mut names = HashSet::default();
    for (field, container, _) in containers(spec) {
        check_short_name("name", &container.name).map_err(|fault| fault.under(&field))?;
        if !names.insert(&container.name) {
            return Err(FieldError::new("name", format!("{} is used twice", quoted(&container.name)))
                .under(&field));
        }
    }
    let (resources, cards) = charge(spec)?;
    let constraints = constraints(&spec.node_selector, &spec.affinity, &spec.tolerations);
    let mut constraints = constraints.map_err(|fault| fault.under("spec"))?;
    constraints.platform = if around.is_on_kubernetes { Platform::Kubernetes } else { Platform::Plain };
    (constraints.volumes, constraints.models) = (around.volumes, models(&said.annotations));

    let inter_pod = inter_pod(spec, namespace, &pod.labels).map_err(|fault| fault.under("spec"))?;
    let (mut inter_pod, mut unsupported) =
        (InterPodRules { storage: around.storage, ..inter_pod }, said.unsupported.clone());
    if forget_completion_index(&mut inter_pod) {
        unsupported.push(format!("a selector on the label {}", names::COMPLETION_INDEX));
    }
    let mut labels = pod.labels.clone();
    labels.remove(names::COMPLETION_INDEX);
    let unswapped = pod.swaps.first().filter(|_| around.is_on_kubernetes).map(|swap| {
        let message = format!(
            "container {} asks for GPUs in a way that the kubelet cannot be given; create the pod again while Berth's admission webhook runs, which asks for {} in its place",
            quoted(&swap.container),
            swap.resource
        );
        Reason::new(Cause::NotAdmitted, message)
    });
    Ok(Shape {
        pins_cpu: pins_cpu(&said.annotations, &resources)? && !around.is_on_kubernetes,
        plugins: plugin_requests(&said.annotations)?,
        resources: Arc::new(resources),
        cards,
        constraints: Arc::new(constraints),
        blocker: blocker(spec, unsupported).or(around.blocker).or(unswapped),
        preemption: preemption(spec, &said.labels, &said.annotations)?,
        attributes: Badge(Arc::new(PodAttributes {
            namespace: namespace.clone(),
            labels,
            namespace_labels: around.namespace_labels,
            guard: around.guard,
            inter_pod: (inter_pod != InterPodRules::default()).then(|| Box::new(inter_pod)),
        })),
    })
}

fn preemption(spec: &PodSpec, labels: &Labels, annotations: &Labels) -> Result<PreemptionPolicy, FieldError> {
    let non_preemptible = match labels.get(names::PREEMPTIBLE_LABEL).map(String::as_str) {
        None | Some("true") => false,
        Some("false") => true,
        Some(other) => {
            let cause = format!("is {}, not \"true\" or \"false\"", quoted(other));
            return Err(FieldError::new(entry("metadata.labels", names::PREEMPTIBLE_LABEL), cause));
        }
    };
    let grace = |seconds: i64| {
        let within_limit = u32::try_from(seconds)
            .ok()
            .filter(|own| u64::from(*own) * 1000 <= limits::DURATION_MILLIS);
        within_limit.ok_or_else(|| {
            FieldError::new(
                "spec.terminationGracePeriodSeconds",
                format!("is {seconds}, not 0 to 100 years"),
            )
        })
    };
    let checkpoint_every = duration_annotation(annotations, names::CHECKPOINT_EVERY)?;
    if checkpoint_every == Some(0) {
        let field = entry("metadata.annotations", names::CHECKPOINT_EVERY);
        return Err(FieldError::new(field, "is zero; leave it out if the pod saves no checkpoints"));
    }
    Ok(PreemptionPolicy {
        non_preemptible,
        checkpoint_every,
        never_preempts: super::queueing::never_preempts(
            "spec.preemptionPolicy",
            spec.preemption_policy.as_deref(),
        )?,
        grace_seconds: spec.termination_grace_period_seconds.map(grace).transpose()?,
    })
}

/// Only a fact's devices annotation is believed: on any other pod it is left from an old attempt.
fn check_fact(shape: &Shape, annotations: &Labels) -> Result<Vec<NamedCard>, FieldError> {
    let cards: u64 = shape.cards.iter().map(|ask| u64::from(ask.count)).sum();
    if cards > limits::CARDS_PER_NODE.into() {
        let cause = format!(
            "the pod would hold {cards} cards, and a node has at most {}",
            limits::CARDS_PER_NODE
        );
        return Err(FieldError::new("spec.nodeName", cause));
    }
    let Some(text) = annotations.get(names::DEVICES) else { return Ok(Vec::new()) };
    serde_json::from_str(text).map_err(|error| {
        FieldError::new(entry("metadata.annotations", names::DEVICES), error.to_string())
    })
}
