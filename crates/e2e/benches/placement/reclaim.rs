//! An allocator's core alone, choosing the victims of one large gang in a full cluster.

use std::sync::Arc;
use std::time::Instant;

use berth_model::amounts::MICROS_PER_GPU;
use berth_model::batch::{Batch, Group, Member};
use berth_model::cards::{CardRequest, ContainerRole};
use berth_model::changes::{Changes, NodeState, QueueState};
use berth_model::names;
use berth_model::node::{Capacity, NodeDraft, NodeId, NodeSpec};
use berth_model::pod::{Lane, PodUid};
use berth_model::queue::QueueSpec;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_scheduler::allocator::{Core, Effect, Event};

use crate::{Measurement, median};

const RUNS: usize = 5;
const GANG: usize = 64;
const CARDS: u32 = 8;
const BORROWERS: usize = 4;

fn group(queue: &str, cards: u32, pods: std::ops::Range<usize>) -> Group {
    let request = CardRequest {
        container: "main".into(),
        role: ContainerRole::Main,
        count: cards,
        share: Default::default(),
    };
    let resources =
        [(names::CPU, 4000 * i128::from(cards)), (names::PODS, 1)].into_iter().collect();
    let shape = Arc::new(Shape {
        resources: Arc::new(resources),
        cards: vec![request],
        ..Shape::default()
    });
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
        min_members: pods.len(),
        members: pods.map(member).collect(),
        ..Group::default()
    }
}

/// A cluster with one pod on each card. The pods differ in queue and in age.
fn full_cluster(nodes: usize) -> Core {
    let node = |number: usize| {
        let spec = NodeSpec { name: format!("n{number}"), ..NodeSpec::default() };
        let capacity = [(names::CPU, 64_000)].into_iter().collect();
        let draft = NodeDraft {
            spec,
            capacity,
            card_count: CARDS,
            card_mib: 81_920,
            devices: Default::default(),
        };
        let mut usage = NodeUsage::default();
        usage.set_inventory(&draft.inventory());
        NodeState { id: NodeId(number as i64), spec: Arc::new(draft.spec), usage }
    };
    let queue = |name: String, gpus: usize| {
        let guaranteed = [(names::GPU, gpus as i128 * MICROS_PER_GPU)].into_iter().collect();
        QueueState {
            name,
            spec: QueueSpec { guaranteed, ..QueueSpec::default() },
            used: Default::default(),
            is_over_budget: false,
            past_usage: None,
        }
    };
    let borrowers = (0..BORROWERS).map(|number| queue(format!("borrower-{number}"), 100));
    let queues = borrowers.chain([queue("owner".into(), GANG * CARDS as usize)]).collect();
    let nodes = (0..nodes).map(node).collect::<Vec<_>>();
    let mut core = Core::new(Default::default());
    let pods = nodes.len() * CARDS as usize;
    let capacity = Capacity::of(nodes.iter().map(|node| &node.usage));
    core.step(Event::Changed(Changes {
        capacity: Some(capacity),
        nodes,
        queues,
        ..Changes::default()
    }));
    for pod in 0..pods {
        core.step(Event::Changed(Changes {
            now: Timestamp::from_millis(1000 * (pod as u64 * 7919 % 10_007)),
            ..Changes::default()
        }));
        let groups =
            vec![group(&format!("borrower-{}", pod * 31 % 17 % BORROWERS), 1, pod..pod + 1)];
        core.step(Event::Offered(Batch { groups, ..Batch::default() }));
        core.step(Event::Committed(vec![true]));
    }
    core.step(Event::Changed(Changes {
        now: Timestamp::from_millis(20_000_000),
        ..Changes::default()
    }));
    core
}

fn milliseconds(nodes: usize) -> f64 {
    let run = |_| {
        let mut core = full_cluster(nodes);
        let first = nodes * CARDS as usize;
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

pub fn measure() -> Vec<Measurement> {
    let small = milliseconds(500);
    let large = milliseconds(5000);
    vec![
        Measurement {
            what: "Reclaim for a 64-node gang, on 500 full nodes",
            measured: format!("{small:.1} ms"),
            target: "under 50 ms",
            is_met: small < 50.0,
        },
        Measurement {
            what: "The same on 5,000 nodes",
            measured: format!("{large:.1} ms, {:.1}x", large / small),
            target: "at most 15x",
            is_met: large <= 15.0 * small,
        },
    ]
}
