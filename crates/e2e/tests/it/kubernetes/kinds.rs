//! Every row of the table of workloads, on a real API server.

use std::collections::BTreeSet;

use berth_manifest::{WorkloadKinds, items, text};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::controllers::{JOB_SET, VOLCANO_GROUPS, reconcile};
use super::foreign::crd;
use crate::support::Pods;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

const TRAINER: &str = "trainer.kubeflow.org/v1alpha1";
const ADDED_ROW: &str = "
- kind: Render
  apiVersion: example.com/v1
  resource: renders
  suspend: /spec/suspend
  podSets: [{template: /spec/template, count: [/spec/replicas]}]
";

/// Each workload has its own name, queue and nodes.
fn template(name: &str) -> Value {
    let spec =
        berth_pod("", "gpu: 1").spec(&format!("nodeSelector: {{for: {name}}}"))["spec"].take();
    json!({"metadata": {"labels": {"for": name}}, "spec": spec})
}

fn replicated_job(name: &str, role: &str, pods: u32) -> Value {
    let template = template(name).spec("restartPolicy: Never");
    json!({"name": role, "template": {"spec": {"parallelism": pods, "backoffLimit": 0, "template": template}}})
}

/// A workload of three pods, which must share a zone.
fn workload(api_version: &str, kind: &str) -> Value {
    let name =
        if api_version.contains("volcano") { "vcjob".to_owned() } else { kind.to_lowercase() };
    let template = template(&name);
    let set = |replicas: u32| json!({"replicas": replicas, "template": template});
    let ray = json!({"headGroupSpec": set(1), "workerGroupSpecs": [set(2).with(json!({"groupName": "gpus"}))]});
    let kubeflow = |field: &str, first: &str| json!({"runPolicy": {"suspend": true}, field: {first: set(1), "Worker": set(2)}});
    let replicas = set(3).with(json!({"selector": {"matchLabels": {"for": name}}}));
    let spec = match name.as_str() {
        "job" => {
            replicated_job(&name, "", 3)["template"]["spec"].take().with(json!({"suspend": true}))
        }
        "jobset" => {
            json!({"suspend": true, "replicatedJobs": [replicated_job(&name, "driver", 1), replicated_job(&name, "workers", 2)]})
        }
        "trainjob" => {
            json!({"suspend": true, "runtimeRef": {"kind": "TrainingRuntime", "name": "torch"}, "trainer": {"numNodes": 3}})
        }
        "leaderworkerset" => {
            json!({"replicas": 1, "leaderWorkerTemplate": {"size": 3, "workerTemplate": template}})
        }
        "pytorchjob" => kubeflow("pytorchReplicaSpecs", "Master"),
        "tfjob" => kubeflow("tfReplicaSpecs", "PS"),
        "jaxjob" => json!({"runPolicy": {"suspend": true}, "jaxReplicaSpecs": {"Worker": set(3)}}),
        "xgboostjob" => kubeflow("xgbReplicaSpecs", "Master"),
        "paddlejob" => kubeflow("paddleReplicaSpecs", "Master"),
        "mxjob" => kubeflow("mxReplicaSpecs", "Scheduler"),
        "mpijob" => kubeflow("mpiReplicaSpecs", "Launcher"),
        "raycluster" => ray.with(json!({"suspend": true})),
        "rayjob" => {
            json!({"suspend": true, "shutdownAfterJobFinishes": true, "rayClusterSpec": ray})
        }
        "rayservice" => json!({"rayClusterConfig": ray}),
        "vcjob" => {
            json!({"queue": name, "minAvailable": 3, "tasks": [set(1).with(json!({"name": "ps"})), set(2).with(json!({"name": "worker"}))]})
        }
        "deployment" | "replicaset" => replicas,
        "statefulset" => replicas.with(json!({"podManagementPolicy": "Parallel"})),
        "render" => set(3).with(json!({"suspend": true})),
        _ => panic!("the row of {kind} has no test"),
    };
    let mut workload = object(api_version, kind, &name)
        .with(json!({"spec": spec}))
        .annotate("berth.dev/required-topology", "zone");
    if api_version == "apps/v1" {
        workload = workload.annotate("berth.dev/min-member", "3");
    }
    if name == "vcjob" { workload } else { workload.in_queue(&name) }
}

fn pods_of<'p>(pods: &'p Pods, workload: &str) -> Vec<&'p Value> {
    pods.0.iter().filter(|pod| pod["metadata"]["labels"]["for"] == workload).collect()
}

fn nodes_of<'p>(pods: &'p Pods, workload: &str) -> BTreeSet<&'p str> {
    pods_of(pods, workload).into_iter().filter_map(|pod| pod["spec"]["nodeName"].as_str()).collect()
}

