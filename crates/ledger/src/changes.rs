//! The record of who changed what. It is written in the transaction that makes the change.

use berth_runtime::trace::Span;
use sqlx::PgConnection;

use crate::Result;
use crate::books::column;
use crate::error::Step;

const CHANGES_PER_ROW: usize = 1000;

pub struct Deed {
    action: &'static str,
    kind: &'static str,
    namespace: String,
    name: String,
}

impl Deed {
    pub fn new(action: &'static str, kind: &'static str, namespace: &str, name: &str) -> Self {
        Self { action, kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

pub async fn record(connection: &mut PgConnection, actor: &str, deeds: &[Deed]) -> Result<()> {
    for deeds in deeds.chunks(CHANGES_PER_ROW) {
        sqlx::query("INSERT INTO changes (actor, trace_id, actions, kinds, namespaces, names) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(actor)
            .bind(Span::current().trace_id())
            .bind(column(deeds, |deed| deed.action))
            .bind(column(deeds, |deed| deed.kind))
            .bind(column(deeds, |deed| deed.namespace.as_str()))
            .bind(column(deeds, |deed| deed.name.as_str()))
            .execute(&mut *connection)
            .await
            .step("recording who made a change")?;
    }
    Ok(())
}
