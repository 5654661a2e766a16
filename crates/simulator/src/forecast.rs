//! What would become of some pods, if nothing else arrived and every duration were kept.

use std::ops::Range;

use berth_allocator::Options;
use berth_model::error::Refusal;
use berth_model::object::Object;
use berth_model::snapshot::Snapshot;
use berth_model::placement::Grant;
use serde::{Deserialize, Serialize};

use crate::{Scenario, World};

/// Who asks, and how long they will wait for an answer.
#[derive(Clone, Copy)]
pub struct Outlook<'a> {
    pub options: Options,
    /// The pods of other namespaces are not named.
    pub may_see: &'a dyn Fn(&str) -> bool,
    /// Asked before each instant. Once it says no, what has not started has no estimate.
    pub has_time: &'a dyn Fn() -> bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Forecast {
    pub pods: Vec<Start>,
    pub victims: Vec<Victim>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub queue: String,
    /// These three are absent if no start can be foreseen.
    pub in_seconds: Option<f64>,
    pub node: Option<String>,
    pub devices: Vec<Grant>,
    /// Why it would not start at once.
    pub message: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Victim {
    /// Absent if the caller may not see it.
    pub pod: Option<String>,
    pub queue: String,
    pub node: String,
    pub in_seconds: f64,
    pub message: String,
}

/// For the pods that applying `objects` would create.
pub fn forecast(
    snapshot: Snapshot,
    objects: Vec<Object>,
    outlook: Outlook,
) -> Result<Forecast, Refusal> {
    let scenario = Scenario::on(snapshot, objects)?;
    let mut world = World::new(&scenario, outlook.options);
    world.settle_now();
    let is_new = |pod: &crate::world::Pod| {
        pod.source.is_some_and(|at| scenario.arrivals[at].progress.is_none())
    };
    let end = world.pods.len();
    let first = world.pods.iter().position(is_new).unwrap_or(end);
    Ok(world.foresee(first..end, outlook))
}

impl World<'_> {
    /// Does all that happens at the start.
    pub(crate) fn settle_now(&mut self) {
        while self.advance(Some(self.scenario.start.now)) {}
        self.refresh_reasons();
    }

    pub(crate) fn name_of(&self, number: usize, outlook: Outlook) -> Option<String> {
        let pod = &self.pods[number];
        (outlook.may_see)(&pod.lane.namespace)
            .then(|| format!("{}/{}", pod.lane.namespace, pod.name))
    }

    /// Runs on until all of `pods` have started. The victims are theirs, and any at the start.
    pub(crate) fn foresee(mut self, pods: Range<usize>, outlook: Outlook) -> Forecast {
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
            if !(unstarted.peek().is_some() && (outlook.has_time)() && self.advance(None)) {
                break;
            }
        }

        let mut first_claims = berth_model::HashMap::default();
        let present = self.pods[pods.clone()].iter().filter_map(|pod| pod.claim.as_ref());
        for claim in self.past.iter().map(|(claim, _)| claim).chain(present) {
            first_claims.entry(claim.pod.number()).or_insert(claim);
        }
        let (seconds, node_of) = (
            |at: u64| at.saturating_sub(start) as f64 / 1000.0,
            |id: berth_model::node::NodeId| self.node_names[id.0 as usize].to_owned(),
        );
        let starts = pods.clone().zip(messages).filter_map(|(number, message)| {
            let claim = first_claims.get(&number);
            Some(Start {
                pod: self.name_of(number, outlook)?,
                queue: self.pods[number].queue.to_string(),
                in_seconds: claim.map(|claim| seconds(claim.started)),
                node: claim.map(|claim| node_of(claim.placement.node)),
                devices: claim.map(|claim| claim.placement.grants.clone()).unwrap_or_default(),
                message,
            })
        });
        let evicted = self
            .evicted
            .iter()
            .filter(|own| own.at == start || own.taker.is_some_and(|taker| pods.contains(&taker)));
        let victims = evicted.map(|evicted| Victim {
            pod: self.name_of(evicted.claim.pod.number(), outlook),
            queue: evicted.claim.queue.to_string(),
            node: node_of(evicted.claim.placement.node),
            in_seconds: seconds(evicted.at),
            message: evicted.eviction.message.clone(),
        });
        Forecast { pods: starts.collect(), victims: victims.collect() }
    }
}
