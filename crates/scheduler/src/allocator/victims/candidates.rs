//! Which pods a group may evict, and what each would cost.

use berth_fairness::{LeafId, ReclaimReason};
use berth_model::HashMap;
use berth_model::queue::{BindingKey, MayEvict};

use super::Victims;
use super::gang::Members;
use crate::allocator::allocations::Running;
use crate::allocator::eviction_cost::{EvictionCost, VictimClass, VictimRank};
use crate::allocator::reservations::overruns_at;

impl<'v> Victims<'v> {
    /// The least that evicting a pod could cost, if the pod might be evicted at all.
    pub fn min_cost(&mut self, running: &'v Running) -> Option<EvictionCost> {
        let request = self.request;
        let meta = &running.allocation.meta;
        let now = self.view.now;
        let is_overrun = self
            .reservation
            .and_then(|reservation| overruns_at(running, reservation))
            .is_some_and(|at| at <= now);
        let mut reason = None;
        let class = if is_overrun {
            VictimClass::Overrun
        } else if request.preemption.never_preempts {
            return None;
        } else if let Some(end) = self.view.protected_until(running) {
            self.unprotected_at = self.unprotected_at.into_iter().chain([end]).min();
            return None;
        } else if self.gives_way(running) {
            VictimClass::Idle
        } else if running.leaf == request.leaf {
            VictimClass::Priority
        } else {
            reason = Some(self.reason_to_reclaim(running)?);
            VictimClass::Reclaim
        };
        let is_forfeit = class <= VictimClass::Overrun;
        if request.spares_often_evicted(running)
            && !is_forfeit
            && reason != Some(ReclaimReason::Guarantee)
        {
            return None;
        }
        let is_same_gang = meta.gang.is_some() && meta.gang == request.group.gang;
        let budget = meta.attributes.disruption_budget.as_ref();
        if !running.is_evictable()
            || is_same_gang
            || budget.is_some_and(|budget| self.disruptions_left(budget) <= 0)
            || self.taken_pods.contains(&running.pod)
        {
            return None;
        }
        let mut is_elastic = false;
        let mut whole_gang = None;
        if let Some(key) = &meta.gang {
            let gang = self.gang(key);
            is_elastic = !gang.is_stopped_by_losing(&Members::of([running]));
            if !is_elastic && gang.min_members > 1 {
                whole_gang = Some((gang.work, gang.worthwhile_at));
            }
        }
        let priority = self.priority_of(running);
        if class == VictimClass::Priority && priority >= request.group.priority {
            return None;
        }
        if !is_forfeit && !self.policy_allows(reason, priority) {
            return None;
        }
        let protected_until = running.started_at + self.tree.min_run_time(running.leaf);
        if !is_overrun && protected_until > now.max(running.started_at) {
            self.unprotected_at = self.unprotected_at.into_iter().chain([protected_until]).min();
            return None;
        }
        if reason.is_some_and(|reason| self.weighs_lost_work(reason, running.leaf)) {
            let is_worthwhile = match whole_gang {
                Some((_, worthwhile_at)) => self.is_worthwhile_from(worthwhile_at, running.leaf),
                None => self.is_worthwhile(&[running]),
            };
            if !is_worthwhile {
                return None;
            }
        }
        let mut cost = match whole_gang {
            Some((work, _)) => work,
            None => EvictionCost::of_work(&[running], now),
        };
        cost.class = class;
        cost.stops_a_group = !is_elastic;
        cost.priority = Some(priority);
        Some(cost)
    }

    /// A gang gives way only if all its members do, and one may have joined since the rest were marked.
    fn gives_way(&mut self, running: &'v Running) -> bool {
        running.gives_way()
            && running.allocation.meta.gang.as_ref().is_none_or(|key| {
                let gang = self.gang(key);
                gang.gives_way || gang.min_members <= 1
            })
    }

    /// Whether the group's queue lets it evict for `reason`, or with none within the queue.
    pub(super) fn policy_allows(
        &self,
        reason: Option<ReclaimReason>,
        victim_priority: i32,
    ) -> bool {
        let preemption = self.tree.preemption(self.request.leaf);
        let policy = match reason {
            None => preemption.within_queue,
            Some(ReclaimReason::Guarantee) => preemption.for_guarantee,
            Some(ReclaimReason::FairShare) => preemption.for_fair_share,
        };
        MayEvict::allows(policy, self.request.group.priority, victim_priority)
    }

    /// How an eviction from the queue `leaf` ranks among evictions from other queues.
    pub fn rank(&self, cost: EvictionCost, leaf: LeafId) -> VictimRank {
        VictimRank::new(cost, (cost.class == VictimClass::Reclaim).then(|| self.share_ratios(leaf)))
    }

    /// The pods among `allocations` that might be evicted, cheapest first. Only as many of a gang's
    /// members as the gang can spare are elastic, and each other member costs the whole gang.
    pub fn cheapest_first(
        &mut self,
        allocations: impl Iterator<Item = &'v Running>,
    ) -> Vec<&'v Running> {
        let mut by_cost: Vec<_> =
            allocations.filter_map(|running| Some((self.min_cost(running)?, running))).collect();
        by_cost.sort_by_key(|(cost, _)| *cost);
        let mut lost_by_gang: HashMap<&BindingKey, Members> = HashMap::default();
        for (cost, running) in &mut by_cost {
            let Some(key) = running.allocation.meta.gang.as_deref() else { continue };
            let gang = &self.gangs[key];
            let lost = lost_by_gang.entry(key).or_default();
            lost.add(running, 1);
            cost.stops_a_group = gang.is_stopped_by_losing(lost);
            if cost.stops_a_group && gang.min_members > 1 {
                *cost = cost.with_work(gang.work);
            }
        }
        by_cost.sort_by_key(|(cost, _)| *cost);
        // Each queue's pods keep their order, so a pod counts as costly as any that must go before it.
        let mut costliest: HashMap<LeafId, i128> = HashMap::default();
        let mut by_rank = Vec::with_capacity(by_cost.len());
        for (cost, running) in by_cost {
            let mut rank = self.rank(cost, running.leaf);
            let so_far = costliest.entry(running.leaf).or_default();
            *so_far = rank.reclaimed_work.max(*so_far);
            rank.reclaimed_work = *so_far;
            by_rank.push((rank, running));
        }
        by_rank.sort_by_key(|(rank, _)| *rank);
        by_rank.into_iter().map(|(_, running)| running).collect()
    }
}
