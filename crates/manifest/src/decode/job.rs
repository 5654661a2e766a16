//! Jobs, with the pod and the binding that they stand for.

use berth_model::error::FieldError;
use berth_model::job::{ImpliedBinding, JobSpec};
use berth_model::labels::Labels;
use berth_model::object::ObjectKey;
use berth_model::pod::Outcome;
use berth_model::{limits, names};
use k8s_openapi::api::batch::v1::Job;
use serde_json::{Value, json};

use super::{Warnings, batch, check_metadata};
use crate::conventions::{KUEUE_QUEUE, Metadata};
use crate::gang;
use crate::json::raw;
use crate::related::RelatedObjects;
use crate::syntax::duration_annotation;
use crate::typed::typed;
use crate::workloads::{WorkloadKind, WorkloadSource};

const BACKOFF_LIMIT_DEFAULT: u32 = 6;
/// A Job's name becomes a label's value, so it has the same limit.
const NAME_MAX: usize = 63;

pub fn decode(
    key: &ObjectKey,
    manifest: &Value,
    status: &Value,
    related: &RelatedObjects,
    warnings: &mut Warnings,
) -> Result<JobSpec, FieldError> {
    let job: Job = warnings.lenient(typed(manifest))?;
    let (_, annotations) = check_metadata(job.metadata)?;
    let spec = job.spec.unwrap_or_default();
    if key.name.len() > NAME_MAX {
        return Err(FieldError::new(
            "metadata.name",
            format!("a Job's name has at most {NAME_MAX} characters"),
        ));
    }
    if spec.scheduling.is_some() {
        return Err(FieldError::new(
            "spec.scheduling",
            format!("is not supported; label the Job with {}", names::QUEUE_LABEL),
        ));
    }

    let parallelism =
        count("spec.parallelism", spec.parallelism, limits::JOB_PARALLELISM)?.unwrap_or(1);
    let completions = count("spec.completions", spec.completions, limits::JOB_COMPLETIONS)?
        .unwrap_or(parallelism.max(1));
    let indexes = batch::indexes(&annotations)?;
    if !indexes.is_empty() && indexes.count() != completions {
        let cause = format!(
            "is {completions}, but the annotation {} has {} indexes",
            names::INDEXES,
            indexes.count()
        );
        return Err(FieldError::new("spec.completions", cause));
    }
    let per_index = count("spec.backoffLimitPerIndex", spec.backoff_limit_per_index, u32::MAX)?;
    let max_failed_indexes = count("spec.maxFailedIndexes", spec.max_failed_indexes, completions)?;
    if max_failed_indexes.is_some() && per_index.is_none() {
        return Err(FieldError::new("spec.maxFailedIndexes", "needs spec.backoffLimitPerIndex"));
    }
    let mut gates = batch::gates(&annotations)?;

    let source = WorkloadSource::new(WorkloadKind::batch_job(), manifest, None, related)?;
    let mut workload = source.read(&Metadata::default(), related)?;
    warnings.0.append(&mut workload.warnings);
    let (metadata, binding) = workload.membership(Some(0), None);
    let is_kueue_job = metadata.labels.contains_key(KUEUE_QUEUE);

    let pod_manifest = template_as_pod(key, manifest, &metadata.annotations, binding.as_ref())?;
    let mut context = related.pod_context(&pod_manifest, &Value::Null);
    let mut pod_warnings = Warnings::default();
    context.inherit_from_owner(metadata);
    let (mut pod, implied) =
        super::pod::decode(&pod_manifest, &Value::Null, context, &mut pod_warnings)
            .map_err(|error| error.under("spec.template"))?;
    // Decoding the Job has already warned of the template's unknown fields.
    let others =
        pod_warnings.0.into_iter().filter(|error| !error.cause.starts_with("unknown field"));
    warnings.0.extend(others.map(|error| error.under("spec.template")));

    // The Job waits in place of its pods, which it creates only once it may start.
    let of_template = std::mem::take(&mut pod.gates);
    gates.dependencies.extend(of_template.dependencies);
    gates.is_held |= of_template.is_held;
    Ok(JobSpec {
        completions,
        parallelism,
        backoff_limit: count("spec.backoffLimit", spec.backoff_limit, u32::MAX)?
            .unwrap_or(if per_index.is_some() { u32::MAX } else { BACKOFF_LIMIT_DEFAULT }),
        backoff_limit_per_index: per_index,
        max_failed_indexes,
        failure_rules: batch::failure_rules(&spec, warnings)?,
        indexes,
        gates,
        // Kueue's Jobs are written suspended, for their queue to resume.
        suspended: spec.suspend == Some(true) && !is_kueue_job,
        deadline: spec.active_deadline_seconds.map(super::batch::deadline).transpose()?,
        outcome: outcome(status),
        pod,
        pod_manifest: raw(&pod_manifest),
        binding: binding.or(implied),
    })
}

fn count(field: &str, given: Option<i32>, most: u32) -> Result<Option<u32>, FieldError> {
    let check = |n: i32| {
        u32::try_from(n)
            .ok()
            .filter(|n| *n <= most)
            .ok_or_else(|| FieldError::new(field, format!("is {n}, not 0 to {most}")))
    };
    given.map(check).transpose()
}

fn outcome(status: &Value) -> Option<Outcome> {
    let conditions = status["conditions"].as_array()?.iter();
    conditions.filter(|condition| condition["status"] == "True").find_map(|condition| {
        match condition["type"].as_str()? {
            "Complete" => Some(Outcome::Succeeded),
            "Failed" => Some(Outcome::Failed),
            _ => None,
        }
    })
}

fn template_as_pod(
    key: &ObjectKey,
    job: &Value,
    annotations: &Labels,
    binding: Option<&ImpliedBinding>,
) -> Result<Value, FieldError> {
    let template = &job["spec"]["template"];
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    let metadata = &mut pod["metadata"];
    metadata["name"] = key.name.as_str().into();
    metadata["namespace"] = key.namespace.as_str().into();
    metadata["ownerReferences"] = gang::owned_by(job);
    super::drop_server_fields(metadata);
    for label in [names::JOB_NAME_LABEL, "batch.kubernetes.io/job-name"] {
        metadata["labels"][label] = key.name.as_str().into();
    }
    if let Some(binding) = binding {
        let labels = &mut metadata["labels"];
        labels[names::QUEUE_LABEL] = binding.spec.queue.as_str().into();
        if Metadata::of(template).is_ok_and(|metadata| metadata.binding().is_none()) {
            labels[names::BINDING_LABEL] = binding.name.as_str().into();
        }
    }
    for label in [names::PREEMPTIBLE_LABEL, names::MOVABLE_LABEL, names::RESERVATION_LABEL] {
        if let Some(value) = job["metadata"]["labels"].get(label)
            && metadata["labels"].get(label).is_none()
        {
            metadata["labels"][label] = value.clone();
        }
    }
    for (key, value) in annotations {
        let is_time = [names::DURATION, names::SUBMIT_AT, names::RUNS_FOR, names::CHECKPOINT_EVERY]
            .contains(&key.as_str());
        let is_inherited = (is_time && duration_annotation(annotations, key)?.is_some())
            || [names::IDLE_AFTER, names::CPU_BIND, names::REQUEUE, names::SIGNAL, names::OUTPUT]
                .contains(&key.as_str())
            || key.starts_with(names::PLUGIN_PREFIX);
        if is_inherited && metadata["annotations"].get(key).is_none() {
            metadata["annotations"][key] = value.as_str().into();
        }
    }
    Ok(pod)
}
