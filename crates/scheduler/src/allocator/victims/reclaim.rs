//! Whether a group may take a victim from another queue.
//!
//! A group can gain a right to reclaim by preempting its own queue's lower priorities. Those may
//! then start again on borrowed room, which would let the loser strike back for ever. So a guarantee
//! goes to a queue's highest priorities first, and a group that has been evicted gains no fair share
//! that way.

use std::collections::BTreeMap;

use berth_fairness::{Right, Seat};
use berth_model::allocation::Admission;
use berth_model::amounts::Amounts;
use berth_model::node::NodeId;
use berth_model::time::Timestamp;
use berth_model::HashMap;

use crate::allocator::claims::{Running, is_evictable};
use crate::allocator::shortage::shortage_on;

use super::{Victim, Victims};

/// What each queue's pods are charged, by their priority.
pub type UseByPriority = BTreeMap<(Seat, i32), Amounts>;

fn sum<'a>(entries: impl Iterator<Item = (&'a (Seat, i32), &'a Amounts)>) -> Amounts {
    let mut total = Amounts::default();
    for (_, charge) in entries {
        total.add_all(charge, 1);
    }
    total
}

impl Victims<'_> {
    /// Its position among `self.shortages`.
    fn shortage_at(&mut self, id: NodeId) -> usize {
        if !self.tree.guarantees_more_than_gpus() {
            return 0;
        }
        let Some(node) = self.view.planner.node(id) else { return 0 };
        let (distinct, of_node) = &mut self.shortages;
        *of_node.entry(id).or_insert_with(|| {
            let book = self.view.book_after_evictions(node);
            let shortage =
                shortage_on(&book, &self.ask, self.asking.group.need, &self.first_ceilings);
            distinct.iter().position(|known| *known == shortage).unwrap_or_else(|| {
                distinct.push(shortage);
                distinct.len() - 1
            })
        })
    }

    /// On what ground it might take `claim` from another queue.
    pub(super) fn right_to(&mut self, claim: &Running) -> Option<Right> {
        let taker = self.asking.seat;
        let shortage = self.shortage_at(claim.placement.node);
        let loser = self.losers.entry((claim.seat, shortage)).or_insert_with(|| {
            let right =
                self.tree.right(taker, &self.ask, &self.shortages.0[shortage], claim.seat)?;
            let slack = self.tree.slack(taker, claim.seat).filter(|_| right == Right::FairShare);
            Some((right, slack))
        });
        let (right, slack) = loser.as_ref()?;
        let is_within =
            |slack: &Amounts| slack.iter().any(|(name, most)| claim.placement.amount(name) <= most);
        // Someone chose a fact's node, which evening out shares is too little reason to undo.
        let may_lose = *right == Right::Guarantee
            || (slack.as_ref().is_none_or(is_within) && claim.terms.entry != Admission::Fact);
        may_lose.then_some(*right)
    }

    /// Guarantees are served at any cost, and a queue of weight 0 has asked only for idle room.
    pub(super) fn minds_cost(&self, right: Right, loser: Seat) -> bool {
        right == Right::FairShare && !self.tree.has_no_share(loser, self.asking.seat)
    }

    /// Whether a fair share is worth the work of `claims` by now.
    pub(super) fn is_worth(&mut self, claims: &[&Running]) -> bool {
        self.is_worth_from(self.waited.may_evict_at(self.size, claims, self.view.now))
    }

    pub(super) fn is_worth_from(&mut self, time: Millis) -> bool {
        if time > self.view.now {
            self.worthwhile_at = self.worthwhile_at.into_iter().chain([time]).min();
        }
        time <= self.view.now
    }

    /// Takes `victim` off its queue's use, if the group has a right to it.
    pub(super) fn reclaim(&mut self, victim: &Victim) -> Option<Right> {
        let taker = self.asking.seat;
        let loser = victim.claims[0].seat;
        let shortage = self.shortage_at(victim.claims[0].placement.node);
        let right = self.tree.right(taker, &self.ask, &self.shortages.0[shortage], loser)?;
        if right == Right::FairShare
            && victim.claims.iter().all(|claim| self.asking.spares_often_evicted(claim))
        {
            return None;
        }
        if self.minds_cost(right, loser) && !self.is_worth(&victim.claims) {
            return None;
        }
        if self.is_guaranteed_by_priority(victim, shortage) {
            let right_without_preempting = self.with_own_victims_counted(|victims| {
                victims.tree.right(taker, &victims.ask, &victims.shortages.0[shortage], loser)
            });
            if right_without_preempting != Some(Right::Guarantee) {
                return None;
            }
        }
        let take = |victims: &mut Self| {
            victims.tree.take(taker, right, &victims.shortages.0[shortage], loser, &victim.charge)
        };
        let is_taken = if right == Right::FairShare && self.asking.evictions > 0 {
            self.with_own_victims_counted(take)
        } else {
            take(self)
        };
        is_taken.then_some(right)
    }

    /// Runs `judge` as if the victims in the group's own queue were still running.
    fn with_own_victims_counted<T>(&mut self, judge: impl FnOnce(&mut Self) -> T) -> T {
        let seat = self.asking.seat;
        let preempted = sum(self.taken_use.range((seat, i32::MIN)..=(seat, i32::MAX)));
        self.tree.charge(seat, &preempted, false, 1);
        let judgement = judge(self);
        self.tree.charge(seat, &preempted, false, -1);
        judgement
    }

    /// Whether `victim` would be within its queue's guarantee, but for that queue's lower priorities.
    fn is_guaranteed_by_priority(&mut self, victim: &Victim, shortage: usize) -> bool {
        let loser = victim.claims[0].seat;
        let priority = victim.loss.priority.unwrap_or(i32::MIN);
        let lowest = self.view.claims.lowest_priority(loser);
        if lowest.is_none_or(|lowest| lowest >= priority) || !self.tree.has_guarantee(loser) {
            return false;
        }
        if self.use_up_to.is_empty() {
            self.use_up_to = self.use_up_to_each_priority();
        }
        let below = (loser, i32::MIN)..(loser, priority);
        let Some((_, running)) = self.use_up_to.range(below.clone()).next_back() else {
            return false;
        };
        let mut lower = running.clone();
        lower.add_all(&sum(self.taken_use.range(below)), -1);

        self.tree.charge(loser, &lower, false, -1);
        let shortage = &self.shortages.0[shortage];
        let is_guaranteed =
            self.tree.is_guaranteed_against(self.asking.seat, shortage, loser, &victim.charge);
        self.tree.charge(loser, &lower, false, 1);
        is_guaranteed
    }

    /// For each priority of each queue, the use by the pods of at most that priority that could be evicted.
    fn use_up_to_each_priority(&mut self) -> UseByPriority {
        let mut totals = UseByPriority::new();
        for claim in self.view.claims.all().filter(|claim| is_evictable(claim)) {
            let total = totals.entry((claim.seat, self.priority_of(claim))).or_default();
            total.add_all(&claim.placement.charge(), 1);
        }
        let mut so_far: HashMap<Seat, Amounts> = HashMap::default();
        for ((seat, _), total) in &mut totals {
            let so_far = so_far.entry(*seat).or_default();
            so_far.add_all(total, 1);
            total.clone_from(so_far);
        }
        totals
    }
}
