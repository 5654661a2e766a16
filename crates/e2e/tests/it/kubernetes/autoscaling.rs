//! What an autoscaler would see. None runs here.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::foreign::crd;
use crate::support::Pods;
use crate::support::kube::{Kube, berth_pod, fake_node, queued_job};
use crate::support::objects::*;

fn with_reason<'p>(pods: &'p Pods, reason: &str) -> Vec<&'p str> {
    let found = pods.0.iter().filter(|pod| pod["status"]["conditions"][0]["reason"] == reason);
    found.map(|pod| pod["metadata"]["name"].as_str().unwrap()).collect()
}

#[test]
fn an_autoscaler_sees_only_what_the_limit_admits_and_keeps_cleared_room() {
    let Some(kube) = Kube::with_crds("") else { return };
    let definition = crd("autoscaling.x-k8s.io", "v1", "ProvisioningRequest");
    kube.define(&[definition]);
    let flavors = "flavors: [{nodeLabels: {pool: gpu}}]";
    kube.create(&[
        fake_node("n", "gpu: 1"),
        queue("pods", "gpu: 4"),
        queue("jobs", "gpu: 4").spec(flavors),
        priority_class("high", 9),
    ]);
    kube.create(&[berth_pod("holder", "gpu: 1").on("n")]);
    let member = |name: &str| berth_pod(name, "gpu: 1").in_queue("pods");
    kube.create(
        &[
            gang("a", 3, "queue: pods", member),
            gang("b", 3, "queue: pods", member),
            pods("c", 20, member),
        ]
        .concat(),
    );
    kube.create(&pods("job", 2, |name| queued_job(name, "jobs", 3, "gpu: 1")));
    let _cluster = kube.berth(&[("BERTH_KUBECONFIG", &kube.bridge_kubeconfig(json!({})))]);

    kube.until_pods("one whole gang and one pod are within the limit", |pods| {
        with_reason(pods, "Unschedulable") == ["a-0", "a-1", "a-2", "c-0"]
            && with_reason(pods, "QueueLimit").len() == 22
    });
    let requests = || kube.get("provisioningrequests")["items"].as_array().unwrap().clone();
    kube.until("nodes are asked for", || !requests().is_empty());
    let [request] = <[Value; 1]>::try_from(requests()).unwrap();
    assert_eq!(request["metadata"]["ownerReferences"][0]["name"], "job-0");
    let pod_set = &request["spec"]["podSets"][0];
    assert_eq!(pod_set["count"], 3);
    let template =
        kube.get(&format!("podtemplate {}", pod_set["podTemplateRef"]["name"].as_str().unwrap()));
    assert_eq!(template["template"]["spec"]["nodeSelector"], json!({"pool": "gpu"}));
    assert_eq!(
        template["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"],
        "1"
    );

    let failed = json!({"type": "Failed", "status": "True", "message": "out of stock", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let name = request["metadata"]["name"].as_str().unwrap();
    kube.patch(&format!("provisioningrequest {name}"), json!({"status": {"conditions": [failed]}}));
    kube.until_described("job job-0", &["FailedScaleUp", "out of stock"]);
    kube.until("nodes are asked for again", || {
        matches!(&requests()[..], [again] if again["metadata"]["uid"] != request["metadata"]["uid"])
    });
    assert_eq!(kube.get("podtemplates")["items"][0]["template"], template["template"]);

    kube.create(&[berth_pod("urgent", "gpu: 1").spec("priorityClassName: high")]);
    kube.until_pods("it is nominated", |pods| {
        pods.get("urgent")["status"]["nominatedNodeName"] == "n"
    });
    let is_kept = || {
        kube.get("node n")["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/scale-down-disabled"]
            == "true"
    };
    kube.until("the node is kept", is_kept);
    kube.kubectl("delete pods -l berth.dev/queue=pods").ok();
    kube.remove("holder");
    kube.until_bound(&["urgent"]);
    kube.until("the node is let go", || !is_kept());

    kube.create(&[fake_node("new", "gpu: 3").label("pool", "gpu")]);
    kube.until("the Job is resumed", || kube.get("job job-0")["spec"]["suspend"] == false);
    kube.until("nothing more is asked for", || {
        requests().is_empty() && kube.get("podtemplates")["items"] == json!([])
    });
}

#[test]
fn with_no_provisioning_request_a_job_within_its_limit_is_resumed_for_the_autoscaler_to_see() {
    let Some(kube) = Kube::with_crds("--controllers") else { return };
    kube.create(&[fake_node("n", "gpu: 2"), queue("jobs", "gpu: 4")]);
    kube.create(&pods("job", 2, |name| queued_job(name, "jobs", 3, "gpu: 1")));
    let cluster = kube.berth(&[("BERTH_RESUME_FOR_AUTOSCALER", "true")]);

    let pods = kube.until_pods("a whole Job is unschedulable", |pods| {
        with_reason(pods, "Unschedulable").len() == 3
    });
    assert_eq!((pods.0.len(), pods.bound().len()), (3, 0));
    kube.until_described("job job-0", &["resumed with no room booked"]);
    kube.until_condition("qb queuebinding-job-1", "Scheduled", "QueueLimit");

    cluster.signal("kube-bridge", Signal::KILL);
    kube.create(&[fake_node("new", "gpu: 8")]);
    let running = kube.until_pods("the Job runs", |pods| pods.bound().len() == 3);
    assert_eq!(running.bound(), with_reason(&pods, "Unschedulable"));
    assert_eq!(kube.get("job job-1")["spec"]["suspend"], true);
    cluster.assert_audit_is_clean();
}
