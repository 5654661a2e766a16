//! Lists of objects, whole or a page at a time.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use berth_api::{List, NextPage, Resource};
use berth_ledger::{Filter, Key, Ledger, Records};
use berth_manifest::render;
use berth_model::access::Caller;
use berth_model::object::Kind;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::concurrency::{ConcurrencyLimit, Permit};
use crate::error::ApiError;
use crate::{Gateway, GatewayState, permission};

const PAGE_MAX: u32 = 5000;
/// Each read takes one of the gateway's ten connections to Postgres, and writes need some too. A
/// long read lasts as long as its client takes; a short read never waits for its client.
pub const LONG_READS_MAX: usize = 5;
pub const SHORT_READS_MAX: usize = 3;
pub const READS_PER_TOKEN: usize = 2;
/// A list up to this size is read whole before any of it is sent.
const SHORT_LIST_BYTES: usize = 4 << 20;
const PERMIT_TIMEOUT: Duration = Duration::from_secs(20);
/// A client that reads nothing for this long is dropped, which frees its connection to Postgres.
pub const STALL_MAX: Duration = Duration::from_secs(15);
/// A response is sent in chunks of about this size, with a bounded number queued for the client.
pub const CHUNK_BYTES: usize = 64 << 10;
pub const CHUNKS_QUEUED: usize = 4;

async fn read_permit(limit: &ConcurrencyLimit, caller: &Caller) -> Result<Permit, ApiError> {
    let permit = limit.acquire_within(&caller.name, PERMIT_TIMEOUT).await;
    permit.ok_or_else(|| ApiError::too_many("too many lists are being read at once"))
}

impl Gateway {
    pub async fn short_read(&self, caller: &Caller) -> Result<Permit, ApiError> {
        read_permit(&self.short_reads, caller).await
    }

    pub async fn long_read(&self, caller: &Caller) -> Result<Permit, ApiError> {
        read_permit(&self.long_reads, caller).await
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
    /// For pods: list those that have been deleted and have yet to stop, in place of the others.
    #[serde(default)]
    terminating: bool,
}

/// Parses a selection, and narrows it to what `auth` may see.
pub fn select(
    auth: &Authenticated,
    plural: &str,
    namespace: Option<String>,
    name: Option<String>,
) -> Result<(Resource, Filter), ApiError> {
    let resource = Resource::ALL.into_iter().find(|resource| resource.plural() == plural);
    let resource = resource.ok_or_else(|| ApiError::not_found("there is no such route"))?;
    if namespace.iter().chain(&name).any(|text| text.contains('\0')) {
        return Err(ApiError::bad_request("a name cannot hold a NUL character"));
    }
    Ok((resource, permission::visible(auth.caller(), resource, namespace, name)?))
}

fn rendered<T: 'static>(records: Records<T>, render: fn(&T) -> Value) -> Records<Value> {
    records.map_ok(move |(key, record)| (key, render(&record))).boxed()
}

/// Dropping the stream stops the query, but only once Postgres has begun to send. Until then, the
/// query keeps `permit` even if the caller hangs up.
pub async fn objects(
    ledger: &Ledger,
    permit: &Permit,
    resource: Resource,
    filter: Filter,
) -> Result<Records<Value>, ApiError> {
    let ledger = ledger.clone();
    permit
        .run(async move {
            let mut objects = Box::pin(query(&ledger, resource, &filter).await?.peekable());
            objects.as_mut().peek().await;
            Ok(objects as Records<Value>)
        })
        .await
}

async fn query(
    ledger: &Ledger,
    resource: Resource,
    filter: &Filter,
) -> Result<Records<Value>, ApiError> {
    let stored = |kind| rendered(ledger.stored_objects(kind, filter), render::stored);
    Ok(match resource {
        Resource::Pods if filter.terminating => {
            rendered(ledger.terminating_pods(filter), render::terminating_pod)
        }
        Resource::Nodes => rendered(ledger.nodes(filter).await?, render::node),
        Resource::Devices => rendered(ledger.devices(filter), render::device),
        Resource::Pods => rendered(ledger.pods(filter), render::pod),
        Resource::Jobs => rendered(ledger.jobs(filter), render::job),
        Resource::Queues => rendered(ledger.queues(filter).await?, render::queue),
        Resource::QueueBindings => rendered(ledger.bindings(filter, None), render::binding),
        Resource::Reservations => {
            rendered(ledger.reservation_records(filter).await?, render::reservation)
        }
        Resource::Rules => rendered(ledger.rule_records(filter), render::rule),
        Resource::PriorityClasses => stored(Kind::PriorityClass),
        Resource::Secrets => stored(Kind::Secret),
        Resource::ConfigMaps => stored(Kind::ConfigMap),
        Resource::Events => rendered(ledger.events(filter), render::event),
        Resource::Changes => rendered(ledger.audit_log(filter), render::change),
    })
}

