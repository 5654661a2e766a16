//! The mix of pods that has been arriving: decayed counts of a bounded number of kinds.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::cards::{ContainerRole, WHOLE_MILLI};
use berth_model::changes::Churn;
use berth_model::constraints::Constraints;

use crate::capacity::Demand;

/// Above this many kinds, the rare ones are rounded and merged until there are [`KINDS_ROUNDED`].
const KINDS_EXACT: usize = 512;
const KINDS_ROUNDED: usize = 160;
/// A kind with this share of arrivals keeps its exact size.
const COMMON_SHARE: f64 = 1.0 / 100.0;
/// A kind that has decayed to this fraction of one arrival is forgotten.
const COUNT_MIN: f64 = 0.05;
/// Each placement keeps this much of the churn seen before it.
const CHURN_KEPT: f64 = 0.999;

/// A pod as the policies see it: `count` cards, and `milli` thousandths of each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodKind {
    pub cpu: i64,
    pub milli: u32,
    pub count: u32,
    pub memory: i64,
    pub constraints: Arc<Constraints>,
}

impl PodKind {
    /// A share that names memory is sized on a card with `card_mib`.
    pub fn of(demand: &Demand, card_mib: u32) -> Self {
        let long_running =
            demand.cards.iter().filter(|request| request.role != ContainerRole::Init);
        let (count, total) = long_running.fold((0, 0), |(count, total), request| {
            let milli = (request.share.on(card_mib).quota_micros(card_mib) as u64).div_ceil(1000);
            let cards = u64::from(request.count);
            (count + cards, total + cards * milli.min(WHOLE_MILLI.into()))
        });
        let milli = total.checked_div(count).unwrap_or(0) as u32;
        let count = count.min(u16::MAX.into()) as u32;
        Self {
            cpu: demand.cpu,
            milli,
            count,
            memory: demand.memory,
            constraints: demand.constraints.clone(),
        }
    }

    pub fn total_milli(&self) -> f64 {
        f64::from(self.count) * f64::from(self.milli)
    }
}

/// How coarsely rare sizes are rounded: an index into [`ROUNDINGS`]. 0 is no rounding.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Rounding(usize);

/// For each level of rounding: the leading bits kept of CPU and memory, and the step of a share.
const ROUNDINGS: [(u32, u32); 6] = [(63, 1), (5, 5), (4, 10), (3, 20), (2, 50), (1, 100)];

impl Rounding {
    fn size(self, amount: i64) -> i64 {
        let step = 1_i64 << (64 - amount.leading_zeros()).saturating_sub(ROUNDINGS[self.0].0);
        amount.saturating_add(step / 2) / step * step
    }

    fn milli(self, milli: u32) -> u32 {
        let step = ROUNDINGS[self.0].1;
        if milli == 0 { 0 } else { ((milli + step / 2) / step * step).max(step) }
    }

    fn nearest(self, kind: PodKind) -> PodKind {
        PodKind {
            cpu: self.size(kind.cpu),
            memory: self.size(kind.memory),
            milli: self.milli(kind.milli),
            ..kind
        }
    }
}

#[derive(Default)]
pub struct WorkloadMix {
    counts: BTreeMap<PodKind, f64>,
    /// Arrivals by the share of a card. Never rounded, because a fragment's use depends on exact
    /// sizes.
    shares: BTreeMap<u32, f64>,
    rounding: Rounding,
    arrivals_since_decay: u64,
    starts: f64,
    ends: f64,
}

impl WorkloadMix {
    pub fn count(&mut self, kind: PodKind, arrivals: u64) {
        if kind.count > 0 {
            *self.shares.entry(kind.milli).or_default() += arrivals as f64;
        }
        let kind = if self.is_exact(&kind) { kind } else { self.rounding.nearest(kind) };
        *self.counts.entry(kind).or_default() += arrivals as f64;
        self.arrivals_since_decay += arrivals;
    }

    fn is_exact(&self, kind: &PodKind) -> bool {
        self.rounding == Rounding::default() || self.counts.contains_key(kind)
    }

    /// For a pod of a rare size in a very varied mix: a larger demand that many such pods have in
    /// common, so that they can share a heap.
    pub fn rounded_up(&self, demand: &Demand, card_mib: u32) -> Option<Demand> {
        if self.is_exact(&PodKind::of(demand, card_mib)) {
            return None;
        }
        let round_up =
            |amount: i64| i64::try_from((amount as u64).next_power_of_two()).unwrap_or(amount);
        let mut larger =
            Demand { cpu: round_up(demand.cpu), memory: round_up(demand.memory), ..demand.clone() };
        for share in larger.cards.iter_mut().map(|request| &mut request.share) {
            share.milli = share.milli.map(|milli| milli.next_multiple_of(WHOLE_MILLI / 2));
            share.memory_mib =
                share.memory_mib.map(|mib| mib.checked_next_power_of_two().unwrap_or(mib));
        }
        Some(larger)
    }

    pub fn kinds(&self) -> impl Iterator<Item = (&PodKind, f64)> {
        self.counts.iter().map(|(kind, count)| (kind, *count))
    }

    pub fn shares(&self) -> &BTreeMap<u32, f64> {
        &self.shares
    }

    pub fn record_churn(&mut self, churn: Churn) {
        let kept = CHURN_KEPT.powi(churn.started.min(100_000) as i32);
        self.starts = self.starts * kept + (1.0 - kept) / (1.0 - CHURN_KEPT);
        self.ends = self.ends * kept + churn.ended as f64;
    }

    /// 0 while the cluster fills, near 1 in a steady state.
    pub fn churn(&self) -> f64 {
        (self.ends / self.starts.max(1.0)).min(1.0)
    }

    /// Halves the counts for every `half_life` arrivals since the last call, and bounds the kinds.
    pub fn decay(&mut self, half_life: f64) {
        let kept = 0.5_f64
            .powf(std::mem::take(&mut self.arrivals_since_decay) as f64 / half_life)
            .max(0.5);
        let decay = |count: &mut f64| {
            *count *= kept;
            *count >= COUNT_MIN
        };
        self.counts.retain(|_, count| decay(count));
        self.shares.retain(|_, count| decay(count));
        self.bound_kinds();
    }

    /// Rounds and merges rare kinds while there are too many, and less coarsely once there are few.
    pub fn bound_kinds(&mut self) {
        let is_rounded = self.rounding != Rounding::default();
        if self.counts.len() > if is_rounded { 2 * KINDS_ROUNDED } else { KINDS_EXACT } {
            self.merge_rare_kinds();
        } else if is_rounded && self.counts.len() < KINDS_ROUNDED / 4 {
            self.rounding.0 -= 1;
        }
    }

    fn merge_rare_kinds(&mut self) {
        let common = COMMON_SHARE * self.counts.values().sum::<f64>();
        while self.counts.len() > KINDS_ROUNDED && self.rounding.0 + 1 < ROUNDINGS.len() {
            self.rounding.0 += 1;
            for (kind, count) in std::mem::take(&mut self.counts) {
                let kind = if count >= common { kind } else { self.rounding.nearest(kind) };
                *self.counts.entry(kind).or_default() += count;
            }
        }
        if self.counts.len() > KINDS_EXACT {
            let mut kinds: Vec<_> = std::mem::take(&mut self.counts).into_iter().collect();
            kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
            self.counts = kinds.into_iter().take(KINDS_EXACT).collect();
        }
    }
}
