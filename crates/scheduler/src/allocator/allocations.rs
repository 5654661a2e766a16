//! The allocations in an allocator's view, indexed by pod, node, gang and priority.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_fairness::LeafId;
use berth_model::allocation::Allocation;
use berth_model::idle::Idle;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::time::Timestamp;
use berth_model::{HashMap, names};
use berth_planner::PodIndex;

/// In eviction costs, a GPU weighs as much as about 33 cores.
const GPU_MICROS_PER_MILLICORE: i128 = 30;

/// A running pod's allocation, with the values that searches read most often.
#[derive(Clone)]
pub struct Running {
    pub allocation: Arc<Allocation>,
    pub pod: PodUid,
    pub leaf: LeafId,
    pub cpu: i128,
    /// Thousandths of compute, over all the pod's cards.
    pub gpu_milli: i128,
    /// [`Allocation::frees_at`], or the estimated end if that is sooner.
    pub frees_at: Option<Timestamp>,
    /// When `frees_at` is due to be estimated again.
    pub estimate_until: Timestamp,
    pub is_terminating: bool,
}

impl Running {
    pub fn new(allocation: Arc<Allocation>, leaf: LeafId) -> Self {
        let placement = &allocation.placement;
        Self {
            pod: allocation.pod,
            leaf,
            cpu: placement.resources.get(names::CPU),
            gpu_milli: placement.cards.iter().map(|card| i128::from(card.milli)).sum(),
            frees_at: allocation.frees_at(),
            estimate_until: Timestamp::ZERO,
            is_terminating: allocation.grace_ends_at.is_some(),
            allocation,
        }
    }

    pub fn size(&self) -> i128 {
        weighted_size(self.placement.gpu_micros, self.cpu)
    }

    fn order_on_node(&self) -> (Timestamp, Reverse<i128>, PodUid) {
        (self.frees_at.unwrap_or(Timestamp::MAX), Reverse(self.size()), self.pod)
    }

    pub fn gives_way(&self) -> bool {
        self.is_evictable() && self.meta.idle.is_some_and(Idle::gives_way)
    }

    pub fn is_movable(&self) -> bool {
        self.is_evictable() && self.meta.movable.is_some()
    }

    pub fn is_evictable(&self) -> bool {
        !self.is_terminating && !self.meta.preemption.non_preemptible
    }
}

/// GPU and CPU as one number. Never zero, since a pod that asks for neither has work to lose too.
pub fn weighted_size(gpu_micros: i128, millicores: i128) -> i128 {
    (gpu_micros + millicores * GPU_MICROS_PER_MILLICORE).max(1)
}

impl std::ops::Deref for Running {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.allocation
    }
}

#[derive(Default)]
pub struct Allocations {
    node_of_pod: HashMap<PodUid, NodeId>,
    /// Each list has the earliest end first, and among equal or unknown ends, the largest pod.
    by_node: HashMap<NodeId, Vec<Running>>,
    by_gang: HashMap<Arc<BindingKey>, BTreeMap<PodUid, Running>>,
    /// How many evictable pods each queue has at each priority.
    evictable: BTreeMap<(LeafId, i32), usize>,
    starts: BTreeSet<(LeafId, Timestamp, PodUid)>,
    pub pod_index: PodIndex,
    /// The evictable pods that are labelled movable.
    movable: BTreeSet<PodUid>,
    /// How many evictable pods give way because they are idle.
    giving_way: usize,
}

impl Allocations {
    pub fn insert(&mut self, running: Running) {
        self.pod_index.count(&running, 1);
        self.giving_way += usize::from(running.gives_way());
        if running.is_movable() {
            self.movable.insert(running.pod);
        }
        if running.is_evictable() {
            *self.evictable.entry((running.leaf, running.meta.priority)).or_default() += 1;
        }
        if let Some(gang) = &running.meta.gang {
            self.by_gang.entry(gang.clone()).or_default().insert(running.pod, running.clone());
        }
        self.starts.insert((running.leaf, running.started_at, running.pod));
        self.node_of_pod.insert(running.pod, running.placement.node);

        let on_node = self.by_node.entry(running.placement.node).or_default();
        let position =
            on_node.partition_point(|other| other.order_on_node() < running.order_on_node());
        on_node.insert(position, running);
    }

    pub fn remove(&mut self, pod: PodUid) -> Option<Running> {
        let node = self.node_of_pod.remove(&pod)?;
        let on_node = self.by_node.get_mut(&node)?;
        let running = on_node.remove(on_node.iter().position(|other| other.pod == pod)?);
        self.pod_index.count(&running, -1);
        self.giving_way -= usize::from(running.gives_way());
        self.movable.remove(&pod);
        self.starts.remove(&(running.leaf, running.started_at, pod));
        if on_node.is_empty() {
            self.by_node.remove(&node);
        }
        let key = (running.leaf, running.meta.priority);
        if running.is_evictable()
            && let Some(count) = self.evictable.get_mut(&key)
        {
            *count -= 1;
            if *count == 0 {
                self.evictable.remove(&key);
            }
        }
        if let Some(gang) = &running.meta.gang {
            let members = self.by_gang.get_mut(gang)?;
            members.remove(&pod);
            if members.is_empty() {
                self.by_gang.remove(gang);
            }
        }
        Some(running)
    }

    /// Calls `estimate` for each pod whose estimate has expired. A gang's list keeps its old estimates.
    pub fn update_estimates(&mut self, now: Timestamp, estimate: impl Fn(&mut Running)) {
        for on_node in self.by_node.values_mut() {
            for running in on_node
                .iter_mut()
                .filter(|running| running.estimate_until <= now && !running.is_terminating)
            {
                estimate(running);
            }
            on_node.sort_unstable_by_key(Running::order_on_node);
        }
    }

    pub fn get(&self, pod: PodUid) -> Option<&Running> {
        self.on(*self.node_of_pod.get(&pod)?).iter().find(|running| running.pod == pod)
    }

    pub fn all(&self) -> impl Iterator<Item = &Running> {
        self.by_node.values().flatten()
    }

    pub fn any_gives_way(&self) -> bool {
        self.giving_way > 0
    }

    pub fn movable(&self) -> impl ExactSizeIterator<Item = &Running> {
        self.movable.iter().map(|pod| self.get(*pod).expect("a movable pod is indexed"))
    }

    pub fn on(&self, node: NodeId) -> &[Running] {
        self.by_node.get(&node).map_or(&[], Vec::as_slice)
    }

    /// A gang's members, including terminating ones.
    pub fn of_gang<'a>(&'a self, gang: &BindingKey) -> impl Iterator<Item = &'a Running> + use<'a> {
        self.by_gang.get(gang).into_iter().flat_map(BTreeMap::values)
    }

    /// The latest start before `time`, among the queue's pods that still run.
    pub fn last_start_before(&self, leaf: LeafId, time: Timestamp) -> Option<Timestamp> {
        let first = PodUid(Default::default());
        let mut earlier = self.starts.range((leaf, Timestamp::ZERO, first)..(leaf, time, first));
        earlier.next_back().map(|(_, started_at, _)| *started_at)
    }

    /// The lowest priority among the queue's evictable pods.
    pub fn lowest_priority(&self, leaf: LeafId) -> Option<i32> {
        let mut in_queue = self.evictable.range((leaf, i32::MIN)..=(leaf, i32::MAX));
        in_queue.next().map(|((_, priority), _)| *priority)
    }
}
