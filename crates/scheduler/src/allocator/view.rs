//! What an allocator knows of the cluster, kept in step with the ledger and with its own plans.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_fairness::Tree;
use berth_model::allocation::{Allocation, Eviction};
use berth_model::batch::PlannedGroup;
use berth_model::changes::{Changes, NodeState, QueueState, Churn};
use berth_model::node::{Capacity, NodeId};
use berth_model::pod::PodUid;
use berth_model::queue::{Binding, BindingKey};
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_model::placement::Placement;
use berth_model::HashMap;
use berth_planner::Planner;

use super::Options;
use super::claims::{Claims, Running};
use super::held_room::Holds;
use super::lessons::Lessons;

pub struct View {
    pub options: Options,
    pub now: Millis,
    pub edition: i64,
    /// Its book of a node with holds shows only the room that no hold needs.
    pub planner: Planner,
    /// The true books of those nodes.
    pub(super) true_books: HashMap<NodeId, NodeUsage>,
    /// Those that are out of service, or have a taint.
    pub(super) restricted_nodes: BTreeSet<NodeId>,
    pub tree: Tree,
    pub capacity: Capacity,
    pub claims: Claims,
    pub holds: Holds,
    pub bindings: HashMap<BindingKey, Binding>,
    pub queues: BTreeMap<String, QueueState>,
    /// The nodes with nothing on them, made when first asked for.
    empty: Option<Planner>,
    /// Whether a lone pod of a shape fits there.
    pub ever_fits: HashMap<Arc<Shape>, bool>,
    /// In this batch, nodes and claims that searches have looked at.
    pub effort: usize,
    /// In this batch, a group was denied a hold, so none behind it gets one.
    pub holds_are_full: bool,
    pub lessons: Lessons,
}

