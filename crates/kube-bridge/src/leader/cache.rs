//! The leader's copy of the part of the ledger that mirrors Kubernetes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use berth_ledger::MirroredAllocation;
use berth_model::HashMap;
use berth_model::object::ObjectKey;
use berth_model::placement::Grant;
use serde_json::{Map, Value, json};
use uuid::Uuid;

#[derive(Default)]
pub struct LedgerCache {
    /// The digest of each stored pod, by UID.
    pub digests: HashMap<Uuid, Uuid>,
    pub allocations: HashMap<Uuid, MirroredAllocation>,
    pub objects: BTreeSet<ObjectKey>,
    /// By node, the digest of the devices that this leader has stored.
    pub device_digests: HashMap<String, Uuid>,
    /// The view's queues, classes and rules were read after the last write to the ledger.
    pub has_policies: bool,
    /// The objects that Kubernetes no longer has, each with the time of the next attempt to remove it.
    pub pending_removals: BTreeMap<ObjectKey, Instant>,
    /// The node of each running pod that has no allocation yet, because its owners are being fetched.
    pub unparsed_pods: HashMap<Uuid, String>,
    /// The nodes that are stored as unschedulable because of `unparsed_pods`.
    pub unschedulable_nodes: BTreeSet<String>,
}

impl LedgerCache {
    /// The pod's allocation, unless the pod is being evicted.
    pub fn placed(&self, pod: &Uuid) -> Option<&MirroredAllocation> {
        self.allocations.get(pod).filter(|allocation| !allocation.is_terminating)
    }
}

/// The pod's `berth.dev/devices` annotation. It has no card ids on a node without an agent, where a
/// vendor's plugin chooses the cards. A ResourceClaim's devices are in the claim.
pub fn devices_annotation(allocation: &MirroredAllocation) -> Option<String> {
    let mut grants = allocation.grants.clone();
    if !allocation.claims.is_empty() {
        let mut parsed: Vec<Grant> = serde_json::from_str(&grants).ok()?;
        parsed.retain(|grant| grant.claim.is_none());
        grants = serde_json::to_string(&parsed).ok()?;
    }
    if grants == "[]" {
        return None;
    }
    if allocation.node_has_agent {
        return Some(grants);
    }
    let mut grants: Vec<Map<String, Value>> = serde_json::from_str(&grants).ok()?;
    for grant in &mut grants {
        grant.remove("id");
    }
    Some(json!(grants).to_string())
}
