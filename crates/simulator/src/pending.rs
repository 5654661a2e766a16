//! The pods that wait in each queue, in order, with a forecast for each.

use std::collections::BTreeMap;

use berth_model::names;
use berth_model::snapshot::Snapshot;

use crate::forecast::ForecastOptions;
use crate::report::{gpus, seconds};
use crate::scenario::Scenario;
use crate::world::World;

pub struct PendingPod {
    pub namespace: String,
    pub name: String,
    pub gpus: f64,
    pub priority: i32,
    pub waited_seconds: f64,
    /// Assumes that nothing else arrives, and that every pod runs for its declared duration.
    pub starts_in_seconds: Option<f64>,
    pub message: Option<String>,
}

/// The first `length` pods that wait in each queue, in order.
pub fn pending_by_queue(
    snapshot: Snapshot,
    length: usize,
    options: ForecastOptions,
) -> BTreeMap<String, Vec<PendingPod>> {
    let Ok(scenario) = Scenario::on(snapshot, Vec::new()) else { return BTreeMap::new() };
    let mut world = World::new(&scenario, options.options);
    let mut ranked: Vec<_> =
        world.ranks(&world.queue_tree()).into_iter().map(|(number, rank)| (rank, number)).collect();
    ranked.sort_unstable();
    let mut queues = BTreeMap::<String, Vec<(usize, PendingPod)>>::new();
    for (_, number) in ranked {
        let pod = &world.pods[number];
        let listed = queues.entry(pod.queue.to_string()).or_default();
        if listed.len() < length {
            let pending = PendingPod {
                namespace: pod.lane.namespace.clone(),
                name: pod.name.clone(),
                gpus: gpus(world.charge_of(&[number]).get(names::GPU)),
                priority: pod.priority,
                waited_seconds: seconds(world.now.since(pod.queued_at)),
                starts_in_seconds: None,
                message: None,
            };
            listed.push((number, pending));
        }
    }
    let numbers = || queues.values().flatten().map(|(number, _)| *number);
    let pods = numbers().min().unwrap_or(0)..numbers().max().map_or(0, |last| last + 1);
    world.run_first_instant();
    let starts =
        world.forecast(pods.clone(), ForecastOptions { may_see: &|_| true, ..options }).pods;
    let with_forecast = |(number, pending): (usize, PendingPod)| {
        let start = &starts[number - pods.start];
        PendingPod {
            starts_in_seconds: start.in_seconds,
            message: start.message.clone(),
            ..pending
        }
    };
    queues
        .into_iter()
        .map(|(queue, listed)| (queue, listed.into_iter().map(with_forecast).collect()))
        .collect()
}
