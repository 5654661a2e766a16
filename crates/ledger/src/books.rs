//! The books of queues, nodes and cards: read, locked, and written back.

use std::collections::BTreeSet;

use berth_model::amounts::MICROS_PER_GPU;
use berth_model::cards::{Card, CardUsage};
use berth_model::node::{Capacity, NodeId};
use berth_model::usage::{ClusterUsage, NodeUsage, QueueUsage};
use sqlx::PgConnection;

use crate::Result;
use crate::claims::{or_empty, unless_empty};
use crate::error::{Step, from_json, to_json};

/// The books of the nodes in `ids`, or of all, with their names. One statement, so one moment.
pub async fn read_nodes(
    connection: &mut PgConnection,
    ids: Option<&[i64]>,
) -> Result<Vec<(NodeId, String, NodeUsage)>> {
    type CardRow = (String, i64, bool, i64, i64, i64);
    type Rare = Option<String>;
    type Row = (i64, String, i64, String, Rare, Rare, Rare, String, String, Vec<CardRow>);
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT id, name, generation, model, wiring, pinned, adjustments, capacity::text, used::text, ARRAY(
             SELECT (d.id, memory_mib, present, used_milli, used_memory_mib, used_whole)
             FROM devices d WHERE d.node = n.id ORDER BY slot
         )
         FROM node_books n WHERE $1::bigint[] IS NULL OR id = ANY ($1) ORDER BY id",
    )
    .bind(ids)
    .fetch_all(connection)
    .await
    .step("reading nodes' books")?;
    let card = |(id, card_mib, present, milli, memory_mib, whole): (_, i64, _, _, _, _)| Card {
        id,
        memory_mib: card_mib as u32,
        present,
        used: CardUsage { milli, memory_mib, whole },
    };
    let book =
        |(id, name, generation, model, device_topology, pinned, adjustments, capacity, used, cards): Row| {
            let cards = cards.into_iter().map(card).collect();
            Ok((
                NodeId(id),
                name,
                NodeUsage {
                    generation,
                    capacity: from_json(&capacity)?,
                    used: from_json(&used)?,
                    cards,
                    model: model.into(),
                    device_topology: device_topology.as_deref().map(from_json).transpose()?,
                    pinned: or_empty(pinned.as_deref())?,
                    adjustments: or_empty(adjustments.as_deref())?,
                },
            ))
        };
    rows.into_iter().map(book).collect()
}

pub async fn read_queues(connection: &mut PgConnection) -> Result<Vec<(String, QueueUsage)>> {
    let rows = sqlx::query_as("SELECT name, parent, limits::text, used::text FROM queue_books");
    rows.fetch_all(connection)
        .await
        .step("reading queues' books")?
        .into_iter()
        .map(queue_book)
        .collect()
}

fn queue_book(
    (name, parent, limit, used): (String, Option<String>, String, String),
) -> Result<(String, QueueUsage)> {
    Ok((name, QueueUsage { parent, limit: from_json(&limit)?, used: from_json(&used)? }))
}

/// What the nodes offer together.
pub async fn read_capacity(connection: &mut PgConnection) -> Result<Capacity> {
    let rows = sqlx::query_as(
        "SELECT model, capacity::text, count(*), sum((SELECT count(*) FROM devices WHERE node = n.id AND present))::bigint
         FROM node_books n WHERE generation > 0 GROUP BY model, capacity",
    );
    let rows: Vec<(String, String, i64, i64)> =
        rows.fetch_all(connection).await.step("summing the nodes")?;
    let mut capacity = Capacity::default();
    for (model, each, nodes, cards) in rows {
        capacity.nodes += nodes as usize;
        capacity.amounts.add_all(&from_json(&each)?, nodes.into());
        capacity.amounts.add_gpus(&model, i128::from(cards) * MICROS_PER_GPU);
    }
    Ok(capacity)
}

/// Books that this transaction may change. [`Locked::store`] writes what differs.
pub struct Locked {
    pub books: ClusterUsage,
    before: ClusterUsage,
}

impl Locked {
    /// For books whose tables are locked.
    pub fn of(books: ClusterUsage) -> Self {
        Self { before: books.clone(), books }
    }

