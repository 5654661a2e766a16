//! Restores one old backup after another while agents run pods, and checks the log that the pods write.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{LIMIT_GPUS, runs, submit, under_load};
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::{Cluster, send};
use crate::support::objects::*;
use crate::support::{eventually, run};

/// Lines of the log between one step and the next: enough that pods have started and ended.
const STRIDE: usize = 30;
const AGENT_LATE_BY: Duration = Duration::from_millis(1500);

/// `programs` are `pg_dump` and `psql`. Panics if an invariant was broken.
pub fn run_with_faults(programs: [&Path; 2], count: usize, seed: u64) {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agents = ["a", "b", "c"].map(|name| Agent::joined(&cluster, name, "--fake-gpus 8xT4"));
    cluster.apply(&[queue("limited", &format!("gpu: {LIMIT_GPUS}"))]);
    let logging = |name: &str, limits: &str| {
        let node =
            json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
        // Some pods outlast a restore.
        let seconds = if rand::random_bool(0.3) { 8 } else { 1 };
        let main = shared.container("main", limits, &runs::script(name, seconds));
        shared.pod(name, "", "").grace(30).containers(&[main.with(json!({"env": node}))])
    };
    // Odd from a backup until its restore: the restore may lose what is submitted then.
    let step = AtomicUsize::new(0);
    let next = |name: &str, random: &mut _| {
        let before = step.load(Ordering::SeqCst);
        let mut submission = submit(&cluster, name, random, logging);
        submission.is_acknowledged &=
            before.is_multiple_of(2) && step.load(Ordering::SeqCst) == before;
        submission
    };
    let url = cluster.variable("BERTH_DATABASE_URL");
    let [pg_dump, psql] = programs;
    let until_log_grows = || drop(shared.lines("log", shared.read("log").lines().count() + STRIDE));
    let (submissions, ()) = under_load(seed, next, || {
        for _ in 0..count {
            until_log_grows();
            eventually("some pods wait", || {
                (cluster.status()["pods"]["pending"].as_u64() > Some(8)).then_some(())
            });
            step.fetch_add(1, Ordering::SeqCst);
            let backup = run(Command::new(pg_dump).args(["--clean", "--if-exists", &url]), "").ok();
            until_log_grows();
            // One agent learns of the restore late, so that the leader could act before it reports.
            send(agents[0].pid(), Signal::STOP);
            let mut restore = Command::new(psql);
            restore.args(["--single-transaction", "-v", "ON_ERROR_STOP=1", &url]);
            run(restore.env("PGOPTIONS", "-c deadlock_timeout=10s"), backup.stdout).ok();
            step.fetch_add(1, Ordering::SeqCst);
            std::thread::sleep(AGENT_LATE_BY);
            send(agents[0].pid(), Signal::CONT);
            eventually("one leads again", || {
                let status = cluster.status();
                let mut services = status["services"].as_array()?.iter();
                services.any(|service| service["instance"] == status["leader"]).then_some(())
            });
        }
        until_log_grows();
    });
    shared.write("hurry", "");
    eventually("all work has finished", || {
        (cluster.count("SELECT count(*) FROM pods WHERE outcome IS NULL") == 0).then_some(())
    });
    let log = shared.read("log");
    assert_eq!(runs::check(&submissions, &log), Ok(()), "seed {seed}:\n{log}");
    cluster.assert_audit_is_clean();
}
