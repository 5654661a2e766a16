//! Queues, gangs and others' claims on a real API server, and a claim on a real kubelet.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::kubernetes::kubelet::{sleeping_pod, until_running};
use crate::support::cluster::{Cluster, Spawned};
use crate::support::dra::*;
use crate::support::kube::{Kube, berth_pod, fake_node, queued_job};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

#[track_caller]
fn until_used(cluster: &Cluster, queue: &str, gpus: Value) {
    eventually(&format!("{queue} uses {gpus} GPUs"), || {
        let queue = cluster.get("queues").into_iter().find(|it| it["metadata"]["name"] == queue)?;
        (queue["status"]["used"]["nvidia.com/gpu"] == gpus).then_some(())
    });
}

#[test]
fn a_limit_a_gang_and_a_reclaimed_guarantee_hold_with_claimed_devices() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    kube.create_quickly(&[node_with_gpus("a", 2), node_with_gpus("b", 2)].concat());
    kube.create(&[
        gpu_class(),
        template("one", asking("")),
        template("two", asking("count: 2")),
        queue("guests", "gpu.berth.dev/H100: 3"),
        guaranteed_queue("owners", "gpu: 4", ""),
        // As in Kubernetes, it does not count claims.
        object("v1", "ResourceQuota", "plugins").spec("hard: {requests.nvidia.com/gpu: 0}"),
    ]);
    let cluster = kube.berth(&[]);

    kube.create(&pods("guest", 4, |name| pod_from_template(name, "one").in_queue("guests")));
    let found = kube.until_pods("three are bound", |pods| pods.bound().len() == 3);
    let last = (0..4).map(|at| format!("guest-{at}")).find(|it| found.node(it).is_none()).unwrap();
    kube.until_waits(&last, &["guests", "limit", "H100"]);
    until_used(&cluster, "guests", "3".into());
    let needs = lines(&[gpu_class(), template("one", asking("")), pod_from_template("p", "one")]);
    assert_eq!(run(&mut cluster.command("capacity -f - -o json"), &needs).json()["total"], 1);
    assert_mentions(
        &run(&mut cluster.command("apply --dry-run -f -"), &needs).ok().stdout,
        &["g1"],
    );

    // A suspended Job waits as placeholders, whose devices its pods then take over.
    let with_claims = "resourceClaims: [{name: gpus, resourceClaimTemplateName: two}]";
    let job = |name, queue| {
        queued_job(name, queue, 2, "")
            .with(json!({"spec": {"template": json!({}).spec(with_claims)}}))
    };
    kube.create(&[job("pair", "owners")]);
    let found = kube.until_settled("the gang has both nodes", |pods| {
        pods.bound().iter().filter(|name| name.starts_with("pair-")).count() == 2
    });
    assert_eq!(found.bound().len(), 2);
    for name in found.bound() {
        assert_eq!(kube.claimed(name), ["gpu=g0", "gpu=g1"]);
    }
    assert_eq!(kube.claims().iter().flat_map(results_of).count(), 4);
    until_used(&cluster, "owners", "4".into());
    assert_mentions(&run(&mut cluster.command("get node a"), "").ok().stdout, &["H100", "2/2"]);

    // With one node free, no member of the next gang gets a device.
    kube.remove(&last);
    kube.create_quickly(&node_with_gpus("c", 2));
    kube.create(&gang("next", 2, "", |name| pod_from_template(name, "two")));
    kube.until_waits("next-0", &["gang", "request gpu of claim gpus"]);
    assert_eq!(kube.claims().iter().flat_map(results_of).count(), 4);
    kube.create_quickly(&node_with_gpus("d", 2));
    kube.until_pods("the next gang is bound", |pods| pods.bound().len() == 4);
    cluster.assert_audit_is_clean();
}

