//! Idle pods, moves, past usage and reservations on a real ledger.

use rustix::process::Signal;
use serde_json::Value;

use super::metrics::scrape_all;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

fn until_scraped(cluster: &Cluster, line: &str) {
    eventually(line, || scrape_all(cluster).contains(line).then_some(()));
}

fn until_reserved(cluster: &Cluster, what: &str, is_done: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(cluster.get("reservations")[0]["status"].take()).filter(&is_done))
}

#[test]
fn an_idle_gang_is_told_and_gives_way_once_other_work_waits() {
    let cluster = Cluster::start();
    let lab = queue("lab", "").spec("idle: {for: 1s, action: Stop}");
    let idle = gang("idle", 2, "queue: lab", |name| pod(name, "gpu: 1").idle_after("1s").grace(0));
    let half = gang("half", 2, "queue: lab", |name| {
        pod(name, "gpu: 1").idle_after(if name == "half-0" { "0s" } else { "1h" })
    });
    cluster.apply(&[vec![node("n", "gpu: 4"), lab], idle, half].concat());
    let pods = cluster
        .until("the gang is idle", |pods| pods.get("idle-1").to_string().contains("GpusIdle"));
    assert!(!pods.get("half-0").to_string().contains("GpusIdle"));
    for command in ["explain idle-0", "get events", "get pods -o wide"] {
        assert_mentions(
            &cluster.run(command).ok().stdout,
            &["under 1% busy for 1s", "will be stopped"],
        );
    }
    until_scraped(&cluster, "berth_queue_gpus_idle{queue=\"lab\"} 2");

    cluster.apply(&[pod("waiting", "gpu: 1").in_queue("lab").priority(-1)]);
    let pods = cluster.until_running(&["half-0", "half-1", "waiting"]);
    assert_eq!(pods.in_phase("Failed"), ["idle-0", "idle-1"]);
    assert_eq!(pods.get("idle-0")["status"]["reason"], "Idle");
    until_scraped(&cluster, "berth_evictions_total{queue=\"lab\",cause=\"Idle\"} 2");
    cluster.assert_audit_is_clean();
}

