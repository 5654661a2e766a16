//! Pods in an apply: new ones, repeats, and edits of their labels and annotations.

use berth_model::access::Caller;
use berth_model::error::FieldError;
use berth_model::object::{Object, Spec};
use berth_model::pod::{Lane, PodDraft};
use berth_model::request::Change;
use berth_model::shape::Shape;
use serde_json::Value;
use uuid::Uuid;

use super::{Publisher, names_of};
use crate::Result;
use crate::books::column;
use crate::claims::placed_among;
use crate::error::{Step, from_json, to_json};
use crate::objects::ByName;
use crate::pods::{NewPod, duration_ms};

#[derive(sqlx::FromRow)]
struct StoredPod {
    namespace: String,
    name: String,
    uid: Uuid,
    manifest: String,
    patch: Option<String>,
    queue: String,
    binding: Option<String>,
    shape: String,
    duration_ms: Option<i64>,
    priority: i32,
    job: Option<Uuid>,
    is_mirrored: bool,
    submitted_by: Option<String>,
}

struct Edit<'a> {
    object: &'a Object,
    draft: &'a PodDraft,
    uid: Uuid,
    lane: Lane,
    /// It changes how the pod is scheduled, which is too late once it has been.
    reschedules: bool,
}

impl<'c> Publisher<'c> {
    /// Gives the new pods, each with its position in the call.
    pub(super) async fn submit_pods<'a>(
        &mut self,
        objects: &'a [Object],
    ) -> Result<Vec<(usize, NewPod<'a>)>>
    where
        'c: 'a,
    {
        let origin = self.origin;
        let pods = objects.iter().filter_map(|object| match &object.spec {
            Spec::Pod(draft) => Some((object, draft)),
            _ => None,
        });
        let pods: Vec<(&Object, &PodDraft)> = pods.collect();
        let stored = self.stored_pods(&names_of(pods.iter().map(|(object, _)| *object))).await?;

        let (mut new_pods, mut edits) = (Vec::new(), Vec::new());
        for (object, draft) in pods {
            let (namespace, name, manifest) =
                (&object.key.namespace, &object.key.name, object.manifest.get());
            match stored.get(namespace, name) {
                Some(stored) if stored.manifest == manifest && stored.job.is_none() => {}
                Some(stored) => {
                    let edit = edit_of(object, draft, stored, &origin.caller)?;
                    if edit.reschedules {
                        self.check_kept_priority(object, draft, stored.priority)?;
                    }
                    edits.push(edit);
                }
                None => {
                    let priority = self.admit_priority(object, draft)?;
                    self.record(object.index, &object.key, Change::Created);
                    new_pods.push((
                        object.index,
                        NewPod {
                            namespace,
                            name: name.clone(),
                            manifest,
                            draft,
                            priority,
                            job: None,
                            submitted_by: Some(&origin.caller.name),
                            trace: origin.trace_of(object.index),
                            identity: None,
                            mirror_digest: None,
                        },
                    ));
                }
            }
        }
        self.edit(&edits).await?;
        Ok(new_pods)
    }

    async fn stored_pods(&mut self, names: &[(&str, &str)]) -> Result<ByName<StoredPod>> {
        // LIMIT keeps this a lookup for each name, however stale the table's statistics are.
        let rows: Vec<StoredPod> = sqlx::query_as(
            "SELECT p.* FROM unnest($1::text[], $2::text[]) AS wanted (namespace, name), LATERAL (
                 SELECT namespace, name, uid, manifest, patch, queue, binding, shape, duration_ms, priority, job, submitted_by, mirror_digest IS NOT NULL AS is_mirrored FROM pods
                 WHERE namespace = wanted.namespace AND name = wanted.name LIMIT 1
             ) AS p",
        )
        .bind(column(names, |(namespace, _)| *namespace))
        .bind(column(names, |(_, name)| *name))
        .fetch_all(&mut *self.write.connection)
        .await
        .step("looking for pods of the same name")?;
        Ok(ByName::new(rows, |row| (&row.namespace, &row.name)))
    }

    async fn edit(&mut self, edits: &[Edit<'_>]) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        let uids = column(edits, |edit| edit.uid);
        let finished: Vec<(Uuid, bool)> = sqlx::query_as(
            "UPDATE pods SET manifest = new.manifest, labels = new.labels, lane = new.lane, queue = new.queue,
                             binding = new.binding, shape = new.shape, duration_ms = new.duration_ms
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::uuid[], $5::text[], $6::text[], $7::text[], $8::bigint[])
               AS new (uid, manifest, labels, lane, queue, binding, shape, duration_ms)
             WHERE pods.uid = new.uid RETURNING pods.uid, outcome IS NOT NULL",
        )
        .bind(&uids)
        .bind(column(edits, |edit| edit.object.manifest.get()))
        .bind(column(edits, |edit| to_json(&edit.draft.labels)))
        .bind(column(edits, |edit| edit.lane.id.0))
        .bind(column(edits, |edit| edit.lane.queue.as_str()))
        .bind(column(edits, |edit| edit.lane.binding.as_deref()))
        .bind(column(edits, |edit| to_json(&edit.lane.shape)))
        .bind(column(edits, |edit| duration_ms(edit.draft)))
        .fetch_all(&mut *self.write.connection)
        .await
        .step("editing pods")?;
        let mut started: berth_model::HashSet<Uuid> =
            placed_among(self.write.connection, &uids).await?.into_iter().collect();
        started.extend(
            finished.into_iter().filter(|(_, has_finished)| *has_finished).map(|(uid, _)| uid),
        );

        for edit in edits {
            if edit.reschedules && started.contains(&edit.uid) {
                let cause = "changes the queue, binding, duration or preemptibility of a pod that has been placed; delete the pod first";
                return Err(edit.object.pod_error(FieldError::new("metadata", cause)).into());
            }
            self.record(edit.object.index, &edit.object.key, Change::Configured);
        }
        self.write
            .restate_presence(&column(edits, |edit| (edit.uid, &*edit.lane.shape.attributes)))
            .await?;
        self.write.entry.pods.extend(uids);
        self.write.entry.touched.pod_labels = true;
        Ok(())
    }
}

