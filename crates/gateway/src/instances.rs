//! The service instances that have sent a heartbeat lately.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_api::Service;
use berth_bus::{HEARTBEAT_INTERVAL, pb};
use berth_runtime::Shutdown;
use futures_util::{Stream, StreamExt};
use parking_lot::{Mutex, MutexGuard};

const MISSED_HEARTBEATS_MAX: u32 = 3;

/// Each instance with the time of its last heartbeat, by the instance's name.
type Heartbeats = BTreeMap<String, (Service, Instant)>;

#[derive(Default)]
pub struct Instances(Mutex<Heartbeats>);

impl Instances {
    pub async fn follow(
        self: Arc<Self>,
        heartbeats: impl Stream<Item = pb::Heartbeat>,
        shutdown: Shutdown,
    ) {
        let mut heartbeats = std::pin::pin!(heartbeats.take_until(shutdown.cancelled()));
        while let Some(pb::Heartbeat { service, instance, pid, version, leaving, monitor }) =
            heartbeats.next().await
        {
            if leaving {
                self.recent().remove(&instance);
            } else {
                let entry = Service { service, instance: instance.clone(), pid, version, monitor };
                self.recent().insert(instance, (entry, Instant::now()));
            }
        }
    }

    pub fn services(&self) -> Vec<Service> {
        self.recent().values().map(|(service, _)| service.clone()).collect()
    }

    fn recent(&self) -> MutexGuard<'_, Heartbeats> {
        let mut heartbeats = self.0.lock();
        heartbeats.retain(|_, (_, at)| at.elapsed() < MISSED_HEARTBEATS_MAX * HEARTBEAT_INTERVAL);
        heartbeats
    }
}
