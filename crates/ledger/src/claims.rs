//! Claims: the allocations that the books sum.

use std::sync::Arc;

use berth_model::{NodeId, Placement};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json, to_json};

/// Rows in one statement, which bounds the memory of both sides.
pub const ROWS_AT_ONCE: usize = 5000;

pub struct NewClaim<'a> {
    pub pod: Uuid,
    pub attempt: i32,
    pub duration_ms: Option<i64>,
    pub queue: &'a str,
    pub placement: &'a Placement,
}

pub async fn insert(connection: &mut PgConnection, claims: &[NewClaim<'_>]) -> Result<()> {
    for claims in claims.chunks(ROWS_AT_ONCE) {
        sqlx::query(
            "INSERT INTO claims (pod, attempt, node, queue, resources, cards, gpu_micros, grants, ends_at)
             SELECT pod, attempt, node, queue, resources::jsonb, cards::jsonb, gpu_micros, grants,
                    now() + duration_ms * interval '1 ms'
             FROM unnest($1::uuid[], $2::int[], $3::bigint[], $4::text[], $5::text[], $6::text[], $7::bigint[], $8::text[], $9::bigint[])
               AS new (pod, attempt, node, queue, resources, cards, gpu_micros, grants, duration_ms)",
        )
        .bind(column(claims, |claim| claim.pod))
        .bind(column(claims, |claim| claim.attempt))
        .bind(column(claims, |claim| claim.placement.node.0))
        .bind(column(claims, |claim| claim.queue))
        .bind(column(claims, |claim| to_json(&claim.placement.resources)))
        .bind(column(claims, |claim| to_json(&claim.placement.cards)))
        .bind(column(claims, |claim| claim.placement.gpu_micros as i64))
        .bind(column(claims, |claim| to_json(&claim.placement.grants)))
        .bind(column(claims, |claim| claim.duration_ms))
        .execute(&mut *connection)
        .await
        .step("recording claims")?;
    }
    Ok(())
}

/// What a stored claim is charged.
#[derive(sqlx::FromRow)]
pub struct ClaimRow {
    pub pod: Uuid,
    pub queue: String,
    node: i64,
    resources: String,
    cards: String,
    gpu_micros: i64,
}

impl ClaimRow {
    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement {
            node: NodeId(self.node),
            generation: 0,
            resources: Arc::new(from_json(&self.resources)?),
            cards: from_json(&self.cards)?,
            gpu_micros: self.gpu_micros.into(),
            grants: Vec::new(),
        })
    }
}

/// Moves the claims of `pods`, which must be locked, into history.
pub async fn retire(connection: &mut PgConnection, pods: &[Uuid]) -> Result<Vec<ClaimRow>> {
    sqlx::query_as(
        "WITH gone AS (DELETE FROM claims WHERE pod = ANY ($1) RETURNING *), kept AS (
             INSERT INTO claim_history (pod, attempt, namespace, queue, node, resources, gpu_micros, placed_at)
             SELECT pod, gone.attempt, p.namespace, gone.queue, n.name, resources, gpu_micros, placed_at
             FROM gone JOIN pods p ON p.uid = gone.pod JOIN node_books n ON n.id = gone.node
         )
         SELECT pod, queue, node, resources::text, cards::text, gpu_micros FROM gone",
    )
    .bind(pods)
    .fetch_all(connection)
    .await
    .step("releasing claims")
}

/// Those of `pods` that have a claim. Ask only after locking the pods: placing one does not rewrite
/// its row, so the statement that waited for the lock would not notice.
pub async fn placed_among(connection: &mut PgConnection, pods: &[Uuid]) -> Result<Vec<Uuid>> {
    let placed = sqlx::query_scalar("SELECT pod FROM claims WHERE pod = ANY ($1)").bind(pods);
    placed.fetch_all(connection).await.step("looking for claims")
}
