//! Service accounts and their rights. Only kube-bridge, the gateway and the agents have any.

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::sources::SOURCES;
use serde_json::{Value, json};

use super::Renderer;
use super::workloads::GATEWAY;

pub const NOBODY: &str = "berth";
pub const BRIDGE: &str = "berth-kube-bridge";
pub const AGENT: &str = "berth-agent";
const RBAC: &str = "rbac.authorization.k8s.io";

/// Group, resources and verbs, besides watching its sources.
const OF_BRIDGE: [(&str, &str, &str); 10] = [
    ("", "pods/binding pods/eviction events", "create"),
    ("", "pods/status nodes persistentvolumeclaims", "patch"),
    ("", "persistentvolumes", "get patch"),
    ("batch", "jobs", "get patch"),
    ("berth.dev", "queuebindings", "create patch"),
    (
        "berth.dev",
        "queues/status queuebindings/status podassignmentrules/status clusterpodassignmentrules/status nodeassignmentgroups/status",
        "patch",
    ),
    // The owners of pods.
    ("apps", "daemonsets deployments replicasets statefulsets", "get"),
    ("batch", "cronjobs", "get"),
    ("kubeflow.org", "jaxjobs mpijobs paddlejobs pytorchjobs tfjobs xgboostjobs", "get"),
    ("jobset.x-k8s.io", "jobsets", "get"),
];

fn rule(group: &str, resources: impl IntoIterator<Item = impl ToString>, verbs: &str) -> Value {
    let resources: Vec<String> = resources.into_iter().map(|own| own.to_string()).collect();
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs.split(' ').collect::<Vec<_>>()})
}

fn rules_of_bridge() -> Vec<Value> {
    let mut watched = BTreeMap::<&str, BTreeSet<&str>>::new();
    SOURCES.iter().for_each(|source| {
        _ = watched.entry(source.resource.group()).or_default().insert(source.resource.plural)
    });
    let watching =
        watched.into_iter().map(|(group, resources)| rule(group, resources, "list watch"));
    watching
        .chain(OF_BRIDGE.map(|(group, resources, verbs)| rule(group, resources.split(' '), verbs)))
        .collect()
}

impl Renderer<'_> {
    pub(super) fn access(&self) -> Vec<Value> {
        let mut objects = Vec::from(
            [NOBODY, BRIDGE, AGENT, GATEWAY]
                .map(|name| self.object("v1", "ServiceAccount", name, json!({}))),
        );
        for (name, rules) in [
            (BRIDGE, rules_of_bridge()),
            (AGENT, vec![rule("", ["nodes/pods"], "get")]),
            (GATEWAY, vec![rule("authentication.k8s.io", ["tokenreviews"], "create")]),
        ] {
            let binding = json!({
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
                "subjects": [{"kind": "ServiceAccount", "namespace": self.manager.namespace, "name": name}],
            });
            objects.push(self.object(
                &format!("{RBAC}/v1"),
                "ClusterRole",
                name,
                json!({"rules": rules}),
            ));
            objects.push(self.object(&format!("{RBAC}/v1"), "ClusterRoleBinding", name, binding));
        }
        objects
    }
}
