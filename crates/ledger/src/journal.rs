//! What each transaction touched, and how a reader finds the entries that it has not seen.
//!
//! A sequence number is not commit order, so the cursor is a Postgres snapshot: an entry is new if
//! the snapshot could not see the entry's transaction.

use std::time::Duration;

use berth_lifecycle::journal::{JournalEntry, Touched};
use berth_model::time::Timestamp;
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use crate::Result;
use crate::error::{Step, within};
use crate::json::{from_json, to_json};
use crate::sql::column;

/// A reader that falls behind by half of this time reloads everything.
pub const RETENTION: Duration = Duration::from_secs(600);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// Must come last in a write. Returns the transaction's id.
pub async fn write(connection: &mut PgConnection, entry: &JournalEntry) -> Result<i64> {
    // Only an entry restored from another server's dump can conflict.
    sqlx::query_scalar!(
        r#"WITH counted AS (
               UPDATE tallies SET pending = pending + $3, finished = finished + $4, nodes = nodes + $5, gpus = gpus + $6
               WHERE shard = pg_backend_pid() % 16 AND ($3::bigint, $4::bigint, $5::bigint, $6::bigint) <> (0, 0, 0, 0)
           )
           INSERT INTO journal (touched, pods) VALUES ($1, $2)
           ON CONFLICT (xid) DO UPDATE SET at = excluded.at, touched = excluded.touched, pods = excluded.pods
           RETURNING xid::text::bigint AS "transaction!""#,
        to_json(&entry.touched),
        &column(&entry.pods, |uid| uid.0),
        entry.counts.waiting,
        entry.counts.finished,
        entry.counts.nodes,
        entry.counts.gpus,
    )
    .fetch_one(connection)
    .await
    .step("writing the journal")
}

/// Which entries' pods a reader wants listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PodsWanted {
    None,
    AddedOrEdited,
    WithChangedAllocations,
    All,
}

impl PodsWanted {
    fn matches(self, touched: &Touched) -> bool {
        match self {
            Self::None => false,
            Self::AddedOrEdited => touched.pod_labels,
            Self::WithChangedAllocations => touched.allocations,
            Self::All => true,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Position {
    snapshot: String,
    /// Differs after a restart, a failover or a restore, any of which may have lost commits.
    incarnation: String,
    epoch_seconds: f64,
}

impl Position {
    /// By the database's clock.
    pub fn time(&self) -> Timestamp {
        Timestamp::from_millis((self.epoch_seconds * 1000.0).round() as u64)
    }

    /// Whether the journal still has every entry since `earlier`.
    fn continues(&self, earlier: &Self) -> bool {
        self.incarnation == earlier.incarnation
            && (self.epoch_seconds - earlier.epoch_seconds).abs() < RETENTION.as_secs_f64() / 2.0
    }
}

/// The entries that a reader has not seen, merged.
pub struct Unseen {
    pub touched: Touched,
    pub pods: Vec<Uuid>,
    pub is_empty: bool,
    /// Where to resume, once the touched objects have been read.
    pub position: Position,
}

/// The entries after `position`, except those of the transactions in `skipped`.
pub async fn unseen(
    database: impl PgExecutor<'_>,
    position: Option<&Position>,
    skipped: &[i64],
    pods: PodsWanted,
) -> Result<Unseen> {
    let query = sqlx::query!(
        r#"SELECT pg_current_snapshot()::text AS "snapshot!",
                  extract(epoch FROM pg_postmaster_start_time()) || '/' || 'journal'::regclass::oid AS "incarnation!",
                  extract(epoch FROM now())::float8 AS "epoch_seconds!",
                  touched AS "touched?", CASE WHEN $3 THEN pods END AS "pods?"
           FROM (SELECT) AS always LEFT JOIN journal
             ON (xid >= pg_snapshot_xmax($1::text::pg_snapshot)
                 OR xid = ANY (ARRAY(SELECT pg_snapshot_xip($1::text::pg_snapshot))))
            AND xid < pg_snapshot_xmax(pg_current_snapshot()) AND xid::text::bigint <> ALL ($2)"#,
        position.map(|position| position.snapshot.as_str()),
        skipped,
        pods != PodsWanted::None,
    )
    .fetch_all(database);
    let rows = within(READ_TIMEOUT, async { query.await.step("reading the journal") }).await?;

    let now = Position {
        snapshot: rows[0].snapshot.clone(),
        incarnation: rows[0].incarnation.clone(),
        epoch_seconds: rows[0].epoch_seconds,
    };
    let can_resume = position.is_some_and(|earlier| now.continues(earlier));
    let touched = Touched { everything: !can_resume, ..Touched::default() };
    let mut unseen = Unseen { touched, pods: Vec::new(), is_empty: can_resume, position: now };
    for row in rows {
        let Some(touched) = row.touched else { continue };
        let touched: Touched = from_json(&touched)?;
        if pods.matches(&touched) {
            unseen.pods.extend(row.pods.unwrap_or_default());
        }
        unseen.touched.merge(touched);
        unseen.is_empty = false;
    }
    unseen.pods.sort_unstable();
    unseen.pods.dedup();
    Ok(unseen)
}
