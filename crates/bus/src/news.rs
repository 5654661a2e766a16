//! What is said to everyone: that the ledger changed, and that a process is alive.

use std::time::Duration;

use async_nats::SubscribeError;
use berth_runtime::Shutdown;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use prost::Message;

use crate::subjects::{HEARTBEAT, NEWS, PRINTED};
use crate::{Bus, Topic, pb};

pub const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// Publishing blocks once the client's buffer is full, and nobody should wait for news to leave.
const SEND_WITHIN: Duration = Duration::from_millis(100);

pub struct NewsListener {
    messages: BoxStream<'static, async_nats::Message>,
    topics: &'static [Topic],
}

impl NewsListener {
    /// Returns on news, or after `at_most`, so that lost news only delays.
    pub async fn wait(&mut self, at_most: Duration) {
        let heard = async {
            while let Some(message) = self.messages.next().await {
                if pb::News::decode(message.payload)
                    .is_ok_and(|news| self.topics.contains(&news.topic()))
                {
                    return;
                }
            }
            std::future::pending().await
        };
        let _ = tokio::time::timeout(at_most, heard).await;
        self.clear();
    }

    /// Drops the news that has come so far. Call it before reading the ledger, not after.
    pub fn clear(&mut self) {
        while let Some(Some(_)) = self.messages.next().now_or_never() {}
    }
}

impl Bus {
    async fn broadcast(&self, subject: &'static str, message: impl Message) {
        let _ = tokio::time::timeout(
            SEND_WITHIN,
            self.client.publish_with_headers(
                subject,
                self.headers(),
                message.encode_to_vec().into(),
            ),
        )
        .await;
    }

    /// What this install says on `subject`.
    async fn subscribe(
        &self,
        subject: &'static str,
    ) -> Result<BoxStream<'static, async_nats::Message>, SubscribeError> {
        let bus = self.clone();
        let is_ours = move |message: &async_nats::Message| {
            std::future::ready(!bus.is_foreign(message.headers.as_ref()))
        };
        Ok(self.client.subscribe(subject).await?.filter(is_ours).boxed())
    }

    pub async fn announce(&self, topic: Topic) {
        self.broadcast(NEWS, pb::News { topic: topic.into() }).await;
    }

    pub async fn listen(&self, topics: &'static [Topic]) -> Result<NewsListener, SubscribeError> {
        Ok(NewsListener { messages: self.subscribe(NEWS).await?, topics })
    }

    pub async fn announce_output(&self, pod: uuid::Uuid) {
        self.broadcast(PRINTED, pb::Printed { pod: pod.into() }).await;
    }

    /// The pods that have printed more.
    pub async fn printers(&self) -> Result<impl Stream<Item = uuid::Uuid> + use<>, SubscribeError> {
        let pod = |message: async_nats::Message| {
            uuid::Uuid::from_slice(&pb::Printed::decode(message.payload).ok()?.pod).ok()
        };
        Ok(self
            .subscribe(PRINTED)
            .await?
            .filter_map(move |message| std::future::ready(pod(message))))
    }

    /// The server sees this process's subscriptions before its first beat, so a beat means ready.
    pub async fn beat_until(&self, shutdown: &Shutdown, heartbeat: pb::Heartbeat) {
        // Quick at first, for a gateway that is starting at the same time.
        let mut pause = Duration::from_millis(20);
        while !shutdown.is_cancelled() {
            self.broadcast(HEARTBEAT, heartbeat.clone()).await;
            shutdown.run_until_cancelled(tokio::time::sleep(pause)).await;
            pause = (pause * 3 / 2).min(HEARTBEAT_EVERY);
        }
        self.broadcast(HEARTBEAT, pb::Heartbeat { leaving: true, ..heartbeat }).await;
    }

    pub async fn heartbeats(
        &self,
    ) -> Result<impl Stream<Item = pb::Heartbeat> + use<>, SubscribeError> {
        let messages = self.subscribe(HEARTBEAT).await?;
        Ok(messages
            .filter_map(|message| std::future::ready(pb::Heartbeat::decode(message.payload).ok())))
    }

    /// Sends what is still buffered, if the server is there to take it.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(5 * SEND_WITHIN, self.client.flush()).await;
    }
}
