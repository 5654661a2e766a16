//! Reads, locks and stores the usage of queues, nodes and cards.

use std::collections::BTreeSet;

use berth_model::amounts::MICROS_PER_GPU;
use berth_model::cards::{Card, CardUsage};
use berth_model::node::{Capacity, NodeId};
use berth_model::usage::{ClusterUsage, NodeUsage, QueueUsage};
use sqlx::PgConnection;

use crate::Result;
use crate::error::Step;
use crate::json::{from_json, or_default, to_json, unless_empty};
use crate::sql::column;

/// An anonymous SQL record, so the order of the fields matters.
#[derive(Debug, sqlx::Type)]
#[sqlx(type_name = "record")]
struct CardRow {
    id: String,
    memory_mib: i64,
    present: bool,
    used_milli: i64,
    used_memory_mib: i64,
    used_whole: i64,
}

impl CardRow {
    fn into_card(self) -> Card {
        let used = CardUsage {
            milli: self.used_milli,
            memory_mib: self.used_memory_mib,
            whole: self.used_whole,
        };
        Card { id: self.id.into(), memory_mib: self.memory_mib as u32, present: self.present, used }
    }
}

/// The id, name and usage of the nodes in `ids`, or of all. One statement, so one snapshot.
pub async fn read_nodes(
    connection: &mut PgConnection,
    ids: Option<&[i64]>,
) -> Result<Vec<(NodeId, String, NodeUsage)>> {
    let rows = sqlx::query!(
        r#"SELECT id, name, generation, model, wiring AS device_topology, pinned, adjustments, slices, bookings,
                  capacity::text AS "capacity!", used::text AS "used!",
                  ARRAY(SELECT (d.id, memory_mib, present, used_milli, used_memory_mib, used_whole)
                        FROM devices d WHERE d.node = n.id ORDER BY slot) AS "cards!: Vec<CardRow>"
           FROM node_books n WHERE $1::bigint[] IS NULL OR id = ANY ($1) ORDER BY id"#,
        ids,
    )
    .fetch_all(connection)
    .await
    .step("reading nodes' usage")?;
    let mut nodes = Vec::with_capacity(rows.len());
    for row in rows {
        let usage = NodeUsage {
            generation: row.generation,
            capacity: from_json(&row.capacity)?,
            used: from_json(&row.used)?,
            cards: row.cards.into_iter().map(CardRow::into_card).collect(),
            model: row.model.into(),
            device_topology: or_default(row.device_topology.as_deref())?,
            pinned: or_default(row.pinned.as_deref())?,
            adjustments: or_default(row.adjustments.as_deref())?,
            devices: or_default(row.slices.as_deref())?,
            bookings: or_default(row.bookings.as_deref())?,
        };
        nodes.push((NodeId(row.id), row.name, usage));
    }
    Ok(nodes)
}

struct QueueRow {
    name: String,
    parent: Option<String>,
    limits: String,
    used: String,
}

impl QueueRow {
    fn parse(self) -> Result<(String, QueueUsage)> {
        let usage = QueueUsage {
            parent: self.parent,
            limit: from_json(&self.limits)?,
            used: from_json(&self.used)?,
        };
        Ok((self.name, usage))
    }
}

pub async fn read_queues(connection: &mut PgConnection) -> Result<Vec<(String, QueueUsage)>> {
    let rows = sqlx::query_as!(
        QueueRow,
        r#"SELECT name, parent, limits::text AS "limits!", used::text AS "used!" FROM queue_books"#,
    )
    .fetch_all(connection)
    .await
    .step("reading queues' usage")?;
    rows.into_iter().map(QueueRow::parse).collect()
}

/// The total capacity of all nodes.
pub async fn read_capacity(connection: &mut PgConnection) -> Result<Capacity> {
    let rows = sqlx::query!(
        r#"SELECT model, capacity::text AS "per_node!", slices_capacity, count(*) AS "nodes!",
                  sum((SELECT count(*) FROM devices WHERE node = n.id AND present))::bigint AS "cards!"
           FROM node_books n WHERE generation > 0 GROUP BY model, capacity, slices_capacity"#,
    )
    .fetch_all(connection)
    .await
    .step("summing the nodes")?;
    let mut capacity = Capacity::default();
    for row in rows {
        capacity.nodes += row.nodes as usize;
        capacity.amounts.add_all(&from_json(&row.per_node)?, row.nodes.into());
        capacity.amounts.add_all(&or_default(row.slices_capacity.as_deref())?, row.nodes.into());
        capacity.amounts.add_gpus(&row.model, i128::from(row.cards) * MICROS_PER_GPU);
    }
    Ok(capacity)
}

