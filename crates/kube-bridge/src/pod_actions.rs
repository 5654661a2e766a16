//! The binds and evictions that the ledger has decided and Kubernetes has yet to carry out. Each pod,
//! and each workload, has at most one call in flight.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_kube::ApiError;
use berth_manifest::dra::ClaimKey;
use berth_model::{HashMap, HashSet};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use uuid::Uuid;

/// The most binds and evictions in flight. With 128, a backlog of placed pods is bound about a third
/// faster than with 32.
const CONCURRENT_CALLS: usize = 128;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The progress of one pod's bind or eviction.
pub struct PodAction {
    /// The attempt number of the pod's allocation.
    pub attempt: i32,
    pub started_at: Instant,
    pub retry_at: Instant,
    /// Why Kubernetes last refused.
    pub refusal: Option<String>,
    pub refused_since: Option<Instant>,
}

impl PodAction {
    pub fn new(attempt: i32, now: Instant) -> Self {
        Self { attempt, started_at: now, retry_at: now, refusal: None, refused_since: None }
    }
}

pub enum ActionResult {
    Bound {
        node: String,
        devices: Option<String>,
    },
    /// The pod's ResourceClaims are reserved for it.
    ClaimsWritten,
    /// `unwritten` are the claims that the calls are known to have left unreserved.
    ClaimsFailed {
        error: ApiError,
        unwritten: Vec<ClaimKey>,
    },
    /// No bind that was sent for this attempt can succeed any more.
    BindVoided {
        attempt: i32,
    },
    Evicted,
    /// A workload, as it is after it has been resumed or suspended.
    Patched(Value),
    /// The preemption is cancelled. `was_refused` marks the pod that Kubernetes would not evict.
    EvictionCancelled {
        was_refused: bool,
    },
    RetryLater,
    Failed(ApiError),
}

pub struct PodActions {
    pub by_pod: HashMap<Uuid, PodAction>,
    /// The pods to examine in the next pass. None has a call in flight.
    pub to_examine: HashSet<Uuid>,
    in_flight: HashSet<Uuid>,
    /// The pods whose call in flight prepares their volumes or their ResourceClaims.
    pub preparing: HashSet<Uuid>,
    calls: JoinSet<Vec<(Uuid, ActionResult)>>,
    permits: Arc<Semaphore>,
    results: Vec<(Uuid, ActionResult)>,
    pub ledger_writes: LedgerWrites,
}

/// The outcomes that have yet to be written to the ledger.
#[derive(Default)]
pub struct LedgerWrites {
    /// The pods that cannot be bound, each with the reason.
    pub abandoned: Vec<(Uuid, String)>,
    /// The pods that can be requeued, each with the attempt whose bind was voided.
    pub voided_binds: Vec<(Uuid, i32)>,
    pub cancelled_evictions: Vec<Uuid>,
}

impl Default for PodActions {
    fn default() -> Self {
        Self {
            by_pod: HashMap::default(),
            to_examine: HashSet::default(),
            in_flight: HashSet::default(),
            preparing: HashSet::default(),
            calls: JoinSet::new(),
            permits: Arc::new(Semaphore::new(CONCURRENT_CALLS)),
            results: Vec::new(),
            ledger_writes: LedgerWrites::default(),
        }
    }
}

impl PodActions {
    /// Whether some calls are waiting for a permit.
    pub fn has_backlog(&self) -> bool {
        self.calls.len() > CONCURRENT_CALLS
    }

    pub fn is_in_flight(&self, uid: Uuid) -> bool {
        self.in_flight.contains(&uid)
    }

    /// Returns when a call ends.
    pub async fn wait(&mut self) {
        match self.calls.join_next().await {
            Some(results) => self.results.extend(results.unwrap_or_default()),
            None => std::future::pending().await,
        }
    }

    /// `calls` must return a result for each of `pods`.
    pub fn start(
        &mut self,
        pods: &[Uuid],
        calls: impl Future<Output = Vec<(Uuid, ActionResult)>> + Send + 'static,
    ) {
        for uid in pods {
            self.to_examine.remove(uid);
            self.in_flight.insert(*uid);
        }
        let permits = self.permits.clone();
        self.calls.spawn(async move {
            let _permit = permits.acquire().await;
            Box::pin(calls).await
        });
    }

    pub fn start_one(
        &mut self,
        uid: Uuid,
        call: impl Future<Output = Result<ActionResult, ApiError>> + Send + 'static,
    ) {
        self.start(
            &[uid],
            async move { vec![(uid, call.await.unwrap_or_else(ActionResult::Failed))] },
        );
    }

    /// The results of the calls that have ended. Their pods are examined again after a pause.
    pub fn take_results(&mut self) -> Vec<(Uuid, ActionResult)> {
        while let Some(results) = self.calls.try_join_next() {
            self.results.extend(results.unwrap_or_default());
        }
        for (uid, _) in &self.results {
            self.in_flight.remove(uid);
            self.preparing.remove(uid);
            self.to_examine.insert(*uid);
            if let Some(action) = self.by_pod.get_mut(uid) {
                action.retry_at = Instant::now() + RETRY_AFTER;
            }
        }
        std::mem::take(&mut self.results)
    }

    /// Makes a pod's action due at `now`, unless a call is in flight.
    pub fn wake(&mut self, uid: Uuid, now: Instant) {
        if self.in_flight.contains(&uid) {
            return;
        }
        self.to_examine.insert(uid);
        if let Some(action) = self.by_pod.get_mut(&uid) {
            action.retry_at = now;
        }
    }
}
