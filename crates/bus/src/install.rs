//! Keeps apart the installs that share one NATS account.
//!
//! Each message names its install in a header. Every install gets a copy, and only that one acts on it.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{HeaderMap, SubscribeError};
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::subjects::{HEARTBEAT, INSTALL_HEADER};
use crate::{Bus, Failure, HEARTBEAT_EVERY};

/// Another install counts as there for this long after its last heartbeat.
const NEIGHBOUR_LASTS: Duration = Duration::from_secs(60);

pub(crate) struct Install {
    id: String,
    /// By then any other install that runs has been heard.
    knows_neighbours_at: Instant,
    neighbour_heard_at: watch::Receiver<Option<Instant>>,
}

fn install_in(headers: Option<&HeaderMap>) -> Option<&str> {
    Some(headers?.get(INSTALL_HEADER)?.as_str())
}

impl Bus {
    /// The same connection, for a service of the install `id`.
    pub async fn of_install(&self, id: String) -> Result<Self, SubscribeError> {
        let mut heartbeats = self.client.subscribe(HEARTBEAT).await?;
        let (heard_at, neighbour_heard_at) = watch::channel(None);
        let own_id = id.clone();
        tokio::spawn(async move {
            while let Some(message) = heartbeats.next().await.filter(|_| !heard_at.is_closed()) {
                if install_in(message.headers.as_ref()).is_some_and(|id| id != own_id) {
                    heard_at.send_replace(Some(Instant::now()));
                }
            }
        });
        let knows_neighbours_at = Instant::now() + HEARTBEAT_EVERY * 3 / 2;
        let install = Install { id, knows_neighbours_at, neighbour_heard_at };
        Ok(Self { client: self.client.clone(), install: Some(Arc::new(install)) })
    }

    /// Empty for a caller that is no service.
    pub fn install(&self) -> &str {
        self.install.as_ref().map_or("", |install| &install.id)
    }

    /// Those that every message carries.
    pub(crate) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(install) = &self.install {
            headers.insert(INSTALL_HEADER, install.id.as_str());
        }
        headers
    }

    pub(crate) fn is_foreign(&self, headers: Option<&HeaderMap>) -> bool {
        self.install.is_some() && install_in(headers).is_some_and(|id| id != self.install())
    }

    /// A request that names no install is taken only by one that has its NATS to itself.
    pub(crate) async fn check_addressed(&self, headers: Option<&HeaderMap>) -> Result<(), Failure> {
        let Some(install) = self.install.as_ref().filter(|_| install_in(headers).is_none()) else {
            return Ok(());
        };
        sleep_until(install.knows_neighbours_at).await;
        if install.neighbour_heard_at.borrow().is_none_or(|at| at.elapsed() > NEIGHBOUR_LASTS) {
            return Ok(());
        }
        Err(Failure::invalid(format!(
            "several installs share this NATS; name one in the header {INSTALL_HEADER}, as `berth status -o json` gives it"
        )))
    }
}
