//! Keeps what is dear to work out, and bounds the time that goes into working it out again.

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

struct Account {
    /// Seconds of work that may be done now.
    credit: f64,
    at: Instant,
    working: usize,
}

/// Allows work for a share of the time, and some at once after a rest.
#[derive(Clone)]
pub struct Thrift {
    share: f64,
    burst: f64,
    at_once: usize,
    account: Arc<Mutex<Account>>,
}

/// All are charged, but only a refresh waits for credit.
enum Need {
    Refresh,
    FirstLook,
    OwnAction,
}

/// The time until it is dropped is charged.
pub struct Turn(Thrift, Instant);

impl Thrift {
    pub fn new(share: f64, burst: Duration, at_once: usize) -> Self {
        let account = Account { credit: burst.as_secs_f64(), at: Instant::now(), working: 0 };
        Self { share, burst: burst.as_secs_f64(), at_once, account: Arc::new(account.into()) }
    }

    pub fn try_spend(&self) -> Option<Turn> {
        self.spend(Need::Refresh)
    }

    fn spend(&self, need: Need) -> Option<Turn> {
        let mut account = self.account.lock();
        let now = Instant::now();
        account.credit =
            (account.credit + self.share * (now - account.at).as_secs_f64()).min(self.burst);
        account.at = now;
        let may = match need {
            Need::Refresh => account.credit > 0.0 && account.working < self.at_once,
            Need::FirstLook => account.working < self.at_once,
            Need::OwnAction => true,
        };
        account.working += usize::from(may);
        may.then(|| Turn(self.clone(), now))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut account = self.0.account.lock();
        account.credit -= self.1.elapsed().as_secs_f64();
        account.working -= 1;
    }
}

struct Slot<V> {
    /// With when the work on it began.
    value: Option<(Arc<V>, Instant)>,
    /// Closed when the work ends.
    work: Option<watch::Receiver<()>>,
    is_void: bool,
}

pub struct Memo<K, V> {
    slots: Arc<Mutex<HashMap<K, Slot<V>>>>,
    thrift: Thrift,
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Send + Sync + 'static> Memo<K, V> {
    pub fn new(thrift: Thrift) -> Self {
        Self { slots: Arc::default(), thrift }
    }

    /// After the reader's own action, whose result they expect to see whatever that costs.
    pub fn void(&self) {
        for slot in self.slots.lock().values_mut() {
            slot.is_void = true;
        }
    }

    /// With its age. It waits only so long for a newer one, which is worked out all the same.
    pub async fn get(
        &self,
        key: &K,
        patience: Duration,
        work: impl Future<Output = Result<V, ApiError>> + Send + 'static,
    ) -> Option<(Arc<V>, Duration)> {
        if let Some(mut running) = self.start(key, work) {
            let _ = tokio::time::timeout(patience, running.changed()).await;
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
        let slot =
            slots.entry(key.clone()).or_insert(Slot { value: None, work: None, is_void: false });
        if slot.work.is_some()
            || (!slot.is_void
                && slot.value.as_ref().is_some_and(|(_, at)| at.elapsed() < FRESH_FOR))
        {
            return slot.work.clone();
        }
        let turn = self.thrift.spend(match (std::mem::take(&mut slot.is_void), &slot.value) {
            (true, _) => Need::OwnAction,
            (false, None) => Need::FirstLook,
            (false, Some(_)) => Need::Refresh,
        })?;
        let ((done, running), slots, key) = (watch::channel(()), self.slots.clone(), key.clone());
        tokio::spawn(async move {
            // In a task of its own, so that a panic leaves the slot free.
            let value = tokio::spawn(work).await.ok().and_then(|value| {
                value.inspect_err(|error| tracing::debug!("{}", error.problem.message)).ok()
            });
            if let Some(slot) = slots.lock().get_mut(&key) {
                (slot.value, slot.work) =
                    (value.map(|value| (Arc::new(value), turn.1)).or(slot.value.take()), None);
            }
            drop((turn, done));
        });
        Some(slot.work.insert(running).clone())
    }
}
