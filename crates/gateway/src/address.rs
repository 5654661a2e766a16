//! Where other machines reach the gateway, under its own authority. Nothing listens there until an
//! administrator asks, or `tls_listen` does.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_model::access::TokenRole;
use berth_runtime::{Settings, describe, files, network, tls};
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};

use crate::Shared;
use crate::api::{self, Address, NewAddress};
use crate::auth::Session;
use crate::authority::Authority;
use crate::error::ApiError;
use crate::listen::TlsSocket;

const FILE: &str = "address.json";
const DEFAULT_PORT: u16 = 7443;
/// Each is a name in the certificate.
const HOSTS_MAX: usize = 100;

/// What has been asked for, which holds through a restart.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Asked {
    port: Option<u16>,
    hosts: BTreeSet<String>,
}

struct Open {
    address: SocketAddr,
    authority: Arc<Authority>,
    asked: Asked,
}

pub struct Addresses {
    /// `None` if the gateway has no folder, or has been given a certificate.
    dir: Option<PathBuf>,
    tls_listen: Option<SocketAddr>,
    /// The URL of `listen`.
    local: String,
    open: Mutex<Option<Open>>,
    sockets: mpsc::UnboundedSender<TlsSocket>,
}

/// An address that listens on every interface is reached by that of the default route.
fn url_of(scheme: &str, mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(network::outward_address().unwrap_or(Ipv4Addr::LOCALHOST.into()));
    }
    format!("{scheme}://{address}")
}

impl Addresses {
    /// Whatever it opens, now or later, goes to `sockets` to be served.
    pub async fn restore(
        settings: &Settings,
        sockets: mpsc::UnboundedSender<TlsSocket>,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(
            settings.tls_listen.is_none()
                || settings.tls.is_some()
                || settings.gateway_dir.is_some(),
            "tls_listen needs tls_cert_file, or gateway_dir for an authority of the gateway's own"
        );
        let is_tls = settings.tls.is_some() && settings.tls_listen.is_none();
        let addresses = Self {
            dir: settings.gateway_dir.clone().filter(|_| settings.tls.is_none()),
            tls_listen: settings.tls_listen,
            local: url_of(if is_tls { "https" } else { "http" }, settings.listen),
            open: Mutex::default(),
            sockets,
        };
        let Some(dir) = &addresses.dir else { return Ok(addresses) };
        let path = dir.join(FILE);
        let asked: Asked = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Asked::default(),
            read => read
                .and_then(|json| Ok(serde_json::from_slice(&json)?))
                .with_context(|| format!("reading {}", path.display()))?,
        };
        let kept = asked.port.map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
        if let Some(address) = settings.tls_listen.or(kept) {
            let listener = TcpListener::bind(address).await.with_context(|| {
                format!("listening on {address}, where other machines expect this gateway; tls_listen moves it")
            })?;
            *addresses.open.lock().await = Some(addresses.serve(dir, listener, asked)?);
        }
        Ok(addresses)
    }

    fn serve(
        &self,
        dir: &std::path::Path,
        listener: TcpListener,
        asked: Asked,
    ) -> anyhow::Result<Open> {
        let address = listener.local_addr()?;
        let authority = Arc::new(Authority::open(dir, asked.hosts.clone())?);
        let _ =
            self.sockets.send(TlsSocket { listener, config: tls::server_with(authority.clone())? });
        Ok(Open { address, authority, asked })
    }

    async fn open(&self, NewAddress { host, port }: NewAddress) -> anyhow::Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let mut guard = self.open.lock().await;
        let open = match &mut *guard {
            Some(open) => open,
            closed => {
                let ports = [port.unwrap_or(DEFAULT_PORT), 0];
                let choices = ports.map(|port| SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)));
                closed.insert(self.serve(
                    dir,
                    TcpListener::bind(&choices[..]).await?,
                    Asked::default(),
                )?)
            }
        };
        let mut asked = open.asked.clone();
        asked.hosts.extend(host);
        anyhow::ensure!(
            asked.hosts.len() <= HOSTS_MAX,
            "the gateway has {HOSTS_MAX} names already"
        );
        if self.tls_listen.is_none() {
            asked.port = Some(open.address.port());
        }
        open.authority.certify(asked.hosts.clone())?;
        files::replace(&dir.join(FILE), &serde_json::to_vec(&asked)?, true)?;
        open.asked = asked;
        Ok(())
    }

    async fn shown(&self) -> Address {
        let open = self.open.lock().await;
        Address {
            local: self.local.clone(),
            url: open.as_ref().map(|open| url_of("https", open.address)),
            ca: open.as_ref().map(|open| open.authority.pinned()),
        }
    }
}

/// Where the gateway listens.
#[utoipa::path(get, path = api::ADDRESS, operation_id = "get_address", responses((status = OK, body = Address)))]
pub async fn get(State(gateway): Shared) -> Json<Address> {
    Json(gateway.addresses.shown().await)
}

/// Opens the gateway to other machines, with TLS by an authority of its own, if it has a folder for one.
#[utoipa::path(post, path = api::ADDRESS, operation_id = "open_address", responses((status = OK, body = Address)))]
pub async fn open(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
    Json(new): Json<NewAddress>,
) -> Result<Json<Address>, ApiError> {
    session.require(&[TokenRole::Administrator], "open the gateway to other machines")?;
    let refuse = |cause| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, cause);
    if new.host.as_deref().is_some_and(|host| ServerName::try_from(host).is_err()) {
        return Err(refuse("host: is neither a name nor an address".to_owned()));
    }
    gateway.addresses.open(new).await.map_err(|error| refuse(describe(&*error)))?;
    Ok(Json(gateway.addresses.shown().await))
}
