//! For a group that cannot start now: evicting for it, or holding room for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::batch::{ReservationNeed, MayReserve, PlannedGroup};
use berth_model::pod::PodUid;
use berth_model::reason::counted;
use berth_model::reservation::Reservation;
use berth_model::HashSet;

use crate::allocator::cost::Waited;
use crate::allocator::held_room::{nodes_of, overruns_at};
use crate::allocator::lessons::Failure;
use crate::allocator::preempt::{Outcome, preempt};
use crate::allocator::reserve::{Wait, is_within_bound, place_of, soonest};

use super::Decision;

/// On a large cluster some pod becomes worth evicting every few seconds, and each search reads them
/// all. So the passing of time alone repeats a search only after this part of the wait so far.
const SEARCH_AGAIN_PARTS: u64 = 8;

impl Decision<'_> {
    /// When the first backfill in its own held room may be evicted.
    pub(super) fn first_overrun(&self) -> Option<u64> {
        let hold = self.own.as_ref()?;
        let claims = nodes_of(hold).into_iter().flat_map(|node| self.view.claims.on(node));
        claims
            .filter(|claim| claim.leaves.is_none())
            .filter_map(|claim| overruns_at(claim, hold))
            .min()
    }

    pub(super) fn evict(&mut self) -> Option<PlannedGroup> {
        let (asking, view) = (self.asking, &*self.view);
        let lowest = view.claims.lowest_priority(asking.seat);
        let cap = view.tree.max_priority(asking.seat).unwrap_or(i32::MAX);
        self.wait_for.victims = !asking.preemption.never_preempts;
        self.wait_for.has_lower_priority_pods =
            lowest.is_some_and(|low| low.min(cap) < asking.group.priority);
        let might_reclaim = || view.tree.might_reclaim(asking.seat, &asking.least_charge());
        let overrun = self.first_overrun();
        self.wait_for.time = overrun.filter(|at| *at > view.now);
        let has_hope = overrun.is_some_and(|at| at <= view.now)
            || (self.wait_for.victims && (self.wait_for.has_lower_priority_pods || might_reclaim()));
        if !has_hope {
            return None;
        }

        let since = asking.group.since.unwrap_or(view.now).min(view.now);
        let waited = Waited::new(&view.claims, asking.seat, since, view.now);
        let is_usual = !self.wait_for.has_lower_priority_pods
            && !asking.is_often_evicted()
            && asking.group.may_reserve != MayReserve::Always;
        let lesson = self.plain_shape().filter(|_| is_usual).and_then(|shape| {
            let (siblings, wealth) =
                view.tree.among_siblings(asking.seat, &asking.least_charge())?;
            Some(((shape, siblings), wealth))
        });
        if let Some((key, wealth)) = &lesson
            && let Some(failure) = view
                .lessons
                .failures
                .get(key)
                .filter(|known| known.wealth <= *wealth && known.waited.is_at_least(waited))
        {
            self.take_failure(*failure, waited);
            return None;
        }

        let outcome = self.search_victims(waited);
        let Some((evictions, places)) = outcome.found else {
            let failure = Failure {
                wealth: lesson.as_ref().map(|(_, wealth)| *wealth).unwrap_or_default(),
                waited,
                had_candidates: outcome.had_candidates,
                unprotected_at: outcome.unprotected_at,
                worthwhile_at: outcome.worthwhile_at,
            };
            self.take_failure(failure, waited);
            if let Some((key, _)) = lesson {
                self.view.lessons.failures.insert(key, failure);
            }
            return None;
        };

        let mut planned = PlannedGroup { evictions, ..self.planned() };
        let member_attributes = asking.presences_in(&places);
        let hold = asking.hold_on(places, self.view.now);
        let nodes = nodes_of(&hold);
        let holds_there = nodes.iter().flat_map(|node| self.view.holds.on(*node));
        let overridden: BTreeSet<PodUid> =
            holds_there.filter(|other| !other.is_preemption).map(|other| other.id()).collect();
        for id in overridden {
            self.view.end_hold(id);
            planned.ended_reservations.push(id);
        }
        planned.evictions.iter().for_each(|eviction| self.view.evict(eviction));
        let victims =
            planned.evictions.iter().filter_map(|eviction| self.view.claims.get(eviction.pod));
        let leaving = victims.chain(nodes.iter().flat_map(|node| self.view.claims.on(*node)));
        let starts = leaving.filter_map(|claim| claim.leaves).max();
        let evicted = match planned.evictions.len() {
            0 => "pods that were evicted".to_owned(),
            count => format!("{} that it evicted", counted(count, "pod")),
        };
        let note = format!(
            "room is held for it on {}, until the grace period of the {evicted} ends",
            place_of(self.view, &hold)
        );
        Some(self.holding(Reservation { is_preemption: true, member_attributes, starts, note, ..hold }, planned))
    }

    /// It evicts nobody.
    pub(super) fn search_victims(&mut self, waited: Waited) -> Outcome {
        let mut barred = HashSet::default();
        let reservations: Vec<Arc<Reservation>> =
            self.view.holds.all().filter(|hold| !hold.is_preemption).cloned().collect();
        for hold in reservations {
            if !self.overrides(&hold, hold.members[0].1.node) {
                barred.extend(nodes_of(&hold));
            }
        }
        let mut tree = std::mem::take(&mut self.view.tree);
        let outcome =
            preempt((self.view, &mut tree), self.asking, self.own.as_deref(), &barred, waited);
        self.view.tree = tree;
        self.view.effort += outcome.effort;
        outcome
    }

    fn take_failure(&mut self, failure: Failure, waited: Waited) {
        self.could_evict = failure.had_candidates;
        self.spares_costly_work = failure.worthwhile_at.map(|_| waited);
        let now = self.view.now;
        let next_search = (now + (now - waited.since) / SEARCH_AGAIN_PARTS).min(waited.deadline);
        let again = failure.worthwhile_at.map(|time| time.max(next_search));
        self.wait_for.time =
            [self.wait_for.time, failure.unprotected_at, again].into_iter().flatten().min();
    }

    fn holding(&mut self, hold: Reservation, planned: PlannedGroup) -> PlannedGroup {
        let hold = Arc::new(hold);
        self.view.add_hold(hold.clone());
        PlannedGroup { hold: Some(hold), ..planned }
    }

    /// Makes a hold, or moves its own to room that frees sooner.
    pub(super) fn reserve(&mut self) -> Option<PlannedGroup> {
        let (asking, may_reserve) = (self.asking, self.asking.group.may_reserve);
        let own = self.own.clone().filter(|hold| !hold.is_preemption);
        if own.is_none() && may_reserve != MayReserve::Always {
            if self.view.options.hold_percent == 0.0 {
                return None;
            }
            self.wait_for.hold = ReservationNeed::Wanted;
            if may_reserve == MayReserve::No {
                return None;
            }
            self.view.holds_are_full |= !is_within_bound(self.view, &asking.least_charge());
            if self.view.holds_are_full {
                return None;
            }
        }
        let standing = own.as_ref().filter(|hold| self.is_still_good(hold));
        let standing = standing.map(|hold| (hold, Wait::left_for(self.view, hold)));
        let found = soonest(self.view, asking, self.quota, false, standing.map(|(_, wait)| wait));
        // Judged as it would be once it stood, or it could seem better for ever.
        let found = found.map(|found| found.into_hold(self.view, asking));
        let found = found.filter(|hold| self.view.will_suit(asking, hold)).map(|hold| {
            let hold = Reservation { made: own.as_ref().map_or(hold.made, |own| own.made), ..hold };
            let wait = Wait::left_for(self.view, &hold);
            (hold, wait)
        });
        let hold = match (standing, found) {
            (Some((hold, wait)), found)
                if found.as_ref().is_none_or(|(_, other)| wait <= *other) =>
            {
                (wait.end() != hold.starts)
                    .then(|| Reservation { starts: wait.end(), ..Reservation::clone(hold) })?
            }
            (_, Some((hold, wait))) => Reservation { starts: wait.end(), ..hold },
            (_, None) => {
                self.wait_for.hold = ReservationNeed::Crowded;
                return None;
            }
        };
        let planned = self.planned();
        Some(self.holding(hold, planned))
    }
}
