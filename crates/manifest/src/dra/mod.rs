//! The objects of Dynamic Resource Allocation, and what they make of a node and of a pod.

mod claims;
mod nodes;
mod pods;
mod requests;
mod slices;
mod status;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::HashMap;
use berth_model::dra::{Alternative, ClaimAllocation, Estimate, NodeDevices, estimate};
use berth_model::error::FieldError;
use berth_model::names;
use parking_lot::Mutex;
use serde_json::Value;

pub use self::claims::{ClaimKey, EXTENDED_CLAIM, ResourceClaim};
use self::nodes::Pools;
pub(crate) use self::nodes::digest_of;
pub use self::pods::{ClaimReferences, ResolvedClaims};
use self::requests::{DeviceClass, Requests};
use self::slices::{PoolKey, Slice, TaintRule};
pub use self::status::{extended_claim_spec, extended_claim_status};
use crate::json::text;
use crate::syntax::quoted;

pub const RESOURCE_CLAIM: &str = "ResourceClaim";
pub const CLAIM_TEMPLATE: &str = "ResourceClaimTemplate";
pub const DEVICE_CLASS: &str = "DeviceClass";
const RESOURCE_SLICE: &str = "ResourceSlice";
pub const TAINT_RULE: &str = "DeviceTaintRule";
pub const KINDS: [&str; 5] =
    [RESOURCE_CLAIM, CLAIM_TEMPLATE, DEVICE_CLASS, RESOURCE_SLICE, TAINT_RULE];

/// Past this many, the estimates are worked out again as pods need them.
const ESTIMATES_KEPT: usize = 10_000;
/// The same, when a device changes. Each estimate reads every node, and most are of pods long gone.
const ESTIMATES_RENEWED: usize = 64;

/// After a change, [`Self::refresh`] must be called before a node or a pod is decoded.
#[derive(Default)]
pub struct DeviceObjects {
    /// Set where the objects are a cluster's, and not a file's.
    pub has_every_slice: bool,
    classes: BTreeMap<String, Result<DeviceClass, FieldError>>,
    templates: HashMap<ClaimKey, Result<Requests, FieldError>>,
    claims: HashMap<ClaimKey, ResourceClaim>,
    /// The allocated claims that have devices of each pool.
    claims_by_pool: HashMap<PoolKey, BTreeSet<ClaimKey>>,
    /// The allocated claims that no pod accounts for, so that their nodes must.
    held: BTreeSet<ClaimKey>,
    pools: Pools,
    /// By node, its devices with what is held of them.
    nodes: HashMap<String, Arc<NodeDevices>>,
    pools_with_new_holds: BTreeSet<PoolKey>,
    /// By an alternative that has no name, count or estimate.
    estimates: Mutex<HashMap<Alternative, Estimate>>,
    /// Pods may have estimates that are no longer here to be compared.
    has_dropped_estimates: bool,
}

/// What a refresh has changed.
#[derive(Default)]
pub struct Refreshed {
    pub nodes: BTreeSet<String>,
    /// Pods with claims must be decoded again.
    pub has_new_estimates: bool,
    /// So must pods with extended resources.
    pub has_new_class_estimates: bool,
}

/// An extended resource makes such a request.
fn is_class_alone(alternative: &Alternative) -> bool {
    alternative.selectors.is_empty() && alternative.capacity.is_empty()
}

fn key_of(object: &Value) -> ClaimKey {
    let metadata = &object["metadata"];
    let namespace = Some(text(&metadata["namespace"])).filter(|given| !given.is_empty());
    ClaimKey::new(namespace.unwrap_or(names::DEFAULT_NAMESPACE), text(&metadata["name"]))
}

