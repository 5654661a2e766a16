//! The long poll for the node's desired state, which also renews the node's lease.

use std::convert::Infallible;
use std::path::Path;

use anyhow::bail;
use backon::BackoffBuilder;
use berth_client::agent::{AgentClient, AgentError};
use berth_model::run::DesiredState;

use super::reporter::Reporter;
use crate::retry::backoff_policy;
use crate::store::JOINED_FILE;

/// Calls `apply` with each new desired state. Returns only if another agent has taken over the node.
pub async fn poll_desired_state(
    client: &AgentClient,
    reporter: &Reporter,
    state_dir: &Path,
    apply: impl Fn(DesiredState),
) -> anyhow::Result<Infallible> {
    let mut known_digest = String::new();
    let mut backoff = backoff_policy().build();
    let mut has_ever_connected = false;
    loop {
        reporter.wait_until_joined().await;
        let client = client.clone();
        let digest = known_digest.clone();
        let response = tokio::task::spawn_blocking(move || client.desired_state(&digest)).await?;
        let was_connected = reporter.set_connected(response.is_ok());
        match response {
            Ok(Some(desired)) => {
                known_digest.clone_from(&desired.digest);
                apply(desired);
            }
            Ok(None) => {}
            Err(error @ AgentError::OtherAgent(_)) => bail!(error),
            Err(error) => {
                if matches!(error, AgentError::NotJoined) {
                    reporter.rejoin();
                } else if was_connected {
                    tracing::warn!(
                        "the gateway cannot be reached, and pods go on running: {error}"
                    );
                }
                // With no digest, the next poll is answered at once.
                known_digest.clear();
                tokio::time::sleep(backoff.next().unwrap_or_default()).await;
                continue;
            }
        }
        backoff = backoff_policy().build();
        if !was_connected {
            tracing::info!("agent is ready");
            let _ = std::fs::write(state_dir.join(JOINED_FILE), std::process::id().to_string());
            if has_ever_connected {
                reporter.invalidate_info();
            }
            has_ever_connected = true;
        }
    }
}
