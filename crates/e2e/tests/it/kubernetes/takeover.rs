//! Work that Kueue and Volcano have left behind. Neither runs here.

use serde_json::{Value, json};

use super::foreign::crd;
use crate::support::kube::{Kube, fake_node};
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, run};

const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";

fn pod_group(name: &str, gpus: u32) -> Value {
    object("scheduling.volcano.sh/v1beta1", "PodGroup", name)
        .spec(&format!("queue: team, minMember: 1, minResources: {{nvidia.com/gpu: {gpus}}}"))
}

#[test]
fn running_pending_gated_and_suspended_work_is_listed_and_then_adopted() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    kube.define(&[
        crd("scheduling.volcano.sh", "v1beta1", "PodGroup"),
        crd("kueue.x-k8s.io", "v1beta1", "Workload"),
    ]);
    let of_volcano = |name| {
        pod(name, "gpu: 1")
            .spec("schedulerName: volcano")
            .annotate("scheduling.k8s.io/group-name", name)
    };
    let of_kueue = |name, spec| {
        job(name, spec, pod("", "gpu: 1").spec("restartPolicy: Never")).label(KUEUE_QUEUE, "local")
    };
    let gated = pod("gated", "gpu: 1")
        .label(KUEUE_QUEUE, "local")
        .spec("schedulingGates: [{name: kueue.x-k8s.io/admission}]")
        .with(json!({"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}}));
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Render", "name": "film", "uid": uuid::Uuid::now_v7()});
    kube.create(&[
        fake_node("n", "gpu: 8"),
        queue("team", "gpu: 6").spec("localQueues: [{namespace: default, name: local}]"),
        pod_group("old", 1).with(json!({"status": {"phase": "Running"}})),
        of_volcano("old").on("n"),
        pod_group("pending", 1),
        of_volcano("pending"),
        of_kueue("admitted", "suspend: false").spec("template: {spec: {nodeName: 'n'}}"),
        of_kueue("suspended", "suspend: true"),
        gated,
        object("kueue.x-k8s.io/v1beta1", "Workload", "film")
            .with(json!({"metadata": {"ownerReferences": [owner]}})),
    ]);
    kube.until_pods("the admitted Job runs", |pods| pods.bound().len() == 2);

    let shadow = |flags: &[&str]| {
        run(berth().args(["shadow", "--kubeconfig", &kube.variable("KUBECONFIG")]).args(flags), "")
    };
    let found = shadow(&["-o", "json"]).json();
    assert_eq!(found["takeover"]["routeSchedulers"], json!(["volcano"]));
    assert_eq!(found["takeover"]["routeNamespaces"], json!(["default"]));
    assert_eq!(found["takeover"]["notAdopted"].as_array().unwrap().len(), 1);
    assert_mentions(
        &shadow(&[]).ok().stdout,
        &["Render default/film", "add a row", "default/job-suspended.0"],
    );

    // This Berth starts before its webhook is registered, so the Job is held meanwhile.
    kube.kubectl("annotate job suspended berth.dev/hold=true").ok();
    let (cluster, _) = kube.berth_with_webhook(&[
        ("BERTH_KUBECONFIG", &kube.bridge_kubeconfig(json!({}))),
        ("BERTH_ROUTE_SCHEDULERS", "volcano"),
        ("BERTH_ROUTE_NAMESPACES", "default"),
    ]);
    kube.kubectl("annotate job suspended berth.dev/hold-").ok();
    let pods = kube.until_pods("all five run", |pods| pods.bound().len() == 5);
    assert_eq!(pods.get("gated")["metadata"]["finalizers"], json!(null));
    kube.until("all are charged to their queue", || {
        kube.get("q team")["status"]["used"]["nvidia.com/gpu"] == "5"
    });

    // Kueue's users do not suspend their Jobs themselves.
    let labelled = object("v1", "Namespace", "labelled").label("berth.dev/route", "true");
    kube.create(&[labelled, object("v1", "Namespace", "other")]);
    for (name, is_suspended) in [("new", true), ("labelled/new", true), ("other/new", false)] {
        assert_eq!(
            kube.admitted(&of_kueue(name, "suspend: false"))["spec"]["suspend"],
            is_suspended,
            "{name}"
        );
    }

    let phase = |name: &str| kube.get(&format!("podgroup {name}"))["status"]["phase"].clone();
    kube.create(&[pod_group("large", 2), pod_group("small", 1)]);
    kube.until("only the small group is let in", || {
        phase("small") == "Inqueue" && phase("large") == "Pending"
    });
    kube.until("a group shows that it runs", || phase("pending") == "Running");
    kube.set_phase("old", "Succeeded");
    kube.set_phase("pending", "Succeeded");
    kube.until("the large group follows", || {
        phase("large") == "Inqueue" && phase("old") == "Completed"
    });
    cluster.assert_audit_is_clean();
}
