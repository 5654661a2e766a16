//! For each demand, the classes in order of cost.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::HashMap;
use berth_model::constraints::Preference;
use berth_model::usage::QueueUsage;

use crate::capacity::Demand;
use crate::cluster::{Cluster, NodeClass};
use crate::device_scores::DeviceScores;
use crate::fragments::Fragments;
use crate::policy::{Scorer, ValuedCapacity};
use crate::profiles::FilterResult;

/// About 24 MB. Past this the heaps start again, which costs time but changes no answer.
const ENTRIES_MAX: usize = 1 << 20;
/// The length of a rare demand's shortlist. Longer lists pack no better.
const CHEAPEST_LISTED: usize = 8;
const FRAGMENTS_LISTED: usize = 24;
/// A fragment's node may lack the CPU or the labels, so the search for fragments is bounded too.
const FRAGMENTS_TRIED: usize = 512;

/// Field order is the ranking: the lowest wins, and of equals the oldest class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub preference: Preference,
    pub cost: i64,
    tie: u32,
    pub class: u32,
}

#[derive(Default)]
struct Heap {
    candidates: BinaryHeap<Reverse<Candidate>>,
    /// Classes before this one have been scored.
    cursor: usize,
}

impl Heap {
    fn top(&mut self, cluster: &Cluster) -> Option<Candidate> {
        while let Some(&Reverse(top)) = self.candidates.peek() {
            if !cluster.classes[top.class as usize].nodes.is_empty() {
                return Some(top);
            }
            self.candidates.pop();
        }
        None
    }

    fn cheapest(&mut self, cluster: &Cluster, count: usize) -> Vec<Candidate> {
        let next = || self.top(cluster).and_then(|_| Some(self.candidates.pop()?.0));
        let cheapest: Vec<Candidate> = std::iter::from_fn(next).take(count).collect();
        self.candidates.extend(cheapest.iter().copied().map(Reverse));
        cheapest
    }
}

/// Costs under one tuning of the policy and one version of the cluster.
pub struct Costs {
    pub scorer: Scorer,
    /// The value of each class, up to the last call of `catch_up`.
    values: Vec<f32>,
}

impl Costs {
    fn catch_up(&mut self, cluster: &Cluster) {
        let value = |class: &NodeClass| match class.nodes[..] {
            [] => 0.0,
            _ => self.scorer.value_of(class.profile, &class.free),
        };
        let new = cluster.classes[self.values.len()..].iter().map(value);
        self.values.extend(new);
    }

    pub fn value(&self, class: usize) -> f32 {
        self.values[class]
    }

    pub fn candidate(
        &self,
        cluster: &Cluster,
        number: usize,
        preference: Preference,
        demand: &Demand,
        quota: Option<&QueueUsage>,
    ) -> Option<Candidate> {
        let class = &cluster.classes[number];
        // The nodes of a profile have one model.
        let gpu_headroom =
            quota.and_then(|quota| quota.gpu_headroom(&cluster.nodes[class.nodes[0]].usage.model));
        let before = ValuedCapacity {
            profile: class.profile,
            free: &class.free,
            value: self.values[number],
        };
        let cost = self.scorer.least_cost(demand, before, gpu_headroom, |_| {})?;
        Some(Candidate { preference, cost, tie: class.tie, class: number as u32 })
    }

    /// Scores the live classes from number `from` on that `column` accepts.
    pub fn candidates<'a>(
        &'a self,
        cluster: &'a Cluster,
        from: usize,
        demand: &'a Demand,
        filter_by_profile: &'a [FilterResult],
        quota: Option<&'a QueueUsage>,
    ) -> impl Iterator<Item = Candidate> + 'a {
        let classes = cluster.classes.iter().enumerate().skip(from);
        classes.filter(|(_, class)| !class.nodes.is_empty()).filter_map(move |(number, class)| {
            let preference = *filter_by_profile[class.profile as usize].as_ref().ok()?;
            self.candidate(cluster, number, preference, demand, quota)
        })
    }
}

pub struct Index {
    pub costs: Costs,
    pub version: u64,
    heaps: HashMap<Demand, Heap>,
    entries: usize,
    fragments: Fragments,
    pub device_scores: DeviceScores,
}

impl Index {
    pub fn new(scorer: Scorer, version: u64) -> Self {
        Self {
            costs: Costs { scorer, values: Vec::new() },
            version,
            heaps: HashMap::default(),
            entries: 0,
            fragments: Fragments::default(),
            device_scores: DeviceScores::default(),
        }
    }

    pub fn catch_up(&mut self, cluster: &Cluster) {
        self.costs.catch_up(cluster);
        if self.entries > ENTRIES_MAX {
            self.heaps.clear();
            self.entries = 0;
        }
    }

    /// The best class for `demand`, exactly as a scan of every class would find.
    pub fn best(
        &mut self,
        cluster: &Cluster,
        demand: &Demand,
        filter_by_profile: &[FilterResult],
    ) -> Option<Candidate> {
        self.heap(cluster, demand, filter_by_profile).top(cluster)
    }

    /// For a demand too rare to get a heap. The shortlist is the best classes for a `larger`
    /// demand, and the classes with the tightest fragments, which the larger demand may just miss.
    pub fn best_of_shortlist(
        &mut self,
        cluster: &Cluster,
        demand: &Demand,
        larger: &Demand,
        filter_by_profile: &[FilterResult],
    ) -> Option<Candidate> {
        let cheapest =
            self.heap(cluster, larger, filter_by_profile).cheapest(cluster, CHEAPEST_LISTED);
        let costs = &self.costs;
        let score = |class: usize| {
            let preference =
                *filter_by_profile[cluster.classes[class].profile as usize].as_ref().ok()?;
            costs.candidate(cluster, class, preference, demand, None)
        };
        let tightest = self
            .fragments
            .tightest_for(cluster, demand)
            .take(FRAGMENTS_TRIED)
            .filter_map(score)
            .take(FRAGMENTS_LISTED);
        cheapest
            .iter()
            .filter_map(|candidate| score(candidate.class as usize))
            .chain(tightest)
            .min()
    }

    fn heap(
        &mut self,
        cluster: &Cluster,
        demand: &Demand,
        filter_by_profile: &[FilterResult],
    ) -> &mut Heap {
        let heap = self.heaps.entry(demand.clone()).or_default();
        let before = heap.candidates.len();
        let new = self.costs.candidates(cluster, heap.cursor, demand, filter_by_profile, None);
        heap.candidates.extend(new.map(Reverse));
        self.entries += heap.candidates.len() - before + usize::from(heap.cursor == 0);
        heap.cursor = cluster.classes.len();
        heap
    }
}
