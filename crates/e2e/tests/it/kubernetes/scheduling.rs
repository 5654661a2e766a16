//! What a platform team does with kubectl alone.

use serde_json::{Value, json};

use crate::support::assert_mentions;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

fn budget(name: &str, app: &str) -> Value {
    let spec = json!({"maxUnavailable": null, "minAvailable": 2, "selector": {"matchLabels": {"app": app}}});
    json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}})
        .with(json!({"spec": spec}))
}

#[test]
fn a_limit_holds_and_a_jobs_gang_waits_whole_and_says_why() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[fake_node("n", "cpu: 16, gpu: 4"), queue("small", "gpu: 2"), queue("big", "")]);
    kube.create(&pods("a", 3, |name| berth_pod(name, "gpu: 1").in_queue("small")));
    let bound = kube.until_bound(&["a-0", "a-1"]);
    assert_eq!(
        bound.devices("a-0"),
        [json!({"container": "main", "resource": "nvidia.com/gpu", "milli": 1000, "memoryMiB": 0})]
    );
    kube.until_waits("a-2", &["queue \"small\"", "2"]);
    kube.until("the queue shows its use", || kube.get("queue small")["status"]["pending"] == 1);
    assert_eq!(kube.get("q small")["status"]["used"]["nvidia.com/gpu"], "2");
    assert_mentions(&kube.kubectl("get q").ok().stdout, &["GUARANTEED", "PENDING", "Ready"]);
    kube.until_described("pod a-0", &["Scheduled", "Successfully assigned default/a-0 to n"]);
    kube.remove("a-2");
    let tried = [berth_pod("tried", "gpu: 1").in_queue("big")];
    let forecast = cluster.run_as(&cluster.admin(), "apply --dry-run -f -", &tried).ok().stdout;
    assert!(forecast.contains("default/tried") && !forecast.contains("nodes fit"), "{forecast}");

    kube.create(&[job(
        "train",
        "parallelism: 3, completions: 3",
        berth_pod("", "gpu: 1").spec("restartPolicy: Never"),
    )
    .in_queue("big")]);
    kube.until_described(
        "pods -l job-name=train",
        &["FailedScheduling", "queuebinding-train", "nvidia.com/gpu", "held by queue \"small\""],
    );
    kube.until("the binding counts its pods", || {
        kube.get("qb queuebinding-train")["status"]["pending"] == 3
    });
    assert_eq!(kube.get("qb queuebinding-train")["spec"]["minMember"], 3);
    assert_eq!(kube.pods().bound(), ["a-0", "a-1"]);
    kube.set_phase("a-0", "Succeeded");
    kube.until("the gang is bound", || {
        kube.get("qb queuebinding-train")["status"]["phase"] == "Scheduled"
    });
    kube.until_pods("all are bound", |pods| pods.bound().len() == 5);

    kube.patch("job train", json!({"spec": {"suspend": true}}));
    kube.until_pods("its pods are told to stop", |pods| pods.terminating().len() == 3);
    kube.remove("-l job-name=train --wait=false");
    kube.until("their capacity is free", || cluster.status()["gpus"]["allocated"] == 1.0);
    kube.kubectl("delete job train").ok();
    kube.until("its binding has gone from the ledger too", || {
        cluster.get("queuebindings").is_empty()
    });
    cluster.assert_audit_is_clean();
}

