//! Service accounts and their rights. Only kube-bridge, the gateway and the agents have any.

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::Resource;
use berth_kube::sources::sources;
use berth_manifest::WorkloadKinds;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject};
use serde_json::{Value, json};

use super::{Renderer, strings};
use crate::names::{AGENT_ACCOUNT, BRIDGE_ACCOUNT, GATEWAY, UNPRIVILEGED_ACCOUNT};

/// kube-bridge's rights besides those to its sources and workloads, as group, resources and verbs.
const BRIDGE_RULES: [(&str, &str, &str); 15] = [
    ("", "pods/binding pods/eviction events", "create"),
    ("", "pods/status nodes persistentvolumeclaims", "patch"),
    ("", "pods persistentvolumes", "get patch"),
    ("resource.k8s.io", "resourceclaims resourceclaims/status", "get patch"),
    ("resource.k8s.io", "resourceclaims/binding", "patch update"),
    // For the claim of a pod's extended resources, which the pod owns.
    ("resource.k8s.io", "resourceclaims", "create delete"),
    ("", "pods/finalizers", "update"),
    ("berth.dev", "queuebindings", "create patch"),
    // For the finalizer.
    ("berth.dev", "queues", "patch"),
    (
        "berth.dev",
        "queues/status queuebindings/status podassignmentrules/status clusterpodassignmentrules/status nodeassignmentgroups/status reservations/status",
        "patch",
    ),
    ("scheduling.volcano.sh", "podgroups podgroups/status", "patch"),
    ("", "podtemplates", "create delete"),
    ("autoscaling.x-k8s.io", "provisioningrequests", "create delete"),
    // The owners of pods that are not in the table of workloads.
    ("apps", "daemonsets", "get"),
    ("batch", "cronjobs", "get"),
];

fn rule<'a>(group: &str, resources: impl IntoIterator<Item = &'a str>, verbs: &str) -> PolicyRule {
    PolicyRule {
        api_groups: strings(&[group]),
        resources: Some(resources.into_iter().map(str::to_owned).collect()),
        verbs: verbs.split(' ').map(str::to_owned).collect(),
        ..PolicyRule::default()
    }
}

fn rule_for_each_group<'a>(
    resources: impl Iterator<Item = Resource<'a>>,
    verbs: &str,
) -> Vec<PolicyRule> {
    let mut by_group = BTreeMap::<&str, BTreeSet<&str>>::new();
    for resource in resources {
        by_group.entry(resource.group()).or_default().insert(resource.plural);
    }
    by_group.into_iter().map(|(group, plurals)| rule(group, plurals, verbs)).collect()
}

fn bridge_rules(kinds: &WorkloadKinds) -> Vec<PolicyRule> {
    let watched = sources(kinds).into_iter().map(|source| source.resource);
    let suspendable = kinds.iter().filter(|kind| kind.suspend.is_some());
    let others =
        BRIDGE_RULES.map(|(group, resources, verbs)| rule(group, resources.split(' '), verbs));
    [
        rule_for_each_group(watched, "list watch"),
        rule_for_each_group(kinds.iter().map(Resource::from), "get"),
        rule_for_each_group(suspendable.map(Resource::from), "patch"),
        others.into(),
    ]
    .concat()
}

impl Renderer<'_> {
    pub(super) fn access(&self) -> Vec<Value> {
        let accounts = [UNPRIVILEGED_ACCOUNT, BRIDGE_ACCOUNT, AGENT_ACCOUNT, GATEWAY];
        let mut objects =
            Vec::from(accounts.map(|name| self.namespaced(name, ServiceAccount::default())));
        for (name, rules) in [
            (BRIDGE_ACCOUNT, bridge_rules(&self.workload_kinds())),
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
