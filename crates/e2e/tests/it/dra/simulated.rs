//! What Berth adds to the allocation of claims: quotas, gangs and packing.

use serde_json::{Value, json};

use crate::support::dra::*;
use crate::support::kube::{berth_pod, fake_node};
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, berth, run, simulate, simulate_until, try_simulate};

/// `nodes` nodes of `gpus` GPUs, the class, and the templates `x1` to `x8` for that many.
pub fn cluster(nodes: usize, gpus: usize) -> Vec<Value> {
    let nodes = (0..nodes).flat_map(|at| node_with_gpus(&format!("n{at}"), gpus));
    let templates =
        (1..=8).map(|count| template(&format!("x{count}"), asking(&format!("count: {count}"))));
    nodes.chain(templates).chain([gpu_class()]).collect()
}

pub fn on(cluster: Vec<Value>, objects: &[Value]) -> Pods {
    simulate_until("6h", &[&cluster, objects].concat())
}

pub fn having(attribute: &str, value: &str) -> Value {
    let expression =
        format!("device.attributes['gpu.nvidia.com'].?{attribute}.orValue('') == '{value}'");
    asking(&format!("selectors: [{}]", selector(&expression)))
}

#[test]
fn small_claims_are_packed_so_that_a_whole_node_stays_free() {
    let small = pods("small", 8, |name| pod_from_template(name, "x1"));
    let found =
        on(cluster(2, 8), &[small, vec![pod_from_template("large", "x8").at("1s")]].concat());
    assert_eq!(found.running().len(), 9);
}

#[test]
fn a_gpu_counts_for_its_own_model_and_an_alternative_past_a_limit_is_skipped() {
    let alternative = |name: &str, product| {
        having("productName", product)["requests"][0]["exactly"].clone().with(json!({"name": name}))
    };
    let either = json!({"requests": [{"name": "gpu", "firstAvailable": [alternative("fast", "H100"), alternative("slow", "L4")]}]});
    let mixed = vec![
        fake_node("n", "cpu: 8"),
        slice("n", &[h100("g0"), h100("g1"), l4("g2"), l4("g3")]),
        gpu_class(),
        template("either", either),
        queue("team", "gpu.berth.dev/H100: 1, gpu: 2"),
    ];
    let found = on(mixed, &pods("p", 3, |name| pod_from_template(name, "either").in_queue("team")));
    assert_eq!([found.claimed("p-0"), found.claimed("p-1")], [["gpu/fast=g0"], ["gpu/slow=g2"]]);
    found.assert_waits("p-2", &["team", "nvidia.com/gpu"]);
}

#[test]
fn a_shared_claim_is_charged_once_and_for_as_long_as_any_pod_has_it() {
    let found = on(
        cluster(1, 4),
        &[
            queue("first", "gpu: 1"),
            queue("second", "gpu: 1"),
            claim("shared", asking("")),
            pod_with_claim("a", "shared").in_queue("first").lasting("10s"),
            pod_with_claim("b", "shared").in_queue("first").at("1s").lasting("5s"),
            pod_with_claim("c", "shared").in_queue("second").at("2s").lasting("28s"),
            pod_from_template("after-a", "x1").in_queue("first").at("3s"),
            pod_from_template("after-c", "x1").in_queue("second").at("20s"),
        ],
    );
    let starts = ["b", "c", "after-a", "after-c"].map(|pod| found.placed_at(pod).unwrap());
    assert_eq!(starts, ["1", "2", "10", "30"]);
}

