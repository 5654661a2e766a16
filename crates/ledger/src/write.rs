//! A write other than a placement. It gathers its effects on the books, and makes them last, so
//! that it takes locks in the same order as a commit and holds the contended ones briefly.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::AllocationMeta;
use berth_model::error::FieldError;
use berth_model::node::{Inventory, NodeId};
use berth_model::pod::Outcome;
use berth_model::prebound::{NamedCard, place_prebound};
use berth_model::queue::QueueSpec;
use berth_model::reason::counted;
use berth_model::request::Removal;
use berth_model::shape::Shape;
use berth_model::placement::Placement;
use berth_model::{HashMap, names};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::{Locked, column};
use crate::claims::{self, NewClaim};
use crate::error::Step;
use crate::journal::Entry;

/// The advisory lock that keeps references between objects true ("berthref" in ASCII).
const REFERENCES_LOCK: i64 = 0x6265_7274_6872_6566;

/// What a write does to the objects that others refer to.
#[derive(Clone, Copy)]
pub enum References {
    Uses,
    Changes,
}

/// A pod that arrived with a node.
pub struct Fact {
    pub pod: Uuid,
    pub attempt: i32,
    pub node: String,
    pub queue: String,
    pub shape: Arc<Shape>,
    pub named_cards: Vec<NamedCard>,
    pub duration_ms: Option<i64>,
    pub terms: AllocationMeta,
    pub is_mirrored: bool,
}

pub struct Write<'c> {
    pub connection: &'c mut PgConnection,
    pub entry: Entry,
    pub facts: Vec<Fact>,
    pub released: Vec<(String, Placement)>,
    /// Claims that were resized: each with its queue, as it was and as it is.
    pub rebooked: Vec<(String, Placement, Placement)>,
    /// Nodes that were restated. One with no inventory keeps its own.
    pub inventories: Vec<(String, Option<Inventory>)>,
    /// Queues that were restated, or removed.
    pub limits: Vec<(String, QueueSpec)>,
    pub removes_queues: bool,
    pub removed_nodes: Vec<Removal>,
    /// Running members of gangs that have failed, and belong to no Job.
    pub failed_members: Vec<Uuid>,
    /// For each Job that may need new pods, the indexes of those that ended, and how.
    pub jobs_to_advance: BTreeMap<Uuid, Vec<(u32, Option<Outcome>)>>,
}

impl<'c> Write<'c> {
    /// `connection` must be in a transaction.
    pub async fn begin(connection: &'c mut PgConnection, references: References) -> Result<Self> {
        let lock = match references {
            References::Uses => "SELECT pg_advisory_xact_lock_shared($1)",
            References::Changes => "SELECT pg_advisory_xact_lock($1)",
        };
        sqlx::query(lock)
            .bind(REFERENCES_LOCK)
            .execute(&mut *connection)
            .await
            .step("waiting for other writes")?;
        Ok(Self {
            connection,
            entry: Entry::default(),
            facts: Vec::new(),
            released: Vec::new(),
            rebooked: Vec::new(),
            inventories: Vec::new(),
            limits: Vec::new(),
            removes_queues: false,
            removed_nodes: Vec::new(),
            failed_members: Vec::new(),
            jobs_to_advance: BTreeMap::new(),
        })
    }

