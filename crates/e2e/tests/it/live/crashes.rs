//! Any process can be killed at any moment.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::{Cluster, is_alive, send};
use crate::support::faults::{Containers, FaultTarget, run_with_faults};
use crate::support::objects::*;
use crate::support::recount::recount;
use crate::support::trace::{self, Mix};
use crate::support::{Pods, eventually};

/// Each placed pod's UID, node and cards.
#[derive(Default)]
struct Placements(BTreeMap<String, String>);

impl Placements {
    /// Panics if a pod that was placed before has gone or moved.
    fn update(&mut self, pods: &Pods) {
        let placed = pods.0.iter().filter(|pod| pod["spec"]["nodeName"].is_string()).map(|pod| {
            let place = json!([
                pod["metadata"]["uid"],
                pod["spec"]["nodeName"],
                pod["metadata"]["annotations"]["berth.dev/devices"]
            ]);
            (pod["metadata"]["name"].to_string(), place.to_string())
        });
        let before = std::mem::replace(&mut self.0, placed.collect());
        for (name, place) in before {
            assert_eq!(self.0.get(&name), Some(&place), "{name} moved");
        }
    }
}

/// Small batches, so that a kill lands among the commits.
fn start() -> Cluster {
    Cluster::start_with(2, &[("BERTH_BATCH_SIZE", "4")])
}

/// Splits a pod list into several, each with the header.
fn in_pieces(csv: &str, pieces: usize) -> Vec<String> {
    let lines: Vec<&str> = csv.lines().collect();
    lines[1..]
        .chunks((lines.len() - 1).div_ceil(pieces))
        .map(|rows| format!("{}\n{}\n", lines[0], rows.join("\n")))
        .collect()
}

#[test]
fn killing_any_process_mid_run_loses_and_moves_nothing() {
    let cluster = start();
    let mut placements = Placements::default();
    let nodes = trace::nodes(120);
    let pods = trace::pods(1200, Mix::Lab);
    cluster.apply_text(&nodes).ok();
    let victims = cluster.processes();
    for (victim, piece) in victims.iter().zip(in_pieces(&pods, victims.len())) {
        cluster.apply_text(&piece).ok();
        cluster.signal(victim, Signal::KILL);
        placements.update(&cluster.until("the gateway answers", |_| true));
    }
    cluster.until_decided();
    let end = cluster.settled();
    placements.update(&end);
    assert!(recount(&nodes, &pods, &end.0) > 0.92);
    cluster.assert_audit_is_clean();
}

#[test]
fn killing_everything_at_once_loses_and_moves_nothing() {
    let cluster = start();
    let mut placements = Placements::default();
    let nodes = trace::nodes(120);
    let pods = trace::pods(1200, Mix::Lab);
    cluster.apply_text(&nodes).ok();
    let supervised = cluster.processes();
    let everything = [vec!["supervisor".to_owned()], supervised.clone()].concat();
    for (victims, piece) in
        [&supervised[..], &everything, &everything[..1]].into_iter().zip(in_pieces(&pods, 3))
    {
        cluster.apply_text(&piece).ok();
        placements.update(&cluster.pods());
        for victim in victims {
            send(cluster.pid(victim), Signal::KILL);
        }
        cluster.up().ok();
        placements.update(&cluster.pods());
    }
    placements.update(&cluster.settled());

    for victim in &everything {
        send(cluster.pid(victim), Signal::KILL);
    }
    cluster.up().ok();
    let end = cluster.settled();
    placements.update(&end);
    assert!(recount(&nodes, &pods, &end.0) > 0.92);
    cluster.assert_audit_is_clean();
}