#[test]
fn others_claims_are_recorded_and_a_placement_that_they_overtake_is_undone() {
    let Some(kube) = Kube::with_crds(&format!("--controllers {GATES}")) else { return };
    kube.create_quickly(&node_with_gpus("n", 3));
    let claims = ["machine", "theirs", "late", "stale"].map(|name| claim(name, asking("")));
    kube.create(&[&claims[..], &[gpu_class(), template("one", asking(""))]].concat());
    let status = |device: &str| status_of_another("n", &[json!({"device": device})]);
    kube.set_claim_status("machine", status("g0"));
    kube.set_claim_status("theirs", status("g1"));
    kube.create(&[pod_with_claim("theirs", "theirs").spec("schedulerName: other").on("n")]);
    // Until the policy goes, a pod's claim is written and its bind is refused.
    let policy = object("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", "no-binds").spec(
        "validations: [{expression: 'false'}],
         matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods/binding]}]}",
    );
    let enforced =
        object("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding", "no-binds")
            .spec("policyName: no-binds, validationActions: [Deny]");
    kube.create(&[policy, enforced]);
    kube.until("binds are refused", || {
        let binding = json!({"metadata": {"name": "absent"}, "target": {"name": "n"}});
        let call = berth_kube::Call::create(
            "/api/v1/namespaces/default/pods/absent/binding".into(),
            binding,
        );
        kube.send(call).is_err_and(|error| error.message.contains("no-binds"))
    });
    let cluster = kube.berth(&[]);
    until_used(&cluster, "default", "1".into());

    kube.create(&[pod_from_template("ours", "one")]);
    kube.until("its claim is written", || kube.claimed("ours") == ["gpu=g2"]);
    kube.set_claim_status("late", status("g2"));
    kube.until_waits("ours", &["needs 1, most free 0"]);
    assert_eq!(kube.claimed("ours"), [""; 0]);
    kube.kubectl("delete validatingadmissionpolicybinding no-binds").ok();

    // A taint rule keeps the pod from the device that comes free.
    let rule = object("resource.k8s.io/v1alpha3", "DeviceTaintRule", "repair").spec(&format!(
        "deviceSelector: {{driver: {NVIDIA}}}, taint: {{key: example.com/repair, effect: NoSchedule}}"
    ));
    kube.create(&[rule]);
    kube.until_waits("ours", &["untolerated taint example.com/repair"]);
    kube.set_claim_status("machine", json!({}));
    kube.kubectl("delete devicetaintrule repair").ok();
    kube.until_bound(&["ours", "theirs"]);
    assert_eq!(kube.claimed("ours"), ["gpu=g0"]);

    // A claim that nobody reserves is allocated anew, if its node will not do.
    kube.set_claim_status("late", json!({}));
    kube.set_claim_status("stale", status("g2").with(json!({"reservedFor": null})));
    kube.create_quickly(&node_with_gpus("m", 1));
    kube.create(&[only_on(pod_with_claim("moved", "stale"), "m")]);
    kube.until_bound(&["moved", "ours", "theirs"]);
    assert_eq!(results_of(&kube.get("resourceclaim stale"))[0]["pool"], "m");

    // A running pod stays charged for a device that has vanished.
    kube.kubectl("delete resourceslice m").ok();
    kube.create(&[only_on(pod_from_template("stranded", "one"), "m")]);
    kube.until_waits("stranded", &["too few devices of class"]);
    until_used(&cluster, "default", "3".into());
    cluster.assert_audit_is_clean();
}

#[test]
fn a_running_pod_is_charged_for_the_devices_that_its_own_node_has() {
    let Some(kube) = Kube::with_crds("") else { return };
    kube.create_quickly(&[fake_node("n", "cpu: 8"), fake_node("other", "cpu: 8")]);
    kube.create(&[gpu_class(), queue("default", "gpu.berth.dev/H100: 2")]);
    let cluster = kube.berth(&[]);
    kube.create(&[berth_pod("first", "")]);
    kube.until_bound(&["first"]);

    // The next leader finds the slice and the running pods at once.
    cluster.signal("kube-bridge", Signal::STOP);
    kube.create(&[slice("n", &["g0", "g1", "g2", "g3"].map(h100))]);
    for (name, device, node) in [("here", "g0", "n"), ("astray", "g1", "other")] {
        kube.create(&[claim(name, asking(""))]);
        kube.set_claim_status(name, status_of_another("n", &[json!({"device": device})]));
        kube.create(&[pod_with_claim(name, name).on(node)]);
    }
    for name in ["p", "q"] {
        kube.create(&[claim(name, asking("")), pod_with_claim(name, name)]);
    }
    cluster.signal("kube-bridge", Signal::KILL);
    kube.until_bound(&["astray", "first", "here", "p"]);
    assert_eq!(kube.claimed("p"), ["gpu=g2"]);
    kube.until_waits("q", &["limit", "H100"]);
    until_used(&cluster, "default", "2".into());
    cluster.assert_audit_is_clean();
}

