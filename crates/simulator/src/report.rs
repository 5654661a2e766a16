//! What a capacity planner wants to know of a run.

use std::collections::BTreeMap;

use berth_model::allocation::Allocation;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::time::Timestamp;

use berth_planner::{GpuUse, gpu_use_by_model};

use crate::World;
use crate::world::{Evicted, Pod};

/// Times are in seconds, and GPUs in cards.
#[derive(Debug)]
pub struct Report {
    pub seconds: f64,
    pub nodes: usize,
    pub running: usize,
    pub waiting: usize,
    pub finished: usize,
    pub evictions: usize,
    /// GPU-hours that evicted pods had run for since their last checkpoints.
    pub gpu_hours_lost: f64,
    /// When the most GPU was allocated; the last such moment.
    pub peak_at: f64,
    /// By model, at the peak.
    pub gpus: BTreeMap<String, GpuUse>,
    pub mean_allocated: f64,
    pub allocated_at_end: f64,
    pub waits_by_queue: Vec<(String, Waits)>,
    pub waits_by_size: Vec<(String, Waits)>,
    /// Commonest first.
    pub reasons: Vec<ReasonCount>,
}

/// A pod that still waits at the end counts with its wait so far.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Waits {
    pub pods: usize,
    pub still_waiting: usize,
    pub evictions: usize,
    pub lost_gpu_hours: f64,
    pub mean: f64,
    pub median: f64,
    pub p99: f64,
    pub longest: f64,
}

#[derive(Debug)]
pub struct ReasonCount {
    pub cause: Cause,
    pub pods: usize,
    pub still_waiting: usize,
    pub example: String,
}

fn seconds(millis: u64) -> f64 {
    millis as f64 / 1000.0
}

/// Sizes in order, with their names.
pub(crate) fn size_of(shape: &Shape) -> (i128, String) {
    match (shape.gpu_milli() + 999) / 1000 {
        _ if shape.cards.is_empty() => (-1, "no GPU".to_owned()),
        _ if !shape.takes_whole_cards() => (0, "GPU share".to_owned()),
        cards => (cards, counted(cards, "GPU")),
    }
}

