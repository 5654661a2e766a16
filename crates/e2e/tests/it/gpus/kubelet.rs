//! Cards and shares in the pods of a real kubelet.

use std::path::PathBuf;

use base64::Engine;
use berth_devices::pb::plugin::ContainerAllocateResponse;
use prost::Message;
use serde_json::{Value, json};

use super::with_machines_programs;
use crate::kubernetes::kubelet::{kubelet_flags, sleeping_pod, until_running};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::gpus::{
    driver, driver_with_bindings, make_nvidia_devices, make_root_without_usr, nvml_agent, probe,
    put,
};
use crate::support::kube::Kube;
use crate::support::objects::*;
use crate::support::{berth, eventually, run, tools};

fn scripted_pod(name: &str, limits: &str, script: &str) -> Value {
    let mut pod = sleeping_pod(name, limits).spec("restartPolicy: Never");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    pod
}

/// Runs the pod to its end, and gives what it printed.
fn output_of(kube: &Kube, pod: Value) -> String {
    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
    kube.create(&[pod]);
    let pods = kube.until_pods("the pod has ended", |pods| {
        ["Succeeded", "Failed"].iter().any(|phase| pods.get(&name)["status"]["phase"] == *phase)
    });
    let output = kube.kubectl(&format!("logs {name}")).stdout;
    assert_eq!(
        pods.get(&name)["status"]["phase"],
        "Succeeded",
        "{output} {}",
        pods.get(&name)["status"]
    );
    output
}

/// What the kubelet was answered for the pod's one container.
fn allocate_response(kube: &Kube, pod: &str) -> ContainerAllocateResponse {
    let uid = kube.get(&format!("pod {pod}"))["metadata"]["uid"].take();
    let path = format!(
        "{}/device-plugins/kubelet_internal_checkpoint",
        kube.variable("KUBE_LAB_KUBELET_DIR")
    );
    let checkpoint: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let entry = checkpoint["Data"]["PodDeviceEntries"]
        .as_array()
        .unwrap()
        .iter()
        .find(|entry| entry["PodUID"] == uid);
    let bytes =
        base64::prelude::BASE64_STANDARD.decode(entry.unwrap()["AllocResp"].as_str().unwrap());
    ContainerAllocateResponse::decode(&bytes.unwrap()[..]).unwrap()
}

/// The node's own root, as seen from outside the lab.
fn node_root(kube: &Kube) -> PathBuf {
    let pid = std::fs::read_to_string(kube.path("lab/init.pid")).unwrap();
    format!("/proc/{}/root", pid.split(' ').next().unwrap()).into()
}

fn start_agent(kube: &Kube, cluster: &Cluster, shared: &SharedDir) -> Agent {
    let flags = format!("{} --host-root {}", kubelet_flags(kube), node_root(kube).display());
    let mut agent = nvml_agent(cluster, "lab", shared, &flags);
    agent.start();
    agent
}

#[test]
fn a_share_is_capped_in_its_pod_on_a_tainted_node_and_a_whole_card_loads_no_library() {
    let Some((shared, kube)) = driver_with_bindings().zip(Kube::with_crds("--node")) else {
        return;
    };
    make_root_without_usr(&shared.path("root"));
    kube.lab("image", &["localhost/no-usr:1", shared.path("root").to_str().unwrap()]);
    kube.kubectl("taint node lab nvidia.com/gpu=present:NoSchedule").ok();
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let agent = Agent::joined(
        &cluster,
        "lab",
        &format!("--fake-gpus 2xA100:4096 {}", kubelet_flags(&kube)),
    );
    let pod = |name: &str, limits: &str, script: &str| {
        let mut pod = with_machines_programs(scripted_pod(name, limits, script), &shared.path(""));
        pod["spec"]["containers"][0]["image"] = "localhost/no-usr:1".into();
        pod.spec("securityContext: {runAsUser: 1234}")
    };
    let script = format!("echo $CUDA_VISIBLE_DEVICES; {}", probe(&shared, "every_check"));
    assert_eq!(output_of(&kube, pod("share", "milli: 250", &script)), "0\nthe cap holds\n");
    let whole = pod(
        "whole",
        "gpu: 2",
        "echo $CUDA_VISIBLE_DEVICES; grep -c berth-gpu-cap /proc/self/maps; true",
    );
    assert_eq!(output_of(&kube, whole.spec("tolerations: [{operator: Exists}]")), "0,1\n0\n");

    let caps = agent.state().join("gpu-caps");
    assert_eq!(caps.read_dir().unwrap().count(), 1);
    kube.remove("share");
    eventually("the cap's files are gone", || {
        (caps.read_dir().unwrap().count() == 0).then_some(())
    });
}

