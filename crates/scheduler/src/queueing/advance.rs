//! The times at which advance reservations change what can start.

use berth_model::advance::AdvanceReservation;
use berth_model::time::Timestamp;

#[derive(Default)]
pub struct Windows {
    reservations: Vec<AdvanceReservation>,
    /// When room is next needed or released.
    next_change: Option<Timestamp>,
}

impl Windows {
    pub fn next_change(&self) -> Option<Timestamp> {
        self.next_change
    }

    /// Returns whether any reservation has changed, begun or ended.
    pub fn advance(&mut self, changed: Option<Vec<AdvanceReservation>>, now: Timestamp) -> bool {
        let is_due = self.next_change.is_some_and(|at| at <= now);
        let changed = changed.filter(|all| *all != self.reservations);
        if !is_due && changed.is_none() {
            return false;
        }
        if let Some(all) = changed {
            self.reservations = all;
        }
        let times = self.reservations.iter().flat_map(|it| [it.needed_from(), it.end()]);
        self.next_change = times.filter(|at| *at > now).min();
        true
    }

    pub fn has_maintenance_at(&self, now: Timestamp) -> bool {
        self.reservations.iter().any(|it| it.is_maintenance() && it.is_needed_at(now))
    }
}
