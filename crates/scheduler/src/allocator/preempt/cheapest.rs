//! Gives each member in turn the node whose victims cost least.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use berth_fairness::LeafId;
use berth_model::HashSet;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_planner::group_by_shape;

use super::VictimSearch;
use crate::allocator::allocations::Running;
use crate::allocator::eviction_cost::{EvictionCost, VictimRank};
use crate::allocator::node_victims::{
    conflicting_pods, fits, gpu_shortfall, is_large_enough, select_victims, select_victims_after,
};

/// Of queues whose victims would lose the same work, this many are compared for each member.
const QUEUES_COMPARED: usize = 8;

/// The victims that would let one member fit on one node.
struct NodeVictims<'v> {
    rank: VictimRank,
    node: NodeId,
    allocations: Vec<&'v Running>,
}

/// Nodes, ordered by a lower bound on the cost of their victims.
type CandidateNodes = BinaryHeap<Reverse<(EvictionCost, NodeId)>>;
/// The candidate nodes of each queue that may lose pods.
type Candidates = BTreeMap<LeafId, CandidateNodes>;

/// The nodes of a domain, as one shape sees them.
#[derive(Default)]
struct NodeScan {
    /// The nodes that are large enough, and meet the shape's constraints.
    feasible: HashSet<NodeId>,
    /// The nodes on which the shape may fit with no further victims. The last is tried first.
    free: Vec<NodeId>,
    candidates: Candidates,
}

impl<'v> VictimSearch<'v> {
    pub(super) fn member_by_member(&mut self, domain: &[&'v NodeState]) -> bool {
        let shapes = self.members.shapes.clone();
        for same_shape in group_by_shape(&shapes) {
            self.node_costs.clear();
            let mut scan = self.scan(domain, same_shape.shape);
            for member in same_shape.members {
                let Some(placement) = self.place_member(&mut scan, shapes[member]) else {
                    return false;
                };
                self.placements.push((member, placement));
            }
        }
        true
    }

    fn place_member(&mut self, scan: &mut NodeScan, shape: &Shape) -> Option<Placement> {
        loop {
            let Some(&id) = scan.free.last() else {
                let victims = self.cheapest_victims(&mut scan.candidates, shape)?;
                let freed = self.take(&victims.allocations)?;
                scan.free.extend(freed.into_iter().filter(|id| scan.feasible.contains(id)));
                continue;
            };
            let node = self.view.planner.node(id).expect("it is in the domain");
            if self.inter_pod.as_ref().is_none_or(|inter_pod| inter_pod.admits(shape, &node.spec))
                && let Some(placement) =
                    Placement::within(id, &self.usage_of(node), shape, &self.device_quota)
            {
                if !self.device_quota.limit.is_empty() {
                    self.device_quota.add(&placement);
                }
                if let Some(usage) = self.usage_mut(id) {
                    usage.add(&placement);
                }
                if let Some(inter_pod) = &mut self.inter_pod {
                    inter_pod.add_member(shape, &node.spec);
                }
                return Some(placement);
            }
            scan.free.pop();
        }
    }

    fn scan(&mut self, domain: &[&'v NodeState], shape: &Shape) -> NodeScan {
        let mut scan = NodeScan::default();
        let gpu_milli = shape.gpu_milli();
        let booked = self.view.planner.nodes_of_shared_claims(shape);
        let mut cheapest_by_queue: Vec<(LeafId, EvictionCost)> = Vec::new();
        for node in domain.iter().rev().filter(|node| is_large_enough(&node.usage, shape)) {
            if shape.constraints.check(&node.spec).is_err()
                || booked.iter().any(|id| *id != node.id)
            {
                continue;
            }
            scan.feasible.insert(node.id);
            let usage = self.usage_of(node);
            if fits(&usage, shape, &self.device_quota) {
                scan.free.push(node.id);
            }
            let mut shortfall = gpu_shortfall(&usage, gpu_milli);
            let on_node = self.view.allocations.on(node.id);
            self.effort += 1 + on_node.len();
            cheapest_by_queue.clear();
            for running in on_node {
                let Some(cost) = self.victims.min_cost(running) else { continue };
                self.had_candidates = true;
                shortfall -= running.gpu_milli;
                match cheapest_by_queue.iter_mut().find(|(leaf, _)| *leaf == running.leaf) {
                    Some((_, cheapest)) => *cheapest = cost.min(*cheapest),
                    None => cheapest_by_queue.push((running.leaf, cost)),
                }
            }
            if shortfall <= 0 {
                for &(leaf, cost) in &cheapest_by_queue {
                    scan.candidates.entry(leaf).or_default().push(Reverse((cost, node.id)));
                }
            }
        }
        scan
    }

    /// Compares the victims that each queue would give up first, and picks the cheapest. The
    /// preemptor's queue loses pods only if no other queue's will do.
    fn cheapest_victims(
        &mut self,
        candidates: &mut Candidates,
        shape: &Shape,
    ) -> Option<NodeVictims<'v>> {
        candidates.retain(|_, nodes| !nodes.is_empty());
        let lower_bound = |(leaf, nodes): (&LeafId, &CandidateNodes)| {
            let Reverse((cost, _)) = *nodes.peek()?;
            Some((self.victims.rank(cost, *leaf), *leaf))
        };
        let mut lower_bounds: Vec<_> = candidates.iter().filter_map(lower_bound).collect();
        lower_bounds.sort_unstable();
        let mut best: Option<NodeVictims> = None;
        let mut compared = 0;
        for (bound, leaf) in lower_bounds {
            let is_good_enough = |best: &NodeVictims| {
                best.rank <= bound
                    || (compared >= QUEUES_COMPARED
                        && best.rank.reclaimed_work <= bound.reclaimed_work)
            };
            if best.as_ref().is_some_and(is_good_enough) {
                break;
            }
            let Some(victims) = self.cheapest_among(candidates.get_mut(&leaf)?, shape) else {
                continue;
            };
            compared += 1;
            if best.as_ref().is_none_or(|best| victims.rank < best.rank) {
                best = Some(victims);
            }
        }
        best
    }

    /// A node's exact cost is worked out only once its lower bound comes to the top.
    fn cheapest_among(
        &mut self,
        nodes: &mut CandidateNodes,
        shape: &Shape,
    ) -> Option<NodeVictims<'v>> {
        loop {
            let Reverse((bound, node)) = nodes.pop()?;
            match self.node_costs.get(&node) {
                Some(None) => continue,
                Some(Some(cost)) if *cost > bound => {
                    nodes.push(Reverse((*cost, node)));
                    continue;
                }
                _ => {}
            }
            let victims = self.cheapest_on(node, shape);
            self.node_costs.insert(node, victims.as_ref().map(|victims| victims.rank.cost));
            let Some(victims) = victims else { continue };
            let entry = Reverse((victims.rank.cost, victims.node));
            nodes.push(entry);
            if nodes.peek() == Some(&entry) {
                return Some(victims);
            }
        }
    }