/// A node whose `cards` can each be whole, two halves or four quarters; and a template for each size.
pub fn partitioned_node(cards: &[&str]) -> Vec<Value> {
    let mut devices = Vec::new();
    let mut sets = Vec::new();
    for &card in cards {
        let counters = |slices: std::ops::Range<u32>| {
            Value::from_iter(slices.map(|at| (format!("slice-{at}"), json!({"value": "1"}))))
        };
        let draws = |slices| json!({"consumesCounters": [{"counterSet": card, "counters": counters(slices)}]});
        sets.push(json!({"name": card, "counters": counters(0..4)}));
        devices.push(h100(card).with(draws(0..4)));
        // Listed so that a first fit would spoil both halves.
        for (profile, start, size) in
            [("1g", 0, 1), ("1g", 2, 1), ("1g", 1, 1), ("1g", 3, 1), ("2g", 0, 2), ("2g", 2, 2)]
        {
            let attributes = json!({"type": {"string": "mig"}, "profile": {"string": profile}});
            let partition =
                json!({"name": format!("{card}-{profile}-{start}"), "attributes": attributes});
            devices.push(partition.with(draws(start..start + size)));
        }
    }
    vec![
        fake_node("n", "cpu: 8"),
        slice("n", &devices).with(json!({"spec": {"sharedCounters": sets}})),
        gpu_class(),
        template("1g", having("profile", "1g")),
        template("2g", having("profile", "2g")),
        template("whole", having("type", "gpu")),
    ]
}

#[test]
fn partitions_are_chosen_so_that_large_ones_stay_possible() {
    let mut objects = pods("small", 3, |name| pod_from_template(name, "1g").in_queue("team"));
    objects.extend([
        queue("team", "nvidia.com/mig-1g: 2"),
        pod_from_template("half", "2g").at("1s"),
        pod_from_template("whole", "whole").at("2s"),
    ]);
    let found = on(partitioned_node(&["a", "b"]), &objects);
    let given = ["small-0", "small-1", "half", "whole"].map(|pod| found.claimed(pod).join(","));
    assert_eq!(given, ["gpu=a-1g-0", "gpu=a-1g-1", "gpu=a-2g-2", "gpu=b"]);
    found.assert_waits("small-2", &["nvidia.com/mig-1g"]);
}

#[test]
fn a_gang_in_a_compute_domain_stays_in_one_nvlink_domain() {
    const CHANNELS: &str = "compute-domain-default-channel.nvidia.com";
    let mut objects = vec![
        class(CHANNELS, "device.driver == 'compute-domain.nvidia.com'"),
        template("channel", asking(&format!("deviceClassName: {CHANNELS}"))),
    ];
    for (name, clique) in [("a", "one"), ("b", "two"), ("c", "three"), ("d", "two")] {
        objects.push(fake_node(name, "cpu: 8").label("nvidia.com/gpu.clique", clique));
        objects.push(
            slice(name, &[json!({"name": "channel-0"})]).spec("driver: compute-domain.nvidia.com"),
        );
    }
    for name in ["first", "second"] {
        objects.extend(gang(name, 2, "", |pod| pod_from_template(pod, "channel")));
    }
    let found = simulate(&objects);
    assert_eq!([found.node("first-0"), found.node("first-1")], [Some("b"), Some("d")]);
    found.assert_waits("second-0", &["nvidia.com/gpu.clique"]);

    // A launcher needs no channel, and a preferred topology does not lift the rule.
    objects.retain(|it| it["kind"] != "Pod" && it["kind"] != "QueueBinding");
    objects.push(fake_node("plain", "cpu: 64"));
    objects.extend(gang("job", 3, "topology: {preferred: [kubernetes.io/hostname]}", |name| {
        match name {
            "job-0" => berth_pod(name, "cpu: 32"),
            _ => pod_from_template(name, "channel"),
        }
    }));
    let found = simulate(&objects);
    let mut nodes = ["job-0", "job-1", "job-2"].map(|pod| found.node(pod));
    nodes[1..].sort();
    assert_eq!(nodes, [Some("plain"), Some("b"), Some("d")]);
}

#[test]
fn a_gang_that_shares_a_claim_goes_to_a_node_that_holds_it_whole() {
    let mut objects = vec![
        fake_node("small", "cpu: 100"),
        slice("small", &[h100("g0")]),
        claim("shared", asking("")),
    ];
    objects.extend([fake_node("large", "cpu: 200"), slice("large", &[h100("g0"), h100("g1")])]);
    let member =
        |name: &str| pod_with_claim(name, "shared").containers(&[container("main", "cpu: 60")]);
    objects.extend(gang("team", 3, "", member));
    let found = on(cluster(0, 0), &objects);
    assert!((0..3).all(|at| found.node(&format!("team-{at}")) == Some("large")), "{found:#?}");
}

