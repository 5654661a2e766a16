//! How many more copies of a pod could start now.

use std::sync::Arc;

use berth_model::changes::NodeState;
use berth_model::copies::{UNBOUNDED, total_copies};
use berth_model::queue::{BindingKey, QueueBlocker};
use berth_model::shape::Shape;
use berth_planner::NodeCopies;

use super::Core;
use super::asking::quota_under;

/// What a queue lets start.
pub struct Allowance {
    pub queue: String,
    /// Whatever room the nodes have. `None` if nothing bounds it.
    pub copies: Option<u64>,
    /// The resource that bounds it, or the state of the queue.
    pub limit: String,
    /// Of those that the nodes have room for.
    pub total: u64,
}

impl Core {
    /// In free room that is not held, on the nodes that the pod accepts.
    pub fn copies<'s>(&mut self, shape: &'s Shape) -> Vec<NodeCopies<'s>> {
        self.view.planner.copies(shape)
    }

    /// `room` is the copies that fit on each node.
    pub fn allowance(
        &self,
        (namespace, queue, gang): (&str, &str, Option<Arc<BindingKey>>),
        shape: &Shape,
        room: &[(&NodeState, u64)],
    ) -> Allowance {
        let view = &self.view;
        let binding = gang.as_ref().map(|key| view.bindings.get(key));
        let queue = binding.flatten().map_or(queue, |binding| &binding.spec.queue);
        let barred = |state: &str| Allowance {
            queue: queue.to_owned(),
            copies: Some(0),
            limit: state.to_owned(),
            total: 0,
        };
        if binding == Some(None) {
            return barred("the pod's QueueBinding does not exist");
        }
        let (spec, seat) =
            (view.queues.get(queue).map(|state| &state.spec), view.tree.seat_of_claim(queue));
        if let Some(bar) = QueueBlocker::on_start(spec, view.tree.mode(seat).0, namespace) {
            return barred(&format!("it {bar}"));
        }

        let unusable = view.unusable(&shape.constraints, shape.preemption.non_preemptible);
        let mut quota =
            quota_under(&view.tree.ceilings(seat, shape.preemption.non_preemptible, &unusable, true));
        let card_mib = |node: &NodeState| node.book.cards.first().map_or(0, |card| card.memory_mib);
        let largest = view.planner.nodes().iter().map(card_mib).max().unwrap_or(0);
        let within = |quota: &berth_model::usage::QueueUsage, charge: &berth_model::amounts::Amounts| {
            let each = charge.iter().filter_map(|(resource, asked)| {
                let copies = quota.headroom(resource)?.checked_div(asked)?;
                Some((copies.clamp(0, UNBOUNDED.into()) as u64, resource.to_owned()))
            });
            each.min()
        };
        let mut bound = within(&quota, &shape.charge_on("", largest));
        let mut each = Vec::with_capacity(room.len());
        for (node, copies) in room {
            if quota.limit.is_empty() {
                each.push(*copies);
                continue;
            }
            let charge = shape.charge_on(&node.book.model, card_mib(node));
            let allowed = within(&quota, &charge).filter(|(allowed, _)| allowed < copies);
            let taken = allowed.as_ref().map_or(*copies, |(allowed, _)| *allowed);
            quota.used.add_all(&charge, taken.into());
            each.push(taken);
            // A limit on one model, or cards of several sizes, can allow fewer than it seemed.
            bound = allowed.map(|(_, resource)| (u64::MAX, resource)).or(bound);
        }
        let total = total_copies(each);
        let (copies, limit) = bound.unzip();
        let copies = copies.map(|copies| if copies == u64::MAX { total } else { copies });
        Allowance { queue: queue.to_owned(), copies, limit: limit.unwrap_or_default(), total }
    }
}
