//! One pod's place on one node, where no policy has a say, and how many copies of it fit there.

use std::ops::ControlFlow;

use crate::amounts::MICROS_PER_GPU;
use crate::card_fit::{CardFit, any_fit, each_fit};
use crate::cards::{FreeCard, ContainerRole};
use crate::cpu_pinning::PinnedCores;
use crate::node::NodeId;
use crate::shape::Shape;
use crate::usage::NodeUsage;
use crate::placement::Placement;
use crate::names;

/// No resource bounds the count.
pub const UNBOUNDED: u64 = i64::MAX as u64;
/// Where copies must be counted by placing them, counting stops here.
pub const COPIES_COUNTED_MAX: u64 = 10_000;
/// What a count says has run out, if the CPU is there but the cores to pin are not.
pub const CORES: &str = "cores";
const FITS_COMPARED: usize = 32;
/// Stands in for a node's cap, in weighing pods that ask for nothing else.
const PODS_USUAL: i128 = 110;

/// What one resource, or all together, says of a pod on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    pub copies: u64,
    /// The part of the node that is in use, and the part that one copy would add.
    pub usage: f64,
    pub rate: f64,
    pub weight: f64,
}

impl Fit {
    /// The fewer copies, and the weighted means.
    pub fn and(self, other: Self) -> Self {
        let weight = self.weight + other.weight;
        let mean = |own: f64, theirs: f64| match weight > 0.0 {
            true => (own * self.weight + theirs * other.weight) / weight,
            false => own.midpoint(theirs),
        };
        Self {
            copies: self.copies.min(other.copies),
            usage: mean(self.usage, other.usage),
            rate: mean(self.rate, other.rate),
            weight,
        }
    }
}

pub fn total_copies(each: impl IntoIterator<Item = u64>) -> u64 {
    each.into_iter().fold(0, u64::saturating_add).min(UNBOUNDED)
}

impl Shape {
    /// Whether the cards and cores that one copy takes can change how many more fit.
    pub fn needs_trial_placement(&self) -> bool {
        let spreads_shares = self.cards.iter().any(|ask| ask.count > 1 && !ask.share.is_whole());
        self.pins_cpu || self.cards.len() > 1 || spreads_shares
    }

