//! Why a pod waits.

use serde::{Deserialize, Serialize};

/// The kind of thing that blocks a pod: the `reason` of its `PodScheduled` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Cause {
    /// Not looked at yet.
    Queued,
    SchedulingGated,
    /// Another job must end first.
    Dependency,
    /// That can no longer happen, and the pod asks to wait even so.
    DependencyNeverSatisfied,
    Held,
    BeginTime,
    /// The pod's array runs as many tasks as it may.
    Throttled,
    /// The pod has failed, and pauses before it is run again.
    BackOff,
    UnsupportedConstraint,
    QueueNotFound,
    QueueNotAllowed,
    QueueClosed,
    QueuePaused,
    /// The queue keeps strict order, and a group ahead of the pod waits.
    QueueOrder,
    QueueLimit,
    /// The free capacity is guaranteed to other queues, and not lent to this pod.
    GuaranteedToOthers,
    BindingNotFound,
    GangIncomplete,
    GangDoesNotFit,
    NoNodes,
    NodeMismatch,
    UntoleratedTaint,
    NodesUnavailable,
    InsufficientResources,
    InsufficientGpu,
    /// No node has the devices that the pod's ResourceClaims ask for.
    InsufficientDevices,
    /// A device selector cannot be evaluated.
    SelectorError,
    /// Capacity is free, but inter-pod rules exclude the nodes that have it.
    NeighbourConflict,
    /// A volume claim is missing, or is not bound yet.
    VolumeUnavailable,
    /// A ResourceClaim, its template or its DeviceClass is missing, or cannot be used.
    ResourceClaimUnavailable,
    /// On Kubernetes: the pod asks for a share but missed the webhook, would exceed a ResourceQuota,
    /// or cannot be read.
    NotAdmitted,
    TopologyUnmet,
    StrategyUnmet,
    /// A resource plugin is not loaded, has failed, or has yet to answer.
    PluginUnavailable,
    /// The pod would fit, in capacity that is reserved for other pods.
    RoomHeld,
    /// The advance reservation that the pod names is missing, has ended, or is another queue's.
    ReservationUnavailable,
    ReservationNotStarted,
    /// The pod does not fit in what is left of its advance reservation.
    ReservationFull,
    /// The pod could evict for a fair share, but would destroy more work than its wait has cost.
    EvictionTooCostly,
    /// The pod's victims are in their grace periods.
    Preempting,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Reason {
    pub cause: Cause,
    pub message: String,
}

impl Reason {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    /// The reason of a pod that has a reservation, given the reason of its lane.
    pub fn of_reserved(of_lane: Option<Self>, is_preemption: bool, note: &str) -> Self {
        match of_lane {
            _ if is_preemption => Self::new(Cause::Preempting, note),
            Some(Self { cause, message }) => Self::new(cause, format!("{message}; {note}")),
            None => Self::new(Cause::Queued, note),
        }
    }
}

impl Cause {
    /// Whether this cause comes from an allocator. The other causes need no look at the nodes.
    pub fn needs_allocator(self) -> bool {
        !matches!(
            self,
            Self::QueueNotFound
                | Self::QueueNotAllowed
                | Self::QueueClosed
                | Self::QueuePaused
                | Self::BindingNotFound
                | Self::GangIncomplete
                | Self::UnsupportedConstraint
                | Self::SchedulingGated
                | Self::VolumeUnavailable
                | Self::ResourceClaimUnavailable
                | Self::NotAdmitted
        ) && !self.is_gate()
    }

    /// Whether this cause comes from a pod's [`Gates`](crate::gates::Gates).
    pub fn is_gate(self) -> bool {
        matches!(
            self,
            Self::Dependency
                | Self::DependencyNeverSatisfied
                | Self::Held
                | Self::BeginTime
                | Self::Throttled
                | Self::BackOff
        )
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl std::str::FromStr for Cause {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// "1 node", "2 nodes".
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    let plural = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{plural}")
}
