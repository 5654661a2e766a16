//! Resource plugins: who may write to a plugin, and what state the plugin should have.
//!
//! A plugin's state is a copy of the ledger's. An invalidation marks a node on which the two may
//! differ. An intent is an invalidation that is recorded before a write to the plugin.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_lifecycle::journal::JournalEntry;
use berth_model::amounts::Amounts;
use berth_model::node::NodeId;
use berth_model::plugins::PluginAllocations;
use serde_json::Value;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::json::{from_json, to_json};
use crate::requests::{self, RequestId};
use crate::sql::column;
use crate::{Error, Ledger, Result, journal};

/// How long a killed or frozen allocator keeps other allocators from its plugins.
pub const PLUGIN_LEASE_DURATION: Duration = Duration::from_secs(3);

/// The exclusive right to write to some plugins.
pub struct PluginLease {
    ledger: Ledger,
    holder: Uuid,
    plugins: Vec<String>,
}

/// The state that a plugin should have for one node.
pub struct PluginNode {
    /// `None` if the node has been deleted.
    pub declared: Option<DeclaredNode>,
    /// `None` if the node has never been sent to the plugin.
    pub last_sent: Option<SentNode>,
    /// By `NAMESPACE/NAME`, or by UID for a pod that is deleted and still stopping.
    pub workloads: BTreeMap<String, Value>,
    /// The ids of the invalidations that are due.
    pub invalidations: Vec<i64>,
    pub is_capacity_invalid: bool,
}

/// A node as the ledger has it now.
pub struct DeclaredNode {
    pub id: NodeId,
    pub generation: i64,
    pub capacity: Amounts,
    pub request: Option<String>,
}

/// A node as it was last sent to a plugin.
pub struct SentNode {
    pub id: NodeId,
    pub generation: i64,
    pub request: Option<String>,
    pub capacity: Value,
    pub adjustments: BTreeMap<String, Value>,
}

impl PluginNode {
    /// The workloads and adjustments that add up to the node's usage.
    pub fn usage(&self) -> Vec<&Value> {
        let adjustments = self.last_sent.iter().flat_map(|sent| sent.adjustments.values());
        self.workloads.values().chain(adjustments).collect()
    }
}

// These four are anonymous SQL records, so the order of their fields matters.

#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "record")]
struct DeclaredRow {
    id: i64,
    generation: i64,
    capacity: String,
    request: Option<String>,
}

#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "record")]
struct SentRow {
    id: i64,
    generation: i64,
    request: Option<String>,
    capacity: String,
    adjustments: String,
}

#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "record")]
struct WorkloadRow {
    pod: String,
    plugin_allocations: String,
}

#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "record")]
struct InvalidationRow {
    id: i64,
    of_capacity: bool,
}

impl DeclaredRow {
    fn parse(self) -> Result<DeclaredNode> {
        Ok(DeclaredNode {
            id: NodeId(self.id),
            generation: self.generation,
            capacity: from_json(&self.capacity)?,
            request: self.request,
        })
    }
}

impl SentRow {
    fn parse(self) -> Result<SentNode> {
        Ok(SentNode {
            id: NodeId(self.id),
            generation: self.generation,
            request: self.request,
            capacity: from_json(&self.capacity)?,
            adjustments: from_json(&self.adjustments)?,
        })
    }
}

impl Ledger {
    /// `None` if another holder has any of the plugins.
    pub async fn acquire_plugin_lease(&self, plugins: Vec<String>) -> Result<Option<PluginLease>> {
        let lease = PluginLease { ledger: self.clone(), holder: Uuid::now_v7(), plugins };
        let acquired = sqlx::query!(
            "INSERT INTO plugin_turns
             SELECT plugin, $2::uuid, now() + make_interval(secs => $3) FROM unnest($1::text[]) AS plugin ORDER BY 1
             ON CONFLICT (plugin) DO UPDATE SET holder = $2, expires_at = excluded.expires_at
             WHERE plugin_turns.expires_at < now()",
            &lease.plugins,
            lease.holder,
            PLUGIN_LEASE_DURATION.as_secs_f64(),
        )
        .execute(&self.pool)
        .await
        .step("taking a plugin's lease")?;
        match acquired.rows_affected() {
            0 => Ok(None),
            count if count == lease.plugins.len() as u64 => Ok(Some(lease)),
            _ => {
                lease.release().await?;
                Ok(None)
            }
        }
    }

