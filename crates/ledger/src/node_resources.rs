//! Nodes' capacity and usage: read with their differences from the claims, and set by hand.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::node::NodeId;
use berth_model::usage::NodeUsage;
use sqlx::PgConnection;

use crate::audit::compare_node;
use crate::books::{Locked, column, read_nodes};
use crate::calls::{self, Asker};
use crate::changes::{self, Deed};
use crate::claims::ClaimRow;
use crate::error::Step;
use crate::journal::Entry;
use crate::{Error, Ledger, Result};

/// Some nodes, in order of name.
#[derive(Clone, Copy)]
pub struct NodePage<'a> {
    /// All, if empty.
    pub names: &'a [String],
    pub after: &'a str,
    pub limit: u32,
}

pub struct CheckedNode {
    pub name: String,
    /// Once fixed, if it was.
    pub book: NodeUsage,
    pub differences: Vec<String>,
}

/// A name that is no node's is an error, on whichever page.
async fn find(connection: &mut PgConnection, page: NodePage<'_>) -> Result<Vec<i64>> {
    let missing = sqlx::query_scalar(
        "SELECT unnest($1::text[]) COLLATE \"C\" EXCEPT SELECT name FROM node_books WHERE generation > 0 AND name = ANY ($1)",
    );
    let missing = missing.bind(page.names).fetch_optional(&mut *connection).await;
    if let Some::<String>(name) = missing.step("looking for nodes")? {
        return Err(Error::no_node(&name));
    }
    let ids = sqlx::query_scalar(
        "SELECT id FROM node_books WHERE generation > 0 AND name > $2 AND (cardinality($1::text[]) = 0 OR name = ANY ($1))
         ORDER BY name LIMIT $3",
    );
    let ids = ids.bind(page.names).bind(page.after).bind(i64::from(page.limit));
    ids.fetch_all(connection).await.step("finding nodes")
}

fn touching(nodes: impl IntoIterator<Item = NodeId>) -> Entry {
    let mut entry = Entry::default();
    entry.touched.nodes.extend(nodes);
    entry.touched.freed_nodes.clone_from(&entry.touched.nodes);
    entry
}

impl Ledger {
    pub async fn page_of_nodes(&self, page: NodePage<'_>) -> Result<Vec<(String, NodeUsage)>> {
        let mut tx = self.begin_reading().await?;
        let ids = find(&mut tx, page).await?;
        let nodes = read_nodes(&mut tx, Some(&ids)).await?;
        tx.commit().await.step("ending a read")?;
        let nodes: std::collections::BTreeMap<_, _> =
            nodes.into_iter().map(|(_, name, book)| (name, book)).collect();
        Ok(nodes.into_iter().collect())
    }

    /// With a `fixer`, sets their usage to what their claims and adjustments add up to.
    pub async fn check_nodes(
        &self,
        page: NodePage<'_>,
        fixer: Option<&str>,
    ) -> Result<Vec<CheckedNode>> {
        let mut tx = match fixer {
            Some(_) => self.pool.begin().await.step("beginning to fix nodes")?,
            None => self.begin_reading().await?,
        };
        let ids = find(&mut tx, page).await?;
        let to_lock = ids.iter().copied().map(NodeId).filter(|_| fixer.is_some()).collect();
        let mut locked = Locked::take(&mut tx, Default::default(), to_lock).await?;
        let mut nodes = read_nodes(&mut tx, Some(&ids)).await?;
        nodes.sort_by(|a, b| a.1.cmp(&b.1));
        let mut counted: berth_model::HashMap<NodeId, NodeUsage> =
            nodes.iter().map(|(id, _, book)| (*id, book.without_pods())).collect();
        let claims = sqlx::query_as(concat!(
            "SELECT ",
            claim_columns!(),
            " FROM claims c WHERE node = ANY ($1)"
        ));
        let claims: Vec<ClaimRow> =
            claims.bind(&ids).fetch_all(&mut *tx).await.step("reading claims")?;
        for claim in claims {
            let placement = claim.placement()?;
            counted.entry(placement.node).and_modify(|book| book.add(&placement));
        }

        let (mut checked, mut fixed) = (Vec::new(), Vec::new());
        for (id, name, book) in nodes {
            let differences = compare_node(&name, &book, &counted[&id]);
            let non_preemptible = fixer.is_some() && !differences.is_empty();
            fixed.extend(non_preemptible.then(|| (id, name.clone())));
            let book = if non_preemptible { counted[&id].clone() } else { book };
            checked.push(CheckedNode { name, book, differences });
        }
        if let Some(actor) = fixer.filter(|_| !fixed.is_empty()) {
            locked.books.nodes = counted;
            locked.store(&mut tx).await?;
            changes::record(
                &mut tx,
                actor,
                &column(&fixed, |(_, name)| Deed::new("fixed", "Node", "", name)),
            )
            .await?;
            touching(fixed.iter().map(|(id, _)| *id)).write(&mut tx).await?;
        }
        tx.commit().await.map(|()| checked).step("ending a check of nodes")
    }

    /// Replaces a node's book with what `change` makes of it, and gives `shown` of it before and after.
    pub async fn adjust_node(
        &self,
        asker: Asker<'_>,
        node: &str,
        change: impl FnOnce(&NodeUsage) -> Result<NodeUsage, FieldError>,
        shown: fn(&NodeUsage) -> Amounts,
    ) -> Result<(Amounts, Amounts)> {
        let mut tx = self.pool.begin().await.step("beginning to adjust a node")?;
        if let Some(answer) = calls::recall(&mut tx, asker.call).await? {
            return Ok(answer);
        }
        let ids =
            find(&mut tx, NodePage { names: &[node.to_owned()], after: "", limit: 1 }).await?;
        let mut locked =
            Locked::take(&mut tx, Default::default(), ids.into_iter().map(NodeId).collect())
                .await?;
        let (id, book) =
            locked.books.nodes.iter_mut().next().ok_or_else(|| Error::no_node(node))?;
        let changed = change(book).map_err(|fault| fault.of(0, format!("Node {node}")))?;
        let answer = (shown(book), shown(&changed));
        if changed != *book {
            let mut entry = touching([*id]);
            entry.touched.inventory = changed.generation != book.generation;
            entry.gpus = changed.present_cards() as i64 - book.present_cards() as i64;
            *book = changed;
            locked.store(&mut tx).await?;
            changes::record(&mut tx, asker.actor, &[Deed::new("adjusted", "Node", "", node)])
                .await?;
            entry.write(&mut tx).await?;
        }
        calls::remember(&mut tx, asker.call, &answer).await?;
        tx.commit().await.map(|()| answer).step("committing an adjustment")
    }
}
