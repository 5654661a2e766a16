//! The victims that one group has chosen so far.

mod candidates;
mod gang;
mod lasting;
mod reclaim;

use std::sync::Arc;

use berth_fairness::{Ceiling, LeafId, QueueTree, ReclaimReason, ShareRatio, Shortage};
use berth_model::amounts::Amounts;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet, names};

use self::gang::{Gang, Members};
use self::lasting::Deadlines;
use self::reclaim::{Reclaimable, UsageByPriority};
use super::allocations::{Running, weighted_size};
use super::eviction_cost::{EvictionCost, VictimClass, VictimRank};
use super::lost_work::FairShareWait;
use super::request::{GroupRequest, charge_of};
use super::view::View;

/// A lone pod, an elastic member, or a whole gang.
#[derive(Clone)]
pub struct Victim<'v> {
    pub allocations: Vec<&'v Running>,
    pub cost: EvictionCost,
    pub reclaim_reason: Option<ReclaimReason>,
    charge: Amounts,
}

impl<'v> Victim<'v> {
    fn gang(&self) -> Option<&'v BindingKey> {
        self.allocations[0].allocation.meta.gang.as_deref()
    }

    fn leaf(&self) -> LeafId {
        self.allocations[0].leaf
    }

    fn is_reclaimed(&self) -> bool {
        self.cost.class == VictimClass::Reclaim
    }
}

pub fn total_cost(victims: &[Victim]) -> EvictionCost {
    victims.iter().map(|victim| victim.cost).fold(EvictionCost::default(), EvictionCost::plus)
}

pub struct Victims<'v> {
    view: &'v View,
    request: &'v GroupRequest<'v>,
    /// Until this value is dropped, the tree counts `preemptor_charge`, and not the victims taken.
    tree: &'v mut QueueTree,
    preemptor_charge: Amounts,
    preemptor_size: i128,
    /// The preemptor's reservation, in which backfill may have overrun.
    reservation: Option<&'v Reservation>,
    wait: FairShareWait,
    deadlines: Deadlines,
    /// The preemptor's ceilings before any victim is taken.
    initial_ceilings: Vec<Ceiling>,
    /// The distinct shortages met so far.
    shortages: Vec<Shortage>,
    /// Each node's position in `shortages`.
    shortage_of_node: HashMap<NodeId, usize>,
    /// What could be reclaimed from each queue under each shortage, as first found.
    reclaimable: HashMap<(LeafId, usize), Option<Reclaimable>>,
    /// See [`Self::usage_up_to_each_priority`]. Empty until a search needs it, as few do.
    cumulative_usage: UsageByPriority,
    gangs: HashMap<&'v BindingKey, Gang<'v>>,
    pub taken: Vec<Victim<'v>>,
    taken_pods: HashSet<PodUid>,
    taken_usage: UsageByPriority,
    /// How many of the pods taken each disruption budget covers.
    disrupted: HashMap<&'v str, u32>,
    /// The first end of a minimum run time that protects a candidate.
    pub unprotected_at: Option<Timestamp>,
    /// When the first pod that is too costly to evict for a fair share may become worth the cost.
    pub worthwhile_at: Option<Timestamp>,
}

impl Drop for Victims<'_> {
    fn drop(&mut self) {
        self.spare_from(0);
        self.tree.charge(self.request.leaf, &self.preemptor_charge, false, -1);
    }
}

impl<'v> Victims<'v> {
    pub fn new(
        view: &'v View,
        tree: &'v mut QueueTree,
        request: &'v GroupRequest<'v>,
        preemptor_charge: Amounts,
        reservation: Option<&'v Reservation>,
        wait: FairShareWait,
    ) -> Self {
        let initial_ceilings = request.ceilings(tree, false);
        tree.charge(request.leaf, &preemptor_charge, false, 1);
        let deadlines = Deadlines::new(view, tree, request.leaf, &preemptor_charge, wait);
        Self {
            view,
            request,
            tree,
            deadlines,
            preemptor_size: weighted_size(
                preemptor_charge.get(names::GPU),
                preemptor_charge.get(names::CPU),
            ),
            preemptor_charge,
            reservation,
            wait,
            initial_ceilings,
            shortages: vec![Shortage::default()],
            shortage_of_node: HashMap::default(),
            reclaimable: HashMap::default(),
            cumulative_usage: UsageByPriority::new(),
            gangs: HashMap::default(),
            taken: Vec::new(),
            taken_pods: HashSet::default(),
            taken_usage: UsageByPriority::new(),
            disrupted: HashMap::default(),
            unprotected_at: None,
            worthwhile_at: None,
        }
    }

