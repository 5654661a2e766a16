//! Answering requests.

use std::sync::LazyLock;
use std::time::Instant;

use async_nats::HeaderMap;
use berth_runtime::Shutdown;
use berth_runtime::metrics::{self, Labelled};
use berth_runtime::trace::{self, Span, SpanKind};
use futures_util::StreamExt;
use prometheus_client::metrics::histogram::Histogram;
use prost::Message;
use tokio::task::JoinSet;

use crate::subjects::FAILURE_HEADER;
use crate::{Bus, Call, Code, Failure};

/// Requests of one kind that a process works on at once. Beyond it, callers are told to ask again.
const IN_FLIGHT_MAX: usize = 64;

static REQUESTS: LazyLock<Labelled<2, Histogram>> = LazyLock::new(|| {
    let family = Labelled::new_with_constructor(metrics::latency);
    metrics::register("bus_request_seconds", "Time to answer a request on the bus", family)
});

/// The tasks of one service. At shutdown each finishes the requests that it has begun.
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
    pub async fn serve<S, C, F>(
        &mut self,
        state: S,
        handle: fn(S, C) -> F,
    ) -> Result<(), async_nats::SubscribeError>
    where
        S: Clone + Send + 'static,
        C: Call,
        F: Future<Output = Result<C::Reply, Failure>> + Send + 'static,
    {
        let group = format!("{}-{}", C::service(), self.bus.install());
        let mut requests = self.bus.client.queue_subscribe(C::SUBJECT, group).await?;
        let (bus, shutdown) = (self.bus.clone(), self.shutdown.clone());
        self.tasks.spawn(async move {
            let mut working = JoinSet::new();
            while let Some(Some(message)) = shutdown.run_until_cancelled(requests.next()).await {
                while working.try_join_next().is_some() {}
                let is_foreign = bus.is_foreign(message.headers.as_ref());
                let Some(reply_to) = message.reply.filter(|_| !is_foreign) else { continue };
                let work = match C::decode(message.payload) {
                    Ok(_) if working.len() >= IN_FLIGHT_MAX => {
                        Err(Failure::new(Code::Busy, "too many requests at once"))
                    }
                    Ok(request) => Ok(handle(state.clone(), request)),
                    Err(error) => {
                        Err(Failure::invalid(format!("the request cannot be read: {error}")))
                    }
                };
                let (bus, span) = (bus.clone(), span_for::<C>(message.headers.as_ref()));
                working.spawn(async move {
                    let checked = async {
                        bus.check_addressed(message.headers.as_ref()).await?;
                        work?.await
                    };
                    bus.reply(reply_to, span.around(observed::<C>(checked)).await).await
                });
            }
            drop(requests);
            working.join_all().await;
        });
        Ok(())
    }
}

/// Only a request that is part of a trace gets a span.
fn span_for<C: Call>(headers: Option<&HeaderMap>) -> Span {
    let Some(parent) = headers.and_then(|headers| headers.get(trace::HEADER)) else {
        return Span::default();
    };
    let span = Span::from_traceparent(parent.as_str()).child(C::name(), SpanKind::Server);
    span.set("messaging.system", "nats").set("messaging.destination.name", C::SUBJECT);
    span
}

async fn observed<C: Call>(
    work: impl Future<Output = Result<C::Reply, Failure>>,
) -> Result<C::Reply, Failure> {
    let started = Instant::now();
    let answer = work.await;
    let outcome = match &answer {
        Ok(_) => "ok".to_owned(),
        Err(failure) => {
            Span::current().fail(&failure.message);
            failure.code().as_str_name().trim_start_matches("CODE_").to_lowercase()
        }
    };
    tracing::debug!(request = C::name(), outcome, "answered");
    let labels = [("request", C::name().to_owned()), ("outcome", outcome)];
    REQUESTS.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    answer
}

impl Bus {
    async fn reply(&self, to: async_nats::Subject, answer: Result<impl Message, Failure>) {
        let fits = |reply: &Vec<u8>| reply.len() <= self.client.server_info().max_payload;
        let too_large =
            || Failure::new(Code::Internal, "the answer is larger than NATS's max_payload");
        let sent = match answer
            .and_then(|reply| Some(reply.encode_to_vec()).filter(fits).ok_or_else(too_large))
        {
            Ok(reply) => self.client.publish(to, reply.into()).await,
            Err(failure) => {
                let mut headers = HeaderMap::new();
                headers.insert(FAILURE_HEADER, failure.code().as_str_name());
                self.client.publish_with_headers(to, headers, failure.encode_to_vec().into()).await
            }
        };
        if let Err(error) = sent {
            tracing::warn!("sending an answer: {error}");
        }
    }
}
