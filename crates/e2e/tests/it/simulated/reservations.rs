//! Reservations for groups that have waited long, and backfill.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::trace::{self, Mix};
use crate::support::{Pods, simulate, simulate_until, try_simulate};

fn reserve_after(after: &str) -> Value {
    queue("default", "").spec(&format!("reserveAfter: {after}"))
}

/// A pod that runs for `time`, but declares no duration to the scheduler.
fn undeclared(name: &str, limits: &str, time: &str) -> Value {
    pod(name, limits).annotate("berth.dev/runs-for", time)
}

#[test]
fn small_jobs_do_not_starve_a_large_one() {
    let small = (0..100)
        .map(|at| pod(&format!("s-{at}"), "gpu: 1").lasting("80s").at(&format!("{}s", at * 10)));
    let large = gang("g", 8, "", |name| {
        pod(name, "gpu: 1").priority(9).never_preempting().at("100s").lasting("5s")
    });
    let objects =
        [vec![node("n", "gpu: 8"), reserve_after("65s")], small.collect(), large].concat();
    // At 165s the last job to have started did so at 160s.
    assert_eq!(simulate(&objects).placed_at("g-0"), Some("240"));
    let without = Pods(try_simulate(lines(&objects), &["--hold-percent", "0"]).items());
    assert_eq!(without.placed_at("g-0"), Some("1070"));
}

#[test]
fn the_capacity_that_frees_soonest_is_reserved_and_only_that() {
    let busy = |name, node, time| pod(name, "gpu: 3").on(node).lasting(time);
    let setup = [
        node("late", "gpu: 4"),
        node("soon", "gpu: 4"),
        reserve_after("10s"),
        busy("x", "late", "500s"),
        busy("y", "soon", "100s"),
    ];
    let objects = [
        &setup[..],
        &[pod("large", "gpu: 4")],
        &pods("s", 2, |name| pod(name, "gpu: 1").at("20s")),
    ]
    .concat();
    let during = simulate_until("50s", &objects);
    during.assert_waits(
        "large",
        &["needs 4 whole GPUs, most free 1", "room is held for it on node soon"],
    );
    assert_eq!(during.node("s-0"), Some("late"));
    during.assert_waits("s-1", &["node soon that is held", "under 50s"]);
    assert_eq!(simulate(&objects).placed_at("large"), Some("100"));
}

#[test]
fn only_a_pod_that_ends_in_time_is_backfilled() {
    let setup = [
        node("n", "gpu: 4"),
        reserve_after("10s"),
        pod("busy", "gpu: 1").lasting("100s"),
        pod("large", "gpu: 4").lasting("1s"),
    ];
    let late = |name, at| pod(name, "gpu: 1").at(at);
    let others = [
        late("endless", "20s"),
        late("long", "20s").lasting("81s"),
        late("exact", "20s").lasting("80s"),
        late("short", "50s").lasting("5s"),
    ];
    let pods = simulate(&[&setup[..], &others].concat());
    assert_eq!(
        ["exact", "short", "large", "long", "endless"].map(|name| pods.placed_at(name).unwrap()),
        ["20", "50", "100", "101", "101"]
    );
}

#[test]
fn a_backfill_that_overruns_is_evicted() {
    let overrunning =
        pod("liar", "gpu: 1").at("20s").lasting("30s").annotate("berth.dev/runs-for", "1h");
    let pods = simulate_until(
        "200s",
        &[
            node("n", "gpu: 2"),
            reserve_after("10s"),
            pod("busy", "gpu: 1").lasting("100s"),
            pod("large", "gpu: 2"),
            overrunning,
        ],
    );
    assert_eq!((pods.placed_at("large"), pods.evicted()), (Some("100"), vec!["liar"]));
}

#[test]
fn backfill_cannot_outstay_a_preemptor_nor_enter_if_it_cannot_be_evicted() {
    let overrunning =
        pod("liar", "gpu: 1").at("20s").lasting("5s").annotate("berth.dev/runs-for", "1h");
    let setup = [
        node("n", "gpu: 2"),
        pod("low", "gpu: 1").grace(30),
        pod("large", "gpu: 2").priority(9).at("10s"),
    ];
    for (overrunning, evicted) in
        [(overrunning.clone(), &["liar", "low"][..]), (overrunning.non_preemptible(), &["low"])]
    {
        let pods = simulate(&[&setup[..], &[overrunning]].concat());
        assert_eq!((pods.placed_at("large"), &pods.evicted()[..]), (Some("40"), evicted));
    }
}

#[test]
fn a_reservation_that_has_been_overridden_settles() {
    let running = [pod("a", "gpu: 3").lasting("50s"), pod("b", "gpu: 4").lasting("100s")];
    let late = pod("late", "gpu: 1").priority(1).at("20s").lasting("1h");
    let pods = simulate(
        &[
            &[node("n", "gpu: 8"), reserve_after("10s")],
            &running[..],
            &[pod("large", "gpu: 4"), late],
        ]
        .concat(),
    );
    assert_eq!((pods.placed_at("late"), pods.placed_at("large")), (Some("20"), Some("100")));
}

