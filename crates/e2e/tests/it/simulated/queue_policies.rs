//! A queue's order, preemption policies, flavors, local names and namespace selector.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{simulate, simulate_until, try_simulate};

#[test]
fn in_strict_order_a_group_that_waits_holds_up_only_those_behind_it_in_its_queue() {
    let objects = |order: &str| {
        let member = |name: &str| pod(name, "gpu: 2").at("1s").lasting("10s");
        let others = vec![
            node("n", "gpu: 4"),
            queue("q", "").spec(order).spec("reserveAfter: 1h"),
            pod("first", "gpu: 1").in_queue("q").lasting("60s"),
            pod("small", "gpu: 1").in_queue("q").at("2s").lasting("5s"),
            pod("urgent", "gpu: 1").in_queue("q").at("3s").lasting("5s").priority(1),
            pod("elsewhere", "gpu: 1").at("4s").lasting("5s"),
        ];
        [others, gang("large", 2, "queue: q", member)].concat()
    };
    let starts = |order| {
        let pods = simulate(&objects(order));
        ["large-0", "small", "urgent", "elsewhere"]
            .map(|pod| pods.placed_at(pod).unwrap().to_owned())
    };
    assert_eq!(starts("order: BestEffort"), ["60", "2", "3", "4"]);
    assert_eq!(starts("order: Strict"), ["60", "70", "3", "4"]);
    simulate_until("30s", &objects("order: Strict")).assert_waits("small", &["strict order"]);
}

#[test]
fn a_strict_queue_starts_all_that_fits_and_passes_over_an_incomplete_gang() {
    let objects = [
        vec![node("n", "gpu: 5"), queue("q", "").spec("order: Strict")],
        vec![binding("g", "queue: q, minMember: 2"), pod("early", "gpu: 1").in_gang("g")],
        one_gpu_pods("q", 6, "1s"),
    ];
    assert_eq!(simulate(&objects.concat()).running(), ["q-0", "q-1", "q-2", "q-3", "q-4"]);
}

#[test]
fn each_preemption_policy_bounds_whom_a_queue_evicts() {
    let evicts = |policy: &str, victim_queue: &str, guaranteed: &str, priority: i32| {
        let pods = simulate(&[
            node("n", "gpu: 2"),
            queue("top", "").spec(&format!("preemption: {{{policy}}}")),
            guaranteed_queue("q", guaranteed, "parent: top"),
            queue("other", ""),
            pod("a", "gpu: 1").in_queue(victim_queue).priority(5),
            pod("b", "gpu: 1").in_queue(victim_queue).priority(5),
            pod("new", "gpu: 1").in_queue("q").priority(priority).at("10s"),
        ]);
        assert_eq!(pods.node("new").is_some(), pods.evicted().len() == 1, "{policy}");
        pods.node("new").is_some()
    };
    let within = ["", "withinQueue: LowerPriority", "withinQueue: Never"];
    assert_eq!(within.map(|policy| evicts(policy, "q", "", 9)), [true, true, false]);
    for (field, guaranteed) in [("forGuarantee", "gpu: 1"), ("forFairShare", "")] {
        let outcomes = |value: &str| {
            [5, 6]
                .map(|priority| evicts(&format!("{field}: {value}"), "other", guaranteed, priority))
        };
        let expected = [[true, true], [false, true], [false, false]];
        assert_eq!(["Any", "LowerPriority", "Never"].map(outcomes), expected, "{field}");
    }
    let bad = queue("q", "").spec("preemption: {withinQueue: Any}");
    try_simulate(lines(&[bad]), &[]).refused(&["spec.preemption.withinQueue"]);
}

#[test]
fn flavors_confine_the_pods_that_ask_for_their_resources_and_tolerate_their_taints() {
    let flavors = "flavors: [{resources: [nvidia.com/gpu], nodeLabels: {pool: a}, tolerations: [{key: k, operator: Exists}]},
                             {resources: [nvidia.com/gpu], nodeLabels: {pool: b}}]";
    let objects = [
        vec![
            node("a", "gpu: 1").label("pool", "a").spec("taints: [{key: k, effect: NoSchedule}]"),
            node("b", "gpu: 1").label("pool", "b"),
            node("c", "gpu: 4, cpu: 1").label("pool", "c"),
            queue("q", "").spec(flavors),
            pod("plain", "cpu: 1").in_queue("q"),
            pod("member", "gpu: 1").in_gang("g").at("1s"),
            binding("g", "queue: q"),
        ],
        one_gpu_pods("q", 2, "0s"),
    ];
    let pods = simulate(&objects.concat());
    assert_eq!((pods.running(), pods.node("plain")), (vec!["plain", "q-0", "q-1"], Some("c")));
    pods.assert_waits("member", &["1 of none of its queue's flavors"]);
}

#[test]
fn a_local_name_leads_to_its_queue_in_one_namespace() {
    let known_as = |name, namespace: &str| {
        queue(name, "").spec(&format!("localQueues: [{{namespace: {namespace}, name: main}}]"))
    };
    let pods = simulate(&[
        node("n", "cpu: 1"),
        known_as("vision", "a"),
        known_as("speech", "b"),
        pod("a/lone", "").in_queue("main"),
        job("b/job", "", pod("", "")).in_queue("main"),
        pod("c/stranger", "").in_queue("main"),
    ]);
    let queues = ["lone", "job-0"].map(|pod| pods.annotation(pod, "berth.dev/assigned-queue"));
    assert_eq!(queues, [Some("vision"), Some("speech")]);
    pods.assert_waits("stranger", &["\"main\""]);
    try_simulate(lines(&[known_as("vision", "a"), known_as("speech", "a")]), &[])
        .refused(&["spec.localQueues", "a/main"]);
}

#[test]
fn a_namespace_selector_opens_a_queue_by_labels() {
    let pods = simulate(&[
        node("n", "cpu: 1"),
        queue("q", "").spec("namespaces: [guest], namespaceSelector: {matchLabels: {team: ml}}"),
        object("v1", "Namespace", "ours").label("team", "ml"),
        pod("ours/selected", "").in_queue("q"),
        pod("guest/named", "").in_queue("q"),
        pod("theirs/other", "").in_queue("q"),
    ]);
    assert_eq!(pods.running(), ["named", "selected"]);
    pods.assert_waits("other", &["namespaceSelector"]);
}

#[test]
fn a_gang_starts_and_keeps_the_minimum_of_each_role() {
    let member = |name: &str, role| pod(name, "gpu: 1").in_gang("g").label("berth.dev/role", role);
    let objects = |others: &[Value]| {
        let binding =
            binding("g", "").with(json!({"spec": {"minPerRole": {"server": 1, "worker": 1}}}));
        let workers = pods("worker", 3, |name| member(name, "worker"));
        [&[node("n", "gpu: 3"), binding], &workers[..], others].concat()
    };
    simulate(&objects(&[])).assert_waits("worker-0", &["1 more member of the role \"server\""]);

    let server = member("server", "server").at("1s");
    let urgent = pod("urgent", "gpu: 1").priority(9).at("10s");
    let started = simulate(&objects(std::slice::from_ref(&server)));
    assert_eq!(started.running(), ["server", "worker-0", "worker-1"]);
    let shrunk = simulate(&objects(&[server, urgent]));
    assert_eq!((shrunk.evicted().len(), shrunk.running_of("worker")), (1, 1));
    assert!(shrunk.node("server").is_some() && shrunk.node("urgent").is_some());
}
