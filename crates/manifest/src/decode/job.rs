//! Jobs, with the pod and the binding that they stand for.

use berth_model::{
    BindingSpec, Fault, JobBinding, JobSpec, Labels, ObjectKey, Outcome, limits, names,
};
use k8s_openapi::api::batch::v1::Job;
use serde_json::{Value, json};

use super::extras::strategy_of_job;
use super::syntax::{duration_annotation, quoted};
use super::typed::{entry, typed};
use super::{Notes, check_metadata, raw};

const BACKOFF_LIMIT_DEFAULT: u32 = 6;
/// Its name becomes a label's value.
const NAME_MAX: usize = 63;

pub fn decode(
    key: &ObjectKey,
    manifest: &Value,
    status: &Value,
    notes: &mut Notes,
) -> Result<JobSpec, Fault> {
    let job: Job = notes.lenient(typed(manifest))?;
    let (labels, annotations) = check_metadata(job.metadata)?;
    let spec = job.spec.unwrap_or_default();
    if key.name.len() > NAME_MAX {
        return Err(Fault::new(
            "metadata.name",
            format!("a Job's name has at most {NAME_MAX} characters"),
        ));
    }
    if spec.scheduling.is_some() {
        return Err(Fault::new(
            "spec.scheduling",
            format!("is not supported; label the Job with {}", names::QUEUE_LABEL),
        ));
    }
    if spec.active_deadline_seconds.is_some() {
        notes.warn("spec.activeDeadlineSeconds", "is not enforced");
    }
    let parallelism =
        count("spec.parallelism", spec.parallelism, limits::JOB_PARALLELISM)?.unwrap_or(1);
    let completions = count("spec.completions", spec.completions, limits::JOB_COMPLETIONS)?
        .unwrap_or(parallelism.max(1));

    let queue = names::first_label(&labels, &names::QUEUE_LABELS);
    let binding =
        queue.map(|queue| binding(key, queue, &annotations, parallelism.min(completions)));
    let mut binding = binding.transpose()?;
    if binding.is_none() && strategy_of_job(&annotations)?.is_some() {
        // Its pods stay independent, and have a binding only to be counted by.
        let labels = spec.template.metadata.and_then(|own| own.labels).unwrap_or_default();
        let queue =
            names::first_label(&labels, &names::QUEUE_LABELS).unwrap_or(names::DEFAULT_QUEUE);
        let mut of_strategy = annotations.clone();
        of_strategy.retain(|key, _| key.starts_with(names::STRATEGY));
        binding = Some(self::binding(key, queue, &of_strategy, 1)?);
    }
    let of_gang = [
        names::MIN_MEMBER,
        names::REQUIRED_TOPOLOGY,
        names::PREFERRED_TOPOLOGY,
        names::REPLACE_WITHIN,
    ];
    for key in of_gang.into_iter().filter(|key| queue.is_none() && annotations.contains_key(*key)) {
        let (field, label) = (entry("metadata.annotations", key), names::QUEUE_LABEL);
        // Running its pods anywhere would ignore a hard constraint.
        if key == names::REQUIRED_TOPOLOGY {
            return Err(Fault::new(field, format!("needs a gang: label the Job with {label}")));
        }
        notes.warn(&field, format!("has no effect: only a Job with the label {label} is a gang"));
    }

    let pod_manifest = template_as_pod(key, manifest, &annotations, binding.as_ref())?;
    let mut pod_notes = Notes::default();
    let pod = super::pod::decode(&pod_manifest, &Value::Null, &mut pod_notes)
        .map_err(|f| f.under("spec.template"))?;
    // Unknown fields of the template have been noted with the Job's own.
    let others = pod_notes.0.into_iter().filter(|fault| !fault.cause.starts_with("unknown field"));
    notes.0.extend(others.map(|fault| fault.under("spec.template")));

    Ok(JobSpec {
        completions,
        parallelism,
        backoff_limit: count("spec.backoffLimit", spec.backoff_limit, u32::MAX)?
            .unwrap_or(BACKOFF_LIMIT_DEFAULT),
        suspended: spec.suspend == Some(true),
        outcome: outcome(status),
        pod,
        pod_manifest: raw(&pod_manifest),
        binding,
    })
}