#[test]
fn a_reclaim_evicts_and_keeps_to_disruption_budgets() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    let cluster = kube.berth(&[]);
    let borrower = |name: &str, app| berth_pod(name, "gpu: 1").in_queue("guest").label("app", app);
    kube.create(&[
        fake_node("n", "gpu: 3"),
        guaranteed_queue("host", "gpu: 3", ""),
        queue("guest", ""),
        budget("web", "web"),
    ]);
    kube.create(&[borrower("batch", "batch")]);
    kube.until_bound(&["batch"]);
    // These pods are the youngest, so without the budget they would be evicted first.
    kube.create(&pods("web", 2, |name| borrower(name, "web")));
    for pod in kube.until_bound(&["batch", "web-0", "web-1"]).bound() {
        kube.set_phase(pod, "Running");
    }
    kube.until("the budget counts its pods", || {
        kube.get("pdb web")["status"]["currentHealthy"] == 2
    });

    kube.create(&[berth_pod("first", "gpu: 1").in_queue("host")]);
    assert_eq!(
        kube.until_pods("one is evicted", |pods| !pods.terminating().is_empty()).terminating(),
        ["batch"]
    );
    kube.until_described("pod batch", &["Reclaimed", "for pod default/first"]);
    // A pod that is terminating still has its card.
    kube.until_waits("first", &[]);
    kube.remove("batch");
    kube.until_bound(&["first", "web-0", "web-1"]);

    kube.create(&[berth_pod("second", "gpu: 1").in_queue("host")]);
    assert_eq!(kube.until_waits("second", &["nvidia.com/gpu"]).terminating(), [""; 0]);
    assert_mentions(
        &cluster.run("explain second").ok().stdout,
        &["PodDisruptionBudget default/web"],
    );
    kube.patch("pdb web", json!({"spec": {"minAvailable": 1}}));
    let pods = kube.until_pods("the budget lets one go", |pods| !pods.terminating().is_empty());
    assert_eq!(pods.terminating().len(), 1);
    kube.remove(pods.terminating()[0]);
    kube.until_pods("the second is bound", |pods| pods.node("second").is_some());
    cluster.assert_audit_is_clean();
}

#[test]
fn what_berth_cannot_take_is_refused_when_written_or_says_so_in_its_status() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[]);
    for (object, word) in [
        (queue("q", "gpu: lots"), "spec.limit"),
        (queue("q", "gpu: -1"), "spec.limit"),
        (queue("q", "").spec("reserveAfter: soon"), "spec.reserveAfter"),
        (queue("q", "").spec("wieght: 2"), "wieght"),
        (binding("b", "minMember: 0"), "spec.minMember"),
        (rule("r", "scheduling: {mergeStrategy: Merg}"), "mergeStrategy"),
    ] {
        kube.kubectl_with("create -f -", &object.to_string()).refused(&[word]);
    }
    let examples = crate::support::tools::project_file("examples/sharing.yaml");
    let queues = std::fs::read_to_string(examples).unwrap();
    let queues: Vec<&str> =
        queues.split("\n---").filter(|document| document.contains("kind: Queue\n")).collect();
    kube.kubectl_with("create --dry-run=server -f -", &queues.join("\n---")).ok();

    kube.create(&[fake_node("n", "gpu: 2"), queue("child", "gpu: 1.5").spec("parent: missing")]);
    kube.until("the queue says why", || {
        kube.get("q child")["status"]["refused"].to_string().contains("does not exist")
    });
    kube.until_described("q child", &["Warning", "spec.parent"]);
    kube.create(&[
        berth_pod("p", "gpu: 1").in_queue("child"),
        berth_pod("odd", "gpu: 1").lasting("a while"),
        queue("missing", ""),
    ]);
    kube.until_bound(&["p"]);
    kube.until_waits("odd", &["berth.dev/duration"]);
    kube.until("the queue is accepted", || kube.get("q child")["status"]["refused"].is_null());

    cluster.try_apply(&[queue("child", "")]).refused(&["Queue child", "mirrored from Kubernetes"]);
    for command in ["delete pod p", "delete node n", "cordon n", "resize p --cpu 1"] {
        cluster.run(command).refused(&["mirrored from Kubernetes"]);
    }
    cluster.apply(&[pod("plain", "gpu: 1")]);
    cluster.until("the pod has a reason", |pods| {
        pods.why_waiting("plain").is_some_and(|why| why.contains("of Kubernetes"))
    });
}

