//! Fragmentation gradient descent, as published, for comparison.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{Arrivals, PolicyInput};

/// The commonest kinds that cover this share of the pods stand for the workload.
const COVERAGE: f64 = 0.95;

struct TypicalPod {
    cpu: i64,
    milli: u32,
    count: usize,
    share: f32,
    accepts_profile: Vec<bool>,
}

pub struct Workload(Vec<TypicalPod>);

impl Workload {
    pub fn new(profiles: usize, mix: &[Arrivals]) -> Self {
        // The paper ignores memory.
        let mut groups = BTreeMap::new();
        for Arrivals { kind, count, filter_by_profile } in mix {
            groups
                .entry((kind.cpu, kind.milli, kind.count, &kind.constraints))
                .or_insert((0.0, filter_by_profile))
                .0 += count;
        }
        let mut groups: Vec<_> = groups.into_iter().rev().collect();
        groups.sort_by(|(_, a), (_, b)| f64::total_cmp(&b.0, &a.0));

        let wanted = COVERAGE * mix.iter().map(|arrivals| arrivals.count).sum::<f64>();
        let mut covered = 0.0;
        let mut typical = Vec::new();
        for ((cpu, milli, count, _), (pods, filter_by_profile)) in groups {
            if covered >= wanted {
                break;
            }
            covered += pods;
            let accepts_profile =
                (0..profiles).map(|profile| filter_by_profile[profile].is_ok()).collect();
            typical.push(TypicalPod {
                cpu,
                milli,
                count: count as usize,
                share: pods as f32,
                accepts_profile,
            });
        }
        for kind in &mut typical {
            kind.share /= covered as f32;
        }
        Self(typical)
    }

    /// The free GPU that a pod drawn from the workload could not use.
    pub(super) fn fragmentation(&self, free: PolicyInput) -> f32 {
        let fragments = free.cards.iter().map(|card| card.usable_milli());
        let fragments: SmallVec<[u32; 8]> = fragments.filter(|fragment| *fragment > 0).collect();
        let all: u32 = fragments.iter().sum();
        let unusable = |kind: &TypicalPod| {
            if kind.count == 0
                || kind.cpu > free.cpu
                || !kind.accepts_profile[free.profile as usize]
            {
                return all;
            }
            let too_small = fragments.iter().filter(|fragment| **fragment < kind.milli);
            let (cards, milli) =
                too_small.fold((0, 0), |(cards, milli), fragment| (cards + 1, milli + fragment));
            if fragments.len() - cards < kind.count { all } else { milli }
        };
        self.0.iter().map(|kind| kind.share * unusable(kind) as f32).sum()
    }
}

/// The rounding is the paper's, and the paper's results depend on it.
pub fn score(fragmentation_removed: f32) -> i64 {
    (100.0 / (1.0 + f64::from(-fragmentation_removed / 1000.0).exp())).floor() as i64
}
