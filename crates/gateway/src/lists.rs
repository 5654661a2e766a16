//! Lists of objects, whole or a page at a time.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use berth_ledger::{Filter, Key, Ledger, Records};
use berth_manifest::render;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use utoipa::IntoParams;

use crate::api::Resource;
use crate::auth::Session;
use crate::error::ApiError;
use crate::{Gateway, Shared, permission, schemas};

const PAGE_MAX: u32 = 5000;
/// Each holds one of the gateway's ten connections to Postgres, and writes need some too.
pub const LONG_READS_MAX: usize = 5;
const TURN_WITHIN: Duration = Duration::from_secs(20);
/// A reader that takes nothing for this long is dropped, and gives its connection back.
pub const STALL_MAX: Duration = Duration::from_secs(15);
/// An answer is sent in pieces of about this size, and only so many wait for its reader.
pub const PIECE_BYTES: usize = 64 << 10;
pub const PIECES_WAITING: usize = 4;

impl Gateway {
    pub async fn long_read(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let turn = tokio::time::timeout(TURN_WITHIN, self.long_reads.clone().acquire_owned()).await;
        turn.ok()
            .and_then(Result::ok)
            .ok_or_else(|| ApiError::too_many("too many lists are being read at once"))
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// Default: every namespace that the token may see.
    namespace: Option<String>,
    /// For devices, a node's name; for events, a pod's; for changes, the name of what was changed.
    name: Option<String>,
    /// The size of a page. Without it, the whole list is given, as of one moment.
    #[param(minimum = 1, maximum = 5000)]
    limit: Option<u32>,
    /// The last page's `metadata.continue`.
    #[serde(rename = "continue")]
    cursor: Option<String>,
}

/// What `session` asks for, and may see.
pub fn select(
    session: &Session,
    plural: &str,
    namespace: Option<String>,
    name: Option<String>,
) -> Result<(Resource, Filter), ApiError> {
    let resource = Resource::ALL.into_iter().find(|resource| resource.plural() == plural);
    let resource = resource.ok_or_else(|| ApiError::not_found("there is no such route"))?;
    if namespace.iter().chain(&name).any(|text| text.contains('\0')) {
        return Err(ApiError::bad_request("a name cannot hold a NUL character"));
    }
    Ok((resource, permission::visible(session.caller(), resource, namespace, name)?))
}

pub async fn objects(
    ledger: &Ledger,
    resource: Resource,
    filter: &Filter,
) -> Result<Records<Value>, ApiError> {
    fn rendered<T: 'static>(records: Records<T>, render: fn(&T) -> Value) -> Records<Value> {
        records.map_ok(move |(key, record)| (key, render(&record))).boxed()
    }
    Ok(match resource {
        Resource::Nodes => rendered(ledger.nodes(filter).await?, render::node),
        Resource::Devices => rendered(ledger.devices(filter), render::device),
        Resource::Pods => rendered(ledger.pods(filter), render::pod),
        Resource::Jobs => rendered(ledger.jobs(filter), render::job),
        Resource::Queues => rendered(ledger.queues(filter).await?, render::queue),
        Resource::QueueBindings => rendered(ledger.bindings(filter, None), render::binding),
        Resource::Rules => rendered(ledger.rule_records(filter), render::rule),
        Resource::PriorityClasses => rendered(
            ledger.stored_objects(berth_model::Kind::PriorityClass, filter),
            render::stored,
        ),
        Resource::Events => rendered(ledger.events(filter), render::event),
        Resource::Changes => rendered(ledger.changes(filter), render::change),
    })
}

fn key_in(cursor: &str) -> Result<Key, ApiError> {
    let key: Option<Key> =
        hex::decode(cursor).ok().and_then(|json| serde_json::from_slice(&json).ok());
    key.filter(|key| !(key.0.contains('\0') || key.1.contains('\0')))
        .ok_or_else(|| ApiError::bad_request("continue: is not the metadata.continue of a page"))
}

/// Lists objects by namespace and name; events and changes, oldest first.
#[utoipa::path(
    get,
    path = "/v1/{resource}",
    params(("resource" = Resource, Path), Selection),
    responses((status = OK, body = schemas::List))
)]
pub async fn list(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path(plural): Path<String>,
    Query(Selection { namespace, name, limit, cursor }): Query<Selection>,
) -> Result<Response, ApiError> {
    let (resource, mut filter) = select(&session, &plural, namespace, name)?;
    if limit.is_some_and(|limit| !(1..=PAGE_MAX).contains(&limit)) {
        return Err(ApiError::bad_request(format!("limit: must be 1 to {PAGE_MAX}")));
    }
    // One more than the page shows whether there is another.
    filter.limit = limit.map(|limit| limit + 1);
    filter.after = cursor.as_deref().filter(|cursor| !cursor.is_empty()).map(key_in).transpose()?;

    let turn = gateway.long_read().await?;
    let mut objects = objects(&gateway.ledger, resource, &filter).await?;
    // An error before the first item can still be an answer of its own.
    let first = objects.try_next().await?;
    let rest = if first.is_some() { objects } else { stream::empty().boxed() };
    let (sender, mut pieces) = mpsc::channel(PIECES_WAITING);
    tokio::spawn(async move {
        write_list(stream::iter(first.map(Ok)).chain(rest).boxed(), limit, &sender).await;
        drop(turn);
    });
    let body = Body::from_stream(stream::poll_fn(move |context| pieces.poll_recv(context)));
    Ok(([(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// In pieces, so that a large list costs the gateway no memory. A list that is broken off is not
/// valid JSON, so a client cannot take a part for the whole.
async fn write_list(
    mut objects: Records<Value>,
    limit: Option<u32>,
    sender: &mpsc::Sender<berth_ledger::Result<Vec<u8>>>,
) -> Option<()> {
    let send = async |piece| sender.send_timeout(piece, STALL_MAX).await.ok();
    let (mut bytes, mut end) = (Vec::from(render::LIST_START), render::LIST_END.to_owned());
    let (mut count, mut last) = (0, Key::default());
    while let Some(next) = objects.next().await {
        let (key, object) = match next {
            Ok(next) => next,
            Err(error) => return send(Err(error)).await,
        };
        if limit == Some(count as u32) {
            end = format!(
                r#"],"metadata":{}}}"#,
                json!({"continue": hex::encode(json!(last).to_string())})
            );
            continue;
        }
        bytes.extend((count > 0).then_some(b','));
        serde_json::to_writer(&mut bytes, &object).ok()?;
        (count, last) = (count + 1, key);
        if bytes.len() >= PIECE_BYTES {
            send(Ok(std::mem::take(&mut bytes))).await?;
        }
    }
    bytes.extend(end.bytes());
    send(Ok(bytes)).await
}
