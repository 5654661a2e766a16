//! Estimates when running pods will end. An estimate only chooses among options, and ends no pod.

use std::time::Duration;

use berth_model::durations::MEDIAN;

use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;

use super::View;
use crate::allocator::allocations::Running;

/// An estimate stands for the pod's age divided by this, and at least for `REFRESH_MIN`.
const REFRESH_DIVISOR: u32 = 4;
const REFRESH_MIN: Duration = Duration::from_secs(120);

impl View {
    /// Brings the running pods' estimates up to date. Call it before a search that reads them.
    pub fn refresh_estimates(&mut self) {
        if self.history.is_empty() || self.now < self.estimated_at + REFRESH_MIN / 2 {
            return;
        }
        self.estimated_at = self.now;
        let now = self.now;
        self.allocations.update_estimates(now, |running: &mut Running| {
            let age = now.since(running.started_at);
            let estimated =
                self.history.remaining(&running.class(), age, MEDIAN).map(|left| now + left);
            let declared =
                running.allocation.frees_at().filter(|at| *at >= now || estimated.is_none());
            running.frees_at = declared.into_iter().chain(estimated).min();
            let until = now + (age / REFRESH_DIVISOR).max(REFRESH_MIN);
            running.estimate_until = estimated.map_or(until, |end| end.min(until));
        });
    }

    /// When the pods that a reservation was made to wait for will have ended. Pods that were let in
    /// since do not count, or each one that outlasts its estimate would let in more.
    pub fn awaited_pods_end(&self, reservation: &Reservation) -> Option<Timestamp> {
        let awaited = reservation.awaited_pods.iter().filter_map(|pod| self.allocations.get(*pod));
        awaited.filter_map(|running| running.frees_at).max()
    }
}