#[test]
fn a_process_that_gets_round_the_cap_is_killed_and_its_pod_is_told() {
    let Some((shared, kube)) = driver().zip(Kube::with_crds("--node")) else { return };
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let _agent = start_agent(&kube, &cluster, &shared);
    let marks = [("greedy", 100_001, 31_000), ("modest", 100_002, 29_000)];
    let mark = |number: u32| format!("{number}{}", std::process::id());
    kube.create(&marks.map(|(name, number, _)| {
        scripted_pod(name, "mib: 30000", &format!("exec sleep {}", mark(number)))
    }));
    until_running(&kube, 2);
    for (name, number, mib) in marks {
        let pid = run(
            std::process::Command::new("pgrep").args(["-xf", &format!("sleep {}", mark(number))]),
            "",
        )
        .ok()
        .stdout;
        shared.write(
            &format!("use-{}", super::card(&cluster.pods(), name)),
            &format!("{} {mib}", pid.trim()),
        );
    }
    kube.until_described(
        "pod greedy",
        &["GpuMemoryOverrun", "31000 MiB", "its share is 30000 MiB"],
    );
    let pods = kube.until_pods("it has failed", |pods| pods.in_phase("Failed") == ["greedy"]);
    assert_eq!(pods.running(), ["modest"]);
    eventually("the cards are measured", || {
        cluster.run("top devices").ok().stdout.contains("29000/40960Mi").then_some(())
    });
}

/// As the toolkit of the GPU Operator writes it, cut down.
const MANAGEMENT_SPEC: &str = "
cdiVersion: 0.5.0
kind: management.nvidia.com/gpu
devices:
- name: all
  containerEdits:
    deviceNodes:
    - {path: /dev/nvidia7, hostPath: /run/nvidia/driver/dev/nvidia7}
    - {path: /dev/nvidia8, hostPath: /run/nvidia/driver/dev/nvidia8}
    - {path: /dev/nvidiactl, hostPath: /run/nvidia/driver/dev/nvidiactl}
    - {path: /dev/nvidia-caps/nvidia-cap1, hostPath: /run/nvidia/driver/dev/nvidia-caps/nvidia-cap1}
containerEdits:
  mounts: [{containerPath: /usr/lib64/libcuda.so.580.1, hostPath: /run/nvidia/driver/usr/lib64/libcuda.so.580.1}]
  hooks: [{hookName: createContainer, path: /usr/local/nvidia/toolkit/nvidia-cdi-hook}]
";