/// What is wrong with an object in a file, or else the warnings about it.
pub fn check(object: &Value) -> Result<Vec<FieldError>, FieldError> {
    let kind = text(&object["kind"]);
    let version = text(&object["apiVersion"]);
    if kind != TAINT_RULE && !["resource.k8s.io/v1", "resource.k8s.io/v1beta2"].contains(&version) {
        let cause = format!("is {}, not \"resource.k8s.io/v1\"", quoted(version));
        return Err(FieldError::new("apiVersion", cause));
    }
    crate::syntax::check_name("metadata.name", text(&object["metadata"]["name"]))?;
    let mut warnings = Vec::new();
    let in_spec = |error: FieldError| error.under("spec");
    let spec = &object["spec"];
    match kind {
        RESOURCE_CLAIM => drop(Requests::read(spec).map_err(in_spec)?),
        CLAIM_TEMPLATE => drop(Requests::read(&spec["spec"]).map_err(|it| it.under("spec.spec"))?),
        DEVICE_CLASS => drop(DeviceClass::read(object)?),
        RESOURCE_SLICE => drop(Slice::read(spec, &mut warnings).map_err(in_spec)?),
        _ => drop(TaintRule::read(spec).map_err(in_spec)?),
    }
    Ok(warnings.into_iter().map(in_spec).collect())
}

impl DeviceObjects {
    /// Adds or replaces an object of one of [`KINDS`]. A slice or a rule that cannot be read is left out.
    pub fn insert(&mut self, object: &Value) -> Result<(), FieldError> {
        let key = key_of(object);
        let spec = &object["spec"];
        match text(&object["kind"]) {
            RESOURCE_CLAIM => self.set_claim(key.clone(), Some(ResourceClaim::read(&key, object))),
            CLAIM_TEMPLATE => drop(self.templates.insert(key, Requests::read(&spec["spec"]))),
            DEVICE_CLASS => {
                let class = DeviceClass::read(object);
                self.pools.set_class(&key.name, class.as_ref().ok().map(|it| it.selectors.clone()));
                self.classes.insert(key.name, class);
            }
            RESOURCE_SLICE => {
                self.pools.set_slice(&key.name, None);
                self.pools.set_slice(&key.name, Some(Slice::read(spec, &mut Vec::new())?));
            }
            _ => self.pools.set_taint_rule(&key.name, TaintRule::read(spec)?),
        }
        Ok(())
    }

    pub fn remove(&mut self, kind: &str, namespace: &str, name: &str) {
        let key = ClaimKey::new(namespace, name);
        match kind {
            RESOURCE_CLAIM => self.set_claim(key, None),
            CLAIM_TEMPLATE => drop(self.templates.remove(&key)),
            DEVICE_CLASS => {
                self.pools.set_class(name, None);
                self.classes.remove(name);
            }
            RESOURCE_SLICE => self.pools.set_slice(name, None),
            _ => self.pools.set_taint_rule(name, None),
        }
    }

    fn set_claim(&mut self, key: ClaimKey, claim: Option<ResourceClaim>) {
        let was_held = self.held.contains(&key);
        self.set_held(&key, false);
        for pool in self.claims.remove(&key).iter().flat_map(ResourceClaim::pools) {
            if let Some(claims) = self.claims_by_pool.get_mut(&pool) {
                claims.remove(&key);
                if claims.is_empty() {
                    self.claims_by_pool.remove(&pool);
                }
            }
        }
        let Some(claim) = claim else { return };
        for pool in claim.pools() {
            self.claims_by_pool.entry(pool).or_default().insert(key.clone());
        }
        self.claims.insert(key.clone(), claim);
        self.set_held(&key, was_held);
    }

    pub fn claim(&self, key: &ClaimKey) -> Option<&ResourceClaim> {
        self.claims.get(key)
    }

    pub fn allocated_claims(&self) -> impl Iterator<Item = &ClaimKey> {
        self.claims.iter().filter(|(_, claim)| claim.results.is_some()).map(|(key, _)| key)
    }

