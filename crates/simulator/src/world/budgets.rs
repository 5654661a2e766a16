//! What each queue with a budget has spent, in virtual time.

use std::time::Duration;

use berth_model::names;
use berth_model::queue::Budget;
use berth_model::snapshot::Snapshot;
use berth_model::time::{Timestamp, millis};
use berth_model::usage::ClusterUsage;

/// One GPU-hour, in millionths of a GPU times milliseconds.
const GPU_HOUR: f64 = 3.6e12;
/// Budget periods could cause evictions for ever. So a run with no set end follows only this many
/// periods past its last arrival or success: many while work is still due, and one otherwise.
const PERIODS_WHILE_BUSY: u32 = 1000;
const PERIODS_WHILE_IDLE: u32 = 1;

struct Account {
    queue: String,
    budget: Budget,
    subtree: Vec<String>,
    spent: i128,
}

impl Account {
    fn left(&self) -> i128 {
        (self.budget.gpu_hours * GPU_HOUR).round() as i128 - self.spent
    }

    fn rate(&self, usage: &ClusterUsage) -> i128 {
        self.subtree.iter().map(|name| usage.queues[name].used.get(names::GPU)).sum()
    }
}

pub struct Budgets {
    accounts: Vec<Account>,
    origin: Timestamp,
    counted_to: Timestamp,
    last_progress: Timestamp,
}

impl Budgets {
    pub fn new(start: &Snapshot) -> Self {
        let accounts = start.catalog.queues.iter().filter_map(|(name, spec)| {
            Some(Account {
                budget: spec.budget?,
                queue: name.clone(),
                subtree: start.catalog.subtree(name).map(str::to_owned).collect(),
                spent: (start.spent.get(name).unwrap_or(&0.0) * GPU_HOUR) as i128,
            })
        });
        Self {
            accounts: accounts.collect(),
            origin: start.origin,
            counted_to: start.now,
            last_progress: start.now,
        }
    }

    pub fn is_over(&self, queue: &str) -> bool {
        self.accounts.iter().any(|account| account.queue == queue && account.left() <= 0)
    }

    pub fn record_progress(&mut self, now: Timestamp) {
        self.last_progress = now;
    }

    /// Charges the time up to `now`, during all of which `usage` must have held. Returns the queues
    /// that have gone over budget, or back under.
    pub fn advance(&mut self, now: Timestamp, usage: &ClusterUsage) -> Vec<String> {
        let before = std::mem::replace(&mut self.counted_to, now);
        let mut changed = Vec::new();
        for account in &mut self.accounts {
            let was_over = account.left() <= 0;
            let start = account.budget.period_start(self.origin, now);
            if start > before {
                account.spent = 0;
            }
            account.spent += account.rate(usage) * i128::from(millis(now.since(before.max(start))));
            if was_over != (account.left() <= 0) {
                changed.push(account.queue.clone());
            }
        }
        changed
    }

    pub fn next_change(
        &self,
        usage: &ClusterUsage,
        has_end: bool,
        is_busy: bool,
    ) -> Option<Timestamp> {
        let changes = self.accounts.iter().filter_map(|account| {
            let period = account.budget.period;
            let rate = account.rate(usage);
            let renews = account.budget.period_start(self.origin, self.counted_to) + period;
            let at = match account.left() {
                ..=0 => renews,
                _ if rate == 0 => return None,
                left => {
                    let lasts = ((left - 1) / rate + 1).min(millis(period).into());
                    (self.counted_to + Duration::from_millis(lasts as u64)).min(renews)
                }
            };
            let periods = if is_busy { PERIODS_WHILE_BUSY } else { PERIODS_WHILE_IDLE };
            let horizon = self.last_progress + periods * period;
            // A renewal exactly at the horizon still counts, since it may let work start.
            let is_within_horizon = at < horizon || (at == horizon && account.left() <= 0);
            (has_end || is_within_horizon).then_some(at)
        });
        changes.min()
    }
}
