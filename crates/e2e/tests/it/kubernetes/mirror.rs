//! The ledger follows whatever happens in Kubernetes.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::assert_mentions;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

#[test]
fn with_no_crds_it_schedules_beside_other_schedulers_and_says_what_is_off() {
    let Some(kube) = Kube::start("") else { return };
    kube.create(&[
        fake_node("n", "cpu: 4, gpu: 2"),
        pod("theirs", "gpu: 1").on("n"),
        pod("not-ours", "gpu: 1"),
    ]);
    let secret =
        berth_pod("first", "gpu: 1")
            .containers(&[container("main", "gpu: 1")
                .with(json!({"env": [{"name": "KEY", "value": "hunter2"}]}))]);
    kube.create(&[secret, berth_pod("second", "gpu: 1")]);
    let cluster = kube.berth(&[]);
    kube.until_bound(&["first", "theirs"]);
    kube.until_waits("second", &["nvidia.com/gpu"]);
    kube.until("status has notes", || cluster.status()["kubernetes"]["notes"][0].is_string());
    assert_mentions(
        &cluster.run("status").ok().stdout,
        &["mirrored by kube-bridge", "queues.berth.dev is not served", "berth crds"],
    );
    assert!(!cluster.run("get pods -o json").ok().stdout.contains("hunter2"));

    let gated = "schedulingGates: [{name: example.com/hold}]";
    let with_resource_claim = "resourceClaims: [{name: gpu, resourceClaimName: gpu}]";
    kube.create(&[
        berth_pod("gated", "cpu: 1").spec(gated),
        berth_pod("claiming", "cpu: 1").spec(with_resource_claim),
        berth_pod("share", "milli: 500"),
    ]);
    kube.until_waits("claiming", &["ResourceClaim"]);
    assert_eq!(kube.until_waits("share", &["webhook"]).node("gated"), None);
    kube.patch("pod gated", json!({"spec": {"schedulingGates": null}}));
    kube.until_bound(&["first", "gated", "theirs"]);

    // Once installed, the CRDs take effect without a restart.
    kube.kubectl_with("create -f -", &berth_kube::crds()).ok();
    kube.until("nothing is off", || cluster.status()["kubernetes"]["notes"] == json!([]));
}

