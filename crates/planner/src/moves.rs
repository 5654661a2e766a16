//! Makes room for a group by moving running pods to other cards or other nodes.

use std::cmp::Reverse;

use berth_model::cards::{Card, Portion};
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, HashSet, names};

use crate::planner::Planner;
use crate::request::{Placements, group_by_shape};

/// How many ways to clear a place are tried for a member, and for a pod that is itself moved.
const TRIES_FOR_MEMBER: usize = 32;
const TRIES_FOR_MOVED: usize = 8;

/// A running pod that may be moved.
#[derive(Clone, Copy)]
pub struct Movable<'a> {
    pub shape: &'a Shape,
    pub placement: &'a Placement,
    /// Of equally many moves, those of the least cost are chosen.
    pub cost: i128,
    /// Its queue counts GPUs by model, so another model would change its charge.
    pub keeps_model: bool,
}

impl Movable<'_> {
    /// A move must not raise what the pod's queue is charged.
    pub(crate) fn accepts(&self, new: &Placement) -> bool {
        new.gpu_micros <= self.placement.gpu_micros
            && (!self.keeps_model || new.model == self.placement.model)
    }

    fn portion_on(&self, slot: usize) -> Option<Portion> {
        let charge = self.placement.cards.iter().find(|card| card.slot as usize == slot)?;
        Some(Portion { milli: charge.milli, memory_mib: charge.memory_mib })
    }
}

/// Each moved pod's index among the movable pods, and its new placement.
pub type Moves = Vec<(usize, Placement)>;

pub struct MoveRequest<'a> {
    pub members: &'a [&'a Shape],
    /// The positions of the nodes that the members may use. Moved pods may go anywhere.
    pub domain: &'a [usize],
    pub quota: &'a QueueUsage,
    pub movable: &'a [Movable<'a>],
    pub moves_max: usize,
}

/// A change to the planner's view, kept so that it can be undone.
enum Step {
    Released(usize),
    Allocated(Placement),
}

/// The pods whose going would let a pod fit on one node.
struct Clearing {
    /// The pods that fit nowhere as things are, and so would have to displace others.
    stuck: usize,
    cost: i128,
    position: usize,
    pods: Vec<usize>,
}

struct Search<'p, 'a> {
    planner: &'p mut Planner,
    request: &'a MoveRequest<'a>,
    by_node: HashMap<NodeId, Vec<usize>>,
    /// For each movable pod, whether some free place fits it when the search begins.
    has_free_place: Vec<bool>,
    /// The shapes, by address, for which displacing others has failed.
    hopeless: HashSet<*const Shape>,
    released: HashSet<usize>,
    steps: Vec<Step>,
    moves: Moves,
}

impl Planner {
    /// Where the members could go after the fewest, cheapest moves that the search finds. The view
    /// is left unchanged.
    pub fn make_room(&mut self, request: &MoveRequest) -> Option<(Placements, Moves)> {
        let mut by_node: HashMap<NodeId, Vec<usize>> = HashMap::default();
        let mut by_shape: HashMap<*const Shape, bool> = HashMap::default();
        let mut has_free_place = Vec::new();
        // A group with no GPU would restart GPU work, and take the CPU that the vacated cards need.
        let asks_for_gpus = request.members.iter().any(|shape| shape.asks_for_gpus());
        for (index, pod) in request.movable.iter().enumerate() {
            if asks_for_gpus || !pod.shape.asks_for_gpus() {
                by_node.entry(pod.placement.node).or_default().push(index);
            }
            has_free_place.push(
                *by_shape.entry(pod.shape).or_insert_with(|| self.choose(pod.shape).is_some()),
            );
        }
        let mut search = Search {
            planner: self,
            request,
            by_node,
            has_free_place,
            hopeless: HashSet::default(),
            released: HashSet::default(),
            steps: Vec::new(),
            moves: Moves::new(),
        };
        let placements = search.place_members();
        let moves = std::mem::take(&mut search.moves);
        search.undo_to(0);
        Some((placements?, moves))
    }
}

impl Search<'_, '_> {
    fn place_members(&mut self) -> Option<Placements> {
        let MoveRequest { members, domain, quota, .. } = *self.request;
        let mut quota = quota.clone();
        let mut placements = Placements::new();
        for member in group_by_shape(members).into_iter().flat_map(|group| group.members) {
            let placement = self.place_member(members[member], domain, &quota)?;
            quota.add(&placement);
            placements.push((member, placement));
        }
        Some(placements)
    }

