//! Why one pod waits, behind which pods, and when it may start.

use std::collections::BTreeMap;

use berth_fairness::Rank;
use berth_model::allocation::Allocation;
use berth_model::reason::Cause;
use berth_model::snapshot::{Snapshot, SnapshotPod};

use berth_api::{BlockingPod, Explanation};

use crate::disruption;
use crate::forecast::ForecastOptions;
use crate::obstacles::REMEDY_IF_NEVER_FITS;
use crate::report::{gpus, seconds};
use crate::scenario::Scenario;
use crate::world::World;

const BLOCKING_PODS_SHOWN: usize = 10;

/// `None` unless the snapshot has a waiting pod of that namespace and name.
pub fn explain(
    snapshot: Snapshot,
    (namespace, name): (&str, &str),
    options: ForecastOptions,
) -> Option<Explanation> {
    let is_target = |pod: &SnapshotPod| {
        pod.name == name
            && snapshot.lanes[pod.lane].namespace == namespace
            && pod.allocation.is_none()
            && !pod.has_succeeded
    };
    let number = snapshot.pods.iter().position(is_target)?;
    let budget_remedy = disruption::remedy(&snapshot, number, options);
    let scenario = Scenario::on(snapshot, Vec::new()).ok()?;
    let mut world = World::new(&scenario, options.options);
    let pod = &world.pods[number];
    let mut explanation = Explanation {
        pod: format!("{namespace}/{name}"),
        queue: pod.queue.to_string(),
        message: "nothing blocks it, and it is about to be placed".to_owned(),
        waited_seconds: seconds(world.now.since(pod.queued_at)),
        ..Explanation::default()
    };
    world.find_queue_position(number, &mut explanation);
    world.run_first_instant();
    let reason = world.pods[number].is_waiting().then(|| world.reason_finder()(number)).flatten();
    if let Some(reason) = reason {
        let (blocking_pods, remedies) = world.obstacles(number, &reason);
        explanation.blocking_pod_count = blocking_pods.len();
        explanation.blocking_pods = blocking_pods
            .iter()
            .take(BLOCKING_PODS_SHOWN)
            .map(|allocation| world.blocking_pod(allocation, options))
            .collect();
        explanation.reason = Some(reason.cause.to_string());
        explanation.message = reason.message;
        explanation.never_fits = remedies.iter().any(|remedy| remedy == REMEDY_IF_NEVER_FITS);
        let budget_remedy = budget_remedy.filter(|_| reason.cause != Cause::Preempting);
        explanation.remedies = budget_remedy.into_iter().chain(remedies).collect();
    }
    let start = world.forecast(number..number + 1, options).pods.pop()?;
    Some(Explanation { starts_in_seconds: start.in_seconds, starts_on: start.node, ..explanation })
}

impl World<'_> {
    fn find_queue_position(&self, number: usize, explanation: &mut Explanation) {
        let mut tree = self.queue_tree();
        let ranks = self.ranks(&tree);
        let queue = &self.pods[number].queue;
        let mut heads: BTreeMap<&str, (Rank, usize)> = BTreeMap::new();
        for (&other, &rank) in &ranks {
            let other_queue = &self.pods[other].queue;
            heads
                .entry(other_queue)
                .and_modify(|head| *head = (rank, other).min(*head))
                .or_insert((rank, other));
            explanation.waiting_in_queue += usize::from(other_queue == queue);
            explanation.position += usize::from(other_queue == queue && rank <= ranks[&number]);
        }
        let queues = heads.into_iter().filter_map(|(name, (rank, head))| {
            Some((tree.leaf(name)?, std::iter::once((rank, self.charge_of(&[head]), name))))
        });
        let queues = queues.collect();
        if tree.leaf(queue).is_some() {
            tree.interleave(queues, |name| {
                let is_ahead = name != &**queue;
                if is_ahead {
                    explanation.queues_ahead.push(name.to_owned());
                }
                is_ahead
            });
        }
    }

    fn blocking_pod(&self, allocation: &Allocation, options: ForecastOptions) -> BlockingPod {
        BlockingPod {
            pod: self.name_of(allocation.pod.number(), options),
            queue: allocation.queue.to_string(),
            node: self.node_name(allocation.placement.node).to_owned(),
            gpus: gpus(allocation.placement.gpu_micros),
            priority: allocation.meta.priority,
            ends_in_seconds: allocation.frees_at().map(|at| seconds(at.since(self.now))),
        }
    }
}
