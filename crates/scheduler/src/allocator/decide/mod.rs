//! What becomes of one group: it starts, evicts, gets a reservation, or is unschedulable.

mod advance;
mod evict;
mod moves;
mod reasons;
mod reserve;
mod start;

use std::cell::OnceCell;
use std::sync::Arc;

use berth_fairness::Ceiling;
use berth_model::allocation::EvictionCause;
use berth_model::batch::{Group, GroupResult, PlannedGroup, WaitFor};
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason};
use berth_model::reservation::Reservation;
use berth_model::shape::{FitKey, Shape};
use berth_model::strategy::Strategy;
use berth_model::usage::QueueUsage;
use berth_planner::{InterPodBlocker, Request};

use super::lost_work::FairShareWait;
use super::request::{GroupRequest, quota_under};
use super::view::View;

/// A group's result, and what must be committed for the result to be true.
type Decided = (GroupResult, Option<PlannedGroup>);

pub fn decide(view: &mut View, group: &Group) -> Decided {
    let shapes = || group.members.iter().map(|member| &member.shape);
    if shapes().any(|shape| shape.constraints.advance_reservation.is_some()) {
        view.assign_rooms();
    } else if shapes().any(|shape| view.must_avoid_rooms(shape)) {
        view.hide_rooms();
    }
    let decided = decide_in_view(view, group);
    view.show_rooms();
    decided
}

fn decide_in_view(view: &mut View, group: &Group) -> Decided {
    // The group's reservation is lifted, and put back only if the group still needs it.
    let of_member = group.members.iter().find_map(|member| view.reservations.of(member.uid));
    let id = of_member
        .or_else(|| view.reservations.inherited_by(group))
        .map(|reservation| reservation.id());
    let reservation = id.and_then(|id| view.end_reservation(id));
    let Some(request) = GroupRequest::new(view, group) else {
        if let Some(reservation) = reservation {
            view.add_reservation(reservation);
        }
        return (GroupResult::Retry, None);
    };
    let ceilings = request.ceilings(&view.tree, true);
    let quota = quota_under(&ceilings);
    Decision {
        view,
        request: &request,
        reservation,
        ceilings,
        quota: &quota,
        wait_for: WaitFor::default(),
        fit_key: OnceCell::new(),
        had_candidates: false,
        too_short_wait: None,
    }
    .make()
}

/// The service asks a pod's plugins before it offers the pod, or else sets a blocker that says why not.
fn plugin_blocker(shape: &Shape) -> Option<Reason> {
    let plugin = shape.plugins.keys().next()?;
    if shape.constraints.plugin_excluded_nodes.is_some() {
        return None;
    }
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
    request: &'a GroupRequest<'a>,
    /// The reservation that the group had, which is out of the view during the decision.
    reservation: Option<Arc<Reservation>>,
    ceilings: Vec<Ceiling>,
    quota: &'a QueueUsage,
    wait_for: WaitFor,
    /// See [`Self::lone_fit_key`].
    fit_key: OnceCell<Arc<FitKey>>,
    /// A search found pods that the group may evict, though too few.
    had_candidates: bool,
    /// Set if some victims were passed over, since so short a wait is not worth their work.
    too_short_wait: Option<FairShareWait>,
}

