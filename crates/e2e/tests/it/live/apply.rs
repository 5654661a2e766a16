//! `apply`, `delete`, `get` and `audit`.

use serde_json::json;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, run};

const EXAMPLE: &str = include_str!("../../../../../examples/lab.yaml");

#[test]
fn the_example_is_placed_repeats_harmlessly_and_deletes_whole() {
    let cluster = Cluster::start();
    assert_mentions(
        &cluster.apply_text(EXAMPLE).ok().stdout,
        &["node/a100-1 created", "job/pretrain created"],
    );
    let pods = cluster.settled();
    assert_eq!(pods.in_phase("Pending"), ["finetune-0", "finetune-1"]);
    assert_eq!(cluster.status()["pods"], json!({"running": 11, "pending": 2, "finished": 0}));

    assert!(
        cluster.apply_text(EXAMPLE).ok().stdout.lines().all(|line| line.ends_with(" unchanged"))
    );
    assert_eq!(cluster.pods(), pods);
    let tables = [
        ("nodes", "l4-1"),
        ("devices a100-2", "gpu-7"),
        ("pods -A -o wide", "is limited to 12 nvidia.com/gpu"),
        ("pod notebook -n speech", "(20480Mi)"),
        ("jobs -A", "0/12"),
        ("queues", "12     16       12"),
        ("queuebindings -n vision", "queuebinding-finetune"),
        ("rules", "tier=serving"),
        ("priorityclasses", "1000"),
    ];
    for (what, word) in tables {
        assert_mentions(&cluster.run(&format!("get {what}")).ok().stdout, &[word]);
    }
    assert_eq!(yaml(&cluster.run("get pods -A -o yaml").ok().stdout)["items"], json!(pods.0));
    let configuration = ["nodes", "queues", "rules", "priorityclasses"]
        .map(|kind| cluster.run(&format!("get {kind} -o yaml")).ok().stdout);
    assert_eq!(cluster.apply_text(&configuration.join("---\n")).ok().stderr, "");
    cluster
        .run("get pod notebook")
        .refused(&["\"notebook\" was not found in namespace \"default\""]);

    run(&mut cluster.command("delete -f -"), EXAMPLE).ok();
    assert!(
        ["pods", "nodes", "devices", "jobs", "queuebindings", "rules"]
            .iter()
            .all(|kind| cluster.get(kind).is_empty())
    );
    assert_eq!((cluster.get("queues").len(), &cluster.status()["gpus"]["total"]), (1, &json!(0)));
    cluster.assert_audit_is_clean();
}

#[test]
fn one_bad_object_keeps_all_the_others_out() {
    let cluster = Cluster::start();
    cluster.apply(&[pod("old", "cpu: 1")]);
    // Enough for several staged parts.
    let good = [
        vec![node("n", "cpu: 1"), queue("q", ""), rule("r", "")],
        pods("p", 4000, |name| pod(name, "cpu: 1")),
    ]
    .concat();
    let bad_endings = [
        (pod("bad", "cpu: much"), "limits.cpu"),
        (pod("bad", "").spec("priorityClassName: gone"), "spec.priorityClassName"),
        (binding("bad", "queue: gone"), "spec.queue"),
        (pod("old", "cpu: 2"), "spec.containers[0].resources.limits.cpu: differs"),
    ];
    for (bad, field) in bad_endings {
        cluster.try_apply(&[good.clone(), vec![bad]].concat()).refused(&["(item 4004)", field]);
        assert_eq!(
            ["pods", "nodes", "queues", "rules"].map(|kind| cluster.get(kind).len()),
            [1, 0, 1, 0]
        );
    }
    cluster.sql("DO $$ BEGIN ASSERT NOT EXISTS (SELECT FROM staged), 'a refused call was left staged'; END $$");
    assert_mentions(&cluster.apply(&good).stdout, &["4000 pods created"]);
    assert_eq!(cluster.get("pods").len(), 4001);
}

