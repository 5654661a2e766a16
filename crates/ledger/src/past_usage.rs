//! Keeps each queue's past usage up to date.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fairness::QueueTree;
use berth_fairness::past_usage::decay;
use berth_lifecycle::journal::JournalEntry;
use berth_model::changes::Changes;
use sqlx::PgConnection;

use crate::error::Step;
use crate::scheduler_rows::read_queues;
use crate::sql::{column, duration};
use crate::usage::read_capacity;
use crate::{Ledger, Result, journal};

pub async fn read(connection: &mut PgConnection) -> Result<BTreeMap<String, f64>> {
    let rows = sqlx::query!("SELECT queue, share FROM past_usage");
    let rows = rows.fetch_all(connection).await.step("reading past usage")?;
    Ok(rows.into_iter().map(|row| (row.queue, row.share)).collect())
}

async fn read_charged_tree(connection: &mut PgConnection) -> Result<QueueTree> {
    let mut changes = Changes::default();
    read_queues(connection, None, &mut changes).await?;
    Ok(QueueTree::with_usage(&changes.queues, read_capacity(connection).await?.amounts))
}

impl Ledger {
    /// Reads no queue that has none.
    pub async fn has_queue_with_half_life(&self) -> Result<bool> {
        let names = sqlx::query_scalar!(
            r#"SELECT name FROM objects WHERE kind = 'Queue' AND strpos(spec, '"usage_half_life":') > 0"#
        );
        Ok(!names.fetch_all(&self.pool).await.step("looking for half-lives")?.is_empty())
    }

    /// Charges each queue in `half_lives` what it borrows now, for the time since it was last
    /// counted, and forgets the past of the others. Gives whether any figure changed.
    pub async fn count_past_usage(&self, half_lives: &BTreeMap<&str, Duration>) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to count past usage")?;
        let stored = sqlx::query!(
            r#"DELETE FROM past_usage
               RETURNING queue, share, greatest(epoch_millis(now()) - epoch_millis(counted_to), 0) AS "elapsed!""#
        );
        let stored = stored.fetch_all(&mut *tx).await.step("reading past usage")?;
        if stored.is_empty() && half_lives.is_empty() {
            tx.rollback().await.step("ending a read")?;
            return Ok(false);
        }
        let mut stored: BTreeMap<_, _> =
            stored.into_iter().map(|row| (row.queue, (row.share, duration(row.elapsed)))).collect();

        let tree = read_charged_tree(&mut tx).await?;
        let mut entry = JournalEntry::default();
        let mut counted = Vec::new();
        for (&queue, &half_life) in half_lives {
            let before = stored.remove(queue);
            let share = before.map_or(0.0, |(share, elapsed)| {
                decay(share, tree.borrowed(queue), elapsed, half_life)
            });
            if before.is_none_or(|(old, _)| old != share) {
                entry.touched.queues.insert(queue.to_owned());
            }
            counted.push((queue, share));
        }
        entry.touched.queues.extend(stored.into_keys());

        let store = sqlx::query!(
            "INSERT INTO past_usage SELECT *, now() FROM unnest($1::text[], $2::float8[]) ON CONFLICT DO NOTHING",
            &column(&counted, |(queue, _)| *queue) as &[&str],
            &column(&counted, |(_, share)| *share),
        );
        store.execute(&mut *tx).await.step("storing past usage")?;
        if !entry.is_empty() {
            journal::write(&mut tx, &entry).await?;
        }
        tx.commit().await.step("committing past usage")?;
        Ok(!entry.is_empty())
    }
}
