//! A bridge that dies, an API server that restarts, and one that refuses.

use rustix::process::Signal;
use serde_json::json;

use crate::support::cluster::{Cluster, send};
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

const MEMBERS: usize = 160;

/// Has the API server refuse this subresource of the pods named `pod`.
fn refuse(kube: &Kube, subresource: &str, pod: &str) {
    let policy = object("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", "refuse").spec(&format!(
        "matchConstraints: {{resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods/{subresource}, configmaps]}}]}},
         validations: [{{expression: \"request.name != '{pod}'\", message: not this one}}]"
    ));
    let binding =
        object("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding", "refuse");
    kube.create(&[policy, binding.spec("policyName: refuse, validationActions: [Deny]")]);
    until_refused(kube, pod);
}

/// The policy also covers ConfigMaps, so that a dry run can show that it is enforced.
fn until_refused(kube: &Kube, pod: &str) {
    kube.until("the policy is enforced", || {
        let tried = kube.kubectl(&format!("create configmap {pod} --dry-run=server"));
        tried.stderr.contains("not this one")
    });
}

fn assert_ledger_matches(kube: &Kube, cluster: &Cluster) {
    let in_kubernetes = kube.pods();
    let in_ledger = cluster.pods();
    assert_eq!(in_kubernetes.bound(), in_ledger.running());
    assert!(
        in_kubernetes.bound().iter().all(|name| in_kubernetes.node(name) == in_ledger.node(name))
    );
    assert_eq!(cluster.status()["gpus"]["allocated"], in_kubernetes.bound().len() as f64);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_gang_is_bound_whole_through_a_killed_bridge_a_frozen_one_and_a_restarted_api_server() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[]);
    let mut standby = cluster.command("serve kube-bridge");
    standby
        .env("BERTH_KUBECONFIG", kube.variable("KUBECONFIG"))
        .env("BERTH_INSTANCE", "standby")
        .stderr(std::process::Stdio::null());
    kube.create_quickly(&pods("n", 3 * MEMBERS / 8, |name| fake_node(name, "gpu: 8")));
    for (round, name) in ["killed", "restarted", "frozen"].into_iter().enumerate() {
        let _standby =
            (name == "frozen").then(|| crate::support::cluster::Spawned(standby.spawn().unwrap()));
        // One member is refused meanwhile, so that the gang is certainly half bound at the fault.
        let refused = format!("{name}-{}", MEMBERS / 2);
        refuse(&kube, "binding", &refused);
        let objects = gang(name, MEMBERS, "", |pod| berth_pod(pod, "gpu: 1"));
        kube.create_quickly(&objects[1..]);
        kube.create(&objects[..1]);
        let binding = berth_kube::resources::POD.path("default", &format!("{name}-0"));
        crate::support::eventually("binds have begun", || {
            kube.send(berth_kube::Call::get(binding.clone()))
                .ok()
                .filter(|pod| pod["spec"]["nodeName"].is_string())
        });
        let frozen = (name == "frozen").then(|| cluster.signal("kube-bridge", Signal::STOP));
        if name == "killed" {
            cluster.signal("kube-bridge", Signal::KILL);
        } else if name == "restarted" {
            kube.lab("restart", &["apiserver"]);
            // An API server that starts can miss the deletion of a policy that it is compiling, and
            // then goes on enforcing it.
            until_refused(&kube, &refused);
        }
        kube.kubectl("delete validatingadmissionpolicy,validatingadmissionpolicybinding refuse")
            .ok();
        kube.until_pods(&format!("the whole gang {name:?} is bound"), |pods| {
            pods.bound().len() == (round + 1) * MEMBERS
        });
        if let Some(pid) = frozen {
            assert_eq!(cluster.status()["kubernetes"]["bridge"], "standby");
            send(pid, Signal::CONT);
            kube.until("the old bridge steps down", || {
                cluster.log("kube-bridge").contains("no longer acting")
            });
        }
        assert_ledger_matches(&kube, &cluster);
    }
}

#[test]
fn a_gang_that_cannot_be_bound_whole_is_evicted_and_requeued() {
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[("BERTH_BIND_DEADLINE", "2s")]);
    refuse(&kube, "binding", "g-2");
    kube.create(
        &[vec![fake_node("n", "gpu: 3")], gang("g", 3, "", |name| berth_pod(name, "gpu: 1"))]
            .concat(),
    );
    kube.until_pods("the two that were bound are evicted", |pods| {
        pods.terminating() == ["g-0", "g-1"]
    });
    kube.until_described("pod g-2", &["FailedBinding", "not this one", "was taken back"]);
    kube.remove("g-0 g-1");
    kube.until_waits("g-2", &["3"]);
    // The deletions reach the ledger a little later.
    cluster.until_running(&[]);
    assert_ledger_matches(&kube, &cluster);

    kube.kubectl("delete validatingadmissionpolicybinding refuse").ok();
    kube.until("the policy has gone", || {
        kube.kubectl("create configmap g-2 --dry-run=server").code == Some(0)
    });
    kube.create(&pods("g", 2, |name| berth_pod(name, "gpu: 1").in_gang("g")));
    kube.until_bound(&["g-0", "g-1", "g-2"]);
    assert_ledger_matches(&kube, &cluster);
}

#[test]
fn a_refused_eviction_stops_the_rest_and_releases_the_reservation() {
    let Some(kube) = Kube::start("") else { return };
    let cluster = kube.berth(&[]);
    refuse(&kube, "eviction", "low-1");
    kube.create(&[
        fake_node("n", "gpu: 2"),
        priority_class("high", 10),
        berth_pod("low-0", "gpu: 1"),
        berth_pod("low-1", "gpu: 1"),
    ]);
    kube.until_bound(&["low-0", "low-1"]);
    kube.create(&[berth_pod("high", "gpu: 2").spec("priorityClassName: high")]);
    kube.until("the preemption is called off", || {
        cluster.log("kube-bridge").contains("called off")
    });
    let pods = kube.until_waits("high", &["nvidia.com/gpu"]);
    assert_eq!(pods.terminating(), [""; 0]);
    assert_eq!(cluster.count("SELECT (SELECT count(*) FROM holds) + (SELECT count(*) FROM claims WHERE state <> 'placed')"), 0);
    assert_ledger_matches(&kube, &cluster);

    kube.patch("pod low-1 --subresource status", json!({"status": {"phase": "Succeeded"}}));
    kube.until_pods("the other goes after all", |pods| pods.terminating() == ["low-0"]);
}

/// The server always fails, so the elapsed time is at least the sum of the watch's pauses.
#[test]
fn a_watch_that_keeps_failing_pauses_longer_each_time() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let config = format!(
        "{{current-context: c, contexts: [{{name: c, context: {{cluster: c}}}}], clusters: [{{name: c, cluster: {{server: 'http://{}'}}}}]}}",
        listener.local_addr().unwrap()
    );
    let failing =
        axum::Router::new().fallback(async || axum::http::StatusCode::INTERNAL_SERVER_ERROR);
    runtime.spawn(axum::serve(listener, failing).into_future());
    let api = runtime.block_on(berth_kube::Api::from_text(&config)).unwrap();
    let (sender, mut events) = tokio::sync::mpsc::channel(1);
    let began = std::time::Instant::now();
    runtime.spawn(berth_kube::watch(api, berth_kube::resources::POD, (), sender));
    for _ in 0..6 {
        assert!(matches!(events.blocking_recv(), Some(((), berth_kube::WatchEvent::Failed(_)))));
    }
    assert!(began.elapsed().as_millis() >= 100 + 200 + 400 + 800 + 1600);
}
