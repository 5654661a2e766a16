//! Moving running pods to make room.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, simulate_until};

/// Each node ends up with one lasting pod, and with its other card free.
fn scattered(make: impl Fn(&str) -> Value) -> Vec<Value> {
    let filler = |name| pod(name, "gpu: 1").lasting("1m");
    let nodes = pods("n", 2, |name| node(name, "gpu: 2").label("kubernetes.io/hostname", name));
    [nodes, vec![make("a"), filler("x"), make("b").at("1s"), filler("y").at("1s")]].concat()
}

fn with_large(objects: Vec<Value>, until: &str) -> Pods {
    simulate_until(until, &[objects, vec![pod("large", "gpu: 2").at("2m")]].concat())
}

fn moves(pods: &Pods) -> u32 {
    let counts =
        pods.0.iter().filter_map(|pod| pod["metadata"]["annotations"]["berth.dev/moves"].as_str());
    counts.map(|count| count.parse::<u32>().unwrap()).sum()
}

#[test]
fn one_pod_is_moved_to_another_node_whatever_its_priority_and_it_counts_as_no_eviction() {
    let pods =
        with_large(scattered(|name| pod(name, "gpu: 1").movable().priority(9).grace(30)), "1h");
    assert_eq!(pods.running(), ["a", "b", "large"]);
    assert_eq!((moves(&pods), pods.evicted().len()), (1, 0));
    assert_eq!((pods.placed_at("large"), pods.node("a")), (Some("150"), pods.node("b")));

    let fixed = with_large(scattered(|name| pod(name, "gpu: 1")), "1h");
    assert_eq!(fixed.running(), ["a", "b"]);
}

#[test]
fn shares_are_moved_between_the_cards_of_one_node() {
    let share = |name| pod(name, "milli: 400").movable();
    let objects = [
        node("n", "gpu: 2"),
        share("a"),
        pod("x", "milli: 600").lasting("1m"),
        share("b").at("1s"),
        pod("whole", "gpu: 1").at("2m"),
    ];
    let pods = simulate_until("1h", &objects);
    assert_eq!((pods.running(), moves(&pods)), (vec!["a", "b", "whole"], 1));
}

#[test]
fn nobody_takes_a_moved_pods_next_place() {
    let rival = pod("rival", "gpu: 1").priority(5).never_preempting().at("130s");
    let objects = [scattered(|name| pod(name, "gpu: 1").movable().grace(30)), vec![rival]].concat();
    assert_eq!(with_large(objects, "1h").running(), ["a", "b", "large"]);
}

#[test]
fn a_pod_with_no_other_place_is_not_moved() {
    let tied = |name: &str| {
        let node = if name == "a" { "n-0" } else { "n-1" };
        pod(name, "gpu: 1")
            .movable()
            .spec(&format!("nodeSelector: {{kubernetes.io/hostname: {node}}}"))
    };
    let pods = with_large(scattered(tied), "1h");
    assert_eq!((pods.running(), moves(&pods)), (vec!["a", "b"], 0));
}

#[test]
fn moves_keep_to_minimum_run_times() {
    let movable = scattered(|name| pod(name, "gpu: 1").movable());
    let protected = [movable, vec![queue("default", "").spec("minRunTime: 10m")]].concat();
    assert_eq!(with_large(protected, "1h").placed_at("large"), Some("600"));
}

#[test]
fn moves_are_bounded_in_rate() {
    let nodes = pods("n", 260, |name| node(name, "gpu: 2"));
    let pairs = (0..260).flat_map(|at| {
        [
            pod(&format!("m-{at}"), "gpu: 1").movable().at(&format!("{at}s")),
            pod(&format!("x-{at}"), "gpu: 1").lasting("5m").at(&format!("{at}s")),
        ]
    });
    let large = pods("large", 130, |name| pod(name, "gpu: 2").at("10m"));
    let objects = [nodes, pairs.collect(), large].concat();
    assert_eq!(moves(&simulate_until("69m", &objects)), 120);
    assert_eq!(simulate_until("71m", &objects).running().len(), 260 + 130);
}
