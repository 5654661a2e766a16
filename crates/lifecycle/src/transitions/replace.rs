//! A suspended workload waits as placeholders. Its pods replace them, and are replaced by them
//! again if the workload is evicted.

use std::sync::Arc;

use berth_model::allocation::AllocationMeta;
use berth_model::placement::Placement;
use berth_model::run::RunId;

use super::overlay::Overlay;
use crate::allocation::AllocationRow;
use crate::command::Replacement;

impl Overlay<'_> {
    pub fn replace(&mut self, replacements: &[Replacement]) {
        for replacement in replacements {
            let Replacement { old, new, .. } = replacement;
            let evictions = self.pod(*old).map(|pod| pod.evictions);
            let was_idle = self.evicted_as_idle(*old).is_some()
                || self.pod(*old).is_some_and(|pod| pod.gates.was_idle);
            // The new pod exists if this write is a repeat.
            let is_new = self.pod(new.uid).is_none();
            if let Some(allocation) = is_new.then(|| self.hand_over(replacement)).flatten() {
                self.release(*old);
                self.delta.pods.insert(*old, None);
                let charge = (allocation.queue.clone(), allocation.placement.clone());
                self.delta.follow_ups.usage.charged.push(charge);
                self.delta.allocations.insert(allocation.id, Box::new(allocation));
            } else {
                self.remove_mirrored(&[*old], &[]);
            }
            if is_new {
                let mut new = new.clone();
                if was_idle {
                    Arc::make_mut(&mut new.template).gates.was_idle = true;
                }
                let created = self.create_mirrored(&new);
                created.predecessor = evictions.map(|_| *old);
                created.row.evictions = evictions.unwrap_or(0);
            }
        }
    }

    /// The old pod's allocation as the new pod's, if it can have it.
    fn hand_over(&mut self, replacement: &Replacement) -> Option<AllocationRow> {
        let old = self.allocation(replacement.old).filter(|old| old.is_placed())?.clone();
        let template = &replacement.new.template;
        let shape = &template.lane.shape;
        let placement = Placement { resources: shape.resources.clone(), ..old.placement.clone() };
        let fits = replacement.takes_allocation
            && (!replacement.outgrows(&old.placement) || self.can_grow(&old, &placement));
        fits.then(|| AllocationRow {
            id: self.delta.ids.allocation(),
            owner: RunId { pod: replacement.new.uid, attempt: 0 },
            placement,
            meta: AllocationMeta {
                gang: template.lane.gang(),
                preemption: shape.preemption,
                attributes: shape.attributes.clone(),
                movable: shape.preemption.is_movable.then(|| shape.clone()),
                ..old.meta.clone()
            },
            started_at: self.now,
            ends_at: template.duration.map(|duration| self.now + duration),
            devices: None,
            status: None,
            ..old
        })
    }

    /// Checks on a copy of the usage, which counts this command's earlier growth. The usage itself
    /// changes with the transaction's other changes of usage, and stays locked until then.
    fn can_grow(&mut self, old: &AllocationRow, grown: &Placement) -> bool {
        let usage = self.grown_usage.get_or_insert_with(|| self.state.usage.clone());
        let Some(node) = usage.nodes.get(&grown.node) else { return false };
        let grown = Placement { generation: node.generation, ..grown.clone() };
        usage.release(&old.queue, &old.placement);
        let fits = usage.admits(&old.queue, &grown);
        usage.record(&old.queue, if fits { &grown } else { &old.placement });
        fits
    }
}
