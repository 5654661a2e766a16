//! The MutatingWebhookConfiguration that registers the admission webhook.

use base64::Engine;
use berth_manifest::{KUEUE_QUEUE, WorkloadKinds, items};
use berth_model::names;
use berth_settings::PodRouting;
use serde_json::{Value, json};

use crate::resources::{BINDING, CLUSTER_RULE, POD, QUEUE, RESERVATION, RULE, Resource};

pub const WEBHOOK_NAME: &str = "berth";
/// Follows the webhook's path, for an object in a namespace with the label that routes it.
pub const ROUTED_PATH: &str = "/routed";
/// A CEL expression: the pod is not tied to a node.
const IS_SCHEDULED: &str = "object.spec.?nodeName.orValue('') == '' \
    && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet')";

/// `address` is a `clientConfig` without its authority. The webhook is never asked about the
/// system's pods, or the pods in `berth_namespace`, so it cannot lock out the cluster or itself.
pub fn webhook_configuration(
    mut address: Value,
    authority: &str,
    berth_namespace: Option<&str>,
    pod_routing: &PodRouting,
    kinds: &WorkloadKinds,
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
        "webhooks": webhook_entries(&common, pod_routing, kinds),
    })
}

/// While Berth is down, a pod that would pass its quota or see others' cards without the webhook is
/// refused, and its controller tries again. Every other object is let through.
pub fn webhook_entries(
    common: &Value,
    pod_routing: &PodRouting,
    kinds: &WorkloadKinds,
) -> Vec<Value> {
    let needs_webhook = format!("({}) || ({})", is_routed(pod_routing), is_unsafe_as_written());
    let entry = |name: &str, rules: Vec<Value>, condition: String, policy: &str| {
        let mut entry = common.clone();
        entry["name"] = format!("{name}.berth.dev").into();
        entry["failurePolicy"] = policy.into();
        entry["matchConditions"] = json!([{"name": "applies", "expression": condition}]);
        entry["rules"] = rules.into();
        entry
    };
    let new_pods = || vec![rule(POD, &["CREATE"])];
    let workloads = |name: &str| {
        let suspendable = kinds.iter().filter(|kind| kind.suspend.is_some());
        let rules = suspendable.map(|kind| rule(kind.into(), &["CREATE"])).collect();
        entry(
            name,
            rules,
            format!("object.metadata.?labels[?'{KUEUE_QUEUE}'].hasValue()"),
            "Ignore",
        )
    };
    let declared = [QUEUE, BINDING, RULE, CLUSTER_RULE, RESERVATION]
        .map(|resource| rule(resource, &["CREATE", "UPDATE"]));
    // The QueueBindings that kube-bridge makes for workloads are checked as it makes them.
    let is_by_hand = "!has(object.metadata.ownerReferences)".to_owned();
    let is_for_default =
        format!("{IS_SCHEDULED} && object.spec.schedulerName == 'default-scheduler'");
    vec![
        entry("pods", new_pods(), format!("!({needs_webhook})"), "Ignore"),
        entry("routed-pods", new_pods(), needs_webhook, "Fail"),
        in_labelled_namespaces(entry("labelled-pods", new_pods(), is_for_default, "Fail")),
        entry("cards", vec![rule(POD, &["UPDATE"])], changes_cards(), "Fail"),
        workloads("workloads"),
        in_labelled_namespaces(workloads("labelled-workloads")),
        entry("objects", declared.into(), is_by_hand, "Ignore"),
    ]
}

fn rule(resource: Resource, operations: &[&str]) -> Value {
    let version = resource.api_version.rsplit('/').next();
    json!({"apiGroups": [resource.group()], "apiVersions": [version], "operations": operations, "resources": [resource.plural], "scope": "*"})
}

/// A review does not have its namespace's labels, so the path tells the webhook of this one.
fn in_labelled_namespaces(mut entry: Value) -> Value {
    let mut expressions = items(&entry["namespaceSelector"]["matchExpressions"]).to_vec();
    expressions.push(json!({"key": names::ROUTE_LABEL, "operator": "In", "values": ["true"]}));
    entry["namespaceSelector"]["matchExpressions"] = expressions.into();
    for pointer in ["/clientConfig/url", "/clientConfig/service/path"] {
        if let Some(Value::String(path)) = entry.pointer_mut(pointer) {
            path.push_str(ROUTED_PATH);
        }
    }
    entry
}

/// A CEL expression. A JSON list of strings is also a CEL list.
fn is_routed(PodRouting { namespaces, schedulers }: &PodRouting) -> String {
    format!(
        "{IS_SCHEDULED} && (object.spec.schedulerName in {} || (object.spec.schedulerName == 'default-scheduler' && request.namespace in {}))",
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
