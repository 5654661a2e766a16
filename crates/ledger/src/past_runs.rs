//! The runs from which durations are estimated.

use berth_model::durations::{JobClass, PastRun, RUNS_LOADED};
use sqlx::PgExecutor;

use crate::error::Step;
use crate::sql::duration;
use crate::{Ledger, Result};

/// The newest runs that ended without an eviction, oldest first.
pub async fn read(database: impl PgExecutor<'_>) -> Result<Vec<PastRun>> {
    let rows = sqlx::query!(
        r#"SELECT queue, gpu_micros, submitted_by, (epoch_millis(ends_at) - epoch_millis(placed_at)) / 1000 AS stated_seconds,
                  greatest(epoch_millis(ended_at) - epoch_millis(placed_at), 0) AS "lasted!"
           FROM claim_history WHERE eviction IS NULL ORDER BY ended_at DESC LIMIT $1"#,
        RUNS_LOADED as i64,
    );
    let rows = rows.fetch_all(database).await.step("reading past runs")?;
    let runs = rows.into_iter().rev().map(|row| PastRun {
        class: JobClass {
            queue: row.queue.into(),
            gpu_micros: row.gpu_micros.into(),
            stated_seconds: row.stated_seconds.map(|seconds| seconds as u64),
            submitter: row.submitted_by.map(Into::into),
        },
        lasted: duration(row.lasted),
    });
    Ok(runs.collect())
}

impl Ledger {
    pub async fn past_runs(&self) -> Result<Vec<PastRun>> {
        read(&self.pool).await
    }
}