fn check_rows(rows: &[(&str, &str)]) {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    let mut custom: Vec<_> = rows
        .iter()
        .copied()
        .filter(|(version, _)| !["batch/v1", "apps/v1"].contains(version))
        .collect();
    custom.extend([(TRAINER, "TrainingRuntime"), (VOLCANO_GROUPS, "PodGroup")]);
    let definition = |(api_version, kind): &(&str, &str)| {
        let (group, version) = api_version.split_once('/').unwrap();
        crd(group, version, kind)
    };
    kube.define(&Vec::from_iter(custom.iter().map(definition)));
    std::fs::write(kube.path("kinds.yaml"), ADDED_ROW).unwrap();
    let cluster = kube.berth(&[
        ("BERTH_KUBECONFIG", &kube.bridge_kubeconfig(json!({"workloadKinds": yaml(ADDED_ROW)}))),
        ("BERTH_WORKLOAD_KINDS_FILE", kube.path("kinds.yaml").to_str().unwrap()),
    ]);
    let workloads: Vec<Value> =
        rows.iter().map(|(api_version, kind)| workload(api_version, kind)).collect();
    let names: Vec<&str> =
        workloads.iter().map(|workload| text(&workload["metadata"]["name"])).collect();
    let one_each =
        |make: &dyn Fn(&str) -> Value| Vec::from_iter(names.iter().map(|name| make(name)));
    let add_nodes = |zone: &str, number: u32| {
        kube.create_quickly(&one_each(&|name| {
            fake_node(&format!("{name}-{zone}{number}"), "gpu: 1")
                .label("for", name)
                .label("zone", zone)
        }));
    };
    let until_each = |what: &str, is_done: &dyn Fn(&Pods, &str) -> bool| {
        kube.until_settled(what, |pods| {
            reconcile(&kube, &custom);
            names.iter().all(|name| is_done(pods, name))
        })
    };
    let runs_in_zone_b = |pods: &Pods, name: &str| {
        let zone: Vec<String> = (0..3).map(|number| format!("{name}-b{number}")).collect();
        pods_of(pods, name).len() == 3 && nodes_of(pods, name).into_iter().eq(&zone)
    };
    let assert_charged = || {
        kube.until("each queue is charged for its gang", || {
            let queues = kube.get("queues");
            items(&queues["items"])
                .iter()
                .all(|queue| queue["status"]["used"]["nvidia.com/gpu"] == "3")
        });
    };

    // Four GPUs are free for each, but no zone has three.
    for (zone, number) in [("a", 0), ("a", 1), ("b", 0), ("b", 1)] {
        add_nodes(zone, number);
    }
    let job_set = json!({"spec": {"replicatedJobs": [replicated_job("trainjob", "node", 1)]}});
    let runtime =
        object(TRAINER, "TrainingRuntime", "torch").with(json!({"spec": {"template": job_set}}));
    kube.create(
        &[
            vec![runtime, priority_class("high", 9)],
            one_each(&|name| queue(name, "gpu: 3")),
            workloads.clone(),
        ]
        .concat(),
    );
    kube.until("each waits for a zone", || {
        reconcile(&kube, &custom);
        let waiting = cluster.pods().0.into_iter().filter(|pod| {
            pod["status"]["conditions"][0]["message"]
                .as_str()
                .is_some_and(|why| why.contains("zone"))
        });
        waiting.count() == 3 * names.len()
    });
    let pods = kube.pods();
    assert_eq!(pods.bound(), [""; 0]);
    let is_suspended = |workload: &&Value| {
        workload["spec"]["suspend"] == true || workload["spec"]["runPolicy"]["suspend"] == true
    };
    let suspended: Vec<&str> = workloads
        .iter()
        .filter(is_suspended)
        .map(|workload| text(&workload["metadata"]["name"]))
        .collect();
    assert!(suspended.iter().all(|name| pods_of(&pods, name).is_empty()));

    // The bridge dies with the room booked, and the pods not yet created.
    add_nodes("b", 2);
    kube.until("the room is booked", || {
        cluster.status()["gpus"]["allocated"] == 3.0 * names.len() as f64
    });
    cluster.signal("kube-bridge", Signal::KILL);
    until_each("each runs in one zone", &runs_in_zone_b);
    assert_charged();

    let urgent = |name: &str| {
        let spec = format!("priorityClassName: high, nodeSelector: {{for: {name}, zone: b}}");
        berth_pod(&format!("urgent-{name}"), "gpu: 1")
            .in_queue(name)
            .label("urgent", "true")
            .spec(&spec)
    };
    kube.create_quickly(&one_each(&urgent));
    kube.until_pods("the evictions begin", |pods| {
        reconcile(&kube, &custom);
        !pods.terminating().is_empty()
    });
    cluster.signal("kube-bridge", Signal::KILL);
    until_each("each is evicted whole", &|pods, name| {
        let is_gone = if suspended.contains(&name) {
            pods_of(pods, name).is_empty()
        } else {
            nodes_of(pods, name).is_empty()
        };
        is_gone && pods.node(&format!("urgent-{name}")).is_some()
    });

    kube.remove("-l urgent --wait=false");
    until_each("each returns whole", &runs_in_zone_b);
    assert_charged();
    cluster.assert_audit_is_clean();
}

/// MPIJob's two versions cannot be served side by side.
const OLDER_MPI_JOB: (&str, &str) = ("kubeflow.org/v1", "MPIJob");

#[test]
fn each_kind_is_one_gang_in_its_queue_and_its_zone_and_returns_whole() {
    let kinds = WorkloadKinds::default();
    let rows = kinds.iter().map(|row| (row.api_version.as_str(), row.kind.as_str()));
    let rows: Vec<_> = rows.filter(|row| *row != OLDER_MPI_JOB).collect();
    assert!(rows.contains(&(JOB_SET, "JobSet")));
    check_rows(&rows);
}

#[test]
fn so_are_the_older_mpi_job_and_a_kind_that_an_administrator_adds() {
    check_rows(&[OLDER_MPI_JOB, ("example.com/v1", "Render")]);
}
