//! Answering requests.

use std::sync::LazyLock;
use std::time::Instant;

use async_nats::{HeaderMap, SubscribeError};
use berth_runtime::Shutdown;
use berth_runtime::metrics::{self, Labelled};
use berth_runtime::trace::{self, Span, SpanKind};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use tokio::task::JoinSet;

use crate::subjects::FAILURE_HEADER;
use crate::{Bus, Call, Code, Failure};

/// The most requests of one kind that a process works on at once. Further callers get `Busy`.
const IN_FLIGHT_MAX: usize = 64;

static REQUESTS: LazyLock<Labelled<2, Histogram>> = LazyLock::new(|| {
    let family = Labelled::new_with_constructor(metrics::latency);
    metrics::register("bus_request_seconds", "Time to answer a request on the bus", family)
});

/// A handler at work. The output is the encoded reply.
type PendingReply = BoxFuture<'static, Result<Vec<u8>, Failure>>;

/// Takes a request's payload, and how many requests are in flight. Types are erased here so that
/// the serving loop is compiled once, not for each kind of request.
type Handler = Box<dyn Fn(&[u8], usize) -> Result<PendingReply, Failure> + Send>;

/// The names of one kind of request.
#[derive(Clone, Copy)]
struct CallNames {
    subject: &'static str,
    service: &'static str,
    name: &'static str,
}

/// The tasks of one service. At shutdown each task finishes the requests in flight.
pub struct Server {
    bus: Bus,
    shutdown: Shutdown,
    pub tasks: JoinSet<()>,
}

impl Server {
    pub fn new(bus: &Bus, shutdown: &Shutdown) -> Self {
        Self { bus: bus.clone(), shutdown: shutdown.clone(), tasks: JoinSet::new() }
    }

    /// Answers each `C` with `handle` and a copy of `state`. Replicas share the requests.
    pub fn serve<S, C, F>(
        &mut self,
        state: S,
        handle: fn(S, C) -> F,
    ) -> BoxFuture<'_, Result<(), SubscribeError>>
    where
        S: Clone + Send + 'static,
        C: Call,
        F: Future<Output = Result<C::Reply, Failure>> + Send + 'static,
    {
        let handler = move |payload: &[u8], in_flight: usize| {
            let request = C::decode(payload).map_err(|error| {
                Failure::invalid(format!("the request cannot be read: {error}"))
            })?;
            if in_flight >= IN_FLIGHT_MAX {
                return Err(Failure::new(Code::Busy, "too many requests at once"));
            }
            let reply = handle(state.clone(), request);
            Ok(reply.map(|reply| Ok(reply?.encode_to_vec())).boxed())
        };
        let names = CallNames { subject: C::SUBJECT, service: C::service(), name: C::name() };
        self.subscribe(names, Box::new(handler))
    }

    fn subscribe(
        &mut self,
        names: CallNames,
        handler: Handler,
    ) -> BoxFuture<'_, Result<(), SubscribeError>> {
        Box::pin(async move {
            let group = format!("{}-{}", names.service, self.bus.install_id());
            let requests = self.bus.client.queue_subscribe(names.subject, group).await?;
            let bus = self.bus.clone();
            self.tasks.spawn(serve_requests(bus, self.shutdown.clone(), names, handler, requests));
            Ok(())
        })
    }
}

async fn serve_requests(
    bus: Bus,
    shutdown: Shutdown,
    names: CallNames,
    handler: Handler,
    mut requests: async_nats::Subscriber,
) {
    let mut in_flight = JoinSet::new();
    while let Some(Some(message)) = shutdown.run_until_cancelled(requests.next()).await {
        while in_flight.try_join_next().is_some() {}
        let is_foreign = bus.is_foreign(message.headers.as_ref());
        let Some(reply_to) = message.reply.filter(|_| !is_foreign) else { continue };
        let pending = handler(&message.payload, in_flight.len());
        let span = span_for(names, message.headers.as_ref());
        let bus = bus.clone();
        in_flight.spawn(async move {
            let work = async {
                if let Some(install) = &bus.install {
                    install.check_addressed(message.headers.as_ref()).await?;
                }
                pending?.await
            };
            let reply = span.instrument(with_metrics(names, work)).await;
            send_reply(&bus, reply_to, reply).await;
        });
    }
    drop(requests);
    in_flight.join_all().await;
}

/// Only a request that is part of a trace gets a span.
fn span_for(names: CallNames, headers: Option<&HeaderMap>) -> Span {
    let Some(parent) = headers.and_then(|headers| headers.get(trace::HEADER)) else {
        return Span::default();
    };
    let span = Span::from_traceparent(parent.as_str()).child(names.name, SpanKind::Server);
    span.set("messaging.system", "nats").set("messaging.destination.name", names.subject);
    span
}

async fn with_metrics(
    names: CallNames,
    work: impl Future<Output = Result<Vec<u8>, Failure>>,
) -> Result<Vec<u8>, Failure> {
    let started = Instant::now();
    let reply = work.await;
    let outcome = match &reply {
        Ok(_) => "ok".to_owned(),
        Err(failure) => {
            Span::current().fail(&failure.message);
            failure.code().as_str_name().trim_start_matches("CODE_").to_lowercase()
        }
    };
    tracing::debug!(request = names.name, outcome, "answered");
    let labels = [("request", names.name.to_owned()), ("outcome", outcome)];
    REQUESTS.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    reply
}

async fn send_reply(bus: &Bus, to: async_nats::Subject, reply: Result<Vec<u8>, Failure>) {
    let reply = reply.and_then(|payload| {
        if payload.len() > bus.client.server_info().max_payload {
            return Err(Failure::new(
                Code::Internal,
                "the answer is larger than NATS's max_payload",
            ));
        }
        Ok(payload)
    });
    let sent = match reply {
        Ok(payload) => bus.client.publish(to, payload.into()).await,
        Err(failure) => {
            let mut headers = HeaderMap::new();
            headers.insert(FAILURE_HEADER, failure.code().as_str_name());
            bus.client.publish_with_headers(to, headers, failure.encode_to_vec().into()).await
        }
    };
    if let Err(error) = sent {
        tracing::warn!("sending an answer: {error}");
    }
}
