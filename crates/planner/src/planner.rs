//! The planner: its view, what it has learnt, and the choice of a place for one pod.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use berth_model::changes::{NodeState, Churn};
use berth_model::constraints::{Constraints, Preference};
use berth_model::node::NodeId;
use berth_model::shape::Shape;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_model::placement::Placement;

use crate::cluster::Cluster;
use crate::index::{Candidate, Index};
use crate::mix::{Mix, PodKind};
use crate::policy::{Arrivals, Policy, Scorer};
use crate::profiles::Reach;
use crate::room::{Need, Room};

/// The policy weighs the commonest constraints only, so that they never crowd the profiles.
const CONSTRAINTS_WEIGHED: usize = 64;
/// In arrivals. A small cluster still needs this many to tell what its mix is.
const HALF_LIFE_MIN: usize = 2000;
/// The fewest arrivals between two tunings of the policy.
const PERIOD_MIN: u64 = 8;

/// A place for a pod, not yet booked.
#[derive(Clone, Debug)]
pub struct Choice {
    pub placement: Placement,
    pub preference: Preference,
    pub cost: i64,
}

pub struct Planner {
    pub(crate) cluster: Cluster,
    policy: Policy,
    mix: Mix,
    /// The mix was given in advance, and arrivals do not change it.
    mix_is_fixed: bool,
    arrivals: u64,
    /// `None` when the policy is due to be tuned again.
    index: Option<Index>,
}

impl Planner {
    /// `seed` orders the nodes for `fgd`'s ties. The other policies use no randomness.
    pub fn new(policy: Policy, seed: u64) -> Self {
        let cluster = Cluster::new((policy == Policy::Fgd).then_some(seed));
        Self { cluster, policy, mix: Mix::default(), mix_is_fixed: false, arrivals: 0, index: None }
    }

    /// For trying out a few nodes. It packs by best fit, which needs no history.
    pub fn scratch(nodes: impl IntoIterator<Item = NodeState>) -> Self {
        let mut planner = Self::new(Policy::BestFit, 0);
        nodes.into_iter().for_each(|node| planner.set_node(node));
        planner
    }

    pub fn set_book(&mut self, id: NodeId, book: NodeUsage) {
        self.cluster.change_book(id, |old| *old = book);
    }

    pub fn set_node(&mut self, node: NodeState) {
        self.cluster.set_node(node);
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.cluster.remove_node(id);
    }

    /// Keeps what has been learnt about the mix.
    pub fn remove_all_nodes(&mut self) {
        self.cluster.remove_all();
    }

    pub fn nodes(&self) -> &[NodeState] {
        &self.cluster.nodes
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeState> {
        self.cluster.node(id)
    }

    pub fn book(&mut self, placement: &Placement) {
        self.cluster.change_book(placement.node, |book| book.add(placement));
    }

    pub fn release(&mut self, placement: &Placement) {
        self.cluster.change_book(placement.node, |book| book.remove(placement));
    }

    pub fn note(&mut self, churn: Churn) {
        self.mix.note(churn);
    }

    /// Counts `pods` arrivals of `shape`, whether or not they will fit. Retries must not be counted.
    pub fn learn(&mut self, shape: &Shape, pods: u64) {
        if self.mix_is_fixed {
            return;
        }
        self.count(shape, pods);
        let before = self.arrivals;
        self.arrivals += pods;
        let period = (self.cluster.nodes.len() as u64 / 2).max(PERIOD_MIN);
        let doubled = before.leading_zeros() != self.arrivals.leading_zeros();
        if (doubled && self.arrivals < period) || before / period != self.arrivals / period {
            self.mix.fade((2 * self.cluster.card_count).max(HALF_LIFE_MIN) as f64);
            self.index = None;
        }
    }

    /// Shows `fgd` the whole workload in advance, as its paper does. The others see only the past.
    pub fn foresee<'a>(&mut self, workload: impl Iterator<Item = &'a Shape>) {
        if self.policy == Policy::Fgd {
            workload.for_each(|shape| self.count(shape, 1));
            self.mix.bound();
            (self.mix_is_fixed, self.index) = (true, None);
        }
    }

