//! Keeps each Job's pods coming, in the transaction that ends the ones before.

use berth_model::job::{JobProgress, JobSpec, job_pod_name};
use berth_model::object::Kind;
use berth_model::pod::Outcome;
use berth_model::queue::BindingKey;
use berth_model::time::Timestamp;
use berth_model::{HashSet, limits, names};
use uuid::Uuid;

use crate::books::column;
use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::pods::{End, JobPod, NewPod};
use crate::write::{References, Write};
use crate::{Ledger, Result, claims};

/// A larger template is stored once, with its Job, and not with each pod.
const COPIED_TEMPLATE_BYTES_MAX: usize = 2048;

pub fn has_large_template(spec: &JobSpec) -> bool {
    spec.pod_manifest.get().len() > COPIED_TEMPLATE_BYTES_MAX
}

/// A Job, as its pods need it.
#[derive(Clone, Copy)]
pub struct Maker<'a> {
    pub uid: Uuid,
    pub namespace: &'a str,
    pub name: &'a str,
    pub spec: &'a JobSpec,
    pub priority: i32,
    pub submitted_by: Option<&'a str>,
    pub trace: Option<&'a str>,
    pub keeps_template: bool,
}

impl<'a> Maker<'a> {
    /// Those that are due, named after the Job; [`Write::name_job_pods`] completes the names.
    pub fn start_pods(self, progress: &mut JobProgress) -> Vec<NewPod<'a>> {
        let indexes =
            if progress.retry_at.is_none() { progress.start(self.spec) } else { Vec::new() };
        let pod = |index| NewPod {
            namespace: self.namespace,
            name: self.name.to_owned(),
            manifest: if self.keeps_template { "" } else { self.spec.pod_manifest.get() },
            draft: &self.spec.pod,
            priority: self.priority,
            job: Some(JobPod { job: self.uid, index, failures: progress.failures_of(index) }),
            submitted_by: self.submitted_by,
            trace: self.trace.filter(|_| (index as usize) < limits::PODS_TRACED),
            identity: None,
            mirror_digest: None,
        };
        indexes.into_iter().map(pod).collect()
    }
}

#[derive(sqlx::FromRow)]
struct JobRow {
    uid: Uuid,
    namespace: String,
    name: String,
    priority: i32,
    spec: String,
    progress: String,
    submitted_by: Option<String>,
    trace: Option<String>,
    keeps_template: bool,
    now: i64,
}

