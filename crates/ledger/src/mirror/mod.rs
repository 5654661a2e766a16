//! kube-bridge's side of the ledger. Kubernetes is the truth about its own objects, so they are
//! recorded and never refused whole, and each write may be repeated.

mod follow;
mod objects;
mod pods;
mod victims;

use std::time::Duration;

pub use follow::{KubeletAgent, MirrorFeed, MirrorNews, MirroredClaim, Waits};
pub use pods::MirroredPod;
use sqlx::{Postgres, Transaction};

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

const ANSWER_WITHIN: Duration = Duration::from_secs(3);

/// One term of one kube-bridge. Once another has begun, its writes fail.
#[derive(Clone)]
pub struct Mirror {
    ledger: Ledger,
    epoch: i64,
}

impl Ledger {
    /// As [`Ledger::try_to_lead`].
    pub async fn try_to_mirror(
        &self,
        holder: &str,
        lease: Duration,
        reclaim: bool,
    ) -> Result<Option<Mirror>> {
        let epoch = sqlx::query_scalar(
            "UPDATE bridge
             SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
                 holder = $1, expires_at = now() + make_interval(secs => $2)
             WHERE expires_at < now() OR ($3 AND holder = $1)
             RETURNING epoch",
        );
        let epoch =
            epoch.bind(holder).bind(lease.as_secs_f64()).bind(reclaim).fetch_optional(&self.pool);
        let epoch = within(ANSWER_WITHIN, async { epoch.await.step("taking the bridge") }).await?;
        Ok(epoch.map(|epoch| Mirror { ledger: self.clone(), epoch }))
    }
}

impl Mirror {
    /// A lease of zero resigns.
    pub async fn renew(&self, lease: Duration, notes: &[String]) -> Result<()> {
        let renewal = sqlx::query(
            "UPDATE bridge SET expires_at = now() + make_interval(secs => $2), notes = $3 WHERE epoch = $1",
        );
        let renewal = renewal
            .bind(self.epoch)
            .bind(lease.as_secs_f64())
            .bind(notes)
            .execute(&self.ledger.pool);
        let renewed =
            within(ANSWER_WITHIN, async { renewal.await.step("renewing the bridge's lease") })
                .await?;
        if renewed.rows_affected() == 1 { Ok(()) } else { Err(Error::Deposed) }
    }

    async fn begin(&self) -> Result<Transaction<'static, Postgres>> {
        let mut tx = self.ledger.pool.begin().await.step("beginning to mirror")?;
        let held =
            sqlx::query("SELECT FROM bridge WHERE epoch = $1 FOR KEY SHARE").bind(self.epoch);
        held.fetch_optional(&mut *tx)
            .await
            .step("checking the bridge's epoch")?
            .ok_or(Error::Deposed)?;
        Ok(tx)
    }
}

async fn commit(tx: Transaction<'_, Postgres>) -> Result<()> {
    tx.commit().await.step("committing what was mirrored")
}

/// Why Berth's own commands may not change it.
pub(crate) fn belongs_to_kubernetes() -> berth_model::Fault {
    berth_model::Fault::new("", "is mirrored from Kubernetes; change it there, as with kubectl")
}
