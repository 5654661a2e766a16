//! Decides a group that runs in an advance reservation, and keeps unfit borrowers out of one.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_model::advance::{AdvanceReservation, LEAD_TIME, NOTICE};
use berth_model::allocation::{AllocationMeta, Eviction, EvictionCause};
use berth_model::batch::{GroupResult, PlannedGroup, WaitFor};
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::reservation::Reservation;
use berth_model::strategy::Strategy;
use berth_model::time::{Timestamp, format_moment};
use berth_planner::Placements;

use super::{Decided, Decision};
use crate::allocator::request::{quota_under, total_charge};
use crate::allocator::reservations::nodes_of;
use crate::allocator::reserve::describe_nodes;
use crate::allocator::room_search::{RoomFit, fit_in_room};

/// Shortly before the start, a waiting group looks this often at who has borrowed its room.
const LOOK_EVERY: Duration = Duration::from_secs(5);

impl Decision<'_> {
    pub(super) fn make_in_advance_reservation(mut self, name: &str) -> Decided {
        let now = self.view.now;
        let reservation = match self.usable_reservation(name) {
            Ok(reservation) => reservation,
            Err(message) => {
                return self.wait_without_hold(Reason::new(Cause::ReservationUnavailable, message));
            }
        };
        if self.request.strategy.is_some_and(Strategy::is_hard) {
            let message = format!(
                "its strategy counts free room, so it cannot be kept in reservation \"{name}\"; use pod anti-affinity or a topology"
            );
            return self.wait_without_hold(Reason::new(Cause::ReservationUnavailable, message));
        }
        let start = reservation.start;
        let not_started = || {
            let message = format!("reservation \"{name}\" starts at {}", format_moment(start));
            Reason::new(Cause::ReservationNotStarted, message)
        };
        if now + LEAD_TIME < start {
            self.wait_for.time = Some(start - LEAD_TIME);
            return self.wait_without_hold(not_started());
        }

        let time = (now < start).then(|| start.min(now + LOOK_EVERY));
        self.wait_for = WaitFor {
            capacity: true,
            quota: true,
            other_pods: self.request.inter_pod.is_some(),
            time,
            ..WaitFor::default()
        };
        let Some(RoomFit { placements, victims }) =
            fit_in_room(self.view, self.request, &reservation)
        else {
            let reason =
                if now < start { not_started() } else { self.reservation_full(&reservation) };
            return self.wait_without_hold(reason);
        };
        if let Some(reason) = self.over_limit(&placements) {
            return self.wait_without_hold(reason);
        }
        let message =
            format!("it had borrowed room of reservation \"{name}\", which is now needed");
        let evict = |victim| self.view.eviction_of(victim, EvictionCause::Reserved, &message);
        let evictions: Vec<Eviction> =
            victims.iter().map(|victim| evict(&victim.allocation)).collect();
        let longest_grace =
            evictions.iter().map(|eviction| eviction.grace).max().unwrap_or_default();
        if now + longest_grace + NOTICE < start && self.reservation.is_none() {
            return self.unschedulable(Some(not_started()));
        }

        let meta =
            AllocationMeta { advance_reservation: Some(reservation.name), ..self.request.meta() };
        if now >= start && evictions.is_empty() && self.fit_now(&placements) {
            let planned = self.start_in_room(placements, meta);
            return (GroupResult::Placed(planned.member_uids()), Some(planned));
        }
        let hold = self.request.reservation_of(placements.clone(), now);
        if evictions.is_empty()
            && self
                .reservation
                .as_ref()
                .is_some_and(|old| old.is_preemption && old.members == hold.members)
        {
            return self.unschedulable(None);
        }
        let member_attributes = self.request.member_attributes(&placements);
        let hold = Reservation { meta, member_attributes, ..hold };
        (GroupResult::Done, Some(self.clear_room(hold, evictions, start)))
    }

    fn usable_reservation(&self, name: &str) -> Result<AdvanceReservation, String> {
        let refusal = |problem: &str| format!("reservation \"{name}\" {problem}");
        let reservation = self.view.advance.named(name).ok_or_else(|| refusal("does not exist"))?;
        let owner = reservation.queue.as_deref().ok_or_else(|| refusal("is for maintenance"))?;
        let queue = &*self.request.group.queue;
        let parent = |queue: &&str| self.view.queues.get(*queue)?.spec.parent.as_deref();
        if !std::iter::successors(Some(queue), parent).any(|queue| queue == owner) {
            let label = names::QUEUE_LABEL;
            return Err(refusal(&format!(
                "is for queue \"{owner}\", and the pod's {label} is \"{queue}\""
            )));
        }
        if self.view.now >= reservation.end() {
            return Err(refusal(&format!("ended at {}", format_moment(reservation.end()))));
        }
        Ok(reservation.clone())
    }

    fn reservation_full(&self, reservation: &AdvanceReservation) -> Reason {
        let each = reservation
            .resources
            .to_quantities()
            .into_iter()
            .map(|(name, amount)| format!("{amount} {name}"));
        let mut rooms = self.view.advance.with_rooms();
        let missing = rooms
            .find(|(other, _)| other.name == reservation.name)
            .map_or(0, |(_, room)| room.missing);
        let shortfall = if missing > 0 {
            format!(", and no node can keep {missing} of those")
        } else {
            String::new()
        };
        let message = format!(
            "it does not fit in what is left of reservation \"{}\", which has {} of {}, each with a like part of its node's other resources{shortfall}",
            reservation.name,
            counted(reservation.count, "member"),
            Vec::from_iter(each).join(" and "),
        );
        Reason::new(Cause::ReservationFull, message)
    }

    /// Only hard limits bind here: a reservation goes before other queues' guarantees.
    fn over_limit(&self, placements: &Placements) -> Option<Reason> {
        let limits = self.view.tree.limits(self.request.leaf, true);
        let charge = total_charge(placements);
        let (resource, requested) = quota_under(&limits).exceeded(&charge)?;
        let limit = limits.iter().find(|limit| limit.resource == resource)?;
        Some(self.view.tree.explain(self.request.leaf, limit, "it", requested))
    }

    /// Whether the pods that were in the way have gone.
    fn fit_now(&self, placements: &Placements) -> bool {
        let planner = &self.view.planner;
        let nodes: BTreeSet<_> = placements.iter().map(|(_, placement)| placement.node).collect();
        let has_capacity = nodes.into_iter().filter_map(|id| planner.node(id)).all(|node| {
            let mut usage = self.view.actual_usage(node).clone();
            placements.iter().filter(|(_, it)| it.node == node.id).all(|(_, placement)| {
                let fits = usage.admits(placement);
                usage.add(placement);
                fits
            })
        });
        let members = placements.iter().map(|(member, it)| (self.request.shapes()[*member], it));
        has_capacity
            && (self.request.inter_pod.clone())
                .is_none_or(|state| planner.satisfies_inter_pod(state, members))
    }

    fn start_in_room(&mut self, placements: Placements, meta: AllocationMeta) -> PlannedGroup {
        let nodes = placements.iter().map(|(_, placement)| placement.node).collect();
        for (_, placement) in &placements {
            self.view.planner.allocate(placement);
        }
        let mut planned = self.start_as(placements, meta);
        self.end_displaced_holds(&nodes, &mut planned);
        planned
    }

    fn clear_room(
        &mut self,
        hold: Reservation,
        evictions: Vec<Eviction>,
        start: Timestamp,
    ) -> PlannedGroup {
        for eviction in &evictions {
            self.view.evict(eviction);
        }
        let nodes = nodes_of(&hold);
        let leaving = nodes.iter().flat_map(|node| self.view.allocations.on(*node));
        let starts_at = leaving.filter_map(|running| running.grace_ends_at).chain([start]).max();
        let note =
            format!("its reserved room on {} is being cleared", describe_nodes(self.view, &hold));
        let hold = Reservation { is_preemption: true, starts_at, note, ..hold };
        let planned = PlannedGroup { evictions, ..self.empty_plan() };
        let mut planned = self.with_reservation(planned, hold);
        self.end_displaced_holds(&nodes, &mut planned);
        planned
    }

    /// Borrowers that have yet to start lose their place too.
    fn end_displaced_holds(&mut self, nodes: &BTreeSet<NodeId>, planned: &mut PlannedGroup) {
        for node in nodes {
            for other in self.view.reservations.on(*node).to_vec() {
                if other.meta.advance_reservation.is_none() && !self.view.still_fits(&other) {
                    self.view.end_reservation(other.id());
                    planned.ended_reservations.push(other.id());
                }
            }
        }
    }

    /// The reason of a group that would fit but for the rooms that are hidden from it.
    pub(super) fn kept_out_of_rooms(&mut self) -> Option<Reason> {
        self.view.advance.hidden_nodes().next()?;
        self.view.show_rooms();
        let placements = self.view.planner.dry_run(self.request.for_planner(self.quota));
        self.view.hide_rooms();
        let nodes = placements?.into_iter().map(|(_, placement)| placement.node).collect();
        let reservation = self.view.advance_reservations_on(&nodes).next()?;
        let message = format!(
            "it fits only in room of reservation \"{}\", from {} to {}, which is lent only to pods that can be evicted in time",
            reservation.name,
            format_moment(reservation.start),
            format_moment(reservation.end()),
        );
        Some(Reason::new(Cause::RoomHeld, message))
    }
}
