//! A running gang that may lose members.

use std::collections::BTreeMap;

use berth_model::time::Timestamp;

use crate::allocator::allocations::Running;
use crate::allocator::eviction_cost::EvictionCost;

/// A count of a gang's members, in all and by role.
#[derive(Default)]
pub struct Members<'v> {
    pub total: usize,
    by_role: BTreeMap<&'v str, usize>,
}

impl<'v> Members<'v> {
    pub fn of(members: impl IntoIterator<Item = &'v Running>) -> Self {
        let mut count = Self::default();
        for member in members {
            count.add(member, 1);
        }
        count
    }

    pub fn add(&mut self, member: &'v Running, sign: isize) {
        self.total = self.total.saturating_add_signed(sign);
        if let Some(role) = &member.allocation.meta.attributes.role {
            let count = self.by_role.entry(role).or_default();
            *count = count.saturating_add_signed(sign);
        }
    }

    fn with_role(&self, role: &str) -> usize {
        self.by_role.get(role).copied().unwrap_or(0)
    }
}

pub struct Gang<'v> {
    /// The members that are not terminating.
    pub members: Vec<&'v Running>,
    pub running: Members<'v>,
    pub min_members: usize,
    pub min_per_role: Option<&'v BTreeMap<String, u32>>,
    pub priority: i32,
    pub has_non_preemptible: bool,
    pub gives_way: bool,
    /// The cost of all the members' work.
    pub work: EvictionCost,
    /// When evicting the whole gang becomes worthwhile for a fair share.
    pub worthwhile_at: Timestamp,
    /// The members that are among the victims.
    pub taken: Members<'v>,
}

impl Gang<'_> {
    /// Whether `more` further victims would leave the gang, or a role of theirs, below its minimum.
    pub fn is_stopped_by_losing(&self, more: &Members) -> bool {
        let leaves_role_short = |(role, lost): (&&str, &usize)| {
            let minimum = self.min_per_role.and_then(|minimums| minimums.get(*role));
            let needed = minimum.map_or(0, |minimum| *minimum as usize);
            self.running.with_role(role) < needed + self.taken.with_role(role) + lost
        };
        self.running.total < self.min_members + self.taken.total + more.total
            || more.by_role.iter().any(leaves_role_short)
    }
}
