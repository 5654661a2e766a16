//! Work of which a gateway does only so much at once, shared so that no one caller can take it all.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Turns {
    all: Arc<Semaphore>,
    each_max: usize,
    by_caller: Mutex<HashMap<String, Arc<Semaphore>>>,
}

/// Held for as long as the work lasts.
#[derive(Clone)]
pub struct Turn {
    _permits: Arc<[OwnedSemaphorePermit; 2]>,
}

impl Turn {
    /// Postgres goes on with a query whose caller has hung up, so `work` keeps the turn to its end.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let turn = self.clone();
        let task = tokio::spawn(async move {
            let _turn = turn;
            work.await
        });
        task.await.expect("work in a turn does not panic")
    }
}

impl Turns {
    pub fn new(all_max: usize, each_max: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(all_max)), each_max, by_caller: Mutex::default() }
    }

    fn of(&self, caller: &str) -> Arc<Semaphore> {
        let mut by_caller = self.by_caller.lock();
        let turns = by_caller.entry(caller.to_owned());
        turns.or_insert_with(|| Arc::new(Semaphore::new(self.each_max))).clone()
    }

    pub fn try_take(&self, caller: &str) -> Option<Turn> {
        let callers = self.of(caller).try_acquire_owned().ok()?;
        Some(Turn { _permits: Arc::new([callers, self.all.clone().try_acquire_owned().ok()?]) })
    }

    /// A caller's surplus waits in a line of its own, and so behind no other caller.
    pub async fn take_within(&self, caller: &str, patience: Duration) -> Option<Turn> {
        let take = async {
            let callers = self.of(caller).acquire_owned().await.ok()?;
            Some(Turn {
                _permits: Arc::new([callers, self.all.clone().acquire_owned().await.ok()?]),
            })
        };
        tokio::time::timeout(patience, take).await.ok()?
    }
}
