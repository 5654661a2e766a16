//! Broadcasts: the ledger changed, a pod has more output, a client awaits a stream, a process is alive.

use std::time::Duration;

use async_nats::SubscribeError;
use berth_runtime::Shutdown;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use prost::Message;

use crate::subjects::{
    HEARTBEAT, HEARTBEAT_INTERVAL, LEDGER_CHANGED, OUTPUT_STORED, STREAM_AWAITED,
};
use crate::{Bus, Topic, pb};

/// Publishing blocks once the client's buffer is full, and no caller should wait on a broadcast.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

pub struct NotificationListener {
    messages: BoxStream<'static, async_nats::Message>,
    topics: &'static [Topic],
}

impl NotificationListener {
    /// Returns on a notification, or after `timeout`, so that a lost notification only delays.
    pub async fn wait(&mut self, timeout: Duration) {
        let notified = async {
            while let Some(message) = self.messages.next().await {
                if pb::News::decode(message.payload)
                    .is_ok_and(|notification| self.topics.contains(&notification.topic()))
                {
                    return;
                }
            }
            std::future::pending().await
        };
        let _ = tokio::time::timeout(timeout, notified).await;
        self.clear();
    }

    /// Drops the notifications received so far. Call this before reading the ledger, not after.
    pub fn clear(&mut self) {
        while let Some(Some(_)) = self.messages.next().now_or_never() {}
    }
}

impl Bus {
    async fn broadcast(&self, subject: &'static str, message: impl Message) {
        let _ = tokio::time::timeout(
            SEND_TIMEOUT,
            self.client.publish_with_headers(
                subject,
                self.headers(),
                message.encode_to_vec().into(),
            ),
        )
        .await;
    }

    /// This install's messages on `subject`.
    async fn subscribe(
        &self,
        subject: &'static str,
    ) -> Result<BoxStream<'static, async_nats::Message>, SubscribeError> {
        let bus = self.clone();
        let is_from_this_install = move |message: &async_nats::Message| {
            std::future::ready(!bus.is_foreign(message.headers.as_ref()))
        };
        Ok(self.client.subscribe(subject).await?.filter(is_from_this_install).boxed())
    }

    pub async fn notify(&self, topic: Topic) {
        self.broadcast(LEDGER_CHANGED, pb::News { topic: topic.into() }).await;
    }

    pub async fn listen(
        &self,
        topics: &'static [Topic],
    ) -> Result<NotificationListener, SubscribeError> {
        Ok(NotificationListener { messages: self.subscribe(LEDGER_CHANGED).await?, topics })
    }

    pub async fn notify_output(&self, pod: uuid::Uuid) {
        self.broadcast(OUTPUT_STORED, pb::Printed { pod: pod.into() }).await;
    }

    /// The UIDs of pods, as more of their output is stored.
    pub async fn output_notifications(
        &self,
    ) -> Result<impl Stream<Item = uuid::Uuid> + use<>, SubscribeError> {
        let pod = |message: async_nats::Message| {
            uuid::Uuid::from_slice(&pb::Printed::decode(message.payload).ok()?.pod).ok()
        };
        Ok(self
            .subscribe(OUTPUT_STORED)
            .await?
            .filter_map(move |message| std::future::ready(pod(message))))
    }

    pub async fn announce_stream(&self, stream: pb::StreamAwaited) {
        self.broadcast(STREAM_AWAITED, stream).await;
    }

    pub async fn awaited_streams(
        &self,
    ) -> Result<impl Stream<Item = pb::StreamAwaited> + use<>, SubscribeError> {
        let messages = self.subscribe(STREAM_AWAITED).await?;
        Ok(messages.filter_map(|message| {
            std::future::ready(pb::StreamAwaited::decode(message.payload).ok())
        }))
    }

    /// Runs until `shutdown`. NATS sees this process's subscriptions before its first heartbeat, so
    /// a heartbeat means ready.
    pub async fn send_heartbeats(&self, shutdown: &Shutdown, heartbeat: pb::Heartbeat) {
        // Quick at first, for a gateway that is starting at the same time.
        let mut pause = Duration::from_millis(20);
        while !shutdown.is_cancelled() {
            self.broadcast(HEARTBEAT, heartbeat.clone()).await;
            shutdown.run_until_cancelled(tokio::time::sleep(pause)).await;
            pause = (pause * 3 / 2).min(HEARTBEAT_INTERVAL);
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

    /// Sends what is still buffered, if NATS is reachable.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(5 * SEND_TIMEOUT, self.client.flush()).await;
    }
}
