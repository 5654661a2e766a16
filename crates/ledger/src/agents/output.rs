//! What pods print.

use berth_model::RunId;
use uuid::Uuid;

use crate::error::Step;
use crate::{Ledger, Result};

const PIECES_AT_ONCE: i64 = 16;

/// Whole lines, each a [`berth_model::Printed`].
#[derive(sqlx::FromRow)]
pub struct OutputPiece {
    pub attempt: i32,
    pub start: i64,
    pub lines: String,
}

impl Ledger {
    /// Keeps the last `kept` bytes of a run, and of the one before. Gives the offset from which the
    /// agent should go on: a piece that overlaps what is stored is left out.
    pub async fn add_output(
        &self,
        node: &str,
        id: RunId,
        start: i64,
        lines: &str,
        kept: i64,
    ) -> Result<i64> {
        sqlx::query_scalar(
            "WITH stored AS (
                 SELECT coalesce(max(finish), 0) AS finish FROM output WHERE pod = $2 AND attempt = $3
             ), added AS (
                 INSERT INTO output SELECT $2, $3, $4, $5, $6 FROM stored WHERE finish <= $4 AND EXISTS (
                     SELECT FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1
                 ) ON CONFLICT DO NOTHING RETURNING 1
             ), trimmed AS (
                 DELETE FROM output WHERE pod = $2 AND (attempt < $3 - 1 OR (attempt = $3 AND finish <= $5 - $7))
                 AND EXISTS (SELECT FROM added)
             )
             SELECT CASE WHEN finish > $4 THEN finish ELSE $5 END FROM stored",
        )
        .bind(node)
        .bind(id.pod.0)
        .bind(id.attempt)
        .bind(start)
        .bind(start + lines.len() as i64)
        .bind(lines)
        .bind(kept)
        .fetch_one(&self.pool)
        .await
        .step("storing output")
    }

    /// The next few pieces that end after an offset in a run, in that run or a later one.
    pub async fn output_after(
        &self,
        pod: Uuid,
        attempt: i32,
        offset: i64,
    ) -> Result<Vec<OutputPiece>> {
        let pieces = sqlx::query_as(
            "SELECT attempt, start, lines FROM output WHERE pod = $1 AND (attempt, finish) > ($2, $3) ORDER BY attempt, finish LIMIT $4",
        );
        let pieces = pieces.bind(pod).bind(attempt).bind(offset).bind(PIECES_AT_ONCE);
        pieces.fetch_all(&self.pool).await.step("reading output")
    }
}
