//! `berth audit`: recomputes every counter from the allocations.

use std::collections::BTreeSet;

use berth_lifecycle::journal::{Counts, JournalEntry};
use berth_model::amounts::{Amounts, format_amount};
use berth_model::cards::CardUsage;
use berth_model::usage::{ClusterUsage, NodeUsage};
use futures_util::TryStreamExt;
use sqlx::PgConnection;

use crate::allocations::ChargeRow;
use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::sql::column;
use crate::transaction::CatalogLock;
use crate::usage::{LockedUsage, read_nodes, read_queues};
use crate::{Ledger, Result, journal};

#[derive(Debug, Default)]
pub struct Audit {
    pub allocations: u64,
    pub nodes: u64,
    pub queues: u64,
    /// A line for each counter that disagrees.
    pub differences: Vec<String>,
}

impl Ledger {
    /// Reads one snapshot, and blocks nobody. With a `fixer`, the name of a token, blocks other
    /// writes and sets each counter to the sum of the allocations.
    pub async fn audit(&self, fixer: Option<&str>) -> Result<Audit> {
        match fixer {
            Some(actor) => self.audit_and_fix(actor).await,
            None => self.audit_only().await,
        }
    }

    async fn audit_only(&self) -> Result<Audit> {
        let mut tx = self.begin_reading().await?;
        let mut audit = Audit::default();
        find_orphans(&mut tx, &mut audit).await?;
        recount_usage(&mut tx, &mut audit).await?;
        recount_objects(&mut tx, &mut audit).await?;
        tx.commit().await.step("ending an audit")?;
        Ok(audit)
    }

    async fn audit_and_fix(&self, actor: &str) -> Result<Audit> {
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        let connection = tx.connection();
        let lock = sqlx::query("LOCK TABLE pods, queue_books, node_books IN EXCLUSIVE MODE");
        lock.execute(&mut *connection).await.step("locking usage")?;
        let mut audit = Audit::default();
        let orphans = find_orphans(connection, &mut audit).await?;
        // A pod that loses its allocation waits again.
        sqlx::query!(
            "WITH devices AS (DELETE FROM device_bookings WHERE pod = ANY ($1)) DELETE FROM claims WHERE pod = ANY ($1)",
            &orphans,
        )
        .execute(&mut *connection)
        .await
        .step("removing stray allocations")?;
        let recounted = recount_usage(connection, &mut audit).await?;
        let counts = recount_objects(connection, &mut audit).await?;
        if !audit.differences.is_empty() {
            let event = AuditEvent::new("fixed", "Ledger", "", "counters");
            audit_log::record(connection, actor, &[event]).await?;
            recounted.store(connection).await?;
            let mut entry = JournalEntry { counts, ..JournalEntry::default() };
            entry.touched.everything = true;
            journal::write(connection, &entry).await?;
        }
        tx.commit().await?;
        Ok(audit)
    }
}

/// Returns the pods of the allocations whose pod has finished, or whose pod, node, queue or card
/// does not exist.
async fn find_orphans(connection: &mut PgConnection, audit: &mut Audit) -> Result<Vec<uuid::Uuid>> {
    let orphans = sqlx::query!(
        r#"SELECT pod AS "pod!", problem AS "problem!" FROM (
               SELECT pod, CASE WHEN (p.uid IS NULL AND state <> 'deleted') OR outcome IS NOT NULL THEN 'its pod has finished or gone'
                                WHEN n.id IS NULL THEN 'its node is gone'
                                WHEN q.name IS NULL THEN 'its queue has no book'
                                WHEN EXISTS (SELECT FROM jsonb_array_elements(cards) AS card WHERE NOT EXISTS (
                                    SELECT FROM devices d WHERE d.node = c.node AND slot = (card->>'slot')::int
                                )) THEN 'one of its cards is gone' END AS problem
               FROM claims c LEFT JOIN pods p ON p.uid = c.pod LEFT JOIN node_books n ON n.id = c.node
               LEFT JOIN queue_books q ON q.name = c.queue
           ) AS checked WHERE problem IS NOT NULL ORDER BY pod"#,
    )
    .fetch_all(connection)
    .await
    .step("checking allocations")?;
    for orphan in &orphans {
        audit.differences.push(format!("claim of pod {}: {}", orphan.pod, orphan.problem));
    }
    Ok(column(&orphans, |orphan| orphan.pod))
}

