//! A guarantee holds for each resource and each model by itself, in every scheduler's spelling.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, berth, run, simulate, simulate_until, try_simulate};

const KUEUE: &str = "kueue.x-k8s.io/v1beta2";
const PRODUCT: &str = "nvidia.com/gpu.product";

/// A pod that arrives so late that only a guarantee evicts the borrowers.
fn claimant(limits: &str) -> Value {
    pod("claimant", limits).in_queue("own").at("5h")
}

fn borrowers(count: usize, limits: &str) -> Vec<Value> {
    pods("lent", count, |name| pod(name, limits).in_queue("other"))
}

fn of_model(pod: Value, model: &str) -> Value {
    pod.spec(&format!("nodeSelector: {{{PRODUCT}: {model}}}"))
}

#[track_caller]
fn assert_served(pods: &Pods, evictions: usize) {
    let found = (pods.placed_at("claimant"), pods.evicted().len());
    assert_eq!(found, (Some("18000"), evictions), "{:#}", pods.get("claimant"));
}

fn simulate_imported(foreign: &[Value], objects: &[Value]) -> Pods {
    let queues = run(berth().args(["import", "-f", "-"]), lines(foreign)).ok().stdout;
    let objects = objects.iter().map(|object| format!("---\n{object}\n"));
    Pods(try_simulate(queues + &objects.collect::<String>(), &["--until", "6h"]).items())
}

/// A Kueue ClusterQueue with a quota of GPUs in each flavor.
fn cluster_queue(name: &str, quotas: &[(&str, u32)]) -> Value {
    let flavor = |(flavor, quota): &(&str, u32)| json!({"name": flavor, "resources": [{"name": "nvidia.com/gpu", "nominalQuota": quota}]});
    let group = json!({"coveredResources": ["nvidia.com/gpu"], "flavors": Vec::from_iter(quotas.iter().map(flavor))});
    object(KUEUE, "ClusterQueue", name)
        .with(json!({"spec": {"cohortName": "lab", "resourceGroups": [group]}}))
        .spec("namespaceSelector: {}, preemption: {reclaimWithinCohort: Any}")
}

/// Kueue's flavors `fast` and `slow`, and then `queues`.
fn with_flavors(queues: [Value; 2]) -> Vec<Value> {
    let flavor = |name| {
        object(KUEUE, "ResourceFlavor", name).spec(&format!("nodeLabels: {{{PRODUCT}: {name}}}"))
    };
    [["fast", "slow"].map(flavor), queues].concat()
}

fn two_models() -> Vec<Value> {
    vec![node("f", "gpu: 4").label(PRODUCT, "fast"), node("s", "gpu: 8").label(PRODUCT, "slow")]
}

#[test]
fn borrowing_an_idle_resource_does_not_forfeit_the_guarantee_of_a_scarce_one() {
    let resources = ["gpu", "cpu", "memory", "example.com/nic"];
    for scarce in resources {
        for idle in resources.into_iter().filter(|idle| *idle != scarce) {
            let both =
                |of_scarce: u32, of_idle: u32| format!("{scarce}: {of_scarce}, {idle}: {of_idle}");
            let setup = vec![
                node("n", &both(8, 64)),
                guaranteed_queue("own", &both(4, 16), ""),
                guaranteed_queue("other", &both(4, 16), ""),
            ];
            let objects = [setup, borrowers(8, &both(1, 1)), vec![claimant(&both(4, 17))]];
            assert_served(&simulate_until("6h", &objects.concat()), 4);
        }
    }
}

#[test]
fn a_queue_within_its_guarantee_of_the_scarce_resource_keeps_it() {
    let setup = vec![
        node("n", "gpu: 4, cpu: 64"),
        guaranteed_queue("own", "gpu: 4", ""),
        guaranteed_queue("other", "gpu: 4, cpu: 1", ""),
    ];
    let objects = [setup, borrowers(4, "gpu: 1, cpu: 8"), vec![claimant("gpu: 1, cpu: 1")]];
    assert!(simulate_until("6h", &objects.concat()).evicted().is_empty());
}

