//! The admission webhook, called by the real API server and directly.

use base64::Engine;
use serde_json::{Value, json};

use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, run};

fn post(
    kube: &Kube,
    port: u16,
    content_type: &str,
    body: &str,
) -> Result<(u16, String), ureq::Error> {
    let url = format!("https://127.0.0.1:{port}/mutate");
    let trust = berth_runtime::http::Trust::from_ca_file(Some(&kube.path("webhook/tls.crt")));
    let client = berth_runtime::http::client(&url, &trust).unwrap();
    let mut response = client.post(&url).content_type(content_type).send(body)?;
    Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
}

fn review(kube: &Kube, port: u16, object: &Value) -> Value {
    let request = json!({"uid": "7", "kind": {"kind": object["kind"]}, "operation": "CREATE", "namespace": "default", "object": object});
    let (status, body) = post(
        kube,
        port,
        "application/json; charset=utf-8",
        &json!({"request": request}).to_string(),
    )
    .unwrap();
    assert_eq!(status, 200, "{body}");
    serde_json::from_str::<Value>(&body).unwrap()["response"].take()
}

fn patch_of(response: &Value) -> json_patch::Patch {
    assert_eq!(response["allowed"], true, "{response}");
    serde_json::from_slice(
        &base64::prelude::BASE64_STANDARD.decode(response["patch"].as_str().unwrap()).unwrap(),
    )
    .unwrap()
}

#[test]
fn a_rule_changes_a_new_pod_and_drift_is_reported() {
    let Some(kube) = Kube::with_crds("") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[
        ("BERTH_ROUTE_SCHEDULERS", "volcano"),
        ("BERTH_ROUTE_NAMESPACES", "ml"),
    ]);
    let node = |name, pool| fake_node(name, "cpu: 8").label("example.com/pool", pool);
    kube.create(&[
        node("a", "cpu"),
        node("b", "gpu"),
        object("v1", "Namespace", "ml"),
        object("v1", "ServiceAccount", "ml/default"),
    ]);
    kube.create(&[rule(
        "gpu",
        "targetLabels: {tier: gpu}, scheduling: {nodeSelector: {example.com/pool: gpu}}",
    )]);
    kube.until("the rule is in force", || kube.get("cpar gpu")["status"]["matchingPods"] == 0);
    kube.create(&[
        berth_pod("p", "cpu: 1").label("tier", "gpu"),
        pod("v", "").spec("schedulerName: volcano"),
        pod("ml/routed", ""),
        pod("left", ""),
    ]);
    let pods = kube.until_bound(&["p", "routed", "v"]);
    assert_eq!(
        (pods.node("p"), pods.annotation("p", "berth.dev/applied-rules")),
        (Some("b"), Some("gpu"))
    );
    assert_eq!(pods.get("left")["spec"]["schedulerName"], "default-scheduler");
    assert_mentions(&cluster.run("drift").ok().stdout, &["Every running pod matches"]);

    kube.patch("cpar gpu", json!({"spec": {"targetLabels": {"tier": "other"}}}));
    kube.create(&[rule("ml/zone", "scheduling: {nodeSelector: {zone: a}}")]);
    let expected = json!([
        {"namespace": "default", "name": "p", "notApplied": [], "noLongerMatching": ["gpu"]},
        {"namespace": "ml", "name": "routed", "notApplied": ["ml/zone"], "noLongerMatching": []},
    ]);
    kube.until("both are reported", || cluster.run("drift -o json").json() == expected);

    kube.kubectl_with("create -f -", &berth_pod("bad", "milli: 1001").to_string())
        .refused(&["berth.dev/gpu-milli", "1000"]);
    let hami = berth_pod("hami", "gpu: 1, nvidia.com/gpumem: 3000");
    assert_mentions(&kube.create(&[hami]).stderr, &["Warning", "does not cap"]);
}

