//! The nodes and cards that moves could empty, without breaking into any that is empty already.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::cards::{CardCharge, WHOLE_MILLI};
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::placement::Placement;

use crate::moves::{Movable, Moves};
use crate::planner::Planner;

#[derive(Default)]
pub struct Defragmentation {
    /// The nodes whose cards would all be empty, and are not now.
    pub nodes: Vec<NodeId>,
    /// How many more cards would be empty.
    pub cards: usize,
    pub moves: Moves,
}

/// A placement that keeps pods off the given cards.
fn blocking(node: &NodeState, slots: impl Iterator<Item = usize>) -> Placement {
    let whole = |slot| CardCharge {
        slot: slot as u32,
        milli: WHOLE_MILLI,
        memory_mib: 0,
        whole: true,
        is_claimed: false,
    };
    Placement {
        node: node.id,
        generation: node.usage.generation,
        resources: Arc::default(),
        cards: slots.map(whole).collect(),
        gpu_micros: 0,
        model: node.usage.model.clone(),
        grants: Arc::default(),
        cores: Default::default(),
        claims: Vec::new(),
    }
}

fn empty_slots(node: &NodeState) -> impl Iterator<Item = usize> {
    let cards = node.usage.cards.iter().enumerate();
    cards.filter(|(_, card)| card.present && card.is_idle()).map(|(slot, _)| slot)
}

/// Empties whole nodes first, and then single cards, those of the fewest pods first.
pub fn defragment(nodes: &[NodeState], movable: &[Movable]) -> Defragmentation {
    let mut planner = Planner::scratch(nodes.iter().cloned());
    let mut result = Defragmentation::default();
    for node in nodes.iter().filter(|node| node.usage.cards.iter().all(|card| card.is_idle())) {
        planner.allocate(&blocking(node, empty_slots(node)));
    }
    let mut on_nodes: BTreeMap<NodeId, Vec<usize>> = BTreeMap::new();
    let mut on_cards: BTreeMap<(NodeId, u32), Vec<usize>> = BTreeMap::new();
    for (index, pod) in
        movable.iter().enumerate().filter(|(_, pod)| !pod.placement.cards.is_empty())
    {
        on_nodes.entry(pod.placement.node).or_default().push(index);
        if let [card] = &pod.placement.cards[..] {
            on_cards.entry((pod.placement.node, card.slot)).or_default().push(index);
        }
    }

    let mut on_nodes = Vec::from_iter(on_nodes);
    on_nodes.sort_by_key(|(_, pods)| pods.len());
    for (id, pods) in on_nodes {
        let Some(slots) = planner.node(id).map(|node| 0..node.usage.cards.len()) else { continue };
        if let Some(moves) = planner.empty_cards(id, slots, &pods, movable) {
            result.nodes.push(id);
            result.moves.extend(moves);
        }
    }

    for node in planner.nodes().to_vec() {
        planner.allocate(&blocking(&node, empty_slots(&node)));
    }
    let mut on_cards = Vec::from_iter(on_cards);
    on_cards.sort_by_key(|(_, pods)| pods.len());
    for ((id, slot), pods) in on_cards.into_iter().filter(|((id, _), _)| !result.nodes.contains(id))
    {
        let slot = slot as usize;
        result
            .moves
            .extend(planner.empty_cards(id, slot..slot + 1, &pods, movable).into_iter().flatten());
    }

    let mut after = Planner::scratch(nodes.iter().cloned());
    for (pod, placement) in &result.moves {
        after.release(movable[*pod].placement);
        after.allocate(placement);
    }
    let empty_cards = |nodes: &[NodeState]| nodes.iter().flat_map(empty_slots).count();
    result.cards = empty_cards(after.nodes()).saturating_sub(empty_cards(nodes));
    result
}

impl Planner {
    /// Moves `pods` and blocks the cards, if that leaves the cards empty. Otherwise changes nothing.
    fn empty_cards(
        &mut self,
        id: NodeId,
        slots: std::ops::Range<usize>,
        pods: &[usize],
        movable: &[Movable],
    ) -> Option<Moves> {
        let mut node = self.node(id)?.clone();
        let before = node.usage.clone();
        for pod in pods {
            node.usage.remove(movable[*pod].placement);
        }
        if !node.usage.cards[slots.clone()].iter().all(|card| card.is_idle()) {
            return None;
        }
        let block = blocking(&node, slots.filter(|slot| node.usage.cards[*slot].present));
        node.usage.add(&block);
        self.set_usage(id, node.usage);

        let mut largest_first = pods.to_vec();
        largest_first.sort_by_key(|pod| std::cmp::Reverse(movable[*pod].placement.gpu_micros));
        let mut moves = Moves::new();
        for pod in largest_first {
            let choice = self.choose(movable[pod].shape);
            let Some(choice) = choice.filter(|choice| movable[pod].accepts(&choice.placement))
            else {
                self.release_all(&moves);
                self.set_usage(id, before);
                return None;
            };
            self.allocate(&choice.placement);
            moves.push((pod, choice.placement));
        }
        Some(moves)
    }
}
