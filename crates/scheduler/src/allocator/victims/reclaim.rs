//! Whether a group may take a victim from another queue.
//!
//! A group can become entitled to reclaim by preempting lower priorities in its queue. The preempted
//! pods may then start again on borrowed capacity, which would let the victim's queue strike back
//! for ever. So a guarantee goes to a queue's highest priorities first, and a group that has been
//! evicted gains no fair share by preempting.

use std::collections::BTreeMap;

use berth_fairness::{LeafId, ReclaimReason};
use berth_model::HashMap;
use berth_model::allocation::Admission;
use berth_model::amounts::Amounts;
use berth_model::node::NodeId;
use berth_model::time::Timestamp;

use super::{Victim, Victims};
use crate::allocator::allocations::Running;
use crate::allocator::shortage::shortage_on;

/// What each queue's pods are charged, by their priority.
pub type UsageByPriority = BTreeMap<(LeafId, i32), Amounts>;

/// Why, and how much, a group might reclaim from one queue.
pub struct Reclaimable {
    reason: ReclaimReason,
    /// See [`berth_fairness::QueueTree::max_reclaimable`].
    max: Option<Amounts>,
}

fn sum<'a>(entries: impl Iterator<Item = (&'a (LeafId, i32), &'a Amounts)>) -> Amounts {
    let mut total = Amounts::default();
    for (_, charge) in entries {
        total.add_all(charge, 1);
    }
    total
}

