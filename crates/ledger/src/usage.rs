//! GPU time, from the claims and their history, and the budgets that it counts against.

use std::time::Duration;

use berth_model::queue::{Budget, QueueSpec};
use berth_model::records::UsageRecord;
use berth_model::time::Timestamp;
use sqlx::PgExecutor;

use crate::error::{Step, from_json};
use crate::journal::Entry;
use crate::{Ledger, Result};

/// A queue that has a budget, or is still marked as over one.
pub struct BudgetedQueue {
    pub name: String,
    pub budget: Option<Budget>,
    pub is_over_budget: bool,
    pub now: Millis,
    /// In the cluster.
    pub gpus: i64,
}

/// With `under`, only that queue and those below it.
pub(crate) async fn read(
    database: impl PgExecutor<'_>,
    (since, until): (Millis, Option<Millis>),
    namespaces: Option<&[String]>,
    under: Option<&str>,
) -> Result<Vec<UsageRecord>> {
    let rows = sqlx::query_as(
        "WITH RECURSIVE period AS (
             SELECT to_timestamp($1 / 1000.0) AS since, least(to_timestamp($2 / 1000.0), now()) AS until
         ), subtree (name) AS (
             SELECT $4::text COLLATE \"C\" UNION SELECT q.name FROM queue_books q JOIN subtree s ON q.parent = s.name
         ), runs AS (
             SELECT queue COLLATE \"C\", namespace COLLATE \"C\", model, gpu_micros, placed_at, ended_at, lost_ms FROM claim_history
             WHERE ended_at > to_timestamp($1 / 1000.0)
             UNION ALL SELECT c.queue, p.namespace, model, gpu_micros, placed_at, now(), NULL FROM claims c JOIN pods p ON p.uid = c.pod
             UNION ALL SELECT queue, namespace, model, gpu_micros, placed_at, resized_at, NULL FROM size_corrections
             WHERE resized_at > to_timestamp($1 / 1000.0)
         )
         SELECT queue, namespace, model,
                sum(gpu_micros * date_part('epoch', least(ended_at, until) - greatest(placed_at, since))) / 3.6e9::float8,
                coalesce(sum(gpu_micros::float8 * lost_ms) FILTER (WHERE ended_at <= until), 0) / 3.6e12::float8
         FROM runs, period
         WHERE gpu_micros <> 0 AND least(ended_at, until) > greatest(placed_at, since)
           AND ($3::text[] IS NULL OR namespace = ANY ($3)) AND ($4 IS NULL OR queue IN (SELECT name FROM subtree))
         GROUP BY 1, 2, 3 ORDER BY 1, 2, 3",
    );
    let rows = rows.bind(since as i64).bind(until.map(|at| at as i64)).bind(namespaces).bind(under);
    let rows: Vec<(String, String, String, f64, f64)> =
        rows.fetch_all(database).await.step("summing GPU time")?;
    let record = |(queue, namespace, model, gpu_hours, lost_gpu_hours)| UsageRecord {
        queue,
        namespace,
        model,
        gpu_hours,
        lost_gpu_hours,
    };
    Ok(rows.into_iter().map(record).collect())
}

pub(crate) async fn gpu_hours_since(
    database: impl PgExecutor<'_>,
    queue: &str,
    since: Millis,
) -> Result<f64> {
    let records = read(database, (since, None), None, Some(queue)).await?;
    Ok(records.iter().fold(0.0, |sum, record| sum + record.gpu_hours))
}

impl Ledger {
    pub async fn usage(
        &self,
        since: Millis,
        until: Millis,
        namespaces: Option<&[String]>,
    ) -> Result<Vec<UsageRecord>> {
        read(&self.pool, (since, Some(until)), namespaces, None).await
    }

    /// Of a queue and those below it.
    pub async fn gpu_hours_since(&self, queue: &str, since: Millis) -> Result<f64> {
        gpu_hours_since(&self.pool, queue, since).await
    }

    /// For each queue that has lost any, the GPU-hours that evictions threw away in the last `span`.
    pub async fn lost_gpu_hours(&self, span: Duration) -> Result<Vec<(String, f64)>> {
        let lost = sqlx::query_as(
            "SELECT queue, sum(gpu_micros::float8 * lost_ms) / 3.6e12::float8 FROM claim_history
             WHERE lost_ms IS NOT NULL AND ended_at > now() - make_interval(secs => $1) GROUP BY queue",
        );
        lost.bind(span.as_secs_f64()).fetch_all(&self.pool).await.step("summing lost GPU time")
    }

    pub async fn budgeted_queues(&self) -> Result<Vec<BudgetedQueue>> {
        let rows = sqlx::query_as(concat!(
            "SELECT name, spec, over_budget, ",
            millis!("now()"),
            r#", (SELECT sum(gpus)::bigint FROM tallies)
             FROM (SELECT name FROM objects WHERE kind = 'Queue' AND strpos(spec, '"budget":{') > 0
                   UNION SELECT name FROM queue_books WHERE over_budget) AS budgeted,
             LATERAL (SELECT spec FROM objects WHERE kind = 'Queue' AND namespace = '' AND name = budgeted.name LIMIT 1) AS o,
             LATERAL (SELECT over_budget FROM queue_books WHERE name = budgeted.name LIMIT 1) AS b"#
        ));
        let rows: Vec<(String, String, bool, i64, i64)> =
            rows.fetch_all(&self.pool).await.step("reading budgets")?;
        let queue = |(name, spec, is_over_budget, now, gpus): (_, String, _, i64, _)| {
            let budget = from_json::<QueueSpec>(&spec)?.budget;
            Ok(BudgetedQueue { name, budget, is_over_budget, now: now as Millis, gpus })
        };
        rows.into_iter().map(queue).collect()
    }

    pub async fn set_over_budget(&self, queue: &str, is_over: bool) -> Result<()> {
        let mut tx = self.pool.begin().await.step("beginning to mark a budget")?;
        let mark = sqlx::query("UPDATE queue_books SET over_budget = $2 WHERE name = $1");
        mark.bind(queue).bind(is_over).execute(&mut *tx).await.step("marking a budget")?;
        let mut entry = Entry::default();
        entry.touched.queues.insert(queue.to_owned());
        entry.write(&mut tx).await?;
        tx.commit().await.step("committing a budget's mark")
    }
}