/// Usage that this transaction may change. [`LockedUsage::store`] writes the rows that differ.
pub struct LockedUsage {
    pub usage: ClusterUsage,
    before: ClusterUsage,
}

struct ChangedNode<'a> {
    id: NodeId,
    before: &'a NodeUsage,
    after: &'a NodeUsage,
}

struct ChangedCard<'a> {
    node: NodeId,
    slot: i32,
    card: &'a Card,
}

impl LockedUsage {
    /// For a caller that has locked the rows or their tables itself.
    pub fn already_locked(usage: ClusterUsage) -> Self {
        Self { before: usage.clone(), usage }
    }

    /// Locks the queues with their ancestors, then the nodes. The order is fixed, so that writers
    /// never deadlock.
    pub async fn lock(
        connection: &mut PgConnection,
        queues: BTreeSet<&str>,
        nodes: BTreeSet<NodeId>,
    ) -> Result<Self> {
        let mut usage = ClusterUsage::default();
        if !queues.is_empty() {
            let rows = sqlx::query_as!(
                QueueRow,
                r#"WITH RECURSIVE wanted (name) AS (
                       SELECT unnest($1::text[]) COLLATE "C"
                       UNION SELECT parent FROM queue_books JOIN wanted USING (name)
                   )
                   SELECT name, parent, limits::text AS "limits!", used::text AS "used!" FROM queue_books
                   WHERE name = ANY (ARRAY(SELECT name FROM wanted)) ORDER BY name FOR NO KEY UPDATE"#,
                Vec::from_iter(queues) as _,
            )
            .fetch_all(&mut *connection)
            .await
            .step("locking queues")?;
            usage.queues = rows.into_iter().map(QueueRow::parse).collect::<Result<_>>()?;
        }
        if !nodes.is_empty() {
            let ids: Vec<i64> = nodes.into_iter().map(|id| id.0).collect();
            sqlx::query!(
                "SELECT count(*) FROM (
                     SELECT FROM node_books WHERE id = ANY ($1) ORDER BY id FOR NO KEY UPDATE
                 ) AS locked",
                &ids,
            )
            .fetch_one(&mut *connection)
            .await
            .step("locking nodes")?;
            // Only a later statement sees the cards as the previous lock holder left them.
            let nodes = read_nodes(connection, Some(&ids)).await?;
            usage.nodes = nodes.into_iter().map(|(id, _, node)| (id, node)).collect();
        }
        Ok(Self::already_locked(usage))
    }

    /// Sums the usage of the descendants of each locked queue that has a limit. A placement in a
    /// descendant locks the ancestor too, so the sum cannot rise meanwhile.
    pub async fn sum_below_limits(&mut self, connection: &mut PgConnection) -> Result<()> {
        let limited = self.usage.queues.iter().filter(|(_, queue)| !queue.limit.is_empty());
        let limited: Vec<&str> = limited.map(|(name, _)| name.as_str()).collect();
        if limited.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query!(
            r#"WITH RECURSIVE below (ancestor, name, used) AS (
                   SELECT parent, name, used FROM queue_books WHERE parent = ANY ($1::text[])
                   UNION SELECT ancestor, q.name, q.used FROM below JOIN queue_books q ON q.parent = below.name
               )
               SELECT ancestor AS "ancestor!", used::text AS "used!" FROM below"#,
            limited as _,
        )
        .fetch_all(connection)
        .await
        .step("summing child queues")?;
        for row in rows {
            self.usage.below.entry(row.ancestor).or_default().add_all(&from_json(&row.used)?, 1);
        }
        Ok(())
    }

    pub async fn store(&self, connection: &mut PgConnection) -> Result<()> {
        if self.usage.queues.is_empty() && self.usage.nodes.is_empty() {
            return Ok(());
        }
        let queues = self.changed_queues();
        let nodes = self.changed_nodes();
        let cards = changed_cards(&nodes);
        sqlx::query!(
            "WITH queues AS (
                 UPDATE queue_books q SET limits = new.limits::jsonb, used = new.used::jsonb, parent = new.parent
                 FROM unnest($1::text[], $2::text[], $3::text[], $4::text[]) AS new (name, limits, used, parent)
                 WHERE q.name = new.name
             ), nodes AS (
                 UPDATE node_books n
                 SET generation = new.generation, capacity = coalesce(new.capacity::jsonb, n.capacity),
                     used = new.used::jsonb, model = new.model, wiring = nullif(coalesce(new.wiring, n.wiring), 'null'),
                     pinned = new.pinned, adjustments = new.adjustments, bookings = new.bookings,
                     slices = CASE WHEN new.slices IS NULL THEN n.slices ELSE nullif(new.slices, 'null') END,
                     slices_capacity = new.slices_capacity
                 FROM unnest($5::bigint[], $6::bigint[], $7::text[], $8::text[], $9::text[], $10::text[], $11::text[], $12::text[],
                             $21::text[], $22::text[], $23::text[])
                   AS new (id, generation, capacity, used, model, wiring, pinned, adjustments, bookings, slices, slices_capacity)
                 WHERE n.id = new.id
             )
             INSERT INTO devices (node, slot, id, memory_mib, present, used_milli, used_memory_mib, used_whole)
             SELECT * FROM unnest($13::bigint[], $14::int[], $15::text[], $16::bigint[], $17::bool[],
                                  $18::bigint[], $19::bigint[], $20::bigint[])
             ON CONFLICT (node, slot) DO UPDATE
             SET memory_mib = excluded.memory_mib, present = excluded.present, used_milli = excluded.used_milli,
                 used_memory_mib = excluded.used_memory_mib, used_whole = excluded.used_whole",
            column(&queues, |(name, _)| name.as_str()) as _,
            &column(&queues, |(_, queue)| to_json(&queue.limit)),
            &column(&queues, |(_, queue)| to_json(&queue.used)),
            column(&queues, |(_, queue)| queue.parent.as_deref()) as _,
            &column(&nodes, |node| node.id.0),
            &column(&nodes, |node| node.after.generation),
            column(&nodes, |node| json_if_changed(&node.before.capacity, &node.after.capacity)) as _,
            &column(&nodes, |node| to_json(&node.after.used)),
            column(&nodes, |node| &*node.after.model) as _,
            column(&nodes, |node| json_if_changed(&node.before.device_topology, &node.after.device_topology)) as _,
            column(&nodes, |node| unless_empty(&node.after.pinned)) as _,
            column(&nodes, |node| node.after.adjustments.as_ref().map(to_json)) as _,
            &column(&cards, |changed| changed.node.0),
            &column(&cards, |changed| changed.slot),
            column(&cards, |changed| &*changed.card.id) as _,
            &column(&cards, |changed| i64::from(changed.card.memory_mib)),
            &column(&cards, |changed| changed.card.present),
            &column(&cards, |changed| changed.card.used.milli),
            &column(&cards, |changed| changed.card.used.memory_mib),
            &column(&cards, |changed| changed.card.used.whole),
            column(&nodes, |node| node.after.bookings.as_ref().map(to_json)) as _,
            column(&nodes, |node| json_if_changed(&node.before.devices, &node.after.devices)) as _,
            column(&nodes, |node| node.after.devices.as_ref().map(|_| to_json(&node.after.extra_capacity()))) as _,
        )
        .execute(connection)
        .await
        .step("writing usage")?;
        Ok(())
    }

    fn changed_queues(&self) -> Vec<(&String, &QueueUsage)> {
        let queues = self.usage.queues.iter();
        queues.filter(|(name, queue)| self.before.queues[*name] != **queue).collect()
    }

    fn changed_nodes(&self) -> Vec<ChangedNode<'_>> {
        self.usage
            .nodes
            .iter()
            .map(|(id, after)| ChangedNode { id: *id, before: &self.before.nodes[id], after })
            .filter(|node| node.before != node.after)
            .collect()
    }
}

fn changed_cards<'a>(nodes: &[ChangedNode<'a>]) -> Vec<ChangedCard<'a>> {
    let mut cards = Vec::new();
    for node in nodes {
        for (slot, card) in node.after.cards.iter().enumerate() {
            if node.before.cards.get(slot) != Some(card) {
                cards.push(ChangedCard { node: node.id, slot: slot as i32, card });
            }
        }
    }
    cards
}

/// Spares sending a large value that rarely changes.
fn json_if_changed<T: PartialEq + serde::Serialize>(before: &T, after: &T) -> Option<String> {
    (before != after).then(|| to_json(after))
}
