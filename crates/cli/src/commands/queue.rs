//! `berth queue`.

use crate::client::Connection;
use crate::output;

/// Pause, drain or resume a queue and those below it
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth queue pause vision
  berth queue resume vision

Each sets the Queue's spec.mode. Applying its manifest again keeps that, unless the manifest has a mode.")]
pub enum Queue {
    /// Start nothing more; what runs goes on, and new work waits
    Pause(Named),
    /// Pause it, and send what runs back to wait, unless that is not preemptible
    Drain(Named),
    /// Start its work again
    Resume(Named),
}

#[derive(clap::Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    connection: Connection,
}

impl Queue {
    pub fn run(self) -> anyhow::Result<()> {
        let (Named { name, connection }, action, done) = match self {
            Self::Pause(named) => (named, "pause", "paused"),
            Self::Drain(named) => (named, "drain", "draining"),
            Self::Resume(named) => (named, "resume", "resumed"),
        };
        berth_manifest::check_name("the queue's name", &name)?;
        connection.client()?.change(&format!("/v1/queues/{name}/{action}"), &[])?;
        output::print(format_args!("queue/{name} {done}"))
    }
}
