//! Order, limits, access and Jobs.

use serde_json::json;

use crate::support::objects::*;
use crate::support::{simulate, simulate_until};

#[test]
fn higher_priority_goes_first_and_then_the_older() {
    let waiting = [("a", 0, "1s"), ("b", 10, "3s"), ("c", 10, "2s"), ("d", -1, "0s")];
    let waiting = waiting.map(|(name, priority, time)| {
        pod(name, "gpu: 1")
            .spec(&format!("priority: {priority}"))
            .at(time)
            .lasting("10s")
            .never_preempting()
    });
    let pods = simulate(
        &[&[node("n", "gpu: 1"), pod("first", "gpu: 1").lasting("10s")], &waiting[..]].concat(),
    );
    assert_eq!(
        ["c", "b", "a", "d"].map(|name| pods.placed_at(name).unwrap()),
        ["10", "20", "30", "40"]
    );
}

#[test]
fn order_holds_across_shapes_and_batches() {
    let sized = |name: &str| {
        pod(name, &format!("gpu: 1, cpu: {}m", 1 + name.len() % 2 + name.matches('7').count()))
    };
    let placed = simulate(&[vec![node("n", "gpu: 300, cpu: 9")], pods("p", 500, sized)].concat());
    assert!((0..500).all(|number| placed.node(&format!("p-{number}")).is_some() == (number < 300)));
}

#[test]
fn priority_comes_from_the_class_the_default_class_or_the_binding() {
    let classes = [
        priority_class("high", 100),
        priority_class("usual", 10).with(json!({"globalDefault": true})),
    ];
    let contenders = [
        pod("low", "gpu: 1").spec("priority: 5"),
        pod("plain", "gpu: 1"),
        pod("classed", "gpu: 1").spec("priorityClassName: high"),
        pod("bound", "gpu: 1").spec("priority: 1000").in_gang("usual"),
        pod("lifted", "gpu: 1").spec("priority: 0").in_gang("members"),
        pod("lifter", "gpu: 99").spec("priority: 50").in_gang("members"),
    ];
    let setup =
        [node("n", "gpu: 1"), binding("usual", "priorityClassName: usual"), binding("members", "")];
    let pods = simulate(&[&classes[..], &setup, &contenders.map(|pod| pod.lasting("1s"))].concat());
    assert_eq!(
        ["classed", "lifted", "plain", "bound", "low"].map(|name| pods.placed_at(name).unwrap()),
        ["0", "1", "2", "3", "4"]
    );
    assert_eq!(pods.get("classed")["spec"]["priority"], 100);
}

#[test]
fn a_pod_that_cannot_go_does_not_hold_up_those_behind_it() {
    let pods = simulate(&[
        node("n", "gpu: 2"),
        queue("q", "gpu: 0"),
        pod("huge", "gpu: 9"),
        pod("barred", "gpu: 1").in_queue("q"),
        pod("small", "gpu: 1"),
    ]);
    assert_eq!(pods.running(), ["small"]);
    pods.assert_waits("huge", &["needs 9 whole GPUs"]);
    pods.assert_waits("barred", &["limited to 0 nvidia.com/gpu", "must be raised"]);
}

#[test]
fn a_limit_judges_only_what_it_names_and_default_can_have_one() {
    let pods = simulate(&[
        node("n", "cpu: 64, gpu: 8"),
        queue("default", "gpu: 1, pods: 2"),
        pod("a", "cpu: 60"),
        pod("b", "gpu: 1"),
        pod("c", ""),
    ]);
    assert_eq!(pods.running(), ["a", "b"]);
    pods.assert_waits("c", &["queue \"default\" is limited to 2 pods"]);
}

#[test]
fn a_huge_limit_never_becomes_zero() {
    for limit in ["cpu: 1E", "cpu: 1e20", "memory: 8Ei", "gpu: 9223372036854775808"] {
        let objects = [
            node("n", "cpu: 4, memory: 1Gi, gpu: 1"),
            queue("q", limit),
            pod("p", "cpu: 3, memory: 1Mi, gpu: 1").in_queue("q"),
        ];
        assert_eq!(simulate(&objects).running(), ["p"], "{limit}");
    }
}

#[test]
fn a_queue_admits_only_its_namespaces() {
    let objects = [
        node("n", "cpu: 1"),
        queue("q", "").spec("namespaces: [ml]"),
        binding("web/g", "queue: q"),
        pod("ml/own", "").in_queue("q"),
        pod("web/other", "").in_queue("q"),
        pod("web/bound", "").in_gang("g"),
        pod("lost", "").in_queue("nowhere"),
    ];
    let pods = simulate(&objects);
    assert_eq!(pods.running(), ["own"]);
    pods.assert_waits("other", &["queue \"q\"", "namespace \"web\""]);
    pods.assert_waits("bound", &["queue \"q\"", "namespace \"web\""]);
    pods.assert_waits("lost", &["queue \"nowhere\" does not exist"]);
}

