//! Allocations, which are the capacity that placed pods occupy, and their eviction.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::durations::JobClass;
use crate::idle::Idle;
use crate::inter_pod::PodAttributes;
use crate::is_default;
use crate::placement::Placement;
use crate::pod::{Lane, PodUid};
use crate::queue::BindingKey;
use crate::shape::{PreemptionPolicy, Shape};
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AllocationId(pub uuid::Uuid);

/// What decides whether an allocation can be evicted, and at what cost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AllocationMeta {
    /// The group's priority at the time of placement.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub gang: Option<Arc<BindingKey>>,
    #[serde(skip_serializing_if = "is_default", rename = "tenure")]
    pub preemption: PreemptionPolicy,
    #[serde(skip_serializing_if = "is_default", rename = "entry")]
    pub admission: Admission,
    /// How often the pod was evicted before this run.
    #[serde(skip_serializing_if = "is_default")]
    pub evictions: u32,
    #[serde(skip_serializing_if = "is_default", rename = "presence")]
    pub attributes: Arc<PodAttributes>,
    /// The pod's shape, if the pod may be moved, since its new place must be found.
    #[serde(skip_serializing_if = "is_default")]
    pub movable: Option<Arc<Shape>>,
    /// How often the pod has been moved since it last waited its turn.
    #[serde(skip_serializing_if = "is_default")]
    pub moves: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub idle: Option<Idle>,
    /// The name of the advance reservation that the pod was placed in.
    #[serde(skip_serializing_if = "is_default")]
    pub advance_reservation: Option<Arc<str>>,
}

/// How a pod got its allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    #[default]
    Placed,
    /// The pod arrived already bound to a node.
    #[serde(rename = "Fact")]
    Prebound,
    /// In reserved capacity, because the pod's duration ends before the reservation starts.
    Backfill,
    /// In reserved capacity, because the pod outranks the group that has the reservation.
    Override,
}

impl AllocationMeta {
    pub fn of_prebound(lane: &Lane, priority: i32) -> Self {
        Self {
            priority,
            gang: lane.gang(),
            preemption: lane.shape.preemption,
            admission: Admission::Prebound,
            attributes: lane.shape.attributes.clone(),
            ..Self::default()
        }
    }
}

/// The capacity that one pod occupies on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allocation {
    pub pod: PodUid,
    pub queue: Arc<str>,
    pub placement: Placement,
    #[serde(rename = "terms")]
    pub meta: AllocationMeta,
    #[serde(rename = "started")]
    pub started_at: Timestamp,
    /// Set if the pod declares a duration.
    #[serde(rename = "ends")]
    pub ends_at: Option<Timestamp>,
    /// Set once the pod has been asked to stop, for any reason.
    #[serde(rename = "leaves")]
    pub grace_ends_at: Option<Timestamp>,
}

impl Allocation {
    pub fn class(&self) -> JobClass {
        JobClass {
            queue: self.queue.clone(),
            gpu_micros: self.placement.gpu_micros,
            stated_seconds: self.ends_at.map(|end| end.since(self.started_at).as_secs()),
            submitter: self.meta.attributes.submitter.clone(),
        }
    }

    /// Whether the pod has a card, or a device such as a MIG instance.
    pub fn has_devices(&self) -> bool {
        self.placement.charge().iter().any(|(resource, _)| resource.contains('/'))
    }

    /// When the capacity is expected to be free again.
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

/// The variants' names are the reasons that users see in events and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EvictionCause {
    /// By a higher priority in the same queue.
    Preempted,
    /// By another queue, for that queue's guarantee or fair share.
    Reclaimed,
    /// A backfilled pod ran past its duration.
    Overran,
    /// The pod's gang lost a member that was not replaced in time, so the remaining members were
    /// evicted to release their capacity.
    GangReleased,
    /// The pod's GPUs were idle, and other work waited for its room.
    Idle,
    /// To make room for a waiting group. The pod's next place is reserved.
    Moved,
    /// An advance reservation needs the room.
    Reserved,
    QueueDrained,
    NodeDrained,
    DeviceFailed,
    NodeLost,
    /// Returned to the queue: the agent rejected the pod, or Kubernetes would not bind it.
    Returned,
    /// The pod, or a member of its gang, failed and has a retry left.
    Retried,
    /// The pod, or a member of its gang, reached its time limit and asks to be requeued then.
    TimeLimit,
    /// Its submitter or an administrator asked for it.
    Requeued,
}

impl EvictionCause {
    /// Whether the pod's own policy requeued it, so that it counts as no eviction.
    pub fn is_own_doing(self) -> bool {
        matches!(self, Self::Retried | Self::TimeLimit | Self::Requeued)
    }
}
