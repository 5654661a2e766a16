//! `berth queue`.

use anyhow::Context;
use berth_gateway::api::{self, Resource};
use serde_json::Value;

use super::kinds::Target;
use crate::client::Connection;
use crate::output;

/// Pause, drain or resume a queue and those below it
#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  berth queue pause vision
  berth queue resume vision

Each sets the Queue's spec.mode, so applying its manifest again undoes it.")]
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
        let (Named { name, connection }, mode, done) = match self {
            Self::Pause(named) => (named, Some("Paused"), "paused"),
            Self::Drain(named) => (named, Some("Draining"), "draining"),
            Self::Resume(named) => (named, None, "resumed"),
        };
        let client = connection.client()?;
        let found = Target::of(Resource::Queues).fetch(&client, None, Some(&name))?.pop();
        let mut queue: Value = serde_json::from_str(
            found.with_context(|| format!("queue {name:?} was not found"))?.get(),
        )?;
        match mode {
            Some(mode) => queue["spec"]["mode"] = mode.into(),
            None => {
                queue["spec"].as_object_mut().into_iter().for_each(|spec| drop(spec.remove("mode")))
            }
        }
        client.change_objects(api::APPLY, &[queue])?;
        output::print(format_args!("queue/{name} {done}"))
    }
}
