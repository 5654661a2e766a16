//! `berth secret`.

use std::io::{IsTerminal, Read};

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api as api;
use berth_model::limits;
use serde_json::json;

use crate::job::Scope;
use crate::write;

/// Store a secret of a namespace
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth secret set HF_TOKEN < token.txt
  berth secret set registry --registry registry.example.com --username robot")]
pub enum Secret {
    /// Store standard input, less one final newline. Nothing prints it back
    ///
    /// `berth get secrets` lists them, and `berth delete secret NAME` removes one.
    Set(Set),
}

#[derive(clap::Args)]
pub struct Set {
    name: String,
    /// The secret is the password of this image registry, for `run --pull-secret`
    #[arg(long, value_name = "HOST", requires = "username")]
    registry: Option<String>,
    #[arg(long, requires = "registry")]
    username: Option<String>,
    #[command(flatten)]
    scope: Scope,
}

fn read_value(name: &str) -> anyhow::Result<Vec<u8>> {
    if std::io::stdin().is_terminal() {
        return Ok(rpassword::prompt_password(format!("{name}: "))?.into_bytes());
    }
    let mut bytes = Vec::new();
    std::io::stdin().take(limits::DATA_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= limits::DATA_BYTES,
        "it holds more than {} MiB",
        limits::DATA_BYTES >> 20
    );
    Ok(bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(&bytes).to_vec())
}

impl Secret {
    pub fn run(self) -> anyhow::Result<()> {
        let Self::Set(Set { name, registry, username, scope }) = self;
        let client = scope.connection.client()?;
        let value = read_value(&name).context("reading standard input")?;
        ensure!(!value.is_empty(), "standard input is empty, so nothing was stored");
        let (kind, key, value) = match registry.zip(username) {
            Some((registry, username)) => {
                let auth = BASE64_STANDARD.encode([username.as_bytes(), b":", &value].concat());
                let config = json!({"auths": {registry: {"auth": auth}}});
                (
                    "kubernetes.io/dockerconfigjson",
                    ".dockerconfigjson",
                    config.to_string().into_bytes(),
                )
            }
            None => ("Opaque", name.as_str(), value),
        };
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": client.namespace_or_default(&scope.namespace)},
            "type": kind,
            "data": {key: BASE64_STANDARD.encode(value)},
        });
        let documents = [write::document(secret.to_string())];
        write::print_results(&documents, &write::send(&client, api::APPLY, &documents)?)
    }
}
