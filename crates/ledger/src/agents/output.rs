//! What pods print.

use berth_model::run::RunId;
use uuid::Uuid;

use crate::error::Step;
use crate::{Ledger, Result};

const PIECES_AT_ONCE: i64 = 16;

/// Whole lines, each a [`berth_model::run::LogLine`].
#[derive(sqlx::FromRow)]
pub struct OutputPiece {
    pub attempt: i32,
    pub start: i64,
    pub lines: String,
}

#[derive(Clone, Copy)]
pub enum OutputTable {
    Durable,
    /// It writes no WAL, and a crash or a failover of Postgres empties it.
    Overflow,
}

impl OutputTable {
    /// What a piece takes beside its lines, with its index entry.
    pub const ROW_BYTES: usize = 128;
}

/// SQL with the name of an [`OutputTable`] between two parts, and perhaps between further ones.
macro_rules! on_table {
    ($table:expr, $first:literal $(, $rest:literal)+) => {
        match $table {
            OutputTable::Durable => concat!($first $(, " output ", $rest)+),
            OutputTable::Overflow => concat!($first $(, " output_overflow ", $rest)+),
        }
    };
}

impl Ledger {
    /// `None` unless the run has its place on that node.
    pub async fn namespace_of_run(&self, node: &str, id: RunId) -> Result<Option<String>> {
        let namespace = sqlx::query_scalar(
            "SELECT coalesce(deleted_in, (SELECT namespace FROM pods WHERE uid = pod))
             FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1",
        );
        let namespace = namespace.bind(node).bind(id.pod.0).bind(id.attempt);
        namespace.fetch_optional(&self.pool).await.step("finding a run")
    }

    /// Drops pieces until the table holds no more than `total` bytes: from the namespaces that have
    /// most, and of those from finished pods first, and from the start of each run.
    pub async fn trim_output(&self, table: OutputTable, total: i64) -> Result<()> {
        let trim = sqlx::query(on_table!(
            table,
            "WITH pieces AS NOT MATERIALIZED (SELECT ctid AS id, pod, attempt, finish, finish - start + $2 AS size FROM",
            "), of_pod AS (
                 SELECT *, sum(size) OVER (PARTITION BY pod ORDER BY attempt DESC, finish DESC) AS from_end FROM pieces
             ), of_namespace AS (
                 SELECT id, size, uid IS NULL AS is_orphan,
                        sum(size) OVER (PARTITION BY namespace ORDER BY finished_at DESC NULLS FIRST, from_end, id) AS kept_before
                 FROM of_pod LEFT JOIN pods ON uid = pod
             ), in_all AS (
                 SELECT id, sum(size) OVER (ORDER BY is_orphan, kept_before, id) AS kept FROM of_namespace
             )
             DELETE FROM",
            "WHERE (SELECT sum(size) FROM pieces) > $1 AND ctid = ANY (ARRAY(SELECT id FROM in_all WHERE kept > $1))"
        ));
        let trim = trim.bind(total).bind(OutputTable::ROW_BYTES as i64);
        trim.execute(&self.pool).await.map(drop).step("trimming output")
    }

    /// Trims the overflow to `total` bytes, and frees the space of what has been dropped. False if it
    /// takes too much of the disk all the same, and must take nothing more for now.
    pub async fn shrink_overflow(&self, total: i64) -> Result<bool> {
        self.trim_output(OutputTable::Overflow, total).await?;
        let vacuum = sqlx::raw_sql("VACUUM (SKIP_LOCKED, TRUNCATE false) output_overflow");
        vacuum.execute(&self.pool).await.step("vacuuming output")?;
        let size = sqlx::query_scalar("SELECT pg_total_relation_size('output_overflow')");
        let size: i64 = size.fetch_one(&self.pool).await.step("measuring output")?;
        if size <= 2 * total {
            return Ok(true);
        }
        // An old snapshot keeps dropped rows from being vacuumed, but not from being truncated.
        let empty = sqlx::raw_sql("SET LOCAL lock_timeout = '100ms'; TRUNCATE output_overflow");
        match empty.execute(&self.pool).await.step("emptying the overflow of output") {
            Err(error) if error.is_contention() => Ok(false),
            without_pods => without_pods.map(|_| true),
        }
    }

    /// Keeps the last `kept` bytes of a run, and of the one before. Gives the offset from which the
    /// agent should go on: a piece that overlaps what is stored is left out.
    pub async fn add_output(
        &self,
        table: OutputTable,
        node: &str,
        id: RunId,
        start: i64,
        lines: &str,
        kept: i64,
    ) -> Result<i64> {
        sqlx::query_scalar(on_table!(
            table,
            "WITH stored AS (
                 SELECT coalesce(max(finish), 0) AS finish FROM all_output WHERE pod = $2 AND attempt = $3
             ), added AS (
                 INSERT INTO",
            "SELECT $2, $3, $4, $5, $6 FROM stored WHERE finish <= $4 AND EXISTS (
                     SELECT FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1
                 ) ON CONFLICT DO NOTHING RETURNING 1
             ), trimmed AS (
                 DELETE FROM output WHERE pod = $2 AND (attempt < $3 - 1 OR (attempt = $3 AND finish <= $5 - $7))
                 AND EXISTS (SELECT FROM added)
             ), overflow_trimmed AS (
                 DELETE FROM output_overflow WHERE pod = $2 AND (attempt < $3 - 1 OR (attempt = $3 AND finish <= $5 - $7))
                 AND EXISTS (SELECT FROM added)
             )
             SELECT CASE WHEN finish > $4 THEN finish ELSE $5 END FROM stored"
        ))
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
            "SELECT attempt, start, lines FROM all_output WHERE pod = $1 AND (attempt, finish) > ($2, $3) ORDER BY attempt, finish LIMIT $4",
        );
        let pieces = pieces.bind(pod).bind(attempt).bind(offset).bind(PIECES_AT_ONCE);
        pieces.fetch_all(&self.pool).await.step("reading output")
    }
}
