//! Joins a client's WebSocket to that of a pod's supervisor. Nodes take no connections, so both dial in.
//!
//! 1. The client's gateway makes a secret, and tells the other gateways of it.
//! 2. Whichever gateway has the node's long poll adds the secret to the node's desired state.
//! 3. The supervisor presents the secret to a gateway, which passes its connection on to the client's.

mod peers;
mod relay;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use berth_api as api;
use berth_bus::pb;
use berth_ledger::{AuditEvent, Filter, PlacedRun};
use berth_model::HashMap;
use berth_model::access::TokenRole;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::run::{DesiredState, RunId, StreamTicket};
use berth_model::workload::WorkloadKind;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;

pub use self::peers::PeerListener;
use crate::auth::{Authenticated, bearer_in};
use crate::concurrency::ConcurrencyLimit;
use crate::error::ApiError;
use crate::notifier::Watched;
use crate::{Gateway, GatewayState};

const CONCURRENT_MAX: usize = 8192;
const PER_TOKEN: usize = 128;
/// For all the jobs of one token. A step has a stream to each of its other nodes.
const PER_TOKENS_JOBS: usize = 1024;
/// How long a client waits for the pod to join.
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
/// A lost announcement delays a stream by this much.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(1);
/// How long another gateway's announcement stands, unless it is repeated.
const ANNOUNCEMENT_LIFETIME: Duration = Duration::from_secs(5);

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// A supervisor's connection, past its HTTP upgrade.
type PodConnection = Box<dyn Transport>;

enum ClientEnd {
    Here(oneshot::Sender<PodConnection>),
    Elsewhere { announcement: pb::StreamAwaited, at: Instant },
}

struct AwaitedStream {
    node: NodeId,
    run: RunId,
    client: ClientEnd,
}

pub struct Streams {
    limit: ConcurrencyLimit,
    limit_of_jobs: ConcurrencyLimit,
    peers: PeerListener,
    /// By secret.
    awaited: Mutex<HashMap<String, AwaitedStream>>,
}

impl Streams {
    pub fn new(peers: PeerListener) -> Self {
        Self {
            limit: ConcurrencyLimit::new(CONCURRENT_MAX, PER_TOKEN),
            limit_of_jobs: ConcurrencyLimit::new(CONCURRENT_MAX, PER_TOKENS_JOBS),
            peers,
            awaited: Mutex::default(),
        }
    }

    fn awaited(&self) -> MutexGuard<'_, HashMap<String, AwaitedStream>> {
        let mut awaited = self.awaited.lock();
        awaited.retain(|_, stream| match &stream.client {
            ClientEnd::Here(sender) => !sender.is_closed(),
            ClientEnd::Elsewhere { at, .. } => at.elapsed() < ANNOUNCEMENT_LIFETIME,
        });
        awaited
    }

    /// The digest then covers the tickets too.
    pub fn add_tickets(&self, node: NodeId, desired: &mut DesiredState) {
        for (secret, stream) in self.awaited().iter().filter(|(_, stream)| stream.node == node) {
            desired.streams.push(StreamTicket { run: stream.run, secret: secret.clone() });
        }
        if !desired.streams.is_empty() {
            desired.streams.sort_by(|one, other| one.secret.cmp(&other.secret));
            let secrets: String =
                desired.streams.iter().map(|ticket| ticket.secret.as_str()).collect();
            desired.digest += &hex::encode(&Sha256::digest(secrets)[..8]);
        }
    }
}

/// Follows the other gateways' announcements, and takes their calls.
pub async fn serve_peers(
    gateway: Arc<Gateway>,
    mut announcements: BoxStream<'static, pb::StreamAwaited>,
) {
    let (gateway, streams) = (&gateway, &gateway.streams);
    let following = async {
        while let Some(announcement) = announcements.next().await {
            let is_from_here = announcement.certificate == streams.peers.certificate;
            let Some(run) = RunId::parse(&announcement.run).filter(|_| !is_from_here) else {
                continue;
            };
            let (node, secret) = (NodeId(announcement.node), announcement.secret.clone());
            let client = ClientEnd::Elsewhere { announcement, at: Instant::now() };
            if streams.awaited().insert(secret, AwaitedStream { node, run, client }).is_none() {
                gateway.notifier.wake([Watched::Node(node)].into_iter());
            }
        }
    };
    let accepting = streams.peers.accept_forever(|secret, connection| {
        if let Some(AwaitedStream { client: ClientEnd::Here(client), .. }) =
            streams.awaited().remove(&secret)
        {
            let _ = client.send(connection);
        }
    });
    tokio::join!(following, accepting);
}

/// The response that accepts a WebSocket, and its connection once that has been sent.
fn upgrade(mut request: Request) -> Result<(Response, OnUpgrade), ApiError> {
    let response = create_response_with_body(&request, Body::empty);
    let response =
        response.map_err(|_| ApiError::bad_request("this route takes only a WebSocket"))?;
    Ok((response, hyper::upgrade::on(&mut request)))
}

