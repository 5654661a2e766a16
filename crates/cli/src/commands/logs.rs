//! `berth logs`.

use std::ops::ControlFlow;

use anyhow::ensure;
use berth_api::{LogEvent, Resource};
use serde_json::Value;

use super::kinds::Target;
use crate::client::{Connection, write_output};
use crate::output;

/// Show what a pod has printed, on the streams that it printed it to
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth logs train-0
  berth logs -f train-0 -n vision")]
pub struct Logs {
    #[arg(value_name = "POD")]
    name: String,
    /// Go on until the pod ends
    #[arg(short, long)]
    follow: bool,
    /// [default: all]
    #[arg(short, long)]
    container: Option<String>,
    /// Begin with its run before the last eviction
    #[arg(short, long)]
    previous: bool,
    /// [default: the login's, or default]
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Logs {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        let (namespace, name) =
            (client.namespace_or(&self.namespace), self.name.trim_start_matches("pod/"));
        let word = |is_set| if is_set { "true" } else { "false" };
        let mut query = vec![("follow", word(self.follow)), ("previous", word(self.previous))];
        if let Some(container) = &self.container {
            for pod in Target::of(Resource::Pods).fetch(&client, Some(namespace), Some(name))? {
                let spec = &serde_json::from_str::<Value>(pod.get())?["spec"];
                let mut all = ["initContainers", "containers"]
                    .into_iter()
                    .filter_map(|kind| spec[kind].as_array())
                    .flatten();
                ensure!(
                    all.any(|own| own["name"] == **container),
                    "pod {name:?} has no container {container:?}"
                );
            }
            query.push(("container", container));
        }
        client.logs((namespace, name), &query, (None, false), |event| {
            let goes_on = match event {
                LogEvent::Output { is_stderr, data, .. } => write_output(is_stderr, &data, None)?,
                LogEvent::Waiting { message: Some(message), .. } => {
                    note(name, format!("it waits: {message}"))
                }
                LogEvent::Notice { message } => note(name, message),
                LogEvent::Waiting { .. } | LogEvent::Placed { .. } => true,
                LogEvent::Synced => self.follow,
                LogEvent::Ended { message: Some(message), .. } => !note(name, message),
                LogEvent::Ended { .. } | LogEvent::Deleted => false,
            };
            Ok(if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })
    }
}

fn note(pod: &str, message: String) -> bool {
    output::note(format_args!("berth: pod/{pod}: {}", berth_model::run::sanitize(&message)));
    true
}
