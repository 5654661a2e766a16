//! What an allocator knows of the cluster, kept in step with the ledger and with the allocator's plans.

mod advance;
mod estimates;
mod reserved;
mod unusable;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_fairness::QueueTree;
use berth_model::HashMap;
use berth_model::allocation::{Allocation, Eviction, EvictionCause};
use berth_model::batch::PlannedGroup;
use berth_model::changes::{Changes, Churn, NodeState, QueueState};
use berth_model::durations::{PastRun, RunHistory};
use berth_model::node::{Capacity, NodeId};
use berth_model::placement::Placement;
use berth_model::pod::PodUid;
use berth_model::queue::{Binding, BindingKey};
use berth_model::reservation::Reservation;
use berth_model::shape::{FitKey, PreemptionPolicy};
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_planner::Planner;

use self::advance::AdvanceReservations;
use super::Options;
use super::allocations::{Allocations, Running};
use super::failure_cache::FailureCache;
use super::reservations::Reservations;

pub struct View {
    pub options: Options,
    pub now: Timestamp,
    pub plan_version: i64,
    /// The planner sees reserved capacity as in use.
    pub planner: Planner,
    /// The usage of each node that has reservations, without the reservations.
    actual_usages: HashMap<NodeId, NodeUsage>,
    /// The nodes that are out of service, or have a taint.
    restricted_nodes: BTreeSet<NodeId>,
    pub tree: QueueTree,
    pub capacity: Capacity,
    pub allocations: Allocations,
    pub reservations: Reservations,
    pub bindings: HashMap<BindingKey, Binding>,
    pub queues: BTreeMap<String, QueueState>,
    /// The nodes with no pods on them, built on first use.
    empty_cluster: Option<Planner>,
    /// Whether a lone pod fits in the empty cluster.
    pub fits_when_empty: HashMap<Arc<FitKey>, bool>,
    /// How many nodes and allocations the searches of this batch have visited.
    pub effort: usize,
    /// A group of this batch was denied a reservation, so no group behind it gets one.
    pub reservations_are_full: bool,
    pub failures: FailureCache,
    pub advance: AdvanceReservations,
    pub history: RunHistory,
    estimated_at: Timestamp,
    /// When each pod that was moved in about the last hour was moved.
    pub recent_moves: HashMap<PodUid, Timestamp>,
}

