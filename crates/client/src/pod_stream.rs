//! One end of a stream between a client and a pod. Both ends dial a gateway.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use berth_api::streams::{Channel, Control, MESSAGE_BYTES};
use berth_api::{self as api, Problem};
use berth_runtime::http::{self, Trust};
use bytes::Bytes;
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};

use crate::client::{Client, SOCKET_SCHEME};

/// Longer than a gateway waits for the pod to join.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// A gateway pings several times in this long.
const SILENCE_MAX: Duration = Duration::from_secs(60);
/// The most data in one message. It is no multiple of a page: copying between buffers that are
/// nearly a whole number of pages apart is many times slower on some processors.
const CHUNK_BYTES: usize = 500_000;

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

type Socket = WebSocketStream<Box<dyn Transport>>;

pub enum Frame {
    Data(Channel, Bytes),
    Control(Control),
}

/// Data that follows its channel's byte in one buffer, so that it is sent with no further copy.
pub struct Chunk {
    pub channel: Channel,
    message: Vec<u8>,
}

impl Chunk {
    /// What one read of `file` gives, up to `limit` bytes. It has no data at the end of the file.
    pub fn read(channel: Channel, file: impl AsFd, limit: usize) -> std::io::Result<Self> {
        let mut message = Vec::with_capacity(1 + limit.min(CHUNK_BYTES));
        message.push(channel as u8);
        rustix::io::read(file, rustix::buffer::spare_capacity(&mut message))?;
        Ok(Self { channel, message })
    }

    /// Waits for what `socket` has next. It has no data once the other end has closed.
    pub async fn receive(channel: Channel, socket: &TcpStream) -> std::io::Result<Self> {
        socket.async_io(Interest::READABLE, || Self::read(channel, socket, CHUNK_BYTES)).await
    }

    pub fn copies_of(channel: Channel, data: &[u8]) -> impl Iterator<Item = Self> {
        data.chunks(CHUNK_BYTES)
            .map(move |part| Self { channel, message: [&[channel as u8], part].concat() })
    }

    pub fn data(&self) -> &[u8] {
        &self.message[1..]
    }
}

/// The stream ended without its last word.
#[derive(Debug, thiserror::Error)]
#[error("the connection through the gateway was lost; the job itself is not affected")]
pub struct Broken;

pub struct Sender(SplitSink<Socket, Message>);
pub struct Receiver(SplitStream<Socket>);

pub struct PodStream {
    pub sender: Sender,
    pub receiver: Receiver,
}

