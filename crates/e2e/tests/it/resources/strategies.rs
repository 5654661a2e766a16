//! Where a group's replicas go.

use std::collections::BTreeMap;

use berth_model::copies::{Fit, UNBOUNDED};
use berth_model::strategy::StrategyKind::{self, Auto, Drained, Each, Fill, Global};
use berth_model::strategy::{NodeReplicas, Shortfall};
use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{Pods, simulate, try_simulate};

fn node_replicas(copies: u64, count: u64, usage: f64, rate: f64) -> NodeReplicas {
    NodeReplicas { fit: Fit { copies, usage, rate, weight: 1.0 }, count }
}

fn deploy(
    nodes: [NodeReplicas; 3],
    kind: StrategyKind,
    count: u64,
    limit: u64,
) -> Result<[u64; 3], Shortfall> {
    let mut added = [0; 3];
    for (at, more) in kind.deploy(&nodes, count, limit)? {
        added[at] += more;
    }
    Ok(added)
}

#[test]
fn each_strategy_shares_replicas_out_by_its_rule() {
    let nodes = [
        node_replicas(5, 2, 0.5, 0.1),
        node_replicas(3, 0, 0.2, 0.3),
        node_replicas(1, 0, 0.1, 0.05),
    ];
    let short = |found, needed| Err(Shortfall::TooFewFit { found, needed });
    let cases = [
        (Auto, 4, 0, Ok([1, 2, 1])),
        (Auto, 4, 2, short(3, 4)),
        (Global, 4, 0, Ok([2, 1, 1])),
        (Drained, 3, 0, Ok([0, 2, 1])),
        (Each, 3, 2, Ok([3, 3, 0])),
        (Each, 3, 0, short(2, 3)),
        (Each, 6, 0, Err(Shortfall::NoNodeFits)),
        (Fill, 2, 2, Ok([0, 2, 0])),
        (Fill, 2, 1, Err(Shortfall::AlreadyFilled)),
        (Fill, 2, 0, short(2, 3)),
    ];
    for (kind, count, limit, expected) in cases {
        assert_eq!(deploy(nodes, kind, count, limit), expected, "{kind} {count}, limit {limit}");
    }
    let tied = [
        node_replicas(9, 0, 0.9, 0.1),
        node_replicas(2, 0, 0.1, 0.1),
        node_replicas(2, 0, 0.1, 0.1),
    ];
    assert_eq!(deploy(tied, Drained, 3, 0), Ok([0, 2, 1]));
    assert_eq!(deploy([node_replicas(UNBOUNDED, 1, 0.0, 0.0); 3], Fill, 2, 0), Ok([1, 1, 1]));
}

fn nodes() -> Vec<Value> {
    vec![node("a", "gpu: 8"), node("b", "gpu: 4"), node("c", "gpu: 2")]
}

fn replicas(strategy: &str, count: u32) -> Value {
    job("web", &format!("parallelism: {count}, completions: {count}"), pod("t", "gpu: 1"))
        .annotate("berth.dev/strategy", strategy)
}

fn spread(pods: &Pods) -> Value {
    let mut counts = BTreeMap::<&str, u32>::new();
    for name in pods.running() {
        *counts.entry(pods.node(name).unwrap()).or_default() += 1;
    }
    json!(counts)
}

#[test]
fn a_job_or_a_binding_chooses_its_strategy() {
    let placed = |objects: Vec<Value>| simulate(&[nodes(), objects].concat());
    let two_on_two = |job: Value| {
        job.annotate("berth.dev/strategy-per-node", "2").annotate("berth.dev/strategy-nodes", "2")
    };
    let cases = [
        (replicas("AUTO", 6), json!({"a": 2, "b": 2, "c": 2})),
        (replicas("GLOBAL", 7), json!({"a": 4, "b": 2, "c": 1})),
        (replicas("DRAINED", 5), json!({"b": 3, "c": 2})),
        (replicas("EACH", 3), json!({"a": 1, "b": 1, "c": 1})),
        (two_on_two(replicas("EACH", 4)), json!({"a": 2, "b": 2})),
        (two_on_two(replicas("FILL", 4)), json!({"a": 2, "b": 2})),
    ];
    for (job, expected) in cases {
        for job in [job.clone().in_queue("default"), job] {
            assert_eq!(spread(&placed(vec![job.clone()])), expected, "{job}");
        }
    }
    let capped =
        placed(gang("g", 4, "strategy: {type: AUTO, perNode: 1}", |name| pod(name, "gpu: 1")));
    capped.assert_waits("g-0", &["strategy AUTO", "at most 1 pod", "3 of 4"]);
}

#[test]
fn a_wrong_strategy_is_refused_by_its_field() {
    let refused =
        |object: Value, words: &[&str]| try_simulate(lines(&[object]), &[]).refused(words);
    refused(replicas("EVENLY", 2), &["berth.dev/strategy", "DRAINED"]);
    refused(
        replicas("GLOBAL", 2).annotate("berth.dev/strategy-nodes", "2"),
        &["strategy-nodes", "GLOBAL"],
    );
    refused(binding("b", "strategy: {type: EACH, perNode: 0}"), &["spec.strategy.perNode"]);
}

#[test]
fn replicas_that_are_added_later_count_those_that_run() {
    let cluster = Cluster::start();
    let running = |count| cluster.until("the replicas run", |pods| pods.running().len() == count);
    cluster.apply(&[nodes(), vec![replicas("AUTO", 6).spec("parallelism: 2")]].concat());
    assert_eq!(spread(&running(2)), json!({"a": 1, "b": 1}));
    cluster.apply(&[replicas("AUTO", 6)]);
    assert_eq!(spread(&running(6)), json!({"a": 2, "b": 2, "c": 2}));
    cluster.assert_audit_is_clean();
}
