//! The queue tree and the order of waiting pods, as queue-binding would see them now.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_fairness::{QueueTree, Rank};
use berth_model::HashMap;
use berth_model::amounts::Amounts;

use berth_model::queue::BindingKey;
use berth_scheduler::queueing::take_turns;

use super::{Pod, World};

impl World<'_> {
    pub(crate) fn queue_tree(&self) -> QueueTree {
        let start = &self.scenario.start;
        let queues: Vec<_> =
            start.catalog.queues.keys().filter_map(|name| self.queue_state(name)).collect();
        let mut tree = QueueTree::new(&queues, self.capacity.amounts.clone());
        for allocation in self.allocations() {
            let leaf = tree.leaf_or_unknown(&allocation.queue);
            tree.charge(
                leaf,
                &allocation.placement.charge(),
                allocation.meta.preemption.non_preemptible,
                1,
            );
        }
        tree
    }

    /// The rank of each waiting pod, by pod number. A gang's members have the gang's priority.
    pub(crate) fn ranks(&self, tree: &QueueTree) -> BTreeMap<usize, Rank> {
        let mut gang_priorities: HashMap<Arc<BindingKey>, i32> = HashMap::default();
        for pod in self.pods.iter().filter(|pod| pod.outcome.is_none()) {
            let Some(key) = pod.lane.gang() else { continue };
            let binding = self.scenario.bindings.get(&key);
            let priority = binding.and_then(|binding| binding.priority).unwrap_or(pod.priority);
            let highest = gang_priorities.entry(key).or_insert(priority);
            *highest = priority.max(*highest);
        }
        let waiting = self.pods.iter().enumerate().filter(|(_, pod)| pod.is_waiting());
        let rank = |(number, pod): (usize, &Pod)| {
            let cap = tree.max_priority(tree.leaf_or_unknown(&pod.queue)).unwrap_or(i32::MAX);
            let priority = pod.lane.gang().map_or(pod.priority, |key| gang_priorities[&key]);
            (number, Rank::new(priority.min(cap), number as i64))
        };
        self.in_turns(waiting.map(rank))
    }

    /// Renumbers the ranks of each queue's pods, so that its people alternate.
    fn in_turns(&self, ranks: impl Iterator<Item = (usize, Rank)>) -> BTreeMap<usize, Rank> {
        let mut queues: BTreeMap<&str, BTreeMap<&str, BTreeMap<Rank, usize>>> = BTreeMap::new();
        for (number, rank) in ranks {
            let Pod { queue, lane, .. } = &self.pods[number];
            let spec = self.scenario.start.catalog.queues.get(&**queue);
            let person = lane.person(spec.map(|spec| spec.order).unwrap_or_default());
            queues.entry(queue).or_default().entry(person).or_default().insert(rank, number);
        }
        let mut in_turns = BTreeMap::new();
        for people in queues.into_values() {
            let mut places: Vec<Rank> = people.values().flat_map(BTreeMap::keys).copied().collect();
            places.sort_unstable();
            let people = people.into_values().map(|pods| (0, pods.into_iter())).collect();
            let order = take_turns(people, |number| {
                self.pods[*number].lane.shape.gpu_milli().max(1) as u64
            });
            in_turns.extend(order.map(|(_, number)| number).zip(places));
        }
        in_turns
    }

    /// What a quota would count for these pods on the cluster's largest cards.
    pub(crate) fn charge_of(&self, pods: &[usize]) -> Amounts {
        let mut total = Amounts::default();
        for pod in pods {
            total.add_all(&self.pods[*pod].lane.shape.charge_on("", self.largest_card_mib), 1);
        }
        total
    }
}
