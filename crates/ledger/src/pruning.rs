//! Deletes rows that are past their retention, and rows that nothing refers to.

use std::time::{Duration, Instant};

use berth_lifecycle::Command;
use berth_model::job::{JobProgress, JobSpec};
use berth_model::names;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_settings::Retention;
use sqlx::Postgres;
use sqlx::postgres::PgArguments;
use sqlx::query::Query;

use crate::error::Step;
use crate::json::from_json;
use crate::sql::{ROWS_AT_ONCE, column};
use crate::transaction::CatalogLock;
use crate::{Ledger, Result, journal};

/// Longer than any client keeps retrying a request, or takes to send one.
const REQUEST_RETENTION: Duration = Duration::from_secs(3600);
/// Every service applies each deletion, and new pods wait behind that work, so batches are small.
const PODS_AT_ONCE: usize = 500;

/// Rows that expire by age alone.
#[derive(Clone, Copy)]
enum Expiring {
    JournalEntries,
    StagedParts,
    Responses,
    AuditEvents,
    EndedAllocationsWithoutGpus,
    EndedAllocations,
    SizeCorrections,
}

impl Expiring {
    /// Deletes up to [`ROWS_AT_ONCE`] rows.
    fn delete_older_than(self, age: Duration) -> Query<'static, Postgres, PgArguments> {
        let seconds = age.as_secs_f64();
        let limit = ROWS_AT_ONCE as i64;
        match self {
            Self::JournalEntries => sqlx::query!(
                "DELETE FROM journal WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM journal WHERE at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::StagedParts => sqlx::query!(
                "DELETE FROM staged WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM staged WHERE at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::Responses => sqlx::query!(
                "DELETE FROM calls WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM calls WHERE at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::AuditEvents => sqlx::query!(
                "DELETE FROM changes WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM changes WHERE at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::EndedAllocationsWithoutGpus => sqlx::query!(
                "DELETE FROM claim_history WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM claim_history WHERE gpu_micros = 0 AND ended_at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::EndedAllocations => sqlx::query!(
                "DELETE FROM claim_history WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM claim_history WHERE ended_at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
            Self::SizeCorrections => sqlx::query!(
                "DELETE FROM size_corrections WHERE ctid = ANY (ARRAY(
                     SELECT ctid FROM size_corrections WHERE resized_at < now() - make_interval(secs => $1) LIMIT $2
                 ))",
                seconds,
                limit,
            ),
        }
    }
}

impl Ledger {
    /// Works in batches, so that no backlog makes a long transaction. The busiest table goes first.
    pub async fn prune(&self, retention: Retention) -> Result<()> {
        let gpu_time_retention = retention.history.max(retention.usage_history);
        for (rows, age) in [
            (Expiring::JournalEntries, journal::RETENTION),
            (Expiring::StagedParts, REQUEST_RETENTION),
            (Expiring::Responses, REQUEST_RETENTION),
            (Expiring::AuditEvents, retention.change_history),
            (Expiring::EndedAllocationsWithoutGpus, retention.history),
            (Expiring::EndedAllocations, gpu_time_retention),
            (Expiring::SizeCorrections, gpu_time_retention),
        ] {
            self.prune_expired(rows, age).await?;
        }
        self.prune_pods(retention.history).await?;
        self.prune_jobs(retention.history).await?;
        self.prune_bindings().await?;
        self.prune_advance_reservations(retention.history).await?;
        self.prune_arrays().await?;
        self.prune_attachments().await?;
        self.prune_queue_usage().await?;
        self.prune_orphans().await
    }

    async fn prune_expired(&self, rows: Expiring, age: Duration) -> Result<()> {
        loop {
            let deleted = rows.delete_older_than(age).execute(&self.pool).await.step("pruning")?;
            if deleted.rows_affected() < ROWS_AT_ONCE as u64 {
                return Ok(());
            }
        }
    }

