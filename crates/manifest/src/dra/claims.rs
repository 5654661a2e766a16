//! A ResourceClaim, with what Kubernetes says is allocated to it.

use std::collections::BTreeSet;

use berth_model::constraints::NodeSelectorTerm;
use berth_model::dra::{ClaimAllocation, DeviceId, DeviceResult, NodeDevices};
use berth_model::error::FieldError;
use berth_model::quantity::Quantity;
use serde_json::Value;
use uuid::Uuid;

use super::nodes::digest_of;
use super::requests::Requests;
use super::slices::PoolKey;
use crate::constraints::terms_in;
use crate::json::{items, text};

/// The annotation on the claim that stands for a pod's extended resources.
pub const EXTENDED_CLAIM: &str = "resource.kubernetes.io/extended-resource-claim";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimKey {
    pub namespace: String,
    pub name: String,
}

impl ClaimKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

pub struct ResourceClaim {
    /// For a claim in a file that has no UID, a digest of its name.
    pub uid: Uuid,
    pub version: String,
    /// The controlling owner's UID.
    pub owner: Option<Uuid>,
    pub is_being_deleted: bool,
    pub is_for_extended_resources: bool,
    pub finalizers: Vec<String>,
    /// `status.reservedFor`.
    pub consumers: Vec<Value>,
    /// Sorted. `None` while the claim is not allocated.
    pub results: Option<Vec<DeviceResult>>,
    pub(super) node_selector: Vec<NodeSelectorTerm>,
    pub(super) spec: Value,
}

/// The request or subrequest of a claim's spec that a result names.
pub(super) fn request_in<'a>(spec: &'a Value, name: &str) -> &'a Value {
    let named = |list: &'a Value, name: &str| {
        items(list).iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
    };
    let requests = &spec["devices"]["requests"];
    match name.split_once('/') {
        Some((request, subrequest)) => {
            named(&named(requests, request)["firstAvailable"], subrequest)
        }
        None => &named(requests, name)["exactly"],
    }
}

fn result(spec: &Value, given: &Value) -> DeviceResult {
    let request = text(&given["request"]);
    let consumed = given["consumedCapacity"].as_object().into_iter().flatten().map(|(name, it)| {
        let text = it.as_str().map_or_else(|| it.to_string(), str::to_owned);
        (name.as_str(), text.parse().map_or(0, Quantity::micros))
    });
    DeviceResult {
        request: request.to_owned(),
        device: DeviceId::new(text(&given["driver"]), text(&given["pool"]), text(&given["device"])),
        class: text(&request_in(spec, request)["deviceClassName"]).to_owned(),
        has_admin_access: given["adminAccess"] == true,
        share: given["shareID"].is_string().then(|| consumed.collect()),
    }
}

impl ResourceClaim {
    /// An allocation is read even if the spec cannot be, since its devices are taken all the same.
    pub fn read(key: &ClaimKey, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let allocation = &object["status"]["allocation"];
        let results = allocation.is_object().then(|| {
            let given = items(&allocation["devices"]["results"]).iter();
            let mut results: Vec<_> = given.map(|given| result(&object["spec"], given)).collect();
            results.sort();
            results
        });
        let owner = items(&metadata["ownerReferences"]).iter().find(|it| it["controller"] == true);
        let uid = text(&metadata["uid"]).parse();
        Self {
            uid: uid.unwrap_or_else(|_| digest_of(&(&key.namespace, &key.name))),
            version: text(&metadata["resourceVersion"]).to_owned(),
            owner: owner.and_then(|owner| text(&owner["uid"]).parse().ok()),
            is_being_deleted: metadata["deletionTimestamp"].is_string(),
            is_for_extended_resources: metadata["annotations"][EXTENDED_CLAIM] == "true",
            finalizers: items(&metadata["finalizers"]).iter().map(|it| text(it).into()).collect(),
            consumers: items(&object["status"]["reservedFor"]).to_vec(),
            results,
            // A selector that cannot be read matches no node.
            node_selector: terms_in(&allocation["nodeSelector"]["nodeSelectorTerms"])
                .unwrap_or_else(|_| vec![NodeSelectorTerm::default()]),
            spec: object["spec"].clone(),
        }
    }

    pub(super) fn requests(&self) -> Result<Requests, FieldError> {
        Requests::read(&self.spec).map_err(|error| error.under("spec"))
    }

    pub(super) fn pools(&self) -> BTreeSet<PoolKey> {
        self.results.iter().flatten().map(|result| PoolKey::of(&result.device)).collect()
    }

    pub(super) fn has_device_of(&self, node: &NodeDevices) -> bool {
        self.results.iter().flatten().any(|result| node.position(&result.device).is_some())
    }

    /// The allocation, as a node books it when no pod is charged for it.
    pub fn booking(&self) -> Option<ClaimAllocation> {
        let results = self.results.clone()?;
        Some(ClaimAllocation { shared: Some(self.uid), results, ..ClaimAllocation::default() })
    }

    /// The UID of each consumer.
    pub fn reserved_for(&self) -> impl Iterator<Item = Uuid> {
        self.consumers.iter().map(|consumer| text(&consumer["uid"]).parse().unwrap_or_default())
    }
}
