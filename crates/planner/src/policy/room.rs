//! The `room` policy: a node is worth what the arriving mix could still use of the node's GPUs.
//!
//! `docs/packing.md` gives the formulas. The constants are empirical.

use std::collections::BTreeMap;

use berth_model::cards::{FreeCard, WHOLE_MILLI};
use smallvec::SmallVec;

use super::{Arrivals, PolicyInput};
use crate::capacity::{Demand, FreeCapacity};
use crate::cluster::Cluster;
use crate::mix::{PodKind, WorkloadMix};

/// The least chance that a fragment stays unused for good, each time a pod is too big for it.
const STRANDING_CHANCE_MIN: f64 = 0.02;
/// How strongly churn sends pods to fuller nodes, so that emptier nodes become free.
const CONSOLIDATION_WEIGHT: f64 = 0.05;
/// Even a filling cluster prefers the fuller of two nodes that are otherwise as good.
const CONSOLIDATION_WEIGHT_MIN: f64 = 0.002;
/// A small cluster fills before a rare pod comes for a fragment, so the chance of stranding is at
/// least this over √cards.
const STRANDING_CHANCE_WHEN_SMALL: f64 = 1.2;
/// The share of its value that a GPU keeps when its node has too little CPU or memory to use it.
/// With none, such a node would look worthless and its last CPU would be given away.
const STARVED_GPU_VALUE: f32 = 0.3;
/// Arrivals assumed of each size of whole-card pod, so that the first pods do not break up every
/// large node before a large pod has been seen.
const ASSUMED_ARRIVALS: f64 = 0.1;
/// Movable pods are kept together and apart from the rest, so that a few moves can empty a node.
/// These are the costs, for each movable card of a node, of beginning to use another of its cards.
const MIXING_COST: f32 = 60.0;
const MIXING_COST_IF_MOVABLE: f32 = -30.0;
const SIMD_LANES: usize = 8;
const MIB: f32 = 1024.0 * 1024.0;
/// Stands in for "no limit" without the NaN that infinity times zero would give.
const UNLIMITED: f32 = 1e12;

/// Eight terms of a node's value, laid out for SIMD. Unused SIMD lanes weigh nothing.
#[derive(Clone, Default)]
struct ValueTerms {
    weight: [f32; SIMD_LANES],
    cpu: [f32; SIMD_LANES],
    memory: [f32; SIMD_LANES],
    /// The empty cards that a pod of several whole cards takes; 0 for any other pod.
    whole_cards: [f32; SIMD_LANES],
    /// Just over `1 / whole_cards`.
    pods_per_card: [f32; SIMD_LANES],
    gpu_per_cpu: [f32; SIMD_LANES],
    gpu_per_memory: [f32; SIMD_LANES],
}

pub struct ValueTables {
    /// For each size of fragment, how many thousandths the mix will use.
    fill: Vec<f32>,
    terms_by_profile: Vec<Vec<ValueTerms>>,
    consolidation_weight: f32,
}

impl ValueTables {
    pub fn new(cluster: &Cluster, arrivals: &[Arrivals], seen: &WorkloadMix) -> Self {
        let unseen = whole_card_kinds(cluster);
        let anywhere = vec![Ok(Default::default()); cluster.profiles.count()];
        let unseen: Vec<_> = unseen
            .iter()
            .map(|kind| Arrivals { kind, count: ASSUMED_ARRIVALS, filter_by_profile: &anywhere })
            .collect();
        let mix: Vec<&Arrivals> =
            arrivals.iter().chain(&unseen).filter(|arrivals| arrivals.kind.count > 0).collect();

        let churn = seen.churn();
        let small_cluster_floor =
            STRANDING_CHANCE_WHEN_SMALL / (cluster.card_count.max(1) as f64).sqrt();
        let fill = fill_table(
            seen.shares(),
            churn.max(small_cluster_floor).clamp(STRANDING_CHANCE_MIN, 1.0),
        );
        let consolidation_weight =
            ((CONSOLIDATION_WEIGHT * churn).max(CONSOLIDATION_WEIGHT_MIN) / 1000.0) as f32;
        let mut tables = Self { fill, terms_by_profile: Vec::new(), consolidation_weight };
        let weights = tables.weights(cluster, &mix, churn);
        let terms = (0..cluster.profiles.count()).map(|profile| terms_for(profile, &mix, &weights));
        tables.terms_by_profile = terms.collect();
        tables
    }

