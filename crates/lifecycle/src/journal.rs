//! What a transaction touched, derived from its deltas. Services read those objects afresh.

use std::collections::BTreeSet;

use berth_model::allocation::Admission;
use berth_model::changes::Churn;
use berth_model::idle::Idle;
use berth_model::inter_pod::ChangedPods;
use berth_model::node::NodeId;
use berth_model::pod::{PodPhase, PodUid};
use berth_model::queue::BindingKey;
use berth_model::reservation::ReservationId;
use berth_model::usage::NodeUsage;
use serde::{Deserialize, Serialize};

use crate::allocation::{AllocationRow, is_same_size};
use crate::delta::Delta;
use crate::state::State;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JournalEntry {
    pub touched: Touched,
    /// The pods whose row, allocation or reservation changed. One may be listed twice.
    pub pods: Vec<PodUid>,
    pub counts: Counts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Touched {
    /// Readers must read everything afresh.
    pub everything: bool,
    pub nodes: BTreeSet<NodeId>,
    /// The nodes that may now take more.
    #[serde(rename = "eased_nodes")]
    pub freed_nodes: BTreeSet<NodeId>,
    /// The nodes whose usage is as it was, but where a pod must stop, or has been interrupted.
    pub evicting_nodes: BTreeSet<NodeId>,
    pub queues: BTreeSet<String>,
    /// The queues that may now take more.
    #[serde(rename = "eased_queues")]
    pub freed_queues: BTreeSet<String>,
    pub bindings: BTreeSet<BindingKey>,
    #[serde(rename = "holds")]
    pub reservations: BTreeSet<ReservationId>,
    /// Nodes came, went or changed.
    pub inventory: bool,
    /// Some of the entry's pods have allocations that changed.
    #[serde(rename = "claims")]
    pub allocations: bool,
    /// Jobs came, went or made progress.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub jobs: bool,
    /// Pod assignment rules changed.
    pub rules: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub advance_reservations: bool,
    /// Some pod has become idle, and gives way to waiting work.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub idle_pods: bool,
    /// Some of the entry's pods were added or edited.
    pub pod_labels: bool,
    #[serde(rename = "turnover")]
    pub churn: Churn,
    #[serde(rename = "neighbours", skip_serializing_if = "ChangedPods::is_empty")]
    pub changed_pods: ChangedPods,
}

/// How the totals of `berth status` change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub waiting: i64,
    pub finished: i64,
    pub nodes: i64,
    pub gpus: i64,
}

impl Touched {
    pub fn merge(&mut self, other: Self) {
        self.everything |= other.everything;
        unite(&mut self.nodes, other.nodes);
        unite(&mut self.freed_nodes, other.freed_nodes);
        unite(&mut self.evicting_nodes, other.evicting_nodes);
        unite(&mut self.queues, other.queues);
        unite(&mut self.freed_queues, other.freed_queues);
        unite(&mut self.bindings, other.bindings);
        unite(&mut self.reservations, other.reservations);
        self.inventory |= other.inventory;
        self.allocations |= other.allocations;
        self.jobs |= other.jobs;
        self.rules |= other.rules;
        self.advance_reservations |= other.advance_reservations;
        self.idle_pods |= other.idle_pods;
        self.pod_labels |= other.pod_labels;
        self.churn.started += other.churn.started;
        self.churn.ended += other.churn.ended;
        self.changed_pods.merge(&other.changed_pods);
    }

    fn add_usage_of(&mut self, allocation: &AllocationRow) {
        self.allocations = true;
        self.nodes.insert(allocation.placement.node);
        if !self.queues.contains(&*allocation.queue) {
            self.queues.insert(allocation.queue.to_string());
        }
    }

    fn add_freed_by(&mut self, allocation: &AllocationRow) {
        self.add_usage_of(allocation);
        self.freed_nodes.insert(allocation.placement.node);
        if !self.freed_queues.contains(&*allocation.queue) {
            self.freed_queues.insert(allocation.queue.to_string());
        }
    }

    fn add_new(&mut self, allocation: &AllocationRow) {
        self.add_usage_of(allocation);
        if allocation.meta.admission == Admission::Prebound {
            self.changed_pods.add(&allocation.meta.attributes);
        } else {
            self.churn.started += 1;
        }
        if !allocation.is_placed() {
            self.evicting_nodes.insert(allocation.placement.node);
        }
    }

    fn add_changed(&mut self, before: &AllocationRow, after: &AllocationRow) {
        let node = after.placement.node;
        if before.state != after.state || before.ends_at != after.ends_at {
            self.allocations = true;
            self.evicting_nodes.insert(node);
        }
        let resize_step = |allocation: &AllocationRow| {
            allocation
                .resize
                .as_ref()
                .map_or((0, false), |resize| (resize.number, resize.is_pending()))
        };
        if !is_same_size(&before.placement, &after.placement)
            || resize_step(before) != resize_step(after)
        {
            self.add_freed_by(after);
        }
        if before.meta.attributes != after.meta.attributes || before.meta.gang != after.meta.gang {
            self.allocations = true;
            self.nodes.insert(node);
            self.freed_nodes.insert(node);
            self.changed_pods.add(&before.meta.attributes);
            self.changed_pods.add(&after.meta.attributes);
        }
        if before.meta.idle != after.meta.idle {
            self.allocations = true;
            self.idle_pods |= after.meta.idle.is_some_and(Idle::gives_way);
        }
        if before.plugin_allocations != after.plugin_allocations {
            self.freed_nodes.insert(node);
        }
    }
}

