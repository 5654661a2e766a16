//! Pods with an image, on a real Docker.

use std::process::Command;
use std::sync::OnceLock;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::plugins::python_plugin;
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

pub const IMAGE: &str = "berth-test-shell";

/// Builds [`IMAGE`] from this machine's programs, so that nothing is pulled.
pub fn has_image() -> bool {
    static IS_MADE: OnceLock<bool> = OnceLock::new();
    let script = format!(
        "programs=$(for name in sh cat chmod dd grep id mkdir mv od perl rm sleep stty tar touch wc; do echo /bin/$name; done); \
         tar -ch $programs $(ldd $programs | grep -o '\\s/[^ ]*' | sort -u) | docker import - {IMAGE}"
    );
    let is_made =
        *IS_MADE.get_or_init(|| run(Command::new("sh").args(["-c", &script]), "").code == Some(0));
    if !is_made {
        tools::cannot_run("Docker is not installed, or its daemon is not running");
    }
    is_made
}

pub fn contained(name: &str, script: &str, more: Value) -> Value {
    let given =
        json!({"image": IMAGE, "imagePullPolicy": "Never", "command": ["/bin/sh", "-c", script]});
    pod(name, "")
        .containers(&[container("main", "").with(given).with(more)])
        .spec("restartPolicy: Never")
        .grace(1)
}

fn containers_of(pod: &Value, attempt: u32) -> usize {
    let filter =
        format!("label=berth.dev/run={}-{attempt}", pod["metadata"]["uid"].as_str().unwrap());
    run(Command::new("docker").args(["ps", "--all", "--quiet", "--filter", &filter]), "")
        .ok()
        .stdout
        .lines()
        .count()
}

#[test]
fn a_container_gets_a_plugins_envs_mounts_and_devices_and_its_limits() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "--container-network none");
    shared.write("file", "mounted\n");
    let Some(_plugin) = python_plugin(&agent.plugins(), "good", &shared, Some(&shared.path("")))
    else {
        return;
    };
    let script =
        "echo $GIVEN; cat /given/file; od -An -N1 -tx1 /dev/given; touch /given/new; exit 3";
    let output =
        cluster.run_script(&format!("--name p --image {IMAGE} --resource acme.io/good=2"), script);
    assert_eq!((output.code, &*output.stdout), (Some(3), "d2,d3\nmounted\n 00\n"), "{output:?}");
    assert_mentions(&output.stderr, &["Read-only"]);
    assert_eq!(containers_of(cluster.pods().get("p"), 0), 0);

    assert_eq!(
        cluster.run_script(&format!("--image {IMAGE}"), "[ -e /dev/given ] || [ -e /given ]").code,
        Some(1)
    );
    let greedy = cluster.run_script(
        &format!("--image {IMAGE} --memory 20Mi"),
        "exec dd if=/dev/zero of=/dev/null bs=200M count=1",
    );
    assert_eq!(greedy.code, Some(137));
}

#[test]
fn what_a_node_does_not_allow_fails_the_pod_and_says_which_setting() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent =
        Agent::joined(&cluster, "n1", "--container-network none --allow-processes false");
    let mounting = json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]});
    let volume = |source: Value| json!({"spec": {"volumes": [source.with(json!({"name": "v"}))]}});
    let host_path = contained("host-path", "echo >/v/written", mounting.clone())
        .with(volume(json!({"hostPath": {"path": shared.path("")}})));
    let privileged =
        contained("privileged", "true", json!({"securityContext": {"privileged": true}}));
    let capable = contained(
        "capable",
        "true",
        json!({"securityContext": {"capabilities": {"add": ["CHOWN"]}}}),
    );
    let writer = contained("", "echo kept >/v/file", mounting.clone())["spec"]["containers"][0]
        .clone()
        .with(json!({"name": "writer"}));
    cluster.apply(&[
        host_path.clone(),
        privileged,
        capable.clone(),
        contained("missing", "true", json!({"image": "berth-test-absent"})),
        contained("secret", "true", json!({"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]})),
        shared.pod("process", "", "true"),
        contained("sharing", "cat /v/file", mounting).inits(&[writer]).with(volume(json!({"emptyDir": {}}))),
    ]);
    let refused = [
        ("host-path", "allow_host_paths"),
        ("privileged", "allow_privileged"),
        ("capable", "allow_privileged"),
        ("missing", "not on this node"),
        ("secret", "spec.containers[0].env[0]"),
        ("process", "allow_processes"),
    ];
    for (name, words) in refused {
        assert_mentions(
            cluster.until_phase(name, "Failed")["status"]["message"].as_str().unwrap(),
            &[words],
        );
    }
    assert_eq!(cluster.run("logs -f sharing").ok().stdout, "kept\n");

    cluster.run("delete pods --all").ok();
    agent.kill();
    agent.command().args(["--allow-host-paths", "--allow-privileged"]);
    agent.start();
    cluster.apply(&[host_path, capable]);
    cluster.run("wait pods --all --for succeeded --timeout 60s").ok();
    assert!(shared.path("written").exists());
}

#[test]
fn a_container_does_not_outlive_its_supervisor_or_its_pod() {
    if !has_image() {
        return;
    }
    let cluster = Cluster::start();
    let agent = Agent::joined(&cluster, "n1", "--container-network none");
    cluster.apply(&[contained("p", "echo started; sleep 600", json!({}))]);
    let until_started = |evictions| {
        let has_started = || {
            cluster.pods().evicted().len() == evictions
                && cluster.pods().get("p").to_string().contains("startedAt")
        };
        eventually("the container has started", || has_started().then_some(()));
    };
    until_started(0);
    agent.supervisors()[0].signal(Signal::KILL).unwrap();
    until_started(1);
    let pod = cluster.pods().get("p").clone();
    assert_eq!([0, 1].map(|attempt| containers_of(&pod, attempt)), [0, 1]);
    cluster.run("delete pod p").ok();
    eventually("the pod's capacity is free", || {
        (cluster.status()["pods"]["running"] == 0).then_some(())
    });
    assert_eq!(containers_of(&pod, 1), 0);
}
