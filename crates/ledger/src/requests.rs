//! Idempotency: a repeated request gets the stored response, and does not run again.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use crate::error::Step;
use crate::json::{from_json, to_json};
use crate::{Ledger, Result};

/// Who requests a write, and the id that all retries of the request share.
#[derive(Clone, Copy)]
pub struct RequestId<'a> {
    pub actor: &'a str,
    pub id: Option<Uuid>,
}

/// After `None`, the transaction must call [`store_response`] or roll back.
pub async fn earlier_response<T: DeserializeOwned>(
    connection: &mut PgConnection,
    request: Option<Uuid>,
) -> Result<Option<T>> {
    let Some(request) = request else { return Ok(None) };
    // The insert waits for any attempt at the same request that is still running.
    let inserted =
        sqlx::query!("INSERT INTO calls (id) VALUES ($1) ON CONFLICT DO NOTHING", request)
            .execute(&mut *connection)
            .await
            .step("waiting for an earlier attempt")?;
    if inserted.rows_affected() > 0 {
        return Ok(None);
    }
    let response = read_response(connection, request).await.step("reading an earlier answer")?;
    from_json(&response).map(Some)
}

pub async fn store_response(
    connection: &mut PgConnection,
    request: Option<Uuid>,
    response: &impl Serialize,
) -> Result<()> {
    let Some(request) = request else { return Ok(()) };
    sqlx::query!(
        "INSERT INTO calls (id, answer) VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET answer = $2",
        request,
        to_json(response),
    )
    .execute(connection)
    .await
    .step("recording an answer")?;
    Ok(())
}

pub async fn store_first_response(
    connection: &mut PgConnection,
    request: Uuid,
    response: &impl Serialize,
) -> Result<bool> {
    let insert = sqlx::query!(
        "INSERT INTO calls (id, answer) VALUES ($1, $2) ON CONFLICT DO NOTHING",
        request,
        to_json(response),
    );
    Ok(insert.execute(connection).await.step("recording an answer")?.rows_affected() > 0)
}

async fn read_response(database: impl PgExecutor<'_>, request: Uuid) -> sqlx::Result<String> {
    sqlx::query_scalar!(r#"SELECT answer AS "response!" FROM calls WHERE id = $1"#, request)
        .fetch_one(database)
        .await
}

impl Ledger {
    /// For a request whose work begins outside the ledger.
    pub async fn earlier_response<T: DeserializeOwned>(
        &self,
        request: Option<Uuid>,
    ) -> Result<Option<T>> {
        let Some(request) = request else { return Ok(None) };
        match read_response(&self.pool, request).await {
            Err(sqlx::Error::RowNotFound) => Ok(None),
            response => from_json(&response.step("reading an earlier answer")?).map(Some),
        }
    }
}
