//! `berth logs`.

use std::ops::ControlFlow;

use anyhow::ensure;
use berth_api::{LogEvent, Resource};
use berth_client::LogRequest;
use berth_manifest::containers_of;
use serde_json::Value;

use crate::connection::Connection;
use crate::kinds::Target;
use crate::pod_output::{PodOutput, note};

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
        let namespace = client.namespace_or_default(&self.namespace);
        let name = self.name.trim_start_matches("pod/");
        let word = |is_set| if is_set { "true" } else { "false" };
        let mut query = vec![("follow", word(self.follow)), ("previous", word(self.previous))];
        if let Some(container) = &self.container {
            for pod in Target::of(Resource::Pods).fetch(&client, Some(namespace), Some(name))? {
                let pod: Value = serde_json::from_str(pod.get())?;
                ensure!(
                    containers_of(&pod).any(|candidate| candidate["name"] == **container),
                    "pod {name:?} has no container {container:?}"
                );
            }
            query.push(("container", container));
        }
        berth_manifest::check_short_name("the namespace", namespace)?;
        berth_manifest::check_name("the pod's name", name)?;
        let request =
            LogRequest { namespace, pod: name, query: &query, after: None, retry_forever: false };
        client.logs(request, |event| {
            let goes_on = match event {
                LogEvent::Output { is_stderr, data, .. } => {
                    PodOutput::Unbuffered.write(is_stderr, &data)?
                }
                LogEvent::Waiting { message: Some(message), .. } => {
                    note(name, &format!("it waits: {message}"));
                    true
                }
                LogEvent::Notice { message } => {
                    note(name, &message);
                    true
                }
                LogEvent::Waiting { .. } | LogEvent::Placed { .. } => true,
                LogEvent::Synced => self.follow,
                LogEvent::Ended { message: Some(message), .. } => {
                    note(name, &message);
                    false
                }
                LogEvent::Ended { .. } | LogEvent::Deleted => false,
            };
            Ok(if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })
    }
}