    /// Takes the rows in a fixed order, so that writers queue and never deadlock. A queue's
    /// ancestors are taken with it.
    pub async fn take(
        connection: &mut PgConnection,
        queues: BTreeSet<&str>,
        nodes: BTreeSet<NodeId>,
    ) -> Result<Self> {
        let mut books = ClusterUsage::default();
        if !queues.is_empty() {
            let rows = sqlx::query_as(
                "WITH RECURSIVE wanted (name) AS (
                     SELECT unnest($1::text[]) COLLATE \"C\" UNION SELECT parent FROM queue_books JOIN wanted USING (name)
                 )
                 SELECT name, parent, limits::text, used::text FROM queue_books
                 WHERE name = ANY (ARRAY(SELECT name FROM wanted)) ORDER BY name FOR NO KEY UPDATE",
            );
            let rows = rows
                .bind(Vec::from_iter(queues))
                .fetch_all(&mut *connection)
                .await
                .step("locking queues")?;
            books.queues = rows.into_iter().map(queue_book).collect::<Result<_>>()?;
        }
        if !nodes.is_empty() {
            let ids: Vec<i64> = nodes.into_iter().map(|id| id.0).collect();
            let lock = sqlx::query(
                "SELECT count(*) FROM (SELECT FROM node_books WHERE id = ANY ($1) ORDER BY id FOR NO KEY UPDATE) AS locked",
            );
            lock.bind(&ids).execute(&mut *connection).await.step("locking nodes")?;
            // A later statement, so that it sees the cards as the lock's last holder left them.
            books.nodes = read_nodes(connection, Some(&ids))
                .await?
                .into_iter()
                .map(|(id, _, book)| (id, book))
                .collect();
        }
        Ok(Self::of(books))
    }

    /// Sums what is used below each locked queue that has a limit. Whatever is placed down there
    /// locks that queue too, so the sum cannot rise meanwhile.
    pub async fn sum_below_limits(&mut self, connection: &mut PgConnection) -> Result<()> {
        let limited = self.books.queues.iter().filter(|(_, book)| !book.limit.is_empty());
        let limited: Vec<&str> = limited.map(|(name, _)| name.as_str()).collect();
        if limited.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query_as(
            "WITH RECURSIVE below (top, name, used) AS (
                 SELECT parent, name, used FROM queue_books WHERE parent = ANY ($1)
                 UNION SELECT top, q.name, q.used FROM below JOIN queue_books q ON q.parent = below.name
             )
             SELECT top, used::text FROM below",
        );
        let rows: Vec<(String, String)> =
            rows.bind(limited).fetch_all(connection).await.step("summing child queues")?;
        for (top, used) in rows {
            self.books.below.entry(top).or_default().add_all(&from_json(&used)?, 1);
        }
        Ok(())
    }

    pub async fn store(&self, connection: &mut PgConnection) -> Result<()> {
        if self.books.queues.is_empty() && self.books.nodes.is_empty() {
            return Ok(());
        }
        let queues: Vec<_> = self
            .books
            .queues
            .iter()
            .filter(|(name, book)| self.before.queues[*name] != **book)
            .collect();
        let nodes: Vec<_> =
            self.books.nodes.iter().filter(|(id, book)| self.before.nodes[*id] != **book).collect();
        let cards = nodes.iter().flat_map(|&(id, book)| {
            let before = &self.before.nodes[id].cards;
            let changed = book
                .cards
                .iter()
                .enumerate()
                .filter(move |(slot, card)| before.get(*slot) != Some(card));
            changed.map(move |(slot, card)| (id.0, slot as i32, card))
        });
        let cards: Vec<(i64, i32, &Card)> = cards.collect();
        sqlx::query(
            "WITH queues AS (
                 UPDATE queue_books q SET limits = new.limits::jsonb, used = new.used::jsonb, parent = new.parent
                 FROM unnest($1::text[], $2::text[], $3::text[], $16::text[]) AS new (name, limits, used, parent)
                 WHERE q.name = new.name
             ), nodes AS (
                 UPDATE node_books n
                 SET generation = new.generation, capacity = coalesce(new.capacity::jsonb, n.capacity), used = new.used::jsonb,
                     model = new.model, wiring = nullif(coalesce(new.wiring, n.wiring), 'null'), pinned = new.pinned, adjustments = new.adjustments
                 FROM unnest($4::bigint[], $5::bigint[], $6::text[], $7::text[], $17::text[], $18::text[], $19::text[], $20::text[])
                   AS new (id, generation, capacity, used, model, wiring, pinned, adjustments)
                 WHERE n.id = new.id
             )
             INSERT INTO devices (node, slot, id, memory_mib, present, used_milli, used_memory_mib, used_whole)
             SELECT * FROM unnest($8::bigint[], $9::int[], $10::text[], $11::bigint[], $12::bool[], $13::bigint[], $14::bigint[], $15::bigint[])
             ON CONFLICT (node, slot) DO UPDATE
             SET memory_mib = excluded.memory_mib, present = excluded.present, used_milli = excluded.used_milli,
                 used_memory_mib = excluded.used_memory_mib, used_whole = excluded.used_whole",
        )
        .bind(column(&queues, |(name, _)| name.as_str()))
        .bind(column(&queues, |(_, book)| to_json(&book.limit)))
        .bind(column(&queues, |(_, book)| to_json(&book.used)))
        .bind(column(&nodes, |(id, _)| id.0))
        .bind(column(&nodes, |(_, book)| book.generation))
        .bind(column(&nodes, |(id, book)| (book.capacity != self.before.nodes[*id].capacity).then(|| to_json(&book.capacity))))
        .bind(column(&nodes, |(_, book)| to_json(&book.used)))
        .bind(column(&cards, |(node, ..)| *node))
        .bind(column(&cards, |(_, slot, _)| *slot))
        .bind(column(&cards, |(.., card)| card.id.as_str()))
        .bind(column(&cards, |(.., card)| i64::from(card.memory_mib)))
        .bind(column(&cards, |(.., card)| card.present))
        .bind(column(&cards, |(.., card)| card.used.milli))
        .bind(column(&cards, |(.., card)| card.used.memory_mib))
        .bind(column(&cards, |(.., card)| card.used.whole))
        .bind(column(&queues, |(_, book)| book.parent.as_deref()))
        .bind(column(&nodes, |(_, book)| &*book.model))
        .bind(column(&nodes, |(id, book)| (book.device_topology != self.before.nodes[*id].device_topology).then(|| to_json(&book.device_topology))))
        .bind(column(&nodes, |(_, book)| unless_empty(&book.pinned)))
        .bind(column(&nodes, |(_, book)| book.adjustments.as_ref().map(to_json)))
        .execute(connection)
        .await
        .map(drop)
        .step("writing the books")
    }
}

/// One column of `rows`, as an array parameter.
pub fn column<'a, R, T>(rows: &'a [R], field: impl FnMut(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}
