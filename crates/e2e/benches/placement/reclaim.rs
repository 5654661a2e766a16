//! An allocator's core alone, choosing the victims of one large gang in a full cluster.

use std::sync::Arc;
use std::time::Instant;

use berth_allocator::{Core, Effect, Event};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::batch::{Batch, Group, Member};
use berth_model::cards::{CardRequest, ContainerRole};
use berth_model::changes::{Changes, NodeState, QueueState};
use berth_model::node::{Capacity, NodeDraft, NodeId, NodeSpec};
use berth_model::pod::{Lane, PodUid};
use berth_model::queue::QueueSpec;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use berth_model::names;

use crate::{Finding, median};

const RUNS: usize = 5;
const GANG: usize = 64;
const CARDS: u32 = 8;
const BORROWERS: usize = 4;

fn group(queue: &str, cards: u32, pods: std::ops::Range<usize>) -> Group {
    let ask = CardRequest {
        container: "main".into(),
        role: ContainerRole::Main,
        count: cards,
        share: Default::default(),
    };
    let resources =
        [(names::CPU, 4000 * i128::from(cards)), (names::PODS, 1)].into_iter().collect();
    let shape =
        Arc::new(Shape { resources: Arc::new(resources), cards: vec![ask], ..Shape::default() });
    let lane = Lane::new("default", queue, None, shape.clone()).id;
    let member = |pod| Member {
        uid: PodUid::numbered(pod),
        lane,
        shape: shape.clone(),
        duration: None,
        evictions: 0,
        first_try: true,
    };
    Group {
        queue: queue.into(),
        need: pods.len(),
        members: pods.map(member).collect(),
        ..Group::default()
    }
}

/// Every card has a pod of its own, of one of several queues and of an age of its own.
fn full_cluster(nodes: usize) -> Core {
    let node = |number: usize| {
        let spec = NodeSpec { name: format!("n{number}"), ..NodeSpec::default() };
        let capacity = [(names::CPU, 64_000)].into_iter().collect();
        let (draft, mut book) = (
            NodeDraft { spec, capacity, card_count: CARDS, card_mib: 81_920 },
            NodeUsage::default(),
        );
        book.restate(&draft.inventory());
        NodeState { id: NodeId(number as i64), spec: Arc::new(draft.spec), book }
    };
    let queue = |name: String, gpus: usize| {
        let guaranteed = [(names::GPU, gpus as i128 * MICROS_PER_GPU)].into_iter().collect();
        QueueState {
            name,
            spec: QueueSpec { guaranteed, ..QueueSpec::default() },
            used: Default::default(),
            is_over_budget: false,
        }
    };
    let borrowers = (0..BORROWERS).map(|number| queue(format!("borrower-{number}"), 100));
    let queues = borrowers.chain([queue("owner".into(), GANG * CARDS as usize)]).collect();
    let (nodes, mut core) =
        ((0..nodes).map(node).collect::<Vec<_>>(), Core::new(Default::default()));
    let (pods, capacity) =
        (nodes.len() * CARDS as usize, Capacity::of(nodes.iter().map(|node| &node.book)));
    core.step(Event::Changed(Changes {
        capacity: Some(capacity),
        nodes,
        queues,
        ..Changes::default()
    }));
    for pod in 0..pods {
        core.step(Event::Changed(Changes {
            now: 1000 * (pod as u64 * 7919 % 10_007),
            ..Changes::default()
        }));
        let groups =
            vec![group(&format!("borrower-{}", pod * 31 % 17 % BORROWERS), 1, pod..pod + 1)];
        core.step(Event::Offered(Batch { groups, ..Batch::default() }));
        core.step(Event::Committed(vec![true]));
    }
    core.step(Event::Changed(Changes { now: 20_000_000, ..Changes::default() }));
    core
}

fn milliseconds(nodes: usize) -> f64 {
    let run = |_| {
        let (mut core, first) = (full_cluster(nodes), nodes * CARDS as usize);
        let batch =
            Batch { groups: vec![group("owner", CARDS, first..first + GANG)], ..Batch::default() };
        let started = Instant::now();
        let effects = core.step(Event::Offered(batch));
        let took = started.elapsed();
        let [Effect::Commit(plan)] = &effects[..] else { panic!("the gang reclaimed nothing") };
        assert_eq!(plan.groups[0].evictions.len(), GANG * CARDS as usize);
        took.as_secs_f64() * 1000.0
    };
    median((0..RUNS).map(run).collect())
}

pub fn measure() -> Vec<Finding> {
    let (small, large) = (milliseconds(500), milliseconds(5000));
    vec![
        Finding {
            what: "Reclaim for a 64-node gang, on 500 full nodes",
            measured: format!("{small:.1} ms"),
            target: "under 50 ms",
            is_met: small < 50.0,
        },
        Finding {
            what: "The same on 5,000 nodes",
            measured: format!("{large:.1} ms, {:.1}x", large / small),
            target: "at most 15x",
            is_met: large <= 15.0 * small,
        },
    ]
}