#[test]
fn a_plugins_gpus_are_not_given_out_again_and_a_class_serves_the_other_nodes() {
    let objects = [
        fake_node("both", "gpu: 1"),
        slice("both", &[h100("g0")]),
        gpu_class().spec("extendedResourceName: nvidia.com/gpu"),
        template("x1", asking("")),
        only_on(pod_from_template("claiming", "x1"), "both"),
    ];
    let plain = pods("plain", 3, |name| berth_pod(name, "gpu: 1"));
    let found = simulate(&[&objects[..], &node_with_gpus("dra", 1), &plain].concat());
    found.assert_waits("claiming", &["a device plugin gives out too"]);
    assert_eq!(found.running(), ["plain-0", "plain-1"]);

    let unserved = on(cluster(1, 1), &[berth_pod("plain", "gpu: 1")]);
    unserved.assert_waits("plain", &["only a ResourceClaim can get"]);
}

#[test]
fn an_init_container_uses_the_devices_of_a_main_one() {
    let class = gpu_class().spec("extendedResourceName: nvidia.com/gpu");
    let objects = [class, berth_pod("p", "gpu: 2").inits(&[container("warm-up", "gpu: 1")])];
    let found = simulate(&[&node_with_gpus("n", 2), &objects[..]].concat());
    assert_eq!(found.devices("p").len(), 2);
}

#[test]
fn a_class_does_not_keep_the_search_from_a_gang_on_a_plugins_nodes() {
    // Largest first, both 3s would take one node, and leave no room for the last 2.
    let mut objects = vec![fake_node("a", "gpu: 7"), fake_node("b", "gpu: 7")];
    objects.extend([fake_node("dra", "cpu: 0"), slice("dra", &[h100("g0")])]);
    objects.push(gpu_class().spec("extendedResourceName: nvidia.com/gpu"));
    objects.extend(gang("team", 6, "", |name| match name {
        "team-0" | "team-1" => berth_pod(name, "cpu: 0, gpu: 3"),
        _ => berth_pod(name, "cpu: 0, gpu: 2"),
    }));
    assert_eq!(simulate(&objects).running().len(), 6);
}

#[test]
fn claims_that_pods_name_count_in_the_order_between_queues() {
    let mut objects = vec![queue("a", ""), queue("b", "")];
    for team in ["a", "b"] {
        objects.extend(pods(team, 8, |name| claim(name, asking(""))));
        let pod = |name: &str| pod_with_claim(name, name).in_queue(team).never_preempting();
        objects.extend(pods(team, 8, pod));
    }
    let found = on(cluster(1, 8), &objects);
    assert_eq!([found.running_of("a"), found.running_of("b")], [4, 4]);
}

#[test]
fn what_cannot_be_honoured_keeps_the_pod_waiting_and_is_named() {
    let remote = json!({"spec": {"nodeName": null, "allNodes": true}});
    let conditional = h100("g0")
        .with(json!({"bindingConditions": ["attached"], "bindingFailureConditions": ["failed"]}));
    for (slice, asked, words) in [
        (slice("n", &[h100("g0")]).with(remote), asking(""), "no one node"),
        (slice("n", &[conditional]), asking(""), "bindingConditions"),
        (slice("n", &[h100("g0"), h100("g0")]), asking(""), "repeats a device"),
        (
            slice("n", &[h100("g0")]),
            asking("deviceClassName: absent"),
            "DeviceClass \"absent\" was not found",
        ),
    ] {
        let objects = [
            fake_node("n", "cpu: 1"),
            slice,
            gpu_class(),
            template("t", asked),
            pod_from_template("p", "t"),
        ];
        simulate(&objects).assert_waits("p", &[words]);
    }
}

#[test]
fn a_search_that_cannot_end_soon_says_that_it_gave_up() {
    // Each of 31 devices would need a group of its own, and there are 30 groups.
    let device =
        |at: u32| json!({"name": format!("d{at}"), "attributes": {"group": {"int": at % 30}}});
    let asked =
        asking("count: 31").with(yaml("constraints: [{distinctAttribute: gpu.nvidia.com/group}]"));
    let objects = [
        fake_node("n", "cpu: 1"),
        slice("n", &Vec::from_iter((0..120).map(device))),
        gpu_class(),
        template("t", asked),
        pod_from_template("p", "t"),
    ];
    simulate(&objects).assert_waits("p", &["gave up"]);
}

