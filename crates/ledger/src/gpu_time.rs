//! GPU time, summed over current and ended allocations, and the budgets that limit it.

use std::time::Duration;

use berth_lifecycle::journal::JournalEntry;
use berth_model::queue::{Budget, QueueSpec};
use berth_model::records::{UsageRecord, WasteRecord};
use berth_model::time::Timestamp;
use sqlx::PgExecutor;

use crate::error::Step;
use crate::json::from_json;
use crate::sql::timestamp;
use crate::{Ledger, Result, journal};

/// A queue that has a budget, or is still marked as over one.
pub struct BudgetedQueue {
    pub name: String,
    pub budget: Option<Budget>,
    pub is_over_budget: bool,
    pub now: Timestamp,
    /// The number of GPUs in the cluster.
    pub gpus: i64,
}

/// What GPU time is summed by, beside queue, namespace and model.
#[derive(Clone, Default)]
pub struct UsageDetail {
    pub by_user: bool,
    /// Pods with CPU and no GPU count too.
    pub with_cpu: bool,
    /// The key of a label.
    pub by_label: Option<String>,
}

/// With `subtree`, counts only that queue and its descendants.
async fn read(
    database: impl PgExecutor<'_>,
    since: Timestamp,
    until: Option<Timestamp>,
    namespaces: Option<&[String]>,
    subtree: Option<&str>,
    detail: &UsageDetail,
) -> Result<Vec<UsageRecord>> {
    sqlx::query_as!(
        UsageRecord,
        r#"WITH RECURSIVE period AS (
               SELECT from_epoch_millis($1) AS since, least(from_epoch_millis($2), now()) AS until
           ), subtree (name) AS (
               SELECT $4::text COLLATE "C" UNION SELECT q.name FROM queue_books q JOIN subtree s ON q.parent = s.name
           ), runs AS (
               SELECT queue COLLATE "C", namespace COLLATE "C", model, gpu_micros, placed_at, ended_at, lost_ms, gpu_busy, submitted_by, labels,
                      CASE WHEN $7 THEN (resources->>'cpu')::float8 END AS cpu_millis
               FROM claim_history
               WHERE ended_at > from_epoch_millis($1)
               UNION ALL SELECT c.queue, p.namespace, model, gpu_micros, placed_at, now(), NULL, gpu_busy, p.submitted_by, p.labels,
                                CASE WHEN $7 THEN (c.resources->>'cpu')::float8 END
               FROM claims c JOIN pods p ON p.uid = c.pod
               UNION ALL SELECT queue, namespace, model, gpu_micros, placed_at, resized_at, NULL, NULL, submitted_by, labels,
                                CASE WHEN $7 THEN cpu_millis::float8 END
               FROM size_corrections
               WHERE resized_at > from_epoch_millis($1)
           )
           SELECT queue AS "queue!", namespace AS "namespace!", model AS "model!",
                  CASE WHEN $5 THEN coalesce(submitted_by, '') END AS "user",
                  CASE WHEN $6::text IS NOT NULL THEN coalesce(labels::jsonb->>$6, '') END AS label,
                  sum(gpu_micros * date_part('epoch', least(ended_at, until) - greatest(placed_at, since))) / 3.6e9::float8
                    AS "gpu_hours!",
                  coalesce(sum(gpu_micros::float8 * lost_ms) FILTER (WHERE ended_at <= until), 0) / 3.6e12::float8
                    AS "lost_gpu_hours!",
                  coalesce(sum(gpu_micros * date_part('epoch', least(ended_at, until) - greatest(placed_at, since)))
                      FILTER (WHERE gpu_busy IS NOT NULL), 0) / 3.6e9::float8 AS "measured_gpu_hours!",
                  coalesce(sum(gpu_micros * gpu_busy * date_part('epoch', least(ended_at, until) - greatest(placed_at, since))), 0)
                      / 3.6e11::float8 AS "used_gpu_hours!",
                  CASE WHEN $7 THEN coalesce(sum(cpu_millis * date_part('epoch', least(ended_at, until) - greatest(placed_at, since))), 0) / 3.6e6::float8 END
                    AS cpu_hours
           FROM runs, period
           WHERE (gpu_micros <> 0 OR cpu_millis <> 0) AND least(ended_at, until) > greatest(placed_at, since)
             AND ($3::text[] IS NULL OR namespace = ANY ($3)) AND ($4 IS NULL OR queue IN (SELECT name FROM subtree))
           GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3, 4, 5"#,
        since.as_millis() as i64,
        until.map(|until| until.as_millis() as i64),
        namespaces,
        subtree, detail.by_user, detail.by_label, detail.with_cpu,
    )
    .fetch_all(database)
    .await
    .step("summing GPU time")
}

pub async fn gpu_hours_since(
    database: impl PgExecutor<'_>,
    queue: &str,
    since: Timestamp,
) -> Result<f64> {
    let records = read(database, since, None, None, Some(queue), &UsageDetail::default()).await?;
    // `sum` of no floats is -0.0, which would be shown with its sign.
    Ok(records.iter().fold(0.0, |sum, record| sum + record.gpu_hours))
}

