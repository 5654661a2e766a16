//! The packing experiments of `docs/packing.md`. They drive the planner alone: there are no
//! queues, and a pod that is refused is never retried.

use berth_model::HashMap;
use berth_model::changes::NodeState;
use berth_model::shape::Shape;
use berth_planner::{Planner, Policy};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::protocol_cluster::ProtocolCluster;
use crate::scenario::{Scenario, demand};

const FILL_TO_PERCENT: u64 = 130;
/// The steady-state experiment offers this many times as many pods as the fill experiment.
const STEADY_STATE_LENGTH_IN_FILLS: usize = 5;
const STEADY_STATE_MEASURED_FROM_PERCENT: u64 = 300;
pub(crate) const OFFERS_MAX: u64 = 2_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Experiment {
    /// Pods arrive, and none leaves, until demand is 130% of capacity.
    Fill,
    /// Pods arrive, and random ones leave so that demand stays at 100% of capacity.
    SteadyState,
}

impl Experiment {
    /// The value of `--protocol` that selects the experiment.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fill => "fill",
            Self::SteadyState => "drop",
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ExperimentError {
    #[error("a protocol needs nodes with GPUs, and the input has none")]
    NoGpus,
    #[error("a protocol needs pods that ask for GPU compute, and the input has none")]
    NoDemand,
    #[error("filling these GPUs would take more than {OFFERS_MAX} of these pods")]
    TooLong,
}

/// One measurement of one trial.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    /// Demand as a percentage of capacity.
    pub demand_percent: u64,
    pub allocated_gpus: f64,
    /// For each pod that was placed.
    pub moves_per_pod: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub experiment: Experiment,
    pub policy: Policy,
    /// The same seed gives every policy the same pods.
    pub seed: u64,
    /// In the steady state, shares of a card are moved for a pod that would be refused.
    pub moves_shares: bool,
}

pub struct Workload<'a> {
    pub(crate) scenario: &'a Scenario,
    nodes: Vec<NodeState>,
    pub(crate) shapes: Vec<&'a Shape>,
    /// In thousandths of a GPU, as is all demand here.
    pub(crate) capacity: u64,
}

impl<'a> Workload<'a> {
    pub fn of(scenario: &'a Scenario) -> Result<Self, ExperimentError> {
        let shapes: Vec<&Shape> =
            scenario.arrivals.iter().map(|arrival| &*arrival.pod().shape).collect();
        let nodes = scenario.empty_nodes();
        let capacity = nodes.iter().map(|node| node.usage.cards.len() as u64 * 1000).sum();
        match shapes.iter().map(|shape| demand(shape)).sum::<u64>() {
            _ if capacity == 0 => Err(ExperimentError::NoGpus),
            0 => Err(ExperimentError::NoDemand),
            total if capacity as f64 * shapes.len() as f64 / total as f64 > OFFERS_MAX as f64 => {
                Err(ExperimentError::TooLong)
            }
            _ => Ok(Self { scenario, nodes, shapes, capacity }),
        }
    }

    pub fn gpus(&self) -> u64 {
        self.capacity / 1000
    }

    /// A planner over the empty cluster.
    pub fn planner(&self, policy: Policy, seed: u64) -> Planner {
        let mut planner = Planner::new(policy, seed);
        for node in &self.nodes {
            planner.set_node(node.clone());
        }
        planner.preload_workload(self.shapes.iter().copied());
        planner
    }

