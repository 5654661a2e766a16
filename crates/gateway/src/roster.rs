//! The processes that have been heard from lately.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_bus::{HEARTBEAT_EVERY, pb};
use berth_runtime::Shutdown;
use futures_util::{Stream, StreamExt};
use parking_lot::{Mutex, MutexGuard};

use crate::api::Service;

const MISSED_BEATS_MAX: u32 = 3;

/// By instance.
type Heard = BTreeMap<String, (Service, Instant)>;

#[derive(Default)]
pub struct Roster(Mutex<Heard>);

impl Roster {
    pub async fn follow(
        self: Arc<Self>,
        heartbeats: impl Stream<Item = pb::Heartbeat>,
        shutdown: Shutdown,
    ) {
        let mut heartbeats = std::pin::pin!(heartbeats.take_until(shutdown.cancelled()));
        while let Some(pb::Heartbeat { service, instance, pid, version, leaving, monitor }) =
            heartbeats.next().await
        {
            match leaving {
                true => self.recent().remove(&instance),
                false => self.recent().insert(
                    instance.clone(),
                    (Service { service, instance, pid, version, monitor }, Instant::now()),
                ),
            };
        }
    }

    pub fn services(&self) -> Vec<Service> {
        self.recent().values().map(|(service, _)| service.clone()).collect()
    }

    fn recent(&self) -> MutexGuard<'_, Heard> {
        let mut heard = self.0.lock();
        heard.retain(|_, (_, at)| at.elapsed() < MISSED_BEATS_MAX * HEARTBEAT_EVERY);
        heard
    }
}
