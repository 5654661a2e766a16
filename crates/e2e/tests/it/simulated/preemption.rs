//! Who is evicted, and when nobody is.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{simulate, simulate_until};

fn urgent(limits: &str) -> Value {
    pod("urgent", limits).priority(100).at("60s")
}

#[track_caller]
fn assert_victims(objects: &[Value], expected: &[&str]) {
    let pods = simulate(objects);
    assert_eq!((pods.evicted(), pods.placed_at("urgent")), (expected.to_vec(), Some("60")));
}

#[test]
fn the_lowest_priority_goes_first_and_then_the_least_work() {
    let one = |name| pod(name, "gpu: 1");
    let setup = [
        node("n", "gpu: 3"),
        one("low").priority(1),
        one("old").priority(5),
        one("new").priority(5).at("30s"),
    ];
    assert_victims(&[&setup[..], &[urgent("gpu: 1")]].concat(), &["low"]);
    assert_victims(&[&setup[..], &[urgent("gpu: 2")]].concat(), &["low", "new"]);
}

#[test]
fn no_victim_is_needless() {
    let setup = [
        node("n", "gpu: 4"),
        pod("small", "gpu: 1").priority(1),
        pod("large", "gpu: 3").priority(2),
    ];
    assert_victims(&[&setup[..], &[urgent("gpu: 3")]].concat(), &["large"]);

    let nodes = pods("n", 2, |name| node(name, "gpu: 4"));
    let full = pods("full", 4, |name| pod(name, "gpu: 1").on("n-0"));
    assert_victims(
        &[nodes, full, vec![pod("alone", "gpu: 1").on("n-1"), urgent("gpu: 4")]].concat(),
        &["alone"],
    );
}

#[test]
fn a_victim_is_spared_when_a_broken_gang_frees_enough() {
    let nodes = pods("n", 3, |name| node(name, "gpu: 8"));
    let cheap = pod("cheap", "gpu: 8").on("n-0");
    let pair = gang("pair", 2, "", |name| pod(name, "gpu: 8").priority(1));
    let pods = simulate(
        &[
            nodes,
            vec![cheap],
            pair,
            gang("g", 2, "", |name| pod(name, "gpu: 8").priority(9).at("5s")),
        ]
        .concat(),
    );
    assert_eq!((pods.evicted(), pods.running_of("g")), (vec!["pair-0", "pair-1"], 2));
}

#[test]
fn shares_are_evicted_from_one_card() {
    let on_card = |name, milli: u32, card: &str, priority| {
        let devices = json!([{"container": "main", "id": card}]).to_string();
        pod(name, &format!("milli: {milli}"))
            .on("n")
            .annotate("berth.dev/devices", &devices)
            .priority(priority)
            .never_preempting()
    };
    let shares = [
        on_card("a", 300, "gpu-0", 1),
        on_card("b", 700, "gpu-0", 200),
        on_card("c", 300, "gpu-1", 2),
        on_card("d", 300, "gpu-1", 3),
        on_card("e", 400, "gpu-1", 4),
    ];
    assert_victims(
        &[&[node("n", "gpu: 2"), urgent("milli: 600")], &shares[..]].concat(),
        &["c", "d"],
    );
}

#[test]
fn elastic_members_go_before_any_minimum_and_a_gang_goes_whole() {
    let members =
        pods("g", 3, |name| pod(name, "gpu: 1").in_gang("g").priority(5).never_preempting());
    let setup =
        [vec![node("n", "gpu: 4"), binding("g", "minMember: 2"), pod("lone", "gpu: 1")], members]
            .concat();
    let with = |limits| [setup.clone(), vec![urgent(limits)]].concat();
    assert_victims(&with("gpu: 1"), &["g-2"]);
    assert_victims(&with("gpu: 2"), &["g-2", "lone"]);
    assert_victims(&with("gpu: 3"), &["g-0", "g-1", "g-2"]);
}

#[test]
fn an_evicted_gang_comes_back_whole_and_starts_afresh() {
    let mut members = gang("g", 2, "", |name| pod(name, "gpu: 1").lasting("100s"));
    members[2] = members[2].clone().grace(10);
    let objects = [vec![node("n", "gpu: 3"), urgent("gpu: 2").lasting("20s")], members].concat();
    assert_eq!(simulate_until("65s", &objects).running(), ["g-1", "urgent"]);
    assert_eq!(simulate_until("75s", &objects).running(), ["urgent"]);
    let back = simulate_until("179s", &objects);
    assert_eq!(
        (back.running(), back.placed_at("g-0"), back.placed_at("g-1")),
        (vec!["g-0", "g-1"], Some("80"), Some("80"))
    );
}

