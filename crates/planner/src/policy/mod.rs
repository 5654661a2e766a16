//! Packing policies. Each puts a value on a node's state, and a cost on a change of state.

mod fgd;
mod room;

pub use berth_model::packing::Policy;
use std::ops::ControlFlow;

use berth_model::card_fit::{CardFit, each_fit};
use berth_model::cards::FreeCard;
use berth_model::names;

use crate::capacity::{Demand, FreeCapacity};
use crate::cluster::Cluster;
use crate::mix::{PodKind, WorkloadMix};
use crate::profiles::{FilterResult, Profile};

/// A pod with several containers or shares can fit a node in very many ways. This many are scored.
const FITS_SCORED: usize = 32;

/// A kind of pod, how often that kind arrives, and which profiles it accepts.
pub struct Arrivals<'a> {
    pub kind: &'a PodKind,
    pub count: f64,
    /// The result of the kind's constraints, for each profile of node.
    pub filter_by_profile: &'a [FilterResult],
}

/// A node's free capacity, with the value that the policy puts on it.
#[derive(Clone, Copy)]
pub struct ValuedCapacity<'a> {
    pub profile: Profile,
    pub free: &'a FreeCapacity,
    pub value: f32,
}

/// The part of a node's free capacity that policies weigh.
#[derive(Clone, Copy)]
struct PolicyInput<'a> {
    profile: Profile,
    cpu: i64,
    memory: i64,
    cards: &'a [FreeCard],
}

/// A policy, tuned to the cluster and the mix as they were at one moment.
pub enum Scorer {
    Room(room::ValueTables),
    Fgd(fgd::Workload),
    BestFit(LargestNode),
    Spread(LargestNode),
}

/// The most that any node offers.
pub struct LargestNode {
    cpu: f32,
    gpu_milli: f32,
}

impl LargestNode {
    fn of(cluster: &Cluster) -> Self {
        let usages = || cluster.nodes.iter().map(|node| &node.usage);
        let cpu = usages().map(|usage| usage.capacity.get(names::CPU)).fold(1, i128::max);
        let cards = usages().map(|usage| usage.cards.len()).fold(1, usize::max);
        Self { cpu: cpu as f32, gpu_milli: cards as f32 * 1000.0 }
    }

    fn share_left(&self, free: PolicyInput) -> f32 {
        let gpu_milli: u32 = free.cards.iter().map(|card| card.usable_milli()).sum();
        free.cpu as f32 / self.cpu + gpu_milli as f32 / self.gpu_milli
    }
}

impl Scorer {
    pub fn tune(policy: Policy, cluster: &Cluster, mix: &[Arrivals], seen: &WorkloadMix) -> Self {
        match policy {
            Policy::Room => Self::Room(room::ValueTables::new(cluster, mix, seen)),
            Policy::Fgd => Self::Fgd(fgd::Workload::new(cluster.profiles.count(), mix)),
            Policy::BestFit => Self::BestFit(LargestNode::of(cluster)),
            Policy::Spread => Self::Spread(LargestNode::of(cluster)),
        }
    }

    pub fn value_of(&self, profile: Profile, free: &FreeCapacity) -> f32 {
        self.value(PolicyInput { profile, cpu: free.cpu, memory: free.memory, cards: &free.cards })
    }

    fn value(&self, free: PolicyInput) -> f32 {
        match self {
            Self::Room(tables) => tables.value(free),
            Self::Fgd(workload) => workload.fragmentation(free),
            Self::BestFit(largest) | Self::Spread(largest) => largest.share_left(free),
        }
    }

    pub fn cost(&self, before: f32, after: f32) -> i64 {
        match self {
            Self::Room(_) => ((before - after) * 100.0).round() as i64,
            Self::Fgd(_) => -fgd::score(before - after),
            Self::BestFit(_) => (after * 1e5) as i64,
            Self::Spread(_) => -(after * 1e5) as i64,
        }
    }

    /// Breaks a tie among one node's fits, which are visited tightest first. The lowest wins.
    fn tie(&self, fit: &CardFit, visited: usize) -> i64 {
        match self {
            Self::Room(_) | Self::BestFit(_) => visited as i64,
            Self::Spread(_) => -(visited as i64),
            Self::Fgd(_) => fit.picks.first().map_or(0, |&(_, slot)| slot.into()),
        }
    }

    /// The least cost of placing `demand` on a node. `keep` is called with each better fit found.
    pub fn least_cost(
        &self,
        demand: &Demand,
        ValuedCapacity { profile, free, value }: ValuedCapacity,
        gpu_headroom: Option<i128>,
        mut keep: impl FnMut(&CardFit),
    ) -> Option<i64> {
        if !free.covers(demand) {
            return None;
        }
        let cpu = free.cpu - demand.cpu;
        let memory = free.memory - demand.memory;
        let takes_one_card = matches!(&demand.cards[..], [request] if request.count == 1);
        let has_init_cards = demand.has_init_cards();
        let mut best = None;
        let mut visited = 0;
        each_fit(&demand.cards, &free.cards, &mut |fit| {
            let quota = || fit.quota_micros(&demand.cards, |slot| free.cards[slot].card_mib);
            if gpu_headroom.is_some_and(|headroom| quota() > headroom) {
                return ControlFlow::Continue(());
            }
            let cards = &fit.left_on(&free.cards);
            let mut after = self.value(PolicyInput { profile, cpu, memory, cards });
            if free.movable_cards > 0 && matches!(self, Self::Room(_)) {
                after -= room::mixing_cost(demand, free, cards);
            }
            // Init containers reuse their pod's cards, whatever the policy would like.
            let allocated = if has_init_cards { quota() } else { 0 };
            let rank = (allocated, self.cost(value, after), self.tie(fit, visited));
            if best.is_none_or(|best| rank < best) {
                best = Some(rank);
                keep(fit);
            }
            visited += 1;
            if visited < FITS_SCORED || takes_one_card {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        best.map(|(_, cost, _)| cost)
    }
}
