//! The part of a delta that concerns those who wait for its pods and Jobs.

use berth_lifecycle::Delta;
use berth_lifecycle::job::JobRow;
use berth_model::pod::Outcome;
use sqlx::PgConnection;

use crate::Result;
use crate::error::Step;
use crate::sql::{ROWS_AT_ONCE, column};

/// Marks the dependencies on what `delta` ends or deletes.
pub async fn record_ends(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    let finished = delta.finished_pods.iter().map(|pod| (pod.uid.0, Some(pod.outcome)));
    let deleted = delta.pods.iter().filter(|(_, row)| row.is_none()).map(|(uid, _)| (uid.0, None));
    let jobs =
        delta.jobs.iter().filter_map(|(uid, job)| match job.as_ref().map(JobRow::final_outcome) {
            Some(None) => None,
            outcome => Some((uid.0, outcome.flatten())),
        });
    for ended in Vec::from_iter(finished.chain(deleted).chain(jobs)).chunks(ROWS_AT_ONCE) {
        sqlx::query!(
            "UPDATE dependencies d SET has_ended = true, outcome = ended.outcome
             FROM unnest($1::uuid[], $2::text[]) AS ended (target, outcome)
             WHERE d.target = ANY ($1) AND d.target = ended.target AND NOT has_ended",
            &column(ended, |(uid, _)| *uid),
            &column(ended, |(_, outcome)| outcome.map(Outcome::phase)) as &[Option<&str>],
        )
        .execute(&mut *connection)
        .await
        .step("ending dependencies")?;
    }
    Ok(())
}
