//! How a node's cards and cores are linked, and which set of cards is linked best.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::card_fit::CardFit;
use crate::cards::Portion;
use crate::usage::NodeUsage;

/// Enough for every set of a node with 16 cards. On a larger one, the best found by then is taken.
const SETS_TRIED_MAX: usize = 13_000;
/// One NVLink outweighs every pair that merely shares a NUMA node.
const LINK_WORTH: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceTopology {
    pub cards: BTreeMap<String, CardTopology>,
    /// Each with its NUMA node.
    pub cores: BTreeMap<u32, Option<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardTopology {
    pub numa: Option<u32>,
    /// How many NVLinks it has to each peer.
    pub links: BTreeMap<String, u32>,
}

impl DeviceTopology {
    fn closeness(&self, card: &str, peer: &str) -> u64 {
        let (Some(own), Some(other)) = (self.cards.get(card), self.cards.get(peer)) else {
            return 0;
        };
        let links = own.links.get(peer).map_or(0, |links| u64::from(*links).min(64));
        links * LINK_WORTH + u64::from(own.numa.is_some() && own.numa == other.numa)
    }
}

impl CardFit {
    /// The same fit on the best-linked of the cards that have the same room, which packs alike.
    pub(crate) fn best_linked(&self, usage: &NodeUsage) -> Option<Self> {
        let device_topology = usage.device_topology.as_ref()?;
        let is_used = |slot: &usize| self.taken[*slot] != Portion::default();
        let used: Vec<usize> = (0..self.taken.len()).filter(is_used).collect();
        let room = usage.cards[*used.get(1)?].free();
        let alike: Vec<usize> =
            (0..self.taken.len()).filter(|slot| usage.cards[*slot].free() == room).collect();
        if !used.iter().all(|slot| alike.contains(slot)) {
            return None;
        }
        let id = |slot: &usize| usage.cards[*slot].id.as_str();
        let row = |own| alike.iter().map(|peer| device_topology.closeness(id(own), id(peer))).collect();
        let closeness: Vec<Vec<u64>> = alike.iter().map(row).collect();
        let chosen = closest_set(&closeness, used.len());

        let mut fit = Self { picks: self.picks.clone(), ..Self::new(self.taken.len()) };
        let moved =
            |slot: usize| used.iter().position(|own| *own == slot).map(|at| alike[chosen[at]]);
        for (_, slot) in &mut fit.picks {
            let to = moved(*slot as usize)?;
            (fit.taken[to], *slot) = (self.taken[*slot as usize], to as u32);
        }
        Some(fit)
    }
}

/// Of equally close sets, the first.
fn closest_set(closeness: &[Vec<u64>], size: usize) -> Vec<usize> {
    let worth = |set: &[usize]| -> u64 {
        let pairs =
            set.iter().enumerate().flat_map(|(at, a)| set[..at].iter().map(move |b| (a, b)));
        pairs.map(|(a, b)| closeness[*a][*b]).sum()
    };
    let mut set: Vec<usize> = (0..size).collect();
    let mut best = (worth(&set), set.clone());
    for _ in 0..SETS_TRIED_MAX / (1 + size * size / 256) {
        let spare = closeness.len() - size;
        let Some(last) = (0..size).rfind(|at| set[*at] < at + spare) else { break };
        let first = set[last] + 1;
        set[last..].iter_mut().zip(first..).for_each(|(member, next)| *member = next);
        let found = worth(&set);
        if found > best.0 {
            best = (found, set.clone());
        }
    }
    best.1
}
