//! Moves running pods for a group that cannot start now. Their next places commit with their eviction.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::allocation::{Allocation, AllocationMeta, Eviction, EvictionCause};
use berth_model::batch::PlannedGroup;
use berth_model::placement::Placement;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_planner::{MoveRequest, Placements};

use super::Decision;
use crate::allocator::movable::{MOVES_PER_MEMBER, MovablePods};
use crate::allocator::preempt::Preemption;
use crate::allocator::request::RequiredMembers;

/// A running pod, and its next place.
type Move = (Arc<Allocation>, Placement);

impl Decision<'_> {
    pub(super) fn move_others(&mut self) -> Option<PlannedGroup> {
        let movable = self.view.allocations.movable().len();
        if movable == 0
            || self.view.options.moves_per_hour == 0
            || self.request.preemption.never_preempts
        {
            return None;
        }
        self.wait_for.moves = true;
        let key = self.cache_key();
        let retry_at = match key.as_ref().and_then(|key| self.view.failures.moves.get(key)) {
            Some(retry_at) => *retry_at,
            None => match self.search_moves() {
                Ok((placements, moves)) => return Some(self.plan_moves(placements, moves)),
                Err(retry_at) => retry_at,
            },
        };
        self.view.failures.moves.extend(key.map(|key| (key, retry_at)));
        self.wait_for.time = self.wait_for.time.into_iter().chain(retry_at).min();
        None
    }

    /// The error is the time at which more pods may be moved.
    fn search_moves(&mut self) -> Result<(Placements, Vec<Move>), Option<Timestamp>> {
        let RequiredMembers { indexes, shapes } = self.request.required_members();
        let (moves_left, refilled_at) = self.view.moves_left();
        let moves_wanted = MOVES_PER_MEMBER * shapes.len();
        let refilled_at = refilled_at.filter(|_| moves_left < moves_wanted);
        if moves_left == 0 {
            return Err(refilled_at);
        }
        let MovablePods { pods, more_at } = self.view.movable_pods();
        let pods: Vec<_> = pods.into_iter().cloned().collect();
        let movable = Vec::from_iter(pods.iter().map(|running| self.view.for_planner(running)));
        let domains = self.view.planner.domains(self.request.locality()).into_iter().flatten();
        for domain in domains.take_while(|_| !pods.is_empty()) {
            self.view.effort += shapes.len() * (20 * pods.len() + 4 * domain.len());
            let request = MoveRequest {
                members: &shapes,
                domain: &domain,
                quota: self.quota,
                movable: &movable,
                moves_max: moves_left.min(moves_wanted),
            };
            let Some((placements, moves)) = self.view.planner.make_room(&request) else { continue };
            let placements =
                placements.into_iter().map(|(member, it)| (indexes[member], it)).collect();
            let moves: Vec<Move> =
                moves.into_iter().map(|(pod, to)| (pods[pod].allocation.clone(), to)).collect();
            if !moves.is_empty()
                && keeps_to_budgets(&moves)
                && self.is_allowed_after(&placements, &moves)
            {
                return Ok((placements, moves));
            }
        }
        Err(more_at.into_iter().chain(refilled_at).min())
    }

    /// Checks what the planner's search leaves out: the queue's quota, claims and inter-pod rules.
    fn is_allowed_after(&self, placements: &Placements, moves: &[Move]) -> bool {
        let planner = &self.view.planner;
        let members = || placements.iter().map(|(member, it)| (self.request.shapes()[*member], it));
        let satisfies_rules =
            self.view.inter_pod_after_evictions(self.request).is_none_or(|mut state| {
                for (pod, to) in moves {
                    for (node, sign) in [(pod.placement.node, -1), (to.node, 1)] {
                        if let Some(node) = planner.node(node) {
                            state.count(&pod.meta.attributes, &node.spec, sign, false);
                        }
                    }
                }
                planner.satisfies_inter_pod(state, members())
            });
        satisfies_rules
            && planner.keeps_shared_claims_whole(members())
            && self.request.has_quota_for(&self.view.tree, placements.iter().map(|(_, it)| it))
    }

    fn plan_moves(&mut self, placements: Placements, moves: Vec<Move>) -> PlannedGroup {
        let view = &*self.view;
        let node_name = |placement: &Placement| {
            view.planner.node(placement.node).map_or("", |node| &*node.spec.name)
        };
        let eviction = |(pod, to): &Move| {
            let place = if to.node == pod.placement.node {
                "other cards of its node".to_owned()
            } else {
                format!("node {}", node_name(to))
            };
            let message = format!(
                "it moves to {place}, to make room for work of queue \"{}\"",
                self.request.group.queue
            );
            view.eviction_of(pod, EvictionCause::Moved, &message)
        };
        let evictions: Vec<Eviction> = moves.iter().map(eviction).collect();
        let starts_at = evictions.iter().map(|eviction| view.now + eviction.grace).max();
        let reservation = |(pod, to): &Move| {
            Arc::new(Reservation {
                members: vec![(pod.pod, to.clone())],
                queue: pod.queue.clone(),
                meta: AllocationMeta { moves: pod.meta.moves + 1, idle: None, ..pod.meta.clone() },
                is_preemption: true,
                awaited_pods: evictions.iter().map(|eviction| eviction.pod).collect(),
                member_attributes: Vec::new(),
                starts_at,
                created_at: view.now,
                note: format!(
                    "it is being moved, and its next place is held on node {}",
                    node_name(to)
                ),
            })
        };
        let moves: Vec<_> = moves.iter().map(reservation).collect();
        let planned = self.plan_preemption(Preemption { evictions, placements });
        for reservation in &moves {
            self.view.add_reservation(reservation.clone());
        }
        PlannedGroup { moves, ..planned }
    }
}

fn keeps_to_budgets(moves: &[Move]) -> bool {
    let mut disrupted: BTreeMap<&str, u32> = BTreeMap::new();
    moves.iter().filter_map(|(pod, _)| pod.meta.attributes.disruption_budget.as_ref()).all(
        |budget| {
            let pods = disrupted.entry(&budget.budget).or_default();
            *pods += 1;
            *pods <= budget.allowed
        },
    )
}
