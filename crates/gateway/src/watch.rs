//! A list, and then its changes as they come.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use berth_api::{Event, EventKind, Resource, identity_of};
use berth_bus::{NotificationListener, Topic};
use berth_ledger::{Filter, Stale};
use berth_model::{HashMap, HashSet};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::concurrency::Permit;
use crate::error::ApiError;
use crate::lists::{CHUNK_BYTES, CHUNKS_QUEUED, STALL_MAX, objects, select};
use crate::{Gateway, GatewayState};

pub const WATCHES_PER_TOKEN: usize = 64;
const SECONDS_MAX: u64 = 3600;
const POLL_EVERY: Duration = Duration::from_secs(1);
const PAUSE_MIN: Duration = Duration::from_millis(50);
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(15);

impl Gateway {
    pub fn admit_watch(&self, auth: &Authenticated) -> Result<Permit, ApiError> {
        self.watches.try_acquire(&auth.caller().name).ok_or_else(|| {
            ApiError::too_many(format!(
                "a token may have {WATCHES_PER_TOKEN} watches and streams of output at once"
            ))
        })
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Selection {
    /// Default: every namespace that the token may see.
    namespace: Option<String>,
    name: Option<String>,
    /// The stream ends after this long. Default: an hour.
    #[param(minimum = 1, maximum = 3600)]
    timeout_seconds: Option<u64>,
}

/// Streams a list, and then its changes, one Event a line.
///
/// It begins with an ADDED for each object, and a SYNCED. Changes that come close together are
/// given as one. A client that loses the stream starts another, and compares.
#[utoipa::path(
    get,
    path = "/v1/watch/{resource}",
    params(("resource" = Resource, Path), Selection),
    responses((status = OK, body = Event, content_type = "application/x-ndjson"))
)]
pub async fn watch(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(plural): Path<String>,
    Query(Selection { namespace, name, timeout_seconds }): Query<Selection>,
) -> Result<Response, ApiError> {
    let (resource, filter) = select(&auth, &plural, namespace, name)?;
    if resource == Resource::Changes {
        return Err(ApiError::bad_request("changes can be listed, but not watched"));
    }
    let seconds = timeout_seconds.unwrap_or(SECONDS_MAX);
    if !(1..=SECONDS_MAX).contains(&seconds) {
        return Err(ApiError::bad_request(format!("timeoutSeconds: must be 1 to {SECONDS_MAX}")));
    }
    let permit = gateway.admit_watch(&auth)?;
    let notifications = gateway.bus.listen(&[Topic::Objects, Topic::Placed, Topic::Finished]).await;
    let notifications =
        notifications.map_err(|error| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error))?;

    let (sender, mut chunks) = mpsc::channel(CHUNKS_QUEUED);
    let shutdown = gateway.shutdown.clone();
    let reader = sender.clone();
    let mut watcher = Watcher {
        gateway,
        auth,
        resource,
        filter,
        sender,
        unsent: Vec::new(),
        sent: HashMap::default(),
        hasher: RandomState::new(),
    };
    tokio::spawn(async move {
        tokio::select! {
            Err(error) = watcher.run(notifications) => {
                let _ = watcher.send(EventKind::Error, json!(error.problem)).await;
            }
            () = tokio::time::sleep(Duration::from_secs(seconds)) => {}
            () = reader.closed() => {}
            () = shutdown.cancelled() => {}
        }
        drop(permit);
    });
    let chunks = stream::poll_fn(move |context| chunks.poll_recv(context));
    let body = Body::from_stream(chunks.map(Ok::<_, std::io::Error>));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

/// What was last sent to the client for one object.
struct Sent {
    digest: u64,
    /// The object's kind and names as JSON, for its `DELETED` event.
    tombstone: String,
}

struct Watcher {
    gateway: Arc<Gateway>,
    auth: Authenticated,
    resource: Resource,
    filter: Filter,
    sender: mpsc::Sender<Vec<u8>>,
    unsent: Vec<u8>,
    sent: HashMap<String, Sent>,
    hasher: RandomState,
}

impl Watcher {
    async fn run(
        &mut self,
        mut notifications: NotificationListener,
    ) -> Result<std::convert::Infallible, ApiError> {
        let mut watch = self.gateway.ledger.watch(self.resource == Resource::Pods);
        let mut synced_at: Option<Instant> = None;
        loop {
            notifications.clear();
            let started = Instant::now();
            self.auth.revalidate(&self.gateway).await?;
            let has_changed = match watch.next().await? {
                Stale::Nothing => false,
                Stale::Pods(uids) => self.send_differences(Some(uids)).await?,
                Stale::Everything => self.send_differences(None).await?,
            };
            if has_changed || synced_at.is_none_or(|at| at.elapsed() > KEEP_ALIVE_EVERY) {
                self.send(EventKind::Synced, Value::Null).await?;
                synced_at = Some(Instant::now());
            }
            // However busy the cluster, a watch works for at most a third of the time.
            tokio::time::sleep((2 * started.elapsed()).max(PAUSE_MIN)).await;
            notifications.wait(POLL_EVERY).await;
        }
    }

    /// Reads the list again, or only the pods `among`, and sends the differences. Returns whether
    /// there were any.
    async fn send_differences(&mut self, among: Option<Vec<uuid::Uuid>>) -> Result<bool, ApiError> {
        let mut missing: HashSet<String> = match &among {
            Some(uids) => uids
                .iter()
                .map(ToString::to_string)
                .filter(|uid| self.sent.contains_key(uid))
                .collect(),
            None => self.sent.keys().cloned().collect(),
        };
        let permit = self.gateway.long_read(self.auth.caller()).await?;
        let filter = Filter { uids: among, ..self.filter.clone() };
        let mut objects = objects(&self.gateway.ledger, &permit, self.resource, filter).await?;
        let mut has_changed = false;
        while let Some((_, object)) = objects.try_next().await? {
            let identity = identity_of(&object);
            let digest = self.hasher.hash_one(&object);
            missing.remove(identity);
            let kind = match self
                .sent
                .insert(identity.to_owned(), Sent { digest, tombstone: tombstone_of(&object) })
            {
                None => EventKind::Added,
                Some(before) if before.digest != digest => EventKind::Modified,
                Some(_) => continue,
            };
            has_changed = true;
            self.send(kind, object).await?;
        }
        for identity in &missing {
            let tombstone =
                self.sent.remove(identity).map(|sent| sent.tombstone).unwrap_or_default();
            self.send(EventKind::Deleted, serde_json::from_str(&tombstone).unwrap_or_default())
                .await?;
        }
        Ok(has_changed || !missing.is_empty())
    }

    async fn send(&mut self, kind: EventKind, object: Value) -> Result<(), ApiError> {
        let is_last = matches!(kind, EventKind::Synced | EventKind::Error);
        serde_json::to_writer(&mut self.unsent, &Event { kind, object })
            .map_err(berth_ledger::Error::from)?;
        self.unsent.push(b'\n');
        if !is_last && self.unsent.len() < CHUNK_BYTES {
            return Ok(());
        }
        let sent = self.sender.send_timeout(std::mem::take(&mut self.unsent), STALL_MAX).await;
        sent.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the watch is not being read"))
    }
}

fn tombstone_of(object: &Value) -> String {
    let mut metadata = object["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|field, _| ["name", "namespace", "uid"].contains(&field.as_str()));
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata})
        .to_string()
}