    fn count(&mut self, shape: &Shape, pods: u64) {
        self.cluster.settle();
        let need = Need::of(shape, &self.cluster.resources);
        self.mix.count(PodKind::of(&need, self.cluster.card_mib), pods);
    }

    /// The best place for a pod.
    pub fn choose(&mut self, shape: &Shape) -> Option<Choice> {
        self.choose_within(shape, &QueueUsage::default())
    }

    /// The same, on cards that `quota` has GPU left for.
    pub(crate) fn choose_within(&mut self, shape: &Shape, quota: &QueueUsage) -> Option<Choice> {
        let quota = Some(quota).filter(|quota| !quota.limit.is_empty());
        let (need, reach) = self.prepare(shape);
        let Reach::Column(column) = reach else {
            return self.best_of_nodes(shape, &need, &reach, quota);
        };
        if shape.pins_cpu {
            return self.best_with_cores(shape, &need, column, quota);
        }
        let (cluster, index) = (&self.cluster, self.index.as_mut()?);
        let column = cluster.profiles.column(column);
        let best = match self.mix.stand_in(&need, cluster.card_mib) {
            None => Some(index.best(cluster, &need, column)?),
            // The stand-in is larger, so it can miss a place that the pod itself would prefer.
            Some(larger) => {
                index.best_of_shortlist(cluster, (&need, &larger), column).filter(|best| {
                    column.iter().flatten().all(|preference| best.preference <= *preference)
                })
            }
        };
        let on_class = |planner: &mut Self, best: Candidate| {
            let node = *planner.cluster.classes[best.class as usize].nodes.last()?;
            planner.on_node(shape, &need, (node, best.preference), quota)
        };
        best.and_then(|best| on_class(self, best)).or_else(|| {
            let Reach::Column(column) = reach else { return None };
            let (costs, column) =
                (&self.index.as_ref()?.costs, self.cluster.profiles.column(column));
            let best = costs.candidates(&self.cluster, 0, (&need, column), quota).min()?;
            on_class(self, best)
        })
    }

    /// The same choice without the index, by scoring every node: the yardstick for [`Self::choose`].
    pub fn choose_by_scan(&mut self, shape: &Shape) -> Option<Choice> {
        let (need, reach) = self.prepare(shape);
        self.best_of_nodes(shape, &need, &reach, None)
    }

    fn best_of_nodes(
        &mut self,
        shape: &Shape,
        need: &Need,
        reach: &Reach,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let (cluster, costs) = (&self.cluster, &self.index.as_ref()?.costs);
        let score = |node: usize| {
            let class = (cluster.class_of(node), cluster.profiles.preference(reach, node)?);
            Some((costs.candidate(cluster, class, need, quota)?, node))
        };
        let mut scored: BinaryHeap<_> = match reach {
            Reach::Pinned(pinned) => {
                pinned.nodes.iter().filter_map(|(node, _)| score(*node)).map(Reverse).collect()
            }
            Reach::Column(_) => (0..cluster.nodes.len()).filter_map(score).map(Reverse).collect(),
        };
        std::iter::from_fn(|| scored.pop()).find_map(|Reverse((best, node))| {
            self.on_node(shape, need, (node, best.preference), quota)
        })
    }

    /// Every node that might take the pod, by its position, with its cost.
    pub(crate) fn score_nodes(
        &mut self,
        shape: &Shape,
        quota: &QueueUsage,
    ) -> Vec<(Candidate, usize)> {
        let quota = Some(quota).filter(|quota| !quota.limit.is_empty());
        let (need, reach) = self.prepare(shape);
        let (cluster, Some(index)) = (&self.cluster, &self.index) else { return Vec::new() };
        let mut of_class = vec![None; cluster.classes.len()];
        let score = |node: usize| {
            let class = cluster.class_of(node);
            let preference = cluster.profiles.preference(&reach, node)?;
            let mut candidate = (*of_class[class].get_or_insert_with(|| {
                index.costs.candidate(cluster, (class, preference), &need, quota)
            }))?;
            candidate.preference = preference;
            Some((candidate, node))
        };
        (0..cluster.nodes.len()).filter_map(score).collect()
    }

