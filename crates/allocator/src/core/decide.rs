//! What becomes of one group: it starts, it evicts, room is held for it, or it is told why not.

use std::sync::Arc;

use berth_fairness::Ceiling;
use berth_model::{
    Cause, Entry, Group, HashSet, Hold, HoldOutlook, MayHold, NodeId, PlannedGroup, QueueBook,
    Reason, Shape, Terms, Verdict, WaitFor, counted, format_span, names,
};
use berth_planner::{Excess, Places};

use super::asking::{Asking, quota_under, total_charge};
use super::held_room::{nodes_of, overruns_at};
use super::lessons::Failure;
use super::preempt::{Outcome, preempt};
use super::reserve::{Wait, is_within_bound, place_of, soonest};
use super::view::View;

type Decided = (Verdict, Option<PlannedGroup>);

pub fn decide(view: &mut View, group: &Group) -> Decided {
    // Its own hold is lifted, and put back only if it is still wanted.
    let own = group.members.iter().find_map(|member| Some(view.holds.of(member.uid)?.id()));
    let own = own.and_then(|id| view.end_hold(id));
    let Some(asking) = Asking::new(view, group) else {
        own.into_iter().for_each(|hold| view.add_hold(hold));
        return (Verdict::Retry, None);
    };
    let ceilings = view.tree.ceilings(asking.seat, asking.tenure.is_fixed, true);
    let (quota, wait_for) = (quota_under(&ceilings), WaitFor::default());
    Decision { view, asking: &asking, own, ceilings, quota: &quota, wait_for, could_evict: false }
        .make()
}

struct Decision<'a> {
    view: &'a mut View,
    asking: &'a Asking<'a>,
    own: Option<Arc<Hold>>,
    ceilings: Vec<Ceiling>,
    quota: &'a QueueBook,
    wait_for: WaitFor,
    could_evict: bool,
}