    pub async fn has_plugin_nodes(&self) -> Result<bool> {
        sqlx::query_scalar!(r#"SELECT EXISTS (SELECT FROM plugin_nodes) AS "exists!""#)
            .fetch_one(&self.pool)
            .await
            .step("looking for plugins' nodes")
    }

    pub async fn nodes_sent_to_plugin(&self, plugin: &str) -> Result<Vec<String>> {
        sqlx::query_scalar!("SELECT name FROM plugin_nodes WHERE plugin = $1 ORDER BY name", plugin)
            .fetch_all(&self.pool)
            .await
            .step("listing a plugin's nodes")
    }

    /// The nodes on which the plugin is out of date, in random order, with new nodes last.
    pub async fn nodes_to_sync(&self, plugin: &str) -> Result<Vec<String>> {
        sqlx::query_scalar!(
            r#"SELECT name AS "name!" FROM (SELECT * FROM node_books WHERE generation > 0) AS n
               FULL JOIN (SELECT * FROM plugin_nodes WHERE plugin = $1) AS p USING (name)
               WHERE (p.node, p.generation) IS DISTINCT FROM (n.id, n.generation)
                  OR p.node IN (SELECT node FROM plugin_doubts WHERE plugin = $1 AND due_at <= now())
               ORDER BY p.node IS NULL, random()"#,
            plugin,
        )
        .fetch_all(&self.pool)
        .await
        .step("finding a plugin's unsettled nodes")
    }

    /// One statement, so that a freed allocation is never seen without its invalidation.
    pub async fn plugin_node(&self, plugin: &str, name: &str) -> Result<PluginNode> {
        let row = sqlx::query!(
            r#"SELECT (SELECT (id, generation, capacity::text, lenient_jsonb(spec)->'plugins'->>$1::text) FROM node_books n
                       JOIN objects o ON o.kind = 'Node' AND o.namespace = '' AND o.name = n.name WHERE n.name = $2)
                        AS "declared?: DeclaredRow",
                      CASE WHEN p.node IS NOT NULL THEN (p.node, p.generation, request, p.capacity, p.adjustments) END
                        AS "last_sent?: SentRow",
                      ARRAY(SELECT (coalesce(namespace || '/' || pods.name, pod::text), plugins)
                            FROM claims c LEFT JOIN pods ON uid = pod WHERE c.node = p.node AND plugins IS NOT NULL)
                        AS "workloads!: Vec<WorkloadRow>",
                      ARRAY(SELECT (id, of_capacity) FROM plugin_doubts d WHERE d.plugin = $1 AND d.node = p.node AND due_at <= now())
                        AS "invalidations!: Vec<InvalidationRow>"
               FROM (SELECT) AS always LEFT JOIN plugin_nodes p ON p.plugin = $1 AND p.name = $2"#,
            plugin,
            name,
        )
        .fetch_one(&self.pool)
        .await
        .step("reading a plugin's node")?;
        let mut workloads = BTreeMap::new();
        for workload in row.workloads {
            if let Some(allocation) =
                from_json::<PluginAllocations>(&workload.plugin_allocations)?.remove(plugin)
            {
                workloads.insert(workload.pod, allocation.workload);
            }
        }
        Ok(PluginNode {
            declared: row.declared.map(DeclaredRow::parse).transpose()?,
            last_sent: row.last_sent.map(SentRow::parse).transpose()?,
            workloads,
            invalidations: column(&row.invalidations, |invalidation| invalidation.id),
            is_capacity_invalid: row
                .invalidations
                .iter()
                .any(|invalidation| invalidation.of_capacity),
        })
    }
}

impl PluginLease {
    /// False if another holder has taken over.
    pub async fn renew(&self) -> Result<bool> {
        let renewed = sqlx::query!(
            "UPDATE plugin_turns SET expires_at = now() + make_interval(secs => $2) WHERE holder = $1",
            self.holder,
            PLUGIN_LEASE_DURATION.as_secs_f64(),
        )
        .execute(&self.ledger.pool)
        .await
        .step("renewing a plugin's lease")?;
        Ok(renewed.rows_affected() == self.plugins.len() as u64)
    }

    /// Keeps others from taking over until the transaction ends, or fails if one has.
    pub(crate) async fn lock(&self, connection: &mut PgConnection) -> Result<()> {
        let locked = sqlx::query_scalar!(
            "SELECT plugin FROM plugin_turns WHERE holder = $1 ORDER BY plugin FOR SHARE",
            self.holder,
        )
        .fetch_all(connection)
        .await
        .step("locking a plugin's lease")?;
        if locked.len() == self.plugins.len() { Ok(()) } else { Err(Error::PluginLeaseLost) }
    }

