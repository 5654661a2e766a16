//! The gateway's sockets: plain TCP, TLS, and the Unix socket that identifies callers by uid.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use axum::extract::ConnectInfo;
use axum::http::Extensions;
use axum::serve::Listener;
use berth_runtime::{Shutdown, tls};
use berth_settings::GatewaySettings;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;
use tower::ServiceBuilder;
use tower_http::timeout::RequestBodyTimeoutLayer;

/// The longest that a client may be silent, before a request or in the middle of one.
pub const SILENCE_MAX: Duration = Duration::from_secs(60);

/// An extension of each request that came over TLS.
#[derive(Clone, Copy)]
pub struct IsTls;

/// An extension of each request that came over the Unix socket.
#[derive(Clone, Copy)]
pub struct PeerUid(pub u32);

pub struct TlsSocket {
    pub listener: TcpListener,
    pub config: Arc<rustls::ServerConfig>,
}

async fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    berth_runtime::network::listen(address).await.with_context(|| format!("listening on {address}"))
}

/// Anyone may connect, since the kernel identifies the caller.
async fn bind_unix(path: &Path) -> anyhow::Result<UnixListener> {
    ensure!(UnixStream::connect(path).await.is_err(), "another gateway listens there");
    if let Some(folder) = path.parent().filter(|folder| !folder.exists()) {
        std::fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o755))?;
    }
    let _ = std::fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o666))?;
    Ok(listener)
}

fn tcp_extensions(socket: &TcpStream, from: SocketAddr) -> Extensions {
    let _ = berth_runtime::network::set_low_latency(socket);
    let mut extensions = Extensions::new();
    extensions.insert(ConnectInfo(from));
    extensions
}

fn unix_extensions(socket: &UnixStream) -> Extensions {
    let mut extensions = Extensions::new();
    extensions.insert(ConnectInfo(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))));
    if let Ok(peer) = socket.peer_cred() {
        extensions.insert(PeerUid(peer.uid()));
    }
    extensions
}

/// Replaces `axum::serve`, which waits for ever on a silent client. Each request gets the
/// extensions that `extensions_of` makes for its connection.
async fn serve<L: Listener>(
    mut listener: L,
    extensions_of: fn(&L::Io, L::Addr) -> Extensions,
    routes: Router,
    shutdown: Shutdown,
) {
    let mut http = http1::Builder::new();
    let connections = TaskTracker::new();
    http.timer(TokioTimer::new()).header_read_timeout(SILENCE_MAX);
    while let Some((connection, from)) = shutdown.run_until_cancelled(listener.accept()).await {
        let extensions = extensions_of(&connection, from);
        let service = ServiceBuilder::new()
            .map_request(move |mut request: axum::http::Request<hyper::body::Incoming>| {
                request.extensions_mut().extend(extensions.clone());
                request
            })
            .layer(RequestBodyTimeoutLayer::new(SILENCE_MAX))
            .service(routes.clone());
        let service = TowerToHyperService::new(service);
        let connection = http.serve_connection(TokioIo::new(connection), service).with_upgrades();
        let shutdown = shutdown.clone();
        connections.spawn(async move {
            let mut connection = std::pin::pin!(connection);
            if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn serve_tls(TlsSocket { listener, config }: TlsSocket, routes: Router, shutdown: Shutdown) {
    if let Ok(address) = listener.local_addr() {
        tracing::info!("listening on https://{address}");
    }
    let listener = TlsListener::new(TlsAcceptor::from(config), listener);
    let routes = routes.layer(axum::Extension(IsTls));
    serve(listener, |stream, from| tcp_extensions(stream.get_ref().0, from), routes, shutdown)
        .await;
}

/// `opened` yields the socket that uses the gateway's CA, if an administrator ever opens one.
pub async fn start(
    settings: &GatewaySettings,
    mut opened: mpsc::UnboundedReceiver<TlsSocket>,
    routes: &Router,
    shutdown: &Shutdown,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    if let Some(files) = settings.tls.clone() {
        let config = tls::server(files).context("tls_cert_file and tls_key_file")?;
        let listener = bind(settings.tls_listen.unwrap_or(settings.listen)).await?;
        tasks.spawn(serve_tls(TlsSocket { listener, config }, routes.clone(), shutdown.clone()));
    }
    if settings.tls.is_none() || settings.tls_listen.is_some() {
        settings.check_plain_listen(settings.listen)?;
        let listener = bind(settings.listen).await?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        tasks.spawn(serve(listener, tcp_extensions, routes.clone(), shutdown.clone()));
    }
    if settings.login.has_unix_group() {
        let path = &settings.login.socket;
        // Failure is not fatal: tokens work without the socket, and only one gateway on a machine
        // can bind it.
        match bind_unix(path).await {
            Ok(listener) => {
                tracing::info!("listening on {}", path.display());
                let extensions = |socket: &UnixStream, _| unix_extensions(socket);
                tasks.spawn(serve(listener, extensions, routes.clone(), shutdown.clone()));
            }
            Err(error) => {
                tracing::warn!("login_socket: listening on {}: {error:#}", path.display())
            }
        }
    }
    let routes = routes.clone();
    let shutdown = shutdown.clone();
    tasks.spawn(async move {
        if let Some(Some(socket)) = shutdown.run_until_cancelled(opened.recv()).await {
            serve_tls(socket, routes, shutdown).await;
        }
    });
    Ok(())
}
