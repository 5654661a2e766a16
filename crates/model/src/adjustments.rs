//! What an operator has set by hand on a node: capacity, and usage that no pod accounts for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::cards::Card;
use crate::names;
use crate::node::{CardSpec, Inventory};
use crate::placement::Placement;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adjustments {
    /// Overrides of the capacity that the node's manifest or agent declares.
    pub capacity: Amounts,
    /// The inventory as last declared. Kept only while `capacity` overrides part of it.
    #[serde(rename = "stated")]
    pub(crate) declared: Option<Inventory>,
    /// Manual usage, by name. [`crate::usage::NodeUsage`] counts each entry like an allocation.
    pub usage: BTreeMap<String, Placement>,
}

/// A new amount, or a change to the present one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AmountChange {
    To(i128),
    By(i128),
}

pub type AmountChanges = BTreeMap<String, AmountChange>;

impl AmountChange {
    pub fn applied_to(self, present: i128) -> i128 {
        match self {
            Self::To(amount) => amount,
            Self::By(change) => present + change,
        }
    }
}

impl Adjustments {
    /// Remembers `declared`, and returns it with the capacity overrides applied.
    pub(crate) fn overlay(&mut self, declared: &Inventory) -> Inventory {
        self.declared = (!self.capacity.is_empty()).then(|| declared.clone());
        let mut inventory = declared.clone();
        for (resource, amount) in self.capacity.iter() {
            if declared.device_topology.is_some() && resource.contains('/') {
                continue;
            }
            if resource == names::GPU {
                let memory_mib = declared.cards.first().map_or(0, |card| card.memory_mib);
                let card = |slot| CardSpec { id: Card::counted_id(slot), memory_mib };
                inventory.cards = (0..(amount / MICROS_PER_GPU) as usize).map(card).collect();
            } else {
                inventory.capacity.set(resource, amount);
            }
        }
        inventory
    }
}