impl Write<'_> {
    pub async fn advance_jobs(&mut self) -> Result<()> {
        while !self.jobs_to_advance.is_empty() {
            // As on Kubernetes, a Job that has failed keeps no GPU.
            for (job, deadline_exceeded) in self.count_ended_pods().await? {
                let rest = sqlx::query_scalar(
                    "SELECT uid FROM pods WHERE job = $1 AND outcome IS NULL AND failure IS NULL",
                );
                let rest = rest.bind(job).fetch_all(&mut *self.connection).await;
                let rest: Vec<Uuid> = rest.step("finding a failed job's pods")?;
                if deadline_exceeded {
                    let message = "its Job ran past its activeDeadlineSeconds";
                    self.fail_pods(&rest, names::DEADLINE_EXCEEDED, message).await?;
                } else {
                    self.end_pods(rest, End::Delete).await?;
                }
            }
        }
        Ok(())
    }

    /// Makes the pods that are then due, and gives the Jobs that have failed with pods left, each
    /// with whether that was by its deadline.
    async fn count_ended_pods(&mut self) -> Result<Vec<(Uuid, bool)>> {
        let ended = std::mem::take(&mut self.jobs_to_advance);
        let rows: Vec<JobRow> = sqlx::query_as(
            concat!("SELECT uid, namespace, name, priority, spec, progress::text, submitted_by, trace,
                    template IS NOT NULL AS keeps_template, ", millis!("now()"), " AS now
             FROM jobs JOIN objects USING (uid) WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE"),
        )
        .bind(ended.keys().copied().collect::<Vec<_>>())
        .fetch_all(&mut *self.connection)
        .await
        .step("locking jobs")?;
        let specs =
            rows.iter().map(|row| from_json(&row.spec)).collect::<Result<Vec<JobSpec>>>()?;

        let (mut pods, mut progresses, mut failed) = (Vec::new(), Vec::new(), Vec::new());
        for (row, spec) in rows.iter().zip(&specs) {
            let JobRow { uid, namespace, name, priority, progress, .. } = row;
            let (submitted_by, trace) = (row.submitted_by.as_deref(), row.trace.as_deref());
            let mut progress: JobProgress = from_json(progress)?;
            ended[uid].iter().for_each(|&(index, outcome)| progress.pod_ended(index, outcome));
            let has_failure =
                ended[uid].iter().any(|(_, outcome)| *outcome == Some(Outcome::Failed));
            progress.keep_time(spec, row.now as Millis);
            progress.back_off(has_failure && progress.outcome(spec).is_none(), row.now as Millis);
            let maker = Maker {
                uid: *uid,
                namespace,
                name,
                spec,
                priority: *priority,
                submitted_by,
                trace,
                keeps_template: row.keeps_template,
            };
            pods.extend(maker.start_pods(&mut progress));
            let has_failed = progress.outcome(spec) == Some(Outcome::Failed);
            failed
                .extend((has_failed && progress.active > 0).then_some((*uid, progress.deadline_exceeded)));
            let next_look = progress.retry_at.into_iter().chain(progress.deadline(spec)).min();
            progresses.push((*uid, progress, next_look));
            self.entry.touched.bindings.extend(
                spec.binding.iter().map(|binding| BindingKey::new(namespace, &binding.name)),
            );
        }
        sqlx::query(
            "UPDATE jobs SET progress = new.progress::jsonb, retry_at = to_timestamp(new.retry_at / 1000.0)
             FROM unnest($1::uuid[], $2::text[], $3::bigint[]) AS new (uid, progress, retry_at) WHERE jobs.uid = new.uid",
        )
        .bind(column(&progresses, |(uid, ..)| *uid))
        .bind(column(&progresses, |(_, progress, _)| to_json(progress)))
        .bind(column(&progresses, |(.., next_look)| next_look.map(|at| at as i64)))
        .execute(&mut *self.connection)
        .await
        .step("storing jobs' progress")?;
        self.name_job_pods(&mut pods).await?;
        self.insert_pods(&pods).await.map(|()| failed)
    }

    pub async fn delete_jobs(&mut self, jobs: &[Uuid]) -> Result<()> {
        let delete = sqlx::query("DELETE FROM objects WHERE uid = ANY ($1)").bind(jobs);
        delete.execute(&mut *self.connection).await.step("deleting jobs")?;
        self.remove_jobs(jobs).await
    }

    /// Their objects must have been deleted.
    pub async fn remove_jobs(&mut self, jobs: &[Uuid]) -> Result<()> {
        let pods = sqlx::query_scalar("SELECT uid FROM pods WHERE job = ANY ($1)").bind(jobs);
        let pods = pods.fetch_all(&mut *self.connection).await.step("finding jobs' pods")?;
        self.end_pods(pods, End::Delete).await?;
        // A binding that other pods have joined stays, for them.
        let bindings: Vec<(String, String)> = sqlx::query_as(
            "WITH progress AS (DELETE FROM jobs WHERE uid = ANY ($1))
             DELETE FROM objects o WHERE owner = ANY ($1)
             AND NOT EXISTS (SELECT FROM pods p WHERE p.namespace = o.namespace AND p.binding = o.name AND outcome IS NULL)
             RETURNING namespace, name",
        )
        .bind(jobs)
        .fetch_all(&mut *self.connection)
        .await
        .step("deleting jobs' bindings")?;
        self.entry
            .touched
            .bindings
            .extend(bindings.into_iter().map(|(namespace, name)| BindingKey { namespace, name }));
        Ok(())
    }

    pub async fn insert_jobs(&mut self, jobs: &[(Maker<'_>, JobProgress)]) -> Result<()> {
        sqlx::query(
            "INSERT INTO jobs (uid, progress, submitted_by, trace, template) SELECT uid, progress::jsonb, submitted_by, trace, template
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[]) AS new (uid, progress, submitted_by, trace, template)",
        )
        .bind(column(jobs, |(job, _)| job.uid))
        .bind(column(jobs, |(_, progress)| to_json(progress)))
        .bind(column(jobs, |(job, _)| job.submitted_by))
        .bind(column(jobs, |(job, _)| job.trace))
        .bind(column(jobs, |(job, _)| job.keeps_template.then(|| job.spec.pod_manifest.get())))
        .execute(&mut *self.connection)
        .await
        .map(drop)
        .step("storing jobs")
    }

    /// Gives each pod of a Job a name that no other pod has, stored or among `pods`.
    pub async fn name_job_pods(&mut self, pods: &mut [NewPod<'_>]) -> Result<()> {
        let mut unnamed: Vec<(usize, JobPod)> =
            pods.iter().enumerate().filter_map(|(at, pod)| Some((at, pod.job?))).collect();
        if unnamed.is_empty() {
            return Ok(());
        }
        let others = pods.iter().filter(|pod| pod.job.is_none());
        let mut taken: HashSet<(String, String)> =
            others.map(|pod| (pod.namespace.to_owned(), pod.name.clone())).collect();
        let mut clashes = 0;
        while !unnamed.is_empty() {
            let names = column(&unnamed, |&(at, pod)| {
                job_pod_name(&pods[at].name, pod.index, pod.failures + clashes)
            });
            let stored = sqlx::query_as(
                "SELECT p.namespace, p.name FROM unnest($1::text[], $2::text[]) AS wanted (namespace, name)
                 JOIN pods p ON p.namespace = wanted.namespace AND p.name = wanted.name",
            );
            let stored = stored.bind(column(&unnamed, |&(at, _)| pods[at].namespace)).bind(&names);
            taken.extend::<Vec<(String, String)>>(
                stored.fetch_all(&mut *self.connection).await.step("naming jobs' pods")?,
            );
            let mut names = names.into_iter();
            unnamed.retain(|&(at, _)| {
                let name = names.next().unwrap_or_default();
                let is_free = taken.insert((pods[at].namespace.to_owned(), name.clone()));
                if is_free {
                    pods[at].name = name;
                }
                !is_free
            });
            clashes += 1;
        }
        Ok(())
    }
}

impl Ledger {
    /// Deletes a Job only if none of its pods has ever been placed. Gives whether it did.
    pub async fn delete_unstarted_job(
        &self,
        namespace: &str,
        name: &str,
        actor: &str,
    ) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to delete a job")?;
        let mut write = Write::begin(&mut tx, References::Changes).await?;
        let stored = write.existing(Kind::Job, &[(namespace, name)]).await?;
        let Some(job) = stored.get(namespace, name).map(|row| row.uid) else { return Ok(false) };
        let pods: Vec<(Uuid, bool)> = sqlx::query_as(
            "SELECT uid, attempt > 0 OR outcome IS NOT NULL FROM pods WHERE job = $1 ORDER BY uid FOR UPDATE",
        )
        .bind(job)
        .fetch_all(&mut *write.connection)
        .await
        .step("locking a job's pods")?;
        let placed =
            claims::placed_among(write.connection, &column(&pods, |(uid, _)| *uid)).await?;
        if !placed.is_empty() || pods.iter().any(|(_, has_run)| *has_run) {
            return Ok(false);
        }
        write.delete_jobs(&[job]).await?;
        changes::record(write.connection, actor, &[Deed::new("deleted", "Job", namespace, name)])
            .await?;
        write.finish().await?;
        tx.commit().await.step("committing a job's deletion").map(|()| true)
    }
}