#[test]
fn a_guarantee_of_cores_covers_no_gpu() {
    let setup = vec![
        node("n", "gpu: 4, cpu: 64"),
        guaranteed_queue("own", "cpu: 32", ""),
        queue("other", ""),
    ];
    let objects = [setup, borrowers(4, "gpu: 1, cpu: 1"), vec![claimant("gpu: 4, cpu: 1")]];
    assert!(simulate_until("6h", &objects.concat()).evicted().is_empty());
}

#[test]
fn borrowing_one_model_does_not_forfeit_the_guarantee_of_another() {
    let queues = with_flavors([
        cluster_queue("own", &[("fast", 2), ("slow", 1)]),
        cluster_queue("other", &[("fast", 2), ("slow", 7)]),
    ]);
    let slow = one_gpu_pods("own", 8, "0s").into_iter().map(|pod| of_model(pod, "slow"));
    let fast = borrowers(4, "gpu: 1")
        .into_iter()
        .chain([claimant("gpu: 2")])
        .map(|pod| of_model(pod, "fast"));
    let objects = [two_models(), slow.chain(fast).collect()].concat();
    assert_served(&simulate_imported(&queues, &objects), 2);
}

#[test]
fn a_model_with_a_quota_of_zero_is_only_borrowed_and_one_with_none_is_not_used() {
    for (quotas, lent) in [(&[("fast", 0), ("slow", 4)][..], 4), (&[("slow", 4)], 0)] {
        let queues = with_flavors([
            cluster_queue("own", &[("fast", 4), ("slow", 0)]),
            cluster_queue("other", quotas),
        ]);
        let work = borrowers(4, "gpu: 1").into_iter().chain([claimant("gpu: 4")]);
        let objects = [two_models(), work.map(|pod| of_model(pod, "fast")).collect()].concat();
        assert_served(&simulate_imported(&queues, &objects), lent);
    }
}

#[test]
fn a_quota_of_zero_holds_in_kais_and_volcanos_spelling() {
    let kai = |name, gpus: u32, millicores: u32| {
        object("scheduling.run.ai/v2", "Queue", name).spec(&format!("resources: {{gpu: {{quota: {gpus}, limit: -1}}, cpu: {{quota: {millicores}, limit: -1}}}}"))
    };
    let volcano = |name, gpus: u32, millicores: u32| {
        object("scheduling.volcano.sh/v1beta1", "Queue", name)
            .spec(&format!("deserved: {{nvidia.com/gpu: {gpus}, cpu: {millicores}m}}"))
    };
    let objects =
        [vec![node("n", "gpu: 4, cpu: 8"), claimant("cpu: 8")], borrowers(4, "gpu: 1, cpu: 2")]
            .concat();
    for queues in [
        [kai("own", 0, 8000), kai("other", 4, 0)],
        [volcano("own", 0, 8000), volcano("other", 4, 0)],
    ] {
        assert_served(&simulate_imported(&queues, &objects), 4);
    }
}

#[test]
fn unusable_capacity_does_not_let_a_non_preemptible_pod_take_what_is_guaranteed() {
    let unusable = [
        "unschedulable: true",
        "taints: [{key: node.kubernetes.io/not-ready, effect: NoSchedule}]",
        "taints: [{key: example.com/repair, effect: NoSchedule}]",
    ];
    for spec in unusable {
        let objects = [
            node("up", "gpu: 8"),
            node("down", "gpu: 8").spec(spec),
            guaranteed_queue("own", "gpu: 8", ""),
            queue("other", ""),
            pod("fixed", "gpu: 8").in_queue("other").non_preemptible(),
            claimant("gpu: 8"),
        ];
        assert_served(&simulate(&objects), 0);
    }
}

#[test]
fn unusable_capacity_does_not_count_as_what_a_queue_keeps_back() {
    let setup = vec![
        node("up", "gpu: 8"),
        node("down", "gpu: 8").spec("unschedulable: true"),
        guaranteed_queue("own", "gpu: 8", "lendingLimit: {nvidia.com/gpu: 2}"),
        queue("other", ""),
    ];
    assert_eq!(simulate(&[setup, borrowers(8, "gpu: 1")].concat()).running_of("lent"), 2);
}

