//! The data that pages share. It is cached, so that its cost does not grow with the number of open
//! pages.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use berth_api::Explanation;
use berth_dashboard::ClusterState;
use berth_dashboard::queues::{PENDING_PODS_MAX, PendingByQueue};
use berth_ledger::{Filter, Ledger, Overview, ViewFeed};
use berth_lifecycle::feed::Interest;
use berth_model::HashMap;
use berth_model::access::Caller;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::records::{ReservationRecord, UsageRecord};
use berth_settings::GatewaySettings;
use berth_simulator::ForecastOptions;
use futures_util::TryStreamExt;
use uuid::Uuid;

use super::cache::{Cache, CpuBudget};
use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, forecast};

/// How long a page waits for newer figures before it uses the cached ones.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(60);
const FIRST_LOAD_TIMEOUT: Duration = Duration::from_secs(20);
/// Whether a GPU is stranded is judged by this many of the newest pods.
const TYPICAL_PODS: usize = 2000;

pub struct Dashboard {
    pub refresh_budget: CpuBudget,
    pub trace_url: Option<String>,
    nodes: tokio::sync::Mutex<(ViewFeed, HashMap<NodeId, NodeState>)>,
    cluster: Cache<(), ClusterState>,
    pending_by_queue: Cache<(), PendingByQueue>,
    reservations: Cache<(), Vec<ReservationRecord>>,
    /// `explanations` and `usage` are cached for each set of namespaces that a caller may see.
    explanations: Cache<(Uuid, Vec<String>), Explanation>,
    usage: Cache<(Duration, Vec<String>), Vec<UsageRecord>>,
}

impl Dashboard {
    /// The budgets add up to 8% of the time, after a first burst.
    pub fn new(ledger: &Ledger, settings: &GatewaySettings) -> Self {
        let forecast_budget = CpuBudget::new(0.02, Duration::from_secs(3), 1);
        Self {
            refresh_budget: CpuBudget::new(0.03, Duration::from_secs(1), 4),
            trace_url: settings.trace_url.as_ref().map(ToString::to_string),
            nodes: (ledger.feed(), HashMap::default()).into(),
            cluster: Cache::new(CpuBudget::new(0.025, Duration::from_secs(1), 1)),
            pending_by_queue: Cache::new(forecast_budget.clone()),
            reservations: Cache::new(forecast_budget.clone()),
            explanations: Cache::new(forecast_budget),
            usage: Cache::new(CpuBudget::new(0.005, Duration::from_secs(1), 2)),
        }
    }

    pub fn invalidate_cluster(&self) {
        self.cluster.invalidate();
    }
}

fn unreadable() -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the ledger cannot be read just now; try again")
}

impl Gateway {
    async fn load_cluster(self: Arc<Self>) -> Result<ClusterState, ApiError> {
        let (feed, known) = &mut *self.dashboard.nodes.lock().await;
        let changes = feed.next(Interest::Counting).await?;
        known.retain(|id, _| !changes.reset && !changes.removed_nodes.contains(id));
        known.extend(changes.nodes.into_iter().map(|node| (node.id, node)));
        let mut nodes: Vec<NodeState> = known.values().cloned().collect();
        let shapes = self.ledger.recent_shapes(TYPICAL_PODS).await?;
        let Overview { queues, reserved, card_faults: faults } = self.ledger.overview().await?;
        let finish = move || {
            nodes.sort_by_cached_key(|node| berth_dashboard::natural_order(&node.spec.name));
            let gpus = berth_planner::gpu_usage_by_model(
                &nodes,
                shapes.iter().map(|(shape, count)| (shape, *count)),
            );
            ClusterState { nodes, reserved, faults, gpus, queues }
        };
        tokio::task::spawn_blocking(finish).await.map_err(|_| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "drawing the cluster failed")
        })
    }

    /// Returns the cluster's state with its age.
    pub(super) async fn cluster(
        self: &Arc<Self>,
    ) -> Result<(Arc<ClusterState>, Duration), ApiError> {
        for timeout in [REFRESH_TIMEOUT, FIRST_LOAD_TIMEOUT] {
            if let Some(found) =
                self.dashboard.cluster.get(&(), timeout, self.clone().load_cluster()).await
            {
                return Ok(found);
            }
        }
        Err(unreadable())
    }

    pub(super) async fn reservations(
        &self,
    ) -> Result<(Arc<Vec<ReservationRecord>>, Duration), ApiError> {
        for timeout in [REFRESH_TIMEOUT, FIRST_LOAD_TIMEOUT] {
            let ledger = self.ledger.clone();
            let load = async move {
                let records = ledger.reservation_records(&Filter::default()).await?;
                Ok(records.map_ok(|(_, record)| record).try_collect().await?)
            };
            if let Some(found) = self.dashboard.reservations.get(&(), timeout, load).await {
                return Ok(found);
            }
        }
        Err(unreadable())
    }

    pub(super) async fn pending_by_queue(
        self: &Arc<Self>,
    ) -> Option<(Arc<PendingByQueue>, Duration)> {
        let gateway = self.clone();
        let work = async move {
            let pending_by_queue = |snapshot, options: ForecastOptions<'_>| {
                berth_simulator::pending_by_queue(snapshot, PENDING_PODS_MAX, options)
            };
            gateway.with_snapshot(&Caller::administrator(""), pending_by_queue).await
        };
        self.dashboard.pending_by_queue.get(&(), REFRESH_TIMEOUT, work).await
    }

    pub(super) async fn explanation(
        self: &Arc<Self>,
        auth: &Authenticated,
        uid: Uuid,
        pod: forecast::PodName,
    ) -> Option<(Arc<Explanation>, Duration)> {
        let work = forecast::explain(State(self.clone()), Extension(auth.clone()), Query(pod));
        self.dashboard
            .explanations
            .get(&(uid, auth.caller().namespaces.clone()), 2 * REFRESH_TIMEOUT, async {
                Ok(work.await?.0)
            })
            .await
    }

    pub(super) async fn gpu_hours(
        &self,
        period: Duration,
        caller: &Caller,
    ) -> Result<Vec<UsageRecord>, ApiError> {
        let now = crate::usage::timestamp(SystemTime::now());
        let namespaces =
            Some(caller.namespaces.clone()).filter(|namespaces| !namespaces.is_empty());
        self.usage(caller, now - period..now, namespaces, Default::default()).await
    }

    pub(super) async fn recent_gpu_hours(
        self: &Arc<Self>,
        period: Duration,
        caller: &Caller,
    ) -> Option<Arc<Vec<UsageRecord>>> {
        let gateway = self.clone();
        let key = (period, caller.namespaces.clone());
        let caller = caller.clone();
        let work = async move { gateway.gpu_hours(period, &caller).await };
        let (records, _age) = self.dashboard.usage.get(&key, REFRESH_TIMEOUT, work).await?;
        Some(records)
    }
}
