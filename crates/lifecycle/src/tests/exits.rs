//! Exits, expiry, eviction, deletion and edits, of lone pods and of gangs.

use std::sync::Arc;
use std::time::Duration;

use berth_model::error::FieldError;
use berth_model::names;
use berth_model::run::RunId;
use serde_json::json;

use super::fixture::*;
use crate::Command;
use crate::command::{PodEdit, PodExit};

type Step = fn(&mut Cluster);

#[test]
fn an_exit_is_decided_by_the_allocations_state_and_how_the_run_ended() {
    let running: Step = |_| {};
    let evicted: Step = |cluster| cluster.evict("a");
    let deleted: Step = |cluster| cluster.delete("a");
    let cases = [
        (running, SUCCEEDED, "a Succeeded"),
        (running, FAILED, "a Failed"),
        (running, PodExit::Stopped, "a Waiting #1"),
        (evicted, SUCCEEDED, "a Succeeded"),
        (evicted, FAILED, "a Waiting #1"),
        (evicted, PodExit::Stopped, "a Waiting #1"),
        (deleted, SUCCEEDED, ""),
        (deleted, FAILED, ""),
        (deleted, PodExit::Stopped, ""),
    ];
    for (case, (before, exit, expected)) in cases.into_iter().enumerate() {
        let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
        before(&mut cluster);
        assert_eq!(cluster.ledger.state.allocations().count(), 1, "case {case}");
        cluster.exit("a", exit);
        assert_eq!(cluster.pods(), expected, "case {case}");
        assert_eq!(cluster.ledger.state.allocations().count(), 0, "case {case}");
    }
}

#[test]
fn a_late_exit_does_not_end_the_next_attempt() {
    let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
    let first = cluster.run_of("a");
    cluster.exit("a", PodExit::Stopped);
    cluster.place("a", AGENT);
    assert!(cluster.run(Command::Exit(vec![(first, FAILED)])).journal.is_empty());
    assert_eq!(cluster.pods(), "a Placed #1");
}

#[test]
fn only_a_pod_with_no_executor_expires() {
    // Node, duration, whether it is evicted at once, seconds waited.
    let cases = [
        (PLAIN, "20s", false, 19, "a Placed"),
        (PLAIN, "20s", false, 20, "a Succeeded"),
        (PLAIN, "20s", true, 30, "a Succeeded"),
        (PLAIN, "60s", true, 29, "a Terminating"),
        (PLAIN, "60s", true, 90, "a Waiting #1"),
        (AGENT, "20s", false, 90, "a Placed"),
        (AGENT, "60s", true, 90, "a Terminating"),
    ];
    for case @ (node, duration, is_evicted, seconds, expected) in cases {
        let lasting = json!({"metadata": {"annotations": {names::DURATION: duration}}});
        let mut cluster = Cluster::with_pod_on(node, lasting);
        if is_evicted {
            cluster.evict("a");
        }
        cluster.wait(seconds);
        cluster.run(Command::Expire(vec![cluster.uid("a")]));
        assert_eq!(cluster.pods(), expected, "{case:?}");
    }
}

#[test]
fn an_eviction_loses_the_work_since_the_last_checkpoint() {
    let cases = [
        (None, PodExit::Stopped, Some(100)),
        (Some("30s"), PodExit::Stopped, Some(10)),
        (None, SUCCEEDED, None),
    ];
    for case @ (every, exit, lost) in cases {
        let saving = json!({"metadata": {"annotations": {names::CHECKPOINT_EVERY: every}}});
        let mut cluster = Cluster::with_pod_on(AGENT, saving);
        cluster.wait(100);
        cluster.evict("a");
        cluster.wait(5);
        let applied = cluster.exit("a", exit);
        let ended = applied.deltas[0].ended_allocations.values().next().unwrap();
        assert_eq!(ended.lost_work, lost.map(Duration::from_secs), "{case:?}");
    }
}

#[test]
fn a_deleted_pod_keeps_its_capacity_only_while_an_executor_may_run_it() {
    for (node, expected) in [(PLAIN, ""), (AGENT, "a Deleted")] {
        let mut cluster = Cluster::with_pod_on(node, json!({}));
        cluster.delete("a");
        assert_eq!(cluster.pods(), expected);
    }
}

#[test]
fn what_happens_to_a_member_decides_the_rest_of_its_gang() {
    let fails: Step = |cluster| drop(cluster.exit("b", FAILED));
    let succeeds: Step = |cluster| drop(cluster.exit("b", SUCCEEDED));
    let is_evicted: Step = |cluster| cluster.evict("b");
    let is_deleted: Step = |cluster| cluster.delete("b");
    let replaced = Some(Duration::from_secs(60));
    // The minimum, replaceWithin, what happens to b, the pods, and whether a loss is recorded.
    let cases = [
        (2, None, fails, "a Terminating (GangFailed), b Failed", true),
        (2, replaced, fails, "a Placed, b Failed", true),
        (1, None, fails, "a Placed, b Failed", true),
        (2, None, succeeds, "a Placed, b Succeeded", false),
        (2, None, is_evicted, "a Terminating, b Terminating", false),
        (1, None, is_evicted, "a Placed, b Terminating", false),
        (2, None, is_deleted, "a Placed", true),
    ];
    for (case, (minimum, replace_within, step, expected, has_loss)) in cases.into_iter().enumerate()
    {
        let mut cluster = Cluster::with_gang(minimum, replace_within);
        step(&mut cluster);
        assert_eq!(cluster.pods(), expected, "case {case}");
        let binding = cluster.ledger.state.bindings.values().next().unwrap();
        assert_eq!(binding.lost_at.is_some(), has_loss, "case {case}");
    }
}

