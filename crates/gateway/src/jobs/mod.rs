//! Jobs as their submitters see them: submitting a command, listing, reporting and cancelling.

pub mod direct_write;
pub mod edit;
mod environment;
mod manifests;
pub mod records;
pub mod reports;
pub mod submit;

use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use berth_api::{JobAction, JobNames};
use berth_bus::Topic;
use berth_ledger::{Error, FoundWorkload};
use berth_manifest::{check_name, check_short_name};
use berth_model::access::TokenRole;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, writes};

/// The largest request: a command with its submitter's variables, or many jobs' names.
pub const BODY_BYTES_MAX: usize = berth_model::limits::OBJECT_BYTES;

fn check_namespace(auth: &Authenticated, namespace: &str) -> Result<(), ApiError> {
    check_short_name("namespace", namespace).map_err(ApiError::bad_request)?;
    auth.caller().check_namespace(namespace).map_err(ApiError::forbidden)
}

fn control_error(error: Error) -> ApiError {
    match error {
        Error::Refused(refusal) => refusal.into(),
        Error::NotFound(message) => ApiError::not_found(message),
        error => error.into(),
    }
}

impl Gateway {
    /// `name` may be a number.
    pub async fn find_workload(
        &self,
        auth: &Authenticated,
        namespace: &str,
        name: &str,
    ) -> Result<FoundWorkload, ApiError> {
        auth.require(&TokenRole::PEOPLE, "read jobs")?;
        check_namespace(auth, namespace)?;
        check_name("name", name).map_err(ApiError::bad_request)?;
        let found = self.ledger.find_workload(namespace, name).await?;
        found.ok_or_else(|| {
            ApiError::not_found(format!(
                "pod or job {name:?} was not found in namespace {namespace:?}"
            ))
        })
    }
}

/// Cancels, holds, releases or requeues the caller's jobs, all of them or none. Gives, for each, whether it
/// was in a state for that.
#[utoipa::path(
    post,
    path = "/v1/workloads/{action}",
    operation_id = "control_jobs",
    params(("action" = inline(JobAction), Path), ("idempotency-key" = Option<String>, Header, format = "uuid")),
    responses((status = OK, body = Vec<bool>))
)]
pub async fn control(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(action): Path<JobAction>,
    headers: HeaderMap,
    Json(JobNames { namespace, names }): Json<JobNames>,
) -> Result<Json<Vec<bool>>, ApiError> {
    auth.require(&[TokenRole::Administrator, TokenRole::User], "change jobs")?;
    let caller = &auth.as_controller();
    check_namespace(&auth, &namespace)?;
    for name in &names {
        check_name("names", name).map_err(ApiError::bad_request)?;
    }
    let action = match action {
        JobAction::Cancel => berth_submission::JobAction::Cancel,
        JobAction::Hold => berth_submission::JobAction::Hold,
        JobAction::Release => berth_submission::JobAction::Release,
        JobAction::Requeue => berth_submission::JobAction::Requeue,
    };
    let request_id = writes::request_id(caller, &headers, " control")?;
    let _permit = gateway.short_read(caller).await?;
    let results = berth_submission::control_jobs(
        &gateway.ledger,
        caller,
        request_id,
        action,
        (&namespace, &names),
    )
    .await
    .map_err(control_error)?;
    gateway.bus.notify(Topic::Objects).await;
    Ok(Json(results))
}
