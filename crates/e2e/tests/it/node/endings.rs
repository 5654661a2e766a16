//! How work ends: after its grace period, with its gang, or at its Job's deadline.

use super::containers::{contained, has_image};
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, simulate};

/// A shell that dies of SIGTERM, and a program under it that takes a while to save.
fn behind_wrapper(saving: &str, start: &str) -> String {
    format!(
        "{start} sh -c 'trap \"{saving}; exit\" TERM; echo started; while :; do sleep 0.05; done'; echo never"
    )
}

fn until_started(cluster: &Cluster, pod: &str) {
    eventually("the pod has started", || {
        cluster.run(&format!("logs {pod}")).stdout.find("started")
    });
}

#[test]
fn the_grace_period_lasts_until_every_process_has_ended() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    for (name, start) in [("child", ""), ("session", "setsid -w")] {
        let saving = format!("echo >{name}-told; {}; echo >{name}-saved", until_file(name));
        cluster.apply(&[shared.pod(name, "gpu: 1", &behind_wrapper(&saving, start)).grace(600)]);
        until_started(&cluster, name);
        cluster.run(&format!("delete pod {name}")).ok();
        shared.lines(&format!("{name}-told"), 1);

        let next = format!("after-{name}");
        cluster.apply(&[shared.pod(&next, "gpu: 1", &format!("cat {name}-saved"))]);
        cluster.settled().assert_waits(&next, &[]);
        shared.write(name, "");
        cluster.until_phase(&next, "Succeeded");
    }

    let stuck = behind_wrapper("sleep 600", "");
    cluster.apply(&[shared.pod("stuck", "gpu: 1", &stuck).grace(1)]);
    until_started(&cluster, "stuck");
    cluster.run("delete pod stuck").ok();
    cluster.run_script("--gpus 1", "true").ok();
}

#[test]
fn a_program_behind_a_containers_shell_gets_its_grace_period_too() {
    if !has_image() || !crate::support::tools::is_root("signal a container's processes") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--container-network none");
    let script = behind_wrapper("sleep 1; echo saved", "");
    let scripts = [
        ("plain", script.clone()),
        ("trapping", format!("trap exit TERM; {script}")),
        ("helped", format!("(trap '' TERM; exec sleep 600) & {script}")),
    ];
    for (name, script) in &scripts {
        cluster.apply(&[contained(name, script, serde_json::json!({})).grace(600)]);
        until_started(&cluster, name);
    }
    cluster.run("drain n1 --timeout 90s").ok();
    for (name, _) in scripts {
        let printed = cluster.run(&format!("logs {name} --previous")).ok().stdout;
        assert_eq!(printed, "started\nsaved\n", "{name}");
    }
}

#[test]
fn a_gang_fails_with_a_member_that_nothing_replaces_and_keeps_its_output() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 4xT4");
    let script =
        format!("echo started; [ $RANK = 0 ] && exec sleep 600; {}; exit 3", until_file("fail"));
    let flags = format!("--detach --name g --nodes 2 --gpus 1 -w {}", shared.path("").display());
    cluster.run_script(&flags, &script).ok();
    cluster.apply(&gang("patient", 2, "replaceWithin: 1h", |name| {
        shared.pod(name, "gpu: 1", &script)
    }));
    until_started(&cluster, "g-0");
    shared.write("fail", "");

    let status = cluster.until_phase("g-0", "Failed")["status"].take();
    assert_eq!(status["reason"], "GangFailed");
    assert_mentions(status["message"].as_str().unwrap(), &["g-1"]);
    assert_eq!(cluster.run("logs g-0").ok().stdout, "started\n");
    cluster.until_phase("patient-1", "Failed");
    cluster.run_script("--gpus 3", "true").ok();
    assert_eq!(cluster.pods().running(), ["patient-0"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_job_fails_at_its_deadline_whether_its_pods_run_or_wait() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    let timed = |name: &str, more: &str, gpus: &str| {
        job(name, &format!("activeDeadlineSeconds: 2, {more}"), shared.pod("", gpus, "sleep 600"))
    };
    let jobs = [
        timed("held", "suspend: true", "gpu: 1"),
        timed("runs", "", "gpu: 1"),
        timed("waits", "", "gpu: 2"),
    ];
    assert!(!cluster.apply(&jobs).stderr.contains("activeDeadlineSeconds"));
    for name in ["runs-0", "waits-0"] {
        assert_eq!(cluster.until_phase(name, "Failed")["status"]["reason"], "DeadlineExceeded");
    }
    let deadline_exceeded =
        |name| cluster.get(name)[0]["status"].to_string().contains("DeadlineExceeded");
    assert_eq!(["job runs", "job waits", "job held"].map(deadline_exceeded), [true, true, false]);
    assert_eq!(cluster.pods().0.len(), 2);
    cluster.assert_audit_is_clean();

    let simulated = simulate(&[
        node("n", "gpu: 1"),
        job("long", "activeDeadlineSeconds: 60", pod("", "gpu: 1").lasting("1h")),
        pod("next", "gpu: 1").at("1s"),
    ]);
    assert_eq!(simulated.in_phase("Failed"), ["long-0"]);
    assert_eq!(simulated.placed_at("next"), Some("60"));
}
