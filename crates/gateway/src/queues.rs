//! Pausing, draining and resuming a queue.

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use berth_api::{QueueAction, WriteResponse};
use berth_bus::Topic;
use berth_ledger::RequestId;
use berth_manifest::check_name;
use berth_model::access::TokenRole;
use berth_model::queue::QueueMode;
use berth_model::request::Change;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{GatewayState, writes};

/// Pauses, drains or resumes a queue and those below it, by setting its `spec.mode`.
#[utoipa::path(
    post,
    path = "/v1/queues/{name}/{action}",
    params(("name" = String, Path), ("action" = inline(QueueAction), Path), ("idempotency-key" = Option<String>, Header, format = "uuid")),
    responses((status = OK, body = WriteResponse))
)]
pub async fn set_mode(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((name, action)): Path<(String, QueueAction)>,
    headers: HeaderMap,
) -> Result<Json<WriteResponse>, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator], "change a queue")?;
    check_name("name", &name).map_err(ApiError::bad_request)?;
    let mode = match action {
        QueueAction::Pause => QueueMode::Paused,
        QueueAction::Drain => QueueMode::Draining,
        QueueAction::Resume => QueueMode::Active,
    };
    let request =
        RequestId { actor: &caller.name, id: Some(writes::request_id(caller, &headers, " mode")?) };
    let change = match berth_submission::set_queue_mode(&gateway.ledger, &name, mode, request).await
    {
        Ok(Change::NotFound) => Err(ApiError::not_found(format!("queue {name:?} was not found"))),
        Ok(change) => Ok(change),
        Err(berth_ledger::Error::Refused(refusal)) => Err(refusal.into()),
        Err(error) => Err(error.into()),
    }?;
    gateway.bus.notify(Topic::Objects).await;
    let results = vec![change.word().into()];
    Ok(Json(WriteResponse { results, warnings: Vec::new(), trace_id: None, forecast: None }))
}
