//! Pinned CPUs: which cores a pod gets, and which are left to the rest.

use std::collections::BTreeMap;

use crate::usage::NodeUsage;
use crate::names;

const CORE_MILLI: u32 = 1000;
/// As many as Linux's affinity mask holds.
pub const CORES_MAX: u32 = 1024;

/// Thousandths of each core, by its number.
pub type PinnedCores = BTreeMap<u32, u32>;

impl NodeUsage {
    /// Each with its NUMA node. A node with no agent has as many as its whole CPUs, in no NUMA node.
    pub fn cores(&self) -> Vec<(u32, Option<u32>)> {
        match &self.device_topology {
            Some(device_topology) => device_topology.cores.iter().map(|(core, numa)| (*core, *numa)).collect(),
            None => {
                let count = self.capacity.get(names::CPU) / i128::from(CORE_MILLI);
                (0..count.min(CORES_MAX.into()) as u32).map(|core| (core, None)).collect()
            }
        }
    }

    /// Where the pods that are not pinned run: on the cores that nobody has, or if none is left, on all.
    pub fn shared_cores(&self) -> Vec<u32> {
        let all = || self.cores().into_iter().map(|(core, _)| core);
        let unpinned: Vec<u32> = all().filter(|core| !self.pinned.contains_key(core)).collect();
        if unpinned.is_empty() { all().collect() } else { unpinned }
    }

    /// Equal for nodes whose cores are pinned alike, and lie alike beside cards with the same room.
    pub fn core_layout(&self) -> impl std::hash::Hash + Eq + use<> {
        let cards = self.cards.iter().enumerate();
        let cards: Vec<_> =
            cards.map(|(slot, card)| (card.free(), self.numa_of_card(slot))).collect();
        (self.cores(), self.pinned.clone(), cards)
    }

    pub(crate) fn numa_of_card(&self, slot: usize) -> Option<u32> {
        self.device_topology.as_ref()?.cards.get(&self.cards.get(slot)?.id)?.numa
    }

    /// Of its cores, in order.
    pub(crate) fn numa_nodes(&self) -> Vec<u32> {
        let cores = self.device_topology.iter().flat_map(|device_topology| device_topology.cores.values());
        Vec::from_iter(cores.flatten().copied().collect::<std::collections::BTreeSet<u32>>())
    }

    fn core_room(&self, core: u32) -> u32 {
        (i64::from(CORE_MILLI) - self.pinned.get(&core).unwrap_or(&0)).max(0) as u32
    }

    pub(crate) fn admits_pins(&self, pins: &PinnedCores) -> bool {
        pins.iter().all(|(core, milli)| *milli <= self.core_room(*core))
    }

    pub(crate) fn has_overbooked_core(&self) -> bool {
        self.pinned.values().any(|milli| *milli > CORE_MILLI.into())
    }

    /// Cores for `milli` CPU on the NUMA nodes of the cards in `slots`, or with no such cards on one
    /// NUMA node if any will do. Those that the pod `had` come first.
    pub fn pin(&self, milli: i128, slots: &[usize], had: &PinnedCores) -> Option<PinnedCores> {
        let (milli, cores, all) = (u32::try_from(milli).ok()?, self.cores(), self.numa_nodes());
        let within = |wanted: &[u32]| {
            let is_wanted = |numa: &Option<u32>| numa.is_some_and(|numa| wanted.contains(&numa));
            let cores = cores.iter().filter(|(_, numa)| wanted.is_empty() || is_wanted(numa));
            choose(cores.map(|(core, _)| (*core, self.core_room(*core))).collect(), milli, had)
        };
        let of_cards = slots.iter().filter_map(|slot| self.numa_of_card(*slot));
        let of_cards: Vec<u32> = of_cards.filter(|numa| all.contains(numa)).collect();
        if !of_cards.is_empty() {
            return within(&of_cards);
        }
        let had_on = cores.iter().filter(|(core, _)| had.contains_key(core));
        let mut singly = had_on.filter_map(|(_, numa)| *numa).take(1).chain(all);
        singly.find_map(|numa| within(&[numa])).or_else(|| within(&[]))
    }
}

/// Whole cores, lowest first, and any remainder on the tightest core. `rooms` is what each has free.
fn choose(mut rooms: Vec<(u32, u32)>, milli: u32, had: &PinnedCores) -> Option<PinnedCores> {
    let (whole, rest) = ((milli / CORE_MILLI) as usize, milli % CORE_MILLI);
    let had_of = |core: &u32| had.get(core).copied().unwrap_or(0);
    rooms.sort_by_key(|(core, _)| std::cmp::Reverse(had_of(core)));
    let idle = || rooms.iter().filter(|(_, room)| *room == CORE_MILLI).map(|(core, _)| *core);
    let spare = idle().count().checked_sub(whole)?;
    let kept: Vec<u32> = idle().take(whole).filter(|core| had_of(core) == CORE_MILLI).collect();

    let mut pins = PinnedCores::new();
    if rest > 0 {
        let open = rooms.iter().filter(|(core, room)| {
            *room >= rest && (*room < CORE_MILLI || spare > 0) && !kept.contains(core)
        });
        pins.insert(open.min_by_key(|(core, room)| (had_of(core) == 0, *room, *core))?.0, rest);
    }
    let others: Vec<u32> = idle().filter(|core| !pins.contains_key(core)).take(whole).collect();
    pins.extend(others.into_iter().map(|core| (core, CORE_MILLI)));
    Some(pins)
}

/// As Linux and Docker take it: `0,2,3`.
pub fn core_list<'a>(cores: impl IntoIterator<Item = &'a u32>) -> String {
    cores.into_iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}
