//! What pages share, so that its cost does not grow with how many are open.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use berth_dashboard::Picture;
use berth_dashboard::queues::{LINE_LENGTH, Lines};
use berth_ledger::{Feed, Interest, Ledger};
use berth_model::access::Caller;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::records::UsageRecord;
use berth_model::HashMap;
use berth_settings::Settings;
use berth_simulator::{Explanation, Outlook};
use uuid::Uuid;

use super::memo::{Memo, Thrift};
use crate::auth::Session;
use crate::error::ApiError;
use crate::{Gateway, foresight};

/// How long a page waits for newer figures before it goes with those that it has.
const PATIENCE: Duration = Duration::from_millis(60);
const FIRST_PICTURE_WITHIN: Duration = Duration::from_secs(20);
/// What counts as stranded is judged by this many of the newest pods.
const TYPICAL_PODS: usize = 2000;

pub struct Dashboard {
    pub refreshing: Thrift,
    pub trace_url: Option<String>,
    nodes: tokio::sync::Mutex<(Feed, HashMap<NodeId, NodeState>)>,
    picture: Memo<(), Picture>,
    lines: Memo<(), Lines>,
    /// These two are kept for each set of namespaces that a caller may see.
    explanations: Memo<(Uuid, Vec<String>), Explanation>,
    usage: Memo<(Duration, Vec<String>), Vec<UsageRecord>>,
}

impl Dashboard {
    /// Together its parts take at most 8% of the time, after a first burst.
    pub fn new(ledger: &Ledger, settings: &Settings) -> Self {
        let forecasting = Thrift::new(0.02, Duration::from_secs(3), 1);
        Self {
            refreshing: Thrift::new(0.03, Duration::from_secs(1), 4),
            trace_url: settings.trace_url.as_ref().map(ToString::to_string),
            nodes: (ledger.feed(), HashMap::default()).into(),
            picture: Memo::new(Thrift::new(0.025, Duration::from_secs(1), 1)),
            lines: Memo::new(forecasting.clone()),
            explanations: Memo::new(forecasting),
            usage: Memo::new(Thrift::new(0.005, Duration::from_secs(1), 2)),
        }
    }

    pub fn note_action(&self) {
        self.picture.void();
    }
}

impl Gateway {
    async fn draw(self: Arc<Self>) -> Result<Picture, ApiError> {
        let (feed, known) = &mut *self.dashboard.nodes.lock().await;
        let changes = feed.next(Interest::Counting).await?;
        known.retain(|id, _| !changes.reset && !changes.removed_nodes.contains(id));
        known.extend(changes.nodes.into_iter().map(|node| (node.id, node)));
        let mut nodes: Vec<NodeState> = known.values().cloned().collect();
        let (shapes, (queues, held, faults)) =
            (self.ledger.recent_shapes(TYPICAL_PODS).await?, self.ledger.standings().await?);
        let finish = move || {
            nodes.sort_by_cached_key(|node| berth_dashboard::natural_order(&node.spec.name));
            let gpus = berth_planner::gpu_use_by_model(
                &nodes,
                shapes.iter().map(|(shape, count)| (shape, *count)),
            );
            Picture { nodes, held, faults, gpus, queues }
        };
        tokio::task::spawn_blocking(finish).await.map_err(|_| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "drawing the cluster failed")
        })
    }

    /// With its age.
    pub(super) async fn picture(self: &Arc<Self>) -> Result<(Arc<Picture>, Duration), ApiError> {
        for patience in [PATIENCE, FIRST_PICTURE_WITHIN] {
            if let Some(found) =
                self.dashboard.picture.get(&(), patience, self.clone().draw()).await
            {
                return Ok(found);
            }
        }
        Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the ledger cannot be read just now; try again",
        ))
    }

    pub(super) async fn lines(self: &Arc<Self>) -> Option<(Arc<Lines>, Duration)> {
        let gateway = self.clone();
        let work = async move {
            let lines = |snapshot, outlook: Outlook<'_>| {
                berth_simulator::lines(snapshot, LINE_LENGTH, outlook)
            };
            gateway.with_snapshot(&Caller::administrator(""), lines).await
        };
        self.dashboard.lines.get(&(), PATIENCE, work).await
    }

    pub(super) async fn explanation(
        self: &Arc<Self>,
        session: &Session,
        uid: Uuid,
        pod: foresight::PodName,
    ) -> Option<(Arc<Explanation>, Duration)> {
        let work = foresight::explain(State(self.clone()), Extension(session.clone()), Query(pod));
        self.dashboard
            .explanations
            .get(&(uid, session.caller().namespaces.clone()), 2 * PATIENCE, async {
                Ok(work.await?.0)
            })
            .await
    }

    pub(super) async fn gpu_hours(
        &self,
        period: Duration,
        caller: &Caller,
    ) -> Result<Vec<UsageRecord>, ApiError> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since = now.saturating_sub(period);
        let namespaces =
            Some(caller.namespaces.clone()).filter(|namespaces| !namespaces.is_empty());
        self.usage(caller, since.as_millis() as u64..now.as_millis() as u64, namespaces).await
    }

    pub(super) async fn recent_gpu_hours(
        self: &Arc<Self>,
        period: Duration,
        caller: &Caller,
    ) -> Option<Arc<Vec<UsageRecord>>> {
        let (gateway, key) = (self.clone(), (period, caller.namespaces.clone()));
        let caller = caller.clone();
        Some(
            self.dashboard
                .usage
                .get(&key, PATIENCE, async move { gateway.gpu_hours(period, &caller).await })
                .await?
                .0,
        )
    }
}
