//! `berth join`.

use berth_gateway::api::{self, NewToken};
use berth_model::TokenRole;
use berth_runtime::http::{is_loopback, parse_server};

use crate::client::Connection;
use crate::output;
use crate::up::shell_word;

/// Make a token for a new node, and print the one command that joins it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth join gpu-2 --address https://head.lab:7443")]
pub struct Join {
    node: String,
    /// The gateway, as that machine reaches it [default: as this one does]
    #[arg(long, value_name = "URL")]
    address: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Join {
    pub fn run(self) -> anyhow::Result<()> {
        berth_manifest::check_name("the node's name", &self.node)?;
        let client = self.connection.client()?;
        let server = self.address.as_deref().unwrap_or(client.server());
        if is_loopback(&parse_server(server)?) {
            output::note(
                "warning: other machines cannot reach this address; see tls_listen in `berth config`, and --address",
            );
        }
        let new = NewToken {
            name: format!("node-{}-{}", hex::encode(rand::random::<[u8; 2]>()), self.node),
            role: TokenRole::Node,
            namespaces: Vec::new(),
            queues: Vec::new(),
            node: Some(self.node.clone()),
            expires_in_seconds: None,
        };
        let secret = client.post::<api::Token>(api::TOKENS, &new)?.secret.unwrap_or_default();
        output::note(format_args!(
            "Run this on {}. Its token, {:?}, works until it is revoked.",
            self.node, new.name
        ));
        output::print(format_args!(
            "BERTH_SERVER={} BERTH_TOKEN={secret} berth serve agent --node-name {}",
            shell_word(server),
            self.node
        ))
    }
}