    fn cheapest_on(&mut self, id: NodeId, shape: &Shape) -> Option<NodeVictims<'v>> {
        let candidates = self.victims.cheapest_first(self.view.allocations.on(id).iter());
        let node = self.view.planner.node(id)?;
        self.effort += 20 * candidates.len();
        let usage = self.usage_of(node).into_owned();
        let quota = self.device_quota.clone();
        if let Some(inter_pod) = &mut self.inter_pod {
            let conflicting = conflicting_pods(inter_pod, shape, &node.spec, &candidates)?;
            if !conflicting.is_empty() {
                let victims = select_victims_after(usage, shape, &quota, conflicting, candidates)?;
                return self.cheapest_set(id, vec![victims]);
            }
        }
        let mut sets = vec![select_victims(&usage, shape, &quota, candidates.iter().copied())?];
        let shortfall = gpu_shortfall(&usage, shape.gpu_milli());
        let large = candidates.iter().filter(|running| running.gpu_milli >= shortfall);
        sets.extend(large.filter_map(|running| select_victims(&usage, shape, &quota, [*running])));
        sets.dedup_by_key(|set| set.iter().map(|running| running.pod).collect::<Vec<_>>());
        if let Some(victims) = self.cheapest_set(id, sets) {
            return Some(victims);
        }

        // The cheapest pods were more than their queues may lose, so go by what the queues may lose.
        let before = self.victims.taken.len();
        let mut allowed = candidates;
        allowed.retain(|running| self.victims.may_evict_alone(running));
        let each_allowed = select_victims(&usage, shape, &quota, allowed.iter().copied())?;
        allowed.retain(|running| self.victims.take(&[running]));
        self.victims.spare_from(before);
        let all_allowed = select_victims(&usage, shape, &quota, allowed);
        self.cheapest_set(id, [each_allowed].into_iter().chain(all_allowed).collect())
    }

    fn cheapest_set(
        &mut self,
        node: NodeId,
        sets: Vec<Vec<&'v Running>>,
    ) -> Option<NodeVictims<'v>> {
        let mut by_queue: BTreeMap<LeafId, NodeVictims> = BTreeMap::new();
        for allocations in sets {
            let Some(leaf) = allocations.last().map(|running| running.leaf) else { continue };
            let Some(rank) = self.victims.rank_if_taken(&allocations) else { continue };
            if by_queue.get(&leaf).is_none_or(|known| rank.cost < known.rank.cost) {
                by_queue.insert(leaf, NodeVictims { rank, node, allocations });
            }
        }
        by_queue.into_values().min_by_key(|victims| victims.rank)
    }
}
