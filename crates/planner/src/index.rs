//! For each need, its classes in order of cost.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::constraints::Preference;
use berth_model::usage::QueueUsage;
use berth_model::HashMap;

use crate::cluster::Cluster;
use crate::holes::Holes;
use crate::policy::Scorer;
use crate::profiles::Judgement;
use crate::room::Need;

/// About 24 MB. Past this the heaps start again, which costs time but changes no answer.
const ENTRIES_MAX: usize = 1 << 20;
/// The length of a rare need's shortlist. Longer ones pack no better.
const LEADERS_LISTED: usize = 8;
const HOLES_LISTED: usize = 24;
/// A hole's node may lack the CPU or the labels, so the search for ones that fit has a bound too.
const HOLES_TRIED: usize = 512;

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

    fn leaders(&mut self, cluster: &Cluster, count: usize) -> Vec<Candidate> {
        let next = || self.top(cluster).and_then(|_| Some(self.candidates.pop()?.0));
        let leaders: Vec<Candidate> = std::iter::from_fn(next).take(count).collect();
        self.candidates.extend(leaders.iter().copied().map(Reverse));
        leaders
    }
}

/// Costs under one tuning of the policy and one edition of the cluster.
pub struct Costs {
    pub scorer: Scorer,
    /// Of each class, as far as any has been asked for.
    values: Vec<f32>,
}

impl Costs {
    fn catch_up(&mut self, cluster: &Cluster) {
        let value = |class: &crate::cluster::Class| match class.nodes[..] {
            [] => 0.0,
            _ => self.scorer.value_of(class.profile, &class.room),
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
        (number, preference): (usize, Preference),
        need: &Need,
        quota: Option<&QueueUsage>,
    ) -> Option<Candidate> {
        let class = &cluster.classes[number];
        // The nodes of a profile have one model.
        let gpu_budget =
            quota.and_then(|quota| quota.gpu_budget(&cluster.nodes[class.nodes[0]].book.model));
        let room = (class.profile, &class.room, self.values[number]);
        let cost = self.scorer.least_cost(need, room, gpu_budget, |_| {})?;
        Some(Candidate { preference, cost, tie: class.tie, class: number as u32 })
    }

    /// Scores the live classes from number `from` on that `column` accepts.
    pub fn candidates<'a>(
        &'a self,
        cluster: &'a Cluster,
        from: usize,
        (need, column): (&'a Need, &'a [Judgement]),
        quota: Option<&'a QueueUsage>,
    ) -> impl Iterator<Item = Candidate> + 'a {
        let classes = cluster.classes.iter().enumerate().skip(from);
        classes.filter(|(_, class)| !class.nodes.is_empty()).filter_map(move |(number, class)| {
            let preference = *column[class.profile as usize].as_ref().ok()?;
            self.candidate(cluster, (number, preference), need, quota)
        })
    }
}

pub struct Index {
    pub costs: Costs,
    pub edition: u64,
    heaps: HashMap<Need, Heap>,
    entries: usize,
    holes: Holes,
}

impl Index {
    pub fn new(scorer: Scorer, edition: u64) -> Self {
        Self {
            costs: Costs { scorer, values: Vec::new() },
            edition,
            heaps: HashMap::default(),
            entries: 0,
            holes: Holes::default(),
        }
    }

    pub fn catch_up(&mut self, cluster: &Cluster) {
        self.costs.catch_up(cluster);
        if self.entries > ENTRIES_MAX {
            self.heaps.clear();
            self.entries = 0;
        }
    }

    /// The best class for `need`: what a scan of every class would give.
    pub fn best(
        &mut self,
        cluster: &Cluster,
        need: &Need,
        column: &[Judgement],
    ) -> Option<Candidate> {
        self.heap(cluster, need, column).top(cluster)
    }

    /// For a need too rare to earn a heap: its best among the classes that suit a `larger` need,
    /// and those with the tightest holes, which the larger one may just miss.
    pub fn best_of_shortlist(
        &mut self,
        cluster: &Cluster,
        (need, larger): (&Need, &Need),
        column: &[Judgement],
    ) -> Option<Candidate> {
        let leaders = self.heap(cluster, larger, column).leaders(cluster, LEADERS_LISTED);
        let costs = &self.costs;
        let score = |class: usize| {
            let preference = *column[cluster.classes[class].profile as usize].as_ref().ok()?;
            costs.candidate(cluster, (class, preference), need, None)
        };
        let tightest = self
            .holes
            .tightest_for(cluster, need)
            .take(HOLES_TRIED)
            .filter_map(score)
            .take(HOLES_LISTED);
        leaders.iter().filter_map(|leader| score(leader.class as usize)).chain(tightest).min()
    }

    fn heap(&mut self, cluster: &Cluster, need: &Need, column: &[Judgement]) -> &mut Heap {
        let heap = self.heaps.entry(need.clone()).or_default();
        let before = heap.candidates.len();
        let new = self.costs.candidates(cluster, heap.cursor, (need, column), None);
        heap.candidates.extend(new.map(Reverse));
        self.entries += heap.candidates.len() - before + usize::from(heap.cursor == 0);
        heap.cursor = cluster.classes.len();
        heap
    }
}
