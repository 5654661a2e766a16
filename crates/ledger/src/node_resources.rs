//! Nodes' capacity and usage: listed, checked against the allocations, and adjusted by hand.

use std::collections::BTreeSet;

use berth_lifecycle::journal::JournalEntry;
use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::node::NodeId;
use berth_model::usage::NodeUsage;
use sqlx::PgConnection;

use crate::allocations::ChargeRow;
use crate::audit::compare_node;
use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::requests::{self, RequestId};
use crate::usage::{LockedUsage, read_nodes};
use crate::{Error, Ledger, Result, journal};

/// A page of nodes, in order of name.
#[derive(Clone, Copy)]
pub struct NodePage<'a> {
    /// Empty for all nodes.
    pub names: &'a [String],
    pub after: &'a str,
    pub limit: u32,
}

pub struct CheckedNode {
    pub name: String,
    /// After the fix, if there was one.
    pub usage: NodeUsage,
    pub differences: Vec<String>,
}

/// Fails if any of the names is unknown, even one that sorts on another page.
async fn find_ids(connection: &mut PgConnection, page: NodePage<'_>) -> Result<Vec<i64>> {
    let unknown = sqlx::query_scalar!(
        r#"SELECT unnest($1::text[]) COLLATE "C" AS "name!"
           EXCEPT SELECT name FROM node_books WHERE generation > 0 AND name = ANY ($1)"#,
        page.names,
    )
    .fetch_optional(&mut *connection)
    .await
    .step("looking for nodes")?;
    if let Some(name) = unknown {
        return Err(Error::no_node(&name));
    }
    sqlx::query_scalar!(
        "SELECT id FROM node_books WHERE generation > 0 AND name > $2 AND (cardinality($1::text[]) = 0 OR name = ANY ($1))
         ORDER BY name LIMIT $3",
        page.names,
        page.after,
        i64::from(page.limit),
    )
    .fetch_all(connection)
    .await
    .step("finding nodes")
}

async fn lock_nodes(connection: &mut PgConnection, ids: &[i64]) -> Result<LockedUsage> {
    LockedUsage::lock(connection, BTreeSet::new(), ids.iter().copied().map(NodeId).collect()).await
}

/// Marks the nodes as freed too, since a change by hand may add free capacity.
fn entry_for_nodes(nodes: BTreeSet<NodeId>) -> JournalEntry {
    let mut entry = JournalEntry::default();
    entry.touched.freed_nodes = nodes.clone();
    entry.touched.nodes = nodes;
    entry
}

impl Ledger {
    pub async fn page_of_nodes(&self, page: NodePage<'_>) -> Result<Vec<(String, NodeUsage)>> {
        let mut tx = self.begin_reading().await?;
        let ids = find_ids(&mut tx, page).await?;
        let mut nodes = read_nodes(&mut tx, Some(&ids)).await?;
        tx.commit().await.step("ending a read")?;
        nodes.sort_by(|a, b| a.1.cmp(&b.1));
        Ok(nodes.into_iter().map(|(_, name, usage)| (name, usage)).collect())
    }

    /// With a `fixer`, the name of a token, sets each node's usage to the sum of its allocations
    /// and adjustments.
    pub async fn check_nodes(
        &self,
        page: NodePage<'_>,
        fixer: Option<&str>,
    ) -> Result<Vec<CheckedNode>> {
        let mut tx = match fixer {
            Some(_) => self.pool.begin().await.step("beginning to fix nodes")?,
            None => self.begin_reading().await?,
        };
        let ids = find_ids(&mut tx, page).await?;
        let mut locked = lock_nodes(&mut tx, if fixer.is_some() { &ids } else { &[] }).await?;
        let mut nodes = read_nodes(&mut tx, Some(&ids)).await?;
        nodes.sort_by(|a, b| a.1.cmp(&b.1));
        let mut counted: HashMap<NodeId, NodeUsage> =
            nodes.iter().map(|(id, _, usage)| (*id, usage.without_pods())).collect();
        let charges = sqlx::query_as!(
            ChargeRow,
            r#"SELECT queue, node, resources::text AS "resources!", cards::text AS "cards!", gpu_micros, model, cores, resource_claims
               FROM claims WHERE node = ANY ($1)"#,
            &ids,
        )
        .fetch_all(&mut *tx)
        .await
        .step("reading allocations")?;
        for charge in charges {
            let placement = charge.placement()?;
            if let Some(usage) = counted.get_mut(&placement.node) {
                usage.add(&placement);
            }
        }

        let mut checked = Vec::new();
        let mut fixed = BTreeSet::new();
        let mut events = Vec::new();
        for (id, name, mut usage) in nodes {
            let differences = compare_node(&name, &usage, &counted[&id]);
            if fixer.is_some() && !differences.is_empty() {
                usage = counted[&id].clone();
                fixed.insert(id);
                events.push(AuditEvent::new("fixed", "Node", "", &name));
            }
            checked.push(CheckedNode { name, usage, differences });
        }
        if let Some(actor) = fixer.filter(|_| !fixed.is_empty()) {
            locked.usage.nodes = counted;
            locked.store(&mut tx).await?;
            audit_log::record(&mut tx, actor, &events).await?;
            journal::write(&mut tx, &entry_for_nodes(fixed)).await?;
        }
        tx.commit().await.step("ending a check of nodes")?;
        Ok(checked)
    }

    /// Applies `change` to a node's usage. Returns the result of `summarize` before and after.
    pub async fn adjust_node(
        &self,
        request: RequestId<'_>,
        node: &str,
        change: impl FnOnce(&NodeUsage) -> Result<NodeUsage, FieldError>,
        summarize: fn(&NodeUsage) -> Amounts,
    ) -> Result<(Amounts, Amounts)> {
        let mut tx = self.pool.begin().await.step("beginning to adjust a node")?;
        if let Some(response) = requests::earlier_response(&mut tx, request.id).await? {
            return Ok(response);
        }
        let ids =
            find_ids(&mut tx, NodePage { names: &[node.to_owned()], after: "", limit: 1 }).await?;
        let mut locked = lock_nodes(&mut tx, &ids).await?;
        let (id, usage) =
            locked.usage.nodes.iter_mut().next().ok_or_else(|| Error::no_node(node))?;
        let changed = change(usage).map_err(|error| error.in_object(0, format!("Node {node}")))?;
        let response = (summarize(usage), summarize(&changed));
        if changed != *usage {
            let mut entry = entry_for_nodes(BTreeSet::from([*id]));
            entry.touched.inventory = changed.generation != usage.generation;
            entry.counts.gpus = changed.present_cards() as i64 - usage.present_cards() as i64;
            *usage = changed;
            locked.store(&mut tx).await?;
            let event = AuditEvent::new("adjusted", "Node", "", node);
            audit_log::record(&mut tx, request.actor, &[event]).await?;
            journal::write(&mut tx, &entry).await?;
        }
        requests::store_response(&mut tx, request.id, &response).await?;
        tx.commit().await.step("committing an adjustment")?;
        Ok(response)
    }
}
