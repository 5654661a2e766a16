//! The choice of a node for a pod with ResourceClaims.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::HashMap;
use berth_model::claim_fit::{DeviceFit, place_with_claims};
use berth_model::constraints::Preference;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::QueueUsage;

use crate::capacity::{Demand, FreeCapacity};
use crate::cluster::Cluster;
use crate::device_scores::{DeviceScore, Scored};
use crate::index::Costs;
use crate::planner::{Choice, Planner};
use crate::profiles::EligibleNodes;

/// The pod's best devices on one node, and what the policy makes of the node afterwards.
fn score_on(
    cluster: &mut Cluster,
    costs: &Costs,
    shape: &Shape,
    node: usize,
    quota: Option<&QueueUsage>,
) -> Option<(DeviceScore, Placement)> {
    let state = &cluster.nodes[node];
    let DeviceFit { placement, rank } = place_with_claims(state.id, &state.usage, shape, quota)?;
    let mut usage = state.usage.clone();
    usage.add(&placement);
    let free = FreeCapacity::of(&usage, &mut cluster.resources);
    let after = costs.scorer.value_of(cluster.profiles.of_node(node), &free);
    let cost = costs.scorer.cost(costs.value(cluster.class_of(node)), after);
    let free_gpu_milli = free.cards.iter().map(|card| card.usable_milli()).sum();
    Some((DeviceScore { rank, cost, free_gpu_milli }, placement))
}

impl Planner {
    /// The nodes that have booked a claim which the pod shares, and which Kubernetes has yet to show
    /// as allocated. The pod can go to no other node.
    pub fn nodes_of_shared_claims(&self, shape: &Shape) -> Vec<NodeId> {
        let shared = shape.claims.iter().flat_map(|claims| claims.unallocated_shared());
        let mut nodes: Vec<NodeId> = shared
            .filter_map(|(uid, _)| {
                let mut nodes = self.nodes().iter();
                Some(nodes.find(|node| node.usage.has_shared_claim(uid))?.id)
            })
            .collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Whether each shared claim would be on one node, with these members beside the placed pods.
    pub fn keeps_shared_claims_whole<'a>(
        &self,
        members: impl Iterator<Item = (&'a Shape, &'a Placement)>,
    ) -> bool {
        let mut nodes = HashMap::default();
        let mut claims = members.flat_map(|(shape, placement)| {
            let shared = shape.claims.iter().flat_map(|claims| claims.unallocated_shared());
            shared.map(|(uid, _)| (uid, placement.node))
        });
        claims.all(|(uid, node)| *nodes.entry(uid).or_insert(node) == node)
            && nodes.into_iter().all(|(uid, chosen)| {
                self.nodes().iter().all(|it| it.id == chosen || !it.usage.has_shared_claim(uid))
            })
    }

    pub(crate) fn best_with_claims(
        &mut self,
        shape: &Shape,
        demand: &Demand,
        eligible: &EligibleNodes,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let booked = self.nodes_of_shared_claims(shape);
        let cluster = &mut self.cluster;
        let index = self.index.as_mut()?;
        let mut unkept = Vec::new();
        let scores = if booked.is_empty() {
            index.device_scores.of(shape, cluster.nodes.len())
        } else {
            unkept.resize(cluster.nodes.len(), None);
            &mut unkept
        };
        let mut ranked = Vec::new();
        for (node, known) in scores.iter_mut().enumerate() {
            let Some(preference) = cluster.profiles.preference(eligible, node) else { continue };
            if booked.iter().any(|id| *id != cluster.nodes[node].id) {
                continue;
            }
            let revision = cluster.revision_of(node);
            let scored = known.filter(|known| known.revision == revision).unwrap_or_else(|| {
                let might_fit =
                    cluster.classes[cluster.class_of(node)].free.copies_at_most(demand) > 0;
                let found = might_fit.then(|| score_on(cluster, &index.costs, shape, node, None));
                Scored { revision, score: found.flatten().map(|(score, _)| score) }
            });
            *known = Some(scored);
            ranked.extend(scored.score.map(|score| Reverse((preference, score, node))));
        }
        // The scores know no quota, which may rule out the best nodes' devices.
        let mut ranked = BinaryHeap::from(ranked);
        std::iter::from_fn(|| ranked.pop()).find_map(|Reverse((preference, _, node))| {
            let (score, placement) = score_on(cluster, &index.costs, shape, node, quota)?;
            Some(Choice { placement, preference, cost: score.cost })
        })
    }

    pub(crate) fn on_node_with_claims(
        &mut self,
        shape: &Shape,
        node: usize,
        preference: Preference,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        if self.nodes_of_shared_claims(shape).iter().any(|id| *id != self.nodes()[node].id) {
            return None;
        }
        let costs = &self.index.as_ref()?.costs;
        let (score, placement) = score_on(&mut self.cluster, costs, shape, node, quota)?;
        Some(Choice { placement, preference, cost: score.cost })
    }
}
