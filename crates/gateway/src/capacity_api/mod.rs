//! The routes under `/v1/resources`, which read and adjust capacity and usage. Each checks the token,
//! and forwards its body to the bus.

mod bus_handlers;
mod plugin_metrics;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_api::AuditReport;
use berth_bus::{Bus, Call, CallError, Code, pb};
use berth_model::access::{Caller, TokenRole};
use berth_model::names;
pub use bus_handlers::serve;
pub use plugin_metrics::publish_plugin_metrics;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState};

/// Long enough for the service to give up on an agent or a plugin first.
const REPLY_TIMEOUT: Duration = Duration::from_secs(45);
/// A request travels in one NATS message.
pub const BODY_BYTES_MAX: usize = 512 << 10;

async fn call_bus<C: Call>(bus: &Bus, request: &C) -> Result<C::Reply, ApiError> {
    bus.call(request, REPLY_TIMEOUT).await.map_err(|error| match error {
        CallError::Failed { failure, .. } => match failure.code() {
            Code::NotFound => ApiError::not_found(failure.message),
            Code::Invalid => ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, failure.message),
            code => ApiError::of_code(code, failure.message),
        },
        error => error.into(),
    })
}

fn or_default(namespace: &str) -> &str {
    if namespace.is_empty() { names::DEFAULT_NAMESPACE } else { namespace }
}

/// Returns the token's name.
fn require_administrator(auth: &Authenticated) -> Result<String, ApiError> {
    Ok(auth.require(&[TokenRole::Administrator], "change a node, or allocate on one")?.name.clone())
}

/// Returns the token's name.
fn require_pod_writer(auth: &Authenticated, namespace: &str) -> Result<String, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::User], "resize a pod")?;
    caller.check_namespace(or_default(namespace)).map_err(ApiError::forbidden)?;
    Ok(caller.name.clone())
}

fn require_reader(auth: &Authenticated) -> Result<&Caller, ApiError> {
    auth.require(&TokenRole::PEOPLE, "read nodes' resources")
}

/// The answer depends on the rules of the pod's namespace, so the caller needs access to that
/// namespace.
fn require_pod_namespace(auth: &Authenticated, pod: &Option<pb::Json>) -> Result<(), ApiError> {
    let pod = pod.as_ref().and_then(|pod| pod.value("pod").ok()).unwrap_or_default();
    let namespace = or_default(pod["metadata"]["namespace"].as_str().unwrap_or_default());
    require_reader(auth)?.check_namespace(namespace).map_err(ApiError::forbidden)
}

macro_rules! operations {
    ($(#[doc = $about:literal] $name:ident: $path:literal, $request:ident -> $reply:ident, |$auth:ident, $body:ident| $check:expr;)*) => {
        $(
            #[doc = $about]
            #[utoipa::path(post, path = $path, request_body = pb::$request, responses((status = OK, body = pb::$reply)))]
            async fn $name(
                State(gateway): GatewayState,
                Extension($auth): Extension<Authenticated>,
                Json(mut request): Json<pb::$request>,
            ) -> Result<Json<pb::$reply>, ApiError> {
                let $body = &mut request;
                $check;
                call_bus(&gateway.bus, &request).await.map(Json)
            }
        )*

        pub fn router() -> OpenApiRouter<Arc<Gateway>> {
            OpenApiRouter::new()$(.routes(routes!($name)))*
        }
    };
}

operations! {
    /// Creates a node, unless there is one of that name.
    add_node: "/v1/resources/add-node", AddNode -> NodeResources, |auth, body| body.actor = require_administrator(&auth)?;
    /// Deletes a node.
    remove_node: "/v1/resources/remove-node", RemoveNode -> Removed, |auth, body| body.actor = require_administrator(&auth)?;
    /// How many more copies of a pod could start now, and where.
    deploy_capacity: "/v1/resources/deploy-capacity", GetDeployCapacity -> DeployCapacity, |auth, body| require_pod_namespace(&auth, &body.pod)?;
    /// Starts copies of a pod on one node: all of them, or none.
    allocate: "/v1/resources/allocate", Allocate -> Allocated, |auth, body| body.actor = require_administrator(&auth)?;
    /// Deletes what an allocation started.
    roll_back_allocation: "/v1/resources/roll-back-allocation", RollBackAllocation -> Removed, |auth, body| body.actor = require_administrator(&auth)?;
    /// Changes a running pod in place.
    resize: "/v1/resources/resize", Resize -> Resized, |auth, body| body.actor = require_pod_writer(&auth, &body.namespace)?;
    /// Takes back a pod's last resize.
    roll_back_resize: "/v1/resources/roll-back-resize", RollBackResize -> Resized, |auth, body| body.actor = require_pod_writer(&auth, &body.namespace)?;
    /// The cores that a node's pods run on, if they are not pinned.
    remap: "/v1/resources/remap", Remap -> Remapped, |auth, _body| auth.require_all_namespaces("read every pod of a node")?;
    /// Sets a node's capacity by hand.
    set_capacity: "/v1/resources/set-capacity", SetNodeCapacity -> Adjusted, |auth, body| body.actor = require_administrator(&auth)?;
    /// Records usage that no pod accounts for.
    set_usage: "/v1/resources/set-usage", SetNodeUsage -> Adjusted, |auth, body| body.actor = require_administrator(&auth)?;
    /// Nodes' capacity and usage, and how usage differs from the sum of the allocations. Only an administrator may fix the differences.
    node_resources: "/v1/resources/nodes", GetNodeResources -> NodeResourceList, |auth, body| if body.fix {
        body.actor = require_administrator(&auth)?
    } else {
        auth.require_all_namespaces("audit nodes")?
    };
    /// The node with the least in use.
    most_idle_node: "/v1/resources/most-idle-node", GetMostIdleNode -> MostIdleNode, |auth, _body| require_reader(&auth)?;
    /// What each metric of a node means.
    metrics_description: "/v1/resources/metrics-description", GetMetricsDescription -> MetricDescriptions, |auth, _body| auth.require_all_namespaces("read metrics")?;
    /// Nodes' metrics.
    nodes_metrics: "/v1/resources/metrics", GetNodesMetrics -> NodeMetrics, |auth, _body| auth.require_all_namespaces("read metrics")?;
}

/// Adds the differences in resource plugins' usage to `report`. Without plugins, no allocator is
/// needed.
pub async fn audit_plugins(
    gateway: &Gateway,
    fixed_by: Option<&str>,
    report: &mut AuditReport,
) -> Result<(), ApiError> {
    let mut request = pb::GetNodeResources {
        fix: fixed_by.is_some(),
        actor: fixed_by.unwrap_or_default().to_owned(),
        ..Default::default()
    };
    let known: berth_model::HashSet<String> = report.differences.iter().cloned().collect();
    while gateway.ledger.has_plugin_nodes().await? {
        let page = match call_bus(&gateway.bus, &request).await {
            Ok(page) => page,
            Err(error) => {
                report.unchecked.insert(format!("resource plugins: {}", error.problem.message));
                break;
            }
        };
        let is_last = page.next.is_empty() || page.nodes.iter().all(|node| node.plugins.is_empty());
        report.unchecked.extend(page.unchecked.into_values());
        report.differences.extend(
            page.nodes
                .into_iter()
                .flat_map(|node| node.differences)
                .filter(|line| !known.contains(line)),
        );
        if is_last {
            break;
        }
        request.after = page.next;
    }
    Ok(())
}
