//! The state as a transition has changed it so far. A row is copied into the delta when it changes.

use std::sync::Arc;

use berth_model::HashMap;
use berth_model::allocation::{AllocationId, AllocationMeta};
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::{PodPhase, PodUid};
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use berth_model::usage::ClusterUsage;

use crate::allocation::{AllocationRow, AllocationState, Executor, is_same_size};
use crate::delta::Delta;
use crate::pod::PodRow;
use crate::state::{State, phase};

pub(super) struct Overlay<'s> {
    pub state: &'s State,
    pub now: Timestamp,
    pub delta: Delta,
    new_allocations: HashMap<PodUid, AllocationId>,
    /// See [`Self::can_grow`].
    pub grown_usage: Option<ClusterUsage>,
}

impl<'s> Overlay<'s> {
    pub fn new(state: &'s State, now: Timestamp) -> Self {
        let delta = Delta { ids: state.ids, ..Delta::default() };
        Self { state, now, delta, new_allocations: HashMap::default(), grown_usage: None }
    }

    /// Pods that this transition creates are not found.
    pub fn pod(&self, uid: PodUid) -> Option<&PodRow> {
        self.delta.pods.get(&uid).map_or(self.state.pod(uid), Option::as_deref)
    }

    pub fn pod_mut(&mut self, uid: PodUid) -> Option<&mut PodRow> {
        let stored = self.state.pod(uid)?;
        self.delta.pods.entry(uid).or_insert_with(|| Some(Box::new(stored.clone()))).as_deref_mut()
    }

    pub fn allocation(&self, pod: PodUid) -> Option<&AllocationRow> {
        if let Some(id) = self.new_allocations.get(&pod) {
            return self.delta.allocations.get(id).map(Box::as_ref);
        }
        let stored = self.state.allocation_of(pod)?;
        if self.delta.ended_allocations.contains_key(&stored.id) {
            return None;
        }
        self.delta.allocations.get(&stored.id).map(Box::as_ref).or(Some(stored))
    }

    pub fn allocation_mut(&mut self, pod: PodUid) -> Option<&mut AllocationRow> {
        let id = self.allocation(pod)?.id;
        if !self.delta.allocations.contains_key(&id) {
            self.delta.allocations.insert(id, Box::new(self.state.allocation(id)?.clone()));
        }
        self.delta.allocations.get_mut(&id).map(Box::as_mut)
    }

    /// The allocation of just that attempt. A late report of an earlier one finds nothing.
    pub fn allocation_of_run(&self, run: RunId) -> Option<&AllocationRow> {
        self.allocation(run.pod).filter(|allocation| allocation.owner == run)
    }

    pub fn phase(&self, pod: PodUid) -> Option<PodPhase> {
        Some(phase(self.pod(pod)?, self.allocation(pod)))
    }

    /// Whether the pod has an allocation, and has not been asked to stop.
    pub fn is_placed(&self, pod: PodUid) -> bool {
        self.allocation(pod).is_some_and(AllocationRow::is_placed)
    }

    pub fn allocations_on(&self, node: &str) -> impl Iterator<Item = &AllocationRow> + use<'_> {
        let node = self.state.node_ids.get(node).copied();
        let pods = node.into_iter().flat_map(|node| self.state.pods_on(node));
        pods.filter_map(|pod| self.allocation(pod))
    }

    /// Gives a waiting pod an allocation. The caller has added it to the usage.
    pub fn allocate(
        &mut self,
        uid: PodUid,
        queue: Arc<str>,
        placement: Placement,
        meta: AllocationMeta,
    ) -> &mut AllocationRow {
        let id = self.delta.ids.allocation();
        let pod = self.pod(uid).expect("only a waiting pod is allocated");
        let executor = if pod.is_mirrored {
            Executor::Kubelet
        } else if self.delta.usage.nodes[&placement.node].has_agent() {
            Executor::Agent
        } else {
            Executor::None
        };
        let allocation = AllocationRow {
            id,
            owner: RunId { pod: uid, attempt: pod.attempt },
            state: AllocationState::Placed,
            executor,
            queue,
            placement,
            meta,
            started_at: self.now,
            ends_at: pod.duration.map(|duration| self.now + duration),
            eviction: None,
            plugin_allocations: None,
            devices: None,
            status: None,
            resize: None,
        };
        self.new_allocations.insert(uid, id);
        self.delta.allocations.entry(id).or_insert(Box::new(allocation))
    }

    /// Copies the usage of a node into the delta, where it may then be changed.
    pub fn copy_node_usage(&mut self, node: NodeId) {
        if let Some(usage) = self.state.usage.nodes.get(&node) {
            self.delta.usage.nodes.entry(node).or_insert_with(|| usage.clone());
        }
    }

    /// Copies the usage of a queue and its ancestors into the delta, where it may then be changed.
    pub fn copy_queue_usage(&mut self, queue: &str) {
        for (name, usage) in self.state.usage.ancestry(queue) {
            if self.delta.usage.queues.contains_key(name) {
                return;
            }
            if let Some(usage) = usage {
                self.delta.usage.queues.insert(name.to_owned(), usage.clone());
            }
            if let Some(below) = self.state.usage.below.get(name) {
                self.delta.usage.below.insert(name.to_owned(), below.clone());
            }
        }
    }

    /// Derives the change of usage from the allocations that ended or were resized.
    pub fn into_delta(self) -> Delta {
        let Self { state, mut delta, .. } = self;
        let update = &mut delta.follow_ups.usage;
        for old in delta.ended_allocations.keys().filter_map(|id| state.allocation(*id)) {
            update.released.push((old.queue.clone(), old.placement.clone()));
            let shared = old.placement.charged_shared_claims().filter_map(|claim| claim.shared);
            delta.follow_ups.shared_claims.extend(shared.map(|uid| (old.placement.node, uid)));
        }
        for new in delta.allocations.values() {
            if let Some(old) = state.allocation(new.id)
                && !is_same_size(&old.placement, &new.placement)
            {
                update.released.push((old.queue.clone(), old.placement.clone()));
                update.charged.push((new.queue.clone(), new.placement.clone()));
            }
        }
        delta.usage.nodes.retain(|id, usage| state.usage.nodes[id] != *usage);
        delta.usage.queues.retain(|name, usage| state.usage.queues[name] != *usage);
        delta
    }
}
