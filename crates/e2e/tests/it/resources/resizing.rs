//! `berth resize`.

use rustix::process::Signal;
use serde_json::json;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::{Cluster, Spawned, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

#[test]
fn a_resize_stays_within_its_node_card_and_queue_or_changes_nothing() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "cpu: 16, memory: 8Gi, gpu: 1").card_mib(16_000),
        queue("parent", "cpu: 6"),
        queue("q", "").spec("parent: parent"),
        pod("p", "cpu: 2, memory: 1Gi, milli: 500").in_queue("q"),
        pod("neighbour", "milli: 300"),
        pod("waits", "milli: 400"),
    ]);
    let before =
        (cluster.until_running(&["neighbour", "p"]).get("p").clone(), cluster.node_info("n"));
    cluster.run("resize p --cpu 7").refused(&["parent", "limited to 6"]);
    cluster.run("resize p --cpu 3 --memory 9Gi").refused(&["9Gi", "8Gi"]);
    cluster.run("resize p --gpu-milli 800").refused(&["gpu-0", "700"]);
    cluster.run("resize p --cpu -2").refused(&["above 0"]);
    cluster.run("resize waits --cpu 1").refused(&["not running"]);
    assert_eq!((cluster.pods().get("p").clone(), cluster.node_info("n")), before);

    let change = json!({"name": "p", "resources": {"cpu": "+2"}, "call": "once"});
    for _ in 0..2 {
        cluster.operation("resize", change.clone());
        assert_eq!(cluster.node_info("n")["usage"]["cpu"], "4");
    }
    for word in ["resized", "unchanged"] {
        assert_mentions(&cluster.run("resize p --undo").ok().stdout, &[word]);
        assert_eq!(cluster.node_info("n"), before.1);
    }

    cluster.run("resize p --gpu-milli 300").ok();
    let pods = cluster.until_running(&["neighbour", "p", "waits"]);
    assert_eq!(
        (&pods.devices("p")[0]["milli"], &pods.devices("p")[0]["memoryMiB"]),
        (&json!(300), &json!(4800))
    );
    cluster.run("resize p --undo").refused(&["gpu-0"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn capacity_is_freed_only_once_the_agent_has_applied_a_resize_and_a_silent_agent_changes_nothing() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n", "");
    cluster.apply(&[
        shared.pod("p", "cpu: 60", "echo >started; sleep 600"),
        shared.pod("next", "cpu: 10", "sleep 600"),
    ]);
    shared.lines("started", 1);

    send(agent.pid(), Signal::STOP);
    cluster.run("resize p --cpu 62").refused(&["was not resized", "had not answered"]);
    send(agent.pid(), Signal::CONT);
    eventually("the resize is rolled back", || {
        (cluster.node_info("n")["usage"]["cpu"] == "60").then_some(())
    });
    let is_resizing = |pods: &crate::support::Pods| {
        pods.get("p")["status"]["conditions"].to_string().contains("PodResizeInProgress")
    };
    cluster.until("the agent has answered", |pods| !is_resizing(pods));

    send(agent.pid(), Signal::STOP);
    let mut shrinking = Spawned(
        cluster.command("resize p --cpu 4").stdout(std::process::Stdio::null()).spawn().unwrap(),
    );
    assert_eq!(cluster.until("the pod is being resized", is_resizing).running(), ["p"]);
    assert_eq!(cluster.node_info("n")["usage"]["cpu"], "60");
    send(agent.pid(), Signal::CONT);
    assert!(shrinking.0.wait().unwrap().success());
    cluster.until_running(&["next", "p"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_resize_that_the_agent_cannot_apply_changes_nothing() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n", "");
    let uses_memory =
        "kept=$(head -c 30000000 /dev/zero | tr '\\0' x); echo >started; sleep 600; echo $kept";
    cluster.apply(&[shared.pod("p", "cpu: 1, memory: 500Mi", uses_memory)]);
    shared.lines("started", 1);
    let before = cluster.node_info("n");
    cluster.run("resize p --cpu 2 --memory 8Mi").refused(&["could not apply", "more than 8 MiB"]);
    assert_eq!(cluster.node_info("n"), before);
    assert_eq!(
        cluster.pods().get("p")["spec"]["containers"][0]["resources"]["limits"]["memory"],
        "500Mi"
    );
    cluster.run("resize p --memory 400Mi").ok();
    assert_eq!(
        cluster.until_running(&["p"]).get("p")["spec"]["containers"][0]["resources"]["limits"]["memory"],
        "400Mi"
    );
    cluster.assert_audit_is_clean();
}
