//! Caches values that are costly to compute, and bounds the time spent on computing them again.

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_model::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::ApiError;

const FRESH_FOR: Duration = Duration::from_secs(1);
const KEPT_FOR: Duration = Duration::from_secs(600);
const KEYS_MAX: usize = 1000;

struct Balance {
    /// Seconds of work that may be done now.
    credit: f64,
    at: Instant,
    working: usize,
}

/// Allows work for a share of the time, and a burst after a rest.
#[derive(Clone)]
pub struct CpuBudget {
    share: f64,
    burst: f64,
    at_once: usize,
    balance: Arc<Mutex<Balance>>,
}

/// Why a value is being computed. All work is charged, but only a refresh needs credit.
enum Demand {
    Refresh,
    FirstUse,
    Invalidated,
}

/// Permission to compute a page's data. The time until the permit is dropped is charged to the
/// `CpuBudget`.
pub struct BudgetPermit {
    budget: CpuBudget,
    started_at: Instant,
}

impl CpuBudget {
    pub fn new(share: f64, burst: Duration, at_once: usize) -> Self {
        let balance = Balance { credit: burst.as_secs_f64(), at: Instant::now(), working: 0 };
        Self { share, burst: burst.as_secs_f64(), at_once, balance: Arc::new(balance.into()) }
    }

    pub fn try_spend(&self) -> Option<BudgetPermit> {
        self.spend(Demand::Refresh)
    }

    fn spend(&self, demand: Demand) -> Option<BudgetPermit> {
        let mut balance = self.balance.lock();
        let now = Instant::now();
        balance.credit =
            (balance.credit + self.share * (now - balance.at).as_secs_f64()).min(self.burst);
        balance.at = now;
        let is_allowed = match demand {
            Demand::Refresh => balance.credit > 0.0 && balance.working < self.at_once,
            Demand::FirstUse => balance.working < self.at_once,
            Demand::Invalidated => true,
        };
        balance.working += usize::from(is_allowed);
        is_allowed.then(|| BudgetPermit { budget: self.clone(), started_at: now })
    }
}

impl Drop for BudgetPermit {
    fn drop(&mut self) {
        let mut balance = self.budget.balance.lock();
        balance.credit -= self.started_at.elapsed().as_secs_f64();
        balance.working -= 1;
    }
}

struct Slot<V> {
    /// The value, and when computing it began.
    value: Option<(Arc<V>, Instant)>,
    /// Set while the value is being computed. The channel closes when that ends.
    work: Option<watch::Receiver<()>>,
    is_invalidated: bool,
}

pub struct Cache<K, V> {
    slots: Arc<Mutex<HashMap<K, Slot<V>>>>,
    budget: CpuBudget,
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Send + Sync + 'static> Cache<K, V> {
    pub fn new(budget: CpuBudget) -> Self {
        Self { slots: Arc::default(), budget }
    }

    /// Marks every value as out of date. A user who has just acted expects to see the result,
    /// whatever that costs.
    pub fn invalidate(&self) {
        for slot in self.slots.lock().values_mut() {
            slot.is_invalidated = true;
        }
    }

    /// Returns the value with its age. It waits up to `timeout` for a newer value, which is
    /// computed to the end either way.
    pub async fn get(
        &self,
        key: &K,
        timeout: Duration,
        work: impl Future<Output = Result<V, ApiError>> + Send + 'static,
    ) -> Option<(Arc<V>, Duration)> {
        if let Some(mut running) = self.start(key, work) {
            let _ = tokio::time::timeout(timeout, running.changed()).await;
        }
        self.slots.lock().get(key)?.value.as_ref().map(|(value, at)| (value.clone(), at.elapsed()))
    }

    fn start(
        &self,
        key: &K,
        work: impl Future<Output = Result<V, ApiError>> + Send + 'static,
    ) -> Option<watch::Receiver<()>> {
        let mut slots = self.slots.lock();
        let kept_for = if slots.len() < KEYS_MAX { KEPT_FOR } else { FRESH_FOR };
        slots.retain(|_, slot| {
            slot.work.is_some()
                || slot.value.as_ref().is_some_and(|(_, at)| at.elapsed() < kept_for)
        });
        let slot = slots.entry(key.clone()).or_insert(Slot {
            value: None,
            work: None,
            is_invalidated: false,
        });
        if slot.work.is_some()
            || (!slot.is_invalidated
                && slot.value.as_ref().is_some_and(|(_, at)| at.elapsed() < FRESH_FOR))
        {
            return slot.work.clone();
        }
        let permit =
            self.budget.spend(match (std::mem::take(&mut slot.is_invalidated), &slot.value) {
                (true, _) => Demand::Invalidated,
                (false, None) => Demand::FirstUse,
                (false, Some(_)) => Demand::Refresh,
            })?;
        let (done, running) = watch::channel(());
        let slots = self.slots.clone();
        let key = key.clone();
        tokio::spawn(async move {
            // The work runs in a separate task, so that a panic leaves the slot free.
            let value = tokio::spawn(work).await.ok().and_then(|value| {
                value.inspect_err(|error| tracing::debug!("{}", error.problem.message)).ok()
            });
            if let Some(slot) = slots.lock().get_mut(&key) {
                if let Some(value) = value {
                    slot.value = Some((Arc::new(value), permit.started_at));
                }
                slot.work = None;
            }
            drop((permit, done));
        });
        Some(slot.work.insert(running).clone())
    }
}
