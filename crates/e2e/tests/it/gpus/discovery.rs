//! Finding NVIDIA's cards.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::{GPU, card};
use crate::support::cluster::Cluster;
use crate::support::gpus::{driver, nvml_agent, put, with_nvml};
use crate::support::objects::Edit;
use crate::support::{assert_mentions, eventually};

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
fn a_card_with_no_memory_of_its_own_takes_part_of_the_machines() {
    let Some(shared) = driver() else { return };
    let cluster = Cluster::start();
    let memory_mib = |node: &str| {
        let node = &cluster.get(&format!("node {node}"))[0];
        let memory: berth_model::quantity::Quantity =
            node["status"]["allocatable"]["memory"].as_str().unwrap().parse().unwrap();
        let of_card = node["metadata"]["labels"]["nvidia.com/gpu.memory"].as_str().unwrap();
        (memory.units() >> 20, of_card.parse::<i128>().unwrap())
    };
    let mut usual = nvml_agent(&cluster, "usual", &shared, "");
    usual.start();
    let all = memory_mib("usual").0;
    drop(usual);

    shared.write("unified", "");
    let mut agents = [("spark", ""), ("split", "--node-memory 1Gi")]
        .map(|(name, flags)| nvml_agent(&cluster, name, &shared, flags));
    for agent in &mut agents {
        agent.start();
    }
    let (of_node, of_card) = memory_mib("spark");
    assert_eq!((of_node + of_card, of_card), (all, all * 3 / 4));
    assert_eq!(memory_mib("split"), (1024, all - 1024));

    let greedy = shared.pod("greedy", "mib: 100", "sleep 600 & echo $! 200 >use-0; wait");
    cluster.apply(&[greedy.spec("nodeSelector: {kubernetes.io/hostname: spark}")]);
    assert_eq!(cluster.until_phase("greedy", "Failed")["status"]["reason"], "GpuMemoryOverrun");
}

#[test]
fn the_agent_loads_the_uvm_module_which_a_pod_could_not() {
    let Some(shared) = driver() else { return };
    let cluster = Cluster::start();
    put(&shared.path("host/dev/nvidiactl"), "");
    let loader = shared.path("bin/nvidia-modprobe");
    put(&loader, &format!("#!/bin/sh\necho \"$@\" >>{}; exit 3\n", shared.path("calls").display()));
    std::fs::set_permissions(&loader, PermissionsExt::from_mode(0o755)).unwrap();
    let mut agent = nvml_agent(&cluster, "n1", &shared, "");
    agent.command().env("PATH", shared.path("bin"));
    agent.start();
    assert_eq!(shared.lines("calls", 1), ["-u -c=0"]);
    let log = eventually("the failure is logged", || {
        Some(agent.log()).filter(|log| log.contains("nvidia-uvm"))
    });
    assert_mentions(&log, &["nvidia-modprobe ended with exit status: 3"]);

    agent.kill();
    put(&shared.path("host/dev/nvidia-uvm"), "");
    agent.start();
    assert_eq!(shared.lines("calls", 1).len(), 1);
}
