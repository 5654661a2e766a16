//! Counts, for `berth status` and for metrics.

use crate::error::Step;
use crate::{Ledger, Result};

#[derive(Clone, Debug)]
pub struct Summary {
    pub waiting: i64,
    pub running: i64,
    pub finished: i64,
    pub nodes: i64,
    pub queues: i64,
    pub gpus: i64,
    pub allocated_gpu_milli: i64,
    /// The queue-binding whose lease is current.
    pub leader: Option<String>,
    /// Whether a kube-bridge has ever run.
    pub has_bridge: bool,
    /// The kube-bridge whose lease is current.
    pub bridge: Option<String>,
    /// The problems that kube-bridge reports.
    pub bridge_notes: Vec<String>,
}

/// The pods of one queue that wait for one reason.
pub struct Backlog {
    /// Empty if the queue does not exist, so that made-up names cannot add metric labels.
    pub queue: String,
    pub reason: String,
    pub pods: i64,
    pub longest_wait_seconds: f64,
}

impl Ledger {
    /// Reads only counters, so the cost does not grow with the number of pods or nodes.
    pub async fn summary(&self) -> Result<Summary> {
        let row = sqlx::query!(
            r#"SELECT t.*, q.*, b.*, (SELECT holder FROM leadership WHERE expires_at > now()) AS leader,
                      (SELECT count(*) FROM objects WHERE kind = 'Queue') AS "queues!"
               FROM (SELECT sum(pending)::bigint AS "pending!", sum(finished)::bigint AS "finished!",
                            sum(nodes)::bigint AS "nodes!", sum(gpus)::bigint AS "gpus!" FROM tallies) AS t,
                    (SELECT coalesce(sum((used->>'pods')::bigint), 0)::bigint AS "running!",
                            coalesce(sum((used->>'nvidia.com/gpu')::bigint) / 1000, 0)::bigint AS "allocated_gpu_milli!"
                     FROM queue_books) AS q,
                    (SELECT epoch > 0 AS "has_bridge!", CASE WHEN expires_at > now() THEN holder END AS bridge,
                            notes AS "bridge_notes!" FROM bridge) AS b"#,
        )
        .fetch_one(&self.pool)
        .await
        .step("reading the status")?;
        Ok(Summary {
            waiting: row.pending,
            running: row.running,
            finished: row.finished,
            nodes: row.nodes,
            queues: row.queues,
            gpus: row.gpus,
            allocated_gpu_milli: row.allocated_gpu_milli,
            leader: row.leader,
            has_bridge: row.has_bridge,
            bridge: row.bridge,
            bridge_notes: row.bridge_notes,
        })
    }

    pub async fn backlogs(&self) -> Result<Vec<Backlog>> {
        sqlx::query_as!(
            Backlog,
            r#"SELECT coalesce(q.name, '') AS "queue!", coalesce(cause, 'Queued') AS "reason!", sum(pods)::bigint AS "pods!",
                      extract(epoch FROM now() - min(oldest))::float8 AS "longest_wait_seconds!"
               FROM (SELECT lane, namespace, queue, binding, count(*) AS pods, min(created_at) AS oldest FROM pods
                     WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid) GROUP BY 1, 2, 3, 4) AS l
               LEFT JOIN waits USING (lane)
               LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = l.namespace AND b.name = l.binding
               LEFT JOIN objects q ON q.kind = 'Queue' AND q.namespace = '' AND q.name = coalesce(b.queue, l.queue)
               GROUP BY 1, 2"#,
        )
        .fetch_all(&self.pool)
        .await
        .step("counting waiting pods")
    }
}