#[test]
fn devices_that_differ_only_in_a_unique_attribute_are_not_tried_in_every_order() {
    let device =
        |at: u32| h100(&format!("g{at}")).with(json!({"attributes": {"index": {"int": at}}}));
    let mut requests = Vec::from_iter((0..7).map(|at| request(&format!("r{at}"), "")));
    requests.push(request("pair", "count: 2"));
    let constraints = yaml("[{distinctAttribute: gpu.nvidia.com/index}]");
    let objects = [
        fake_node("n", "cpu: 1"),
        slice("n", &Vec::from_iter((0..8).map(device))),
        gpu_class(),
        template("t", json!({"requests": requests, "constraints": constraints})),
        pod_from_template("p", "t"),
    ];
    simulate(&objects).assert_waits("p", &["without free devices for all of claim gpus"]);
}

#[test]
fn a_pods_selectors_are_limited_in_what_they_cost_together() {
    let with_selectors = |count: usize| {
        let selectors = (0..count)
            .map(|at| selector(&format!("device.attributes['gpu.nvidia.com'].type != 'x{at}'")));
        let selectors: Vec<Value> = selectors.collect();
        let requests = selectors.chunks(32).enumerate().map(|(at, selectors)| {
            request(&format!("r{at}"), &format!("selectors: {}", json!(selectors)))
        });
        let asked = json!({"requests": Vec::from_iter(requests)});
        on(cluster(1, 8), &[template("t", asked), pod_from_template("p", "t")])
    };
    assert_eq!(with_selectors(64).running(), ["p"]);
    with_selectors(128).assert_waits("p", &["selectors", "10000 operations"]);
}

#[test]
fn a_class_serves_its_extended_resource_with_devices_of_different_kinds() {
    let is_mig = "device.attributes['gpu.nvidia.com'].type == 'mig'";
    let pod = berth_pod("p", "deviceclass.resource.kubernetes.io/mig: 2");
    let found = on(partitioned_node(&["a"]), &[class("mig", is_mig), pod]);
    assert_eq!(found.claimed("p").len(), 2);
}

#[test]
fn a_claim_keeps_its_device_while_its_pod_is_bound_to_another_node() {
    let status = status_of_another("n0", &[json!({"device": "g0"})]);
    let objects = [
        fake_node("other", "cpu: 8"),
        claim("taken", asking("")).with(json!({"status": status})),
        pod_with_claim("astray", "taken").on("other"),
        pod_from_template("p", "x1"),
    ];
    assert_eq!(on(cluster(1, 2), &objects).claimed("p"), ["gpu=g1"]);
}

#[test]
fn a_bad_object_is_refused_with_its_name_its_field_and_the_cause() {
    let unnamed = json!({"requests": [{"name": "gpu"}]});
    for (object, words) in [
        (
            class("c", "device.driver =="),
            ["DeviceClass \"c\"", "spec.selectors[0].cel.expression", "Syntax"],
        ),
        (
            template("t", asking("count: -1")),
            ["ResourceClaimTemplate \"t\"", "spec.spec.devices.requests[0]", "count"],
        ),
        (
            claim("r", asking("allocationMode: Some")),
            ["ResourceClaim \"r\"", "allocationMode", "Some"],
        ),
        (claim("r", unnamed), ["ResourceClaim \"r\"", "requests[0]", "exactly"]),
        (
            slice("n", &[l4("g0").with(yaml("capacity: {memory: {value: much}}"))]),
            ["ResourceSlice \"n\"", "devices[0]", "much"],
        ),
    ] {
        try_simulate(lines(&[object]), &[]).refused(&words);
    }
}

#[test]
fn the_example_gives_the_large_gpu_to_one_pod_and_says_why_the_other_waits() {
    let example = include_str!("../../../../../examples/claims.yaml");
    let output = run(berth().args(["simulate", "-f", "-"]), example).ok();
    assert_eq!(output.stderr, "");
    assert_mentions(&output.stdout, &["1 running, 1 waiting", "NVIDIA-H100", "InsufficientGpu"]);
}
