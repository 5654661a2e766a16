//! Other schedulers' manifests, unedited.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, simulate, try_simulate};

fn gpu_node() -> Value {
    node("n", "cpu: 8, gpu: 4").card_mib(16_000).label("nvidia.com/gpu.product", "NVIDIA-A100-SXM4")
}

#[test]
fn each_way_to_ask_for_a_share_allocates_it_and_warns_where_berth_gives_less() {
    let cases = [
        (
            pod("p", "gpu: 1, nvidia.com/gpumem: 3000, nvidia.com/gpucores: 30"),
            (1, 300, 3000),
            true,
        ),
        (pod("p", "gpu: 2, nvidia.com/gpumem-percentage: 25"), (2, 250, 4000), true),
        (pod("p", "volcano.sh/vgpu-number: 1, volcano.sh/vgpu-memory: 2000"), (1, 0, 2000), true),
        (
            pod("p", "tencent.com/vcuda-core: 50, tencent.com/vcuda-memory: 16"),
            (1, 500, 4096),
            true,
        ),
        (
            pod("p", "tencent.com/vcuda-core: 200, tencent.com/vcuda-memory: 1"),
            (2, 1000, 16_000),
            false,
        ),
        (
            pod("p", "").annotate("gpu-fraction", "0.25").annotate("gpu-fraction-num-devices", "2"),
            (2, 250, 4000),
            false,
        ),
        (pod("p", "").annotate("gpu-memory", "1000"), (1, 0, 1000), false),
    ];
    for (pod, (count, milli, mib), is_warned) in cases {
        let output = try_simulate(lines(&[gpu_node(), pod.clone()]), &[]);
        assert_eq!(output.stderr.contains("does not cap"), is_warned, "{pod}: {}", output.stderr);
        let devices = Pods(output.items()).devices("p");
        assert_eq!(
            (devices.len(), &devices[0]["milli"], &devices[0]["memoryMiB"]),
            (count, &json!(milli), &json!(mib)),
            "{pod}"
        );
    }
    try_simulate(lines(&[pod("p", "tencent.com/vcuda-core: 150")]), &[])
        .refused(&["vcuda-core", "multiple of 100"]);
    try_simulate(lines(&[pod("p", "").annotate("gpu-fraction", "half")]), &[])
        .refused(&["gpu-fraction", "between 0 and 1"]);
}

#[test]
fn each_way_to_name_a_gang_makes_it_wait_whole() {
    let group = |api: &str| vec![object(api, "PodGroup", "g").spec("minMember: 3")];
    type Join = fn(Value) -> Value;
    let cases: [(Vec<Value>, Join); 6] = [
        (group("scheduling.volcano.sh/v1beta1"), |pod| {
            pod.annotate("scheduling.k8s.io/group-name", "g")
        }),
        (group("scheduling.run.ai/v2alpha2"), |pod| pod.annotate("pod-group-name", "g")),
        (group("scheduling.x-k8s.io/v1alpha1"), |pod| {
            pod.label("scheduling.x-k8s.io/pod-group", "g")
        }),
        (vec![binding("g", "minMember: 3")], |pod| pod.label("moirai.io/queue-binding", "g")),
        (Vec::new(), |pod| {
            pod.label("kueue.x-k8s.io/pod-group-name", "g")
                .annotate("kueue.x-k8s.io/pod-group-total-count", "3")
        }),
        (Vec::new(), |pod| {
            pod.label("pod-group.scheduling.sigs.k8s.io/name", "g")
                .label("pod-group.scheduling.sigs.k8s.io/min-available", "3")
        }),
    ];
    for (objects, join) in cases {
        let running = |limits: &str| {
            simulate(
                &[vec![gpu_node()], objects.clone(), pods("p", 3, |name| join(pod(name, limits)))]
                    .concat(),
            )
            .running()
            .len()
        };
        assert_eq!([running("gpu: 1"), running("gpu: 2")], [3, 0], "{}", join(pod("p", "")));
    }
}

#[test]
fn kubernetes_own_pod_group_is_a_gang_in_its_domain_in_each_version() {
    let versions = [
        ("v1alpha2", "podGroupTemplateRef: {}, disruptionMode: Pod", "disruptionMode: PodGroup"),
        ("v1alpha3", "workloadRef: {}, disruptionMode: {single: {}}", "disruptionMode: {all: {}}"),
        (
            "v1beta1",
            "preemptionPolicy: PreemptLowerPriority, disruptionMode: {single: {}}",
            "disruptionMode: {all: {}}",
        ),
    ];
    for (version, defaults, disrupted_together) in versions {
        let run = |spec: &str| {
            let group = object(&format!("scheduling.k8s.io/{version}"), "PodGroup", "g").spec(spec);
            let nodes = pods("n", 2, |name| node(name, "gpu: 2").label("zone", name));
            let members =
                pods("p", 3, |name| pod(name, "gpu: 1").spec("schedulingGroup: {podGroupName: g}"));
            let output = try_simulate(lines(&[vec![group], nodes, members].concat()), &[]);
            (output.stderr.clone(), Pods(output.items()).running().len())
        };
        let gang = |minimum: u32| format!("schedulingPolicy: {{gang: {{minCount: {minimum}}}}}");
        let in_zone = "schedulingConstraints: {topology: [{key: zone}]}";
        assert_eq!(
            run(&format!("{}, priority: 0, {defaults}", gang(3))),
            (String::new(), 3),
            "{version}"
        );
        assert_eq!(run("schedulingPolicy: {basic: {}}"), (String::new(), 3), "{version}");
        assert_eq!(run(&gang(4)).1, 0, "{version}");
        assert_eq!(run(&format!("{}, {in_zone}", gang(3))).1, 0, "{version}");
        assert_eq!(run(&format!("{}, {in_zone}", gang(2))).1, 2, "{version}");
        assert_mentions(
            &run(&format!("{}, {disrupted_together}", gang(2))).0,
            &["disruptionMode", "singly"],
        );
    }
}

