//! Keeps each Job's pods coming, in the transaction that ends the ones before.

use berth_model::{BindingKey, HashSet, JobProgress, JobSpec, Outcome, job_pod_name, limits};
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json, to_json};
use crate::pods::{End, NewPod};
use crate::write::Write;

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
}

impl<'a> Maker<'a> {
    /// Named after the Job; [`Write::name_job_pods`] completes the names.
    pub fn pods(self, indexes: Vec<u32>) -> impl Iterator<Item = NewPod<'a>> {
        indexes.into_iter().map(move |index| NewPod {
            namespace: self.namespace,
            name: self.name.to_owned(),
            manifest: self.spec.pod_manifest.get(),
            draft: &self.spec.pod,
            priority: self.priority,
            job: Some((self.uid, index)),
            submitted_by: self.submitted_by,
            trace: self.trace.filter(|_| (index as usize) < limits::PODS_TRACED),
            identity: None,
            mirror_digest: None,
        })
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
}

impl Write<'_> {
    pub async fn advance_jobs(&mut self) -> Result<()> {
        while !self.jobs_to_advance.is_empty() {
            let failed = self.count_ended_pods().await?;
            if !failed.is_empty() {
                // As on Kubernetes, a Job that has failed keeps no GPU.
                let rest = sqlx::query_scalar(
                    "SELECT uid FROM pods WHERE job = ANY ($1) AND outcome IS NULL",
                );
                let rest = rest.bind(failed).fetch_all(&mut *self.connection).await;
                self.end_pods(rest.step("finding failed jobs' pods")?, End::Delete).await?;
            }
        }
        Ok(())
    }

    /// Makes the pods that are then due, and gives the Jobs that have failed with pods left.
    async fn count_ended_pods(&mut self) -> Result<Vec<Uuid>> {
        let ended = std::mem::take(&mut self.jobs_to_advance);
        let rows: Vec<JobRow> = sqlx::query_as(
            "SELECT uid, namespace, name, priority, spec, progress::text, submitted_by, trace
             FROM jobs JOIN objects USING (uid) WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE",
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
            pods.extend(
                Maker {
                    uid: *uid,
                    namespace,
                    name,
                    spec,
                    priority: *priority,
                    submitted_by,
                    trace,
                }
                .pods(progress.start(spec)),
            );
            let has_failed = progress.outcome(spec) == Some(Outcome::Failed);
            failed.extend((has_failed && progress.active > 0).then_some(*uid));
            progresses.push((*uid, progress));
            self.entry.touched.bindings.extend(
                spec.binding.iter().map(|binding| BindingKey::new(namespace, &binding.name)),
            );
        }
        sqlx::query(
            "UPDATE jobs SET progress = new.progress::jsonb FROM unnest($1::uuid[], $2::text[]) AS new (uid, progress) WHERE jobs.uid = new.uid",
        )
        .bind(column(&progresses, |(uid, _)| *uid))
        .bind(column(&progresses, |(_, progress)| to_json(progress)))
        .execute(&mut *self.connection)
        .await
        .step("storing jobs' progress")?;
        self.name_job_pods(&mut pods).await?;
        self.insert_pods(&pods).await.map(|()| failed)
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
            "INSERT INTO jobs (uid, progress, submitted_by, trace) SELECT uid, progress::jsonb, submitted_by, trace
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[]) AS new (uid, progress, submitted_by, trace)",
        )
        .bind(column(jobs, |(job, _)| job.uid))
        .bind(column(jobs, |(_, progress)| to_json(progress)))
        .bind(column(jobs, |(job, _)| job.submitted_by))
        .bind(column(jobs, |(job, _)| job.trace))
        .execute(&mut *self.connection)
        .await
        .map(drop)
        .step("storing jobs")
    }

    /// Gives each pod of a Job a name that no other pod has, stored or among `pods`.
    pub async fn name_job_pods(&mut self, pods: &mut [NewPod<'_>]) -> Result<()> {
        let mut unnamed: Vec<(usize, u32)> =
            pods.iter().enumerate().filter_map(|(at, pod)| Some((at, pod.job?.1))).collect();
        if unnamed.is_empty() {
            return Ok(());
        }
        let others = pods.iter().filter(|pod| pod.job.is_none());
        let mut taken: HashSet<(String, String)> =
            others.map(|pod| (pod.namespace.to_owned(), pod.name.clone())).collect();
        let mut clashes = 0;
        while !unnamed.is_empty() {
            let names =
                column(&unnamed, |&(at, index)| job_pod_name(&pods[at].name, index, clashes));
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
