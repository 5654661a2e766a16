//! Reads reservations, and the plan version that fences them.

use std::sync::Arc;

use berth_model::reservation::Reservation;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::from_json;

/// The reservations in `ids`, or all.
pub async fn read(
    connection: &mut PgConnection,
    ids: Option<&[Uuid]>,
) -> Result<Vec<Arc<Reservation>>> {
    let contents = sqlx::query_scalar!(
        "SELECT content FROM holds WHERE $1::uuid[] IS NULL OR id = ANY ($1) ORDER BY id",
        ids,
    )
    .fetch_all(connection)
    .await
    .step("reading reservations")?;
    contents.iter().map(|content| from_json(content)).collect()
}

/// A write that will raise the version must `lock` it. Any other write must lock its nodes first:
/// reserving capacity on a node takes the node's lock too.
pub async fn plan_version(connection: &mut PgConnection, lock: bool) -> Result<i64> {
    let query = if lock {
        sqlx::query_scalar!("SELECT number FROM edition FOR NO KEY UPDATE")
    } else {
        sqlx::query_scalar!("SELECT number FROM edition")
    };
    query.fetch_one(connection).await.step("reading the plan version")
}
