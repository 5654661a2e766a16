//! Agents' reports and leases, and the removal of nodes.

use std::time::Duration;

use berth_model::names;
use berth_model::node_info::{Health, Lease};
use berth_model::object::{Kind, ObjectKey};
use berth_model::pod::{Outcome, PodUid};
use berth_model::request::Removal;
use berth_model::run::{DeviceAllocation, Report, RunEvent, RunId, RunStatus};
use serde_json::json;
use uuid::Uuid;

use super::fixture::*;
use crate::agent::{HeartbeatWindow, LeaseCounts, LeaseTimeouts};
use crate::allocation::Executor;
use crate::command::PodExit;
use crate::{Command, Rejection};

const TIMEOUTS: LeaseTimeouts =
    LeaseTimeouts { silent_after: Duration::from_secs(30), lost_after: Duration::from_secs(60) };

fn routine(instance_id: Uuid) -> Report {
    Report { instance_id, ..Report::default() }
}

/// A batch comes every `gap` seconds, for `seconds`.
fn send_heartbeats(cluster: &mut Cluster, nodes: &[&str], gap: u64, seconds: u64) {
    let batch = Vec::from_iter(nodes.iter().map(|node| ((*node).to_owned(), PROCESS)));
    for _ in 0..seconds / gap {
        cluster.wait(gap);
        let applied = cluster.ledger.heartbeats(&batch, TIMEOUTS, cluster.now).unwrap();
        cluster.recount(applied.journal.counts);
    }
}

#[test]
fn one_process_at_a_time_acts_as_a_node() {
    let older = Uuid::from_u128(9);
    let newer = Uuid::from_u128(11);
    let cases = [
        (AGENT, routine(PROCESS), "ok"),
        (AGENT, joining("machine", newer), "ok"),
        (AGENT, joining("another", newer), "other agent"),
        (AGENT, routine(older), "other agent"),
        (AGENT, routine(newer), "not joined"),
        ("new", routine(PROCESS), "not joined"),
        ("new", joining("another", newer), "ok"),
    ];
    for (case, (node, report, expected)) in cases.into_iter().enumerate() {
        let result = match Cluster::new().try_run(Command::ReportNode { node, report: &report }) {
            Ok(_) => "ok",
            Err(Rejection::OtherAgent(_)) => "other agent",
            Err(Rejection::NotJoined) => "not joined",
            Err(other) => panic!("{other}"),
        };
        assert_eq!(result, expected, "case {case}");
    }
}

#[test]
fn an_agent_that_joins_takes_over_the_pods_on_its_node() {
    let mut cluster = Cluster::with_pod_on(PLAIN, json!({}));
    cluster.run(Command::ReportNode { node: PLAIN, report: &joining("another", PROCESS) });
    assert_eq!(
        cluster.ledger.state.allocation_of(cluster.uid("a")).unwrap().executor,
        Executor::Agent
    );
}

#[test]
fn only_a_failed_card_evicts_its_pod_and_that_pods_gang() {
    let failed = || Health::Failed("Xid 79".into());
    let cases = [
        (0, failed(), "a Terminating, b Terminating"),
        (1, failed(), "a Placed, b Placed"),
        (0, Health::Unreachable, "a Placed, b Placed"),
    ];
    for (slot, health, expected) in cases {
        let mut cluster = Cluster::with_gang(2, None);
        let mut info = node_info();
        info.devices.get_mut(names::GPU).unwrap()[slot].health = health;
        cluster.run(Command::ReportNode {
            node: AGENT,
            report: &Report { info: Some(info), ..routine(PROCESS) },
        });
        assert_eq!(cluster.pods(), expected);
    }
}

#[test]
fn silence_counts_only_while_heartbeats_can_get_through() {
    // Who sends heartbeats, seconds between batches, and seconds in all.
    let cases = [
        (&[AGENT][..], 5, 300, Lease::Ready, "a Placed, b Placed"),
        (&[], 5, 35, Lease::Ready, "a Placed, b Placed"),
        (&[], 5, 40, Lease::Silent, "a Placed, b Placed"),
        (&[], 5, 70, Lease::Lost, "a Waiting #1, b Terminating"),
        (&[], 20, 300, Lease::Ready, "a Placed, b Placed"),
    ];
    for case @ (senders, gap, seconds, lease, expected) in cases {
        let mut cluster = Cluster::with_gang(2, None);
        send_heartbeats(&mut cluster, senders, gap, seconds);
        let state = &cluster.ledger.state;
        assert_eq!(
            (state.agents[AGENT].lease, cluster.pods().as_str()),
            (lease, expected),
            "{case:?}"
        );
        assert_eq!(state.node_specs[AGENT].is_not_ready, lease != Lease::Ready, "{case:?}");
        send_heartbeats(&mut cluster, &[AGENT], 1, 1);
        assert_eq!(cluster.ledger.state.agents[AGENT].lease, Lease::Ready, "{case:?}");
    }
}

