//! The planner's view of the nodes, kept in classes of equal state.

use std::hash::BuildHasher;
use std::sync::Arc;

use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::node::NodeId;
use berth_model::usage::NodeUsage;
use berth_model::HashMap;

use crate::profiles::{Profile, Profiles, Reach};
use crate::room::{ResourceNames, Room};

/// Nodes of one profile with the same room. One that empties is dead; a state that returns gets a
/// new class, so whatever was worked out about a class stays true.
pub struct Class {
    pub profile: Profile,
    pub room: Room,
    /// Positions in the cluster.
    pub nodes: Vec<usize>,
    /// Settles ties ahead of the class's age.
    pub tie: u32,
}

#[derive(PartialEq, Eq, Hash)]
struct ClassKey(Profile, u32, Room);

/// Where a node is filed.
#[derive(Clone, Copy, Default)]
struct Seat {
    class: usize,
    position: usize,
}

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<NodeState>,
    /// Their positions, once settled.
    pub by_name: Vec<usize>,
    pub profiles: Profiles,
    pub classes: Vec<Class>,
    pub resources: ResourceNames,
    /// The memory of the largest card.
    pub card_mib: u32,
    pub card_count: usize,
    /// Set if ties go by a random order of the nodes, each of which is then its own class.
    shuffle: Option<u64>,
    positions: HashMap<NodeId, usize>,
    seats: Vec<Seat>,
    live: HashMap<ClassKey, usize>,
    /// Nodes came, went or were restated, so profiles and classes must be made again.
    reshaped: bool,
    /// Rises when classes are renumbered or profiles change, which voids what was built on them.
    pub edition: u64,
}

impl Cluster {
    pub fn new(shuffle: Option<u64>) -> Self {
        Self { shuffle, reshaped: true, ..Self::default() }
    }

    pub fn set_node(&mut self, state: NodeState) {
        let Some(&position) = self.positions.get(&state.id) else {
            self.positions.insert(state.id, self.nodes.len());
            self.nodes.push(state);
            self.reshaped = true;
            return;
        };
        let old = &self.nodes[position];
        self.reshaped |= old.book.generation != state.book.generation || old.spec != state.spec;
        self.nodes[position] = state;
        self.refile(position);
    }

    pub fn remove_node(&mut self, id: NodeId) {
        if let Some(position) = self.positions.remove(&id) {
            self.nodes.swap_remove(position);
            if let Some(moved) = self.nodes.get(position) {
                self.positions.insert(moved.id, position);
            }
            self.reshaped = true;
        }
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeState> {
        Some(&self.nodes[*self.positions.get(&id)?])
    }

    pub fn remove_all(&mut self) {
        *self = Self { edition: self.edition, ..Self::new(self.shuffle) };
    }

    pub fn change_book(&mut self, id: NodeId, change: impl FnOnce(&mut NodeUsage)) {
        if let Some(&position) = self.positions.get(&id) {
            change(&mut self.nodes[position].book);
            self.refile(position);
        }
    }

    /// Brings profiles and classes up to date. Call it before each decision, never during one.
    pub fn settle(&mut self) {
        if self.reshaped || self.profiles.is_crowded() {
            self.reshaped = false;
            self.by_name = (0..self.nodes.len()).collect();
            self.by_name.sort_by_key(|at| &self.nodes[*at].spec.name);
            self.profiles = Profiles::new(self.nodes.iter().map(|node| &*node.spec));
            let cards =
                || self.nodes.iter().flat_map(|node| &node.book.cards).filter(|c| c.present);
            self.card_mib = cards().map(|card| card.memory_mib).max().unwrap_or(0);
            self.card_count = cards().count();
            self.file_all();
        } else if self.classes.len() > 4 * self.nodes.len() + 1024 {
            self.drop_dead_classes();
        }
    }

    pub fn reach(&mut self, constraints: &Arc<Constraints>) -> Reach {
        self.profiles.known(constraints).unwrap_or_else(|| {
            let before = self.profiles.count();
            let reach = self.profiles.add(constraints, self.nodes.iter().map(|node| &*node.spec));
            if self.profiles.count() != before {
                self.file_all();
            }
            reach
        })
    }

    pub fn live_classes(&self) -> impl Iterator<Item = &Class> {
        self.classes.iter().filter(|class| !class.nodes.is_empty())
    }

    pub fn class_of(&self, node: usize) -> usize {
        self.seats[node].class
    }

    /// Each distinct room that `reach` accepts, with the nodes that have it.
    pub fn rooms_in<'a>(
        &'a self,
        reach: &'a Reach,
    ) -> Box<dyn Iterator<Item = (&'a Room, &'a [usize])> + 'a> {
        match reach {
            Reach::Column(column) => {
                let column = self.profiles.column(*column);
                let accepted =
                    self.live_classes().filter(|class| column[class.profile as usize].is_ok());
                Box::new(accepted.map(|class| (&class.room, &class.nodes[..])))
            }
            Reach::Pinned(pinned) => Box::new(pinned.nodes.iter().map(|(node, _)| {
                (&self.classes[self.class_of(*node)].room, std::slice::from_ref(node))
            })),
        }
    }

    pub fn drop_dead_classes(&mut self) {
        self.edition += 1;
        self.classes.retain(|class| !class.nodes.is_empty());
        for (number, class) in self.classes.iter().enumerate() {
            class.nodes.iter().for_each(|&node| self.seats[node].class = number);
            *self.live.get_mut(&key_of(class)).expect("a class with nodes is live") = number;
        }
    }

    fn file_all(&mut self) {
        self.edition += 1;
        self.classes.clear();
        self.live.clear();
        self.seats = vec![Seat::default(); self.nodes.len()];
        for node in 0..self.nodes.len() {
            let key = self.key_for(node);
            self.join(node, key);
        }
    }

    fn refile(&mut self, node: usize) {
        if self.reshaped {
            return;
        }
        let key = self.key_for(node);
        let Seat { class, position } = self.seats[node];
        let old = &mut self.classes[class];
        if old.room == key.2 {
            return;
        }
        old.nodes.swap_remove(position);
        if let Some(&moved) = old.nodes.get(position) {
            self.seats[moved].position = position;
        }
        if old.nodes.is_empty() {
            self.live.remove(&key_of(old));
        }
        self.join(node, key);
    }

    fn key_for(&mut self, node: usize) -> ClassKey {
        let state = &self.nodes[node];
        let tie =
            self.shuffle.map_or(0, |seed| self.live.hasher().hash_one((seed, state.id)) as u32);
        let room = Room::of(&state.book, &mut self.resources).canonical();
        ClassKey(self.profiles.of_node(node), tie, room)
    }

    fn join(&mut self, node: usize, key: ClassKey) {
        let class = *self.live.entry(key).or_insert_with_key(|ClassKey(profile, tie, room)| {
            self.classes.push(Class {
                profile: *profile,
                room: room.clone(),
                nodes: Vec::new(),
                tie: *tie,
            });
            self.classes.len() - 1
        });
        self.seats[node] = Seat { class, position: self.classes[class].nodes.len() };
        self.classes[class].nodes.push(node);
    }
}

fn key_of(class: &Class) -> ClassKey {
    ClassKey(class.profile, class.tie, class.room.clone())
}
