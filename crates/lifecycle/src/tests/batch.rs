//! Dependencies, holds, retries and cancelling.

use berth_model::pod::Outcome;
use serde_json::{Value, json};

use super::fixture::*;
use crate::Command;
use crate::command::EndedDependency;
use crate::pod::WorkloadId;

fn with_annotations(annotations: Value) -> (Cluster, WorkloadId) {
    let mut cluster = Cluster::new();
    cluster.submit("p", json!({"metadata": {"annotations": annotations}}));
    let pod = WorkloadId::Pod(cluster.uid("p"));
    (cluster, pod)
}

/// The scheduler plans only for lanes that have no blocker.
fn can_be_placed(cluster: &mut Cluster) -> bool {
    let template = cluster.ledger.state.templates.get(&cluster.uid("p"));
    if template.is_none_or(|template| template.lane.shape.blocker.is_some()) {
        return false;
    }
    let group = cluster.group(&[("p", AGENT)]);
    cluster.commit(vec![group]) == [true]
}

#[test]
fn a_dependency_is_met_or_fails_by_how_the_other_job_ends() {
    let cases = [
        ("berth.dev/after", Some(Outcome::Succeeded), "p Waiting"),
        ("berth.dev/after", Some(Outcome::Failed), "p Failed (DependencyFailed)"),
        ("berth.dev/after", None, "p Failed (DependencyFailed)"),
        ("berth.dev/after-any", Some(Outcome::Failed), "p Waiting"),
        ("berth.dev/after-any", None, "p Waiting"),
    ];
    for case @ (annotation, outcome, expected) in cases {
        let (mut cluster, dependent) = with_annotations(json!({annotation: "other"}));
        assert!(!can_be_placed(&mut cluster), "{case:?}");
        let ended = EndedDependency { dependent, name: "other".to_owned(), outcome };
        cluster.run(Command::EndDependencies(vec![ended]));
        assert_eq!(cluster.pods(), expected, "{case:?}");
        assert_eq!(can_be_placed(&mut cluster), expected == "p Waiting", "{case:?}");
    }
}

#[test]
fn a_plan_that_was_made_before_a_hold_does_not_commit() {
    let (mut cluster, pod) = with_annotations(json!({}));
    let planned = cluster.group(&[("p", AGENT)]);
    cluster.run(Command::Hold { workloads: &[pod], is_held: true });
    assert_eq!(cluster.commit(vec![planned]), [false]);
    cluster.run(Command::Hold { workloads: &[pod], is_held: false });
    assert!(can_be_placed(&mut cluster));
    assert_eq!(cluster.run(Command::Hold { workloads: &[pod], is_held: true }).accepted(), [false]);
}

#[test]
fn a_pod_is_retried_as_often_as_it_asks_but_not_once_it_is_cancelled() {
    let (mut cluster, _) = with_annotations(json!({"berth.dev/retries": "1"}));
    for expected in ["p Waiting #1", "p Failed #1"] {
        cluster.place("p", AGENT);
        cluster.exit("p", FAILED);
        assert_eq!(cluster.pods(), expected);
    }

    let (mut cluster, pod) = with_annotations(json!({"berth.dev/retries": "1"}));
    cluster.place("p", AGENT);
    cluster.run(Command::Cancel { workloads: &[pod], message: "by the test" });
    cluster.exit("p", FAILED);
    assert_eq!(cluster.pods(), "p Failed (Cancelled)");
}
