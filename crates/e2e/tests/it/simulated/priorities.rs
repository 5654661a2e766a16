//! A group may preempt lower priorities in its queue to gain a right to reclaim. The victims start
//! again on borrowed capacity, which must not let two queues evict each other for ever.

use serde_json::Value;

use crate::support::objects::*;
use crate::support::simulate_until;

/// A pod that only the node `large` can run.
fn large(queue: &str) -> Value {
    pod(&format!("{queue}-large"), "gpu: 4").in_queue(queue).priority(10)
}

/// A pod that runs only on the node `spare`.
fn small(queue: &str, gpus: u32) -> Value {
    let pod = pod(&format!("{queue}-small"), &format!("gpu: {gpus}")).in_queue(queue);
    pod.spec("nodeSelector: {pool: spare}")
}

fn nodes(spare_gpus: u32) -> Vec<Value> {
    let spare = node("spare", &format!("gpu: {spare_gpus}")).label("pool", "spare");
    vec![node("large", "gpu: 4"), spare]
}

#[test]
fn two_guarantees_do_not_take_one_node_from_each_other_in_turn() {
    let queues = vec![guaranteed_queue("a", "gpu: 4", ""), guaranteed_queue("b", "gpu: 4", "")];
    let work = vec![large("a"), small("a", 1), small("b", 1), large("b").grace(60).at("1m")];
    let pods = simulate_until("1h", &[nodes(2), queues, work].concat());
    assert_eq!(pods.running(), ["a-large", "a-small", "b-small"]);
    assert!(pods.evicted().is_empty());
}

#[test]
fn a_fair_share_spares_the_priorities_that_a_guarantee_covers() {
    let queues = vec![guaranteed_queue("a", "gpu: 4", "weight: 0"), queue("b", "")];
    let low = pods("a-low", 2, |name| pod(name, "gpu: 2").in_queue("a").at("1s"));
    let nodes = vec![node("large", "gpu: 4"), node("x", "gpu: 2"), node("y", "gpu: 2")];
    let work = vec![large("a").grace(60), large("b").at("1m")];
    let pods = simulate_until("1h", &[nodes, queues, low, work].concat());
    assert_eq!(pods.running(), ["a-large", "a-low-0", "a-low-1"]);
    assert!(pods.evicted().is_empty());
}

#[test]
fn a_guarantee_that_needs_no_preemption_takes_any_priority() {
    let queues = vec![guaranteed_queue("a", "gpu: 4", ""), guaranteed_queue("b", "gpu: 4", "")];
    let work = vec![large("a"), small("a", 1), large("b").at("1m")];
    let pods = simulate_until("1h", &[nodes(2), queues, work].concat());
    assert_eq!(pods.running(), ["a-small", "b-large"]);
}

#[test]
fn two_fair_shares_do_not_take_one_node_from_each_other_in_turn() {
    let queues = vec![queue("a", ""), queue("b", "")];
    let low = |queue: &str| {
        pods(&format!("{queue}-low"), 4, |name| {
            pod(name, "gpu: 1").in_queue(queue).spec("nodeSelector: {pool: spare}").at("1s")
        })
    };
    let on_large = |queue: &str| large(queue).spec("nodeSelector: {pool: large}");
    let nodes = vec![
        node("large", "gpu: 4").label("pool", "large"),
        node("spare", "gpu: 8").label("pool", "spare"),
    ];
    let work = vec![on_large("a"), on_large("b").at("1m")];
    let pods = simulate_until("1000d", &[nodes, queues, low("a"), low("b"), work].concat());
    let evicted = pods.evicted();
    assert_eq!(Vec::from_iter(evicted.iter().filter(|name| name.ends_with("large"))), [&"a-large"]);
    assert_eq!(pods.running().len(), 9);
}

#[test]
fn a_group_reclaims_as_soon_as_another_queue_begins_to_borrow() {
    let queues = vec![guaranteed_queue("a", "gpu: 4", ""), guaranteed_queue("b", "gpu: 4", "")];
    let nodes = vec![node("large", "gpu: 4"), node("x", "gpu: 2"), node("y", "gpu: 3")];
    let low = pods("a-low", 2, |name| pod(name, "gpu: 2").in_queue("a").at("1s"));
    let work = vec![
        large("b"),
        large("a").at("1m"),
        pod("b-more", "gpu: 1").in_queue("b").priority(10).at("2m"),
        pod("last", "gpu: 8").at("1h"),
    ];
    let pods = simulate_until("2h", &[nodes, queues, low, work].concat());
    assert_eq!(pods.placed_at("a-large"), Some("120"));
}

/// In each queue the higher priority borrows, and the lower has the guarantee.
#[test]
fn a_ring_of_preemptions_and_reclaims_ends() {
    let team = |queue: &str| {
        vec![
            guaranteed_queue(queue, "gpu: 1", ""),
            pod(&format!("{queue}-high"), "cpu: 4").in_queue(queue).priority(10).grace(30),
            pod(&format!("{queue}-low"), "gpu: 1, cpu: 4").in_queue(queue).grace(30).at("1m"),
        ]
    };
    let objects = [vec![node("n", "gpu: 2, cpu: 8")], team("a"), team("b")].concat();
    let pods = simulate_until("1d", &objects);
    assert_eq!(pods.running(), ["a-low", "b-low"]);
    assert_eq!(pods.evicted(), simulate_until("2d", &objects).evicted());
    pods.assert_waits("a-high", &["it has been evicted", "does not evict other pods"]);
}

#[test]
fn a_pod_that_was_often_preempted_still_preempts_others() {
    let urgent = (1..=12).map(|hour| {
        pod(&format!("urgent-{hour}"), "gpu: 2").priority(10).at(&format!("{hour}h")).lasting("1m")
    });
    let setup = vec![
        node("n", "gpu: 2"),
        pod("middle", "gpu: 2").priority(5),
        pod("last-urgent", "gpu: 1").priority(10).at("13h").lasting("10m"),
        pod("low", "gpu: 1").lasting("1m").annotate("berth.dev/runs-for", "1d").at("781m"),
    ];
    let pods = simulate_until("14h", &[setup, urgent.collect()].concat());
    assert_eq!(pods.running(), ["middle"]);
    assert_eq!(pods.evicted(), [vec!["low"], vec!["middle"; 13]].concat());
}

#[test]
fn one_member_of_a_higher_priority_does_not_shelter_all_of_its_gang() {
    let setup = vec![
        node("n", "gpu: 8"),
        guaranteed_queue("a", "gpu: 1", ""),
        queue("b", ""),
        binding("g", "queue: a, minMember: 2"),
        pod("late", "gpu: 1").in_gang("g").priority(1).at("10s"),
    ];
    let members = pods("g", 7, |name| pod(name, "gpu: 1").in_gang("g"));
    let pods = simulate_until("1h", &[setup, members, one_gpu_pods("b", 3, "1m")].concat());
    assert_eq!(pods.running_of("b"), 3);
}
