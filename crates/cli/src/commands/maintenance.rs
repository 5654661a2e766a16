//! `berth cordon`, `berth uncordon` and `berth drain`.

use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_api::NodeActionResponse;
use berth_client::Client;
use berth_model::reason::counted;

use crate::connection::Connection;
use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct NodeArgs {
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// Returns how many pods are still on the node.
fn send_action(
    client: &Client,
    node: &str,
    action: &str,
    query: &[(&str, &str)],
) -> anyhow::Result<u64> {
    berth_manifest::check_name("the node's name", node)?;
    Ok(client.post_with::<NodeActionResponse>(&format!("/v1/nodes/{node}/{action}"), query)?.pods)
}

impl NodeArgs {
    pub fn run(self, action: &str, reason: Option<&str>) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        for node in &self.nodes {
            send_action(&client, node, action, reason.map(|reason| ("reason", reason)).as_slice())?;
            output::print(format_args!("node/{node} {action}ed"))?;
        }
        Ok(())
    }
}

/// Let a node take no new pods
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth cordon gpu-1 --reason 'new fans on Monday'")]
pub struct Cordon {
    /// Why, for `berth get nodes -o wide`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    args: NodeArgs,
}

impl Cordon {
    pub fn run(self) -> anyhow::Result<()> {
        self.args.run("cordon", self.reason.as_deref())
    }
}

/// Cordon a node, send its pods back to their queues with their gangs, and wait until they have left
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth drain gpu-1 --timeout 5m
  berth uncordon gpu-1")]
pub struct Drain {
    #[command(flatten)]
    args: NodeArgs,
    /// Why, for `berth get nodes -o wide`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Evict even the pods that are not preemptible
    #[arg(long)]
    force: bool,
    /// Give up waiting after this long; the pods still leave
    #[arg(long, value_name = "TIME")]
    timeout: Option<humantime::Duration>,
    /// Return once the pods have been told to leave
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

impl Drain {
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.args.connection.client()?;
        let started = Instant::now();
        let force = self.force.to_string();
        let mut query = vec![("force", force.as_str())];
        query.extend(self.reason.as_deref().map(|reason| ("reason", reason)));
        for node in &self.args.nodes {
            if let pods @ 1.. = send_action(&client, node, "drain", &query)? {
                output::note(format_args!("node/{node}: evicting {}", counted(pods, "pod")));
            }
        }
        if self.no_wait {
            return Ok(());
        }
        for node in &self.args.nodes {
            while let pods @ 1.. = send_action(&client, node, "drain", &query)? {
                let has_time = self.timeout.is_none_or(|timeout| started.elapsed() < *timeout);
                ensure!(has_time, "timed out; node {node} still has {}", counted(pods, "pod"));
                std::thread::sleep(POLL_INTERVAL);
            }
            output::print(format_args!("node/{node} drained"))?;
        }
        Ok(())
    }
}
