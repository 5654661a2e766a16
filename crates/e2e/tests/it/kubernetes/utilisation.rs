//! Reservations, moves and idle pods on Kubernetes.

use std::time::{Duration, UNIX_EPOCH};

use berth_model::time::{Timestamp, format_moment};
use serde_json::{Value, json};

use super::kubelet::{kubelet_flags, sleeping_pod};
use crate::support::agent::Agent;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

fn starting_in(seconds: u64, name: &str) -> Value {
    let start = format_moment(
        Timestamp::ZERO + UNIX_EPOCH.elapsed().unwrap() + Duration::from_secs(seconds),
    );
    reservation(
        name,
        &format!("queue: vision, start: '{start}', duration: 1h, resources: {{nvidia.com/gpu: 2}}"),
    )
}

#[test]
fn a_reservation_takes_its_room_back_and_a_moved_pods_successor_gets_its_place() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[
        fake_node("first", "gpu: 2"),
        queue("vision", ""),
        berth_pod("borrower", "gpu: 2").priority(0),
    ]);
    kube.until_bound(&["borrower"]);
    kube.create(&[
        starting_in(5, "deadline"),
        berth_pod("owner", "gpu: 2").in_queue("vision").in_reservation("deadline"),
    ]);
    kube.until_condition("reservation deadline", "Ready", "Accepted");
    kube.create(&[starting_in(60, "second")]);
    let refused = kube.until_condition("reservation second", "Ready", "Refused");
    assert!(refused["message"].as_str().unwrap().contains("the earliest start"));
    kube.until_settled("the owner has the room", |pods| pods.bound() == ["owner"]);
    kube.until("it is active", || kube.get("reservation deadline")["status"]["state"] == "Active");
    kube.kubectl("delete reservation second deadline").ok();
    kube.remove("owner");

    let owner = json!({"apiVersion": "example.com/v1", "kind": "Server", "name": "web", "uid": "1", "controller": true});
    let movable = |name| {
        berth_pod(name, "gpu: 1").movable().with(json!({"metadata": {"ownerReferences": [owner]}}))
    };
    kube.create(&[movable("web-0"), berth_pod("filler", "gpu: 1")]);
    kube.until_bound(&["filler", "web-0"]);
    kube.create(&[fake_node("second", "gpu: 2"), berth_pod("fixed", "gpu: 1")]);
    kube.until_bound(&["filler", "fixed", "web-0"]);
    kube.remove("filler");
    let budget =
        object("policy/v1", "PodDisruptionBudget", "all").spec("maxUnavailable: 0, selector: {}");
    kube.create(&[budget]);
    kube.until("Berth knows of the budget", || {
        cluster.run("defrag --dry-run").ok().stdout.contains("No pod may be moved")
    });
    kube.create(&[berth_pod("large", "gpu: 2")]);
    kube.until_waits("large", &["whole GPUs"]);
    kube.kubectl("delete pdb all").ok();
    kube.until_settled("the large pod has the first node", |pods| {
        pods.bound() == ["fixed", "large"]
    });
    kube.create(&[berth_pod("rival", "gpu: 1")]);
    kube.until_waits("rival", &["held"]);
    kube.create(&[movable("web-1")]);
    assert_eq!(kube.until_bound(&["fixed", "large", "web-1"]).node("web-1"), Some("second"));
    cluster.assert_audit_is_clean();
}

#[test]
fn a_kubelets_idle_pod_gets_an_event_and_gives_way() {
    let Some(kube) = Kube::with_crds("--node") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let _agent =
        Agent::joined(&cluster, "lab", &format!("--fake-gpus 1xA100 {}", kubelet_flags(&kube)));
    kube.create(&[queue("lab", "").spec("idle: {for: 1s, action: Evict}")]);
    kube.until_condition("queue lab", "Ready", "Accepted");
    kube.create(&[sleeping_pod("notebook", "gpu: 1").in_queue("lab").idle_after("1s").grace(0)]);
    kube.until_described("pod notebook", &["GpusIdle", "will be evicted"]);
    kube.create(&[sleeping_pod("training", "gpu: 1").in_queue("lab")]);
    kube.until_bound(&["training"]);
}
