//! The planner's state, and the choice of a place for one pod.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use berth_model::changes::{Churn, NodeState};
use berth_model::constraints::{Constraints, Preference};
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::{NodeUsage, QueueUsage};

use crate::capacity::Demand;
use crate::cluster::Cluster;
use crate::index::{Candidate, Index};
use crate::mix::{PodKind, WorkloadMix};
use crate::policy::{Arrivals, Policy, Scorer, ValuedCapacity};
use crate::profiles::EligibleNodes;

/// The policy weighs only the commonest constraints, so that it never fills the profile table.
const CONSTRAINTS_WEIGHED: usize = 64;
/// In arrivals. Even a small cluster needs this many to estimate its mix.
const HALF_LIFE_MIN: usize = 2000;
/// The fewest arrivals between two tunings of the policy.
const PERIOD_MIN: u64 = 8;

/// A place for a pod, not yet allocated.
#[derive(Clone, Debug)]
pub struct Choice {
    pub placement: Placement,
    pub preference: Preference,
    pub cost: i64,
}

/// A view of the nodes, and a packing policy tuned to the pods that have been arriving.
pub struct Planner {
    pub(crate) cluster: Cluster,
    policy: Policy,
    mix: WorkloadMix,
    /// The mix was given in advance, so arrivals are not counted.
    mix_is_fixed: bool,
    arrivals: u64,
    /// `None` when the policy is due to be tuned again.
    pub(crate) index: Option<Index>,
}

impl Planner {
    /// `seed` orders the nodes for `fgd`'s ties. The other policies use no randomness.
    pub fn new(policy: Policy, seed: u64) -> Self {
        let cluster = Cluster::new((policy == Policy::Fgd).then_some(seed));
        Self {
            cluster,
            policy,
            mix: WorkloadMix::default(),
            mix_is_fixed: false,
            arrivals: 0,
            index: None,
        }
    }

    /// A planner for trying out a few nodes. It packs by best fit, which needs no history.
    pub fn scratch(nodes: impl IntoIterator<Item = NodeState>) -> Self {
        let mut planner = Self::new(Policy::BestFit, 0);
        for node in nodes {
            planner.set_node(node);
        }
        planner
    }

    pub fn set_usage(&mut self, id: NodeId, usage: NodeUsage) {
        self.cluster.change_usage(id, |old| *old = usage);
    }

    pub fn set_node(&mut self, node: NodeState) {
        self.cluster.set_node(node);
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.cluster.remove_node(id);
    }

    /// Keeps the mix.
    pub fn remove_all_nodes(&mut self) {
        self.cluster.remove_all();
    }

    pub fn nodes(&self) -> &[NodeState] {
        &self.cluster.nodes
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeState> {
        self.cluster.node(id)
    }

    pub fn allocate(&mut self, placement: &Placement) {
        self.cluster.change_usage(placement.node, |usage| usage.add(placement));
    }

    pub fn release(&mut self, placement: &Placement) {
        self.cluster.change_usage(placement.node, |usage| usage.remove(placement));
    }

    /// Counts an allocated pod as movable, or with a `sign` of -1 no longer. Only the policy's choice
    /// depends on this, and never what fits.
    pub fn count_movable(&mut self, placement: &Placement, sign: i64) {
        self.cluster.count_movable(placement, sign);
    }

    pub fn record_churn(&mut self, churn: Churn) {
        self.mix.record_churn(churn);
    }

    /// Counts `pods` arrivals of `shape`, whether or not they will fit. Retries must not be counted.
    pub fn record_arrivals(&mut self, shape: &Shape, pods: u64) {
        if self.mix_is_fixed {
            return;
        }
        self.count(shape, pods);
        let before = self.arrivals;
        self.arrivals += pods;
        let period = (self.cluster.nodes.len() as u64 / 2).max(PERIOD_MIN);
        let doubled = before.leading_zeros() != self.arrivals.leading_zeros();
        if (doubled && self.arrivals < period) || before / period != self.arrivals / period {
            self.mix.decay((2 * self.cluster.card_count).max(HALF_LIFE_MIN) as f64);
            self.index = None;
        }
    }

    /// Shows `fgd` the whole workload in advance, as in the paper. Other policies see only the
    /// past.
    pub fn preload_workload<'a>(&mut self, workload: impl Iterator<Item = &'a Shape>) {
        if self.policy == Policy::Fgd {
            for shape in workload {
                self.count(shape, 1);
            }
            self.mix.bound_kinds();
            self.mix_is_fixed = true;
            self.index = None;
        }
    }

