//! Which agents are heard from, and what becomes of a node that is not.

use std::time::Duration;

use berth_model::allocation::EvictionCause;
use berth_model::node_info::Lease;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::books::column;
use crate::error::Step;
use crate::write::{References, Write};
use crate::{Ledger, Result};

/// With this many nodes silent and none ready, the fault is more likely on this side.
const ALL_SILENT_MIN: i64 = 3;
const CHANGED_AT_ONCE: i64 = 200;

#[derive(Clone, Copy)]
pub struct Leases {
    pub silent_after: Duration,
    pub lost_after: Duration,
}

impl Ledger {
    /// `heard` are nodes with their agents' processes. Each call also shows that agents can be heard,
    /// and a gap between calls is an outage, which counts against nobody. Gives whether any node changed.
    pub async fn renew_leases(&self, heard: &[(String, Uuid)], leases: Leases) -> Result<bool> {
        let listened = sqlx::query(
            "WITH renewed AS (
                 UPDATE agents SET heard_at = now() WHERE node = ANY (ARRAY(
                     SELECT node FROM agents JOIN unnest($1::text[], $2::uuid[]) AS heard (node, process) USING (node, process)
                     FOR UPDATE OF agents SKIP LOCKED
                 ))
             ), counted AS (
                 SELECT count(*) AS known, count(*) FILTER (WHERE state = 'ready') AS ready,
                        count(*) FILTER (WHERE state = 'silent') AS silent FROM agents
             )
             UPDATE listening SET at = now(), since = CASE
                 WHEN at < now() - make_interval(secs => $3) OR (ready = 0 AND silent >= $4) THEN now() ELSE since END
             FROM counted WHERE known > 0",
        )
        .bind(column(heard, |(node, _)| node.as_str()))
        .bind(column(heard, |(_, process)| *process))
        .bind(leases.silent_after.as_secs_f64() / 3.0)
        .bind(ALL_SILENT_MIN)
        .execute(&self.pool)
        .await
        .step("renewing leases")?;
        if listened.rows_affected() == 0 {
            return Ok(false);
        }
        let seen = due(&self.pool, heard, leases).await?;
        if seen.is_empty() {
            return Ok(false);
        }

        let mut tx = self.pool.begin().await.step("beginning to change leases")?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        let mut agents = write.lock_agents(&column(&seen, |(node, _)| node.as_str())).await?;
        for (node, state) in due(&mut *write.connection, heard, leases).await? {
            let (Some(agent), Some(spec)) = (agents.get_mut(&node), write.spec_of(&node).await?)
            else {
                continue;
            };
            agent.lease = Lease::named(&state);
            let store = sqlx::query("UPDATE agents SET state = $2 WHERE node = $1")
                .bind(&node)
                .bind(&state);
            store.execute(&mut *write.connection).await.step("changing a lease")?;
            write.restate_with_agent(spec, agent).await?;
            if agent.lease == Lease::Lost {
                write.give_up_on(&node, leases).await?;
            }
            tracing::info!(node, "the node is {state}");
        }
        write.finish().await?;
        tx.commit().await.step("committing leases")?;
        Ok(true)
    }
}

/// The nodes whose state should change, each with its next. A lost one is due while it has pods.
async fn due(
    database: impl PgExecutor<'_>,
    heard: &[(String, Uuid)],
    leases: Leases,
) -> Result<Vec<(String, String)>> {
    sqlx::query_as(
        "SELECT node, next FROM (
             SELECT a.node, CASE
                 WHEN state <> 'ready' AND (a.node, process) IN (SELECT * FROM unnest($1::text[], $2::uuid[])) THEN 'ready'
                 WHEN state = 'ready' AND silence > make_interval(secs => $3) THEN 'silent'
                 WHEN state = 'silent' AND silence > make_interval(secs => $4) THEN 'lost'
                 WHEN state = 'lost' AND EXISTS (
                     SELECT FROM claims c JOIN node_books n ON n.id = c.node WHERE has_agent AND n.name = a.node
                     AND NOT EXISTS (SELECT FROM pods WHERE uid = pod AND mirror_digest IS NOT NULL)
                 ) THEN 'lost' END AS next
             FROM agents a, listening, LATERAL (SELECT at - greatest(heard_at, since) AS silence) AS counted
         ) AS judged WHERE next IS NOT NULL ORDER BY node LIMIT $5",
    )
    .bind(column(heard, |(node, _)| node.as_str()))
    .bind(column(heard, |(_, process)| *process))
    .bind(leases.silent_after.as_secs_f64())
    .bind(leases.lost_after.as_secs_f64())
    .bind(CHANGED_AT_ONCE)
    .fetch_all(database)
    .await
    .step("judging leases")
}

impl Write<'_> {
    /// A kubelet's pods do not need the agent to go on running.
    async fn give_up_on(&mut self, node: &str, leases: Leases) -> Result<()> {
        let pods = sqlx::query_scalar(
            "SELECT pod FROM claims JOIN node_books n ON n.id = node WHERE has_agent AND name = $1
             AND NOT EXISTS (SELECT FROM pods WHERE uid = pod AND mirror_digest IS NOT NULL)",
        );
        let pods: Vec<Uuid> =
            pods.bind(node).fetch_all(&mut *self.connection).await.step("finding a node's pods")?;
        let silence = berth_model::time::format_span(leases.lost_after.as_secs_f64());
        let message = format!("node {node} has been silent for {silence}");
        self.evict_with_gangs(&pods, EvictionCause::NodeLost, &message).await?;
        self.requeue(&pods).await
    }
}
