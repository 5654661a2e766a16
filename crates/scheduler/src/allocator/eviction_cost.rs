//! What an eviction costs, and the order in which victims are chosen.

use std::cmp::Reverse;

use berth_fairness::ShareRatio;
use berth_model::pod::PodUid;
use berth_model::time::{Timestamp, millis};

use super::allocations::Running;
use super::lost_work::lost_work;

/// Why a pod may be evicted. Victims are sought in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum VictimClass {
    #[default]
    Idle,
    Overrun,
    Reclaim,
    Priority,
}

/// Field order is the ranking within one queue: the lowest is evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EvictionCost {
    pub class: VictimClass,
    /// The eviction takes more than a gang's elastic members.
    pub stops_a_group: bool,
    pub priority: Option<i32>,
    /// See [`lost_work`].
    pub lost_work: i128,
    /// Size times milliseconds run.
    total_work: i128,
    pub size: i128,
    pods: usize,
    newest: Reverse<Option<PodUid>>,
}

/// The ranking across queues, whose priorities cannot be compared. Field order decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct VictimRank {
    class: VictimClass,
    /// The lost work, counted only for victims that are reclaimed from other queues.
    pub reclaimed_work: i128,
    highest_share: Reverse<Option<(ShareRatio, ShareRatio)>>,
    pub cost: EvictionCost,
}

impl VictimRank {
    /// `share_ratios` are the victim queue's, unless that is also the preemptor's queue.
    pub fn new(cost: EvictionCost, share_ratios: Option<(ShareRatio, ShareRatio)>) -> Self {
        let reclaimed_work = if cost.class == VictimClass::Reclaim { cost.lost_work } else { 0 };
        Self { class: cost.class, reclaimed_work, highest_share: Reverse(share_ratios), cost }
    }
}

impl EvictionCost {
    pub fn plus(self, other: Self) -> Self {
        Self {
            class: self.class.max(other.class),
            stops_a_group: self.stops_a_group || other.stops_a_group,
            priority: self.priority.max(other.priority),
            lost_work: self.lost_work.saturating_add(other.lost_work),
            total_work: self.total_work.saturating_add(other.total_work),
            size: self.size + other.size,
            pods: self.pods + other.pods,
            newest: self.newest.min(other.newest),
        }
    }

    /// The cost of the victims' work alone, with no class or priority.
    pub fn of_work(victims: &[&Running], now: Timestamp) -> Self {
        let costs = victims.iter().map(|victim| {
            let size = victim.size();
            Self {
                lost_work: lost_work(victim, now),
                total_work: size.saturating_mul(millis(now.since(victim.started_at)).into()),
                size,
                pods: 1,
                newest: Reverse(Some(victim.pod)),
                ..Self::default()
            }
        });
        costs.reduce(Self::plus).unwrap_or_default()
    }

    /// The same kind of eviction, of other work.
    pub fn with_work(self, work: Self) -> Self {
        Self {
            class: self.class,
            stops_a_group: self.stops_a_group,
            priority: self.priority,
            ..work
        }
    }

    /// Whether this eviction is no larger, and of no dearer kind, than `other`. Run time is ignored.
    pub fn is_no_worse_than(self, other: Self) -> bool {
        let kind = |cost: Self| (cost.class, cost.stops_a_group, cost.priority);
        kind(self) <= kind(other) && self.size <= other.size
    }
}
