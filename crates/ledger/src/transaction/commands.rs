//! Whole transactions of one command each: a commit, and what is due by the clock.

use std::time::Duration;

use berth_lifecycle::Command;
use berth_lifecycle::pod::JobUid;
use berth_model::batch::Plan;
use berth_model::object::Kind;
use berth_model::pod::PodUid;
use berth_model::time::Timestamp;
use futures_util::future::BoxFuture;

use super::load::Loaded;
use super::{CatalogLock, Transaction};
use crate::audit_log::AuditEvent;
use crate::error::{Step, within};
use crate::leadership::lock_out_other_commits;
use crate::sql::ROWS_AT_ONCE;
use crate::{Epoch, LeaderRole, Ledger, PluginLease, Result};

const COMMIT_WITHIN: Duration = Duration::from_secs(30);
const JOBS_AT_ONCE: i64 = 100;

/// A pod that a commit has placed.
pub struct Started {
    /// The position of the pod's group in the plan, and of the pod in its group.
    pub position: (usize, usize),
    pub waited_seconds: f64,
    /// The pod's traceparent and `NAMESPACE/NAME`, if it is followed in a trace.
    pub trace: Option<(String, String)>,
}

#[derive(Default)]
pub struct Committed {
    pub started: Vec<Started>,
    /// For each group, whether all of it was done. If not, none of it was.
    pub accepted: Vec<bool>,
    /// `None` if nothing was written.
    pub transaction: Option<i64>,
}

/// While this exists, no other plan commits, so what the caller checks meanwhile stays true.
pub struct ExclusiveCommit(Transaction);

impl ExclusiveCommit {
    /// As [`Ledger::commit`].
    pub fn commit(self, plan: &Plan) -> BoxFuture<'_, Result<Committed>> {
        Box::pin(within(COMMIT_WITHIN, commit_plan(self.0, plan)))
    }
}

async fn commit_plan(mut tx: Transaction, plan: &Plan) -> Result<Committed> {
    let (loaded, delta) = tx.run_on_rows(Command::Commit(plan)).await?;
    let started = started_pods(plan, &delta.accepted, loaded, tx.now());
    let transaction = tx.finish().await?;
    match transaction {
        Some(_) => tx.commit().await?,
        None => tx.rollback().await?,
    }
    Ok(Committed { started, accepted: delta.accepted, transaction })
}

impl Ledger {
    /// Checks each group again against the locked rows, and commits those that pass. After an
    /// error it is unknown whether they were committed.
    pub fn commit<'a>(&'a self, epoch: Epoch, plan: &'a Plan) -> BoxFuture<'a, Result<Committed>> {
        Box::pin(within(COMMIT_WITHIN, async move {
            let mut tx = self.begin_unlocked().await?;
            tx.check_epoch(LeaderRole::QueueBinding, epoch).await?;
            commit_plan(tx, plan).await
        }))
    }

