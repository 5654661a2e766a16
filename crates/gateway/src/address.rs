//! The TLS address at which other machines reach the gateway, with a certificate from the gateway's
//! CA. Nothing listens there until an administrator opens it, or `tls_listen` is set.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_api::{self as api, Address, NewAddress};
use berth_model::access::TokenRole;
use berth_runtime::{describe, files, network, tls};
use berth_settings::GatewaySettings;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc};

use crate::GatewayState;
use crate::auth::Authenticated;
use crate::authority::Authority;
use crate::error::ApiError;
use crate::listen::TlsSocket;

const FILE: &str = "address.json";
const DEFAULT_PORT: u16 = 7443;
/// Each host is a name in the certificate.
const HOSTS_MAX: usize = 100;

/// The port and hosts that administrators have asked for. They are saved, and so survive a restart.
#[derive(Clone, Default, Serialize, Deserialize)]
struct SavedAddress {
    port: Option<u16>,
    hosts: BTreeSet<String>,
}

struct OpenAddress {
    address: SocketAddr,
    authority: Arc<Authority>,
    saved: SavedAddress,
}

pub struct Addresses {
    /// `None` if the gateway has no folder, or has been given a certificate.
    dir: Option<PathBuf>,
    tls_listen: Option<SocketAddr>,
    /// The URL of `listen`.
    local: String,
    open: Mutex<Option<OpenAddress>>,
    sockets: mpsc::UnboundedSender<TlsSocket>,
}

/// An address on every interface is replaced by the address of the default route.
fn url_of(scheme: &str, mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(network::outward_address().unwrap_or(Ipv4Addr::LOCALHOST.into()));
    }
    format!("{scheme}://{address}")
}

impl Addresses {
    /// Reopens the saved address, if any. A socket that is opened, now or later, goes to `sockets`
    /// to be served.
    pub async fn restore(
        settings: &GatewaySettings,
        sockets: mpsc::UnboundedSender<TlsSocket>,
    ) -> anyhow::Result<Self> {
        anyhow::ensure!(
            settings.tls_listen.is_none() || settings.tls.is_some() || settings.dir.is_some(),
            "tls_listen needs tls_cert_file, or gateway_dir for an authority of the gateway's own"
        );
        let is_tls = settings.tls.is_some() && settings.tls_listen.is_none();
        let addresses = Self {
            dir: settings.dir.clone().filter(|_| settings.tls.is_none()),
            tls_listen: settings.tls_listen,
            local: url_of(if is_tls { "https" } else { "http" }, settings.listen),
            open: Mutex::default(),
            sockets,
        };
        let Some(dir) = &addresses.dir else { return Ok(addresses) };
        let path = dir.join(FILE);
        let saved: SavedAddress = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => SavedAddress::default(),
            read => read
                .and_then(|json| Ok(serde_json::from_slice(&json)?))
                .with_context(|| format!("reading {}", path.display()))?,
        };
        let saved_address = saved.port.map(|port| (Ipv4Addr::UNSPECIFIED, port).into());
        if let Some(address) = settings.tls_listen.or(saved_address) {
            let listener = berth_runtime::network::listen(address).await.with_context(|| {
                format!("listening on {address}, where other machines expect this gateway; tls_listen moves it")
            })?;
            *addresses.open.lock().await = Some(addresses.serve(dir, listener, saved)?);
        }
        Ok(addresses)
    }

    fn serve(
        &self,
        dir: &std::path::Path,
        listener: TcpListener,
        saved: SavedAddress,
    ) -> anyhow::Result<OpenAddress> {
        let address = listener.local_addr()?;
        let authority = Arc::new(Authority::open(dir, saved.hosts.clone())?);
        let _ =
            self.sockets.send(TlsSocket { listener, config: tls::server_with(authority.clone())? });
        Ok(OpenAddress { address, authority, saved })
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
                    SavedAddress::default(),
                )?)
            }
        };
        let mut saved = open.saved.clone();
        saved.hosts.extend(host);
        anyhow::ensure!(
            saved.hosts.len() <= HOSTS_MAX,
            "the gateway has {HOSTS_MAX} names already"
        );
        if self.tls_listen.is_none() {
            saved.port = Some(open.address.port());
        }
        open.authority.certify(saved.hosts.clone())?;
        files::replace(&dir.join(FILE), &serde_json::to_vec(&saved)?, true)?;
        open.saved = saved;
        Ok(())
    }

    async fn current(&self) -> Address {
        let open = self.open.lock().await;
        Address {
            local: self.local.clone(),
            url: open.as_ref().map(|open| url_of("https", open.address)),
            ca: open.as_ref().map(|open| open.authority.pinned().into()),
        }
    }
}

/// Where the gateway listens.
#[utoipa::path(get, path = api::ADDRESS, operation_id = "get_address", responses((status = OK, body = Address)))]
pub async fn get(State(gateway): GatewayState) -> Json<Address> {
    Json(gateway.addresses.current().await)
}

/// Opens the gateway to other machines, with TLS by an authority of its own, if it has a folder for one.
#[utoipa::path(post, path = api::ADDRESS, operation_id = "open_address", responses((status = OK, body = Address)))]
pub async fn open(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Json(new): Json<NewAddress>,
) -> Result<Json<Address>, ApiError> {
    auth.require(&[TokenRole::Administrator], "open the gateway to other machines")?;
    let refuse = |cause| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, cause);
    if new.host.as_deref().is_some_and(|host| ServerName::try_from(host).is_err()) {
        return Err(refuse("host: is neither a name nor an address".to_owned()));
    }
    gateway.addresses.open(new).await.map_err(|error| refuse(describe(&*error)))?;
    Ok(Json(gateway.addresses.current().await))
}
