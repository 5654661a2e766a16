//! What becomes of work that has ended, and of a database from a backup.

use berth_lifecycle::feed::Interest;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

#[test]
fn a_job_that_fails_gives_up_its_other_pods_and_is_pruned_in_time() {
    let cluster = Cluster::start_with(1, &[("BERTH_HISTORY", "3s")]);
    let wide = job("j", "parallelism: 3, completions: 3, backoffLimit: 0", pod("t", "gpu: 1"));
    let paused = job("paused", "suspend: true", pod("t", ""));
    cluster.apply(&[node("a", "gpu: 1"), node("b", "gpu: 1"), wide, paused]);
    cluster.until_running(&["j-0", "j-1"]);
    cluster.run("delete node a --force").ok();
    let pods = cluster.pods();
    assert_eq!((pods.running(), pods.in_phase("Pending")), (vec![], vec![]));
    eventually("just the ended Job has gone", || {
        let jobs = cluster.get("jobs");
        (jobs.len() == 1 && jobs[0]["metadata"]["name"] == "paused").then_some(())
    });
    cluster.assert_audit_is_clean();
}

#[test]
fn a_resize_leaves_the_gpu_time_before_it_as_it_was() {
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 1"), pod("p", "milli: 900")]);
    cluster.until_running(&["p"]);
    cluster.sql("UPDATE claims SET placed_at = now() - interval '10 hours'");
    cluster.run("resize p --gpu-milli 10").ok();
    let hours = || cluster.run("usage -o json").items()[0]["gpuHours"].as_f64().unwrap().round();
    assert_eq!(hours(), 9.0);
    cluster.run("delete pod p").ok();
    assert_eq!(hours(), 9.0);
}

#[test]
fn a_drain_spares_a_gang_with_a_member_elsewhere_that_may_not_be_evicted() {
    let cluster = Cluster::start();
    let member = |name: &str| {
        if name == "g-0" { pod(name, "gpu: 1") } else { pod(name, "gpu: 2").non_preemptible() }
    };
    cluster.apply(
        &[vec![node("a", "gpu: 1"), node("b", "gpu: 2")], gang("g", 2, "", member)].concat(),
    );
    cluster.until_running(&["g-0", "g-1"]);
    cluster.run("drain a").refused(&["1 pod that may not be evicted", "--force"]);
    assert!(cluster.pods().evicted().is_empty());
}

#[test]
fn lists_and_explain_count_a_deleted_pod_that_has_yet_to_stop() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    cluster.apply(&[shared.pod("old", "gpu: 1", "echo >started; sleep 600").grace(600)]);
    shared.lines("started", 1);
    agent.kill();
    cluster.run("delete pod old").ok();
    assert_mentions(&cluster.run("get pods").ok().stdout, &["old", "Terminating"]);
    assert!(cluster.pods().0.is_empty());
    cluster.apply(&[shared.pod("new", "gpu: 1", "true")]);
    assert_mentions(
        &cluster.run("explain pod new").ok().stdout,
        &["InsufficientGpu", "default/deleted-"],
    );
}

#[test]
fn a_reader_that_waited_for_a_restore_sees_what_was_restored() {
    let Some(pg_dump) = tools::find("pg_dump") else { return };
    let cluster = Cluster::start();
    cluster.apply(&[node("n", "gpu: 1")]);
    let mut command = std::process::Command::new(pg_dump);
    command.args(["--clean", "--inserts", &cluster.variable("BERTH_DATABASE_URL")]);
    let dump = run(&mut command, "").ok().stdout;
    let sql = Vec::from_iter(dump.lines().filter(|line| !line.starts_with('\\'))).join("\n");
    let mut feed = cluster.ledger().feed();

    let mut restore = cluster.open_transaction(&format!("SET deadlock_timeout = '10s'; {sql}"));
    let read = cluster.runtime.spawn(async move { feed.next(Interest::Counting).await });
    let waiting = "SELECT count(*) FROM pg_stat_activity
                   WHERE wait_event_type = 'Lock' AND query ~ 'journal' AND now() - query_start > '0.5s'";
    eventually("readers have waited a while", || (cluster.count(waiting) > 0).then_some(()));
    cluster.runtime.block_on(sqlx::query("COMMIT").execute(&mut restore)).unwrap();
    assert_eq!(cluster.runtime.block_on(read).unwrap().unwrap().nodes.len(), 1);
    cluster.apply(&[pod("p", "gpu: 1")]);
    cluster.until_running(&["p"]);
}