/// Returns the correct usage, which a caller that has locked the tables may store.
async fn recount_usage(connection: &mut PgConnection, audit: &mut Audit) -> Result<LockedUsage> {
    let nodes = read_nodes(connection, None).await?;
    let mut queues = read_queues(connection).await?;
    queues.sort_by(|a, b| a.0.cmp(&b.0));
    // A usage row outlives its queue, so `queues` may be too long.
    let queue_count =
        sqlx::query_scalar!(r#"SELECT count(*) AS "count!" FROM objects WHERE kind = 'Queue'"#)
            .fetch_one(&mut *connection)
            .await
            .step("counting queues")?;
    audit.nodes = nodes.len() as u64;
    audit.queues = queue_count as u64;
    let mut recounted = LockedUsage::already_locked(ClusterUsage {
        nodes: nodes.iter().map(|(id, _, usage)| (*id, usage.clone())).collect(),
        queues: queues.iter().cloned().collect(),
        ..ClusterUsage::default()
    });

    let counted = &mut recounted.usage;
    for queue in counted.queues.values_mut() {
        queue.used = Amounts::default();
    }
    for node in counted.nodes.values_mut() {
        *node = node.without_pods();
    }
    let mut charges = sqlx::query_as!(
        ChargeRow,
        r#"SELECT queue, node, resources::text AS "resources!", cards::text AS "cards!", gpu_micros, model, cores, resource_claims FROM claims"#,
    )
    .fetch(connection);
    while let Some(charge) = charges.try_next().await.step("reading allocations")? {
        counted.record(&charge.queue, &charge.placement()?);
        audit.allocations += 1;
    }

    for (name, recorded) in &queues {
        let owner = format!("queue {name}");
        audit.differences.extend(compare(&owner, &recorded.used, &counted.queues[name].used));
    }
    for (id, name, recorded) in &nodes {
        audit.differences.extend(compare_node(name, recorded, &counted.nodes[id]));
    }
    Ok(recounted)
}

pub fn compare_node(name: &str, recorded: &NodeUsage, counted: &NodeUsage) -> Vec<String> {
    if recorded == counted {
        return Vec::new();
    }
    let owner = format!("node {name}");
    let mut differences = compare(&owner, &recorded.used, &counted.used);
    differences.extend(compare(&owner, &core_amounts(recorded), &core_amounts(counted)));
    if recorded.bookings != counted.bookings {
        differences
            .push(format!("{owner}: its booked devices are not those of its pods' ResourceClaims"));
    }
    for (card, counted) in recorded.cards.iter().zip(&counted.cards) {
        let owner = format!("{owner} device {}", card.id);
        differences.extend(compare(&owner, &card_amounts(card.used), &card_amounts(counted.used)));
    }
    differences
}

fn core_amounts(node: &NodeUsage) -> Amounts {
    node.pinned.iter().map(|(core, milli)| (format!("core {core}"), i128::from(*milli))).collect()
}

fn card_amounts(card: CardUsage) -> Amounts {
    let amounts =
        [("milli", card.milli), ("memoryMiB", card.memory_mib), ("whole claims", card.whole)];
    amounts.into_iter().map(|(name, amount)| (name, i128::from(amount))).collect()
}

fn compare(owner: &str, recorded: &Amounts, counted: &Amounts) -> Vec<String> {
    let resources: BTreeSet<&str> =
        recorded.iter().chain(counted.iter()).map(|(resource, _)| resource).collect();
    let describe = |resource| {
        let recorded = format_amount(resource, recorded.get(resource));
        let counted = format_amount(resource, counted.get(resource));
        format!("{owner}: {resource} is recorded as {recorded}, but its claims add up to {counted}")
    };
    let differing = resources.into_iter().filter(|name| recorded.get(name) != counted.get(name));
    differing.map(describe).collect()
}

/// Checks the counts that `berth status` shows, and returns the correction to each.
async fn recount_objects(connection: &mut PgConnection, audit: &mut Audit) -> Result<Counts> {
    let row = sqlx::query!(
        r#"SELECT sum(pending)::bigint AS "recorded_pending!", sum(finished)::bigint AS "recorded_finished!",
                  sum(nodes)::bigint AS "recorded_nodes!", sum(gpus)::bigint AS "recorded_gpus!",
                  (SELECT count(*) FROM pods WHERE outcome IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)) AS "pending!",
                  (SELECT count(*) FROM pods WHERE outcome IS NOT NULL) AS "finished!",
                  (SELECT count(*) FROM objects WHERE kind = 'Node') AS "nodes!",
                  (SELECT count(*) FROM devices WHERE present) AS "gpus!"
           FROM tallies"#,
    )
    .fetch_one(connection)
    .await
    .step("counting pods and nodes")?;
    let mut check = |name: &str, recorded: i64, counted: i64| {
        if counted != recorded {
            let line = format!("status: {name} is recorded as {recorded}, but there are {counted}");
            audit.differences.push(line);
        }
        counted - recorded
    };
    Ok(Counts {
        waiting: check("pending pods", row.recorded_pending, row.pending),
        finished: check("finished pods", row.recorded_finished, row.finished),
        nodes: check("nodes", row.recorded_nodes, row.nodes),
        gpus: check("GPUs", row.recorded_gpus, row.gpus),
    })
}
