//! The routes that agents call. Asking for orders is also how an agent keeps its lease.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_bus::{CallError, Code, Failure, pb};
use berth_model::access::TokenRole;
use berth_model::node::NodeId;
use berth_model::run::{LogLine, ReportResponse, RunId};
use berth_model::HashMap;
use berth_settings::Settings;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use utoipa::IntoParams;
use uuid::Uuid;

use crate::Shared;
use crate::auth::Session;
use crate::error::ApiError;
use crate::hub::Subject;
use crate::leases::Heard;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);

/// What an agent was last told. While nothing stirs its node, its next call needs no read.
struct Told {
    process: Uuid,
    node: NodeId,
    digest: String,
    stirs: watch::Receiver<()>,
    at: Instant,
}

pub struct Agents {
    pub silent_after: Duration,
    pub lost_after: Duration,
    pub heard: Heard,
    told: Mutex<HashMap<String, Told>>,
}

impl Agents {
    pub fn new(settings: &Settings) -> Self {
        Self {
            silent_after: settings.node_silent_after,
            lost_after: settings.node_lost_after,
            heard: Heard::default(),
            told: Mutex::default(),
        }
    }

    pub fn forget_silent(&self) {
        self.told.lock().retain(|_, told| told.at.elapsed() < self.silent_after);
    }
}

fn check_speaker<'s>(session: &'s Session, node: &str) -> Result<&'s str, ApiError> {
    let caller =
        session.require(&[TokenRole::Administrator, TokenRole::Node], "speak for a node")?;
    berth_manifest::check_name("node", node).map_err(ApiError::bad_request)?;
    match caller.may_act_as_any_node() || caller.node.as_deref() == Some(node) {
        true => Ok(&caller.name),
        false => Err(ApiError::forbidden(format!(
            "token {:?} is not that of node {node:?}",
            caller.name
        ))),
    }
}

/// An agent joins again after a 410, and stops after a 409.
fn for_agent(failure: Failure) -> ApiError {
    match failure.code() {
        Code::NotFound => ApiError::new(StatusCode::GONE, failure.message),
        Code::Deposed => ApiError::new(StatusCode::CONFLICT, failure.message),
        code => ApiError::of_code(code, failure.message),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Asking {
    /// As the agent gave it when it joined.
    #[param(value_type = String, format = "uuid")]
    process: Uuid,
    /// The digest of the orders that it has.
    #[serde(default)]
    known: String,
}

/// For agents: all that a node should run, once that differs from what is known.
#[utoipa::path(
    get,
    path = "/v1/agents/{node}/orders",
    params(("node" = String, Path), Asking),
    responses((status = OK, body = Object), (status = NO_CONTENT, description = "Nothing has changed. Ask again."))
)]
pub async fn orders(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path(name): Path<String>,
    Query(Asking { process, known }): Query<Asking>,
) -> Result<Response, ApiError> {
    check_speaker(&session, &name)?;
    let (agents, ledger) = (&gateway.agents, &gateway.ledger);
    let find = async || {
        ledger.node_of_agent(&name, process).await.map_err(|error| for_agent(error.into()))
    };
    let deadline = Instant::now() + (agents.silent_after / 3).min(Duration::from_secs(20));
    let told = agents
        .told
        .lock()
        .remove(&name)
        .filter(|told| told.process == process && told.digest == known);
    let mut told = match told {
        Some(told) => told,
        None => {
            let node = find().await?;
            let mut stirs = gateway.hub.listen(Subject::Node(node));
            stirs.mark_changed();
            Told { process, node, digest: known, stirs, at: deadline }
        }
    };
    agents.heard.note(name.clone(), process);

    let mut answer = StatusCode::NO_CONTENT.into_response();
    while let Some(Ok(Ok(()))) =
        gateway.shutdown.run_until_cancelled(timeout_at(deadline, told.stirs.changed())).await
    {
        let (node, orders) = tokio::join!(find(), ledger.orders(told.node));
        if node? != told.node {
            return Ok(answer);
        }
        let orders = orders?;
        if orders.digest != told.digest {
            told.digest.clone_from(&orders.digest);
            answer = Json(orders).into_response();
            break;
        }
    }
    agents.told.lock().insert(name, Told { at: Instant::now(), ..told });
    Ok(answer)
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
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path(node): Path<String>,
    body: Bytes,
) -> Result<Json<ReportResponse>, ApiError> {
    let actor = check_speaker(&session, &node)?.to_owned();
    match gateway
        .bus
        .call(&pb::ReportNode { node, actor, report_json: body.into() }, ANSWER_WITHIN)
        .await
    {
        Ok(taken) => Ok(Json(ReportResponse { stands: taken.stands })),
        Err(CallError::Failed { failure, .. }) => Err(for_agent(failure)),
        Err(error) => Err(error.into()),
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Piece {
    /// `UID-ATTEMPT`.
    run: String,
    /// The offset of the first line in all that the run has printed.
    start: u64,
}

/// For agents: adds to a pod's output, and gives the offset from which to go on.
#[utoipa::path(
    post,
    path = "/v1/agents/{node}/output",
    params(("node" = String, Path), Piece),
    request_body(content = String, content_type = "application/x-ndjson"),
    responses((status = OK, body = i64, content_type = "application/json"))
)]
pub async fn output(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path(node): Path<String>,
    Query(Piece { run, start }): Query<Piece>,
    lines: String,
) -> Result<Json<i64>, ApiError> {
    const OFFSET_MAX: u64 = 1 << 60;
    check_speaker(&session, &node)?;
    let id = RunId::parse(&run).filter(|id| id.attempt >= 0 && start < OFFSET_MAX);
    let id = id.ok_or_else(|| ApiError::bad_request("run, or start, is not valid"))?;
    if !lines.ends_with('\n')
        || lines.lines().any(|line| serde_json::from_str::<LogLine>(line).is_err())
    {
        return Err(ApiError::bad_request("the body is not whole lines of output"));
    }
    let next = gateway.output.add(&gateway.ledger, &node, id, start as i64, &lines).await?;
    gateway.bus.announce_output(id.pod.0).await;
    Ok(Json(next))
}
