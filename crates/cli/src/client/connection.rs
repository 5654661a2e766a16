//! Which gateway a command talks to, and with which token.

use std::path::PathBuf;

use anyhow::anyhow;

use super::{Client, Login};
use crate::up::DataDir;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The gateway, as http://HOST:PORT or https://HOST:PORT. Its token comes from BERTH_TOKEN
    /// [default: that of `berth login`, or else of a plain `berth up`]
    #[arg(long, env = "BERTH_SERVER", value_name = "URL")]
    server: Option<String>,
    /// The authorities to trust for https, in place of the system's
    #[arg(long, env = "BERTH_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Talk to the `berth up` that keeps its data here
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Connection {
    /// A saved token goes to no server but its own.
    pub fn client(&self) -> anyhow::Result<Client> {
        let wanted = self.server.as_deref().map(|server| server.trim_end_matches('/'));
        let wanted = wanted.filter(|server| !server.is_empty() && self.dir.is_none());
        let token = variable("BERTH_TOKEN").filter(|_| self.dir.is_none());
        if let Some((server, token)) = wanted.zip(token.as_ref()) {
            return Client::new(server, token, self.ca_file.as_deref());
        }

        let names_a_dir =
            self.dir.is_some() || (wanted.is_none() && variable("BERTH_DIR").is_some());
        let login = if names_a_dir { None } else { Login::read()? };
        if let Some(login) =
            login.filter(|login| wanted.is_none_or(|server| server == login.server))
        {
            let ca_file = self.ca_file.as_deref().or(login.ca_file.as_deref());
            return match token {
                Some(token) => Client::new(&login.server, &token, ca_file),
                None => Ok(Client {
                    token_origin: "from `berth login`",
                    namespace: login.namespace.clone(),
                    ..Client::new(&login.server, &login.token, ca_file)?
                }),
            };
        }

        let dir = DataDir::new(self.dir.clone())?;
        match (
            wanted,
            dir.read_env().filter(|(local, _)| wanted.is_none_or(|server| server == local)),
        ) {
            (_, Some((server, own))) => Client::new(&server, &token.unwrap_or(own), None),
            (Some(server), None) => {
                Err(anyhow!("{server} needs a token: run `berth login`, or set BERTH_TOKEN"))
            }
            (None, None) => Err(anyhow!(
                "no Berth was found in {}: start one with `berth up --detach`, or name one with `berth login`",
                dir.path().display()
            )),
        }
    }
}