#[test]
fn queues_models_priorities_and_topology_carry_over() {
    let named = [
        pod("kueue", "").label("kueue.x-k8s.io/queue-name", "local"),
        pod("volcano", "").annotate("scheduling.volcano.sh/queue-name", "q"),
        pod("kai", "").label("kai.scheduler/queue", "q").label("priorityClassName", "inference"),
        pod("a100", "gpu: 1").annotate("nvidia.com/use-gputype", "A100,V100"),
        pod("a10", "gpu: 1").annotate("nvidia.com/use-gputype", "A10"),
        pod("by-uuid", "gpu: 1").annotate("nvidia.com/use-gpuuuid", "GPU-1"),
    ];
    let local = object("kueue.x-k8s.io/v1beta1", "LocalQueue", "local").spec("clusterQueue: q");
    let ended = simulate(&[&[gpu_node(), queue("q", ""), local], &named[..]].concat());
    assert!(
        ["kueue", "volcano", "kai"]
            .iter()
            .all(|name| ended.annotation(name, "berth.dev/assigned-queue") == Some("q"))
    );
    assert_eq!(
        (&ended.get("kai")["spec"]["priority"], ended.node("a100")),
        (&json!(125), Some("n"))
    );
    ended.assert_waits("a10", &["model"]);
    ended.assert_waits("by-uuid", &["use-gpuuuid", "will not ignore"]);

    let racks = ["a", "b"].map(|rack| node(rack, "gpu: 1").label("rack", rack));
    let template = pod("", "gpu: 1").annotate("kueue.x-k8s.io/podset-required-topology", "rack");
    let job = job("j", "parallelism: 2, suspend: true", template)
        .label("kueue.x-k8s.io/queue-name", "default");
    simulate(&[&racks[..], &[job]].concat()).assert_waits("j-0", &["rack"]);
}

#[test]
fn kais_classes_are_built_in_and_its_default_is_train() {
    let of_kai = |name| pod(name, "gpu: 4").label("kai.scheduler/queue", "default");
    let of_class = |name, class: &str| of_kai(name).spec(&format!("priorityClassName: {class}"));
    let evicts = |running: Value, new: Value| {
        !simulate(&[gpu_node(), running, new.at("1s")]).evicted().is_empty()
    };
    assert!(!evicts(of_kai("old"), of_class("new", "train")));
    assert!(evicts(of_kai("old"), of_class("new", "build")));
    assert!(!evicts(of_class("old", "build"), of_class("new", "inference")));

    let template = json!({"spec": pod("", "")["spec"]});
    let service =
        object("apps/v1", "Deployment", "web").with(json!({"spec": {"template": template}}));
    let pods = simulate(&[gpu_node(), service.label("kai.scheduler/queue", "default")]);
    assert_eq!(pods.get("web-0")["spec"]["priority"], 125);

    let group = object("scheduling.run.ai/v2alpha2", "PodGroup", "g")
        .spec("minMember: 1, priorityClassName: train");
    assert_eq!(
        simulate(&[gpu_node(), group, of_kai("p").annotate("pod-group-name", "g")]).running(),
        ["p"]
    );
}

#[test]
fn a_gangs_minimums_and_a_topologys_aliases_are_read() {
    let batch =
        job("j", "parallelism: 5", pod("", "gpu: 1")).label("kai.scheduler/queue", "default");
    let running = |job: Value| simulate(&[gpu_node(), job]).running().len();
    assert_eq!(
        [
            running(batch.clone()),
            running(batch.clone().annotate("kai.scheduler/batch-min-member", "5"))
        ],
        [4, 0]
    );

    let topology = object("kai.scheduler/v1alpha1", "Topology", "hall")
        .spec("levels: [{nodeLabel: example.com/rack, alias: rack}]");
    let in_rack = batch
        .annotate("kai.scheduler/batch-min-member", "5")
        .annotate("kai.scheduler/topology-required-placement", "rack");
    let rack = node("r", "gpu: 5").label("example.com/rack", "r");
    assert_eq!(simulate(&[rack, in_rack, topology]).running().len(), 5);

    let group = object("scheduling.run.ai/v2alpha2", "PodGroup", "g").spec(
        "minMember: 1, subGroups: [{name: prefill, minMember: 1}, {name: decode, minMember: 1}]",
    );
    let decode = |name: &str| {
        pod(name, "").annotate("pod-group-name", "g").label("kai.scheduler/subgroup-name", "decode")
    };
    simulate(&[vec![gpu_node(), group], pods("d", 2, decode)].concat())
        .assert_waits("d-0", &["role \"prefill\""]);

    let group = object("scheduling.volcano.sh/v1beta1", "PodGroup", "g")
        .spec("minMember: 2, minTaskMember: {server: 1, worker: 1}, minResources: {cpu: 2}");
    let worker = |name: &str| {
        pod(name, "")
            .annotate("scheduling.k8s.io/group-name", "g")
            .annotate("volcano.sh/task-spec", "worker")
    };
    let output =
        try_simulate(lines(&[vec![gpu_node(), group], pods("w", 2, worker)].concat()), &[]);
    assert_mentions(&output.stderr, &["spec.minResources", "only on Kubernetes"]);
    Pods(output.items()).assert_waits("w-0", &["role \"server\""]);
}
