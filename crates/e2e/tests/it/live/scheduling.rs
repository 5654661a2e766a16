//! What waits is woken by the change that helps it.

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::trace::{self, Mix};
use crate::support::{Pods, eventually, run};

fn status_of(cluster: &Cluster, what: &str) -> Value {
    cluster.get(what)[0]["status"].clone()
}

#[test]
fn a_local_name_flavors_and_strict_order_hold_until_the_order_is_changed() {
    let cluster = Cluster::start();
    let team = queue("team", "").spec(
        "localQueues: [{namespace: default, name: main}], flavors: [{nodeLabels: {pool: a}}]",
    );
    cluster.apply(&[
        node("a", "gpu: 2").label("pool", "a"),
        node("b", "gpu: 8"),
        team.clone().spec("order: Strict"),
        pod("first", "gpu: 1").in_queue("main"),
        pod("large", "gpu: 4").in_queue("main"),
        pod("small", "gpu: 1").in_queue("main"),
    ]);
    let is_held_up =
        |pods: &Pods| pods.get("small")["status"]["conditions"][0]["reason"] == "QueueOrder";
    let pods = cluster.until("the last is held up", is_held_up);
    pods.assert_waits("large", &["flavors"]);
    assert_eq!(pods.annotation("first", "berth.dev/assigned-queue"), Some("team"));
    cluster.apply(&[team]);
    assert_eq!(cluster.until_running(&["first", "small"]).node("small"), Some("a"));
}

#[test]
fn a_gang_waits_for_its_quota_and_then_starts_whole() {
    let cluster = Cluster::start();
    let members = pods("m", 3, |name| pod(name, "gpu: 2").in_gang("x"));
    cluster.apply(
        &[
            vec![
                node("n", "gpu: 16"),
                queue("q", "gpu: 8"),
                pod("old", "gpu: 4").in_queue("q"),
                binding("x", "queue: q, minMember: 3"),
            ],
            members,
        ]
        .concat(),
    );
    cluster
        .settled()
        .assert_waits("m-2", &["queue \"q\" is limited to 8 nvidia.com/gpu: 4 in use", "needs 6"]);
    assert_eq!(
        status_of(&cluster, "queuebinding x"),
        json!({"phase": "Ready", "scheduled": 0, "pending": 3})
    );

    cluster.run("delete pod old").ok();
    cluster.until("any member runs", |pods| {
        assert!([0, 3].contains(&pods.running().len()));
        !pods.running().is_empty()
    });
    assert_eq!(
        status_of(&cluster, "queuebinding x"),
        json!({"phase": "Scheduled", "scheduled": 3, "pending": 0})
    );
    assert_eq!(status_of(&cluster, "queue q")["used"]["nvidia.com/gpu"], "6");
}

#[test]
fn each_kind_of_change_wakes_the_pods_that_it_helps() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "cpu: 8").spec("unschedulable: true"),
        queue("tight", "cpu: 0"),
        queue("closed", "").spec("namespaces: [other]"),
        pod("a-cordon", "cpu: 1"),
        pod("b-limit", "cpu: 1").in_queue("tight"),
        pod("c-access", "cpu: 1").in_queue("closed"),
        pod("d-queue", "cpu: 1").in_queue("new"),
        pod("e-binding", "cpu: 1").in_gang("g"),
        pod("f-label", "cpu: 1").spec("nodeSelector: {zone: a}"),
        pod("g-node", "gpu: 1"),
    ]);
    let waiting: Vec<String> =
        cluster.settled().in_phase("Pending").into_iter().map(str::to_owned).collect();
    let changes = [
        node("n", "cpu: 8"),
        queue("tight", "cpu: 1"),
        queue("closed", ""),
        queue("new", ""),
        binding("g", ""),
        node("n", "cpu: 8").label("zone", "a"),
        node("m", "gpu: 1"),
    ];
    for (step, change) in changes.into_iter().enumerate() {
        cluster.apply(&[change]);
        cluster.until_running(&waiting[..=step].iter().map(String::as_str).collect::<Vec<_>>());
    }
}

#[test]
fn the_numbers_in_a_reason_are_kept_current() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 4"), pod("large", "gpu: 8")]);
    cluster.settled().assert_waits("large", &["most free 4"]);
    cluster.apply(&[pod("small", "gpu: 3")]);
    cluster.until("the reason is current", |pods| {
        pods.get("large").to_string().contains("most free 1")
    });
}

