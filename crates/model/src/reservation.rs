//! Capacity that is reserved for a waiting group.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::allocation::AllocationMeta;
use crate::constraints::Platform;
use crate::inter_pod::PodAttributes;
use crate::placement::Placement;
use crate::pod::PodUid;
use crate::shape::Shape;
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReservationId(pub Uuid);

impl ReservationId {
    /// The id of a waiting group's reservation. It is derived from the group's first pod, so that
    /// a new reservation for the same group replaces the old one.
    pub fn for_group(first_pod: PodUid) -> Self {
        Self(first_pod.0)
    }
}

/// Capacity kept for a waiting group. A reservation overlaps the allocations that it waits for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    /// Never empty.
    pub members: Vec<(PodUid, Placement)>,
    pub queue: Arc<str>,
    #[serde(rename = "terms")]
    pub meta: AllocationMeta,
    /// Pods were evicted for this reservation. Otherwise the reservation waits for pods to end, and
    /// may be moved or overridden.
    pub is_preemption: bool,
    #[serde(rename = "awaits")]
    pub awaited_pods: BTreeSet<PodUid>,
    /// For a preemption whose members have ports, anti-affinity or volumes to keep clear: each
    /// distinct set of attributes, with the indexes in `members` that have it.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "presences")]
    pub member_attributes: Vec<(Arc<PodAttributes>, Vec<usize>)>,
    /// When all the capacity will be free, if the awaited pods have durations.
    #[serde(rename = "starts")]
    pub starts_at: Option<Timestamp>,
    #[serde(rename = "made")]
    pub created_at: Timestamp,
    /// Shown in the waiting pods' reason.
    pub note: String,
}

impl Reservation {
    /// The same reservation in a snapshot, which numbers its pods and nodes anew. `None`
    /// if a member or a node is not in the snapshot.
    pub fn renumbered(
        &self,
        new_uid: impl Fn(&PodUid) -> Option<PodUid>,
        new_placement: impl Fn(&Placement) -> Option<Placement>,
    ) -> Option<Self> {
        let members = self
            .members
            .iter()
            .map(|(uid, placement)| Some((new_uid(uid)?, new_placement(placement)?)));
        Some(Self {
            members: members.collect::<Option<_>>()?,
            awaited_pods: self.awaited_pods.iter().filter_map(&new_uid).collect(),
            ..self.clone()
        })
    }

    pub fn id(&self) -> ReservationId {
        ReservationId::for_group(self.first_pod())
    }

    /// Whether this is the next place of a pod that is being moved.
    pub fn is_move(&self) -> bool {
        self.meta.moves > 0
    }

    /// The shape of a moved pod of Kubernetes. Its controller makes a new pod, which gets this place.
    pub fn successors_shape(&self) -> Option<&Shape> {
        let shape = self.meta.movable.as_deref().filter(|_| self.is_move())?;
        (shape.constraints.platform == Platform::Kubernetes).then_some(shape)
    }

    pub fn first_pod(&self) -> PodUid {
        self.members[0].0
    }

    pub fn placements(&self) -> impl Iterator<Item = &Placement> + Clone {
        self.members.iter().map(|(_, placement)| placement)
    }
}