    fn count(&mut self, shape: &Shape, pods: u64) {
        self.cluster.refresh();
        let demand = Demand::of(shape, &self.cluster.resources);
        self.mix.count(PodKind::of(&demand, self.cluster.card_mib), pods);
    }

    /// The best place for a pod.
    pub fn choose(&mut self, shape: &Shape) -> Option<Choice> {
        self.choose_within(shape, &QueueUsage::default())
    }

    /// The best place for a pod, on cards that `quota` has GPU left for.
    pub(crate) fn choose_within(&mut self, shape: &Shape, quota: &QueueUsage) -> Option<Choice> {
        let quota = Some(quota).filter(|quota| !quota.limit.is_empty());
        let (demand, eligible) = self.prepare(shape);
        if shape.claims.is_some() {
            return self.best_with_claims(shape, &demand, &eligible, quota);
        }
        let EligibleNodes::Column(column) = eligible else {
            return self.best_of_nodes(shape, &demand, &eligible, quota);
        };
        if shape.pins_cpu {
            return self.best_with_cores(shape, &demand, column, quota);
        }
        let cluster = &self.cluster;
        let index = self.index.as_mut()?;
        let column = cluster.profiles.column(column);
        let best = match self.mix.rounded_up(&demand, cluster.card_mib) {
            None => Some(index.best(cluster, &demand, column)?),
            // The rounded demand is larger, so it can miss a node that the pod would prefer.
            Some(larger) => {
                index.best_of_shortlist(cluster, &demand, &larger, column).filter(|best| {
                    column.iter().flatten().all(|preference| best.preference <= *preference)
                })
            }
        };
        let on_class = |planner: &mut Self, best: Candidate| {
            let node = *planner.cluster.classes[best.class as usize].nodes.last()?;
            planner.on_node(shape, &demand, node, best.preference, quota)
        };
        best.and_then(|best| on_class(self, best)).or_else(|| {
            let EligibleNodes::Column(column) = eligible else { return None };
            let costs = &self.index.as_ref()?.costs;
            let column = self.cluster.profiles.column(column);
            let best = costs.candidates(&self.cluster, 0, &demand, column, quota).min()?;
            on_class(self, best)
        })
    }

    /// Chooses by scoring every node, without the index. Tests compare [`Self::choose`] with this.
    pub fn choose_by_scan(&mut self, shape: &Shape) -> Option<Choice> {
        let (demand, eligible) = self.prepare(shape);
        self.best_of_nodes(shape, &demand, &eligible, None)
    }

    fn best_of_nodes(
        &mut self,
        shape: &Shape,
        demand: &Demand,
        eligible: &EligibleNodes,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let cluster = &self.cluster;
        let costs = &self.index.as_ref()?.costs;
        let score = |node: usize| {
            let class = cluster.class_of(node);
            let preference = cluster.profiles.preference(eligible, node)?;
            Some((costs.candidate(cluster, class, preference, demand, quota)?, node))
        };
        let mut scored: BinaryHeap<_> = match eligible {
            EligibleNodes::Listed(listed) => {
                listed.nodes.iter().filter_map(|(node, _)| score(*node)).map(Reverse).collect()
            }
            EligibleNodes::Column(_) => {
                (0..cluster.nodes.len()).filter_map(score).map(Reverse).collect()
            }
        };
        std::iter::from_fn(|| scored.pop()).find_map(|Reverse((best, node))| {
            self.on_node(shape, demand, node, best.preference, quota)
        })
    }

    /// The cost and position of every node that might take the pod.
    pub(crate) fn score_nodes(
        &mut self,
        shape: &Shape,
        quota: &QueueUsage,
    ) -> Vec<(Candidate, usize)> {
        let quota = Some(quota).filter(|quota| !quota.limit.is_empty());
        let (demand, eligible) = self.prepare(shape);
        let cluster = &self.cluster;
        let Some(index) = &self.index else { return Vec::new() };
        let mut of_class = vec![None; cluster.classes.len()];
        let score = |node: usize| {
            let class = cluster.class_of(node);
            let preference = cluster.profiles.preference(&eligible, node)?;
            let mut candidate = (*of_class[class].get_or_insert_with(|| {
                index.costs.candidate(cluster, class, preference, &demand, quota)
            }))?;
            candidate.preference = preference;
            Some((candidate, node))
        };
        (0..cluster.nodes.len()).filter_map(score).collect()
    }