#[test]
fn a_moved_pod_gets_its_next_place_although_every_service_is_killed() {
    let cluster = Cluster::start();
    let movable = |name| pod(name, "gpu: 1").movable().grace(3600);
    cluster.apply(&[node("first", "gpu: 2"), movable("a"), pod("filler", "gpu: 1").grace(0)]);
    cluster.until_running(&["a", "filler"]);
    cluster.apply(&[node("second", "gpu: 2"), movable("b")]);
    cluster.until_running(&["a", "b", "filler"]);
    cluster.run("delete pod filler").ok();
    eventually("a move would free a node", || {
        cluster.run("defrag --dry-run").ok().stdout.contains("leave no GPU in use on").then_some(())
    });

    cluster.apply(&[pod("large", "gpu: 2")]);
    cluster.until("a pod is being moved", |pods| {
        pods.0.iter().any(|pod| pod["metadata"]["annotations"]["berth.dev/moves"] == "1")
    });
    for name in cluster.processes() {
        cluster.signal(&name, Signal::KILL);
    }
    let rival = pod("rival", "gpu: 1").priority(9).never_preempting();
    eventually("the gateway is back", || {
        (cluster.try_apply(std::slice::from_ref(&rival)).code == Some(0)).then_some(())
    });
    cluster.settled();
    cluster.sql("UPDATE claims SET leaves_at = now() WHERE leaves_at IS NOT NULL");
    let pods = cluster.until_running(&["a", "b", "large"]);
    assert_eq!((pods.node("a"), pods.evicted().len()), (pods.node("b"), 0));
    assert_mentions(&cluster.run("get events").ok().stdout, &["Moved", "it moves to node"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn past_usage_shows_as_a_standing_and_a_flood_does_not_hold_up_a_colleague() {
    let cluster = Cluster::start_with(1, &[("BERTH_USAGE_HALF_LIFE", "1m")]);
    let [flooder, colleague] = ["flooder", "colleague"]
        .map(|name| cluster.token(&format!("{name} --role user --namespace default")));
    cluster.apply(&[
        node("n", "gpu: 1"),
        queue("lab", "").spec("defaultTime: 1h"),
        queue("unused", ""),
    ]);
    // Nobody gets more turns by giving each pod a name of its own.
    let work = |name: &str| {
        pod(name, "gpu: 1").in_queue("lab").annotate("berth.dev/submitted-by", name).grace(0)
    };
    cluster.run_as(&flooder, "apply -f -", &pods("flood", 50, work)).ok();
    cluster.until_running(&["flood-0"]);
    cluster.run_as(&colleague, "apply -f -", &[work("first-job")]).ok();
    cluster.settled();
    cluster.run("delete pod flood-0").ok();
    cluster.until_running(&["first-job"]);

    until_scraped(&cluster, "berth_queue_standing{queue=\"lab\"} 0.25");
    let table = cluster.run("get queues").ok().stdout;
    let standing = |queue| {
        table.lines().find(|line| line.starts_with(queue)).unwrap().split_whitespace().last()
    };
    assert_eq!((standing("lab"), standing("unused")), (Some("0.25"), Some("1.00")));
}

#[test]
fn a_reservation_is_offered_the_earliest_start_follows_a_failed_node_and_takes_its_room_back() {
    let cluster = Cluster::start();
    cluster.apply(&[node("a", "gpu: 2"), node("b", "gpu: 2"), queue("vision", "")]);
    cluster.apply(&pods("borrower", 2, |name| pod(name, "gpu: 2").priority(9).grace(0)));
    cluster.until_running(&["borrower-0", "borrower-1"]);

    let reserve = |words: &str| {
        cluster.run(&format!("reserve {words} --queue vision --gpus 2 --duration 1h"))
    };
    reserve("deadline --start 4s").ok();
    reserve("deadline").refused(&["exists"]);
    let status = until_reserved(&cluster, "it is listed", |status| status["nodes"][0] == "a");
    let end = status["end"].as_str().unwrap();
    reserve("both --count 2 --start 10m").refused(&[&format!("--start {end}")]);
    assert_mentions(&reserve("both --count 2 --dry-run").ok().stdout, &[end]);
    reserve("three --count 3").refused(&["cannot be kept at any start"]);
    let user = cluster.token("user --role user --namespace default");
    cluster
        .run_as(&user, "reserve mine --queue vision --gpus 1 --duration 1h", &[])
        .refused(&["administrator"]);
    let relative = reservation(
        "soon",
        "queue: vision, start: 2h, duration: 1h, resources: {nvidia.com/gpu: 1}",
    );
    cluster.try_apply(&[relative]).refused(&["spec.start", "berth simulate"]);
    cluster.run("delete queue vision").refused(&["1 Reservation"]);

    cluster.run("cordon a").ok();
    until_reserved(&cluster, "it has moved", |status| status["nodes"][0] == "b");
    cluster.apply(&[pod("owner", "gpu: 2").in_queue("vision").in_reservation("deadline")]);
    let pods = cluster.until("its pod runs", |pods| pods.node("owner") == Some("b"));
    assert_eq!(pods.evicted().len(), 1);
    until_scraped(&cluster, "berth_reservations{state=\"Active\"} 1");
    assert_mentions(
        &cluster.run("get reservations -o wide").ok().stdout,
        &["deadline", "Active", "nvidia.com/gpu=2"],
    );

    cluster.run("delete reservation deadline").ok();
    cluster.run("reserve driver --maintenance --node b --start 1m --duration 1h").ok();
    cluster.until("the node is being emptied", |pods| {
        pods.0.iter().all(|pod| {
            pod["spec"]["nodeName"] != "b" || pod["metadata"]["deletionTimestamp"].is_string()
        })
    });
    cluster.assert_audit_is_clean();
}

#[test]
fn a_start_is_estimated_from_the_pods_that_have_ended() {
    let cluster = Cluster::start();
    cluster.apply(
        &[vec![node("n", "gpu: 4")], pods("past", 4, |name| pod(name, "gpu: 1").lasting("1s"))]
            .concat(),
    );
    cluster.until("they have ended", |pods| pods.in_phase("Succeeded").len() == 4);
    cluster.sql("UPDATE claim_history SET placed_at = ended_at - interval '3 hours'");
    cluster.apply(&[pod("running", "gpu: 1"), pod("waiting", "gpu: 4")]);
    cluster.settled();
    let explanation = cluster.run("explain waiting -o json").json();
    let hours =
        explanation["startsInSeconds"].as_f64().unwrap_or_else(|| panic!("{explanation}")) / 3600.0;
    assert_eq!(hours.round(), 3.0);
}