impl Victims<'_> {
    /// The position in `self.shortages` of what the group lacks on a node.
    fn shortage_index(&mut self, id: NodeId) -> usize {
        if !self.tree.guarantees_more_than_gpus() {
            return 0;
        }
        let Some(node) = self.view.planner.node(id) else { return 0 };
        *self.shortage_of_node.entry(id).or_insert_with(|| {
            let usage = self.view.usage_after_evictions(node);
            let shortage = shortage_on(
                &usage,
                &self.preemptor_charge,
                self.request.group.min_members,
                &self.initial_ceilings,
            );
            self.shortages.iter().position(|known| *known == shortage).unwrap_or_else(|| {
                self.shortages.push(shortage);
                self.shortages.len() - 1
            })
        })
    }

    /// Why the group might take a pod of another queue.
    pub(super) fn reason_to_reclaim(&mut self, running: &Running) -> Option<ReclaimReason> {
        let preemptor = self.request.leaf;
        let shortage = self.shortage_index(running.placement.node);
        let reclaimable = self.reclaimable.entry((running.leaf, shortage)).or_insert_with(|| {
            let reason = self.tree.reclaim_reason(
                preemptor,
                &self.preemptor_charge,
                &self.shortages[shortage],
                running.leaf,
            )?;
            let max = self.tree.max_reclaimable(preemptor, running.leaf);
            Some(Reclaimable { reason, max: max.filter(|_| reason == ReclaimReason::FairShare) })
        });
        let Reclaimable { reason, max } = reclaimable.as_ref()?;
        let is_within =
            |max: &Amounts| max.iter().any(|(name, most)| running.placement.amount(name) <= most);
        // Someone chose a prebound pod's node, and evening out shares is too little reason to undo
        // that choice.
        let may_reclaim = *reason == ReclaimReason::Guarantee
            || (max.as_ref().is_none_or(is_within)
                && running.meta.admission != Admission::Prebound);
        may_reclaim.then_some(*reason)
    }

    /// Guarantees are served at any cost, and a queue of weight 0 has asked only for idle capacity.
    pub(super) fn weighs_lost_work(&self, reason: ReclaimReason, victim_leaf: LeafId) -> bool {
        reason == ReclaimReason::FairShare
            && !self.tree.has_no_share(victim_leaf, self.request.leaf)
    }

    /// Whether a fair share is worth the work of `allocations` by now.
    pub(super) fn is_worthwhile(&mut self, allocations: &[&Running]) -> bool {
        let time = self.wait.may_evict_at(self.preemptor_size, allocations, self.view.now);
        self.is_worthwhile_from(time, allocations[0].leaf)
    }

    pub(super) fn is_worthwhile_from(&mut self, time: Timestamp, victim_leaf: LeafId) -> bool {
        let time = time.min(self.deadlines.of(victim_leaf));
        if time > self.view.now {
            self.worthwhile_at = self.worthwhile_at.into_iter().chain([time]).min();
        }
        time <= self.view.now
    }

    /// Takes `victim` off its queue's usage, if the group may reclaim so much.
    pub(super) fn reclaim(&mut self, victim: &Victim) -> Option<ReclaimReason> {
        let preemptor = self.request.leaf;
        let victim_leaf = victim.leaf();
        let shortage = self.shortage_index(victim.allocations[0].placement.node);
        let find_reason = |victims: &mut Self| {
            victims.tree.reclaim_reason(
                preemptor,
                &victims.preemptor_charge,
                &victims.shortages[shortage],
                victim_leaf,
            )
        };
        let reason = find_reason(self)?;
        if !self.policy_allows(Some(reason), victim.cost.priority.unwrap_or(i32::MIN)) {
            return None;
        }
        if reason == ReclaimReason::FairShare
            && victim.allocations.iter().all(|running| self.request.spares_often_evicted(running))
        {
            return None;
        }
        if self.weighs_lost_work(reason, victim_leaf) && !self.is_worthwhile(&victim.allocations) {
            return None;
        }
        if self.is_guaranteed_by_priority(victim, shortage)
            && self.without_preempting(find_reason) != Some(ReclaimReason::Guarantee)
        {
            return None;
        }
        let try_reclaim = |victims: &mut Self| {
            let shortage = &victims.shortages[shortage];
            victims.tree.try_reclaim(preemptor, reason, shortage, victim_leaf, &victim.charge)
        };
        let is_reclaimed = if reason == ReclaimReason::FairShare && self.request.evictions > 0 {
            self.without_preempting(try_reclaim)
        } else {
            try_reclaim(self)
        };
        is_reclaimed.then_some(reason)
    }

    /// Runs `check` as if the victims in the preemptor's queue were still running.
    fn without_preempting<T>(&mut self, check: impl FnOnce(&mut Self) -> T) -> T {
        let leaf = self.request.leaf;
        let preempted = sum(self.taken_usage.range((leaf, i32::MIN)..=(leaf, i32::MAX)));
        self.tree.charge(leaf, &preempted, false, 1);
        let result = check(self);
        self.tree.charge(leaf, &preempted, false, -1);
        result
    }

    /// Whether `victim` would be within its queue's guarantee, but for that queue's lower priorities.
    fn is_guaranteed_by_priority(&mut self, victim: &Victim, shortage: usize) -> bool {
        let leaf = victim.leaf();
        let priority = victim.cost.priority.unwrap_or(i32::MIN);
        let lowest = self.view.allocations.lowest_priority(leaf);
        if lowest.is_none_or(|lowest| lowest >= priority) || !self.tree.has_guarantee(leaf) {
            return false;
        }
        if self.cumulative_usage.is_empty() {
            self.cumulative_usage = self.usage_up_to_each_priority();
        }
        let below = (leaf, i32::MIN)..(leaf, priority);
        let Some((_, usage)) = self.cumulative_usage.range(below.clone()).next_back() else {
            return false;
        };
        let mut lower = usage.clone();
        lower.add_all(&sum(self.taken_usage.range(below)), -1);

        self.tree.charge(leaf, &lower, false, -1);
        let shortage = &self.shortages[shortage];
        let is_guaranteed =
            self.tree.is_guaranteed_against(self.request.leaf, shortage, leaf, &victim.charge);
        self.tree.charge(leaf, &lower, false, 1);
        is_guaranteed
    }

    /// For each priority in each queue, the usage of the evictable pods of at most that priority.
    fn usage_up_to_each_priority(&mut self) -> UsageByPriority {
        let mut totals = UsageByPriority::new();
        for running in self.view.allocations.all().filter(|running| running.is_evictable()) {
            let total = totals.entry((running.leaf, self.priority_of(running))).or_default();
            total.add_all(&running.placement.charge(), 1);
        }
        let mut so_far: HashMap<LeafId, Amounts> = HashMap::default();
        for ((leaf, _), total) in &mut totals {
            let so_far = so_far.entry(*leaf).or_default();
            so_far.add_all(total, 1);
            total.clone_from(so_far);
        }
        totals
    }
}
