//! Waits for the node's orders, which also keeps its lease.

use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::bail;
use backon::BackoffBuilder;
use berth_model::run::DesiredState;

use crate::link::{Link, LinkError, pauses};
use crate::reporter::Reporter;

/// Holds the agent's pid, once it has joined.
pub const JOINED_FILE: &str = "joined";

impl Reporter {
    pub fn is_connected(&self) -> bool {
        self.is_connected.load(Ordering::Relaxed)
    }

    /// Returns only if another agent has taken over.
    pub async fn follow_orders(
        &self,
        link: &Link,
        state_dir: &Path,
        take: impl Fn(DesiredState),
    ) -> anyhow::Result<std::convert::Infallible> {
        let (mut known, mut backoff, mut has_said) = (String::new(), pauses().build(), false);
        loop {
            self.has_joined.subscribe().wait_for(|has_joined| *has_joined).await?;
            let (link, digest) = (link.clone(), known.clone());
            let answer = tokio::task::spawn_blocking(move || link.orders(&digest)).await?;
            let was_connected = self.is_connected.swap(answer.is_ok(), Ordering::Relaxed);
            match answer {
                Ok(Some(orders)) => {
                    known.clone_from(&orders.digest);
                    take(orders);
                }
                Ok(None) => {}
                Err(error @ LinkError::OtherAgent(_)) => bail!(error),
                Err(error) => {
                    match error {
                        LinkError::NotJoined => self.join_again(),
                        _ if was_connected => tracing::warn!(
                            "the gateway cannot be reached, and pods go on running: {error}"
                        ),
                        _ => {}
                    }
                    // So that the next answer comes at once.
                    known.clear();
                    tokio::time::sleep(backoff.next().unwrap_or_default()).await;
                    continue;
                }
            }
            backoff = pauses().build();
            if !was_connected {
                tracing::info!("agent is ready");
                let _ = std::fs::write(state_dir.join(JOINED_FILE), std::process::id().to_string());
                if std::mem::replace(&mut has_said, true) {
                    self.doubt_facts();
                }
            }
        }
    }
}