fn parse_cursor(cursor: &str) -> Result<Key, ApiError> {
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
    responses((status = OK, body = List))
)]
pub async fn list(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(plural): Path<String>,
    Query(Selection { namespace, name, limit, cursor, terminating }): Query<Selection>,
) -> Result<Response, ApiError> {
    let (resource, mut filter) = select(&auth, &plural, namespace, name)?;
    if limit.is_some_and(|limit| !(1..=PAGE_MAX).contains(&limit)) {
        return Err(ApiError::bad_request(format!("limit: must be 1 to {PAGE_MAX}")));
    }
    // Reading one extra object shows whether there is a next page.
    filter.limit = limit.map(|limit| limit + 1);
    filter.after =
        cursor.as_deref().filter(|cursor| !cursor.is_empty()).map(parse_cursor).transpose()?;
    filter.terminating = terminating;

    let open = async |permit: &Permit| {
        let objects = objects(&gateway.ledger, permit, resource, filter.clone()).await?;
        Ok::<_, ApiError>(ListWriter::new(objects, limit))
    };
    let json = [(header::CONTENT_TYPE, "application/json")];

    let short_permit = gateway.short_read(auth.caller()).await?;
    let mut list = open(&short_permit).await?;
    let mut first = list.next_chunk(SHORT_LIST_BYTES).await?;
    drop(short_permit);
    if list.is_done {
        return Ok((json, first).into_response());
    }
    let permit = match gateway.long_reads.try_acquire(&auth.caller().name) {
        Some(permit) => permit,
        None => {
            // The list must not keep its connection while waiting for a permit, so it starts again.
            drop((list, first));
            let permit = gateway.long_read(auth.caller()).await?;
            list = open(&permit).await?;
            first = list.next_chunk(CHUNK_BYTES).await?;
            permit
        }
    };
    let (sender, mut chunks) = mpsc::channel(CHUNKS_QUEUED);
    tokio::spawn(async move {
        list.send_rest(first, &sender).await;
        drop(permit);
    });
    Ok((json, Body::from_stream(stream::poll_fn(move |context| chunks.poll_recv(context))))
        .into_response())
}

/// Writes a [`List`] in chunks, so that a large one costs the gateway no memory. A truncated list
/// is not valid JSON, so a client cannot take a part for the whole.
struct ListWriter {
    objects: Records<Value>,
    limit: Option<u32>,
    count: u32,
    last: Key,
    is_done: bool,
}

impl ListWriter {
    fn new(objects: Records<Value>, limit: Option<u32>) -> Self {
        Self { objects, limit, count: 0, last: Key::default(), is_done: false }
    }

    /// Every chunk but the last has at least `size` bytes.
    async fn next_chunk(&mut self, size: usize) -> berth_ledger::Result<Vec<u8>> {
        let mut bytes = if self.count == 0 { Vec::from(render::LIST_START) } else { Vec::new() };
        let mut end = render::LIST_END.to_owned();
        while let Some((key, object)) = self.objects.try_next().await? {
            if self.limit == Some(self.count) {
                let cursor = hex::encode(json!(self.last).to_string());
                end = format!(r#"],"metadata":{}}}"#, json!(NextPage { cursor }));
                continue;
            }
            if self.count > 0 {
                bytes.push(b',');
            }
            serde_json::to_writer(&mut bytes, &object)?;
            self.count += 1;
            self.last = key;
            if bytes.len() >= size {
                return Ok(bytes);
            }
        }
        self.is_done = true;
        bytes.extend(end.bytes());
        Ok(bytes)
    }

    async fn send_rest(
        mut self,
        first: Vec<u8>,
        sender: &mpsc::Sender<berth_ledger::Result<Vec<u8>>>,
    ) -> Option<()> {
        // The first chunk is split, since the client has only [`STALL_MAX`] to read each.
        for chunk in first.chunks(CHUNK_BYTES) {
            sender.send_timeout(Ok(chunk.to_vec()), STALL_MAX).await.ok()?;
        }
        drop(first);
        while !self.is_done {
            let chunk = self.next_chunk(CHUNK_BYTES).await;
            self.is_done |= chunk.is_err();
            sender.send_timeout(chunk, STALL_MAX).await.ok()?;
        }
        Some(())
    }
}
