//! Saying why a group must wait.

use berth_model::{Cause, NodeId, Reason, counted, format_span, names};
use berth_planner::{Excess, Places};

use crate::core::reserve::place_of;

use super::Decision;

impl Decision<'_> {
    pub(super) fn over_ceiling(&self, (resource, asked): Excess) -> Option<Reason> {
        let ceiling = self.ceilings.iter().find(|ceiling| ceiling.resource == resource)?;
        let who = match self.asking.group.need {
            1 => "this pod".to_owned(),
            need => format!("this gang of {need}"),
        };
        Some(self.view.tree.explain(self.asking.seat, ceiling, &who, asked))
    }

    pub(super) fn explain(&mut self, limit_may_matter: bool) -> Option<Reason> {
        let shape = self.plain_shape();
        let known = shape.as_ref().and_then(|shape| self.view.lessons.reasons.get(shape)).cloned();
        let mut reason = known.or_else(|| self.explain_by_true_books(limit_may_matter))?;
        self.view.lessons.reasons.extend(shape.map(|shape| (shape, reason.clone())));
        if self.could_evict {
            reason.message += "; evicting what it may would not make enough room";
        }
        Some(reason)
    }

    fn explain_by_true_books(&mut self, limit_may_matter: bool) -> Option<Reason> {
        let (held, request): (Vec<NodeId>, _) =
            (self.view.holds.nodes().collect(), self.asking.request(self.quota));
        let might_fit = !self.held_nodes_with_room().is_empty();
        held.iter().for_each(|node| self.view.show_room(*node, |_| true));
        let reason = match might_fit.then(|| self.view.planner.try_out(request)).flatten() {
            Some(places) => Some(self.held_for_others(&places)),
            None => {
                match limit_may_matter.then(|| self.view.planner.excess_in_place(request)).flatten()
                {
                    Some(excess) => self.over_ceiling(excess),
                    None => Some(self.view.planner.explain(request)),
                }
            }
        };
        held.iter().for_each(|node| self.view.show_unheld_room(*node));
        reason
    }

    fn held_for_others(&self, places: &Places) -> Reason {
        let mut holds = places.iter().flat_map(|(_, at)| self.view.holds.on(at.node));
        let Some(hold) = holds.next() else {
            return Reason::new(Cause::RoomHeld, "its room is held for others");
        };
        let backfill = match hold
            .starts
            .filter(|starts| *starts > self.view.now && !self.asking.tenure.is_fixed)
        {
            Some(starts) => format!(
                "; a pod whose {} is under {} may use it",
                names::DURATION,
                format_span(((starts - self.view.now) / 1000) as f64)
            ),
            None => String::new(),
        };
        let (place, pods) = (place_of(self.view, hold), counted(hold.members.len(), "pod"));
        let message = format!(
            "it fits only in room on {place} that is held for {pods} of queue \"{}\"{backfill}",
            hold.queue
        );
        Reason::new(Cause::RoomHeld, message)
    }
}