impl Decision<'_> {
    fn make(mut self) -> Decided {
        if let Some(reason) = self.request.shapes().iter().find_map(|shape| plugin_blocker(shape)) {
            // Capacity is not kept idle for a pod that could not use it.
            return self.wait_without_hold(reason);
        }
        let nodes = self.view.planner.nodes().len();
        if self.request.strategy.is_some() {
            self.view.effort += 8 * nodes;
        }
        if self.request.inter_pod.is_some() {
            let kinds = self.view.allocations.pod_index.kinds();
            self.view.effort += 40 * (nodes + self.request.group.min_members) + kinds;
        }
        if self.gang_is_terminating() {
            self.wait_for.capacity = true;
            return self.unschedulable(None);
        }
        if let Some(name) = self.request.advance_reservation() {
            return self.make_in_advance_reservation(name);
        }
        if let Some(planned) = self.start() {
            return (GroupResult::Placed(planned.member_uids()), Some(planned));
        }
        let request = self.request.for_planner(self.quota);
        let excess = self.view.planner.min_quota_excess(request);
        let quota_depends_on_placement = !self.ceilings.is_empty() && request.charge_varies();
        let blocker =
            request.inter_pod.and_then(|state| self.view.planner.inter_pod_blocker(request, state));
        self.wait_for.capacity = (excess.is_none() || request.charge_varies()) && blocker.is_none();
        self.wait_for.quota = excess.is_some() || quota_depends_on_placement;
        self.wait_for.other_pods = request.inter_pod.is_some();

        if let Some(reservation) = &self.reservation
            && reservation.is_preemption
            && self.is_still_valid(reservation)
        {
            return self.await_victims();
        }
        // Victims and reservations are chosen with no regard to a strategy.
        let can_free_capacity = !self.request.strategy.is_some_and(Strategy::is_hard)
            && blocker != Some(InterPodBlocker::AffinityUnmet);
        if can_free_capacity && self.could_ever_fit() {
            if let Some(planned) = self.evict_or_move(excess.is_none()) {
                return (GroupResult::Done, Some(planned));
            }
            if excess.is_none()
                && let Some(planned) = self.reserve()
            {
                return (GroupResult::Done, Some(planned));
            }
        }
        if let Some(reservation) = &self.reservation
            && (excess.is_some() || !self.is_still_valid(reservation))
        {
            return (GroupResult::Done, Some(self.empty_plan()));
        }
        let reason = match excess {
            Some(excess) => self.over_ceiling(excess),
            None if self.request.group.explain => {
                self.kept_out_of_rooms().or_else(|| self.explain(quota_depends_on_placement))
            }
            None => None,
        };
        self.unschedulable(reason)
    }

    /// Idle pods go first. Then moves do, which leave nobody waiting.
    fn evict_or_move(&mut self, has_quota: bool) -> Option<PlannedGroup> {
        let preemption = self.find_victims();
        let takes_only_forfeit_room = preemption.as_ref().is_some_and(|preemption| {
            preemption.evictions.iter().all(|eviction| {
                matches!(eviction.cause, EvictionCause::Idle | EvictionCause::Overran)
            })
        });
        if has_quota
            && !takes_only_forfeit_room
            && let Some(planned) = self.move_others()
        {
            return Some(planned);
        }
        Some(self.plan_preemption(preemption?))
    }

    /// A group that has already evicted evicts again only if backfill overruns in its reservation.
    fn await_victims(mut self) -> Decided {
        let overrun = self.first_overrun();
        if overrun.is_some_and(|at| at <= self.view.now)
            && let Some(preemption) = self.find_victims()
        {
            return (GroupResult::Done, Some(self.plan_preemption(preemption)));
        }
        self.wait_for = WaitFor {
            capacity: true,
            quota: true,
            other_pods: self.wait_for.other_pods,
            time: overrun.filter(|at| *at > self.view.now),
            ..WaitFor::default()
        };
        self.unschedulable(None)
    }

    fn wait_without_hold(self, reason: Reason) -> Decided {
        match self.reservation {
            Some(_) => (GroupResult::Done, Some(self.empty_plan())),
            None => self.unschedulable(Some(reason)),
        }
    }

    fn unschedulable(self, reason: Option<Reason>) -> Decided {
        if let Some(reservation) = self.reservation {
            self.view.add_reservation(reservation);
        }
        (GroupResult::Unschedulable { wait_for: self.wait_for, reason }, None)
    }

    /// A plan that does nothing but end the reservation that the group had.
    fn empty_plan(&self) -> PlannedGroup {
        PlannedGroup {
            queue: self.request.group.queue.clone(),
            meta: self.request.meta(),
            ended_reservations: self
                .reservation
                .iter()
                .map(|reservation| reservation.id())
                .collect(),
            ..PlannedGroup::default()
        }
    }

    /// Adds `reservation` both to the plan and to the view.
    fn with_reservation(
        &mut self,
        planned: PlannedGroup,
        reservation: Reservation,
    ) -> PlannedGroup {
        let reservation = Arc::new(reservation);
        self.view.add_reservation(reservation.clone());
        PlannedGroup { reservation: Some(reservation), ..planned }
    }

    /// Whether queue-binding offers too few members because it has yet to see the gang's eviction.
    fn gang_is_terminating(&self) -> bool {
        let group = self.request.group;
        let Some(binding) = group.gang.as_ref().and_then(|key| self.view.bindings.get(key)) else {
            return false;
        };
        let mut members = self.view.allocations.of_gang(&binding.key).peekable();
        group.min_members < binding.spec.min_member as usize
            && members.peek().is_some()
            && members.all(|running| running.is_terminating)
    }

    fn is_still_valid(&self, reservation: &Reservation) -> bool {
        let members = self.request.shapes().iter().copied().zip(reservation.placements());
        self.view.still_fits(reservation)
            && !reservation
                .placements()
                .any(|placement| self.view.advance.is_hidden_on(placement.node))
            && self.view.planner.keeps_shared_claims_whole(members)
            && self.plugins_allow(reservation)
            && self.view.will_satisfy_inter_pod(self.request, reservation)
            && self.request.has_quota_for(&self.view.tree, reservation.placements())
    }

    fn plugins_allow(&self, reservation: &Reservation) -> bool {
        self.request.group.members.iter().zip(reservation.placements()).all(
            |(member, placement)| {
                let node = self.view.planner.node(placement.node);
                let excluded = member.shape.constraints.plugin_excluded_nodes.as_ref();
                excluded
                    .zip(node)
                    .is_none_or(|(excluded, node)| !excluded.contains(&node.spec.name))
            },
        )
    }

    fn overrides(&mut self, reservation: &Reservation, node: NodeId) -> bool {
        let View { planner, tree, .. } = &mut *self.view;
        planner
            .node(node)
            .is_some_and(|node| self.request.overrides(tree, reservation, &node.usage))
    }

    /// The fit key of the group's only member, built once for all the caches that use it.
    fn lone_fit_key(&self) -> Option<Arc<FitKey>> {
        let [member] = &self.request.group.members[..] else { return None };
        Some(self.fit_key.get_or_init(|| Arc::new(member.shape.fit_key())).clone())
    }

    /// The key in the failure cache of a lone pod whose refusal depends only on the pod's fit key
    /// and its queue's level.
    fn cache_key(&self) -> Option<Arc<FitKey>> {
        let is_plain = self.reservation.is_none()
            && self.request.group.gang.is_none()
            && self.request.inter_pod.is_none()
            && !self.wait_for.quota;
        if is_plain { self.lone_fit_key() } else { None }
    }

    fn could_ever_fit(&mut self) -> bool {
        let key = self.lone_fit_key().filter(|_| self.request.locality().is_none());
        if let Some(fits) = key.as_ref().and_then(|key| self.view.fits_when_empty.get(key)) {
            return *fits;
        }
        let unlimited = QueueUsage::default();
        let alone = Request { inter_pod: None, ..self.request.for_planner(&unlimited) };
        let fits = self.view.empty_cluster().dry_run(alone).is_some();
        if let Some(key) = key {
            self.view.fits_when_empty.insert(key, fits);
        }
        fits
    }
}
