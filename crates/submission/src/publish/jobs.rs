//! Jobs in an apply, with their bindings.

use std::sync::Arc;

use berth_ledger::{Error, ObjectRow, Result};
use berth_lifecycle::Command;
use berth_lifecycle::command::Workload;
use berth_lifecycle::job::JobRow;
use berth_lifecycle::pod::JobUid;
use berth_model::error::FieldError;
use berth_model::job::{ImpliedBinding, JobProgress, JobSpec};
use berth_model::object::{Kind, Object, Spec};
use berth_model::queue::BindingKey;
use berth_model::request::Change;
use serde_json::Value;
use uuid::Uuid;

use super::publisher::{Publisher, name_of};
use crate::to_json;

impl Publisher<'_> {
    /// Gives the new Jobs, each with its position in the request.
    pub async fn submit_jobs(&mut self, objects: &[Object]) -> Result<Vec<(usize, Workload)>> {
        let mut jobs = Vec::new();
        for object in objects {
            if let Spec::Job(spec) = &object.spec {
                jobs.push((object, &**spec));
            }
        }
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        let names = Vec::from_iter(jobs.iter().map(|(object, _)| name_of(&object.key)));
        let stored = self.tx.objects(Kind::Job, &names).await?;

        let mut rows = Vec::new();
        let mut new_jobs = Vec::new();
        let mut edited = Vec::new();
        let mut new_uids = Vec::new();
        let mut bindings = Vec::new();
        for (object, spec) in jobs {
            let (namespace, name) = name_of(&object.key);
            let row = match stored.get(namespace, name) {
                Some(row) if row.manifest == object.manifest.get() => continue,
                Some(row) => {
                    let spec = Arc::new(self.edit_job(object, spec, row).await?);
                    edited.push((JobUid(row.uid), spec.clone()));
                    let manifest = object.manifest.get().to_owned();
                    ObjectRow { manifest, spec: to_json(&spec), ..row.clone() }
                }
                None => {
                    let (row, job) = self.new_job(object, spec)?;
                    new_uids.push(row.uid);
                    new_jobs.push((object.index, Workload::Job(Box::new(job))));
                    row
                }
            };
            if let Some(binding) = &spec.binding {
                let checked = self.catalog.check_job_binding(&binding.spec);
                checked.map_err(|error| error.in_object(object.index, &object.key))?;
                bindings.push((row.uid, namespace, binding));
            }
            rows.push(row);
        }
        // This locks pods, so it comes before the Jobs' objects are written.
        if !edited.is_empty() {
            self.tx.run(Command::UpdateJobs(edited)).await?;
        }
        self.tx.store_objects(Kind::Job, &rows).await?;
        // If a racing request created one of these Jobs first, the object kept that one's UID.
        if self.tx.count_objects(&new_uids).await? != new_uids.len() {
            return Err(Error::Raced);
        }
        self.bind_jobs(bindings).await?;
        Ok(new_jobs)
    }

    fn new_job(&mut self, object: &Object, spec: &JobSpec) -> Result<(ObjectRow, JobRow)> {
        let (namespace, name) = name_of(&object.key);
        let template = self.admit(object, &spec.pod, spec.pod_manifest.get())?;
        let mut row = ObjectRow::new(namespace, name, object.manifest.get(), to_json(spec));
        row.priority = Some(template.priority);
        let job = JobRow {
            uid: JobUid(row.uid),
            name: name.to_owned(),
            spec: Arc::new(spec.clone()),
            template,
            trace: self.origin.trace_of(object),
            progress: JobProgress::default(),
        };
        Ok((row, job))
    }

    /// The Job's pods are still made from the template as it was first submitted, after the rules of then.
    async fn edit_job(
        &mut self,
        object: &Object,
        new: &JobSpec,
        row: &ObjectRow,
    ) -> Result<JobSpec> {
        let submitter = self.tx.submitter_of_job(row.uid).await?;
        self.check_submitter(object, submitter.as_deref())?;
        let old: JobSpec = serde_json::from_str(&row.spec)?;
        let queue_of =
            |job: &JobSpec| job.binding.as_ref().map(|binding| binding.spec.queue.clone());
        if queue_of(&old) != queue_of(new) {
            self.check_move(object).await?;
            self.check_kept_priority(object, &new.pod, row.priority.unwrap_or_default())?;
        }
        if let Some(field) = changed_immutable_field(&old, new)? {
            let cause = "differs from what was submitted before; of a Job's pods only parallelism, suspend and activeDeadlineSeconds can change";
            return Err(FieldError::new(field, cause).in_object(object.index, &object.key).into());
        }
        self.record(object.index, &object.key, Change::Configured);
        Ok(JobSpec { pod: old.pod, outcome: old.outcome, ..new.clone() })
    }

    /// A binding of that name that someone applied is left as it is.
    async fn bind_jobs(&mut self, bindings: Vec<(Uuid, &str, &ImpliedBinding)>) -> Result<()> {
        let names =
            bindings.iter().map(|(_, namespace, binding)| (*namespace, binding.name.as_str()));
        let stored = self.tx.objects(Kind::QueueBinding, &Vec::from_iter(names)).await?;
        let mut rows = Vec::new();
        for (job, namespace, ImpliedBinding { name, spec, manifest }) in bindings {
            if stored.get(namespace, name).is_none_or(|row| row.owner == Some(job)) {
                let row = ObjectRow::new(namespace, name, manifest.get(), to_json(spec));
                rows.push(ObjectRow { queue: Some(spec.queue.clone()), owner: Some(job), ..row });
                self.tx.touched().bindings.insert(BindingKey::new(namespace, name));
            }
        }
        self.tx.store_objects(Kind::QueueBinding, &rows).await
    }
}

fn changed_immutable_field(old: &JobSpec, new: &JobSpec) -> Result<Option<String>> {
    let old_pod = old.pod_manifest.get();
    let new_pod = new.pod_manifest.get();
    if let Some(field) = berth_manifest::first_spec_difference(old_pod, new_pod) {
        return Ok(Some(format!("spec.template.{field}")));
    }
    let metadata = |pod| serde_json::from_str::<Value>(pod).map(|mut pod| pod["metadata"].take());
    let field = if old.pod.queue() != new.pod.queue() {
        "metadata.labels[berth.dev/queue]"
    } else if metadata(old_pod)? != metadata(new_pod)? {
        "spec.template.metadata"
    } else if old.gates != new.gates || old.indexes != new.indexes {
        "metadata.annotations"
    } else if old.completions != new.completions {
        "spec.completions"
    } else {
        return Ok(None);
    };
    Ok(Some(field.to_owned()))
}
