//! The link by which one gateway passes a supervisor's connection to another.
//!
//! It is TLS, with a certificate that is made at the start and that each announcement carries. The
//! caller sends the stream's secret, and from then on the supervisor's bytes as they are.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use berth_bus::pb;
use berth_runtime::http::Trust;
use berth_runtime::tls::{self, PinnedCa};
use berth_runtime::{describe, network};
use berth_settings::Settings;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{PodConnection, Transport};

pub const SECRET_BYTES: usize = 32;
const SERVER_NAME: &str = "gateway.berth.internal";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds what callers that never say who they are can take.
const HANDSHAKES_MAX: usize = 256;
const BUFFER_BYTES: usize = 256 << 10;

pub struct PeerListener {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    /// Where other gateways call.
    pub address: SocketAddr,
    /// DER.
    pub certificate: Vec<u8>,
}

/// Gateways that share a NATS can most likely reach each other as they reach it. With NATS on
/// loopback, nothing then listens beyond this machine.
async fn address_toward_nats(settings: &Settings) -> Option<std::net::IpAddr> {
    let first = settings.nats.url.expose().split(',').next()?.trim();
    let url = url::Url::parse(first).ok().filter(url::Url::has_host);
    let url = url.or_else(|| url::Url::parse(&format!("nats://{first}")).ok())?;
    let host = url.host_str()?.trim_matches(['[', ']']).to_owned();
    network::address_toward(
        tokio::net::lookup_host((host, url.port().unwrap_or(4222))).await.ok()?.min()?,
    )
}

impl PeerListener {
    pub async fn bind(settings: &Settings) -> anyhow::Result<Self> {
        let toward_nats = address_toward_nats(settings).await.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let wanted = settings.gateway.peer_listen.unwrap_or((toward_nats, 0).into());
        let listener = TcpListener::bind(wanted)
            .await
            .with_context(|| format!("peer_listen: listening on {wanted}"))?;
        let mut address = listener.local_addr()?;
        if address.ip().is_unspecified() {
            let outward = network::outward_address().filter(|_| toward_nats.is_loopback());
            address.set_ip(outward.unwrap_or(toward_nats));
        }

        let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])?;
        let private = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
        let key = CertifiedKey::from_der(vec![made.cert.der().clone()], private, &tls::provider())?;
        let acceptor = tls::server_with(Arc::new(SingleCertAndKey::from(key)))?.into();
        Ok(Self { listener, acceptor, address, certificate: made.cert.der().to_vec() })
    }

    /// Calls `on_call` with each caller's secret and connection.
    pub(super) async fn accept_forever(&self, on_call: impl Fn(String, PodConnection)) {
        let mut handshakes = JoinSet::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept(), if handshakes.len() < HANDSHAKES_MAX => match accepted {
                    Ok((socket, _)) => {
                        handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, read_secret(self.acceptor.clone(), socket)));
                    }
                    // Out of file descriptors, perhaps.
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                },
                Some(finished) = handshakes.join_next() => {
                    if let Ok(Ok(Ok((secret, connection)))) = finished {
                        on_call(secret, connection);
                    }
                }
            }
        }
    }
}

async fn read_secret(
    acceptor: TlsAcceptor,
    socket: TcpStream,
) -> std::io::Result<(String, PodConnection)> {
    network::set_low_latency(&socket)?;
    let mut connection = acceptor.accept(socket).await?;
    let mut secret = [0; 2 * SECRET_BYTES];
    connection.read_exact(&mut secret).await?;
    Ok((String::from_utf8_lossy(&secret).into_owned(), Box::new(connection)))
}

/// Returns once the stream has ended.
pub(super) async fn pass_on(announcement: &pb::StreamAwaited, mut supervisor: impl Transport) {
    let call = async {
        let socket = TcpStream::connect(&announcement.address).await?;
        network::set_low_latency(&socket)?;
        let trust = Trust {
            ca: Some(PinnedCa(announcement.certificate.clone().into())),
            ..Trust::default()
        };
        let mut peer = TlsConnector::from(tls::client_config(&trust)?)
            .connect(SERVER_NAME.try_into()?, socket)
            .await?;
        peer.write_all(announcement.secret.as_bytes()).await?;
        peer.flush().await?;
        anyhow::Ok(peer)
    };
    match timeout(HANDSHAKE_TIMEOUT, call).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(mut peer) => {
            let _ = tokio::io::copy_bidirectional_with_sizes(
                &mut supervisor,
                &mut peer,
                BUFFER_BYTES,
                BUFFER_BYTES,
            )
            .await;
        }
        Err(error) => tracing::warn!(
            "a stream cannot be passed to the gateway at {}; see peer_listen: {}",
            announcement.address,
            describe(&*error)
        ),
    }
}
