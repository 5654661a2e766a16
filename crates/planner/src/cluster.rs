//! The planner's view of the nodes, kept in classes of equal state.

use std::hash::BuildHasher;
use std::sync::Arc;

use berth_model::HashMap;
use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::usage::NodeUsage;

use crate::capacity::{FreeCapacity, ResourceNames};
use crate::movable_cards::MovableCards;
use crate::profiles::{EligibleNodes, Profile, Profiles};

/// Nodes with the same profile and free capacity. A class that loses its last node is dead for
/// good: a state that returns gets a new class, so cached scores stay valid.
pub struct NodeClass {
    pub profile: Profile,
    pub free: FreeCapacity,
    /// Positions in the cluster.
    pub nodes: Vec<usize>,
    /// Breaks ties, ahead of the class's age.
    pub tie: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct ClassKey {
    profile: Profile,
    tie: u32,
    free: FreeCapacity,
}

/// A node's class, and the node's position in that class.
#[derive(Clone, Copy, Default)]
struct ClassSlot {
    class: usize,
    position: usize,
    /// Rises with each change of the node's usage.
    revision: u64,
}

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<NodeState>,
    /// Positions in `nodes`, sorted by name. Valid after [`Self::refresh`].
    pub by_name: Vec<usize>,
    pub profiles: Profiles,
    pub classes: Vec<NodeClass>,
    pub resources: ResourceNames,
    /// The memory of the largest card.
    pub card_mib: u32,
    pub card_count: usize,
    /// A seed, if ties go by a random order of the nodes. Each node is then a class by itself.
    shuffle_seed: Option<u64>,
    positions: HashMap<NodeId, usize>,
    slots: Vec<ClassSlot>,
    movable_cards: MovableCards,
    live: HashMap<ClassKey, usize>,
    /// Nodes were added, removed or updated, so profiles and classes must be rebuilt.
    needs_rebuild: bool,
    /// Rises when classes are renumbered or profiles change, which invalidates the index.
    pub version: u64,
}

impl Cluster {
    pub fn new(shuffle_seed: Option<u64>) -> Self {
        Self { shuffle_seed, needs_rebuild: true, ..Self::default() }
    }

    pub fn set_node(&mut self, state: NodeState) {
        let Some(&position) = self.positions.get(&state.id) else {
            self.positions.insert(state.id, self.nodes.len());
            self.nodes.push(state);
            self.needs_rebuild = true;
            return;
        };
        let old = &self.nodes[position];
        self.needs_rebuild |=
            old.usage.generation != state.usage.generation || old.spec != state.spec;
        self.nodes[position] = state;
        self.reclassify(position);
    }

