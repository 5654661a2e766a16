//! What a capacity planner wants to know of a run.

use std::collections::BTreeMap;

use berth_model::{Cause, Reason, Shape, counted};

use berth_planner::{GpuUse, gpu_use_by_model};

use crate::World;
use crate::world::Pod;

/// Times are in seconds, and GPUs in cards.
#[derive(Debug)]
pub struct Report {
    pub seconds: f64,
    pub nodes: usize,
    pub running: usize,
    pub waiting: usize,
    pub finished: usize,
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
#[derive(Debug)]
pub struct Waits {
    pub pods: usize,
    pub still_waiting: usize,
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

fn is_waiting(pod: &Pod) -> bool {
    pod.placed.is_none() && pod.finished.is_none()
}

/// Sizes in order, with their names.
fn size_of(shape: &Shape) -> (i128, String) {
    match (shape.gpu_milli() + 999) / 1000 {
        _ if shape.cards.is_empty() => (-1, "no GPU".to_owned()),
        _ if !shape.takes_whole_cards() => (0, "GPU share".to_owned()),
        cards => (cards, counted(cards, "GPU")),
    }
}

impl World<'_> {
    pub fn report(&self) -> Report {
        let (peak_at, mean_micros, micros_at_end) = self.allocation_over_time();
        let finished = self.pods.iter().filter(|pod| pod.finished.is_some()).count();
        let waiting = self.pods.iter().filter(|pod| is_waiting(pod)).count();
        Report {
            seconds: seconds(self.now),
            nodes: self.scenario.nodes.len(),
            running: self.pods.len() - finished - waiting,
            waiting,
            finished,
            peak_at: seconds(peak_at),
            gpus: self.gpus_at(peak_at),
            mean_allocated: mean_micros / 1e6,
            allocated_at_end: micros_at_end as f64 / 1e6,
            waits_by_queue: self.waits_by(|pod| pod.queue.to_string()),
            waits_by_size: self
                .waits_by(|pod| size_of(&pod.lane.shape))
                .into_iter()
                .map(|((_, name), waits)| (name, waits))
                .collect(),
            reasons: self.reason_counts(),
        }
    }

    /// The time of the peak, the mean, and the last value.
    fn allocation_over_time(&self) -> (u64, f64, i128) {
        let mut steps: BTreeMap<u64, i128> = BTreeMap::new();
        for pod in &self.pods {
            let Some((start, placement)) = &pod.placed else { continue };
            *steps.entry(*start).or_default() += placement.gpu_micros;
            pod.finished
                .into_iter()
                .for_each(|(end, _)| *steps.entry(end).or_default() -= placement.gpu_micros);
        }
        let (mut allocated, mut area, mut peak) = (0, 0.0, (0, 0));
        for (at, step) in steps {
            allocated += step;
            area += step as f64 * (self.now - at) as f64;
            peak = peak.max((allocated, at));
        }
        (peak.1, if self.now == 0 { allocated as f64 } else { area / self.now as f64 }, allocated)
    }

    fn gpus_at(&self, time: u64) -> BTreeMap<String, GpuUse> {
        let mut nodes = self.scenario.nodes.clone();
        for pod in self.pods.iter().filter(|pod| pod.finished.is_none_or(|(end, _)| end > time)) {
            if let Some((_, placement)) = pod.placed.as_ref().filter(|(start, _)| *start <= time) {
                nodes
                    .get_mut(placement.node.0 as usize)
                    .into_iter()
                    .for_each(|node| node.book.add(placement));
            }
        }
        gpu_use_by_model(&nodes, self.pods.iter().map(|pod| (&*pod.lane.shape, 1)))
    }

    fn waits_by<K: Ord>(&self, key: impl Fn(&Pod) -> K) -> Vec<(K, Waits)> {
        let mut groups: BTreeMap<K, (Vec<u64>, usize)> = BTreeMap::new();
        // Facts and pods that came finished never stood in line.
        for pod in self.pods.iter().filter(|pod| {
            let draft = self.scenario.arrivals[pod.source].pod();
            draft.node.is_none() && draft.outcome.is_none()
        }) {
            let (waits, still_waiting) = groups.entry(key(pod)).or_default();
            waits.push(pod.placed.as_ref().map_or(self.now, |(start, _)| *start) - pod.submitted);
            *still_waiting += usize::from(is_waiting(pod));
        }
        let summarise = |(key, (mut waits, still_waiting)): (K, (Vec<u64>, usize))| {
            waits.sort_unstable();
            let percentile =
                |percent: usize| seconds(waits[(waits.len() * percent).div_ceil(100) - 1]);
            let mean = waits.iter().map(|wait| seconds(*wait)).sum::<f64>() / waits.len() as f64;
            (
                key,
                Waits {
                    pods: waits.len(),
                    still_waiting,
                    mean,
                    median: percentile(50),
                    p99: percentile(99),
                    longest: percentile(100),
                },
            )
        };
        groups.into_iter().map(summarise).collect()
    }

    /// A pod that still waits counts with its present reason, and any other with its first.
    fn reason_counts(&self) -> Vec<ReasonCount> {
        let mut counts: BTreeMap<Cause, ReasonCount> = BTreeMap::new();
        for pod in &self.pods {
            let reason = if is_waiting(pod) {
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
            count.still_waiting += usize::from(is_waiting(pod));
        }
        let mut counts: Vec<ReasonCount> = counts.into_values().collect();
        counts.sort_by_key(|count| std::cmp::Reverse(count.pods));
        counts
    }
}
