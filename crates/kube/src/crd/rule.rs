//! The PodAssignmentRule and ClusterPodAssignmentRule CRDs.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::common::{Condition, Labels, Toleration};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "PodAssignmentRule", namespaced)]
#[kube(plural = "podassignmentrules", shortname = "par", shortname = "pars", category = "berth")]
#[kube(status = "RuleStatus")]
#[kube(doc = "Sets the node selector, affinity or tolerations of a namespace's new pods.")]
#[kube(printcolumn(name = "Order", type_ = "integer", json_path = ".spec.order"))]
#[kube(printcolumn(
    name = "Strategy",
    type_ = "string",
    json_path = ".spec.scheduling.mergeStrategy"
))]
#[kube(printcolumn(name = "Pods", type_ = "integer", json_path = ".status.matchingPods"))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct RuleSpec {
    /// Lower applies first; then cluster rules before a namespace's; then by name.
    pub order: Option<i32>,
    /// A pod must have all of these. None matches every pod.
    pub target_labels: Option<Labels>,
    pub scheduling: Option<Scheduling>,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "ClusterPodAssignmentRule")]
#[kube(
    plural = "clusterpodassignmentrules",
    shortname = "cpar",
    shortname = "cpars",
    category = "berth"
)]
#[kube(status = "RuleStatus")]
#[kube(doc = "Sets the node selector, affinity or tolerations of new pods in any namespace.")]
#[kube(printcolumn(name = "Order", type_ = "integer", json_path = ".spec.order"))]
#[kube(printcolumn(
    name = "Strategy",
    type_ = "string",
    json_path = ".spec.scheduling.mergeStrategy"
))]
#[kube(printcolumn(name = "Pods", type_ = "integer", json_path = ".status.matchingPods"))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct ClusterRuleSpec {
    #[serde(flatten)]
    pub rule: RuleSpec,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scheduling {
    pub merge_strategy: Option<MergeStrategy>,
    pub node_selector: Option<Labels>,
    pub affinity: Option<Affinity>,
    pub tolerations: Option<Vec<Toleration>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum MergeStrategy {
    #[serde(rename = "")]
    Unset,
    OverwriteAll,
    Merge,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Affinity {
    pub node_affinity: Option<AnyObject>,
    pub pod_affinity: Option<AnyObject>,
    pub pod_anti_affinity: Option<AnyObject>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
pub struct AnyObject(pub Value);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RuleStatus {
    pub matching_pods: Option<i64>,
    /// Why Berth does not take the spec as it stands.
    pub refused: Option<String>,
    pub observed_generation: Option<i64>,
    pub conditions: Option<Vec<Condition>>,
}
