//! `berth import`, judged by what its queues then do.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{CommandOutput, Pods, assert_mentions, berth, run, simulate, try_simulate};

const MODEL: &str = "nvidia.com/gpu.product";

struct Imported {
    queues: Vec<Value>,
    warnings: String,
}

impl Imported {
    fn spec(&self, name: &str) -> &Value {
        &self.queues.iter().find(|queue| queue["metadata"]["name"] == name).unwrap()["spec"]
    }

    fn simulate(&self, objects: &[Vec<Value>]) -> Pods {
        simulate(&[self.queues.clone(), objects.concat()].concat())
    }
}

fn try_import(objects: &[Value]) -> CommandOutput {
    run(berth().args(["import", "-f", "-"]), lines(objects))
}

fn import(objects: &[Value]) -> Imported {
    let output = try_import(objects).ok();
    Imported {
        queues: serde_saphyr::from_multiple(&output.stdout).unwrap(),
        warnings: output.stderr,
    }
}

fn kueue(kind: &str, name: &str) -> Value {
    object("kueue.x-k8s.io/v1beta2", kind, name)
}

fn any_flavor() -> Value {
    kueue("ResourceFlavor", "any")
}

fn model_flavor(model: &str) -> Value {
    kueue("ResourceFlavor", model).spec(&format!("nodeLabels: {{{MODEL}: {model}}}"))
}

fn model_node(model: &str) -> Value {
    node(model, "gpu: 4").label(MODEL, model)
}

/// Each flavor's name, and the fields of its quota of GPUs.
fn gpu_quotas(flavors: &[(&str, &str)]) -> String {
    let flavor = |(name, quota): &(&str, &str)| {
        format!("{{name: {name}, resources: [{{name: nvidia.com/gpu, {quota}}}]}}")
    };
    let flavors = Vec::from_iter(flavors.iter().map(flavor)).join(", ");
    format!("resourceGroups: [{{coveredResources: [nvidia.com/gpu], flavors: [{flavors}]}}]")
}

fn cluster_queue(name: &str, flavors: &[(&str, &str)]) -> Value {
    kueue("ClusterQueue", name).spec("namespaceSelector: {}").spec(&gpu_quotas(flavors))
}

fn volcano(name: &str, spec: &str) -> Value {
    object("scheduling.volcano.sh/v1beta1", "Queue", name).spec(spec)
}

fn kai(name: &str, quota: f64) -> Value {
    object("scheduling.run.ai/v2", "Queue", name)
        .spec(&format!("resources: {{gpu: {{quota: {quota}, limit: -1, overQuotaWeight: 2}}}}"))
}

#[test]
fn quotas_convert_and_only_a_field_that_is_lost_draws_a_warning() {
    let defaults = "stopPolicy: None, queueingStrategy: BestEffortFIFO, flavorFungibility: {whenCanBorrow: MayStopSearch, whenCanPreempt: TryNextFlavor},
        preemption: {withinClusterQueue: Never, reclaimWithinCohort: Never, borrowWithinCohort: {policy: Never}}";
    let quota = [("a100", "nominalQuota: 8, borrowingLimit: 4, lendingLimit: 2")];
    let imported = import(&[
        model_flavor("a100"),
        cluster_queue("vision", &quota).spec("cohortName: lab").spec(defaults),
        cluster_queue("speech", &quota)
            .spec("cohortName: lab, queueingStrategy: StrictFIFO, stopPolicy: Hold"),
        kueue("LocalQueue", "main").spec("clusterQueue: vision, stopPolicy: None"),
        volcano(
            "batch",
            "weight: 3, reclaimable: true, parent: root, capability: {cpu: 64}, deserved: {cpu: 16}",
        ),
        kai("infer", 2.5),
    ]);
    assert_eq!(imported.warnings, "");
    let gpus = |count: &str| json!({"nvidia.com/gpu": count, "gpu.berth.dev/a100": count});
    let vision = imported.spec("vision");
    assert_eq!(
        ["guaranteed", "limit", "lendingLimit"].map(|list| &vision[list]),
        [&gpus("8"), &gpus("12"), &gpus("2")]
    );
    assert_eq!(
        [&imported.spec("speech")["order"], &imported.spec("speech")["mode"]],
        ["Strict", "Paused"]
    );
    assert_eq!(*imported.spec("lab"), json!({"limit": gpus("16"), "closed": true}));
    assert_eq!(
        *imported.spec("batch"),
        json!({"weight": 3, "limit": {"cpu": "64"}, "guaranteed": {"cpu": "16"}})
    );
    assert_eq!(
        *imported.spec("infer"),
        json!({"weight": 2, "guaranteed": {"nvidia.com/gpu": "2.5"}})
    );

    let lost = import(&[volcano("batch", "priority: 5"), kueue("ClusterQueue", "none")]);
    assert_mentions(
        &lost.warnings,
        &["\"batch\": spec.priority", "depends only on", "so the queue is closed"],
    );
    try_simulate(lines(&[volcano("batch", "")]), &[]).refused(&["berth import"]);
}

