//! How many more copies of a pod could start now.

use std::sync::Arc;

use berth_model::amounts::Amounts;
use berth_model::changes::NodeState;
use berth_model::copies::{UNBOUNDED, total_copies};
use berth_model::placement::Placement;
use berth_model::queue::{BindingKey, QueueBlocker};
use berth_model::shape::Shape;
use berth_model::usage::QueueUsage;
use berth_planner::NodeCopies;

use super::Core;
use super::request::quota_under;

/// How many copies of a pod its queue lets start.
pub struct Allowance {
    pub queue: String,
    /// The queue's bound, whatever is free on the nodes. `None` if the queue sets no bound.
    pub copies: Option<u64>,
    /// The resource that sets the bound, or the state that blocks the queue.
    pub limit: String,
    /// The copies that both the queue and the nodes allow.
    pub total: u64,
}

/// How many times `charge` fits in `quota`, and the resource that runs out first.
fn copies_within(quota: &QueueUsage, charge: &Amounts) -> Option<(u64, String)> {
    let by_resource = charge.iter().filter_map(|(resource, requested)| {
        let copies = quota.headroom(resource)?.checked_div(requested)?;
        Some((copies.clamp(0, UNBOUNDED.into()) as u64, resource.to_owned()))
    });
    by_resource.min()
}

impl Core {
    /// The copies that fit in free, unreserved capacity on each node that the pod accepts.
    pub fn copies<'s>(&mut self, shape: &'s Shape) -> Vec<NodeCopies<'s>> {
        self.view.planner.copies(shape)
    }

    pub fn allowance(
        &self,
        namespace: &str,
        queue: &str,
        gang: Option<Arc<BindingKey>>,
        shape: &Shape,
        copies_by_node: &[(&NodeState, u64)],
    ) -> Allowance {
        let view = &self.view;
        let binding = gang.as_ref().and_then(|key| view.bindings.get(key));
        let queue = binding.map_or(queue, |binding| &binding.spec.queue);
        let blocked = |state: &str| Allowance {
            queue: queue.to_owned(),
            copies: Some(0),
            limit: state.to_owned(),
            total: 0,
        };
        if gang.is_some() && binding.is_none() {
            return blocked("the pod's QueueBinding does not exist");
        }
        let spec = view.queues.get(queue).map(|state| &state.spec);
        let leaf = view.tree.leaf_or_unknown(queue);
        if let Some(blocker) = QueueBlocker::on_start(spec, view.tree.mode(leaf).0, namespace) {
            return blocked(&format!("it {blocker}"));
        }

        let non_preemptible = shape.preemption.non_preemptible;
        let unusable = view.unusable(&shape.constraints, non_preemptible);
        let mut quota = quota_under(&view.tree.ceilings(leaf, non_preemptible, &unusable, true));
        let card_mib =
            |node: &NodeState| node.usage.cards.first().map_or(0, |card| card.memory_mib);
        let largest = view.planner.nodes().iter().map(card_mib).max().unwrap_or(0);
        let (estimate, tightest) = copies_within(&quota, &shape.charge_on("", largest)).unzip();
        // A limit on one model, or cards of several sizes, can allow fewer copies than estimated.
        let mut exhausted = None;
        let mut allowed_by_node = Vec::with_capacity(copies_by_node.len());
        for &(node, mut copies) in copies_by_node {
            if !quota.limit.is_empty() {
                let claimed =
                    shape.claims.as_ref().and_then(|_| Placement::on(node.id, &node.usage, shape));
                let charge = match claimed {
                    Some(placement) => placement.charge(),
                    None => shape.charge_on(&node.usage.model, card_mib(node)),
                };
                if let Some((allowed, resource)) = copies_within(&quota, &charge)
                    && allowed < copies
                {
                    copies = allowed;
                    exhausted = Some(resource);
                }
                quota.used.add_all(&charge, copies.into());
            }
            allowed_by_node.push(copies);
        }
        let total = total_copies(allowed_by_node);
        Allowance {
            queue: queue.to_owned(),
            copies: if exhausted.is_some() { Some(total) } else { estimate },
            limit: exhausted.or(tightest).unwrap_or_default(),
            total,
        }
    }
}
