//! The claims in an allocator's view, by pod, node, gang and priority.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_fairness::Seat;
use berth_model::allocation::Allocation;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::time::Timestamp;
use berth_model::{HashMap, names};

/// In comparing losses, a GPU weighs as much as about 33 cores.
const GPU_MICROS_PER_MILLICORE: i128 = 30;

/// A claim, with what searches ask of it most.
#[derive(Clone)]
pub struct Running {
    pub claim: Arc<Allocation>,
    pub seat: Seat,
    pub cpu: i128,
    /// Thousandths of compute, over all its cards.
    pub gpu_milli: i128,
    /// See [`Allocation::frees`].
    pub frees: Option<Millis>,
    pub is_leaving: bool,
}

impl Running {
    pub fn new(claim: Arc<Allocation>, seat: Seat) -> Self {
        let cpu = claim.placement.resources.get(names::CPU);
        let gpu_milli = claim.placement.cards.iter().map(|card| i128::from(card.milli)).sum();
        Self {
            frees: claim.frees(),
            is_leaving: claim.leaves.is_some(),
            claim,
            seat,
            cpu,
            gpu_milli,
        }
    }

    pub fn size(&self) -> i128 {
        size_of(self.claim.placement.gpu_micros, self.cpu)
    }
}

/// Never zero, since a pod that asks for neither has work to lose too.
pub fn size_of(gpu_micros: i128, millicores: i128) -> i128 {
    (gpu_micros + millicores * GPU_MICROS_PER_MILLICORE).max(1)
}

impl std::ops::Deref for Running {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.claim
    }
}

#[derive(Default)]
pub struct Claims {
    nodes: HashMap<PodUid, NodeId>,
    /// Those that free soonest first, and of those with no known end, the largest.
    on_node: HashMap<NodeId, Vec<Running>>,
    of_gang: HashMap<Arc<BindingKey>, BTreeMap<PodUid, Running>>,
    /// How many claims that could be evicted each seat has at each priority.
    evictable: BTreeMap<(Seat, i32), usize>,
    starts: BTreeSet<(Seat, Millis, PodUid)>,
    pub neighbourhood: berth_planner::Neighbourhood,
}

pub fn is_evictable(claim: &Allocation) -> bool {
    claim.leaves.is_none() && !claim.terms.preemption.non_preemptible
}

impl Claims {
    pub fn insert(&mut self, running: Running) {
        self.neighbourhood.count(&running, 1);
        if is_evictable(&running) {
            *self.evictable.entry((running.seat, running.terms.priority)).or_default() += 1;
        }
        if let Some(gang) = &running.terms.gang {
            self.of_gang.entry(gang.clone()).or_default().insert(running.pod, running.clone());
        }
        self.starts.insert((running.seat, running.started, running.pod));
        self.nodes.insert(running.pod, running.placement.node);
        let order = |own: &Running| (own.frees.unwrap_or(Millis::MAX), -own.size(), own.pod);
        let neighbours = self.on_node.entry(running.placement.node).or_default();
        neighbours
            .insert(neighbours.partition_point(|other| order(other) < order(&running)), running);
    }

    pub fn remove(&mut self, pod: PodUid) -> Option<Running> {
        let node = self.nodes.remove(&pod)?;
        let neighbours = self.on_node.get_mut(&node)?;
        let running = neighbours.remove(neighbours.iter().position(|other| other.pod == pod)?);
        self.neighbourhood.count(&running, -1);
        self.starts.remove(&(running.seat, running.started, pod));
        if neighbours.is_empty() {
            self.on_node.remove(&node);
        }
        let key = (running.seat, running.terms.priority);
        if let Some(count) = self.evictable.get_mut(&key).filter(|_| is_evictable(&running)) {
            *count -= 1;
            if *count == 0 {
                self.evictable.remove(&key);
            }
        }
        if let Some(gang) = &running.terms.gang {
            let members = self.of_gang.get_mut(gang)?;
            members.remove(&pod);
            if members.is_empty() {
                self.of_gang.remove(gang);
            }
        }
        Some(running)
    }

    pub fn get(&self, pod: PodUid) -> Option<&Running> {
        self.on(*self.nodes.get(&pod)?).iter().find(|running| running.pod == pod)
    }

    pub fn all(&self) -> impl Iterator<Item = &Running> {
        self.on_node.values().flatten()
    }

    pub fn on(&self, node: NodeId) -> &[Running] {
        self.on_node.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Those that are leaving too.
    pub fn of_gang<'a>(&'a self, gang: &BindingKey) -> impl Iterator<Item = &'a Running> + use<'a> {
        self.of_gang.get(gang).into_iter().flat_map(BTreeMap::values)
    }

    /// Among the seat's pods that still run.
    pub fn last_start_before(&self, seat: Seat, time: Millis) -> Option<Millis> {
        let first = PodUid(Default::default());
        let mut earlier = self.starts.range((seat, 0, first)..(seat, time, first));
        earlier.next_back().map(|(_, started, _)| *started)
    }

    pub fn lowest_priority(&self, seat: Seat) -> Option<i32> {
        let mut of_seat = self.evictable.range((seat, i32::MIN)..=(seat, i32::MAX));
        of_seat.next().map(|((_, priority), _)| *priority)
    }
}
