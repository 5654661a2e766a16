//! `berth capacity`.

use serde_json::json;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, run};

#[test]
fn capacity_counts_cards_and_honours_selectors_taints_and_the_queue() {
    let cluster = Cluster::start();
    let taint = "taints: [{key: reserved, effect: NoSchedule}]";
    cluster.apply(&[
        node("cards", "gpu: 2, cpu: 64").label("pool", "a"),
        node("cores", "gpu: 8, cpu: 3").label("pool", "a"),
        node("other", "gpu: 8, cpu: 64"),
        node("tainted", "gpu: 8, cpu: 64").label("pool", "a").spec(taint),
        queue("small", "gpu: 2"),
    ]);
    let ask = |name: &str| pod(name, "milli: 600, cpu: 1").spec("nodeSelector: {pool: a}");
    assert_eq!(cluster.capacity(&ask("p")), json!({"nodes": {"cards": 2, "cores": 3}, "total": 5}));
    let table = run(&mut cluster.command("capacity -f -"), lines(&[ask("p").in_queue("small")]))
        .ok()
        .stdout;
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(rows[1..3], [["cards", "2", "nvidia.com/gpu"], ["cores", "3", "cpu"]]);
    assert_mentions(&table, &["rule out 2 nodes", "Queue: 3 in \"small\"", "Total: 3"]);

    cluster.apply(&pods("p", 4, |name| ask(name).in_queue("small")));
    assert_eq!(cluster.settled().running().len(), 3);
    assert_eq!(cluster.capacity(&ask("p"))["total"], 2);
    assert_eq!(cluster.run("node idlest cards cores other").ok().stdout, "other\n");
}

#[test]
fn reservations_and_rules_count_as_they_would_for_a_new_pod() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "gpu: 4"),
        guaranteed_queue("q", "", "reserveAfter: 0s"),
        pod("old", "gpu: 1"),
    ]);
    cluster.until_running(&["old"]);
    assert_eq!(cluster.capacity(&pod("p", "gpu: 1"))["total"], 3);

    cluster.apply(&[rule("ml/away", "scheduling: {nodeSelector: {pool: none}}")]);
    assert_eq!(cluster.capacity(&pod("ml/p", "gpu: 1"))["total"], 0);

    cluster.apply(&[pod("big", "gpu: 4").in_queue("q").never_preempting()]);
    crate::support::eventually("capacity is reserved", || {
        (cluster.count("SELECT count(*) FROM holds") > 0).then_some(())
    });
    assert_eq!(cluster.capacity(&pod("p", "gpu: 1"))["total"], 0);
}

#[test]
fn what_cannot_be_counted_is_refused() {
    let cluster = Cluster::start();
    let refused = |flags: &str, objects: &[_], words: &[&str]| {
        run(&mut cluster.command(format!("capacity -f - {flags}").trim()), lines(objects))
            .refused(words);
    };
    refused("", &[node("n", "cpu: 1")], &["a Pod or a Job"]);
    refused("", &[pod("a", ""), pod("b", "")], &["one pod"]);
    refused("--node nowhere", &[pod("a", "")], &["nowhere"]);
    refused("", &[pod("a", "memory: 512MB")], &["memory", "512MB"]);
    refused("", &[pod("a", "").pinned()], &["cpu-bind", "cpu request"]);
    refused("", &[pod("a", "cpu: 1").annotate("berth.dev/cpu-bind", "yes")], &["cpu-bind", "yes"]);
}