    /// The input's pods shuffled, then padded with random draws, or thinned, to 130% of capacity.
    pub fn fill_order(&self, seed: u64) -> Vec<&'a Shape> {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let target = self.capacity * FILL_TO_PERCENT / 100;
        let mut pods = self.shapes.clone();
        pods.shuffle(&mut random);
        let mut total: u64 = pods.iter().map(|shape| demand(shape)).sum();
        if total > target {
            // The order is random, so its last pods are random ones.
            while total > target {
                total -= pods.pop().map_or(0, demand);
            }
            return pods;
        }
        // As in the FGD paper's code, the test is on one card's share and not the pod's whole
        // demand.
        let share = |shape: &Shape| {
            shape.cards.first().map_or(0, |request| u64::from(request.share.on(0).milli))
        };
        while let Some(&shape) =
            self.shapes.choose(&mut random).filter(|shape| total + share(shape) <= target)
        {
            total += demand(shape);
            pods.push(shape);
        }
        pods
    }

    pub fn run(&self, Trial { experiment, policy, seed, moves_shares }: Trial) -> Vec<Figure> {
        let planner = self.planner(policy, seed);
        match experiment {
            Experiment::Fill => self.run_fill(planner, seed),
            Experiment::SteadyState => vec![self.run_steady_state(planner, seed, moves_shares)],
        }
    }

    fn run_fill(&self, planner: Planner, seed: u64) -> Vec<Figure> {
        let mut cluster = ProtocolCluster::new(planner);
        let mut after_each = Vec::new();
        for shape in self.fill_order(seed) {
            cluster.offer(shape, false);
            let percent = (cluster.wanted as f64 * 100.0 / self.capacity as f64).round() as u64;
            after_each.push((percent, cluster.allocated));
        }
        let figure = |demand_percent: u64| {
            // On a small cluster one pod can step over the mark, so the nearest stands in.
            let nearest =
                after_each.iter().map(|(percent, _)| percent.abs_diff(demand_percent)).min();
            let there = after_each
                .iter()
                .filter(|(percent, _)| Some(percent.abs_diff(demand_percent)) == nearest);
            Figure {
                demand_percent,
                allocated_gpus: mean_gpus(there.map(|(_, allocated)| *allocated)),
                moves_per_pod: 0.0,
            }
        };
        vec![figure(100), figure(FILL_TO_PERCENT)]
    }

    fn run_steady_state(&self, planner: Planner, seed: u64, moves_shares: bool) -> Figure {
        let offers = STEADY_STATE_LENGTH_IN_FILLS * self.fill_order(seed).len();
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(1);
        let labelled = self.with_movable_shares(moves_shares);
        let mut cluster = ProtocolCluster::new(planner);
        let mut arrived = 0;
        let mut measured = Vec::new();
        for _ in 0..offers {
            let Some(&shape) = self.shapes.choose(&mut random) else { break };
            while cluster.wanted + demand(shape) > self.capacity && cluster.pods() > 0 {
                cluster.remove(random.random_range(0..cluster.pods()));
            }
            cluster.offer(&labelled[shape], moves_shares);
            arrived += demand(shape);
            if arrived * 100 >= self.capacity * STEADY_STATE_MEASURED_FROM_PERCENT {
                measured.push(cluster.allocated);
            }
        }
        if measured.is_empty() {
            measured.push(cluster.allocated);
        }
        Figure {
            demand_percent: 100,
            allocated_gpus: mean_gpus(measured.into_iter()),
            moves_per_pod: cluster.moves as f64 / cluster.placed.max(1) as f64,
        }
    }

    /// For each distinct shape, one that is movable just if it is a share and `moves_shares` is set.
    fn with_movable_shares(&self, moves_shares: bool) -> HashMap<&'a Shape, Shape> {
        let mut labelled = HashMap::default();
        for &shape in &self.shapes {
            labelled.entry(shape).or_insert_with(|| {
                let mut shape = shape.clone();
                shape.preemption.is_movable = moves_shares && !shape.takes_whole_cards();
                shape
            });
        }
        labelled
    }
}

fn mean_gpus(milli: impl Iterator<Item = u64>) -> f64 {
    let (count, sum) = milli.fold((0_u64, 0), |(count, sum), milli| (count + 1, sum + milli));
    sum as f64 / count.max(1) as f64 / 1000.0
}
