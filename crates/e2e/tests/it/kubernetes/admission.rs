//! Suspended Jobs, with Kubernetes' own Job controller.

use serde_json::json;

use crate::support::kube::{Kube, berth_pod, fake_node, queued_job};
use crate::support::objects::*;

#[test]
fn a_job_is_preempted_five_times_and_never_fails_and_a_backlog_has_no_pods() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    let cluster = kube.berth(&[]);
    kube.create(&[
        fake_node("a", "gpu: 4"),
        fake_node("b", "gpu: 4"),
        queue("team", "gpu: 8"),
        priority_class("high", 9),
    ]);
    kube.create(&[queued_job("train", "team", 8, "gpu: 1")]);
    for _ in 0..5 {
        kube.until_settled("the Job runs", |pods| pods.bound().len() == 8);
        kube.create(&[berth_pod("urgent", "gpu: 1")
            .in_queue("team")
            .spec("priorityClassName: high")]);
        kube.until_settled("only the urgent pod is left", |pods| {
            pods.0.len() == 1 && pods.bound() == ["urgent"]
        });
        assert_eq!(kube.get("job train")["spec"]["suspend"], true);
        kube.remove("urgent");
    }
    let running = kube.until_settled("the Job runs", |pods| pods.bound().len() == 8);
    assert_eq!(kube.get("job train")["status"]["failed"], json!(null));
    assert_eq!(running.annotation(running.bound()[0], "karpenter.sh/do-not-disrupt"), Some("true"));
    kube.until_described("job train", &["Admitted", "evicted for pod default/urgent"]);

    kube.create_quickly(&pods("later", 100, |name| queued_job(name, "team", 2, "gpu: 1")));
    kube.until("the backlog is counted", || kube.get("q team")["status"]["pending"] == 200);
    kube.until_condition("qb queuebinding-later-99", "Scheduled", "QueueLimit");
    assert_eq!(kube.pods().0.len(), 8);
    let warnings =
        kube.get("events --field-selector reason=QueueLimit")["items"].as_array().unwrap().len();
    assert!((1..=60).contains(&warnings), "{warnings}");

    kube.create(&[fake_node("c", "gpu: 8")]);
    kube.until("the node is known", || cluster.get("nodes").len() == 3);
    kube.patch("queue team", json!({"spec": {"limit": resources("gpu: 16")}}));
    kube.until_pods("the first four Jobs follow", |pods| pods.bound().len() == 16);
    assert_eq!(kube.get("job later-3")["spec"]["suspend"], false);
    for pod in running.bound() {
        kube.set_phase(pod, "Succeeded");
    }
    let pods = kube.until_pods("four more follow", |pods| pods.bound().len() == 24);
    assert_eq!(pods.0.len(), 24);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_job_that_arrives_running_is_not_failed_by_an_eviction() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    let cluster = kube.berth(&[]);
    let template = || berth_pod("", "gpu: 1").spec("restartPolicy: Never");
    let urgent = |name, limits| berth_pod(name, limits).spec("priorityClassName: high");
    kube.create(&[fake_node("n", "gpu: 2"), priority_class("high", 9)]);
    // The first is no gang, so it loses one pod. The second is suspended whole.
    let apart = job("work", "parallelism: 2, backoffLimit: 0", template());
    for (work, left) in [(apart.clone(), 2), (apart.in_queue("default"), 1)] {
        kube.create(&[work]);
        kube.until_settled("the Job runs", |pods| pods.bound().len() == 2);
        kube.create(&[urgent("urgent", "gpu: 1")]);
        kube.until_settled("the urgent pod runs", |pods| {
            pods.bound().contains(&"urgent") && pods.bound().len() == left
        });
        assert_eq!(kube.get("job work")["spec"]["suspend"], left == 1);
        kube.remove("urgent");
        kube.until_settled("the Job runs again", |pods| pods.bound().len() == 2);
        assert_eq!(kube.get("job work")["status"]["failed"], json!(null));
        kube.kubectl("delete job work").ok();
        kube.until_settled("its pods have gone", |pods| pods.0.is_empty());
    }
    cluster.assert_audit_is_clean();
}

#[test]
fn room_is_taken_back_from_a_job_whose_pods_do_not_come() {
    // No Job controller runs.
    let Some(kube) = Kube::with_crds("") else { return };
    let cluster = kube.berth(&[("BERTH_ADMISSION_DEADLINE", "4s")]);
    let held = queued_job("held", "default", 1, "gpu: 1").annotate("berth.dev/hold", "true");
    kube.create(&[fake_node("n", "gpu: 2"), held, queued_job("stuck", "default", 2, "gpu: 1")]);
    kube.until("it is resumed", || kube.get("job stuck")["spec"]["suspend"] == false);
    // One of its two pods comes, and must not start alone.
    let uid = kube.get("job stuck")["metadata"]["uid"].clone();
    let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "stuck", "uid": uid, "controller": true});
    let half = berth_pod("half", "gpu: 1").with(json!({"metadata": {"ownerReferences": [owner]}}));
    kube.create(&[half, berth_pod("next", "gpu: 2")]);
    kube.until_described("job stuck", &["PodsNotCreated"]);
    kube.until("it is suspended again", || kube.get("job stuck")["spec"]["suspend"] == true);
    assert_eq!(kube.pods().bound(), [""; 0]);
    kube.remove("half");
    kube.until_bound(&["next"]);
    assert_eq!(kube.get("job held")["spec"]["suspend"], true);

    let elsewhere = queued_job("elsewhere", "default", 1, "gpu: 1")
        .annotate("berth.dev/required-topology", "zone")
        .spec("template: {metadata: {labels: {berth.dev/queue-binding: loose}}}");
    kube.create(&[binding("loose", "queue: default"), elsewhere]);
    kube.until_described("job elsewhere", &["within one zone", "gang loose does not require that"]);

    kube.kubectl("delete job stuck").ok();
    kube.remove("next");
    kube.kubectl("annotate job held berth.dev/hold-").ok();
    kube.until("the other is resumed", || kube.get("job held")["spec"]["suspend"] == false);
    cluster.assert_audit_is_clean();
}