#[test]
fn a_shrunken_node_keeps_its_pods_and_takes_no_more() {
    let cluster = Cluster::start();
    let on_last_card = pod("a", "gpu: 1")
        .spec("nodeName: n")
        .annotate("berth.dev/devices", r#"[{"container":"main","id":"gpu-3"}]"#);
    cluster.apply(&[on_last_card]);
    assert_eq!(
        (
            cluster.get("nodes").len(),
            &status_of(&cluster, "queue default")["used"]["nvidia.com/gpu"]
        ),
        (0, &json!("1"))
    );
    cluster.apply(&[node("n", "gpu: 4")]);
    assert_eq!(status_of(&cluster, "device n.gpu-3")["pods"], json!(["default/a"]));

    cluster.apply(&[node("n", "gpu: 2"), pod("b", "gpu: 1")]);
    cluster.settled().assert_waits("b", &["over capacity"]);
    cluster.run("delete pod a").ok();
    cluster.until_running(&["b"]);
    assert_eq!(cluster.get("devices").len(), 2);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_job_gets_one_binding_and_runs_to_its_end() {
    let cluster = Cluster::start();
    let train =
        job("ml/train", "completions: 5, parallelism: 2", pod("t", "gpu: 1").lasting("50ms"))
            .label("moirai.io/queue", "gpu");
    let objects = [
        node("n", "gpu: 2"),
        queue("gpu", ""),
        train,
        job("ml/plain", "", pod("t", "").lasting("0s")),
    ];
    cluster.apply(&objects);
    cluster.until("six pods have succeeded", |pods| pods.in_phase("Succeeded").len() == 6);
    cluster.apply(&objects);

    let [binding] = &cluster.get("queuebindings")[..] else {
        panic!("there should be one binding")
    };
    let job_ref =
        json!({"apiVersion": "batch/v1", "kind": "Job", "namespace": "ml", "name": "train"});
    assert_eq!(
        (&binding["metadata"]["name"], &binding["spec"]),
        (&json!("queuebinding-train"), &json!({"queue": "gpu", "minMember": 2, "jobRef": job_ref}))
    );
    assert_eq!(
        (cluster.pods().0.len(), &status_of(&cluster, "job train")["conditions"][0]["type"]),
        (6, &json!("Complete"))
    );
    cluster.assert_audit_is_clean();
}

#[test]
fn a_job_replaces_lost_pods_and_honours_suspend() {
    let cluster = Cluster::start();
    let pair =
        || job("j", "completions: 2, parallelism: 2", pod("t", "gpu: 1")).in_queue("default");
    cluster.apply(&[node("n", "gpu: 2"), pair().spec("suspend: true")]);
    assert!(cluster.pods().0.is_empty());
    cluster.apply(&[pair()]);
    let first = cluster.until_running(&["j-0", "j-1"]);

    cluster.run("delete pod j-1").ok();
    assert_ne!(
        cluster.until_running(&["j-0", "j-1"]).get("j-1")["metadata"]["uid"],
        first.get("j-1")["metadata"]["uid"]
    );
    cluster.run("delete node n --force").ok();
    cluster.apply(&[node("m", "gpu: 2")]);
    cluster.until_running(&["j-0-r1", "j-1-r1"]);

    cluster
        .try_apply(&[pair().spec("completions: 3")])
        .refused(&["Job default/j", "spec.completions"]);
    cluster.apply(&[pair().spec("suspend: true")]);
    assert_eq!(cluster.status()["pods"], json!({"running": 0, "pending": 0, "finished": 2}));
    cluster.assert_audit_is_clean();
}

#[test]
fn finished_pods_are_kept_for_the_history_setting() {
    let cluster = Cluster::start_with(1, &[("BERTH_HISTORY", "1s")]);
    cluster.apply(&[node("n", "cpu: 1"), pod("brief", "").lasting("1ms"), pod("lasting", "")]);
    eventually("the finished pod is pruned", || (cluster.pods().0.len() == 1).then_some(()));
    cluster.until_running(&["lasting"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_live_cluster_places_as_a_simulation_does() {
    let cluster = Cluster::start();
    let files = [("nodes.csv", trace::nodes(40)), ("pods.csv", trace::pods(200, Mix::Lab))];
    for (name, text) in files {
        std::fs::write(cluster.scratch().join(name), text).unwrap();
    }
    let with_files = |command: &str| {
        run(
            cluster
                .command(&format!("{command} -f nodes.csv -f pods.csv"))
                .current_dir(cluster.scratch()),
            "",
        )
    };
    with_files("apply").ok();

    let live = cluster.settled();
    let simulated = Pods(with_files("simulate -o json").items());
    assert_eq!(live.running(), simulated.running());
    for name in live.running() {
        assert_eq!(
            (live.node(name), live.devices(name)),
            (simulated.node(name), simulated.devices(name)),
            "{name}"
        );
    }
}