    /// Makes an allocated claim part of its node's inventory, or takes it out again.
    pub fn set_held(&mut self, key: &ClaimKey, is_held: bool) {
        let Some(claim) = self.claims.get(key).filter(|claim| claim.results.is_some()) else {
            return;
        };
        if if is_held { self.held.insert(key.clone()) } else { self.held.remove(key) } {
            self.pools_with_new_holds.extend(claim.pools());
        }
    }

    pub fn is_held(&self, key: &ClaimKey) -> bool {
        self.held.contains(key)
    }

    /// The allocated claims that have some device of `node`.
    pub fn claims_on(&self, node: &str) -> BTreeSet<&ClaimKey> {
        let Some(devices) = self.pools.devices_of(node) else { return BTreeSet::new() };
        let of_pools = self.pools.of_node(node).filter_map(|pool| self.claims_by_pool.get(pool));
        of_pools.flatten().filter(|key| self.claims[*key].has_device_of(devices)).collect()
    }

    /// Whether the claim has devices of some node, and none of `node`.
    pub fn is_on_another_node(&self, key: &ClaimKey, node: &str) -> bool {
        let Some(claim) = self.claims.get(key) else { return false };
        let is_on =
            |node: &str| self.pools.devices_of(node).is_some_and(|it| claim.has_device_of(it));
        let nodes_of_pools = || claim.pools().into_iter().flat_map(|it| self.pools.nodes_of(&it));
        !is_on(node) && nodes_of_pools().any(|other| is_on(&other))
    }

    pub fn refresh(&mut self) -> Refreshed {
        let (mut nodes, has_new_devices) = self.pools.refresh();
        for pool in std::mem::take(&mut self.pools_with_new_holds) {
            nodes.extend(self.pools.nodes_of(&pool));
        }
        nodes.retain(|node| {
            let new = self.pools.devices_of(node).map(|devices| {
                let held = self.claims_on(node).into_iter().filter(|key| self.held.contains(key));
                let held: Vec<ClaimAllocation> =
                    held.filter_map(|key| self.claims[key].booking()).collect();
                match held[..] {
                    [] => devices.clone(),
                    _ => Arc::new(NodeDevices { held, ..NodeDevices::clone(devices) }),
                }
            });
            let old = match new.clone() {
                Some(new) => self.nodes.insert(node.clone(), new),
                None => self.nodes.remove(node),
            };
            old != new
        });
        let kept = if has_new_devices { ESTIMATES_RENEWED } else { ESTIMATES_KEPT };
        if self.estimates.get_mut().len() > kept {
            self.estimates.get_mut().retain(|alternative, _| is_class_alone(alternative));
            self.has_dropped_estimates = true;
        }
        let mut refreshed = Refreshed { nodes, ..Refreshed::default() };
        if has_new_devices {
            refreshed.has_new_estimates = std::mem::take(&mut self.has_dropped_estimates);
            let mut estimates = self.estimates.lock();
            for (alternative, known) in estimates.iter_mut() {
                let new = self.estimate_anew(alternative);
                if std::mem::replace(known, new) != *known {
                    refreshed.has_new_estimates = true;
                    refreshed.has_new_class_estimates |= is_class_alone(alternative);
                }
            }
        }
        refreshed
    }

    pub fn devices_of(&self, node: &str) -> Option<&Arc<NodeDevices>> {
        self.nodes.get(node)
    }

    /// An input without slices may be meant for a running cluster, which has its own.
    fn are_slices_unknown(&self) -> bool {
        !self.has_every_slice && self.pools.all_local().next().is_none()
    }

    fn estimate_anew(&self, alternative: &Alternative) -> Estimate {
        estimate(alternative, self.pools.all_local(), self.pools.remote())
    }

    fn estimate(&self, alternative: &Alternative) -> Estimate {
        let key = Alternative {
            name: String::new(),
            count: Default::default(),
            tolerations: Vec::new(),
            ..alternative.clone()
        };
        let mut estimates = self.estimates.lock();
        estimates.entry(key).or_insert_with_key(|key| self.estimate_anew(key)).clone()
    }
}
