//! Resource plugins that work.

use serde_json::{Value, json};

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::plugins::Plugins;
use crate::support::{assert_mentions, berth, eventually, run};

fn works_from_end_to_end(plugins: &Plugins) {
    let cluster = plugins.cluster(1, &[]);
    cluster.apply(&[
        node("none", "cpu: 64").seats("seats", 0),
        node("two", "cpu: 8").seats("seats", 2),
    ]);
    let ask = |name: &str| pod(name, "cpu: 1").seats("seats", 1);
    assert_eq!(cluster.capacity(&ask("p")), json!({"nodes": {"two": 2}, "total": 2}));
    cluster.apply(&pods("p", 4, ask));
    cluster.until_running(&["p-0", "p-1"]);
    plugins.until_used("seats", json!({"none": 0, "two": 2}));

    let more = cluster.run(r#"node set-capacity none --plugin seats+={"seats":5} -o json"#).json();
    assert_eq!(more, json!({"before": {"seats": 0}, "after": {"seats": 5}}));
    assert_eq!(cluster.until_running(&["p-0", "p-1", "p-2"]).node("p-2"), Some("none"));
    eventually("the plugin's metrics are served", || {
        let metrics = cluster.request_as(&cluster.admin(), "GET /metrics", "").body;
        metrics.contains("berth_plugin_seats_used{nodename=\"two\"} 2").then_some(())
    });
    cluster.until("the pool is said to be empty", |pods| {
        pods.get("p-3")["status"].to_string().contains("plugin")
    });

    cluster.run("delete pod p-3 p-0").ok();
    plugins.until_used("seats", json!({"none": 1, "two": 1}));
    cluster.run(r#"resize p-2 --plugin seats={"seats":2}"#).refused(&["seats free on none: 1"]);
    cluster.run(r#"resize p-2 --plugin seats={"seats":1}"#).ok();
    plugins.until_used("seats", json!({"none": 2, "two": 1}));
    for _ in 0..2 {
        cluster.run("resize p-2 --undo").ok();
        plugins.until_used("seats", json!({"none": 1, "two": 1}));
    }
    cluster.run(r#"node set-usage two --name desk --plugin seats={"seats":1}"#).ok();
    assert_eq!(cluster.capacity(&ask("p"))["total"], 0);
    cluster.assert_audit_is_clean();

    cluster.run("delete node two --force").ok();
    plugins.until_used("seats", json!({"none": 1}));
}

#[test]
fn a_plugin_of_the_second_generation_is_asked_only_what_it_offers() {
    let plugins = Plugins::new(&["seats"], 3);
    works_from_end_to_end(&plugins);
    assert!(plugins.requests("seats", "get-metrics")[0]["nodes"].is_array());
    assert!(plugins.requests("seats", "get-nodes-resource-info").is_empty());
    let written = &plugins.requests("seats", "set-node-resource-usage")[0];
    assert_eq!([written.get("resource"), written.get("resource_request")], [Some(&Value::Null); 2]);
}

#[test]
fn a_plugin_of_the_first_generation_works_too() {
    let plugins = Plugins::new(&["seats"], 3);
    plugins.write("seats", "before-verbs", "echo 'no such command'; exit 128");
    plugins.write("seats", "after-remove-node", "exit");
    plugins.write("seats", "before-any", "echo 'a line of its log' >&2");
    works_from_end_to_end(&plugins);
    assert!(plugins.requests("seats", "get-metrics")[0]["nodename"].is_string());
}

#[test]
fn a_pod_waits_for_its_plugin_and_then_gets_its_parameters() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let plugins = Plugins::new(&["licence-seats"], 2);
    let _agent = Agent::joined(&cluster, "older", "");
    let script = "echo \"$LM_LICENSE_FILE\" >told; echo \"$BERTH_RESOURCE_LICENCE_SEATS\" >>told";
    cluster.apply(&[shared.pod("p", "", script).seats("licence-seats", 2)]);
    cluster
        .until("the pod has a wait reason", |pods| {
            pods.get("p")["status"].to_string().contains("not loaded")
        })
        .assert_waits("p", &["licence-seats"]);

    plugins.write("licence-seats", "before-any", "env >environment");
    let mut allocator = cluster.command("serve allocator --monitor-listen 127.0.0.1:0");
    allocator.env("BERTH_RESOURCE_PLUGIN_DIR", plugins.dir()).stderr(std::process::Stdio::null());
    let _allocator = crate::support::cluster::Spawned(allocator.spawn().unwrap());
    let old_allocator = cluster.signal("allocator-0", rustix::process::Signal::STOP);
    let variables = shared.lines("told", 2);
    crate::support::cluster::send(old_allocator, rustix::process::Signal::CONT);
    assert_eq!(
        (&*variables[0], &yaml(&variables[1])["seats"]),
        ("27000@licences.example.com", &json!(2))
    );
    cluster.until_phase("p", "Succeeded");
    plugins.until_used("licence-seats", json!({"older": 0}));
    assert!(!plugins.read("licence-seats", "environment").contains("BERTH_DATABASE_URL"));
}

#[test]
fn replicas_never_give_out_more_than_the_pool_and_a_gang_takes_all_or_nothing() {
    let plugins = Plugins::new(&["seats"], 5);
    let cluster = plugins.cluster(3, &[]);
    let ask = |name: &str| pod(name, "gpu: 1").seats("seats", 1);
    cluster.apply(&[pods("n", 2, |name| node(name, "gpu: 4")), gang("six", 6, "", ask)].concat());
    let says = |pod: &str, words: &str| {
        cluster.until(words, |pods| pods.get(pod)["status"].to_string().contains(words))
    };
    says("six-0", "has capacity for 5");
    cluster.apply(&pods("p", 8, ask));
    cluster.until("the pool is used up", |pods| pods.running().len() >= 5);
    assert_eq!(says("p-7", "/2 nodes").running_of("p"), 5);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_folder_that_cannot_be_read_stops_the_start() {
    let dir = tempfile::tempdir().unwrap();
    let mut up = berth();
    up.args(["up", "--detach", "--no-agent", "--listen", "127.0.0.1:0", "--dir"]).arg(dir.path());
    let output = run(up.env("BERTH_RESOURCE_PLUGIN_DIR", "/nonexistent"), "");
    run(berth().args(["down", "--dir"]).arg(dir.path()), "");
    assert_mentions(&output.stderr, &["resource_plugin_dir", "/nonexistent"]);
}
