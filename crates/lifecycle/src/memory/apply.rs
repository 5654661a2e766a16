//! Applies a delta to the rows in memory.

use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::time::Timestamp;

use super::MemoryLedger;
use crate::allocation::AllocationRow;
use crate::delta::Delta;
use crate::pod::PodRow;

impl MemoryLedger {
    /// Gives new pods their final names, and moves the usage out of the delta.
    pub(super) fn apply(&mut self, delta: &mut Delta, now: Timestamp) {
        self.apply_pods(delta);
        self.apply_allocations(delta);
        self.apply_nodes_and_queues(delta);
        for (uid, job) in &delta.jobs {
            match job {
                Some(job) => self.insert_job(job.clone()),
                None => self.remove_job(*uid),
            }
        }
        for gang in &delta.gangs_that_lost_members {
            if let Some(binding) = self.state.bindings.get_mut(gang) {
                binding.lost_at = Some(now);
            }
        }
        self.state.ids = delta.ids;
    }

    fn apply_pods(&mut self, delta: &mut Delta) {
        let inherited_arrivals: Vec<_> = (delta.new_pods.iter())
            .filter_map(|pod| Some((pod.row.uid, *self.arrivals.get(&pod.predecessor?)?)))
            .collect();
        for (uid, pod) in &delta.pods {
            if let Some(pod) = pod {
                self.state.put_pod(PodRow::clone(pod));
            } else if let Some(deleted) = self.remove_pod(*uid) {
                self.pod_names.remove(&(deleted.namespace, deleted.name));
            }
        }
        for (uid, template) in &delta.templates {
            self.state.templates.insert(*uid, template.clone());
        }
        self.pod_names.reserve(delta.new_pods.len());
        self.arrivals.reserve(delta.new_pods.len());
        self.state.reserve_pods(delta.new_pods.len());
        for pod in &mut delta.new_pods {
            while pod.can_be_renamed()
                && self.pod_names.contains(&(pod.row.namespace.clone(), pod.row.name.clone()))
            {
                pod.rename();
            }
            self.insert_pod(pod.row.clone(), pod.template.clone());
        }
        self.arrivals.extend(inherited_arrivals);
    }

    fn apply_allocations(&mut self, delta: &Delta) {
        let state = &mut self.state;
        for (id, ended) in &delta.ended_allocations {
            state.remove_allocation(*id);
            state.last_ended_attempts.insert(ended.row.owner.pod, ended.row.owner.attempt);
        }
        for allocation in delta.allocations.values() {
            state.put_allocation(AllocationRow::clone(allocation));
        }
        for (id, reservation) in &delta.reservations {
            match reservation {
                Some(reservation) => state.reservations.insert(*id, reservation.clone()),
                None => state.reservations.remove(id),
            };
        }
        state.plan_version += i64::from(delta.raises_plan_version);
    }

    fn apply_nodes_and_queues(&mut self, delta: &mut Delta) {
        let state = &mut self.state;
        for (node, agent) in &delta.agents {
            match agent {
                Some(agent) => state.agents.insert(node.clone(), agent.clone()),
                None => state.agents.remove(node),
            };
        }
        state.node_specs.extend(delta.node_specs.clone());
        let usage = std::mem::take(&mut delta.usage);
        state.usage.nodes.extend(usage.nodes);
        state.usage.queues.extend(usage.queues);
        state.usage.below.extend(usage.below);
        for id in &delta.removed_nodes {
            let name = state.node_name(*id).to_owned();
            state.node_ids.remove(&name);
            state.node_specs.remove(&name);
            state.usage.nodes.remove(id);
        }
        if !delta.queues.is_empty() {
            state.queues.extend(delta.queues.iter().cloned());
            self.sum_usage_below_queues();
        }
    }

    /// A queue that gets another parent takes its usage along.
    fn sum_usage_below_queues(&mut self) {
        let usage = &mut self.state.usage;
        let mut below: HashMap<String, Amounts> = HashMap::default();
        for (name, queue) in &usage.queues {
            for (ancestor, _) in usage.ancestry(name).skip(1) {
                below.entry(ancestor.to_owned()).or_default().add_all(&queue.used, 1);
            }
        }
        usage.below = below;
    }
}
