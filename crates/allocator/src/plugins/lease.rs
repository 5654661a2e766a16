//! The lease that lets one allocator at a time call a plugin.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Code, Failure};
use berth_ledger::{Error, Ledger, PLUGIN_LEASE_DURATION, PluginLease};
use tokio::task::AbortHandle;
use tokio::time::sleep;

/// Longer than a dead allocator's lease lasts.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_millis(20);

/// Renews a [`PluginLease`] until the guard is dropped, and then releases it.
pub struct LeaseGuard {
    lease: Arc<PluginLease>,
    renewal: AbortHandle,
}

impl LeaseGuard {
    pub async fn acquire<'a>(
        ledger: &Ledger,
        plugins: impl IntoIterator<Item = &'a String>,
    ) -> Result<Self, Failure> {
        let plugins = Vec::from_iter(plugins.into_iter().cloned());
        let began = Instant::now();
        loop {
            if let Some(lease) = ledger.acquire_plugin_lease(plugins.clone()).await? {
                let lease = Arc::new(lease);
                let renewal = tokio::spawn(keep_renewing(lease.clone())).abort_handle();
                return Ok(Self { lease, renewal });
            }
            if began.elapsed() > ACQUIRE_TIMEOUT {
                let message = format!("resource plugin {} is busy", plugins.join(" or "));
                return Err(Failure::new(Code::Busy, message));
            }
            sleep(RETRY_EVERY).await;
        }
    }

    /// Fails if the lease has been lost. Call this just before writing a plugin's answer to the ledger.
    pub async fn check(&self) -> Result<(), Failure> {
        if self.renew().await? { Ok(()) } else { Err(Error::PluginLeaseLost.into()) }
    }
}

async fn keep_renewing(lease: Arc<PluginLease>) {
    loop {
        sleep(PLUGIN_LEASE_DURATION / 3).await;
        // `check` notices a lost lease before anything is written.
        let _ = lease.renew().await;
    }
}

impl std::ops::Deref for LeaseGuard {
    type Target = PluginLease;

    fn deref(&self) -> &PluginLease {
        &self.lease
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        self.renewal.abort();
        let lease = self.lease.clone();
        tokio::spawn(async move { lease.release().await });
    }
}
