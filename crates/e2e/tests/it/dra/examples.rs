//! Ten examples whose answers are kube-scheduler's, but where a comment says otherwise.

use berth_kube::Call;
use berth_kube::resources::POD;
use serde_json::{Value, json};

use crate::support::dra::*;
use crate::support::kube::{Kube, fake_node};
use crate::support::objects::{Edit, yaml};
use crate::support::{assert_mentions, simulate, simulate_until};

const BIG: &str = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0";

enum Answer {
    Gets(&'static [&'static str]),
    Waits(&'static [&'static str]),
}
use Answer::{Gets, Waits};

struct Example {
    node: &'static str,
    slice: Value,
    /// One pod after another. One that waits is deleted.
    asks: Vec<(Value, Answer)>,
}

fn selecting(expression: &str, fields: &str) -> Value {
    asking(&format!("selectors: [{}], {fields}", selector(expression)))
}

fn mixed_slice(node: &str) -> Value {
    slice(node, &[l4("g0"), l4("g1"), h100("g2"), h100("g3")])
}

fn examples() -> Vec<Example> {
    let mixed = |node, asks| Example { node, slice: mixed_slice(node), asks };
    let attribute =
        |test: &str| selecting(&test.replace('@', "device.attributes['gpu.nvidia.com']"), "");
    let alike = |count: u32| {
        asking(&format!("count: {count}"))
            .with(yaml("constraints: [{matchAttribute: gpu.nvidia.com/productName}]"))
    };
    let is_l4 = selector("device.attributes['gpu.nvidia.com'].productName == 'L4'");
    let any_then_l4s = json!({"requests": [request("any", ""), request("l4", &format!("count: 2, selectors: [{is_l4}]"))]});
    let big_or_small = json!({"requests": [{"name": "gpu", "firstAvailable": [
        {"name": "big", "deviceClassName": NVIDIA, "count": 2, "selectors": [selector(BIG)]},
        {"name": "small", "deviceClassName": NVIDIA},
    ]}]});
    let shareable = h100("g2").with(yaml(
        "{allowMultipleAllocations: true,
          capacity: {memory: {requestPolicy: {default: 10Gi, validRange: {min: 10Gi, step: 10Gi}}}}}",
    ));
    let memory = |amount: &str| asking(&format!("capacity: {{requests: {{memory: {amount}}}}}"));
    let partition = |name: &str, size: &str, counters: &str| {
        h100(name).with(yaml(&format!(
            "{{attributes: {{size: {{string: {size}}}}}, consumesCounters: [{{counterSet: card, counters: {{{counters}}}}}]}}"
        )))
    };
    let partitions = [
        partition("whole", "whole", "s0: {value: '1'}, s1: {value: '1'}"),
        partition("half-0", "half", "s0: {value: '1'}"),
        partition("half-1", "half", "s1: {value: '1'}"),
    ];
    vec![
        mixed(
            "selectors",
            vec![
                (selecting(BIG, ""), Gets(&["gpu=g2"])),
                (
                    selecting(BIG, "count: 2"),
                    Waits(&["request gpu of claim gpus", "needs 2, most free 1"]),
                ),
                (
                    attribute("@.cudaComputeCapability.isLessThan(semver('8.10.0'))"),
                    Gets(&["gpu=g0"]),
                ),
            ],
        ),
        mixed(
            "errors",
            vec![
                (
                    attribute("@.nope == 'x'"),
                    Waits(&[".nope == 'x'`", "on device gpu.nvidia.com/errors/g0"]),
                ),
                (attribute("has(@.nope)"), Waits(&["selector `has(", "needs 1, most matching 0"])),
                (attribute("@.?nope.orValue('x') == 'x'"), Gets(&["gpu=g0"])),
            ],
        ),
        mixed(
            "constraints",
            vec![
                (alike(3), Waits(&["matchAttribute gpu.nvidia.com/productName"])),
                (asking(""), Gets(&["gpu=g0"])),
                (alike(2), Gets(&["gpu=g2", "gpu=g3"])),
            ],
        ),
        mixed("backtracking", vec![(any_then_l4s, Gets(&["any=g2", "l4=g0", "l4=g1"]))]),
        mixed(
            "all",
            vec![
                (selecting(BIG, ""), Gets(&["gpu=g2"])),
                (selecting(BIG, "allocationMode: All"), Waits(&["needs 2, most free 1"])),
                (
                    asking("allocationMode: All, adminAccess: true"),
                    Gets(&["gpu=g0", "gpu=g1", "gpu=g2", "gpu=g3"]),
                ),
                (asking("count: 3"), Gets(&["gpu=g0", "gpu=g1", "gpu=g3"])),
            ],
        ),
        mixed(
            "alternatives",
            vec![
                (big_or_small.clone(), Gets(&["gpu/big=g2", "gpu/big=g3"])),
                (big_or_small, Gets(&["gpu/small=g0"])),
            ],
        ),
        Example {
            node: "incomplete",
            slice: slice("incomplete", &[h100("g2")])
                .spec("pool: {generation: 2, resourceSliceCount: 2}"),
            asks: vec![
                (asking("allocationMode: All"), Waits(&["lacks some of its slices"])),
                // kube-scheduler 1.34 gives g2, and later versions wait too.
                (asking(""), Waits(&["lacks some of its slices"])),
            ],
        },
        Example {
            node: "capacity",
            slice: slice("capacity", &[shareable]),
            asks: vec![
                (memory("25Gi"), Gets(&["gpu=g2"])),
                (asking(""), Gets(&["gpu=g2"])),
                (memory("41Gi"), Waits(&["needs 50Gi of memory", "most free 40Gi"])),
                (memory("40Gi"), Gets(&["gpu=g2"])),
            ],
        },
        Example {
            node: "partitions",
            slice: slice("partitions", &partitions).spec(
                "sharedCounters: [{name: card, counters: {s0: {value: '1'}, s1: {value: '1'}}}]",
            ),
            asks: vec![
                (attribute("@.size == 'half'"), Gets(&["gpu=half-0"])),
                (attribute("@.size == 'whole'"), Waits(&["needs 1, most free 0"])),
                (asking(""), Gets(&["gpu=half-1"])),
            ],
        },
    ]
}

