//! The queue experiment: pods drawn from the input arrive at random and wait their turn, through the
//! same cores as any simulation.

use std::time::Duration;

use berth_model::time::Timestamp;
use berth_scheduler::allocator::Options;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::experiments::{ExperimentError, OFFERS_MAX, Workload};
use crate::report::size_of;
use crate::scenario::demand;
use crate::world::{Submission, World};

const HOUR_MILLIS: u64 = 3_600_000;
const HOURS: u64 = 25;
const LENGTH: Duration = Duration::from_millis(HOURS * HOUR_MILLIS);
const MEASURED_FROM: Timestamp = Timestamp::from_millis(5 * HOUR_MILLIS);

/// How the pods' declared durations relate to their real run times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durations {
    Exact,
    /// From one to three times too long.
    Overstated,
    None,
}

#[derive(Clone, Copy, Debug)]
pub struct QueueTrial {
    pub options: Options,
    /// The share of the GPUs that the arriving pods would keep busy.
    pub load: f64,
    pub durations: Durations,
    /// The same seed gives the same pods, whatever else differs.
    pub seed: u64,
}

/// Waits are in seconds, zeros included.
#[derive(Clone, Debug)]
pub struct QueueFigures {
    pub allocated_gpus: f64,
    pub mean_wait: f64,
    /// Such as "8 GPUs".
    pub largest_size: String,
    pub largest_p99_wait: f64,
}

impl Workload<'_> {
    fn pods_an_hour(&self, load: f64) -> f64 {
        let total: u64 = self.shapes.iter().map(|shape| demand(shape)).sum();
        load * self.capacity as f64 * self.shapes.len() as f64 / total as f64
    }

    pub fn check_queue_length(&self, load: f64) -> Result<(), ExperimentError> {
        let is_too_long = self.pods_an_hour(load) * HOURS as f64 > OFFERS_MAX as f64;
        if is_too_long { Err(ExperimentError::TooLong) } else { Ok(()) }
    }

    /// Arrivals are a Poisson process, and run times exponential with a mean of an hour.
    fn draw(&self, trial: QueueTrial) -> Vec<Submission> {
        let mut random = ChaCha8Rng::seed_from_u64(trial.seed);
        let gap = HOUR_MILLIS as f64 / self.pods_an_hour(trial.load);
        let mut at = 0.0;
        let next = || {
            let mut exponential = |mean: f64| -mean * (1.0 - random.random::<f64>()).ln();
            at += exponential(gap);
            let runs_for = exponential(HOUR_MILLIS as f64).ceil();
            let source = random.random_range(0..self.shapes.len());
            let factor = random.random_range(1.0..3.0);
            let duration = match trial.durations {
                Durations::Exact => Some(Duration::from_millis(runs_for as u64)),
                Durations::Overstated => Some(Duration::from_millis((runs_for * factor) as u64)),
                Durations::None => None,
            };
            Submission {
                source,
                at: Timestamp::from_millis(at as u64),
                duration,
                runs_for: Some(Duration::from_millis(runs_for as u64)),
                is_drawn: true,
            }
        };
        std::iter::repeat_with(next)
            .take_while(|submission| submission.at <= Timestamp::ZERO + LENGTH)
            .collect()
    }

    pub fn run_queue(&self, trial: QueueTrial) -> QueueFigures {
        let mut world = World::with(self.scenario, trial.options, self.draw(trial));
        world.wants_reasons = false;
        let world = world.run(Some(LENGTH), |_| {});
        let all = world.waits_by(|pod| (pod.submitted_at >= MEASURED_FROM).then_some(()));
        let by_size = world
            .waits_by(|pod| (pod.submitted_at >= MEASURED_FROM).then(|| size_of(&pod.lane.shape)));
        let ((_, largest_size), largest) = by_size.into_iter().next_back().unwrap_or_default();
        QueueFigures {
            allocated_gpus: world.allocation_since(MEASURED_FROM).mean_micros / 1e6,
            mean_wait: all.first().map_or(0.0, |(_, waits)| waits.mean),
            largest_size,
            largest_p99_wait: largest.p99,
        }
    }
}
