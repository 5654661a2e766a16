//! The finalizer that keeps a deleted Queue in sight while pods run in it.

use std::time::Duration;

use berth_kube::resources::QUEUE;
use berth_kube::{Api, Call};
use berth_manifest::{items, text};
use serde_json::{Value, json};

const IN_USE: &str = "berth.dev/in-use";
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// `None` if the Queue with this `metadata` is already as wanted, or can get no more finalizers.
pub fn set_in_use(metadata: &Value, is_in_use: bool) -> Option<Call> {
    let mut finalizers = items(&metadata["finalizers"]).to_vec();
    let is_deleted = metadata["deletionTimestamp"].is_string();
    if finalizers.contains(&IN_USE.into()) == is_in_use || (is_in_use && is_deleted) {
        return None;
    }
    finalizers.retain(|finalizer| finalizer != IN_USE);
    finalizers.extend(is_in_use.then(|| IN_USE.into()));
    let patch = json!({"metadata": {"resourceVersion": metadata["resourceVersion"], "finalizers": finalizers}});
    Some(Call::merge(QUEUE.path("", text(&metadata["name"])), patch))
}

/// Berth may be stopping for good, and its CRDs must then be free to go. The next leader puts the
/// finalizers back.
pub async fn release_queues(api: &Api) {
    let release = async {
        let Ok(list) = api.send(&Call::get(QUEUE.path("", ""))).await else { return };
        let queues = items(&list["items"]).iter().map(|queue| &queue["metadata"]);
        let calls: Vec<Call> = queues.filter_map(|metadata| set_in_use(metadata, false)).collect();
        futures_util::future::join_all(calls.iter().map(|call| api.send(call))).await;
    };
    tokio::time::timeout(RELEASE_TIMEOUT, release).await.ok();
}
