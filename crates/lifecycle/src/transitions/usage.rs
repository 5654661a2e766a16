//! The usage of nodes and queues, and the allocations of prebound pods, which depend on it.

use std::sync::Arc;

use berth_model::allocation::AllocationMeta;
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::pod::PodPhase;
use berth_model::prebound::place_prebound;
use berth_model::reason::counted;
use berth_model::request::Removal;
use berth_model::usage::NodeUsage;

use super::overlay::Overlay;
use crate::command::{PreboundPod, UsageUpdate};
use crate::rejection::Rejection;

impl Overlay<'_> {
    pub fn update_usage(&mut self, update: UsageUpdate) -> Result<(), Rejection> {
        for (name, inventory) in &update.nodes {
            let (_, node) = self.node_usage_mut(name);
            match inventory {
                Some(inventory) => node.set_inventory(inventory),
                None => node.generation += 1,
            }
        }
        for (name, spec) in &update.queues {
            self.copy_queue_usage(name);
            if let Some(queue) = self.delta.usage.queues.get_mut(name) {
                queue.limit = spec.limit.clone();
                queue.parent = spec.parent.clone();
            }
        }
        self.delta.queues = update.queues;

        for (queue, placement) in update.charged.iter().chain(&update.released) {
            self.copy_queue_usage(queue);
            self.copy_node_usage(placement.node);
        }
        for (queue, placement) in &update.charged {
            self.delta.usage.record(queue, placement);
        }
        for (queue, placement) in &update.released {
            self.delta.usage.release(queue, placement);
        }
        for pod in &update.prebound {
            self.allocate_prebound(pod);
        }
        // A pod may have joined a claim between the passing on of its charge and the node's lock.
        for (_, placement) in &update.released {
            let node = self.delta.usage.nodes.get(&placement.node);
            let Some(bookings) = node.and_then(|node| node.bookings.as_ref()) else { continue };
            let uncharged =
                placement.charged_shared_claims().filter(|it| bookings.is_uncharged(it));
            let uncharged = uncharged.filter_map(|claim| Some((placement.node, claim.shared?)));
            self.delta.follow_ups.shared_claims.extend(uncharged);
        }
        for removal in &update.removed_nodes {
            self.remove_node_usage(removal)?;
        }
        Ok(())
    }

    fn node_usage_mut(&mut self, name: &str) -> (NodeId, &mut NodeUsage) {
        let id = self.state.node_ids[name];
        self.copy_node_usage(id);
        let usage = self.delta.usage.nodes.get_mut(&id);
        (id, usage.expect("a ledger makes a usage row for each node that is named"))
    }

    fn allocate_prebound(&mut self, pod: &PreboundPod) {
        if self.phase(pod.uid) != Some(PodPhase::Waiting) {
            return;
        }
        let is_mirrored = self.pod(pod.uid).is_some_and(|row| row.is_mirrored);
        let (node, usage) = self.node_usage_mut(&pod.node);
        if is_mirrored {
            usage.expect_cards(&pod.named_cards);
        }
        let placement =
            place_prebound(node, usage, &pod.lane.shape, &pod.named_cards, &pod.allocated_claims);
        let queue: Arc<str> = self.state.queue_to_charge(&pod.lane).into();
        self.copy_queue_usage(&queue);
        self.delta.usage.record(&queue, &placement);
        let meta = AllocationMeta::of_prebound(&pod.lane, pod.priority);
        self.allocate(pod.uid, queue, placement, meta);
        if pod.is_terminating {
            self.mark_terminating(pod.uid, &pod.lane);
        }
    }

    /// The usage is locked by now, so no pod can be placed on the node after this check.
    fn remove_node_usage(&mut self, removal: &Removal) -> Result<(), Rejection> {
        let (id, usage) = self.node_usage_mut(&removal.key.name);
        let running = usage.used.get(names::PODS);
        if running > 0 {
            let cause = format!(
                "is in use by {}; delete them first, or pass --force to fail them",
                counted(running, "running pod")
            );
            return Err(FieldError::new("", cause).in_object(removal.index, &removal.key).into());
        }
        self.delta.usage.nodes.remove(&id);
        self.delta.removed_nodes.push(id);
        Ok(())
    }
}