    /// The same for one node that the pod accepts.
    pub(crate) fn score_node(
        &mut self,
        shape: &Shape,
        (node, preference): (usize, Preference),
        quota: &QueueUsage,
    ) -> Option<Candidate> {
        let (need, _) = self.prepare(shape);
        let class = (self.cluster.class_of(node), preference);
        self.index.as_ref()?.costs.candidate(&self.cluster, class, &need, Some(quota))
    }

    /// The pod's best cards on a node that it accepts.
    pub(crate) fn place_on(
        &mut self,
        shape: &Shape,
        node: (usize, Preference),
        quota: &QueueUsage,
    ) -> Option<Placement> {
        let (need, _) = self.prepare(shape);
        Some(self.on_node(shape, &need, node, Some(quota))?.placement)
    }

    /// A class does not know its nodes' cores, so they are tried in order of cost.
    fn best_with_cores(
        &mut self,
        shape: &Shape,
        need: &Need,
        column: usize,
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let (costs, column) = (&self.index.as_ref()?.costs, self.cluster.profiles.column(column));
        let classes = costs.candidates(&self.cluster, 0, (need, column), quota);
        let mut classes: BinaryHeap<_> = classes.map(Reverse).collect();
        std::iter::from_fn(|| classes.pop()).find_map(|Reverse(best)| {
            let mut nodes = self.cluster.classes[best.class as usize].nodes.clone().into_iter();
            nodes.find_map(|node| self.on_node(shape, need, (node, best.preference), quota))
        })
    }

    /// A class has forgotten which card is which, so the cards are chosen again on the node.
    fn on_node(
        &mut self,
        shape: &Shape,
        need: &Need,
        (node, preference): (usize, Preference),
        quota: Option<&QueueUsage>,
    ) -> Option<Choice> {
        let room = Room::of(&self.cluster.nodes[node].book, &mut self.cluster.resources);
        let (costs, state) = (&self.index.as_ref()?.costs, &self.cluster.nodes[node]);
        let valued =
            (self.cluster.profiles.of_node(node), &room, costs.value(self.cluster.class_of(node)));
        let (mut best, gpu_budget) =
            (None, quota.and_then(|quota| quota.gpu_budget(&state.book.model)));
        let cost =
            costs.scorer.least_cost(need, valued, gpu_budget, |fit| best = Some(fit.clone()))?;
        // Such a pod takes cards as its copies are counted, so that the count comes true.
        let as_counted = shape.needs_trial_placement().then(|| Placement::on(state.id, &state.book, shape));
        let placement = match as_counted.flatten() {
            Some(own) if gpu_budget.is_none_or(|budget| own.gpu_micros <= budget) => own,
            _ if shape.pins_cpu => return None,
            _ => Placement::new(state.id, &state.book, shape, &best?),
        };
        Some(Choice { placement, preference, cost })
    }

    fn prepare(&mut self, shape: &Shape) -> (Need, Reach) {
        self.cluster.settle();
        let reach = self.cluster.reach(&shape.constraints);
        let index = self.index.take().filter(|index| index.edition == self.cluster.edition);
        let mut index = index.unwrap_or_else(|| self.tune());
        index.catch_up(&self.cluster);
        self.index = Some(index);
        (Need::of(shape, &self.cluster.resources), reach)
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
            if let Reach::Column(column) = self.cluster.reach(constraints) {
                columns.insert(constraints, column);
            }
        }

        self.cluster.drop_dead_classes();
        let arrivals = self.mix.kinds().filter_map(|(kind, count)| {
            Some(Arrivals {
                kind,
                count,
                column: self.cluster.profiles.column(*columns.get(&kind.constraints)?),
            })
        });
        let arrivals: Vec<Arrivals> = arrivals.collect();
        let scorer = Scorer::tune(self.policy, &self.cluster, &arrivals, &self.mix);
        Index::new(scorer, self.cluster.edition)
    }
}
