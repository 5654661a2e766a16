//! Places a group member by member, each on a node that the inter-pod rules allow.

use std::collections::BTreeMap;

use berth_model::placement::Placement;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;

use crate::inter_pod::InterPodState;
use crate::planner::Planner;
use crate::ranking::Ranking;
use crate::request::{Placements, Request, group_by_shape};

/// Why other pods keep a group off every node, however much capacity is free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterPodBlocker {
    /// No running pod satisfies the group's required affinity.
    AffinityUnmet,
    /// Every eligible node has a conflicting pod.
    ConflictOnEveryNode,
}

/// The members that fitted, which are allocated, and the inter-pod state that results.
struct Attempt {
    placements: Placements,
    state: InterPodState,
    first_unplaced: Option<usize>,
}

impl Planner {
    /// A member that finds no node is tried again after the others, which it may have affinity to.
    fn attempt(&mut self, request: Request, state: &InterPodState) -> Attempt {
        let oldest = group_by_shape(&request.members[..request.min_members]).into_iter().flat_map(
            |mut group| {
                // Members that can share a ranking go one after another.
                group.members.sort_by_key(|member| state.position(request.members[*member]));
                group.members
            },
        );
        let mut unplaced: Vec<usize> =
            oldest.chain(request.min_members..request.members.len()).collect();
        let mut placements = Placements::new();
        let mut state = state.clone();
        let mut quota = request.quota.clone();
        loop {
            let before = placements.len();
            let mut ranking = None::<Ranking>;
            let mut is_exhausted = false;
            unplaced.retain(|&member| {
                let shape = request.members[member];
                if placements.len() == request.min_members
                    || quota.exceeded(&shape.resources).is_some()
                    || state.filter(shape).lacks_affinity_targets()
                {
                    return true;
                }
                let ranking = match &mut ranking {
                    Some(known) if known.is_for(&state, shape) => known,
                    other => {
                        is_exhausted = false;
                        other.insert(Ranking::new(self, &state, shape, &quota))
                    }
                };
                if is_exhausted {
                    return true;
                }
                let Some(placement) = ranking.place(self, &mut state, shape, &quota) else {
                    is_exhausted = true;
                    return true;
                };
                quota.add(&placement);
                placements.push((member, placement));
                false
            });
            if placements.len() == request.min_members || placements.len() == before {
                return Attempt { placements, state, first_unplaced: unplaced.first().copied() };
            }
        }
    }

    /// Set if inter-pod rules alone keep even the first member of a group from being placed.
    pub fn inter_pod_blocker(
        &self,
        request: Request,
        state: &InterPodState,
    ) -> Option<InterPodBlocker> {
        let mut kinds = request.members.to_vec();
        kinds.sort_by_key(|member| state.position(member));
        kinds.dedup_by_key(|member| state.position(member));
        if kinds.iter().all(|member| state.filter(member).lacks_affinity_targets()) {
            return Some(InterPodBlocker::AffinityUnmet);
        }
        let is_admitted = |member: &&Shape| {
            let mut nodes = self.nodes().iter().map(|node| &node.spec);
            nodes.any(|node| state.admits(member, node) && member.constraints.check(node).is_ok())
        };
        (!kinds.iter().any(is_admitted)).then_some(InterPodBlocker::ConflictOnEveryNode)
    }

    pub(crate) fn place_with_inter_pod(
        &mut self,
        request: Request,
        state: &InterPodState,
    ) -> Option<Placements> {
        let placements = self.attempt(request, state).placements;
        if placements.len() < request.min_members {
            self.release_all(&placements);
            return None;
        }
        Some(placements)
    }

    /// Checks placements that were chosen with no regard to other pods.
    pub fn satisfies_inter_pod<'p>(
        &self,
        state: InterPodState,
        placements: impl Iterator<Item = (&'p Shape, &'p Placement)>,
    ) -> bool {
        let placements =
            placements.map(|(shape, placement)| Some((shape, &*self.node(placement.node)?.spec)));
        placements.collect::<Option<_>>().is_some_and(|placements| state.admits_all(placements))
    }

    /// `None` if inter-pod rules exclude no node that has the capacity.
    pub(crate) fn explain_with_inter_pod(
        &mut self,
        request: Request,
        state: &InterPodState,
    ) -> Option<Reason> {
        let Attempt { placements, state, first_unplaced } = self.attempt(request, state);
        let mut failures = BTreeMap::new();
        if let Some(shape) = first_unplaced.map(|member| request.members[member]) {
            let mut counts = BTreeMap::new();
            for node in self.nodes().iter().filter(|node| shape.might_fit(node)) {
                if let Err(failure) = state.check(shape, &node.spec) {
                    *counts.entry(failure).or_insert(0) += 1;
                }
            }
            for (failure, nodes) in counts {
                *failures.entry(failure.describe(&shape.attributes)).or_insert(0) += nodes;
            }
        }
        self.release_all(&placements);
        let total = self.nodes().len();
        let excluded = failures.values().sum::<usize>();
        let each = failures.iter().map(|(why, nodes)| format!("{nodes} {why}"));
        let rest = (excluded < total)
            .then(|| format!("{} without room, or not selected", total - excluded));
        let mut message =
            format!("0/{total} nodes fit: {}", each.chain(rest).collect::<Vec<_>>().join("; "));
        if request.min_members > 1 {
            let min_members = counted(request.min_members, "pod");
            let found = placements.len();
            message = format!(
                "{min_members} must start together, and there is room for {found}; for the next, {message}"
            );
        }
        (excluded > 0).then(|| Reason::new(Cause::NeighbourConflict, message))
    }
}