    /// Summed in whole numbers of 1/256, so that the cards' order cannot change the result.
    fn usable(&self, cards: &[FreeCard]) -> f32 {
        cards
            .iter()
            .map(|card| (self.fill[card.usable_milli() as usize] * 256.0) as u32)
            .sum::<u32>() as f32
            / 256.0
    }

    /// A kind weighs more the more often it arrives, and the less of the cluster it still fits.
    fn weights(&self, cluster: &Cluster, mix: &[&Arrivals], churn: f64) -> Vec<f64> {
        let mut everywhere = 0.0;
        let mut where_it_fits = vec![0.0; mix.len()];
        for class in cluster.live_classes() {
            let usable = f64::from(self.usable(&class.free.cards)) * class.nodes.len() as f64;
            if usable == 0.0 {
                continue;
            }
            everywhere += usable;
            let mut fragments: SmallVec<[u32; 8]> =
                class.free.cards.iter().map(|c| c.usable_milli()).collect();
            fragments.sort_unstable_by(|a, b| b.cmp(a));
            for (Arrivals { kind, filter_by_profile, .. }, sum) in
                mix.iter().zip(&mut where_it_fits)
            {
                let fits = kind.cpu <= class.free.cpu
                    && kind.memory <= class.free.memory
                    && fragments
                        .get(kind.count as usize - 1)
                        .is_some_and(|fragment| *fragment >= kind.milli)
                    && filter_by_profile[class.profile as usize].is_ok();
                *sum += if fits { usable } else { 0.0 };
            }
        }
        let share = |arrivals: &&Arrivals| arrivals.count * arrivals.kind.total_milli().powf(churn);
        let total: f64 = mix.iter().map(share).sum();
        let scarcity =
            where_it_fits.iter().map(|fitting| (1000.0 + everywhere) / (1000.0 + fitting));
        mix.iter()
            .zip(scarcity)
            .map(|(arrivals, scarcity)| share(arrivals) / total * scarcity)
            .collect()
    }

    pub(super) fn value(&self, free: PolicyInput) -> f32 {
        let usable = self.usable(free.cards);
        if usable == 0.0 {
            return 0.0;
        }
        let whole_cards = free.cards.iter().filter(|card| card.is_empty()).count() as f32;
        let cpu = (free.cpu as f32).max(1e-3);
        let memory = (free.memory as f32 / MIB).max(1e-3);
        let least = |a: f32, b: f32| if a < b { a } else { b };
        let mut sums = [0.0_f32; SIMD_LANES];
        for terms in &self.terms_by_profile[free.profile as usize] {
            for (lane, sum) in sums.iter_mut().enumerate() {
                let fits = (terms.cpu[lane] <= cpu)
                    & (terms.memory[lane] <= memory)
                    & (terms.whole_cards[lane] <= whole_cards);
                let supported =
                    least(cpu * terms.gpu_per_cpu[lane], memory * terms.gpu_per_memory[lane]);
                let in_whole_pods = floor(whole_cards * terms.pods_per_card[lane])
                    * terms.whole_cards[lane]
                    * 1000.0;
                let offered = if terms.whole_cards[lane] > 0.0 { in_whole_pods } else { usable };
                let value = terms.weight[lane]
                    * ((1.0 - STARVED_GPU_VALUE) * least(offered, supported)
                        + STARVED_GPU_VALUE * offered);
                *sum += if fits { value } else { 0.0 };
            }
        }
        sums.iter().sum::<f32>() + self.consolidation_weight * usable * usable
    }
}

