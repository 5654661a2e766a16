//! Forecasts when and where pods would start, if nothing else arrived and every pod ran for its
//! declared duration.

use std::ops::Range;

use berth_api::{Forecast, PodStart, Victim};
use berth_model::HashMap;
use berth_model::error::Refusal;
use berth_model::object::Object;
use berth_model::snapshot::Snapshot;
use berth_model::time::Timestamp;
use berth_scheduler::allocator::Options;

use crate::report::seconds;
use crate::scenario::Scenario;
use crate::world::{Pod, World};

/// What the caller may see, and how long the caller will wait for an answer.
#[derive(Clone, Copy)]
pub struct ForecastOptions<'a> {
    pub options: Options,
    /// Whether pods in a namespace may be named in the answer.
    pub may_see: &'a dyn Fn(&str) -> bool,
    /// Called before each instant. Once this returns false, pods that have not started get no
    /// estimate.
    pub has_time: &'a dyn Fn() -> bool,
}

/// The forecast for the pods that applying `objects` would create.
pub fn forecast(
    snapshot: Snapshot,
    objects: Vec<Object>,
    options: ForecastOptions,
) -> Result<Forecast, Refusal> {
    let scenario = Scenario::on(snapshot, objects)?;
    let mut world = World::new(&scenario, options.options);
    world.run_first_instant();
    let is_new = |pod: &Pod| pod.source.is_some_and(|at| scenario.arrivals[at].progress.is_none());
    let end = world.pods.len();
    let first = world.pods.iter().position(is_new).unwrap_or(end);
    Ok(world.forecast(first..end, options))
}

/// The forecast for the pods that are there already.
pub fn forecast_all(snapshot: Snapshot, options: ForecastOptions) -> Result<Forecast, Refusal> {
    let scenario = Scenario::on(snapshot, Vec::new())?;
    let mut world = World::new(&scenario, options.options);
    world.run_first_instant();
    let pods = 0..world.pods.len();
    Ok(world.forecast(pods, options))
}

impl World<'_> {
    /// Processes everything that happens at the scenario's start time.
    pub(crate) fn run_first_instant(&mut self) {
        while self.advance(Some(self.scenario.start.now)) {}
        self.refresh_reasons();
    }

    pub(crate) fn name_of(&self, number: usize, options: ForecastOptions) -> Option<String> {
        let pod = &self.pods[number];
        (options.may_see)(&pod.lane.namespace)
            .then(|| format!("{}/{}", pod.lane.namespace, pod.name))
    }

    /// Runs until all of `pods` have started. The victims are the pods evicted for `pods`, and any
    /// evicted in the first instant.
    pub(crate) fn forecast(mut self, pods: Range<usize>, options: ForecastOptions) -> Forecast {
        let start = self.scenario.start.now;
        let reason_of = self.reason_finder();
        let waits =
            |number: usize| self.pods[number].is_waiting().then(|| reason_of(number)).flatten();
        let messages: Vec<_> =
            pods.clone().map(|number| waits(number).map(|reason| reason.message)).collect();
        drop(reason_of);

        let mut unstarted = pods.clone().peekable();
        loop {
            let has_started =
                |pod: &usize| !self.pods[*pod].is_waiting() || self.pods[*pod].attempt > 0;
            while unstarted.next_if(has_started).is_some() {}
            if !(unstarted.peek().is_some() && (options.has_time)() && self.advance(None)) {
                break;
            }
        }

        let mut first_allocations = HashMap::default();
        let present = self.pods[pods.clone()].iter().filter_map(|pod| pod.allocation.as_ref());
        for allocation in
            self.past_allocations.iter().map(|(allocation, _)| allocation).chain(present)
        {
            first_allocations.entry(allocation.pod.number()).or_insert(allocation);
        }
        let in_seconds = |at: Timestamp| seconds(at.since(start));
        let node_of = |id| self.node_name(id).to_owned();
        let starts = pods.clone().zip(messages).filter_map(|(number, message)| {
            let allocation = first_allocations.get(&number);
            Some(PodStart {
                pod: self.name_of(number, options)?,
                queue: self.pods[number].queue.to_string(),
                in_seconds: allocation.map(|allocation| in_seconds(allocation.started_at)),
                node: allocation.map(|allocation| node_of(allocation.placement.node)),
                devices: allocation
                    .map(|allocation| allocation.placement.grants.to_vec())
                    .unwrap_or_default(),
                message,
            })
        });
        let evicted = self.evicted.iter().filter(|evicted| {
            evicted.at == start
                || evicted.preemptor.is_some_and(|preemptor| pods.contains(&preemptor))
        });
        let victims = evicted.map(|evicted| Victim {
            pod: self.name_of(evicted.allocation.pod.number(), options),
            queue: evicted.allocation.queue.to_string(),
            node: node_of(evicted.allocation.placement.node),
            in_seconds: in_seconds(evicted.at),
            message: evicted.eviction.message.clone(),
        });
        Forecast { pods: starts.collect(), victims: victims.collect() }
    }
}
