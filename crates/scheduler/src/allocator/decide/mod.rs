//! What becomes of one group: it starts, it evicts, room is held for it, or it is told why not.

mod make_room;
mod reasons;
mod start;

use std::sync::Arc;

use berth_fairness::Ceiling;
use berth_model::batch::{Group, PlannedGroup, GroupResult, WaitFor};
use berth_model::reason::{Cause, Reason};
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::strategy::Strategy;
use berth_model::usage::QueueUsage;
use berth_model::names;
use berth_planner::{Request, ShutOut};

use super::asking::{Asking, quota_under};
use super::cost::Waited;
use super::view::View;

type Decided = (GroupResult, Option<PlannedGroup>);

pub fn decide(view: &mut View, group: &Group) -> Decided {
    // Its own hold is lifted, and put back only if it is still wanted.
    let own = group.members.iter().find_map(|member| Some(view.holds.of(member.uid)?.id()));
    let own = own.and_then(|id| view.end_hold(id));
    let Some(asking) = Asking::new(view, group) else {
        own.into_iter().for_each(|hold| view.add_hold(hold));
        return (GroupResult::Retry, None);
    };
    let ceilings = asking.ceilings(&view.tree, true);
    let (quota, wait_for) = (quota_under(&ceilings), WaitFor::default());
    Decision {
        view,
        asking: &asking,
        own,
        ceilings,
        quota: &quota,
        wait_for,
        could_evict: false,
        spares_costly_work: None,
    }
    .make()
}

/// The shell asks a pod's plugins before it offers the pod, or says why it could not.
fn plugin_trouble(shape: &Shape) -> Option<Reason> {
    let plugin = shape.plugins.keys().next().filter(|_| shape.constraints.barred.is_none())?;
    shape.blocker.clone().or_else(|| {
        let message = format!(
            "it asks for resource plugin {plugin} ({}{plugin}), which is not loaded: a simulation runs 0 plugins",
            names::PLUGIN_PREFIX
        );
        Some(Reason::new(Cause::PluginUnavailable, message))
    })
}

struct Decision<'a> {
    view: &'a mut View,
    asking: &'a Asking<'a>,
    own: Option<Arc<Reservation>>,
    ceilings: Vec<Ceiling>,
    quota: &'a QueueUsage,
    wait_for: WaitFor,
    could_evict: bool,
    /// Set if some victims were passed over, since so short a wait is not worth their work.
    spares_costly_work: Option<Waited>,
}

