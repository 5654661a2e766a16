//! Which gateway a command talks to, and as whom.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use berth_client::{Client, SOCKET_SCHEME, SavedLogin};
use berth_devcluster::DataDir;
use berth_runtime::http::Trust;
use berth_runtime::tls::PinnedCa;
use berth_settings::DEFAULT_LOGIN_SOCKET;
use clap::{Args, FromArgMatches};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The gateway, as https://HOST:PORT, http://HOST:PORT or unix:PATH. Its token comes from BERTH_TOKEN
    /// [default: that of `berth login`, or else of a plain `berth up`, or else this machine's socket]
    #[arg(long, env = "BERTH_SERVER", value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    trust: TrustArgs,
    /// Talk to the `berth up` that keeps its data here
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct TrustArgs {
    /// The authorities to trust for https, in place of the system's
    #[arg(long, env = "BERTH_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The one authority to trust for https, as `berth address` prints it
    #[arg(long, env = "BERTH_CA", value_name = "CERTIFICATE", hide_env_values = true)]
    ca: Option<PinnedCa>,
    /// Send the token over http:// to another machine, where anyone on the way can read it
    #[arg(long, env = "BERTH_ALLOW_PLAIN_HTTP")]
    allow_plain_http: bool,
}

impl TrustArgs {
    /// The flags win over what `berth login` saved.
    pub fn overriding(&self, saved: Trust) -> Trust {
        let allow_plain_http = self.allow_plain_http || saved.allow_plain_http;
        if self.ca.is_none() && self.ca_file.is_none() {
            return Trust { allow_plain_http, ..saved };
        }
        Trust { ca: self.ca.clone(), ca_file: self.ca_file.clone(), allow_plain_http }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Connection {
    pub fn allows_plain_http(&self) -> bool {
        self.trust.allow_plain_http
    }

    /// The flags with which another `berth`, started in any folder, reaches the same gateway.
    pub fn flags(&self) -> std::io::Result<Vec<String>> {
        let path = |path: &Path| std::path::absolute(path).map(|path| path.display().to_string());
        let dir = self
            .dir
            .clone()
            .or(variable("BERTH_DIR").filter(|_| self.server.is_none()).map(PathBuf::from));
        let values = [
            ("--server", self.server.clone()),
            ("--dir", dir.as_deref().map(path).transpose()?),
            ("--ca-file", self.trust.ca_file.as_deref().map(path).transpose()?),
            ("--ca", self.trust.ca.clone().map(String::from)),
        ];
        let given = values.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
        Ok(given
            .flatten()
            .chain(self.trust.allow_plain_http.then(|| "--allow-plain-http".to_owned()))
            .collect())
    }

    /// A saved token goes to no server but the one that it was saved for.
    pub fn client(&self) -> anyhow::Result<Client> {
        let wanted = self.server.as_deref().map(|server| server.trim_end_matches('/'));
        let wanted = wanted.filter(|server| !server.is_empty() && self.dir.is_none());
        if let Some(socket) = wanted.and_then(|server| server.strip_prefix(SOCKET_SCHEME)) {
            return Client::local(Path::new(socket));
        }
        let token = variable("BERTH_TOKEN").filter(|_| self.dir.is_none());
        if let Some((server, token)) = wanted.zip(token.as_ref()) {
            return Client::new(server, token, &self.trust.overriding(Trust::default()));
        }

        let names_a_dir =
            self.dir.is_some() || (wanted.is_none() && variable("BERTH_DIR").is_some());
        let login = if names_a_dir { None } else { SavedLogin::read()? };
        if let Some(login) =
            login.filter(|login| wanted.is_none_or(|server| server == login.server))
        {
            let trust = self.trust.overriding(login.trust);
            return match token {
                Some(token) => Client::new(&login.server, &token, &trust),
                None => Ok(Client::new(&login.server, &login.token, &trust)?
                    .with_token_origin("from `berth login`")
                    .with_default_namespace(login.namespace)),
            };
        }

        let dir = DataDir::new(self.dir.clone())?;
        let started_here =
            dir.read_env().filter(|local| wanted.is_none_or(|server| server == local.server));
        let socket = Path::new(DEFAULT_LOGIN_SOCKET);
        match (wanted, started_here) {
            (_, Some(mut local)) => {
                local.token = token.unwrap_or(local.token);
                local.client()
            }
            (Some(server), None) => {
                Err(anyhow!("{server} needs a token: run `berth login`, or set BERTH_TOKEN"))
            }
            (None, None) if !names_a_dir && token.is_none() && socket.exists() => {
                Client::local(socket)
            }
            (None, None) => Err(anyhow!(
                "no Berth was found in {}: start one with `berth up --detach`, or name one with `berth login`",
                dir.path().display()
            )),
        }
    }
}

/// For commands that take none of these flags.
pub fn client_from_environment() -> anyhow::Result<Client> {
    let matches =
        Connection::augment_args(clap::Command::new("berth")).try_get_matches_from(["berth"])?;
    Connection::from_arg_matches(&matches)?.client()
}
