//! Lists of objects, whole or a page at a time.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use berth_ledger::{Filter, Key, Ledger, Records};
use berth_manifest::render;
use berth_model::access::Caller;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use utoipa::IntoParams;

use crate::api::Resource;
use crate::auth::Session;
use crate::error::ApiError;
use crate::turns::{Turn, Turns};
use crate::{Gateway, Shared, permission, schemas};

const PAGE_MAX: u32 = 5000;
/// Each holds one of the gateway's ten connections to Postgres, and writes need some too. A long read
/// lasts as long as its reader takes, and a short one never waits for its reader.
pub const LONG_READS_MAX: usize = 5;
pub const SHORT_READS_MAX: usize = 3;
pub const READS_PER_TOKEN: usize = 2;
/// A list of this size is read whole before any of it is sent.
const SHORT_LIST_BYTES: usize = 4 << 20;
const TURN_WITHIN: Duration = Duration::from_secs(20);
/// A reader that takes nothing for this long is dropped, and gives its connection back.
pub const STALL_MAX: Duration = Duration::from_secs(15);
/// An answer is sent in pieces of about this size, and only so many wait for its reader.
pub const PIECE_BYTES: usize = 64 << 10;
pub const PIECES_WAITING: usize = 4;

async fn turn_to_read(turns: &Turns, caller: &Caller) -> Result<Turn, ApiError> {
    let turn = turns.take_within(&caller.name, TURN_WITHIN).await;
    turn.ok_or_else(|| ApiError::too_many("too many lists are being read at once"))
}

impl Gateway {
    pub async fn short_read(&self, caller: &Caller) -> Result<Turn, ApiError> {
        turn_to_read(&self.short_reads, caller).await
    }

    pub async fn long_read(&self, caller: &Caller) -> Result<Turn, ApiError> {
        turn_to_read(&self.long_reads, caller).await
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

fn rendered<T: 'static>(records: Records<T>, render: fn(&T) -> Value) -> Records<Value> {
    records.map_ok(move |(key, record)| (key, render(&record))).boxed()
}

/// A list that is broken off stops its query, but only once Postgres has begun to send. Until then,
/// the query keeps `turn` even if the caller hangs up.
pub async fn objects(
    ledger: &Ledger,
    turn: &Turn,
    resource: Resource,
    filter: Filter,
) -> Result<Records<Value>, ApiError> {
    let ledger = ledger.clone();
    turn.run(async move {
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
        Resource::Rules => rendered(ledger.rule_records(filter), render::rule),
        Resource::PriorityClasses => rendered(
            ledger.stored_objects(berth_model::object::Kind::PriorityClass, filter),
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
    Query(Selection { namespace, name, limit, cursor, terminating }): Query<Selection>,
) -> Result<Response, ApiError> {
    let (resource, mut filter) = select(&session, &plural, namespace, name)?;
    if limit.is_some_and(|limit| !(1..=PAGE_MAX).contains(&limit)) {
        return Err(ApiError::bad_request(format!("limit: must be 1 to {PAGE_MAX}")));
    }
    // One more than the page shows whether there is another.
    filter.limit = limit.map(|limit| limit + 1);
    filter.after = cursor.as_deref().filter(|cursor| !cursor.is_empty()).map(key_in).transpose()?;
    filter.terminating = terminating;

    let open = async |turn: &Turn| {
        let objects = objects(&gateway.ledger, turn, resource, filter.clone()).await?;
        Ok::<_, ApiError>(ListWriter::new(objects, limit))
    };
    let json = [(header::CONTENT_TYPE, "application/json")];

    let short_turn = gateway.short_read(session.caller()).await?;
    let mut list = open(&short_turn).await?;
    let mut first = list.next_piece(SHORT_LIST_BYTES).await?;
    drop(short_turn);
    if list.is_over {
        return Ok((json, first).into_response());
    }
    let turn = match gateway.long_reads.try_take(&session.caller().name) {
        Some(turn) => turn,
        None => {
            // It may not keep its connection while it waits, so it begins again.
            drop((list, first));
            let turn = gateway.long_read(session.caller()).await?;
            list = open(&turn).await?;
            first = list.next_piece(PIECE_BYTES).await?;
            turn
        }
    };
    let (sender, mut pieces) = mpsc::channel(PIECES_WAITING);
    tokio::spawn(async move {
        list.send_rest(first, &sender).await;
        drop(turn);
    });
    Ok((json, Body::from_stream(stream::poll_fn(move |context| pieces.poll_recv(context))))
        .into_response())
}

/// Writes a list in pieces, so that a large one costs the gateway no memory. A list that is broken
/// off is not valid JSON, so a client cannot take a part for the whole.
struct ListWriter {
    objects: Records<Value>,
    limit: Option<u32>,
    count: u32,
    last: Key,
    is_over: bool,
}

impl ListWriter {
    fn new(objects: Records<Value>, limit: Option<u32>) -> Self {
        Self { objects, limit, count: 0, last: Key::default(), is_over: false }
    }

    /// At least `size` bytes, unless it is the last.
    async fn next_piece(&mut self, size: usize) -> berth_ledger::Result<Vec<u8>> {
        let mut bytes = if self.count == 0 { Vec::from(render::LIST_START) } else { Vec::new() };
        let mut end = render::LIST_END.to_owned();
        while let Some((key, object)) = self.objects.try_next().await? {
            if self.limit == Some(self.count) {
                let cursor = hex::encode(json!(self.last).to_string());
                end = format!(r#"],"metadata":{}}}"#, json!({"continue": cursor}));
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
        self.is_over = true;
        bytes.extend(end.bytes());
        Ok(bytes)
    }

    async fn send_rest(
        mut self,
        first: Vec<u8>,
        sender: &mpsc::Sender<berth_ledger::Result<Vec<u8>>>,
    ) -> Option<()> {
        // In small pieces, since each has only so long to be taken.
        for piece in first.chunks(PIECE_BYTES) {
            sender.send_timeout(Ok(piece.to_vec()), STALL_MAX).await.ok()?;
        }
        drop(first);
        while !self.is_over {
            let piece = self.next_piece(PIECE_BYTES).await;
            self.is_over |= piece.is_err();
            sender.send_timeout(piece, STALL_MAX).await.ok()?;
        }
        Some(())
    }
}
