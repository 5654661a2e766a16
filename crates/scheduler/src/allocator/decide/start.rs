//! Starts a group now: in its reservation, in free capacity, or in capacity reserved for others.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashSet;
use berth_model::allocation::{Admission, AllocationMeta};
use berth_model::batch::PlannedGroup;
use berth_model::durations::JobClass;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::reservation::{Reservation, ReservationId};
use berth_planner::Placements;

use super::Decision;
use crate::allocator::request::total_charge;

/// "Very likely" is as for this share of like pods.
const LIKELY_PERCENT: usize = 80;

impl Decision<'_> {
    pub(super) fn start(&mut self) -> Option<PlannedGroup> {
        match self.place_in_reservation().or_else(|| self.place()) {
            Some(placements) => Some(self.start_on(placements, Admission::Placed)),
            None => self.start_in_reserved_capacity(),
        }
    }

    fn place(&mut self) -> Option<Placements> {
        self.view.planner.place(self.request.for_planner(self.quota))
    }

    fn start_on(&mut self, placements: Placements, admission: Admission) -> PlannedGroup {
        let moves = self.reservation.as_ref().map_or(0, |reservation| reservation.meta.moves);
        self.start_as(placements, AllocationMeta { admission, moves, ..self.request.meta() })
    }

    /// The planner must have allocated `placements`.
    pub(super) fn start_as(
        &mut self,
        placements: Placements,
        meta: AllocationMeta,
    ) -> PlannedGroup {
        let members = placements
            .into_iter()
            .map(|(index, placement)| (self.request.group.members[index].clone(), placement));
        let planned = PlannedGroup { members: members.collect(), meta, ..self.empty_plan() };
        self.view.start(&planned);
        planned
    }

    /// A lone pod that evicted nobody is left to the policy, which may know better cards.
    fn place_in_reservation(&mut self) -> Option<Placements> {
        let group = self.request.group;
        let reservation = self.reservation.as_ref()?;
        if !reservation.is_preemption && group.min_members <= 1 {
            return None;
        }
        let offered = group.members.iter().map(|member| member.uid);
        let has_same_members =
            reservation.is_move() || reservation.members.iter().map(|(uid, _)| *uid).eq(offered);
        let placements: Placements = reservation.placements().cloned().enumerate().collect();
        let members =
            group.members.iter().map(|member| &*member.shape).zip(reservation.placements());
        let is_usable = has_same_members
            && self.view.planner.keeps_shared_claims_whole(members.clone())
            && (self.request.inter_pod.clone())
                .is_none_or(|inter_pod| self.view.planner.satisfies_inter_pod(inter_pod, members))
            && self.plugins_allow(reservation)
            && self.quota.exceeded(&total_charge(&placements)).is_none();
        if !is_usable {
            return None;
        }
        let planner = &mut self.view.planner;
        for (index, placement) in &placements {
            if !planner.node(placement.node).is_some_and(|node| node.usage.admits(placement)) {
                for (_, allocated) in &placements[..*index] {
                    planner.release(allocated);
                }
                return None;
            }
            planner.allocate(placement);
        }
        Some(placements)
    }

    /// The reserved nodes on which some member would fit, but for the reservations.
    pub(super) fn reserved_nodes_that_fit(&self) -> Vec<NodeId> {
        let nodes = self.view.reservations.nodes().filter_map(|id| self.view.planner.node(id));
        let mut shapes = self.request.shapes().to_vec();
        shapes.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let with_capacity = nodes.filter(|node| {
            let usage = self.view.actual_usage(node);
            shapes.iter().any(|shape| {
                shape.might_fit_in(usage) && shape.constraints.check(&node.spec).is_ok()
            })
        });
        with_capacity.map(|node| node.id).collect()
    }

    /// The time within which the group will very likely end, by the pods that were like it.
    fn likely_duration(&self) -> Option<Duration> {
        let request = self.request;
        let members = request.group.min_members as i128;
        let class = JobClass {
            queue: request.group.queue.clone(),
            gpu_micros: request.min_charge().get(names::GPU) / members,
            stated_seconds: request.duration().map(|duration| duration.as_secs()),
            submitter: request.shapes()[0].attributes.submitter.clone(),
        };
        self.view.history.remaining(&class, Duration::ZERO, LIKELY_PERCENT)
    }

    /// The reservations before whose start the group will very likely have ended. Nothing ends it if
    /// it has not, so the room of a preemption is not lent on an estimate.
    fn likely_in_time_for(
        &mut self,
        reservations: &[(NodeId, Arc<Reservation>)],
    ) -> HashSet<ReservationId> {
        if reservations.is_empty() || self.request.preemption.non_preemptible {
            return HashSet::default();
        }
        let Some(duration) = self.likely_duration() else {
            return HashSet::default();
        };
        self.view.refresh_estimates();
        let view = &*self.view;
        let in_time = reservations.iter().filter(|(_, it)| {
            !it.is_preemption
                && view.awaited_pods_end(it).is_some_and(|end| view.now + duration <= end)
        });
        in_time.map(|(_, reservation)| reservation.id()).collect()
    }

    /// Starts the group as backfill, or else ahead of the groups that it outranks.
    fn start_in_reserved_capacity(&mut self) -> Option<PlannedGroup> {
        let nodes = self.reserved_nodes_that_fit();
        let now = self.view.now;
        let mut reservations: Vec<(NodeId, Arc<Reservation>)> = Vec::new();
        for &node in &nodes {
            let on_node = self.view.reservations.on(node).iter();
            reservations.extend(on_node.map(|reservation| (node, reservation.clone())));
        }
        // A pod that could not be evicted for overrunning is not trusted to keep to its duration.
        let may_backfill = !self.request.preemption.non_preemptible;
        self.wait_for.backfill_until = reservations
            .iter()
            .filter_map(|(_, reservation)| reservation.starts_at)
            .filter(|starts_at| may_backfill && *starts_at > now)
            .max();
        let ends_at =
            self.request.duration().filter(|_| may_backfill).map(|duration| now + duration);
        let likely_in_time = self.likely_in_time_for(&reservations);
        let ends_before = |reservation: &Reservation| {
            ends_at
                .zip(reservation.starts_at)
                .is_some_and(|(ends_at, starts_at)| ends_at <= starts_at)
                || likely_in_time.contains(&reservation.id())
        };
        let mut can_backfill = false;
        let mut overridden = HashSet::default();
        for (node, reservation) in &reservations {
            if ends_before(reservation) {
                can_backfill = true;
            } else if self.overrides(reservation, *node) {
                overridden.insert(reservation.id());
            }
        }
        let can_override = !overridden.is_empty();
        if !can_backfill && !can_override {
            return None;
        }

        let mut start_as = |admission| {
            let is_ignored = |reservation: &Reservation| {
                ends_before(reservation)
                    || (admission == Admission::Override && overridden.contains(&reservation.id()))
            };
            for node in &nodes {
                self.view.hide_reserved_except(*node, is_ignored);
            }
            let placements = self.place()?;
            Some(self.start_on(placements, admission))
        };
        let mut planned = if can_backfill { start_as(Admission::Backfill) } else { None };
        if planned.is_none() && can_override {
            planned = start_as(Admission::Override);
        }
        for node in nodes {
            self.view.hide_reserved(node);
        }
        planned
    }
}