impl Example {
    /// The incomplete pool also has a whole slice of an earlier generation.
    fn cluster(&self) -> Vec<Value> {
        let mut objects = vec![fake_node(self.node, "cpu: 8"), self.slice.clone()];
        if self.slice["spec"]["pool"]["generation"] == 2 {
            objects.push(mixed_slice(self.node).with(json!({"metadata": {"name": "outdated"}})));
        }
        objects
    }

    /// The name of an ask's pod, and its template and the pod.
    fn ask(&self, position: usize) -> (String, [Value; 2]) {
        let name = format!("{}-{position}", self.node);
        let pod = only_on(pod_from_template(&name, &name), self.node);
        (name.clone(), [template(&name, self.asks[position].0.clone()), pod])
    }
}

/// The example of a shared claim: its cluster and first two pods, and its third pod.
fn sharing() -> (Vec<Value>, Value) {
    let pod = |name, node| only_on(pod_with_claim(name, "shared"), node);
    let mut objects =
        vec![fake_node("sharing", "cpu: 8"), mixed_slice("sharing"), claim("shared", asking(""))];
    objects.extend(node_with_gpus("elsewhere", 1));
    objects.extend([pod("first", "sharing"), pod("second", "sharing")]);
    (objects, pod("third", "elsewhere"))
}

#[test]
fn the_examples_hold_in_a_simulation() {
    for example in examples() {
        let mut objects = [vec![gpu_class()], example.cluster()].concat();
        for (position, (_, answer)) in example.asks.iter().enumerate() {
            let (name, [template, pod]) = example.ask(position);
            objects.extend([template, pod.at(&format!("{position}s"))]);
            let pods = simulate(&objects);
            match answer {
                Gets(devices) => assert_eq!(pods.claimed(&name), *devices, "{:#}", pods.get(&name)),
                Waits(words) => {
                    pods.assert_waits(&name, words);
                    objects.pop();
                }
            }
        }
    }

    let (mut objects, third) = sharing();
    let second = objects.pop().unwrap().lasting("20s");
    let first = objects.pop().unwrap().lasting("10s");
    objects.extend([gpu_class(), first, second, third.at("1s")]);
    let pods = simulate_until("5s", &objects);
    assert_eq!([pods.claimed("first"), pods.claimed("second")], [["gpu=g0"], ["gpu=g0"]]);
    simulate_until("15s", &objects).assert_waits("third", &["its shared claim"]);
    assert_eq!(simulate(&objects).node("third"), Some("elsewhere"));
}

#[test]
fn the_examples_hold_on_kubernetes_with_the_operators_rights() {
    let Some(kube) = Kube::start(&format!("--controllers {GATES}")) else { return };
    kube.allow_admin_access();
    let examples = examples();
    kube.create_quickly(&Vec::from_iter(examples.iter().flat_map(Example::cluster)));
    kube.create(&[gpu_class()]);
    let cluster = kube.berth(&[("BERTH_KUBECONFIG", &kube.bridge_kubeconfig(json!({})))]);
    let remove = |name: &str| {
        kube.send(Call::delete(POD.path("default", name), json!({"gracePeriodSeconds": 0})))
            .unwrap()
    };

    for position in 0..4 {
        let round: Vec<_> = examples.iter().filter(|it| position < it.asks.len()).collect();
        round.iter().for_each(|example| kube.create_quickly(&example.ask(position).1));
        for example in round {
            let (name, _) = example.ask(position);
            match example.asks[position].1 {
                Gets(devices) => {
                    kube.until_pods(&format!("{name} is bound"), |pods| pods.node(&name).is_some());
                    assert_eq!(kube.claimed(&name), devices, "{name}");
                }
                Waits(words) => {
                    kube.until_waits(&name, words);
                    remove(&name);
                }
            }
        }
    }
    let claims = kube.claims();
    let shares = ["capacity-0", "capacity-1", "capacity-3"].map(|pod| {
        &results_of(claims.iter().find(|claim| is_reserved_for(claim, pod)).unwrap())[0]
    });
    assert_eq!(shares.map(|share| &share["consumedCapacity"]["memory"]), ["30Gi", "10Gi", "40Gi"]);
    assert_ne!(shares[0]["shareID"], shares[1]["shareID"]);

    let (objects, third) = sharing();
    kube.create_quickly(&objects);
    kube.until_pods("both are bound", |pods| pods.node("first").and(pods.node("second")).is_some());
    assert_eq!([kube.claimed("first"), kube.claimed("second")], [["gpu=g0"], ["gpu=g0"]]);
    kube.create_quickly(&[third]);
    kube.until_waits("third", &["its shared claim"]);
    remove("third");
    remove("first");
    kube.until("the first has let go", || kube.claimed("first").is_empty());
    assert_eq!(kube.claimed("second"), ["gpu=g0"]);
    assert_mentions(&kube.get("resourceclaim shared").to_string(), &["delete-protection"]);
    kube.set_phase("second", "Succeeded");
    kube.until("the claim is free", || {
        let claim = kube.get("resourceclaim shared");
        claim["status"] == json!({}) && claim["metadata"]["finalizers"].is_null()
    });
    cluster.assert_audit_is_clean();
}