#[test]
fn labels_can_change_but_not_so_as_to_move_a_placed_pod() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "gpu: 2"),
        queue("shut", "gpu: 0"),
        pod("a", "gpu: 1"),
        pod("b", "gpu: 1").in_queue("shut"),
    ]);
    assert_eq!(cluster.settled().running(), ["a"]);

    assert_mentions(
        &cluster.apply(&[pod("a", "gpu: '1'").label("team", "x")]).stdout,
        &["pod/a configured"],
    );
    cluster
        .try_apply(&[pod("a", "gpu: 1").in_queue("shut")])
        .refused(&["Pod default/a", "has been placed"]);
    cluster.apply(&[pod("b", "gpu: 1")]);
    assert_eq!(
        cluster.until_running(&["a", "b"]).get("a")["metadata"]["labels"],
        json!({"team": "x"})
    );
}

#[test]
fn what_is_in_use_cannot_be_deleted() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "gpu: 1"),
        queue("q", ""),
        queue("lone", ""),
        binding("g", "queue: q"),
        pod("a", "gpu: 1").in_gang("g"),
        pod("b", "gpu: 1").in_queue("lone"),
    ]);
    cluster.settled();
    cluster.run("delete queue q").refused(&["Queue q", "1 pod and 1 QueueBinding"]);
    cluster.run("delete queue lone").refused(&["in use by 1 pod"]);
    cluster.run("delete queuebinding g").refused(&["QueueBinding default/g", "in use by 1 pod"]);
    cluster.run("delete queue default").refused(&["always exists"]);
    cluster.run("delete node n").refused(&["1 running pod", "--force"]);
    cluster.run("delete pod b nobody").refused(&["not found: pod/nobody"]);

    cluster.run("delete node n --force").ok();
    let pods = cluster.pods();
    assert_eq!((pods.in_phase("Failed"), pods.node("a"), pods.0.len()), (vec!["a"], Some("n"), 1));
    for target in ["queuebinding/g", "queues q lone", "pods --all -A"] {
        cluster.run(&format!("delete {target}")).ok();
    }
    cluster.assert_audit_is_clean();
}

#[test]
fn audit_names_each_counter_that_disagrees_and_fix_mends_it() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "cpu: 4, gpu: 2"), pod("a", "cpu: 1, gpu: 1")]);
    cluster.until_running(&["a"]);
    cluster.sql(
        r#"UPDATE node_books SET used = used || '{"cpu": 4000}'; UPDATE devices SET used_milli = 1000;
           UPDATE queue_books SET used = used - 'nvidia.com/gpu'; UPDATE tallies SET pending = pending + 3 WHERE shard = 0"#,
    );
    let audit = cluster.run("audit");
    assert_eq!((audit.code, audit.stdout.lines().count()), (Some(1), 4), "{audit:#?}");
    assert_mentions(
        &audit.stdout,
        &[
            "node n: cpu is recorded as 4, but its claims add up to 1",
            "device gpu-1",
            "queue default",
            "pending pods",
        ],
    );

    // The allocator's view says that it fits, and the ledger's rows say that it does not.
    cluster.apply(&[pod("b", "cpu: 1, gpu: 1")]);
    assert_eq!(cluster.settled().running(), ["a"]);
    cluster.run("audit --fix").ok();
    cluster.until_running(&["a", "b"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn users_text_stays_text_at_any_allowed_size() {
    let cluster = Cluster::start();
    let hostile = "'); DROP TABLE pods; -- \\u0000 \"*.>\" \\ $1 \u{1b}[2J \n 名前";
    let large = container("main", "").with(json!({"args": [hostile, "x".repeat(2 << 20)]}));
    cluster.apply(&[
        node("n", "cpu: 1"),
        rule("r", "scheduling: {tolerations: [{operator: Exists}]}"),
        pod("p", "").annotate("note", hostile).containers(std::slice::from_ref(&large)),
    ]);
    let pods = cluster.until_running(&["p"]);
    assert_eq!(
        (pods.annotation("p", "note"), &pods.get("p")["spec"]["containers"][0]),
        (Some(hostile), &large)
    );
    assert_eq!(
        yaml(&cluster.run("get pods -o yaml").ok().stdout)["items"][0]["metadata"]["annotations"]["note"],
        hostile
    );
    cluster.run("get pod p'--&name=%00").refused(&["was not found"]);
}
