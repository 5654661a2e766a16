//! Namespaces' ResourceQuotas on GPUs. Kubernetes counts only whole cards toward them, so Berth's
//! pods wait here until their shares and their cards fit together.

use std::collections::BTreeMap;

use berth_model::quantity::Quantity;
use berth_model::reason::{Cause, Reason};
use berth_model::{HashMap, HashSet, names};
use k8s_openapi::api::core::v1::ResourceQuotaSpec;
use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

#[derive(Default)]
pub struct Quotas {
    by_namespace: HashMap<String, Namespace>,
}

/// GPUs are in millionths.
#[derive(Default)]
struct Namespace {
    /// By the name of each quota.
    limits: BTreeMap<String, i128>,
    charges: HashMap<Uuid, i128>,
    charged: i128,
    waiting: HashSet<Uuid>,
    has_freed: bool,
}

/// `None` if the quota does not limit GPUs, or covers only some of the namespace's pods.
fn limit_of(quota: &Value) -> Option<i128> {
    let spec = ResourceQuotaSpec::deserialize(&quota["spec"]).ok()?;
    if spec.scopes.is_some_and(|scopes| !scopes.is_empty()) || spec.scope_selector.is_some() {
        return None;
    }
    let gpus = spec.hard?.remove(&format!("requests.{}", names::GPU))?;
    Some(gpus.0.parse::<Quantity>().ok()?.micros())
}

impl Quotas {
    /// Returns whether the namespace's pods must be parsed again.
    pub fn apply(&mut self, namespace: &str, name: String, quota: Option<&Value>) -> bool {
        let limit = quota.and_then(limit_of);
        let known = self.by_namespace.entry(namespace.to_owned()).or_default();
        let before = match limit {
            Some(limit) => known.limits.insert(name, limit),
            None => known.limits.remove(&name),
        };
        if known.limits.is_empty() {
            self.by_namespace.remove(namespace);
        }
        before != limit
    }

    pub fn has_limit(&self, namespace: &str) -> bool {
        self.by_namespace.contains_key(namespace)
    }

    /// Charges a pod, or returns why the pod must wait. A bound pod is charged even over the limit.
    pub fn charge(
        &mut self,
        namespace: &str,
        uid: Uuid,
        micros: i128,
        has_node: bool,
    ) -> Option<Reason> {
        let known = self.by_namespace.get_mut(namespace)?;
        let more = micros - known.charges.get(&uid).unwrap_or(&0);
        let (quota, limit) = known.limits.iter().min_by_key(|(_, limit)| **limit)?;
        if more > 0 && !has_node && known.charged + more > *limit {
            known.waiting.insert(uid);
            let limit = berth_model::amounts::format_amount(names::GPU, *limit);
            let message = format!(
                "with the shares and cards of its namespace's other pods, it would pass the ResourceQuota \"{quota}\" of {limit} {}",
                names::GPU
            );
            return Some(Reason::new(Cause::NotAdmitted, message));
        }
        known.waiting.remove(&uid);
        if more > 0 {
            known.charged += more;
            known.charges.insert(uid, micros);
        }
        None
    }

    /// For a pod that has ended or gone.
    pub fn release(&mut self, namespace: &str, uid: Uuid) {
        let Some(known) = self.by_namespace.get_mut(namespace) else { return };
        known.waiting.remove(&uid);
        if let Some(micros) = known.charges.remove(&uid) {
            known.charged -= micros;
            known.has_freed = true;
        }
    }

    /// The pods that wait in a namespace where quota has been freed since the last call.
    pub fn take_unblocked(&mut self) -> Vec<Uuid> {
        let mut unblocked = Vec::new();
        for known in self.by_namespace.values_mut() {
            if std::mem::take(&mut known.has_freed) {
                unblocked.extend(&known.waiting);
            }
        }
        unblocked
    }
}
