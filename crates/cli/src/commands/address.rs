//! `berth address`, and the way from another machine to the gateway, which `berth join` prints too.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::{self as api, NewAddress};
use berth_client::Client;
use berth_model::shell::shell_word;
use berth_runtime::http::{
    Trust, check_transport, host_of, is_loopback, is_remote_plain_http, parse_server,
};
use berth_runtime::tls::{PinnedCa, read_certificates};

use crate::connection::Connection;
use crate::output;

const PEM_LINE_BYTES: usize = 64;

#[derive(clap::Args)]
pub struct GatewayAddressArgs {
    /// The gateway, as that machine reaches it [default: at this machine's address, or as this command does]
    #[arg(long, value_name = "URL")]
    address: Option<String>,
    /// That address is a proxy with a certificate of its own, so pin no authority
    #[arg(long, requires = "address")]
    behind_proxy: bool,
}

/// How another machine reaches the gateway.
pub struct GatewayAddress {
    pub server: String,
    pub ca: Option<PinnedCa>,
    /// A connection to `server` crosses a network without TLS.
    pub is_remote_plain_http: bool,
}

/// The authority that this command trusts, if it trusts just one.
fn sole_trusted_ca(trust: &Trust) -> anyhow::Result<Option<PinnedCa>> {
    let in_file = trust.ca_file.as_deref().map(read_certificates).transpose()?;
    let sole = in_file.filter(|all| all.len() == 1).and_then(|mut all| all.pop());
    Ok(trust.ca.clone().or(sole.map(PinnedCa)))
}

impl GatewayAddressArgs {
    /// Opens the gateway to other machines, if the address is not reachable otherwise.
    pub fn resolve_and_open(
        &self,
        client: &Client,
        allow_plain_http: bool,
    ) -> anyhow::Result<GatewayAddress> {
        let given = self.address.as_deref().map(parse_server).transpose()?;
        let needs_opening = match &given {
            Some(address) => address.scheme_str() == Some("https") && !self.behind_proxy,
            None => client.is_local() || is_loopback(&parse_server(client.server())?),
        };
        let mut server = client.server().to_owned();
        let mut ca = sole_trusted_ca(client.trust())?;
        if needs_opening {
            let host = given.as_ref().map(|address| host_of(address).to_owned());
            let port = given.as_ref().map(|address| address.port_u16().unwrap_or(443));
            let opened: api::Address = client.post(api::ADDRESS, &NewAddress { host, port })?;
            if let Some((url, port)) = opened.url.as_ref().zip(port)
                && !url.ends_with(&format!(":{port}"))
            {
                output::note(format_args!(
                    "warning: the gateway listens at {url}, so port {port} must be forwarded there"
                ));
            }
            let fallback = if client.is_local() { opened.local } else { server };
            server = opened.url.unwrap_or(fallback);
            if let Some(text) = opened.ca {
                ca = Some(text.parse::<PinnedCa>().map_err(anyhow::Error::msg)?);
            }
        }
        let server = self.address.clone().unwrap_or(server);
        let uri = parse_server(&server)?;
        let allow_plain_http =
            allow_plain_http || (given.is_none() && client.trust().allow_plain_http);
        check_transport(&uri, &Trust { allow_plain_http, ..Trust::default() })?;
        if is_loopback(&uri) {
            output::note(
                "warning: other machines cannot reach this address; see tls_listen in `berth config`, and --address",
            );
        }
        let is_pinned = uri.scheme_str() == Some("https") && !self.behind_proxy;
        Ok(GatewayAddress {
            server,
            ca: ca.filter(|_| is_pinned),
            is_remote_plain_http: is_remote_plain_http(&uri),
        })
    }
}

/// Open the gateway to other machines, and print the command that logs a person in from one
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth address
  berth address --address https://head.lab:7443
  berth address --pem >berth.crt")]
pub struct Address {
    #[command(flatten)]
    gateway_address: GatewayAddressArgs,
    /// Print the authority's certificate instead, for a browser, curl or Prometheus to trust
    #[arg(long)]
    pem: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Address {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let gateway_address =
            self.gateway_address.resolve_and_open(&client, self.connection.allows_plain_http())?;
        if self.pem {
            let Some(PinnedCa(der)) = gateway_address.ca else {
                anyhow::bail!("the gateway has no certificate authority of its own")
            };
            // Three bytes make four characters.
            let lines = der.chunks(PEM_LINE_BYTES / 4 * 3).map(|line| BASE64_STANDARD.encode(line));
            let body = lines.collect::<Vec<_>>().join("\n");
            return output::print(format_args!(
                "-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----"
            ));
        }
        let mut words = vec!["berth login".to_owned(), shell_word(&gateway_address.server)];
        if let Some(ca) = gateway_address.ca {
            words.push(format!("--ca {}", String::from(ca)));
        }
        if gateway_address.is_remote_plain_http {
            words.push("--allow-plain-http".to_owned());
        }
        output::print(words.join(" "))
    }
}