impl View {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            now: 0,
            edition: 0,
            planner: Planner::new(options.policy, 0),
            true_books: HashMap::default(),
            restricted_nodes: BTreeSet::new(),
            tree: Tree::default(),
            capacity: Capacity::default(),
            claims: Claims::default(),
            holds: Holds::default(),
            bindings: HashMap::default(),
            queues: BTreeMap::new(),
            empty: None,
            ever_fits: HashMap::default(),
            effort: 0,
            holds_are_full: false,
            lessons: Lessons::default(),
        }
    }

    pub fn begin_batch(&mut self) {
        const SHAPES_REMEMBERED: usize = 50_000;
        (self.effort, self.holds_are_full, self.lessons) = Default::default();
        if self.ever_fits.len() > SHAPES_REMEMBERED {
            self.ever_fits.clear();
        }
    }

    pub fn take_in(&mut self, changes: Changes) {
        if changes.reset {
            let old = std::mem::replace(self, Self::new(self.options));
            self.planner = old.planner;
            self.planner.remove_all_nodes();
        }
        self.now = changes.now;
        self.edition = changes.edition.unwrap_or(self.edition);
        self.planner.note(changes.churn);
        changes.removed_bindings.iter().for_each(|key| drop(self.bindings.remove(key)));
        self.bindings.extend(changes.bindings.into_iter().map(|own| (own.key.clone(), own)));

        let mut is_restated = changes.capacity.is_some() || !changes.removed_queues.is_empty();
        if let Some(capacity) = changes.capacity {
            (self.capacity, self.empty) = (capacity, None);
            self.ever_fits.clear();
        }
        changes.removed_queues.iter().for_each(|name| drop(self.queues.remove(name)));
        for queue in changes.queues {
            is_restated |= self.queues.get(&queue.name).is_none_or(|old| !old.has_same_settings(&queue));
            self.queues.insert(queue.name.clone(), queue);
        }
        if is_restated {
            self.replant();
        }

        for id in changes.removed_nodes {
            self.true_books.remove(&id);
            self.restricted_nodes.remove(&id);
            self.planner.remove_node(id);
        }
        let mut touched: Vec<NodeId> = changes.nodes.iter().map(|node| node.id).collect();
        for node in changes.nodes {
            self.true_books.remove(&node.id);
            self.note_restrictions(&node);
            self.planner.set_node(node);
        }
        for pod in changes.removed_allocations.into_iter().chain(changes.claims.iter().map(|c| c.pod)) {
            touched.extend(self.remove_claim(pod).map(|claim| claim.placement.node));
        }
        for claim in changes.claims {
            touched.push(claim.placement.node);
            self.add_claim(claim);
        }
        changes.removed_reservations.into_iter().for_each(|id| drop(self.end_hold(id)));
        changes.holds.into_iter().for_each(|hold| self.add_hold(hold));
        touched.into_iter().for_each(|node| self.show_unheld_room(node));
    }

    fn replant(&mut self) {
        self.tree = Tree::new(self.queues.values(), self.capacity.amounts.clone());
        for running in std::mem::take(&mut self.claims).all() {
            self.add_claim(running.claim.clone());
        }
        for hold in self.holds.all().cloned().collect::<Vec<_>>() {
            self.count_hold(&hold, 1);
        }
    }

    fn count_claim(&mut self, running: &Running, sign: i128) {
        let charge = running.placement.charge();
        self.tree.book(running.seat, &charge, sign);
        if running.leaves.is_none() {
            self.tree.charge(running.seat, &charge, running.terms.preemption.non_preemptible, sign);
        }
    }

    /// A group that pods were evicted for counts as running already.
    pub(super) fn count_hold(&mut self, hold: &Reservation, sign: i128) {
        let seat = self.tree.seat_of_claim(&hold.queue);
        for placement in hold.placements().filter(|_| hold.is_preemption) {
            self.tree.charge(seat, &placement.charge(), hold.terms.preemption.non_preemptible, sign);
        }
    }

    fn add_claim(&mut self, claim: Arc<Allocation>) {
        let seat = self.tree.seat_of_claim(&claim.queue);
        let running = Running::new(claim, seat);
        self.count_claim(&running, 1);
        self.claims.insert(running);
    }

    fn remove_claim(&mut self, pod: PodUid) -> Option<Running> {
        self.claims.remove(pod).inspect(|running| self.count_claim(running, -1))
    }

    /// For a group whose members the planner has booked.
    pub fn start(&mut self, group: &PlannedGroup) {
        for (member, placement) in &group.members {
            self.true_books.entry(placement.node).and_modify(|book| book.add(placement));
            self.add_claim(Arc::new(Allocation {
                pod: member.uid,
                queue: group.queue.clone(),
                placement: Placement { grants: Vec::new(), ..placement.clone() },
                terms: group.meta_of(member),
                started: self.now,
                ends: member.duration.map(|duration| self.now + duration),
                leaves: None,
            }));
            self.show_unheld_room(placement.node);
        }
        self.planner.note(Churn { started: group.members.len() as u64, ended: 0 });
    }

    /// Those of the nearest queue, from this one up, that names any.
    pub fn topology_levels(&self, queue: &str) -> &[String] {
        let parent = |queue: &&QueueState| self.queues.get(queue.spec.parent.as_ref()?);
        let mut levels = std::iter::successors(self.queues.get(queue), parent)
            .map(|queue| &queue.spec.topology_levels);
        levels.find(|levels| !levels.is_empty()).map_or(&[], Vec::as_slice)
    }

    pub fn grace_of(&self, claim: &Allocation) -> Millis {
        let own = claim.terms.preemption.grace_seconds;
        own.map_or(self.options.default_grace, |seconds| Millis::from(seconds) * 1000)
    }

    pub fn evict(&mut self, eviction: &Eviction) {
        if let Some(running) = self.remove_claim(eviction.pod) {
            let leaves = Some(self.now + eviction.grace);
            self.add_claim(Arc::new(Allocation { leaves, ..Allocation::clone(&running) }));
            self.show_unheld_room(running.placement.node);
        }
    }

    pub fn true_book<'a>(&'a self, node: &'a NodeState) -> &'a NodeUsage {
        self.true_books.get(&node.id).unwrap_or(&node.book)
    }

    pub fn empty_cluster(&mut self) -> &mut Planner {
        let without_pods = |node: &NodeState| NodeState { book: node.book.without_pods(), ..node.clone() };
        self.empty.get_or_insert_with(|| Planner::scratch(self.planner.nodes().iter().map(without_pods)))
    }
}
