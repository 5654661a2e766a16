//! The bodies that describe the cluster as a whole: status, audit, usage and snapshot.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::node_info::NodeMetrics;
use berth_model::snapshot::Snapshot;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub pods: PodCounts,
    pub nodes: i64,
    pub gpus: GpuCounts,
    pub queues: i64,
    /// The queue-binding that leads, if one does.
    pub leader: Option<String>,
    /// What tells it from other installs on its NATS.
    #[serde(default)]
    pub install: String,
    /// The processes heard from in the last few seconds.
    pub services: Vec<Service>,
    /// Given if a kube-bridge has ever run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<BridgeStatus>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BridgeStatus {
    /// The kube-bridge that acts, if one does.
    pub bridge: Option<String>,
    /// Each feature that is not working, such as for want of access to a resource, with the reason.
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PodCounts {
    pub pending: i64,
    pub running: i64,
    pub finished: i64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GpuCounts {
    pub total: i64,
    /// As quotas count it.
    pub allocated: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Service {
    pub service: String,
    pub instance: String,
    pub pid: u32,
    pub version: String,
    /// `HOST:PORT` of its `/metrics`, `/healthz` and `/readyz`.
    pub monitor: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditReport {
    #[serde(rename = "claims")]
    pub allocations: u64,
    pub nodes: u64,
    pub queues: u64,
    pub differences: Vec<String>,
    /// Why some resource plugins' usage could not be checked.
    #[serde(default)]
    pub unchecked: BTreeSet<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeTop {
    pub node: String,
    #[schema(value_type = Object)]
    pub usage: NodeMetrics,
}

/// GPU time over a period.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// RFC 3339.
    pub since: String,
    pub until: String,
    pub items: Vec<UsageItem>,
    /// The runs whose cards did nothing for the most GPU-hours, largest first.
    #[serde(default, rename = "largestWaste")]
    pub largest_waste: Vec<Waste>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Waste {
    pub namespace: String,
    /// Null once the pod has been deleted.
    pub pod: Option<String>,
    pub queue: String,
    pub user: String,
    pub gpu_hours: f64,
    pub used_gpu_hours: f64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageItem {
    pub queue: String,
    pub namespace: String,
    /// Empty for nodes that name none.
    pub model: String,
    /// The submitter's token, if `byUser` was asked for. Empty if it is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The value of the label that `byLabel` names. Empty for pods without it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    pub gpu_hours: f64,
    /// What evictions threw away, of the runs that ended in the period.
    #[serde(default)]
    pub lost_gpu_hours: f64,
    /// The part of `gpuHours` whose cards were measured.
    #[serde(default)]
    pub measured_gpu_hours: f64,
    /// The part of that in which they were busy.
    #[serde(default)]
    pub used_gpu_hours: f64,
    /// Core-hours that were requested, if `cpu` was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_hours: Option<f64>,
}

/// For `berth simulate --live`. Only the same version of Berth can read `state`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = LiveState)]
pub struct LiveSnapshot {
    pub version: String,
    pub policy: String,
    #[serde(rename = "holdPercent")]
    pub reservation_percent: f64,
    #[serde(default)]
    pub moves_per_hour: usize,
    #[schema(value_type = Object)]
    pub state: Snapshot,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TargetGroup {
    pub targets: Vec<String>,
    pub labels: BTreeMap<String, String>,
}
