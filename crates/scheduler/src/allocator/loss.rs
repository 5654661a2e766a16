//! What an eviction costs.

use std::cmp::Reverse;

use berth_fairness::Wealth;
use berth_model::pod::PodUid;
use berth_model::time::Timestamp;

use super::claims::Running;
use super::cost::cost;
use super::victims::Victim;

/// In the order in which victims are sought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ground {
    #[default]
    Overrun,
    Reclaim,
    Priority,
}

/// Field order is the ranking within one queue: the lowest is the least loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub ground: Ground,
    /// More than elastic members are lost.
    pub stops_a_group: bool,
    pub priority: Option<i32>,
    /// See [`cost`].
    pub cost: i128,
    /// Size times the time that it has run.
    work: i128,
    pub size: i128,
    pods: usize,
    newest: Reverse<Option<PodUid>>,
}

/// The ranking across queues, whose priorities cannot be compared. Field order decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Preference {
    ground: Ground,
    /// Only of what is reclaimed from other queues.
    pub cost: i128,
    richest: Reverse<Option<(Wealth, Wealth)>>,
    pub loss: Loss,
}

impl Preference {
    /// `wealth` is that of the losing queue, unless it is the group's own.
    pub fn new(loss: Loss, wealth: Option<(Wealth, Wealth)>) -> Self {
        let cost = if loss.ground == Ground::Reclaim { loss.cost } else { 0 };
        Self { ground: loss.ground, cost, richest: Reverse(wealth), loss }
    }
}

impl Loss {
    pub fn and(self, other: Self) -> Self {
        Self {
            ground: self.ground.max(other.ground),
            stops_a_group: self.stops_a_group || other.stops_a_group,
            priority: self.priority.max(other.priority),
            cost: self.cost.saturating_add(other.cost),
            work: self.work.saturating_add(other.work),
            size: self.size + other.size,
            pods: self.pods + other.pods,
            newest: self.newest.min(other.newest),
        }
    }

    pub fn of_work(claims: &[&Running], now: Millis) -> Self {
        let each = claims.iter().map(|claim| {
            let (size, ran) = (claim.size(), now.saturating_sub(claim.started));
            let work = size.saturating_mul(ran.into());
            Self {
                cost: cost(claim, now),
                work,
                size,
                pods: 1,
                newest: Reverse(Some(claim.pod)),
                ..Self::default()
            }
        });
        each.reduce(Self::and).unwrap_or_default()
    }

    /// The same kind of loss, of other work.
    pub fn with_work(self, work: Self) -> Self {
        Self {
            ground: self.ground,
            stops_a_group: self.stops_a_group,
            priority: self.priority,
            ..work
        }
    }

    pub fn of(victims: &[Victim]) -> Self {
        victims.iter().map(|victim| victim.loss).fold(Self::default(), Self::and)
    }

    /// Whether it evicts no more, and nothing dearer, than `other`, however long they have run.
    pub fn is_like(self, other: Self) -> bool {
        let kind = |loss: Self| (loss.ground, loss.stops_a_group, loss.priority);
        kind(self) <= kind(other) && self.size <= other.size
    }
}
