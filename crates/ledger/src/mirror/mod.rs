//! kube-bridge's side of the ledger. Kubernetes is the truth about its own objects, so they are
//! recorded and never refused whole, and each write may be repeated.

mod follow;
mod objects;
mod pods;
mod victims;

pub use follow::{KubeletAgent, MirrorFeed, MirrorNews, MirroredClaim, Waits};
pub use pods::MirroredPod;
use sqlx::{Postgres, Transaction};

use crate::error::Step;
use crate::{Epoch, Ledger, Post, Result};

/// One term of one kube-bridge. Once another has begun, its writes fail.
#[derive(Clone)]
pub struct Mirror {
    ledger: Ledger,
    epoch: Epoch,
}

impl Mirror {
    /// `epoch` is a term of [`Post::Bridge`].
    pub fn new(ledger: Ledger, epoch: Epoch) -> Self {
        Self { ledger, epoch }
    }

    async fn begin(&self) -> Result<Transaction<'static, Postgres>> {
        let mut tx = self.ledger.pool.begin().await.step("beginning to mirror")?;
        Post::Bridge.hold(&mut tx, self.epoch).await?;
        Ok(tx)
    }
}

async fn commit(tx: Transaction<'_, Postgres>) -> Result<()> {
    tx.commit().await.step("committing what was mirrored")
}

/// Why Berth's own commands may not change it.
pub(crate) fn belongs_to_kubernetes() -> berth_model::error::FieldError {
    berth_model::error::FieldError::new("", "is mirrored from Kubernetes; change it there, as with kubectl")
}
