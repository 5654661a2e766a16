//! A pod fits where kube-scheduler and the kubelet would say that it does.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::simulate;

/// Asserts that the pod fits a node with exactly `amount` of `resource`, and none with less.
#[track_caller]
fn assert_charged(pod: Value, resource: &str, amount: u64, unit: &str) {
    let on =
        |amount: u64| simulate(&[node("n", &format!("{resource}: {amount}{unit}")), pod.clone()]);
    assert_eq!(on(amount).running(), ["p"]);
    on(amount - 1).assert_waits("p", &["0/1 nodes", "insufficient"]);
}

#[test]
fn a_big_init_container_is_charged_for_the_pods_whole_life() {
    let a = pod("a", "cpu: 1").inits(&[container("init", "cpu: 6")]);
    let pods = simulate(&[node("n", "cpu: 8"), a, pod("b", "cpu: 4").at("1h")]);
    assert_eq!(pods.running(), ["a"]);
    pods.assert_waits("b", &["insufficient cpu (needs 4, most free 2)"]);
}

#[test]
fn a_sidecar_runs_beside_the_containers_that_follow_it() {
    let sixteen_cards = pod("p", "gpu: 8").inits(&[sidecar("side", "gpu: 8")]);
    simulate(&[node("n", "gpu: 8"), sixteen_cards.clone()]).assert_waits("p", &["GPU"]);
    assert_eq!(simulate(&[node("n", "gpu: 16"), sixteen_cards]).devices("p").len(), 16);

    let side = sidecar("side", "cpu: 1");
    let init = container("init", "cpu: 4");
    assert_charged(pod("p", "cpu: 2").inits(&[side.clone(), init.clone()]), "cpu", 5000, "m");
    assert_charged(pod("p", "cpu: 2").inits(&[init, side]), "cpu", 4000, "m");
}

#[test]
fn a_request_is_charged_and_a_limit_stands_in_for_a_missing_one() {
    let both =
        json!({"name": "main", "resources": {"requests": {"cpu": "250m"}, "limits": {"cpu": 2}}});
    assert_charged(pod("p", "").containers(&[both]), "cpu", 250, "m");

    let limited = |name| job(name, "", pod("t", "cpu: 3")).in_queue("q");
    let pods = simulate(&[node("n", "cpu: 64"), queue("q", "cpu: 4"), limited("a"), limited("b")]);
    assert_eq!(pods.running(), ["a-0"]);
    pods.assert_waits("b-0", &["queue \"q\" is limited to 4 cpu: 3 in use", "needs 3"]);
}

#[test]
fn overhead_and_pod_level_resources_are_charged() {
    assert_charged(pod("p", "cpu: 1").spec("overhead: {cpu: 250m}"), "cpu", 1250, "m");
    assert_charged(
        pod("p", "cpu: 1").spec("resources: {requests: {cpu: 3}}, overhead: {cpu: 100m}"),
        "cpu",
        3100,
        "m",
    );
    assert_charged(pod("p", "").spec("resources: {limits: {cpu: 3}}"), "cpu", 3000, "m");
    assert_charged(pod("p", "cpu: 1").spec("resources: {limits: {cpu: 3}}"), "cpu", 1000, "m");
}

#[test]
fn every_kind_of_resource_is_counted() {
    assert_charged(pod("p", "memory: 1.5Gi"), "memory", 1536, "Mi");
    assert_charged(pod("p", "memory: 1G"), "memory", 1_000_000_000, "");
    assert_charged(pod("p", "ephemeral-storage: 10Gi"), "ephemeral-storage", 10, "Gi");
    assert_charged(pod("p", "hugepages-2Mi: 4Mi"), "hugepages-2Mi", 4, "Mi");
    assert_charged(pod("p", "example.com/fpga: 2"), "example.com/fpga", 2, "");
    assert_charged(pod("p", "cpu: 0.0001"), "cpu", 1, "m");
    simulate(&[node("n", "cpu: 1"), pod("p", "example.com/fpga: 1")])
        .assert_waits("p", &["example.com/fpga"]);
}

