//! What a simulation predicts: the result of a dry run, and why a pod waits.
//!
//! Each `pod` field holds `NAMESPACE/NAME`.

use berth_model::placement::Grant;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// What would become of the new pods, if nothing else arrived and every duration were kept.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forecast {
    pub pods: Vec<PodStart>,
    pub victims: Vec<Victim>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Start)]
pub struct PodStart {
    pub pod: String,
    pub queue: String,
    /// Null if no start can be foreseen.
    pub in_seconds: Option<f64>,
    pub node: Option<String>,
    /// As in the annotation `berth.dev/devices`.
    #[schema(value_type = Vec<Object>)]
    pub devices: Vec<Grant>,
    /// Why it would not start at once.
    pub message: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Victim {
    /// Null if this token may not see it.
    pub pod: Option<String>,
    pub queue: String,
    pub node: String,
    pub in_seconds: f64,
    pub message: String,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub pod: String,
    pub queue: String,
    /// Null if nothing blocks it.
    pub reason: Option<String>,
    pub message: String,
    pub waited_seconds: f64,
    /// Among the pods that wait in its queue, from 1; 0 if it does not wait.
    pub position: usize,
    pub waiting_in_queue: usize,
    pub queues_ahead: Vec<String>,
    /// The first few of the pods that have what it needs.
    #[serde(rename = "holders")]
    pub blocking_pods: Vec<BlockingPod>,
    #[serde(rename = "holderCount")]
    pub blocking_pod_count: usize,
    pub remedies: Vec<String>,
    pub starts_in_seconds: Option<f64>,
    pub starts_on: Option<String>,
    /// It would not fit even if the nodes that take pods were empty.
    #[serde(default)]
    pub never_fits: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Obstacle)]
pub struct BlockingPod {
    /// Null if this token may not see it.
    pub pod: Option<String>,
    pub queue: String,
    pub node: String,
    pub gpus: f64,
    pub priority: i32,
    pub ends_in_seconds: Option<f64>,
}

/// What moving the movable pods could free. Nothing is moved.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Defragmentation {
    /// How many pods may be moved now.
    pub movable_pods: usize,
    /// The nodes that would have no GPU in use.
    pub freed_nodes: Vec<String>,
    /// How many more cards would be wholly free.
    pub freed_gpus: usize,
    pub moves: Vec<PodMove>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodMove {
    /// Null if this token may not see it.
    pub pod: Option<String>,
    pub queue: String,
    /// `NODE/CARD,CARD`.
    pub from: String,
    pub to: String,
    pub lost_gpu_hours: f64,
}