    pub async fn release(&self) -> Result<()> {
        sqlx::query!("DELETE FROM plugin_turns WHERE holder = $1", self.holder)
            .execute(&self.ledger.pool)
            .await
            .step("ending a plugin's lease")?;
        Ok(())
    }

    /// Must precede any write to a plugin. Each pair of plugin and node is synced again, unless its
    /// intent is cleared.
    pub async fn record_intents(
        &self,
        targets: &[(&str, NodeId)],
        of_capacity: bool,
    ) -> Result<Vec<i64>> {
        sqlx::query_scalar!(
            "INSERT INTO plugin_doubts (plugin, node, is_intent, of_capacity)
             SELECT *, true, $3 FROM unnest($1::text[], $2::bigint[]) RETURNING id",
            column(targets, |(plugin, _)| *plugin) as _,
            &column(targets, |(_, node)| node.0),
            of_capacity,
        )
        .fetch_all(&self.ledger.pool)
        .await
        .step("recording an intent")
    }

    /// Call once the plugin and the ledger have both been written. If the lease was lost meanwhile,
    /// the intents stay.
    pub async fn clear_intents(&self, intents: &[i64]) -> Result<()> {
        sqlx::query!(
            "DELETE FROM plugin_doubts WHERE id = ANY ($1) AND plugin IN (SELECT plugin FROM plugin_turns WHERE holder = $2)",
            intents,
            self.holder,
        )
        .execute(&self.ledger.pool)
        .await
        .step("fulfilling an intent")?;
        Ok(())
    }

    /// Records that the plugin's state now matches `node`. The plugin call of an abandoned intent
    /// may still be running, so such a node is synced once more after `resync_after`.
    pub async fn mark_synced(
        &self,
        (plugin, name): (&str, &str),
        node: &PluginNode,
        resync_after: Duration,
    ) -> Result<()> {
        let Some((declared, sent)) = node.declared.as_ref().zip(node.last_sent.as_ref()) else {
            return self.forget_node(plugin, name).await;
        };
        sqlx::query!(
            "WITH cleared AS (DELETE FROM plugin_doubts WHERE id = ANY ($7) AND NOT is_intent), postponed AS (
                 UPDATE plugin_doubts SET is_intent = false, due_at = now() + make_interval(secs => $8)
                 WHERE id = ANY ($7) AND is_intent
             )
             INSERT INTO plugin_nodes (plugin, name, node, generation, request, capacity) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (plugin, name) DO UPDATE SET node = $3, generation = $4, request = $5, capacity = $6",
            plugin,
            name,
            declared.id.0,
            declared.generation,
            sent.request,
            to_json(&sent.capacity),
            &node.invalidations,
            resync_after.as_secs_f64(),
        )
        .execute(&self.ledger.pool)
        .await
        .step("settling a plugin's node")?;
        Ok(())
    }

    async fn forget_node(&self, plugin: &str, name: &str) -> Result<()> {
        sqlx::query!(
            "WITH gone AS (DELETE FROM plugin_nodes WHERE plugin = $1 AND name = $2 RETURNING node)
             DELETE FROM plugin_doubts WHERE plugin = $1 AND node IN (SELECT node FROM gone)",
            plugin,
            name,
        )
        .execute(&self.ledger.pool)
        .await
        .step("forgetting a plugin's node")?;
        Ok(())
    }

    /// Records capacity or usage that was set by hand, with the response to the request.
    pub async fn adjust(
        &self,
        request: RequestId<'_>,
        (plugin, name): (&str, &str),
        sent: &SentNode,
        response: &(Value, Value),
    ) -> Result<()> {
        let mut tx = self.ledger.pool.begin().await.step("beginning to adjust a node")?;
        sqlx::query!(
            "UPDATE plugin_nodes SET capacity = $3, adjustments = $4 WHERE plugin = $1 AND name = $2",
            plugin,
            name,
            to_json(&sent.capacity),
            to_json(&sent.adjustments),
        )
        .execute(&mut *tx)
        .await
        .step("adjusting a plugin's node")?;
        let event = AuditEvent::new("adjusted", "Node", "", name);
        audit_log::record(&mut tx, request.actor, &[event]).await?;
        requests::store_response(&mut tx, request.id, response).await?;
        let mut entry = JournalEntry::default();
        entry.touched.freed_nodes.insert(sent.id);
        journal::write(&mut tx, &entry).await?;
        tx.commit().await.step("committing an adjustment")
    }
}
