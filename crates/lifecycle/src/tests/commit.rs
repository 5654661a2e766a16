//! What a commit checks again.

use std::sync::Arc;
use std::time::Duration;

use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::batch::{Plan, PlannedGroup};
use berth_model::names;
use berth_model::queue::QueueSpec;
use berth_model::reservation::Reservation;
use serde_json::json;

use super::fixture::*;
use crate::Command;
use crate::command::UsageUpdate;

type Step = fn(&mut Cluster);

fn limited(gpus: i128) -> QueueSpec {
    let limit = [(names::GPU, gpus * MICROS_PER_GPU)].into_iter().collect();
    QueueSpec { limit, ..QueueSpec::default() }
}

fn with_pods(names: &[&str]) -> Cluster {
    let mut cluster = Cluster::new();
    for name in names {
        cluster.submit(name, json!({}));
    }
    cluster
}

/// Evicts `victim`, and reserves capacity on the plain node for `preemptor`.
fn preemption(cluster: &Cluster, victim: &str, preemptor: &str) -> PlannedGroup {
    let placed = cluster.group(&[(preemptor, PLAIN)]);
    let pod = cluster.uid(victim);
    let reservation = Reservation {
        members: vec![(cluster.uid(preemptor), placed.members[0].1.clone())],
        queue: placed.queue.clone(),
        meta: placed.meta.clone(),
        is_preemption: true,
        awaited_pods: [pod].into(),
        member_attributes: Vec::new(),
        starts_at: None,
        created_at: cluster.now,
        note: String::new(),
    };
    let grace = Duration::from_secs(30);
    PlannedGroup {
        members: Vec::new(),
        evictions: vec![Eviction {
            pod,
            grace,
            cause: EvictionCause::Preempted,
            message: String::new(),
        }],
        reservation: Some(Arc::new(reservation)),
        ..placed
    }
}

#[test]
fn a_group_commits_whole_or_not_at_all_after_other_writes() {
    let cases: [(&str, Step, bool); 8] = [
        ("nothing happens", |_| {}, true),
        ("a card is taken", |cluster| cluster.place("c", AGENT), false),
        ("a member is deleted", |cluster| cluster.delete("b"), false),
        ("a member is placed", |cluster| cluster.place("b", PLAIN), false),
        (
            "the queue has a limit that fits",
            |cluster| cluster.set_queue("default", limited(2)),
            true,
        ),
        ("the queue has a lower limit", |cluster| cluster.set_queue("default", limited(1)), false),
        (
            "its parent has a lower limit",
            |cluster| {
                cluster.set_queue("top", limited(1));
                cluster
                    .set_queue("default", QueueSpec { parent: Some("top".into()), ..limited(9) });
            },
            false,
        ),
        (
            "a node changes",
            |cluster| {
                let nodes = vec![(AGENT.to_owned(), None)];
                cluster.run(Command::UpdateUsage(UsageUpdate { nodes, ..UsageUpdate::default() }));
            },
            false,
        ),
    ];
    for (case, meanwhile, is_accepted) in cases {
        let mut cluster = with_pods(&["a", "b", "c"]);
        let group = cluster.group(&[("a", PLAIN), ("b", AGENT)]);
        meanwhile(&mut cluster);
        assert_eq!(cluster.commit(vec![group]), [is_accepted], "{case}");
        assert_eq!(cluster.pods().starts_with("a Placed"), is_accepted, "{case}");
    }
}

#[test]
fn a_group_that_fails_spares_later_placements_but_not_later_evictions() {
    let mut cluster = with_pods(&["a", "b", "c", "victim"]);
    cluster.place("victim", PLAIN);
    let groups = vec![
        cluster.group(&[("a", AGENT), ("a", AGENT)]),
        cluster.group(&[("b", AGENT)]),
        preemption(&cluster, "victim", "c"),
    ];
    assert_eq!(cluster.commit(groups), [false, true, false]);
    assert_eq!(cluster.pods(), "a Waiting, b Placed, c Waiting, victim Placed");
}

#[test]
fn a_group_that_fails_takes_with_it_the_later_pods_whose_rules_it_may_have_satisfied() {
    let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "web"}}});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
    let spread = |when_unsatisfiable: &str| {
        let mut constraint = term.clone();
        constraint["maxSkew"] = 1.into();
        constraint["whenUnsatisfiable"] = when_unsatisfiable.into();
        json!({"topologySpreadConstraints": [constraint]})
    };
    let cases = [
        (json!({"affinity": {"podAffinity": required}}), false),
        (json!({"affinity": {"podAntiAffinity": required}}), true),
        (spread("DoNotSchedule"), false),
        (spread("ScheduleAnyway"), true),
    ];
    for (spec, is_accepted) in cases {
        let mut cluster = with_pods(&["a"]);
        cluster.submit("b", json!({"spec": spec}));
        let groups = vec![cluster.group(&[("a", PLAIN)]), cluster.group(&[("b", AGENT)])];
        cluster.delete("a");
        assert_eq!(cluster.commit(groups), [false, is_accepted], "{spec}");
    }
}

