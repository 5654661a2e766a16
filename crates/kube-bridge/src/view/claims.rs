//! Which pods use which ResourceClaims, and what a change of a claim, a class or a slice affects.

use berth_kube::resources::RESOURCE_CLAIM;
use berth_kube::sources::SourceKind;
use berth_manifest::dra::{self, ClaimKey, ClaimReferences, ResolvedClaims};
use berth_model::reason::{Cause, Reason};
use berth_model::{HashMap, HashSet};
use serde_json::Value;
use uuid::Uuid;

use super::{Pod, View};

#[derive(Default)]
pub struct Claims {
    /// The unfinished pods that refer to each claim.
    users: HashMap<ClaimKey, HashSet<Uuid>>,
    /// The claims that have changed, or whose pods have.
    pub changed: HashSet<ClaimKey>,
    /// The claims that have been deleted.
    pub deleted: Vec<ClaimKey>,
    /// A class or a right has changed, so every unbound pod must be parsed again.
    pub(super) are_pods_stale: bool,
    changed_templates: HashSet<ClaimKey>,
}

impl Claims {
    pub fn users_of(&self, key: &ClaimKey) -> impl Iterator<Item = Uuid> {
        self.users.get(key).into_iter().flatten().copied()
    }

    pub(super) fn replace_pod(&mut self, uid: Uuid, before: Option<&Pod>, after: Option<&Pod>) {
        for key in before.iter().flat_map(|pod| pod.claims.keys()) {
            self.changed.insert(key.clone());
            if self.users.get_mut(key).is_some_and(|users| users.remove(&uid) && users.is_empty()) {
                self.users.remove(key);
            }
        }
        let unfinished = after.filter(|pod| pod.outcome.is_none());
        for key in unfinished.iter().flat_map(|pod| pod.claims.keys()) {
            self.changed.insert(key.clone());
            self.users.entry(key.clone()).or_default().insert(uid);
        }
    }
}

impl View {
    /// `object` is `None` for a deletion.
    pub(super) fn apply_device_object(&mut self, kind: &str, key: ClaimKey, object: Option<Value>) {
        let devices = &mut self.related.devices;
        let what_pods_see = |devices: &dra::DeviceObjects| {
            let claim = devices.claim(&key)?;
            Some((claim.uid, claim.owner, claim.is_being_deleted, claim.results.clone()))
        };
        let before = what_pods_see(devices);
        match &object {
            Some(object) => {
                if let Err(error) = devices.insert(object) {
                    tracing::warn!("{kind} {} is left out: {error}", key.name);
                }
            }
            None => devices.remove(kind, &key.namespace, &key.name),
        }
        if kind != RESOURCE_CLAIM.kind {
            self.claims.are_pods_stale |= kind == dra::DEVICE_CLASS;
            if kind == dra::CLAIM_TEMPLATE {
                self.claims.changed_templates.insert(key);
            }
            return;
        }
        if before != what_pods_see(devices) {
            self.changed.pods.extend(self.claims.users_of(&key));
        }
        let owner = devices.claim(&key).and_then(|claim| claim.owner);
        self.changed.pods_to_check.extend(self.claims.users_of(&key).chain(owner));
        if object.is_none() {
            self.claims.deleted.push(key.clone());
        }
        self.claims.changed.insert(key);
    }

    /// Must be called after a change, before a node or a pod is parsed.
    pub fn refresh_devices(&mut self) {
        let refreshed = self.related.devices.refresh();
        let nodes = refreshed.nodes.into_iter().filter(|name| self.nodes.contains_key(name));
        self.changed.nodes.extend(nodes);
        let are_all_stale =
            std::mem::take(&mut self.claims.are_pods_stale) || refreshed.has_new_class_estimates;
        let templates = std::mem::take(&mut self.claims.changed_templates);
        if !are_all_stale && !refreshed.has_new_estimates && templates.is_empty() {
            return;
        }
        let is_stale = |claims: &ClaimReferences| {
            are_all_stale
                || (refreshed.has_new_estimates && !claims.is_empty())
                || claims.templates().any(|key| templates.contains(key))
        };
        let stale = self.pods.iter().filter(|(_, it)| it.node.is_none() && is_stale(&it.claims));
        self.changed.pods.extend(stale.map(|(uid, _)| *uid));
    }

    /// Whether a pod that refers to the claim is bound where it can use it.
    pub fn has_bound_user(&self, key: &ClaimKey) -> bool {
        let mut nodes =
            self.claims.users_of(key).filter_map(|uid| self.pods.get(&uid)?.node.as_ref());
        nodes.any(|node| !self.related.devices.is_on_another_node(key, node))
    }

    /// A pod of a workload that Berth admits takes over its placeholder's room at once. Any other
    /// waits until Kubernetes has made its claims, which a ResourceQuota may refuse.
    pub(super) fn resolve_claims(
        &self,
        (uid, pod): (Uuid, &Pod),
        manifest: &Value,
        is_admitted_by_berth: bool,
    ) -> ResolvedClaims {
        let has_room_ahead = pod.is_placeholder || is_admitted_by_berth;
        let owner = (!has_room_ahead && pod.node.is_none()).then_some(uid);
        let mut resolved =
            self.related.devices.resolve(manifest, &pod.claims, pod.node.as_deref(), owner);
        if pod.node.is_some() {
            resolved.blocker = None;
        } else if (!pod.claims.is_empty() || !resolved.claims.extended.is_empty())
            && let Some(reason) = self.missing_api()
        {
            // A device plugin may still serve an extended resource.
            let blocker = (!pod.claims.is_empty()).then_some(reason);
            resolved = ResolvedClaims { blocker, ..ResolvedClaims::default() };
        }
        resolved
    }

    fn missing_api(&self) -> Option<Reason> {
        self.watch_errors.iter().find_map(|(source, error)| {
            let source = &self.sources[*source];
            let resource = source.resource;
            let problem = match error.as_ref()?.code {
                _ if source.kind != SourceKind::Devices || resource.kind == dra::TAINT_RULE => None,
                403 => Some(format!("kube-bridge may not list {resource}")),
                404 => Some(format!("the cluster does not serve {}", resource.api_version)),
                _ => None,
            };
            let message = format!("it has ResourceClaims, and {}", problem?);
            Some(Reason::new(Cause::ResourceClaimUnavailable, message))
        })
    }
}