    /// The tightest fit, unless in another its init containers reuse more.
    fn plainest_fit(&self, rooms: &[FreeCard]) -> Option<CardFit> {
        if self.cards.iter().all(|ask| ask.role != ContainerRole::Init) {
            return any_fit(&self.cards, rooms);
        }
        let mut fits = Vec::new();
        each_fit(&self.cards, rooms, &mut |fit| {
            fits.push(fit.clone());
            if fits.len() < FITS_COMPARED {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        fits.into_iter().min_by_key(|fit| fit.quota_micros(&self.cards, |at| rooms[at].card_mib))
    }
}

impl Placement {
    /// On the tightest cards. A pinned pod gets cards of one NUMA node if it can, and cores beside them.
    pub fn on(node: NodeId, usage: &NodeUsage, shape: &Shape) -> Option<Self> {
        if !shape.might_fit_in(usage) || usage.is_overbooked() {
            return None;
        }
        let rooms = usage.free_cards();
        if !shape.pins_cpu {
            return Some(Self::new(node, usage, shape, &shape.plainest_fit(&rooms)?));
        }
        let numa_nodes = usage.numa_nodes().into_iter().filter(|_| !shape.cards.is_empty());
        numa_nodes.map(Some).chain([None]).find_map(|numa| {
            let room = |(slot, room): (usize, &FreeCard)| match numa {
                Some(_) if usage.numa_of_card(slot) != numa => FreeCard::default(),
                _ => *room,
            };
            let rooms: Vec<FreeCard> = rooms.iter().enumerate().map(room).collect();
            Self::exactly(node, usage, shape, &shape.plainest_fit(&rooms)?)
                .pinned(usage, &PinnedCores::new())
        })
    }

    /// With cores for all its CPU.
    pub(crate) fn pinned(&self, usage: &NodeUsage, had: &PinnedCores) -> Option<Self> {
        let slots: Vec<usize> = self.cards.iter().map(|card| card.slot as usize).collect();
        let cores = usage.pin(self.resources.get(names::CPU), &slots, had)?;
        Some(Self { cores, ..self.clone() })
    }
}

impl NodeUsage {
    /// How many more such pods fit, and what runs out first.
    pub fn copies<'s>(&self, shape: &'s Shape) -> (u64, &'s str) {
        let times = |free: i128, each: i128| free.checked_div(each).map(|n| n.max(0) as u64);
        let by_resource = shape
            .resources
            .iter()
            .filter_map(|(resource, each)| Some((times(self.free(resource)?, each)?, resource)));
        let by_resource = by_resource.min_by_key(|(copies, _)| *copies).unwrap_or((UNBOUNDED, ""));
        if self.is_overbooked() {
            return (0, "over capacity");
        }
        let finer = match &shape.cards[..] {
            _ if shape.needs_trial_placement() => self.count_by_placing(shape, by_resource.0),
            [ask] => {
                let on_each = self.cards.iter().filter_map(|card| {
                    let (free, each) = (card.free().free, ask.share.on(card.memory_mib));
                    let by_milli = times(free.milli.into(), each.milli.into());
                    let by_memory = times(free.memory_mib.into(), each.memory_mib.into());
                    by_milli.into_iter().chain(by_memory).min()
                });
                Some((on_each.sum::<u64>() / u64::from(ask.count), names::GPU))
            }
            _ => None,
        };
        finer.filter(|(copies, _)| *copies <= by_resource.0).unwrap_or(by_resource)
    }

    /// `None` if `most` fit.
    fn count_by_placing(&self, shape: &Shape, most: u64) -> Option<(u64, &'static str)> {
        let mut usage = self.clone();
        for copies in 0..most {
            match Placement::on(NodeId(0), &usage, shape) {
                _ if copies == COPIES_COUNTED_MAX => return Some((copies, "not counted further")),
                Some(placement) => usage.add(&placement),
                None if any_fit(&shape.cards, &usage.free_cards()).is_none() => {
                    return Some((copies, names::GPU));
                }
                None => return Some((copies, CORES)),
            }
        }
        None
    }

    /// (in use, in all), of CPU, memory or GPUs.
    pub fn load(&self, resource: &str) -> (i128, i128) {
        if resource != names::GPU {
            return (self.used.get(resource), self.capacity.get(resource));
        }
        let all = self.present_cards() as i128 * MICROS_PER_GPU;
        let free = self.cards.iter().map(|card| i128::from(card.free().usable_milli()) * 1000);
        (all - free.sum::<i128>(), all)
    }

    /// Usage and rate are of the resource that the pod takes the largest part of.
    pub fn fit(&self, shape: &Shape, copies: u64) -> Fit {
        let card_mib = self.cards.first().map_or(0, |card| card.memory_mib);
        let asked = [
            (names::CPU, shape.resources.get(names::CPU)),
            (names::MEMORY, shape.resources.get(names::MEMORY)),
            (names::GPU, shape.gpu_micros_on(card_mib)),
        ];
        let parts = |asked: i128, (used, all): (i128, i128)| {
            (asked as f64 / all.max(1) as f64, used as f64 / all.max(1) as f64)
        };
        let asked = asked.into_iter().filter(|(_, asked)| *asked > 0);
        let dominant = asked.map(|(resource, asked)| parts(asked, self.load(resource)));
        let (rate, usage) = dominant
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap_or_else(|| parts(1, (self.used.get(names::PODS), PODS_USUAL)));
        Fit { copies, usage, rate, weight: if shape.pins_cpu { 100.0 } else { 1.0 } }
    }
}
