//! What the leader reads to judge which runs are idle.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use berth_model::allocation::Allocation;

use berth_model::node_info::{NodeMetrics, RunActivity};
use berth_model::pod::PodUid;
use berth_model::run::RunId;

use crate::error::Step;
use crate::json::from_json;
use crate::sql::{column, duration};
use crate::{Ledger, Result, allocations};

pub struct WatchedRun {
    pub run: RunId,
    pub node: String,
    pub allocation: Arc<Allocation>,
    pub has_run_for: Duration,
    /// Without an agent or a kubelet, its cards are pretend ones.
    pub has_executor: bool,
    /// Its gang needs several members.
    pub is_in_gang: bool,
}

impl Ledger {
    /// The runs whose cards are quiet by their agents' latest reports, each with the node that says so.
    pub async fn quiet_runs(&self) -> Result<Vec<(String, RunActivity)>> {
        let rows = sqlx::query!(
            r#"SELECT node, usage AS "metrics!" FROM agents WHERE state = 'ready' AND strpos(usage, '"quietTimes"') > 0"#
        );
        let mut runs = Vec::new();
        for row in rows.fetch_all(&self.pool).await.step("reading how busy runs are")? {
            let activity = from_json::<NodeMetrics>(&row.metrics)?.activity;
            runs.extend(activity.into_iter().map(|run| (row.node.clone(), run)));
        }
        Ok(runs)
    }

    /// The runs of `pods`, those that are marked as idle or have `berth.dev/idle-after`, and the rest of their gangs.
    pub async fn watched_runs(&self, pods: &[PodUid]) -> Result<Vec<WatchedRun>> {
        let mut tx = self.begin_reading().await?;
        let rows = sqlx::query!(
            r#"WITH chosen AS (
                   SELECT pod FROM claims WHERE strpos(terms, '"idle') > 0 UNION SELECT unnest($1::uuid[])
               ), members AS (
                   SELECT m.uid AS pod FROM (
                       SELECT DISTINCT namespace, binding FROM pods WHERE uid = ANY (ARRAY(TABLE chosen))
                   ) AS gang
                   JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = gang.namespace AND b.name = gang.binding
                   JOIN pods m ON m.namespace = gang.namespace AND m.binding = gang.binding
                   WHERE (b.spec::jsonb->>'min_member')::int > 1
               )
               SELECT pod, attempt, has_agent, n.name AS node, pod IN (TABLE members) AS "is_in_gang!",
                      greatest(epoch_millis(now()) - epoch_millis(placed_at), 0) AS "has_run_for!"
               FROM claims c JOIN node_books n ON n.id = c.node
               WHERE pod = ANY (ARRAY(TABLE chosen UNION TABLE members)) AND state = 'placed'"#,
            &column(pods, |uid| uid.0),
        );
        let rows = rows.fetch_all(&mut *tx).await.step("finding quiet runs")?;
        let allocations = allocations::read(&mut tx, Some(&column(&rows, |row| row.pod))).await?;
        tx.commit().await.step("ending a read")?;

        let mut by_pod: HashMap<_, _> = allocations.into_iter().map(|it| (it.pod, it)).collect();
        let runs = rows.into_iter().filter_map(|row| {
            Some(WatchedRun {
                run: RunId { pod: PodUid(row.pod), attempt: row.attempt },
                node: row.node,
                allocation: by_pod.remove(&PodUid(row.pod))?,
                has_run_for: duration(row.has_run_for),
                has_executor: row.has_agent,
                is_in_gang: row.is_in_gang,
            })
        });
        Ok(runs.collect())
    }

    /// The GPUs of each queue whose pods are marked as idle.
    pub async fn idle_gpus(&self) -> Result<Vec<(String, f64)>> {
        let rows = sqlx::query!(
            r#"SELECT queue, sum(gpu_micros)::float8 / 1e6::float8 AS "gpus!" FROM claims
               WHERE strpos(terms, '"idle') > 0 AND lenient_jsonb(terms) ? 'idle' GROUP BY queue"#
        );
        let rows = rows.fetch_all(&self.pool).await.step("counting idle GPUs")?;
        Ok(rows.into_iter().map(|row| (row.queue, row.gpus)).collect())
    }
}