/// The further cost of a pod that leaves the cards `after` on a node with movable pods.
pub(super) fn mixing_cost(demand: &Demand, before: &FreeCapacity, after: &[FreeCard]) -> f32 {
    let empty = |cards: &[FreeCard]| cards.iter().filter(|card| card.is_empty()).count() as f32;
    let cost = if demand.is_movable { MIXING_COST_IF_MOVABLE } else { MIXING_COST };
    cost * (empty(&before.cards) - empty(after)) * before.movable_cards as f32
}

/// For a small number that is not negative. `f32::floor` is a call, which would not vectorise.
fn floor(number: f32) -> f32 {
    const NO_FRACTION: f32 = (1 << 23) as f32;
    (number + (NO_FRACTION - 0.5)) - NO_FRACTION
}

/// Pods of 1, 2, 4 and so on whole cards, up to the largest node.
fn whole_card_kinds(cluster: &Cluster) -> Vec<PodKind> {
    let widest =
        cluster.live_classes().map(|class| class.free.cards.len() as u32).max().unwrap_or(0);
    let counts = (0..).map(|power| 1 << power).take_while(|count| *count <= widest);
    counts
        .map(|count| PodKind {
            cpu: 0,
            memory: 0,
            milli: WHOLE_MILLI,
            count,
            constraints: Default::default(),
        })
        .collect()
}

fn fill_table(shares: &BTreeMap<u32, f64>, stranding_chance: f64) -> Vec<f32> {
    let total: f64 = shares.values().sum();
    let shares: Vec<(usize, f64)> =
        shares.iter().map(|(size, count)| (*size as usize, count / total)).collect();
    let mut fill = vec![0.0_f64; WHOLE_MILLI as usize + 1];
    for fragment in 1..fill.len() {
        let mut fitting = 0.0;
        let mut used = 0.0;
        let mut if_split = 0.0_f64;
        for &(size, share) in shares.iter().take_while(|(size, _)| *size <= fragment) {
            fitting += share;
            used += share * (size as f64 + fill[fragment - size]);
            if_split = if_split.max(fill[size] + fill[fragment - size]);
        }
        // A fragment is worth at least its two parts, or a pod would pass over an exact fit.
        fill[fragment] = (used / (fitting + stranding_chance * (1.0 - fitting))).max(if_split);
    }
    fill.into_iter().map(|used| used as f32).collect()
}

/// A [`PodKind`] without its constraints.
#[derive(Clone, Copy, PartialEq)]
struct Size {
    cpu: i64,
    memory: i64,
    count: u32,
    milli: u32,
}

fn terms_for(profile: usize, mix: &[&Arrivals], weights: &[f64]) -> Vec<ValueTerms> {
    // Kinds that differ only in the nodes they accept make one term.
    let mut merged: Vec<(Size, f64)> = Vec::new();
    for (Arrivals { kind, filter_by_profile, .. }, weight) in mix.iter().zip(weights) {
        let size =
            Size { cpu: kind.cpu, memory: kind.memory, count: kind.count, milli: kind.milli };
        match merged.last_mut() {
            _ if filter_by_profile[profile].is_err() => {}
            Some((last, sum)) if *last == size => *sum += weight,
            _ => merged.push((size, *weight)),
        }
    }
    let lay_out = |chunk: &[(Size, f64)]| {
        let mut terms = ValueTerms::default();
        for (lane, &(Size { cpu, memory, count, milli }, weight)) in chunk.iter().enumerate() {
            let cpu = cpu as f32;
            let memory = memory as f32 / MIB;
            let demand = count as f32 * milli as f32;
            terms.weight[lane] = weight as f32;
            terms.pods_per_card[lane] = 1.0001 / count as f32;
            terms.cpu[lane] = cpu;
            terms.memory[lane] = memory;
            terms.whole_cards[lane] =
                if count > 1 && milli == WHOLE_MILLI { count as f32 } else { 0.0 };
            terms.gpu_per_cpu[lane] = (demand / cpu).min(UNLIMITED);
            terms.gpu_per_memory[lane] = (demand / memory).min(UNLIMITED);
        }
        terms
    };
    merged.chunks(SIMD_LANES).map(lay_out).collect()
}
