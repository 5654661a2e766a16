//! Kubernetes nodes whose cards a vendor's device plugin serves.

use std::process::Stdio;

use serde_json::json;

use super::GPU;
use crate::kubernetes::kubelet::{kubelet_flags, sleeping_pod};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Spawned;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;
use crate::support::{berth, eventually};

fn start_vendors_plugin(kube: &Kube, shared: &SharedDir) -> Spawned {
    shared.write("devices", "fake-gpu-0::0\nfake-gpu-0::1\nfake-gpu-0::2\n");
    let plugins = format!("{}/device-plugins", kube.variable("KUBE_LAB_KUBELET_DIR"));
    let mut command = berth();
    command.args(["device-stub", "--resource", GPU, "--plugin-dir", &plugins, "--devices-file"]);
    Spawned(command.arg(shared.path("devices")).stderr(Stdio::null()).spawn().unwrap())
}

/// Waits for the node to offer this many whole cards, and for share slots or none.
fn until_offered(kube: &Kube, cards: &str, has_slots: bool) {
    kube.until(&format!("the node offers {cards} cards"), || {
        let offered = &kube.get("node lab")["status"]["allocatable"];
        offered[GPU] == cards
            && offered["berth.dev/gpu-slot"].as_str().is_some_and(|slots| slots != "0") == has_slots
    });
}

#[test]
fn the_agent_leaves_the_cards_to_a_live_plugin_whichever_comes_first() {
    let Some(kube) = Kube::with_crds("--node") else { return };
    let shared = SharedDir::new();
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let plugin = start_vendors_plugin(&kube, &shared);
    until_offered(&kube, "3", false);
    let mut agent =
        Agent::new(&cluster, "lab", &format!("--fake-gpus 2xA100 {}", kubelet_flags(&kube)));
    agent.spawn();
    let until_logged =
        |words: &str| eventually(words, || agent.log().contains(words).then_some(()));
    until_logged("another device plugin serves this node's cards");
    let printing = |name: &str| {
        let mut pod = sleeping_pod(name, "gpu: 1");
        pod["spec"]["containers"][0]["command"] =
            json!(["sh", "-c", "echo $NVIDIA_COM_GPU$NVIDIA_VISIBLE_DEVICES; exec sleep 3600"]);
        pod
    };
    let printed = |name: &str| {
        eventually("it has printed", || {
            Some(kube.kubectl(&format!("logs {name}")).stdout).filter(|text| !text.is_empty())
        })
    };
    kube.create(&[printing("sliced")]);
    assert!(printed("sliced").starts_with("fake-gpu-0::"));

    // The card of that slice is not offered again.
    drop(plugin);
    until_offered(&kube, "2", true);
    kube.create(&[printing("ours")]);
    assert_eq!(printed("ours"), "fake-gpu-1\n");

    let volume =
        json!({"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}});
    let of_vendor = sleeping_pod("nvidia-device-plugin-x", "")
        .on("lab")
        .with(json!({"spec": {"volumes": [volume]}}));
    kube.create(&[of_vendor]);
    let plugin = start_vendors_plugin(&kube, &shared);
    until_logged("a vendor's device plugin has come");
    until_offered(&kube, "3", false);
    kube.remove("ours sliced");
    kube.create(&[printing("theirs")]);
    assert!(printed("theirs").starts_with("fake-gpu-0::"));

    drop(plugin);
    agent.kill();
    agent.spawn();
    eventually("the idle plugin is named", || {
        agent.log().contains("nvidia-device-plugin-x runs, but offers no card").then_some(())
    });
}

#[test]
fn the_agent_leaves_the_cards_to_a_dra_driver_unless_that_serves_only_compute_domains() {
    let Some(kube) = Kube::start("--node") else { return };
    let cluster = kube.berth(&[]);
    let driver = |program: &str| {
        let volume =
            json!({"name": "registry", "hostPath": {"path": "/var/lib/kubelet/plugins_registry"}});
        let mut pod =
            sleeping_pod(program, "").on("lab").with(json!({"spec": {"volumes": [volume]}}));
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", "exec sleep 3600", program]);
        pod
    };
    kube.create(&[driver("compute-domain-kubelet-plugin")]);
    let mut agent =
        Agent::new(&cluster, "lab", &format!("--fake-gpus 2xA100 {}", kubelet_flags(&kube)));
    agent.spawn();
    until_offered(&kube, "2", true);

    kube.create(&[driver("gpu-kubelet-plugin")]);
    until_offered(&kube, "0", false);
    agent.kill();
    agent.spawn();
    eventually("the agent waits", || {
        agent.log().contains("DRA driver serves this node's cards").then_some(())
    });
}

#[test]
fn a_card_that_fails_requeues_the_gang_that_surely_has_it_and_warns_the_pods_that_may() {
    let Some(kube) = Kube::with_crds("") else { return };
    let _cluster = kube.berth(&[]);
    kube.create(&["a", "b", "c", "d"].map(|name| fake_node(name, "cpu: 8, gpu: 8")));
    let on = |node: &str, name: &str, limits: &str| {
        berth_pod(name, limits).spec(&format!("nodeSelector: {{kubernetes.io/hostname: {node}}}"))
    };
    let members = [("a", "g-0"), ("a", "g-1"), ("b", "g-2")]
        .map(|(node, name)| on(node, name, "gpu: 4").in_gang("g"));
    kube.create(&[&members[..], &[binding("g", "minMember: 3")]].concat());
    kube.create(&[on("c", "x", "gpu: 4"), on("c", "y", "gpu: 4"), on("d", "restarted", "gpu: 8")]);
    kube.until_bound(&["g-0", "g-1", "g-2", "restarted", "x", "y"]);
    let set_healthy = |node: &str, count: &str| {
        kube.patch(
            &format!("node {node} --subresource status"),
            json!({"status": {"allocatable": {GPU: count}}}),
        )
    };

    // As while a plugin restarts.
    set_healthy("d", "0");
    set_healthy("c", "7");
    kube.until_described("pod x", &["DeviceMayHaveFailed", "leaves 7 for the 8 in use"]);
    set_healthy("d", "8");
    set_healthy("a", "7");
    kube.until_pods("the gang is evicted", |pods| pods.terminating() == ["g-0", "g-1", "g-2"]);
    kube.until_described("pod g-2", &["DeviceFailed", "a card of node a has failed"]);

    let cards =
        json!([{"name": GPU, "resources": [{"resourceID": "GPU-5", "health": "Unhealthy"}]}]);
    let container = json!({"name": "main", "image": "x", "imageID": "", "ready": true, "restartCount": 0, "allocatedResourcesStatus": cards});
    kube.patch(
        "pod y --subresource status",
        json!({"status": {"phase": "Running", "containerStatuses": [container]}}),
    );
    kube.until_pods("the named card's pod is evicted", |pods| {
        pods.terminating() == ["g-0", "g-1", "g-2", "y"]
    });
}
