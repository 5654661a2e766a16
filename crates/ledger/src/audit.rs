//! Recomputes every counter from the claims.

use std::collections::BTreeSet;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::cards::CardUsage;
use berth_model::node::NodeId;
use berth_model::usage::{ClusterUsage, NodeUsage};
use berth_model::HashMap;
use futures_util::TryStreamExt;
use sqlx::PgConnection;

use crate::books::{Locked, read_nodes, read_queues};
use crate::changes::{self, Deed};
use crate::claims::ClaimRow;
use crate::error::Step;
use crate::journal::Entry;
use crate::write::{References, Write};
use crate::{Ledger, Result};

#[derive(Debug, Default)]
pub struct Audit {
    pub claims: u64,
    pub nodes: u64,
    pub queues: u64,
    /// A line for each counter that disagrees.
    pub differences: Vec<String>,
}

impl Ledger {
    /// Looks at one moment, and blocks nobody. With a `fixer`, stops other writes meanwhile and
    /// sets each counter to what the claims add up to, in that token's name.
    pub async fn audit(&self, fixer: Option<&str>) -> Result<Audit> {
        let fix = fixer.is_some();
        let mut tx = match fix {
            true => self.pool.begin().await.step("beginning an audit")?,
            false => self.begin_reading().await?,
        };
        if fix {
            Write::begin(&mut tx, References::Changes).await?;
            let lock = sqlx::query("LOCK TABLE pods, queue_books, node_books IN EXCLUSIVE MODE");
            lock.execute(&mut *tx).await.step("locking the books")?;
        }
        let mut audit = Audit::default();
        check_strays(&mut tx, fix, &mut audit).await?;
        let recounted = recount_books(&mut tx, &mut audit).await?;
        let mut corrections = recount_tallies(&mut tx, &mut audit).await?;
        if let Some(actor) = fixer.filter(|_| !audit.differences.is_empty()) {
            changes::record(&mut tx, actor, &[Deed::new("fixed", "Ledger", "", "counters")])
                .await?;
            recounted.store(&mut tx).await?;
            corrections.touched.everything = true;
            corrections.write(&mut tx).await?;
        }
        tx.commit().await.step("ending an audit")?;
        Ok(audit)
    }
}

/// A claim whose pod has finished or gone, or that names a book or card that does not exist.
/// Fixing it frees the room; a pod that loses its claim waits again.
async fn check_strays(connection: &mut PgConnection, fix: bool, audit: &mut Audit) -> Result<()> {
    let strays: Vec<(uuid::Uuid, String)> = sqlx::query_as(
        "SELECT pod, problem FROM (
             SELECT pod, CASE WHEN (p.uid IS NULL AND state <> 'deleted') OR outcome IS NOT NULL THEN 'its pod has finished or gone'
                              WHEN n.id IS NULL THEN 'its node is gone'
                              WHEN q.name IS NULL THEN 'its queue has no book'
                              WHEN EXISTS (SELECT FROM jsonb_array_elements(cards) AS card WHERE NOT EXISTS (
                                  SELECT FROM devices d WHERE d.node = c.node AND slot = (card->>'slot')::int
                              )) THEN 'one of its cards is gone' END AS problem
             FROM claims c LEFT JOIN pods p ON p.uid = c.pod LEFT JOIN node_books n ON n.id = c.node
             LEFT JOIN queue_books q ON q.name = c.queue
         ) AS checked WHERE problem IS NOT NULL ORDER BY pod",
    )
    .fetch_all(&mut *connection)
    .await
    .step("checking claims")?;
    audit
        .differences
        .extend(strays.iter().map(|(pod, problem)| format!("claim of pod {pod}: {problem}")));
    if fix {
        let delete = sqlx::query("WITH booked AS (DELETE FROM device_bookings WHERE pod = ANY ($1)) DELETE FROM claims WHERE pod = ANY ($1)")
            .bind(crate::books::column(&strays, |(pod, _)| *pod));
        delete.execute(connection).await.step("removing stray claims")?;
    }
    Ok(())
}