impl View {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            now: Timestamp::ZERO,
            plan_version: 0,
            planner: Planner::new(options.policy, 0),
            actual_usages: HashMap::default(),
            restricted_nodes: BTreeSet::new(),
            tree: QueueTree::default(),
            capacity: Capacity::default(),
            allocations: Allocations::default(),
            reservations: Reservations::default(),
            bindings: HashMap::default(),
            queues: BTreeMap::new(),
            empty_cluster: None,
            fits_when_empty: HashMap::default(),
            effort: 0,
            reservations_are_full: false,
            failures: FailureCache::default(),
            advance: AdvanceReservations::default(),
            history: RunHistory::default(),
            estimated_at: Timestamp::ZERO,
            recent_moves: HashMap::default(),
        }
    }

    pub fn begin_batch(&mut self) {
        const FIT_KEYS_MAX: usize = 50_000;
        self.effort = 0;
        self.advance.forget_rooms();
        self.reservations_are_full = false;
        self.failures = FailureCache::default();
        if self.fits_when_empty.len() > FIT_KEYS_MAX {
            self.fits_when_empty.clear();
        }
    }

    pub fn apply(&mut self, changes: Changes) {
        if changes.reset {
            let old = std::mem::replace(self, Self::new(self.options));
            self.planner = old.planner;
            self.history = old.history;
            self.recent_moves = old.recent_moves;
            self.planner.remove_all_nodes();
        }
        self.now = changes.now;
        self.plan_version = changes.plan_version.unwrap_or(self.plan_version);
        self.planner.record_churn(changes.churn);
        for key in &changes.removed_bindings {
            self.bindings.remove(key);
        }
        self.bindings
            .extend(changes.bindings.into_iter().map(|binding| (binding.key.clone(), binding)));

        let mut is_tree_stale = changes.capacity.is_some() || !changes.removed_queues.is_empty();
        if let Some(capacity) = changes.capacity {
            self.capacity = capacity;
            self.empty_cluster = None;
            self.fits_when_empty.clear();
        }
        for name in &changes.removed_queues {
            self.queues.remove(name);
        }
        self.tree.update_past_usage(&changes.queues);
        for queue in changes.queues {
            is_tree_stale |=
                self.queues.get(&queue.name).is_none_or(|old| !old.has_same_settings(&queue));
            self.queues.insert(queue.name.clone(), queue);
        }
        if is_tree_stale {
            self.rebuild_tree();
        }

        for id in changes.removed_nodes {
            self.actual_usages.remove(&id);
            self.restricted_nodes.remove(&id);
            self.advance.forget_node(id);
            self.planner.remove_node(id);
        }
        let mut touched: Vec<NodeId> = changes.nodes.iter().map(|node| node.id).collect();
        for node in changes.nodes {
            self.actual_usages.remove(&node.id);
            self.advance.forget_node(node.id);
            self.update_restrictions(&node);
            self.planner.set_node(node);
        }
        if let Some(all) = changes.advance_reservations {
            self.advance.all = all;
        }
        self.taint_for_maintenance();
        for pod in changes.removed_allocations {
            if let Some(ended) = self.remove_allocation(pod) {
                touched.push(ended.placement.node);
                if !ended.is_terminating {
                    self.history.record(PastRun {
                        class: ended.class(),
                        lasted: self.now.since(ended.started_at),
                    });
                }
            }
        }
        for allocation in &changes.allocations {
            let replaced = self.remove_allocation(allocation.pod);
            touched.extend(replaced.map(|replaced| replaced.placement.node));
        }
        for allocation in changes.allocations {
            touched.push(allocation.placement.node);
            self.add_allocation(allocation);
        }
        for id in changes.removed_reservations {
            self.end_reservation(id);
        }
        for reservation in changes.reservations {
            self.add_reservation(reservation);
        }
        for node in touched {
            self.hide_reserved(node);
        }
    }

    fn rebuild_tree(&mut self) {
        self.tree = QueueTree::new(self.queues.values(), self.capacity.amounts.clone());
        for running in std::mem::take(&mut self.allocations).all() {
            self.count_movable(running, -1);
            self.add_allocation(running.allocation.clone());
        }
        for reservation in self.reservations.all().cloned().collect::<Vec<_>>() {
            self.charge_reservation(&reservation, 1);
        }
    }

    fn charge_allocation(&mut self, running: &Running, sign: i128) {
        let charge = running.placement.charge();
        self.tree.charge_limits(running.leaf, &charge, sign);
        if !running.is_terminating {
            self.tree.charge(running.leaf, &charge, running.meta.preemption.non_preemptible, sign);
        }
    }

    /// Tells the packing policy of a pod that may one day be moved.
    fn count_movable(&mut self, running: &Running, sign: i64) {
        if running.is_movable() && running.meta.gang.is_none() && self.options.moves_per_hour > 0 {
            self.planner.count_movable(&running.placement, sign);
        }
    }

    /// A group that pods were evicted for counts as running already.
    fn charge_reservation(&mut self, reservation: &Reservation, sign: i128) {
        if !reservation.is_preemption {
            return;
        }
        let leaf = self.tree.leaf_or_unknown(&reservation.queue);
        let non_preemptible = reservation.meta.preemption.non_preemptible;
        for placement in reservation.placements() {
            self.tree.charge(leaf, &placement.charge(), non_preemptible, sign);
        }
    }

    fn add_allocation(&mut self, allocation: Arc<Allocation>) {
        let leaf = self.tree.leaf_or_unknown(&allocation.queue);
        if allocation.meta.moves > 0 {
            self.recent_moves.entry(allocation.pod).or_insert(allocation.started_at);
        }
        let running = Running::new(allocation, leaf);
        self.charge_allocation(&running, 1);
        self.count_movable(&running, 1);
        self.allocations.insert(running);
    }

    fn remove_allocation(&mut self, pod: PodUid) -> Option<Running> {
        let running = self.allocations.remove(pod)?;
        self.charge_allocation(&running, -1);
        self.count_movable(&running, -1);
        Some(running)
    }

    /// Records as running a group whose members the planner has already allocated.
    pub fn start(&mut self, group: &PlannedGroup) {
        for (member, placement) in &group.members {
            if let Some(usage) = self.actual_usages.get_mut(&placement.node) {
                usage.add(placement);
            }
            self.add_allocation(Arc::new(Allocation {
                pod: member.uid,
                queue: group.queue.clone(),
                placement: Placement { grants: Arc::default(), ..placement.clone() },
                meta: group.meta_of(member),
                started_at: self.now,
                ends_at: member.duration.map(|duration| self.now + duration),
                grace_ends_at: None,
            }));
            self.hide_reserved(placement.node);
        }
        self.planner.record_churn(Churn { started: group.members.len() as u64, ended: 0 });
    }

    /// The topology levels of the nearest queue, from `queue` up, that names any.
    pub fn topology_levels(&self, queue: &str) -> &[String] {
        let parent = |queue: &&QueueState| self.queues.get(queue.spec.parent.as_ref()?);
        let mut levels = std::iter::successors(self.queues.get(queue), parent)
            .map(|queue| &queue.spec.topology_levels);
        levels.find(|levels| !levels.is_empty()).map_or(&[], Vec::as_slice)
    }

    /// An evictable pod, and the evictable members of a gang that cannot run without it.
    pub fn with_its_gang<'a>(&'a self, running: &'a Running) -> Vec<&'a Running> {
        let needs_several =
            |key: &&BindingKey| self.bindings.get(*key).is_some_and(|it| it.spec.min_member > 1);
        match running.meta.gang.as_deref().filter(needs_several) {
            Some(gang) => {
                self.allocations.of_gang(gang).filter(|member| member.is_evictable()).collect()
            }
            None => vec![running],
        }
    }

    pub fn grace_of(&self, preemption: PreemptionPolicy) -> Duration {
        match preemption.grace_seconds {
            Some(seconds) => Duration::from_secs(seconds.into()),
            None => self.options.default_grace,
        }
    }

    pub fn eviction_of(
        &self,
        victim: &Allocation,
        cause: EvictionCause,
        message: &str,
    ) -> Eviction {
        let grace = self.grace_of(victim.meta.preemption);
        Eviction { pod: victim.pod, grace, cause, message: message.to_owned() }
    }

    pub fn evict(&mut self, eviction: &Eviction) {
        if let Some(running) = self.remove_allocation(eviction.pod) {
            let grace_ends_at = Some(self.now + eviction.grace);
            self.add_allocation(Arc::new(Allocation {
                grace_ends_at,
                ..Allocation::clone(&running)
            }));
            self.hide_reserved(running.placement.node);
        }
    }

    /// A node's usage without its reservations.
    pub fn actual_usage<'a>(&'a self, node: &'a NodeState) -> &'a NodeUsage {
        self.actual_usages.get(&node.id).unwrap_or(&node.usage)
    }

    pub fn empty_cluster(&mut self) -> &mut Planner {
        let without_pods =
            |node: &NodeState| NodeState { usage: node.usage.without_pods(), ..node.clone() };
        self.empty_cluster
            .get_or_insert_with(|| Planner::scratch(self.planner.nodes().iter().map(without_pods)))
    }
}
