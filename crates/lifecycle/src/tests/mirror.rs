//! Pods of Kubernetes.

use std::sync::Arc;

use berth_model::names;
use berth_model::pod::{Outcome, PodUid};
use serde_json::{Value, json};
use uuid::Uuid;

use super::fixture::*;
use crate::Command;
use crate::command::{MirroredPod, Replacement};

const UID: PodUid = PodUid(Uuid::from_u128(500));

fn mirror(cluster: &mut Cluster, patch: Value, is_terminating: bool) {
    let mut template = template(&pod("a", patch));
    template.source.mirror_digest = Some(Uuid::nil());
    let pod =
        MirroredPod { uid: UID, name: "a".into(), template: Arc::new(template), is_terminating };
    cluster.run(Command::Mirror(vec![pod]));
}

#[test]
fn the_ledger_follows_where_kubernetes_has_a_pod() {
    let on = |node| json!({"spec": {"nodeName": node}});
    let resized = json!({"spec": {"nodeName": PLAIN, "containers": [container("100")]}});
    let finished = json!({"spec": {"nodeName": PLAIN}, "status": {"phase": "Failed"}});
    // Whether Berth has placed it on the plain node, what Kubernetes says, and whether it terminates.
    let cases = [
        (false, json!({}), false, "a Waiting", None),
        (false, on(AGENT), false, "a Placed", Some((AGENT, 1000))),
        (false, on(AGENT), true, "a Terminating", Some((AGENT, 1000))),
        (true, json!({}), false, "a Placed", Some((PLAIN, 1000))),
        (true, on(PLAIN), false, "a Placed", Some((PLAIN, 1000))),
        (true, on(PLAIN), true, "a Terminating", Some((PLAIN, 1000))),
        (true, on(AGENT), false, "a Placed #1", Some((AGENT, 1000))),
        (true, resized, false, "a Placed", Some((PLAIN, 100_000))),
        (true, finished, false, "a Failed", None),
    ];
    for (case, (is_placed, patch, is_terminating, expected, place)) in cases.into_iter().enumerate()
    {
        let mut cluster = Cluster::new();
        mirror(&mut cluster, json!({}), false);
        if is_placed {
            cluster.place("a", PLAIN);
        }
        mirror(&mut cluster, patch, is_terminating);
        assert_eq!(cluster.pods(), expected, "case {case}");
        let state = &cluster.ledger.state;
        let placement = state.allocation_of(UID).map(|allocation| &allocation.placement);
        let found = placement.map(|at| (state.node_name(at.node), at.resources.get(names::CPU)));
        assert_eq!(found, place, "case {case}");
    }
}

#[test]
fn a_pod_is_removed_if_it_is_gone_or_was_wrongly_taken_to_have_finished() {
    let cases = [
        (false, vec![UID], vec![], ""),
        (false, vec![], vec![(UID, None)], "a Placed"),
        (true, vec![], vec![(UID, None)], ""),
        (true, vec![], vec![(UID, Some(Outcome::Failed))], "a Failed"),
    ];
    for (has_finished, gone, present, expected) in cases {
        let mut cluster = Cluster::new();
        mirror(&mut cluster, json!({"spec": {"nodeName": PLAIN}}), false);
        if has_finished {
            cluster.exit("a", FAILED);
        }
        cluster.run(Command::RemoveMirrored { gone, present });
        assert_eq!(cluster.pods(), expected);
    }
}

#[test]
fn a_pod_that_runs_off_kubernetes_keeps_its_name() {
    let mut cluster = Cluster::with_pod_on(PLAIN, json!({}));
    mirror(&mut cluster, json!({}), false);
    assert_eq!(cluster.pods(), format!("a Placed, a.{} Waiting", UID.0));
}

#[test]
fn a_pod_takes_its_placeholders_room_only_if_it_may_and_it_fits() {
    let new_uid = PodUid(Uuid::from_u128(501));
    // Whether the placeholder is placed, whether the pod may take its room, and the pod's CPUs.
    let cases = [
        (true, true, "1", "b Placed", Some(1000)),
        (true, true, "2", "b Placed", Some(2000)),
        (true, true, "1000", "b Waiting", None),
        (true, false, "1", "b Waiting", None),
        (false, true, "1", "b Waiting", None),
    ];
    for (is_placed, takes_allocation, cpus, expected, charged) in cases {
        let mut cluster = Cluster::new();
        mirror(&mut cluster, json!({}), false);
        if is_placed {
            cluster.place("a", PLAIN);
        }
        let mut template = template(&pod("b", json!({"spec": {"containers": [container(cpus)]}})));
        template.source.mirror_digest = Some(Uuid::nil());
        let new = MirroredPod {
            uid: new_uid,
            name: "b".into(),
            template: Arc::new(template),
            is_terminating: false,
        };
        let replacements = [Replacement { old: UID, new, takes_allocation }];
        // The write is repeated if its response is lost.
        for _ in 0..2 {
            cluster.run(Command::Replace(&replacements));
            assert_eq!(cluster.pods(), expected, "{cpus} CPUs");
            let state = &cluster.ledger.state;
            assert!(state.allocation_of(UID).is_none());
            assert_eq!(
                state.allocation_of(new_uid).map(|at| at.placement.resources.get(names::CPU)),
                charged
            );
        }
    }
}
