//! Loads the gangs and Jobs that pods belong to.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_lifecycle::MemberCounts;
use berth_lifecycle::job::JobRow;
use berth_lifecycle::pod::{JobUid, PodTemplate};
use berth_model::job::JobSpec;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;

use super::Loader;
use crate::Result;
use crate::error::Step;
use crate::json::from_json;
use crate::sql::column;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobPods {
    All,
    Unfinished,
    /// Unfinished, and not being stopped so that they fail.
    NotFailing,
}

impl Loader<'_> {
    /// Locks `pods`, the unfinished members of the gangs that would go with them, and `others`,
    /// all in one order.
    pub async fn lock_with_gangs(
        &mut self,
        pods: &[PodUid],
        mut others: Vec<PodUid>,
    ) -> Result<()> {
        if pods.is_empty() {
            return self.lock_pods(others).await;
        }
        let members = sqlx::query_scalar!(
            "SELECT uid FROM pods WHERE outcome IS NULL AND (namespace, binding) IN (
                 SELECT b.namespace, b.name FROM pods p JOIN claims c ON c.pod = p.uid
                 JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
                 WHERE p.uid = ANY ($1) AND c.state = 'placed' AND (b.spec::jsonb->>'min_member')::int > 1
             )",
            &column(pods, |uid| uid.0),
        );
        let members = members.fetch_all(&mut *self.connection).await.step("finding gangs")?;
        others.extend(members.into_iter().map(PodUid));
        others.extend(pods);
        self.lock_pods(others).await?;
        self.read_bindings_of_pods().await
    }

    pub async fn read_bindings_of_pods(&mut self) -> Result<()> {
        let gangs = self.loaded.state.pods().filter_map(|pod| pod.gang.as_deref().cloned());
        self.read_bindings(gangs.collect()).await
    }

    pub async fn unfinished_members(
        &mut self,
        gangs: &BTreeSet<BindingKey>,
    ) -> Result<Vec<PodUid>> {
        if gangs.is_empty() {
            return Ok(Vec::new());
        }
        let gangs = Vec::from_iter(gangs);
        let members = sqlx::query_scalar!(
            "SELECT uid FROM unnest($1::text[], $2::text[]) AS gang (namespace, name)
             JOIN pods p ON p.namespace = gang.namespace AND p.binding = gang.name WHERE outcome IS NULL",
            &column(&gangs, |gang| gang.namespace.as_str()) as &[&str],
            &column(&gangs, |gang| gang.name.as_str()) as &[&str],
        );
        let members =
            members.fetch_all(&mut *self.connection).await.step("finding gangs' members")?;
        Ok(members.into_iter().map(PodUid).collect())
    }

    /// Counts the members that are not loaded, and locks none.
    pub async fn count_other_members(&mut self, gangs: &BTreeSet<BindingKey>) -> Result<()> {
        if gangs.is_empty() {
            return Ok(());
        }
        let gangs = Vec::from_iter(gangs);
        let loaded = gangs.iter().flat_map(|gang| self.loaded.state.gang_members(gang));
        let loaded = Vec::from_iter(loaded.map(|uid| uid.0));
        let rows = sqlx::query!(
            r#"SELECT gang.namespace AS "namespace!", gang.name AS "name!", placed AS "placed!", succeeded AS "succeeded!"
               FROM unnest($1::text[], $2::text[]) AS gang (namespace, name), LATERAL (
                   SELECT count(*) FILTER (WHERE c.state = 'placed') AS placed, count(*) FILTER (WHERE outcome = 'Succeeded') AS succeeded
                   FROM pods p LEFT JOIN claims c ON c.pod = p.uid
                   WHERE p.namespace = gang.namespace AND p.binding = gang.name AND p.uid <> ALL ($3)
               ) AS counted"#,
            &column(&gangs, |gang| gang.namespace.as_str()) as &[&str],
            &column(&gangs, |gang| gang.name.as_str()) as &[&str],
            &loaded,
        );
        for row in rows.fetch_all(&mut *self.connection).await.step("counting gangs' members")? {
            let counts =
                MemberCounts { placed: row.placed as usize, succeeded: row.succeeded as usize };
            self.loaded
                .state
                .other_members
                .insert(BindingKey::new(&row.namespace, &row.name), counts);
        }
        Ok(())
    }

    pub async fn pods_of_jobs(&mut self, jobs: &[JobUid], which: JobPods) -> Result<Vec<PodUid>> {
        let pods = sqlx::query_scalar!(
            "SELECT uid FROM pods WHERE job = ANY ($1) AND ($2 OR outcome IS NULL) AND ($3 OR failure IS NULL)",
            &column(jobs, |job| job.0),
            which == JobPods::All,
            which != JobPods::NotFailing,
        );
        let pods = pods.fetch_all(&mut *self.connection).await.step("finding jobs' pods")?;
        Ok(pods.into_iter().map(PodUid).collect())
    }

    pub async fn lock_pods_of_jobs(&mut self, jobs: &[JobUid], which: JobPods) -> Result<()> {
        let pods = self.pods_of_jobs(jobs, which).await?;
        self.lock_pods(pods).await
    }

    pub async fn lock_jobs(&mut self, jobs: &[JobUid]) -> Result<()> {
        let rows = sqlx::query!(
            r#"SELECT uid AS "uid!", namespace AS "namespace!", name AS "name!", priority AS "priority!", spec AS "spec!",
                      progress::text AS "progress!", submitted_by, trace, template IS NOT NULL AS "has_template!"
               FROM jobs JOIN objects USING (uid) WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE"#,
            &column(jobs, |job| job.0),
        );
        for row in rows.fetch_all(&mut *self.connection).await.step("locking jobs")? {
            let uid = JobUid(row.uid);
            if row.has_template {
                self.loaded.jobs_with_template.insert(uid);
            }
            let spec: Arc<JobSpec> = from_json(&row.spec)?;
            let manifest = spec.pod_manifest.get();
            let mut template = PodTemplate::new(&row.namespace, &spec.pod, row.priority, manifest);
            template.source.submitted_by = row.submitted_by;
            let job = JobRow {
                uid,
                name: row.name,
                spec,
                template: Arc::new(template),
                trace: row.trace,
                progress: from_json(&row.progress)?,
            };
            self.loaded.state.jobs.insert(uid, job);
        }
        Ok(())
    }
}
