//! The MutatingWebhookConfiguration that registers the admission webhook.

use base64::Engine;
use berth_model::names;
use berth_settings::PodRouting;
use serde_json::{Value, json};

pub const WEBHOOK_NAME: &str = "berth";

/// `address` is a `clientConfig` without its authority. The webhook is never asked about the
/// system's pods, or the pods in `berth_namespace`, so it cannot lock out the cluster or itself.
pub fn webhook_configuration(
    mut address: Value,
    authority: &str,
    berth_namespace: Option<&str>,
    pod_routing: &PodRouting,
) -> Value {
    address["caBundle"] = base64::prelude::BASE64_STANDARD.encode(authority).into();
    let exempt: Vec<&str> = ["kube-system", "kube-public", "kube-node-lease"]
        .into_iter()
        .chain(berth_namespace)
        .collect();
    let common = json!({
        "admissionReviewVersions": ["v1"],
        "clientConfig": address,
        "reinvocationPolicy": "IfNeeded",
        "sideEffects": "None",
        "timeoutSeconds": 5,
        "namespaceSelector": {"matchExpressions": [
            {"key": names::NAMESPACE_NAME_LABEL, "operator": "NotIn", "values": exempt},
            {"key": "berth.dev/ignore", "operator": "DoesNotExist"},
            {"key": "kube-valet.io/ignore", "operator": "DoesNotExist"},
        ]},
    });
    json!({
        "apiVersion": crate::resources::WEBHOOKS.api_version,
        "kind": crate::resources::WEBHOOKS.kind,
        "metadata": {"name": WEBHOOK_NAME},
        "webhooks": webhook_entries(&common, pod_routing),
    })
}

/// While Berth is down, a pod that would pass its quota or see others' cards without the webhook is
/// refused, and its controller tries again. Every other pod is let through.
pub fn webhook_entries(common: &Value, pod_routing: &PodRouting) -> [Value; 3] {
    let needs_webhook = format!("({}) || ({})", is_routed(pod_routing), is_unsafe_as_written());
    let entry = |name: &str, operation: &str, condition: String, policy: &str| {
        let mut entry = common.clone();
        entry["name"] = format!("{name}.berth.dev").into();
        entry["failurePolicy"] = policy.into();
        entry["matchConditions"] = json!([{"name": "applies", "expression": condition}]);
        entry["rules"] = json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": ["pods"], "scope": "Namespaced"}]);
        entry
    };
    [
        entry("pods", "CREATE", format!("!({needs_webhook})"), "Ignore"),
        entry("routed-pods", "CREATE", needs_webhook, "Fail"),
        entry("cards", "UPDATE", changes_cards(), "Fail"),
    ]
}

/// A CEL expression. A JSON list of strings is also a CEL list.
fn is_routed(PodRouting { namespaces, schedulers }: &PodRouting) -> String {
    format!(
        "object.spec.?nodeName.orValue('') == '' \
         && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet') \
         && (object.spec.schedulerName in {} || (object.spec.schedulerName == 'default-scheduler' && request.namespace in {}))",
        json!(schedulers),
        json!(namespaces)
    )
}

/// A CEL expression. A pod needs no change only if every container asks for whole cards, and names
/// no card itself.
fn is_unsafe_as_written() -> String {
    format!(
        "object.spec.schedulerName == '{}' && ({} != '' \
         || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container, \
         container.?resources.?limits[?'{}'].orValue('0') == '0' \
         || container.?env.orValue([]).exists(variable, variable.name == '{}')))",
        names::SCHEDULER,
        annotation("object", names::DEVICES),
        names::GPU,
        names::NVIDIA_VISIBLE_DEVICES
    )
}

/// A CEL expression.
fn changes_cards() -> String {
    let changes =
        |key| format!("{} != {}", annotation("object", key), annotation("oldObject", key));
    let changes = names::FIXED_ON_KUBERNETES.map(changes).join(" || ");
    format!("object.spec.schedulerName == '{}' && ({changes})", names::SCHEDULER)
}

fn annotation(object: &str, key: &str) -> String {
    format!("{object}.metadata.?annotations[?'{key}'].orValue('')")
}