#[test]
fn a_pod_that_must_fail_says_why_once_it_has_stopped() {
    let mut cluster = Cluster::with_gang(2, None);
    cluster.exit("b", FAILED);
    let applied = cluster.exit("a", PodExit::Stopped);
    assert_eq!(cluster.pods(), "a Failed (GangFailed), b Failed");
    let (_, message) = applied.deltas[0].finished_pods[0].status.clone().unwrap().problem.unwrap();
    assert_eq!(message, "pod b of its gang failed, and nothing replaces it");
}

#[test]
fn only_an_evicted_run_of_that_attempt_is_requeued() {
    for (is_evicted, attempt, expected) in
        [(true, 0, "a Waiting #1"), (true, 1, "a Terminating"), (false, 0, "a Placed")]
    {
        let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
        if is_evicted {
            cluster.evict("a");
        }
        cluster.run(Command::RequeueEvicted(vec![RunId { pod: cluster.uid("a"), attempt }]));
        assert_eq!(cluster.pods(), expected);
    }
}

#[test]
fn a_drain_evicts_pods_that_are_not_preemptible_only_by_force() {
    let cases = [
        ("true", false, Some(true), "a Terminating"),
        ("false", false, None, "a Placed"),
        ("false", true, Some(true), "a Terminating"),
    ];
    for case @ (preemptible, force, accepted, expected) in cases {
        let labelled = json!({"metadata": {"labels": {names::PREEMPTIBLE_LABEL: preemptible}}});
        let mut cluster = Cluster::with_pod_on(AGENT, labelled);
        let applied = cluster.try_run(Command::Drain { node: AGENT, force });
        assert_eq!(applied.ok().map(|applied| applied.accepted()[0]), accepted, "{case:?}");
        assert_eq!(cluster.pods(), expected, "{case:?}");
    }
}

#[test]
fn a_placed_pod_may_be_relabelled_but_not_rescheduled() {
    for (is_placed, reschedules, is_accepted) in
        [(false, true, true), (true, false, true), (true, true, false)]
    {
        let mut cluster = Cluster::new();
        cluster.submit("a", json!({}));
        if is_placed {
            cluster.place("a", PLAIN);
        }
        let uid = cluster.uid("a");
        let template =
            Arc::new(template(&pod("a", json!({"metadata": {"labels": {"app": "new"}}}))));
        let refusal_if_started =
            reschedules.then(|| FieldError::new("", "too late").in_object(0, "a"));
        let applied =
            cluster.try_run(Command::Edit(vec![PodEdit { uid, template, refusal_if_started }]));
        assert_eq!(applied.is_ok(), is_accepted);
        let state = &cluster.ledger.state;
        assert_eq!(state.templates[&uid].source.labels.contains_key("app"), is_accepted);
        if let Some(allocation) = state.allocation_of(uid) {
            assert_eq!(allocation.meta.attributes.labels.contains_key("app"), is_accepted);
        }
    }
}

#[test]
fn a_prebound_pod_is_allocated_whether_or_not_it_fits_and_charged_to_a_queue_that_is_open_to_it() {
    for (node, queue, charged) in
        [(PLAIN, "open", "open"), ("unknown", "open", "open"), (PLAIN, "private", "default")]
    {
        let mut cluster = Cluster::new();
        cluster.set_queue("open", Default::default());
        let namespaces = vec!["other".to_owned()];
        cluster.set_queue(
            "private",
            berth_model::queue::QueueSpec { namespaces, ..Default::default() },
        );
        let bound = json!({
            "metadata": {"labels": {names::QUEUE_LABEL: queue}},
            "spec": {"nodeName": node, "containers": [container("100")]},
        });
        cluster.submit("a", bound);
        assert_eq!(cluster.pods(), "a Placed");
        assert_eq!(&*cluster.ledger.state.allocation_of(cluster.uid("a")).unwrap().queue, charged);
    }
}

#[test]
fn pruning_forgets_only_a_finished_pod_that_no_gang_or_job_counts() {
    let mut cluster = Cluster::with_gang(1, None);
    cluster.submit_job(json!({"completions": 2, "parallelism": 1}));
    for name in ["finished", "placed", "waiting"] {
        cluster.submit(name, json!({}));
    }
    for name in ["finished", "placed", "j-0"] {
        cluster.place(name, AGENT);
    }
    for name in ["finished", "a", "j-0"] {
        cluster.exit(name, SUCCEEDED);
    }
    for name in ["finished", "placed", "waiting", "a", "j-0"] {
        cluster.ledger.prune_pod(cluster.uid(name));
    }
    assert_eq!(
        cluster.pods(),
        "a Succeeded, b Placed, j-0 Succeeded, j-1 Waiting, placed Placed, waiting Waiting"
    );
}
