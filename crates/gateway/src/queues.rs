//! Pausing, draining and resuming a queue.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use berth_ledger::Filter;
use berth_manifest::check_name;
use berth_model::{Kind, TokenRole};
use futures_util::TryStreamExt;

use crate::api::{Changed, QueueAction};
use crate::auth::Session;
use crate::error::ApiError;
use crate::writes::ApplyOptions;
use crate::{Shared, writes};

/// Pauses, drains or resumes a queue and those below it, by applying it with another `spec.mode`.
#[utoipa::path(
    post,
    path = "/v1/queues/{name}/{action}",
    params(("name" = String, Path), ("action" = inline(QueueAction), Path)),
    responses((status = OK, body = Changed))
)]
pub async fn set_mode(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path((name, action)): Path<(String, QueueAction)>,
) -> Result<Json<Changed>, ApiError> {
    session.require(&[TokenRole::Administrator], "change a queue")?;
    check_name("name", &name).map_err(ApiError::bad_request)?;
    // Read without its status, which takes a sum over every waiting pod.
    let named = Filter { name: Some(name.clone()), ..Filter::default() };
    let found = gateway.ledger.stored_objects(Kind::Queue, &named).try_next().await?;
    let (_, stored) =
        found.ok_or_else(|| ApiError::not_found(format!("queue {name:?} was not found")))?;
    let mut queue = berth_manifest::render::stored(&stored);
    match action {
        QueueAction::Pause => queue["spec"]["mode"] = "Paused".into(),
        QueueAction::Drain => queue["spec"]["mode"] = "Draining".into(),
        QueueAction::Resume => {
            queue["spec"].as_object_mut().into_iter().for_each(|spec| drop(spec.remove("mode")))
        }
    }
    let options = ApplyOptions { dry_run: false };
    writes::apply_lines(gateway, session, queue.to_string(), options).await.map(Json)
}
