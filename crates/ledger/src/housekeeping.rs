//! What happens with time: pods reach their duration, and old records go.

use std::time::Duration;

use berth_model::Outcome;
use berth_runtime::Settings;
use uuid::Uuid;

use crate::claims::ROWS_AT_ONCE;
use crate::error::Step;
use crate::pods::End;
use crate::write::{References, Write};
use crate::{Ledger, Result, journal};

/// Longer than any client goes on repeating a call, or takes to send one.
const CALLS_KEPT_FOR: Duration = Duration::from_secs(3600);

impl Ledger {
    /// How long until a pod reaches its duration or the end of its grace, by the database's clock.
    pub async fn next_completion(&self) -> Result<Option<Duration>> {
        let next = sqlx::query_scalar(
            "SELECT extract(epoch FROM least((SELECT min(ends_at) FROM claims WHERE ends_at IS NOT NULL AND NOT has_agent),
                                             (SELECT min(leaves_at) FROM claims WHERE leaves_at IS NOT NULL AND NOT has_agent)) - now())::float8",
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
        self.end(those(true), End::Finish(Outcome::Succeeded), those(false)).await
    }

    /// Deletes what is older than the settings keep, and spent bookkeeping.
    pub async fn prune(&self, settings: &Settings) -> Result<()> {
        let Settings { history, change_history, usage_history, .. } = settings;
        sqlx::query(
            "WITH entries AS (DELETE FROM journal WHERE at < now() - make_interval(secs => $1)),
                  parts AS (DELETE FROM staged WHERE at < now() - make_interval(secs => $2)),
                  losses AS (DELETE FROM gang_losses l WHERE NOT EXISTS (
                      SELECT FROM objects WHERE kind = 'QueueBinding' AND namespace = l.namespace AND name = l.name
                  )),
                  printed AS (DELETE FROM output WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)),
                  deeds AS (DELETE FROM changes WHERE at < now() - make_interval(secs => $4)),
                  answers AS (DELETE FROM calls WHERE at < now() - make_interval(secs => $2))
             DELETE FROM claim_history WHERE (gpu_micros = 0 AND ended_at < now() - make_interval(secs => $3))
                                          OR ended_at < now() - make_interval(secs => greatest($3, $5))",
        )
        .bind(journal::KEPT_FOR.as_secs_f64())
        .bind(CALLS_KEPT_FOR.as_secs_f64())
        .bind(history.as_secs_f64())
        .bind(change_history.as_secs_f64())
        .bind(usage_history.as_secs_f64())
        .execute(&self.pool)
        .await
        .step("pruning")?;
        loop {
            let old = sqlx::query_scalar(
                // Members that have succeeded count toward their gang's minimum for as long as it lasts.
                "SELECT uid FROM pods p WHERE finished_at < now() - make_interval(secs => $1)
                 AND (job IS NOT NULL OR outcome <> 'Succeeded' OR NOT EXISTS (
                     SELECT FROM pods WHERE namespace = p.namespace AND binding = p.binding AND outcome IS NULL
                 )) LIMIT $2",
            );
            let old = old.bind(history.as_secs_f64()).bind(ROWS_AT_ONCE as i64);
            let old: Vec<Uuid> = old.fetch_all(&self.pool).await.step("finding old pods")?;
            if old.is_empty() {
                return Ok(());
            }
            self.end(old, End::Delete, Vec::new()).await?;
        }
    }

    async fn end(&self, pods: Vec<Uuid>, end: End, evicted: Vec<Uuid>) -> Result<()> {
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
