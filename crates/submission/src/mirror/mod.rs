//! kube-bridge's writes. Kubernetes is the truth about its own objects, so they are recorded and
//! never refused whole, and each write may be repeated.

mod objects;
mod pods;

use berth_ledger::{CatalogLock, Epoch, LeaderRole, Ledger, Result, Transaction};
pub use pods::{MirroredPod, Predecessor};

/// One term of one kube-bridge. Once another has begun, its writes fail.
#[derive(Clone)]
pub struct Mirror {
    ledger: Ledger,
    epoch: Epoch,
}

impl Mirror {
    /// `epoch` is a term of [`LeaderRole::KubeBridge`].
    pub fn new(ledger: Ledger, epoch: Epoch) -> Self {
        Self { ledger, epoch }
    }

    async fn begin(&self, lock: CatalogLock) -> Result<Transaction> {
        let mut tx = self.ledger.begin_unlocked().await?;
        tx.check_epoch(LeaderRole::KubeBridge, self.epoch).await?;
        tx.lock_catalog(lock).await?;
        Ok(tx)
    }
}