impl Gateway {
    /// A job of several pods stands for the first of them that runs.
    async fn run_to_enter(
        &self,
        auth: &Authenticated,
        namespace: &str,
        name: &str,
    ) -> Result<PlacedRun, ApiError> {
        auth.require(&[TokenRole::Administrator, TokenRole::User], "enter a pod")?;
        let caller = auth.as_controller();
        let job = self.find_workload(auth, namespace, name).await?;
        if !(caller.is_administrator() || job.is_wholly_of(&caller.name)) {
            return Err(ApiError::forbidden(format!(
                "only its submitter or an administrator may enter {name:?}"
            )));
        }
        let unavailable = |why: &str| {
            ApiError::new(StatusCode::CONFLICT, format!("{name:?} cannot be entered: {why}"))
        };
        if job.is_mirrored {
            return Err(unavailable("it runs on Kubernetes; use kubectl"));
        }
        let mut filter =
            Filter { namespaces: Some(vec![namespace.to_owned()]), ..Filter::default() };
        match job.kind {
            WorkloadKind::Job => filter.job = Some(job.name),
            _ => filter.uids = Some(job.parts.iter().map(|pod| pod.uid()).collect()),
        }
        let mut why = "it has ended".to_owned();
        let mut pods = self.ledger.pods(&filter);
        while let Some((_, pod)) = pods.try_next().await? {
            match (pod.outcome, pod.node, pod.reason) {
                (Some(_), ..) => {}
                (None, Some(_), _) => {
                    drop(pods);
                    let run = self.ledger.placed_run(PodUid(pod.stored.uid)).await?;
                    return run.ok_or_else(|| unavailable("no agent runs it"));
                }
                (None, None, reason) => {
                    why = format!(
                        "it waits: {}",
                        reason.map_or("for its turn".to_owned(), |reason| reason.message)
                    )
                }
            }
        }
        Err(unavailable(&why))
    }

    async fn await_supervisor(&self, run: &PlacedRun) -> Result<PodConnection, ApiError> {
        let secret = hex::encode(rand::random::<[u8; peers::SECRET_BYTES]>());
        let (sender, connection) = oneshot::channel();
        let stream =
            AwaitedStream { node: run.node_id, run: run.id, client: ClientEnd::Here(sender) };
        self.streams.awaited().insert(secret.clone(), stream);
        self.notifier.wake([Watched::Node(run.node_id)].into_iter());

        let PeerListener { address, certificate, .. } = &self.streams.peers;
        let announcement = pb::StreamAwaited {
            node: run.node_id.0,
            run: run.id.to_string(),
            secret,
            address: address.to_string(),
            certificate: certificate.clone(),
        };
        let announcing = async {
            loop {
                self.bus.announce_stream(announcement.clone()).await;
                tokio::time::sleep(ANNOUNCE_EVERY).await;
                let latest = self.ledger.placed_run(run.id.pod).await;
                if latest.is_ok_and(|latest| latest.is_none_or(|latest| latest.id != run.id)) {
                    break;
                }
            }
        };
        let PlacedRun { name, node, .. } = run;
        let no_answer = format!(
            "pod {name} did not answer from node {node}: the node is cut off, or its gateway \
             cannot reach this one (see peer_listen)"
        );
        tokio::select! {
            Ok(connection) = connection => Ok(connection),
            () = self.shutdown.cancelled() => Err(ApiError::unavailable("the gateway is stopping")),
            () = announcing => Err(ApiError::new(StatusCode::CONFLICT, format!("pod {name} has stopped"))),
            () = tokio::time::sleep(JOIN_TIMEOUT) => Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, no_answer)),
        }
    }
}

/// Opens a WebSocket to a running pod: to run a command there, to attach, or to reach a port.
#[utoipa::path(
    get,
    path = "/v1/streams/{namespace}/{name}",
    operation_id = "open_stream",
    params(("namespace" = String, Path), ("name" = String, Path)),
    responses((status = SWITCHING_PROTOCOLS, description = "The pod has joined."))
)]
pub async fn open(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
    request: Request,
) -> Result<Response, ApiError> {
    let run = gateway.run_to_enter(&auth, &namespace, &name).await?;
    let (response, client) = upgrade(request)?;
    let caller = &auth.caller().name;
    let (limit, who, most) = match auth.token.run {
        Some(_) => (&gateway.streams.limit_of_jobs, "a token's jobs", PER_TOKENS_JOBS),
        None => (&gateway.streams.limit, "a token", PER_TOKEN),
    };
    let permit = limit.try_acquire(caller).ok_or_else(|| {
        ApiError::too_many(format!("{who} may have {most} streams to pods at once"))
    })?;
    let pod = gateway.await_supervisor(&run).await?;
    gateway
        .ledger
        .log_event(caller, AuditEvent::new("entered", "Pod", &namespace, &run.name))
        .await?;
    tokio::spawn(async move {
        if let Ok(client) = client.await {
            relay::relay(&gateway, &auth, Box::new(TokioIo::new(client)), pod).await;
        }
        drop(permit);
    });
    Ok(response)
}

/// For a pod's supervisor: joins the stream whose secret it presents in place of a token.
#[utoipa::path(
    get,
    path = api::JOIN_STREAM,
    operation_id = "join_stream",
    responses(
        (status = SWITCHING_PROTOCOLS, description = "The client is there."),
        (status = "4XX", description = "No client awaits that secret.", body = api::Problem)
    )
)]
pub async fn join(State(gateway): GatewayState, request: Request) -> Result<Response, ApiError> {
    let secret = bearer_in(request.headers()).unwrap_or_default().to_owned();
    let (response, supervisor) = upgrade(request)?;
    let stream = gateway.streams.awaited().remove(&secret);
    let stream = stream.ok_or_else(|| ApiError::not_found("no client awaits that stream"))?;
    tokio::spawn(async move {
        let Ok(supervisor) = supervisor.await.map(TokioIo::new) else { return };
        match stream.client {
            ClientEnd::Here(client) => drop(client.send(Box::new(supervisor))),
            ClientEnd::Elsewhere { announcement, .. } => {
                peers::pass_on(&announcement, supervisor).await
            }
        }
    });
    Ok(response)
}
