//! How far the start estimates of `berth explain` are from the starts that follow in a simulation.

use std::sync::Arc;

use berth_model::HashMap;
use berth_model::allocation::Allocation;
use berth_model::durations::{PastRun, RUNS_LOADED};
use berth_model::pod::{Outcome, PodUid};
use berth_model::reservation::Reservation;
use berth_model::snapshot::{Snapshot, SnapshotPod};
use berth_scheduler::allocator::Options;
use serde::Serialize;

use crate::forecast::ForecastOptions;
use crate::report::seconds;
use crate::scenario::Scenario;
use crate::world::World;

/// Of the pods that had to wait when they arrived. Times are in seconds.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EstimateErrors {
    pub sampled: usize,
    /// How many got an estimate, and then started. The other figures are of these.
    pub estimated: usize,
    pub median_wait: f64,
    pub median_error: f64,
    pub p90_error: f64,
    /// The share whose wait was from half to twice the estimate, or within a minute of it.
    pub within_factor_of_two: f64,
    /// The share that started later than estimated.
    pub late: f64,
}

/// Runs `scenario`, and asks for the estimate of one in `stride` of the arrivals that must wait.
pub fn estimate_errors(scenario: &Scenario, options: Options, stride: usize) -> EstimateErrors {
    let mut world = World::new(scenario, options);
    let mut estimates: Vec<(usize, Option<f64>)> = Vec::new();
    let mut known = world.pods.len();
    let mut waiting = 0_usize;
    while world.advance(None) {
        for number in std::mem::replace(&mut known, world.pods.len())..world.pods.len() {
            waiting += usize::from(world.pods[number].is_waiting());
            if world.pods[number].is_waiting() && waiting.is_multiple_of(stride) {
                estimates.push((number, world.estimated_wait(number, options)));
            }
        }
    }
    let mut first_starts = HashMap::default();
    for (allocation, _) in world.runs() {
        first_starts.entry(allocation.pod.number()).or_insert(allocation.started_at);
    }
    let with_wait = |(number, estimate): &(usize, Option<f64>)| {
        Some((
            (*estimate)?,
            seconds(first_starts.get(number)?.since(world.pods[*number].submitted_at)),
        ))
    };
    let pairs: Vec<(f64, f64)> = estimates.iter().filter_map(with_wait).collect();
    summarise(estimates.len(), &pairs)
}

/// Each pair is an estimate and the wait that followed.
fn summarise(sampled: usize, pairs: &[(f64, f64)]) -> EstimateErrors {
    if pairs.is_empty() {
        return EstimateErrors { sampled, ..EstimateErrors::default() };
    }
    let percentile = |percent: usize, figure: fn(&(f64, f64)) -> f64| {
        let mut figures = Vec::from_iter(pairs.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures[(figures.len() * percent).div_ceil(100) - 1]
    };
    let share = |is_counted: fn(&&(f64, f64)) -> bool| {
        pairs.iter().filter(is_counted).count() as f64 / pairs.len() as f64
    };
    EstimateErrors {
        sampled,
        estimated: pairs.len(),
        median_wait: percentile(50, |(_, wait)| *wait),
        median_error: percentile(50, |(estimate, wait)| (estimate - wait).abs()),
        p90_error: percentile(90, |(estimate, wait)| (estimate - wait).abs()),
        within_factor_of_two: share(|(estimate, wait)| {
            (estimate / 2.0..=estimate * 2.0).contains(wait) || (estimate - wait).abs() <= 60.0
        }),
        late: share(|(estimate, wait)| wait > estimate),
    }
}

impl World<'_> {
    fn estimated_wait(&self, number: usize, options: Options) -> Option<f64> {
        let (snapshot, uids) = self.snapshot();
        let number = uids[&PodUid::numbered(number)].number();
        let scenario = Scenario::on(snapshot, Vec::new()).ok()?;
        let mut world = World::new(&scenario, options);
        world.wants_reasons = false;
        world.run_first_instant();
        let options = ForecastOptions { options, may_see: &|_| true, has_time: &|| true };
        world.forecast(number..number + 1, options).pods.pop()?.in_seconds
    }

    /// What a live cluster would know now, and each pod's UID in that. Real run times are left out.
    fn snapshot(&self) -> (Snapshot, HashMap<PodUid, PodUid>) {
        let mut snapshot = Snapshot {
            now: self.now,
            pods: Vec::new(),
            lanes: Vec::new(),
            past_runs: self.past_runs(),
            ..self.scenario.start.clone()
        };
        let mut uids = HashMap::default();
        for (number, pod) in self.pods.iter().enumerate() {
            let has_succeeded = pod.outcome == Some(Outcome::Succeeded);
            let counts_for_gang = has_succeeded && pod.lane.binding.is_some();
            if pod.outcome.is_some() && !counts_for_gang {
                continue;
            }
            let uid = PodUid::numbered(snapshot.pods.len());
            uids.insert(PodUid::numbered(number), uid);
            snapshot.pods.push(SnapshotPod {
                name: pod.name.clone(),
                lane: snapshot.lanes.len(),
                priority: pod.priority,
                queued_at: pod.queued_at,
                duration: pod.duration,
                evictions: pod.evictions,
                job: None,
                allocation: pod
                    .allocation
                    .as_deref()
                    .map(|it| Arc::new(Allocation { pod: uid, ..it.clone() })),
                has_succeeded,
            });
            snapshot.lanes.push(pod.lane.clone());
        }
        snapshot.bindings = self.scenario.bindings.values().cloned().collect();
        let renumbered = |old: &Arc<Reservation>| {
            old.renumbered(|uid| uids.get(uid).copied(), |it| Some(it.clone())).map(Arc::new)
        };
        snapshot.reservations = self.reservations().filter_map(renumbered).collect();
        (snapshot, uids)
    }

    fn past_runs(&self) -> Vec<PastRun> {
        let newest_first = self.past_allocations.iter().rev();
        let finished = newest_first.filter(|(allocation, _)| allocation.grace_ends_at.is_none());

        let runs = finished.map(|(allocation, end)| PastRun {
            class: allocation.class(),
            lasted: end.since(allocation.started_at),
        });
        let mut runs: Vec<PastRun> = runs.take(RUNS_LOADED).collect();
        runs.reverse();
        runs
    }
}
