//! Resource plugins that do not work, and allocators that die while one does.

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::is_alive;
use crate::support::eventually;
use crate::support::objects::*;
use crate::support::plugins::Plugins;

#[test]
fn a_broken_plugin_affects_only_the_pods_that_ask_for_it() {
    let plugins = Plugins::new(&["bad", "good"], 100);
    let cluster = plugins.cluster(1, &[("BERTH_RESOURCE_PLUGIN_TIMEOUT", "3s")]);
    cluster.apply(&[node("n", "cpu: 64")]);
    let items = |count| json!({"workloads_resource": vec![json!({}); count], "engines_params": vec![json!({}); count]});
    let faults = [
        ("before-any", "echo 'no licence server' >&2; exit 3".to_owned(), "no licence server"),
        ("before-calculate-deploy", "echo '<html>'; exit".to_owned(), "not JSON"),
        ("before-calculate-deploy", "exit 0".to_owned(), "not JSON"),
        ("before-calculate-deploy", format!("echo '{}'; exit", items(2)), "has 2 items"),
        ("before-calculate-deploy", format!("echo '{}'; exit", items(0)), "has 0 items"),
        ("before-get-nodes-deploy-capacity", "exec yes".to_owned(), "more than 16 MiB"),
        (
            "after-set-node-resource-usage",
            "sleep 600 & echo $! >child; wait".to_owned(),
            "timed out",
        ),
        ("after-set-node-resource-usage", "kill -9 $$".to_owned(), "SIGKILL"),
    ];
    for (round, (hook, script, words)) in faults.iter().enumerate() {
        let bad = format!("bad-{round}");
        let good = format!("good-{round}");
        let plain = format!("plain-{round}");
        plugins.write("bad", hook, script);
        // Each round has a different size, so that the wait reason is not left from the round before.
        cluster.apply(&[
            pod(&bad, &format!("cpu: {}m", round + 1)).seats("bad", 1),
            pod(&good, "").seats("good", 1),
            pod(&plain, ""),
        ]);
        let pods = cluster.until(words, |pods| {
            pods.get(&bad)["status"].to_string().contains(words)
                && pods.running_of("good") + pods.running_of("plain") == 2 * (round + 1)
        });
        pods.assert_waits(&bad, &["resource plugin bad"]);
        plugins.write("bad", hook, "");
        cluster.until_phase(&bad, "Running");
        plugins.until_used("bad", json!({"n": round + 1}));
    }
    assert!(!is_alive(plugins.read("bad", "child").trim().parse().unwrap()));
    cluster.run("audit --fix").ok();
    cluster.assert_audit_is_clean();
}

#[test]
fn an_allocator_that_is_killed_during_a_call_leaks_nothing() {
    let plugins = Plugins::new(&["seats"], 2);
    let cluster = plugins.cluster(1, &[]);
    let blocking = "echo $$ >written; while [ -e written ] && [ ! -e go ]; do sleep 0.05; done";
    plugins.write("seats", "after-set-node-resource-usage", blocking);
    cluster.apply(&[node("n", "cpu: 8"), pod("asks", "").seats("seats", 2)]);
    eventually("the plugin has written", || {
        plugins.read("seats", "written").trim().parse::<u32>().ok()
    });
    cluster.apply(&[pod("during", "")]);
    cluster.until_running(&["during"]);

    cluster.signal("allocator-0", Signal::KILL);
    plugins.write("seats", "go", "");
    cluster.apply(&[pod("later", "")]);
    cluster.until_running(&["asks", "during", "later"]);
    plugins.until_used("seats", json!({"n": 2}));
    cluster.assert_audit_is_clean();
}

#[test]
fn the_audit_finds_and_repairs_plugin_usage_that_has_drifted_or_is_lost() {
    let plugins = Plugins::new(&["seats"], 9);
    let cluster = plugins.cluster(1, &[]);
    cluster.apply(&[node("n", "cpu: 8").seats("seats", 4), pod("p", "").seats("seats", 3)]);
    cluster.until_running(&["p"]);
    cluster.run(r#"node set-capacity n --plugin seats={"seats":5}"#).ok();
    let correct = plugins.stored_state("seats");

    plugins.write(
        "seats",
        "licence-seats.books",
        &correct.clone().with(json!({"n": {"usage": {"seats": 1}}})).to_string(),
    );
    let audit = cluster.run("audit");
    assert!(audit.code == Some(1) && audit.stdout.contains("node n plugin seats"), "{audit:?}");
    for _ in 0..2 {
        cluster.run("audit --fix").ok();
        cluster.assert_audit_is_clean();
        assert_eq!(plugins.stored_state("seats"), correct);
        plugins.write("seats", "licence-seats.books", "{}");
    }
}
