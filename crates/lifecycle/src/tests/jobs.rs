//! Jobs' pods, retries, deadlines, suspension and deletion.

use std::sync::Arc;

use berth_model::job::JobSpec;
use berth_model::pod::Outcome;
use serde_json::{Value, json};

use super::fixture::*;
use crate::Command;
use crate::command::PodExit;

fn with_job(spec: Value) -> Cluster {
    let mut cluster = Cluster::new();
    cluster.submit_job(spec);
    cluster
}

fn run_timers(cluster: &mut Cluster) {
    if let Some(command) = cluster.ledger.advance_due_jobs(cluster.now) {
        cluster.run(command);
    }
}

fn run_once(cluster: &mut Cluster, name: &str, exit: PodExit) {
    cluster.place(name, AGENT);
    cluster.exit(name, exit);
}

#[test]
fn a_jobs_next_pod_is_created_as_the_one_before_ends() {
    let cases = [
        (SUCCEEDED, 6, "j-0 Succeeded, j-1 Placed, j-2 Waiting", None),
        (FAILED, 6, "j-0 Failed, j-0-r1 Waiting, j-1 Placed", None),
        (FAILED, 0, "j-0 Failed, j-1 Terminating (JobFailed)", Some(Outcome::Failed)),
        (PodExit::Stopped, 0, "j-0 Waiting #1, j-1 Placed", None),
    ];
    for case @ (exit, backoff_limit, expected, outcome) in cases {
        let mut cluster =
            with_job(json!({"completions": 3, "parallelism": 2, "backoffLimit": backoff_limit}));
        cluster.place("j-1", AGENT);
        run_once(&mut cluster, "j-0", exit);
        assert_eq!(cluster.pods(), expected, "{case:?}");
        assert_eq!(cluster.ledger.state.jobs[&JOB].outcome(), outcome, "{case:?}");
    }
}

#[test]
fn pauses_between_retries_double_up_to_six_minutes() {
    let mut cluster = with_job(json!({"backoffLimit": 100}));
    let mut pauses = Vec::new();
    for retry in 0..9 {
        let name = if retry == 0 { "j-0".to_owned() } else { format!("j-0-r{retry}") };
        run_once(&mut cluster, &name, FAILED);
        let pause = cluster.ledger.next_due_job().map_or(0, |at| at.since(cluster.now).as_secs());
        assert_eq!(cluster.pods().contains("Waiting"), pause == 0);
        pauses.push(pause);
        cluster.wait(pause);
        run_timers(&mut cluster);
    }
    assert_eq!(pauses, [0, 10, 20, 40, 80, 160, 320, 360, 360]);
}

#[test]
fn a_success_ends_the_pauses() {
    let mut cluster = with_job(json!({"completions": 2}));
    run_once(&mut cluster, "j-0", FAILED);
    run_once(&mut cluster, "j-0-r1", SUCCEEDED);
    run_once(&mut cluster, "j-1", FAILED);
    assert!(cluster.pods().ends_with("j-1-r1 Waiting"), "{}", cluster.pods());
}

#[test]
fn a_job_past_its_deadline_fails_its_pods() {
    let cases = [
        (59, "j-0 Placed, j-1 Placed, j-2 Waiting"),
        (
            60,
            "j-0 Terminating (DeadlineExceeded), j-1 Failed (DeadlineExceeded), j-2 Failed (DeadlineExceeded)",
        ),
    ];
    for (seconds, expected) in cases {
        let mut cluster =
            with_job(json!({"completions": 3, "parallelism": 3, "activeDeadlineSeconds": 60}));
        cluster.place("j-0", AGENT);
        cluster.place("j-1", PLAIN);
        cluster.wait(seconds);
        run_timers(&mut cluster);
        assert_eq!(cluster.pods(), expected);
    }
}

#[test]
fn suspending_a_job_deletes_its_active_pods_and_stops_its_clock() {
    let mut cluster = with_job(json!({"completions": 2, "activeDeadlineSeconds": 60}));
    run_once(&mut cluster, "j-0", SUCCEEDED);
    for (suspended, expected) in [(true, "j-0 Succeeded"), (false, "j-0 Succeeded, j-1 Waiting")] {
        cluster.wait(50);
        let spec = JobSpec { suspended, ..JobSpec::clone(&cluster.ledger.state.jobs[&JOB].spec) };
        cluster.run(Command::UpdateJobs(vec![(JOB, Arc::new(spec))]));
        assert_eq!(cluster.pods(), expected);
        let left = cluster.ledger.next_due_job().map(|at| at.since(cluster.now).as_secs());
        assert_eq!(left, (!suspended).then_some(60));
    }
}

#[test]
fn a_jobs_pod_takes_no_name_that_another_pod_has() {
    let mut cluster = Cluster::new();
    cluster.submit("j-0", json!({}));
    cluster.submit_job(json!({}));
    assert_eq!(cluster.pods(), "j-0 Waiting, j-0-r1 Waiting");
}

#[test]
fn a_job_is_deleted_with_its_pods() {
    let cases = [
        (false, Command::DeleteJobs(vec![JOB]), "", false),
        (true, Command::DeleteJobs(vec![JOB]), "j-0 Deleted", false),
        (false, Command::DeleteUnstartedJob(JOB), "", false),
        (true, Command::DeleteUnstartedJob(JOB), "j-0 Placed", true),
        (false, Command::Delete(vec![berth_model::pod::PodUid::numbered(0)]), "j-0 Waiting", true),
    ];
    for (case, (is_placed, command, expected, is_kept)) in cases.into_iter().enumerate() {
        let mut cluster = with_job(json!({}));
        if is_placed {
            cluster.place("j-0", AGENT);
        }
        cluster.run(command);
        assert_eq!(cluster.pods(), expected, "case {case}");
        assert_eq!(cluster.ledger.state.jobs.contains_key(&JOB), is_kept, "case {case}");
    }
}
