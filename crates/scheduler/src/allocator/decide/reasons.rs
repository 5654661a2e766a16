//! Saying why a group must wait.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_model::constraints::Platform;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::time::format_span;
use berth_model::names;
use berth_planner::{Excess, Places};

use crate::allocator::cost::gpu_hours_at_risk;
use crate::allocator::reserve::place_of;

use super::Decision;

const HOLDERS_NAMED: usize = 3;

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
        if matches!(reason.cause, Cause::InsufficientGpu | Cause::GangDoesNotFit) {
            reason.message += &self.holders();
        }
        if let Some(loss) = self.loss_in_the_way() {
            reason.cause = Cause::EvictionTooCostly;
            reason.message += &format!(
                "; evicting for its queue's fair share would lose {loss}, which its wait is not worth yet"
            );
        } else if self.asking.is_often_evicted() {
            reason.message += &format!(
                "; it has been evicted {} times, so it spares other pods that are evicted again and again",
                self.asking.evictions
            );
        } else if self.could_evict {
            reason.message += "; evicting what it may would not make enough room";
        }
        Some(reason)
    }

    /// Only for Kubernetes, whose users may see nothing of Berth but this message.
    fn holders(&mut self) -> String {
        let constraints = &self.asking.group.members[0].shape.constraints;
        if constraints.platform != Platform::Kubernetes {
            return String::new();
        }
        if let Some(known) = self.view.lessons.holders.get(constraints) {
            return known.clone();
        }
        let mut held: BTreeMap<&str, i128> = BTreeMap::new();
        for node in
            self.view.planner.nodes().iter().filter(|node| constraints.judge(&node.spec).is_ok())
        {
            for claim in
                self.view.claims.on(node.id).iter().filter(|claim| claim.placement.gpu_micros > 0)
            {
                *held.entry(&claim.queue).or_default() += claim.placement.gpu_micros;
            }
        }
        let mut queues = Vec::from_iter(held);
        queues.sort_by_key(|(_, gpus)| Reverse(*gpus));
        let named = queues.iter().take(HOLDERS_NAMED).map(|(queue, _)| format!("\"{queue}\""));
        let named = Vec::from_iter(named).join(", ");
        let text = match queues.len() {
            0 => String::new(),
            1 => format!("; the GPUs in use are held by queue {named}"),
            _ => format!("; most of the GPUs in use are held by queues {named}"),
        };
        self.view.effort += self.view.planner.nodes().len();
        self.view.lessons.holders.insert(constraints.clone(), text.clone());
        text
    }

    /// The work that it would evict, if it had waited long enough.
    fn loss_in_the_way(&mut self) -> Option<String> {
        let waited = self.spares_costly_work?;
        let key = self.plain_shape().map(|shape| (shape, self.asking.seat));
        if let Some(known) = key.as_ref().and_then(|key| self.view.lessons.losses.get(key)) {
            return known.clone();
        }
        let found = self.search_victims(waited.past_its_deadline()).found;
        let loss = found.map(|(evictions, _)| {
            let victims =
                evictions.iter().filter_map(|eviction| self.view.claims.get(eviction.pod));
            let hours: f64 = victims.map(|claim| gpu_hours_at_risk(claim, self.view.now)).sum();
            let pods = counted(evictions.len(), "pod");
            match hours.round() as usize {
                0 => format!("the work of {pods}"),
                hours => format!("the work of {pods}, about {}", counted(hours, "GPU-hour")),
            }
        });
        self.view.lessons.losses.extend(key.map(|key| (key, loss.clone())));
        loss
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
            .filter(|starts| *starts > self.view.now && !self.asking.preemption.non_preemptible)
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