#[test]
fn nobody_is_evicted_for_a_gang_that_cannot_start() {
    let nodes = pods("n", 3, |name| node(name, "gpu: 4"));
    let running =
        vec![pod("a", "gpu: 4"), pod("b", "gpu: 4"), pod("c", "gpu: 4").non_preemptible()];
    let pods = simulate(
        &[nodes, running, gang("g", 3, "", |name| pod(name, "gpu: 4").priority(9).at("1s"))]
            .concat(),
    );
    assert!(pods.evicted().is_empty());
    pods.assert_waits("g-0", &["3 pods must start together", "allowed to evict would not"]);
}

#[test]
fn a_victim_keeps_its_allocation_through_its_grace_and_then_only_the_preemptor_gets_it() {
    let victims = [pod("quick", "gpu: 4").grace(10), pod("slow", "gpu: 4").grace(60)];
    let objects = [
        &[
            node("n", "gpu: 8"),
            urgent("gpu: 8"),
            pod("rival", "gpu: 1").priority(500).at("80s").lasting("1h").never_preempting(),
        ],
        &victims[..],
    ]
    .concat();
    let during = simulate_until("119s", &objects);
    assert_eq!(during.running(), ["slow"]);
    during.assert_waits("urgent", &["room is held for it on node n", "2 pods"]);
    during.assert_waits("rival", &["held for 1 pod"]);
    let after = simulate(&objects);
    assert_eq!((after.placed_at("urgent"), after.evicted()), (Some("120"), vec!["quick", "slow"]));
}

#[test]
fn capacity_that_is_being_freed_is_counted_before_more_is_evicted() {
    let large = pods("large", 2, |name| pod(name, "gpu: 4").grace(30));
    let small = pods("small", 4, |name| pod(name, "gpu: 1").priority(9).at("10s"));
    let pods = simulate(&[pods("n", 2, |name| node(name, "gpu: 4")), large, small].concat());
    assert_eq!((pods.evicted().len(), pods.placed_at("small-3")), (1, Some("40")));
}

#[test]
fn a_pod_that_finishes_in_its_grace_has_succeeded() {
    let pods = simulate(&[
        node("n", "gpu: 1"),
        pod("low", "gpu: 1").lasting("70s").grace(30),
        urgent("gpu: 1"),
    ]);
    assert_eq!((pods.in_phase("Succeeded"), pods.placed_at("urgent")), (vec!["low"], Some("70")));
}

#[test]
fn a_pod_preempts_to_fit_a_limit_as_it_does_to_fit_a_node() {
    let low = pods("low", 2, |name| pod(name, "gpu: 1").in_queue("q"));
    let other = pod("other", "gpu: 1").priority(-5);
    assert_victims(
        &[
            vec![node("n", "gpu: 8"), queue("q", "gpu: 2"), other, urgent("gpu: 1").in_queue("q")],
            low,
        ]
        .concat(),
        &["low-1"],
    );
}

#[test]
fn a_queue_gives_up_its_own_low_work_to_come_within_its_guarantee() {
    let setup = vec![
        node("n", "gpu: 4"),
        guaranteed_queue("a", "gpu: 4", "weight: 0"),
        guaranteed_queue("b", "", ""),
        urgent("gpu: 4").in_queue("a"),
    ];
    assert_victims(
        &[setup, one_gpu_pods("a", 2, "0s"), one_gpu_pods("b", 2, "0s")].concat(),
        &["a-0", "a-1", "b-0", "b-1"],
    );
}

#[test]
fn unlike_members_evict_where_only_one_arrangement_fits() {
    let nodes = vec![
        node("x", "gpu: 10"),
        node("y", "gpu: 10"),
        pod("on-x", "gpu: 10"),
        pod("on-y", "gpu: 10"),
        binding("g", "minMember: 6"),
    ];
    let members = [5, 4, 4, 3, 2, 2].iter().enumerate().map(|(at, size)| {
        pod(&format!("g-{at}"), &format!("gpu: {size}")).in_gang("g").priority(1).at("1s")
    });
    assert_eq!(simulate(&[nodes, members.collect()].concat()).running_of("g"), 6);
}

