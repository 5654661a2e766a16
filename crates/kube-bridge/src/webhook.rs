//! Reconciles the webhook's match conditions, which say which pods are rejected while it is down.

use std::time::Duration;

use berth_kube::resources::WEBHOOKS;
use berth_kube::{Api, ApiError, Call, WEBHOOK_NAME, webhook_entries};
use berth_manifest::{WorkloadKinds, items};
use berth_settings::PodRouting;
use serde_json::{Value, json};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// Under the operator the bridge has no right to the configuration, and needs none.
const POLL_INTERVAL_WHILE_FORBIDDEN: Duration = Duration::from_secs(600);

/// For a configuration from `berth webhook`, which knows neither the routes nor the kinds.
pub async fn reconcile_pod_routing(api: Api, pod_routing: PodRouting, kinds: &WorkloadKinds) {
    loop {
        let pause = match write_pod_routing(&api, &pod_routing, kinds).await {
            Err(ApiError { code: 403, .. }) => POLL_INTERVAL_WHILE_FORBIDDEN,
            _ => POLL_INTERVAL,
        };
        tokio::time::sleep(pause).await;
    }
}

async fn write_pod_routing(
    api: &Api,
    pod_routing: &PodRouting,
    kinds: &WorkloadKinds,
) -> Result<(), ApiError> {
    let path = WEBHOOKS.path("", WEBHOOK_NAME);
    let Some(found) = api.find(path.clone()).await? else { return Ok(()) };
    let is_managed = found["metadata"]["labels"]["app.kubernetes.io/managed-by"].is_string();
    let entries = items(&found["webhooks"]);
    let Some(first) = entries.first().filter(|_| !is_managed) else { return Ok(()) };
    let wanted = webhook_entries(first, pod_routing, kinds);
    let conditions = |entry: &Value| [entry["matchConditions"].clone(), entry["rules"].clone()];
    if entries.iter().map(conditions).eq(wanted.iter().map(conditions)) {
        return Ok(());
    }
    let version = &found["metadata"]["resourceVersion"];
    let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": wanted});
    api.send(&Call::merge(path, patch)).await.map(drop)
}
