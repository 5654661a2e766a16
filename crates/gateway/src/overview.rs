//! Routes about the cluster as a whole: status, audit, health and metrics.

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use berth_api::{
    self as api, AuditReport, GpuCounts, PodCounts, Problem, Service, Status, TargetGroup,
};
use berth_bus::Topic;
use berth_ledger::Audit;
use berth_model::access::TokenRole;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, capacity_api};

/// Counts of pods, nodes and GPUs, and the services that are up. Cheap at any size.
#[utoipa::path(get, path = api::STATUS, responses((status = OK, body = Status)))]
pub async fn status(State(gateway): GatewayState) -> Result<Json<Status>, ApiError> {
    let summary = gateway.ledger.summary().await?;
    Ok(Json(Status {
        pods: PodCounts {
            pending: summary.waiting,
            running: summary.running,
            finished: summary.finished,
        },
        nodes: summary.nodes,
        gpus: GpuCounts {
            total: summary.gpus,
            allocated: summary.allocated_gpu_milli as f64 / 1000.0,
        },
        queues: summary.queues,
        leader: summary.leader,
        kubernetes: summary
            .has_bridge
            .then_some(api::BridgeStatus { bridge: summary.bridge, notes: summary.bridge_notes }),
        install: gateway.bus.install_id().to_owned(),
        services: gateway.instances.services(),
    }))
}

/// Recomputes every counter from the allocations.
#[utoipa::path(get, path = api::AUDIT, responses((status = OK, body = AuditReport)))]
pub async fn audit(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<AuditReport>, ApiError> {
    auth.require_all_namespaces("audit the ledger")?;
    let permit = gateway.long_read(auth.caller()).await?;
    permit.run(async move { report(&gateway, None).await }).await
}

/// Audits, and sets each counter that disagrees to what the allocations add up to.
#[utoipa::path(post, path = api::AUDIT, responses((status = OK, body = AuditReport)))]
pub async fn fix(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<AuditReport>, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator], "fix the ledger")?;
    report(&gateway, Some(&caller.name)).await
}

/// With `fixed_by`, the name of a token, the audit also corrects the counters.
async fn report(gateway: &Gateway, fixed_by: Option<&str>) -> Result<Json<AuditReport>, ApiError> {
    let Audit { allocations, nodes, queues, differences } = gateway.ledger.audit(fixed_by).await?;
    if fixed_by.is_some() {
        gateway.bus.notify(Topic::Objects).await;
    }
    let mut report =
        AuditReport { allocations, nodes, queues, differences, unchecked: Default::default() };
    capacity_api::audit_plugins(gateway, fixed_by, &mut report).await.map(|()| Json(report))
}

/// Where each process's metrics are, for Prometheus's `http_sd_configs`.
#[utoipa::path(get, path = "/v1/targets", responses((status = OK, body = Vec<TargetGroup>)))]
pub async fn targets(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<Vec<TargetGroup>>, ApiError> {
    auth.require_all_namespaces("read metrics")?;
    let group = |Service { instance, monitor, .. }| TargetGroup {
        targets: vec![monitor],
        labels: [("instance".to_owned(), instance)].into(),
    };
    Ok(Json(gateway.instances.services().into_iter().map(group).collect()))
}

/// This gateway's own metrics.
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub async fn metrics(
    Extension(auth): Extension<Authenticated>,
) -> Result<impl IntoResponse, ApiError> {
    auth.require_all_namespaces("read metrics")?;
    Ok((
        [(header::CONTENT_TYPE, berth_runtime::metrics::CONTENT_TYPE)],
        berth_runtime::metrics::scrape().await,
    ))
}

/// Whether the process is alive.
#[utoipa::path(get, path = "/healthz", responses((status = OK, body = String)))]
pub async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether it can reach Postgres and NATS.
#[utoipa::path(get, path = "/readyz", responses((status = OK, body = String), (status = SERVICE_UNAVAILABLE, body = Problem)))]
pub async fn readyz() -> Result<&'static str, ApiError> {
    berth_runtime::readiness()
        .await
        .map(|()| "ok\n")
        .map_err(|why| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why))
}
