//! What a tenant of a Kubernetes cluster cannot get round.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::send;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

fn namespace(name: &str) -> [Value; 2] {
    [object("v1", "Namespace", name), object("v1", "ServiceAccount", &format!("{name}/default"))]
}

#[test]
fn shares_count_toward_a_resource_quota_with_whole_cards() {
    let Some(kube) = Kube::start("--controllers") else { return };
    let (_cluster, _) = kube.berth_with_webhook(&[]);
    let quota = object("v1", "ResourceQuota", "gpus").spec("hard: {requests.nvidia.com/gpu: 2}");
    kube.create(&[fake_node("n", "gpu: 8").card_mib(40_000), quota]);
    kube.until("the quota is counted", || kube.get("quota gpus")["status"]["used"].is_object());
    kube.kubectl_with("create -f -", &berth_pod("greedy", "gpu: 8, milli: 1000").to_string())
        .refused(&["exceeded quota"]);

    // The node has no agent, so a share that is within the quota waits for another reason.
    for (name, limits) in [("compute", "milli: 300"), ("memory", "mib: 24000")] {
        kube.create(&[berth_pod(name, limits)]);
        kube.until_waits(name, &["0/1 nodes fit"]);
    }
    kube.create(&[berth_pod("whole", "gpu: 1")]);
    kube.until_bound(&["whole"]);
    for (name, limits) in [("over", "milli: 101"), ("second", "gpu: 1")] {
        kube.create(&[berth_pod(name, limits)]);
        kube.until_waits(name, &["ResourceQuota \"gpus\""]);
    }
    kube.remove("over compute memory");
    kube.until_bound(&["second", "whole"]);
}

#[test]
fn a_pod_outside_a_queues_namespaces_is_not_charged_to_it() {
    let Some(kube) = Kube::with_crds("") else { return };
    let _cluster = kube.berth(&[]);
    kube.create(&namespace("nlp"));
    kube.create(&[fake_node("n", "gpu: 16"), queue("nlp", "gpu: 8").spec("namespaces: [nlp]")]);
    kube.until("the queue is known", || kube.get("q nlp")["status"].is_object());
    kube.create(&[pod("intruder", "gpu: 8").in_queue("nlp").on("n")]);
    kube.create(&[berth_pod("nlp/member", "gpu: 8").in_queue("nlp")]);
    kube.until_bound(&["intruder", "member"]);
}

#[test]
fn a_pod_cannot_name_its_own_cards() {
    let Some(kube) = Kube::start("") else { return };
    let (_cluster, _) = kube.berth_with_webhook(&[]);
    let all = json!({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]});
    let containers = [
        container("silent", ""),
        container("cardless", "").with(all.clone()),
        container("carded", "gpu: 1").with(all),
    ];
    let forged = r#"[{"container": "carded", "id": "gpu-7", "milli": 1000}]"#;
    let requesting =
        berth_pod("p", "").containers(&containers).annotate("berth.dev/devices", forged);
    let admitted = kube.admitted(&requesting);
    let given = [0, 1, 2].map(|at| admitted["spec"]["containers"][at]["env"][0]["value"].clone());
    assert_eq!(given, [json!("void"), json!("void"), json!(null)]);
    assert_eq!(admitted["metadata"]["annotations"]["berth.dev/devices"], json!(null));

    kube.create(&[fake_node("n", "gpu: 8"), requesting]);
    let allocated = kube.until_bound(&["p"]).devices("p");
    for annotation in [json!(forged), json!(null)] {
        kube.patch(
            "pod p",
            json!({"metadata": {"annotations": {"berth.dev/devices": annotation}}}),
        );
        assert_eq!(kube.pods().devices("p"), allocated);
    }
}

#[test]
fn a_routed_pod_never_passes_its_quota_while_berth_is_away_and_no_other_is_held_up() {
    let Some(kube) = Kube::start("") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[("BERTH_ROUTE_NAMESPACES", "ml,kube-system")]);
    kube.create(&namespace("ml"));
    kube.create(&[object("v1", "ServiceAccount", "kube-system/default")]);
    kube.until("the webhook knows the routes", || {
        kube.get("mutatingwebhookconfiguration berth").to_string().contains(r#"\"ml\""#)
    });
    let routed = pod("ml/routed", "gpu: 1");

    let postgres = cluster.signal("postgres", Signal::STOP);
    let backends = std::fs::read_to_string(format!("/proc/{postgres}/task/{postgres}/children"));
    let backends: Vec<u32> =
        backends.unwrap().split_whitespace().map(|pid| pid.parse().unwrap()).collect();
    for backend in &backends {
        send(*backend, Signal::STOP);
    }
    let without_postgres = kube.kubectl_with("create -o json -f -", &routed.to_string());
    for process in backends.into_iter().chain([postgres]) {
        send(process, Signal::CONT);
    }
    assert_eq!(without_postgres.json()["spec"]["schedulerName"], "berth");

    cluster.down().ok();
    for blocked in
        [pod("ml/late", "gpu: 1"), berth_pod("share", "milli: 1"), berth_pod("cardless", "")]
    {
        kube.kubectl_with("create -f -", &blocked.to_string()).refused(&["routed-pods.berth.dev"]);
    }
    kube.create(&[pod("web", ""), pod("kube-system/dns", ""), berth_pod("whole", "gpu: 1")]);
    kube.patch("pod routed -n ml", json!({"metadata": {"labels": {"still": "editable"}}}));
}
