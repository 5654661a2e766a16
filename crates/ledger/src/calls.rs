//! The answers to recent calls, so that a repeat is answered and not run.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::{Step, from_json, to_json};

/// Who asks for a write, and the id that its repeats share, if they have one.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub actor: &'a str,
    pub call: Option<Uuid>,
}

/// The earlier answer. Without one, the transaction must [`remember`] its own, or roll back.
pub async fn recall<T: DeserializeOwned>(
    connection: &mut PgConnection,
    call: Option<Uuid>,
) -> Result<Option<T>> {
    let Some(call) = call else { return Ok(None) };
    // Waits for an attempt at the same call that is under way.
    let first = sqlx::query("INSERT INTO calls (id) VALUES ($1) ON CONFLICT DO NOTHING").bind(call);
    if first.execute(&mut *connection).await.step("waiting for an earlier attempt")?.rows_affected()
        > 0
    {
        return Ok(None);
    }
    let answer = sqlx::query_scalar("SELECT answer FROM calls WHERE id = $1").bind(call);
    let answer: String = answer.fetch_one(connection).await.step("reading an earlier answer")?;
    from_json(&answer).map(Some)
}

pub async fn remember(
    connection: &mut PgConnection,
    call: Option<Uuid>,
    answer: &impl Serialize,
) -> Result<()> {
    let Some(call) = call else { return Ok(()) };
    let store = sqlx::query(
        "INSERT INTO calls (id, answer) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET answer = $2",
    );
    store
        .bind(call)
        .bind(to_json(answer))
        .execute(connection)
        .await
        .map(drop)
        .step("recording an answer")
}

impl crate::Ledger {
    /// For a call whose work begins outside the ledger.
    pub async fn earlier_answer<T: DeserializeOwned>(
        &self,
        call: Option<Uuid>,
    ) -> Result<Option<T>> {
        let answer = sqlx::query_scalar("SELECT answer FROM calls WHERE id = $1").bind(call);
        let answer: Option<String> =
            answer.fetch_optional(&self.pool).await.step("reading an earlier answer")?;
        answer.as_deref().map(from_json).transpose()
    }
}