#[test]
fn local_queues_stand_in_one_line_and_belong_to_their_namespace() {
    let local = |name| kueue("LocalQueue", name).spec("clusterQueue: team");
    let team = cluster_queue("team", &[("any", "nominalQuota: 2")])
        .spec("preemption: {withinClusterQueue: LowerPriority}");
    let imported = import(&[any_flavor(), team, local("ml/prod"), local("ml/default")]);
    let named = |name, local| pod(name, "gpu: 1").label("kueue.x-k8s.io/queue-name", local);
    let pods = imported.simulate(&[vec![
        node("n", "gpu: 8"),
        named("ml/high", "prod").priority(1000),
        named("ml/middle", "prod").priority(500),
        named("ml/low", "default").priority(1).at("1s"),
        named("ml/higher", "default").priority(2000).at("2s"),
        pod("web/outsider", "gpu: 1"),
    ]]);
    assert_eq!(
        (pods.running(), pods.evicted()),
        (vec!["high", "higher", "outsider"], vec!["middle"])
    );
    assert_eq!(pods.annotation("outsider", "berth.dev/assigned-queue"), Some("default"));
}

#[test]
fn a_queue_gets_only_the_flavors_and_resources_that_it_lists() {
    let pool = kueue("ResourceFlavor", "pool")
        .spec("nodeLabels: {pool: x}, tolerations: [{key: k, operator: Exists}]");
    let cpu = "namespaceSelector: {}, resourceGroups: [{flavors: [{name: any, resources: [{name: cpu, nominalQuota: 4}]}]}]";
    let imported = import(&[
        any_flavor(),
        pool,
        model_flavor("h100"),
        cluster_queue("fast", &[("h100", "nominalQuota: 8")]),
        cluster_queue("pooled", &[("pool", "nominalQuota: 1")]),
        kueue("ClusterQueue", "cores").spec(cpu),
    ]);
    let tainted =
        node("x", "gpu: 4").label("pool", "x").spec("taints: [{key: k, effect: NoSchedule}]");
    let pods = imported.simulate(&[
        vec![model_node("h100"), model_node("a100"), tainted],
        one_gpu_pods("fast", 8, "0s"),
        one_gpu_pods("pooled", 2, "0s"),
        one_gpu_pods("cores", 1, "0s"),
    ]);
    let nodes = Vec::from_iter(pods.running().into_iter().filter_map(|name| pods.node(name)));
    assert_eq!(nodes, ["h100", "h100", "h100", "h100", "x"]);
    pods.assert_waits("cores-0", &["limited to 0"]);
}

#[test]
fn a_lent_model_comes_back_if_the_owner_may_reclaim() {
    let of_model =
        |model: &str, pod: Value| pod.spec(&format!("nodeSelector: {{{MODEL}: {model}}}"));
    let evicted = |preemption: &str| {
        let owning = |name, owned, other| {
            cluster_queue(name, &[(owned, "nominalQuota: 4"), (other, "nominalQuota: 0")])
                .spec("cohortName: lab")
        };
        let owner = owning("owner", "a100", "t4").spec(preemption);
        let imported = import(&[
            model_flavor("a100"),
            model_flavor("t4"),
            owner,
            owning("other", "t4", "a100"),
        ]);
        let pods = imported.simulate(&[vec![
            model_node("a100"),
            model_node("t4"),
            of_model("a100", pod("lent", "gpu: 4").in_queue("other")),
            of_model("t4", pod("borrowed", "gpu: 4").in_queue("owner")),
            of_model("a100", pod("back", "gpu: 4").in_queue("owner").at("10s")),
        ]]);
        pods.evicted().join(" ")
    };
    assert_eq!(["", "preemption: {reclaimWithinCohort: Any}"].map(evicted), ["", "lent"]);
}

