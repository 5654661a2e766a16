//! Standing by, taking the lead, and the leader's background tasks.

use std::time::Duration;

use berth_bus::{Bus, NotificationListener, Topic};
use berth_ledger::{Election, LeaderRole, Ledger};
use berth_runtime::{Shutdown, describe};
use berth_settings::QueueBindingSettings;
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, sleep};

use crate::dispatch::Dispatcher;
use crate::gauges::IS_LEADER;
use crate::{budgets, idle, notices, past_usage};

const LEASE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const POLL_EVERY: Duration = Duration::from_secs(1);
/// The shortest interval between completions, so that pods that end close together share a
/// transaction and its locks on their queue.
const RUN_TIMERS_EVERY: Duration = Duration::from_millis(100);
const SAMPLE_EVERY: Duration = Duration::from_secs(15);
const PRUNE_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Candidate {
    /// This replica's name in the election.
    pub instance: String,
    pub settings: QueueBindingSettings,
    pub ledger: Ledger,
    pub bus: Bus,
}

impl Candidate {
    pub async fn run(self, mut notifications: NotificationListener, shutdown: Shutdown) {
        let mut election =
            Election::new(&self.ledger, LeaderRole::QueueBinding, &self.instance, LEASE);
        while let Some(mut guard) =
            shutdown.run_until_cancelled(election.win(|| notifications.clear())).await
        {
            let epoch = guard.fence.epoch();
            IS_LEADER.set(1);
            tracing::info!(epoch = epoch.0, "leading");
            let dispatcher = Dispatcher::new(
                guard.fence.clone(),
                self.settings.batch_size,
                self.ledger.clone(),
                self.bus.clone(),
            );
            // A separate task, so that a long step of the core cannot stall a transaction that holds locks.
            let mut background = JoinSet::from_iter([self.clone().run_background_tasks()]);
            tokio::select! {
                () = dispatcher.run(&mut notifications) => {}
                () = guard.lost() => {}
                _ = background.join_next() => {}
                () = shutdown.cancelled() => {}
            }
            IS_LEADER.set(0);
            background.shutdown().await;
            guard.resign().await;
            tracing::info!(epoch = epoch.0, "no longer leading");
        }
    }

    async fn run_background_tasks(self) {
        // Listening fails only once the NATS client has closed for good.
        let Ok(mut notifications) =
            self.bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await
        else {
            return;
        };
        let Self { ledger, bus, .. } = &self;
        tokio::join!(
            self.run_due_timers(&mut notifications),
            self.prune(),
            self.sample(),
            budgets::watch(ledger, bus),
            idle::watch(ledger, bus),
            past_usage::count(ledger, bus, self.settings.usage_half_life),
            notices::send(ledger, self.settings.notice_webhook.as_ref())
        );
    }

    /// Opens gates, advances Jobs, and ends the pods of nodes that have no agent to report an end.
    async fn run_due_timers(&self, notifications: &mut NotificationListener) {
        let mut pace = tokio::time::interval(RUN_TIMERS_EVERY);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            notifications.clear();
            let next = match self.ledger.next_due().await {
                Ok(Some(Duration::ZERO)) => {
                    self.ledger.run_due().await.map(|()| Some(Duration::ZERO))
                }
                other => other,
            };
            match next {
                Ok(Some(Duration::ZERO)) => self.bus.notify(Topic::Finished).await,
                Ok(next) => notifications.wait(next.unwrap_or(POLL_EVERY).min(POLL_EVERY)).await,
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
            if let Err(error) = self.ledger.take_sample(self.settings.retention.history).await {
                tracing::warn!("{}", describe(&error));
            }
            sleep(SAMPLE_EVERY).await;
        }
    }

    async fn prune(&self) {
        loop {
            if let Err(error) = self.ledger.prune(self.settings.retention).await {
                tracing::warn!("{}", describe(&error));
            }
            sleep(PRUNE_EVERY.min(self.settings.retention.history.max(POLL_EVERY))).await;
        }
    }
}
