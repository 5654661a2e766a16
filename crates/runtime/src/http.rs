//! The client by which commands and agents call the gateway.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use ureq::http::Uri;

use crate::tls::{self, PinnedCa};

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// What a client needs before it sends its token to a server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trust {
    /// These two take the place of the system's authorities. The first wins.
    pub ca: Option<PinnedCa>,
    pub ca_file: Option<PathBuf>,
    pub allow_plain_http: bool,
}

impl Trust {
    pub fn of_file(ca_file: Option<&Path>) -> Self {
        Self { ca_file: ca_file.map(Path::to_owned), ..Self::default() }
    }

    pub fn check(&self, server: &Uri) -> anyhow::Result<()> {
        ensure!(
            self.allow_plain_http || !is_exposed(server),
            "{server} is plain HTTP on a network, where anyone could read a token; use https://, or set allow_plain_http (BERTH_ALLOW_PLAIN_HTTP=true)"
        );
        Ok(())
    }
}

pub fn parse_server(server: &str) -> anyhow::Result<Uri> {
    let uri =
        server.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.with_context(|| format!("the server {server:?} is not a URL of the form http://HOST:PORT"))
}

/// A name or an address, without the brackets of IPv6.
pub fn host_of(server: &Uri) -> &str {
    server.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub fn is_loopback(server: &Uri) -> bool {
    let address = host_of(server).parse::<IpAddr>();
    host_of(server) == "localhost"
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// Whether what is sent to it crosses a network in the clear.
pub fn is_exposed(server: &Uri) -> bool {
    server.scheme_str() == Some("http") && !is_loopback(server)
}

/// It follows no redirect, which could lead its token elsewhere.
fn config() -> ureq::config::ConfigBuilder<ureq::typestate::AgentScope> {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(CONNECT_WITHIN))
}

pub fn client(server: &str, trust: &Trust) -> anyhow::Result<ureq::Agent> {
    let uri = parse_server(server)?;
    trust.check(&uri)?;
    let is_tls = uri.scheme_str() == Some("https");
    let mut config = config();
    // A proxy could read plain HTTP, and a gateway with an authority of its own is on the local network.
    if !is_tls || is_loopback(&uri) || trust.ca.is_some() {
        config = config.proxy(None);
    }
    if is_tls {
        config = config.tls_config(tls::client(trust)?);
    }
    Ok(config.build().into())
}

/// Whatever the URL, it calls the server at `socket`.
pub fn socket_client(socket: &Path) -> ureq::Agent {
    let resolver = ureq::unversioned::resolver::DefaultResolver::default();
    let connector = crate::unix_transport::UnixConnector(socket.to_owned());
    ureq::Agent::with_parts(config().proxy(None).build(), connector, resolver)
}

/// The value of the `Authorization` header.
pub fn bearer(token: &str) -> anyhow::Result<String> {
    ensure!(
        token.trim().chars().all(|c| c.is_ascii_graphic()),
        "the token has spaces or other characters that no token has"
    );
    Ok(format!("Bearer {}", token.trim()))
}
