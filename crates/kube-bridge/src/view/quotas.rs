//! Namespaces' ResourceQuotas on GPUs. Kubernetes counts only whole cards toward them, so Berth's
//! pods wait here until their shares and their cards fit together.

use std::collections::BTreeMap;

use berth_manifest::{items, text};
use berth_model::quantity::Quantity;
use berth_model::reason::{Cause, Reason};
use berth_model::{HashMap, HashSet, names};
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

/// `None` if it does not bound GPUs, or bounds only some of the namespace's pods.
fn limit_of(quota: &Value) -> Option<i128> {
    let spec = &quota["spec"];
    let is_scoped = !items(&spec["scopes"]).is_empty() || spec["scopeSelector"].is_object();
    let hard = text(&spec["hard"][format!("requests.{}", names::GPU)]).parse::<Quantity>().ok();
    hard.filter(|_| !is_scoped).map(|gpus| gpus.micros())
}

impl Quotas {
    /// Gives whether the namespace's pods must be read again.
    pub fn take(&mut self, namespace: &str, name: String, quota: Option<&Value>) -> bool {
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

    pub fn bounds(&self, namespace: &str) -> bool {
        self.by_namespace.contains_key(namespace)
    }

    /// Charges a pod, or gives why it must wait. One that has a node is charged whether or not it fits.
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

    /// The pods that wait in a namespace where room has been freed since the last call.
    pub fn woken(&mut self) -> Vec<Uuid> {
        let mut woken = Vec::new();
        for known in self.by_namespace.values_mut() {
            if std::mem::take(&mut known.has_freed) {
                woken.extend(&known.waiting);
            }
        }
        woken
    }
}
