//! Gangs with a required or a preferred topology domain.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{Pods, simulate, simulate_until};

/// Nodes of one GPU, named `ZONE-RACK-N`, from each rack's zone, name and size.
fn racks(racks: &[(&str, &str, usize)]) -> Vec<Value> {
    let rack = |&(zone, rack, size): &(&str, &str, usize)| {
        pods(&format!("{zone}-{rack}"), size, |name| {
            node(name, "gpu: 1").label("zone", zone).label("rack", rack)
        })
    };
    racks.iter().flat_map(rack).collect()
}

fn topology_gang(size: usize, topology: &str) -> Vec<Value> {
    gang("g", size, &format!("topology: {{{topology}}}"), |name| pod(name, "gpu: 1"))
}

fn racks_of(pods: &Pods) -> Vec<&str> {
    let members = pods.running().into_iter().filter(|name| name.starts_with("g-"));
    let racks: BTreeSet<_> =
        members.map(|name| pods.node(name).unwrap().rsplit_once('-').unwrap().0).collect();
    racks.into_iter().collect()
}

#[test]
fn a_gang_takes_the_tightest_domain_that_fits() {
    let nodes = racks(&[("z", "a", 8), ("z", "b", 2), ("z", "c", 4)]);
    for topology in ["required: rack", "preferred: rack"] {
        assert_eq!(
            racks_of(&simulate(&[nodes.clone(), topology_gang(3, topology)].concat())),
            ["z-c"]
        );
    }
}

#[test]
fn required_waits_where_preferred_spreads_as_little_as_it_can() {
    let nodes = [
        racks(&[("z", "a", 4), ("z", "b", 3), ("z", "c", 1), ("z", "d", 2)]),
        pods("bare", 9, |name| node(name, "gpu: 1")),
    ]
    .concat();
    simulate(&[nodes.clone(), topology_gang(5, "required: rack")].concat())
        .assert_waits("g-0", &["within one rack", "0/4 have room", "in a,", "room for 4"]);
    simulate(&[nodes.clone(), topology_gang(1, "required: row")].concat())
        .assert_waits("g-0", &["0/19 nodes have that label"]);
    assert_eq!(
        racks_of(&simulate(&[nodes.clone(), topology_gang(5, "preferred: rack")].concat())),
        ["z-a", "z-c"]
    );
    assert_eq!(
        simulate(&[nodes, topology_gang(19, "preferred: rack")].concat()).running().len(),
        19
    );
}

#[test]
fn levels_nest_even_where_names_repeat() {
    let nodes = racks(&[("x", "a", 2), ("x", "b", 2), ("y", "a", 2), ("y", "b", 3), ("y", "c", 3)]);
    let placed =
        |size, topology| simulate(&[nodes.clone(), topology_gang(size, topology)].concat());
    assert_eq!(racks_of(&placed(3, "preferred: [zone, rack]")), ["y-b"]);
    assert_eq!(racks_of(&placed(4, "preferred: [zone, rack]")), ["x-a", "x-b"]);
    assert_eq!(racks_of(&placed(6, "required: zone, preferred: rack")), ["y-b", "y-c"]);
    assert!(placed(9, "required: zone, preferred: rack").running().is_empty());
}

#[test]
fn later_members_join_their_gangs_domain_or_wait() {
    let members = pods("g", 5, |name| pod(name, "gpu: 1").in_gang("g"));
    let pods = simulate(
        &[
            racks(&[("z", "a", 1), ("z", "b", 4), ("z", "c", 2)]),
            vec![binding("g", "topology: {required: rack}")],
            members,
        ]
        .concat(),
    );
    assert_eq!((racks_of(&pods), pods.running().len()), (vec!["z-b"], 4));
    pods.assert_waits("g-4", &["beside its gang, in rack=b"]);
}

#[test]
fn a_job_names_its_topology_in_annotations() {
    let job = job("g", "parallelism: 2", pod("t", "gpu: 1"))
        .in_queue("default")
        .annotate("berth.dev/required-topology", "rack");
    assert_eq!(
        racks_of(&simulate(
            &[racks(&[("z", "a", 1), ("z", "b", 1), ("z", "c", 3)]), vec![job]].concat()
        )),
        ["z-c"]
    );
}

#[test]
fn preemption_clears_one_domain() {
    let busy = |node: &str, priority| {
        pod(&format!("on-{node}"), "gpu: 1").on(node).priority(priority).never_preempting()
    };
    let running = vec![
        busy("z-a-0", -9),
        busy("z-a-1", 5),
        busy("z-b-0", -8),
        busy("z-b-1", -1),
        busy("z-c-0", -7),
    ];
    let run = |topology| {
        simulate(
            &[
                racks(&[("z", "a", 2), ("z", "b", 2), ("z", "c", 1)]),
                running.clone(),
                topology_gang(2, topology),
            ]
            .concat(),
        )
    };
    let required = run("required: rack");
    assert_eq!(
        (required.evicted(), racks_of(&required)),
        (vec!["on-z-b-0", "on-z-b-1"], vec!["z-b"])
    );
    assert_eq!(run("preferred: rack").evicted(), ["on-z-a-0", "on-z-b-0"]);
}

#[test]
fn capacity_is_reserved_in_one_domain() {
    let busy = |node: &str, time| pod(&format!("on-{node}"), "gpu: 1").on(node).lasting(time);
    let running = vec![
        busy("z-a-0", "10s"),
        busy("z-a-1", "900s"),
        busy("z-b-0", "20s"),
        busy("z-b-1", "100s"),
    ];
    let others = pods("s", 2, |name| pod(name, "gpu: 1").at("1s"));
    let objects = [
        racks(&[("z", "a", 2), ("z", "b", 2)]),
        vec![queue("default", "").spec("reserveAfter: 0s")],
        running,
        topology_gang(2, "required: rack"),
        others,
    ]
    .concat();
    assert_eq!(simulate_until("50s", &objects).running_of("s"), 1);
    let end = simulate(&objects);
    assert_eq!((racks_of(&end), end.placed_at("g-0")), (vec!["z-b"], Some("100")));
}

#[test]
fn with_no_room_in_any_domain_the_reason_covers_them_all() {
    let nodes = [
        node("elsewhere", "gpu: 2").label("rack", "a"),
        node("tainted", "gpu: 2").label("rack", "b").spec("taints: [{key: t, effect: NoSchedule}]"),
    ];
    let member = |name: &str| pod(name, "gpu: 1").spec("nodeSelector: {rack: b}");
    simulate(&[&nodes[..], &gang("g", 2, "topology: {required: rack}", member)].concat())
        .assert_waits("g-0", &["0/2 have room", "node selector", "taint"]);
}
