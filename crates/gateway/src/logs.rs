//! Streams one pod's output and state, and passes a Ctrl-C on to the pod.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_api::{Cursor, LogEvent, Resource};
use berth_bus::Topic;
use berth_ledger::{Filter, OutputPiece};
use berth_model::access::TokenRole;
use berth_model::pod::Outcome;
use berth_model::records::PodRecord;
use berth_model::run::{ContainerState, LogLine, RunStatus};
use berth_model::signals::explain_exit_code;
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use utoipa::IntoParams;
use uuid::Uuid;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::lists::{STALL_MAX, select};
use crate::notifier::Watched;
use crate::{Gateway, GatewayState};

/// A waiting pod is polled more often, since the journal does not record why it waits.
const POLL_WHILE_WAITING: Duration = Duration::from_millis(400);
const POLL_EVERY: Duration = Duration::from_secs(2);
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct LogOptions {
    /// Go on until the pod ends.
    #[serde(default)]
    follow: bool,
    /// Default: all.
    container: Option<String>,
    /// Begin with the run before its last eviction.
    #[serde(default)]
    previous: bool,
    /// The `cursor` of the last output that arrived.
    #[param(value_type = Option<String>)]
    after: Option<Cursor>,
    /// If given, a pod of this name with another UID counts as deleted.
    #[param(value_type = Option<String>, format = "uuid")]
    uid: Option<Uuid>,
}

/// Streams what a pod prints, and what becomes of it, one LogEvent a line.
#[utoipa::path(
    get,
    path = "/v1/logs/{namespace}/{name}",
    params(("namespace" = String, Path), ("name" = String, Path), LogOptions),
    responses((status = OK, body = LogEvent, content_type = "application/x-ndjson"))
)]
pub async fn logs(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
    Query(options): Query<LogOptions>,
) -> Result<Response, ApiError> {
    auth.require(&TokenRole::PEOPLE, "read a pod's output")?;
    let missing = format!("pod {name:?} was not found in namespace {namespace:?}");
    let (_, filter) = select(&auth, Resource::Pods.plural(), Some(namespace), Some(name))?;
    let pod = gateway.ledger.pods(&filter).try_next().await?.map(|(_, pod)| pod);
    let uid = options
        .uid
        .or(pod.as_ref().map(|pod| pod.stored.uid))
        .ok_or_else(|| ApiError::not_found(missing))?;
    let last_run = pod.map_or(0, |pod| pod.attempt - i32::from(pod.node.is_none()));
    let cursor = options
        .after
        .unwrap_or(Cursor { attempt: last_run - i32::from(options.previous), offset: 0 });
    let permit = gateway.admit_watch(&auth)?;

    let (sender, mut lines) = mpsc::channel(8);
    let changes = gateway.notifier.subscribe(Watched::Pod(uid));
    let shutdown = gateway.shutdown.clone();
    let reader = sender.clone();
    let filter = Filter { uids: Some(vec![uid]), ..filter };
    let mut log_stream = LogStream {
        gateway,
        auth,
        options,
        filter,
        uid,
        cursor,
        sender,
        last_state: Vec::new(),
        last_sent_at: Instant::now(),
    };
    tokio::spawn(async move {
        // After an error the stream just ends. The client's next request then gets the error.
        tokio::select! {
            _ = log_stream.run(changes) => {}
            () = reader.closed() => {}
            () = shutdown.cancelled() => {}
        }
        drop(permit);
    });
    let lines = stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(Ok::<String, std::io::Error>))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

struct LogStream {
    gateway: Arc<Gateway>,
    auth: Authenticated,
    options: LogOptions,
    filter: Filter,
    uid: Uuid,
    cursor: Cursor,
    sender: mpsc::Sender<String>,
    /// The events that described the pod's state at the last poll.
    last_state: Vec<LogEvent>,
    last_sent_at: Instant,
}

impl LogStream {
    async fn run(&mut self, mut changes: watch::Receiver<()>) -> Result<(), ApiError> {
        let mut validated_at = Instant::now();
        let mut has_synced = false;
        loop {
            // Read the pod before its output: all the output is stored before the pod's end is.
            let Some((_, pod)) = self.gateway.ledger.pods(&self.filter).try_next().await? else {
                return self.send(&[LogEvent::Deleted]).await;
            };
            let state = state_events(&pod);
            let new_events: Vec<LogEvent> =
                state.iter().filter(|event| !self.last_state.contains(event)).cloned().collect();
            self.last_state = state;
            self.send(&new_events).await?;
            self.send_output().await?;
            match pod.outcome {
                Some(outcome) => return self.send(&[end_event(outcome, pod)]).await,
                None if !self.options.follow => return self.send(&[LogEvent::Synced]).await,
                None if !has_synced || self.last_sent_at.elapsed() > KEEP_ALIVE_EVERY => {
                    has_synced = true;
                    self.send(&[LogEvent::Synced]).await?
                }
                None => {}
            }
            let _ = timeout(
                if pod.node.is_none() { POLL_WHILE_WAITING } else { POLL_EVERY },
                changes.changed(),
            )
            .await;
            if validated_at.elapsed() > POLL_EVERY {
                self.auth.revalidate(&self.gateway).await?;
                validated_at = Instant::now();
            }
        }
    }

