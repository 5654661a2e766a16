//! The NodeAssignmentGroup CRD.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{Condition, Labels};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "NodeAssignmentGroup")]
#[kube(plural = "nodeassignmentgroups", shortname = "nag", shortname = "nags", category = "berth")]
#[kube(status = "NodeGroupStatus")]
#[kube(doc = "Labels, and may taint, a share of some nodes, for rules to select.")]
#[kube(printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.nodes"))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct NodeGroupSpec {
    /// A node must have all of these.
    pub target_labels: Option<Labels>,
    /// Served in order. Each gets the larger of its number and its percentage.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub assignments: Option<Vec<Assignment>>,
    /// For the nodes that are left.
    pub default_assignment: Option<DefaultAssignment>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    pub name: LabelValue,
    pub mode: Option<AssignmentMode>,
    pub taint_effect: Option<TaintEffect>,
    #[schemars(range(min = 0))]
    pub num_desired: Option<i64>,
    #[schemars(range(min = 0, max = 100))]
    pub percent_desired: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefaultAssignment {
    pub name: LabelValue,
    pub mode: Option<AssignmentMode>,
    pub taint_effect: Option<TaintEffect>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LabelValue(
    #[schemars(length(max = 63), pattern(r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"))] pub String,
);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum AssignmentMode {
    LabelOnly,
    LabelAndTaint,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeGroupStatus {
    pub nodes: Option<i64>,
    pub assignments: Option<BTreeMap<String, i64>>,
    /// Why Berth does not take the spec as it stands.
    pub refused: Option<String>,
    pub observed_generation: Option<i64>,
    pub conditions: Option<Vec<Condition>>,
}
