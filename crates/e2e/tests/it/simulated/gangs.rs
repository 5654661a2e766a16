//! Gangs start whole or not at all.

use std::collections::HashSet;

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, simulate, simulate_until, try_simulate};

#[test]
fn two_gangs_never_split_the_cluster() {
    let four = |name| gang(name, 4, "", |name| pod(name, "gpu: 8").lasting("60s"));
    let interleaved = four("a").into_iter().zip(four("b")).flat_map(|(a, b)| [a, b]).collect();
    let objects = [pods("n", 4, |name| node(name, "gpu: 8")), interleaved].concat();

    let early = simulate_until("59s", &objects);
    assert_eq!(early.running(), ["a-0", "a-1", "a-2", "a-3"]);
    early.assert_waits("b-3", &["gang default/b", "4 pods must start together", "room for 0"]);
    let late = simulate(&objects);
    assert!((0..4).all(|member| late.placed_at(&format!("b-{member}")) == Some("60")));
}

#[test]
fn an_abandoned_attempt_leaves_nothing_behind() {
    let busy = pod("busy", "gpu: 2").spec("nodeName: n-1").lasting("10s");
    let objects = [
        pods("n", 2, |name| node(name, "gpu: 2")),
        vec![busy],
        gang("g", 3, "", |name| pod(name, "gpu: 1")),
    ]
    .concat();
    let filler = pod("filler", "gpu: 2").at("1s").lasting("1s");
    let objects = [objects, vec![filler]].concat();

    let early = simulate_until("1s", &objects);
    early.assert_waits("g-0", &["3 pods"]);
    assert_eq!(early.node("filler"), Some("n-0"));
    let late = simulate(&objects);
    let cards: HashSet<_> = ["g-0", "g-1", "g-2"]
        .map(|name| (late.node(name).unwrap(), late.devices(name)[0]["id"].to_string()))
        .into();
    assert_eq!(cards.len(), 3);
}

#[test]
fn a_gang_waits_for_its_binding_and_its_last_member() {
    let members =
        [pod("a", "").in_gang("g"), pod("b", "").in_gang("g"), pod("c", "").in_gang("g").at("5s")];
    let elsewhere = [node("n", "cpu: 1"), binding("other/g", "")];
    simulate(&[&elsewhere[..], &members].concat())
        .assert_waits("a", &["QueueBinding default/g does not exist"]);

    let objects = [&elsewhere[..], &[binding("g", "minMember: 3")], &members].concat();
    simulate_until("4s", &objects).assert_waits("a", &["2 of the 3 members"]);
    assert_eq!(simulate(&objects).placed_at("a"), Some("5"));
}

#[test]
fn a_member_that_cannot_start_keeps_the_others_waiting() {
    let gated = pod("b", "").in_gang("g").spec("schedulingGates: [{name: hold}]");
    let pods = simulate(&[
        node("n", "cpu: 1"),
        binding("g", "minMember: 2"),
        pod("a", "").in_gang("g"),
        gated,
    ]);
    pods.assert_waits("a", &["1 of the 2 members", "scheduling gate"]);
}

#[test]
fn further_members_are_elastic_and_go_before_younger_pods() {
    let members = pods("g", 5, |name| pod(name, "gpu: 1").in_gang("g"));
    let pods = simulate(
        &[
            vec![node("n", "gpu: 3"), binding("g", "minMember: 2")],
            members,
            vec![pod("younger", "gpu: 1")],
        ]
        .concat(),
    );
    assert_eq!(pods.running(), ["g-0", "g-1", "g-2"]);
    pods.assert_waits("g-4", &["0/1 nodes fit"]);
}

#[test]
fn any_members_that_fit_can_make_up_the_minimum() {
    let members =
        [pod("huge", "gpu: 8"), pod("a", "gpu: 1"), pod("b", "gpu: 2")].map(|pod| pod.in_gang("g"));
    assert_eq!(
        simulate(&[&[node("n", "gpu: 4"), binding("g", "minMember: 2")], &members[..]].concat())
            .running(),
        ["a", "b"]
    );
}

#[test]
fn unlike_members_are_placed_in_whatever_order_they_come() {
    // Only 5+3+2 and 4+4+2 fill the two nodes, which placing the largest first does not find.
    let mut sizes = [5, 4, 4, 3, 2, 2];
    for policy in ["room", "best-fit", "spread", "fgd"] {
        for _ in 0..sizes.len() {
            sizes.rotate_left(1);
            let members = sizes
                .iter()
                .enumerate()
                .map(|(at, size)| pod(&format!("m-{at}"), &format!("gpu: {size}")).in_gang("g"));
            let objects: Vec<Value> =
                [node("a", "gpu: 10"), node("b", "gpu: 10"), binding("g", "minMember: 6")]
                    .into_iter()
                    .chain(members)
                    .collect();
            let pods = Pods(try_simulate(lines(&objects), &["--policy", policy]).items());
            assert_eq!(pods.running().len(), 6, "{policy}, {sizes:?}");
        }
    }
}

#[test]
fn a_small_member_gets_the_only_node_that_it_accepts() {
    let mut nodes = pods("n", 100, |name| node(name, "cpu: 8, gpu: 8"));
    nodes.insert(50, node("head", "cpu: 8, gpu: 8").label("role", "head"));
    let workers = pods("w", 100, |name| pod(name, "cpu: 8, gpu: 8").in_gang("g"));
    let launcher = pod("launcher", "cpu: 1").spec("nodeSelector: {role: head}").in_gang("g");
    let pods =
        simulate(&[nodes, vec![binding("g", "minMember: 101")], workers, vec![launcher]].concat());
    assert_eq!((pods.running().len(), pods.node("launcher")), (101, Some("head")));
}

#[test]
fn a_binding_overrides_its_pods_queue() {
    let objects = [
        node("n", "gpu: 8"),
        queue("q", "gpu: 1"),
        binding("g", "queue: q"),
        pod("p", "gpu: 2").in_queue("default").in_gang("g"),
    ];
    simulate(&objects).assert_waits("p", &["queue \"q\""]);
}
