//! One backlog drained on a real API server: by kube-scheduler, by bare binds, and by Berth.

use std::process::Stdio;
use std::time::Instant;

use berth_kube::resources::POD;
use berth_kube::{Call, WatchEvent};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::Measurement;
use crate::cost::cpu_seconds;
use crate::support::cluster::{Cluster, Spawned};
use crate::support::dra;
use crate::support::kube::{Kube, berth_pod, creation_of, fake_node};
use crate::support::objects::{Edit, container};

const NODES: usize = 1000;
const PODS: usize = 5000;
pub const CALLS_AT_ONCE: usize = 32;

pub struct Drained {
    /// From the first bind to the last.
    pub per_second: f64,
    cpu_millis_per_pod: f64,
}

pub async fn send_all(api: berth_kube::Api, calls: Vec<Call>) {
    futures_util::stream::iter(calls)
        .for_each_concurrent(CALLS_AT_ONCE, |call| {
            let api = api.clone();
            async move {
                api.send(&call).await.unwrap();
            }
        })
        .await;
}

fn plain_backlog(nodes: usize, scheduler: &str) -> Vec<Value> {
    let node = |at| fake_node(&format!("n{at}"), "cpu: 96, memory: 768Gi, gpu: 8");
    let pod = |at| {
        berth_pod(&format!("p{at}"), "cpu: 4, memory: 16Gi, gpu: 1")
            .spec(&format!("schedulerName: {scheduler}"))
    };
    (0..nodes).map(node).chain((0..PODS).map(pod)).collect()
}

/// The GPUs are in slices, and each pod has a claim for one.
fn claiming_backlog(scheduler: &str) -> Vec<Value> {
    let nodes = (0..NODES).flat_map(|at| dra::node_with_gpus(&format!("n{at}"), 8));
    let pods = (0..PODS).map(|at| format!("p{at}")).flat_map(|name| {
        let pod = dra::pod_with_claim(&name, &name)
            .containers(&[container("main", "cpu: 4, memory: 16Gi")])
            .spec(&format!("schedulerName: {scheduler}"));
        [dra::claim(&name, dra::asking("")), pod]
    });
    [dra::gpu_class()].into_iter().chain(nodes).chain(pods).collect()
}

/// `start` returns a guard that stops the scheduler when dropped, and the scheduler's process ids.
fn drain<T>(backlog: Vec<Value>, start: impl FnOnce(&Kube) -> (T, Vec<u32>)) -> Drained {
    let kube = Kube::start("").expect("there is no Kubernetes to measure on");
    kube.runtime.block_on(send_all(kube.api.clone(), backlog.iter().map(creation_of).collect()));

    let (sender, mut events) = tokio::sync::mpsc::channel(1024);
    kube.runtime.spawn(berth_kube::watch(kube.api.clone(), POD, (), sender));
    while !matches!(events.blocking_recv(), Some(((), WatchEvent::Synced))) {}
    let watcher = std::thread::spawn(move || {
        let mut bound = std::collections::BTreeSet::new();
        let mut first = None;
        while bound.len() < PODS {
            if let Some(((), WatchEvent::Applied(pod))) = events.blocking_recv()
                && pod["spec"]["nodeName"].is_string()
            {
                bound.insert(pod["metadata"]["name"].to_string());
                first.get_or_insert_with(Instant::now);
            }
        }
        first.unwrap().elapsed().as_secs_f64()
    });
    let (_scheduler, pids) = start(&kube);
    let seconds = watcher.join().unwrap();
    Drained {
        per_second: (PODS - 1) as f64 / seconds,
        cpu_millis_per_pod: pids.into_iter().map(cpu_seconds).sum::<f64>() * 1000.0 / PODS as f64,
    }
}

/// Its rate limit is lifted.
fn start_kube_scheduler(kube: &Kube) -> (Spawned, Vec<u32>) {
    let mut command = kube.program("kube-scheduler");
    command.args("--leader-elect=false --secure-port=0 --kube-api-qps=5000 --kube-api-burst=5000 --kubeconfig".split(' '));
    let process =
        Spawned(command.arg(kube.variable("KUBECONFIG")).stderr(Stdio::null()).spawn().unwrap());
    let pids = vec![process.0.id()];
    (process, pids)
}

fn start_berth(kube: &Kube) -> (Cluster, Vec<u32>) {
    let cluster = kube.berth(&[]);
    let pids = cluster.processes().iter().map(|name| cluster.pid(name)).collect();
    (cluster, pids)
}

pub fn kube_scheduler(nodes: usize) -> Drained {
    drain(plain_backlog(nodes, "default-scheduler"), start_kube_scheduler)
}

pub fn measure_claims() -> Vec<Measurement> {
    let baseline = drain(claiming_backlog("default-scheduler"), start_kube_scheduler);
    let berth = drain(claiming_backlog("berth"), start_berth);
    vec![
        Measurement::against(
            "Binds of pods with claims, against kube-scheduler",
            (berth.per_second, baseline.per_second),
            "/s",
            "2x",
            |ratio| ratio >= 2.0,
        ),
        Measurement::against(
            "CPU for each such pod, against kube-scheduler",
            (berth.cpu_millis_per_pod, baseline.cpu_millis_per_pod),
            " ms",
            "a third",
            |ratio| ratio <= 1.0 / 3.0,
        ),
    ]
}

pub fn measure() -> Vec<Measurement> {
    let baseline = kube_scheduler(NODES);
    let bare = drain(plain_backlog(NODES, "nobody"), |kube| {
        let bind = |at: usize| {
            let binding = json!({"metadata": {"name": format!("p{at}")}, "target": {"name": format!("n{}", at / 8)}});
            Call::create(POD.path("default", &format!("p{at}")) + "/binding", binding)
        };
        (kube.runtime.spawn(send_all(kube.api.clone(), (0..PODS).map(bind).collect())), Vec::new())
    });
    let berth = drain(plain_backlog(NODES, "berth"), start_berth);
    vec![
        Measurement::against(
            "Binds on Kubernetes, against kube-scheduler",
            (berth.per_second, baseline.per_second),
            "/s",
            "2x",
            |ratio| ratio >= 2.0,
        ),
        Measurement::against(
            "The same, against bare binds",
            (berth.per_second, bare.per_second),
            "/s",
            "0.6x",
            |ratio| ratio >= 0.6,
        ),
        Measurement::against(
            "CPU for each pod, against kube-scheduler",
            (berth.cpu_millis_per_pod, baseline.cpu_millis_per_pod),
            " ms",
            "a third",
            |ratio| ratio <= 1.0 / 3.0,
        ),
    ]
}
