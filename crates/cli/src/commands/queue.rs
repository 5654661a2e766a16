//! `berth queue`.

use crate::connection::Connection;
use crate::{output, write};

/// Pause, drain or resume a queue and those below it
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth queue pause vision
  berth queue resume vision

Each sets the Queue's spec.mode. Applying its manifest again keeps that, unless the manifest has a mode.")]
pub enum Queue {
    /// Start nothing more; what runs goes on, and new work waits
    Pause(QueueArgs),
    /// Pause it, and send what runs back to wait, unless that is not preemptible
    Drain(QueueArgs),
    /// Start its work again
    Resume(QueueArgs),
}

#[derive(clap::Args)]
pub struct QueueArgs {
    name: String,
    #[command(flatten)]
    connection: Connection,
}

impl Queue {
    pub fn run(self) -> anyhow::Result<()> {
        let (QueueArgs { name, connection }, action, done) = match self {
            Self::Pause(args) => (args, "pause", "paused"),
            Self::Drain(args) => (args, "drain", "draining"),
            Self::Resume(args) => (args, "resume", "resumed"),
        };
        berth_manifest::check_name("the queue's name", &name)?;
        write::send(&connection.client()?, &format!("/v1/queues/{name}/{action}"), &[])?;
        output::print(format_args!("queue/{name} {done}"))
    }
}