#[test]
fn when_every_node_is_silent_none_is_lost() {
    let start = Cluster::new().now;
    let now = start + Duration::from_secs(1);
    for (ready, silent, opened_at) in [(0, 3, now), (0, 2, start), (1, 3, start)] {
        let window = HeartbeatWindow { opened_at: start, last_batch_at: start };
        assert_eq!(
            window.extended(now, LeaseCounts { ready, silent }, TIMEOUTS).opened_at,
            opened_at
        );
    }
}

#[test]
fn a_report_of_a_run_says_whether_it_should_go_on() {
    let ended = |outcome, was_stopped| {
        RunEvent::Status(RunStatus { outcome: Some(outcome), was_stopped, ..RunStatus::default() })
    };
    let cases = [
        (AGENT, RunEvent::Status(RunStatus::default()), true, "a Placed"),
        (AGENT, RunEvent::Unlisted(None), true, "a Placed"),
        (AGENT, ended(Outcome::Succeeded, false), false, "a Succeeded"),
        (AGENT, ended(Outcome::Succeeded, true), false, "a Waiting #1"),
        (AGENT, RunEvent::Rejected("no card".into()), false, "a Waiting #1"),
        (PLAIN, ended(Outcome::Failed, false), false, "a Placed"),
        (PLAIN, RunEvent::Unlisted(None), false, "a Placed"),
    ];
    for (case, (node, event, should_continue, expected)) in cases.into_iter().enumerate() {
        let mut cluster = Cluster::with_pod_on(node, json!({}));
        assert_eq!(cluster.report(cluster.run_of("a"), event), should_continue, "case {case}");
        assert_eq!(cluster.pods(), expected, "case {case}");
    }
}

#[test]
fn no_device_of_a_plugin_goes_to_two_pods() {
    let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
    cluster.submit("b", json!({}));
    cluster.place("b", AGENT);
    let steps =
        [("a", "1", true), ("a", "1", true), ("b", "1", false), ("a", "2", true), ("b", "1", true)];
    for step @ (pod, device, is_given) in steps {
        let devices = DeviceAllocation {
            resource: "example.com/nic".into(),
            ids: vec![device.into()],
            ..DeviceAllocation::default()
        };
        let event = RunEvent::DevicesAllocated(vec![devices]);
        assert_eq!(cluster.report(cluster.run_of(pod), event), is_given, "{step:?}");
    }
}

#[test]
fn a_run_that_a_restored_ledger_does_not_know_is_recorded_and_never_started_again() {
    let unlisted = || RunEvent::Unlisted(Some(pod("a", json!({"spec": {"nodeName": AGENT}}))));
    let unknown = RunId { pod: PodUid::numbered(99), attempt: 2 };

    let mut cluster = Cluster::new();
    assert!(cluster.report(unknown, unlisted()));
    assert_eq!(cluster.pods(), "a Placed #2");
    cluster.exit("a", PodExit::Stopped);
    assert_eq!(cluster.pods(), "a Failed #2");
    assert!(!cluster.report(unknown, unlisted()));

    let mut cluster = Cluster::new();
    cluster.submit("a", json!({}));
    let waiting = cluster.run_of("a");
    assert!(cluster.report(unknown, unlisted()));
    assert!(cluster.report(waiting, unlisted()));
    assert_eq!(cluster.pods(), format!("a Placed, recovered-{} Placed #2", unknown.pod.0));
    cluster.exit("a", PodExit::Stopped);
    assert!(cluster.pods().starts_with("a Waiting #1"));
    assert!(!cluster.report(waiting, unlisted()));
}

#[test]
fn a_node_with_running_pods_is_removed_only_by_force() {
    let cases = [
        (false, false, false, "a Placed"),
        (false, true, true, "a Failed"),
        (true, false, true, ""),
    ];
    for case @ (is_deleted, force, is_removed, expected) in cases {
        let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
        if is_deleted {
            cluster.delete("a");
        }
        let key = ObjectKey { kind: Kind::Node, namespace: String::new(), name: AGENT.into() };
        let applied = cluster.try_run(Command::RemoveNodes(vec![Removal { index: 0, key, force }]));
        let counts =
            applied.ok().map(|applied| (applied.journal.counts.nodes, applied.journal.counts.gpus));
        assert_eq!(counts, is_removed.then_some((-1, -4)), "{case:?}");
        assert_eq!(cluster.pods(), expected, "{case:?}");
        assert_eq!(cluster.ledger.state.agents.is_empty(), is_removed, "{case:?}");
    }
}

#[test]
fn removing_an_agent_frees_only_its_deleted_pods() {
    let mut cluster = Cluster::with_pod_on(AGENT, json!({}));
    cluster.submit("b", json!({}));
    cluster.place("b", AGENT);
    cluster.delete("b");
    cluster.run(Command::RemoveAgents(vec![AGENT.into()]));
    assert_eq!(cluster.pods(), "a Placed");
}
