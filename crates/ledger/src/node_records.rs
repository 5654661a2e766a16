//! Nodes and devices as `berth get` lists them.

use berth_model::HashMap;
use berth_model::cards::{Card, CardUsage};
use berth_model::node::NodeSpec;
use berth_model::node_info::Lease;
use berth_model::records::{DeviceRecord, NodeRecord, Stored};
use futures_util::{StreamExt, TryStreamExt};

use crate::error::Step;
use crate::json::{from_json, or_default};
use crate::usage::read_nodes;
use crate::{Filter, Key, Ledger, Records, Result};

impl Ledger {
    /// The nodes' usage is read first, in a separate statement.
    pub async fn nodes(&self, filter: &Filter) -> Result<Records<NodeRecord>> {
        let (after_namespace, after_name) = filter.after_key();
        let query = || {
            sqlx::query!(
                r#"SELECT o.uid AS "uid!", o.manifest AS "manifest!", rfc3339(o.created_at) AS created,
                          o.namespace AS "namespace!", o.name AS "name!", b.id AS "id!",
                          state AS "lease?", facts AS "info?"
                   FROM objects o JOIN node_books b ON b.name = o.name LEFT JOIN agents ON node = o.name
                   WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)
                     AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4)) AND kind = 'Node'
                   ORDER BY o.namespace, o.name LIMIT $5"#,
                filter.namespaces.as_deref(),
                filter.name,
                after_namespace,
                after_name,
                filter.row_limit(),
            )
        };
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        let mut ids: Option<Vec<i64>> = None;
        if filter.name.is_some() || filter.limit.is_some() {
            let rows = query().fetch_all(&mut *connection).await.step("finding nodes")?;
            ids = Some(rows.iter().map(|row| row.id).collect());
        }
        let usages = read_nodes(connection, ids.as_deref()).await?;
        let mut usages: HashMap<_, _> =
            usages.into_iter().map(|(_, name, usage)| (name, usage)).collect();
        let nodes = self.records(query(), |row| {
            let stored = Stored { uid: row.uid, manifest: row.manifest, created: row.created };
            let agent =
                row.lease.as_deref().map(Lease::named).zip(or_default(row.info.as_deref())?);
            Ok((Key(row.namespace, row.name), (stored, agent)))
        });
        let add_usage = move |(key, (stored, agent)): (Key, _)| {
            let usage = usages.remove(&key.1).unwrap_or_default();
            (key, NodeRecord { stored, usage, agent })
        };
        Ok(nodes.map_ok(add_usage).boxed())
    }

    /// The filter's name is a node's, or `NODE.ID`. A record names only pods of the filter's namespaces.
    pub fn devices(&self, filter: &Filter) -> Records<DeviceRecord> {
        let (after_node, after_sort_key) = filter.after_key();
        let query = sqlx::query!(
            r#"WITH card_pods AS (
                   SELECT c.node, (card->>'slot')::int AS slot, array_agg(p.namespace || '/' || p.name ORDER BY p.arrival) AS pods
                   FROM claims c JOIN pods p ON p.uid = c.pod, jsonb_array_elements(c.cards) AS card
                   WHERE $1::text[] IS NULL OR p.namespace = ANY ($1) GROUP BY 1, 2
               ), listed AS (
                   SELECT n.name, d.resource, d.id, memory_mib, present, used_milli, used_memory_mib, used_whole,
                          pods, a.facts, lpad(slot::text, 6, '0') COLLATE "C" AS sort_key
                   FROM devices d JOIN node_books n ON n.id = d.node LEFT JOIN card_pods USING (node, slot)
                   LEFT JOIN agent_devices a ON (a.node, a.resource, a.id) = (n.name, d.resource, d.id)
                   WHERE present OR pods IS NOT NULL OR a.facts IS NOT NULL
                   UNION ALL
                   SELECT n.name, a.resource, a.id, coalesce((lenient_jsonb(a.facts)->>'memoryMib')::bigint, 0), true,
                          CASE WHEN b.pod IS NULL THEN 0 ELSE 1000 END, 0, 0,
                          array_remove(ARRAY[p.namespace || '/' || p.name], NULL), a.facts, a.resource || ' ' || a.id
                   FROM agent_devices a JOIN node_books n ON n.name = a.node
                   LEFT JOIN device_bookings b ON (b.node, b.resource, b.id) = (n.id, a.resource, a.id)
                   LEFT JOIN pods p ON p.uid = b.pod AND ($1::text[] IS NULL OR p.namespace = ANY ($1))
                   WHERE NOT EXISTS (SELECT FROM devices d WHERE (d.node, d.resource, d.id) = (n.id, a.resource, a.id))
               )
               SELECT d.name AS "node!", o.spec AS "node_spec!", d.id AS "id!", memory_mib AS "memory_mib!",
                      present AS "present!", used_milli AS "used_milli!", used_memory_mib AS "used_memory_mib!",
                      used_whole AS "used_whole!", coalesce(pods, '{}') AS "pods!", resource AS "resource!",
                      facts AS "info?", sort_key AS "sort_key!"
               FROM listed d JOIN objects o ON o.kind = 'Node' AND o.namespace = '' AND o.name = d.name
               WHERE ($2::text IS NULL
                      OR $2 IN (d.name, d.name || '.' || d.id, concat_ws('.', d.name, replace(resource, '/', '.'), d.id)))
                 AND ($3::text IS NULL OR (d.name, sort_key) > ($3, $4)) AND ($6::text IS NULL OR d.name = $6)
               ORDER BY d.name, sort_key LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_node,
            after_sort_key,
            filter.row_limit(),
            filter.node,
        );
        self.records(query, |row| {
            let used = CardUsage {
                milli: row.used_milli,
                memory_mib: row.used_memory_mib,
                whole: row.used_whole,
            };
            let record = DeviceRecord {
                node: row.node.clone(),
                model: from_json::<NodeSpec>(&row.node_spec)?.gpu_model().to_owned(),
                resource: row.resource,
                card: Card {
                    id: row.id.into(),
                    memory_mib: row.memory_mib as u32,
                    present: row.present,
                    used,
                },
                info: or_default(row.info.as_deref())?,
                pods: row.pods,
            };
            Ok((Key(row.node, row.sort_key), record))
        })
    }
}
