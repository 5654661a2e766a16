//! Kubernetes' own PodGroup. The lab's Kubernetes is too old for it, so a proxy stands in.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::foreign::crd;
use crate::support::Pods;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

const STORED_GROUP: &str = "scheduling.example.com";
/// Kubernetes 1.37 serves both, so Berth sees each group twice.
const VERSIONS: [&str; 2] = ["v1beta1", "v1alpha3"];

fn definition() -> Value {
    let mut definition = crd(STORED_GROUP, VERSIONS[0], "PodGroup");
    let stored = definition["spec"]["versions"][0].clone();
    let other = stored.clone().with(json!({"name": VERSIONS[1], "storage": false}));
    definition["spec"]["versions"] = json!([stored, other]);
    definition
}

#[test]
fn it_is_one_gang_in_its_queue_and_its_zone_and_returns_whole() {
    let Some(kube) = Kube::with_crds("") else { return };
    kube.define(&[definition()]);
    let (_proxy, _, kubeconfig) = kube.behind_proxy("newer_api_server.py");
    let cluster = kube.berth(&[("BERTH_KUBECONFIG", &kubeconfig)]);
    let in_zone =
        |zone: &str, count| pods(zone, count, |name| fake_node(name, "gpu: 1").label("zone", zone));
    let group = object(&format!("{STORED_GROUP}/{}", VERSIONS[0]), "PodGroup", "trio")
        .in_queue("team")
        .spec("schedulingPolicy: {gang: {minCount: 3}}, schedulingConstraints: {topology: [{key: zone}]}");
    let members =
        pods("trio", 3, |name| berth_pod(name, "gpu: 1").annotate("example.com/pod-group", "trio"));
    let runs_in_zone_b = |pods: &Pods| {
        pods.bound().len() == 3
            && pods.bound().iter().all(|name| pods.node(name).unwrap().starts_with("b-"))
    };
    let until_charged = || {
        kube.until("the queue is charged", || {
            kube.get("queue team")["status"]["used"]["nvidia.com/gpu"] == "3"
        });
    };

    // Four GPUs are free, but no zone has three.
    kube.create(&[in_zone("a", 2), in_zone("b", 2)].concat());
    kube.create(&[queue("team", "gpu: 3"), priority_class("high", 9), group]);
    kube.create(&members);
    kube.until_waits("trio-2", &["zone"]);
    kube.create(&in_zone("b", 3)[2..]);
    cluster.signal("kube-bridge", Signal::KILL);
    kube.until_pods("the gang runs in one zone", runs_in_zone_b);
    until_charged();

    kube.create(&[berth_pod("urgent", "gpu: 1").in_queue("team").spec("priorityClassName: high")]);
    kube.until_pods("the eviction begins", |pods| !pods.terminating().is_empty());
    cluster.signal("kube-bridge", Signal::KILL);
    kube.until_settled("the gang is evicted whole", |pods| {
        pods.0.len() == 1 && pods.bound() == ["urgent"]
    });

    // Its controller makes the pods again.
    kube.create(&members);
    kube.until_waits("trio-2", &["limit"]);
    kube.remove("urgent");
    kube.until_pods("the gang returns whole", runs_in_zone_b);
    until_charged();
    cluster.assert_audit_is_clean();
}
