//! `berth login` and `berth logout`.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use berth_gateway::api;
use berth_model::names::DEFAULT_NAMESPACE;

use crate::client::{self, Client};
use crate::output;

const TOKEN_BYTES_MAX: u64 = 4096;

/// Save a server and a token, for the other commands to use
///
/// The token is asked for, or read from standard input, so that it shows in no list of processes.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth login https://berth.example.com:7420
  berth login http://127.0.0.1:7420 < token.txt")]
pub struct Login {
    /// The gateway, as http://HOST:PORT or https://HOST:PORT
    server: String,
    /// The authorities to trust for https, in place of the system's
    #[arg(long, env = "BERTH_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The namespace to use when a command names none [default: the token's first]
    #[arg(short, long)]
    namespace: Option<String>,
}

fn read_token() -> std::io::Result<String> {
    if std::io::stdin().is_terminal() {
        return rpassword::prompt_password("Token: ");
    }
    let mut line = String::new();
    std::io::stdin().lock().take(TOKEN_BYTES_MAX).read_line(&mut line).map(|_| line)
}

impl Login {
    pub fn run(self) -> anyhow::Result<()> {
        let (server, token) = (
            self.server.trim_end_matches('/').to_owned(),
            read_token().context("reading the token")?.trim().to_owned(),
        );
        ensure!(!token.is_empty(), "no token was given on standard input");
        let ca_file = self.ca_file.as_deref().map(std::path::absolute).transpose()?;
        let client = Client::new(&server, &token, ca_file.as_deref())?
            .with_token_origin("as given; nothing was saved");
        let api::Token { holder, .. } = client.get(api::WHOAMI)?;

        self.namespace
            .iter()
            .try_for_each(|namespace| holder.check_namespace(namespace))
            .map_err(|cause| anyhow!(cause))?;
        let own = holder
            .namespaces
            .first()
            .filter(|_| holder.check_namespace(DEFAULT_NAMESPACE).is_err());
        let namespace = self.namespace.or(own.cloned());
        let place = namespace
            .as_ref()
            .map(|namespace| format!(", in namespace {namespace}"))
            .unwrap_or_default();
        let path = client::Login { server: server.clone(), token, ca_file, namespace }.save()?;
        if let Some(name) = ["BERTH_SERVER", "BERTH_TOKEN", "BERTH_DIR"]
            .into_iter()
            .find(|name| std::env::var_os(name).is_some())
        {
            output::note(format_args!("warning: {name} is set, and wins over the login"));
        }
        output::print(format_args!(
            "Logged in to {server} as {} ({}){place}. Saved in {}.",
            holder.name,
            holder.role.name(),
            path.display()
        ))
    }
}

pub fn logout() -> anyhow::Result<()> {
    output::print(if client::Login::forget()? { "Logged out." } else { "There is no login." })
}
