//! The routes that agents call. Polling for the desired state also renews an agent's lease.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_bus::{CallError, Code, Failure, pb};
use berth_model::HashMap;
use berth_model::access::TokenRole;
use berth_model::node::NodeId;
use berth_model::run::{LogLine, ReportResponse, RunId};
use berth_settings::GatewaySettings;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;
use uuid::Uuid;

use crate::GatewayState;
use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::leases::PendingRenewals;
use crate::notifier::Watched;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The desired state last sent to an agent. Until the node changes, the agent's next poll needs no
/// read of the ledger.
struct LastSent {
    instance_id: Uuid,
    node: NodeId,
    digest: String,
    changes: watch::Receiver<()>,
    at: Instant,
}

pub struct Agents {
    pub silent_after: Duration,
    pub lost_after: Duration,
    pub renewals: PendingRenewals,
    last_sent: Mutex<HashMap<String, LastSent>>,
}

impl Agents {
    pub fn new(settings: &GatewaySettings) -> Self {
        Self {
            silent_after: settings.node_silent_after,
            lost_after: settings.node_lost_after,
            renewals: PendingRenewals::default(),
            last_sent: Mutex::default(),
        }
    }

    pub fn forget_silent(&self) {
        self.last_sent.lock().retain(|_, last_sent| last_sent.at.elapsed() < self.silent_after);
    }
}

/// Returns the token's name, if the token may act as `node`.
pub fn authorize_node<'s>(auth: &'s Authenticated, node: &str) -> Result<&'s str, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::Node], "speak for a node")?;
    berth_manifest::check_name("node", node).map_err(ApiError::bad_request)?;
    if caller.may_act_as_any_node() || caller.node.as_deref() == Some(node) {
        Ok(&caller.name)
    } else {
        Err(ApiError::forbidden(format!("token {:?} is not that of node {node:?}", caller.name)))
    }
}

/// An agent joins again after a 410, and stops after a 409.
fn agent_error(failure: Failure) -> ApiError {
    match failure.code() {
        Code::NotFound => ApiError::new(StatusCode::GONE, failure.message),
        Code::Deposed => ApiError::new(StatusCode::CONFLICT, failure.message),
        code => ApiError::of_code(code, failure.message),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct DesiredStateQuery {
    /// The id of the agent's process, as the agent gave it when it joined.
    #[param(value_type = String, format = "uuid")]
    #[serde(rename = "process")]
    instance_id: Uuid,
    /// The digest of the desired state that the agent has.
    #[serde(default)]
    known: String,
}

/// For agents: all that a node should run, once that differs from what is known.
#[utoipa::path(
    get,
    path = "/v1/agents/{node}/orders",
    operation_id = "orders",
    params(("node" = String, Path), DesiredStateQuery),
    responses((status = OK, body = Object), (status = NO_CONTENT, description = "Nothing has changed. Ask again."))
)]
pub async fn desired_state(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(name): Path<String>,
    Query(DesiredStateQuery { instance_id, known }): Query<DesiredStateQuery>,
) -> Result<Response, ApiError> {
    authorize_node(&auth, &name)?;
    let agents = &gateway.agents;
    let ledger = &gateway.ledger;
    let find = async || {
        ledger.node_of_agent(&name, instance_id).await.map_err(|error| agent_error(error.into()))
    };
    let deadline = Instant::now() + (agents.silent_after / 3).min(Duration::from_secs(20));
    let last_sent = agents
        .last_sent
        .lock()
        .remove(&name)
        .filter(|last_sent| last_sent.instance_id == instance_id && last_sent.digest == known);
    let mut last_sent = match last_sent {
        Some(last_sent) => last_sent,
        None => {
            let node = find().await?;
            let mut changes = gateway.notifier.subscribe(Watched::Node(node));
            changes.mark_changed();
            LastSent { instance_id, node, digest: known, changes, at: deadline }
        }
    };
    agents.renewals.insert(name.clone(), instance_id);

    let mut response = StatusCode::NO_CONTENT.into_response();
    while let Some(Ok(Ok(()))) = gateway
        .shutdown
        .run_until_cancelled(timeout_at(deadline, last_sent.changes.changed()))
        .await
    {
        let (node, desired) = tokio::join!(find(), ledger.desired_state(last_sent.node));
        if node? != last_sent.node {
            return Ok(response);
        }
        let mut desired = desired?;
        gateway.streams.add_tickets(last_sent.node, &mut desired);
        if desired.digest != last_sent.digest {
            last_sent.digest.clone_from(&desired.digest);
            response = Json(desired).into_response();
            break;
        }
    }
    agents.last_sent.lock().insert(name, LastSent { at: Instant::now(), ..last_sent });
    Ok(response)
}

/// For agents: joins, or reports the node's devices and its pods' states.
#[utoipa::path(
    post,
    path = "/v1/agents/{node}/report",
    params(("node" = String, Path)),
    request_body = Object,
    responses((status = OK, body = Object))
)]
pub async fn report(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(node): Path<String>,
    body: Bytes,
) -> Result<Json<ReportResponse>, ApiError> {
    let actor = authorize_node(&auth, &node)?.to_owned();
    match gateway
        .bus
        .call(&pb::ReportNode { node, actor, report_json: body.into() }, REPLY_TIMEOUT)
        .await
    {
        Ok(reply) => Ok(Json(ReportResponse { should_continue: reply.stands })),
        Err(CallError::Failed { failure, .. }) => Err(agent_error(failure)),
        Err(error) => Err(error.into()),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct OutputQuery {
    /// `UID-ATTEMPT`.
    run: String,
    /// The offset of the first line in all that the run has printed.
    start: u64,
}

/// For agents: adds to a pod's output, and gives the offset from which to go on.
#[utoipa::path(
    post,
    path = "/v1/agents/{node}/output",
    params(("node" = String, Path), OutputQuery),
    request_body(content = String, content_type = "application/x-ndjson"),
    responses((status = OK, body = i64, content_type = "application/json"))
)]
pub async fn output(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(node): Path<String>,
    Query(OutputQuery { run, start }): Query<OutputQuery>,
    lines: String,
) -> Result<Json<i64>, ApiError> {
    const OFFSET_MAX: u64 = 1 << 60;
    authorize_node(&auth, &node)?;
    let id = RunId::parse(&run).filter(|id| id.attempt >= 0 && start < OFFSET_MAX);
    let id = id.ok_or_else(|| ApiError::bad_request("run, or start, is not valid"))?;
    if !lines.ends_with('\n')
        || lines.lines().any(|line| serde_json::from_str::<LogLine>(line).is_err())
    {
        return Err(ApiError::bad_request("the body is not whole lines of output"));
    }
    let next = gateway.output.add(&gateway.ledger, &node, id, start as i64, &lines).await?;
    gateway.bus.notify_output(id.pod.0).await;
    Ok(Json(next))
}
