//! The Queue CRD.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{Condition, DurationText, Labels, NameOrEmpty, ResourceList, Toleration};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "Queue")]
#[kube(plural = "queues", shortname = "q", category = "berth")]
#[kube(status = "QueueStatus")]
#[kube(doc = "A share of the cluster, in a tree of such shares.")]
#[kube(printcolumn(name = "Parent", type_ = "string", json_path = ".spec.parent"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "GPUs", type_ = "string", json_path = r".status.used.nvidia\.com/gpu"))]
#[kube(printcolumn(
    name = "Guaranteed",
    type_ = "string",
    json_path = r".status.guaranteed.nvidia\.com/gpu"
))]
#[kube(printcolumn(name = "Limit", type_ = "string", json_path = r".spec.limit.nvidia\.com/gpu"))]
#[kube(printcolumn(name = "Running", type_ = "integer", json_path = ".status.running"))]
#[kube(printcolumn(name = "Pending", type_ = "integer", json_path = ".status.pending"))]
#[kube(printcolumn(name = "Refused", type_ = "string", json_path = ".status.refused"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct QueueSpec {
    /// The queue above it.
    pub parent: Option<NameOrEmpty>,
    /// What it can always take back from borrowers.
    pub guaranteed: Option<ResourceList>,
    /// The most that it and the queues below it may use.
    pub limit: Option<ResourceList>,
    /// The most of its guarantee that others may use while it is idle.
    pub lending_limit: Option<ResourceList>,
    /// Its share of what is left over; 1 if absent.
    #[schemars(range(min = 0))]
    pub weight: Option<f64>,
    /// Who may use it; all if empty.
    pub namespaces: Option<Vec<NamespaceName>>,
    /// The namespaces with these labels may use it too.
    pub namespace_selector: Option<LabelSelector>,
    /// Other names of it, each for the work of one namespace.
    pub local_queues: Option<Vec<LocalQueue>>,
    /// With Strict, a group that cannot start holds up those behind it.
    pub order: Option<QueueOrder>,
    /// Whom its groups may evict. Each field is its parent's if absent.
    pub preemption: Option<Preemption>,
    /// The nodes that its pods may use.
    pub flavors: Option<Vec<Flavor>>,
    /// A group that has waited this long has room held for it; 5m if absent.
    pub reserve_after: Option<DurationText>,
    /// Node label keys, widest first. Each names a domain only within the one before.
    #[schemars(length(max = 8))]
    pub topology_levels: Option<Vec<String>>,
    /// Its pods are not evicted before they have run this long.
    pub min_run_time: Option<DurationText>,
    /// Nothing more starts in it.
    pub closed: Option<bool>,
    /// Paused starts nothing, and Draining also evicts what runs.
    pub mode: Option<QueueMode>,
    /// Off Kubernetes, the Unix and single sign-on groups whose members may use it.
    pub groups: Option<Vec<String>>,
    /// A higher priority counts as this.
    pub max_priority: Option<i32>,
    /// GPU time for each period, past which it has no guarantee.
    pub budget: Option<Budget>,
    /// Its children take turns by what they have borrowed in the past, halved every such period.
    pub usage_half_life: Option<DurationText>,
    /// When a pod's GPUs count as idle, and what follows. Its parent's if absent.
    pub idle: Option<Idle>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Idle {
    /// Percent busy; 1 if absent.
    #[schemars(range(min = 1, max = 50))]
    pub below: Option<i64>,
    /// 30m if absent.
    pub r#for: Option<DurationText>,
    /// With Evict or Stop, the pod gives way when other work waits for its room.
    pub action: Option<IdleAction>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum IdleAction {
    Warn,
    Evict,
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NamespaceName(
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))] pub String,
);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    pub match_labels: Option<Labels>,
    pub match_expressions: Option<Vec<LabelRequirement>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LabelRequirement {
    pub key: String,
    pub operator: String,
    pub values: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LocalQueue {
    pub namespace: NamespaceName,
    pub name: NameOrEmpty,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum QueueOrder {
    BestEffort,
    Strict,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Preemption {
    /// LowerPriority, or Never.
    pub within_queue: Option<MayEvict>,
    /// Of what other queues borrow, to get its guarantee.
    pub for_guarantee: Option<MayEvict>,
    /// Of what other queues borrow, to get its fair share.
    pub for_fair_share: Option<MayEvict>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum MayEvict {
    Any,
    LowerPriority,
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Flavor {
    pub name: Option<String>,
    /// It is for the pods that ask for any of these; for all if empty.
    pub resources: Option<Vec<String>>,
    pub node_labels: Option<Labels>,
    pub tolerations: Option<Vec<Toleration>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum QueueMode {
    Active,
    Paused,
    Draining,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Budget {
    #[schemars(range(min = 0))]
    pub gpu_hours: f64,
    /// From 1s to 92d.
    pub period: DurationText,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QueueStatus {
    pub state: Option<String>,
    pub guaranteed: Option<BTreeMap<String, String>>,
    pub share: Option<BTreeMap<String, String>>,
    pub used: Option<BTreeMap<String, String>>,
    pub demand: Option<BTreeMap<String, String>>,
    pub running: Option<i64>,
    pub pending: Option<i64>,
    pub gpu_hours_spent: Option<f64>,
    /// What its weight is scaled by for its past usage, from 1 for none.
    pub standing: Option<f64>,
    /// Why Berth does not take the spec as it stands.
    pub refused: Option<String>,
    pub observed_generation: Option<i64>,
    pub conditions: Option<Vec<Condition>>,
}
