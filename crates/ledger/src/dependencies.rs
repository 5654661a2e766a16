//! Who waits for whom.
//!
//! The transaction that ends a job marks the rows of those that wait for it, and a later one tells
//! them. No end is then missed, even if the job is deleted at once, and no exit locks other pods.

use berth_lifecycle::command::EndedDependency;

use berth_lifecycle::Command;
use berth_lifecycle::pod::{JobUid, WorkloadId};
use berth_model::HashMap;
use berth_model::job::{JobProgress, JobSpec};
use berth_model::pod::{Outcome, PodUid};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Step;
use crate::json::from_json;
use crate::sql::{ROWS_AT_ONCE, column};
use crate::transaction::CatalogLock;
use crate::{Ledger, Result, Transaction, arrays};

pub struct NewDependency<'a> {
    pub dependent: WorkloadId,
    pub name: &'a str,
    /// The UID of the pod, Job or array of that name, or of one member of that gang.
    pub target: Uuid,
    pub awaits_start: bool,
}

impl Transaction {
    /// Locks the targets, so that each either has ended by now or will find these rows when it does.
    pub async fn add_dependencies(&mut self, new: &[NewDependency<'_>]) -> Result<()> {
        let mut targets = column(new, |dependency| dependency.target);
        targets.sort_unstable();
        targets.dedup();
        let outcomes = lock_targets(self.connection(), &targets).await?;
        for new in new.chunks(ROWS_AT_ONCE) {
            let outcome = |dependency: &NewDependency| outcomes.get(&dependency.target).copied();
            sqlx::query!(
                "INSERT INTO dependencies (dependent, is_job, name, target, has_ended, outcome, awaits_start)
                 SELECT * FROM unnest($1::uuid[], $2::bool[], $3::text[], $4::uuid[], $5::bool[], $6::text[], $7::bool[])
                 ON CONFLICT DO NOTHING",
                &column(new, |dependency| dependency.dependent.uid()),
                &column(new, |dependency| matches!(dependency.dependent, WorkloadId::Job(_))),
                &column(new, |dependency| dependency.name) as &[&str],
                &column(new, |dependency| dependency.target),
                &column(new, |dependency| outcome(dependency) != Some(None)),
                &column(new, |dependency| outcome(dependency).flatten().map(Outcome::phase)) as &[Option<&str>],
                &column(new, |dependency| dependency.awaits_start),
            )
            .execute(self.connection())
            .await
            .step("recording dependencies")?;
        }
        Ok(())
    }
}

/// The outcome of each target that still exists.
async fn lock_targets(
    connection: &mut PgConnection,
    targets: &[Uuid],
) -> Result<HashMap<Uuid, Option<Outcome>>> {
    let pods = sqlx::query!(
        "SELECT uid, outcome FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR SHARE",
        targets
    );
    let pods = pods.fetch_all(&mut *connection).await.step("locking awaited pods")?;
    let mut outcomes: HashMap<_, _> = pods
        .into_iter()
        .map(|pod| (pod.uid, pod.outcome.as_deref().and_then(Outcome::of_phase)))
        .collect();
    let jobs = sqlx::query!(
        r#"SELECT uid AS "uid!", spec AS "spec!", progress::text AS "progress!" FROM jobs JOIN objects USING (uid)
           WHERE uid = ANY ($1) ORDER BY uid FOR SHARE OF jobs"#,
        targets,
    );
    for job in jobs.fetch_all(&mut *connection).await.step("locking awaited jobs")? {
        let (spec, progress): (JobSpec, JobProgress) =
            (from_json(&job.spec)?, from_json(&job.progress)?);
        outcomes.insert(job.uid, progress.final_outcome(&spec));
    }
    outcomes.extend(arrays::lock_as_targets(connection, targets).await?);
    Ok(outcomes)
}

impl Ledger {
    /// Tells a bounded number of dependents that a job has ended or started.
    pub(crate) async fn end_due_dependencies(&self) -> Result<()> {
        let started = sqlx::query!(
            "UPDATE dependencies SET has_ended = true WHERE awaits_start AND NOT has_ended AND target IN (TABLE started_targets)",
        );
        started.execute(&self.pool).await.step("ending dependencies on starts")?;
        let mut tx = self.begin(CatalogLock::Shared).await?;
        let rows = sqlx::query!(
            r#"WITH due AS (
                   DELETE FROM dependencies WHERE (dependent, name) IN (SELECT * FROM due_dependencies LIMIT $1) RETURNING *
               )
               SELECT dependent AS "dependent!", is_job AS "is_job!", name AS "name!",
                      EXISTS (SELECT FROM arrays WHERE uid = dependent) AS "is_array!",
                      CASE WHEN bool_or(outcome = 'Failed') THEN 'Failed' WHEN every(outcome IS NOT NULL) THEN 'Succeeded' END AS outcome
               FROM due GROUP BY 1, 2, 3 ORDER BY 1, 3"#,
            ROWS_AT_ONCE as i64,
        );
        let rows = rows.fetch_all(tx.connection()).await.step("finding ended dependencies")?;
        let (tasks, rows): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.is_array);
        let ended = rows.into_iter().map(|row| EndedDependency {
            dependent: if row.is_job {
                WorkloadId::Job(JobUid(row.dependent))
            } else {
                WorkloadId::Pod(PodUid(row.dependent))
            },
            name: row.name,
            outcome: row.outcome.as_deref().and_then(Outcome::of_phase),
        });
        tx.run(Command::EndDependencies(ended.collect())).await?;
        let has_succeeded = |outcome: &Option<String>| outcome.as_deref() == Some("Succeeded");
        tx.count_ended_tasks(&column(&tasks, |task| {
            (task.dependent, has_succeeded(&task.outcome))
        }))
        .await?;
        tx.commit().await
    }
}
