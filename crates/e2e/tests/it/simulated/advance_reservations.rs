//! The kind Reservation.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{simulate, simulate_until, try_simulate};

fn booked(count: u32) -> Vec<Value> {
    let spec = format!(
        "queue: vision, start: 1h, duration: 2h, count: {count}, resources: {{nvidia.com/gpu: 4}}"
    );
    [
        pods("n", 2, |name| node(name, "gpu: 4")),
        vec![
            queue("vision", ""),
            guaranteed_queue("other", "gpu: 8", ""),
            reservation("deadline", &spec),
        ],
    ]
    .concat()
}

fn owner(name: &str, limits: &str) -> Value {
    pod(name, limits).in_queue("vision").in_reservation("deadline")
}

fn borrowers() -> Vec<Value> {
    pods("b", 8, |name| pod(name, "gpu: 1").in_queue("other").priority(9).grace(120))
}

#[test]
fn the_room_is_lent_and_is_clear_on_time_even_of_guaranteed_pods() {
    let members = gang("g", 2, "queue: vision", |name| owner(name, "gpu: 4").lasting("90m"));
    let objects = [booked(2), borrowers(), members].concat();
    let before = simulate_until("30m", &objects);
    assert_eq!(before.running().len(), 8);
    before.assert_waits("g-0", &["reservation \"deadline\" starts at 1h"]);
    let during = simulate_until("2h", &objects);
    assert_eq!((during.running(), during.placed_at("g-1")), (vec!["g-0", "g-1"], Some("3600")));
    assert_eq!(simulate_until("4h", &objects).running().len(), 8);
}

#[test]
fn what_the_owner_leaves_unused_stays_lent() {
    let objects =
        [booked(1), borrowers(), vec![owner("small", "gpu: 1"), owner("late", "gpu: 3").at("2h")]]
            .concat();
    assert_eq!(simulate_until("90m", &objects).evicted().len(), 1);
    assert_eq!(simulate_until("150m", &objects).placed_at("late"), Some("7320"));
}

#[test]
fn a_pod_that_cannot_be_evicted_is_kept_out_of_the_room() {
    let fixed = pods("fixed", 2, |name| pod(name, "gpu: 4").in_queue("other").non_preemptible());
    let objects = [booked(1), fixed].concat();
    simulate_until("1m", &objects).assert_waits(
        "fixed-1",
        &["reservation \"deadline\"", "lent only to pods that can be evicted"],
    );
    assert_eq!(simulate(&objects).placed_at("fixed-1"), Some("10800"));
}

#[test]
fn a_pod_gets_no_more_than_was_reserved_and_only_in_the_owners_queue() {
    let pods = vec![
        owner("first", "gpu: 4"),
        owner("second", "gpu: 4"),
        owner("stranger", "gpu: 1").in_queue("other"),
        owner("lost", "gpu: 1").in_reservation("typo"),
    ];
    let pods = simulate_until("2h", &[booked(1), pods].concat());
    assert_eq!(pods.running(), ["first"]);
    pods.assert_waits("second", &["what is left of reservation"]);
    pods.assert_waits("stranger", &["is for queue \"vision\""]);
    pods.assert_waits("lost", &["\"typo\" does not exist"]);
}

#[test]
fn one_that_cannot_be_kept_is_refused_with_the_earliest_start() {
    let second = |spec: &str| {
        let second = reservation(
            "second",
            "queue: vision, start: 2h, duration: 1h, resources: {nvidia.com/gpu: 4}",
        )
        .spec(spec);
        try_simulate(lines(&[booked(1), vec![second]].concat()), &[])
    };
    second("count: 1").ok();
    second("count: 2").refused(&["second", "spec.start", "the earliest start that could is 3h"]);
    second("count: 3").refused(&["second", "cannot be kept at any start"]);
    second("queue: nobody").refused(&["spec.queue", "does not exist"]);
    second("start: tomorrow").refused(&["spec.start", "is not a time"]);
}

#[test]
fn maintenance_empties_its_nodes_by_the_start_and_gives_them_back() {
    let window = reservation("driver", "maintenance: true, nodes: [n-0], start: 1h, duration: 1h");
    let objects =
        [pods("n", 2, |name| node(name, "gpu: 4")), vec![queue("other", ""), window], borrowers()]
            .concat();
    assert_eq!(simulate_until("49m", &objects).running().len(), 8);
    let during = simulate_until("1h", &objects);
    assert_eq!(during.running().len(), 4);
    assert!(during.running().iter().all(|name| during.node(name) == Some("n-1")));
    assert_eq!(simulate_until("2h", &objects).running().len(), 8);
}

#[test]
fn a_pod_gets_only_a_like_part_of_what_its_reservation_does_not_name() {
    let half = reservation(
        "deadline",
        "queue: vision, start: 0s, duration: 2h, resources: {nvidia.com/gpu: 2}",
    );
    let objects = [
        node("n", "gpu: 4, cpu: 64"),
        queue("vision", ""),
        half,
        pod("other", "cpu: 32"),
        owner("greedy", "cpu: 64").at("1m"),
        owner("fair", "gpu: 2, cpu: 32").at("2m"),
    ];
    let pods = simulate_until("1h", &objects);
    assert_eq!(pods.running(), ["fair", "other"]);
    pods.assert_waits("greedy", &["a like part"]);
}

#[test]
fn a_pod_is_safe_while_its_reservation_lasts_even_if_idle_and_no_longer() {
    let idle = owner("idle", "gpu: 4").non_preemptible().idle_after("0s");
    let owed = pods("owed", 2, |name| pod(name, "gpu: 4").in_queue("other").at("90m"));
    let mut objects = [booked(1), vec![idle], owed].concat();
    objects[2] = queue("vision", "").spec("idle: {for: 1m, action: Evict}");
    assert_eq!(simulate(&objects).placed_at("owed-1"), Some("10800"));
}

#[test]
fn pods_that_are_slow_to_stop_can_fill_their_own_reservation() {
    let both = reservation(
        "deadline",
        "queue: vision, start: 0s, duration: 2h, count: 2, resources: {nvidia.com/gpu: 4}",
    );
    let slow = |name, at| owner(name, "gpu: 4").grace(3600).at(at);
    let objects =
        [node("n", "gpu: 8"), queue("vision", ""), both, slow("a", "0s"), slow("b", "1m")];
    assert_eq!(simulate_until("1h", &objects).running(), ["a", "b"]);
}

#[test]
fn no_toleration_lets_a_pod_run_through_maintenance() {
    let window = reservation("driver", "maintenance: true, nodes: [n], start: 1h, duration: 1h");
    let tolerant = pod("tolerant", "gpu: 1").spec("tolerations: [{operator: Exists}]");
    assert_eq!(
        simulate(&[node("n", "gpu: 1"), window, tolerant]).placed_at("tolerant"),
        Some("7200")
    );
}

#[test]
fn a_gang_with_a_hard_strategy_is_told_that_it_cannot_use_a_reservation() {
    let members =
        gang("g", 2, "strategy: {type: EACH, perNode: 1, nodes: 2}, queue: vision", |name| {
            owner(name, "gpu: 4")
        });
    simulate_until("2h", &[booked(2), members].concat())
        .assert_waits("g-0", &["its strategy", "reservation \"deadline\""]);
}
