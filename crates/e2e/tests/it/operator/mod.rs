//! The operator: its operations on the fake and on a real API server alike, then the process, then Helm.

mod contract;
mod helm;
mod process;
mod proxy;
mod render;

use berth_operator::Cluster;
use berth_settings::{OperatorSettings, Sources};
use serde_json::{Value, json};

use crate::support::objects::{Edit, object};

const SERVICES: [&str; 6] =
    ["gateway", "pod-assignment", "queue-binding", "allocator", "device-registry", "kube-bridge"];
const ALL_KINDS: &str = "sa,cm,quota,secret,svc,pvc,pdb,netpol,deploy,ds,sts,job,clusterrole,clusterrolebinding,mutatingwebhookconfiguration";
const SWEEP: &str = "kind: Sweep, apiVersion: example.com/v1, resource: sweeps, podSets: [{template: /spec/template}]";
const MANAGED: &str = "app.kubernetes.io/managed-by=berth-operator";

fn settings() -> OperatorSettings {
    Sources::default().settings_without_servers().unwrap().operator
}

fn manager(name: &str, spec: &str) -> Value {
    object("berth.dev/v1alpha1", "GPUManager", name).spec(spec)
}

fn workload(kind: &str, name: &str) -> Value {
    object(
        if kind == "Job" { "batch/v1" } else { "apps/v1" },
        kind,
        &format!("berth-system/berth-{name}"),
    )
}

fn image_of(workload: &Value) -> &str {
    workload["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap()
}

/// Sets a workload's status as its controller would. Does nothing if the workload is missing.
async fn report(cluster: &dyn Cluster, kind: &str, name: &str, unavailable: u32) {
    let Some(live) = cluster.get(&workload(kind, name)).await.unwrap() else { return };
    let generation = &live["metadata"]["generation"];
    let wanted = live["spec"]["replicas"].as_u64().unwrap_or(3);
    let available = wanted - u64::from(unavailable);
    let status = match kind {
        "Job" => json!({"succeeded": 1}),
        "DaemonSet" => json!({
            "observedGeneration": generation, "desiredNumberScheduled": wanted, "currentNumberScheduled": wanted, "updatedNumberScheduled": wanted,
            "numberReady": available, "numberAvailable": available, "numberMisscheduled": 0,
        }),
        _ => {
            json!({"observedGeneration": generation, "replicas": wanted, "updatedReplicas": wanted, "readyReplicas": available, "availableReplicas": available})
        }
    };
    cluster.set_status(&live, status).await.unwrap();
}

async fn report_all_ready(cluster: &dyn Cluster) {
    let others = [
        ("Deployment", "nats"),
        ("StatefulSet", "postgres"),
        ("DaemonSet", "agent"),
        ("Job", "migrate"),
    ];
    for (kind, name) in SERVICES.map(|name| ("Deployment", name)).into_iter().chain(others) {
        report(cluster, kind, name, 0).await;
    }
}