#[test]
fn what_a_child_keeps_back_does_not_shelter_its_siblings_too() {
    let setup = vec![
        node("n", "gpu: 8"),
        guaranteed_queue("own", "gpu: 4", ""),
        queue("lab", ""),
        guaranteed_queue("keeper", "gpu: 4", "parent: lab, lendingLimit: {nvidia.com/gpu: 0}"),
        queue("other", "").spec("parent: lab"),
    ];
    let objects = [setup, borrowers(4, "gpu: 1"), vec![claimant("gpu: 4")]];
    assert_served(&simulate_until("6h", &objects.concat()), 4);
}

#[test]
fn what_a_child_keeps_back_does_not_put_its_siblings_first_in_line() {
    let objects = [
        node("n", "gpu: 16"),
        guaranteed_queue("own", "gpu: 8", ""),
        guaranteed_queue("lab", "gpu: 8", ""),
        guaranteed_queue("keeper", "gpu: 4", "parent: lab, lendingLimit: {nvidia.com/gpu: 0}"),
        queue("other", "").spec("parent: lab"),
        pod("lent", "gpu: 4").in_queue("other"),
        pod("long", "gpu: 6").in_queue("own"),
        pod("short", "gpu: 2").in_queue("own").lasting("2m"),
        pod("borrower", "gpu: 2").in_queue("other").never_preempting().at("30s"),
        pod("claimant", "gpu: 2").in_queue("own").never_preempting().at("1m"),
    ];
    assert_eq!(simulate_until("1h", &objects).running(), ["claimant", "lent", "long"]);
}

#[test]
fn all_of_a_cards_compute_means_the_card_alone() {
    let alone = [
        "gpu: 1, nvidia.com/gpucores: 100, nvidia.com/gpumem: 2000",
        "volcano.sh/vgpu-number: 1, volcano.sh/vgpu-cores: 100, volcano.sh/vgpu-memory: 2000",
        "tencent.com/vcuda-core: 100, tencent.com/vcuda-memory: 8",
        "milli: 1000, mib: 2000",
    ];
    for limits in alone {
        for (early, late) in [(limits, "mib: 2000"), ("mib: 2000", limits)] {
            let objects = [
                node("n", "gpu: 1").card_mib(16_000),
                pod("early", early),
                pod("late", late).at("10s"),
            ];
            assert_eq!(simulate(&objects).running(), ["early"], "{early}, then {late}");
        }
    }
}

#[test]
fn a_required_level_of_an_imported_topology_is_a_path() {
    let levels =
        "levels: [{nodeLabel: block}, {nodeLabel: rack}, {nodeLabel: kubernetes.io/hostname}]";
    let kueue = vec![
        object(KUEUE, "Topology", "hall").spec(levels),
        object(KUEUE, "ResourceFlavor", "any").spec("topologyName: hall"),
        cluster_queue("team", &[("any", 32)]),
    ];
    let kai = vec![
        object("kai.scheduler/v1alpha1", "Topology", "hall").spec(levels),
        object("scheduling.run.ai/v2", "Queue", "team"),
    ];
    let places = [("b1", "r1"), ("b2", "r1"), ("b2", "r2"), ("b2", "r2")].into_iter().enumerate();
    let nodes = places.map(|(at, (block, rack))| {
        node(&format!("n{at}"), "gpu: 8").label("block", block).label("rack", rack)
    });
    let template = pod("", "gpu: 8").annotate("kueue.x-k8s.io/podset-required-topology", "rack");
    let train = job("train", "parallelism: 2", template).label("kueue.x-k8s.io/queue-name", "team");
    let objects = Vec::from_iter(nodes.chain([train]));
    for foreign in [kueue, kai] {
        let pods = simulate_imported(&foreign, &objects);
        let mut used = ["train-0", "train-1"].map(|name| pods.node(name));
        used.sort_unstable();
        assert_eq!(used, [Some("n2"), Some("n3")]);
    }
}
