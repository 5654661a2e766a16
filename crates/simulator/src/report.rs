//! What a capacity planner wants to know of a run.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_model::allocation::Allocation;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::changes::NodeState;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::time::{Timestamp, millis};

use berth_planner::{GpuUsage, gpu_usage_by_model};

use crate::world::{Evicted, Pod, World};

/// Times are in seconds, and GPUs in cards.
#[derive(Debug)]
pub struct Report {
    pub seconds: f64,
    pub nodes: usize,
    pub running: usize,
    pub waiting: usize,
    pub finished: usize,
    /// Moves are not among them.
    pub evictions: usize,
    pub moves: usize,
    /// GPU-hours of pods whose cards had fallen idle.
    pub gpu_hours_idle: f64,
    /// GPU-hours that evicted pods had run for since their last checkpoints.
    pub gpu_hours_lost: f64,
    /// When the most GPU was allocated; the last such moment.
    pub peak_at: f64,
    /// By model, at the peak.
    pub gpus: BTreeMap<String, GpuUsage>,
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

/// How much GPU was allocated over a stretch of a run, in millionths of a GPU.
pub(crate) struct AllocationSummary {
    pub peak_at: Timestamp,
    pub mean_micros: f64,
    pub last_micros: i128,
}

/// Divides whole milliseconds: `Duration::as_secs_f64` can differ in the last digit.
pub(crate) fn seconds(span: Duration) -> f64 {
    millis(span) as f64 / 1000.0
}

pub(crate) fn gpus(micros: i128) -> f64 {
    micros as f64 / MICROS_PER_GPU as f64
}

/// A sort key for a shape's size class, and the name of the class.
pub(crate) fn size_of(shape: &Shape) -> (i128, String) {
    match (shape.gpu_milli() + 999) / 1000 {
        _ if !shape.asks_for_gpus() => (-1, "no GPU".to_owned()),
        cards if cards == 0 || !shape.takes_whole_cards() => (0, "GPU share".to_owned()),
        cards => (cards, counted(cards, "GPU")),
    }
}

impl World<'_> {
    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.now.since(self.scenario.start.now)
    }

    /// Moves a finished run's clock on to `length`, so that waits that never end count for as long
    /// as in a longer run.
    pub fn extend_to(&mut self, length: Duration) {
        self.now = self.now.max(self.scenario.start.now + length);
    }

    pub fn report(&self) -> Report {
        let start = self.scenario.start.now;
        let AllocationSummary { peak_at, mean_micros, last_micros } = self.allocation_since(start);
        let moves = self.pods.iter().map(|pod| pod.moves as usize).sum();
        let finished = self.pods.iter().filter(|pod| pod.outcome.is_some()).count();
        let waiting = self.pods.iter().filter(|pod| pod.is_waiting()).count();
        Report {
            seconds: seconds(self.elapsed()),
            nodes: self.scenario.start.nodes.iter().filter(|node| node.spec.is_some()).count(),
            running: self.pods.len() - finished - waiting,
            waiting,
            finished,
            evictions: self.evicted.len() - moves,
            moves,
            gpu_hours_idle: self.gpu_hours_idle(),
            gpu_hours_lost: self.losses().fold(0.0, |sum, (_, gpu_hours)| sum + gpu_hours),
            peak_at: seconds(peak_at.since(start)),
            gpus: self.gpus_at(peak_at),
            mean_allocated: mean_micros / 1e6,
            allocated_at_end: last_micros as f64 / 1e6,
            waits_by_queue: self.waits_by(|pod| Some(pod.queue.to_string())),
            waits_by_size: self
                .waits_by(|pod| Some(size_of(&pod.lane.shape)))
                .into_iter()
                .map(|((_, name), waits)| (name, waits))
                .collect(),
            reasons: self.reason_counts(),
        }
    }

    fn gpu_hours_idle(&self) -> f64 {
        let idle = self.runs().filter_map(|(allocation, end)| {
            let idle_from = allocation.started_at + allocation.meta.preemption.idle_after?;
            Some(
                gpus(allocation.placement.gpu_micros)
                    * seconds(end.unwrap_or(self.now).since(idle_from))
                    / 3600.0,
            )
        });
        idle.fold(0.0, |sum, hours| sum + hours)
    }

    /// The GPU-hours that each eviction threw away. A pod that finished in its grace period lost none.
    fn losses(&self) -> impl Iterator<Item = (&Pod, f64)> {
        self.evicted.iter().filter_map(|Evicted { at, allocation, .. }| {
            let pod = &self.pods[allocation.pod.number()];
            let has_finished = pod
                .last_allocation
                .as_ref()
                .is_some_and(|last| last.started_at == allocation.started_at);
            let unsaved = allocation.meta.preemption.unsaved(at.since(allocation.started_at));
            (!has_finished).then(|| {
                (pod, allocation.placement.gpu_micros as f64 * millis(unsaved) as f64 / 3.6e12)
            })
        })
    }

    /// Every allocation, past and present, with its end if it has ended.
    pub(crate) fn runs(&self) -> impl Iterator<Item = (&Allocation, Option<Timestamp>)> {
        let present = self.pods.iter().filter_map(|pod| Some((pod.allocation.as_deref()?, None)));
        self.past_allocations
            .iter()
            .map(|(allocation, end)| (&**allocation, Some(*end)))
            .chain(present)
    }

    pub(crate) fn allocation_since(&self, from: Timestamp) -> AllocationSummary {
        let mut steps: BTreeMap<Timestamp, i128> = BTreeMap::new();
        for (allocation, end) in self.runs() {
            let micros = allocation.placement.gpu_micros;
            *steps.entry(allocation.started_at.max(from)).or_default() += micros;
            if let Some(end) = end {
                *steps.entry(end.max(from)).or_default() -= micros;
            }
        }
        let mut allocated = 0;
        let mut area = 0.0;
        let mut peak = (0, from);
        for (at, step) in steps {
            allocated += step;
            area += step as f64 * millis(self.now.since(at)) as f64;
            peak = peak.max((allocated, at));
        }
        let mean_micros = if self.now == from {
            allocated as f64
        } else {
            area / millis(self.now.since(from)) as f64
        };
        AllocationSummary { peak_at: peak.1, mean_micros, last_micros: allocated }
    }

    pub(crate) fn allocations_at(&self, time: Timestamp) -> impl Iterator<Item = &Allocation> {
        self.runs()
            .filter(move |(allocation, end)| {
                allocation.started_at <= time && end.is_none_or(|end| time < end)
            })
            .map(|(allocation, _)| allocation)
    }

    pub(crate) fn nodes_at(&self, time: Timestamp) -> Vec<NodeState> {
        let mut nodes = self.scenario.empty_nodes();
        for allocation in self.allocations_at(time) {
            if let Ok(at) = nodes.binary_search_by_key(&allocation.placement.node, |node| node.id) {
                nodes[at].usage.add(&allocation.placement);
            }
        }
        nodes
    }

    fn gpus_at(&self, time: Timestamp) -> BTreeMap<String, GpuUsage> {
        gpu_usage_by_model(&self.nodes_at(time), self.pods.iter().map(|pod| (&*pod.lane.shape, 1)))
    }

    /// Groups by `key` the pods that have been queued or evicted. A pod with no key is left out.
    pub(crate) fn waits_by<K: Ord>(&self, key: impl Fn(&Pod) -> Option<K>) -> Vec<(K, Waits)> {
        let mut groups: BTreeMap<K, (Vec<Duration>, Waits)> = BTreeMap::new();
        for pod in self
            .pods
            .iter()
            .filter(|pod| pod.waited.is_some() || pod.is_waiting() || pod.evictions > 0)
        {
            let Some(key) = key(pod) else { continue };
            let (waits, counts) = groups.entry(key).or_default();
            let so_far = if pod.is_waiting() { pod.wait_until(self.now) } else { Duration::ZERO };
            waits.push(pod.waited.unwrap_or_default() + so_far);
            counts.still_waiting += usize::from(pod.is_waiting());
            counts.evictions += pod.evictions as usize;
        }
        for (pod, gpu_hours) in self.losses() {
            if let Some((_, counts)) = key(pod).and_then(|key| groups.get_mut(&key)) {
                counts.lost_gpu_hours += gpu_hours;
            }
        }
        let summarise = |(key, (mut waits, counts)): (K, (Vec<Duration>, Waits))| {
            waits.sort_unstable();
            let percentile =
                |percent: usize| seconds(waits[(waits.len() * percent).div_ceil(100) - 1]);
            let mean = waits.iter().map(|wait| seconds(*wait)).sum::<f64>() / waits.len() as f64;
            let median = percentile(50);
            let p99 = percentile(99);
            let longest = percentile(100);
            (key, Waits { pods: waits.len(), mean, median, p99, longest, ..counts })
        };
        groups.into_iter().map(summarise).collect()
    }

    /// A waiting pod counts under its present reason, and any other pod under its first reason.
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
