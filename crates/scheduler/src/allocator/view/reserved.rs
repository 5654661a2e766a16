//! Hides reserved capacity from the planner.
//!
//! A pod that starts on a reserved node must fit there now, and also beside the reservation's group
//! once that group starts.

use std::borrow::Cow;
use std::sync::Arc;

use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::usage::NodeUsage;

use super::View;
use crate::allocator::reservations::{is_awaited, nodes_of};

impl View {
    /// Replaces any reservation with the same id.
    pub fn add_reservation(&mut self, reservation: Arc<Reservation>) {
        self.end_reservation(reservation.id());
        self.charge_reservation(&reservation, 1);
        if reservation.is_move() {
            self.recent_moves.insert(reservation.first_pod(), reservation.created_at);
        }
        let nodes = nodes_of(&reservation);
        self.reservations.insert(reservation);
        for node in nodes {
            self.hide_reserved(node);
        }
    }

    pub fn end_reservation(&mut self, id: ReservationId) -> Option<Arc<Reservation>> {
        let reservation = self.reservations.remove(id)?;
        self.charge_reservation(&reservation, -1);
        for node in nodes_of(&reservation) {
            self.hide_reserved(node);
        }
        Some(reservation)
    }

    /// Shows the planner a node's free capacity, less what the reservations there need.
    pub fn hide_reserved(&mut self, node: NodeId) {
        self.hide_reserved_except(node, |_| false);
    }

    /// Like [`Self::hide_reserved`], but the capacity of the ignored reservations shows as free.
    pub fn hide_reserved_except(&mut self, id: NodeId, is_ignored: impl Fn(&Reservation) -> bool) {
        let on_node = self.reservations.on(id);
        if on_node.is_empty() && !self.advance.is_hidden_on(id) {
            if let Some(usage) = self.actual_usages.remove(&id) {
                self.planner.set_usage(id, usage);
            }
            return;
        }
        let Some(node) = self.planner.node(id) else { return };
        let mut usage = self.actual_usages.entry(id).or_insert_with(|| node.usage.clone()).clone();
        let hidden: Vec<&Reservation> = on_node
            .iter()
            .map(Arc::as_ref)
            .filter(|reservation| !is_ignored(reservation))
            .collect();
        if !hidden.is_empty() {
            usage.narrow_to(&self.usage_once_started(node, &hidden));
        }
        // A preemptor or a moved pod starts before the pods have ended that the others wait for.
        let first: Vec<&Reservation> =
            hidden.iter().copied().filter(|it| it.is_preemption).collect();
        if !first.is_empty() && first.len() < hidden.len() {
            usage.narrow_to(&self.usage_once_started(node, &first));
        }
        if let Some(with_room) = self.usage_with_hidden_room(node) {
            usage.narrow_to(&with_room);
        }
        self.planner.set_usage(id, usage);
    }

    /// A node's usage once the groups of `reservations` have started.
    fn usage_once_started(&self, node: &NodeState, reservations: &[&Reservation]) -> NodeUsage {
        let mut usage = self.actual_usage(node).clone();
        for running in self.allocations.on(node.id) {
            let ends_before = |reservation: &&Reservation| {
                is_awaited(running, reservation)
                    || running.ends_at.zip(reservation.starts_at).is_some_and(
                        |(ends_at, starts_at)| self.now < ends_at && ends_at <= starts_at,
                    )
            };
            if running.is_terminating || reservations.iter().any(ends_before) {
                usage.remove(&running.placement);
            }
        }
        for placement in reservations.iter().flat_map(|reservation| reservation.placements()) {
            if placement.node == node.id {
                usage.add(placement);
            }
        }
        usage
    }

    /// Whether `reservation` still fits on its nodes, beside the other reservations there.
    pub fn still_fits(&self, reservation: &Reservation) -> bool {
        let is_unchanged = |id, generation| {
            self.planner.node(id).is_some_and(|node| node.usage.generation == generation)
        };
        let fits_on = |node: &NodeState| {
            let on_node = self.reservations.on(node.id).iter().map(Arc::as_ref);
            let together: Vec<&Reservation> = on_node
                .filter(|other| other.id() != reservation.id())
                .chain([reservation])
                .collect();
            let usage = self.usage_once_started(node, &together);
            let has_claims = reservation.placements().any(|it| !it.claims.is_empty());
            !(usage.is_overbooked() || (has_claims && usage.has_overbooked_device()))
        };
        reservation.placements().all(|placement| is_unchanged(placement.node, placement.generation))
            && nodes_of(reservation).into_iter().filter_map(|id| self.planner.node(id)).all(fits_on)
    }

    /// A node's usage once its terminating pods have gone, and their preemptors have started.
    pub fn usage_after_evictions<'a>(&'a self, node: &'a NodeState) -> Cow<'a, NodeUsage> {
        let mut usage = Cow::Borrowed(self.actual_usage(node));
        for running in self.allocations.on(node.id).iter().filter(|running| running.is_terminating)
        {
            usage.to_mut().remove(&running.placement);
        }
        let on_node = self.reservations.on(node.id).iter();
        for reservation in on_node.filter(|reservation| reservation.is_preemption) {
            for placement in reservation.placements().filter(|placement| placement.node == node.id)
            {
                usage.to_mut().add(placement);
            }
        }
        usage
    }
}