    async fn send_output(&mut self) -> Result<(), ApiError> {
        loop {
            let Cursor { attempt, offset } = self.cursor;
            let pieces = self.gateway.ledger.output_after(self.uid, attempt, offset).await?;
            if pieces.is_empty() {
                return Ok(());
            }
            for piece in pieces {
                let events = self.events_of(piece);
                self.send(&events).await?;
            }
        }
    }

    fn events_of(&mut self, OutputPiece { attempt, start, lines }: OutputPiece) -> Vec<LogEvent> {
        let sent_offset = if attempt == self.cursor.attempt { self.cursor.offset } else { 0 };
        let gap = LogEvent::Notice {
            message: "some output here was more than Berth keeps, and is left out".into(),
        };
        let mut events = Vec::new();
        if start > sent_offset {
            events.push(gap);
        }
        self.cursor = Cursor { attempt, offset: start };
        for line in lines.split_inclusive('\n') {
            self.cursor.offset += line.len() as i64;
            let Ok(LogLine { container, is_stderr, data }) = serde_json::from_str(line) else {
                continue;
            };
            if self.cursor.offset > sent_offset
                && self.options.container.as_ref().is_none_or(|name| *name == container)
            {
                events.push(LogEvent::Output { container, is_stderr, data, cursor: self.cursor });
            }
        }
        events
    }

    async fn send(&mut self, events: &[LogEvent]) -> Result<(), ApiError> {
        if events.is_empty() {
            return Ok(());
        }
        let lines: Result<String, _> = events
            .iter()
            .map(|event| serde_json::to_string(event).map(|line| line + "\n"))
            .collect();
        self.last_sent_at = Instant::now();
        let sent =
            self.sender.send_timeout(lines.map_err(berth_ledger::Error::from)?, STALL_MAX).await;
        sent.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the output is not being read"))
    }
}

fn state_events(pod: &PodRecord) -> Vec<LogEvent> {
    let uid = pod.stored.uid;
    let Some(node) = pod.node.clone() else {
        let reason = pod.reason.as_ref().filter(|_| pod.outcome.is_none());
        return vec![LogEvent::Waiting {
            uid,
            message: reason.map(|reason| reason.message.clone()),
        }];
    };
    let containers = pod.status.iter().flat_map(|status| &status.containers);
    let waiting = containers.filter_map(|container| match &container.state {
        ContainerState::Waiting(why) if why != "PodInitializing" => {
            Some(format!("container {} waits: {why}", container.name))
        }
        _ => None,
    });
    let evicted =
        pod.is_terminating.then(|| "it has been evicted, and is being stopped".to_owned());
    let notices = waiting
        .chain(pod.status.as_ref().and_then(|status| status.gpu_memory_excess.clone()))
        .chain(evicted);
    let placed = LogEvent::Placed { uid, node, attempt: pod.attempt };
    [placed].into_iter().chain(notices.map(|message| LogEvent::Notice { message })).collect()
}

fn end_event(outcome: Outcome, pod: PodRecord) -> LogEvent {
    let status = pod.status.filter(|status| status.outcome.is_some());
    let has_failed = outcome == Outcome::Failed;
    // A command that simply exits with a code has said what there is to say.
    let needs_words = status.as_ref().is_none_or(|status| {
        status.problem.is_some() || status.exit_code.and_then(explain_exit_code).is_some()
    });
    let message =
        (has_failed && needs_words).then(|| RunStatus::cause_of_failure(status.as_ref()).1);
    // A pod that was failed from outside may have answered its SIGTERM with exit code 0.
    let exit_code = status.as_ref().and_then(|status| status.exit_code).filter(|code| *code != 0);
    let reason = status.and_then(|status| status.problem).map(|(reason, _)| reason);
    LogEvent::Ended { exit_code: exit_code.unwrap_or(has_failed.into()), reason, message }
}

/// Sends SIGINT to a pod's containers. Gives false if no agent runs it.
#[utoipa::path(
    post,
    path = "/v1/interrupt/{namespace}/{name}",
    params(("namespace" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = bool, content_type = "application/json"))
)]
pub async fn interrupt(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<bool>, ApiError> {
    auth.require(&[TokenRole::Administrator, TokenRole::User], "interrupt a pod")?;
    select(&auth, Resource::Pods.plural(), Some(namespace.clone()), Some(name.clone()))?;
    let is_running = gateway.ledger.interrupt(&namespace, &name).await?;
    gateway.bus.notify(Topic::Objects).await;
    Ok(Json(is_running))
}
