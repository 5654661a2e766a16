//! Kinds whose controllers create pods, for which a simulation stands in.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, simulate, try_simulate};

const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";

fn template(limits: &str) -> Value {
    json!({"spec": pod("", limits)["spec"]})
}

fn workload(api_version: &str, kind: &str, spec: Value) -> Value {
    object(api_version, kind, "w").with(json!({"spec": spec}))
}

fn replicas(count: u32) -> Value {
    json!({"replicas": count, "template": template("gpu: 1")})
}

fn replicated_job(name: &str, jobs: u32, pods: u32) -> Value {
    json!({"name": name, "replicas": jobs, "template": {"spec": {"parallelism": pods, "template": template("gpu: 1")}}})
}

fn job_set(jobs: &[Value]) -> Value {
    workload("jobset.x-k8s.io/v1alpha2", "JobSet", json!({"replicatedJobs": jobs}))
}

fn leader_worker_set(groups: u32, size: u32) -> Value {
    let group = json!({"size": size, "workerTemplate": template("gpu: 1")});
    let spec = json!({"replicas": groups, "leaderWorkerTemplate": group});
    workload("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec)
}

fn ray_cluster(workers: Value) -> Value {
    let workers = workers.with(json!({"groupName": "gpus"}));
    json!({"headGroupSpec": {"template": template("gpu: 1")}, "workerGroupSpecs": [workers]})
}

fn volcano_job(tasks: [Value; 2]) -> Value {
    let [server, worker] = tasks;
    let tasks = [server.with(json!({"name": "server"})), worker.with(json!({"name": "worker"}))];
    workload("batch.volcano.sh/v1alpha1", "Job", json!({"tasks": tasks}))
}

fn with_gpus(gpus: u32, workload: &Value) -> Pods {
    simulate(&[node("n", &format!("gpu: {gpus}")), workload.clone()])
}

/// One of each kind that is a gang, with three pods of one GPU.
fn gangs_of_three() -> Vec<Value> {
    let kubeflow = [
        ("v1", "PyTorchJob", "pytorch", "Master"),
        ("v1", "TFJob", "tf", "PS"),
        ("v1", "JAXJob", "jax", "Master"),
        ("v1", "XGBoostJob", "xgb", "Master"),
        ("v1", "PaddleJob", "paddle", "Master"),
        ("v1", "MXJob", "mx", "Server"),
        ("v1", "MPIJob", "mpi", "Launcher"),
        ("v2beta1", "MPIJob", "mpi", "Launcher"),
    ];
    let kubeflow = kubeflow.map(|(version, kind, prefix, first)| {
        let spec =
            json!({format!("{prefix}ReplicaSpecs"): {first: replicas(1), "Worker": replicas(2)}});
        workload(&format!("kubeflow.org/{version}"), kind, spec)
    });
    let others = [
        job_set(&[replicated_job("driver", 1, 1), replicated_job("workers", 2, 1)]),
        leader_worker_set(1, 3),
        workload("ray.io/v1", "RayCluster", ray_cluster(replicas(2))),
        workload("ray.io/v1", "RayJob", json!({"rayClusterSpec": ray_cluster(replicas(2))})),
        workload("ray.io/v1", "RayService", json!({"rayClusterConfig": ray_cluster(replicas(2))})),
        volcano_job([replicas(1), replicas(2)]),
        workload("apps/v1", "StatefulSet", replicas(3)).spec("podManagementPolicy: Parallel"),
        workload("apps/v1", "Deployment", replicas(3)).annotate("berth.dev/min-member", "3"),
        workload("trainer.kubeflow.org/v1alpha1", "TrainJob", json!({}))
            .spec("runtimeRef: {name: torch}, trainer: {numNodes: 3}"),
    ];
    [&kubeflow[..], &others].concat()
}

#[test]
fn each_kind_is_one_gang_in_its_queue_and_in_its_required_domain() {
    let runtime = object("trainer.kubeflow.org/v1alpha1", "ClusterTrainingRuntime", "torch").with(
        json!({"spec": {"template": {"spec": {"replicatedJobs": [replicated_job("node", 1, 1)]}}}}),
    );
    let racks = [("a", 2), ("b", 2), ("c", 3)]
        .map(|(rack, gpus)| node(rack, &format!("gpu: {gpus}")).label("rack", rack));
    for workload in gangs_of_three() {
        let workload =
            workload.label(KUEUE_QUEUE, "q").annotate("berth.dev/required-topology", "rack");
        let run = |limit: &str| {
            simulate(
                &[&racks[..], &[queue("q", limit), workload.clone(), runtime.clone()]].concat(),
            )
        };
        let admitted = run("gpu: 3");
        let nodes = Vec::from_iter(admitted.running().into_iter().map(|pod| admitted.node(pod)));
        assert_eq!(nodes, [Some("c"); 3], "{workload}");
        assert_eq!(run("gpu: 2").in_phase("Pending").len(), 3, "{workload}");
    }
}

#[test]
fn replicas_start_one_by_one_and_so_do_the_groups_of_a_leader_worker_set() {
    for kind in ["Deployment", "ReplicaSet", "StatefulSet"] {
        let pods =
            with_gpus(2, &workload("apps/v1", kind, replicas(3)).label(KUEUE_QUEUE, "default"));
        assert_eq!((pods.running(), pods.in_phase("Pending")), (vec!["w-0", "w-1"], vec!["w-2"]));
    }
    let pods = with_gpus(5, &leader_worker_set(2, 3));
    assert_eq!(pods.running(), ["w-0-leader-0", "w-0-worker-0", "w-0-worker-1"]);
    assert_eq!(pods.in_phase("Pending").len(), 3);
}

#[test]
fn an_elastic_workload_starts_with_the_minimum_of_each_role() {
    let workers = || replicas(4).with(json!({"minReplicas": 2, "minAvailable": 2}));
    let elastic = [
        workload("ray.io/v1", "RayCluster", ray_cluster(workers()))
            .spec("enableInTreeAutoscaling: true"),
        volcano_job([replicas(1), workers()]),
    ];
    for workload in elastic {
        assert!(with_gpus(2, &workload).running().is_empty(), "{workload}");
        let pods = with_gpus(4, &workload);
        let workers = pods.running_of("w-gpus") + pods.running_of("w-worker");
        assert_eq!((pods.running().len(), workers), (4, 3), "{workload}");
    }
    let too_large = json!({"replicas": 1, "template": template("gpu: 9")});
    assert!(with_gpus(8, &volcano_job([too_large, workers()])).running().is_empty());
}

#[test]
fn a_workload_has_its_times_and_priority_and_is_evicted_whole() {
    let low = job_set(&[replicated_job("workers", 2, 1)]).lasting("1m");
    let high = volcano_job([replicas(1), replicas(0)])
        .spec("priorityClassName: high")
        .at("10s")
        .lasting("5s");
    let high = high.with(json!({"metadata": {"name": "urgent"}}));
    let pods = simulate(&[node("n", "gpu: 2"), priority_class("high", 9), low, high]);
    assert_eq!(pods.evicted(), ["w-0", "w-1"]);
    assert_eq!(
        [pods.placed_at("urgent-server-0"), pods.placed_at("w-1")],
        [Some("10"), Some("15")]
    );
    assert_eq!(pods.in_phase("Succeeded").len(), 3);
}

#[test]
fn a_generated_name_is_made_up_for_each_object() {
    let unnamed =
        |object: Value| object.with(json!({"metadata": {"name": null, "generateName": "x-"}}));
    let pods = simulate(&[
        node("n", "gpu: 3"),
        unnamed(pod("", "gpu: 1")),
        unnamed(job("", "", pod("", "gpu: 1"))),
        unnamed(workload("apps/v1", "Deployment", replicas(1))),
    ]);
    assert_eq!(pods.running(), ["x-00001", "x-00002-0", "x-00003-0"]);
}

#[test]
fn a_bad_workload_is_refused_by_its_own_field() {
    let deployment = |spec: &str| workload("apps/v1", "Deployment", replicas(1)).spec(spec);
    let cases = [
        (deployment("replicas: -1"), "spec.replicas"),
        (deployment("replicas: 4000000000"), "objects"),
        (deployment("template: {spec: {containers: []}}"), "spec.template.spec.containers"),
        (deployment("template: null"), "has no pod template"),
        (deployment("").annotate("berth.dev/required-topology", "rack"), "needs a gang"),
        (
            volcano_job([replicas(1), replicas(1)]).spec("networkTopology: {mode: hard}"),
            "will not ignore",
        ),
        (
            workload(
                "trainer.kubeflow.org/v1alpha1",
                "TrainJob",
                json!({"runtimeRef": {"name": "x"}}),
            ),
            "not found",
        ),
    ];
    for (workload, words) in cases {
        try_simulate(lines(&[workload]), &[]).refused(&["standard input", "\"w\"", words]);
    }
    let suspended =
        try_simulate(lines(&[job_set(&[replicated_job("a", 1, 1)]).spec("suspend: true")]), &[]);
    assert_mentions(&suspended.stderr, &["names no queue"]);
    assert!(suspended.items().is_empty());
}

#[test]
fn a_templates_warning_is_given_once() {
    let shares = json!({"replicas": 3, "template": template("gpu: 1, nvidia.com/gpumem: 10")});
    let output = try_simulate(lines(&[workload("apps/v1", "Deployment", shares)]), &[]).ok();
    assert_eq!(output.stderr.matches("does not cap").count(), 1, "{}", output.stderr);
}

#[test]
fn a_further_kind_is_a_row_in_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let flags = ["--workload-kinds", file.path().to_str().unwrap()];
    let sweep =
        workload("example.com/v1", "Sweep", json!({"trials": 2, "pod": template("gpu: 1")}));
    let input = lines(&[node("n", "gpu: 2"), sweep]);
    try_simulate(&input, &[]).refused(&["\"Sweep\" is not supported"]);

    let row = "kind: Sweep, apiVersion: example.com/v1, resource: sweeps";
    std::fs::write(
        &file,
        format!("- {{{row}, podSets: [{{template: /spec/pod, count: [/spec/trials]}}]}}"),
    )
    .unwrap();
    assert_eq!(Pods(try_simulate(&input, &flags).items()).running(), ["w-0", "w-1"]);
    std::fs::write(&file, format!("- {{{row}}}")).unwrap();
    try_simulate(&input, &flags).refused(&[flags[1], "podSets"]);
}
