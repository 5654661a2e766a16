//! Pinned CPUs, as the kernel sees them.

use std::collections::BTreeSet;

use berth_client::agent::AgentClient;
use berth_model::run::Report;
use serde_json::{Value, json};

use crate::node::containers::{IMAGE, has_image};
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{eventually, tools};

fn cores_in(status: &str) -> Option<BTreeSet<u32>> {
    let list = status.lines().rev().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    Some(list.trim().split(',').flat_map(range).collect())
}

fn follows_the_ledger(image: Value) {
    let all = cores_in(&std::fs::read_to_string("/proc/self/status").unwrap()).unwrap();
    if all.len() < 2 {
        return tools::cannot_run("the test needs two cores");
    }
    let cluster = Cluster::start_with(1, &[super::UNTHROTTLED]);
    let _agent = Agent::joined(&cluster, "n", "--container-network none");
    let printing = |name: &str, limits: &str| {
        let script = "while :; do grep Cpus_allowed_list /proc/self/status; sleep 0.1; done";
        let given = json!({"image": image, "imagePullPolicy": "Never", "command": ["/bin/sh", "-c", script]});
        pod(name, "").containers(&[container("main", limits).with(given)]).grace(0)
    };
    let output = |name: &str| cluster.run(&format!("logs {name}")).stdout;
    let until_on = |name: &str, cores: &BTreeSet<u32>| {
        eventually(&format!("{name} runs on {cores:?}"), || {
            cores_in(&output(name)).filter(|allowed| allowed == cores)
        });
    };
    let allocated = || -> BTreeSet<u32> {
        cluster
            .until_running(&["free", "pinned"])
            .cores("pinned")
            .as_object()
            .unwrap()
            .keys()
            .map(|core| core.parse().unwrap())
            .collect()
    };
    cluster.apply(&[printing("free", "cpu: 1")]);
    until_on("free", &all);

    cluster.apply(&[printing("pinned", "cpu: 1").pinned()]);
    let first = allocated();
    until_on("pinned", &first);
    assert_eq!(
        cores_in(output("pinned").lines().next().unwrap()),
        Some(first.clone()),
        "the pod starts pinned"
    );
    until_on("free", &(&all - &first));

    cluster.run("resize pinned --cpu 2").ok();
    assert_eq!((first.len(), allocated().len(), allocated().is_superset(&first)), (1, 2, true));
    until_on("pinned", &allocated());
    cluster.run("resize pinned --cpu 500m").ok();
    assert_eq!(allocated().len(), 1);
    until_on("pinned", &allocated());
    until_on("free", &(&all - &allocated()));

    cluster.run("delete pod pinned").ok();
    until_on("free", &all);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_process_runs_on_the_cores_that_the_ledger_gives_it() {
    follows_the_ledger(Value::Null);
}

#[test]
fn a_container_runs_on_the_cores_that_the_ledger_gives_it() {
    if has_image() {
        follows_the_ledger(IMAGE.into());
    }
}

#[test]
fn cores_are_on_the_numa_node_of_the_pods_cards() {
    let cluster = Cluster::start();
    let client = AgentClient::new(
        &cluster.variable("BERTH_SERVER"),
        &cluster.admin(),
        &Default::default(),
        "n",
    )
    .unwrap();
    let card = |numa: u32| json!({"id": format!("gpu-{numa}"), "memoryMib": 16_000, "numa": numa});
    let info = json!({
        "architecture": "amd64",
        "capacity": {"cpu": 8000},
        "cores": Value::from_iter((0..8).map(|core| (core.to_string(), json!(core % 2)))),
        "devices": {"nvidia.com/gpu": [card(0), card(1)]},
    });
    let info = Some(serde_json::from_value(info).unwrap());
    client.report(&Report { machine: Some("m".to_owned()), info, ..Default::default() }).unwrap();

    let ask = |name: &str| pod(name, "gpu: 1, cpu: 3").pinned();
    assert_eq!(cluster.capacity(&ask("p"))["total"], 2);
    assert_eq!(cluster.capacity(&pod("p", "gpu: 1, cpu: 5").pinned())["total"], 0);
    cluster.apply(&pods("p", 2, ask));
    let pods = cluster.until_running(&["p-0", "p-1"]);
    for name in pods.running() {
        let cores = match pods.devices(name)[0]["id"].as_str().unwrap() {
            "gpu-0" => json!({"0": 1000, "2": 1000, "4": 1000}),
            _ => json!({"1": 1000, "3": 1000, "5": 1000}),
        };
        assert_eq!(pods.cores(name), cores);
    }
}
