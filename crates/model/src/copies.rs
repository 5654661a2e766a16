//! Places one pod on one node without a packing policy, and counts the copies that fit a node.

use std::ops::ControlFlow;

use crate::amounts::MICROS_PER_GPU;
use crate::card_fit::{CardFit, any_fit, each_fit};
use crate::cards::{ContainerRole, FreeCard};
use crate::claim_fit::{device_obstacle, place_with_claims};
use crate::cpu_pinning::PinnedCores;
use crate::names;
use crate::node::NodeId;
use crate::placement::Placement;
use crate::shape::Shape;
use crate::usage::NodeUsage;

/// No resource bounds the count.
pub const UNBOUNDED: u64 = i64::MAX as u64;
/// Where copies must be counted by placing them, counting stops here.
pub const COPIES_COUNTED_MAX: u64 = 10_000;
/// The limiting resource of a count, if enough CPU is free but too few cores are free to pin.
pub const CORES: &str = "cores";
/// The limiting resource of a count, if claims' devices run out first.
const DEVICES: &str = "devices";
/// The same, if the pod asks for GPUs that only a DeviceClass could serve, and none does.
const DEVICE_CLASS: &str = "DeviceClass";
const FITS_COMPARED: usize = 32;
/// Stands in for a node's pod limit, in weighing pods that request nothing else.
const TYPICAL_POD_LIMIT: i128 = 110;

/// How a pod fits a node, by one resource or by all together. The fields are named as in a resource
/// plugin's answer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    pub copies: u64,
    /// The fraction of the node that is in use.
    pub usage: f64,
    /// The fraction of the node that one copy would add.
    pub rate: f64,
    /// How much this resource counts when `usage` and `rate` are averaged over several.
    pub weight: f64,
}

