//! Evictions and held room, for claimed devices.

use serde_json::json;

use super::simulated::{cluster, having, on, partitioned_node};
use crate::support::dra::*;
use crate::support::kube::fake_node;
use crate::support::objects::*;

#[test]
fn a_shared_claim_is_freed_only_by_evicting_all_its_pods() {
    let sharers = pods("sharer", 2, |name| pod_with_claim(name, "shared"));
    let mut objects = [sharers, vec![claim("shared", asking(""))]].concat();
    objects.push(pod_from_template("urgent", "x1").priority(9).at("5s"));
    let found = on(cluster(1, 1), &objects);
    assert_eq!((found.running(), found.evicted()), (vec!["urgent"], vec!["sharer-0", "sharer-1"]));

    objects[1] = objects[1].clone().non_preemptible();
    let found = on(cluster(1, 1), &objects);
    assert_eq!((found.running(), found.evicted()), (vec!["sharer-0", "sharer-1"], vec![]));
}

#[test]
fn a_guarantee_evicts_just_the_pod_whose_device_it_selects() {
    let mixed = vec![
        fake_node("n", "cpu: 8"),
        slice("n", &[l4("g0"), h100("g1"), l4("g2")]),
        gpu_class(),
        template("any", asking("")),
        template("fast", having("productName", "H100")),
        queue("guests", ""),
        guaranteed_queue("owners", "gpu: 1", ""),
    ];
    let mut objects = pods("guest", 3, |name| pod_from_template(name, "any").in_queue("guests"));
    objects.push(pod_from_template("owner", "fast").in_queue("owners").at("5h"));
    let found = on(mixed, &objects);
    assert_eq!(
        (found.claimed("owner"), found.evicted()),
        (vec!["gpu=g1".to_owned()], vec!["guest-2"])
    );
}

#[test]
fn room_is_held_for_a_large_claim_that_small_ones_would_starve() {
    let small = (0..400).map(|at| {
        let pod = pod_from_template(&format!("small-{at}"), "x1").never_preempting();
        pod.at(&format!("{}s", at * 50)).lasting("180s")
    });
    let large = pod_from_template("large", "x4").at("200s").lasting("10s");
    let found = on(cluster(1, 4), &Vec::from_iter(small.chain([large])));
    let start: f64 = found.placed_at("large").unwrap().parse().unwrap();
    assert!(start < 10_000.0, "it started only at {start} s");
}

#[test]
fn an_evicted_pod_does_not_rejoin_a_claim_whose_devices_are_promised() {
    let found = on(
        cluster(1, 1),
        &[
            claim("shared", asking("")),
            pod_with_claim("quick", "shared").grace(5),
            pod_with_claim("slow", "shared").grace(30),
            pod_from_template("urgent", "x1").priority(9).at("10s"),
        ],
    );
    assert_eq!((found.running(), found.placed_at("urgent")), (vec!["urgent"], Some("40")));
}

#[test]
fn a_stream_of_pods_that_share_a_claim_does_not_keep_its_device_for_ever() {
    let sharers = (0..400).map(|at| {
        let pod = pod_with_claim(&format!("sharer-{at}"), "shared").never_preempting();
        pod.at(&format!("{}s", at * 50)).lasting("180s")
    });
    let others = [claim("shared", asking("")), pod_from_template("other", "x1").at("200s")];
    let found = on(cluster(1, 1), &Vec::from_iter(sharers.chain(others)));
    let start: f64 = found.placed_at("other").unwrap().parse().unwrap();
    assert!(start < 10_000.0, "it started only at {start} s");
}

#[test]
fn a_cards_partitions_are_evicted_for_the_whole_card() {
    let mut objects = pods("small", 4, |name| pod_from_template(name, "1g"));
    objects.push(pod_from_template("whole", "whole").priority(9).at("5s"));
    let found = on(partitioned_node(&["a"]), &objects);
    assert_eq!((found.running(), found.evicted().len()), (vec!["whole"], 4));
}

#[test]
fn a_guarantee_of_a_class_is_reclaimed() {
    let links = ["l0", "l1"].map(|name| json!({"name": name}));
    let mut objects = vec![
        fake_node("n", "cpu: 8"),
        slice("n", &links).spec("driver: links.example.com"),
        class("links", "device.driver == 'links.example.com'"),
        template("link", asking("deviceClassName: links")),
        queue("guests", ""),
        guaranteed_queue("owners", "deviceclass.resource.kubernetes.io/links: 1", ""),
        pod_from_template("owner", "link").in_queue("owners").at("1m"),
    ];
    objects.extend(pods("guest", 2, |name| pod_from_template(name, "link").in_queue("guests")));
    let found = on(Vec::new(), &objects);
    assert_eq!((found.running().contains(&"owner"), found.evicted().len()), (true, 1));
}

#[test]
fn the_victim_is_one_whose_model_the_queue_may_have() {
    let objects = [
        fake_node("n", "cpu: 8"),
        slice("n", &[h100("g0"), l4("g1")]),
        gpu_class(),
        template("any", asking("")),
        template("fast", having("productName", "H100")),
        template("slow", having("productName", "L4")),
        queue("guests", ""),
        guaranteed_queue("team", "gpu: 1", "limit: {gpu.berth.dev/H100: 0}"),
        pod_from_template("on-l4", "slow").in_queue("guests"),
        // It is the younger, and so the cheaper to evict.
        pod_from_template("on-h100", "fast").in_queue("guests").at("1h"),
        pod_from_template("owner", "any").in_queue("team").at("61m"),
    ];
    let found = on(Vec::new(), &objects);
    assert_eq!(found.claimed("owner"), ["gpu=g1"]);
    assert_eq!(found.evicted(), ["on-l4"]);
}
