//! `berth join`.

use berth_api::{self as api, NewToken};
use berth_model::access::TokenRole;
use berth_model::shell::shell_word;

use super::address::GatewayAddressArgs;
use crate::connection::Connection;
use crate::output;

/// Make a token for a new node, and print the one command that joins it
///
/// The gateway of `berth up` then listens for other machines, with TLS. The command pins its authority.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth join gpu-2
  berth join gpu-2 --address https://head.lab:7443
  berth join gpu-2 --env-file | ssh root@gpu-2 'umask 077; cat >/etc/berth/agent'")]
pub struct Join {
    node: String,
    #[command(flatten)]
    gateway_address: GatewayAddressArgs,
    /// Print the agent's variables instead, one a line, as /etc/berth/agent holds them
    #[arg(long)]
    env_file: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Join {
    pub fn run(self) -> anyhow::Result<()> {
        berth_manifest::check_name("the node's name", &self.node)?;
        let client = self.connection.client()?;
        let gateway_address =
            self.gateway_address.resolve_and_open(&client, self.connection.allows_plain_http())?;
        let new = NewToken {
            name: format!("node-{}-{}", hex::encode(rand::random::<[u8; 2]>()), self.node),
            role: TokenRole::Node,
            namespaces: Vec::new(),
            queues: Vec::new(),
            node: Some(self.node.clone()),
            user: None,
            expires_in_seconds: None,
        };
        let secret = client.post::<api::Token>(api::TOKENS, &new)?.secret.unwrap_or_default();
        output::note(format_args!(
            "This is for {}. Its token, {:?}, works until it is revoked.",
            self.node, new.name
        ));
        let mut variables = vec![format!("BERTH_SERVER={}", shell_word(&gateway_address.server))];
        if let Some(ca) = gateway_address.ca {
            variables.push(format!("BERTH_CA={}", String::from(ca)));
        }
        if gateway_address.is_remote_plain_http {
            variables.push("BERTH_ALLOW_PLAIN_HTTP=true".to_owned());
        }
        variables.push(format!("BERTH_TOKEN={secret}"));
        if self.env_file {
            variables.push(format!("BERTH_NODE_NAME={}", self.node));
            return output::print(variables.join("\n"));
        }
        output::print(format_args!(
            "{} berth serve agent --node-name {}",
            variables.join(" "),
            self.node
        ))
    }
}
