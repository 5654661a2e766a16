//! Durations that are estimated, for pods that state none.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{simulate, simulate_until, try_simulate};

/// Pods of the queue `quick` take a minute, and those of `slow` ten hours. All have ended by 11h.
fn history() -> Vec<Value> {
    let past = |queue: &'static str, time: &'static str, limits: &'static str| {
        pods(&format!("past-{queue}"), 4, move |name| {
            pod(name, limits).in_queue(queue).running_for(time)
        })
    };
    let queues = ["quick", "slow", "large"].map(|name| queue(name, "").spec("reserveAfter: 10s"));
    [queues.to_vec(), past("quick", "1m", "gpu: 1"), past("slow", "10h", "gpu: 1")].concat()
}

fn work(name: &str, queue: &str, at: &str, time: &str) -> Value {
    pod(name, "gpu: 1").in_queue(queue).at(at).running_for(time)
}

fn large(at: &str) -> Value {
    pod("large", "gpu: 4").in_queue("large").never_preempting().at(at).lasting("1m")
}

#[test]
fn room_is_held_where_like_pods_have_ended_soonest() {
    for (quick_node, slow_node) in [("a", "b"), ("b", "a")] {
        let on = |node: &str| format!("nodeSelector: {{host: {node}}}");
        let now = vec![
            node("a", "gpu: 4").label("host", "a"),
            node("b", "gpu: 4").label("host", "b"),
            work("x", "quick", "11h", "10h").spec(&on(quick_node)),
            work("y", "slow", "11h", "10h").spec(&on(slow_node)),
            large("11h1s"),
        ];
        simulate_until("11h20s", &[history(), now].concat())
            .assert_waits("large", &[&format!("held for it on node {quick_node}")]);
    }
}

#[test]
fn a_pod_that_will_likely_end_in_time_is_backfilled_and_an_estimate_ends_nothing() {
    let now = vec![
        node("n", "gpu: 4"),
        pod("first", "gpu: 1").at("11h").lasting("1h"),
        large("11h1s"),
        work("likely-long", "slow", "11h1m", "1m"),
        work("likely-short", "quick", "11h1m", "3h"),
    ];
    let pods = simulate(&[history(), now].concat());
    assert_eq!(pods.placed_at("likely-short"), Some("39660"));
    assert_eq!((pods.evicted().len(), pods.placed_at("large")), (0, Some("50460")));
    assert_ne!(pods.placed_at("likely-long"), Some("39660"));
}

#[test]
fn start_estimates_are_right_where_like_pods_take_alike() {
    let line =
        (0..40).map(|at| work(&format!("p-{at}"), "default", &format!("{}m", 8 * at), "10m"));
    let objects = lines(&[vec![node("n", "gpu: 1")], line.collect()].concat());
    let errors = try_simulate(objects, &["--check-estimates", "1"]).json();
    // No estimate is made before three pods have ended.
    assert_eq!((&errors["sampled"], &errors["estimated"]), (&39.into(), &36.into()));
    assert_eq!(errors["p90Error"], 0.0);
}

#[test]
fn a_stated_duration_stands_until_like_pods_have_belied_it() {
    let held_on = |past_pods_state: &str| {
        let host = |name: &str| node(name, "gpu: 4").label("host", name);
        let past =
            pods("past", 3, |name| work(name, "default", "0s", "1m").lasting(past_pods_state));
        let now = vec![
            host("a"),
            host("b"),
            queue("large", "").spec("reserveAfter: 10s"),
            work("x", "default", "1h", "24h").lasting("24h").spec("nodeSelector: {host: a}"),
            work("y", "default", "1h", "2h").lasting("2h").spec("nodeSelector: {host: b}"),
            large("1h1s"),
        ];
        simulate_until("1h20s", &[past, now].concat())
    };
    held_on("24h").assert_waits("large", &["held for it on node a"]);
    held_on("1m").assert_waits("large", &["held for it on node b"]);
}