fn edit_of<'a>(
    object: &'a Object,
    draft: &'a PodDraft,
    stored: &StoredPod,
    caller: &Caller,
) -> Result<Edit<'a>> {
    let refuse = |field: String, cause| Err(object.pod_error(FieldError::new(field, cause)).into());
    if stored.is_mirrored {
        return Err(object.pod_error(crate::mirror::belongs_to_kubernetes()).into());
    }
    if stored.job.is_some() {
        return refuse("metadata.name".into(), "is taken by a pod of a Job");
    }
    // Its annotations say which folder it starts in, and it runs as its submitter.
    if !caller.is_administrator() && stored.submitted_by.as_ref() != Some(&caller.name) {
        let cause = "is taken by a pod that another token submitted, and only that may change it";
        return Err(object.pod_error(FieldError::forbidden("metadata.name", cause)).into());
    }
    if let Some(field) =
        berth_manifest::first_spec_difference(&stored.manifest, object.manifest.get())
    {
        return refuse(
            field,
            "differs from what was submitted before, and a pod's spec cannot change; delete the pod first",
        );
    }
    // Rules run once, so the pod keeps the patch that it was created with.
    let mut effective: Value = from_json(object.manifest.get())?;
    let patch: json_patch::Patch = from_json(stored.patch.as_deref().unwrap_or("[]"))?;
    json_patch::patch(&mut effective, &patch).expect("a rule's patch only adds fields to the spec");
    let before: Shape = from_json(&stored.shape)?;
    let mut shape = berth_manifest::reshape(&effective, &draft.shape)
        .map_err(|fault| object.pod_error(fault))?;
    shape.set_runs_as(before.constraints.runs_as.clone());
    let reschedules = shape != before
        || (draft.queue(), draft.binding()) != (&stored.queue, stored.binding.as_deref())
        || duration_ms(draft) != stored.duration_ms;
    let lane = Lane::new(&object.key.namespace, draft.queue(), draft.binding(), shape.into());
    Ok(Edit { object, draft, uid: stored.uid, lane, reschedules })
}