async fn recount_books(connection: &mut PgConnection, audit: &mut Audit) -> Result<Locked> {
    let nodes = read_nodes(connection, None).await?;
    let mut queues = read_queues(connection).await?;
    queues.sort_by(|a, b| a.0.cmp(&b.0));
    // A book outlives its queue.
    let live = sqlx::query_scalar("SELECT count(*) FROM objects WHERE kind = 'Queue'");
    let live: i64 = live.fetch_one(&mut *connection).await.step("counting queues")?;
    (audit.nodes, audit.queues) = (nodes.len() as u64, live as u64);
    let by_id: HashMap<NodeId, _> = nodes.iter().map(|(id, _, book)| (*id, book.clone())).collect();
    let mut recounted = Locked::of(ClusterUsage {
        nodes: by_id,
        queues: queues.iter().cloned().collect(),
        ..ClusterUsage::default()
    });

    let books = &mut recounted.books;
    books.queues.values_mut().for_each(|book| book.used = Amounts::default());
    books.nodes.values_mut().for_each(|book| *book = book.without_pods());
    let claims = sqlx::query_as(concat!("SELECT ", claim_columns!(), " FROM claims c"));
    let mut claims = claims.fetch(connection);
    while let Some(claim) = claims.try_next().await.step("reading claims")? as Option<ClaimRow> {
        books.record(&claim.queue, &claim.placement()?);
        audit.claims += 1;
    }

    for (name, book) in &queues {
        audit.differences.extend(compare(
            &format!("queue {name}"),
            &book.used,
            &books.queues[name].used,
        ));
    }
    for (id, name, book) in &nodes {
        audit.differences.extend(compare_node(name, book, &books.nodes[id]));
    }
    Ok(recounted)
}

pub fn compare_node(name: &str, recorded: &NodeUsage, counted: &NodeUsage) -> Vec<String> {
    let (owner, mut differences) = (format!("node {name}"), Vec::new());
    if recorded == counted {
        return differences;
    }
    let of_cores = |book: &NodeUsage| -> Amounts {
        book.pinned
            .iter()
            .map(|(core, milli)| (format!("core {core}"), i128::from(*milli)))
            .collect()
    };
    differences.extend(compare(&owner, &recorded.used, &counted.used));
    differences.extend(compare(&owner, &of_cores(recorded), &of_cores(counted)));
    let of_card = |CardUsage { milli, memory_mib, whole }| -> Amounts {
        let amounts = [("milli", milli), ("memoryMiB", memory_mib), ("whole claims", whole)];
        amounts.into_iter().map(|(name, amount)| (name, i128::from(amount))).collect()
    };
    for (card, counted) in recorded.cards.iter().zip(&counted.cards) {
        let owner = format!("{owner} device {}", card.id);
        differences.extend(compare(&owner, &of_card(card.used), &of_card(counted.used)));
    }
    differences
}

fn compare(owner: &str, recorded: &Amounts, counted: &Amounts) -> Vec<String> {
    let resources: BTreeSet<&str> =
        recorded.iter().chain(counted.iter()).map(|(resource, _)| resource).collect();
    let line = |resource| {
        let [recorded, counted] =
            [recorded, counted].map(|amounts| format_amount(resource, amounts.get(resource)));
        format!("{owner}: {resource} is recorded as {recorded}, but its claims add up to {counted}")
    };
    resources.into_iter().filter(|own| recorded.get(own) != counted.get(own)).map(line).collect()
}

/// Gives the entry that would set them right.
async fn recount_tallies(connection: &mut PgConnection, audit: &mut Audit) -> Result<Entry> {
    let (recorded, counted): (Vec<i64>, Vec<i64>) = sqlx::query_as(
        "SELECT (SELECT ARRAY[sum(pending), sum(finished), sum(nodes), sum(gpus)]::bigint[] FROM tallies), ARRAY[
             (SELECT count(*) FROM pods WHERE outcome IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)),
             (SELECT count(*) FROM pods WHERE outcome IS NOT NULL),
             (SELECT count(*) FROM objects WHERE kind = 'Node'),
             (SELECT count(*) FROM devices WHERE present)
         ]",
    )
    .fetch_one(connection)
    .await
    .step("counting pods and nodes")?;
    let mut entry = Entry::default();
    let tallies = [
        ("pending pods", &mut entry.pending),
        ("finished pods", &mut entry.finished),
        ("nodes", &mut entry.nodes),
        ("GPUs", &mut entry.gpus),
    ];
    for ((name, correction), (recorded, counted)) in
        tallies.into_iter().zip(recorded.into_iter().zip(counted))
    {
        *correction = counted - recorded;
        if counted != recorded {
            audit
                .differences
                .push(format!("status: {name} is recorded as {recorded}, but there are {counted}"));
        }
    }
    Ok(entry)
}
