//! Counts the cards that moves alone could empty.

use berth_model::HashMap;
use berth_model::cards::CardUsage;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::placement::Placement;

/// What movable pods have of each card, by node and slot. A node with no such pods has no entry.
#[derive(Default)]
pub struct MovableCards(HashMap<NodeId, Vec<CardUsage>>);

impl MovableCards {
    pub fn count(&mut self, placement: &Placement, sign: i64) {
        let by_slot = self.0.entry(placement.node).or_default();
        for charge in &placement.cards {
            let slot = charge.slot as usize;
            if by_slot.len() <= slot {
                by_slot.resize(slot + 1, CardUsage::default());
            }
            by_slot[slot].add(charge, sign);
        }
        if by_slot.iter().all(|used| *used == CardUsage::default()) {
            self.0.remove(&placement.node);
        }
    }

    /// How many of the node's cards are in use, and by movable pods only.
    pub fn on(&self, node: &NodeState) -> u32 {
        let Some(by_slot) = self.0.get(&node.id) else { return 0 };
        let cards = node.usage.cards.iter().zip(by_slot);
        cards.filter(|(card, movable)| !card.is_idle() && card.used == **movable).count() as u32
    }
}