    /// The cost of one eligible node.
    pub(crate) fn score_node(
        &mut self,
        shape: &Shape,
        node: usize,
        preference: Preference,
        quota: &QueueUsage,
    ) -> Option<Candidate> {
        let (demand, _) = self.prepare(shape);
        let class = self.cluster.class_of(node);
        self.index.as_ref()?.costs.candidate(&self.cluster, class, preference, &demand, Some(quota))
    }

    /// The pod's best cards on one eligible node.
    pub(crate) fn place_on(
        &mut self,
        shape: &Shape,
        node: usize,
        preference: Preference,
        quota: &QueueUsage,
    ) -> Option<Placement> {
        let (demand, _) = self.prepare(shape);
        Some(self.on_node(shape, &demand, node, preference, Some(quota))?.placement)
    }

    /// A class does not record its nodes' cores, so the nodes are tried in order of cost.
    fn best_with_cores(
        &mut self,
        shape: &Shape,
        demand: &Demand,
        column: usize,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let costs = &self.index.as_ref()?.costs;
        let column = self.cluster.profiles.column(column);
        let classes = costs.candidates(&self.cluster, 0, demand, column, quota);
        let mut classes: BinaryHeap<_> = classes.map(Reverse).collect();
        std::iter::from_fn(|| classes.pop()).find_map(|Reverse(best)| {
            let mut nodes = self.cluster.classes[best.class as usize].nodes.clone().into_iter();
            nodes.find_map(|node| self.on_node(shape, demand, node, best.preference, quota))
        })
    }

    /// A class does not record which card is which, so the cards are chosen again on the node.
    fn on_node(
        &mut self,
        shape: &Shape,
        demand: &Demand,
        node: usize,
        preference: Preference,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        if shape.claims.is_some() {
            return self.on_node_with_claims(shape, node, preference, quota);
        }
        let free = self.cluster.free_capacity(node);
        let costs = &self.index.as_ref()?.costs;
        let state = &self.cluster.nodes[node];
        let valued = ValuedCapacity {
            profile: self.cluster.profiles.of_node(node),
            free: &free,
            value: costs.value(self.cluster.class_of(node)),
        };
        let gpu_headroom = quota.and_then(|quota| quota.gpu_headroom(&state.usage.model));
        let mut best = None;
        let cost = costs
            .scorer
            .least_cost(demand, valued, gpu_headroom, |fit| best = Some(fit.clone()))?;
        // A pod whose copies are counted by trial takes the trial's cards, to keep the count true.
        let as_counted =
            shape.needs_trial_placement().then(|| Placement::on(state.id, &state.usage, shape));
        let placement = match as_counted.flatten() {
            Some(counted) if gpu_headroom.is_none_or(|headroom| counted.gpu_micros <= headroom) => {
                counted
            }
            _ if shape.pins_cpu => return None,
            _ => Placement::new(state.id, &state.usage, shape, &best?),
        };
        Some(Choice { placement, preference, cost })
    }

    fn prepare(&mut self, shape: &Shape) -> (Demand, EligibleNodes) {
        self.cluster.refresh();
        let eligible = self.cluster.eligible(&shape.constraints);
        let index = self.index.take().filter(|index| index.version == self.cluster.version);
        let mut index = index.unwrap_or_else(|| self.tune());
        index.catch_up(&self.cluster);
        self.index = Some(index);
        (Demand::of(shape, &self.cluster.resources), eligible)
    }

    fn tune(&mut self) -> Index {
        let mut by_constraints: BTreeMap<&Arc<Constraints>, f64> = BTreeMap::new();
        for (kind, count) in self.mix.kinds() {
            *by_constraints.entry(&kind.constraints).or_default() += count;
        }
        let mut commonest: Vec<_> = by_constraints.into_iter().collect();
        commonest.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut columns = BTreeMap::new();
        for (constraints, _) in commonest.into_iter().take(CONSTRAINTS_WEIGHED) {
            if let EligibleNodes::Column(column) = self.cluster.eligible(constraints) {
                columns.insert(constraints, column);
            }
        }

        self.cluster.drop_dead_classes();
        let arrivals = self.mix.kinds().filter_map(|(kind, count)| {
            Some(Arrivals {
                kind,
                count,
                filter_by_profile: self.cluster.profiles.column(*columns.get(&kind.constraints)?),
            })
        });
        let arrivals: Vec<Arrivals> = arrivals.collect();
        let scorer = Scorer::tune(self.policy, &self.cluster, &arrivals, &self.mix);
        Index::new(scorer, self.cluster.version)
    }
}
