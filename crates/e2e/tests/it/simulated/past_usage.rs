//! Turns that follow from past usage.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, simulate, try_simulate};

/// `heavy` has the cluster to itself for ten hours. Then a pod of each waits, its own first.
fn after_heavy_use(parent: &str, heavy_guarantee: &str, second_round_at: &str) -> Vec<Value> {
    let work = |name, queue, at: &str| {
        pod(name, "gpu: 1").in_queue(queue).at(at).never_preempting().lasting("1h")
    };
    vec![
        node("n", "gpu: 1"),
        guaranteed_queue("heavy", heavy_guarantee, parent),
        guaranteed_queue("light", "", parent),
        work("past", "heavy", "0s").lasting("10h"),
        work("blocker", "default", second_round_at),
        work("of-heavy", "heavy", &format!("{second_round_at}1m")),
        work("of-light", "light", &format!("{second_round_at}2m")),
    ]
}

fn first(pods: &Pods) -> &'static str {
    let start = |name: &&str| pods.placed_at(name).unwrap().parse::<u64>().unwrap();
    ["of-heavy", "of-light"].into_iter().min_by_key(start).unwrap()
}

fn below_lab(spec: &str, heavy_guarantee: &str) -> Pods {
    let lab = guaranteed_queue("lab", heavy_guarantee, spec);
    simulate(&[vec![lab], after_heavy_use("parent: lab", heavy_guarantee, "10h")].concat())
}

#[test]
fn the_queue_that_has_borrowed_less_goes_first_but_only_with_a_half_life() {
    assert_eq!(first(&below_lab("", "")), "of-heavy");
    assert_eq!(first(&below_lab("usageHalfLife: 7d", "")), "of-light");
    let top_level = lines(&after_heavy_use("", "", "10h"));
    assert_eq!(
        first(&Pods(try_simulate(top_level, &["--usage-half-life", "7d"]).items())),
        "of-light"
    );
}

#[test]
fn a_guarantee_comes_first_whatever_the_past() {
    assert_eq!(first(&below_lab("usageHalfLife: 7d", "gpu: 1")), "of-heavy");
}

#[test]
fn the_past_fades() {
    let objects = lines(&after_heavy_use("", "", "100h"));
    assert_eq!(
        first(&Pods(try_simulate(objects, &["--usage-half-life", "1h"]).items())),
        "of-heavy"
    );
}

#[test]
fn what_is_left_over_is_divided_by_the_past_too() {
    let flood = |queue: &str| {
        pods(queue, 40, |name| pod(name, "gpu: 1").in_queue(queue).at("10h").lasting("2h"))
    };
    let past = pod("past", "gpu: 12").in_queue("heavy").lasting("10h");
    let objects = [
        vec![node("n", "gpu: 12"), queue("heavy", ""), queue("light", ""), past],
        flood("heavy"),
        flood("light"),
    ]
    .concat();
    let of_light = |flags: &[&str]| {
        let pods =
            Pods(try_simulate(lines(&objects), &[flags, &["--until", "10h1m"]].concat()).items());
        pods.running().iter().filter(|name| name.starts_with("light")).count()
    };
    assert_eq!((of_light(&[]), of_light(&["--usage-half-life", "7d"])), (6, 9));
}
