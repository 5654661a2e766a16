//! `berth dashboard`.

use berth_api::{self as api, SignInLink};

use crate::client::{Client, Connection};
use crate::output;

/// Print a link that signs a browser in to the dashboard. It works once, within an hour
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth dashboard")]
pub struct Dashboard {
    #[command(flatten)]
    connection: Connection,
}

pub fn link(client: &Client) -> anyhow::Result<String> {
    let SignInLink { path } = client.post(api::SIGN_IN_LINKS, &())?;
    if client.is_local() {
        let address: api::Address = client.get(api::ADDRESS)?;
        return Ok(format!("{}{path}", address.local));
    }
    Ok(format!("{}{path}", client.server()))
}

impl Dashboard {
    pub fn run(self) -> anyhow::Result<()> {
        output::print(link(&self.connection.client()?)?)
    }
}
