//! `berth dashboard`.

use crate::connection::Connection;
use crate::output;

/// Print a link that signs a browser in to the dashboard. It works once, within an hour
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth dashboard")]
pub struct Dashboard {
    #[command(flatten)]
    connection: Connection,
}

impl Dashboard {
    pub fn run(self) -> anyhow::Result<()> {
        output::print(self.connection.client()?.login_link()?)
    }
}
