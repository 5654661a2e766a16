//! Committing an allocator's plan. Each group is checked again, and is done whole or not at all.
//!
//! The plan's batch may have come late, and other writes may have come since it was made.

use berth_model::HashSet;
use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::batch::{Plan, PlannedGroup};
use berth_model::idle::Idle;
use berth_model::placement::Placement;
use berth_model::pod::{Outcome, PodPhase, PodUid};

use super::overlay::Overlay;
use crate::state::{MemberCounts, State};

impl Overlay<'_> {
    pub fn commit(&mut self, plan: &Plan) {
        let is_current = plan.plan_version == self.state.plan_version;
        let mut any_failed = false;
        // Any later group may have counted on the capacity that a failed group would have freed.
        let mut failed_to_free_capacity = false;
        for group in &plan.groups {
            let rests_on_failure =
                failed_to_free_capacity || (any_failed && counts_on_earlier_placements(group));
            let is_accepted = is_current
                && !rests_on_failure
                && completes_its_gang(self.state, group)
                && knows_preempted_nodes(self.state, plan, group)
                && self.are_pods_as_planned(group)
                && self.try_charge(group);
            if is_accepted {
                self.carry_out(plan, group);
            } else {
                any_failed = true;
                failed_to_free_capacity |=
                    !group.evictions.is_empty() || !group.ended_reservations.is_empty();
            }
            self.delta.accepted.push(is_accepted);
        }
    }

    fn are_pods_as_planned(&self, group: &PlannedGroup) -> bool {
        let is_waiting = |uid: PodUid| self.phase(uid) == Some(PodPhase::Waiting);
        let mut listed = HashSet::default();
        let members_wait = group.members.iter().all(|(member, _)| {
            let is_in_lane = self.pod(member.uid).is_some_and(|pod| pod.lane == member.lane);
            is_in_lane && is_waiting(member.uid) && listed.insert(member.uid)
        });
        let victims_run = group
            .evictions
            .iter()
            .all(|eviction| self.may_evict(eviction) && listed.insert(eviction.pod));
        let is_current = |placement: &Placement| {
            let node = self.state.usage.nodes.get(&placement.node);
            node.is_some_and(|node| node.generation == placement.generation)
        };
        let can_reserve =
            |(uid, placement): &(PodUid, Placement)| is_waiting(*uid) && is_current(placement);
        let can_move = group.moves.iter().flat_map(|it| it.placements()).all(is_current);
        let mut reserved = group.reservation.iter().flat_map(|reservation| &reservation.members);
        members_wait && victims_run && can_move && reserved.all(can_reserve)
    }

    /// A pod that has gone back to work since the plan was made no longer gives way.
    fn may_evict(&self, eviction: &Eviction) -> bool {
        self.allocation(eviction.pod).is_some_and(|row| {
            row.is_placed()
                && (eviction.cause != EvictionCause::Idle
                    || row.meta.idle.is_some_and(Idle::gives_way))
        })
    }

    /// Charges the whole group if every card, node resource and queue limit allows it, else nothing.
    fn try_charge(&mut self, group: &PlannedGroup) -> bool {
        if !group.members.is_empty() {
            self.copy_queue_usage(&group.queue);
        }
        for (position, (_, placement)) in group.members.iter().enumerate() {
            self.copy_node_usage(placement.node);
            let usage = &mut self.delta.usage;
            if !usage.admits(&group.queue, placement) {
                for (_, charged) in &group.members[..position] {
                    usage.release(&group.queue, charged);
                }
                return false;
            }
            usage.record(&group.queue, placement);
        }
        true
    }

    fn carry_out(&mut self, plan: &Plan, group: &PlannedGroup) {
        for (member, placement) in &group.members {
            let meta = group.meta_of(member);
            let allocation =
                self.allocate(member.uid, group.queue.clone(), placement.clone(), meta);
            allocation.plugin_allocations = plan.plugin_allocations.get(&member.uid).cloned();
        }
        let preemptor = group.reservation.as_ref().map(|reservation| reservation.first_pod());
        for eviction in &group.evictions {
            self.evict(eviction, preemptor);
        }
        for id in &group.ended_reservations {
            self.delta.reservations.insert(*id, None);
        }
        for reservation in group.new_reservations() {
            self.delta.reservations.insert(reservation.id(), Some(reservation.clone()));
        }
        self.delta.raises_plan_version |= plan.raises_version(group);
    }
}

/// Whether the group's plan may be wrong without the groups before it. Victims and reservations were
/// chosen with those in place, and their pods may be what satisfies an affinity or a spread.
fn counts_on_earlier_placements(group: &PlannedGroup) -> bool {
    let mut rules =
        group.members.iter().filter_map(|(member, _)| member.shape.attributes.inter_pod.as_deref());
    let needs_other_pods = rules.any(|rules| {
        !rules.affinity.is_empty() || rules.spreads.iter().any(|spread| spread.is_hard)
    });
    needs_other_pods || group.reservation.is_some() || !group.evictions.is_empty()
}

/// A part of a gang may start only if the members that run or have succeeded make up its minimum.
fn completes_its_gang(state: &State, group: &PlannedGroup) -> bool {
    let Some(binding) = group.meta.gang.as_deref().and_then(|gang| state.bindings.get(gang)) else {
        return true;
    };
    let minimum = binding.spec.min_member as usize;
    let is_enough = |placed: usize, succeeded: usize| {
        group.size() + placed + succeeded.max(binding.job_succeeded as usize) >= minimum
    };
    let MemberCounts { mut placed, mut succeeded } =
        state.other_members.get(&binding.key).copied().unwrap_or_default();
    for member in state.gang_members(&binding.key) {
        if is_enough(placed, succeeded) {
            break;
        }
        match state.phase_of(member) {
            Some(PodPhase::Placed) => placed += 1,
            Some(PodPhase::Finished(Outcome::Succeeded)) => succeeded += 1,
            _ => {}
        }
    }
    group.size() == 0 || is_enough(placed, succeeded)
}

/// Whether the plan saw every pod now placed on the nodes that it preempts on. A preemptor needs
/// free capacity as well as its victims', and a pod placed since may have taken the free part.
fn knows_preempted_nodes(state: &State, plan: &Plan, group: &PlannedGroup) -> bool {
    let nodes: HashSet<_> = group.preempted_nodes().collect();
    let mut pods = nodes.into_iter().flat_map(|node| state.pods_on(node));
    pods.all(|pod| {
        plan.known_pods.contains(&pod)
            || state.allocation_of(pod).is_none_or(|allocation| !allocation.is_placed())
    })
}
