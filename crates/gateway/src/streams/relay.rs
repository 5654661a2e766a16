//! Passes messages between the two ends of a stream.
//!
//! Each direction has one message in hand, so a slow reader slows its own writer and nobody else.

use std::time::Duration;

use berth_api::streams::{Control, MESSAGE_BYTES};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::time::{Instant, interval_at, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::Transport;
use crate::Gateway;
use crate::auth::Authenticated;

/// Keeps proxies and NAT from dropping a quiet stream, and shows each end that the gateway is there.
const PING_EVERY: Duration = Duration::from_secs(15);
const REVALIDATE_EVERY: Duration = Duration::from_secs(5);
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client may take to read what is left, once the pod has said all.
const LINGER_MAX: Duration = Duration::from_secs(600);

type Socket = WebSocketStream<Box<dyn Transport>>;

async fn accept(
    connection: Box<dyn Transport>,
) -> (SplitSink<Socket, Message>, SplitStream<Socket>) {
    let config = WebSocketConfig::default()
        .max_message_size(Some(MESSAGE_BYTES))
        .max_frame_size(Some(MESSAGE_BYTES));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await.split()
}

/// Returns once `from` has ended, or with an error once `to` takes nothing more.
async fn forward(
    from: &mut SplitStream<Socket>,
    to: &mut SplitSink<Socket, Message>,
) -> Result<(), ()> {
    let mut pings = interval_at(Instant::now() + PING_EVERY, PING_EVERY);
    pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        let message = tokio::select! {
            _ = pings.tick() => Message::Ping(Default::default()),
            message = from.next() => match message {
                Some(Ok(message @ (Message::Binary(_) | Message::Text(_)))) => message,
                Some(Ok(Message::Ping(_) | Message::Pong(_) | Message::Frame(_))) => continue,
                Some(Ok(Message::Close(_)) | Err(_)) | None => return Ok(()),
            },
        };
        to.send(message).await.map_err(drop)?;
    }
}

/// Closing with unread input would reset the connection, and lose what the client has yet to read.
async fn drain(from: &mut SplitStream<Socket>) {
    while let Some(Ok(_)) = from.next().await {}
}

/// Returns why the token may not go on. While Postgres is away that cannot be known, and the stream stays.
async fn until_invalid(gateway: &Gateway, auth: &Authenticated) -> String {
    loop {
        sleep(REVALIDATE_EVERY).await;
        if let Err(error) = auth.revalidate(gateway).await
            && error.status.is_client_error()
        {
            return error.problem.message;
        }
    }
}

pub async fn relay(
    gateway: &Gateway,
    auth: &Authenticated,
    client: Box<dyn Transport>,
    pod: Box<dyn Transport>,
) {
    let (mut to_client, mut from_client) = accept(client).await;
    let (mut to_pod, mut from_pod) = accept(pod).await;
    let input = async {
        if forward(&mut from_client, &mut to_pod).await.is_err() {
            drain(&mut from_client).await;
        }
    };
    let objection = tokio::select! {
        () = input => return,
        _ = forward(&mut from_pod, &mut to_client) => None,
        why = until_invalid(gateway, auth) => Some(why),
        () = gateway.shutdown.cancelled() => Some("the gateway is stopping; the job itself is not affected".to_owned()),
    };
    drop((to_pod, from_pod));
    let linger = if objection.is_some() { LAST_WORD_TIMEOUT } else { LINGER_MAX };
    let closing = async {
        if let Some(message) = objection {
            let _ = to_client
                .send(Message::text(serde_json::json!(Control::Error { message }).to_string()))
                .await;
        }
        let _ = to_client.close().await;
    };
    let _ = timeout(linger, async { tokio::join!(closing, drain(&mut from_client)) }).await;
}