#[test]
fn an_apply_goes_through_whole_when_a_process_on_its_path_is_killed() {
    let cluster = Cluster::start();
    for (round, victim) in
        ["gateway", "pod-assignment", "device-registry", "queue-binding", "nats", "postgres"]
            .into_iter()
            .enumerate()
    {
        let objects =
            [vec![node(victim, "cpu: 1")], pods(victim, 100, |name| pod(name, ""))].concat();
        // The publication blocks on this lock, so the kill is sure to come in the middle of the call.
        let lock = cluster.open_transaction("LOCK TABLE calls");
        std::thread::scope(|scope| {
            let apply = scope.spawn(|| cluster.try_apply(&objects));
            eventually("the call is under way", || {
                (cluster.count("SELECT count(*) FROM staged WHERE prepared IS NOT NULL") >= 2)
                    .then_some(())
            });
            cluster.signal(victim, Signal::KILL);
            drop(lock);
            apply.join().unwrap().ok();
        });
        assert_eq!(
            (cluster.get("pods").len(), cluster.get("nodes").len()),
            (100 * (round + 1), round + 1)
        );
        cluster.sql("DELETE FROM staged");
    }
    assert_eq!(cluster.settled().running().len(), 600);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_restart_revives_no_finished_work() {
    let cluster = Cluster::start();
    let in_queue = |name, limits| job(name, "backoffLimit: 0", pod("t", limits)).in_queue("q");
    let objects = [
        node("n", "gpu: 2"),
        node("lost", "gpu: 1").label("fate", "lost"),
        queue("q", "gpu: 2"),
        in_queue("fails", "gpu: 1").spec("template: {spec: {nodeSelector: {fate: lost}}}"),
        in_queue("succeeds", "gpu: 1").lasting("10ms"),
    ];
    cluster.apply(&objects);
    cluster.until("one has succeeded", |pods| {
        pods.in_phase("Succeeded").len() == 1 && pods.running().len() == 1
    });
    cluster.run("delete node lost --force").ok();
    cluster.down().ok();
    cluster.up().ok();

    cluster.apply(&objects);
    assert_eq!(cluster.get("queue q")[0]["status"]["used"], json!({"nvidia.com/gpu": "0"}));
    cluster.apply(&[in_queue("new", "gpu: 2")]);
    let pods = cluster.until_running(&["new-0"]);
    assert_eq!(
        (pods.in_phase("Succeeded"), pods.in_phase("Failed"), pods.0.len()),
        (vec!["succeeds-0"], vec!["fails-0"], 3)
    );
}

#[test]
fn a_standby_takes_over_from_a_frozen_leader_whose_return_does_no_harm() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 2"), pod("a", "gpu: 1")]);
    let mut standby = cluster.spawn("serve queue-binding", "standby");
    let frozen = cluster.signal("queue-binding", Signal::STOP);
    eventually("the standby leads", || (cluster.status()["leader"] == "standby").then_some(()));
    cluster.apply(&[pod("b", "gpu: 1"), pod("c", "gpu: 1")]);
    cluster.until_running(&["a", "b"]);

    send(frozen, Signal::CONT);
    send(standby.0.id(), Signal::TERM);
    assert!(standby.0.wait().unwrap().success());
    cluster.run("delete pod a").ok();
    cluster.until_running(&["b", "c"]);
    assert!(is_alive(frozen));
    cluster.assert_audit_is_clean();
}

#[test]
fn a_write_whose_notification_is_lost_is_still_acted_on() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 1"), pod("a", "gpu: 1").lasting("1h"), pod("b", "gpu: 1")]);
    assert_eq!(cluster.settled().running(), ["a"]);
    // Straight through the ledger, so that no notification is sent.
    let ledger = cluster.ledger();
    cluster.sql("UPDATE claims SET ends_at = now()");
    cluster.runtime.block_on(ledger.run_due()).unwrap();
    cluster.until_running(&["b"]);
}

#[test]
fn through_every_kind_of_fault_under_load_nothing_is_lost_overcommitted_or_split() {
    let report = run_with_faults(&Cluster::start_with(2, &[]), 18, 1);
    assert!(report.acknowledged_pods > 0, "{:?}", report.recoveries);
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn through_partitions_a_full_disk_and_a_failover_nothing_is_lost_overcommitted_or_split() {
    let Some(target) = Containers::start() else { return };
    let report = run_with_faults(&target, target.faults().len(), 1);
    println!("{:.1?}", report.recoveries);
    assert!(report.acknowledged_pods > 0);
}
