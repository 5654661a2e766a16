//! Who changed what. Events are written in the transaction that makes the change.

use berth_model::records::ChangeRecord;
use berth_runtime::trace::Span;
use sqlx::PgConnection;

use crate::error::Step;
use crate::sql::column;
use crate::{Filter, Key, Ledger, Records, Result};

const EVENTS_PER_ROW: usize = 1000;

pub struct AuditEvent {
    action: &'static str,
    kind: &'static str,
    namespace: String,
    name: String,
}

impl AuditEvent {
    pub fn new(action: &'static str, kind: &'static str, namespace: &str, name: &str) -> Self {
        Self { action, kind, namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

pub async fn record(
    connection: &mut PgConnection,
    actor: &str,
    events: &[AuditEvent],
) -> Result<()> {
    for events in events.chunks(EVENTS_PER_ROW) {
        sqlx::query!(
            "INSERT INTO changes (actor, trace_id, actions, kinds, namespaces, names)
             VALUES ($1, $2, $3, $4, $5, $6)",
            actor,
            Span::current().trace_id(),
            column(events, |event| event.action) as _,
            column(events, |event| event.kind) as _,
            column(events, |event| event.namespace.as_str()) as _,
            column(events, |event| event.name.as_str()) as _,
        )
        .execute(&mut *connection)
        .await
        .step("recording who made a change")?;
    }
    Ok(())
}

impl Ledger {
    /// For what changes nothing in the ledger.
    pub async fn log_event(&self, actor: &str, event: AuditEvent) -> Result<()> {
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        record(connection, actor, &[event]).await
    }

    /// Oldest first. A filter on namespaces also hides changes to cluster-scoped objects.
    pub fn audit_log(&self, filter: &Filter) -> Records<ChangeRecord> {
        let parse = |key: &Key| Some((key.0.parse::<i64>().ok()?, key.1.parse::<i64>().ok()?));
        let (after_id, after_position) = filter.after.as_ref().and_then(parse).unwrap_or_default();
        let query = sqlx::query!(
            r#"SELECT id, position AS "position!", actor, action AS "action!", kind AS "kind!",
                      namespace AS "namespace!", name AS "name!", trace_id, rfc3339(at) AS "time!"
               FROM changes, unnest(actions, kinds, namespaces, names)
                    WITH ORDINALITY AS o (action, kind, namespace, name, position)
               WHERE ($1::text[] IS NULL OR (namespaces && $1 AND namespace = ANY ($1)))
                 AND ($2::text IS NULL OR ($2 = ANY (names) AND name = $2))
                 AND id >= $3 AND (id, position) > ($3, $4)
               ORDER BY id, position LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_id,
            after_position,
            filter.row_limit(),
        );
        self.records(query, |row| {
            let record = ChangeRecord {
                id: format!("{}.{}", row.id, row.position),
                time: row.time,
                actor: row.actor,
                action: row.action,
                kind: row.kind,
                namespace: row.namespace,
                name: row.name,
                trace_id: row.trace_id,
            };
            Ok((Key(row.id.to_string(), row.position.to_string()), record))
        })
    }
}
