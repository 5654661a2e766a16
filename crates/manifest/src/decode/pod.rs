//! Pods.

use std::sync::Arc;
use std::time::Duration;

use berth_model::constraints::{Models, Platform};
use berth_model::dra::PodClaims;
use berth_model::error::FieldError;
use berth_model::gates::Gates;
use berth_model::inter_pod::{InterPodRules, PodAttributes};
use berth_model::job::ImpliedBinding;
use berth_model::labels::Labels;
use berth_model::pod::{Outcome, PodDraft};
use berth_model::prebound::NamedCard;
use berth_model::reason::{Cause, Reason};
use berth_model::retries::Requeue;
use berth_model::shape::{PreemptionPolicy, Shape};
use berth_model::{HashSet, limits, names};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::Value;

use super::annotations::{pins_cpu, plugin_requests};
use super::blockers::blocker;
use super::{Warnings, batch, check_metadata};
use crate::constraints::constraints;
use crate::conventions::{Metadata, ResourceRewrite, translate_gpu_resources};
use crate::dra::ResolvedClaims;
use crate::gang;
use crate::inter_pod::{forget_completion_index, inter_pod};
use crate::references::DataReferences;
use crate::related::PodContext;
use crate::resources::{charge, containers};
use crate::syntax::{check_name, check_short_name, duration_annotation, quoted};
use crate::typed::{entry, typed};

const MEMORY_BYTES_MIN: i64 = 1 << 20;

/// A pod's manifest, with other schedulers' conventions translated into Berth's.
struct TranslatedPod {
    namespace: String,
    /// The labels as submitted, before translation.
    labels: Labels,
    metadata: Metadata,
    spec: PodSpec,
    rewrites: Vec<ResourceRewrite>,
    /// On Kubernetes, only a controller brings an evicted pod back.
    has_controller: bool,
}

fn translate(
    manifest: &Value,
    context: &PodContext,
    warnings: &mut Warnings,
) -> Result<TranslatedPod, FieldError> {
    let mut pod: Pod = warnings.lenient(typed(manifest))?;
    let namespace =
        pod.metadata.namespace.take().unwrap_or_else(|| names::DEFAULT_NAMESPACE.into());
    let mut owners = pod.metadata.owner_references.iter().flatten();
    let has_controller = owners.any(|owner| owner.controller == Some(true));
    let (labels, annotations) = check_metadata(pod.metadata)?;
    let mut metadata = Metadata::new(labels.clone(), annotations, manifest)?;
    let mut spec = pod.spec.unwrap_or_default();
    metadata.inherit(&context.inherited);
    metadata.apply_kai_classes(spec.priority_class_name.as_deref());
    if let Some(queue) = &context.queue {
        metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue.clone());
    }
    if let Some(queue) = context.default_queue.clone().filter(|_| metadata.queue().is_none()) {
        metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue);
    }
    warnings.0.append(&mut metadata.warnings);
    let rewrites = translate_gpu_resources(&mut spec, &metadata.annotations, &mut warnings.0)?;
    Ok(TranslatedPod { namespace, labels, metadata, spec, rewrites, has_controller })
}

