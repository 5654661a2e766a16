//! The state that an allocator's tasks share.

use berth_bus::Bus;
use berth_ledger::Ledger;
use tokio::sync::{Mutex, MutexGuard};

use crate::placer::Placer;
use crate::plugins::Plugins;

pub struct Service {
    pub placer: Mutex<Placer>,
    pub ledger: Ledger,
    pub bus: Bus,
    pub plugins: Plugins,
}

impl Service {
    /// Locks the placer, and brings its view up to every change committed before this call.
    pub async fn synced_placer(&self) -> berth_ledger::Result<MutexGuard<'_, Placer>> {
        let mut placer = self.placer.lock().await;
        placer.catch_up().await?;
        Ok(placer)
    }
}