    fn gang(&mut self, key: &'v Arc<BindingKey>) -> &mut Gang<'v> {
        let view = self.view;
        self.gangs.entry(key).or_insert_with(|| {
            let members: Vec<_> =
                view.allocations.of_gang(key).filter(|running| !running.is_terminating).collect();
            let binding = view.bindings.get(key);
            let priorities = members.iter().map(|running| running.meta.priority);
            Gang {
                min_members: binding.map_or(1, |binding| binding.spec.min_member as usize),
                priority: priorities
                    .chain(binding.and_then(|binding| binding.priority))
                    .max()
                    .unwrap_or(0),
                has_non_preemptible: members
                    .iter()
                    .any(|running| running.meta.preemption.non_preemptible),
                gives_way: members.iter().all(|running| running.gives_way()),
                work: EvictionCost::of_work(&members, view.now),
                worthwhile_at: self.wait.may_evict_at(self.preemptor_size, &members, view.now),
                min_per_role: binding.map(|binding| &binding.spec.min_per_role),
                running: Members::of(members.iter().copied()),
                members,
                taken: Members::default(),
            }
        })
    }

    /// A pod's priority, or its gang's highest, within the cap of the pod's queue.
    fn priority_of(&mut self, running: &'v Running) -> i32 {
        let priority = match &running.allocation.meta.gang {
            Some(key) => self.gang(key).priority,
            None => running.meta.priority,
        };
        priority.min(self.tree.max_priority(running.leaf).unwrap_or(i32::MAX))
    }

    fn disruptions_left(&self, budget: &DisruptionBudget) -> i64 {
        let disrupted = self.disrupted.get(&*budget.budget).copied().unwrap_or(0);
        i64::from(budget.allowed) - i64::from(disrupted)
    }

    /// Whether a pod could be evicted, were it the only further victim.
    pub fn may_evict_alone(&mut self, running: &'v Running) -> bool {
        self.rank_if_taken(&[running]).is_some()
    }

    /// The rank of evicting `allocations`, and the gangs that they would break. `None` if the group
    /// may not take so much.
    pub fn rank_if_taken(&mut self, allocations: &[&'v Running]) -> Option<VictimRank> {
        let before = self.taken.len();
        if !self.take(allocations) {
            return None;
        }
        let reclaimed =
            self.taken[before..].iter().filter(|victim| victim.reclaim_reason.is_some());
        let lowest_share = reclaimed.map(|victim| self.share_ratios(victim.leaf())).min();
        let cost = total_cost(&self.taken[before..]);
        self.spare_from(before);
        Some(VictimRank::new(cost, lowest_share))
    }

    fn share_ratios(&self, leaf: LeafId) -> (ShareRatio, ShareRatio) {
        self.tree.victim_share_ratios(leaf, self.request.leaf)
    }

    /// Adds `allocations`, and the gangs that they would break, to the victims: all or none.
    pub fn take(&mut self, allocations: &[&'v Running]) -> bool {
        self.victims_for(allocations).is_some_and(|victims| self.take_victims(victims))
    }

    fn victims_for(&mut self, allocations: &[&'v Running]) -> Option<Vec<Victim<'v>>> {
        let mut victims: Vec<Victim<'v>> = Vec::new();
        for running in allocations {
            let mut cost = self.min_cost(running)?;
            let mut members = vec![*running];
            if let Some(key) = &running.allocation.meta.gang {
                let of_gang =
                    allocations.iter().filter(|other| other.meta.gang.as_ref() == Some(key));
                let lost = Members::of(of_gang.copied());
                let gang = &self.gangs[&**key];
                cost.stops_a_group = gang.is_stopped_by_losing(&lost);
                if cost.stops_a_group && gang.min_members > 1 {
                    if gang.has_non_preemptible {
                        return None;
                    }
                    if victims.iter().any(|victim| victim.gang() == Some(key)) {
                        continue;
                    }
                    let others = gang.members.iter().filter(|other| other.pod != running.pod);
                    members.extend(others.filter(|other| !self.taken_pods.contains(&other.pod)));
                }
            }
            victims.push(Victim {
                cost: cost.with_work(EvictionCost::of_work(&members, self.view.now)),
                charge: charge_of(members.iter().map(|member| &member.placement)),
                allocations: members,
                reclaim_reason: None,
            });
        }
        Some(victims)
    }

    pub fn take_victims(&mut self, mut victims: Vec<Victim<'v>>) -> bool {
        // Victims in the preemptor's queue go first, which adds to what it may reclaim. Then the
        // smallest go, for as long as their queues borrow.
        victims.sort_by_key(|victim| (victim.is_reclaimed(), victim.cost.size));
        let before = self.taken.len();
        for mut victim in victims {
            if victim.is_reclaimed() {
                victim.reclaim_reason = self.reclaim(&victim);
                if victim.reclaim_reason.is_none() {
                    self.spare_from(before);
                    return false;
                }
                self.count(&victim, 1);
            } else {
                self.deduct(&victim);
            }
            let breaks_budget = (victim.allocations.iter())
                .filter_map(|running| running.meta.attributes.disruption_budget.as_ref())
                .any(|budget| self.disruptions_left(budget) < 0);
            self.taken.push(victim);
            if breaks_budget {
                self.spare_from(before);
                return false;
            }
        }
        true
    }

    /// Counts a victim's pods as taken, or with a `sign` of -1 as spared.
    fn count(&mut self, victim: &Victim<'v>, sign: i8) {
        for running in &victim.allocations {
            let priority = self.priority_of(running);
            let taken_usage = self.taken_usage.entry((running.leaf, priority)).or_default();
            taken_usage.add_all(&running.placement.charge(), sign.into());
            if let Some(key) = &running.allocation.meta.gang {
                self.gang(key).taken.add(running, sign.into());
            }
            if let Some(budget) = &running.allocation.meta.attributes.disruption_budget {
                let pods = self.disrupted.entry(&budget.budget).or_default();
                *pods = pods.saturating_add_signed(sign.into());
            }
            if sign > 0 {
                self.taken_pods.insert(running.pod);
            } else {
                self.taken_pods.remove(&running.pod);
            }
        }
    }

    /// Takes a victim off its queue's usage, with no check that the group may evict it.
    fn deduct(&mut self, victim: &Victim<'v>) {
        self.tree.charge(victim.leaf(), &victim.charge, false, -1);
        self.count(victim, 1);
    }

    fn restore(&mut self, victim: &Victim<'v>) {
        self.tree.charge(victim.leaf(), &victim.charge, false, 1);
        self.count(victim, -1);
    }

    /// Spares and returns the victims from `position` on.
    pub fn spare_from(&mut self, position: usize) -> Vec<Victim<'v>> {
        let spared = self.taken.split_off(position);
        for victim in &spared {
            self.restore(victim);
        }
        spared
    }

    /// Has every queue judged afresh, since the victims taken have changed the queues' shares.
    pub fn invalidate_reclaimable(&mut self) {
        self.reclaimable.clear();
    }

    /// Merges the elastic members of each broken gang into one victim, and sorts the victims by cost.
    pub fn merge_and_sort(&mut self) {
        let mut position_of_gang: HashMap<&BindingKey, usize> = HashMap::default();
        for victim in std::mem::take(&mut self.taken) {
            let is_broken =
                |gang: &Gang| gang.min_members > 1 && gang.taken.total == gang.members.len();
            let broken = victim.gang().filter(|key| is_broken(&self.gangs[key]));
            match broken.map(|key| *position_of_gang.entry(key).or_insert(self.taken.len())) {
                Some(position) if position < self.taken.len() => {
                    let first = &mut self.taken[position];
                    // Whether a guarantee covers a charge depends on the resources in the charge, so
                    // taking two charges off the tree can differ from taking off their sum. Put both
                    // back and take off the sum, which is what a later undo puts back.
                    self.tree.charge(first.leaf(), &first.charge, false, 1);
                    self.tree.charge(victim.leaf(), &victim.charge, false, 1);
                    first.charge.add_all(&victim.charge, 1);
                    self.tree.charge(first.leaf(), &first.charge, false, -1);
                    first.cost = first.cost.plus(victim.cost);
                    first.allocations.extend(victim.allocations);
                }
                _ => self.taken.push(victim),
            }
        }
        self.taken.sort_by_key(|victim| victim.cost);
    }

    /// Spares one victim, if the other victims may still be taken and `is_enough` is true of them.
    pub fn spare_if(&mut self, position: usize, is_enough: impl FnOnce(&mut Self) -> bool) -> bool {
        let victim = self.taken.remove(position);
        self.restore(&victim);
        let may_spare = (victim.is_reclaimed() || self.may_still_reclaim()) && is_enough(self);
        if !may_spare {
            self.deduct(&victim);
            self.taken.insert(position, victim);
        }
        may_spare
    }

    fn may_still_reclaim(&mut self) -> bool {
        if !self.taken.iter().any(Victim::is_reclaimed) {
            return true;
        }
        let victims = self.spare_from(0);
        let may_reclaim = self.take_victims(victims.clone());
        self.spare_from(0);
        for victim in &victims {
            self.deduct(victim);
        }
        self.taken = victims;
        may_reclaim
    }

    /// The preemptor's ceilings once the victims are gone.
    pub fn ceilings(&mut self) -> Vec<Ceiling> {
        let leaf = self.request.leaf;
        self.tree.charge(leaf, &self.preemptor_charge, false, -1);
        let ceilings = self.request.ceilings(self.tree, false);
        self.tree.charge(leaf, &self.preemptor_charge, false, 1);
        ceilings
    }

    pub fn eviction_raises(&self, ceiling: &Ceiling, running: &Running) -> bool {
        self.tree.eviction_may_raise(ceiling, running.leaf)
            && running.placement.amount(&ceiling.resource) > 0
    }
}
