//! `berth login` and `berth logout`.

use std::io::{BufRead, IsTerminal, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use berth_api as api;
use berth_client::{Client, SavedLogin};
use berth_model::names::DEFAULT_NAMESPACE;
use berth_runtime::http::Trust;

use crate::connection::TrustArgs;
use crate::output;

const TOKEN_BYTES_MAX: u64 = 4096;

/// Save a server and a token, for the other commands to use
///
/// The token is asked for, or read from standard input, so that it shows in no list of processes.
/// With none, you sign in by the gateway's single sign-on, in any browser.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth login https://berth.example.com:7443
  berth login http://127.0.0.1:7420 < token.txt")]
pub struct Login {
    /// The gateway, as https://HOST:PORT or http://HOST:PORT
    server: String,
    #[command(flatten)]
    trust: TrustArgs,
    /// The namespace to use when a command names none [default: the token's first]
    #[arg(short, long)]
    namespace: Option<String>,
}

fn read_token() -> std::io::Result<String> {
    if std::io::stdin().is_terminal() {
        return rpassword::prompt_password("Token, or Enter for single sign-on: ");
    }
    let mut line = String::new();
    std::io::stdin().lock().take(TOKEN_BYTES_MAX).read_line(&mut line).map(|_| line)
}

/// Single sign-on by the OAuth device flow. Returns once the person has approved, or can no longer do so.
fn log_in_by_sso(client: &Client) -> anyhow::Result<String> {
    let login: api::DeviceLogin = client.post(api::DEVICE_LOGINS, &())?;
    output::note(format_args!(
        "Open {} in a browser, and confirm the code {}.",
        berth_model::text::sanitize(&login.url),
        berth_model::text::sanitize(&login.user_code)
    ));
    let grant = api::DeviceGrant { grant: login.grant };
    let started = Instant::now();
    let mut interval_seconds = login.interval_seconds.max(1);
    while started.elapsed().as_secs() < login.expires_in_seconds {
        std::thread::sleep(Duration::from_secs(interval_seconds));
        let polled: api::DevicePoll = client.post(api::DEVICE_LOGIN_POLLS, &grant)?;
        if let Some(secret) = polled.secret {
            return Ok(secret);
        }
        interval_seconds = interval_seconds.max(polled.interval_seconds);
    }
    bail!("the code has expired; run `berth login` again")
}

impl Login {
    pub fn run(self) -> anyhow::Result<()> {
        let server = self.server.trim_end_matches('/').to_owned();
        let mut trust = self.trust.overriding(Trust::default());
        trust.ca_file = trust.ca_file.as_deref().map(std::path::absolute).transpose()?;
        let anonymous = Client::anonymous(&server, &trust)?;
        let token = match read_token().context("reading the token")?.trim() {
            "" => log_in_by_sso(&anonymous)
                .context("no token was given, and single sign-on failed")?,
            given => given.to_owned(),
        };
        let client =
            Client::new(&server, &token, &trust)?.with_token_origin("as given; nothing was saved");
        let api::Token { caller, .. } = client.get(api::WHOAMI)?;

        if let Some(namespace) = &self.namespace {
            caller.check_namespace(namespace).map_err(|cause| anyhow!(cause))?;
        }
        let token_namespace = caller
            .namespaces
            .first()
            .filter(|_| caller.check_namespace(DEFAULT_NAMESPACE).is_err());
        let namespace = self.namespace.or(token_namespace.cloned());
        let place = namespace
            .as_ref()
            .map(|namespace| format!(", in namespace {namespace}"))
            .unwrap_or_default();
        let path = SavedLogin { server: server.clone(), token, trust, namespace }.save()?;
        if let Some(name) = ["BERTH_SERVER", "BERTH_TOKEN", "BERTH_DIR"]
            .into_iter()
            .find(|name| std::env::var_os(name).is_some())
        {
            output::note(format_args!("warning: {name} is set, and wins over the login"));
        }
        output::print(format_args!(
            "Logged in to {server} as {} ({}){place}. Saved in {}.",
            caller.name,
            caller.role.name(),
            path.display()
        ))
    }
}

pub fn logout() -> anyhow::Result<()> {
    output::print(if SavedLogin::remove()? { "Logged out." } else { "There is no login." })
}
