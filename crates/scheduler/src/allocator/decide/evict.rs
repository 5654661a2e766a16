//! Evicts for a group that cannot start now, and reserves the victims' capacity for that group.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_model::HashSet;
use berth_model::allocation::EvictionCause;
use berth_model::batch::{MayReserve, PlannedGroup};
use berth_model::reason::counted;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;

use super::Decision;
use crate::allocator::failure_cache::FailedSearch;
use crate::allocator::lost_work::FairShareWait;
use crate::allocator::preempt::{Preemption, SearchResult, find_preemption};
use crate::allocator::reservations::{nodes_of, overruns_at};
use crate::allocator::reserve::describe_nodes;

/// On a large cluster some pod becomes worth evicting every few seconds, and each search reads every
/// pod. So the passing of time alone repeats a search only after the wait so far divided by this.
const RETRY_DIVISOR: u32 = 8;
const RETRY_PAST_DEADLINE: Duration = Duration::from_secs(3600);

impl Decision<'_> {
    /// When the first backfill pod in the group's reservation may be evicted.
    pub(super) fn first_overrun(&self) -> Option<Timestamp> {
        let reservation = self.reservation.as_ref()?;
        nodes_of(reservation)
            .into_iter()
            .flat_map(|node| self.view.allocations.on(node))
            .filter(|running| !running.is_terminating)
            .filter_map(|running| overruns_at(running, reservation))
            .min()
    }

    pub(super) fn find_victims(&mut self) -> Option<Preemption> {
        let request = self.request;
        let view = &*self.view;
        let lowest = view.allocations.lowest_priority(request.leaf);
        let cap = view.tree.max_priority(request.leaf).unwrap_or(i32::MAX);
        let has_lower_priority_pods =
            lowest.is_some_and(|lowest| lowest.min(cap) < request.group.priority);
        let overrun = self.first_overrun();
        self.wait_for.victims = !request.preemption.never_preempts;
        self.wait_for.has_lower_priority_pods = has_lower_priority_pods;
        self.wait_for.time = overrun.filter(|at| *at > view.now);
        let might_reclaim = || view.tree.might_reclaim(request.leaf, &request.min_charge());
        let might_find_victims = overrun.is_some_and(|at| at <= view.now)
            || (self.wait_for.victims
                && (has_lower_priority_pods
                    || view.allocations.any_gives_way()
                    || might_reclaim()));
        if !might_find_victims {
            return None;
        }

        let queued_at = request.group.queued_at.unwrap_or(view.now).min(view.now);
        let wait = FairShareWait::new(&view.allocations, request.leaf, queued_at, view.now);
        let is_cacheable = !has_lower_priority_pods
            && !request.is_often_evicted()
            && request.group.may_reserve != MayReserve::Always;
        let cache_entry = self.cache_key().filter(|_| is_cacheable).and_then(|fit_key| {
            let (siblings, share_ratio) =
                view.tree.sibling_share_ratio(request.leaf, &request.min_charge())?;
            Some(((fit_key, siblings), share_ratio))
        });
        if let Some((key, share_ratio)) = &cache_entry
            && let Some(&failure) = view.failures.searches.get(key)
            && failure.share_ratio <= *share_ratio
            && failure.wait.is_at_least(wait)
        {
            self.apply_failure(failure, wait);
            return None;
        }

        let result = self.search_victims(wait);
        if result.preemption.is_some() {
            return result.preemption;
        }
        let (key, share_ratio) = cache_entry.unzip();
        let failure = FailedSearch {
            share_ratio: share_ratio.unwrap_or_default(),
            wait,
            had_candidates: result.had_candidates,
            unprotected_at: result.unprotected_at,
            worthwhile_at: result.worthwhile_at,
        };
        self.apply_failure(failure, wait);
        if let Some(key) = key {
            self.view.failures.searches.insert(key, failure);
        }
        None
    }

    pub(super) fn plan_preemption(
        &mut self,
        Preemption { evictions, placements }: Preemption,
    ) -> PlannedGroup {
        let mut planned = PlannedGroup { evictions, ..self.empty_plan() };
        let member_attributes = self.request.member_attributes(&placements);
        let reservation = self.request.reservation_of(placements, self.view.now);
        let nodes = nodes_of(&reservation);
        let overridden: BTreeSet<ReservationId> = nodes
            .iter()
            .flat_map(|node| self.view.reservations.on(*node))
            .filter(|other| !other.is_preemption)
            .map(|other| other.id())
            .collect();
        for id in overridden {
            self.view.end_reservation(id);
            planned.ended_reservations.push(id);
        }
        for eviction in &planned.evictions {
            self.view.evict(eviction);
        }
        let allocations = &self.view.allocations;
        let victims = planned.evictions.iter().filter_map(|eviction| allocations.get(eviction.pod));
        let on_nodes = nodes.iter().flat_map(|node| allocations.on(*node));
        let starts_at = victims.chain(on_nodes).filter_map(|running| running.grace_ends_at).max();
        let evicted = match planned.evictions.len() {
            0 => "pods that were evicted".to_owned(),
            count if planned.evictions[0].cause == EvictionCause::Moved => {
                format!("{} that it moved", counted(count, "pod"))
            }
            count => format!("{} that it evicted", counted(count, "pod")),
        };
        let note = format!(
            "room is held for it on {}, until the grace period of the {evicted} ends",
            describe_nodes(self.view, &reservation)
        );
        let reservation =
            Reservation { is_preemption: true, member_attributes, starts_at, note, ..reservation };
        self.with_reservation(planned, reservation)
    }

    /// Finds victims, but evicts nobody.
    pub(super) fn search_victims(&mut self, wait: FairShareWait) -> SearchResult {
        self.view.refresh_estimates();
        let mut excluded_nodes: HashSet<_> = self.view.advance.hidden_nodes().collect();
        let others: Vec<Arc<Reservation>> =
            self.view.reservations.all().filter(|other| !other.is_preemption).cloned().collect();
        for other in others {
            if !self.overrides(&other, other.members[0].1.node) {
                excluded_nodes.extend(nodes_of(&other));
            }
        }
        let mut tree = std::mem::take(&mut self.view.tree);
        let reservation = self.reservation.as_deref();
        let result =
            find_preemption(self.view, &mut tree, self.request, reservation, &excluded_nodes, wait);
        self.view.tree = tree;
        self.view.effort += result.effort;
        result
    }

    fn apply_failure(&mut self, failure: FailedSearch, wait: FairShareWait) {
        self.had_candidates = failure.had_candidates;
        self.too_short_wait = failure.worthwhile_at.map(|_| wait);
        let now = self.view.now;
        let latest = if wait.deadline > now { wait.deadline } else { now + RETRY_PAST_DEADLINE };
        let next_search = (now + now.since(wait.queued_at) / RETRY_DIVISOR).min(latest);
        let retry_at = failure.worthwhile_at.map(|time| time.max(next_search));
        self.wait_for.time =
            [self.wait_for.time, failure.unprotected_at, retry_at].into_iter().flatten().min();
    }
}
