//! Device plugins on other gRPC stacks, through a real agent.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

/// Starts a plugin that offers `acme.io/MODE`, and records its calls in the file `MODE`.
pub fn python_plugin(
    dir: &Path,
    mode: &str,
    shared: &SharedDir,
    mounted: Option<&Path>,
) -> Option<Spawned> {
    let mut command = Command::new(tools::find("grpc-python")?);
    command
        .arg(tools::project_file("crates/e2e/tests/data/plugin.py"))
        .arg(dir)
        .args([&format!("acme.io/{mode}"), mode]);
    command.arg(shared.path(mode)).args(mounted).current_dir(tools::project_file("proto/kubelet"));
    Some(Spawned(command.stdin(Stdio::null()).spawn().unwrap()))
}

#[test]
fn a_grpcio_plugin_is_asked_in_order_and_the_ledger_records_its_choice() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "");
    let Some(_plugin) = python_plugin(&agent.plugins(), "good", &shared, None) else { return };
    let _watched =
        python_plugin(&agent.plugins().join("plugins_registry"), "watched", &shared, None);
    assert_eq!(
        cluster.run_script("--name p --resource acme.io/good=2", "echo $GIVEN").ok().stdout,
        "d2,d3\n"
    );
    let allocated = |id| json!({"container": "main", "resource": "acme.io/good", "id": id, "milli": 1000, "memoryMiB": 0});
    assert_eq!(cluster.pods().devices("p"), [allocated("d2"), allocated("d3")]);

    let script = "echo >>tries; [ $(wc -l <tries) = 2 ]";
    cluster
        .apply(&[shared.pod("again", "acme.io/good: 1", script).spec("restartPolicy: OnFailure")]);
    cluster.until_phase("again", "Succeeded");
    let calls = [
        "Registered",
        "Allocate d2,d3",
        "PreStartContainer d2,d3",
        "Allocate d3",
        "PreStartContainer d3",
        "PreStartContainer d3",
    ];
    let mut recorded = shared.lines("good", 6);
    recorded.sort_by_key(|call| call != "Registered");
    assert_eq!(recorded, calls);

    assert_eq!(shared.lines("watched", 1), ["Notified True"]);
    assert_eq!(
        cluster.run_script("--resource acme.io/watched=1", "echo $GIVEN").ok().stdout,
        "d3\n"
    );
}

#[test]
fn a_plugin_that_misbehaves_fails_only_its_own_pods() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "--plugin-timeout 5s");
    let modes = ["good", "hang", "crash", "empty", "nonsense", "not-ready", "flood", "too-many"];
    let plugins = modes.map(|mode| {
        python_plugin(&agent.plugins(), mode, &shared, None).inspect(|_| {
            shared.lines(mode, 1);
        })
    });
    if plugins.iter().any(Option::is_none) {
        return;
    }
    cluster.apply(&[
        shared.pod("bystander", "acme.io/good: 1", &until_file("done")),
        shared.pod("hung", "acme.io/hang: 1", "true"),
    ]);
    for (mode, words) in [
        ("crash", "Allocate failed"),
        ("empty", "no container"),
        ("nonsense", "cannot be set"),
        ("not-ready", "not ready"),
    ] {
        let output = cluster.run_script(&format!("--resource acme.io/{mode}=1"), "echo ran");
        assert_eq!(&*output.stdout, "");
        assert_ne!(output.code, Some(0));
        assert_mentions(&output.stderr, &[&format!("acme.io/{mode}"), words]);
        cluster.run_script("--resource acme.io/good=3", "true").ok();
    }
    assert_mentions(
        cluster.until_phase("hung", "Failed")["status"]["message"].as_str().unwrap(),
        &["not answered within 5s"],
    );
    cluster.until_offered("n1", "acme.io/crash", (4, 0));
    cluster.until_offered("n1", "acme.io/too-many", (0, 0));
    assert_mentions(&agent.log(), &["it lists 50000 devices"]);
    assert_eq!(cluster.pods().running(), ["bystander"]);
    assert_eq!(cluster.count("SELECT count(*) FROM device_bookings"), 1);
    cluster.assert_audit_is_clean();
}