#[test]
fn pods_are_capped_only_where_the_node_says_so() {
    let three = || pods("p", 3, |name| pod(name, ""));
    assert_eq!(simulate(&[vec![node("n", "cpu: 1")], three()].concat()).running().len(), 3);
    simulate(&[vec![node("n", "pods: 2")], three()].concat()).assert_waits("p-2", &["more pods"]);
}

#[test]
fn allocatable_wins_over_capacity() {
    let with_capacity = |node: Value| node.with(json!({"status": {"capacity": {"cpu": 8}}}));
    assert!(
        simulate(&[with_capacity(node("n", "cpu: 7")), pod("p", "cpu: 8")]).running().is_empty()
    );
    assert_eq!(simulate(&[with_capacity(node("n", "")), pod("p", "cpu: 8")]).running(), ["p"]);
}

/// The nodes that take a copy of the pod, when each node has capacity for one.
fn accepted_nodes(nodes: &[Value], spec: &str) -> Vec<String> {
    let placed = simulate(
        &[nodes.to_vec(), pods("p", nodes.len(), |name| pod(name, "cpu: 1").spec(spec))].concat(),
    );
    let mut names: Vec<String> =
        placed.running().iter().map(|name| placed.node(name).unwrap().to_owned()).collect();
    names.sort();
    names
}

#[test]
fn node_affinity_has_every_operator() {
    let nodes = [
        node("a", "cpu: 1").label("zone", "east").label("gen", "3"),
        node("b", "cpu: 1").label("zone", "west").label("gen", "10"),
        node("c", "cpu: 1").label("gen", "new"),
    ];
    let cases: [(&str, &[&str]); 11] = [
        ("{matchExpressions: [{key: zone, operator: In, values: [east, north]}]}", &["a"]),
        ("{matchExpressions: [{key: zone, operator: NotIn, values: [east]}]}", &["b", "c"]),
        ("{matchExpressions: [{key: zone, operator: Exists}]}", &["a", "b"]),
        ("{matchExpressions: [{key: zone, operator: DoesNotExist}]}", &["c"]),
        ("{matchExpressions: [{key: gen, operator: Gt, values: ['3']}]}", &["b"]),
        ("{matchExpressions: [{key: gen, operator: Lt, values: ['10']}]}", &["a"]),
        ("{matchFields: [{key: metadata.name, operator: In, values: [c]}]}", &["c"]),
        ("{matchFields: [{key: metadata.name, operator: NotIn, values: [c]}]}", &["a", "b"]),
        (
            "{matchExpressions: [{key: zone, operator: Exists}, {key: gen, operator: In, values: [new]}]}",
            &[],
        ),
        (
            "{matchExpressions: [{key: zone, operator: DoesNotExist}]}, {matchFields: [{key: metadata.name, operator: In, values: [a]}]}",
            &["a", "c"],
        ),
        ("{}", &[]),
    ];
    for (terms, expected) in cases {
        let spec = format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
        );
        assert_eq!(accepted_nodes(&nodes, &spec), expected, "{terms}");
    }
    assert_eq!(accepted_nodes(&nodes, "nodeSelector: {zone: west}"), ["b"]);
}

#[test]
fn taints_and_cordons_keep_out_all_but_those_who_tolerate_them() {
    let nodes = [
        node("cordoned", "cpu: 1").spec("unschedulable: true"),
        node("execute", "cpu: 1").spec("taints: [{key: team, value: b, effect: NoExecute}]"),
        node("schedule", "cpu: 1").spec("taints: [{key: team, value: a, effect: NoSchedule}]"),
    ];
    let cases: [(&str, &[&str]); 7] = [
        ("", &[]),
        ("{key: team, value: a}", &["schedule"]),
        ("{key: team, operator: Exists}", &["execute", "schedule"]),
        ("{key: team, operator: Exists, effect: NoExecute}", &["execute"]),
        ("{key: team, value: a, effect: NoExecute}", &[]),
        ("{key: node.kubernetes.io/unschedulable, operator: Exists}", &["cordoned"]),
        ("{operator: Exists}", &["cordoned", "execute", "schedule"]),
    ];
    for (toleration, expected) in cases {
        assert_eq!(
            accepted_nodes(&nodes, &format!("tolerations: [{toleration}]")),
            expected,
            "{toleration}"
        );
    }
    simulate(&[&nodes[..], &[pod("p", "")]].concat())
        .assert_waits("p", &["0/3", "1 cordoned", "taint team=a:NoSchedule"]);
}