    async fn prune_pods(&self, retention: Duration) -> Result<()> {
        loop {
            let began = Instant::now();
            // A member that has succeeded counts towards its gang's minimum while the gang runs.
            let expired = sqlx::query_scalar!(
                "SELECT uid FROM pods p WHERE finished_at < now() - make_interval(secs => $1)
                 AND (job IS NOT NULL OR outcome <> 'Succeeded' OR NOT EXISTS (
                     SELECT FROM pods WHERE namespace = p.namespace AND binding = p.binding AND outcome IS NULL
                 )) LIMIT $2",
                retention.as_secs_f64(),
                PODS_AT_ONCE as i64,
            )
            .fetch_all(&self.pool)
            .await
            .step("finding old pods")?;
            let is_last = expired.len() < PODS_AT_ONCE;
            if !expired.is_empty() {
                let mut tx = self.begin(CatalogLock::Shared).await?;
                tx.run(Command::Delete(expired.into_iter().map(PodUid).collect())).await?;
                tx.commit().await?;
            }
            if is_last {
                return Ok(());
            }
            // Leaves half of the time to placement.
            tokio::time::sleep(began.elapsed()).await;
        }
    }

    /// A finished Job is deleted after the last of its pods.
    async fn prune_jobs(&self, retention: Duration) -> Result<()> {
        let without_pods = sqlx::query!(
            r#"SELECT uid, spec, progress::text AS "progress!" FROM jobs JOIN objects o USING (uid)
               WHERE created_at < now() - make_interval(secs => $1) AND NOT EXISTS (SELECT FROM pods WHERE job = o.uid)
               ORDER BY (lenient_jsonb(spec)->>'suspended')::bool LIMIT $2"#,
            retention.as_secs_f64(),
            ROWS_AT_ONCE as i64,
        )
        .fetch_all(&self.pool)
        .await
        .step("finding old jobs")?;
        let mut finished = Vec::new();
        for job in without_pods {
            let spec: JobSpec = from_json(&job.spec)?;
            let progress: JobProgress = from_json(&job.progress)?;
            if progress.outcome(&spec).is_some() {
                finished.push(job.uid);
            }
        }
        if !finished.is_empty() {
            let mut tx = self.begin(CatalogLock::Exclusive).await?;
            tx.delete_jobs(&finished).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    /// Deletes the bindings that were made to end with their pods.
    async fn prune_bindings(&self) -> Result<()> {
        let ended = || {
            sqlx::query!(
                "SELECT uid, namespace, name FROM objects o WHERE kind = 'QueueBinding' AND strpos(manifest, $1) > 0
                 AND NOT EXISTS (SELECT FROM pods WHERE namespace = o.namespace AND binding = o.name AND outcome IS NULL)",
                format!("\"{}\":\"true\"", names::ENDS_WITH_PODS),
            )
        };
        if ended().fetch_optional(&self.pool).await.step("finding ended gangs")?.is_none() {
            return Ok(());
        }
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        let bindings = ended().fetch_all(tx.connection()).await.step("finding ended gangs")?;
        tx.touched()
            .bindings
            .extend(bindings.iter().map(|row| BindingKey::new(&row.namespace, &row.name)));
        tx.delete_objects(&column(&bindings, |row| row.uid)).await?;
        tx.commit().await
    }

    /// A usage row has no queue if only prebound pods named the queue, or if the queue was deleted
    /// before its last pod had stopped.
    async fn prune_queue_usage(&self) -> Result<()> {
        let unused = sqlx::query_scalar!(
            "SELECT name FROM queue_books WHERE used = '{}' EXCEPT SELECT name FROM objects WHERE kind = 'Queue' LIMIT 1",
        )
        .fetch_optional(&self.pool)
        .await
        .step("finding unused usage rows")?;
        if unused.is_some() {
            let mut tx = self.begin(CatalogLock::Exclusive).await?;
            tx.delete_unused_queue_usage();
            tx.commit().await?;
        }
        Ok(())
    }

    async fn prune_orphans(&self) -> Result<()> {
        let deletes = [
            sqlx::query!(
                "DELETE FROM gang_losses l WHERE NOT EXISTS (
                     SELECT FROM objects WHERE kind = 'QueueBinding' AND namespace = l.namespace AND name = l.name
                 )",
            ),
            sqlx::query!("DELETE FROM job_steps WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)"),
            sqlx::query!(
                "DELETE FROM job_credentials j WHERE NOT EXISTS (SELECT FROM claims WHERE pod = j.pod)"
            ),
            sqlx::query!("DELETE FROM output WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)"),
            sqlx::query!("DELETE FROM output_overflow WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)"),
        ];
        for delete in deletes {
            delete.execute(&self.pool).await.step("pruning")?;
        }
        Ok(())
    }
}
