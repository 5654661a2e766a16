//! Standing by, taking the lead, and the leader's chores.

use std::time::Duration;

use berth_bus::{Bus, NewsListener, Topic};
use berth_ledger::{Candidacy, Ledger, Post};
use berth_runtime::{Settings, Shutdown, describe};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, sleep};

use crate::dispatch::Dispatcher;
use crate::gauges::IS_LEADER;

const LEASE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// At most. Pods that end close together then share a transaction, and its locks on their queue.
const COMPLETE_EVERY: Duration = Duration::from_millis(100);
const SAMPLE_EVERY: Duration = Duration::from_secs(15);
const PRUNE_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Candidate {
    pub settings: Settings,
    pub ledger: Ledger,
    pub bus: Bus,
}

impl Candidate {
    pub async fn run(self, mut news: NewsListener, shutdown: Shutdown) {
        let mut candidacy =
            Candidacy::new(&self.ledger, Post::Leader, &self.settings.instance, LEASE);
        while let Some(mut office) = shutdown.run_until_cancelled(candidacy.win(&mut news)).await {
            let epoch = office.fence.epoch();
            IS_LEADER.set(1);
            tracing::info!(epoch = epoch.0, "leading");
            let dispatcher = Dispatcher::new(
                office.fence.clone(),
                self.settings.batch_size,
                self.ledger.clone(),
                self.bus.clone(),
            );
            // In a task of its own, so that a long step of the core cannot stop a chore that holds locks.
            let mut chores = JoinSet::from_iter([self.clone().do_chores()]);
            tokio::select! {
                () = dispatcher.run(&mut news) => {}
                () = office.lost() => {}
                _ = chores.join_next() => {}
                () = shutdown.cancelled() => {}
            }
            IS_LEADER.set(0);
            chores.shutdown().await;
            office.resign().await;
            tracing::info!(epoch = epoch.0, "no longer leading");
        }
    }

    async fn do_chores(self) {
        // It fails only once the client has closed for good.
        let Ok(mut news) = self.bus.listen(&[Topic::Objects, Topic::Placed]).await else { return };
        let budgets = crate::budgets::watch(&self.ledger, &self.bus);
        tokio::join!(self.complete_pods(&mut news), self.prune(), self.sample(), budgets);
    }

    /// A node with no agent has nobody to report that a pod has ended, so its duration, or the
    /// end of its grace period, decides.
    async fn complete_pods(&self, news: &mut NewsListener) {
        let mut pace = tokio::time::interval(COMPLETE_EVERY);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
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
                    sleep(RETRY_AFTER).await;
                }
            }
            pace.tick().await;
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