pub fn stub(cluster: &Cluster, agent: &Agent, resource: &str, file: &Path) -> Spawned {
    let mut command = cluster.command(&format!("device-stub --resource {resource}"));
    Spawned(
        command
            .arg("--plugin-dir")
            .arg(agent.plugins())
            .arg("--devices-file")
            .arg(file)
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

#[test]
fn a_go_client_reads_which_pod_has_which_device() {
    let Some(grpcurl) = tools::find("grpcurl") else { return };
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    shared.write("devices", "a Unhealthy\nb Healthy 1\n");
    let _stub = stub(&cluster, &agent, "acme.io/nic", &shared.path("devices"));
    cluster.apply(&[shared.pod("ml/p", "acme.io/nic: 1, gpu: 1", "echo >started; sleep 600")]);
    shared.lines("started", 1);

    let call = |socket: &str, (file, method): (&str, &str), body: Value| {
        let socket = agent.plugins().join(socket).display().to_string();
        let mut command = Command::new(&grpcurl);
        // Older Go clients give the socket's path as the authority.
        command.args([
            "-plaintext",
            "-authority",
            &socket,
            "-proto",
            file,
            "-d",
            &body.to_string(),
            &format!("unix://{socket}"),
            method,
        ]);
        run(command.current_dir(tools::project_file("proto/kubelet")), "")
    };
    let ask = |method: &str, body| {
        call(
            "pod-resources/kubelet.sock",
            ("pod_resources.proto", &format!("v1.PodResourcesLister/{method}")),
            body,
        )
    };
    let devices = json!([
        {"resourceName": "acme.io/nic", "deviceIds": ["b"], "topology": {"nodes": [{"ID": "1"}]}},
        {"resourceName": "nvidia.com/gpu", "deviceIds": ["fake-gpu-0"]},
    ]);
    let pod = json!({"name": "p", "namespace": "ml", "containers": [{"name": "main", "devices": devices}]});
    assert_eq!(ask("List", json!({})).json()["podResources"], json!([pod]));
    assert_eq!(
        ask("Get", json!({"podName": "p", "podNamespace": "ml"})).json()["podResources"],
        pod
    );
    assert_mentions(&ask("Get", json!({"podName": "q"})).stderr, &["NotFound"]);
    assert_eq!(ask("GetAllocatableResources", json!({})).json()["devices"], devices);
    let registered = call(
        "kubelet.sock",
        ("device_plugin.proto", "v1beta1.Registration/Register"),
        json!({"version": "v0"}),
    );
    assert_mentions(&registered.stderr, &["InvalidArgument", "not supported"]);
}

#[test]
fn capacity_may_fall_below_what_is_allocated() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "");
    let _other = Agent::joined(&cluster, "n2", "--fake-gpus 1xT4");
    let on_n1 = |pod: Value| pod.spec("nodeSelector: {kubernetes.io/hostname: n1}");
    for (resource, evicted) in [("acme.io/nic", 0), ("nvidia.com/gpu", 1)] {
        let limits = format!("{resource}: 1");
        let file = format!("devices-{evicted}");
        let plugin = stub(&cluster, &agent, resource, &shared.path(&file));
        let script = format!("echo >>started-{evicted}; sleep 600");
        cluster.apply(&pods("p", 4, |name| on_n1(shared.pod(name, &limits, &script))));
        shared.lines(&format!("started-{evicted}"), 4);
        cluster.apply(&[on_n1(shared.pod("waiter", &limits, "true"))]);

        shared.write(&file, "dev-0 Unhealthy\ndev-1\ndev-2\ndev-3\n");
        cluster.until_offered("n1", resource, (4, 3));
        drop(plugin);
        cluster.until_offered("n1", resource, (4, 0));
        cluster.run_script("--node n1", "true").ok();
        cluster.run_script("--gpus 1", "true").ok();
        let pods = eventually("the evictions have settled", || {
            Some(cluster.settled()).filter(|pods| pods.running().len() == 4 - evicted)
        });
        pods.assert_waits("waiter", &[resource, "most free 0"]);
        assert_eq!(pods.evicted().len(), evicted);
        cluster.assert_audit_is_clean();
        cluster.run("delete pods --all").ok();
    }
}