impl Decision<'_> {
    fn make(mut self) -> Decided {
        if let Some(reason) = self.asking.shapes().iter().find_map(|shape| plugin_trouble(shape)) {
            // Room is not kept idle for a pod that could not use it.
            return match self.own {
                Some(_) => (GroupResult::Done, Some(self.planned())),
                None => self.refuse(Some(reason)),
            };
        }
        if self.asking.strategy.is_some() {
            self.view.effort += 8 * self.view.planner.nodes().len();
        }
        if self.asking.company.is_some() {
            let (nodes, kinds) =
                (self.view.planner.nodes().len(), self.view.claims.neighbourhood.kinds());
            self.view.effort += 40 * (nodes + self.asking.group.need) + kinds;
        }
        if self.gang_is_leaving() {
            self.wait_for.room = true;
            return self.refuse(None);
        }
        if let Some(planned) = self.start() {
            let uids = planned.members.iter().map(|(member, _)| member.uid).collect();
            return (GroupResult::Placed(uids), Some(planned));
        }
        let request = self.asking.request(self.quota);
        let excess = self.view.planner.certain_excess(request);
        let limit_may_matter = !self.ceilings.is_empty() && request.charge_varies();
        self.wait_for.room = excess.is_none() || request.charge_varies();
        self.wait_for.quota = excess.is_some() || limit_may_matter;
        self.wait_for.neighbours = request.company.is_some();
        let shut_out =
            request.company.and_then(|company| self.view.planner.shuts_out(request, company));
        self.wait_for.room &= shut_out.is_none();

        if self.own.as_ref().is_some_and(|hold| hold.is_preemption && self.is_still_good(hold)) {
            let overrun = self.first_overrun();
            if let Some(planned) =
                overrun.filter(|at| *at <= self.view.now).and_then(|_| self.evict())
            {
                return (GroupResult::Done, Some(planned));
            }
            let time = overrun.filter(|at| *at > self.view.now);
            let neighbours = self.wait_for.neighbours;
            self.wait_for =
                WaitFor { room: true, quota: true, neighbours, time, ..WaitFor::default() };
            return self.refuse(None);
        }
        // Victims and held room are chosen with no regard to a strategy.
        let can_make_room = !self.asking.strategy.is_some_and(Strategy::is_binding)
            && shut_out != Some(ShutOut::NeighbourMissing);
        if can_make_room && self.could_ever_fit() {
            if let Some(planned) = self.evict() {
                return (GroupResult::Done, Some(planned));
            }
            if let Some(planned) = excess.is_none().then(|| self.reserve()).flatten() {
                return (GroupResult::Done, Some(planned));
            }
        }
        if self.own.as_ref().is_some_and(|hold| excess.is_some() || !self.is_still_good(hold)) {
            return (GroupResult::Done, Some(self.planned()));
        }
        let reason = match excess {
            Some(excess) => self.over_ceiling(excess),
            None if self.asking.group.explain => self.explain(limit_may_matter),
            None => None,
        };
        self.refuse(reason)
    }

    fn refuse(self, reason: Option<Reason>) -> Decided {
        self.own.into_iter().for_each(|hold| self.view.add_hold(hold));
        (GroupResult::Refused { wait_for: self.wait_for, reason }, None)
    }

    /// It ends the group's own hold.
    fn planned(&self) -> PlannedGroup {
        PlannedGroup {
            queue: self.asking.group.queue.clone(),
            terms: self.asking.terms(),
            ended_reservations: self.own.iter().map(|hold| hold.id()).collect(),
            ..PlannedGroup::default()
        }
    }

    /// The sender has not heard yet that the gang was evicted, and offers too few of it.
    fn gang_is_leaving(&self) -> bool {
        let group = self.asking.group;
        let Some(binding) = group.gang.as_ref().and_then(|key| self.view.bindings.get(key)) else {
            return false;
        };
        let mut claims = self.view.claims.of_gang(&binding.key).peekable();
        group.need < binding.spec.min_member as usize
            && claims.peek().is_some()
            && claims.all(|claim| claim.leaves.is_some())
    }

    fn is_still_good(&self, hold: &Reservation) -> bool {
        self.view.is_sound(hold)
            && self.plugins_allow(hold)
            && self.view.will_suit(self.asking, hold)
            && self.asking.has_quota_for(&self.view.tree, hold.placements())
    }

    fn plugins_allow(&self, hold: &Reservation) -> bool {
        self.asking.group.members.iter().zip(hold.placements()).all(|(member, placement)| {
            let node = self.view.planner.node(placement.node);
            let barred = member.shape.constraints.barred.as_ref().zip(node);
            barred.is_none_or(|(barred, node)| !barred.contains(&node.spec.name))
        })
    }

    /// Set for a lone pod whose lot depends on nothing but its shape and its queue's level.
    fn plain_shape(&self) -> Option<Arc<Shape>> {
        let [member] = &self.asking.group.members[..] else { return None };
        let is_plain = self.own.is_none()
            && self.asking.group.gang.is_none()
            && self.asking.company.is_none()
            && !self.wait_for.quota;
        is_plain.then(|| member.shape.clone())
    }

    fn could_ever_fit(&mut self) -> bool {
        let shape = match &self.asking.group.members[..] {
            [member] if self.asking.locality().is_none() => Some(member.shape.clone()),
            _ => None,
        };
        if let Some(known) = shape.as_ref().and_then(|shape| self.view.ever_fits.get(shape)) {
            return *known;
        }
        let unlimited = QueueUsage::default();
        let alone = Request { company: None, ..self.asking.request(&unlimited) };
        let fits = self.view.empty_cluster().try_out(alone).is_some();
        self.view.ever_fits.extend(shape.map(|shape| (shape, fits)));
        fits
    }
}