/// Most journal entries are merged into an empty one, which needs no copying.
fn unite<T: Ord>(set: &mut BTreeSet<T>, more: BTreeSet<T>) {
    if set.is_empty() {
        *set = more;
    } else {
        set.extend(more);
    }
}

impl Counts {
    fn add_pod(&mut self, phase: Option<PodPhase>, sign: i64) {
        match phase {
            Some(PodPhase::Waiting) => self.waiting += sign,
            Some(PodPhase::Finished(_)) => self.finished += sign,
            Some(PodPhase::Placed | PodPhase::Terminating) | None => {}
        }
    }

    /// A node that only prebound pods have named has no generation, and does not count.
    fn add_node(&mut self, node: &NodeUsage, sign: i64) {
        self.nodes += sign * i64::from(node.generation > 0);
        self.gpus += sign * node.present_cards() as i64;
    }
}

impl JournalEntry {
    /// Adds what `delta` does to `before`, the state that it was made from.
    pub fn add(&mut self, before: &State, delta: &Delta) {
        self.add_pods(before, delta);
        self.add_allocations(before, delta);
        self.add_reservations(before, delta);
        self.add_nodes_and_queues(before, delta);

        self.touched.bindings.extend(delta.gangs_that_lost_members.iter().cloned());
        self.touched.jobs |= !delta.jobs.is_empty();
        // A binding's view counts the pods of its Job that have succeeded.
        for job in delta.jobs.values().flatten() {
            if let Some(binding) = &job.spec.binding {
                let namespace = &job.template.lane.namespace;
                self.touched.bindings.insert(BindingKey::new(namespace, &binding.name));
            }
        }
    }

    fn add_pods(&mut self, before: &State, delta: &Delta) {
        let allocated: berth_model::HashMap<PodUid, &AllocationRow> =
            delta.allocations.values().map(|row| (row.owner.pod, row.as_ref())).collect();
        for pod in &delta.new_pods {
            self.pods.push(pod.row.uid);
            let allocation = allocated.get(&pod.row.uid).copied();
            self.counts.add_pod(Some(crate::state::phase(&pod.row, allocation)), 1);
        }
        self.touched.pod_labels |= !(delta.new_pods.is_empty() && delta.templates.is_empty());

        let ended = delta.ended_allocations.values().map(|ended| &ended.row);
        let mut changed: Vec<PodUid> = delta.pods.keys().copied().collect();
        changed.extend(
            ended.chain(delta.allocations.values().map(Box::as_ref)).map(|row| row.owner.pod),
        );
        changed.sort_unstable();
        changed.dedup();
        for &uid in &changed {
            let pod = delta.pods.get(&uid).map_or(before.pod(uid), Option::as_deref);
            let kept = before
                .allocation_of(uid)
                .filter(|row| !delta.ended_allocations.contains_key(&row.id));
            let allocation = allocated.get(&uid).copied().or(kept);
            self.counts.add_pod(before.phase_of(uid), -1);
            self.counts.add_pod(pod.map(|pod| crate::state::phase(pod, allocation)), 1);
        }
        self.pods.extend(changed);
    }

    fn add_allocations(&mut self, before: &State, delta: &Delta) {
        for allocation in delta.allocations.values() {
            match before.allocation(allocation.id) {
                Some(old) => self.touched.add_changed(old, allocation),
                None => self.touched.add_new(allocation),
            }
        }
        for ended in delta.ended_allocations.values() {
            self.touched.add_freed_by(&ended.row);
            self.touched.churn.ended += 1;
            self.touched.changed_pods.add(&ended.row.meta.attributes);
        }
    }

    fn add_reservations(&mut self, before: &State, delta: &Delta) {
        // Allocators read the plan version along with allocations.
        self.touched.allocations |= delta.raises_plan_version;
        for (id, new) in &delta.reservations {
            self.touched.reservations.insert(*id);
            let old = before.reservations.get(id);
            for (_, placement) in old.iter().flat_map(|old| &old.members) {
                self.touched.freed_nodes.insert(placement.node);
            }
            let members = old.into_iter().chain(new).flat_map(|reservation| &reservation.members);
            self.pods.extend(members.map(|(uid, _)| *uid));
        }
    }

    fn add_nodes_and_queues(&mut self, before: &State, delta: &Delta) {
        let changed = delta.usage.nodes.iter().map(|(id, usage)| (*id, Some(usage)));
        let removed = delta.removed_nodes.iter().map(|id| (*id, None));
        for (id, new) in changed.chain(removed) {
            let old = &before.usage.nodes[&id];
            if new.is_some_and(|new| new.generation == old.generation) {
                continue;
            }
            self.touched.inventory = true;
            self.touched.nodes.insert(id);
            // Even if the node is gone: whoever has a reservation on it must learn that.
            self.touched.freed_nodes.insert(id);
            self.counts.add_node(old, -1);
            if let Some(new) = new {
                self.counts.add_node(new, 1);
            }
        }
        for (name, _) in &delta.queues {
            self.touched.queues.insert(name.clone());
            self.touched.freed_queues.insert(name.clone());
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
