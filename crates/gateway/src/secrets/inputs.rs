//! What an agent fetches for a pod, and the result that it brings back. A node gets only what is
//! named by a pod that Berth has placed on it.

use std::collections::{BTreeMap, BTreeSet};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Extension, Json};
use berth_ledger::{PlacedRun, StoredData};
use berth_manifest::DataReferences;
use berth_model::inputs::{Attachment, Entries, RunInputs};
use berth_model::object::Kind;
use berth_model::run::RunId;
use serde::Deserialize;
use utoipa::IntoParams;

use super::attachments::{Purpose, read_body, response_body};
use crate::agents::authorize_node;
use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState};

fn refuse(message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message)
}

fn owner(run: &PlacedRun) -> &str {
    run.submitted_by.as_deref().unwrap_or_default()
}

impl Gateway {
    async fn run_on(
        &self,
        auth: &Authenticated,
        node: &str,
        run: &str,
    ) -> Result<PlacedRun, ApiError> {
        authorize_node(auth, node)?;
        let id = RunId::parse(run).ok_or_else(|| ApiError::bad_request("run: is not valid"))?;
        let placed = self.ledger.placed_run(id.pod).await?;
        let placed = placed
            .filter(|placed| placed.id == id && placed.node == node && !placed.is_vouched_by_node);
        placed.ok_or_else(|| refuse("Berth has not placed that run on this node"))
    }

    /// `None` if the pod names no attachment of this kind.
    async fn attachment_of(
        &self,
        run: &PlacedRun,
        kind: Attachment,
    ) -> Result<Option<Vec<u8>>, ApiError> {
        let Some(id) = run.manifest["metadata"]["annotations"][kind.annotation()].as_str() else {
            return Ok(None);
        };
        let bytes = self.read_attachment(id.trim().parse().unwrap_or_default(), owner(run)).await?;
        bytes
            .map(Some)
            .ok_or_else(|| refuse(format!("its submitter has stored no such {}", kind.name())))
    }

    async fn read_data(
        &self,
        kind: Kind,
        namespace: &str,
        names: BTreeSet<&str>,
    ) -> Result<BTreeMap<String, Entries>, ApiError> {
        let mut all = BTreeMap::new();
        for StoredData { name, data } in
            self.ledger.data_objects(kind, namespace, &Vec::from_iter(names)).await?
        {
            let entries = self.entries_of(namespace, &name, data).await?;
            all.insert(name, entries);
        }
        Ok(all)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct RunQuery {
    /// `UID-ATTEMPT`.
    run: String,
}

/// For agents: the Secrets and ConfigMaps that a pod names, its submitter's variables, and its credential.
#[utoipa::path(
    get,
    path = "/v1/agents/{node}/inputs",
    params(("node" = String, Path), RunQuery),
    responses((status = OK, body = Object))
)]
pub async fn inputs(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(node): Path<String>,
    Query(RunQuery { run }): Query<RunQuery>,
) -> Result<Json<RunInputs>, ApiError> {
    let run = gateway.run_on(&auth, &node, &run).await?;
    let DataReferences { secrets, config_maps } = DataReferences::of(&run.manifest);
    let environment = match gateway.attachment_of(&run, Attachment::Environment).await? {
        Some(json) => serde_json::from_slice(&json)
            .map_err(|_| refuse("its environment is no set of variables"))?,
        None => Default::default(),
    };
    Ok(Json(RunInputs {
        environment,
        credential: gateway.make_job_credential(&run).await?,
        secrets: gateway.read_data(Kind::Secret, &run.namespace, secrets).await?,
        config_maps: gateway.read_data(Kind::ConfigMap, &run.namespace, config_maps).await?,
    }))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct AttachmentQuery {
    /// `UID-ATTEMPT`.
    run: String,
    /// `upload` or `input`.
    #[param(value_type = String)]
    kind: Attachment,
}

/// For agents: one of a pod's attachments.
#[utoipa::path(
    get,
    path = "/v1/agents/{node}/attachment",
    params(("node" = String, Path), AttachmentQuery),
    responses((status = OK, body = String, content_type = "application/octet-stream"))
)]
pub async fn attachment(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(node): Path<String>,
    Query(AttachmentQuery { run, kind }): Query<AttachmentQuery>,
) -> Result<([(header::HeaderName, &'static str); 1], Body), ApiError> {
    let run = gateway.run_on(&auth, &node, &run).await?;
    let permit = gateway.transfer_permit(owner(&run)).await?;
    let bytes =
        gateway.attachment_of(&run, kind).await?.ok_or_else(|| refuse("the pod names none"))?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], response_body(bytes, permit)))
}

/// For agents: stores what a pod has left at `$POD_RESULT_FILE`.
#[utoipa::path(
    post,
    path = "/v1/agents/{node}/result",
    params(("node" = String, Path), RunQuery),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = NO_CONTENT, description = "It is stored."))
)]
pub async fn store_result(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(node): Path<String>,
    Query(RunQuery { run }): Query<RunQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode, ApiError> {
    let run = gateway.run_on(&auth, &node, &run).await?;
    let _permit = gateway.transfer_permit(owner(&run)).await?;
    let sealed = gateway.seal_attachment(owner(&run), read_body(&headers, body).await?).await?;
    gateway.store_attachment(owner(&run), &sealed, Purpose::ResultOf(run.id.pod.0)).await?;
    Ok(StatusCode::NO_CONTENT)
}
