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
fn gpu_work_is_not_moved_for_a_pod_that_asks_for_no_gpu() {
    let moves_for = |limits: &str, large: &str| {
        let small = |name| pod(name, limits).movable();
        let filler = |name| pod(name, "gpu: 1, cpu: 2").lasting("1m");
        let work = vec![
            small("a"),
            filler("x"),
            small("b").at("1s"),
            filler("y").at("1s"),
            pod("large", large).at("2m"),
        ];
        let nodes = vec![node("n-0", "gpu: 2, cpu: 4"), node("n-1", "gpu: 2, cpu: 4")];
        moves(&simulate_until("1h", &[nodes, work].concat()))
    };
    assert_eq!(moves_for("gpu: 1, cpu: 2", "cpu: 4"), 0);
    assert_eq!(moves_for("gpu: 1, cpu: 2", "gpu: 1, cpu: 4"), 1);
    assert_eq!(moves_for("cpu: 2", "cpu: 4"), 1);
}

#[test]
fn movable_pods_are_kept_together_and_apart_from_the_rest() {
    let is_placed_beside = |next: Value, neighbour: &str| {
        let filler = |name| pod(name, "gpu: 6").lasting("1m");
        let work = vec![
            pod("a", "gpu: 2").movable(),
            filler("x"),
            pod("b", "gpu: 2").at("1s"),
            filler("y").at("1s"),
            next.at("2m"),
        ];
        let pods =
            simulate_until("1h", &[pods("n", 2, |name| node(name, "gpu: 8")), work].concat());
        pods.node("a") != pods.node("b") && pods.node("next") == pods.node(neighbour)
    };
    assert!(is_placed_beside(pod("next", "gpu: 1").movable(), "a"));
    assert!(is_placed_beside(pod("next", "gpu: 1"), "b"));
}

#[test]
fn a_pod_is_not_moved_if_its_queue_has_no_room_to_start_it_again() {
    let moves_under = |limit: &str| {
        let movable = scattered(|name| pod(name, "gpu: 1").in_queue("team").movable());
        let prebound = pod("prebound", "cpu: 2").in_queue("team").on("cores").at("90s");
        let team = vec![node("cores", "cpu: 2"), queue("team", limit), prebound];
        moves(&with_large([movable, team].concat(), "1h"))
    };
    assert_eq!(moves_under("cpu: 2"), 1);
    assert_eq!(moves_under("cpu: 1"), 0);
}

#[test]
fn a_pod_that_is_slow_to_stop_is_not_moved_while_room_is_reserved() {
    let moves_with = |grace| {
        let spec = "queue: default, start: 5h, duration: 1h, resources: {nvidia.com/gpu: 1}";
        let movable = scattered(|name| pod(name, "gpu: 1").movable().grace(grace));
        moves(&with_large([movable, vec![reservation("course", spec)]].concat(), "2h"))
    };
    assert_eq!(moves_with(30), 1);
    assert_eq!(moves_with(3600), 0);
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
            pod(&format!("x-{at}"), "gpu: 1").movable().lasting("5m").at(&format!("{at}s")),
        ]
    });
    let large = pods("large", 130, |name| pod(name, "gpu: 2").at("10m"));
    let objects = [nodes, pairs.collect(), large].concat();
    assert_eq!(moves(&simulate_until("69m", &objects)), 120);
    assert_eq!(simulate_until("71m", &objects).running().len(), 260 + 130);
}
