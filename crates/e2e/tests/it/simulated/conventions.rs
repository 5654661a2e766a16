//! Other schedulers' manifests, unedited, and `berth import`.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, berth, run, simulate, try_simulate};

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
fn import_converts_queues_that_then_apply_and_names_what_it_cannot_honour() {
    let quota = "resourceGroups: [{coveredResources: [nvidia.com/gpu], flavors: [{name: a100, resources: [{name: nvidia.com/gpu, nominalQuota: 8, borrowingLimit: 4}]}]}]";
    let foreign = [
        object("kueue.x-k8s.io/v1beta1", "ResourceFlavor", "a100")
            .spec("nodeLabels: {nvidia.com/gpu.product: A100}"),
        object("kueue.x-k8s.io/v1beta1", "ClusterQueue", "vision")
            .spec(quota)
            .spec("cohort: lab, queueingStrategy: StrictFIFO"),
        object("kueue.x-k8s.io/v1beta1", "ClusterQueue", "speech").spec(quota).spec("cohort: lab"),
        object("scheduling.volcano.sh/v1beta1", "Queue", "batch")
            .spec("weight: 3, capability: {cpu: 64}, deserved: {cpu: 16}, priority: 5"),
        object("scheduling.run.ai/v2", "Queue", "infer")
            .spec("resources: {gpu: {quota: 2.5, limit: -1, overQuotaWeight: 2}}"),
    ];
    try_simulate(lines(&foreign[3..4]), &[]).refused(&["berth import"]);
    let output = run(berth().args(["import", "-f", "-"]), lines(&foreign)).ok();
    assert_mentions(
        &output.stderr,
        &[
            "ClusterQueue \"vision\": spec.queueingStrategy",
            "Queue \"batch\": spec.priority",
            "does not support this field",
        ],
    );
    let queues: Vec<Value> = serde_saphyr::from_multiple(&output.stdout).unwrap();
    let spec = |name: &str| {
        &queues.iter().find(|queue| queue["metadata"]["name"] == name).unwrap()["spec"]
    };
    let gpus = |count: &str| json!({"nvidia.com/gpu": count, "gpu.berth.dev/A100": count});
    assert_eq!(
        *spec("vision"),
        json!({"parent": "lab", "guaranteed": gpus("8"), "limit": gpus("12")})
    );
    assert_eq!(spec("lab")["limit"], gpus("16"));
    assert_eq!(
        *spec("batch"),
        json!({"weight": 3, "limit": {"cpu": "64"}, "guaranteed": {"cpu": "16"}})
    );
    assert_eq!(*spec("infer"), json!({"weight": 2, "guaranteed": {"nvidia.com/gpu": "2.5"}}));
    try_simulate(&output.stdout, &[]).ok();
}
