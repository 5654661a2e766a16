//! The calls that reserve a ResourceClaim for a pod, and those that undo them. Each names the claim's
//! `resourceVersion`, so any later write voids it.

use berth_kube::resources::RESOURCE_CLAIM;
use berth_kube::{Api, ApiError, Call};
use berth_manifest::dra::{ClaimKey, EXTENDED_CLAIM, ResourceClaim};
use berth_manifest::text;
use berth_model::dra::DeviceResult;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::annotations::{CLAIM_FINALIZER, VOIDED_VERSION};
use crate::pod_actions::ActionResult;

fn path(key: &ClaimKey) -> String {
    RESOURCE_CLAIM.path(&key.namespace, &key.name)
}

fn set_status(key: &ClaimKey, version: &str, status: &Value) -> Call {
    let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
    Call::merge(path(key) + "/status?fieldValidation=Ignore", patch)
}

/// The claim of one attempt's extended resources. Its name is known before it exists, so a new
/// leader makes no second one.
pub fn extended_claim_key(namespace: &str, pod: &str, uid: Uuid, attempt: i32) -> ClaimKey {
    let prefix: String = pod.chars().take(200).collect();
    let prefix = prefix.trim_end_matches(['.', '-']);
    let suffix = uid.as_u128() as u32;
    ClaimKey::new(namespace, &format!("{prefix}-extended-resources-{suffix:08x}-{attempt}"))
}

pub fn extended_claim(key: &ClaimKey, pod: &str, uid: Uuid, spec: Value) -> Value {
    let owner = json!({
        "apiVersion": "v1", "kind": "Pod", "name": pod, "uid": uid,
        "controller": true, "blockOwnerDeletion": true,
    });
    let metadata = json!({
        "name": key.name,
        "annotations": {EXTENDED_CLAIM: "true"},
        "finalizers": [CLAIM_FINALIZER],
        "ownerReferences": [owner],
    });
    json!({"apiVersion": RESOURCE_CLAIM.api_version, "kind": RESOURCE_CLAIM.kind, "metadata": metadata, "spec": spec})
}

/// Tells the kubelet which claim stands for the pod's extended resources. Returns the pod's version.
pub async fn set_extended_status(
    api: &Api,
    status_path: String,
    version: &str,
    status: Value,
) -> Result<String, ApiError> {
    const FIELD: &str = "extendedResourceClaimStatus";
    let patch = json!({"metadata": {"resourceVersion": version}, "status": {FIELD: status}});
    let pod = api.send(&Call::merge(status_path, patch)).await?;
    if pod["status"][FIELD].is_null() {
        let message = "the feature gate DRAExtendedResource is off".to_owned();
        return Err(ApiError { code: 422, message });
    }
    Ok(text(&pod["metadata"]["resourceVersion"]).to_owned())
}

/// Adds a pod to a claim's consumers, and allocates the claim if need be.
pub struct Reserve {
    pub key: ClaimKey,
    /// An earlier try has had no answer, and may yet take effect.
    pub is_retry: bool,
    /// Creates the claim, or adds its finalizer.
    preparation: Option<Call>,
    version: String,
    status: Value,
}

impl Reserve {
    /// `allocation` is for a claim that has none yet.
    pub fn new(
        key: ClaimKey,
        claim: &ResourceClaim,
        (pod, uid): (&str, Uuid),
        allocation: Option<Value>,
    ) -> Self {
        let needs_finalizer =
            allocation.is_some() && !claim.finalizers.iter().any(|name| name == CLAIM_FINALIZER);
        let preparation = needs_finalizer.then(|| {
            let finalizers = [&claim.finalizers[..], &[CLAIM_FINALIZER.to_owned()]].concat();
            let metadata = json!({"resourceVersion": claim.version, "finalizers": finalizers});
            Call::merge(path(&key) + "?fieldValidation=Ignore", json!({"metadata": metadata}))
        });
        let mut consumers = claim.consumers.clone();
        consumers.push(json!({"resource": "pods", "name": pod, "uid": uid}));
        let mut status = json!({"reservedFor": consumers});
        if let Some(allocation) = allocation {
            status["allocation"] = allocation;
        }
        Self { key, is_retry: false, preparation, version: claim.version.clone(), status }
    }