    /// Leaves the transaction ready to commit.
    pub async fn finish(mut self) -> Result<()> {
        self.fail_short_gangs().await?;
        self.advance_jobs().await?;
        let ids = self.open_books().await?;
        let freed = || {
            let resized = self.rebooked.iter().map(|(queue, old, _)| (queue, old));
            resized.chain(self.released.iter().map(|(queue, placement)| (queue, placement)))
        };
        let queues =
            self.facts.iter().map(|fact| &fact.queue).chain(freed().map(|(queue, _)| queue));
        let queues: BTreeSet<&str> =
            queues.chain(self.limits.iter().map(|(queue, _)| queue)).map(String::as_str).collect();
        let nodes: BTreeSet<NodeId> =
            ids.values().copied().chain(freed().map(|(_, at)| at.node)).collect();
        let touched = &mut self.entry.touched;
        touched.queues.extend(queues.iter().map(|queue| (*queue).to_owned()));
        touched.nodes.extend(&nodes);
        let mut locked = Locked::take(self.connection, queues, nodes).await?;
        let books = &mut locked.books;

        for (name, inventory) in &self.inventories {
            let book = books.nodes.get_mut(&ids[name]).expect("its book was opened and locked");
            self.entry.nodes += i64::from(book.generation == 0);
            self.entry.gpus -= book.present_cards() as i64;
            match inventory {
                Some(inventory) => book.restate(inventory),
                None => book.generation += 1,
            }
            self.entry.gpus += book.present_cards() as i64;
            touched.freed_nodes.insert(ids[name]);
        }
        for (queue, spec) in &self.limits {
            if let Some(book) = books.queues.get_mut(queue) {
                (book.limit, book.parent) = (spec.limit.clone(), spec.parent.clone());
            }
            touched.freed_queues.insert(queue.clone());
        }
        self.rebooked.iter().for_each(|(queue, _, new)| books.record(queue, new));
        for (queue, placement) in freed() {
            books.release(queue, placement);
            touched.freed_nodes.insert(placement.node);
            touched.freed_queues.insert(queue.clone());
        }
        touched.churn.ended = self.released.len() as u64;
        touched.claims |= freed().next().is_some() || !self.facts.is_empty();
        touched.inventory = !(self.inventories.is_empty() && self.removed_nodes.is_empty());
        // Whoever has room held on one must hear that it has gone.
        touched.freed_nodes.extend(self.removed_nodes.iter().map(|removal| ids[&removal.key.name]));

        let mut placements = Vec::with_capacity(self.facts.len());
        for fact in &self.facts {
            let book =
                books.nodes.get_mut(&ids[&fact.node]).expect("its book was opened and locked");
            if fact.is_mirrored {
                book.expect_cards(&fact.named_cards);
            }
            let placement = place_prebound(ids[&fact.node], book, &fact.shape, &fact.named_cards);
            books.record(&fact.queue, &placement);
            touched.neighbours.add(&fact.terms.attributes);
            placements.push(placement);
        }
        for removal in &self.removed_nodes {
            let book = &books.nodes[&ids[&removal.key.name]];
            self.entry.nodes -= 1;
            self.entry.gpus -= book.present_cards() as i64;
            let running = book.used.get(names::PODS);
            if running > 0 {
                let cause = format!(
                    "is in use by {}; delete them first, or pass --force to fail them",
                    counted(running, "running pod")
                );
                return Err(FieldError::new("", cause).of(removal.index, &removal.key).into());
            }
        }

        locked.store(self.connection).await?;
        let new_claims = self.facts.iter().zip(&placements).map(|(fact, placement)| NewClaim {
            pod: fact.pod,
            attempt: fact.attempt,
            has_agent: fact.is_mirrored || locked.books.nodes[&placement.node].has_agent(),
            duration_ms: fact.duration_ms,
            queue: &fact.queue,
            placement,
            terms: fact.terms.clone(),
            plugin_parts: None,
        });
        claims::insert(self.connection, &new_claims.collect::<Vec<_>>()).await?;
        if self.removes_queues {
            close_queue_books(self.connection).await?;
        }
        self.close_books(column(&self.removed_nodes, |removal| ids[&removal.key.name].0)).await?;
        self.entry.write(self.connection).await.map(drop)
    }

    /// Makes the books that do not exist yet, and gives the id of each node that is named.
    async fn open_books(&mut self) -> Result<HashMap<String, NodeId>> {
        let queues = self
            .facts
            .iter()
            .map(|fact| &fact.queue)
            .chain(self.limits.iter().map(|(queue, _)| queue));
        let queues: BTreeSet<&str> = queues.map(String::as_str).collect();
        if !queues.is_empty() {
            let open = sqlx::query(
                "INSERT INTO queue_books (name) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING",
            );
            open.bind(Vec::from_iter(queues))
                .execute(&mut *self.connection)
                .await
                .step("opening queues' books")?;
        }

        let names = self
            .inventories
            .iter()
            .map(|(name, _)| name)
            .chain(self.facts.iter().map(|fact| &fact.node));
        let mut seen = BTreeSet::new();
        let names = names.chain(self.removed_nodes.iter().map(|removal| &removal.key.name));
        let names: Vec<&str> =
            names.map(String::as_str).filter(|name| seen.insert(*name)).collect();
        if names.is_empty() {
            return Ok(HashMap::default());
        }
        let open = sqlx::query(
            "INSERT INTO node_books (name) SELECT unnest($1::text[]) ON CONFLICT DO NOTHING",
        );
        open.bind(&names).execute(&mut *self.connection).await.step("opening nodes' books")?;
        let ids =
            sqlx::query_as("SELECT name, id FROM node_books WHERE name = ANY ($1)").bind(&names);
        let ids: Vec<(String, i64)> =
            ids.fetch_all(&mut *self.connection).await.step("finding nodes")?;
        Ok(ids.into_iter().map(|(name, id)| (name, NodeId(id))).collect())
    }

    async fn close_books(&mut self, nodes: Vec<i64>) -> Result<()> {
        if nodes.is_empty() {
            return Ok(());
        }
        let close = sqlx::query(
            "WITH cards AS (DELETE FROM devices WHERE node = ANY ($1)) DELETE FROM node_books WHERE id = ANY ($1)",
        );
        close.bind(nodes).execute(&mut *self.connection).await.map(drop).step("removing nodes")
    }
}

/// Deletes the books that have no queue and no pod. The write must be one that changes references,
/// so that no other has opened a book that it has yet to lock.
async fn close_queue_books(connection: &mut PgConnection) -> Result<()> {
    let close = sqlx::query(
        "DELETE FROM queue_books WHERE used = '{}'
         AND name IN (SELECT name FROM queue_books EXCEPT SELECT name FROM objects WHERE kind = 'Queue')",
    );
    close.execute(connection).await.map(drop).step("closing queues' books")
}