impl Fit {
    /// Combines two resources: the lower count of copies, and the weighted means of the rest.
    pub fn and(self, other: Self) -> Self {
        let weight = self.weight + other.weight;
        let mean = |left: f64, right: f64| {
            if weight > 0.0 {
                (left * self.weight + right * other.weight) / weight
            } else {
                left.midpoint(right)
            }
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
    /// Whether the cards, cores and devices that one copy takes can change how many more fit.
    pub fn needs_trial_placement(&self) -> bool {
        let spreads_shares =
            self.cards.iter().any(|request| request.count > 1 && !request.share.is_whole());
        self.pins_cpu || self.cards.len() > 1 || spreads_shares || self.claims.is_some()
    }

    /// The tightest fit, unless another lets the init containers reuse more cards.
    fn default_fit(&self, free_cards: &[FreeCard]) -> Option<CardFit> {
        if self.cards.iter().all(|request| request.role != ContainerRole::Init) {
            return any_fit(&self.cards, free_cards);
        }
        let mut fits = Vec::new();
        each_fit(&self.cards, free_cards, &mut |fit| {
            fits.push(fit.clone());
            if fits.len() < FITS_COMPARED {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        fits.into_iter()
            .min_by_key(|fit| fit.quota_micros(&self.cards, |slot| free_cards[slot].card_mib))
    }
}

impl Placement {
    /// Places the pod on the tightest cards. A pinned pod gets cards of one NUMA node if possible,
    /// and cores on that NUMA node.
    pub fn on(node: NodeId, usage: &NodeUsage, shape: &Shape) -> Option<Self> {
        if !shape.might_fit_in(usage) || usage.is_overbooked() {
            return None;
        }
        if shape.claims.is_some() {
            return Some(place_with_claims(node, usage, shape, None)?.placement);
        }
        let free_cards = usage.free_cards();
        if !shape.pins_cpu {
            return Some(Self::new(node, usage, shape, &shape.default_fit(&free_cards)?));
        }
        let numa_nodes = usage.numa_nodes().into_iter().filter(|_| !shape.cards.is_empty());
        numa_nodes.map(Some).chain([None]).find_map(|numa| {
            let if_on_numa_node = |(slot, card): (usize, &FreeCard)| match numa {
                Some(_) if usage.numa_of_card(slot) != numa => FreeCard::default(),
                _ => *card,
            };
            let free_cards: Vec<FreeCard> =
                free_cards.iter().enumerate().map(if_on_numa_node).collect();
            Self::exactly(node, usage, shape, &shape.default_fit(&free_cards)?)
                .pinned(usage, &PinnedCores::new())
        })
    }

    /// This placement with cores for all of its CPU, preferring the `previous` cores.
    pub(crate) fn pinned(&self, usage: &NodeUsage, previous: &PinnedCores) -> Option<Self> {
        let slots: Vec<usize> = self.cards.iter().map(|card| card.slot as usize).collect();
        let cores = usage.pin(self.resources.get(names::CPU), &slots, previous)?;
        Some(Self { cores, ..self.clone() })
    }
}

impl NodeUsage {
    /// How many more pods of `shape` fit, and the resource that runs out first.
    pub fn copies<'s>(&self, shape: &'s Shape) -> (u64, &'s str) {
        let times = |free: i128, each: i128| free.checked_div(each).map(|n| n.max(0) as u64);
        let is_claimed = |resource: &str| {
            shape.claims.as_ref().is_some_and(|it| it.serves(resource) && !self.offers(resource))
        };
        let by_resource =
            shape.resources.iter().filter(|(resource, _)| !is_claimed(resource)).filter_map(
                |(resource, each)| Some((times(self.free(resource)?, each)?, resource)),
            );
        let by_resource = by_resource.min_by_key(|(copies, _)| *copies).unwrap_or((UNBOUNDED, ""));
        if self.is_overbooked() {
            return (0, "over capacity");
        }
        let by_cards_or_cores = match &shape.cards[..] {
            _ if shape.needs_trial_placement() => self.count_by_placing(shape, by_resource.0),
            [_] if self.cards_need_claims() => Some((0, DEVICE_CLASS)),
            [request] => {
                let on_each = self.cards.iter().filter_map(|card| {
                    let free = card.free().free;
                    let each = request.share.on(card.memory_mib);
                    let by_milli = times(free.milli.into(), each.milli.into());
                    let by_memory = times(free.memory_mib.into(), each.memory_mib.into());
                    by_milli.into_iter().chain(by_memory).min()
                });
                Some((on_each.sum::<u64>() / u64::from(request.count), names::GPU))
            }
            _ => None,
        };
        by_cards_or_cores.filter(|(copies, _)| *copies <= by_resource.0).unwrap_or(by_resource)
    }

    /// `None` if `most` copies fit.
    fn count_by_placing(&self, shape: &Shape, most: u64) -> Option<(u64, &'static str)> {
        let mut usage = self.clone();
        for copies in 0..most {
            match Placement::on(NodeId(0), &usage, shape) {
                _ if copies == COPIES_COUNTED_MAX => return Some((copies, "not counted further")),
                Some(placement) => usage.add(&placement),
                None if shape.claims.iter().any(|it| device_obstacle(&usage, it).is_some()) => {
                    return Some((copies, DEVICES));
                }
                None if any_fit(&shape.cards, &usage.free_cards()).is_none() => {
                    return Some((copies, names::GPU));
                }
                None => return Some((copies, CORES)),
            }
        }
        None
    }

    /// (used, capacity) of CPU, memory or GPUs.
    pub fn load(&self, resource: &str) -> (i128, i128) {
        if resource != names::GPU {
            return (self.used.get(resource), self.capacity.get(resource));
        }
        let all = self.present_cards() as i128 * MICROS_PER_GPU;
        let free = self.cards.iter().map(|card| i128::from(card.free().usable_milli()) * 1000);
        (all - free.sum::<i128>(), all)
    }

    /// `usage` and `rate` are those of the pod's dominant resource.
    pub fn fit(&self, shape: &Shape, copies: u64) -> Fit {
        let card_mib = self.cards.first().map_or(0, |card| card.memory_mib);
        let requested = [
            (names::CPU, shape.resources.get(names::CPU)),
            (names::MEMORY, shape.resources.get(names::MEMORY)),
            (names::GPU, shape.gpu_micros_on(card_mib)),
        ];
        let parts = |requested: i128, (used, all): (i128, i128)| {
            (requested as f64 / all.max(1) as f64, used as f64 / all.max(1) as f64)
        };
        let requested = requested.into_iter().filter(|(_, requested)| *requested > 0);
        let dominant = requested.map(|(resource, requested)| parts(requested, self.load(resource)));
        let (rate, usage) = dominant
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap_or_else(|| parts(1, (self.used.get(names::PODS), TYPICAL_POD_LIMIT)));
        Fit { copies, usage, rate, weight: if shape.pins_cpu { 100.0 } else { 1.0 } }
    }
}
