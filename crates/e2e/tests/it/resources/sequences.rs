//! Seeded sequences of operations on a real ledger. `PROPTEST_CASES` runs more.

use std::collections::BTreeMap;

use berth_model::quantity::Quantity;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::eventually;
use crate::support::objects::*;

const NODES: [&str; 2] = ["a", "b"];

#[derive(Clone, Debug)]
enum Step {
    Allocate(&'static str, u32, Value),
    RollBack(Index),
    Resize(Index, Value),
    Undo(Index),
    Release(Index),
    SetCapacity(&'static str, Value),
}

fn any_pod() -> impl Strategy<Value = Value> {
    let cpu = select(vec!["700m", "1", "1500m", "2"]);
    let cards = select(vec![
        "",
        "",
        "gpu: 1",
        "milli: 300",
        "milli: 600",
        "mib: 5000",
        "gpu: 2, milli: 400",
    ]);
    (cpu, 1..4_u32, cards, any::<bool>()).prop_map(|(cpu, gib, cards, is_pinned)| {
        let pod = pod("p", &format!("cpu: '{cpu}', memory: {gib}Gi, {cards}")).never_preempting();
        if is_pinned { pod.pinned() } else { pod }
    })
}

fn any_step() -> impl Strategy<Value = Step> {
    let node = || select(NODES.to_vec());
    let index = any::<Index>;
    let amounts = |all: &[&'static str]| select(all.to_vec()).prop_map(resources);
    let sizes = amounts(&[
        "cpu: '+500m'",
        "cpu: '-400m'",
        "cpu: '3'",
        "memory: '+2Gi'",
        "milli: '200'",
        "milli: '+300'",
    ]);
    let capacities = amounts(&[
        "cpu: '+2'",
        "cpu: '-3'",
        "memory: '-4Gi'",
        "memory: 20Gi",
        "gpu: '+1'",
        "gpu: '-1'",
    ]);
    prop_oneof![
        4 => (node(), 1..3_u32, any_pod()).prop_map(|(node, count, pod)| Step::Allocate(node, count, pod)),
        1 => index().prop_map(Step::RollBack),
        4 => (index(), sizes).prop_map(|(pod, change)| Step::Resize(pod, change)),
        1 => index().prop_map(Step::Undo),
        1 => index().prop_map(Step::Release),
        2 => (node(), capacities).prop_map(|(node, change)| Step::SetCapacity(node, change)),
    ]
}

fn millis(amount: &Value) -> i128 {
    amount.as_str().map_or(0, |text| text.parse::<Quantity>().unwrap().millis())
}

/// Adds the allocations up from the pods as a user sees them.
fn assert_usage_is_the_sum_of_the_allocations(cluster: &Cluster) {
    let pods = cluster.pods();
    for node in NODES {
        let info = cluster.node_info(node);
        let mut here = pods.running();
        here.retain(|name| pods.node(name) == Some(node));
        for resource in ["cpu", "memory"] {
            let allocated = here.iter().map(|name| {
                millis(&pods.get(name)["spec"]["containers"][0]["resources"]["limits"][resource])
            });
            assert_eq!(millis(&info["usage"][resource]), allocated.sum(), "{resource} of {info}");
            assert!(
                millis(&info["usage"][resource]) <= millis(&info["capacity"][resource]),
                "{info}"
            );
        }
        let mut cores = BTreeMap::<String, u64>::new();
        let mut cards = BTreeMap::<String, u64>::new();
        for name in here {
            for (core, milli) in pods.cores(name).as_object().unwrap() {
                *cores.entry(core.clone()).or_default() += milli.as_u64().unwrap();
            }
            for card in pods.devices(name) {
                *cards.entry(card["id"].to_string()).or_default() +=
                    card["milli"].as_u64().unwrap();
            }
        }
        assert_eq!((&info["pinned"], &info["differences"]), (&json!(cores), &json!([])));
        assert!(
            cores.values().chain(cards.values()).all(|milli| *milli <= 1000),
            "{cores:?} {cards:?}"
        );
    }
}

fn assert_capacity_is_what_places(cluster: &Cluster, probe: &Value) {
    let capacity = cluster.capacity(probe);
    let total = capacity["total"].as_u64().unwrap() as usize;
    let copies =
        pods("copy", total + 1, |name| probe.clone().with(json!({"metadata": {"name": name}})));
    cluster.apply(&copies);
    // A wait reason may be left from an earlier refusal, so it does not prove a copy was tried.
    eventually("as many copies are placed as were counted", || {
        (cluster.pods().running_of("copy") >= total).then_some(())
    });
    let pods = cluster.settled();
    let mut placed = BTreeMap::<String, u64>::new();
    for name in pods.running().into_iter().filter(|name| name.starts_with("copy")) {
        *placed.entry(pods.node(name).unwrap().to_owned()).or_default() += 1;
    }
    assert_eq!(json!(placed), capacity["nodes"], "{probe}");
    cluster.run_as(&cluster.admin(), "delete -f -", &copies).ok();
}

/// Returns whether the step succeeded.
fn run_step(cluster: &Cluster, step: &Step) -> bool {
    let pods = cluster.pods();
    let request_id = uuid::Uuid::now_v7().to_string();
    let running = pods.running();
    let pick = |index: &Index| if running.is_empty() { "none-0" } else { *index.get(&running) };
    let job_of = |index| pick(index).rsplit_once('-').unwrap().0;
    let (operation, request) = match step {
        Step::Allocate(node, count, pod) => (
            "allocate",
            json!({"name": format!("j{request_id}"), "node": node, "count": count, "pod": pod}),
        ),
        Step::RollBack(pod) => ("roll-back-allocation", json!({"name": job_of(pod)})),
        Step::Resize(pod, change) => {
            ("resize", json!({"name": pick(pod), "resources": change, "call": request_id}))
        }
        Step::Undo(pod) => ("roll-back-resize", json!({"name": pick(pod)})),
        Step::Release(pod) => {
            return cluster.run(&format!("delete job {}", job_of(pod))).code == Some(0);
        }
        Step::SetCapacity(node, change) => {
            ("set-capacity", json!({"node": node, "resources": change, "call": request_id}))
        }
    };
    let node_infos = || NODES.map(|node| cluster.node_info(node));
    let before = node_infos();
    let status = cluster.try_operation(operation, request.clone()).status;
    let after = node_infos();
    assert!(
        status == 200 || ([404, 422].contains(&status) && before == after),
        "{step:?}: {status}"
    );
    assert_eq!(
        (cluster.try_operation(operation, request).status, node_infos()),
        (status, after),
        "a repeat of {step:?}"
    );
    status == 200
}

#[test]
fn usage_is_the_sum_of_the_allocations_and_capacity_is_what_then_places() {
    let cases = std::env::var("PROPTEST_CASES").map_or(3, |cases| cases.parse().unwrap());
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    };
    let outcome = TestRunner::new(config).run(&vec((any_step(), any_pod()), 20), |steps| {
        let cluster = Cluster::start_with(2, &[super::UNTHROTTLED, ("BERTH_HOLD_PERCENT", "0")]);
        cluster.apply(&[
            node("a", "cpu: 8, memory: 16Gi, gpu: 3").card_mib(16_000),
            node("b", "cpu: 6, memory: 24Gi, gpu: 2").card_mib(12_000),
        ]);
        let mut succeeded = 0;
        for (step, probe) in &steps {
            succeeded += usize::from(run_step(&cluster, step));
            assert_usage_is_the_sum_of_the_allocations(&cluster);
            assert_capacity_is_what_places(&cluster, probe);
        }
        prop_assert!(succeeded > 0);
        cluster.assert_audit_is_clean();
        Ok(())
    });
    outcome.unwrap();
}