    pub fn remove_node(&mut self, id: NodeId) {
        if let Some(position) = self.positions.remove(&id) {
            self.nodes.swap_remove(position);
            if let Some(moved) = self.nodes.get(position) {
                self.positions.insert(moved.id, position);
            }
            self.needs_rebuild = true;
        }
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeState> {
        Some(&self.nodes[*self.positions.get(&id)?])
    }

    pub fn remove_all(&mut self) {
        *self = Self { version: self.version, ..Self::new(self.shuffle_seed) };
    }

    pub fn change_usage(&mut self, id: NodeId, change: impl FnOnce(&mut NodeUsage)) {
        if let Some(&position) = self.positions.get(&id) {
            change(&mut self.nodes[position].usage);
            self.reclassify(position);
        }
    }

    pub fn count_movable(&mut self, placement: &Placement, sign: i64) {
        self.movable_cards.count(placement, sign);
        if let Some(&position) = self.positions.get(&placement.node) {
            self.reclassify(position);
        }
    }

    /// With the cards in slot order.
    pub fn free_capacity(&mut self, node: usize) -> FreeCapacity {
        let node = &self.nodes[node];
        let mut free = FreeCapacity::of(&node.usage, &mut self.resources);
        free.movable_cards = self.movable_cards.on(node);
        free
    }

    /// Brings profiles and classes up to date. Call before each decision, never during one.
    pub fn refresh(&mut self) {
        if self.needs_rebuild || self.profiles.has_too_many_columns() {
            self.needs_rebuild = false;
            self.by_name = (0..self.nodes.len()).collect();
            self.by_name.sort_by_key(|position| &self.nodes[*position].spec.name);
            self.profiles = Profiles::new(self.nodes.iter().map(|node| &*node.spec));
            let cards =
                || self.nodes.iter().flat_map(|node| &node.usage.cards).filter(|c| c.present);
            self.card_mib = cards().map(|card| card.memory_mib).max().unwrap_or(0);
            self.card_count = cards().count();
            self.classify_all();
        } else if self.classes.len() > 4 * self.nodes.len() + 1024 {
            self.drop_dead_classes();
        }
    }

    pub fn eligible(&mut self, constraints: &Arc<Constraints>) -> EligibleNodes {
        self.profiles.known(constraints).unwrap_or_else(|| {
            let before = self.profiles.count();
            let eligible =
                self.profiles.add(constraints, self.nodes.iter().map(|node| &*node.spec));
            if self.profiles.count() != before {
                self.classify_all();
            }
            eligible
        })
    }

    pub fn live_classes(&self) -> impl Iterator<Item = &NodeClass> {
        self.classes.iter().filter(|class| !class.nodes.is_empty())
    }

    pub fn class_of(&self, node: usize) -> usize {
        self.slots[node].class
    }

    /// Equal for as long as neither the node's usage nor [`Self::version`] changes.
    pub fn revision_of(&self, node: usize) -> u64 {
        self.slots[node].revision
    }

    /// Each distinct free capacity among the eligible nodes, with the nodes that have it.
    pub fn capacities_of<'a>(
        &'a self,
        eligible: &'a EligibleNodes,
    ) -> Box<dyn Iterator<Item = (&'a FreeCapacity, &'a [usize])> + 'a> {
        match eligible {
            EligibleNodes::Column(column) => {
                let column = self.profiles.column(*column);
                let accepted =
                    self.live_classes().filter(|class| column[class.profile as usize].is_ok());
                Box::new(accepted.map(|class| (&class.free, &class.nodes[..])))
            }
            EligibleNodes::Listed(listed) => Box::new(listed.nodes.iter().map(|(node, _)| {
                (&self.classes[self.class_of(*node)].free, std::slice::from_ref(node))
            })),
        }
    }

    pub fn drop_dead_classes(&mut self) {
        self.version += 1;
        self.classes.retain(|class| !class.nodes.is_empty());
        for (number, class) in self.classes.iter().enumerate() {
            for &node in &class.nodes {
                self.slots[node].class = number;
            }
            *self.live.get_mut(&key_of(class)).expect("a class with nodes is live") = number;
        }
    }

    fn classify_all(&mut self) {
        self.version += 1;
        self.classes.clear();
        self.live.clear();
        self.slots = vec![ClassSlot::default(); self.nodes.len()];
        for node in 0..self.nodes.len() {
            let key = self.key_for(node);
            self.join(node, key);
        }
    }

    fn reclassify(&mut self, node: usize) {
        if self.needs_rebuild {
            return;
        }
        let key = self.key_for(node);
        self.slots[node].revision += 1;
        let ClassSlot { class, position, .. } = self.slots[node];
        let old = &mut self.classes[class];
        if old.free == key.free {
            return;
        }
        old.nodes.swap_remove(position);
        if let Some(&moved) = old.nodes.get(position) {
            self.slots[moved].position = position;
        }
        if old.nodes.is_empty() {
            self.live.remove(&key_of(old));
        }
        self.join(node, key);
    }

    fn key_for(&mut self, node: usize) -> ClassKey {
        let state = &self.nodes[node];
        let tie = self
            .shuffle_seed
            .map_or(0, |seed| self.live.hasher().hash_one((seed, state.id)) as u32);
        let free = self.free_capacity(node).canonical();
        ClassKey { profile: self.profiles.of_node(node), tie, free }
    }

    fn join(&mut self, node: usize, key: ClassKey) {
        let class = *self.live.entry(key).or_insert_with_key(|ClassKey { profile, tie, free }| {
            self.classes.push(NodeClass {
                profile: *profile,
                free: free.clone(),
                nodes: Vec::new(),
                tie: *tie,
            });
            self.classes.len() - 1
        });
        let position = self.classes[class].nodes.len();
        self.slots[node] = ClassSlot { class, position, ..self.slots[node] };
        self.classes[class].nodes.push(node);
    }
}

fn key_of(class: &NodeClass) -> ClassKey {
    ClassKey { profile: class.profile, tie: class.tie, free: class.free.clone() }
}
