//! Cordoning and draining nodes, and their measured use.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use berth_api::{self as api, NodeAction, NodeActionResponse, NodeTop};
use berth_bus::pb::maintain_node::Action;
use berth_bus::{CallError, Code, pb};
use berth_model::access::TokenRole;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::GatewayState;
use crate::auth::Authenticated;
use crate::error::ApiError;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct DrainOptions {
    /// Drain even the pods that are not preemptible.
    #[serde(default)]
    pub force: bool,
    /// Why the node is cordoned, for its users to read.
    #[serde(default)]
    pub reason: String,
}

/// Cordons, uncordons or drains a node. Draining cordons it, and evicts its pods with their gangs.
#[utoipa::path(
    post,
    path = "/v1/nodes/{name}/{action}",
    params(("name" = String, Path), ("action" = inline(NodeAction), Path), DrainOptions),
    responses((status = OK, body = NodeActionResponse))
)]
pub async fn maintain(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((node, action)): Path<(String, NodeAction)>,
    Query(DrainOptions { force, reason }): Query<DrainOptions>,
) -> Result<Json<NodeActionResponse>, ApiError> {
    let actor = auth.require(&[TokenRole::Administrator], "change a node")?.name.clone();
    let action = match action {
        NodeAction::Cordon => Action::Cordon,
        NodeAction::Uncordon => Action::Uncordon,
        NodeAction::Drain => Action::Drain,
    };
    let request = pb::MaintainNode { node, action: action.into(), force, actor, reason };
    match gateway.bus.call(&request, Duration::from_secs(10)).await {
        Ok(done) => Ok(Json(NodeActionResponse { pods: done.pods })),
        Err(CallError::Failed { failure, .. }) => Err(match failure.code() {
            Code::NotFound => ApiError::not_found(failure.message),
            code => ApiError::of_code(code, failure.message),
        }),
        Err(error) => Err(error.into()),
    }
}

/// What is in use on each node whose agent is ready, as measured in the last few seconds.
#[utoipa::path(get, path = api::TOP, responses((status = OK, body = Vec<NodeTop>)))]
pub async fn top(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<Vec<NodeTop>>, ApiError> {
    let caller = auth.require(&TokenRole::PEOPLE, "see what is in use")?;
    let mut nodes = gateway.ledger.node_metrics(None).await?;
    for (_, usage) in &mut nodes {
        usage.pods.retain(|pod| caller.check_namespace(&pod.namespace).is_ok());
        usage.activity.clear();
    }
    Ok(Json(nodes.into_iter().map(|(node, usage)| NodeTop { node, usage }).collect()))
}
