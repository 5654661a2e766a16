//! The QueueBinding CRD.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::common::{Condition, DurationText, NameOrEmpty, ResourceList};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "QueueBinding", namespaced)]
#[kube(plural = "queuebindings", shortname = "qb", category = "berth")]
#[kube(status = "QueueBindingStatus")]
#[kube(doc = "Ties one job to a queue. Its pods are a gang.")]
#[kube(printcolumn(name = "Queue", type_ = "string", json_path = ".spec.queue"))]
#[kube(printcolumn(name = "Min", type_ = "integer", json_path = ".spec.minMember"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Scheduled", type_ = "integer", json_path = ".status.scheduled"))]
#[kube(printcolumn(name = "Pending", type_ = "integer", json_path = ".status.pending"))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Scheduled")].reason"#
))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!(has(self.strategy) && has(self.topology))",
    "message": "a strategy cannot be combined with a topology, which also chooses the nodes",
}]))]
#[serde(rename_all = "camelCase")]
pub struct QueueBindingSpec {
    /// Its queue.
    #[schemars(extend("default" = "default"))]
    pub queue: Option<NameOrEmpty>,
    /// So many pods are placed together or not at all. Further ones are elastic.
    #[schemars(range(min = 1, max = 20_000), extend("default" = 1))]
    pub min_member: Option<i64>,
    /// How many pods of each role must be among them. A pod's role is its label berth.dev/role.
    pub min_per_role: Option<BTreeMap<String, i64>>,
    /// Without it, its members' highest priority counts.
    pub priority_class_name: Option<NameOrEmpty>,
    pub topology: Option<Topology>,
    /// How long the rest wait for a lost member's replacement; 5m if absent.
    pub replace_within: Option<DurationText>,
    /// How its pods are spread over the nodes.
    pub strategy: Option<Strategy>,
    /// What the whole job asks. It is only a note.
    pub resources: Option<ResourceList>,
    /// The object that it was made for.
    pub job_ref: Option<JobRef>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Topology {
    /// A node label whose value all its nodes must share.
    pub required: Option<String>,
    /// A node label whose value they had better share, or a list of them, widest first.
    #[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
    pub preferred: Option<Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Strategy {
    pub r#type: StrategyType,
    #[schemars(range(min = 0))]
    pub per_node: Option<i64>,
    #[schemars(range(min = 0))]
    pub nodes: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum StrategyType {
    // To the node with the fewest replicas.
    Auto,
    // To the node that would then be least used.
    Global,
    // To the node with the least free capacity, until that node is full.
    Drained,
    // A fixed number of replicas on each of the nodes with the most free capacity.
    Each,
    // Tops up the nodes that have the most replicas, to a fixed number.
    Fill,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobRef {
    pub api_version: Option<String>,
    pub kind: Option<String>,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub uid: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueBindingStatus {
    pub phase: Option<String>,
    pub scheduled: Option<i64>,
    pub pending: Option<i64>,
    /// Why Berth does not take the spec as it stands.
    pub refused: Option<String>,
    pub observed_generation: Option<i64>,
    pub conditions: Option<Vec<Condition>>,
}
