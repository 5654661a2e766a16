//! Pausing, draining and resuming a queue.

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use berth_bus::Topic;
use berth_ledger::Asker;
use berth_manifest::check_name;
use berth_model::access::TokenRole;
use berth_model::queue::QueueMode;
use berth_model::request::Change;

use crate::api::{Changed, QueueAction};
use crate::auth::Session;
use crate::error::ApiError;
use crate::{Shared, writes};

/// Pauses, drains or resumes a queue and those below it, by setting its `spec.mode`.
#[utoipa::path(
    post,
    path = "/v1/queues/{name}/{action}",
    params(("name" = String, Path), ("action" = inline(QueueAction), Path), ("idempotency-key" = Option<String>, Header, format = "uuid")),
    responses((status = OK, body = Changed))
)]
pub async fn set_mode(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path((name, action)): Path<(String, QueueAction)>,
    headers: HeaderMap,
) -> Result<Json<Changed>, ApiError> {
    let caller = session.require(&[TokenRole::Administrator], "change a queue")?;
    check_name("name", &name).map_err(ApiError::bad_request)?;
    let mode = match action {
        QueueAction::Pause => QueueMode::Paused,
        QueueAction::Drain => QueueMode::Draining,
        QueueAction::Resume => QueueMode::Active,
    };
    let asker =
        Asker { actor: &caller.name, call: Some(writes::call_id(caller, &headers, " mode")?) };
    let change = match gateway.ledger.set_queue_mode(&name, mode, asker).await {
        Ok(Change::NotFound) => Err(ApiError::not_found(format!("queue {name:?} was not found"))),
        Ok(change) => Ok(change),
        Err(berth_ledger::Error::Refused(refusal)) => Err(refusal.into()),
        Err(error) => Err(error.into()),
    }?;
    gateway.bus.announce(Topic::Objects).await;
    let results = vec![change.word().into()];
    Ok(Json(Changed { results, warnings: Vec::new(), trace_id: None, forecast: None }))
}
