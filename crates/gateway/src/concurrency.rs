//! Limits how much work of one kind runs at once, so that no one caller can take every permit.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct ConcurrencyLimit {
    total: Arc<Semaphore>,
    per_caller_max: usize,
    by_caller: Mutex<HashMap<String, Arc<Semaphore>>>,
}

/// Kept for as long as the work lasts.
#[derive(Clone)]
pub struct Permit {
    _permits: Arc<[OwnedSemaphorePermit; 2]>,
}

impl Permit {
    /// Postgres goes on with a query whose caller has hung up, so `work` keeps the permit to its
    /// end.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let permit = self.clone();
        let task = tokio::spawn(async move {
            let _permit = permit;
            work.await
        });
        task.await.expect("work in a turn does not panic")
    }
}

impl ConcurrencyLimit {
    pub fn new(total_max: usize, per_caller_max: usize) -> Self {
        Self {
            total: Arc::new(Semaphore::new(total_max)),
            per_caller_max,
            by_caller: Mutex::default(),
        }
    }

    fn semaphore_of(&self, caller: &str) -> Arc<Semaphore> {
        let mut by_caller = self.by_caller.lock();
        let entry = by_caller.entry(caller.to_owned());
        entry.or_insert_with(|| Arc::new(Semaphore::new(self.per_caller_max))).clone()
    }

    pub fn try_acquire(&self, caller: &str) -> Option<Permit> {
        let caller_permit = self.semaphore_of(caller).try_acquire_owned().ok()?;
        Some(Permit {
            _permits: Arc::new([caller_permit, self.total.clone().try_acquire_owned().ok()?]),
        })
    }

    /// Requests over a caller's limit wait on the caller's semaphore, and so delay no other caller.
    pub async fn acquire_within(&self, caller: &str, timeout: Duration) -> Option<Permit> {
        let acquire = async {
            let caller_permit = self.semaphore_of(caller).acquire_owned().await.ok()?;
            Some(Permit {
                _permits: Arc::new([caller_permit, self.total.clone().acquire_owned().await.ok()?]),
            })
        };
        tokio::time::timeout(timeout, acquire).await.ok()?
    }
}
