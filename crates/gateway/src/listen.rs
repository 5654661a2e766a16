//! The gateway's sockets, plain and with TLS.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use axum::extract::ConnectInfo;
use axum::serve::Listener;
use axum::{Extension, Router};
use berth_runtime::{Settings, Shutdown, tls};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tower::ServiceBuilder;
use tower_http::timeout::RequestBodyTimeoutLayer;

/// Before a request, or in the middle of one.
pub const SILENCE_MAX: Duration = Duration::from_secs(60);

/// On the requests that came over TLS.
#[derive(Clone, Copy)]
pub struct IsTls;

async fn bind(scheme: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("listening on {address}"))?;
    tracing::info!("listening on {scheme}://{}", listener.local_addr()?);
    Ok(listener)
}

/// In place of `axum::serve`, which waits for ever on a client that says nothing.
async fn serve<L: Listener<Addr = SocketAddr>>(
    mut listener: L,
    socket_of: fn(&L::Io) -> &TcpStream,
    routes: Router,
    shutdown: Shutdown,
) {
    let (mut http, open) = (http1::Builder::new(), GracefulShutdown::new());
    http.timer(TokioTimer::new()).header_read_timeout(SILENCE_MAX);
    while let Some((connection, from)) = shutdown.run_until_cancelled(listener.accept()).await {
        drop(socket_of(&connection).set_nodelay(true));
        let service = ServiceBuilder::new()
            .layer(Extension(ConnectInfo(from)))
            .layer(RequestBodyTimeoutLayer::new(SILENCE_MAX))
            .service(routes.clone());
        let service = TowerToHyperService::new(service);
        tokio::spawn(open.watch(http.serve_connection(TokioIo::new(connection), service)));
    }
    drop(listener);
    open.shutdown().await;
}

pub async fn start(
    settings: &Settings,
    routes: &Router,
    shutdown: &Shutdown,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    if let Some(files) = settings.tls.clone() {
        let acceptor =
            TlsAcceptor::from(tls::server(files).context("tls_cert_file and tls_key_file")?);
        let listener = TlsListener::new(
            acceptor,
            bind("https", settings.tls_listen.unwrap_or(settings.listen)).await?,
        );
        tasks.spawn(serve(
            listener,
            |stream| stream.get_ref().0,
            routes.clone().layer(Extension(IsTls)),
            shutdown.clone(),
        ));
    }
    if settings.tls.is_none() || settings.tls_listen.is_some() {
        tasks.spawn(serve(
            bind("http", settings.listen).await?,
            |socket| socket,
            routes.clone(),
            shutdown.clone(),
        ));
    }
    Ok(())
}
