//! Which assignment rules apply to a pod, and what they change. Pure.

mod admission;
mod assign;
mod node_groups;
mod patch;

pub use admission::{Mutation, admit, revert_card_changes};
pub use assign::assign;
use berth_model::labels::Labels;
use berth_model::rule::Rule;
pub use node_groups::{NodeGroup, node_patches};
pub use patch::Patched;
use serde_json::Value;

pub const PROTECTED_LABEL_KEY: &str = "pod.initializer.kube-valet.io/protected";
pub const PROTECTED_LABEL_VALUE: &str = "true";

/// Rules leave a protected pod alone.
pub fn is_protected(labels: &Labels) -> bool {
    labels.get(PROTECTED_LABEL_KEY).is_some_and(|value| value == PROTECTED_LABEL_VALUE)
}

/// Rules in the order in which they apply: by `order`, cluster before namespace, then by name.
#[derive(Clone, Debug, Default)]
pub struct RuleSet(Vec<Rule>);

impl RuleSet {
    /// Of two rules with one name, the later replaces the earlier.
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Self {
        let by_name: std::collections::BTreeMap<_, _> = rules
            .into_iter()
            .map(|rule| ((rule.namespace.clone(), rule.name.clone()), rule))
            .collect();
        let mut rules: Vec<Rule> = by_name.into_values().collect();
        rules.sort_by_key(|rule| rule.order);
        Self(rules)
    }

    /// An upper bound on the work of applying the rules to one pod, in arbitrary units.
    pub fn size(&self) -> usize {
        let size = |rule: &Rule| {
            1 + rule.scheduling.tolerations.len() + rule.scheduling.node_selector.len()
        };
        self.0.iter().map(size).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The rules that match a pod, whether or not the pod is protected.
    pub fn matching<'a>(
        &'a self,
        namespace: &'a str,
        labels: &'a Labels,
    ) -> impl Iterator<Item = &'a Rule> {
        self.0.iter().filter(move |rule| {
            rule.namespace.as_deref().is_none_or(|scope| scope == namespace)
                && rule.target_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
        })
    }

    pub fn matching_references(&self, namespace: &str, labels: &Labels) -> Vec<String> {
        self.matching(namespace, labels).map(Rule::reference).collect()
    }

    /// What the matching rules do to `pod`, a Pod in Kubernetes' JSON.
    pub fn patch(&self, namespace: &str, labels: &Labels, pod: &Value) -> Patched {
        if is_protected(labels) {
            return Patched::default();
        }
        patch::apply_all(self.matching(namespace, labels), &pod["spec"])
    }
}
