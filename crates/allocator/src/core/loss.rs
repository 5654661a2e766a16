//! What an eviction costs.

use std::cmp::Reverse;

use berth_model::{Millis, PodUid};

use super::claims::Running;
use super::victims::Victim;

/// In the order in which victims are sought.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ground {
    #[default]
    Overrun,
    Reclaim,
    Priority,
}

/// Field order is the ranking: the lowest is the least loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub ground: Ground,
    /// More than elastic members are lost.
    pub stops_a_group: bool,
    pub priority: Option<i32>,
    /// Size times the time that it has run.
    work: i128,
    pub size: i128,
    pods: usize,
    newest: Reverse<Option<PodUid>>,
}

impl Loss {
    pub fn and(self, other: Self) -> Self {
        Self {
            ground: self.ground.max(other.ground),
            stops_a_group: self.stops_a_group || other.stops_a_group,
            priority: self.priority.max(other.priority),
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
            Self { work, size, pods: 1, newest: Reverse(Some(claim.pod)), ..Self::default() }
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
