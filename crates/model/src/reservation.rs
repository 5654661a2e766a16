//! Capacity that is reserved for a waiting group.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::allocation::AllocationMeta;
use crate::pod::PodUid;
use crate::time::Timestamp;
use crate::placement::Placement;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReservationId(pub Uuid);

impl ReservationId {
    /// The id of a waiting group's reservation. It is derived from the group's first pod, so that
    /// a new reservation for the same group replaces the old one.
    pub fn for_group(first_pod: PodUid) -> Self {
        Self(first_pod.0)
    }
}

/// Room kept for a waiting group. It overlaps the claims that it waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    /// Never empty.
    pub members: Vec<(PodUid, Placement)>,
    pub queue: Arc<str>,
    #[serde(rename = "terms")]
    pub meta: AllocationMeta,
    /// Pods were evicted for it. Otherwise it waits for them to end, and may be moved or overridden.
    pub is_preemption: bool,
    #[serde(rename = "awaits")]
    pub awaited_pods: std::collections::BTreeSet<PodUid>,
    /// For a preemption whose members have ports or anti-affinity to keep clear: what they are to
    /// other pods, each with its positions in `members`.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "presences")]
    pub member_attributes: Vec<(Arc<crate::inter_pod::PodAttributes>, Vec<usize>)>,
    /// When all the room will be free, if durations tell.
    #[serde(rename = "starts")]
    pub starts_at: Option<Timestamp>,
    #[serde(rename = "made")]
    pub created_at: Timestamp,
    /// For the waiting pods' reason.
    pub note: String,
}

impl Reservation {
    pub fn id(&self) -> ReservationId {
        ReservationId::for_group(self.first_pod())
    }

    pub fn first_pod(&self) -> PodUid {
        self.members[0].0
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.members.iter().map(|(_, placement)| placement)
    }
}

