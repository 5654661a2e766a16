//! The gateway's sockets, plain and with TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::serve::{Listener, ListenerExt};
use berth_runtime::settings::Identity;
use berth_runtime::{Settings, Shutdown, tls};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// On the requests that came over TLS.
#[derive(Clone, Copy)]
pub struct IsTls;

fn acceptor(Identity { certificate, key }: &Identity) -> anyhow::Result<TlsAcceptor> {
    let chain = tls::read_certificates(certificate).context("tls_cert_file")?;
    let key = PrivateKeyDer::from_pem_file(key)
        .ok()
        .with_context(|| format!("tls_key_file: {} holds no PEM key", key.display()))?;
    let config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    let config = config
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("tls_cert_file and tls_key_file")?;
    Ok(Arc::new(config).into())
}

async fn bind(scheme: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("listening on {address}"))?;
    tracing::info!("listening on {scheme}://{}", listener.local_addr()?);
    Ok(listener)
}

fn serve<L: Listener<Addr = SocketAddr>>(
    listener: L,
    socket_of: fn(&L::Io) -> &TcpStream,
    routes: Router,
    shutdown: Shutdown,
) -> impl Future<Output = ()> {
    let listener = listener.tap_io(move |connection| drop(socket_of(connection).set_nodelay(true)));
    let serving = axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>());
    async move {
        if let Err(error) = serving.with_graceful_shutdown(shutdown.cancelled_owned()).await {
            tracing::error!("serving HTTP: {error}");
        }
    }
}

pub async fn start(
    settings: &Settings,
    routes: &Router,
    shutdown: &Shutdown,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<()> {
    if let Some(acceptor) = settings.tls.as_ref().map(acceptor).transpose()? {
        let listener = TlsListener::new(
            acceptor,
            bind("https", settings.tls_listen.unwrap_or(settings.listen)).await?,
        );
        tasks.spawn(serve(
            listener,
            |stream| stream.get_ref().0,
            routes.clone().layer(axum::Extension(IsTls)),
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
