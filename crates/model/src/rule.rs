//! Pod assignment rules.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::labels::Labels;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MergeStrategy {
    #[default]
    #[serde(alias = "")]
    OverwriteAll,
    Merge,
}

/// What a rule sets, as Kubernetes JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    pub merge_strategy: MergeStrategy,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub node_selector: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Map<String, Value>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rule {
    /// `None` for a cluster rule.
    pub namespace: Option<String>,
    pub name: String,
    pub order: i32,
    pub target_labels: Labels,
    pub scheduling: Scheduling,
}

impl Rule {
    /// The rule's name in a pod's annotations: `NAME` for a cluster rule, else `NAMESPACE/NAME`.
    pub fn reference(&self) -> String {
        match &self.namespace {
            Some(namespace) => format!("{namespace}/{}", self.name),
            None => self.name.clone(),
        }
    }
}
