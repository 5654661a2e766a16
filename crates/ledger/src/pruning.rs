//! Deleting what is older than the settings keep, and spent bookkeeping.

use std::time::{Duration, Instant};

use berth_model::job::{JobProgress, JobSpec};
use berth_settings::Settings;
use uuid::Uuid;

use crate::claims::ROWS_AT_ONCE;
use crate::error::{Step, from_json};
use crate::pods::End;
use crate::write::{References, Write};
use crate::{Ledger, Result, journal};

/// Longer than any client goes on repeating a call, or takes to send one.
const CALLS_KEPT_FOR: Duration = Duration::from_secs(3600);
/// Every service follows each deletion, and new pods wait behind that, so these go few at a time.
const PODS_AT_ONCE: usize = 500;
const ORPHANS: [&str; 3] = [
    "DELETE FROM gang_losses l WHERE NOT EXISTS (
         SELECT FROM objects WHERE kind = 'QueueBinding' AND namespace = l.namespace AND name = l.name
     )",
    "DELETE FROM output WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)",
    "DELETE FROM output_overflow WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)",
];

/// SQL that deletes up to `$2` rows whose time in that column is over `$1` seconds ago.
macro_rules! older {
    ($table:literal, $column:literal) => {
        concat!(
            "DELETE FROM ",
            $table,
            " WHERE ctid = ANY (ARRAY(SELECT ctid FROM ",
            $table,
            " WHERE ",
            $column,
            " < now() - make_interval(secs => $1) LIMIT $2))"
        )
    };
}

impl Ledger {
    /// In small steps, so that no backlog makes a long transaction, and the hottest table first.
    pub async fn prune(&self, settings: &Settings) -> Result<()> {
        let Settings { history, change_history, usage_history, .. } = *settings;
        for (delete, kept_for) in [
            (older!("journal", "at"), journal::KEPT_FOR),
            (older!("staged", "at"), CALLS_KEPT_FOR),
            (older!("calls", "at"), CALLS_KEPT_FOR),
            (older!("changes", "at"), change_history),
            (older!("claim_history", "gpu_micros = 0 AND ended_at"), history),
            (older!("claim_history", "ended_at"), history.max(usage_history)),
            (older!("size_corrections", "resized_at"), history.max(usage_history)),
        ] {
            let step =
                || sqlx::query(delete).bind(kept_for.as_secs_f64()).bind(ROWS_AT_ONCE as i64);
            while step().execute(&self.pool).await.step("pruning")?.rows_affected()
                == ROWS_AT_ONCE as u64
            {}
        }
        self.prune_pods(history).await?;
        self.prune_jobs(history).await?;
        self.prune_queue_books().await?;
        for delete in ORPHANS {
            sqlx::query(delete).execute(&self.pool).await.step("pruning")?;
        }
        Ok(())
    }

    async fn prune_pods(&self, kept_for: Duration) -> Result<()> {
        loop {
            let began = Instant::now();
            let old = sqlx::query_scalar(
                // Members that have succeeded count toward their gang's minimum for as long as it lasts.
                "SELECT uid FROM pods p WHERE finished_at < now() - make_interval(secs => $1)
                 AND (job IS NOT NULL OR outcome <> 'Succeeded' OR NOT EXISTS (
                     SELECT FROM pods WHERE namespace = p.namespace AND binding = p.binding AND outcome IS NULL
                 )) LIMIT $2",
            );
            let old = old.bind(kept_for.as_secs_f64()).bind(PODS_AT_ONCE as i64);
            let old: Vec<Uuid> = old.fetch_all(&self.pool).await.step("finding old pods")?;
            let is_last = old.len() < PODS_AT_ONCE;
            if !old.is_empty() {
                self.end(old, End::Delete, Vec::new()).await?;
            }
            if is_last {
                return Ok(());
            }
            // Half of the time is left to placement.
            tokio::time::sleep(began.elapsed()).await;
        }
    }

    /// A Job that has ended goes with the last of its pods.
    async fn prune_jobs(&self, kept_for: Duration) -> Result<()> {
        let bare = sqlx::query_as(
            "SELECT uid, spec, progress::text FROM jobs JOIN objects o USING (uid)
             WHERE created_at < now() - make_interval(secs => $1) AND NOT EXISTS (SELECT FROM pods WHERE job = o.uid)
             ORDER BY (lenient_jsonb(spec)->>'suspended')::bool LIMIT $2",
        );
        let bare =
            bare.bind(kept_for.as_secs_f64()).bind(ROWS_AT_ONCE as i64).fetch_all(&self.pool);
        let mut ended = Vec::new();
        for (uid, spec, progress) in
            bare.await.step("finding old jobs")? as Vec<(Uuid, String, String)>
        {
            let (spec, progress): (JobSpec, JobProgress) =
                (from_json(&spec)?, from_json(&progress)?);
            ended.extend(progress.outcome(&spec).map(|_| uid));
        }
        if !ended.is_empty() {
            let mut tx = self.pool.begin().await.step("beginning to prune jobs")?;
            let mut write = Write::begin(&mut tx, References::Changes).await?;
            write.delete_jobs(&ended).await?;
            write.finish().await?;
            tx.commit().await.step("committing pruned jobs")?;
        }
        Ok(())
    }

    /// Those that only facts had named, or whose queue was deleted before its last pod had stopped.
    async fn prune_queue_books(&self) -> Result<()> {
        let orphan = sqlx::query(
            "SELECT name FROM queue_books WHERE used = '{}' EXCEPT SELECT name FROM objects WHERE kind = 'Queue' LIMIT 1",
        );
        if orphan.fetch_optional(&self.pool).await.step("finding unused books")?.is_some() {
            let mut tx = self.pool.begin().await.step("beginning to prune books")?;
            let mut write = Write::begin(&mut tx, References::Changes).await?;
            write.removes_queues = true;
            write.finish().await?;
            tx.commit().await.step("committing pruned books")?;
        }
        Ok(())
    }
}