/// Returns the pod, and the binding that the pod's annotations declare, if any.
pub fn decode(
    manifest: &Value,
    status: &Value,
    mut context: PodContext,
    warnings: &mut Warnings,
) -> Result<(PodDraft, Option<ImpliedBinding>), FieldError> {
    let pod = translate(manifest, &context, warnings)?;
    let is_on_kubernetes = context.is_on_kubernetes;
    let implied = gang::of_pod(&pod.namespace, &pod.metadata)?;
    let allocated_claims = std::mem::take(&mut context.claims.allocated);
    let shape = shape(&pod, context)?;
    let TranslatedPod { labels, metadata, spec, .. } = pod;
    let annotations = &metadata.annotations;

    let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
    let (priority_class, priority) = match metadata.priority_class.clone() {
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
    if let Some(node) = &node {
        check_name("spec.nodeName", node)?;
    }
    if let Some(class) = &priority_class {
        check_name("spec.priorityClassName", class)?;
    }
    let outcome = status["phase"].as_str().and_then(Outcome::of_phase);

    let mut named_cards = Vec::new();
    if node.is_some() && outcome.is_none() {
        named_cards = check_prebound(&shape, annotations)?;
        if let Some(plugin) = shape.plugins.keys().next() {
            let field = entry("metadata.annotations", &format!("{}{plugin}", names::PLUGIN_PREFIX));
            warnings.warn(&field, "is not allocated, since the pod sets spec.nodeName");
        }
    } else if let Some(blocker) = shape.blocker.as_ref().filter(|_| outcome.is_none()) {
        warnings.warn("", format!("will wait: {}", blocker.message));
    }
    // On Kubernetes the pod is accepted already, and its controller says what is run again.
    let unset = Labels::new();
    let of_batch = if is_on_kubernetes { &unset } else { annotations };
    let gates = batch::gates(of_batch)?;
    if node.is_some() && outcome.is_none() && !gates.are_open() {
        return Err(FieldError::new(
            "spec.nodeName",
            "starts the pod at once, so it can be neither held nor made to wait",
        ));
    }
    batch::warning_signal(of_batch)?;
    if !is_on_kubernetes {
        check_for_agents(manifest, &spec, warnings)?;
    }
    let draft = PodDraft {
        labels,
        queue: metadata.queue().map(str::to_owned),
        binding: metadata.binding().map(str::to_owned),
        shape: Arc::new(shape),
        has_processes: containers(&spec).any(|(_, container, _)| given(&container.image).is_none())
            || of_batch.contains_key(names::OUTPUT),
        priority,
        priority_class,
        non_preemptible_from: metadata.non_preemptible_from(),
        duration: duration_annotation(annotations, names::DURATION)?,
        submit_after: duration_annotation(annotations, names::SUBMIT_AT)?.unwrap_or_default(),
        runs_for: duration_annotation(annotations, names::RUNS_FOR)?,
        node,
        named_cards,
        allocated_claims,
        outcome,
        assignment: Default::default(),
        gates: if outcome.is_none() { gates } else { Gates::default() },
        retry_policy: batch::retry_policy(of_batch)?,
        attachments: batch::attachments(of_batch)?,
    };
    Ok((draft, implied))
}

/// What an API server would have checked, and a slip of units that it would let through.
fn check_for_agents(
    manifest: &Value,
    spec: &PodSpec,
    warnings: &mut Warnings,
) -> Result<(), FieldError> {
    if let Some(seconds) = spec.active_deadline_seconds {
        super::batch::deadline(seconds)?;
    }
    if DataReferences::of(manifest).count() > limits::DATA_REFERENCES {
        let cause =
            format!("refers to more than {} Secrets and ConfigMaps", limits::DATA_REFERENCES);
        return Err(FieldError::new("spec", cause));
    }
    for (field, container, _) in containers(spec) {
        if let Some(bytes @ 1..MEMORY_BYTES_MIN) = super::limits_of(spec, container).memory_bytes {
            let cause = format!(
                "counts as {bytes} bytes, in which nothing can run; give it a unit, such as Mi or Gi"
            );
            warnings.warn(&format!("{field}.resources.limits.memory"), cause);
        }
    }
    Ok(())
}

/// The shape of a pod whose spec has been changed, as by rules, since it had the shape `before`.
pub fn reshape(manifest: &Value, before: &Shape) -> Result<Shape, FieldError> {
    let context = PodContext::of(before);
    let mut shape = shape(&translate(manifest, &context, &mut Warnings::default())?, context)?;
    // The models, user and blocker may come from the pod's owner, class or token, not its manifest.
    Arc::make_mut(&mut shape.constraints).models = before.constraints.models.clone();
    Arc::make_mut(&mut shape.constraints).flavors = before.constraints.flavors.clone();
    shape.set_runs_as(before.constraints.runs_as.clone());
    shape.set_submitter(before.attributes.submitter.clone());
    Arc::make_mut(&mut shape.constraints).advance_reservation =
        before.constraints.advance_reservation.clone();
    let inherited =
        before.blocker.clone().filter(|blocker| blocker.cause == Cause::UnsupportedConstraint);
    Ok(Shape {
        preemption: before.preemption,
        blocker: shape.blocker.take().or(inherited),
        ..shape
    })
}

/// Returns the rewrites that a kubelet needs to accept the pod, and warnings for the submitter.
pub fn resource_rewrites(
    manifest: &Value,
) -> Result<(Vec<ResourceRewrite>, Vec<FieldError>), FieldError> {
    let context = PodContext::default();
    let mut warnings = Warnings::default();
    let pod = translate(manifest, &context, &mut warnings)?;
    charge(&pod.spec)?;
    warnings.0.retain(|warning| !warning.cause.starts_with("unknown field"));
    Ok((pod.rewrites, warnings.0))
}

fn models(annotations: &Labels) -> Models {
    let listed = |key: &str| {
        let parts = annotations.get(key).into_iter().flat_map(|list| list.split(','));
        parts
            .map(|part| part.trim().to_lowercase().replace(' ', "-"))
            .filter(|part| !part.is_empty())
            .collect()
    };
    Models { wanted: listed(names::GPU_MODELS), refused: listed(names::NOT_GPU_MODELS) }
}

fn shape(pod: &TranslatedPod, context: PodContext) -> Result<Shape, FieldError> {
    let TranslatedPod { namespace, metadata, spec, .. } = pod;
    if spec.containers.is_empty() {
        return Err(FieldError::new("spec.containers", "needs at least one container"));
    }
    let mut names = HashSet::default();
    for (field, container, _) in containers(spec) {
        check_short_name("name", &container.name).map_err(|error| error.under(&field))?;
        if !names.insert(&container.name) {
            return Err(FieldError::new(
                "name",
                format!("{} is used twice", quoted(&container.name)),
            )
            .under(&field));
        }
    }
    check_claim_entries(spec)?;
    let (resources, cards) = charge(spec)?;
    let constraints = constraints(&spec.node_selector, &spec.affinity, &spec.tolerations);
    let mut constraints = constraints.map_err(|error| error.under("spec"))?;
    constraints.platform =
        if context.is_on_kubernetes { Platform::Kubernetes } else { Platform::Plain };
    constraints.volumes = context.volumes;
    constraints.advance_reservation =
        names::label(&metadata.labels, names::RESERVATION_LABEL).map(str::to_owned);
    let ResolvedClaims { mut claims, node_selectors, blocker: claim_blocker, .. } = context.claims;
    constraints.claims = node_selectors;
    // A share needs an agent, which no claim can stand in for.
    let has_whole_cards = !cards.is_empty() && cards.iter().all(|it| it.share.is_whole());
    claims.extended.retain(|extended| extended.resource != names::GPU || has_whole_cards);
    constraints.models = models(&metadata.annotations);

    let inter_pod = inter_pod(spec, namespace, &pod.labels).map_err(|error| error.under("spec"))?;
    let mut inter_pod = InterPodRules { storage: context.storage, ..inter_pod };
    let mut unsupported = metadata.unsupported.clone();
    if forget_completion_index(&mut inter_pod) {
        unsupported.push(format!("a selector on the label {}", names::COMPLETION_INDEX));
    }
    if context.is_on_kubernetes {
        let asked =
            batch::GATE_ANNOTATIONS.iter().filter(|key| metadata.annotations.contains_key(**key));
        unsupported.extend(asked.map(|key| format!("the annotation {key} on Kubernetes")));
    }
    let mut labels = pod.labels.clone();
    labels.remove(names::COMPLETION_INDEX);
    let not_rewritten = pod.rewrites.first().filter(|_| context.is_on_kubernetes).map(|rewrite| {
        let message = format!(
            "container {} asks for GPUs in a way that the kubelet cannot be given; create the pod again while Berth's admission webhook runs, which asks for {} in its place",
            quoted(&rewrite.container),
            rewrite.resource
        );
        Reason::new(Cause::NotAdmitted, message)
    });
    let mut preemption = preemption(spec, &metadata.labels, &metadata.annotations)?;
    preemption.is_movable &= if context.is_on_kubernetes {
        pod.has_controller
    } else {
        batch::retry_policy(&metadata.annotations)?.requeue != Requeue::Never
    };
    // A reservation protects its pods while it lasts, and they must not keep its room after that.
    preemption.non_preemptible &=
        names::label(&metadata.labels, names::RESERVATION_LABEL).is_none();
    // A live cluster puts the caller's name in its place.
    let submitter = names::label(&metadata.annotations, names::SUBMITTED_BY)
        .filter(|_| !context.is_on_kubernetes);
    Ok(Shape {
        pins_cpu: pins_cpu(&metadata.annotations, &resources)? && !context.is_on_kubernetes,
        plugins: plugin_requests(&metadata.annotations)?,
        resources: Arc::new(resources),
        cards,
        constraints: Arc::new(constraints),
        blocker: blocker(spec, unsupported).or(context.blocker).or(claim_blocker).or(not_rewritten),
        claims: (claims != PodClaims::default()).then(|| Arc::new(claims)),
        preemption,
        attributes: Arc::new(PodAttributes {
            namespace: namespace.clone(),
            labels,
            role: names::label(&metadata.labels, names::ROLE_LABEL).map(str::to_owned),
            submitter: submitter.map(Arc::from),
            namespace_labels: context.namespace_labels,
            disruption_budget: context.disruption_budget,
            inter_pod: (inter_pod != InterPodRules::default()).then(|| Box::new(inter_pod)),
        }),
    })
}

fn check_claim_entries(spec: &PodSpec) -> Result<(), FieldError> {
    let mut names = HashSet::default();
    for (at, entry) in spec.resource_claims.iter().flatten().enumerate() {
        let field = format!("spec.resourceClaims[{at}]");
        check_short_name("name", &entry.name).map_err(|error| error.under(&field))?;
        if !names.insert(&entry.name) {
            let cause = format!("{} is used twice", quoted(&entry.name));
            return Err(FieldError::new("name", cause).under(&field));
        }
        if entry.resource_claim_name.is_some() == entry.resource_claim_template_name.is_some() {
            let cause = "needs just one of resourceClaimName and resourceClaimTemplateName";
            return Err(FieldError::new(field, cause));
        }
    }
    Ok(())
}

fn preemption(
    spec: &PodSpec,
    labels: &Labels,
    annotations: &Labels,
) -> Result<PreemptionPolicy, FieldError> {
    let flag = |label: &str| match labels.get(label).map(String::as_str) {
        None => Ok(None),
        Some("true") => Ok(Some(true)),
        Some("false") => Ok(Some(false)),
        Some(other) => {
            let cause = format!("is {}, not \"true\" or \"false\"", quoted(other));
            Err(FieldError::new(entry("metadata.labels", label), cause))
        }
    };
    let non_preemptible = flag(names::PREEMPTIBLE_LABEL)? == Some(false);
    let grace = |seconds: i64| {
        let within_limit = u32::try_from(seconds)
            .ok()
            .filter(|seconds| Duration::from_secs((*seconds).into()) <= limits::DURATION);
        within_limit.ok_or_else(|| {
            FieldError::new(
                "spec.terminationGracePeriodSeconds",
                format!("is {seconds}, not 0 to 100 years"),
            )
        })
    };
    let checkpoint_every = duration_annotation(annotations, names::CHECKPOINT_EVERY)?;
    if checkpoint_every == Some(Duration::ZERO) {
        let field = entry("metadata.annotations", names::CHECKPOINT_EVERY);
        return Err(FieldError::new(
            field,
            "is zero; leave it out if the pod saves no checkpoints",
        ));
    }
    Ok(PreemptionPolicy {
        non_preemptible,
        checkpoint_every,
        is_movable: flag(names::MOVABLE_LABEL)? == Some(true),
        idle_after: duration_annotation(annotations, names::IDLE_AFTER)?,
        never_preempts: super::queueing::never_preempts(
            "spec.preemptionPolicy",
            spec.preemption_policy.as_deref(),
        )?,
        grace_seconds: spec.termination_grace_period_seconds.map(grace).transpose()?,
    })
}

/// Only a prebound pod's devices annotation is trusted: any other pod's is from an old attempt.
fn check_prebound(shape: &Shape, annotations: &Labels) -> Result<Vec<NamedCard>, FieldError> {
    let cards: u64 = shape.cards.iter().map(|request| u64::from(request.count)).sum();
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
