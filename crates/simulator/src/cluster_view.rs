//! What a report draws of a simulation: the cluster at peak allocation, and samples over time.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fairness::{QueueShare, QueueTree};
use berth_model::amounts::Amounts;
use berth_model::changes::NodeState;
use berth_model::cluster_view::{CardShares, QueueSummary, Sample};
use berth_model::names;
use berth_model::node::Capacity;
use berth_model::records::QueueRecord;
use berth_model::time::{Timestamp, millis};

use crate::report::{gpus, seconds};
use crate::world::World;

const SAMPLES: u64 = 240;

pub struct ClusterView {
    pub nodes: Vec<NodeState>,
    pub shares: CardShares,
    pub queues: Vec<QueueSummary>,
    pub samples: Vec<Sample>,
}

/// One stretch of time that a pod spent in its queue.
struct Wait {
    pod: usize,
    from: Timestamp,
    /// `None` if the pod still waits.
    until: Option<Timestamp>,
}

impl Wait {
    fn covers(&self, time: Timestamp) -> bool {
        self.from <= time && self.until.is_none_or(|until| time < until)
    }
}

impl World<'_> {
    pub fn cluster_view(&self) -> ClusterView {
        let waits = self.waits();
        let peak = self.allocation_since(self.scenario.start.now).peak_at;
        let nodes = self.nodes_at(peak);
        let capacity = Capacity::of(nodes.iter().map(|node| &node.usage)).amounts;
        let mut shares = CardShares::default();
        for allocation in self.allocations_at(peak) {
            shares.add(&allocation.queue, &allocation.placement);
        }
        ClusterView {
            nodes,
            shares,
            samples: self.samples(gpus(capacity.get(names::GPU)), &waits),
            queues: self.queues_at(peak, capacity, &waits),
        }
    }

    fn waits(&self) -> Vec<Wait> {
        let mut queued_at: Vec<Option<Timestamp>> =
            self.pods.iter().map(|pod| Some(pod.submitted_at)).collect();
        let mut waits = Vec::new();
        for (allocation, end) in self.runs() {
            let pod = allocation.pod.number();
            if let Some(from) = std::mem::replace(&mut queued_at[pod], end) {
                waits.push(Wait { pod, from, until: Some(allocation.started_at) });
            }
        }
        for (pod, from) in queued_at.into_iter().enumerate() {
            if let Some(from) = from
                && self.pods[pod].is_waiting()
            {
                waits.push(Wait { pod, from, until: None });
            }
        }
        waits.retain(|wait| wait.until != Some(wait.from));
        waits
    }

    fn queues_at(&self, time: Timestamp, capacity: Amounts, waits: &[Wait]) -> Vec<QueueSummary> {
        let specs = &self.scenario.start.catalog.queues;
        let states: Vec<_> = specs.keys().filter_map(|name| self.queue_state(name)).collect();
        let mut tree = QueueTree::new(&states, capacity);
        for allocation in self.allocations_at(time) {
            tree.charge(
                tree.leaf_or_unknown(&allocation.queue),
                &allocation.placement.charge(),
                false,
                1,
            );
        }
        let mut waiting = BTreeMap::<&str, Vec<usize>>::new();
        for wait in waits.iter().filter(|wait| wait.covers(time)) {
            waiting.entry(&self.pods[wait.pod].queue).or_default().push(wait.pod);
        }
        let requested: Vec<_> = waiting
            .iter()
            .filter_map(|(queue, pods)| Some((tree.leaf(queue)?, self.charge_of(pods))))
            .collect();
        let summary = |(name, share): (String, QueueShare)| {
            let spec = specs.get(&name)?;
            let record = QueueRecord {
                mode: spec.mode,
                standing: tree.standing(&name),
                waiting: (share.demand.get(names::PODS) - share.used.get(names::PODS)) as i64,
                guarantee: share.guarantee,
                share: share.share,
                used: share.used,
                demand: share.demand,
                ..QueueRecord::default()
            };
            Some(QueueSummary::new(&name, spec, &record))
        };
        tree.shares(&requested).into_iter().filter_map(summary).collect()
    }

    fn samples(&self, total_gpus: f64, waits: &[Wait]) -> Vec<Sample> {
        let length = millis(self.elapsed());
        let sample = |step: u64| {
            let offset = Duration::from_millis(length * step / SAMPLES);
            let time = self.scenario.start.now + offset;
            let wait_starts =
                || waits.iter().filter(|wait| wait.covers(time)).map(|wait| wait.from);
            Sample {
                at: seconds(offset),
                gpus: total_gpus,
                allocated: gpus(
                    self.allocations_at(time)
                        .map(|allocation| allocation.placement.gpu_micros)
                        .sum(),
                ),
                waiting: wait_starts().count() as f64,
                longest_wait: wait_starts().min().map_or(0.0, |first| seconds(time.since(first))),
            }
        };
        let last_step = if length == 0 { 0 } else { SAMPLES };
        (0..=last_step).map(sample).collect()
    }
}