fn count(field: &str, given: Option<i32>, most: u32) -> Result<Option<u32>, Fault> {
    let check = |n: i32| {
        u32::try_from(n)
            .ok()
            .filter(|n| *n <= most)
            .ok_or_else(|| Fault::new(field, format!("is {n}, not 0 to {most}")))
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

fn min_member(annotations: &Labels, width: u32) -> Result<u32, Fault> {
    let width = width.max(1);
    let most = width.min(limits::GANG_MEMBERS);
    match annotations.get(names::MIN_MEMBER) {
        None if width == most => Ok(width),
        None => {
            let cause = format!("makes a gang of {width}, and the limit is {most}; set the annotation {}", names::MIN_MEMBER);
            Err(Fault::new("spec.parallelism", cause))
        }
        Some(text) => text.trim().parse().ok().filter(|n| (1..=most).contains(n)).ok_or_else(|| {
            let cause = format!("{} is not a whole number from 1 to {most}, the most pods that can start together", quoted(text));
            Fault::new(entry("metadata.annotations", names::MIN_MEMBER), cause)
        }),
    }
}

fn owner(job: &ObjectKey) -> Value {
    json!([{"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "controller": true}])
}

fn binding(
    job: &ObjectKey,
    queue: &str,
    annotations: &Labels,
    width: u32,
) -> Result<JobBinding, Fault> {
    let (field, text) =
        (|key| entry("metadata.annotations", key), |key| annotations.get(key).map(String::as_str));
    let preferred =
        text(names::PREFERRED_TOPOLOGY).unwrap_or_default().split(',').map(str::trim).collect();
    let spec = BindingSpec {
        queue: queue.to_owned(),
        min_member: min_member(annotations, width)?,
        topology: super::queueing::topology(
            (&field(names::REQUIRED_TOPOLOGY), text(names::REQUIRED_TOPOLOGY)),
            (&field(names::PREFERRED_TOPOLOGY), preferred),
        )?,
        replace_within: duration_annotation(annotations, names::REPLACE_WITHIN)?,
        strategy: strategy_of_job(annotations)?,
        ..BindingSpec::default()
    };
    super::queueing::check_sole_layout(&field(names::STRATEGY), &spec)?;
    let name = format!("queuebinding-{}", job.name);
    let job_ref = json!({"apiVersion": "batch/v1", "kind": "Job", "namespace": job.namespace, "name": job.name});
    let mut manifest = json!({
        "apiVersion": names::API_VERSION,
        "kind": "QueueBinding",
        "metadata": {"name": name, "namespace": job.namespace, "ownerReferences": owner(job)},
        "spec": {"queue": queue, "minMember": spec.min_member, "jobRef": job_ref},
    });
    if !spec.topology.is_empty() {
        manifest["spec"]["topology"] = json!(spec.topology);
    }
    if let Some(strategy) = spec.strategy {
        manifest["spec"]["strategy"] = json!(strategy);
    }
    if let Some(within) = text(names::REPLACE_WITHIN) {
        manifest["spec"]["replaceWithin"] = within.into();
    }
    Ok(JobBinding { name, spec, manifest: raw(&manifest) })
}

fn template_as_pod(
    key: &ObjectKey,
    job: &Value,
    annotations: &Labels,
    binding: Option<&JobBinding>,
) -> Result<Value, Fault> {
    let template = &job["spec"]["template"];
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"], "spec": template["spec"]});
    let metadata = &mut pod["metadata"];
    metadata["name"] = key.name.as_str().into();
    metadata["namespace"] = key.namespace.as_str().into();
    metadata["ownerReferences"] = owner(key);
    super::drop_server_fields(metadata);
    for label in ["job-name", "batch.kubernetes.io/job-name"] {
        metadata["labels"][label] = key.name.as_str().into();
    }
    if let Some(binding) = binding {
        let labels = &mut metadata["labels"];
        labels[names::QUEUE_LABEL] = binding.spec.queue.as_str().into();
        if names::BINDING_LABELS.iter().all(|label| labels.get(label).is_none_or(|name| name == ""))
        {
            labels[names::BINDING_LABEL] = binding.name.as_str().into();
        }
    }
    if let Some(value) = job["metadata"]["labels"].get(names::PREEMPTIBLE_LABEL)
        && metadata["labels"].get(names::PREEMPTIBLE_LABEL).is_none()
    {
        metadata["labels"][names::PREEMPTIBLE_LABEL] = value.clone();
    }
    for (key, value) in annotations {
        let is_time = [names::DURATION, names::SUBMIT_AT, names::RUNS_FOR].contains(&key.as_str());
        let is_inherited = (is_time && duration_annotation(annotations, key)?.is_some())
            || key == names::CPU_BIND
            || key.starts_with(names::PLUGIN_PREFIX);
        if is_inherited && metadata["annotations"].get(key).is_none() {
            metadata["annotations"][key] = value.as_str().into();
        }
    }
    Ok(pod)
}
