//! The capacity on which no guarantee can be served.

use berth_fairness::UnusableCapacity;
use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::node::Capacity;

use super::View;

impl View {
    /// The unusable capacity, as seen by a pod with `constraints`. A non-preemptible pod may not
    /// count on a tainted node to serve others' guarantees, unless the pod could run there itself.
    pub fn unusable(&self, constraints: &Constraints, non_preemptible: bool) -> UnusableCapacity {
        let mut unusable = UnusableCapacity::default();
        if !self.tree.depends_on_unusable(non_preemptible) {
            return unusable;
        }
        for node in self.restricted_nodes.iter().filter_map(|id| self.planner.node(*id)) {
            let is_out = node.spec.is_out_of_service();
            if !is_out && (!non_preemptible || constraints.tolerates_taints_of(&node.spec)) {
                continue;
            }
            let mut left = Capacity::of([&node.usage]).amounts;
            let staying =
                || self.allocations.on(node.id).iter().filter(|running| !running.is_terminating);
            for running in staying().filter(|running| running.meta.preemption.non_preemptible) {
                left.add_all(&running.placement.charge(), -1);
            }
            unusable.on_ineligible_nodes.add_all(&left, 1);
            if is_out {
                for running in staying().filter(|running| running.is_evictable()) {
                    left.add_all(&running.placement.charge(), -1);
                }
                unusable.idle.add_all(&left, 1);
            }
        }
        unusable
    }

    pub(super) fn update_restrictions(&mut self, node: &NodeState) {
        if node.spec.is_out_of_service() || !node.spec.taints.is_empty() {
            self.restricted_nodes.insert(node.id);
        } else {
            self.restricted_nodes.remove(&node.id);
        }
    }
}
