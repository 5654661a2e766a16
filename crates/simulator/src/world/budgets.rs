//! What each queue with a budget has spent, in virtual time.

use std::sync::Arc;

use berth_model::queue::Budget;
use berth_model::snapshot::Snapshot;
use berth_model::time::Timestamp;
use berth_model::usage::ClusterUsage;
use berth_model::names;

/// GPU millionths times milliseconds.
const GPU_HOUR: f64 = 3.6e12;
/// Periods could go on evicting for ever. A run that has no set end follows them only this far past
/// its last arrival or success: one that still expects either, and one that does not.
const PERIODS_WHILE_BUSY: Millis = 1000;
const PERIODS_WHILE_IDLE: Millis = 1;

struct Account {
    queue: Arc<str>,
    budget: Budget,
    subtree: Vec<String>,
    spent: i128,
}

impl Account {
    fn left(&self) -> i128 {
        (self.budget.gpu_hours * GPU_HOUR).round() as i128 - self.spent
    }

    fn rate(&self, books: &ClusterUsage) -> i128 {
        self.subtree.iter().map(|name| books.queues[name].used.get(names::GPU)).sum()
    }
}

pub struct Budgets {
    accounts: Vec<Account>,
    origin: Millis,
    counted_to: Millis,
    last_progress: Millis,
}

impl Budgets {
    pub fn new(start: &Snapshot) -> Self {
        let accounts = start.catalog.queues.iter().filter_map(|(name, spec)| {
            Some(Account {
                budget: spec.budget?,
                queue: name.as_str().into(),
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
        self.accounts.iter().any(|account| *account.queue == *queue && account.left() <= 0)
    }

    pub fn note_progress(&mut self, now: Millis) {
        self.last_progress = now;
    }

    /// `books` must be as they have been since the last call. Gives the queues that have gone over, or back.
    pub fn advance(&mut self, now: Millis, books: &ClusterUsage) -> Vec<Arc<str>> {
        let (before, mut changed) = (std::mem::replace(&mut self.counted_to, now), Vec::new());
        for account in &mut self.accounts {
            let (was_over, start) =
                (account.left() <= 0, account.budget.period_start(self.origin, now));
            if start > before {
                account.spent = 0;
            }
            account.spent += account.rate(books) * i128::from(now - before.max(start));
            changed.extend((was_over != (account.left() <= 0)).then(|| account.queue.clone()));
        }
        changed
    }

    pub fn next_change(&self, books: &ClusterUsage, has_end: bool, is_busy: bool) -> Option<Millis> {
        let changes = self.accounts.iter().filter_map(|account| {
            let (period, rate) = (account.budget.period, account.rate(books));
            let renews = account.budget.period_start(self.origin, self.counted_to) + period;
            let at = match account.left() {
                ..=0 => renews,
                _ if rate == 0 => return None,
                left => (((left - 1) / rate + 1).min(period.into()) as Millis + self.counted_to)
                    .min(renews),
            };
            let periods = if is_busy { PERIODS_WHILE_BUSY } else { PERIODS_WHILE_IDLE };
            (has_end
                || at < self.last_progress + periods * period + Millis::from(account.left() <= 0))
            .then_some(at)
        });
        changes.min()
    }
}
