//! `berth port-forward`.

use anyhow::bail;
use futures_util::future::try_join_all;

use crate::job::{Scope, state_in_words};
use crate::output;
use crate::streams::{block_on, ports};

#[derive(Clone, Copy)]
struct PortPair {
    local: u16,
    remote: u16,
}

fn parse_ports(text: &str) -> Result<PortPair, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (if local.is_empty() { Ok(0) } else { local.parse() }, remote.parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok(PortPair { local, remote }),
        _ => Err("write PORT or LOCAL:PORT, with numbers up to 65535"),
    }
}

/// Listen on this machine's loopback, and pass each connection on to a port of a pod
///
/// It ends when the pod does. Only the pod's submitter and administrators may.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth port-forward train 6006
  berth port-forward train 0:6006 8080:80")]
pub struct PortForward {
    /// A pod; of a gang or a Job, the first that runs
    #[arg(value_name = "POD")]
    name: String,
    /// LOCAL 0 takes a free port
    #[arg(value_name = "[LOCAL:]PORT", required = true, value_parser = parse_ports)]
    ports: Vec<PortPair>,
    #[command(flatten)]
    scope: Scope,
}

impl PortForward {
    pub fn run(self) -> anyhow::Result<()> {
        let pod = self.scope.job(&self.name)?.running_pod()?;
        block_on(async {
            pod.client.check_may_open_stream(&pod.namespace, &pod.name).await?;
            let mut forwarding = Vec::new();
            for PortPair { local, remote } in self.ports {
                let listener = ports::listen(local).await?;
                output::print(format_args!(
                    "Forwarding from {} -> {remote}",
                    listener.local_addr()?
                ))?;
                forwarding.push(ports::forward(listener, pod.clone(), remote));
            }
            let ended = tokio::task::spawn_blocking(move || pod.until_ended());
            tokio::select! {
                failed = try_join_all(forwarding) => failed.map(drop),
                ended = ended => bail!("{} has ended; it is {}", self.name, state_in_words(&ended??)),
            }
        })
    }
}