async fn connect(server: &str, trust: &Trust) -> anyhow::Result<Box<dyn Transport>> {
    if let Some(path) = server.strip_prefix(SOCKET_SCHEME) {
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let uri = http::parse_server(server)?;
    let is_tls = uri.scheme_str() == Some("https");
    let host = http::host_of(&uri);
    let socket =
        TcpStream::connect((host, uri.port_u16().unwrap_or(if is_tls { 443 } else { 80 }))).await?;
    berth_runtime::network::set_low_latency(&socket)?;
    if !is_tls {
        return Ok(Box::new(socket));
    }
    let connector = tokio_rustls::TlsConnector::from(berth_runtime::tls::client_config(trust)?);
    Ok(Box::new(connector.connect(host.to_owned().try_into()?, socket).await?))
}

impl PodStream {
    async fn dial(
        server: &str,
        trust: &Trust,
        path: &str,
        authorization: &str,
    ) -> anyhow::Result<Self> {
        let dial = async {
            let transport = connect(server, trust)
                .await
                .with_context(|| format!("cannot reach Berth at {server}"))?;
            let base = server
                .split_once("://")
                .map_or("127.0.0.1", |(_, base)| base.trim_end_matches('/'));
            let mut request = format!("ws://{base}{path}").into_client_request()?;
            request.headers_mut().insert("authorization", authorization.parse()?);
            let config = WebSocketConfig::default().max_message_size(Some(MESSAGE_BYTES));
            match tokio_tungstenite::client_async_with_config(request, transport, Some(config))
                .await
            {
                Ok((socket, _)) => Ok(socket),
                Err(tungstenite::Error::Http(response)) => {
                    let problem =
                        serde_json::from_slice(response.body().as_deref().unwrap_or_default());
                    Err(match problem {
                        Ok(Problem { message, .. }) => anyhow!(message),
                        Err(_) => anyhow!(
                            "{server} answered {}, and opened no WebSocket",
                            response.status()
                        ),
                    })
                }
                Err(_) => Err(Broken.into()),
            }
        };
        let socket = timeout(OPEN_TIMEOUT, dial)
            .await
            .with_context(|| format!("{server} does not answer"))??;
        let (sink, stream) = socket.split();
        Ok(Self { sender: Sender(sink), receiver: Receiver(stream) })
    }

    /// The pod's end, for the client that `secret` was made for.
    pub async fn join(server: &str, trust: &Trust, secret: &str) -> anyhow::Result<Self> {
        Self::dial(server, trust, api::JOIN_STREAM, &http::bearer(secret)?).await
    }

    /// Sends the stream's last word, and waits for the other end to close. Closing with unread input
    /// would reset the connection, and lose what is still on its way.
    pub async fn finish(mut self, last: &Control) {
        if self.sender.control(last).await.is_ok() && self.sender.0.close().await.is_ok() {
            while self.receiver.next().await.is_ok() {}
        }
    }
}

impl Client {
    /// Dials, and asks for nothing. The caller has checked the two names.
    pub async fn check_may_open_stream(&self, namespace: &str, pod: &str) -> anyhow::Result<()> {
        self.dial(namespace, pod).await.map(drop)
    }

    async fn dial(&self, namespace: &str, pod: &str) -> anyhow::Result<PodStream> {
        let path = format!("/v1/streams/{namespace}/{pod}");
        PodStream::dial(self.server(), self.trust(), &path, self.authorization()).await
    }

    /// Returns once the pod has begun what `request` asks for. The caller has checked the two names.
    pub async fn open_stream(
        &self,
        namespace: &str,
        pod: &str,
        request: &Control,
    ) -> anyhow::Result<PodStream> {
        let mut stream = self.dial(namespace, pod).await?;
        stream.sender.control(request).await?;
        match stream.receiver.next().await? {
            Frame::Control(Control::Started) => Ok(stream),
            Frame::Control(Control::Error { message }) => bail!("pod {pod}: {message}"),
            _ => Err(Broken.into()),
        }
    }
}

impl Sender {
    async fn send(&mut self, message: Message) -> Result<(), Broken> {
        self.0.send(message).await.or(Err(Broken))
    }

    pub async fn control(&mut self, control: &Control) -> Result<(), Broken> {
        self.send(Message::text(serde_json::json!(control).to_string())).await
    }

    /// Finds out whether the stream still stands.
    pub async fn ping(&mut self) -> Result<(), Broken> {
        self.send(Message::Ping(Bytes::new())).await
    }

    pub async fn chunk(&mut self, chunk: Chunk) -> Result<(), Broken> {
        self.send(Message::binary(chunk.message)).await
    }

    pub async fn data(&mut self, channel: Channel, data: &[u8]) -> Result<(), Broken> {
        for chunk in Chunk::copies_of(channel, data) {
            self.chunk(chunk).await?;
        }
        Ok(())
    }

    /// Sends all that `socket` has, and then the end of the input. A failure of the stream is left to
    /// its receiver to report, which may yet get the cause.
    pub async fn input_from(&mut self, socket: &TcpStream) -> std::io::Result<()> {
        loop {
            let chunk = Chunk::receive(Channel::Stdin, socket).await?;
            if chunk.data().is_empty() {
                let _ = self.control(&Control::CloseInput).await;
                return Ok(());
            }
            if self.chunk(chunk).await.is_err() {
                return Ok(());
            }
        }
    }
}

impl Receiver {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Frame, Broken> {
        loop {
            let Ok(Some(Ok(message))) = timeout(SILENCE_MAX, self.0.next()).await else {
                return Err(Broken);
            };
            return match message {
                Message::Binary(bytes) => {
                    let channel =
                        bytes.first().copied().and_then(Channel::numbered).ok_or(Broken)?;
                    Ok(Frame::Data(channel, bytes.slice(1..)))
                }
                Message::Text(json) => {
                    serde_json::from_str(&json).map(Frame::Control).or(Err(Broken))
                }
                Message::Close(_) => Err(Broken),
                Message::Ping(_) | Message::Pong(_) | Message::Frame(_) => continue,
            };
        }
    }

    /// For a client: the next output, or else the exit code. Safe to cancel.
    pub async fn output(&mut self) -> anyhow::Result<Output> {
        loop {
            match self.next().await? {
                Frame::Data(channel, data) => return Ok(Output::Data(channel, data)),
                Frame::Control(Control::Exit { code }) => return Ok(Output::Exit(code)),
                Frame::Control(Control::Error { message }) => bail!(message),
                Frame::Control(_) => {}
            }
        }
    }
}

pub enum Output {
    Data(Channel, Bytes),
    Exit(i32),
}
