//! One pod's output and fate as a stream, and passing it a Ctrl-C.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use berth_bus::Topic;
use berth_ledger::{Filter, OutputPiece};
use berth_model::access::TokenRole;
use berth_model::pod::Outcome;
use berth_model::records::PodRecord;
use berth_model::run::{ContainerState, LogLine};
use futures_util::{TryStreamExt, stream};
use serde::Deserialize;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use utoipa::IntoParams;
use uuid::Uuid;

use crate::api::{Cursor, LogEvent, Resource};
use crate::auth::Session;
use crate::error::ApiError;
use crate::hub::Subject;
use crate::lists::{STALL_MAX, select};
use crate::{Gateway, Shared};

/// Why a pod waits is not in the journal.
const LOOK_WHILE_WAITING: Duration = Duration::from_millis(400);
const LOOK_EVERY: Duration = Duration::from_secs(2);
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(10);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Wanted {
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
    params(("namespace" = String, Path), ("name" = String, Path), Wanted),
    responses((status = OK, body = LogEvent, content_type = "application/x-ndjson"))
)]
pub async fn logs(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path((namespace, name)): Path<(String, String)>,
    Query(wanted): Query<Wanted>,
) -> Result<Response, ApiError> {
    session.require(&TokenRole::PEOPLE, "read a pod's output")?;
    let missing = format!("pod {name:?} was not found in namespace {namespace:?}");
    let (_, filter) = select(&session, Resource::Pods.plural(), Some(namespace), Some(name))?;
    let pod = gateway.ledger.pods(&filter).try_next().await?.map(|(_, pod)| pod);
    let uid = wanted
        .uid
        .or(pod.as_ref().map(|pod| pod.stored.uid))
        .ok_or_else(|| ApiError::not_found(missing))?;
    let last_run = pod.map_or(0, |pod| pod.attempt - i32::from(pod.node.is_none()));
    let cursor = wanted
        .after
        .unwrap_or(Cursor { attempt: last_run - i32::from(wanted.previous), offset: 0 });
    let place = gateway.admit_watch(&session)?;

    let (sender, mut lines) = mpsc::channel(8);
    let (stirs, shutdown, reader) =
        (gateway.hub.listen(Subject::Pod(uid)), gateway.shutdown.clone(), sender.clone());
    let filter = Filter { uids: Some(vec![uid]), ..filter };
    let mut teller = Teller {
        gateway,
        session,
        wanted,
        filter,
        uid,
        cursor,
        sender,
        said: Vec::new(),
        spoke: Instant::now(),
    };
    tokio::spawn(async move {
        // After an error the stream just ends, and opening the next says what is wrong.
        tokio::select! {
            _ = teller.run(stirs) => {}
            () = reader.closed() => {}
            () = shutdown.cancelled() => {}
        }
        drop(place);
    });
    let lines = stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(Ok::<String, std::io::Error>))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

struct Teller {
    gateway: Arc<Gateway>,
    session: Session,
    wanted: Wanted,
    filter: Filter,
    uid: Uuid,
    cursor: Cursor,
    sender: mpsc::Sender<String>,
    /// How the pod stood at the last look.
    said: Vec<LogEvent>,
    spoke: Instant,
}

impl Teller {
    async fn run(&mut self, mut stirs: watch::Receiver<()>) -> Result<(), ApiError> {
        let mut checked = Instant::now();
        loop {
            // Read first: all that a pod printed is stored before its end is.
            let Some((_, pod)) = self.gateway.ledger.pods(&self.filter).try_next().await? else {
                return self.send(&[LogEvent::Deleted]).await;
            };
            let standing = standing(&pod);
            let news: Vec<LogEvent> =
                standing.iter().filter(|event| !self.said.contains(event)).cloned().collect();
            self.said = standing;
            self.send(&news).await?;
            self.pass_on_output().await?;
            match pod.outcome {
                Some(outcome) => return self.send(&[ending(outcome, pod)]).await,
                None if !self.wanted.follow => return self.send(&[LogEvent::Synced]).await,
                None if self.spoke.elapsed() > KEEP_ALIVE_EVERY => {
                    self.send(&[LogEvent::Synced]).await?
                }
                None => {}
            }
            let _ = timeout(
                if pod.node.is_none() { LOOK_WHILE_WAITING } else { LOOK_EVERY },
                stirs.changed(),
            )
            .await;
            if checked.elapsed() > LOOK_EVERY {
                self.session.check_again(&self.gateway).await?;
                checked = Instant::now();
            }
        }
    }

    async fn pass_on_output(&mut self) -> Result<(), ApiError> {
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
        let known = if attempt == self.cursor.attempt { self.cursor.offset } else { 0 };
        let gap = LogEvent::Notice {
            message: "some output here was more than Berth keeps, and is left out".into(),
        };
        let mut events = Vec::from_iter((start > known).then_some(gap));
        self.cursor = Cursor { attempt, offset: start };
        for line in lines.split_inclusive('\n') {
            self.cursor.offset += line.len() as i64;
            let Ok(LogLine { container, is_stderr, data }) = serde_json::from_str(line) else {
                continue;
            };
            if self.cursor.offset > known
                && self.wanted.container.as_ref().is_none_or(|own| *own == container)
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
        self.spoke = Instant::now();
        let sent =
            self.sender.send_timeout(lines.map_err(berth_ledger::Error::from)?, STALL_MAX).await;
        sent.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the output is not being read"))
    }
}

fn standing(pod: &PodRecord) -> Vec<LogEvent> {
    let uid = pod.stored.uid;
    let Some(node) = pod.node.clone() else {
        let reason = pod.reason.as_ref().filter(|_| pod.outcome.is_none());
        return vec![LogEvent::Waiting {
            uid,
            message: reason.map(|reason| reason.message.clone()),
        }];
    };
    let containers = pod.status.iter().flat_map(|status| &status.containers);
    let held_up = containers.filter_map(|own| match &own.state {
        ContainerState::Waiting(why) if why != "PodInitializing" => {
            Some(format!("container {} waits: {why}", own.name))
        }
        _ => None,
    });
    let evicted = pod
        .is_leaving
        .then(|| "it has been evicted, and will wait again once it has stopped".to_owned());
    let notices =
        held_up.chain(pod.status.as_ref().and_then(|status| status.overrun.clone())).chain(evicted);
    let placed = LogEvent::Placed { uid, node, attempt: pod.attempt };
    [placed].into_iter().chain(notices.map(|message| LogEvent::Notice { message })).collect()
}

fn ending(outcome: Outcome, pod: PodRecord) -> LogEvent {
    let status = pod.status.filter(|status| status.outcome.is_some());
    let message = match &status {
        None if outcome == Outcome::Failed => {
            Some("it was ended from outside, as when its node is deleted".to_owned())
        }
        status => {
            status.as_ref().and_then(|status| status.trouble.clone()).map(|(_, message)| message)
        }
    };
    let has_failed = outcome == Outcome::Failed;
    // One that was failed from outside may have answered its SIGTERM with 0.
    let exit_code = status.as_ref().and_then(|status| status.exit_code).filter(|code| *code != 0);
    let reason = status.and_then(|status| status.trouble).map(|(reason, _)| reason);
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
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<bool>, ApiError> {
    session.require(&[TokenRole::Administrator, TokenRole::User], "interrupt a pod")?;
    select(&session, Resource::Pods.plural(), Some(namespace.clone()), Some(name.clone()))?;
    let is_running = gateway.ledger.interrupt(&namespace, &name).await?;
    gateway.bus.announce(Topic::Objects).await;
    Ok(Json(is_running))
}
