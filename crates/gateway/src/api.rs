//! The routes and bodies that the command line shares with the gateway.

use berth_model::{Refusal, Warning};
use serde::{Deserialize, Serialize};

pub const APPLY: &str = "/v1/apply";
pub const DELETE: &str = "/v1/delete";
pub const STATUS: &str = "/v1/status";
pub const AUDIT: &str = "/v1/audit";
/// A UUID. A repeat of a call with the same one is answered, not run again.
pub const CALL_ID_HEADER: &str = "idempotency-key";

/// What can be listed, at `/v1/PLURAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Nodes,
    Devices,
    Pods,
    Jobs,
    Queues,
    QueueBindings,
    Rules,
    PriorityClasses,
}

impl Resource {
    pub const ALL: [Self; 8] = [
        Self::Nodes,
        Self::Devices,
        Self::Pods,
        Self::Jobs,
        Self::Queues,
        Self::QueueBindings,
        Self::Rules,
        Self::PriorityClasses,
    ];

    pub fn plural(self) -> &'static str {
        match self {
            Self::Nodes => "nodes",
            Self::Devices => "devices",
            Self::Pods => "pods",
            Self::Jobs => "jobs",
            Self::Queues => "queues",
            Self::QueueBindings => "queuebindings",
            Self::Rules => "rules",
            Self::PriorityClasses => "priorityclasses",
        }
    }
}

/// The answer to an apply or a delete.
#[derive(Debug, Serialize, Deserialize)]
pub struct Changed {
    /// For each object sent, in order: created, configured, unchanged, deleted or not found.
    pub results: Vec<std::borrow::Cow<'static, str>>,
    pub warnings: Vec<Warning>,
}

/// The body of every error.
#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    pub message: String,
    /// Set if one object is at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub pods: PodCounts,
    pub nodes: i64,
    pub gpus: GpuCounts,
    pub queues: i64,
    /// The queue-binding that leads, if one does.
    pub leader: Option<String>,
    /// The processes heard from in the last few seconds.
    pub services: Vec<Service>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PodCounts {
    pub pending: i64,
    pub running: i64,
    pub finished: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuCounts {
    pub total: i64,
    /// As quotas count it.
    pub allocated: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Service {
    pub service: String,
    pub instance: String,
    pub pid: u32,
    pub version: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct AuditReport {
    pub claims: u64,
    pub nodes: u64,
    pub queues: u64,
    pub differences: Vec<String>,
}
