//! Reserves capacity for a group that can neither start nor evict.

use berth_model::batch::{MayReserve, PlannedGroup, ReservationNeed};
use berth_model::reservation::Reservation;

use super::Decision;
use crate::allocator::reserve::{StartEstimate, earliest_fit, is_within_reservation_percent};

impl Decision<'_> {
    /// Makes a reservation, or moves the group's reservation to capacity that will be free sooner.
    pub(super) fn reserve(&mut self) -> Option<PlannedGroup> {
        let request = self.request;
        let existing = self.reservation.clone().filter(|reservation| !reservation.is_preemption);
        if existing.is_none() && !self.admit_new_reservation() {
            return None;
        }
        self.view.refresh_estimates();
        let current = existing
            .as_ref()
            .filter(|reservation| self.is_still_valid(reservation))
            .map(|reservation| (reservation, StartEstimate::of(self.view, reservation)));
        let reserved_nodes =
            self.view.reservations.nodes().chain(self.view.advance.hidden_nodes()).collect();
        let to_beat = current.map(|(_, start)| start);
        let found = earliest_fit(self.view, request, self.quota, &reserved_nodes, to_beat)
            .map(|fit| fit.into_reservation(self.view, request))
            .filter(|reservation| self.view.will_satisfy_inter_pod(request, reservation))
            .map(|mut reservation| {
                // A replacement inherits the existing reservation's `created_at`, so estimate its
                // start with that time. Otherwise a replacement could look better on every pass.
                if let Some(existing) = &existing {
                    reservation.created_at = existing.created_at;
                }
                let start = StartEstimate::of(self.view, &reservation);
                (reservation, start)
            });
        let reservation = match (current, found) {
            (Some((current, start)), found)
                if found
                    .as_ref()
                    .is_none_or(|(_, other)| !other.is_well_before(start, self.view.now)) =>
            {
                if start.is_about(current.starts_at, self.view.now) {
                    return None;
                }
                Reservation { starts_at: start.time(), ..Reservation::clone(current) }
            }
            (_, Some((found, start))) => Reservation { starts_at: start.time(), ..found },
            (_, None) => {
                self.wait_for.reservation = ReservationNeed::Contended;
                return None;
            }
        };
        let planned = self.empty_plan();
        Some(self.with_reservation(planned, reservation))
    }

    /// Whether a group with no reservation may have one now. Notes in `wait_for` that one is wanted.
    fn admit_new_reservation(&mut self) -> bool {
        let may_reserve = self.request.group.may_reserve;
        if may_reserve == MayReserve::Always {
            return true;
        }
        if self.view.options.reservation_percent == 0.0 {
            return false;
        }
        self.wait_for.reservation = ReservationNeed::Wanted;
        if may_reserve == MayReserve::No {
            return false;
        }
        self.view.reservations_are_full |=
            !is_within_reservation_percent(self.view, &self.request.min_charge());
        !self.view.reservations_are_full
    }
}
