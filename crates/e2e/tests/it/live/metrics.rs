//! Metrics, health, and the files in `deploy/monitoring`.

use std::collections::BTreeSet;
use std::process::Command;

use rustix::process::Signal;

use crate::support::cluster::{Cluster, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, http, run, tools};

/// The address of each process's monitor port.
fn monitors(cluster: &Cluster) -> Vec<String> {
    let groups = cluster.request_as(&cluster.admin(), "GET /v1/targets", "").json();
    groups
        .as_array()
        .unwrap()
        .iter()
        .map(|group| group["targets"][0].as_str().unwrap().to_owned())
        .collect()
}

pub fn scrape_all(cluster: &Cluster) -> String {
    monitors(cluster)
        .iter()
        .map(|monitor| http::get(&format!("http://{monitor}/metrics")).unwrap().body)
        .collect()
}

#[test]
fn the_metrics_give_the_clusters_state_once_and_name_no_pod() {
    let cluster = Cluster::start();
    let _standby = cluster.spawn("serve queue-binding", "standby");
    eventually("the standby is up", || (monitors(&cluster).len() == 6).then_some(()));
    cluster.apply(&[
        node("n", "cpu: 1, gpu: 4").label("nvidia.com/gpu.product", "T4"),
        guaranteed_queue("q", "gpu: 1", "limit: {nvidia.com/gpu: 3}"),
        pod("runs", "cpu: 1, milli: 500").in_queue("q"),
        pod("starved", "cpu: 1, gpu: 1").in_queue("q"),
        pod("astray", "").in_queue("made-up"),
    ]);
    cluster.settled();
    let text = scrape_all(&cluster);
    let once = [
        "berth_gpus{model=\"T4\"} 4",
        "berth_gpus_allocated{model=\"T4\"} 0.5",
        "berth_gpus_stranded{model=\"T4\"} 3.5",
        "berth_queue_gpus_allocated{queue=\"q\"} 0.5",
        "berth_queue_gpus_guaranteed{queue=\"q\"} 1",
        "berth_queue_gpus_limit{queue=\"q\"} 3",
        "berth_queue_gpus_fair_share{queue=\"q\"} 1.5",
        "berth_queue_gpus_waiting{queue=\"q\"} 1",
        "berth_evictions_total{queue=\"q\",cause=\"Reclaimed\"} 0",
        "berth_running_pods{queue=\"q\"} 1",
        "berth_pending_pods{queue=\"q\",reason=\"InsufficientResources\"} 1",
        "berth_pending_pods{queue=\"\",reason=\"QueueNotFound\"} 1",
        "berth_pod_wait_seconds_count{queue=\"q\"} 1",
        "berth_commit_seconds_count 1",
        "berth_commit_conflicts_total 0",
        "berth_leader 1",
        "berth_leader 0",
    ];
    for expected in once {
        assert_eq!(
            text.lines().filter(|line| line.trim_end_matches(".0") == expected).count(),
            1,
            "{expected} in:\n{text}"
        );
    }
    assert!(!["starved", "astray", "made-up"].iter().any(|name| text.contains(name)));

    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        words.filter(|word| word.starts_with("berth_")).map(str::to_owned).collect()
    };
    for file in
        ["deploy/monitoring/alerts.yml", "deploy/monitoring/dashboard.json", "docs/monitoring.md"]
    {
        let used = names(&std::fs::read_to_string(tools::project_file(file)).unwrap());
        assert!(!used.is_empty());
        let served = names(&text);
        let is_served =
            |name: &String| served.contains(name) || served.contains(&format!("{name}_bucket"));
        assert_eq!(used.iter().find(|name| !is_served(name)), None, "{file}");
    }
}

#[test]
fn readiness_follows_postgres_and_nats_and_liveness_does_not() {
    let cluster = Cluster::start();
    let monitors = monitors(&cluster);
    let all_say = |status: u16, words: &str| {
        for monitor in &monitors {
            let ask = |route: &str| http::get(&format!("http://{monitor}/{route}")).unwrap();
            eventually(words, || {
                Some(ask("readyz"))
                    .filter(|reply| reply.status == status && reply.body.starts_with(words))
            });
            assert_eq!(ask("healthz").status, 200);
        }
    };
    all_say(200, "ok");
    let nats = cluster.signal("nats", Signal::STOP);
    all_say(503, "NATS cannot be reached");
    cluster.run(&format!("health {}", monitors[0])).refused(&["not ready: NATS"]);
    send(nats, Signal::CONT);
    all_say(200, "ok");

    // The supervisor is frozen so that it cannot start Postgres again.
    let supervisor = cluster.signal("supervisor", Signal::STOP);
    cluster.signal("postgres", Signal::INT);
    all_say(503, "Postgres cannot be reached");
    send(supervisor, Signal::CONT);
    all_say(200, "ok");
    assert_mentions(&cluster.run(&format!("health {}", monitors[0])).ok().stdout, &["ready"]);
}

#[test]
fn promtool_accepts_the_alerts_and_the_dashboards_queries() {
    let Some(promtool) = tools::find("promtool") else { return };
    let check = |verb: &str, file: &std::path::Path| {
        run(Command::new(&promtool).args([verb, "rules"]).arg(file), "").ok()
    };
    check("check", &tools::project_file("deploy/monitoring/alerts.yml"));
    check("test", &tools::project_file("deploy/monitoring/alerts.test.yml"));

    let dashboard =
        std::fs::read_to_string(tools::project_file("deploy/monitoring/dashboard.json")).unwrap();
    let dashboard: serde_json::Value =
        serde_json::from_str(&dashboard.replace("$__rate_interval", "5m")).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = targets.enumerate().map(
        |(at, target)| serde_json::json!({"record": format!("query{at}"), "expr": target["expr"]}),
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        serde_json::json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Vec<_>>()}]})
            .to_string(),
    )
    .unwrap();
    check("check", file.path());
}

#[test]
fn work_that_evictions_threw_away_is_reported_by_queue() {
    let cluster = Cluster::start();
    let saving =
        pod("saving", "gpu: 1").in_queue("careful").annotate("berth.dev/checkpoint-every", "4h");
    let queues = [
        guaranteed_queue("own", "gpu: 3", ""),
        queue("careful", ""),
        queue("careless", ""),
        queue("other", ""),
    ];
    let work = [
        node("n", "gpu: 3"),
        saving.grace(0),
        pod("plain", "gpu: 2").in_queue("careless").grace(0),
    ];
    cluster.apply(&[&queues[..], &work].concat());
    cluster.until_running(&["plain", "saving"]);
    cluster.sql("UPDATE claims SET placed_at = now() - interval '11 hours'");
    cluster.apply(&[pod("owner", "gpu: 3").in_queue("own")]);
    cluster.until_running(&["owner"]);

    let usage = cluster.run("usage --by queue -o json").items();
    let lost = usage.iter().map(|item| {
        (item["queue"].as_str().unwrap(), item["lostGpuHours"].as_f64().unwrap().round())
    });
    assert_eq!(Vec::from_iter(lost), [("careful", 3.0), ("careless", 22.0), ("own", 0.0)]);
    assert_mentions(
        &scrape_all(&cluster),
        &["lost_gpu_hours{queue=\"careless\"} 22.", "lost_gpu_hours{queue=\"other\"} 0"],
    );
    let page = |path: &str| cluster.request_as(&cluster.admin(), &format!("GET {path}"), "").body;
    assert_mentions(&page("/usage.csv"), &["lost_gpu_hours", ",3.0"]);
    eventually("the dashboard has it", || {
        page("/queues").contains("Lost to eviction").then_some(())
    });
}