#[test]
fn an_eviction_that_fails_takes_every_later_group_with_it() {
    let mut cluster = with_pods(&["a", "b", "victim"]);
    cluster.place("victim", PLAIN);
    let groups = vec![preemption(&cluster, "victim", "a"), cluster.group(&[("b", AGENT)])];
    cluster.delete("a");
    assert_eq!(cluster.commit(groups), [false, false]);
}

#[test]
fn a_preemption_is_void_once_what_it_counted_on_has_changed() {
    let cases: [(&str, Step, bool); 5] = [
        ("nothing happens", |_| {}, true),
        ("the victim ends", |cluster| drop(cluster.exit("victim", SUCCEEDED)), false),
        ("the preemptor is deleted", |cluster| cluster.delete("a"), false),
        ("another pod starts on the node", |cluster| cluster.place("b", PLAIN), false),
        (
            "the plan version rises",
            |cluster| drop(cluster.run(Command::CancelEvictions(Vec::new()))),
            false,
        ),
    ];
    for (case, meanwhile, is_accepted) in cases {
        let mut cluster = with_pods(&["a", "b", "victim"]);
        cluster.place("victim", PLAIN);
        let plan = Plan {
            groups: vec![preemption(&cluster, "victim", "a")],
            known_pods: [cluster.uid("victim")].into_iter().collect(),
            ..Plan::default()
        };
        meanwhile(&mut cluster);
        assert_eq!(cluster.run(Command::Commit(&plan)).accepted(), [is_accepted], "{case}");
        assert_eq!(cluster.pods().ends_with("victim Terminating"), is_accepted, "{case}");
        assert_eq!(cluster.ledger.state.reservations.len(), usize::from(is_accepted), "{case}");
    }
}

#[test]
fn a_plan_is_void_once_another_has_evicted_or_committed_outside_a_batch() {
    fn plan_of(group: PlannedGroup) -> Plan {
        Plan { groups: vec![group], ..Plan::default() }
    }
    type MakePlan = fn(&Cluster) -> Plan;
    let cases: [(&str, MakePlan, bool); 3] = [
        ("places", |cluster| plan_of(cluster.group(&[("a", PLAIN)])), true),
        (
            "evicts",
            |cluster| Plan {
                known_pods: [cluster.uid("victim")].into_iter().collect(),
                ..plan_of(preemption(cluster, "victim", "a"))
            },
            false,
        ),
        (
            "places with a plugin",
            |cluster| Plan {
                plugin_allocations: [(cluster.uid("a"), Default::default())].into_iter().collect(),
                ..plan_of(cluster.group(&[("a", PLAIN)]))
            },
            false,
        ),
    ];
    for (case, other_plan, is_accepted) in cases {
        let mut cluster = with_pods(&["a", "b", "victim"]);
        cluster.place("victim", PLAIN);
        let plan = plan_of(cluster.group(&[("b", AGENT)]));
        let other = other_plan(&cluster);
        assert_eq!(cluster.run(Command::Commit(&other)).accepted(), [true], "{case}");
        assert_eq!(cluster.run(Command::Commit(&plan)).accepted(), [is_accepted], "{case}");
    }
}

#[test]
fn cancelling_an_eviction_ends_the_reservation_that_counted_on_it() {
    let mut cluster = with_pods(&["a", "victim"]);
    cluster.place("victim", PLAIN);
    assert_eq!(cluster.commit(vec![preemption(&cluster, "victim", "a")]), [true]);
    let victim = cluster.uid("victim");
    let applied = cluster.run(Command::CancelEvictions(vec![victim]));
    let state = &cluster.ledger.state;
    assert_eq!(cluster.pods(), "a Waiting, victim Placed");
    assert_eq!((state.pod(victim).unwrap().evictions, state.reservations.len()), (0, 0));
    assert_eq!(applied.journal.touched.freed_nodes, [state.node_ids[PLAIN]].into());
}

#[test]
fn a_part_of_a_gang_starts_only_if_the_rest_runs_or_has_succeeded() {
    let cases: [(&str, Step, bool); 4] = [
        ("it runs", |_| {}, true),
        ("it has succeeded", |cluster| drop(cluster.exit("a", SUCCEEDED)), true),
        ("it is evicted", |cluster| cluster.evict("a"), false),
        ("it is deleted", |cluster| cluster.delete("a"), false),
    ];
    for (case, meanwhile, is_accepted) in cases {
        let mut cluster = Cluster::with_gang(2, None);
        cluster.delete("b");
        cluster.submit("c", in_gang());
        let group = cluster.group(&[("c", PLAIN)]);
        meanwhile(&mut cluster);
        assert_eq!(cluster.commit(vec![group]), [is_accepted], "{case}");
    }
}
