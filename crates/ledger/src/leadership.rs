//! Which queue-binding leads. The lease only says when another may take over; what makes a deposed
//! leader harmless is the epoch, which every commit checks.

use std::time::Duration;

use sqlx::PgConnection;

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

/// Just longer than the lock timeout.
const ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// One term of one leader. It is never reused, even by a database restored from a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub i64);

impl Ledger {
    /// Begins a new term if the lease has run out. With `reclaim`, also if `holder` has it: a
    /// process that has been restarted need not wait for its own old lease.
    pub async fn try_to_lead(
        &self,
        holder: &str,
        lease: Duration,
        reclaim: bool,
    ) -> Result<Option<Epoch>> {
        let epoch = sqlx::query_scalar(
            "UPDATE leadership
             SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
                 holder = $1, expires_at = now() + make_interval(secs => $2)
             WHERE expires_at < now() OR ($3 AND holder = $1)
             RETURNING epoch",
        );
        let epoch =
            epoch.bind(holder).bind(lease.as_secs_f64()).bind(reclaim).fetch_optional(&self.pool);
        Ok(within(ANSWER_WITHIN, async { epoch.await.step("taking the lead") }).await?.map(Epoch))
    }

    /// A lease of zero resigns.
    pub async fn renew_lead(&self, epoch: Epoch, lease: Duration) -> Result<()> {
        let renewal = sqlx::query(
            "UPDATE leadership SET expires_at = now() + make_interval(secs => $2) WHERE epoch = $1",
        );
        let renewal = renewal.bind(epoch.0).bind(lease.as_secs_f64()).execute(&self.pool);
        let renewed =
            within(ANSWER_WITHIN, async { renewal.await.step("renewing the lead") }).await?;
        if renewed.rows_affected() == 1 { Ok(()) } else { Err(Error::Deposed) }
    }
}

/// Keeps `epoch` current until the transaction ends, or fails.
pub(crate) async fn hold_epoch(connection: &mut PgConnection, epoch: Epoch) -> Result<()> {
    let row = sqlx::query("SELECT FROM leadership WHERE epoch = $1 FOR KEY SHARE").bind(epoch.0);
    row.fetch_optional(connection)
        .await
        .step("checking the leader's epoch")?
        .map(drop)
        .ok_or(Error::Deposed)
}
