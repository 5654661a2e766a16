//! The ledger's side of resource plugins: whose turn it is, and what their books should say.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_model::amounts::Amounts;
use berth_model::node::NodeId;
use berth_model::plugins::PluginParts;
use serde_json::Value;
use uuid::Uuid;

use crate::books::column;
use crate::calls::{self, Asker};
use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::journal::Entry;
use crate::{Ledger, Result};

/// How long a killed or frozen allocator keeps its plugins from the others.
pub const TURN_LASTS: Duration = Duration::from_secs(3);

/// The right to write some plugins' books.
pub struct PluginTurn {
    ledger: Ledger,
    holder: Uuid,
    plugins: Vec<String>,
}

/// One node, as a plugin should have it.
pub struct PluginNode {
    /// `None` if the node has been deleted.
    pub stated: Option<StatedNode>,
    /// `None` if the plugin has not been told of it.
    pub told: Option<ToldNode>,
    /// By `NAMESPACE/NAME`, or by UID for a pod that is deleted and still stopping.
    pub workloads: BTreeMap<String, Value>,
    pub doubts: Vec<i64>,
    pub doubts_capacity: bool,
}

pub struct StatedNode {
    pub id: NodeId,
    pub generation: i64,
    pub capacity: Amounts,
    pub request: Option<String>,
}

pub struct ToldNode {
    pub id: NodeId,
    pub generation: i64,
    pub request: Option<String>,
    pub capacity: Value,
    pub adjustments: BTreeMap<String, Value>,
}

impl PluginNode {
    /// All that its usage is the sum of.
    pub fn usage(&self) -> Vec<&Value> {
        self.workloads
            .values()
            .chain(self.told.iter().flat_map(|told| told.adjustments.values()))
            .collect()
    }
}

impl Ledger {
    /// For all of them, or `None` if another has any.
    pub async fn take_plugin_turn(&self, plugins: Vec<String>) -> Result<Option<PluginTurn>> {
        let turn = PluginTurn { ledger: self.clone(), holder: Uuid::now_v7(), plugins };
        let taken = sqlx::query(
            "INSERT INTO plugin_turns SELECT plugin, $2, now() + make_interval(secs => $3) FROM unnest($1::text[]) AS plugin ORDER BY 1
             ON CONFLICT (plugin) DO UPDATE SET holder = $2, expires_at = excluded.expires_at WHERE plugin_turns.expires_at < now()",
        );
        let taken = taken.bind(&turn.plugins).bind(turn.holder).bind(TURN_LASTS.as_secs_f64());
        match taken.execute(&self.pool).await.step("taking a plugin's turn")?.rows_affected() {
            0 => Ok(None),
            count if count == turn.plugins.len() as u64 => Ok(Some(turn)),
            _ => turn.end().await.map(|()| None),
        }
    }

    pub async fn has_plugin_nodes(&self) -> Result<bool> {
        let any = sqlx::query_scalar("SELECT EXISTS (SELECT FROM plugin_nodes)");
        any.fetch_one(&self.pool).await.step("looking for plugins' nodes")
    }

    pub async fn told_nodes(&self, plugin: &str) -> Result<Vec<String>> {
        let names =
            sqlx::query_scalar("SELECT name FROM plugin_nodes WHERE plugin = $1 ORDER BY name");
        names.bind(plugin).fetch_all(&self.pool).await.step("listing a plugin's nodes")
    }

    /// The nodes of which the plugin has something to hear: those in doubt first, and otherwise in no fixed order.
    pub async fn unsettled_nodes(&self, plugin: &str) -> Result<Vec<String>> {
        let names = sqlx::query_scalar(
            "SELECT name FROM (SELECT * FROM node_books WHERE generation > 0) AS n
             FULL JOIN (SELECT * FROM plugin_nodes WHERE plugin = $1) AS p USING (name)
             WHERE (p.node, p.generation) IS DISTINCT FROM (n.id, n.generation)
                OR p.node IN (SELECT node FROM plugin_doubts WHERE plugin = $1 AND due_at <= now())
             ORDER BY p.node IS NULL, random()",
        );
        names.bind(plugin).fetch_all(&self.pool).await.step("finding a plugin's unsettled nodes")
    }

    /// One statement, so that a release is seen with its doubt or not at all.
    pub async fn plugin_node(&self, plugin: &str, name: &str) -> Result<PluginNode> {
        type Stated = Option<(i64, i64, String, Option<String>)>;
        type Told = Option<(i64, i64, Option<String>, String, String)>;
        type Row = (Stated, Told, Vec<(String, String)>, Vec<(i64, bool)>);
        let row = sqlx::query_as(
            "SELECT (SELECT (id, generation, capacity::text, lenient_jsonb(spec)->'plugins'->>$1) FROM node_books n
                     JOIN objects o ON o.kind = 'Node' AND o.namespace = '' AND o.name = n.name WHERE n.name = $2),
                    CASE WHEN p.node IS NOT NULL THEN (p.node, p.generation, request, p.capacity, p.adjustments) END,
                    ARRAY(SELECT (coalesce(namespace || '/' || pods.name, pod::text), plugins)
                          FROM claims c LEFT JOIN pods ON uid = pod WHERE c.node = p.node AND plugins IS NOT NULL),
                    ARRAY(SELECT (id, of_capacity) FROM plugin_doubts d WHERE d.plugin = $1 AND d.node = p.node AND due_at <= now())
             FROM (SELECT) AS always LEFT JOIN plugin_nodes p ON p.plugin = $1 AND p.name = $2",
        );
        let (stated, told, claims, doubts): Row = row
            .bind(plugin)
            .bind(name)
            .fetch_one(&self.pool)
            .await
            .step("reading a plugin's node")?;
        let stated = stated.map(|(id, generation, capacity, request)| {
            from_json(&capacity).map(|capacity| StatedNode {
                id: NodeId(id),
                generation,
                capacity,
                request,
            })
        });
        let told = told.map(|(id, generation, request, capacity, adjustments)| {
            let (capacity, adjustments) = (from_json(&capacity)?, from_json(&adjustments)?);
            Result::<_>::Ok(ToldNode { id: NodeId(id), generation, request, capacity, adjustments })
        });
        let mut workloads = BTreeMap::new();
        for (pod, parts) in claims {
            workloads.extend(
                from_json::<PluginParts>(&parts)?.remove(plugin).map(|part| (pod, part.workload)),
            );
        }
        Ok(PluginNode {
            stated: stated.transpose()?,
            told: told.transpose()?,
            workloads,
            doubts_capacity: doubts.iter().any(|(_, of_capacity)| *of_capacity),
            doubts: column(&doubts, |(id, _)| *id),
        })
    }
}

