//! What an agent takes from device plugins, and what `berth run` follows.

use berth_devices::pb::plugin::{ContainerAllocateResponse, Device};
use berth_devices::{PluginServer, SOCKET};
use prost::Message;

use super::cluster;
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::{assert_mentions, eventually};

fn devices(count: u32, id_length: usize) -> Vec<Device> {
    let device =
        |at| Device { id: format!("{at:0id_length$}"), health: "Healthy".into(), topology: None };
    (0..count).map(device).collect()
}

/// Starts a device plugin that offers `acme.io/NAME`.
fn start_plugin(
    cluster: &Cluster,
    agent: &Agent,
    name: &str,
    count: u32,
) -> Result<PluginServer, String> {
    cluster.runtime.block_on(async {
        let mut stub = PluginServer::new(devices(count, 63), agent.plugins().join(name));
        stub.start().unwrap();
        stub.register(&agent.plugins().join(SOCKET), &format!("acme.io/{name}")).await?;
        Ok(stub)
    })
}

#[test]
fn the_fullest_node_runs_pods_and_a_list_past_a_limit_is_not_believed() {
    let cluster = cluster();
    let agent = Agent::joined(&cluster, "n", "--fake-gpus 1024xT4");
    let start_plugin = |name: &str, count| start_plugin(&cluster, &agent, name, count);
    let offered =
        |name: &str, counts| cluster.until_offered("n", &format!("acme.io/{name}"), counts);
    let most = start_plugin("most", 2048).unwrap();
    offered("most", (2048, 2048));
    most.update(devices(2049, 63));
    offered("most", (2048, 0));

    let _most = start_plugin("most", 2048).unwrap();
    let small: Vec<_> =
        (0..62).map(|at| start_plugin(&format!("small-{at}"), 1).unwrap()).collect();
    let rest = start_plugin("rest", 962).unwrap();
    offered("rest", (962, 962));
    offered("small-61", (1, 1));
    assert_mentions(&start_plugin("more", 0).err().unwrap(), &["at most 64 resources"]);
    cluster.run_script("--gpus 1 --resource acme.io/most=2 --resource acme.io/rest=1", "true").ok();
    assert_eq!(cluster.get("devices").len(), 4096);

    rest.update(devices(963, 63));
    offered("rest", (962, 0));
    small[0].update(devices(1, 64));
    offered("small-0", (1, 0));
}

#[test]
fn a_plugins_answer_for_a_container_has_its_limit() {
    let cluster = cluster();
    let agent = Agent::joined(&cluster, "n", "");
    let stub = start_plugin(&cluster, &agent, "wordy", 1).unwrap();
    let with_answer_of = |bytes: usize| {
        let answer = |length| ContainerAllocateResponse {
            envs: [("GIVEN".into(), "x".repeat(length))].into(),
            ..Default::default()
        };
        let answer =
            (0..bytes).rev().map(answer).find(|answer| answer.encoded_len() == bytes).unwrap();
        let length = answer.envs["GIVEN"].len();
        stub.on_allocate(move |_| Ok(answer.clone()));
        cluster.run_script("--resource acme.io/wordy=1", &format!("[ ${{#GIVEN}} = {length} ]"))
    };
    with_answer_of(64 << 10).ok();
    let refused = with_answer_of((64 << 10) + 1);
    assert_ne!(refused.code, Some(0));
    assert_mentions(&refused.stderr, &["more than 64 KiB"]);
}

#[test]
fn output_of_gang_members_past_the_follow_limit_comes_later() {
    let cluster = cluster();
    let shared = SharedDir::new();
    let _agents: Vec<_> =
        (0..33).map(|at| Agent::joined(&cluster, &format!("n{at}"), "")).collect();
    let go = until_file(shared.path("go").to_str().unwrap());
    let mut command = cluster.script("--nodes 33", &format!("echo here; {go}"));
    let mut run =
        command.stdout(std::fs::File::create(shared.path("out")).unwrap()).spawn().unwrap();
    eventually("all run", || (cluster.pods().running().len() == 33).then_some(()));
    assert_eq!(shared.lines("out", 32).len(), 32);
    shared.write("go", "");
    assert!(run.wait().unwrap().success());
    assert_eq!(shared.read("out").matches("here").count(), 33);
}
