//! Pods in an apply: new ones, repeats, and edits of their labels and annotations.

use std::sync::Arc;

use berth_ledger::{Error, Result, StoredPod};
use berth_lifecycle::command::{PodEdit, Workload};
use berth_lifecycle::pod::PodTemplate;
use berth_lifecycle::{Command, mirrored_from_kubernetes};
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::object::{Object, Spec};
use berth_model::pod::{Assignment, Lane, PodDraft, PodUid};
use berth_model::request::Change;
use serde_json::Value;
use serde_json::value::RawValue;

use super::publisher::{Publisher, name_of};

const READ_AT_SUBMISSION: [&str; 7] = [
    names::ANY_DEPENDENCY,
    names::KEEP_WAITING,
    names::RETRIES,
    names::REQUEUE,
    names::GANG_LEADER,
    names::ARRAY_INDEX,
    names::ARRAY_THROTTLE,
];
const TIME_LIMIT: &str = "activeDeadlineSeconds";

impl Publisher<'_> {
    /// Gives the new pods, each with its position in the request.
    pub async fn submit_pods(&mut self, objects: &[Object]) -> Result<Vec<(usize, Workload)>> {
        let mut pods = Vec::new();
        for object in objects {
            if let Spec::Pod(draft) = &object.spec {
                pods.push((object, draft));
            }
        }
        let names = Vec::from_iter(pods.iter().map(|(object, _)| name_of(&object.key)));
        let stored = self.tx.pods_named(&names).await?;

        let mut new_pods = Vec::new();
        let mut edited = Vec::new();
        for (object, draft) in pods {
            let manifest = object.manifest.get();
            match stored.get(&object.key.namespace, &object.key.name) {
                Some(stored) if stored.manifest == manifest && stored.job.is_none() => {}
                Some(stored) => {
                    check_editable(object, stored)?;
                    edited.push((object, draft, PodUid(stored.uid)));
                }
                None => {
                    let pod = Workload::Pod {
                        name: object.key.name.clone(),
                        template: self.admit(object, draft, manifest)?,
                        trace: self.origin.trace_of(object),
                    };
                    new_pods.push((object.index, pod));
                }
            }
        }
        if !edited.is_empty() {
            self.edit_pods(&edited).await?;
        }
        Ok(new_pods)
    }

    async fn edit_pods(&mut self, pods: &[(&Object, &PodDraft, PodUid)]) -> Result<()> {
        let uids = Vec::from_iter(pods.iter().map(|(.., uid)| *uid));
        let templates = self.tx.lock_templates(&uids).await?;
        let mut edits = Vec::new();
        for &(object, draft, uid) in pods {
            let before = templates.get(&uid).ok_or(Error::Raced)?;
            self.check_submitter(object, before.source.submitted_by.as_deref())?;
            let template = edited_template(object, draft, before)?;
            if (&before.lane.queue, &before.lane.binding)
                != (&template.lane.queue, &template.lane.binding)
            {
                self.check_move(object).await?;
            }
            let mut refusal_if_started = None;
            if is_scheduled_differently(before, &template) {
                self.check_kept_priority(object, draft, before.priority)?;
                let cause = "changes the queue, binding, duration, time limit or preemptibility of a pod that has been placed; delete the pod first";
                refusal_if_started = Some(object.pod_error(FieldError::new("metadata", cause)));
            }
            self.record(object.index, &object.key, Change::Configured);
            edits.push(PodEdit { uid, template: Arc::new(template), refusal_if_started });
        }
        self.tx.run(Command::Edit(edits)).await.map(drop)
    }
}

fn check_editable(object: &Object, stored: &StoredPod) -> Result<()> {
    if stored.is_mirrored {
        return Err(object.pod_error(mirrored_from_kubernetes()).into());
    }
    if stored.job.is_some() {
        return Err(object
            .pod_error(FieldError::new("metadata.name", "is taken by a pod of a Job"))
            .into());
    }
    Ok(())
}

/// Rules run once, so the pod keeps the patch that it was created with.
fn edited_template(object: &Object, draft: &PodDraft, before: &PodTemplate) -> Result<PodTemplate> {
    let manifest = object.manifest.get();
    let mut effective: Value = serde_json::from_str(manifest)?;
    let mut submitted: Value = serde_json::from_str(&before.source.manifest)?;
    let mut assignment = before.source.assignment.clone();
    if submitted["spec"][TIME_LIMIT] != effective["spec"][TIME_LIMIT] {
        assignment.patch = with_default_time_of(&assignment, &draft.assignment)?;
    }
    submitted["spec"][TIME_LIMIT] = effective["spec"][TIME_LIMIT].clone();
    if let Some(field) = berth_manifest::first_spec_difference(&submitted.to_string(), manifest) {
        let cause = "differs from what was submitted before, and a pod's spec cannot change; delete the pod first";
        return Err(object.pod_error(FieldError::new(field, cause)).into());
    }
    for key in berth_manifest::GATE_ANNOTATIONS.into_iter().chain(READ_AT_SUBMISSION) {
        if effective["metadata"]["annotations"][key] != submitted["metadata"]["annotations"][key] {
            let cause = "is read when the pod is submitted, and cannot change; `berth hold` and `berth release` hold a pod";
            return Err(object
                .pod_error(FieldError::new(format!("metadata.annotations[{key}]"), cause))
                .into());
        }
    }
    if let Some(patch) = &assignment.patch {
        let patch: json_patch::Patch = serde_json::from_str(patch.get())?;
        json_patch::patch(&mut effective, &patch)
            .expect("a rule's patch only adds fields to the spec");
    }
    let mut shape = berth_manifest::reshape(&effective, &draft.shape)
        .map_err(|error| object.pod_error(error))?;
    shape.set_runs_as(before.lane.shape.constraints.runs_as.clone());
    shape.set_submitter(before.lane.shape.attributes.submitter.clone());

    let lane = Lane::new(&object.key.namespace, draft.queue(), draft.binding(), Arc::new(shape));
    let mut template =
        PodTemplate { lane: Arc::new(lane), duration: draft.duration, ..before.clone() };
    template.source.manifest = manifest.to_owned();
    template.source.labels = draft.labels.clone();
    template.source.assignment = assignment;
    Ok(template)
}

/// The patch of `old`, with the time limit that the queue gives `new` in place of its own.
fn with_default_time_of(old: &Assignment, new: &Assignment) -> Result<Option<Box<RawValue>>> {
    let operations = |assignment: &Assignment| {
        serde_json::from_str::<json_patch::Patch>(
            assignment.patch.as_ref().map_or("[]", |patch| patch.get()),
        )
    };
    let sets_time = |operation: &json_patch::PatchOperation| {
        operation.path().as_str() == format!("/spec/{TIME_LIMIT}")
    };
    let mut patch = operations(old)?;
    patch.0.retain(|operation| !sets_time(operation));
    patch.0.extend(operations(new)?.0.into_iter().filter(sets_time));
    Ok((!patch.is_empty()).then(|| serde_json::value::to_raw_value(&patch)).transpose()?)
}

fn is_scheduled_differently(before: &PodTemplate, after: &PodTemplate) -> bool {
    before.lane.shape.fit_key_ref() != after.lane.shape.fit_key_ref()
        || before.lane.queue != after.lane.queue
        || before.lane.binding != after.lane.binding
        || before.duration != after.duration
        || time_limit(before) != time_limit(after)
}

fn time_limit(pod: &PodTemplate) -> Option<i64> {
    serde_json::from_str::<Value>(&pod.source.manifest).ok()?["spec"][TIME_LIMIT].as_i64()
}
