//! Room that is taken, room that is held for a waiting group, and evictions.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{BindingKey, Lane, Millis, Placement, PodUid, Tenure, is_default};

/// What decides whether, and at what loss, a claim can be evicted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    /// Its group's, when it was placed.
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub gang: Option<Arc<BindingKey>>,
    #[serde(skip_serializing_if = "is_default")]
    pub tenure: Tenure,
    #[serde(skip_serializing_if = "is_default")]
    pub entry: Entry,
    /// How often its pod was evicted before this run.
    #[serde(skip_serializing_if = "is_default")]
    pub evictions: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub presence: Arc<crate::Presence>,
}

/// How a pod came by its room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    #[default]
    Placed,
    /// It arrived with its node.
    Fact,
    /// In held room, because of its duration.
    Backfill,
    /// In held room, because it outranks the group that that is held for.
    Override,
}

impl Terms {
    pub fn of_fact(lane: &Lane, priority: i32) -> Self {
        let (tenure, presence) = (lane.shape.tenure, lane.shape.presence.0.clone());
        Self { priority, gang: lane.gang(), tenure, entry: Entry::Fact, evictions: 0, presence }
    }
}

/// A pod's place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub pod: PodUid,
    pub queue: Arc<str>,
    pub placement: Placement,
    pub terms: Terms,
    pub started: Millis,
    /// By its duration.
    pub ends: Option<Millis>,
    /// Once it is evicted, the end of its grace period.
    pub leaves: Option<Millis>,
}

impl Claim {
    /// When its room is expected back.
    pub fn frees(&self) -> Option<Millis> {
        self.ends.into_iter().chain(self.leaves).min()
    }
}

/// Room kept for a waiting group. It overlaps the claims that it waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    /// Never empty.
    pub members: Vec<(PodUid, Placement)>,
    pub queue: Arc<str>,
    pub terms: Terms,
    /// Pods were evicted for it. Otherwise it waits for them to end, and may be moved or overridden.
    pub is_preemption: bool,
    pub awaits: std::collections::BTreeSet<PodUid>,
    /// For a preemption whose members have ports or anti-affinity to keep clear: what they are to
    /// other pods, each with its positions in `members`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub presences: Vec<(Arc<crate::Presence>, Vec<usize>)>,
    /// When all the room will be free, if durations tell.
    pub starts: Option<Millis>,
    pub made: Millis,
    /// For the waiting pods' reason.
    pub note: String,
}

impl Hold {
    /// A hold goes by the UID of its first member.
    pub fn id(&self) -> PodUid {
        self.members[0].0
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.members.iter().map(|(_, placement)| placement)
    }
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub pod: PodUid,
    pub grace: Millis,
    pub cause: EvictionCause,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