    fn place_member(
        &mut self,
        shape: &Shape,
        domain: &[usize],
        quota: &QueueUsage,
    ) -> Option<Placement> {
        let mut tries = 0;
        for clearing in self.clearings(shape, domain) {
            if clearing.pods.iter().any(|pod| self.is_hopeless(*pod)) {
                continue;
            }
            if let Some(placement) = self.try_clearing(shape, &clearing, quota, true) {
                return Some(placement);
            }
            tries += 1;
            if tries == TRIES_FOR_MEMBER {
                break;
            }
        }
        None
    }

    fn is_hopeless(&self, pod: usize) -> bool {
        self.hopeless.contains(&std::ptr::from_ref(self.request.movable[pod].shape))
    }

    /// Places `shape` where the clearing's pods were, and those elsewhere, or changes nothing.
    fn try_clearing(
        &mut self,
        shape: &Shape,
        clearing: &Clearing,
        quota: &QueueUsage,
        may_displace: bool,
    ) -> Option<Placement> {
        if self.released.len() + clearing.pods.len() + clearing.stuck > self.request.moves_max {
            return None;
        }
        let steps_before = self.steps.len();
        let moves_before = self.moves.len();
        for &pod in &clearing.pods {
            self.planner.release(self.request.movable[pod].placement);
            self.released.insert(pod);
            self.steps.push(Step::Released(pod));
        }
        let placement = self.planner.place_on(shape, clearing.position, Default::default(), quota);
        if let Some(placement) = placement {
            self.allocate(&placement);
            if clearing.pods.iter().all(|pod| self.relocate(*pod, may_displace)) {
                return Some(placement);
            }
        }
        self.undo_to(steps_before);
        self.moves.truncate(moves_before);
        None
    }

    /// Finds a released pod a free place, or else the place of pods that have one.
    fn relocate(&mut self, pod: usize, may_displace: bool) -> bool {
        let movable = self.request.movable[pod];
        let placement = match self.planner.choose(movable.shape) {
            Some(choice) => {
                self.allocate(&choice.placement);
                Some(choice.placement)
            }
            None if may_displace => self.displace_for(movable.shape),
            None => None,
        };
        let Some(placement) = placement.filter(|new| movable.accepts(new)) else { return false };
        self.moves.push((pod, placement));
        true
    }

    fn displace_for(&mut self, shape: &Shape) -> Option<Placement> {
        let everywhere: Vec<usize> = (0..self.planner.nodes().len()).collect();
        let mut clearings = self.clearings(shape, &everywhere);
        clearings.retain(|clearing| clearing.stuck == 0);
        let unlimited = QueueUsage::default();
        let mut tried = clearings.iter().take(TRIES_FOR_MOVED);
        let placement =
            tried.find_map(|clearing| self.try_clearing(shape, clearing, &unlimited, false));
        if placement.is_none() {
            self.hopeless.insert(shape);
        }
        placement
    }

    fn allocate(&mut self, placement: &Placement) {
        self.planner.allocate(placement);
        self.steps.push(Step::Allocated(placement.clone()));
    }

    fn undo_to(&mut self, length: usize) {
        for step in self.steps.split_off(length).into_iter().rev() {
            match step {
                Step::Allocated(placement) => self.planner.release(&placement),
                Step::Released(pod) => {
                    self.planner.allocate(self.request.movable[pod].placement);
                    self.released.remove(&pod);
                }
            }
        }
    }

    /// The ways to fit `shape` on the nodes at `positions`, those of the fewest moves first.
    fn clearings(&self, shape: &Shape, positions: &[usize]) -> Vec<Clearing> {
        let mut clearings = Vec::new();
        for &position in positions {
            let node = &self.planner.nodes()[position];
            let on_node = self.by_node.get(&node.id).into_iter().flatten().copied();
            let on_node: Vec<usize> = on_node.filter(|pod| !self.released.contains(pod)).collect();
            if (on_node.is_empty() && !shape.might_fit_in(&node.usage))
                || shape.constraints.check(&node.spec).is_err()
            {
                continue;
            }
            for pods in self.for_cards(shape, node, &on_node) {
                let pods = self.with_resources(shape, node, &on_node, pods);
                clearings.extend(pods.map(|pods| self.clearing(position, pods)));
            }
        }
        clearings.sort_by_key(Clearing::rank);
        clearings
    }