impl PluginTurn {
    /// False if it has passed to another.
    pub async fn renew(&self) -> Result<bool> {
        let renew = sqlx::query(
            "UPDATE plugin_turns SET expires_at = now() + make_interval(secs => $2) WHERE holder = $1",
        );
        let renewed =
            renew.bind(self.holder).bind(TURN_LASTS.as_secs_f64()).execute(&self.ledger.pool).await;
        Ok(renewed.step("renewing a plugin's turn")?.rows_affected() == self.plugins.len() as u64)
    }

    pub async fn end(&self) -> Result<()> {
        let end = sqlx::query("DELETE FROM plugin_turns WHERE holder = $1").bind(self.holder);
        end.execute(&self.ledger.pool).await.map(drop).step("ending a plugin's turn")
    }

    /// Comes before any write to a plugin. Unless it is fulfilled, those books are repaired.
    pub async fn intend(&self, places: &[(&str, NodeId)], of_capacity: bool) -> Result<Vec<i64>> {
        let intents = sqlx::query_scalar(
            "INSERT INTO plugin_doubts (plugin, node, is_intent, of_capacity)
             SELECT *, true, $3 FROM unnest($1::text[], $2::bigint[]) RETURNING id",
        );
        let intents = intents.bind(column(places, |own| own.0)).bind(column(places, |own| own.1.0));
        intents.bind(of_capacity).fetch_all(&self.ledger.pool).await.step("recording an intent")
    }

    /// The plugin and the ledger have both been written. That counts only if nobody came between.
    pub async fn fulfil(&self, intents: &[i64]) -> Result<()> {
        let clear = sqlx::query(
            "DELETE FROM plugin_doubts WHERE id = ANY ($1) AND plugin IN (SELECT plugin FROM plugin_turns WHERE holder = $2)",
        );
        clear
            .bind(intents)
            .bind(self.holder)
            .execute(&self.ledger.pool)
            .await
            .map(drop)
            .step("fulfilling an intent")
    }

    /// The plugin now has the node as `node` says. The call of an intent that was left behind may
    /// still be running, so its node is repaired once more `later`.
    pub async fn settle(
        &self,
        (plugin, name): (&str, &str),
        node: &PluginNode,
        later: Duration,
    ) -> Result<()> {
        let Some((stated, told)) = node.stated.as_ref().zip(node.told.as_ref()) else {
            let forget = sqlx::query(
                "WITH gone AS (DELETE FROM plugin_nodes WHERE plugin = $1 AND name = $2 RETURNING node)
                 DELETE FROM plugin_doubts WHERE plugin = $1 AND node IN (SELECT node FROM gone)",
            );
            return forget
                .bind(plugin)
                .bind(name)
                .execute(&self.ledger.pool)
                .await
                .map(drop)
                .step("forgetting a plugin's node");
        };
        sqlx::query(
            "WITH settled AS (DELETE FROM plugin_doubts WHERE id = ANY ($7) AND NOT is_intent), postponed AS (
                 UPDATE plugin_doubts SET is_intent = false, due_at = now() + make_interval(secs => $8) WHERE id = ANY ($7) AND is_intent
             )
             INSERT INTO plugin_nodes (plugin, name, node, generation, request, capacity) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (plugin, name) DO UPDATE SET node = $3, generation = $4, request = $5, capacity = $6",
        )
        .bind(plugin)
        .bind(name)
        .bind(stated.id.0)
        .bind(stated.generation)
        .bind(&told.request)
        .bind(to_json(&told.capacity))
        .bind(&node.doubts)
        .bind(later.as_secs_f64())
        .execute(&self.ledger.pool)
        .await
        .map(drop)
        .step("settling a plugin's node")
    }

    /// Records capacity or usage that has been set by hand, with the answer to that call.
    pub async fn adjust(
        &self,
        asker: Asker<'_>,
        (plugin, name): (&str, &str),
        told: &ToldNode,
        answer: &(Value, Value),
    ) -> Result<()> {
        let mut tx = self.ledger.pool.begin().await.step("beginning to adjust a node")?;
        let store = sqlx::query(
            "UPDATE plugin_nodes SET capacity = $3, adjustments = $4 WHERE plugin = $1 AND name = $2",
        );
        let store = store
            .bind(plugin)
            .bind(name)
            .bind(to_json(&told.capacity))
            .bind(to_json(&told.adjustments));
        store.execute(&mut *tx).await.step("adjusting a plugin's node")?;
        changes::record(&mut tx, asker.actor, &[Deed::new("adjusted", "Node", "", name)]).await?;
        calls::remember(&mut tx, asker.call, answer).await?;
        let mut entry = Entry::default();
        entry.touched.freed_nodes.insert(told.id);
        entry.write(&mut tx).await?;
        tx.commit().await.step("committing an adjustment")
    }
}
