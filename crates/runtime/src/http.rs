//! The client by which commands and agents call the gateway.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
pub use berth_settings::Trust;
use ureq::http::Uri;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Fails if a token sent to `server` would cross a network unencrypted, unless `trust` allows that.
pub fn check_transport(server: &Uri, trust: &Trust) -> anyhow::Result<()> {
    ensure!(
        trust.allow_plain_http || !is_remote_plain_http(server),
        "{server} is plain HTTP on a network, where anyone could read a token; use https://, or set allow_plain_http (BERTH_ALLOW_PLAIN_HTTP=true)"
    );
    Ok(())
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

pub fn is_remote_plain_http(server: &Uri) -> bool {
    server.scheme_str() == Some("http") && !is_loopback(server)
}

/// Redirects are not followed, since one could send the token elsewhere.
fn config() -> ureq::config::ConfigBuilder<ureq::typestate::AgentScope> {
    ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(CONNECT_TIMEOUT))
}

pub fn client(server: &str, trust: &Trust) -> anyhow::Result<ureq::Agent> {
    let uri = parse_server(server)?;
    check_transport(&uri, trust)?;
    let is_tls = uri.scheme_str() == Some("https");
    let mut config = config();
    // A proxy could read plain HTTP, and a gateway with a pinned authority is on the local network.
    if !is_tls || is_loopback(&uri) || trust.ca.is_some() {
        config = config.proxy(None);
    }
    if is_tls {
        config = config.tls_config(tls::client(trust)?);
    }
    Ok(config.build().into())
}

/// A client that calls the server at `socket`, whatever the URL.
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
