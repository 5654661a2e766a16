//! Which queue-binding leads, and which kube-bridge acts. The lease only says when another may take
//! over; what makes a deposed one harmless is the epoch, which each of its writes checks.

use std::time::Duration;

use sqlx::PgConnection;

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

/// Just longer than the lock timeout.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// Agents take about a second to learn of a restore and to report the pods that it has forgotten.
const PAUSE_AFTER_RESTORE: Duration = Duration::from_secs(5);

/// One term of one leader, up to the next batch that it gives up on. It is never reused, even by a database restored from a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub i64);

/// A table of one row, which says who acts and until when.
#[derive(Clone, Copy)]
pub enum Post {
    Leader,
    Bridge,
}

/// SQL on the row of a [`Post`]. A restore ends the leader's term.
macro_rules! of_post {
    ($post:expr, $verb:literal, $to_condition:literal, $rest:literal) => {
        match $post {
            Post::Leader => {
                concat!($verb, " leadership ", $to_condition, " AND table_oid = tableoid ", $rest)
            }
            Post::Bridge => concat!($verb, " bridge ", $to_condition, " ", $rest),
        }
    };
}

impl Ledger {
    /// Begins a new term if the lease has run out. With `reclaim`, also if `holder` has it: a
    /// process that has been restarted need not wait for its own old lease.
    pub async fn take_post(
        &self,
        post: Post,
        holder: &str,
        lease: Duration,
        reclaim: bool,
    ) -> Result<Option<Epoch>> {
        if matches!(post, Post::Leader) {
            self.pause_if_restored().await?;
        }
        let epoch = sqlx::query_scalar(of_post!(
            post,
            "UPDATE",
            "SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
                 holder = $1, expires_at = now() + make_interval(secs => $2)
             WHERE (expires_at < now() OR ($3 AND holder = $1))",
            "RETURNING epoch"
        ));
        let epoch =
            epoch.bind(holder).bind(lease.as_secs_f64()).bind(reclaim).fetch_optional(&self.pool);
        Ok(within(ANSWER_WITHIN, async { epoch.await.step("taking a lease") }).await?.map(Epoch))
    }

    /// A pod that waits in a backup may be running by now. Nobody leads until its agent has had
    /// time to say so, or it would be placed a second time.
    async fn pause_if_restored(&self) -> Result<()> {
        let pause = sqlx::query(
            "UPDATE leadership SET table_oid = tableoid, epoch = epoch + 1, holder = 'nobody, after a restore',
                 expires_at = now() + make_interval(secs => $1 * EXISTS (SELECT FROM agents)::int)
             WHERE table_oid <> tableoid",
        );
        let pause = pause.bind(PAUSE_AFTER_RESTORE.as_secs_f64()).execute(&self.pool);
        let paused = within(ANSWER_WITHIN, async { pause.await.step("looking for a restore") });
        if paused.await?.rows_affected() > 0 {
            tracing::warn!("the database has been restored from a backup");
        }
        Ok(())
    }

    /// Makes the leader's epoch one higher, once the commits that are under way have ended. It is
    /// safe to repeat. A later term's epoch is a time in microseconds, and so is far higher.
    pub async fn advance_epoch(&self, Epoch(epoch): Epoch, holder: &str) -> Result<Epoch> {
        let advance = sqlx::query(
            "UPDATE leadership SET epoch = $1 + 1 WHERE epoch IN ($1, $1 + 1) AND holder = $2 AND table_oid = tableoid",
        );
        let advance = advance.bind(epoch).bind(holder).execute(&self.pool);
        let advanced = within(ANSWER_WITHIN, async { advance.await.step("fencing off a batch") });
        if advanced.await?.rows_affected() == 1 {
            Ok(Epoch(epoch + 1))
        } else {
            Err(Error::Deposed)
        }
    }

    /// A lease of zero resigns. Only a bridge's `notes` are kept, for `berth status`.
    pub async fn renew_post(
        &self,
        post: Post,
        epoch: Epoch,
        lease: Duration,
        notes: &[String],
    ) -> Result<()> {
        let renewal = sqlx::query(match post {
            Post::Leader => {
                "UPDATE leadership SET expires_at = now() + make_interval(secs => $2)
                 WHERE epoch = $1 AND table_oid = tableoid"
            }
            Post::Bridge => {
                "UPDATE bridge SET expires_at = now() + make_interval(secs => $2), notes = $3 WHERE epoch = $1"
            }
        });
        let renewal =
            renewal.bind(epoch.0).bind(lease.as_secs_f64()).bind(notes).execute(&self.pool);
        let renewed = within(ANSWER_WITHIN, async { renewal.await.step("renewing a lease") });
        if renewed.await?.rows_affected() == 1 { Ok(()) } else { Err(Error::Deposed) }
    }
}

impl Post {
    /// Keeps `epoch` current until the transaction ends, or fails.
    pub(crate) async fn hold(self, connection: &mut PgConnection, epoch: Epoch) -> Result<()> {
        let row = sqlx::query(of_post!(self, "SELECT FROM", "WHERE epoch = $1", "FOR KEY SHARE"));
        let row = row.bind(epoch.0).fetch_optional(connection).await.step("checking the epoch")?;
        row.map(drop).ok_or(Error::Deposed)
    }
}
