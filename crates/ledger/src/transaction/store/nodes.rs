//! Writes nodes and their agents.

use berth_lifecycle::{Delta, State};

use berth_model::node_info::{NodeInfo, RunActivity};
use berth_model::time::Timestamp;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::to_json;
use crate::sql::column;

pub async fn store_agents(
    connection: &mut PgConnection,
    before: &State,
    delta: &Delta,
    now: Timestamp,
) -> Result<()> {
    let mut removed = Vec::new();
    for (node, agent) in &delta.agents {
        let Some(agent) = agent else {
            removed.push(node.clone());
            continue;
        };
        let has_new_info = before.agents.get(node).is_none_or(|old| old.info != agent.info);
        sqlx::query!(
            "INSERT INTO agents (node, machine, process, state, heard_at, facts, usage) VALUES ($1, $2, $3, $4, now(), coalesce($5, ''), $6)
             ON CONFLICT (node) DO UPDATE SET machine = $2, process = $3, state = $4,
                 heard_at = CASE WHEN $7 THEN now() ELSE agents.heard_at END,
                 facts = coalesce($5, agents.facts), usage = coalesce($6, agents.usage)",
            node,
            agent.machine,
            agent.instance_id,
            agent.lease.name(),
            has_new_info.then(|| to_json(&agent.info)),
            delta.node_metrics.get(node).map(to_json),
            agent.last_heartbeat == now,
        )
        .execute(&mut *connection)
        .await
        .step("storing an agent")?;
        if let Some(metrics) = delta.node_metrics.get(node).filter(|it| !it.activity.is_empty()) {
            store_activity(connection, node, &metrics.activity).await?;
        }
        if has_new_info {
            store_devices(connection, node, &agent.info).await?;
        }
    }
    if !removed.is_empty() {
        let delete = sqlx::query!(
            "WITH devices AS (DELETE FROM agent_devices WHERE node = ANY ($1)) DELETE FROM agents WHERE node = ANY ($1)",
            &removed,
        );
        delete.execute(connection).await.step("deleting agents")?;
    }
    Ok(())
}

/// A row that is locked is left for the node's next report, since its pod's lock would have to come first.
async fn store_activity(
    connection: &mut PgConnection,
    node: &str,
    runs: &[RunActivity],
) -> Result<()> {
    sqlx::query!(
        "WITH changed AS (
             SELECT c.pod, busy FROM claims c
             JOIN unnest($2::uuid[], $3::int[], $4::smallint[]) AS run (pod, attempt, busy) USING (pod, attempt)
             WHERE c.pod = ANY ($2) AND node = (SELECT id FROM node_books WHERE name = $1)
               AND gpu_busy IS DISTINCT FROM busy
             FOR NO KEY UPDATE OF c SKIP LOCKED
         )
         UPDATE claims c SET gpu_busy = busy FROM changed WHERE c.pod = ANY ($2) AND c.pod = changed.pod",
        node,
        &column(runs, |it| it.pod.0),
        &column(runs, |it| it.attempt),
        &column(runs, |it| i16::from(it.mean_busy_percent.min(100))),
    )
    .execute(connection).await.map(drop).step("storing how busy runs are")
}

async fn store_devices(connection: &mut PgConnection, node: &str, info: &NodeInfo) -> Result<()> {
    let mut devices = Vec::new();
    for (resource, of_resource) in &info.devices {
        devices.extend(of_resource.iter().map(|device| (resource.as_str(), device)));
    }
    let clear = sqlx::query!("DELETE FROM agent_devices WHERE node = $1", node);
    clear.execute(&mut *connection).await.step("clearing a node's devices")?;
    sqlx::query!(
        "INSERT INTO agent_devices SELECT $1, * FROM unnest($2::text[], $3::text[], $4::text[])",
        node,
        &column(&devices, |(resource, _)| *resource) as &[&str],
        &column(&devices, |(_, device)| device.id.as_str()) as &[&str],
        &column(&devices, |(_, device)| to_json(device)),
    )
    .execute(connection)
    .await
    .map(drop)
    .step("storing a node's devices")
}

/// A node that nobody has applied gets the least manifest that there is.
pub async fn store_specs(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    for (name, spec) in &delta.node_specs {
        let manifest =
            serde_json::json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
        sqlx::query!(
            "INSERT INTO objects (kind, namespace, name, uid, manifest, spec) VALUES ('Node', '', $1, $2, $3, $4)
             ON CONFLICT (kind, namespace, name) DO UPDATE SET spec = $4",
            name,
            Uuid::now_v7(),
            manifest.to_string(),
            to_json(spec),
        )
        .execute(&mut *connection)
        .await
        .step("updating a node")?;
    }
    Ok(())
}

pub async fn remove(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    if delta.removed_nodes.is_empty() {
        return Ok(());
    }
    let delete = sqlx::query!(
        "WITH cards AS (DELETE FROM devices WHERE node = ANY ($1)) DELETE FROM node_books WHERE id = ANY ($1)",
        &column(&delta.removed_nodes, |node| node.0),
    );
    delete.execute(connection).await.map(drop).step("removing nodes")
}
