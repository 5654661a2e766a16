//! `apply`, `delete` and `audit --fix`. A call's body is JSON, one object a line, and is read as it
//! comes, so a large one is never held whole.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use berth_bus::Topic;
use berth_ledger::Content;
use berth_manifest::{Intake, identify};
use berth_model::{Answer, Change, Fault, HashSet, Kind, Removal, limits};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;
use uuid::Uuid;

use crate::Shared;
use crate::api::{AuditReport, CALL_ID_HEADER, Changed};
use crate::call::Call;
use crate::error::ApiError;

pub async fn apply(
    State(gateway): Shared,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Changed>, ApiError> {
    let (mut lines, mut call) =
        (Lines::new(&headers, body)?, Call::new(&gateway, call_id(&headers)?));
    let mut intake = Intake::default();
    let staged = async {
        while let Some(line) = lines.next().await? {
            if let Some(object) = intake.admit(line)? {
                call.add(Content::of(&object), object.key.kind == Kind::Node, &object).await?;
            }
        }
        Ok(intake.documents())
    };
    let staged = staged.await;
    lines.drain().await;
    let mut answer = call.finish(staged).await?;
    answer.warnings.append(&mut intake.warnings);
    Ok(changed(answer))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeleteOptions {
    #[serde(default)]
    force: bool,
}

pub async fn delete(
    State(gateway): Shared,
    options: Result<Query<DeleteOptions>, QueryRejection>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Changed>, ApiError> {
    let Query(DeleteOptions { force }) =
        options.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    let (mut lines, mut call) =
        (Lines::new(&headers, body)?, Call::new(&gateway, call_id(&headers)?));
    let staged = async {
        let (mut index, mut seen) = (0, HashSet::default());
        while let Some(line) = lines.next().await? {
            let unnamed =
                |cause: String| Fault::new("", cause).of(index, format!("object {}", index + 1));
            if index >= limits::OBJECTS {
                return Err(unnamed(limits::too_many_objects()).into());
            }
            let manifest =
                serde_json::from_slice(line).map_err(|error| unnamed(error.to_string()))?;
            if let Some(key) = identify(index, &manifest)?.filter(|key| seen.insert(key.clone())) {
                call.add(Content::Removals, key.kind == Kind::Node, &Removal { index, key, force })
                    .await?;
            }
            index += 1;
        }
        Ok(index)
    };
    let staged = staged.await;
    lines.drain().await;
    Ok(changed(call.finish(staged).await?))
}

pub async fn fix(State(gateway): Shared) -> Result<Json<AuditReport>, ApiError> {
    let audit = gateway.ledger.audit(true).await?;
    gateway.bus.announce(Topic::Objects).await;
    Ok(crate::reads::report(audit))
}

fn changed(Answer { results, mut warnings }: Answer) -> Json<Changed> {
    warnings.sort_by_key(|warning| warning.index);
    let results =
        results.bytes().filter_map(Change::of_letter).map(|change| change.word().into()).collect();
    Json(Changed { results, warnings })
}

fn call_id(headers: &HeaderMap) -> Result<Uuid, ApiError> {
    let Some(given) = headers.get(CALL_ID_HEADER) else { return Ok(Uuid::now_v7()) };
    Uuid::try_parse_ascii(given.as_bytes())
        .map_err(|_| ApiError::bad_request(format!("{CALL_ID_HEADER}: must be a UUID")))
}

struct Lines {
    reader: tokio::io::Take<Box<dyn AsyncBufRead + Send + Unpin>>,
    line: Vec<u8>,
}

fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("a body holds at most {} MiB; split it", limits::EXPANDED_BYTES >> 20),
    )
}

impl Lines {
    fn new(headers: &HeaderMap, body: Body) -> Result<Self, ApiError> {
        let length = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
        if length.is_some_and(|length| length > limits::EXPANDED_BYTES) {
            return Err(too_large());
        }
        let reader: Box<dyn AsyncBufRead + Send + Unpin> =
            Box::new(StreamReader::new(body.into_data_stream().map_err(std::io::Error::other)));
        Ok(Self { reader: reader.take(limits::EXPANDED_BYTES as u64 + 1), line: Vec::new() })
    }

    /// The next line that is not blank.
    async fn next(&mut self) -> Result<Option<&[u8]>, ApiError> {
        loop {
            self.line.clear();
            let mut bounded = (&mut self.reader).take(limits::OBJECT_BYTES as u64 + 3);
            let read = bounded.read_until(b'\n', &mut self.line).await;
            let length =
                read.map_err(|error| ApiError::bad_request(format!("reading the body: {error}")))?;
            if self.reader.limit() == 0 {
                return Err(too_large());
            }
            if self.line.trim_ascii_end().len() > limits::OBJECT_BYTES {
                return Err(ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    limits::object_too_large(),
                ));
            }
            if length == 0 || !self.line.trim_ascii().is_empty() {
                return Ok((length > 0).then(|| self.line.trim_ascii()));
            }
        }
    }

    /// A client that is cut off while it sends never reads why it was refused.
    async fn drain(&mut self) {
        let _ = tokio::io::copy_buf(&mut self.reader, &mut tokio::io::sink()).await;
    }
}
