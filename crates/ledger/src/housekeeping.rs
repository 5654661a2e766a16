//! What happens with time: pods reach their duration, grace periods end, and Jobs try again.

use std::time::Duration;

use berth_model::pod::Outcome;
use uuid::Uuid;

use crate::claims::ROWS_AT_ONCE;
use crate::error::Step;
use crate::pods::End;
use crate::write::{References, Write};
use crate::{Ledger, Result};

const JOBS_AT_ONCE: i64 = 100;

impl Ledger {
    /// How long until a pod reaches its duration or the end of its grace, or a Job its retry or
    /// its deadline, by the database's clock.
    pub async fn next_completion(&self) -> Result<Option<Duration>> {
        let next = sqlx::query_scalar(
            "SELECT extract(epoch FROM least((SELECT min(ends_at) FROM claims WHERE ends_at IS NOT NULL AND NOT has_agent),
                                             (SELECT min(leaves_at) FROM claims WHERE leaves_at IS NOT NULL AND NOT has_agent),
                                             (SELECT min(retry_at) FROM jobs WHERE retry_at IS NOT NULL)) - now())::float8",
        );
        let seconds: Option<f64> =
            next.fetch_one(&self.pool).await.step("looking for pods that end")?;
        Ok(seconds.map(|seconds| Duration::from_secs_f64(seconds.max(0.0))))
    }

    /// Lets pods that have reached their duration succeed, and requeues those whose grace is over,
    /// a bounded number at a time.
    pub async fn complete_due_pods(&self) -> Result<()> {
        let due = sqlx::query_as(
            "(SELECT pod, true FROM claims WHERE ends_at <= now() AND NOT has_agent ORDER BY ends_at LIMIT $1) UNION ALL
             (SELECT pod, false FROM claims WHERE leaves_at <= now() AND ends_at IS NULL AND NOT has_agent ORDER BY leaves_at LIMIT $1)",
        );
        let due: Vec<(Uuid, bool)> = due
            .bind(ROWS_AT_ONCE as i64)
            .fetch_all(&self.pool)
            .await
            .step("finding pods that end")?;
        let those = |succeeds| {
            due.iter().filter(move |due| due.1 == succeeds).map(|(pod, _)| *pod).collect()
        };
        self.end(those(true), End::Finish(Outcome::Succeeded), those(false)).await?;
        self.retry_due_jobs().await
    }

    async fn retry_due_jobs(&self) -> Result<()> {
        let due = sqlx::query_scalar(
            "SELECT uid FROM jobs WHERE retry_at <= now() ORDER BY retry_at LIMIT $1",
        );
        let due: Vec<Uuid> =
            due.bind(JOBS_AT_ONCE).fetch_all(&self.pool).await.step("finding jobs to retry")?;
        if due.is_empty() {
            return Ok(());
        }
        let mut tx = self.pool.begin().await.step("beginning to retry jobs")?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.jobs_to_advance.extend(due.into_iter().map(|job| (job, Vec::new())));
        write.finish().await?;
        tx.commit().await.step("committing jobs' retries")
    }

    pub(crate) async fn end(&self, pods: Vec<Uuid>, end: End, evicted: Vec<Uuid>) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to end pods")?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.end_pods(pods, end).await?;
        if !evicted.is_empty() {
            write.requeue_due_pods(&evicted).await?;
        }
        write.finish().await?;
        tx.commit().await.step("committing ended pods")
    }
}
