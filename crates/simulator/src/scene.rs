//! What is drawn of a simulation: the cluster at its fullest, and its course over time. And each
//! queue's line.

use std::collections::BTreeMap;

use berth_fairness::Tree;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::changes::NodeState;
use berth_model::cluster_view::{CardShares, QueueSummary, Sample};
use berth_model::node::Capacity;
use berth_model::records::QueueRecord;
use berth_model::snapshot::Snapshot;
use berth_model::time::Timestamp;
use berth_model::names;

use crate::{Outlook, Scenario, World};

const SAMPLES: u64 = 240;

pub struct Scene {
    pub nodes: Vec<NodeState>,
    pub shares: CardShares,
    pub queues: Vec<QueueSummary>,
    pub samples: Vec<Sample>,
}

pub struct InLine {
    pub namespace: String,
    pub name: String,
    pub gpus: f64,
    pub priority: i32,
    pub waited_seconds: f64,
    /// If nothing else arrives and every duration is kept.
    pub starts_in_seconds: Option<f64>,
    pub message: Option<String>,
}

fn cards(micros: i128) -> f64 {
    micros as f64 / MICROS_PER_GPU as f64
}

/// The first `length` pods that wait in each queue, in order.
pub fn lines(snapshot: Snapshot, length: usize, outlook: Outlook) -> BTreeMap<String, Vec<InLine>> {
    let Ok(scenario) = Scenario::on(snapshot, Vec::new()) else { return BTreeMap::new() };
    let mut world = World::new(&scenario, outlook.options);
    let mut ranked: Vec<_> =
        world.ranks(&world.tree()).into_iter().map(|(number, rank)| (rank, number)).collect();
    ranked.sort_unstable();
    let mut lines = BTreeMap::<String, Vec<(usize, InLine)>>::new();
    for (_, number) in ranked {
        let pod = &world.pods[number];
        let line = lines.entry(pod.queue.to_string()).or_default();
        line.extend((line.len() < length).then(|| {
            let own = InLine {
                namespace: pod.lane.namespace.clone(),
                name: pod.name.clone(),
                gpus: cards(world.charge_of(&[number]).get(names::GPU)),
                priority: pod.priority,
                waited_seconds: world.now.saturating_sub(pod.since) as f64 / 1000.0,
                starts_in_seconds: None,
                message: None,
            };
            (number, own)
        }));
    }
    let shown = || lines.values().flatten().map(|(number, _)| *number);
    let pods = shown().min().unwrap_or(0)..shown().max().map_or(0, |last| last + 1);
    world.settle_now();
    let starts = world.foresee(pods.clone(), Outlook { may_see: &|_| true, ..outlook }).pods;
    let complete = |(number, own): (usize, InLine)| {
        let start = &starts[number - pods.start];
        InLine { starts_in_seconds: start.in_seconds, message: start.message.clone(), ..own }
    };
    lines
        .into_iter()
        .map(|(queue, line)| (queue, line.into_iter().map(complete).collect()))
        .collect()
}

impl World<'_> {
    /// Each with its pod, from when, and until when if it has ended.
    fn waits(&self) -> Vec<(usize, Millis, Option<Millis>)> {
        let mut since: Vec<Option<Millis>> =
            self.pods.iter().map(|pod| Some(pod.submitted)).collect();
        let mut waits = Vec::new();
        for (claim, end) in self.runs() {
            let number = claim.pod.number();
            waits.extend(
                std::mem::replace(&mut since[number], end)
                    .map(|from| (number, from, Some(claim.started))),
            );
        }
        let open = self.pods.iter().enumerate().filter(|(_, pod)| pod.is_waiting());
        waits.extend(open.filter_map(|(number, _)| Some((number, since[number]?, None))));
        waits.retain(|(_, from, until)| *until != Some(*from));
        waits
    }

    pub fn scene(&self) -> Scene {
        let (start, waits) = (&self.scenario.start, self.waits());
        let covers = |time: Millis, from: Millis, until: Option<Millis>| {
            from <= time && until.is_none_or(|until| time < until)
        };
        let (peak, ..) = self.allocation_since(start.now);
        let nodes = self.nodes_at(peak);
        let capacity = Capacity::of(nodes.iter().map(|node| &node.book)).amounts;
        let gpus = cards(capacity.get(names::GPU));

        let states: Vec<_> =
            start.catalog.queues.keys().filter_map(|name| self.queue_state(name)).collect();
        let (mut tree, mut shares) = (Tree::new(&states, capacity), CardShares::default());
        for (claim, _) in self.runs().filter(|(claim, end)| covers(peak, claim.started, *end)) {
            tree.charge(tree.seat_of_claim(&claim.queue), &claim.placement.charge(), false, 1);
            shares.add(&claim.queue, &claim.placement);
        }
        let mut waiting = BTreeMap::<&str, Vec<usize>>::new();
        waits
            .iter()
            .filter(|own| covers(peak, own.1, own.2))
            .for_each(|own| waiting.entry(&self.pods[own.0].queue).or_default().push(own.0));
        let asked: Vec<_> = waiting
            .iter()
            .filter_map(|(queue, pods)| Some((tree.seat(queue)?, self.charge_of(pods))))
            .collect();
        let standing = |(name, own): (String, berth_fairness::QueueShare)| {
            let (spec, pending) = (
                start.catalog.queues.get(&name)?,
                (own.demand.get(names::PODS) - own.used.get(names::PODS)) as i64,
            );
            let record = QueueRecord {
                mode: spec.mode,
                guarantee: own.guarantee,
                share: own.share,
                used: own.used,
                demand: own.demand,
                pending,
                ..QueueRecord::default()
            };
            Some(QueueSummary::new(&name, spec, &record))
        };
        let queues = tree.shares(&asked).into_iter().filter_map(standing).collect();

        let sample = |step: u64| {
            let time = start.now + self.elapsed() * step / SAMPLES;
            let running = self.runs().filter(|(claim, end)| covers(time, claim.started, *end));
            let began = || waits.iter().filter(|own| covers(time, own.1, own.2)).map(|own| own.1);
            Sample {
                at: (time - start.now) as f64 / 1000.0,
                gpus,
                allocated: cards(running.map(|(claim, _)| claim.placement.gpu_micros).sum()),
                waiting: began().count() as f64,
                longest_wait: began().min().map_or(0.0, |first| (time - first) as f64 / 1000.0),
            }
        };
        Scene {
            nodes,
            shares,
            queues,
            samples: (0..=SAMPLES.min(self.elapsed() * SAMPLES)).map(sample).collect(),
        }
    }
}