#[test]
fn its_patches_apply_touch_nothing_else_and_are_empty_the_second_time() {
    let Some(kube) = Kube::with_crds("") else { return };
    let (cluster, port) = kube.berth_with_webhook(&[]);
    cluster.apply(&[rule("all", "scheduling: {mergeStrategy: Merge, nodeSelector: {nvidia.com/gpu: 'yes'}, tolerations: [{key: t, operator: Exists}]}")]);
    let bare = berth_pod("p", "gpu: 2, milli: 250, cpu: 1")
        .inits(&[container("prepare", "mib: 512")])
        .spec("futureField: 1");
    for submitted in [bare.clone(), bare.annotate("example.com/kept", "kept")] {
        let mut patched = submitted.clone();
        json_patch::patch(&mut patched, &patch_of(&review(&kube, port, &submitted))).unwrap();
        let swapped = |container: &Value, slots: &str| {
            let slot = json!({"nvidia.com/gpu": null, "berth.dev/gpu-milli": null, "berth.dev/gpu-memory": null, "berth.dev/gpu-slot": slots});
            container.clone().with(json!({"resources": {"limits": slot, "requests": slot}}))
        };
        let originals = json!({"main": {"berth.dev/gpu-milli": "250", "nvidia.com/gpu": "2"}, "prepare": {"berth.dev/gpu-memory": "512"}});
        let expected = submitted
            .clone()
            .containers(&[swapped(&submitted["spec"]["containers"][0], "2")])
            .inits(&[swapped(&submitted["spec"]["initContainers"][0], "1")])
            .spec(
                "nodeSelector: {nvidia.com/gpu: 'yes'}, tolerations: [{key: t, operator: Exists}, {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]",
            )
            .annotate("berth.dev/applied-rules", "all")
            .annotate("berth.dev/gpu-shares", &originals.to_string());
        assert_eq!(patched, expected);
        assert!(patch_of(&review(&kube, port, &patched)).is_empty());
    }
    let of_daemon_set =
        pod("d", "").with(json!({"metadata": {"ownerReferences": [{"kind": "DaemonSet"}]}}));
    for spared in [
        of_daemon_set,
        pod("prebound", "").on("n"),
        berth_pod("whole", "gpu: 2").label("pod.initializer.kube-valet.io/protected", "true"),
    ] {
        assert!(patch_of(&review(&kube, port, &spared)).is_empty(), "{spared}");
    }

    assert_eq!(
        review(&kube, port, &object("v1", "ConfigMap", "c")),
        json!({"uid": "7", "allowed": true})
    );
    assert_eq!(review(&kube, port, &json!({"kind": "Pod", "spec": 7}))["allowed"], false);
    for (content_type, body, status) in [
        ("application/json", "", 400),
        ("application/json", "{}", 400),
        ("application/json", "[", 400),
        ("text/plain", "{}", 415),
    ] {
        assert_eq!(post(&kube, port, content_type, body).unwrap().0, status, "{body}");
    }
}

#[test]
fn it_takes_a_new_certificate_while_it_runs_and_locks_nobody_out_when_it_is_down() {
    let Some(kube) = Kube::start("") else { return };
    let (cluster, port) = kube.berth_with_webhook(&[]);
    std::fs::remove_dir_all(kube.path("webhook")).unwrap();
    run(
        berth()
            .args(["webhook", "--url", &format!("https://127.0.0.1:{port}"), "--cert-dir"])
            .arg(kube.path("webhook")),
        "",
    )
    .ok();
    assert_eq!(review(&kube, port, &pod("p", ""))["allowed"], true);

    kube.create(&[object("v1", "ServiceAccount", "kube-system/default")]);
    assert!(
        !kube.admitted(&berth_pod("kube-system/p", "milli: 1")).to_string().contains("gpu-slot")
    );
    cluster.down().ok();
    kube.create(&[pod("web", ""), berth_pod("ours", "gpu: 1")]);
}
