//! Answering requests.

use async_nats::HeaderMap;
use berth_runtime::Shutdown;
use futures_util::StreamExt;
use prost::Message;
use tokio::task::JoinSet;

use crate::subjects::FAILURE_HEADER;
use crate::{Bus, Call, Code, Failure};

/// Requests of one kind that a process works on at once. Beyond it, callers are told to ask again.
const IN_FLIGHT_MAX: usize = 64;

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
        let mut requests =
            self.bus.client.queue_subscribe(C::SUBJECT, C::service().to_owned()).await?;
        let (bus, shutdown) = (self.bus.clone(), self.shutdown.clone());
        self.tasks.spawn(async move {
            let mut working = JoinSet::new();
            while let Some(Some(message)) = shutdown.run_until_cancelled(requests.next()).await {
                while working.try_join_next().is_some() {}
                let Some(reply_to) = message.reply else { continue };
                let work = match C::decode(message.payload) {
                    Ok(_) if working.len() >= IN_FLIGHT_MAX => {
                        Err(Failure::new(Code::Busy, "too many requests at once"))
                    }
                    Ok(request) => Ok(handle(state.clone(), request)),
                    Err(error) => {
                        Err(Failure::invalid(format!("the request cannot be read: {error}")))
                    }
                };
                let bus = bus.clone();
                working
                    .spawn(async move { bus.reply(reply_to, async { work?.await }.await).await });
            }
            drop(requests);
            working.join_all().await;
        });
        Ok(())
    }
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
