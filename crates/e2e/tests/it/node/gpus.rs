//! The NVML code, against a library that is built here.

use serde_json::{Value, json};

use crate::support::agent::with_nvml;
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, eventually};

const GPU: &str = "nvidia.com/gpu";

fn card(pods: &Pods, pod: &str) -> String {
    pods.devices(pod)[0]["id"].as_str().unwrap().replace("GPU-", "")
}

#[test]
fn cards_are_found_and_a_pod_gets_the_best_linked() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    let labels = &cluster.get("nodes")[0]["metadata"]["labels"].clone();
    assert_eq!(
        (&labels["nvidia.com/gpu.product"], &labels["nvidia.com/gpu.memory"]),
        (&json!("NVIDIA-A100-SXM4-40GB"), &json!("40960"))
    );
    let devices = cluster.get("devices");
    let info = |device: &Value| {
        json!(
            ["id", "resource", "memoryMiB", "numaNode", "links"]
                .map(|field| &device["spec"][field])
        )
    };
    assert_eq!(devices.len(), 10);
    assert_eq!(info(&devices[5]), json!(["GPU-5", GPU, 40960, 1, {"GPU-1": 2}]));
    assert_eq!(info(&devices[9]), json!(["MIG-1", "nvidia.com/mig-3g.20gb", 20096, 1, {}]));

    let visible = |flags: &str| {
        cluster
            .run_script(flags, "echo $NVIDIA_VISIBLE_DEVICES")
            .ok()
            .stdout
            .trim()
            .replace("GPU-", "")
    };
    assert_eq!(visible("--resource nvidia.com/mig-3g.20gb=1"), "MIG-0");
    assert_eq!(visible("--gpus 2"), "0,4");
    cluster.apply(&[shared.pod("first", "gpu: 1", "sleep 600")]);
    assert_eq!(card(&cluster.settled(), "first"), "0");
    assert_eq!(visible("--gpus 4"), "1,2,5,6");
    assert_eq!(visible("--gpus 3"), "1,2,5");
}

#[test]
fn a_failed_card_requeues_its_gang_once_and_returns_by_itself() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "--gpu-fault-hold 4s") else { return };
    let member = |name: &str| shared.pod(name, "gpu: 1", "echo $POD_NAME >>starts; sleep 600");
    cluster.apply(&[gang("g", 2, "", member), vec![member("bystander")]].concat());
    shared.lines("starts", 3);
    let failed = card(&cluster.pods(), "g-0");
    let used = card(&cluster.pods(), "bystander");

    // Xid 31 is a program's error, not a card's.
    shared.write(&format!("xid-{used}"), "31");
    shared.write(&format!("ecc-{failed}"), "");
    cluster.until_offered("n1", GPU, (8, 7));
    shared.lines("starts", 5);
    let pods = cluster.pods();
    assert_eq!(pods.evicted(), ["g-0", "g-1"]);
    assert!(card(&pods, "g-0") != failed && card(&pods, "g-1") != failed);
    assert_mentions(
        &cluster.run("get events g-1").ok().stdout,
        &["DeviceFailed", &format!("GPU-{failed}"), "ECC"],
    );
    assert_mentions(&cluster.run("get devices -o wide").ok().stdout, &["Unhealthy", "ECC"]);

    cluster.run("delete pods --all").ok();
    cluster.apply(&[shared.pod("eight", "gpu: 8", "true")]);
    cluster.until("the pod is one card short", |pods| {
        pods.get("eight").to_string().contains("most free 7")
    });
    assert_mentions(&cluster.run("get nodes -o wide").ok().stdout, &["(1 failed)", "ECC"]);
    assert_mentions(
        &cluster.run("explain pod eight").ok().stdout,
        &["1 failed card", &format!("GPU-{failed}")],
    );
    std::fs::remove_file(shared.path(&format!("ecc-{failed}"))).unwrap();
    cluster.until_phase("eight", "Succeeded");

    shared.write("xid-3", "79");
    shared.write("lost-4", "");
    cluster.until_offered("n1", GPU, (8, 6));
    cluster.until_offered("n1", GPU, (8, 7));
    std::fs::remove_file(shared.path("lost-4")).unwrap();
    cluster.until_offered("n1", GPU, (8, 8));

    // The pod crashes before the agent has sampled the card and seen the fault.
    let crashing =
        "[ -e crashed ] && exit; touch crashed ecc-${NVIDIA_VISIBLE_DEVICES#GPU-}; exit 1";
    cluster.apply(&[shared.pod("crashing", "gpu: 1", crashing)]);
    assert_eq!(
        cluster.until_phase("crashing", "Succeeded")["metadata"]["annotations"]["berth.dev/preemptions"],
        "1"
    );
    cluster.assert_audit_is_clean();
}

#[test]
fn while_the_driver_hangs_its_cards_take_no_new_pods_and_lose_none() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    cluster.apply(&[shared.pod("running", "gpu: 1", "echo >>starts; sleep 600")]);
    shared.lines("starts", 1);
    shared.write("hang", "");
    cluster.until_offered("n1", GPU, (8, 0));
    cluster.apply(&[shared.pod("new", "gpu: 1", "true")]);
    let pods = cluster.settled();
    assert_eq!((pods.running(), pods.evicted()), (vec!["running"], vec![]));
    std::fs::remove_file(shared.path("hang")).unwrap();
    cluster.until_phase("new", "Succeeded");
}

/// A script whose child process uses `mib` of the pod's card.
fn using(mib: u32) -> String {
    format!("sleep 600 & echo $! {mib} >use-${{NVIDIA_VISIBLE_DEVICES#GPU-}}; wait")
}

#[test]
fn an_overrun_of_a_share_is_only_reported_if_the_node_says_so() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "--stop-overruns=false") else { return };
    cluster.apply(&[
        shared.pod("modest", "mib: 30000", &using(29_000)),
        shared.pod("greedy", "mib: 30000", &using(31_000)),
    ]);
    let pods = cluster.until("the overrun is noticed", |pods| {
        pods.get("greedy").to_string().contains("GpuMemoryOverrun")
    });
    assert_mentions(
        &pods.get("greedy")["status"]["conditions"][1].to_string(),
        &["31000 MiB", "30000 MiB"],
    );
    assert_eq!(
        (pods.running().len(), &pods.get("modest")["status"]["conditions"][1]),
        (2, &Value::Null)
    );
    let top = eventually("the overrun is measured", || {
        Some(cluster.run("top").ok().stdout).filter(|top| top.contains("31000/30000Mi"))
    });
    assert_mentions(&top, &["90%", "31000/40960Mi"]);
}

#[test]
fn an_overrun_stops_the_pod() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    cluster.apply(&[shared.pod("greedy", "milli: 250", &using(10_241))]);
    assert_eq!(cluster.until_phase("greedy", "Failed")["status"]["reason"], "GpuMemoryOverrun");
}