#[test]
fn a_cohort_lends_its_own_quota_and_takes_no_work() {
    let imported = import(&[
        any_flavor(),
        kueue("Cohort", "lab").spec(&gpu_quotas(&[("any", "nominalQuota: 3")])),
        cluster_queue("team", &[("any", "nominalQuota: 1")])
            .spec("cohortName: lab, namespaceSelector: {matchLabels: {team: ml}}"),
    ]);
    let pods = imported.simulate(&[
        vec![node("n", "gpu: 8"), object("v1", "Namespace", "default").label("team", "ml")],
        vec![pod("web/outsider", "").in_queue("team"), pod("direct", "").in_queue("lab")],
        one_gpu_pods("team", 6, "0s"),
    ]);
    assert_eq!(pods.running(), ["team-0", "team-1", "team-2", "team-3"]);
    pods.assert_waits("direct", &["closed"]);
    pods.assert_waits("outsider", &["not open"]);
}

#[test]
fn volcanos_hierarchy_and_names_of_quotas_keep_their_meaning() {
    let under = |name, path, weights| {
        volcano(name, "weight: 1")
            .annotate("volcano.sh/hierarchy", path)
            .annotate("volcano.sh/hierarchy-weights", weights)
    };
    let imported = import(&[
        under("a", "root/big/a", "1/3/1"),
        under("b", "root/small/b", "1/1/1"),
        under("c", "root/small/c", "1/1/1"),
    ]);
    let backlog = ["a", "b", "c"].map(|queue| one_gpu_pods(queue, 8, "0s")).concat();
    let pods = imported.simulate(&[vec![node("n", "gpu: 8")], backlog]);
    assert_eq!(["a", "b", "c"].map(|queue| pods.running_of(queue)), [6, 1, 1]);

    let imported = import(&[volcano(
        "q",
        "capability: {volcano.sh/vgpu-number: 2, volcano.sh/vgpu-memory: 4000}",
    )]);
    assert_eq!(imported.spec("q")["limit"], json!({"nvidia.com/gpu": "2"}));
    assert_mentions(&imported.warnings, &["if their shares are small", "so it limits nothing"]);
}

#[test]
fn orders_node_groups_weights_and_classes_carry_over() {
    let groups =
        "affinity: {nodeGroupAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [fast]}}";
    let imported = import(&[
        volcano("batch", "dequeueStrategy: fifo").spec(groups),
        kai("infer", 1.0).spec("preemptMinRuntime: 5m, reclaimMinRuntime: 1m"),
        any_flavor(),
        cluster_queue("lab", &[("any", "nominalQuota: 1")])
            .spec("cohortName: lab, fairSharing: {weight: 500m}, preemption: {reclaimWithinCohort: LowerPriority}"),
        kueue("WorkloadPriorityClass", "high").with(json!({"value": 7})),
    ]);
    assert_eq!(
        [&imported.spec("batch")["order"], &imported.spec("infer")["minRunTime"]],
        ["Strict", "5m"]
    );
    let lab = imported.spec("lab");
    assert_eq!(
        [&lab["parent"], &lab["weight"], &lab["preemption"]["forFairShare"]],
        [&json!("lab-cohort"), &json!(0.5), &json!("LowerPriority")]
    );
    let pods = imported.simulate(&[
        vec![node("a", "gpu: 8"), node("b", "gpu: 1").label("volcano.sh/nodegroup-name", "fast")],
        vec![pod("classed", "").label("kueue.x-k8s.io/priority-class", "high")],
        one_gpu_pods("batch", 2, "0s"),
    ]);
    assert_eq!([pods.node("batch-0"), pods.node("batch-1")], [Some("b"), None]);
    assert_eq!(pods.get("classed")["spec"]["priority"], 7);
}

#[test]
fn a_queue_named_default_shuts_out_no_pod_unannounced() {
    let imported = import(&[kai("default", 8.0), kai("team", 4.0).spec("parentQueue: default")]);
    assert_eq!(imported.spec("team")["parent"], "default-parent");
    assert_eq!(imported.simulate(&[vec![node("n", "cpu: 1"), pod("p", "")]]).running(), ["p"]);
    assert_mentions(
        &import(&[volcano("default", "capability: {cpu: 1}")]).warnings,
        &["names no queue"],
    );
}

#[test]
fn what_berth_would_refuse_or_merge_is_refused_by_the_import() {
    try_import(&[kai("all", 8.0), kai("team", 9.0).spec("parentQueue: all")])
        .refused(&["would refuse", "\"all\""]);
    try_import(&[kai("team", 1.0).spec("parentQueue: gone")]).refused(&["would refuse", "gone"]);
    try_import(&[kai("team", 1.0), volcano("team", "")]).refused(&["two queues cannot share"]);
}
