//! A ledger's rows and changes as sets of lines, so that two ledgers' differences can be shown.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_lifecycle::State;
use berth_model::changes::Changes;
use berth_model::job::JobProgress;
use berth_model::pod::Outcome;
use uuid::Uuid;

pub type Summary = BTreeSet<String>;

pub fn assert_same(postgres: &Summary, memory: &Summary) {
    assert!(
        postgres == memory,
        "only in Postgres: {:#?}\nonly in memory: {:#?}",
        Vec::from_iter(postgres.difference(memory)),
        Vec::from_iter(memory.difference(postgres)),
    );
}

pub fn pod_line(uid: Uuid, name: &str, attempt: i32, outcome: Option<&str>) -> String {
    format!("pod {uid} {name} {attempt} {outcome:?}")
}

pub fn job_line(uid: Uuid, progress: &JobProgress) -> String {
    format!("Job {uid} {progress:?}")
}

pub fn lease_line(node: &str, lease: &str) -> String {
    format!("node {node} {lease}")
}

/// What no feed shows: pods' names, attempts and outcomes, Jobs' progress, and leases.
pub fn of_rows(state: &State) -> Summary {
    let pods = state
        .pods()
        .map(|pod| pod_line(pod.uid.0, &pod.name, pod.attempt, pod.outcome.map(Outcome::phase)));
    let jobs = state.jobs.values().map(|job| job_line(job.uid.0, &job.progress));
    let leases = state.agents.iter().map(|(node, agent)| lease_line(node, agent.lease.name()));
    pods.chain(jobs).chain(leases).collect()
}

/// Leaves out `changed_pods`, whose order is not fixed, and gives arrivals only as an order.
pub fn of_changes(changes: &Changes) -> Summary {
    fn lines<T: std::fmt::Debug>(label: &str, items: &[T]) -> Vec<String> {
        items.iter().map(|item| format!("{label} {item:?}")).collect()
    }
    let Changes { reset, now, capacity, plan_version, churn, has_writes, .. } = changes;
    let mut pods = changes.pods.clone();
    pods.sort_by_key(|pod| pod.arrival);
    for (position, pod) in pods.iter_mut().enumerate() {
        pod.arrival = position as i64;
    }
    // Postgres's feed leaves these two fields of an allocation out.
    let mut allocations = changes.allocations.clone();
    for allocation in allocations.iter_mut().map(Arc::make_mut) {
        allocation.placement.generation = 0;
        allocation.placement.grants = Default::default();
    }
    let lines = [
        vec![format!("{reset} {now:?} {capacity:?} {plan_version:?} {churn:?} {has_writes}")],
        lines("node", &changes.nodes),
        lines("removed node", &changes.removed_nodes),
        lines("queue", &changes.queues),
        lines("freed queue", &changes.freed_queues),
        lines("removed queue", &changes.removed_queues),
        lines("binding", &changes.bindings),
        lines("removed binding", &changes.removed_bindings),
        lines("pod", &pods),
        lines("removed pod", &changes.removed_pods),
        lines("allocation", &allocations),
        lines("removed allocation", &changes.removed_allocations),
        lines("reservation", &changes.reservations),
        lines("advance reservations", changes.advance_reservations.as_slice()),
        lines("removed reservation", &changes.removed_reservations),
    ];
    lines.into_iter().flatten().collect()
}
