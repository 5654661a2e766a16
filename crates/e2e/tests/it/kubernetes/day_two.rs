//! What kubectl shows of queues that are edited, renamed and deleted.

use serde_json::json;

use crate::support::assert_mentions;
use crate::support::kube::{Kube, berth_pod, fake_node};
use crate::support::objects::*;

#[test]
fn a_bad_edit_is_refused_or_shown_and_a_deleted_queue_shows_as_terminating() {
    let Some(kube) = Kube::with_crds("") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let child = |name| guaranteed_queue(name, "gpu: 3", "parent: all");
    kube.create(&[fake_node("n", "gpu: 4"), guaranteed_queue("all", "gpu: 4", ""), child("old")]);
    kube.kubectl("wait --for condition=Ready queue/old").ok();
    let over_its_limit = child("bad").spec("limit: {nvidia.com/gpu: 1}");
    kube.kubectl_with("apply -f -", &over_its_limit.to_string()).refused(&["guaranteed"]);

    kube.patch("queue old", json!({"spec": {"limit": {"nvidia.com/gpus": 3}}}));
    let unknown = kube.until_condition("queue old", "ResourcesOffered", "NotOffered");
    assert_mentions(unknown["message"].as_str().unwrap(), &["nvidia.com/gpus"]);
    assert_eq!(unknown["observedGeneration"], 2);

    kube.create(&[berth_pod("running", "gpu: 1").in_queue("old"), child("new")]);
    kube.until_condition("queue new", "Ready", "Refused");
    assert_eq!(kube.get("queue new")["status"]["state"], "Refused");
    kube.until("the old one is in use", || {
        kube.get("queue old")["metadata"]["finalizers"].is_array()
    });
    kube.kubectl("delete queue old --wait=false").ok();
    kube.until_condition("queue old", "Ready", "Terminating");
    kube.until_condition("queue new", "Ready", "Accepted");
    kube.create(&[berth_pod("late", "gpu: 1").in_queue("old")]);
    kube.until_waits("late", &["queue \"old\""]);
    kube.remove("running");
    kube.until("it has gone", || kube.get("queue old").is_null());
    assert_eq!(kube.pods().bound(), [""; 0]);
    cluster.assert_audit_is_clean();
}
