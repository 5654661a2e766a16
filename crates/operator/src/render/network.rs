//! NetworkPolicies, which keep other pods from Postgres and NATS.

use serde_json::{Value, json};

use super::stores::{NATS, POSTGRES};
use super::{COMPONENT, Renderer, selector};

impl Renderer<'_> {
    /// Berth's own pods may connect, but for the agents, which run beside everyone's work.
    pub(super) fn network_policies(&self) -> [Value; 2] {
        let clients = json!({
            "matchLabels": {"app.kubernetes.io/name": "berth"},
            "matchExpressions": [{"key": COMPONENT, "operator": "NotIn", "values": ["agent"]}],
        });
        [(POSTGRES, "postgres"), (NATS, "nats")].map(|(name, component)| {
            let spec = json!({
                "podSelector": {"matchLabels": selector(component)},
                "policyTypes": ["Ingress"],
                "ingress": [{"from": [{"podSelector": clients}]}],
            });
            self.object("networking.k8s.io/v1", "NetworkPolicy", name, json!({"spec": spec}))
        })
    }
}
