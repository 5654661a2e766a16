//! Starting a group now: in its own hold, in free room, or in room that is held for others.

use std::sync::Arc;

use berth_model::allocation::{Admission, AllocationMeta};
use berth_model::batch::PlannedGroup;
use berth_model::node::NodeId;
use berth_model::reservation::Reservation;
use berth_model::HashSet;
use berth_planner::Places;

use crate::allocator::asking::total_charge;
use crate::allocator::view::View;

use super::Decision;

impl Decision<'_> {
    pub(super) fn start(&mut self) -> Option<PlannedGroup> {
        let places =
            self.in_own_hold().or_else(|| self.view.planner.place(self.asking.request(self.quota)));
        match places {
            Some(places) => Some(self.started(places, Admission::Placed)),
            None => self.start_in_held_room(),
        }
    }

    fn started(&mut self, places: Places, entry: Admission) -> PlannedGroup {
        let members =
            places.into_iter().map(|(at, place)| (self.asking.group.members[at].clone(), place));
        let planned = PlannedGroup {
            members: members.collect(),
            terms: AllocationMeta { entry, ..self.asking.terms() },
            ..self.planned()
        };
        self.view.start(&planned);
        planned
    }

    /// A lone pod that merely waited is left to the policy, which may know better cards.
    fn in_own_hold(&mut self) -> Option<Places> {
        let group = self.asking.group;
        let hold = self.own.as_ref().filter(|hold| hold.is_preemption || group.need > 1)?;
        let is_for_these =
            hold.members.iter().map(|(uid, _)| *uid).eq(group.members.iter().map(|own| own.uid));
        let places: Places = hold.placements().cloned().enumerate().collect();
        let shapes = || group.members.iter().map(|member| &*member.shape).zip(hold.placements());
        if !is_for_these
            || self
                .asking
                .company
                .clone()
                .is_some_and(|own| !self.view.planner.suits(own, shapes()))
            || !self.plugins_allow(hold)
            || self.quota.exceeded(&total_charge(&places)).is_some()
        {
            return None;
        }
        let planner = &mut self.view.planner;
        for (booked, placement) in &places {
            if !planner.node(placement.node).is_some_and(|node| node.book.admits(placement)) {
                places[..*booked].iter().for_each(|(_, placement)| planner.release(placement));
                return None;
            }
            planner.book(placement);
        }
        Some(places)
    }

    /// The held nodes on which a member would fit, were they not held.
    pub(super) fn held_nodes_with_room(&self) -> Vec<NodeId> {
        let nodes = self.view.holds.nodes().filter_map(|id| self.view.planner.node(id));
        let mut shapes = self.asking.shapes().to_vec();
        shapes.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let with_room = nodes.filter(|node| {
            let book = self.view.true_book(node);
            shapes.iter().any(|shape| {
                shape.might_fit_in(book) && shape.constraints.judge(&node.spec).is_ok()
            })
        });
        with_room.map(|node| node.id).collect()
    }

    pub(super) fn overrides(&mut self, hold: &Reservation, node: NodeId) -> bool {
        let View { planner, tree, .. } = &mut *self.view;
        planner.node(node).is_some_and(|node| self.asking.overrides(tree, hold, &node.book))
    }

    /// As backfill, or else ahead of the groups that it outranks.
    fn start_in_held_room(&mut self) -> Option<PlannedGroup> {
        let (nodes, now) = (self.held_nodes_with_room(), self.view.now);
        let holds = nodes
            .iter()
            .flat_map(|node| self.view.holds.on(*node).iter().map(|hold| (*node, hold.clone())));
        let holds: Vec<(NodeId, Arc<Reservation>)> = holds.collect();
        // One that could not be evicted for overrunning is not taken at its word.
        let may_backfill = !self.asking.preemption.non_preemptible;
        self.wait_for.backfill_until = holds
            .iter()
            .filter_map(|(_, hold)| hold.starts)
            .filter(|at| may_backfill && *at > now)
            .max();
        let ends = self.asking.duration().filter(|_| may_backfill).map(|duration| now + duration);
        let ends_before =
            |hold: &Reservation| ends.zip(hold.starts).is_some_and(|(ends, starts)| ends <= starts);
        let overridden =
            holds.iter().filter(|(node, hold)| !ends_before(hold) && self.overrides(hold, *node));
        let overridden: HashSet<_> = overridden.map(|(_, hold)| hold.id()).collect();
        let (can_backfill, can_override) =
            (holds.iter().any(|(_, hold)| ends_before(hold)), !overridden.is_empty());

        let ways = [(can_backfill, Admission::Backfill), (can_override, Admission::Override)];
        let planned = ways.into_iter().filter(|(is_open, _)| *is_open).find_map(|(_, entry)| {
            let ignored = |hold: &Reservation| {
                ends_before(hold) || (entry == Admission::Override && overridden.contains(&hold.id()))
            };
            nodes.iter().for_each(|node| self.view.show_room(*node, ignored));
            let places = self.view.planner.place(self.asking.request(self.quota))?;
            Some(self.started(places, entry))
        });
        if can_backfill || can_override {
            nodes.iter().for_each(|node| self.view.show_unheld_room(*node));
        }
        planned
    }
}
