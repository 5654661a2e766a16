//! How the API server is told of the admission webhook.

use base64::Engine;
use serde_json::{Value, json};

pub const WEBHOOK_NAME: &str = "berth";

/// `address` is a `clientConfig` without its authority. The webhook can lock nobody out: its
/// failure is ignored, and it is never asked about the system's pods, or those of `own_namespace`.
pub fn webhook_configuration(
    mut address: Value,
    authority: &str,
    own_namespace: Option<&str>,
) -> Value {
    address["caBundle"] = base64::prelude::BASE64_STANDARD.encode(authority).into();
    let spared: Vec<&str> =
        ["kube-system", "kube-node-lease"].into_iter().chain(own_namespace).collect();
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": WEBHOOK_NAME},
        "webhooks": [{
            "name": "pods.berth.dev",
            "admissionReviewVersions": ["v1"],
            "clientConfig": address,
            "failurePolicy": "Ignore",
            "reinvocationPolicy": "IfNeeded",
            "sideEffects": "None",
            "timeoutSeconds": 5,
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"], "scope": "Namespaced"}],
            "namespaceSelector": {"matchExpressions": [
                {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": spared},
                {"key": "berth.dev/ignore", "operator": "DoesNotExist"},
                {"key": "kube-valet.io/ignore", "operator": "DoesNotExist"},
            ]},
        }],
    })
}
