//! `get`, `status` and `audit`.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use berth_ledger::{Audit, Filter, Records};
use berth_manifest::render;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::Value;

use crate::Shared;
use crate::api::{AuditReport, GpuCounts, PodCounts, Resource, Status};
use crate::error::ApiError;

const ITEMS_PER_WRITE: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    namespace: Option<String>,
    name: Option<String>,
}

pub async fn list(
    State(gateway): Shared,
    Path(plural): Path<String>,
    selection: Result<Query<Selection>, QueryRejection>,
) -> Result<Response, ApiError> {
    let resource = Resource::ALL.into_iter().find(|resource| resource.plural() == plural);
    let resource = resource.ok_or_else(|| ApiError::not_found("there is no such route"))?;
    let Query(Selection { namespace, name }) =
        selection.map_err(|rejection| ApiError::bad_request(rejection.body_text()))?;
    if namespace.iter().chain(&name).any(|text| text.contains('\0')) {
        return Err(ApiError::bad_request("a name cannot hold a NUL character"));
    }
    let (ledger, filter) = (&gateway.ledger, &Filter { namespace, name });
    match resource {
        Resource::Nodes => as_list(ledger.nodes(filter).await?, render::node).await,
        Resource::Devices => as_list(ledger.devices(filter), render::device).await,
        Resource::Pods => as_list(ledger.pods(filter), render::pod).await,
        Resource::Jobs => as_list(ledger.jobs(filter), render::job).await,
        Resource::Queues => as_list(ledger.queues(filter), render::queue).await,
        Resource::QueueBindings => as_list(ledger.bindings(filter, None), render::binding).await,
        Resource::Rules => as_list(ledger.rule_records(filter), render::rule).await,
        Resource::PriorityClasses => as_list(ledger.priority_classes(filter), render::stored).await,
    }
}

/// Streamed, so that a large list costs the gateway no memory. An error part-way breaks the
/// connection, so a client cannot take a part for the whole.
async fn as_list<T: Send + 'static>(
    mut records: Records<T>,
    render: fn(&T) -> Value,
) -> Result<Response, ApiError> {
    let start = match records.try_next().await? {
        Some(first) => format!("{}{}", render::LIST_START, render(&first)).into_bytes(),
        None => {
            return Ok(json_response(format!("{}{}", render::LIST_START, render::LIST_END).into()));
        }
    };
    let rest = records.ready_chunks(ITEMS_PER_WRITE).map(move |records| {
        let mut bytes = Vec::new();
        for record in records {
            bytes.push(b',');
            serde_json::to_writer(&mut bytes, &render(&record?))?;
        }
        Ok::<_, berth_ledger::Error>(bytes)
    });
    let pieces =
        stream::iter([Ok(start)]).chain(rest).chain(stream::iter([Ok(render::LIST_END.into())]));
    Ok(json_response(Body::from_stream(pieces)))
}

fn json_response(body: Body) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

pub async fn status(State(gateway): Shared) -> Result<Json<Status>, ApiError> {
    let summary = gateway.ledger.summary().await?;
    Ok(Json(Status {
        pods: PodCounts {
            pending: summary.pending,
            running: summary.running,
            finished: summary.finished,
        },
        nodes: summary.nodes,
        gpus: GpuCounts {
            total: summary.gpus,
            allocated: summary.allocated_gpu_milli as f64 / 1000.0,
        },
        queues: summary.queues,
        leader: summary.leader,
        services: gateway.roster.services(),
    }))
}

pub async fn audit(State(gateway): Shared) -> Result<Json<AuditReport>, ApiError> {
    Ok(report(gateway.ledger.audit(false).await?))
}

pub fn report(Audit { claims, nodes, queues, differences }: Audit) -> Json<AuditReport> {
    Json(AuditReport { claims, nodes, queues, differences })
}
