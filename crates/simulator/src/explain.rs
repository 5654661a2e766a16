//! Why one pod waits, behind whom, and when it may start.

use std::collections::BTreeMap;

use berth_fairness::{Rank, Tree};
use berth_model::allocation::Allocation;
use berth_model::amounts::{Amounts, MICROS_PER_GPU};
use berth_model::node::Capacity;
use berth_model::queue::BindingKey;
use berth_model::snapshot::Snapshot;
use berth_model::HashMap;
use serde::{Deserialize, Serialize};

use crate::world::Pod;
use crate::{Outlook, Scenario, World};

const HOLDERS_SHOWN: usize = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub queue: String,
    /// Absent if nothing blocks it.
    pub reason: Option<String>,
    pub message: String,
    pub waited_seconds: f64,
    /// Among the pods that wait in its queue, from 1.
    pub position: usize,
    pub waiting_in_queue: usize,
    /// The queues with waiting pods that go before its own.
    pub queues_ahead: Vec<String>,
    /// The first few of the pods that have what it needs.
    pub holders: Vec<Holder>,
    pub holder_count: usize,
    pub remedies: Vec<String>,
    /// If nothing else arrives and every duration is kept.
    pub starts_in_seconds: Option<f64>,
    pub starts_on: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// Absent if the caller may not see it.
    pub pod: Option<String>,
    pub queue: String,
    pub node: String,
    pub gpus: f64,
    pub priority: i32,
    pub ends_in_seconds: Option<f64>,
}

/// `None` unless the snapshot has such a pod, and it waits.
pub fn explain(
    snapshot: Snapshot,
    (namespace, name): (&str, &str),
    outlook: Outlook,
) -> Option<Explanation> {
    let is_it = |pod: &berth_model::snapshot::SnapshotPod| {
        pod.name == name
            && snapshot.lanes[pod.lane].namespace == namespace
            && pod.claim.is_none()
            && !pod.has_succeeded
    };
    let number = snapshot.pods.iter().position(is_it)?;
    let scenario = Scenario::on(snapshot, Vec::new()).ok()?;
    let mut world = World::new(&scenario, outlook.options);
    let pod = &world.pods[number];
    let mut explanation = Explanation {
        pod: format!("{namespace}/{name}"),
        queue: pod.queue.to_string(),
        message: "nothing blocks it, and it is about to be placed".to_owned(),
        waited_seconds: world.now.saturating_sub(pod.since) as f64 / 1000.0,
        ..Explanation::default()
    };
    world.find_place_in_line(number, &mut explanation);
    world.settle_now();
    let reason = world.pods[number].is_waiting().then(|| world.reason_finder()(number)).flatten();
    if let Some(reason) = reason {
        let (holders, remedies) = world.obstacles(number, &reason);
        explanation.holder_count = holders.len();
        explanation.holders =
            holders.iter().take(HOLDERS_SHOWN).map(|claim| world.holder(claim, outlook)).collect();
        (explanation.reason, explanation.message) =
            (Some(reason.cause.to_string()), reason.message);
        explanation.remedies = remedies;
    }
    let start = world.foresee(number..number + 1, outlook).pods.pop()?;
    Some(Explanation { starts_in_seconds: start.in_seconds, starts_on: start.node, ..explanation })
}

impl World<'_> {
    pub(crate) fn tree(&self) -> Tree {
        let start = &self.scenario.start;
        let queues: Vec<_> =
            start.catalog.queues.keys().filter_map(|name| self.queue_state(name)).collect();
        let nodes = start.nodes.iter().filter(|node| node.spec.is_some());
        let mut tree = Tree::new(&queues, Capacity::of(nodes.map(|node| &node.book)).amounts);
        for claim in self.claims() {
            let (seat, charge) = (tree.seat_of_claim(&claim.queue), claim.placement.charge());
            tree.charge(seat, &charge, claim.terms.preemption.non_preemptible, 1);
        }
        tree
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = &Allocation> {
        self.pods.iter().filter_map(|pod| pod.claim.as_deref())
    }

    /// Of each pod that waits, by its number. A gang's members have its priority.
    pub(crate) fn ranks(&self, tree: &Tree) -> BTreeMap<usize, Rank> {
        let mut of_gangs: HashMap<std::sync::Arc<BindingKey>, i32> = HashMap::default();
        for pod in self.pods.iter().filter(|pod| pod.outcome.is_none()) {
            let Some(key) = pod.lane.gang() else { continue };
            let own = self
                .scenario
                .bindings
                .get(&key)
                .and_then(|binding| binding.priority)
                .unwrap_or(pod.priority);
            of_gangs.entry(key).and_modify(|highest| *highest = own.max(*highest)).or_insert(own);
        }
        let waiting = self.pods.iter().enumerate().filter(|(_, pod)| pod.is_waiting());
        let rank = |(number, pod): (usize, &Pod)| {
            let cap = tree.max_priority(tree.seat_of_claim(&pod.queue)).unwrap_or(i32::MAX);
            let priority = pod.lane.gang().map_or(pod.priority, |key| of_gangs[&key]);
            (number, Rank::new(priority.min(cap), number as i64))
        };
        waiting.map(rank).collect()
    }

    fn find_place_in_line(&self, number: usize, explanation: &mut Explanation) {
        let mut tree = self.tree();
        let (ranks, queue) = (self.ranks(&tree), &self.pods[number].queue);
        let mut heads: BTreeMap<&str, (Rank, usize)> = BTreeMap::new();
        for (&other, &rank) in &ranks {
            let its_queue = &self.pods[other].queue;
            heads
                .entry(its_queue)
                .and_modify(|head| *head = (rank, other).min(*head))
                .or_insert((rank, other));
            explanation.waiting_in_queue += usize::from(its_queue == queue);
            explanation.position += usize::from(its_queue == queue && rank <= ranks[&number]);
        }
        let lines = heads.into_iter().filter_map(|(name, (rank, head))| {
            Some((tree.seat(name)?, std::iter::once((rank, self.charge_of(&[head]), name))))
        });
        let lines = lines.collect();
        if tree.seat(queue).is_some() {
            tree.interleave(lines, |name| {
                explanation.queues_ahead.extend((name != &**queue).then(|| name.to_owned()));
                name != &**queue
            });
        }
    }

    pub(crate) fn charge_of(&self, pods: &[usize]) -> Amounts {
        let cards = self.scenario.start.nodes.iter().filter_map(|node| node.book.cards.first());
        let (card_mib, mut total) =
            (cards.map(|card| card.memory_mib).max().unwrap_or(0), Amounts::default());
        pods.iter()
            .for_each(|pod| total.add_all(&self.pods[*pod].lane.shape.charge_on("", card_mib), 1));
        total
    }

    fn holder(&self, claim: &Allocation, outlook: Outlook) -> Holder {
        Holder {
            pod: self.name_of(claim.pod.number(), outlook),
            queue: claim.queue.to_string(),
            node: self.node_names[claim.placement.node.0 as usize].to_owned(),
            gpus: claim.placement.gpu_micros as f64 / MICROS_PER_GPU as f64,
            priority: claim.terms.priority,
            ends_in_seconds: claim.frees().map(|at| at.saturating_sub(self.now) as f64 / 1000.0),
        }
    }
}
