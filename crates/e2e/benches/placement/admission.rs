//! Suspended Jobs on a real API server, with Kubernetes' own Job controller.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use berth_kube::resources::{JOB, NODE, POD, QUEUE};
use berth_kube::{Call, WatchEvent};
use berth_manifest::{items, text};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::Measurement;
use crate::kubernetes::{CALLS_AT_ONCE, send_all};
use crate::support::cluster::Spawned;
use crate::support::kube::{Kube, berth_pod, fake_node, queued_job};
use crate::support::objects::*;

const JOBS: usize = 1000;
const JOBS_OVER_QUOTA: usize = 2000;

fn create_jobs(kube: &Kube, count: usize) {
    let job = |at| {
        Call::create(JOB.path("default", ""), queued_job(&format!("j{at}"), "team", 1, "gpu: 1"))
    };
    kube.runtime.block_on(send_all(kube.api.clone(), (0..count).map(job).collect()));
}

/// The Job controller's rate limit is lifted, or it would be all that is measured.
fn lab_with_backlog() -> (Kube, Spawned) {
    let kube = Kube::with_crds("").expect("there is no Kubernetes to measure on");
    let mut command = kube.program("kube-controller-manager");
    command.args(
        "--controllers=job --leader-elect=false --secure-port=0 --concurrent-job-syncs=32"
            .split(' '),
    );
    command.args("--kube-api-qps=5000 --kube-api-burst=5000 --kubeconfig".split(' '));
    let controller =
        Spawned(command.arg(kube.variable("KUBECONFIG")).stderr(Stdio::null()).spawn().unwrap());
    let node = |at| Call::create(NODE.path("", ""), fake_node(&format!("n{at}"), "gpu: 8"));
    kube.runtime.block_on(send_all(kube.api.clone(), (0..JOBS / 8).map(node).collect()));
    kube.create(&[queue("team", "").spec("mode: Paused")]);
    create_jobs(&kube, JOBS);
    kube.until("the controller has seen every Job", || {
        let jobs = kube.send(Call::get(JOB.path("default", ""))).unwrap();
        items(&jobs["items"]).iter().all(|job| job["status"]["conditions"].is_array())
    });
    (kube, controller)
}

/// From the sending of `calls` until every Job's pod is bound.
fn jobs_per_second(kube: &Kube, calls: Vec<Call>, binds_itself: bool) -> f64 {
    let (sender, mut events) = tokio::sync::mpsc::channel(1024);
    kube.runtime.spawn(berth_kube::watch(kube.api.clone(), POD, (), sender));
    while !matches!(events.blocking_recv(), Some(((), WatchEvent::Synced))) {}
    let started = Instant::now();
    kube.runtime.spawn(send_all(kube.api.clone(), calls));
    let permits = Arc::new(Semaphore::new(CALLS_AT_ONCE));
    let mut seen = BTreeSet::new();
    let mut bound = BTreeSet::new();
    while bound.len() < JOBS {
        let Some(((), WatchEvent::Applied(pod))) = events.blocking_recv() else { continue };
        let name = text(&pod["metadata"]["name"]).to_owned();
        if pod["spec"]["nodeName"].is_string() {
            bound.insert(name);
        } else if binds_itself && seen.insert(name.clone()) {
            let binding = json!({"metadata": {"name": name}, "target": {"name": format!("n{}", (seen.len() - 1) / 8)}});
            let call = Call::create(POD.path("default", &name) + "/binding", binding);
            let api = kube.api.clone();
            let permits = permits.clone();
            kube.runtime.spawn(async move {
                let _permit = permits.acquire().await;
                api.send(&call).await.unwrap();
            });
        }
    }
    JOBS as f64 / started.elapsed().as_secs_f64()
}

fn with_bare_calls() -> f64 {
    let (kube, _controller) = lab_with_backlog();
    let resume = |at| {
        Call::merge(JOB.path("default", &format!("j{at}")), json!({"spec": {"suspend": false}}))
    };
    jobs_per_second(&kube, (0..JOBS).map(resume).collect(), true)
}

fn with_berth() -> f64 {
    let (kube, _controller) = lab_with_backlog();
    let _cluster = kube.berth(&[]);
    kube.until("every Job waits", || kube.get("queue team")["status"]["pending"] == JOBS);
    let open = Call::merge(QUEUE.path("", "team"), json!({"spec": {"mode": "Active"}}));
    jobs_per_second(&kube, vec![open], false)
}

/// The longest time that a preempted Job of 8 pods takes to run again, and then how many pods a
/// backlog over its queue's limit has. The controller has its usual rate limit.
fn preempt_and_fill() -> (f64, usize) {
    let kube = Kube::with_crds("--controllers").expect("there is no Kubernetes to measure on");
    let _cluster = kube.berth(&[]);
    kube.create(&[
        fake_node("a", "gpu: 8"),
        fake_node("b", "gpu: 8"),
        queue("team", "gpu: 8"),
        priority_class("high", 9),
    ]);
    kube.create(&[queued_job("train", "team", 8, "gpu: 1")]);
    kube.until_settled("the Job runs", |pods| pods.bound().len() == 8);
    let mut longest: f64 = 0.0;
    for _ in 0..5 {
        kube.create(&[berth_pod("urgent", "gpu: 1")
            .in_queue("team")
            .spec("priorityClassName: high")]);
        kube.until_settled("only the urgent pod is left", |pods| {
            pods.0.len() == 1 && pods.bound() == ["urgent"]
        });
        let freed = Instant::now();
        kube.remove("urgent");
        kube.until_settled("the Job runs again", |pods| pods.bound().len() == 8);
        longest = longest.max(freed.elapsed().as_secs_f64());
    }
    assert_eq!(kube.get("job train")["status"]["failed"], json!(null));
    create_jobs(&kube, JOBS_OVER_QUOTA);
    kube.until("every Job waits", || {
        kube.get("queue team")["status"]["pending"] == JOBS_OVER_QUOTA
    });
    let jobs = kube.send(Call::get(JOB.path("default", ""))).unwrap();
    assert_eq!(
        items(&jobs["items"]).iter().filter(|job| job["spec"]["suspend"] == true).count(),
        JOBS_OVER_QUOTA
    );
    (longest, kube.pods().0.len() - 8)
}

pub fn measure() -> Vec<Measurement> {
    let bare = with_bare_calls();
    let berth = with_berth();
    let (longest, pods) = preempt_and_fill();
    vec![
        Measurement::against(
            "1,000 suspended Jobs admitted and bound, against bare calls",
            (berth, bare),
            "/s",
            "0.6x",
            |ratio| ratio >= 0.6,
        ),
        Measurement {
            what: "A Job of 8 pods runs again, the slowest of five preemptions",
            measured: format!("{longest:.2} s"),
            target: "10 s",
            is_met: longest <= 10.0,
        },
        Measurement {
            what: "Pods of 2,000 Jobs over quota",
            measured: pods.to_string(),
            target: "0",
            is_met: pods == 0,
        },
    ]
}
