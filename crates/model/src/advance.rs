//! Advance reservations: the kind `Reservation`, which books room for a future window.
//!
//! Plain "reservation" in the code is room that is held for a waiting group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::inter_pod::PodAttributes;
use crate::labels::Labels;
use crate::names;
use crate::shape::PreemptionPolicy;
use crate::time::{Timestamp, as_millis};
use crate::usage::NodeUsage;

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

    /// What one member has of `node`. It gets its part of what it does not name, but for GPUs.
    pub fn member_on(&self, node: &NodeUsage) -> Amounts {
        let gpus = node.present_cards() as i128 * MICROS_PER_GPU;
        let mut all = node.capacity.clone();
        all.set(names::GPU, gpus);
        if self.is_maintenance() {
            return all;
        }
        let mut member = self.resources.clone();
        let of_model = member.take(&names::gpu_of_model(&node.model));
        member.set(names::GPU, member.get(names::GPU).max(of_model));
        let fractions =
            member.iter().map(|(name, amount)| amount as f64 / all.get(name).max(1) as f64);
        let fraction = fractions.fold(0.0, f64::max).min(1.0);
        for (name, capacity) in node.capacity.iter().filter(|(name, _)| *name != names::PODS) {
            if member.named(name).is_none() {
                member.set(name, (capacity as f64 * fraction).ceil() as i128);
            }
        }
        member
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.needed_from() < other.end() && other.needed_from() < self.end()
    }
}

/// Borrowers are asked to stop this much sooner than their grace periods require.
pub const NOTICE: Duration = Duration::from_secs(10);

/// Whether a pod is sure to be gone within [`LEAD_TIME`] of its eviction.
pub fn may_borrow(preemption: PreemptionPolicy, attributes: &PodAttributes) -> bool {
    !preemption.non_preemptible
        && preemption.grace_period() < LEAD_TIME
        && attributes.disruption_budget.is_none()
}