#[test]
fn preferences_rank_ahead_of_packing() {
    let half_full = [
        node("tight", "gpu: 1").label("zone", "a"),
        pod("first", "milli: 500").spec("nodeName: tight"),
    ];
    let empty = node("roomy", "gpu: 8").label("zone", "b");
    let place =
        |more: &[Value]| simulate(&[&half_full[..], more].concat()).node("p").unwrap().to_owned();
    let prefers = |terms: &str| {
        pod("p", "milli: 500").spec(&format!("affinity: {{nodeAffinity: {{preferredDuringSchedulingIgnoredDuringExecution: [{terms}]}}}}"))
    };
    let zone = |weight, zone| {
        format!(
            "{{weight: {weight}, preference: {{matchExpressions: [{{key: zone, operator: In, values: [{zone}]}}]}}}}"
        )
    };

    assert_eq!(place(&[empty.clone(), pod("p", "milli: 500")]), "tight");
    assert_eq!(place(&[empty.clone(), prefers(&zone(1, "b"))]), "roomy");
    assert_eq!(
        place(&[empty.clone(), prefers(&format!("{}, {}", zone(10, "a"), zone(20, "b")))]),
        "roomy"
    );
    assert_eq!(place(&[empty.clone(), prefers(&zone(100, "elsewhere"))]), "tight");

    let tainted = half_full[0].clone().spec("taints: [{key: old, effect: PreferNoSchedule}]");
    let only_tainted = [tainted, half_full[1].clone(), pod("p", "milli: 500")];
    assert_eq!(simulate(&only_tainted).node("p"), Some("tight"));
    assert_eq!(simulate(&[&only_tainted[..], &[empty]].concat()).node("p"), Some("roomy"));
}

#[test]
fn a_pod_pinned_to_one_of_many_nodes_goes_there_or_says_why_not() {
    let nodes = pods("n", 200, |name| node(name, "cpu: 1").label("kubernetes.io/hostname", name));
    let pinned = pods("p", 2, |name| {
        pod(name, "cpu: 1").spec("nodeSelector: {kubernetes.io/hostname: n-137}")
    });
    let pods = simulate(&[nodes, pinned].concat());
    assert_eq!(pods.node("p-0"), Some("n-137"));
    pods.assert_waits(
        "p-1",
        &["0/200", "199 not matching its node selector", "1 with insufficient cpu"],
    );
}

#[test]
fn a_hard_constraint_that_is_not_honoured_keeps_the_pod_waiting() {
    let cases = [
        (
            "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]",
            "persistentVolumeClaim",
        ),
        ("resourceClaims: [{name: gpu, resourceClaimName: gpu}]", "ResourceClaim \"gpu\""),
        ("schedulingGates: [{name: example.com/wait}]", "example.com/wait"),
    ];
    for (spec, word) in cases {
        simulate(&[node("n", "cpu: 1"), pod("p", "").spec(spec)]).assert_waits("p", &[word]);
    }
    simulate(&[node("n", "cpu: 1"), pod("p", "").annotate("resources.berth.dev/seats", "{}")])
        .assert_waits("p", &["seats"]);
}

#[test]
fn a_prebound_pod_is_recorded_over_capacity_and_closes_its_node() {
    let prebound = |name, limits| pod(name, limits).spec("nodeName: n").in_queue("q");
    let objects = [
        node("n", "cpu: 4, gpu: 2").spec("taints: [{key: k, effect: PreferNoSchedule}]"),
        queue("q", "gpu: 2"),
        prebound("small", "gpu: 1"),
        prebound("large", "cpu: 6, gpu: 1").lasting("10s"),
        pod("nothing", ""),
        pod("limited", "gpu: 1").in_queue("q"),
    ];
    let early = crate::support::simulate_until("5s", &objects);
    assert_eq!(early.running(), ["large", "small"]);
    assert_ne!(early.devices("small")[0]["id"], early.devices("large")[0]["id"]);
    early.assert_waits("nothing", &["1 already over capacity"]);
    early.assert_waits("limited", &["queue \"q\"", "2 in use"]);
    assert_eq!(simulate(&objects).running(), ["limited", "nothing", "small"]);
}