#[test]
fn a_claim_that_waits_for_its_first_pod_gets_a_volume_before_the_bind() {
    let Some(kube) = Kube::start("--controllers") else { return };
    let _cluster = kube.berth(&[]);
    let class = |name, provisioner| json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"});
    let user = |name: &str, claim: &str| {
        berth_pod(name, "").spec(&format!(
            "volumes: [{{name: data, persistentVolumeClaim: {{claimName: {claim}}}}}]"
        ))
    };
    kube.create(&[
        fake_node("a", "cpu: 1"),
        fake_node("b", "cpu: 1"),
        class("local", "kubernetes.io/no-provisioner"),
        class("made", "example.com/csi"),
    ]);
    kube.create(&[
        volume("disk", "local", "kubernetes.io/hostname", "b"),
        volume_claim("one", "local"),
        volume_claim("two", "local"),
        volume_claim("new", "made"),
    ]);
    kube.create(&[user("first", "one")]);
    assert_eq!(kube.until_bound(&["first"]).node("first"), Some("b"));
    assert_eq!(kube.get("pvc one")["spec"]["volumeName"], "disk");
    kube.create(&[user("second", "two"), user("third", "new"), user("lost", "none")]);
    kube.until_waits("second", &["volume"]);
    kube.until_waits("lost", &["\"none\" was not found"]);

    let selected = || {
        kube.get("pvc new")["metadata"]["annotations"]["volume.kubernetes.io/selected-node"]
            .as_str()
            .map(str::to_owned)
    };
    kube.until("a node is selected", || selected().is_some());
    assert_eq!(kube.pods().bound(), ["first"]);
    let node = selected().unwrap();
    let reference = json!({"namespace": "default", "name": "new", "uid": kube.get("pvc new")["metadata"]["uid"]});
    kube.create(&[volume("fresh", "made", "kubernetes.io/hostname", &node)
        .with(json!({"spec": {"claimRef": reference}}))]);
    assert_eq!(kube.until_bound(&["first", "third"]).node("third"), Some(&*node));
}

#[test]
fn a_node_group_labels_its_share_of_the_nodes_and_takes_that_back() {
    let Some(kube) = Kube::with_crds("") else { return };
    let _cluster = kube.berth(&[]);
    kube.create(&pods("n", 5, |name| {
        fake_node(name, "cpu: 1")
            .label("pool", "gpu")
            .spec("taints: [{key: own, effect: NoSchedule}]")
    }));
    kube.create(&[
        fake_node("kept", "cpu: 1")
            .label("pool", "gpu")
            .label("nags.kube-valet.io/protected", "true"),
        fake_node("other", "cpu: 1"),
    ]);
    let group = json!({"apiVersion": "berth.dev/v1alpha1", "kind": "NodeAssignmentGroup", "metadata": {"name": "g"}});
    kube.create(&[group.spec(
        "targetLabels: {pool: gpu}, defaultAssignment: {name: rest},
         assignments: [{name: fast, percentDesired: 50, mode: LabelAndTaint}, {name: none, numDesired: 0}]",
    )]);
    let labelled = |selector: &str| {
        kube.kubectl(&format!("get nodes -o name -l nag.assignments.kube-valet.io/g{selector}"))
            .ok()
            .stdout
    };
    kube.until("five are labelled", || labelled("").lines().count() == 5);
    assert_eq!(labelled("=fast"), "node/n-0\nnode/n-1\n");
    assert_eq!(kube.get("node n-1")["spec"]["taints"][1]["value"], "fast");
    kube.until("its status counts them", || {
        kube.get("nag g")["status"]["assignments"] == json!({"fast": 2, "rest": 3})
    });

    kube.kubectl("delete node n-0").ok();
    kube.until("another takes its place", || labelled("=fast") == "node/n-1\nnode/n-2\n");
    kube.kubectl("delete nag g").ok();
    kube.until("no label is left", || labelled("").is_empty());
    assert_eq!(
        kube.get("node n-1")["spec"]["taints"],
        json!([{"key": "own", "effect": "NoSchedule"}])
    );
}
