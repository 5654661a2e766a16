//! Forecasts and explanations, which come from running the scheduler on a snapshot of the cluster.

use std::time::{Duration, Instant};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_api::{self as api, Defragmentation, Explanation, Forecast, LiveSnapshot};
use berth_model::access::{Caller, TokenRole};
use berth_model::names;
use berth_model::object::Object;
use berth_model::pod::Outcome;
use berth_model::reason::counted;
use berth_model::records::PodRecord;
use berth_model::run::RunStatus;
use berth_model::snapshot::Snapshot;
use berth_settings::AllocatorSettings;
use berth_simulator::{ForecastOptions, Options};
use futures_util::TryStreamExt;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, lists};

/// Each forecast takes a copy of the cluster, and a CPU core.
pub const CONCURRENT_MAX: usize = 3;
pub const PER_TOKEN: usize = 2;
/// The real time that a forecast may spend on simulating the future.
const SIMULATE_FOR: Duration = Duration::from_secs(2);
const PERMIT_TIMEOUT: Duration = Duration::from_secs(20);

/// The options that an allocator with the same settings runs with.
pub fn allocator_options(settings: &AllocatorSettings) -> Options {
    Options {
        policy: settings.policy,
        reservation_percent: settings.reservation_percent,
        moves_per_hour: settings.moves_per_hour,
        ..Options::default()
    }
}

impl Gateway {
    pub async fn with_snapshot<T: Send + 'static>(
        &self,
        caller: &Caller,
        work: impl FnOnce(Snapshot, ForecastOptions) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let permit = self
            .forecasts
            .acquire_within(&caller.name, PERMIT_TIMEOUT)
            .await
            .ok_or_else(|| ApiError::too_many("too many forecasts are being made at once"))?;
        let ledger = self.ledger.clone();
        let caller = caller.clone();
        let options = self.allocator_options;
        let usage_half_life = self.usage_half_life;
        let simulate = move |snapshot| {
            let deadline = std::sync::OnceLock::new();
            let may_see = |namespace: &str| caller.check_namespace(namespace).is_ok();
            let has_time =
                || Instant::now() < *deadline.get_or_init(|| Instant::now() + SIMULATE_FOR);
            work(snapshot, ForecastOptions { options, may_see: &may_see, has_time: &has_time })
        };
        permit
            .run(async move {
                let snapshot = Snapshot { usage_half_life, ..ledger.snapshot().await? };
                let failed =
                    |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the forecast failed");
                tokio::task::spawn_blocking(move || simulate(snapshot)).await.map_err(failed)
            })
            .await
    }

    pub async fn forecast(
        &self,
        caller: &Caller,
        objects: Vec<Object>,
    ) -> Result<Forecast, ApiError> {
        let forecast = |snapshot, forecast_options: ForecastOptions<'_>| {
            berth_simulator::forecast(snapshot, objects, forecast_options)
        };
        Ok(self.with_snapshot(caller, forecast).await??)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
}

/// Why a pod waits, behind whom, what would let it start, and when that may be.
#[utoipa::path(get, path = api::EXPLAIN, params(PodName), responses((status = OK, body = Explanation)))]
pub async fn explain(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(PodName { namespace, name }): Query<PodName>,
) -> Result<Json<Explanation>, ApiError> {
    let roles = [TokenRole::Administrator, TokenRole::User, TokenRole::Viewer];
    let caller = auth.require(&roles, "ask why pods wait")?;
    let (_, filter) = lists::select(&auth, "pods", Some(namespace.clone()), Some(name.clone()))?;
    let find = async || {
        let found = gateway.ledger.pods(&filter).try_next().await?.map(|(_, pod)| pod);
        found.ok_or_else(|| {
            ApiError::not_found(format!("pod {name:?} was not found in namespace {namespace:?}"))
        })
    };
    let mut pod = find().await?;
    // A simulation runs no plugins, so only the allocator can say why such a pod waits.
    let annotations = &berth_manifest::render::stored(&pod.stored)["metadata"]["annotations"];
    let uses_plugin = annotations
        .as_object()
        .is_some_and(|all| all.keys().any(|key| key.starts_with(names::PLUGIN_PREFIX)));
    if pod.node.is_none() && pod.outcome.is_none() && !uses_plugin && !is_kept_back(&pod) {
        let namespace = namespace.clone();
        let name = name.clone();
        let explain = move |snapshot, forecast_options: ForecastOptions<'_>| {
            berth_simulator::explain(snapshot, (&namespace, &name), forecast_options)
        };
        if let Some(explanation) = gateway.with_snapshot(caller, explain).await? {
            return Ok(Json(explanation));
        }
        pod = find().await?;
    }
    let message = match (pod.outcome, &pod.node) {
        (Some(Outcome::Succeeded), _) => "it has succeeded".to_owned(),
        (Some(Outcome::Failed), _) => {
            format!("it has failed: {}", RunStatus::cause_of_failure(pod.status.as_ref()).1)
        }
        (_, Some(node)) if pod.is_terminating => {
            format!("it has been evicted, and leaves node {node} when its grace period ends")
        }
        (_, Some(node)) => {
            let moved = (pod.moves > 0)
                .then(|| format!(", and has been moved {}", counted(pod.moves, "time")));
            let idle = pod.idle.map(|idle| format!("; {}", idle.warning()));
            format!(
                "it is running on node {node}{}{}",
                moved.unwrap_or_default(),
                idle.unwrap_or_default()
            )
        }
        (None, None) if uses_plugin || is_kept_back(&pod) => {
            pod.reason.map_or("it is waiting its turn".to_owned(), |reason| reason.message)
        }
        (None, None) => "it has just returned to its queue; ask again".to_owned(),
    };
    Ok(Json(Explanation {
        pod: format!("{namespace}/{name}"),
        queue: pod.queue,
        message,
        ..Explanation::default()
    }))
}

/// What moving the movable pods could free. Nothing is moved.
#[utoipa::path(get, path = api::DEFRAG, responses((status = OK, body = Defragmentation)))]
pub async fn defrag(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<Defragmentation>, ApiError> {
    let caller = auth.require(&TokenRole::PEOPLE, "ask what moves could free")?;
    Ok(Json(gateway.with_snapshot(caller, berth_simulator::defragment).await??))
}

/// The whole cluster at one moment, for `berth simulate --live`.
#[utoipa::path(get, path = api::SNAPSHOT, responses((status = OK, body = LiveSnapshot)))]
pub async fn snapshot(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<LiveSnapshot>, ApiError> {
    auth.require_all_namespaces("read the whole cluster")?;
    let live = |state, forecast_options: ForecastOptions<'_>| LiveSnapshot {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        policy: forecast_options.options.policy.name().to_owned(),
        reservation_percent: forecast_options.options.reservation_percent,
        moves_per_hour: forecast_options.options.moves_per_hour,
        state,
    };
    Ok(Json(gateway.with_snapshot(auth.caller(), live).await?))
}

/// Such a pod is not in line yet, so a simulation has nothing to add to its reason.
fn is_kept_back(pod: &PodRecord) -> bool {
    pod.reason.as_ref().is_some_and(|reason| reason.cause.is_gate())
}
