//! Pods' standard output and error.

use berth_model::run::RunId;
use uuid::Uuid;

use crate::error::Step;
use crate::{Ledger, Result};

const PIECES_AT_ONCE: i64 = 16;

/// Whole lines, each a [`berth_model::run::LogLine`].
pub struct OutputPiece {
    pub attempt: i32,
    pub start: i64,
    pub lines: String,
}

#[derive(Clone, Copy)]
pub enum OutputTable {
    Durable,
    /// An unlogged table, which a crash or a failover of Postgres empties.
    Overflow,
}

impl OutputTable {
    /// The overhead of one stored piece, including its index entry.
    pub const ROW_BYTES: usize = 128;
}

impl Ledger {
    /// `None` unless the run has an allocation on `node`.
    pub async fn namespace_of_run(&self, node: &str, id: RunId) -> Result<Option<String>> {
        sqlx::query_scalar!(
            r#"SELECT coalesce(deleted_in, (SELECT namespace FROM pods WHERE uid = pod)) AS "namespace!"
               FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1"#,
            node,
            id.pod.0,
            id.attempt,
        )
        .fetch_optional(&self.pool)
        .await
        .step("finding a run")
    }

    /// Deletes pieces until the table has at most `total` bytes. The largest namespaces lose first.
    /// Within a namespace finished pods lose first, and within a run the oldest lines.
    pub async fn trim_output(&self, table: OutputTable, total: i64) -> Result<()> {
        let query = match table {
            OutputTable::Durable => sqlx::query!(
                "WITH pieces AS NOT MATERIALIZED (
                     SELECT ctid AS id, pod, attempt, finish, finish - start + $2 AS size FROM output
                 ), of_pod AS (
                     SELECT *, sum(size) OVER (PARTITION BY pod ORDER BY attempt DESC, finish DESC) AS from_end FROM pieces
                 ), of_namespace AS (
                     SELECT id, size, uid IS NULL AS is_orphan,
                            sum(size) OVER (PARTITION BY namespace ORDER BY finished_at DESC NULLS FIRST, from_end, id) AS kept_before
                     FROM of_pod LEFT JOIN pods ON uid = pod
                 ), in_all AS (
                     SELECT id, sum(size) OVER (ORDER BY is_orphan, kept_before, id) AS kept FROM of_namespace
                 )
                 DELETE FROM output
                 WHERE (SELECT sum(size) FROM pieces) > $1::bigint AND ctid = ANY (ARRAY(SELECT id FROM in_all WHERE kept > $1))",
                total,
                OutputTable::ROW_BYTES as i64,
            ),
            OutputTable::Overflow => sqlx::query!(
                "WITH pieces AS NOT MATERIALIZED (
                     SELECT ctid AS id, pod, attempt, finish, finish - start + $2 AS size FROM output_overflow
                 ), of_pod AS (
                     SELECT *, sum(size) OVER (PARTITION BY pod ORDER BY attempt DESC, finish DESC) AS from_end FROM pieces
                 ), of_namespace AS (
                     SELECT id, size, uid IS NULL AS is_orphan,
                            sum(size) OVER (PARTITION BY namespace ORDER BY finished_at DESC NULLS FIRST, from_end, id) AS kept_before
                     FROM of_pod LEFT JOIN pods ON uid = pod
                 ), in_all AS (
                     SELECT id, sum(size) OVER (ORDER BY is_orphan, kept_before, id) AS kept FROM of_namespace
                 )
                 DELETE FROM output_overflow
                 WHERE (SELECT sum(size) FROM pieces) > $1::bigint AND ctid = ANY (ARRAY(SELECT id FROM in_all WHERE kept > $1))",
                total,
                OutputTable::ROW_BYTES as i64,
            ),
        };
        query.execute(&self.pool).await.step("trimming output")?;
        Ok(())
    }

    /// Trims the overflow table to `total` bytes, and frees the space of deleted rows. False if the
    /// table still uses too much disk, and must accept nothing more for now.
    pub async fn shrink_overflow(&self, total: i64) -> Result<bool> {
        self.trim_output(OutputTable::Overflow, total).await?;
        let vacuum = sqlx::raw_sql("VACUUM (SKIP_LOCKED, TRUNCATE false) output_overflow");
        vacuum.execute(&self.pool).await.step("vacuuming output")?;
        let size =
            sqlx::query_scalar!(r#"SELECT pg_total_relation_size('output_overflow') AS "size!""#)
                .fetch_one(&self.pool)
                .await
                .step("measuring output")?;
        if size <= 2 * total {
            return Ok(true);
        }
        // An old snapshot keeps deleted rows from being vacuumed, but not from being truncated.
        let truncate = sqlx::raw_sql("SET LOCAL lock_timeout = '100ms'; TRUNCATE output_overflow");
        match truncate.execute(&self.pool).await.step("emptying the overflow of output") {
            Ok(_) => Ok(true),
            Err(error) if error.is_contention() => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Stores a piece, unless it overlaps stored output. Keeps only a pod's last ten runs,
    /// and the last `kept` bytes of each. Returns the offset from which the agent should continue.
    pub async fn add_output(
        &self,
        table: OutputTable,
        node: &str,
        id: RunId,
        start: i64,
        lines: &str,
        kept: i64,
    ) -> Result<i64> {
        let finish = start + lines.len() as i64;
        let query = match table {
            OutputTable::Durable => sqlx::query_scalar!(
                r#"WITH stored AS (
                       SELECT coalesce(max(finish), 0) AS finish FROM all_output WHERE pod = $2 AND attempt = $3
                   ), added AS (
                       INSERT INTO output SELECT $2, $3, $4::bigint, $5::bigint, $6 FROM stored WHERE finish <= $4 AND EXISTS (
                           SELECT FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1
                       ) ON CONFLICT DO NOTHING RETURNING 1
                   ), trimmed AS (
                       DELETE FROM output WHERE pod = $2 AND (attempt < $3 - 9 OR (attempt = $3 AND finish <= $5 - $7))
                       AND EXISTS (SELECT FROM added)
                   ), overflow_trimmed AS (
                       DELETE FROM output_overflow WHERE pod = $2 AND (attempt < $3 - 9 OR (attempt = $3 AND finish <= $5 - $7))
                       AND EXISTS (SELECT FROM added)
                   )
                   SELECT CASE WHEN finish > $4 THEN finish ELSE $5 END AS "offset!" FROM stored"#,
                node,
                id.pod.0,
                id.attempt,
                start,
                finish,
                lines,
                kept,
            ),
            OutputTable::Overflow => sqlx::query_scalar!(
                r#"WITH stored AS (
                       SELECT coalesce(max(finish), 0) AS finish FROM all_output WHERE pod = $2 AND attempt = $3
                   ), added AS (
                       INSERT INTO output_overflow SELECT $2, $3, $4::bigint, $5::bigint, $6 FROM stored WHERE finish <= $4 AND EXISTS (
                           SELECT FROM claims JOIN node_books n ON n.id = node WHERE pod = $2 AND attempt = $3 AND name = $1
                       ) ON CONFLICT DO NOTHING RETURNING 1
                   ), trimmed AS (
                       DELETE FROM output WHERE pod = $2 AND (attempt < $3 - 9 OR (attempt = $3 AND finish <= $5 - $7))
                       AND EXISTS (SELECT FROM added)
                   ), overflow_trimmed AS (
                       DELETE FROM output_overflow WHERE pod = $2 AND (attempt < $3 - 9 OR (attempt = $3 AND finish <= $5 - $7))
                       AND EXISTS (SELECT FROM added)
                   )
                   SELECT CASE WHEN finish > $4 THEN finish ELSE $5 END AS "offset!" FROM stored"#,
                node,
                id.pod.0,
                id.attempt,
                start,
                finish,
                lines,
                kept,
            ),
        };
        query.fetch_one(&self.pool).await.step("storing output")
    }

    /// The next few pieces that end after `offset` in the run `attempt`, or are of a later run.
    pub async fn output_after(
        &self,
        pod: Uuid,
        attempt: i32,
        offset: i64,
    ) -> Result<Vec<OutputPiece>> {
        sqlx::query_as!(
            OutputPiece,
            r#"SELECT attempt AS "attempt!", start AS "start!", lines AS "lines!" FROM all_output
               WHERE pod = $1 AND (attempt, finish) > ($2, $3) ORDER BY attempt, finish LIMIT $4"#,
            pod,
            attempt,
            offset,
            PIECES_AT_ONCE,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading output")
    }
}
