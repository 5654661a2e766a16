//! What happens with time: pods reach their duration, and old records go.

use std::time::Duration;

use berth_model::Outcome;
use uuid::Uuid;

use crate::claims::ROWS_AT_ONCE;
use crate::error::Step;
use crate::pods::End;
use crate::write::{References, Write};
use crate::{Ledger, Result, journal};

/// Longer than any client goes on repeating a call, or takes to send one.
const CALLS_KEPT_FOR: Duration = Duration::from_secs(3600);

impl Ledger {
    /// How long until a pod reaches its duration, by the database's clock.
    pub async fn next_completion(&self) -> Result<Option<Duration>> {
        let next = sqlx::query_scalar(
            "SELECT extract(epoch FROM min(ends_at) - now())::float8 FROM claims WHERE ends_at IS NOT NULL",
        );
        let seconds: Option<f64> =
            next.fetch_one(&self.pool).await.step("looking for pods that end")?;
        Ok(seconds.map(|seconds| Duration::from_secs_f64(seconds.max(0.0))))
    }

    /// Lets pods that have reached their duration succeed, a bounded number at a time.
    pub async fn complete_due_pods(&self) -> Result<()> {
        let due = sqlx::query_scalar(
            "SELECT pod FROM claims WHERE ends_at <= now() ORDER BY ends_at LIMIT $1",
        );
        let due = due
            .bind(ROWS_AT_ONCE as i64)
            .fetch_all(&self.pool)
            .await
            .step("finding pods that end")?;
        self.end(due, End::Finish(Outcome::Succeeded)).await
    }

    /// Deletes finished pods and past claims older than `history`, the record of changes older
    /// than `change_history`, and spent bookkeeping.
    pub async fn prune(&self, history: Duration, change_history: Duration) -> Result<()> {
        sqlx::query(
            "WITH entries AS (DELETE FROM journal WHERE at < now() - make_interval(secs => $1)),
                  parts AS (DELETE FROM staged WHERE at < now() - make_interval(secs => $2)),
                  deeds AS (DELETE FROM changes WHERE at < now() - make_interval(secs => $4)),
                  answers AS (DELETE FROM calls WHERE at < now() - make_interval(secs => $2))
             DELETE FROM claim_history WHERE ended_at < now() - make_interval(secs => $3)",
        )
        .bind(journal::KEPT_FOR.as_secs_f64())
        .bind(CALLS_KEPT_FOR.as_secs_f64())
        .bind(history.as_secs_f64())
        .bind(change_history.as_secs_f64())
        .execute(&self.pool)
        .await
        .step("pruning")?;
        loop {
            let old = sqlx::query_scalar(
                "SELECT uid FROM pods WHERE finished_at < now() - make_interval(secs => $1) LIMIT $2",
            );
            let old = old.bind(history.as_secs_f64()).bind(ROWS_AT_ONCE as i64);
            let old: Vec<Uuid> = old.fetch_all(&self.pool).await.step("finding old pods")?;
            if old.is_empty() {
                return Ok(());
            }
            self.end(old, End::Delete).await?;
        }
    }

    async fn end(&self, pods: Vec<Uuid>, end: End) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to end pods")?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.end_pods(pods, end).await?;
        write.finish().await?;
        tx.commit().await.step("committing ended pods")
    }
}