    fn clearing(&self, position: usize, mut pods: Vec<usize>) -> Clearing {
        let movable = self.request.movable;
        pods.sort_by_key(|pod| Reverse(movable[*pod].placement.gpu_micros));
        Clearing {
            stuck: pods.iter().filter(|pod| !self.has_free_place[**pod]).count(),
            cost: pods.iter().map(|pod| movable[*pod].cost).fold(0, i128::saturating_add),
            position,
            pods,
        }
    }

    /// The sets of pods whose going would free the cards that `shape` asks for.
    fn for_cards(&self, shape: &Shape, node: &NodeState, on_node: &[usize]) -> Vec<Vec<usize>> {
        let Some(largest) = shape.cards.iter().max_by_key(|request| request.share.on(0)) else {
            return vec![Vec::new()];
        };
        let count = shape.cards.iter().map(|request| request.count as usize).max().unwrap_or(0);
        let count = count.max(shape.gpu_milli().unsigned_abs().div_ceil(1000) as usize);
        let cards = node.usage.cards.iter().enumerate().filter(|(_, card)| card.present);
        let by_card = cards.map(|(slot, card)| {
            self.for_card(largest.share.on(card.memory_mib), slot, card, on_node)
        });
        if count == 1 {
            let mut sets: Vec<Vec<usize>> = by_card.flatten().collect();
            sets.dedup();
            return sets;
        }
        let best = |sets: Vec<Vec<usize>>| {
            sets.into_iter().map(|pods| self.clearing(0, pods)).min_by_key(Clearing::rank)
        };
        let mut cheapest: Vec<Clearing> = by_card.filter_map(best).collect();
        if cheapest.len() < count {
            return Vec::new();
        }
        cheapest.sort_by_key(Clearing::rank);
        let mut pods: Vec<usize> =
            cheapest.into_iter().take(count).flat_map(|it| it.pods).collect();
        pods.sort_unstable();
        pods.dedup();
        vec![pods]
    }

    /// Each pod that frees `needed` of the card by itself, or else the smallest that do together.
    fn for_card(
        &self,
        needed: Portion,
        slot: usize,
        card: &Card,
        on_node: &[usize],
    ) -> Vec<Vec<usize>> {
        let mut free = card.free().free;
        if needed.within(free) {
            return vec![Vec::new()];
        }
        let portion = |pod: &usize| Some((self.request.movable[*pod].portion_on(slot)?, *pod));
        let mut on_card: Vec<(Portion, usize)> = on_node.iter().filter_map(portion).collect();
        let alone = on_card.iter().filter(|(portion, _)| needed.within(free.plus(*portion)));
        let alone: Vec<Vec<usize>> = alone.map(|(_, pod)| vec![*pod]).collect();
        if !alone.is_empty() {
            return alone;
        }
        on_card.sort_unstable();
        let mut pods = Vec::new();
        for (portion, pod) in on_card {
            free = free.plus(portion);
            pods.push(pod);
            if needed.within(free) {
                return vec![pods];
            }
        }
        Vec::new()
    }

    /// `pods`, and as many more as `shape` needs for CPU, memory and other resources.
    fn with_resources(
        &self,
        shape: &Shape,
        node: &NodeState,
        on_node: &[usize],
        mut pods: Vec<usize>,
    ) -> Option<Vec<usize>> {
        for (resource, needed) in shape.resources.iter() {
            let Some(free) = node.usage.free(resource).filter(|free| *free < needed) else {
                continue;
            };
            let amount = |pod: usize| self.request.movable[pod].placement.resources.get(resource);
            let mut lacking = needed - free - pods.iter().map(|pod| amount(*pod)).sum::<i128>();
            while lacking > 0 {
                let others =
                    on_node.iter().copied().filter(|pod| !pods.contains(pod) && amount(*pod) > 0);
                let next = others.max_by_key(|pod| {
                    let cpu = self.request.movable[*pod].placement.resources.get(names::CPU);
                    (self.has_free_place[*pod], amount(*pod).min(lacking), Reverse(cpu))
                })?;
                lacking -= amount(next);
                pods.push(next);
            }
        }
        Some(pods)
    }
}

impl Clearing {
    fn rank(&self) -> (usize, i128) {
        (self.pods.len() + self.stuck, self.cost)
    }
}
