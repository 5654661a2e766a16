//! Service accounts and their rights. Only kube-bridge, the gateway and the agents have any.

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::sources::SOURCES;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject};
use serde_json::{Value, json};

use super::{Renderer, strings};
use crate::names::{AGENT_ACCOUNT, BRIDGE_ACCOUNT, GATEWAY, UNPRIVILEGED_ACCOUNT};

/// kube-bridge's rights besides watching its sources, as group, resources and verbs.
const BRIDGE_RULES: [(&str, &str, &str); 10] = [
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

fn rule<'a>(group: &str, resources: impl IntoIterator<Item = &'a str>, verbs: &str) -> PolicyRule {
    PolicyRule {
        api_groups: strings(&[group]),
        resources: Some(resources.into_iter().map(str::to_owned).collect()),
        verbs: verbs.split(' ').map(str::to_owned).collect(),
        ..PolicyRule::default()
    }
}

fn bridge_rules() -> Vec<PolicyRule> {
    let mut watched = BTreeMap::<&str, BTreeSet<&str>>::new();
    for source in SOURCES {
        watched.entry(source.resource.group()).or_default().insert(source.resource.plural);
    }
    let watching =
        watched.into_iter().map(|(group, resources)| rule(group, resources, "list watch"));
    let others =
        BRIDGE_RULES.map(|(group, resources, verbs)| rule(group, resources.split(' '), verbs));
    watching.chain(others).collect()
}

impl Renderer<'_> {
    pub(super) fn access(&self) -> Vec<Value> {
        let accounts = [UNPRIVILEGED_ACCOUNT, BRIDGE_ACCOUNT, AGENT_ACCOUNT, GATEWAY];
        let mut objects =
            Vec::from(accounts.map(|name| self.namespaced(name, ServiceAccount::default())));
        for (name, rules) in [
            (BRIDGE_ACCOUNT, bridge_rules()),
            (AGENT_ACCOUNT, vec![rule("", ["nodes/pods"], "get")]),
            (GATEWAY, vec![rule("authentication.k8s.io", ["tokenreviews"], "create")]),
        ] {
            let role = ClusterRole { rules: Some(rules), ..ClusterRole::default() };
            let binding = ClusterRoleBinding {
                role_ref: RoleRef {
                    api_group: Some("rbac.authorization.k8s.io".into()),
                    kind: "ClusterRole".into(),
                    name: name.into(),
                },
                subjects: Some(vec![Subject {
                    api_group: None,
                    kind: "ServiceAccount".into(),
                    namespace: Some(self.manager.namespace.clone()),
                    name: name.into(),
                }]),
                ..ClusterRoleBinding::default()
            };
            objects.push(self.finish(name, json!(role)));
            objects.push(self.finish(name, json!(binding)));
        }
        objects
    }
}