#[test]
fn a_pod_with_a_claim_starts_on_a_kubelet_and_so_does_one_with_an_extended_resource() {
    let Some(python) = tools::find("grpc-python") else { return };
    let Some(kube) = Kube::start(&format!("--node {GATES}")) else { return };
    let mut driver = Command::new(python);
    driver.arg(tools::project_file("crates/e2e/tests/data/dra_driver.py"));
    driver.args([&kube.variable("KUBE_LAB_KUBELET_DIR"), NVIDIA]).arg(kube.path("notes"));
    let _driver = Spawned(driver.spawn().unwrap());
    let config =
        |value: &str| json!([{"opaque": {"driver": NVIDIA, "parameters": {"from": value}}}]);
    kube.create(&[
        slice("lab", &[h100("g0"), h100("g1")]),
        gpu_class().with(
            json!({"spec": {"extendedResourceName": "nvidia.com/gpu", "config": config("class")}}),
        ),
        template("one", asking("").with(json!({"config": config("claim")}))),
    ]);
    let cluster = kube.berth(&[("BERTH_KUBECONFIG", &kube.bridge_kubeconfig(json!({})))]);

    let mut claiming = sleeping_pod("claiming", "").with(
        json!({"spec": {"resourceClaims": pod_from_template("", "one")["spec"]["resourceClaims"]}}),
    );
    claiming["spec"]["containers"][0]["resources"]["claims"] = json!([{"name": "gpus"}]);
    kube.create(&[claiming, sleeping_pod("plain", "gpu: 1")]);
    until_running(&kube, 2);
    until_used(&cluster, "default", "2".into());
    let claims = kube.claims();
    let of_template = claims.iter().find(|claim| is_reserved_for(claim, "claiming")).unwrap();
    let entries = list(&of_template["status"]["allocation"]["devices"]["config"]).iter();
    let sources: Vec<_> =
        entries.map(|it| json!([it["source"], it["opaque"]["parameters"]["from"]])).collect();
    assert_eq!(json!(sources), json!([["FromClass", "class"], ["FromClaim", "claim"]]));

    kube.create(&[sleeping_pod("next", "gpu: 2")]);
    kube.until_waits("next", &["nvidia.com/gpu of container main", "needs 2, most free 0"]);
    kube.kubectl("delete pod claiming plain").ok();
    assert_eq!(until_running(&kube, 1).running(), ["next"]);
    kube.until("only its claim is left", || kube.claims().len() == 1);
    let notes = std::fs::read_to_string(kube.path("notes")).unwrap();
    assert_mentions(&notes, &["prepare claiming-gpus-", "prepare next-extended-resources-"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_pod_with_a_claim_says_which_right_kube_bridge_lacks() {
    let Some(kube) = Kube::start("") else { return };
    kube.create_quickly(&node_with_gpus("n", 1));
    kube.create(&[
        gpu_class(),
        claim("one", asking("")),
        pod_with_claim("p", "one"),
        berth_pod("extended", &format!("deviceclass.resource.kubernetes.io/{NVIDIA}: 1")),
        berth_pod("plain", ""),
    ]);
    let kubeconfig = kube.bridge_kubeconfig(json!({}));
    let role = kube.get("clusterrole berth-kube-bridge")["rules"].take();
    let mut without = role.clone();
    without
        .as_array_mut()
        .unwrap()
        .retain(|rule| !list(&rule["resources"]).contains(&"resourceclaims".into()));
    kube.patch("clusterrole berth-kube-bridge", json!({"rules": without}));
    let _cluster = kube.berth(&[("BERTH_KUBECONFIG", &kubeconfig)]);
    kube.until_waits("p", &["may not list", "resource.k8s.io"]);
    kube.until_waits("extended", &["insufficient deviceclass"]);
    kube.remove("extended");
    kube.until_bound(&["plain"]);
    kube.patch("clusterrole berth-kube-bridge", json!({"rules": role}));
    kube.until_bound(&["p", "plain"]);
}
