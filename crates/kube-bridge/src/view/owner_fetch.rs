//! Reads an owner whose kind is not watched.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use berth_kube::resources::resource;
use berth_kube::{Api, ApiError};
use berth_manifest::text;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIResource, APIResourceList};
use serde::Deserialize;
use serde_json::Value;

use super::owners::{FetchedOwner, OwnerRef};

/// Gives up after a few retries, so that one unavailable API cannot keep other owners from being read.
pub async fn fetch_owner(api: Api, namespace: String, owner: OwnerRef) -> FetchedOwner {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(200))
        .with_max_delay(Duration::from_secs(5))
        .with_max_times(6);
    let fetch = || get_owner(&api, &namespace, &owner);
    let result = fetch.retry(backoff).when(ApiError::is_transient).await;
    FetchedOwner { namespace, owner, result }
}

/// Finds the owner's resource by discovery, since a reference names only the kind.
async fn get_owner(
    api: &Api,
    namespace: &str,
    owner: &OwnerRef,
) -> Result<Option<Value>, ApiError> {
    let Some(discovery) = api.find(resource(&owner.api_version, "", "").path("", "")).await? else {
        return Ok(None);
    };
    let served = APIResourceList::deserialize(&discovery).unwrap_or_default().resources;
    let is_of_kind =
        |served: &&APIResource| served.kind == owner.kind && !served.name.contains('/');
    let Some(found) = served.iter().find(is_of_kind) else { return Ok(None) };
    let namespace = if found.namespaced { namespace } else { "" };
    let path = resource(&owner.api_version, &owner.kind, &found.name).path(namespace, &owner.name);
    let object = api.find(path).await?;
    Ok(object.filter(|object| text(&object["metadata"]["uid"]).parse() == Ok(owner.uid)))
}
