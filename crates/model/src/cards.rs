//! GPU cards: what a container requests of a card, and what is allocated on a card.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::MICROS_PER_GPU;
use crate::is_default;
use crate::reason::counted;

pub const WHOLE_MILLI: u32 = 1000;

/// How much of each card a container wants. With neither field, the whole card.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Share {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub milli: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
}

impl Share {
    pub fn is_whole(self) -> bool {
        self == Self::default()
    }

    /// What this share takes of a card with `card_mib` of memory (0 if unknown).
    pub fn on(self, card_mib: u32) -> Portion {
        match (self.milli, self.memory_mib) {
            // Once all of a card's compute is allocated, nobody can use the remaining memory.
            (Some(WHOLE_MILLI), Some(memory_mib)) => {
                Portion { milli: WHOLE_MILLI, memory_mib: memory_mib.max(card_mib) }
            }
            (milli, Some(memory_mib)) => Portion { milli: milli.unwrap_or(0), memory_mib },
            (milli, None) => {
                let milli = milli.unwrap_or(WHOLE_MILLI);
                let memory_mib = u64::from(card_mib) * u64::from(milli) / u64::from(WHOLE_MILLI);
                Portion { milli, memory_mib: memory_mib as u32 }
            }
        }
    }
}

/// Compute and memory on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Portion {
    pub milli: u32,
    pub memory_mib: u32,
}

impl Portion {
    /// Saturates, so that a sum too large for any card stays too large.
    pub fn plus(self, other: Self) -> Self {
        Self {
            milli: self.milli.saturating_add(other.milli),
            memory_mib: self.memory_mib.saturating_add(other.memory_mib),
        }
    }

    pub fn minus(self, other: Self) -> Self {
        Self {
            milli: self.milli.saturating_sub(other.milli),
            memory_mib: self.memory_mib.saturating_sub(other.memory_mib),
        }
    }

    pub fn raised_to(self, other: Self) -> Self {
        Self {
            milli: self.milli.max(other.milli),
            memory_mib: self.memory_mib.max(other.memory_mib),
        }
    }

    pub fn within(self, free: Self) -> bool {
        self.milli <= free.milli && self.memory_mib <= free.memory_mib
    }

    /// What a quota counts: the larger of the two fractions, in millionths of a card.
    pub fn quota_micros(self, card_mib: u32) -> i128 {
        let by_memory = match (self.memory_mib, card_mib) {
            (0, _) => 0,
            (_, 0) => MICROS_PER_GPU,
            (requested, total) => {
                (i128::from(requested) * MICROS_PER_GPU / i128::from(total)).max(1)
            }
        };
        by_memory.max(i128::from(self.milli) * 1000)
    }
}

/// When a container runs, which decides whose cards the container can reuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ContainerRole {
    Init,
    Sidecar,
    Main,
}

/// One container's request: `count` distinct cards, and `share` of each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CardRequest {
    pub container: String,
    pub role: ContainerRole,
    pub count: u32,
    pub share: Share,
}

impl std::fmt::Display for CardRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = match (self.share.milli, self.share.memory_mib) {
            (None, None) => return f.write_str(&counted(self.count, "whole GPU")),
            (Some(milli), None) => format!("{milli} gpu-milli"),
            (None, Some(mib)) => format!("{mib} MiB of GPU memory"),
            (Some(milli), Some(mib)) => format!("{milli} gpu-milli and {mib} MiB of GPU memory"),
        };
        match self.count {
            1 => write!(f, "{size} on one card"),
            count => write!(f, "{size} on each of {count} cards"),
        }
    }
}

/// What is free on a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FreeCard {
    pub free: Portion,
    pub card_mib: u32,
}

impl FreeCard {
    pub fn empty(card_mib: u32) -> Self {
        Self { free: Share::default().on(card_mib), card_mib }
    }

    pub fn is_empty(self) -> bool {
        self == Self::empty(self.card_mib)
    }

    /// Thousandths of the card that a new share could have: the lesser of compute and memory.
    pub fn usable_milli(self) -> u32 {
        if self.card_mib == 0 {
            return self.free.milli;
        }
        let by_memory = u64::from(self.free.memory_mib) * 1000 / u64::from(self.card_mib);
        self.free.milli.min(by_memory as u32)
    }
}

/// The sum of the allocations on a card. Prebound pods can take the sum past the card's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardUsage {
    pub milli: i64,
    pub memory_mib: i64,
    /// Allocations of the whole card, which stay exclusive even if the card's memory size changes.
    pub whole: i64,
}

impl CardUsage {
    pub fn add(&mut self, charge: &CardCharge, sign: i64) {
        self.milli += sign * i64::from(charge.milli);
        self.memory_mib += sign * i64::from(charge.memory_mib);
        self.whole += sign * i64::from(charge.whole);
    }
}

/// A card of a node. Allocations refer to a card by its slot: its index among the node's cards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// Shared, because a node's usage is copied at every change.
    pub id: Arc<str>,
    /// 0 if unknown.
    pub memory_mib: u32,
    /// False for a card that the node no longer has, or that only a prebound pod names.
    pub present: bool,
    pub used: CardUsage,
}

impl Card {
    /// The id of a card on a node that is described by a count.
    pub fn counted_id(slot: usize) -> String {
        format!("gpu-{slot}")
    }

    pub fn is_idle(&self) -> bool {
        self.used == CardUsage::default()
    }

    pub fn is_overbooked(&self) -> bool {
        let too_much_memory = self.used.whole == 0 && self.used.memory_mib > self.memory_mib.into();
        self.used.milli > WHOLE_MILLI.into() || too_much_memory || !(self.present || self.is_idle())
    }

    /// What is not allocated, whether or not the card is present.
    #[inline]
    pub fn unallocated(&self) -> FreeCard {
        let left = |size: u32, used: i64| match self.used.whole {
            0 => (i64::from(size) - used).clamp(0, size.into()) as u32,
            _ => 0,
        };
        let milli = left(WHOLE_MILLI, self.used.milli);
        let memory_mib = left(self.memory_mib, self.used.memory_mib);
        FreeCard { free: Portion { milli, memory_mib }, card_mib: self.memory_mib }
    }

    #[inline]
    pub fn free(&self) -> FreeCard {
        if self.present { self.unallocated() } else { FreeCard::default() }
    }
}

/// What a pod is allocated on one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardCharge {
    pub slot: u32,
    pub milli: u32,
    pub memory_mib: u32,
    pub whole: bool,
    /// It is the part that a claim has. The node's usage follows from the claim, and not from this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_claimed: bool,
}
