//! The pods that must leave one node for another pod to fit there.

use berth_model::card_fit::any_fit;
use berth_model::names;
use berth_model::node::{NodeId, NodeSpec};
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_planner::InterPodState;

use super::allocations::Running;

/// Claims get only the devices that `quota` has left.
pub fn fits(usage: &NodeUsage, shape: &Shape, quota: &QueueUsage) -> bool {
    shape.might_fit_in(usage)
        && !usage.is_overbooked()
        && (shape.cards.len() <= 1 || any_fit(&shape.cards, &usage.free_cards()).is_some())
        && ((!shape.pins_cpu && shape.claims.is_none())
            || Placement::within(NodeId(0), usage, shape, quota).is_some())
}

/// False only if the pod would not fit on the node even alone.
pub fn is_large_enough(usage: &NodeUsage, shape: &Shape) -> bool {
    shape.cards.iter().all(|requested| requested.count as usize <= usage.cards.len())
        && shape.resources.iter().all(|(name, amount)| {
            usage.capacity.named(name).map_or(name == names::PODS, |size| amount <= size)
                || shape.claims.as_ref().is_some_and(|claims| claims.serves(name))
        })
}

/// Thousandths of GPU compute that the pod lacks on the node, ignoring fragmentation.
pub fn gpu_shortfall(usage: &NodeUsage, gpu_milli: i128) -> i128 {
    gpu_milli - usage.cards.iter().map(|card| i128::from(card.free().free.milli)).sum::<i128>()
}

/// The first of `candidates` that free enough for `shape`, less any that turn out not to be needed.
pub fn select_victims<'a>(
    usage: &NodeUsage,
    shape: &Shape,
    quota: &QueueUsage,
    candidates: impl IntoIterator<Item = &'a Running>,
) -> Option<Vec<&'a Running>> {
    let mut usage = usage.clone();
    let mut candidates = candidates.into_iter();
    let mut victims = Vec::new();
    while !fits(&usage, shape, quota) {
        let victim = candidates.next()?;
        usage.remove(&victim.placement);
        victims.push(victim);
    }
    for index in (0..victims.len().saturating_sub(1)).rev() {
        usage.add(&victims[index].placement);
        if fits(&usage, shape, quota) {
            victims.remove(index);
        } else {
            usage.remove(&victims[index].placement);
        }
    }
    Some(victims)
}

/// The `conflicting` pods, and then as many of the other `candidates` as `shape` still needs.
pub fn select_victims_after<'a>(
    mut usage: NodeUsage,
    shape: &Shape,
    quota: &QueueUsage,
    mut conflicting: Vec<&'a Running>,
    mut candidates: Vec<&'a Running>,
) -> Option<Vec<&'a Running>> {
    for victim in &conflicting {
        usage.remove(&victim.placement);
    }
    candidates.retain(|candidate| conflicting.iter().all(|victim| victim.pod != candidate.pod));
    conflicting.extend(select_victims(&usage, shape, quota, candidates)?);
    Some(conflicting)
}

/// The `candidates` that must leave `node` before inter-pod rules admit `shape` there. Candidates
/// come cheapest first. `None` if removing them all is not enough. `inter_pod` ends as it began.
pub fn conflicting_pods<'a>(
    inter_pod: &mut InterPodState,
    shape: &Shape,
    node: &NodeSpec,
    candidates: &[&'a Running],
) -> Option<Vec<&'a Running>> {
    let count = |inter_pod: &mut InterPodState, running: &Running, sign| {
        inter_pod.count(&running.meta.attributes, node, sign, running.is_terminating);
    };
    if inter_pod.admits(shape, node) {
        return Some(Vec::new());
    }
    for candidate in candidates {
        count(inter_pod, candidate, -1);
    }
    let is_enough = inter_pod.admits(shape, node);
    let mut conflicting = Vec::new();
    for candidate in candidates.iter().rev() {
        count(inter_pod, candidate, 1);
        if is_enough && !inter_pod.admits(shape, node) {
            count(inter_pod, candidate, -1);
            conflicting.push(*candidate);
        }
    }
    for victim in &conflicting {
        count(inter_pod, victim, 1);
    }
    is_enough.then_some(conflicting)
}
