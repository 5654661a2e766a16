//! Agents' heartbeats. They are stored for all nodes at once, and lock only the agents that are due.

use std::time::Duration;

use berth_lifecycle::agent::{HeartbeatWindow, LeaseCounts};
use berth_model::node_info::Lease;
use berth_model::time::Timestamp;
use uuid::Uuid;

use crate::error::Step;
use crate::sql::{column, timestamp};
use crate::{Ledger, Result};

/// How things stood when a batch of heartbeats came.
pub struct HeartbeatSummary {
    pub now: Timestamp,
    pub window: HeartbeatWindow,
    pub counts: LeaseCounts,
}

pub struct AgentLease {
    pub node: String,
    pub instance_id: Option<Uuid>,
    pub lease: Lease,
    pub last_heartbeat: Timestamp,
    /// Only looked up for a node that is lost. A kubelet's pods do not count.
    pub has_pods: bool,
}

impl Ledger {
    pub async fn has_agent(&self, node: &str) -> Result<bool> {
        let found = sqlx::query_scalar!("SELECT node FROM agents WHERE node = $1", node);
        Ok(found.fetch_optional(&self.pool).await.step("looking for an agent")?.is_some())
    }

    /// Each heartbeat is a node with its agent's instance id. `None` if no node has an agent.
    pub async fn record_heartbeats(
        &self,
        heartbeats: &[(String, Uuid)],
    ) -> Result<Option<HeartbeatSummary>> {
        let row = sqlx::query!(
            r#"WITH renewed AS (
                   UPDATE agents SET heard_at = now() WHERE node = ANY (ARRAY(
                       SELECT node FROM agents JOIN unnest($1::text[], $2::uuid[]) AS heartbeat (node, process) USING (node, process)
                       FOR UPDATE OF agents SKIP LOCKED
                   ))
               ), counted AS (
                   SELECT count(*) AS known, count(*) FILTER (WHERE state = 'ready') AS ready,
                          count(*) FILTER (WHERE state = 'silent') AS silent FROM agents
               )
               SELECT epoch_millis(now()) AS "now!", epoch_millis(since) AS "opened_at!", epoch_millis(at) AS "last_batch_at!",
                      ready AS "ready!", silent AS "silent!"
               FROM listening, counted WHERE known > 0"#,
            &column(heartbeats, |(node, _)| node.as_str()) as &[&str],
            &column(heartbeats, |(_, instance_id)| *instance_id),
        );
        let row = row.fetch_optional(&self.pool).await.step("renewing leases")?;
        Ok(row.map(|row| HeartbeatSummary {
            now: timestamp(row.now),
            window: HeartbeatWindow {
                opened_at: timestamp(row.opened_at),
                last_batch_at: timestamp(row.last_batch_at),
            },
            counts: LeaseCounts { ready: row.ready as usize, silent: row.silent as usize },
        }))
    }

    /// Stores what became of the window `before`. Another replica may have opened a later one meanwhile.
    pub async fn store_heartbeat_window(
        &self,
        before: HeartbeatWindow,
        after: HeartbeatWindow,
    ) -> Result<()> {
        let store = sqlx::query!(
            "UPDATE listening SET at = from_epoch_millis($1), since = CASE WHEN $2 THEN from_epoch_millis($3) ELSE since END",
            after.last_batch_at.as_millis() as i64,
            after.opened_at != before.opened_at,
            after.opened_at.as_millis() as i64,
        );
        store.execute(&self.pool).await.map(drop).step("storing the heartbeat window")
    }

    /// The agents that are not ready, or have sent no heartbeat for `silence`, in order of node.
    pub async fn leases_to_check(&self, silence: Duration) -> Result<Vec<AgentLease>> {
        let rows = sqlx::query!(
            r#"SELECT node, process, state, epoch_millis(heard_at) AS "last_heartbeat!", state = 'lost' AND EXISTS (
                   SELECT FROM claims c JOIN node_books n ON n.id = c.node WHERE has_agent AND n.name = a.node
                   AND NOT EXISTS (SELECT FROM pods WHERE uid = pod AND mirror_digest IS NOT NULL)
               ) AS "has_pods!"
               FROM agents a WHERE state <> 'ready' OR heard_at < now() - make_interval(secs => $1) ORDER BY node"#,
            silence.as_secs_f64(),
        );
        let rows = rows.fetch_all(&self.pool).await.step("reading leases")?;
        let leases = rows.into_iter().map(|row| AgentLease {
            node: row.node,
            instance_id: row.process,
            lease: Lease::named(&row.state),
            last_heartbeat: timestamp(row.last_heartbeat),
            has_pods: row.has_pods,
        });
        Ok(leases.collect())
    }
}
