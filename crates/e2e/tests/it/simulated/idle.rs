//! Pods whose cards are idle.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::{assert_mentions, simulate, simulate_until, try_simulate};

fn lab(action: &str) -> Vec<Value> {
    let policy = format!("idle: {{below: 5, for: 30m, action: {action}}}");
    vec![
        node("n", "gpu: 2"),
        queue("lab", "").spec(&policy),
        guaranteed_queue("team", "", "parent: lab"),
        queue("other", ""),
    ]
}

fn notebook(name: &str, limits: &str) -> Value {
    pod(name, limits).in_queue("team").priority(9).idle_after("10m")
}

fn waiting(at: &str) -> Value {
    pod("waiting", "gpu: 2").in_queue("team").at(at).lasting("1h")
}

#[test]
fn an_idle_pod_is_warned_and_runs_on_while_nothing_waits() {
    let objects = [lab("Stop"), vec![notebook("idle", "gpu: 2")]].concat();
    let condition =
        |until| simulate_until(until, &objects).get("idle")["status"]["conditions"].to_string();
    assert!(!condition("39m").contains("GpusIdle"));
    assert_mentions(&condition("10h"), &["GpusIdle", "under 5% busy for 30m", "will be stopped"]);
    assert_eq!(simulate_until("10h", &objects).running(), ["idle"]);
}

#[test]
fn by_its_queues_policy_an_idle_pod_stays_or_gives_way_whatever_its_priority() {
    let run = |action| {
        simulate_until(
            "5h",
            &[lab(action), vec![notebook("idle", "gpu: 2"), waiting("1m")]].concat(),
        )
    };
    assert_eq!(run("Warn").running(), ["idle"]);

    // It starts again only once the other has ended, although its priority is higher.
    let evicted = run("Evict");
    assert_eq!(
        (evicted.placed_at("waiting"), evicted.placed_at("idle")),
        (Some("2400"), Some("6000"))
    );

    let stopped = run("Stop");
    assert_eq!(stopped.in_phase("Failed"), ["idle"]);
    assert_eq!(stopped.placed_at("waiting"), Some("2400"));
}

#[test]
fn an_idle_pod_is_the_first_victim() {
    let busy = pod("busy", "gpu: 1").in_queue("team").at("50m");
    let urgent = pod("urgent", "gpu: 1").in_queue("team").priority(5).at("51m");
    let pods = simulate_until(
        "1h",
        &[lab("Evict"), vec![notebook("idle", "gpu: 1"), busy, urgent]].concat(),
    );
    assert_eq!(pods.running(), ["busy", "urgent"]);
}

#[test]
fn an_idle_pod_stays_if_its_room_would_not_let_the_waiting_pod_start() {
    let busy = pod("busy", "gpu: 1").in_queue("team").priority(9);
    let pods = simulate_until(
        "5h",
        &[lab("Evict"), vec![notebook("idle", "gpu: 1"), busy, waiting("1m")]].concat(),
    );
    assert_eq!((pods.running(), pods.evicted().len()), (vec!["busy", "idle"], 0));
}

#[test]
fn a_gang_is_idle_only_whole() {
    let run = |second_idle_after: &str| {
        let members = gang("g", 2, "queue: team", |name| {
            pod(name, "gpu: 1").idle_after(if name == "g-0" { "10m" } else { second_idle_after })
        });
        simulate(&[lab("Stop"), members, vec![waiting("1m")]].concat())
    };
    assert_eq!(run("10m").placed_at("waiting"), Some("2400"));
    assert_eq!(run("2h").placed_at("waiting"), Some("9000"));
}

#[test]
fn a_bad_policy_is_refused() {
    for (policy, field) in [
        ("below: 0", "spec.idle.below"),
        ("for: soon", "spec.idle.for"),
        ("action: Kill", "spec.idle.action"),
    ] {
        let bad = queue("lab", "").spec(&format!("idle: {{{policy}}}"));
        try_simulate(lines(&[bad]), &[]).refused(&["lab", field]);
    }
}
