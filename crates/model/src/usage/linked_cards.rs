//! Finds the best-linked set among cards that pack alike.

use super::NodeUsage;
use crate::card_fit::CardFit;
use crate::cards::Portion;
use crate::device_topology::DeviceTopology;

/// Enough for every set of a node with 16 cards. A larger node gets the best set found by then.
const SETS_TRIED_MAX: usize = 13_000;
/// One NVLink outweighs every pair that merely shares a NUMA node.
const LINK_WEIGHT: u64 = 1 << 20;

impl DeviceTopology {
    fn closeness(&self, card: &str, peer: &str) -> u64 {
        let (Some(first), Some(second)) = (self.cards.get(card), self.cards.get(peer)) else {
            return 0;
        };
        let links = first.links.get(peer).map_or(0, |links| u64::from(*links).min(64));
        links * LINK_WEIGHT + u64::from(first.numa.is_some() && first.numa == second.numa)
    }
}

impl CardFit {
    /// Moves this fit to the best-linked cards with the same free capacity, which changes no
    /// packing.
    pub(crate) fn best_linked(&self, usage: &NodeUsage) -> Option<Self> {
        let device_topology = usage.device_topology.as_ref()?;
        let is_used = |slot: &usize| self.taken[*slot] != Portion::default();
        let used: Vec<usize> = (0..self.taken.len()).filter(is_used).collect();
        let free = usage.cards[*used.get(1)?].free();
        let alike: Vec<usize> =
            (0..self.taken.len()).filter(|slot| usage.cards[*slot].free() == free).collect();
        if !used.iter().all(|slot| alike.contains(slot)) {
            return None;
        }
        let id = |slot: &usize| usage.cards[*slot].id.as_ref();
        let row =
            |slot| alike.iter().map(|peer| device_topology.closeness(id(slot), id(peer))).collect();
        let closeness: Vec<Vec<u64>> = alike.iter().map(row).collect();
        let chosen = closest_set(&closeness, used.len());

        let mut fit = Self { picks: self.picks.clone(), ..Self::new(self.taken.len()) };
        let moved = |slot: usize| {
            used.iter().position(|used| *used == slot).map(|index| alike[chosen[index]])
        };
        for (_, slot) in &mut fit.picks {
            let to = moved(*slot as usize)?;
            fit.taken[to] = self.taken[*slot as usize];
            *slot = to as u32;
        }
        Some(fit)
    }
}

/// The `size` indexes with the highest total closeness. The first set wins a tie.
fn closest_set(closeness: &[Vec<u64>], size: usize) -> Vec<usize> {
    let total_closeness = |set: &[usize]| -> u64 {
        let pairs =
            set.iter().enumerate().flat_map(|(index, a)| set[..index].iter().map(move |b| (a, b)));
        pairs.map(|(a, b)| closeness[*a][*b]).sum()
    };
    let mut set: Vec<usize> = (0..size).collect();
    let mut best = (total_closeness(&set), set.clone());
    for _ in 0..SETS_TRIED_MAX / (1 + size * size / 256) {
        let spare = closeness.len() - size;
        let Some(last) = (0..size).rfind(|index| set[*index] < index + spare) else { break };
        let first = set[last] + 1;
        for (member, next) in set[last..].iter_mut().zip(first..) {
            *member = next;
        }
        let found = total_closeness(&set);
        if found > best.0 {
            best = (found, set.clone());
        }
    }
    best.1
}