#[test]
fn capacity_is_freed_for_members_that_can_use_it() {
    let members = [
        pod("nowhere", "gpu: 1").spec("nodeSelector: {no: such}"),
        pod("g-0", "gpu: 2"),
        pod("g-1", "gpu: 2"),
    ];
    let members = members.map(|pod| pod.in_gang("g").priority(1).at("1s"));
    let pods = simulate(
        &[&[node("n", "gpu: 4"), pod("low", "gpu: 4"), binding("g", "minMember: 2")], &members[..]]
            .concat(),
    );
    assert_eq!(pods.placed_at("g-1"), Some("1"));
}

#[test]
fn what_forbids_an_eviction_is_honoured() {
    let never = json!({"preemptionPolicy": "Never"});
    let cases = [
        vec![pod("low", "gpu: 1").non_preemptible(), urgent("gpu: 1")],
        vec![pod("low", "gpu: 1").priority(100), urgent("gpu: 1")],
        vec![pod("low", "gpu: 1"), urgent("gpu: 1").never_preempting()],
        vec![
            pod("low", "gpu: 1"),
            priority_class("polite", 100).with(never.clone()),
            urgent("gpu: 1").spec("priorityClassName: polite"),
        ],
        vec![
            pod("low", "gpu: 1"),
            priority_class("polite", 100).with(never),
            binding("g", "priorityClassName: polite"),
            urgent("gpu: 1").in_gang("g"),
        ],
        vec![pod("low", "gpu: 1").in_queue("q"), queue("q", ""), urgent("gpu: 1")],
        vec![pod("low", "gpu: 1"), queue("default", "").spec("maxPriority: 0"), urgent("gpu: 1")],
    ];
    for (number, case) in cases.into_iter().enumerate() {
        let pods = simulate(&[vec![node("n", "gpu: 1")], case].concat());
        assert_eq!((pods.running(), pods.evicted()), (vec!["low"], vec![]), "case {number}");
    }
}

#[test]
fn a_prebound_pod_is_evicted_for_a_guarantee_but_not_for_a_fair_share() {
    let prebound = pods("fact", 2, |name| pod(name, "gpu: 1").on("n"));
    let run = |guarantee| {
        simulate(
            &[
                vec![node("n", "gpu: 2"), guaranteed_queue("q", guarantee, "")],
                prebound.clone(),
                one_gpu_pods("q", 1, "1s"),
            ]
            .concat(),
        )
    };
    assert!(run("").evicted().is_empty());
    run("gpu: 1").assert_waits("fact-1", &["0/1 nodes fit"]);
}

#[test]
fn a_minimum_run_time_puts_an_eviction_off_and_no_longer() {
    let setup = [
        node("n", "gpu: 1"),
        guaranteed_queue("lab", "", "minRunTime: 90s"),
        guaranteed_queue("q", "", "parent: lab"),
    ];
    let pods = simulate(
        &[
            &setup[..],
            &[pod("low", "gpu: 1").in_queue("q").at("5s"), urgent("gpu: 1").in_queue("q")],
        ]
        .concat(),
    );
    assert_eq!((pods.placed_at("urgent"), pods.evicted()), (Some("95"), vec!["low"]));
}

#[test]
fn a_parked_pod_evicts_once_the_rest_of_the_capacity_has_freed() {
    let peer = pod("peer", "gpu: 4").priority(100).lasting("100s");
    let pods =
        simulate(&[node("n", "gpu: 8"), peer, urgent("gpu: 8"), pod("low", "gpu: 4").at("70s")]);
    assert_eq!((pods.placed_at("urgent"), pods.evicted()), (Some("100"), vec!["low"]));
}

#[test]
fn a_finishing_gang_is_not_taken_for_a_broken_one() {
    let mut members =
        gang("g", 4, "replaceWithin: 60s", |name| pod(name, "gpu: 1").lasting("310s"));
    members[1] = members[1].clone().lasting("10s");
    let pods =
        simulate(&[vec![node("n", "gpu: 4")], members, vec![pod("next", "gpu: 1")]].concat());
    assert_eq!(
        (pods.evicted().len(), pods.in_phase("Succeeded").len(), pods.placed_at("next")),
        (0, 4, Some("10"))
    );
}
