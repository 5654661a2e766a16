//! Storing attachments for their submitters, and giving them their pods' results.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Extension, Json};
use berth_api::{self as api, StoredAttachment};
use berth_ledger::{NewAttachment, SMALL_ATTACHMENT_BYTES};
use berth_model::access::TokenRole;
use berth_model::limits;
use berth_model::workload::WorkloadKind;
use futures_util::TryStreamExt;
use uuid::Uuid;

use super::Sealed;
use crate::auth::Authenticated;
use crate::concurrency::Permit;
use crate::error::ApiError;
use crate::{Gateway, GatewayState};

/// Each transfer keeps its attachment in memory.
pub const CONCURRENT_MAX: usize = 12;
pub const PER_TOKEN: usize = 2;
const PERMIT_TIMEOUT: Duration = Duration::from_secs(20);
const RESPONSE_CHUNK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    ThisRequest,
    LaterRequest,
    ResultOf(Uuid),
}

fn context(owner: &str) -> String {
    format!("an attachment of {owner}")
}

/// Refuses a body that is declared too large before reading any of it.
pub async fn read_body(headers: &HeaderMap, body: Body) -> Result<Vec<u8>, ApiError> {
    let too_large = || {
        let message = format!(
            "an attachment or a result holds at most {} MiB",
            limits::ATTACHMENT_BYTES >> 20
        );
        ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let declared =
        headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    if declared > Some(limits::ATTACHMENT_BYTES) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks
        .try_next()
        .await
        .map_err(|error| ApiError::bad_request(format!("reading the body: {error}")))?
    {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > limits::ATTACHMENT_BYTES {
            return Err(too_large());
        }
    }
    Ok(bytes)
}

/// Keeps `permit` until the whole body has been sent, so that slow readers cannot fill the memory.
pub fn response_body(bytes: Vec<u8>, permit: Permit) -> Body {
    let bytes = bytes::Bytes::from(bytes);
    let chunks = (0..bytes.len()).step_by(RESPONSE_CHUNK_BYTES).map(move |start| {
        let _permit = &permit;
        Ok::<_, std::io::Error>(bytes.slice(start..bytes.len().min(start + RESPONSE_CHUNK_BYTES)))
    });
    Body::from_stream(futures_util::stream::iter(chunks))
}

impl Gateway {
    /// Counted for the attachment's owner, whoever transfers it.
    pub async fn transfer_permit(&self, owner: &str) -> Result<Permit, ApiError> {
        let permit = self.transfers.acquire_within(owner, PERMIT_TIMEOUT).await;
        permit
            .ok_or_else(|| ApiError::too_many("too many attachments are being transferred at once"))
    }

    /// Its digest is the attachment's id.
    pub async fn seal_attachment(&self, owner: &str, bytes: Vec<u8>) -> Result<Sealed, ApiError> {
        let key = *self.keyring.sealing_key().await?;
        let context = context(owner);
        if bytes.len() <= SMALL_ATTACHMENT_BYTES {
            return Ok(key.seal(&context, bytes));
        }
        let sealing = tokio::task::spawn_blocking(move || key.seal(&context, bytes));
        Ok(sealing.await.expect("sealing does not panic"))
    }

    pub async fn store_attachment(
        &self,
        owner: &str,
        sealed: &Sealed,
        purpose: Purpose,
    ) -> Result<Uuid, ApiError> {
        let (id, is_result) = match purpose {
            Purpose::ResultOf(pod) => (pod, true),
            Purpose::ThisRequest | Purpose::LaterRequest => (sealed.digest, false),
        };
        let is_published_next = purpose == Purpose::ThisRequest;
        let new = NewAttachment { id, owner, is_result, is_published_next, sealed: &sealed.bytes };
        if self.ledger.store_attachment(new).await? {
            return Ok(id);
        }
        let most = limits::ATTACHMENT_BYTES_PER_TOKEN >> 30;
        let message = format!(
            "token {owner:?} has stored its limit of {most} GiB of uploads and results; an upload is freed an hour after it was stored, once its jobs have ended"
        );
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
    }

    pub async fn read_attachment(
        &self,
        id: Uuid,
        owner: &str,
    ) -> Result<Option<Vec<u8>>, ApiError> {
        match self.ledger.attachment(id, owner).await? {
            Some(sealed) => self.keyring.open(&context(owner), sealed).await.map(Some),
            None => Ok(None),
        }
    }

    async fn pod_with_result(
        &self,
        auth: &Authenticated,
        namespace: &str,
        name: &str,
    ) -> Result<Uuid, ApiError> {
        auth.require(&[TokenRole::Administrator, TokenRole::User], "use a result")?;
        let job = self.find_workload(auth, namespace, name).await?;
        match (job.kind, &job.parts[..]) {
            (WorkloadKind::Pod, [pod]) => Ok(pod.uid()),
            _ => {
                Err(ApiError::not_found(format!("{name:?} is no single pod; name one of its pods")))
            }
        }
    }
}

/// Stores bytes, encrypted, for this token's pods to name as their `upload` or `input`.
#[utoipa::path(
    post,
    path = api::ATTACHMENTS,
    operation_id = "store_attachment",
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = OK, body = StoredAttachment))
)]
pub async fn store(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<StoredAttachment>, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::User], "store anything")?;
    let _permit = gateway.transfer_permit(&caller.name).await?;
    let sealed = gateway.seal_attachment(&caller.name, read_body(&headers, body).await?).await?;
    let id = gateway.store_attachment(&caller.name, &sealed, Purpose::LaterRequest).await?;
    Ok(Json(StoredAttachment { id: id.to_string() }))
}

/// What a pod that this token submitted has left at `$POD_RESULT_FILE`.
#[utoipa::path(
    get,
    path = "/v1/results/{namespace}/{name}",
    params(("namespace" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = String, content_type = "application/octet-stream"))
)]
pub async fn get_result(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<([(header::HeaderName, &'static str); 1], Body), ApiError> {
    let pod = gateway.pod_with_result(&auth, &namespace, &name).await?;
    let permit = gateway.transfer_permit(&auth.caller().name).await?;
    let result = gateway.read_attachment(pod, &auth.caller().name).await?;
    let result = result.ok_or_else(|| {
        ApiError::not_found(format!("pod {name:?} has left no result for this token"))
    })?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], response_body(result, permit)))
}

/// Frees a result before its pod is deleted. Gives false if there was none.
#[utoipa::path(
    delete,
    path = "/v1/results/{namespace}/{name}",
    params(("namespace" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = bool, content_type = "application/json"))
)]
pub async fn delete_result(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<bool>, ApiError> {
    let pod = gateway.pod_with_result(&auth, &namespace, &name).await?;
    Ok(Json(gateway.ledger.delete_result(pod, &auth.caller().name).await?))
}
