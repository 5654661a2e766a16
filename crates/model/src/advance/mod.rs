//! Advance reservations: the kind `Reservation`, which books room for a future window.
//!
//! Plain "reservation" in the code is room that is held for a waiting group.

mod admission;
mod rooms;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::admission::offered_start;
pub use self::rooms::{Calendar, Room, Rooms};
use crate::amounts::Amounts;
use crate::inter_pod::PodAttributes;
use crate::labels::Labels;
use crate::shape::PreemptionPolicy;
use crate::time::{Timestamp, as_millis};

/// Clearing a reservation's room begins no earlier than this before its start.
pub const LEAD_TIME: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdvanceReservation {
    pub name: Arc<str>,
    /// `None` for maintenance, during which nobody may use `nodes`.
    pub queue: Option<String>,
    pub start: Timestamp,
    /// `start` counts from the start of a simulation.
    pub is_start_relative: bool,
    #[serde(with = "as_millis")]
    pub duration: Duration,
    /// How many members it has. Each is on one node.
    pub count: u32,
    /// For each member.
    pub resources: Amounts,
    pub node_selector: Labels,
    /// The names of the nodes that it may be on. Empty means all.
    pub nodes: BTreeSet<String>,
}

impl AdvanceReservation {
    pub fn is_maintenance(&self) -> bool {
        self.queue.is_none()
    }

    pub fn end(&self) -> Timestamp {
        self.start + self.duration
    }

    /// From when no other reservation may have its room. Maintenance closes its nodes early.
    pub fn needed_from(&self) -> Timestamp {
        if self.is_maintenance() { self.start - LEAD_TIME } else { self.start }
    }

    pub fn is_needed_at(&self, time: Timestamp) -> bool {
        (self.needed_from()..self.end()).contains(&time)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.needed_from() < other.end() && other.needed_from() < self.end()
    }
}

/// Whether a pod is sure to be gone within [`LEAD_TIME`] of its eviction.
pub fn may_borrow(preemption: PreemptionPolicy, attributes: &PodAttributes) -> bool {
    !preemption.non_preemptible
        && preemption.grace_period() < LEAD_TIME
        && attributes.disruption_budget.is_none()
}