    /// For a plan that was made outside any batch. Fails unless `epoch` and `lease` are current, and
    /// keeps them so until the commit ends.
    pub fn begin_exclusive_commit<'a>(
        &'a self,
        epoch: Epoch,
        lease: Option<&'a PluginLease>,
    ) -> BoxFuture<'a, Result<ExclusiveCommit>> {
        Box::pin(within(COMMIT_WITHIN, async move {
            let mut tx = self.begin_unlocked().await?;
            if let Some(lease) = lease {
                lease.lock(tx.connection()).await?;
            }
            tx.now = Some(lock_out_other_commits(tx.connection(), epoch).await?);
            Ok(ExclusiveCommit(tx))
        }))
    }

    /// Runs a command and its follow-ups as one transaction.
    pub async fn run(&self, command: Command<'_>) -> Result<()> {
        let mut tx = self.begin(CatalogLock::Shared).await?;
        tx.run(command).await?;
        tx.commit().await
    }

    /// How long until a pod reaches its duration or the end of its grace period or back-off, or a Job
    /// its retry or its deadline, by the database's clock. Zero if a dependency has ended.
    pub async fn next_due(&self) -> Result<Option<Duration>> {
        let seconds = sqlx::query_scalar!(
            "SELECT extract(epoch FROM least((SELECT min(ends_at) FROM claims WHERE ends_at IS NOT NULL AND NOT has_agent),
                                             (SELECT min(leaves_at) FROM claims WHERE leaves_at IS NOT NULL AND NOT has_agent),
                                             (SELECT min(retry_at) FROM jobs WHERE retry_at IS NOT NULL),
                                             (SELECT min(retry_at) FROM pods WHERE retry_at IS NOT NULL),
                                             (SELECT now() FROM due_dependencies LIMIT 1),
                                             (SELECT now() FROM started_targets LIMIT 1)) - now())::float8"
        );
        let seconds = seconds.fetch_one(&self.pool).await.step("looking for pods that end")?;
        Ok(seconds.map(|seconds| Duration::from_secs_f64(seconds.max(0.0))))
    }

    /// Does what [`Self::next_due`] waits for, a bounded amount at a time.
    pub async fn run_due(&self) -> Result<()> {
        let pods = sqlx::query_scalar!(
            r#"(SELECT pod AS "pod!" FROM claims WHERE ends_at <= now() AND NOT has_agent ORDER BY ends_at LIMIT $1) UNION ALL
               (SELECT pod FROM claims WHERE leaves_at <= now() AND ends_at IS NULL AND NOT has_agent ORDER BY leaves_at LIMIT $1)"#,
            ROWS_AT_ONCE as i64,
        );
        let pods = pods.fetch_all(&self.pool).await.step("finding pods that end")?;
        if !pods.is_empty() {
            self.run(Command::Expire(pods.into_iter().map(PodUid).collect())).await?;
        }
        let jobs = sqlx::query_scalar!(
            "SELECT uid FROM jobs WHERE retry_at <= now() ORDER BY retry_at LIMIT $1",
            JOBS_AT_ONCE,
        );
        let jobs = jobs.fetch_all(&self.pool).await.step("finding jobs to retry")?;
        if !jobs.is_empty() {
            let jobs = jobs.into_iter().map(|job| (JobUid(job), Vec::new()));
            self.run(Command::AdvanceJobs(jobs.collect())).await?;
        }
        let gated = sqlx::query!(
            r#"SELECT ARRAY(SELECT uid FROM pods WHERE retry_at <= now() ORDER BY retry_at LIMIT $1) AS "backed_off!",
                      EXISTS (TABLE due_dependencies) OR EXISTS (TABLE started_targets) AS "has_due_dependencies!""#,
            ROWS_AT_ONCE as i64,
        );
        let gated = gated.fetch_one(&self.pool).await.step("finding pods to release")?;
        if !gated.backed_off.is_empty() {
            self.run(Command::EndBackOffs(gated.backed_off.into_iter().map(PodUid).collect()))
                .await?;
        }
        if gated.has_due_dependencies {
            self.end_due_dependencies().await?;
        }
        Ok(())
    }

    /// Deletes a Job only if none of its pods has ever been placed. Gives whether it did.
    pub async fn delete_unstarted_job(
        &self,
        namespace: &str,
        name: &str,
        actor: &str,
    ) -> Result<bool> {
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        let Some(job) = tx.object(Kind::Job, namespace, name).await? else { return Ok(false) };
        if tx.run(Command::DeleteUnstartedJob(JobUid(job.uid))).await?.accepted != [true] {
            return Ok(false);
        }
        tx.delete_job_objects(&[job.uid]).await?;
        tx.log_changes(actor, &[AuditEvent::new("deleted", "Job", namespace, name)]).await?;
        tx.commit().await?;
        Ok(true)
    }
}

fn started_pods(
    plan: &Plan,
    accepted: &[bool],
    mut loaded: Loaded,
    now: Timestamp,
) -> Vec<Started> {
    let mut started = Vec::new();
    for (at, group) in plan.groups.iter().enumerate().filter(|(at, _)| accepted[*at]) {
        for (nth, (member, _)) in group.members.iter().enumerate() {
            let Some(pod) = loaded.state.pod(member.uid) else { continue };
            let trace = loaded.traces.remove(&member.uid);
            started.push(Started {
                position: (at, nth),
                waited_seconds: now.since(pod.queued_at).as_secs_f64(),
                trace: trace.map(|trace| (trace, format!("{}/{}", pod.namespace, pod.name))),
            });
        }
    }
    started
}
