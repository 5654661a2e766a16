//! Jobs in an apply, with their bindings and their first pods.

use berth_model::error::FieldError;
use berth_model::job::{JobBinding, JobProgress, JobSpec};
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::BindingKey;
use berth_model::request::Change;
use serde_json::Value;
use uuid::Uuid;

use super::{Publisher, names_of};
use crate::Result;
use crate::error::{Step, from_json, to_json};
use crate::jobs::{Maker, has_large_template};
use crate::objects::ObjectRow;
use crate::pods::{End, NewPod};

impl<'c> Publisher<'c> {
    /// Gives the pods of the new Jobs, each with its Job's position in the call.
    pub(super) async fn submit_jobs<'a>(
        &mut self,
        objects: &'a [Object],
    ) -> Result<Vec<(usize, NewPod<'a>)>>
    where
        'c: 'a,
    {
        let origin = self.origin;
        let jobs = objects.iter().filter_map(|object| match &object.spec {
            Spec::Job(spec) => Some((object, &**spec)),
            _ => None,
        });
        let jobs: Vec<(&Object, &JobSpec)> = jobs.collect();
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let stored = self
            .write
            .existing(Kind::Job, &names_of(jobs.iter().map(|(object, _)| *object)))
            .await?;

        let (mut rows, mut created, mut bindings, mut pods) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (object, spec) in jobs {
            let (namespace, name, manifest) =
                (&object.key.namespace, &object.key.name, object.manifest.get());
            let row = match stored.get(namespace, name) {
                Some(row) if row.manifest == manifest => continue,
                Some(row) => self.edit_job(object, spec, row).await?,
                None => {
                    let priority = self.admit_priority(object, &spec.pod)?;
                    let row = ObjectRow {
                        priority: Some(priority),
                        ..ObjectRow::new(namespace, name, manifest, to_json(spec))
                    };
                    let mut progress = JobProgress::default();
                    let (submitted_by, trace) =
                        (Some(origin.caller.name.as_str()), origin.trace_of(object.index));
                    let job = Maker {
                        uid: row.uid,
                        namespace,
                        name,
                        spec,
                        priority,
                        submitted_by,
                        trace,
                        keeps_template: has_large_template(spec),
                    };
                    pods.extend(
                        job.start_pods(&mut progress).into_iter().map(|pod| (object.index, pod)),
                    );
                    if spec.deadline.is_some() {
                        // That starts its clock, by the database's time.
                        self.write.jobs_to_advance.entry(row.uid).or_default();
                    }
                    created.push((job, progress));
                    self.record(object.index, &object.key, Change::Created);
                    row
                }
            };
            if let Some(binding) = &spec.binding {
                self.catalog
                    .check_job_binding(&binding.spec)
                    .map_err(|fault| fault.of(object.index, &object.key))?;
                bindings.push((row.uid, namespace.as_str(), binding));
            }
            rows.push(row);
        }
        self.write.store_objects(Kind::Job, &rows).await?;
        self.write.insert_jobs(&created).await?;
        self.check_created(created.iter().map(|(job, _)| job.uid).collect()).await?;
        self.bind_jobs(bindings).await?;
        Ok(pods)
    }

    /// If a racing call created one of these Jobs first, the object kept that call's UID.
    async fn check_created(&mut self, uids: Vec<Uuid>) -> Result<()> {
        let stored =
            sqlx::query_scalar("SELECT count(*) FROM objects WHERE uid = ANY ($1)").bind(&uids);
        let stored: i64 =
            stored.fetch_one(&mut *self.write.connection).await.step("checking new jobs")?;
        if stored as usize == uids.len() { Ok(()) } else { Err(crate::Error::Raced) }
    }

    /// Its pods are made from the template as it was first submitted, after that day's rules.
    async fn edit_job(
        &mut self,
        object: &Object,
        new: &JobSpec,
        row: &ObjectRow,
    ) -> Result<ObjectRow> {
        let submitter = sqlx::query_scalar("SELECT submitted_by FROM jobs WHERE uid = $1");
        let submitter = submitter.bind(row.uid).fetch_optional(&mut *self.write.connection).await;
        let submitter: Option<String> = submitter.step("finding a job's submitter")?.flatten();
        let caller = &self.origin.caller;
        // Its pods run as its submitter.
        if !caller.is_administrator() && submitter.as_ref() != Some(&caller.name) {
            let cause =
                "is taken by a Job that another token submitted, and only that may change it";
            return Err(FieldError::forbidden("metadata.name", cause)
                .of(object.index, &object.key)
                .into());
        }
        let old: JobSpec = from_json(&row.spec)?;
        let queue_of = |job: &JobSpec| job.binding.as_ref().map(|made| made.spec.queue.clone());
        if queue_of(&old) != queue_of(new) {
            self.check_kept_priority(object, &new.pod, row.priority.unwrap_or_default())?;
        }
        if let Some(field) = fixed_field_changed(&old, new)? {
            let cause = "differs from what was submitted before; of a Job's pods only parallelism, suspend and activeDeadlineSeconds can change";
            return Err(FieldError::new(field, cause).of(object.index, &object.key).into());
        }
        if new.suspended {
            let active =
                sqlx::query_scalar("SELECT uid FROM pods WHERE job = $1 AND outcome IS NULL")
                    .bind(row.uid);
            let active =
                active.fetch_all(&mut *self.write.connection).await.step("finding a job's pods")?;
            self.write.end_pods(active, End::Delete).await?;
        }
        self.write.jobs_to_advance.entry(row.uid).or_default();
        self.record(object.index, &object.key, Change::Configured);
        let spec = JobSpec { pod: old.pod, outcome: old.outcome, ..new.clone() };
        Ok(ObjectRow {
            manifest: object.manifest.get().to_owned(),
            spec: to_json(&spec),
            ..row.clone()
        })
    }

    /// A binding of that name that someone applied is left as it is.
    async fn bind_jobs(&mut self, bindings: Vec<(Uuid, &str, &JobBinding)>) -> Result<()> {
        let names: Vec<_> = bindings
            .iter()
            .map(|(_, namespace, binding)| (*namespace, binding.name.as_str()))
            .collect();
        let stored = self.write.existing(Kind::QueueBinding, &names).await?;
        let mut rows = Vec::new();
        for (job, namespace, JobBinding { name, spec, manifest }) in bindings {
            if stored.get(namespace, name).is_none_or(|row| row.owner == Some(job)) {
                let row = ObjectRow::new(namespace, name, manifest.get(), to_json(spec));
                rows.push(ObjectRow { queue: Some(spec.queue.clone()), owner: Some(job), ..row });
                self.write.entry.touched.bindings.insert(BindingKey::new(namespace, name));
            }
        }
        self.write.store_objects(Kind::QueueBinding, &rows).await
    }
}

fn fixed_field_changed(old: &JobSpec, new: &JobSpec) -> Result<Option<String>> {
    let (old_pod, new_pod) = (old.pod_manifest.get(), new.pod_manifest.get());
    if let Some(field) = berth_manifest::first_spec_difference(old_pod, new_pod) {
        return Ok(Some(format!("spec.template.{field}")));
    }
    let same_metadata =
        from_json::<Value>(old_pod)?["metadata"] == from_json::<Value>(new_pod)?["metadata"];
    let checks = [
        (old.pod.queue() == new.pod.queue(), "metadata.labels[berth.dev/queue]"),
        (same_metadata, "spec.template.metadata"),
        (old.completions == new.completions, "spec.completions"),
    ];
    Ok(checks.into_iter().find(|(is_same, _)| !is_same).map(|(_, field)| field.to_owned()))
}
