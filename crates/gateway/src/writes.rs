//! `apply` and `delete`.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use berth_api::{self as api, IDEMPOTENCY_KEY_HEADER, Manifest, WriteResponse};
use berth_ledger::Content;
use berth_manifest::{Intake, identify_json};
use berth_model::access::{Caller, TokenRole};
use berth_model::error::FieldError;
use berth_model::object::Kind;
use berth_model::request::{Change, PublishResponse, Removal};
use berth_model::{HashSet, limits};
use berth_runtime::trace::Span;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use utoipa::IntoParams;
use uuid::Uuid;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::fit::ShapesToCheck;
use crate::lines::Lines;
use crate::permission::Writer;
use crate::staged_write::StagedWrite;
use crate::{Gateway, GatewayState};

fn begin<'a>(
    gateway: &'a Gateway,
    auth: &'a Authenticated,
    request_id: Uuid,
) -> Result<(Writer<'a>, StagedWrite<'a>), ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::User], "change anything")?;
    Ok((
        Writer { caller, enforce_rules: gateway.enforce_rules },
        StagedWrite::new(gateway, caller, request_id)?,
    ))
}

pub fn intake_for(caller: &Caller) -> Intake {
    let mut intake = Intake::default();
    intake.set_default_namespace(caller.default_namespace());
    if let [queue] = &caller.queues[..] {
        intake.set_default_queue(queue);
    }
    intake
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ApplyOptions {
    /// Change nothing, and say where the new pods would go and whom they would evict.
    #[serde(default)]
    pub dry_run: bool,
}

/// Creates or updates objects, all of them or none.
///
/// The body is one object, an array or a `List` as `application/json`, or any number, one a line, as `application/x-ndjson`.
#[utoipa::path(
    post,
    path = api::APPLY,
    params(ApplyOptions, ("idempotency-key" = Option<String>, Header, format = "uuid", description = "A repeat with the same one is answered, not run again.")),
    request_body(content((Manifest = "application/json"), (String = "application/x-ndjson"))),
    responses((status = OK, body = WriteResponse))
)]
pub async fn apply(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(ApplyOptions { dry_run }): Query<ApplyOptions>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<WriteResponse>, ApiError> {
    let request_id = request_id(auth.caller(), &headers, "")?;
    apply_objects(&gateway, &auth, request_id, Lines::new(&headers, body)?, dry_run).await
}

pub async fn apply_objects(
    gateway: &Gateway,
    auth: &Authenticated,
    request_id: Uuid,
    mut lines: Lines,
    dry_run: bool,
) -> Result<Json<WriteResponse>, ApiError> {
    let (writer, mut write) = begin(gateway, auth, request_id)?;
    let mut shapes = ShapesToCheck::default();
    let mut intake = intake_for(writer.caller);
    let mut to_forecast = Vec::new();
    if dry_run {
        write.make_dry();
    }
    let staged = async {
        while let Some(line) = lines.next().await? {
            if let Some(mut object) = intake.admit(line)? {
                writer.check_object(&object)?;
                gateway.seal_if_secret(&mut object).await?;
                shapes.add(&object);
                write.add(Content::of(&object), object.key.kind == Kind::Node, &object).await?;
                if dry_run && to_forecast.len() >= limits::DRY_RUN_OBJECTS {
                    let cause = format!(
                        "a dry run takes at most {} objects; `berth simulate --live` takes more",
                        limits::DRY_RUN_OBJECTS
                    );
                    return Err(FieldError::new("", cause)
                        .in_object(object.index, &object.key)
                        .into());
                }
                if dry_run {
                    to_forecast.push(object);
                }
            }
        }
        for binding in intake.implied_bindings() {
            write.add(Content::of(&binding), false, &binding).await?;
            if dry_run {
                to_forecast.push(binding);
            }
        }
        Ok(intake.documents())
    };
    let staged = staged.await;
    lines.drain().await;
    let mut published = write.finish(staged).await?;
    published.warnings.append(&mut intake.warnings);
    if !dry_run {
        published.warnings.extend(gateway.empty_nodes.warnings(shapes).await);
        return Ok(write_response("applied", writer.caller, published));
    }
    to_forecast.retain(|object| {
        match published
            .results
            .as_bytes()
            .get(object.index)
            .and_then(|letter| Change::of_letter(*letter))
        {
            Some(Change::Created) => true,
            Some(Change::Configured) => object.pod().is_none(),
            _ => false,
        }
    });
    // A real apply ignores the annotations that only a simulation reads, so a dry run does too.
    for pod in to_forecast.iter_mut().filter_map(berth_model::object::Object::pod_mut) {
        pod.submit_after = Duration::ZERO;
        pod.runs_for = None;
    }
    let forecast = Some(gateway.forecast(writer.caller, to_forecast).await?);
    Ok(Json(WriteResponse { forecast, ..write_response("tried", writer.caller, published).0 }))
}

/// Runs [`apply`] on objects that the gateway has put together, one a line.
pub async fn apply_lines(
    gateway: Arc<Gateway>,
    auth: Authenticated,
    lines: String,
    options: ApplyOptions,
) -> Result<WriteResponse, ApiError> {
    let state = State(gateway);
    let auth = Extension(auth);
    Ok(apply(state, auth, Query(options), HeaderMap::new(), lines.into()).await?.0)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct DeleteOptions {
    /// Delete a node that has pods, which end as Failed.
    #[serde(default)]
    pub force: bool,
}

/// Deletes the objects that the body names, all of them or none. The body is as for apply.
#[utoipa::path(
    post,
    path = api::DELETE,
    params(DeleteOptions, ("idempotency-key" = Option<String>, Header, format = "uuid")),
    request_body(content((Manifest = "application/json"), (String = "application/x-ndjson"))),
    responses((status = OK, body = WriteResponse))
)]
pub async fn delete(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(DeleteOptions { force }): Query<DeleteOptions>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<WriteResponse>, ApiError> {
    let (writer, mut write) = begin(&gateway, &auth, request_id(auth.caller(), &headers, "")?)?;
    let mut lines = Lines::new(&headers, body)?;
    let staged = async {
        let mut index = 0;
        let mut seen = HashSet::default();
        while let Some(line) = lines.next().await? {
            if index >= limits::OBJECTS {
                let error = FieldError::new("", limits::too_many_objects());
                return Err(error.in_unread_object(index).into());
            }
            if let Some(key) = identify_json(index, line, writer.caller.default_namespace())?
                .filter(|key| seen.insert(key.clone()))
            {
                writer.check_key(index, &key)?;
                write
                    .add(Content::Removals, key.kind == Kind::Node, &Removal { index, key, force })
                    .await?;
            }
            index += 1;
        }
        Ok(index)
    };
    let staged = staged.await;
    lines.drain().await;
    Ok(write_response("deleted", writer.caller, write.finish(staged).await?))
}

pub fn write_response(
    verb: &str,
    caller: &Caller,
    PublishResponse { results, mut warnings }: PublishResponse,
) -> Json<WriteResponse> {
    tracing::info!(by = caller.name, objects = results.len(), "{verb}");
    let span = Span::current();
    span.set("berth.objects", results.len() as i64);
    warnings.sort_by_key(|warning| warning.index);
    let results =
        results.bytes().filter_map(Change::of_letter).map(|change| change.word().into()).collect();
    Json(WriteResponse {
        results,
        warnings,
        trace_id: span.trace_id().filter(|_| span.is_exported()),
        forecast: None,
    })
}

/// Derives a request's id from its idempotency key. The token's name is mixed in, so that nobody
/// can read or spoil another's response. So is `route`, for a route whose responses differ in kind
/// from an apply's.
pub fn request_id(caller: &Caller, headers: &HeaderMap, route: &str) -> Result<Uuid, ApiError> {
    let Some(given) = headers.get(IDEMPOTENCY_KEY_HEADER) else { return Ok(Uuid::now_v7()) };
    let given = Uuid::try_parse_ascii(given.as_bytes())
        .map_err(|_| ApiError::bad_request(format!("{IDEMPOTENCY_KEY_HEADER}: must be a UUID")))?;
    let digest =
        Sha256::new().chain_update(given).chain_update(&caller.name).chain_update(route).finalize();
    Ok(Uuid::from_slice(&digest[..16]).expect("16 bytes"))
}