impl Ledger {
    pub async fn gpu_time(
        &self,
        since: Timestamp,
        until: Timestamp,
        namespaces: Option<&[String]>,
        detail: &UsageDetail,
    ) -> Result<Vec<UsageRecord>> {
        read(&self.pool, since, Some(until), namespaces, None, detail).await
    }

    /// The runs whose measured cards did nothing for the most GPU-hours of a period, largest first.
    pub async fn largest_waste(
        &self,
        since: Timestamp,
        until: Timestamp,
        namespaces: Option<&[String]>,
        limit: i64,
    ) -> Result<Vec<WasteRecord>> {
        sqlx::query_as!(
            WasteRecord,
            r#"WITH runs AS (
                   SELECT pod, namespace COLLATE "C", queue COLLATE "C", submitted_by, gpu_micros, gpu_busy, placed_at, ended_at
                   FROM claim_history WHERE ended_at > from_epoch_millis($1) AND gpu_busy < 100
                   UNION ALL
                   SELECT pod, namespace, c.queue, p.submitted_by, gpu_micros, gpu_busy, placed_at, now()
                   FROM claims c JOIN pods p ON p.uid = c.pod WHERE gpu_busy < 100
               ), largest AS (
                   SELECT * FROM runs, LATERAL (
                       SELECT gpu_micros / 3.6e9::float8 * date_part('epoch',
                           least(ended_at, from_epoch_millis($2)) - greatest(placed_at, from_epoch_millis($1))) AS gpu_hours
                   ) AS in_period
                   WHERE gpu_hours > 0 AND ($3::text[] IS NULL OR namespace = ANY ($3))
                   ORDER BY gpu_hours * (100 - gpu_busy) DESC LIMIT $4
               )
               SELECT namespace AS "namespace!", (SELECT name FROM pods WHERE uid = pod) AS pod, queue AS "queue!",
                      coalesce(submitted_by, '') AS "user!", gpu_hours AS "gpu_hours!",
                      gpu_hours * gpu_busy / 100 AS "used_gpu_hours!"
               FROM largest ORDER BY gpu_hours * (100 - gpu_busy) DESC"#,
            since.as_millis() as i64,
            until.as_millis() as i64,
            namespaces,
            limit,
        )
        .fetch_all(&self.pool).await.step("finding unused GPU time")
    }

    /// Includes the queue's descendants.
    pub async fn gpu_hours_since(&self, queue: &str, since: Timestamp) -> Result<f64> {
        gpu_hours_since(&self.pool, queue, since).await
    }

    /// The GPU-hours lost to evictions in the last `span`, for each queue that lost any.
    pub async fn lost_gpu_hours(&self, span: Duration) -> Result<Vec<(String, f64)>> {
        let rows = sqlx::query!(
            r#"SELECT queue, sum(gpu_micros::float8 * lost_ms) / 3.6e12::float8 AS "gpu_hours!" FROM claim_history
               WHERE lost_ms IS NOT NULL AND ended_at > now() - make_interval(secs => $1) GROUP BY queue"#,
            span.as_secs_f64(),
        )
        .fetch_all(&self.pool)
        .await
        .step("summing lost GPU time")?;
        Ok(rows.into_iter().map(|row| (row.queue, row.gpu_hours)).collect())
    }

    pub async fn budgeted_queues(&self) -> Result<Vec<BudgetedQueue>> {
        let rows = sqlx::query!(
            r#"SELECT name AS "name!", spec, over_budget, epoch_millis(now()) AS "now!",
                      (SELECT sum(gpus)::bigint FROM tallies) AS "gpus!"
               FROM (SELECT name FROM objects WHERE kind = 'Queue' AND strpos(spec, '"budget":{') > 0
                     UNION SELECT name FROM queue_books WHERE over_budget) AS budgeted,
               LATERAL (SELECT spec FROM objects WHERE kind = 'Queue' AND namespace = '' AND name = budgeted.name LIMIT 1) AS o,
               LATERAL (SELECT over_budget FROM queue_books WHERE name = budgeted.name LIMIT 1) AS b"#,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading budgets")?;
        rows.into_iter()
            .map(|row| {
                Ok(BudgetedQueue {
                    name: row.name,
                    budget: from_json::<QueueSpec>(&row.spec)?.budget,
                    is_over_budget: row.over_budget,
                    now: timestamp(row.now),
                    gpus: row.gpus,
                })
            })
            .collect()
    }

    pub async fn set_over_budget(&self, queue: &str, is_over: bool) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to mark a budget")?;
        sqlx::query!("UPDATE queue_books SET over_budget = $2 WHERE name = $1", queue, is_over)
            .execute(&mut *tx)
            .await
            .step("marking a budget")?;
        let mut entry = JournalEntry::default();
        entry.touched.queues.insert(queue.to_owned());
        journal::write(&mut tx, &entry).await?;
        tx.commit().await.step("committing a budget's mark")
    }
}
