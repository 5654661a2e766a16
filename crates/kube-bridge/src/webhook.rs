//! Keeps the API server's list of the pods that must not pass a webhook that is away.

use std::time::Duration;

use berth_kube::resources::WEBHOOKS;
use berth_kube::{Api, ApiError, Call, WEBHOOK_NAME, webhook_entries};
use berth_manifest::items;
use berth_settings::Routes;
use serde_json::{Value, json};

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// Under the operator the bridge has no such right, and needs none.
const LOOK_WHILE_FORBIDDEN: Duration = Duration::from_secs(600);

/// For a configuration from `berth webhook`, which does not know the routes.
pub async fn keep_routes(api: Api, routes: Routes) {
    loop {
        let pause = match write_routes(&api, &routes).await {
            Err(ApiError { code: 403, .. }) => LOOK_WHILE_FORBIDDEN,
            _ => LOOK_EVERY,
        };
        tokio::time::sleep(pause).await;
    }
}

async fn write_routes(api: &Api, routes: &Routes) -> Result<(), ApiError> {
    let path = WEBHOOKS.path("", WEBHOOK_NAME);
    let Some(found) = api.find(path.clone()).await? else { return Ok(()) };
    let is_managed = found["metadata"]["labels"]["app.kubernetes.io/managed-by"].is_string();
    let entries = items(&found["webhooks"]);
    let Some(first) = entries.first().filter(|_| !is_managed) else { return Ok(()) };
    let wanted = webhook_entries(first, routes);
    let conditions = |entry: &Value| entry["matchConditions"].clone();
    if entries.iter().map(conditions).eq(wanted.iter().map(conditions)) {
        return Ok(());
    }
    let version = &found["metadata"]["resourceVersion"];
    let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": wanted});
    api.send(&Call::merge(path, patch)).await.map(drop)
}
