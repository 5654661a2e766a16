//! Stand-ins for other projects' controllers. Each creates the objects that the real one does, with
//! the same owners and labels. Jobs and StatefulSets among them go to Kubernetes' own controllers.

use std::collections::BTreeMap;

use berth_kube::Call;
use berth_kube::resources::resource;
use berth_manifest::{items, text};
use serde_json::{Value, json};

use crate::support::kube::Kube;
use crate::support::objects::*;

const CREATED_HERE: &str = "example.com/stand-in";
pub const JOB_SET: &str = "jobset.x-k8s.io/v1alpha2";
pub const VOLCANO_GROUPS: &str = "scheduling.volcano.sh/v1beta1";
const WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";

fn path(api_version: &str, kind: &str, name: &str) -> String {
    let plural = format!("{}s", kind.to_lowercase());
    resource(api_version, kind, &plural).path("default", name)
}

fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn path_of(object: &Value) -> String {
    path(text(&object["apiVersion"]), text(&object["kind"]), name_of(object))
}

fn pods_from(owner: &Value, role: &str, set: &Value, labels: &[(&str, &str)]) -> Vec<Value> {
    let count = set["replicas"].as_u64().unwrap_or(1) as usize;
    pods(&format!("{}-{role}", name_of(owner)), count, |name| {
        let pod = object("v1", "Pod", name).with(set["template"].clone());
        labels.iter().fold(pod, |pod, (key, value)| pod.label(key, value))
    })
}

fn jobs_of(job_set: &Value) -> Vec<Value> {
    let job = |replicated: &Value| {
        let labels = json!({"jobset.sigs.k8s.io/jobset-name": name_of(job_set), "jobset.sigs.k8s.io/replicatedjob-name": replicated["name"]});
        let spec = json!({"suspend": job_set["spec"]["suspend"] == true, "template": {"metadata": {"labels": labels}}});
        object("batch/v1", "Job", &format!("{}-{}-0", name_of(job_set), name_in(replicated)))
            .with(replicated["template"].clone())
            .with(json!({"metadata": {"labels": labels}, "spec": spec}))
    };
    items(&job_set["spec"]["replicatedJobs"]).iter().map(job).collect()
}

fn name_in(item: &Value) -> &str {
    text(&item["name"])
}

fn kubeflow_pods(job: &Value) -> Vec<Value> {
    let role_label = if job["apiVersion"] == "kubeflow.org/v2beta1" {
        "training.kubeflow.org/job-role"
    } else {
        "training.kubeflow.org/replica-type"
    };
    let (_, sets) = job["spec"]
        .as_object()
        .unwrap()
        .iter()
        .find(|(key, _)| key.ends_with("ReplicaSpecs"))
        .unwrap();
    let of_role = |(role, set): (&String, &Value)| {
        let role = role.to_lowercase();
        pods_from(
            job,
            &role,
            set,
            &[(role_label, &role), ("training.kubeflow.org/job-name", name_of(job))],
        )
    };
    sets.as_object().unwrap().iter().flat_map(of_role).collect()
}

fn ray_pods(cluster: &Value) -> Vec<Value> {
    let spec = &cluster["spec"];
    let workers = items(&spec["workerGroupSpecs"]).iter().map(|set| (text(&set["groupName"]), set));
    let sets = workers.chain([("headgroup", &spec["headGroupSpec"])]);
    sets.flat_map(|(group, set)| pods_from(cluster, group, set, &[("ray.io/group", group)]))
        .collect()
}