#[test]
fn a_quota_counts_a_limit_that_has_no_request_and_follows_a_resize() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[]);
    let defaults = object("v1", "LimitRange", "defaults")
        .spec("limits: [{type: Container, defaultRequest: {cpu: 1}}]");
    kube.create(&[fake_node("n", "cpu: 16"), queue("q", "cpu: 4"), defaults]);
    kube.create(&[berth_pod("a", "cpu: 3").in_queue("q"), berth_pod("b", "cpu: 3").in_queue("q")]);
    kube.until_bound(&["a"]);
    kube.until_waits("b", &["queue \"q\"", "cpu"]);

    let applied = |cpu: &str| {
        let status = json!({"name": "main", "image": "x", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {}}, "resources": {"requests": {"cpu": cpu}}});
        kube.patch(
            "pod a --subresource status",
            json!({"status": {"phase": "Running", "containerStatuses": [status]}}),
        );
    };
    applied("3");
    let smaller =
        json!({"name": "main", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "1"}}});
    kube.patch("pod a --subresource resize", json!({"spec": {"containers": [smaller]}}));
    kube.create(&[berth_pod("later", "cpu: 1")]);
    // The resize has reached the ledger by now, and the kubelet has yet to apply it.
    kube.until_bound(&["a", "later"]);
    assert_eq!(cluster.get("nodes")[0]["status"]["allocated"]["cpu"], "4");
    applied("1");
    kube.until_bound(&["a", "b", "later"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_terminating_pod_keeps_its_cards_until_it_has_gone() {
    let Some(kube) = Kube::start("") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[fake_node("n", "gpu: 8"), berth_pod("a", "gpu: 8").grace(60)]);
    kube.until_bound(&["a"]);
    kube.kubectl("delete pod a --wait=false --grace-period 1").ok();
    kube.create(&[berth_pod("b", "gpu: 8")]);
    kube.until("its grace period is long over", || cluster.count("SELECT count(*) FROM claims WHERE leaves_at < now() - interval '2 s' OR state = 'releasing' AND placed_at < now() - interval '4 s'") == 1);
    kube.until_waits("b", &["nvidia.com/gpu"]);
    kube.remove("a");
    kube.until_bound(&["b"]);
}

#[test]
fn what_changed_while_no_bridge_watched_is_repaired() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[
        fake_node("n", "gpu: 8"),
        fake_node("old", "cpu: 1"),
        queue("old", ""),
        berth_pod("ghost", "gpu: 7"),
        berth_pod("web-0", "gpu: 1"),
    ]);
    let first = kube.until_bound(&["ghost", "web-0"]).get("web-0")["metadata"]["uid"].clone();
    cluster.down().ok();
    kube.remove("ghost web-0");
    kube.kubectl("delete node/old queue/old").ok();
    kube.create(&[berth_pod("web-0", "gpu: 1"), berth_pod("next", "gpu: 7")]);
    cluster.up().ok();
    let second = kube.until_bound(&["next", "web-0"]).get("web-0")["metadata"]["uid"].clone();
    assert_ne!(first, second);
    assert_eq!(cluster.until_running(&["next", "web-0"]).get("web-0")["metadata"]["uid"], second);
    kube.until("the node and the queue have gone", || {
        cluster.status()["nodes"] == 1 && cluster.status()["queues"] == 1
    });

    // The reverse: a ledger that has lost its rows is filled again from Kubernetes.
    cluster.sql("TRUNCATE pods, claims, devices, node_books; DELETE FROM objects WHERE kind = 'Node'; UPDATE queue_books SET used = '{}'; UPDATE tallies SET nodes = 0, gpus = 0, pending = 0");
    cluster.signal("postgres", Signal::INT);
    cluster.until_running(&["next", "web-0"]);
    kube.create(&[berth_pod("extra", "gpu: 1")]);
    kube.until_waits("extra", &["nvidia.com/gpu"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn pods_whose_owners_must_first_be_fetched_are_repaired_too() {
    let Some(kube) = Kube::start("") else { return };
    let cluster = kube.berth(&[]);
    let owned = |name: &str, limits| {
        kube.kubectl(&format!("create configmap {name}")).ok();
        let uid = kube.get(&format!("configmap {name}"))["metadata"]["uid"].clone();
        let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": uid, "controller": true});
        berth_pod(name, limits).with(json!({"metadata": {"ownerReferences": [owner]}}))
    };
    kube.create(&[fake_node("n", "gpu: 2"), owned("ends", "gpu: 2")]);
    kube.until_bound(&["ends"]);
    cluster.down().ok();
    let ended = json!({"status": {"phase": "Succeeded"}});
    kube.send(berth_kube::Call::merge(
        berth_kube::resources::POD.path("default", "ends") + "/status",
        ended,
    ))
    .unwrap();
    kube.create(&[
        fake_node("new", "gpu: 4"),
        owned("runs", "gpu: 4").on("new"),
        berth_pod("large", "gpu: 4"),
        berth_pod("small", "gpu: 2"),
    ]);
    cluster.up().ok();
    cluster.until_running(&["runs", "small"]);
    kube.until_waits("large", &["nvidia.com/gpu"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_pod_that_is_replaced_under_its_name_while_it_is_placed_blocks_nothing() {
    let Some(kube) = Kube::start("") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[fake_node("n", "gpu: 1")]);
    let path = berth_kube::resources::POD.path("default", "web-0");
    for _ in 0..40 {
        kube.create_quickly(&[berth_pod("web-0", "gpu: 1")]);
        kube.send(berth_kube::Call::delete(path.clone(), json!({"gracePeriodSeconds": 0})))
            .unwrap();
    }
    kube.create_quickly(&[berth_pod("web-0", "gpu: 1")]);
    let uid = kube.until_bound(&["web-0"]).get("web-0")["metadata"]["uid"].clone();
    assert_eq!(cluster.until_running(&["web-0"]).get("web-0")["metadata"]["uid"], uid);
    assert_eq!(cluster.count("SELECT count(*) FROM claims"), 1);
    cluster.assert_audit_is_clean();
}

/// The API server answers 503 for an aggregated API whose service is missing.
#[test]
fn an_owner_whose_api_is_away_keeps_no_other_from_being_read() {
    let Some(kube) = Kube::start("") else { return };
    let _cluster = kube.berth(&[]);
    let away = object("apiregistration.k8s.io/v1", "APIService", "v1.away.example.com").spec(
        "group: away.example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1, service: {namespace: default, name: missing}",
    );
    let owned_by = |name: &str, api_version: &str, kind: &str, uid: Value| {
        let owner = json!({"apiVersion": api_version, "kind": kind, "name": "owner", "uid": uid, "controller": true});
        berth_pod(name, "gpu: 1").with(json!({"metadata": {"ownerReferences": [owner]}}))
    };
    kube.kubectl("create configmap owner").ok();
    let uid = kube.get("configmap owner")["metadata"]["uid"].clone();
    kube.create(&[fake_node("n", "gpu: 100"), away]);
    let stuck = pods("stuck", 1, |name| {
        owned_by(name, "away.example.com/v1", "Thing", json!(uuid::Uuid::now_v7()))
    });
    kube.create_quickly(&stuck);
    kube.create_quickly(&[owned_by("other", "v1", "ConfigMap", uid)]);
    kube.until_pods("the other is bound", |pods| pods.node("other").is_some());
}

#[test]
fn routes_without_a_webhook_are_warned_of() {
    let Some(kube) = Kube::start("") else { return };
    let cluster = kube.berth(&[("BERTH_ROUTE_NAMESPACES", "ml")]);
    cluster.down().ok();
    assert_mentions(&cluster.up().ok().stderr, &["only the admission webhook routes pods"]);
}
