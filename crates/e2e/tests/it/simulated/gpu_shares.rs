//! Whole cards and shares, allocated for each card and container.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, simulate};

fn on_one_card(mib: u32, pods: Vec<Value>) -> Pods {
    simulate(&[vec![node("n", "gpu: 1").card_mib(mib)], pods].concat())
}

fn ids(pods: &Pods, name: &str, container: &str) -> HashSet<String> {
    let entries = pods.devices(name).into_iter().filter(|entry| entry["container"] == container);
    entries.map(|entry| entry["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_annotation_names_each_container_and_card() {
    let entry = |limits: &str| on_one_card(16_385, vec![pod("p", limits)]).devices("p");
    let expected = |milli, mib| {
        [
            json!({"container": "main", "resource": "nvidia.com/gpu", "id": "gpu-0", "milli": milli, "memoryMiB": mib}),
        ]
    };
    assert_eq!(entry("gpu: 1"), expected(1000, 16_385));
    assert_eq!(entry("milli: 250"), expected(250, 4096));
    assert_eq!(entry("mib: 2k"), expected(0, 2000));
    assert_eq!(entry("gpu: 1, milli: 100, mib: 8192"), expected(100, 8192));
}

#[test]
fn shares_must_fit_in_both_compute_and_memory() {
    let by_memory = on_one_card(46_068, pods("p", 24, |name| pod(name, "mib: 2000")));
    assert_eq!(by_memory.running().len(), 23);
    by_memory.assert_waits("p-23", &["needs 2000 MiB", "most free 68 MiB"]);

    let mixed = on_one_card(
        1000,
        vec![
            pod("a", "milli: 900, mib: 100"),
            pod("b", "milli: 200, mib: 1"),
            pod("c", "mib: 850"),
            pod("d", "milli: 100"),
        ],
    );
    assert_eq!(mixed.running(), ["a", "c"]);
}

#[test]
fn a_whole_card_is_shared_with_nobody() {
    assert_eq!(
        on_one_card(1000, vec![pod("a", "gpu: 1"), pod("b", "mib: 1"), pod("c", "milli: 1")])
            .running(),
        ["a"]
    );
    assert_eq!(on_one_card(1000, vec![pod("a", "mib: 1"), pod("b", "gpu: 1")]).running(), ["a"]);
}

#[test]
fn a_card_of_unknown_memory_takes_only_requests_that_name_none() {
    assert_eq!(
        simulate(&[node("n", "gpu: 2"), pod("a", "mib: 1"), pod("b", "milli: 500")]).running(),
        ["b"]
    );
}

#[test]
fn a_share_is_not_split_over_cards() {
    let pods = simulate(&[
        node("n", "gpu: 2"),
        pod("a", "milli: 600"),
        pod("b", "milli: 600"),
        pod("c", "milli: 600"),
    ]);
    pods.assert_waits("c", &["needs 600 gpu-milli on one card, most free 400"]);
}

#[test]
fn one_container_gets_distinct_cards_but_two_may_share_one() {
    let two_halves = pod("p", "gpu: 2, milli: 500");
    assert!(simulate(&[node("n", "gpu: 1"), two_halves.clone()]).running().is_empty());
    assert_eq!(ids(&simulate(&[node("n", "gpu: 2"), two_halves]), "p", "main").len(), 2);

    let pair =
        pod("p", "").containers(&[container("a", "milli: 500"), container("b", "milli: 125")]);
    let milli: Vec<Value> = on_one_card(0, vec![pair])
        .devices("p")
        .iter()
        .map(|entry| entry["milli"].clone())
        .collect();
    assert_eq!(milli, [500, 125]);
}

#[test]
fn init_containers_reuse_their_pods_cards() {
    let reusing = pod("p", "gpu: 1")
        .inits(&[container("first", "gpu: 2"), container("second", "milli: 300")]);
    let pods = simulate(&[node("n", "gpu: 3"), reusing, pod("a", "gpu: 1"), pod("b", "milli: 1")]);
    assert_eq!(pods.running(), ["a", "p"]);
    assert!(
        ids(&pods, "p", "first")
            .is_superset(&(&ids(&pods, "p", "main") | &ids(&pods, "p", "second")))
    );

    let after_sidecar =
        pod("p", "").inits(&[sidecar("side", "gpu: 1"), container("init", "gpu: 1")]);
    let pods = simulate(&[node("n", "gpu: 2"), after_sidecar]);
    assert_eq!((&ids(&pods, "p", "side") | &ids(&pods, "p", "init")).len(), 2);
}

#[test]
fn a_quota_counts_a_share_as_the_larger_of_its_fractions() {
    let in_queue = |limits: &'static str| move |name: &str| pod(name, limits).in_queue("q");
    let running = |limits| {
        simulate(
            &[
                vec![node("n", "gpu: 8").card_mib(24_576), queue("q", "gpu: 1")],
                pods("p", 12, in_queue(limits)),
            ]
            .concat(),
        )
        .running()
        .len()
    };
    assert_eq!(running("milli: 250"), 4);
    assert_eq!(running("mib: 8192"), 3);
    assert_eq!(running("milli: 100, mib: 12288"), 2);
    assert_eq!(running("milli: 500, mib: 1"), 2);
    assert_eq!(running("gpu: 2, milli: 250"), 2);
}

#[test]
fn a_share_of_memory_takes_a_card_on_which_it_is_within_the_limit() {
    let cluster = [
        node("small", "gpu: 1").card_mib(16_000),
        node("large", "gpu: 1").card_mib(80_000),
        queue("q", "gpu: 0.25"),
    ];
    let share = pod("p", "mib: 8000").in_queue("q");
    assert_eq!(
        simulate(&[&cluster[..], std::slice::from_ref(&share)].concat()).node("p"),
        Some("large")
    );
    let taken = pod("other", "gpu: 1").spec("nodeName: large");
    simulate(&[&cluster[..], &[taken, share]].concat())
        .assert_waits("p", &["queue \"q\"", "needs 0.5"]);
}

#[test]
fn only_a_prebound_pod_is_believed_about_its_cards() {
    let annotated_with_card_1 = |pod: Value| {
        pod.annotate("berth.dev/devices", r#"[{"container":"main","resource":"nvidia.com/gpu","id":"gpu-1","milli":1000,"memoryMiB":0}]"#)
    };
    let prebound = annotated_with_card_1(pod("fact", "gpu: 1").spec("nodeName: n"));
    let pods = simulate(&[
        node("n", "gpu: 2"),
        prebound,
        annotated_with_card_1(pod("a", "gpu: 1")),
        annotated_with_card_1(pod("b", "gpu: 1")),
    ]);
    assert_eq!(
        (&pods.devices("fact")[0]["id"], &pods.devices("a")[0]["id"]),
        (&"gpu-1".into(), &"gpu-0".into())
    );
    pods.assert_waits("b", &[]);
}
