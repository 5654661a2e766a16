//! Capacity and usage that an operator sets.

use serde_json::json;

use crate::support::cluster::Cluster;
use crate::support::objects::*;

#[test]
fn capacity_set_by_hand_wins_over_the_manifest_until_it_is_reset() {
    let cluster = Cluster::start();
    let declared = node("n", "cpu: 4, gpu: 2");
    cluster.apply(&[declared.clone(), pod("small", "cpu: 3, gpu: 2"), pod("large", "cpu: 5")]);
    cluster.until_running(&["small"]);
    let more = json!({"node": "n", "resources": {"cpu": "+4"}, "call": "once"});
    let answer = json!({"before": resources("cpu: '4', gpu: '2'"), "after": resources("cpu: '8', gpu: '2'")});
    assert_eq!(
        [
            cluster.operation("set-capacity", more.clone()),
            cluster.operation("set-capacity", more.clone())
        ],
        [answer.clone(), answer]
    );
    cluster.assert_refuses("set-capacity", more.with(json!({"call": null})), &["call"]);
    cluster.until_running(&["large", "small"]);

    cluster.apply(&[declared.label("changed", "yes")]);
    assert_eq!(cluster.node_info("n")["capacity"]["cpu"], "8");
    cluster.run("node set-capacity n cpu=7").refused(&["cpu", "8 is in use"]);
    cluster.run("node set-capacity n nvidia.com/gpu=1").refused(&["gpu-1", "in use"]);
    cluster.run("node set-capacity n cpu=0,1").refused(&["0,1"]);
    cluster.run("node set-capacity n --reset").refused(&["in use"]);
    cluster.run("delete pod large").ok();
    cluster.run("node set-capacity n --reset").ok();
    assert_eq!(cluster.node_info("n")["capacity"], resources("cpu: '4', gpu: '2'"));
    cluster.assert_audit_is_clean();
}

#[test]
fn usage_set_by_hand_is_a_named_adjustment_that_the_audit_counts() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "cpu: 8, memory: 8Gi, gpu: 2"), pod("p", "cpu: 2")]);
    cluster.until_running(&["p"]);
    for _ in 0..2 {
        cluster.run("node set-usage n --name backups cpu=5 nvidia.com/gpu=1.5").ok();
        assert_eq!(
            cluster.node_info("n")["adjustments"],
            json!({"backups": resources("cpu: '3', gpu: '1.5'")})
        );
    }
    cluster.assert_audit_is_clean();
    cluster.run("node set-usage n cpu=1").refused(&["cpu", "use 5"]);
    cluster.run("node set-usage n memory=9Gi").refused(&["memory", "8Gi is free"]);
    cluster.run("node set-usage n memory=-1").refused(&["memory"]);

    cluster.apply(&[pod("waits", "gpu: 1")]);
    cluster.settled().assert_waits("waits", &[]);
    cluster.run("audit --fix").ok();
    assert_eq!(cluster.node_info("n")["usage"]["cpu"], "5");
    cluster.run("node set-usage n --name backups --remove").ok();
    cluster.until_running(&["p", "waits"]);
    cluster.assert_audit_is_clean();
}