impl World<'_> {
    /// Since the start.
    pub fn elapsed(&self) -> Millis {
        self.now - self.scenario.start.now
    }

    /// For a run that is over, so that waits that never end are counted as far as in another.
    pub fn wait_out(&mut self, length: Millis) {
        self.now = self.now.max(self.scenario.start.now + length);
    }

    pub fn report(&self) -> Report {
        let start = self.scenario.start.now;
        let (peak_at, mean_micros, micros_at_end) = self.allocation_since(start);
        let finished = self.pods.iter().filter(|pod| pod.outcome.is_some()).count();
        let waiting = self.pods.iter().filter(|pod| pod.is_waiting()).count();
        Report {
            seconds: seconds(self.elapsed()),
            nodes: self.scenario.start.nodes.iter().filter(|node| node.spec.is_some()).count(),
            running: self.pods.len() - finished - waiting,
            waiting,
            finished,
            evictions: self.evicted.len(),
            gpu_hours_lost: self.losses().fold(0.0, |sum, (_, gpu_hours)| sum + gpu_hours),
            peak_at: seconds(peak_at - start),
            gpus: self.gpus_at(peak_at),
            mean_allocated: mean_micros / 1e6,
            allocated_at_end: micros_at_end as f64 / 1e6,
            waits_by_queue: self.waits_by(|pod| Some(pod.queue.to_string())),
            waits_by_size: self
                .waits_by(|pod| Some(size_of(&pod.lane.shape)))
                .into_iter()
                .map(|((_, name), waits)| (name, waits))
                .collect(),
            reasons: self.reason_counts(),
        }
    }

    /// The GPU-hours that each eviction threw away. A pod that finished in its grace period lost none.
    fn losses(&self) -> impl Iterator<Item = (&Pod, f64)> {
        self.evicted.iter().filter_map(|Evicted { at, claim, .. }| {
            let pod = &self.pods[claim.pod.number()];
            let has_finished =
                pod.last_claim.as_ref().is_some_and(|last| last.started == claim.started);
            let unsaved = claim.terms.preemption.unsaved(at - claim.started);
            (!has_finished)
                .then(|| (pod, claim.placement.gpu_micros as f64 * unsaved as f64 / 3.6e12))
        })
    }

    /// Every claim, with its end if it has come.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (&Allocation, Option<Millis>)> {
        let present = self.pods.iter().filter_map(|pod| Some((pod.claim.as_deref()?, None)));
        self.past.iter().map(|(claim, end)| (&**claim, Some(*end))).chain(present)
    }

    /// The time of the peak, the mean, and the last value.
    pub(crate) fn allocation_since(&self, from: Millis) -> (Millis, f64, i128) {
        let mut steps: BTreeMap<Millis, i128> = BTreeMap::new();
        for (claim, end) in self.runs() {
            let micros = claim.placement.gpu_micros;
            *steps.entry(claim.started.max(from)).or_default() += micros;
            end.into_iter().for_each(|end| *steps.entry(end.max(from)).or_default() -= micros);
        }
        let (mut allocated, mut area, mut peak) = (0, 0.0, (0, from));
        for (at, step) in steps {
            allocated += step;
            area += step as f64 * (self.now - at) as f64;
            peak = peak.max((allocated, at));
        }
        (
            peak.1,
            if self.now == from { allocated as f64 } else { area / (self.now - from) as f64 },
            allocated,
        )
    }

    pub(crate) fn nodes_at(&self, time: Millis) -> Vec<berth_model::changes::NodeState> {
        let mut nodes = self.scenario.empty_nodes();
        for (claim, _) in self
            .runs()
            .filter(|(claim, end)| claim.started <= time && end.is_none_or(|end| end > time))
        {
            if let Ok(at) = nodes.binary_search_by_key(&claim.placement.node, |node| node.id) {
                nodes[at].book.add(&claim.placement);
            }
        }
        nodes
    }

    fn gpus_at(&self, time: Millis) -> BTreeMap<String, GpuUse> {
        gpu_use_by_model(&self.nodes_at(time), self.pods.iter().map(|pod| (&*pod.lane.shape, 1)))
    }

    /// Of the pods that have stood in line or been evicted, and that have a key.
    pub(crate) fn waits_by<K: Ord>(&self, key: impl Fn(&Pod) -> Option<K>) -> Vec<(K, Waits)> {
        let mut groups: BTreeMap<K, (Vec<Millis>, Waits)> = BTreeMap::new();
        for pod in self
            .pods
            .iter()
            .filter(|pod| pod.waited.is_some() || pod.is_waiting() || pod.preemptions > 0)
        {
            let Some(key) = key(pod) else { continue };
            let (waits, counts) = groups.entry(key).or_default();
            let so_far = if pod.is_waiting() { self.now - pod.since.max(pod.submitted) } else { 0 };
            waits.push(pod.waited.unwrap_or(0) + so_far);
            counts.still_waiting += usize::from(pod.is_waiting());
            counts.evictions += pod.preemptions as usize;
        }
        for (pod, gpu_hours) in self.losses() {
            if let Some((_, counts)) = key(pod).and_then(|key| groups.get_mut(&key)) {
                counts.lost_gpu_hours += gpu_hours;
            }
        }
        let summarise = |(key, (mut waits, counts)): (K, (Vec<Millis>, Waits))| {
            waits.sort_unstable();
            let percentile =
                |percent: usize| seconds(waits[(waits.len() * percent).div_ceil(100) - 1]);
            let mean = waits.iter().map(|wait| seconds(*wait)).sum::<f64>() / waits.len() as f64;
            let (median, p99, longest) = (percentile(50), percentile(99), percentile(100));
            (key, Waits { pods: waits.len(), mean, median, p99, longest, ..counts })
        };
        groups.into_iter().map(summarise).collect()
    }

    /// A pod that still waits counts with its present reason, and any other with its first.
    fn reason_counts(&self) -> Vec<ReasonCount> {
        let mut counts: BTreeMap<Cause, ReasonCount> = BTreeMap::new();
        for pod in &self.pods {
            let reason = if pod.is_waiting() {
                self.reasons.get(&pod.lane.id)
            } else {
                pod.first_reason.as_ref()
            };
            let Some(Reason { cause, message }) = reason.map(|reason| &**reason) else { continue };
            let first = || ReasonCount {
                cause: *cause,
                pods: 0,
                still_waiting: 0,
                example: message.clone(),
            };
            let count = counts.entry(*cause).or_insert_with(first);
            count.pods += 1;
            count.still_waiting += usize::from(pod.is_waiting());
        }
        let mut counts: Vec<ReasonCount> = counts.into_values().collect();
        counts.sort_by_key(|count| std::cmp::Reverse(count.pods));
        counts
    }
}