#[test]
fn cards_reach_pods_by_the_toolkit_by_cdi_under_the_gpu_operator_and_on_gke() {
    let Some((shared, kube)) = driver().zip(Kube::with_crds("--node")) else { return };
    let root = node_root(&kube);
    make_nvidia_devices(&shared, &root.join("run/nvidia/driver/dev"));
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let _agent = start_agent(&kube, &cluster, &shared);
    let cdi_names = |pod: &str, script: &str, more_output: &str| {
        let script =
            format!("echo $NVIDIA_VISIBLE_DEVICES /dev/nvidia*; cat /dev/nvidia8 2>&1; {script}");
        let opened = "cat: can't open '/dev/nvidia8': No such device or address";
        assert_eq!(
            output_of(&kube, scripted_pod(pod, "gpu: 1", &script)),
            format!("GPU-0 /dev/nvidia-uvm /dev/nvidia8 /dev/nvidiactl\n{opened}\n{more_output}")
        );
        let names = Vec::from_iter(
            allocate_response(&kube, pod).cdi_devices.into_iter().map(|device| device.name),
        );
        kube.remove(pod);
        cluster.until("its card is free", |pods| pods.0.is_empty());
        names
    };
    assert_eq!(cdi_names("toolkit", "true", ""), [""; 0]);

    put(
        &root.join("run/cdi/nvidia.json"),
        r#"{"kind": "nvidia.com/gpu", "devices": [{"name": "GPU-0"}]}"#,
    );
    assert_eq!(cdi_names("cdi", "true", ""), ["nvidia.com/gpu=GPU-0"]);

    put(&root.join("run/cdi/management.nvidia.com-gpu.yaml"), MANAGEMENT_SPEC);
    assert_eq!(cdi_names("operator", "true", ""), ["berth.dev/gpu=GPU-0"]);
    let written: Value =
        serde_json::from_slice(&std::fs::read(root.join("run/cdi/berth.dev-gpu.json")).unwrap())
            .unwrap();
    let nodes = |name: &str| json!([{"path": format!("/dev/{name}"), "hostPath": format!("/run/nvidia/driver/dev/{name}")}]);
    let device =
        |id: &str, name: &str| json!({"name": id, "containerEdits": {"deviceNodes": nodes(name)}});
    let expected = yaml(MANAGEMENT_SPEC).with(json!({
        "kind": "berth.dev/gpu",
        "devices": [device("GPU-0", "nvidia8"), device("GPU-1", "nvidia7")],
        "containerEdits": {"deviceNodes": nodes("nvidiactl"), "env": ["NVIDIA_VISIBLE_DEVICES=void"]},
    }));
    assert_eq!(written, expected);

    kube.lab("exec", &["mount", "-t", "tmpfs", "none", "/home"]);
    put(&root.join("home/kubernetes/bin/nvidia/lib64/libnvidia-ml.so.1"), "of GKE\n");
    assert_eq!(cdi_names("gke", "cat /usr/local/nvidia/lib64/*", "of GKE\n"), [""; 0]);
}

#[test]
fn an_agent_on_a_node_whose_cards_have_no_driver_or_no_toolkit_yet_is_not_ready_and_says_why() {
    let Some(kube) = Kube::start("--node") else { return };
    let shared = SharedDir::new();
    let cluster = kube.berth(&[]);
    let device = shared.path("host/sys/bus/pci/devices/0000:01:00.0");
    put(&device.join("vendor"), "0x10de\n");
    // The sound device of a card is no card.
    put(&device.join("class"), "0x040300\n");
    let monitor = format!("127.0.0.1:{}", tools::free_port());
    let mut agent = nvml_agent(
        &cluster,
        "lab",
        &shared,
        &format!("{} --monitor-listen {monitor}", kubelet_flags(&kube)),
    );
    agent.spawn();
    let health = || run(berth().args(["health", &monitor]), "");
    eventually("it is ready, with nothing to do", || (health().code == Some(0)).then_some(()));

    put(&device.join("class"), "0x030200\n");
    eventually("it says why", || agent.log().contains("but NVML cannot be loaded").then_some(()));
    health().refused(&["NVIDIA's driver"]);

    agent.kill();
    put(&shared.path("host/run/nvidia/validations/driver-ready"), "");
    agent.command().args(["--fake-gpus", "1xA100"]);
    agent.spawn();
    eventually("it waits for the Operator", || {
        health().stderr.contains("container toolkit").then_some(())
    });
    put(&shared.path("host/run/nvidia/validations/toolkit-ready"), "");
    eventually("it serves the card", || (health().code == Some(0)).then_some(()));
}