#[test]
fn a_reason_follows_what_blocks_the_pod_now() {
    let objects = [
        node("n", "gpu: 2"),
        queue("q", "gpu: 1"),
        pod("first", "gpu: 1").in_queue("q").lasting("10s"),
        pod("second", "gpu: 1").in_queue("q"),
        pod("urgent", "gpu: 2").spec("priority: 9").at("10s"),
    ];
    simulate_until("9s", &objects).assert_waits("second", &["queue \"q\""]);
    simulate(&objects).assert_waits("second", &["0/1 nodes fit"]);
}

#[test]
fn completions_come_before_arrivals_and_until_includes_its_instant() {
    let objects = [
        node("n", "gpu: 1"),
        pod("a", "gpu: 1").lasting("1500ms"),
        pod("b", "gpu: 1").at("1500ms"),
        pod("c", "").at("2s"),
    ];
    let pods = simulate_until("1500ms", &objects);
    assert_eq!(
        (pods.0.len(), pods.in_phase("Succeeded"), pods.placed_at("b")),
        (2, vec!["a"], Some("1.5"))
    );
    assert_eq!(pods.node("a"), Some("n"));
}

#[test]
fn a_job_runs_its_completions_so_many_at_a_time() {
    let wave = |job| {
        let pods = simulate(&[node("n", "gpu: 8"), job]);
        pods.0
            .iter()
            .map(|pod| {
                pod["metadata"]["annotations"]["berth.dev/placed-at"].as_str().unwrap().to_owned()
            })
            .collect::<Vec<_>>()
    };
    let template = || pod("t", "gpu: 1").lasting("10s");
    assert_eq!(
        wave(job("j", "completions: 5, parallelism: 2", template())),
        ["0", "0", "10", "10", "20"]
    );
    assert_eq!(
        wave(job("j", "completions: 5, parallelism: 3", template()).in_queue("default")),
        ["0", "0", "0", "10", "10"]
    );
    assert_eq!(wave(job("j", "parallelism: 2", template()).at("5s")), ["5", "5"]);
    assert_eq!(wave(job("j", "", template())), ["0"]);
    assert!(wave(job("j", "suspend: true", template())).is_empty());
}

#[test]
fn only_a_job_that_names_its_queue_is_a_gang() {
    let four = || job("j", "completions: 4, parallelism: 4", pod("t", "gpu: 1"));
    let running = |job| simulate(&[node("n", "gpu: 3"), job]).running().len();
    assert_eq!(running(four()), 3);
    assert_eq!(running(four().in_queue("default")), 0);
    assert_eq!(running(four().label("moirai.io/queue", "default")), 0);
    assert_eq!(running(four().in_queue("default").annotate("berth.dev/min-member", "2")), 3);
}

#[test]
fn moirais_kinds_are_taken_as_they_are() {
    let moirai = json!({"apiVersion": "scheduling.moirai.io/v1alpha1"});
    let capped = queue("q", "")
        .with(moirai.clone())
        .with(json!({"spec": {"limit": null, "capacity": {"cpu": 1}}}));
    let bound =
        binding("qb", "queue: q, resources: {cpu: 2}, jobRef: {kind: Job, name: j}").with(moirai);
    let members = pods("p", 2, |name| pod(name, "cpu: 1").label("moirai.io/queue-binding", "qb"));
    assert_eq!(
        simulate(&[vec![node("n", "cpu: 8"), capped, bound], members].concat()).running(),
        ["p-0"]
    );
}

#[test]
fn a_queue_caps_the_priority_of_its_pods_and_gangs() {
    let timed = |name, queue, priority: i32| {
        pod(name, "gpu: 1").in_queue(queue).lasting("1s").spec(&format!("priority: {priority}"))
    };
    let pods = simulate(&[
        node("n", "gpu: 1"),
        queue("capped", "").spec("maxPriority: 10"),
        binding("gang", "queue: capped"),
        timed("older", "capped", 50),
        timed("member", "default", 900).in_gang("gang"),
        timed("pushy", "capped", 1000),
        timed("urgent", "default", 11),
    ]);
    assert_eq!(
        ["urgent", "older", "member", "pushy"].map(|name| pods.placed_at(name).unwrap()),
        ["0", "1", "2", "3"]
    );
}

#[test]
fn nothing_starts_in_a_closed_queue() {
    simulate(&[node("n", "gpu: 1"), queue("default", "").spec("closed: true"), pod("p", "")])
        .assert_waits("p", &["\"default\" is closed"]);
}
