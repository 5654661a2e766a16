//! Other schedulers' objects in a real cluster, and shadow mode.

use serde_json::{Value, json};

use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, run};

/// A CustomResourceDefinition with no schema.
pub fn crd(group: &str, version: &str, kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.{group}")).spec(&format!(
        "group: {group}, scope: Namespaced, names: {{kind: {kind}, plural: {plural}}}, versions: [{{name: {version}, served: true, storage: true,
         schema: {{openAPIV3Schema: {{type: object, x-kubernetes-preserve-unknown-fields: true}}}}}}]"
    ))
}

#[test]
fn a_pod_takes_its_queue_and_its_gang_from_its_owners_and_its_pod_group() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    kube.define(&[
        crd("scheduling.volcano.sh", "v1beta1", "PodGroup"),
        crd("kueue.x-k8s.io", "v1beta1", "LocalQueue"),
    ]);
    let local =
        object("kueue.x-k8s.io/v1beta1", "LocalQueue", "team").spec("clusterQueue: research");
    let group = object("scheduling.volcano.sh/v1beta1", "PodGroup", "pair")
        .spec("minMember: 2, queue: research");
    kube.create(&[fake_node("n", "gpu: 8"), queue("research", ""), local, group]);
    let cluster = kube.berth(&[]);

    let member = |name| berth_pod(name, "gpu: 1").annotate("scheduling.k8s.io/group-name", "pair");
    kube.create(&[member("v-0")]);
    kube.until_waits("v-0", &["pair", "2"]);
    let template =
        json!({"metadata": {"labels": {"app": "web"}}, "spec": berth_pod("", "gpu: 1")["spec"]});
    let deployment = object("apps/v1", "Deployment", "web")
        .spec("selector: {matchLabels: {app: web}}")
        .with(json!({"spec": {"template": template}}));
    let suspended = job(
        "k",
        "suspend: true, parallelism: 2",
        berth_pod("", "gpu: 1").spec("restartPolicy: Never"),
    );
    kube.create(&[
        member("v-1"),
        deployment.label("kai.scheduler/queue", "research"),
        suspended.label("kueue.x-k8s.io/queue-name", "team"),
    ]);
    let pods = kube.until_pods("all five are bound", |pods| pods.bound().len() == 5);
    let in_ledger = cluster.pods();
    assert!(
        pods.bound()
            .iter()
            .all(|name| in_ledger.annotation(name, "berth.dev/assigned-queue") == Some("research"))
    );

    kube.patch("job k", json!({"spec": {"suspend": true}}));
    kube.until_pods("suspending it later is honoured", |pods| pods.terminating().len() == 2);
    assert_eq!(kube.get("job k")["spec"]["suspend"], true);
}

#[test]
fn shadow_mode_needs_only_to_read_and_says_what_berth_would_have_done() {
    let Some(kube) = Kube::start("") else { return };
    kube.create(&pods("n", 2, |name| fake_node(name, "cpu: 8, gpu: 2")));
    kube.create(&[
        pod("a", "gpu: 1, cpu: 1").on("n-0"),
        pod("b", "gpu: 1, cpu: 1").on("n-1"),
        pod("big", "gpu: 2"),
        pod("web", "cpu: 1").in_queue("sales"),
    ]);
    kube.kubectl("create clusterrole reader --verb get,list,watch --resource pods,nodes").ok();
    kube.kubectl("create clusterrolebinding reader --clusterrole reader --user reader").ok();
    let kubeconfig = kube.kubeconfig_as("reader");
    let shadow =
        |flags: &[&str]| run(berth().args(["shadow", "--kubeconfig", &kubeconfig]).args(flags), "");

    let before = kube.pods();
    let found = shadow(&["-o", "json"]).json();
    assert_eq!(
        found["today"],
        json!({"gpus": 4.0, "allocated": 2.0, "stranded": found["today"]["stranded"], "gpuNodesInUse": 2, "waiting": 2})
    );
    assert!(found["today"]["stranded"].as_f64().unwrap() > 0.0, "{found:#}");
    assert_eq!(
        (
            &found["fromNowOn"]["waiting"],
            &found["fromTheStart"]["waiting"],
            &found["fromTheStart"]["allocated"]
        ),
        (&json!(1), &json!(0), &json!(4.0))
    );
    assert_eq!(found["holders"][1], json!({"pod": "default/b", "node": "n-1", "gpus": 1.0}));
    let output = shadow(&[]).ok();
    assert_mentions(
        &output.stdout,
        &["STRANDED", "default/web", "start", "default/big", "wait", "nvidia.com/gpu"],
    );
    assert_mentions(
        &output.stderr,
        &["queue \"sales\"", "persistentvolumeclaims may not be listed"],
    );
    assert_eq!(kube.pods(), before);
}
