//! The nodes that no guarantee can be served on.

use berth_fairness::Unusable;
use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::node::Capacity;

use super::view::View;

impl View {
    /// For a pod with these `constraints`. One that cannot be evicted may not count on a tainted
    /// node to serve others' guarantees either, unless it could run there itself.
    pub fn unusable(&self, constraints: &Constraints, non_preemptible: bool) -> Unusable {
        let mut unusable = Unusable::default();
        if !self.tree.minds_unusable(non_preemptible) {
            return unusable;
        }
        for node in self.restricted_nodes.iter().filter_map(|id| self.planner.node(*id)) {
            let is_out = node.spec.is_out_of_service();
            if !is_out && (!non_preemptible || constraints.tolerates_taints_of(&node.spec)) {
                continue;
            }
            let mut left = Capacity::of([&node.book]).amounts;
            let staying = || self.claims.on(node.id).iter().filter(|claim| !claim.is_leaving);
            for claim in staying().filter(|claim| claim.terms.preemption.non_preemptible) {
                left.add_all(&claim.placement.charge(), -1);
            }
            unusable.reclaimable.add_all(&left, 1);
            if is_out {
                for claim in staying().filter(|claim| !claim.terms.preemption.non_preemptible) {
                    left.add_all(&claim.placement.charge(), -1);
                }
                unusable.idle.add_all(&left, 1);
            }
        }
        unusable
    }

    pub(super) fn note_restrictions(&mut self, node: &NodeState) {
        if node.spec.is_out_of_service() || !node.spec.taints.is_empty() {
            self.restricted_nodes.insert(node.id);
        } else {
            self.restricted_nodes.remove(&node.id);
        }
    }
}