    pub fn after_creating(self, claim: Value) -> Self {
        let create = Call::create(RESOURCE_CLAIM.path(&self.key.namespace, ""), claim);
        Self { preparation: Some(create), ..self }
    }

    async fn send(&self, api: &Api) -> Result<(), ApiError> {
        let version = match &self.preparation {
            Some(call) => api.version_after(call).await?,
            None => self.version.clone(),
        };
        // After a retry, a conflict could hide that the first try took effect.
        api.send_once(&set_status(&self.key, &version, &self.status)).await.map(drop)
    }
}

/// The error is the result of the pod's action.
pub async fn reserve_all(api: &Api, all: &[Reserve]) -> Result<(), ActionResult> {
    for (position, reserve) in all.iter().enumerate() {
        let Err(error) = reserve.send(api).await else { continue };
        let may_have_worked = error.code == 0 || error.code >= 500;
        let unwritten = all[position + usize::from(may_have_worked)..].iter();
        let unwritten = unwritten.filter(|it| !it.is_retry).map(|it| it.key.clone()).collect();
        return Err(ActionResult::ClaimsFailed { error, unwritten });
    }
    Ok(())
}

/// Whether each claim has these devices, and is reserved for the pod. The watch may yet have to show
/// that an earlier placement's writes were undone.
pub async fn are_reserved(
    api: &Api,
    pod: Uuid,
    claims: &[(ClaimKey, Vec<DeviceResult>)],
) -> Result<bool, ApiError> {
    for (key, results) in claims {
        let claim = ResourceClaim::read(key, &api.send(&Call::get(path(key))).await?);
        if claim.results.as_ref() != Some(results) || claim.reserved_for().all(|it| it != pod) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// How much is taken away when a pod lets go of a claim that no other pod reserves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Undo {
    /// The allocation, but only if the pod had reserved it.
    Reservation,
    Allocation,
    Object,
}

/// Sends `void_bind`, and then takes the pod out of its claims.
///
/// The claims are read first. If a later leader has bound the pod by then, `void_bind` fails, and
/// if it reserves them anew afterwards, their versions are out of date.
pub async fn release_all(
    api: &Api,
    pod: Uuid,
    claims: Vec<(ClaimKey, Undo)>,
    void_bind: Option<Call>,
) -> Result<(), ApiError> {
    let mut found = Vec::new();
    for (key, undo) in claims {
        if let Some(object) = api.find(path(&key)).await? {
            found.push((ResourceClaim::read(&key, &object), key, undo));
        }
    }
    if let Some(call) = void_bind {
        api.send(&call).await?;
    }
    for (claim, key, undo) in found {
        match release(api, pod, &key, claim, undo).await {
            Err(ApiError { code: 404, .. }) => {}
            other => other?,
        }
    }
    Ok(())
}

async fn release(
    api: &Api,
    pod: Uuid,
    key: &ClaimKey,
    claim: ResourceClaim,
    undo: Undo,
) -> Result<(), ApiError> {
    let ResourceClaim { mut version, mut finalizers, consumers, results, .. } = claim;
    let (of_pod, others): (Vec<_>, Vec<_>) =
        consumers.into_iter().partition(|consumer| consumer["uid"] == json!(pod));
    let is_reserved = !of_pod.is_empty();
    let is_freed =
        others.is_empty() && (is_reserved || undo != Undo::Reservation || results.is_none());
    if is_freed && results.is_some() {
        let status = json!({"allocation": null, "reservedFor": null, "devices": null});
        version = api.version_after(&set_status(key, &version, &status)).await?;
    } else if is_reserved {
        let status = json!({"reservedFor": others});
        return api.send(&set_status(key, &version, &status)).await.map(drop);
    }
    finalizers.retain(|name| !is_freed || name != CLAIM_FINALIZER);
    // The annotation changes the version even if nothing else does.
    let metadata = json!({
        "resourceVersion": version,
        "finalizers": finalizers,
        "annotations": {VOIDED_VERSION: version},
    });
    version = api.version_after(&Call::merge(path(key), json!({"metadata": metadata}))).await?;
    if is_freed && undo == Undo::Object {
        let options = json!({"preconditions": {"resourceVersion": version}});
        api.send(&Call::delete(path(key), options)).await?;
    }
    Ok(())
}
