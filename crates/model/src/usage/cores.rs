//! Chooses the cores that a pinned pod gets, and the cores that the other pods share.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::NodeUsage;
use crate::cpu_pinning::{CORE_MILLI, CORES_MAX, PinnedCores};
use crate::names;

impl NodeUsage {
    /// Each core with its NUMA node. A node with no agent has a core for each whole CPU, and no
    /// NUMA nodes.
    pub fn cores(&self) -> Vec<(u32, Option<u32>)> {
        match &self.device_topology {
            Some(topology) => topology.cores.iter().map(|(core, numa)| (*core, *numa)).collect(),
            None => {
                let count = self.capacity.get(names::CPU) / i128::from(CORE_MILLI);
                (0..count.min(CORES_MAX.into()) as u32).map(|core| (core, None)).collect()
            }
        }
    }

    /// The cores for pods that are not pinned: the unpinned cores, or all cores if none is left.
    pub fn shared_cores(&self) -> Vec<u32> {
        let all = || self.cores().into_iter().map(|(core, _)| core);
        let unpinned: Vec<u32> = all().filter(|core| !self.pinned.contains_key(core)).collect();
        if unpinned.is_empty() { all().collect() } else { unpinned }
    }

    /// A key that is equal for nodes with the same pins, free cards and NUMA layout.
    pub fn core_layout(&self) -> impl std::hash::Hash + Eq + use<> {
        let cards = self.cards.iter().enumerate();
        let cards: Vec<_> =
            cards.map(|(slot, card)| (card.free(), self.numa_of_card(slot))).collect();
        (self.cores(), self.pinned.clone(), cards)
    }

    pub(crate) fn numa_of_card(&self, slot: usize) -> Option<u32> {
        self.device_topology.as_ref()?.cards.get(&*self.cards.get(slot)?.id)?.numa
    }

    /// The NUMA nodes that have cores, in order.
    pub(crate) fn numa_nodes(&self) -> Vec<u32> {
        let cores = self.device_topology.iter().flat_map(|topology| topology.cores.values());
        Vec::from_iter(cores.flatten().copied().collect::<BTreeSet<u32>>())
    }

    fn free_on_core(&self, core: u32) -> u32 {
        (i64::from(CORE_MILLI) - self.pinned.get(&core).unwrap_or(&0)).max(0) as u32
    }

    pub(crate) fn admits_pins(&self, pins: &PinnedCores) -> bool {
        pins.iter().all(|(core, milli)| *milli <= self.free_on_core(*core))
    }

    pub(crate) fn has_overbooked_core(&self) -> bool {
        self.pinned.values().any(|milli| *milli > CORE_MILLI.into())
    }

    /// Chooses cores for `milli` CPU on the NUMA nodes of the cards in `slots`. With no such cards,
    /// one NUMA node is used if any suffices. The pod's `previous` cores come first.
    pub fn pin(&self, milli: i128, slots: &[usize], previous: &PinnedCores) -> Option<PinnedCores> {
        let milli = u32::try_from(milli).ok()?;
        let cores = self.cores();
        let all = self.numa_nodes();
        let within = |wanted: &[u32]| {
            let is_wanted = |numa: &Option<u32>| numa.is_some_and(|numa| wanted.contains(&numa));
            let cores = cores.iter().filter(|(_, numa)| wanted.is_empty() || is_wanted(numa));
            choose(
                cores.map(|(core, _)| (*core, self.free_on_core(*core))).collect(),
                milli,
                previous,
            )
        };
        let of_cards = slots.iter().filter_map(|slot| self.numa_of_card(*slot));
        let of_cards: Vec<u32> = of_cards.filter(|numa| all.contains(numa)).collect();
        if !of_cards.is_empty() {
            return within(&of_cards);
        }
        let previous_cores = cores.iter().filter(|(core, _)| previous.contains_key(core));
        let mut numa_nodes = previous_cores.filter_map(|(_, numa)| *numa).take(1).chain(all);
        numa_nodes.find_map(|numa| within(&[numa])).or_else(|| within(&[]))
    }
}

/// Takes whole cores, lowest first, and puts any remainder on the tightest core. `cores` has each
/// core's number and free thousandths.
fn choose(mut cores: Vec<(u32, u32)>, milli: u32, previous: &PinnedCores) -> Option<PinnedCores> {
    let whole = (milli / CORE_MILLI) as usize;
    let rest = milli % CORE_MILLI;
    let previous_on = |core: &u32| previous.get(core).copied().unwrap_or(0);
    cores.sort_by_key(|(core, _)| Reverse(previous_on(core)));
    let idle = || cores.iter().filter(|(_, free)| *free == CORE_MILLI).map(|(core, _)| *core);
    let spare = idle().count().checked_sub(whole)?;
    let kept: Vec<u32> =
        idle().take(whole).filter(|core| previous_on(core) == CORE_MILLI).collect();

    let mut pins = PinnedCores::new();
    if rest > 0 {
        let open = cores.iter().filter(|(core, free)| {
            *free >= rest && (*free < CORE_MILLI || spare > 0) && !kept.contains(core)
        });
        pins.insert(
            open.min_by_key(|(core, free)| (previous_on(core) == 0, *free, *core))?.0,
            rest,
        );
    }
    let others: Vec<u32> = idle().filter(|core| !pins.contains_key(core)).take(whole).collect();
    pins.extend(others.into_iter().map(|core| (core, CORE_MILLI)));
    Some(pins)
}
