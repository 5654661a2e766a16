//! Standing by, taking the lead, and the leader's chores.

use std::time::Duration;

use berth_bus::{Bus, NewsListener, Topic};
use berth_ledger::{Epoch, Error, Ledger};
use berth_runtime::{Settings, Shutdown, describe};
use tokio::time::sleep;

use crate::dispatch::Dispatcher;
use crate::gauges::IS_LEADER;

const LEASE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const SAMPLE_EVERY: Duration = Duration::from_secs(15);
const PRUNE_EVERY: Duration = Duration::from_secs(60);

pub struct Candidate {
    pub settings: Settings,
    pub ledger: Ledger,
    pub bus: Bus,
}

/// One for the dispatcher, and one for completions.
pub type Listeners = (NewsListener, NewsListener);

impl Candidate {
    pub async fn run(self, mut listeners: Listeners, shutdown: Shutdown) {
        let mut is_new = true;
        while let Some(epoch) =
            shutdown.run_until_cancelled(self.stand_by(is_new, &mut listeners)).await
        {
            is_new = false;
            IS_LEADER.set(1);
            tracing::info!(epoch = epoch.0, "leading");
            let dispatcher = Dispatcher::new(
                epoch,
                self.settings.batch_size,
                self.ledger.clone(),
                self.bus.clone(),
            );
            // In a task of its own, so that a long step of the core cannot let the lease run out.
            let mut lease = tokio::task::JoinSet::new();
            lease.spawn(keep_lease(self.ledger.clone(), epoch));
            tokio::select! {
                () = dispatcher.run(&mut listeners.0) => {}
                () = self.complete_pods(&mut listeners.1) => {}
                () = self.prune() => {}
                () = self.sample() => {}
                () = crate::budgets::watch(&self.ledger, &self.bus) => {}
                _ = lease.join_next() => {}
                () = shutdown.cancelled() => {}
            }
            IS_LEADER.set(0);
            lease.shutdown().await;
            // If this fails, the lease runs out by itself.
            let _ = self.ledger.renew_lead(epoch, Duration::ZERO).await;
            tracing::info!(epoch = epoch.0, "no longer leading");
        }
    }

    async fn stand_by(&self, is_new: bool, listeners: &mut Listeners) -> Epoch {
        loop {
            match self.ledger.try_to_lead(&self.settings.instance, LEASE, is_new).await {
                Ok(Some(epoch)) => return epoch,
                Ok(None) => {}
                Err(error) => tracing::warn!("{}", describe(&error)),
            }
            listeners.0.clear();
            listeners.1.clear();
            sleep(RENEW_EVERY).await;
        }
    }

    /// A node with no agent has nobody to report that a pod has ended, so its duration, or the
    /// end of its grace period, decides.
    async fn complete_pods(&self, news: &mut NewsListener) {
        loop {
            news.clear();
            let next = match self.ledger.next_completion().await {
                Ok(Some(Duration::ZERO)) => {
                    self.ledger.complete_due_pods().await.map(|()| Some(Duration::ZERO))
                }
                other => other,
            };
            match next {
                Ok(Some(Duration::ZERO)) => self.bus.announce(Topic::Finished).await,
                Ok(next) => news.wait(next.unwrap_or(LOOK_EVERY).min(LOOK_EVERY)).await,
                Err(error) => {
                    tracing::warn!("{}", describe(&error));
                    sleep(RENEW_EVERY).await;
                }
            }
        }
    }

    async fn sample(&self) {
        loop {
            if let Err(error) = self.ledger.take_sample(self.settings.history).await {
                tracing::warn!("{}", describe(&error));
            }
            sleep(SAMPLE_EVERY).await;
        }
    }

    async fn prune(&self) {
        loop {
            if let Err(error) = self.ledger.prune(&self.settings).await {
                tracing::warn!("{}", describe(&error));
            }
            sleep(PRUNE_EVERY.min(self.settings.history.max(LOOK_EVERY))).await;
        }
    }
}

/// Returns once another leads. While Postgres is away nobody can, so the term goes on.
async fn keep_lease(ledger: Ledger, epoch: Epoch) {
    loop {
        sleep(RENEW_EVERY).await;
        if let Err(Error::Deposed) = ledger.renew_lead(epoch, LEASE).await {
            return;
        }
    }
}
