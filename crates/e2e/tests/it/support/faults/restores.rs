//! Restores one old backup after another while agents run pods, and has the pods' own log judged.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::{LIMIT_GPUS, runs, submit, under_load};
use crate::support::agent::{Agent, Shared};
use crate::support::cluster::{Cluster, send};
use crate::support::objects::*;
use crate::support::{eventually, run};

/// Lines of the log between one step and the next: enough that pods have started and ended.
const STRIDE: usize = 30;
const AGENT_LATE_BY: Duration = Duration::from_millis(1500);

/// `programs` holds `pg_dump` and `psql`. Panics if an invariant was broken.
pub fn put_through(programs: [&Path; 2], count: usize, seed: u64) {
    let (cluster, shared) = (Cluster::start(), Shared::new());
    let agents = ["a", "b", "c"].map(|name| Agent::joined(&cluster, name, "--fake-gpus 8xT4"));
    cluster.apply(&[queue("limited", &format!("gpu: {LIMIT_GPUS}"))]);
    let logging = |name: &str, limits: &str| {
        let node =
            json!([{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
        // Some outlast a restore.
        let seconds = if rand::random_bool(0.3) { 8 } else { 1 };
        let main = shared.container("main", limits, &runs::script(name, seconds));
        shared.pod(name, "", "").grace(30).containers(&[main.with(json!({"env": node}))])
    };
    // Odd from a backup until its restore: what is submitted then is not owed.
    let step = AtomicUsize::new(0);
    let next = |name: &str, random: &mut _| {
        let before = step.load(Ordering::SeqCst);
        let mut submission = submit(&cluster, name, random, logging);
        submission.is_acknowledged &=
            before.is_multiple_of(2) && step.load(Ordering::SeqCst) == before;
        submission
    };
    let (url, [pg_dump, psql]) = (cluster.variable("BERTH_DATABASE_URL"), programs);
    let go_on = || drop(shared.lines("log", shared.read("log").lines().count() + STRIDE));
    let (submissions, ()) = under_load(seed, next, || {
        for _ in 0..count {
            go_on();
            eventually("some pods wait", || {
                (cluster.status()["pods"]["pending"].as_u64() > Some(8)).then_some(())
            });
            step.fetch_add(1, Ordering::SeqCst);
            let backup = run(Command::new(pg_dump).args(["--clean", "--if-exists", &url]), "").ok();
            go_on();
            // It hears of the restore late, so that the leader would be first.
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
                services.any(|own| own["instance"] == status["leader"]).then_some(())
            });
        }
        go_on();
    });
    shared.write("hurry", "");
    eventually("all work has finished", || {
        (cluster.count("SELECT count(*) FROM pods WHERE outcome IS NULL") == 0).then_some(())
    });
    let log = shared.read("log");
    assert_eq!(runs::judge(&submissions, &log), Ok(()), "seed {seed}:\n{log}");
    cluster.assert_audit_is_clean();
}