#[test]
fn a_group_that_can_never_fit_or_that_its_limit_blocks_reserves_nothing() {
    let setup = [
        node("n", "gpu: 4"),
        reserve_after("0s"),
        pod("busy", "gpu: 2"),
        pod("late", "gpu: 1").at("1h"),
    ];
    let blocked = [
        vec![pod("huge", "gpu: 5")],
        gang("g", 2, "", |name| pod(name, "gpu: 3")),
        vec![queue("q", "gpu: 3").spec("reserveAfter: 0s"), pod("barred", "gpu: 4").in_queue("q")],
    ];
    for case in blocked {
        assert_eq!(simulate(&[&setup[..], &case].concat()).placed_at("late"), Some("3600"));
    }
}

#[test]
fn the_total_reserved_is_bounded_and_the_oldest_is_not_passed_over() {
    let cluster = [
        pods("n", 200, |name| node(name, "gpu: 2")),
        (0..200).map(|at| pod(&format!("b-{at}"), "gpu: 1").on(&format!("n-{at}"))).collect(),
    ]
    .concat();
    let reserved = |waiting: Vec<Value>| {
        let pods = simulate(&[cluster.clone(), waiting].concat());
        let is_reserved = |pod: &&Value| {
            pod["status"]["conditions"][0]["message"]
                .as_str()
                .is_some_and(|why| why.contains("held for it"))
        };
        pods.0
            .iter()
            .filter(is_reserved)
            .map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let pairs = |count| pods("p", count, |name| pod(name, "gpu: 2"));
    let large = || gang("g", 10, "", |name| pod(name, "gpu: 2"));
    assert_eq!(reserved(pairs(9)), ["p-0", "p-1", "p-2", "p-3"]);
    assert_eq!(reserved([large(), pairs(9)].concat()).len(), 10);
    assert_eq!(reserved([pairs(1), large(), vec![pod("behind", "gpu: 2")]].concat()), ["p-0"]);
}

#[test]
fn a_group_with_a_reservation_starts_wherever_it_first_fits() {
    let early =
        pod("early", "gpu: 1").on("b").lasting("900s").annotate("berth.dev/runs-for", "50s");
    let setup = [
        node("a", "gpu: 2"),
        node("b", "gpu: 2"),
        reserve_after("0s"),
        pod("x", "gpu: 1").on("a").lasting("100s"),
        early,
    ];
    let pods = simulate(
        &[&setup[..], &[pod("large", "gpu: 2"), pod("small", "gpu: 1").at("50s")]].concat(),
    );
    assert_eq!(
        (pods.node("large"), pods.placed_at("large"), pods.placed_at("small")),
        (Some("b"), Some("50"), Some("50"))
    );
}

#[test]
fn a_reservation_moves_when_work_ends_early() {
    let on_a = pods("a", 2, |name| undeclared(name, "gpu: 1", "1000s").on("a"));
    let on_b = ["10s", "20s", "200s"]
        .iter()
        .enumerate()
        .map(|(at, time)| undeclared(&format!("b-{at}"), "gpu: 1", time).on("b"));
    let objects = [
        vec![
            node("a", "gpu: 3"),
            node("b", "gpu: 3"),
            reserve_after("0s"),
            pod("large", "gpu: 3"),
            pod("small", "gpu: 1").at("30s"),
        ],
        on_a,
        on_b.collect(),
    ]
    .concat();
    simulate_until("15s", &objects).assert_waits("large", &["held for it on node a"]);
    simulate_until("25s", &objects).assert_waits("large", &["held for it on node b"]);
    let end = simulate(&objects);
    assert_eq!((end.placed_at("large"), end.node("small")), (Some("200"), Some("a")));
}

#[test]
fn a_reservation_gives_way_to_whoever_outranks_its_group() {
    let setup = [
        node("n", "gpu: 4"),
        reserve_after("0s"),
        guaranteed_queue("own", "gpu: 1", ""),
        pod("busy", "gpu: 1").non_preemptible(),
        pod("large", "gpu: 4"),
    ];
    let late = |name| pod(name, "gpu: 1").at("10s");
    let pods = simulate(
        &[&setup[..], &[late("equal"), late("higher").priority(1), late("owner").in_queue("own")]]
            .concat(),
    );
    assert_eq!(pods.running(), ["busy", "higher", "owner"]);
}

#[test]
fn reservations_shorten_the_longest_waits_in_the_queue_protocol() {
    let folder = tempfile::tempdir().unwrap();
    let nodes = folder.path().join("nodes.csv");
    std::fs::write(&nodes, trace::nodes(30)).unwrap();
    let flags = [
        "-f",
        nodes.to_str().unwrap(),
        "--protocol",
        "queue",
        "--load",
        "88",
        "--hold-percent",
        "0,2",
        "--seeds",
        "2",
    ];
    let results = try_simulate(trace::pods(2000, Mix::Lab), &flags).json()["results"].take();
    let p99 = |at: usize| results[at]["largestP99WaitSeconds"].as_f64().unwrap();
    assert!(p99(1) < p99(0) / 2.0, "{results:#}");
}

#[test]
fn a_reservation_ends_once_a_higher_priority_has_used_up_its_quota() {
    let objects = [
        node("n", "gpu: 4"),
        node("small", "gpu: 1"),
        queue("q", "gpu: 4").spec("reserveAfter: 0s"),
        pod("other", "gpu: 1").on("n").non_preemptible(),
        pod("large", "gpu: 4").in_queue("q"),
        pod("behind", "gpu: 2").in_queue("q").at("1s"),
        pod("urgent", "gpu: 1").in_queue("q").priority(5).at("10s"),
        pod("last", "").at("100s"),
    ];
    assert_eq!(simulate(&objects).placed_at("behind"), Some("10"));
}