/// The leader's StatefulSet belongs to the LeaderWorkerSet, and the workers' to the leader's pod.
fn stateful_set(name: &str, set: &Value, replicas: u64, worker_index: &str) -> Value {
    let labels = json!({
        "leaderworkerset.sigs.k8s.io/name": name_of(set),
        "leaderworkerset.sigs.k8s.io/group-index": "0",
        WORKER_INDEX: worker_index,
    });
    let template = set["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        .clone()
        .with(json!({"metadata": {"labels": labels}}));
    let spec = json!({"replicas": replicas, "podManagementPolicy": "Parallel", "selector": {"matchLabels": labels}, "template": template});
    object("apps/v1", "StatefulSet", name).with(json!({"spec": spec}))
}

fn volcano_objects(job: &Value, all: &BTreeMap<String, Value>) -> Vec<Value> {
    let spec = json!({"queue": job["spec"]["queue"], "minMember": job["spec"]["minAvailable"], "minResources": resources("gpu: 3")});
    let group = object(VOLCANO_GROUPS, "PodGroup", name_of(job))
        .with(json!({"metadata": {"annotations": job["metadata"]["annotations"]}, "spec": spec}));
    let phase = all.get(&path_of(&group)).map_or("", |group| text(&group["status"]["phase"]));
    let tasks = items(&job["spec"]["tasks"]).iter().filter(|_| !["", "Pending"].contains(&phase));
    let pods = tasks.flat_map(|task| {
        pods_from(job, name_in(task), task, &[("volcano.sh/task-spec", name_in(task))])
    });
    pods.map(|pod| pod.annotate("scheduling.k8s.io/group-name", name_of(job)))
        .chain([group])
        .collect()
}

/// What the controller of `owner` wants to exist. `all` has every object by its path.
fn children(owner: &Value, all: &BTreeMap<String, Value>) -> Vec<Value> {
    let spec = &owner["spec"];
    let name = name_of(owner);
    let ray_cluster =
        |spec: &Value| vec![object("ray.io/v1", "RayCluster", name).with(json!({"spec": spec}))];
    match text(&owner["kind"]) {
        "JobSet" => jobs_of(owner),
        "TrainJob" => {
            let runtime = &all[&path(
                text(&owner["apiVersion"]),
                "TrainingRuntime",
                name_in(&spec["runtimeRef"]),
            )];
            let mut job_set =
                object(JOB_SET, "JobSet", name).with(runtime["spec"]["template"].clone());
            job_set["spec"]["suspend"] = spec["suspend"].clone();
            job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["parallelism"] =
                spec["trainer"]["numNodes"].clone();
            vec![job_set]
        }
        _ if spec["suspend"] == true || spec["runPolicy"]["suspend"] == true => Vec::new(),
        "RayJob" => ray_cluster(&spec["rayClusterSpec"]),
        "RayService" => ray_cluster(&spec["rayClusterConfig"]),
        "RayCluster" => ray_pods(owner),
        "LeaderWorkerSet" => vec![stateful_set(name, owner, 1, "0")],
        "Pod" if owner["metadata"]["labels"][WORKER_INDEX] == "0" => {
            let set = all.values().find(|object| object["kind"] == "LeaderWorkerSet").unwrap();
            vec![stateful_set(name, set, spec_size(set) - 1, "1")]
        }
        "Render" => pods_from(owner, "frame", spec, &[]),
        _ if owner["apiVersion"] == "batch.volcano.sh/v1alpha1" => volcano_objects(owner, all),
        _ if text(&owner["apiVersion"]).starts_with("kubeflow.org/") => kubeflow_pods(owner),
        _ => Vec::new(),
    }
}

fn spec_size(set: &Value) -> u64 {
    set["spec"]["leaderWorkerTemplate"]["size"].as_u64().unwrap()
}

/// One round of every controller. `kinds` are the custom kinds, each with its API version.
pub fn reconcile(kube: &Kube, kinds: &[(&str, &str)]) {
    let mut all = BTreeMap::new();
    for (api_version, kind) in
        kinds.iter().chain(&[("v1", "Pod"), ("batch/v1", "Job"), ("apps/v1", "StatefulSet")])
    {
        let list = kube.send(Call::get(path(api_version, kind, ""))).unwrap();
        let objects = items(&list["items"])
            .iter()
            .map(|item| item.clone().with(json!({"apiVersion": api_version, "kind": kind})));
        all.extend(objects.map(|object| (path_of(&object), object)));
    }
    let mut wanted = BTreeMap::new();
    for owner in all.values() {
        let reference = json!({"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name_of(owner), "uid": owner["metadata"]["uid"], "controller": true});
        for child in children(owner, &all) {
            wanted.insert(
                path_of(&child),
                child
                    .label(CREATED_HERE, "true")
                    .with(json!({"metadata": {"ownerReferences": [reference]}})),
            );
        }
    }
    let owner_of = |object: &Value| object["metadata"]["ownerReferences"][0]["uid"].clone();
    for (path, object) in
        all.iter().filter(|(_, object)| object["metadata"]["labels"][CREATED_HERE].is_string())
    {
        let call = match wanted.remove(path).filter(|child| owner_of(child) == owner_of(object)) {
            None => Call::delete(path.clone(), json!({})),
            Some(child) if child["spec"]["suspend"] == object["spec"]["suspend"] => continue,
            Some(child) => {
                Call::merge(path.clone(), json!({"spec": {"suspend": child["spec"]["suspend"]}}))
            }
        };
        // The garbage collector may have been quicker.
        kube.send(call).ok();
    }
    for child in wanted.into_values() {
        kube.send(Call::create(path(text(&child["apiVersion"]), text(&child["kind"]), ""), child))
            .unwrap();
    }
}
