//! Keeps apart the installs that share one NATS account.
//!
//! Each message names its install in a header. Every install receives the message, and only the
//! named one acts.

use std::time::Duration;

use async_nats::{Client, HeaderMap, SubscribeError};
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::Failure;
use crate::subjects::{HEARTBEAT, HEARTBEAT_INTERVAL, INSTALL_HEADER};

/// Another install counts as present for this long after its last heartbeat.
const OTHER_INSTALL_TTL: Duration = Duration::from_secs(60);

pub(crate) struct Install {
    pub(crate) id: String,
    /// By this time, every other running install has sent a heartbeat.
    discovery_ends_at: Instant,
    other_install_seen_at: watch::Receiver<Option<Instant>>,
}

fn install_id_in(headers: Option<&HeaderMap>) -> Option<&str> {
    Some(headers?.get(INSTALL_HEADER)?.as_str())
}

impl Install {
    /// Starts watching for the heartbeats of other installs.
    pub(crate) async fn start(client: &Client, id: String) -> Result<Self, SubscribeError> {
        let mut heartbeats = client.subscribe(HEARTBEAT).await?;
        let (seen_at, other_install_seen_at) = watch::channel(None);
        let local_id = id.clone();
        tokio::spawn(async move {
            while let Some(message) = heartbeats.next().await.filter(|_| !seen_at.is_closed()) {
                if install_id_in(message.headers.as_ref()).is_some_and(|id| id != local_id) {
                    seen_at.send_replace(Some(Instant::now()));
                }
            }
        });
        let discovery_ends_at = Instant::now() + HEARTBEAT_INTERVAL * 3 / 2;
        Ok(Self { id, discovery_ends_at, other_install_seen_at })
    }

    /// Whether the headers name another install.
    pub(crate) fn is_foreign(&self, headers: Option<&HeaderMap>) -> bool {
        install_id_in(headers).is_some_and(|id| id != self.id)
    }

    /// A request that names no install is accepted only while no other install shares the NATS.
    pub(crate) async fn check_addressed(&self, headers: Option<&HeaderMap>) -> Result<(), Failure> {
        if install_id_in(headers).is_some() {
            return Ok(());
        }
        sleep_until(self.discovery_ends_at).await;
        if self.other_install_seen_at.borrow().is_none_or(|at| at.elapsed() > OTHER_INSTALL_TTL) {
            return Ok(());
        }
        Err(Failure::invalid(format!(
            "several installs share this NATS; name one in the header {INSTALL_HEADER}, as `berth status -o json` gives it"
        )))
    }
}
