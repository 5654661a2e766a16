//! Resizing, with and without an agent.

use std::collections::BTreeMap;

use berth_model::names;
use berth_model::plugins::{PluginAllocation, PluginAllocations};
use berth_model::queue::QueueSpec;
use berth_model::resize::ResizeResult;
use berth_model::run::{RunEvent, RunStatus};
use serde_json::json;

use super::fixture::*;
use crate::allocation::AllocationRow;
use crate::resize::{ResizeAction, ResizeOutcome, ResizeTicket};
use crate::{Command, Rejection};

fn allocation(cluster: &Cluster) -> &AllocationRow {
    cluster.ledger.state.allocation_of(cluster.uid("a")).unwrap()
}

/// Whole CPUs: those allocated, and those that the pod asks for if it starts again.
fn cpus(cluster: &Cluster) -> (i128, i128) {
    let asked = &cluster.ledger.state.templates[&cluster.uid("a")].lane.shape.resources;
    (allocation(cluster).placement.resources.get(names::CPU) / 1000, asked.get(names::CPU) / 1000)
}

fn act(cluster: &mut Cluster, action: ResizeAction) -> Result<ResizeTicket, Rejection> {
    let is_change =
        cluster.try_run(Command::Resize { pod: cluster.uid("a"), action })?.accepted()[0];
    Ok(allocation(cluster).resize_ticket(is_change))
}

fn resize(cluster: &mut Cluster, cpu: &str) -> Result<ResizeTicket, Rejection> {
    let changes = BTreeMap::from([(names::CPU.to_owned(), cpu.to_owned())]);
    act(cluster, ResizeAction::Resources { container: "main", changes: &changes })
}

fn answer(cluster: &mut Cluster, number: u32, failure: Option<&str>) {
    let resized = Some(ResizeResult { number, failure: failure.map(str::to_owned) });
    cluster.report(
        cluster.run_of("a"),
        RunEvent::Status(RunStatus { resized, ..RunStatus::default() }),
    );
}

fn with_two_cpus_on(node: &str) -> Cluster {
    Cluster::with_pod_on(node, json!({"spec": {"containers": [container("2")]}}))
}

#[test]
fn with_no_agent_a_resize_takes_effect_at_once_if_it_fits() {
    let cases = [
        ("2", Ok(false), 2),
        ("1", Ok(true), 1),
        ("+2", Ok(true), 4),
        ("7", Err("is limited to 6 cpu: 4 is left, and it needs 5 more"), 2),
    ];
    for (cpu, expected, size) in cases {
        let mut cluster = with_two_cpus_on(PLAIN);
        let limit = [(names::CPU, 6000)].into_iter().collect();
        cluster.set_queue("default", QueueSpec { limit, ..QueueSpec::default() });
        match (resize(&mut cluster, cpu), expected) {
            (Ok(ticket), Ok(is_change)) => assert_eq!(ticket.is_change, is_change, "{cpu}"),
            (Err(error), Err(why)) => assert!(error.to_string().ends_with(why), "{error}"),
            (result, _) => panic!("{cpu}: {result:?}"),
        }
        assert_eq!(cpus(&cluster), (size, size), "{cpu}");
        act(&mut cluster, ResizeAction::RollBack).unwrap();
        assert_eq!(cpus(&cluster), (2, 2), "{cpu}");
    }
}

#[test]
fn with_an_agent_both_sizes_are_allocated_until_it_answers() {
    let failed = || ResizeOutcome::Failed("its agent could not apply it: no".into());
    // The new size, the number and failure that the agent answers, the CPUs before that, and after.
    let cases = [
        ("4", 1, None, (4, 2), (4, 4), ResizeOutcome::Applied),
        ("1", 1, None, (2, 2), (1, 1), ResizeOutcome::Applied),
        ("4", 1, Some("no"), (4, 2), (2, 2), failed()),
        ("4", 0, None, (4, 2), (4, 2), ResizeOutcome::Pending),
    ];
    for (cpu, number, failure, pending, after, outcome) in cases {
        let mut cluster = with_two_cpus_on(AGENT);
        let ticket = resize(&mut cluster, cpu).unwrap();
        assert_eq!(cpus(&cluster), pending);
        answer(&mut cluster, number, failure);
        assert_eq!(cpus(&cluster), after);
        assert_eq!(allocation(&cluster).resize.as_ref().unwrap().outcome(ticket), outcome);
    }
}

#[test]
fn a_pending_resize_may_be_repeated_or_given_up_but_not_changed() {
    let mut cluster = with_two_cpus_on(AGENT);
    let ticket = resize(&mut cluster, "4").unwrap();
    assert_eq!(resize(&mut cluster, "4").unwrap().number, ticket.number);
    assert!(resize(&mut cluster, "3").is_err());
    assert!(!act(&mut cluster, ResizeAction::GiveUp(ticket.number + 1)).unwrap().is_change);
    let rollback = act(&mut cluster, ResizeAction::GiveUp(ticket.number)).unwrap();
    assert_eq!(cpus(&cluster), (4, 2));
    answer(&mut cluster, rollback.number, None);
    assert_eq!(cpus(&cluster), (2, 2));
}

#[test]
fn a_pod_that_is_stopping_or_lacks_capacity_is_not_resized() {
    let mut cluster = with_two_cpus_on(PLAIN);
    assert!(resize(&mut cluster, "9").unwrap_err().to_string().contains("it needs 9 cpu"));
    cluster.evict("a");
    assert!(resize(&mut cluster, "1").unwrap_err().to_string().contains("is not running"));
}

#[test]
fn plugins_parts_are_stored_only_if_no_other_resize_came_between() {
    for is_raced in [false, true] {
        let mut cluster = with_two_cpus_on(PLAIN);
        let ticket = allocation(&cluster).resize_ticket(true);
        if is_raced {
            resize(&mut cluster, "3").unwrap();
        }
        let allocations =
            PluginAllocations::from([("seats".to_owned(), PluginAllocation::default())]);
        let applied = cluster.try_run(Command::SetPluginAllocations {
            ticket,
            allocations: &allocations,
            undo: None,
        });
        assert_eq!(applied.err(), is_raced.then_some(Rejection::Raced));
        assert_eq!(allocation(&cluster).plugin_allocations.is_some(), !is_raced);
    }
}