impl Decision<'_> {
    fn make(mut self) -> Decided {
        if self.gang_is_leaving() {
            self.wait_for.room = true;
            return self.refuse(None);
        }
        if let Some(planned) = self.start() {
            let uids = planned.members.iter().map(|(member, _)| member.uid).collect();
            return (Verdict::Placed(uids), Some(planned));
        }
        let request = self.asking.request(self.quota);
        let excess = self.view.planner.certain_excess(request);
        let limit_may_matter = !self.ceilings.is_empty() && request.charge_varies();
        self.wait_for.room = excess.is_none() || request.charge_varies();
        self.wait_for.quota = excess.is_some() || limit_may_matter;

        if self.own.as_ref().is_some_and(|hold| hold.is_preemption && self.is_still_good(hold)) {
            (self.wait_for.room, self.wait_for.quota) = (true, true);
            return self.refuse(None);
        }
        if self.could_ever_fit() {
            if let Some(planned) = self.evict() {
                return (Verdict::Done, Some(planned));
            }
            if let Some(planned) = excess.is_none().then(|| self.reserve()).flatten() {
                return (Verdict::Done, Some(planned));
            }
        }
        if self.own.as_ref().is_some_and(|hold| excess.is_some() || !self.is_still_good(hold)) {
            return (Verdict::Done, Some(self.planned()));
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
        (Verdict::Refused { wait_for: self.wait_for, reason }, None)
    }

    /// It ends the group's own hold.
    fn planned(&self) -> PlannedGroup {
        PlannedGroup {
            queue: self.asking.group.queue.clone(),
            terms: self.asking.terms(),
            ended_holds: self.own.iter().map(|hold| hold.id()).collect(),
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

    fn is_still_good(&self, hold: &Hold) -> bool {
        let ceilings =
            self.view.tree.ceilings(self.asking.seat, self.asking.tenure.is_fixed, false);
        let places: Places = hold.placements().cloned().enumerate().collect();
        self.view.is_sound(hold)
            && quota_under(&ceilings).exceeded(&total_charge(&places)).is_none()
    }

    /// Set for a lone pod whose lot depends on nothing but its shape and its queue's level.
    fn plain_shape(&self) -> Option<Arc<Shape>> {
        let [member] = &self.asking.group.members[..] else { return None };
        let is_plain =
            self.own.is_none() && self.asking.group.gang.is_none() && !self.wait_for.quota;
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
        let fits =
            self.view.empty_cluster().try_out(self.asking.request(&QueueBook::default())).is_some();
        self.view.ever_fits.extend(shape.map(|shape| (shape, fits)));
        fits
    }

    fn start(&mut self) -> Option<PlannedGroup> {
        let places =
            self.in_own_hold().or_else(|| self.view.planner.place(self.asking.request(self.quota)));
        match places {
            Some(places) => Some(self.started(places, Entry::Placed)),
            None => self.start_in_held_room(),
        }
    }

    fn started(&mut self, places: Places, entry: Entry) -> PlannedGroup {
        let members =
            places.into_iter().map(|(at, place)| (self.asking.group.members[at].clone(), place));
        let planned = PlannedGroup {
            members: members.collect(),
            terms: Terms { entry, ..self.asking.terms() },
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
        if !is_for_these || self.quota.exceeded(&total_charge(&places)).is_some() {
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
    fn held_nodes_with_room(&self) -> Vec<NodeId> {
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

    fn overrides(&mut self, hold: &Hold, node: NodeId) -> bool {
        let View { planner, tree, .. } = &mut *self.view;
        planner.node(node).is_some_and(|node| self.asking.overrides(tree, hold, &node.book))
    }

    /// As backfill, or else ahead of the groups that it could evict if they started.
    fn start_in_held_room(&mut self) -> Option<PlannedGroup> {
        let (nodes, now) = (self.held_nodes_with_room(), self.view.now);
        let holds = nodes
            .iter()
            .flat_map(|node| self.view.holds.on(*node).iter().map(|hold| (*node, hold.clone())));
        let holds: Vec<(NodeId, Arc<Hold>)> = holds.collect();
        self.wait_for.backfill_until =
            holds.iter().filter_map(|(_, hold)| hold.starts).filter(|at| *at > now).max();
        let ends = self.asking.duration().map(|duration| now + duration);
        let ends_before =
            |hold: &Hold| ends.zip(hold.starts).is_some_and(|(ends, starts)| ends <= starts);
        let overridden =
            holds.iter().filter(|(node, hold)| !ends_before(hold) && self.overrides(hold, *node));
        let overridden: HashSet<_> = overridden.map(|(_, hold)| hold.id()).collect();
        let (can_backfill, can_override) =
            (holds.iter().any(|(_, hold)| ends_before(hold)), !overridden.is_empty());

        let ways = [(can_backfill, Entry::Backfill), (can_override, Entry::Override)];
        let planned = ways.into_iter().filter(|(is_open, _)| *is_open).find_map(|(_, entry)| {
            let ignored = |hold: &Hold| {
                ends_before(hold) || (entry == Entry::Override && overridden.contains(&hold.id()))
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

    /// When the first backfill in its own held room may be evicted.
    fn first_overrun(&self) -> Option<u64> {
        let hold = self.own.as_ref()?;
        let claims = nodes_of(hold).into_iter().flat_map(|node| self.view.claims.on(node));
        claims
            .filter(|claim| claim.leaves.is_none())
            .filter_map(|claim| overruns_at(claim, hold))
            .min()
    }

    fn evict(&mut self) -> Option<PlannedGroup> {
        let (asking, view) = (self.asking, &*self.view);
        let lowest = view.claims.lowest_priority(asking.seat);
        let cap = view.tree.max_priority(asking.seat).unwrap_or(i32::MAX);
        self.wait_for.victims = !asking.tenure.never_preempts;
        self.wait_for.outranks_some =
            lowest.is_some_and(|low| low.min(cap) < asking.group.priority);
        let might_reclaim = || view.tree.might_reclaim(asking.seat, &asking.least_charge());
        let overrun = self.first_overrun();
        self.wait_for.time = overrun.filter(|at| *at > view.now);
        let has_hope = overrun.is_some_and(|at| at <= view.now)
            || (self.wait_for.victims && (self.wait_for.outranks_some || might_reclaim()));
        if !has_hope {
            return None;
        }

        let is_usual = !self.wait_for.outranks_some && asking.group.may_hold != MayHold::Always;
        let lesson = self.plain_shape().filter(|_| is_usual).and_then(|shape| {
            let (siblings, wealth) =
                view.tree.among_siblings(asking.seat, &asking.least_charge())?;
            Some(((shape, siblings), wealth))
        });
        if let Some((key, wealth)) = &lesson
            && let Some(failure) =
                view.lessons.failures.get(key).filter(|known| known.wealth <= *wealth)
        {
            (self.could_evict, self.wait_for.time) =
                (failure.had_candidates, failure.unprotected_at);
            return None;
        }

        let reserved =
            view.holds.all().filter(|hold| !hold.is_preemption).cloned().collect::<Vec<_>>();
        let mut barred = HashSet::default();
        for hold in &reserved {
            if !self.overrides(hold, hold.members[0].1.node) {
                barred.extend(nodes_of(hold));
            }
        }
        let mut tree = std::mem::take(&mut self.view.tree);
        let outcome = preempt((self.view, &mut tree), asking, self.own.as_deref(), &barred);
        self.view.tree = tree;
        self.view.effort += outcome.effort;
        self.could_evict = outcome.had_candidates;
        self.wait_for.time = self.wait_for.time.into_iter().chain(outcome.unprotected_at).min();
        if let Some((key, wealth)) = lesson.filter(|_| outcome.found.is_none()) {
            let Outcome { had_candidates, unprotected_at, .. } = outcome;
            self.view
                .lessons
                .failures
                .insert(key, Failure { wealth, had_candidates, unprotected_at });
        }
        let (evictions, places) = outcome.found?;

        let mut planned = PlannedGroup { evictions, ..self.planned() };
        let hold = asking.hold_on(places, self.view.now);
        let nodes = nodes_of(&hold);
        for other in reserved.iter().filter(|other| !nodes_of(other).is_disjoint(&nodes)) {
            planned.ended_holds.extend(self.view.end_hold(other.id()).map(|other| other.id()));
        }
        planned.evictions.iter().for_each(|eviction| self.view.evict(eviction));
        let victims =
            planned.evictions.iter().filter_map(|eviction| self.view.claims.get(eviction.pod));
        let leaving = victims.chain(nodes.iter().flat_map(|node| self.view.claims.on(*node)));
        let starts = leaving.filter_map(|claim| claim.leaves).max();
        let evicted = match planned.evictions.len() {
            0 => "pods that were evicted".to_owned(),
            count => format!("{} that it evicted", counted(count, "pod")),
        };
        let note = format!(
            "room is held for it on {}, until the grace period of the {evicted} ends",
            place_of(self.view, &hold)
        );
        Some(self.holding(Hold { is_preemption: true, starts, note, ..hold }, planned))
    }

    fn holding(&mut self, hold: Hold, planned: PlannedGroup) -> PlannedGroup {
        let hold = Arc::new(hold);
        self.view.add_hold(hold.clone());
        PlannedGroup { hold: Some(hold), ..planned }
    }

    /// Makes a hold, or moves its own to room that frees sooner.
    fn reserve(&mut self) -> Option<PlannedGroup> {
        let (asking, may_hold) = (self.asking, self.asking.group.may_hold);
        let own = self.own.clone().filter(|hold| !hold.is_preemption);
        if own.is_none() && may_hold != MayHold::Always {
            if self.view.options.hold_percent == 0.0 {
                return None;
            }
            self.wait_for.hold = HoldOutlook::Wanted;
            if may_hold == MayHold::No {
                return None;
            }
            self.view.holds_are_full |= !is_within_bound(self.view, &asking.least_charge());
            if self.view.holds_are_full {
                return None;
            }
        }
        let standing = own.as_ref().filter(|hold| self.is_still_good(hold));
        let standing = standing.map(|hold| (hold, Wait::left_for(self.view, hold)));
        let found = soonest(self.view, asking, self.quota, false, standing.map(|(_, wait)| wait));
        let hold = match (standing, found) {
            (Some((hold, wait)), found)
                if found.as_ref().is_none_or(|found| wait <= found.wait) =>
            {
                let starts = wait.end();
                (starts != hold.starts).then(|| Hold { starts, ..Hold::clone(hold) })?
            }
            (_, Some(found)) => {
                let hold = found.into_hold(self.view, asking);
                Hold { made: own.map_or(hold.made, |own| own.made), ..hold }
            }
            (_, None) => {
                self.wait_for.hold = HoldOutlook::Crowded;
                return None;
            }
        };
        let planned = self.planned();
        Some(self.holding(hold, planned))
    }

    fn over_ceiling(&self, (resource, asked): Excess) -> Option<Reason> {
        let ceiling = self.ceilings.iter().find(|ceiling| ceiling.resource == resource)?;
        let who = match self.asking.group.need {
            1 => "this pod".to_owned(),
            need => format!("this gang of {need}"),
        };
        Some(self.view.tree.explain(self.asking.seat, ceiling, &who, asked))
    }

    fn explain(&mut self, limit_may_matter: bool) -> Option<Reason> {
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
        let backfill = match hold.starts.filter(|starts| *starts > self.view.now) {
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
