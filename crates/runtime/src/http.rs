//! The client by which commands and agents call the gateway.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use ureq::http::Uri;

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

pub fn parse_server(server: &str) -> anyhow::Result<Uri> {
    let uri =
        server.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    uri.with_context(|| format!("the server {server:?} is not a URL of the form http://HOST:PORT"))
}

pub fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// It follows no redirect, which could lead its token elsewhere.
pub fn client(server: &str, ca_file: Option<&Path>) -> anyhow::Result<ureq::Agent> {
    let uri = parse_server(server)?;
    let mut config = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(CONNECT_WITHIN));
    if is_loopback(&uri) {
        config = config.proxy(None);
    }
    if uri.scheme_str() == Some("https") {
        config = config.tls_config(crate::tls::client(ca_file)?);
    }
    Ok(config.build().into())
}

/// The value of the `Authorization` header.
pub fn bearer(token: &str) -> anyhow::Result<String> {
    ensure!(
        token.trim().chars().all(|c| c.is_ascii_graphic()),
        "the token has spaces or other characters that no token has"
    );
    Ok(format!("Bearer {}", token.trim()))
}
