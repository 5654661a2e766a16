//! Room that is taken, room that is held for a waiting group, and evictions.

use std::time::Duration;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::pod::{Lane, PodUid};
use crate::queue::BindingKey;
use crate::shape::PreemptionPolicy;
use crate::time::Timestamp;
use crate::placement::Placement;
use crate::is_default;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AllocationId(pub uuid::Uuid);

/// What decides whether, and at what loss, a claim can be evicted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationMeta {
    /// Its group's, when it was placed.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub gang: Option<Arc<BindingKey>>,
    #[serde(skip_serializing_if = "is_default", rename = "tenure")]
    pub preemption: PreemptionPolicy,
    #[serde(skip_serializing_if = "is_default", rename = "entry")]
    pub admission: Admission,
    /// How often its pod was evicted before this run.
    #[serde(skip_serializing_if = "is_default")]
    pub evictions: u32,
    #[serde(skip_serializing_if = "is_default", rename = "presence")]
    pub attributes: Arc<crate::inter_pod::PodAttributes>,
}

/// How a pod came by its room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    #[default]
    Placed,
    /// It arrived with its node.
    #[serde(rename = "Fact")]
    Prebound,
    /// In held room, because of its duration.
    Backfill,
    /// In held room, because it outranks the group that that is held for.
    Override,
}

impl AllocationMeta {
    pub fn of_prebound(lane: &Lane, priority: i32) -> Self {
        let (preemption, attributes) = (lane.shape.preemption, lane.shape.attributes.clone());
        Self { priority, gang: lane.gang(), preemption, admission: Admission::Prebound, evictions: 0, attributes }
    }
}

/// A pod's place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allocation {
    pub pod: PodUid,
    pub queue: Arc<str>,
    pub placement: Placement,
    #[serde(rename = "terms")]
    pub meta: AllocationMeta,
    #[serde(rename = "started")]
    pub started_at: Timestamp,
    /// By its duration.
    #[serde(rename = "ends")]
    pub ends_at: Option<Timestamp>,
    /// Once it is evicted, the end of its grace period.
    #[serde(rename = "leaves")]
    pub grace_ends_at: Option<Timestamp>,
}

impl Allocation {
    /// When its room is expected back.
    pub fn frees_at(&self) -> Option<Timestamp> {
        self.ends_at.into_iter().chain(self.grace_ends_at).min()
    }
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodUid,
    pub grace: Duration,
    pub cause: EvictionCause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EvictionCause {
    /// By a higher priority in its own queue.
    Preempted,
    /// By another queue, for its guarantee or its fair share.
    Reclaimed,
    /// It was backfill, and ran past its duration.
    Overran,
    /// Its gang lost a member that was not replaced in time.
    GangReleased,
    QueueDrained,
    NodeDrained,
    DeviceFailed,
    NodeLost,
    /// Its agent gave it back, or Kubernetes would not bind it.
    Returned,
}
