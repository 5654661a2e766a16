//! `berth cordon`, `berth uncordon` and `berth drain`.

use std::time::{Duration, Instant};

use anyhow::ensure;
use berth_api::Maintained;
use berth_model::reason::counted;

use crate::client::{Client, Connection};
use crate::output;

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Named {
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// Gives how many pods are still on the node.
fn act(client: &Client, node: &str, action: &str) -> anyhow::Result<u64> {
    berth_manifest::check_name("the node's name", node)?;
    Ok(client.post::<Maintained>(&format!("/v1/nodes/{node}/{action}"), &())?.pods)
}

impl Named {
    pub fn change(self, action: &str) -> anyhow::Result<()> {
        let client = self.connection.client()?;
        self.nodes.iter().try_for_each(|node| {
            act(&client, node, action)
                .and_then(|_| output::print(format_args!("node/{node} {action}ed")))
        })
    }
}

/// Cordon a node, send its pods back to their queues with their gangs, and wait until they have left
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth drain gpu-1 --timeout 5m
  berth uncordon gpu-1")]
pub struct Drain {
    #[command(flatten)]
    named: Named,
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
        let (client, began, action) = (
            self.named.connection.client()?,
            Instant::now(),
            format!("drain?force={}", self.force),
        );
        for node in &self.named.nodes {
            if let pods @ 1.. = act(&client, node, &action)? {
                output::note(format_args!("node/{node}: evicting {}", counted(pods, "pod")));
            }
        }
        for node in self.named.nodes.iter().filter(|_| !self.no_wait) {
            while let pods @ 1.. = act(&client, node, &action)? {
                let has_time = self.timeout.is_none_or(|timeout| began.elapsed() < *timeout);
                ensure!(has_time, "timed out; node {node} still has {}", counted(pods, "pod"));
                std::thread::sleep(LOOK_EVERY);
            }
            output::print(format_args!("node/{node} drained"))?;
        }
        Ok(())
    }
}
