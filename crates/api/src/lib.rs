//! The routes and bodies that the command line shares with the gateway.

mod access;

use berth_model::error::{Refusal, Warning};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::access::*;
use crate::schemas;

pub const APPLY: &str = "/v1/apply";
pub const DELETE: &str = "/v1/delete";
pub const STATUS: &str = "/v1/status";
pub const AUDIT: &str = "/v1/audit";
pub const TOKENS: &str = "/v1/tokens";
pub const EXPLAIN: &str = "/v1/explain";
pub const USAGE: &str = "/v1/usage";
pub const SNAPSHOT: &str = "/v1/snapshot";
pub const TOP: &str = "/v1/top";
pub const SIGN_IN_LINKS: &str = "/v1/sign-in-links";
pub const RESUMED_TOKENS: &str = "/v1/resumed-tokens";
pub const ADDRESS: &str = "/v1/address";
pub const DEVICE_LOGINS: &str = "/v1/device-logins";
pub const DEVICE_LOGIN_POLLS: &str = "/v1/device-logins/polls";
pub const WHOAMI: &str = "/v1/whoami";
/// A UUID. A repeat of a call with the same one is answered, not run again.
pub const CALL_ID_HEADER: &str = "idempotency-key";

/// What can be listed, at `/v1/PLURAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToSchema)]
#[schema(rename_all = "lowercase")]
pub enum Resource {
    Nodes,
    Devices,
    Pods,
    Jobs,
    Queues,
    QueueBindings,
    Rules,
    PriorityClasses,
    Events,
    Changes,
}

impl Resource {
    pub const ALL: [Self; 10] = [
        Self::Nodes,
        Self::Devices,
        Self::Pods,
        Self::Jobs,
        Self::Queues,
        Self::QueueBindings,
        Self::Rules,
        Self::PriorityClasses,
        Self::Events,
        Self::Changes,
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
            Self::Events => "events",
            Self::Changes => "changes",
        }
    }
}

/// The answer to an apply or a delete.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Changed {
    /// For each object sent, in order: created, configured, unchanged, deleted or not found.
    #[schema(value_type = Vec<String>)]
    pub results: Vec<std::borrow::Cow<'static, str>>,
    #[schema(value_type = Vec<schemas::Finding>)]
    pub warnings: Vec<Warning>,
    /// Set if the call is being traced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// Set for a dry run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<schemas::Forecast>)]
    pub forecast: Option<berth_simulator::Forecast>,
}

/// GPU time over a period.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    /// RFC 3339.
    pub since: String,
    pub until: String,
    pub items: Vec<UsageItem>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UsageItem {
    pub queue: String,
    pub namespace: String,
    /// Empty for nodes that name none.
    pub model: String,
    pub gpu_hours: f64,
    /// What evictions threw away, of the runs that ended in the period.
    #[serde(default)]
    pub lost_gpu_hours: f64,
}

/// For `berth simulate --live`. Only the same version of Berth can read `state`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LiveState {
    pub version: String,
    pub policy: String,
    pub hold_percent: f64,
    #[schema(value_type = Object)]
    pub state: berth_model::snapshot::Snapshot,
}

/// The body of every error.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub message: String,
    /// Set if one object is at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<schemas::Finding>)]
    pub refusal: Option<Refusal>,
}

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
    /// What is off, and why.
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
    pub claims: u64,
    pub nodes: u64,
    pub queues: u64,
    pub differences: Vec<String>,
    /// Why some resource plugins' books could not be checked.
    #[serde(default)]
    pub unchecked: std::collections::BTreeSet<String>,
}

/// One line of a watch.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    /// Of a deleted object, only its kind and names. Absent for `SYNCED`.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    #[schema(value_type = Object)]
    pub object: serde_json::Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    Added,
    Modified,
    Deleted,
    /// The events so far give the whole state at one moment. It also keeps a quiet stream alive.
    Synced,
    /// The stream ends, and `object` is a Problem.
    Error,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeAction {
    Cordon,
    Uncordon,
    Drain,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum QueueAction {
    Pause,
    Drain,
    Resume,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Maintained {
    /// How many are still on the node.
    pub pods: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeTop {
    pub node: String,
    #[schema(value_type = Object)]
    pub usage: berth_model::node_info::NodeMetrics,
}

/// One line of a pod's stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum LogEvent {
    Waiting {
        #[schema(value_type = String)]
        uid: uuid::Uuid,
        /// Null until it has been looked at.
        message: Option<String>,
    },
    Placed {
        #[schema(value_type = String)]
        uid: uuid::Uuid,
        node: String,
        attempt: i32,
    },
    Notice {
        message: String,
    },
    #[serde(rename_all = "camelCase")]
    Output {
        container: String,
        is_stderr: bool,
        /// Base64.
        data: String,
        #[schema(value_type = String)]
        cursor: Cursor,
    },
    /// All so far has been sent. It also keeps a quiet stream alive.
    Synced,
    /// The stream ends with this, or with `deleted`.
    #[serde(rename_all = "camelCase")]
    Ended {
        exit_code: i32,
        /// A word for the message, such as `OOMKilled`.
        reason: Option<String>,
        message: Option<String>,
    },
    Deleted,
}

/// A place in a pod's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cursor {
    pub attempt: i32,
    pub offset: i64,
}

impl From<Cursor> for String {
    fn from(Cursor { attempt, offset }: Cursor) -> Self {
        format!("{attempt}.{offset}")
    }
}

impl TryFrom<String> for Cursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parsed = |(attempt, offset): (&str, &str)| {
            Some(Self { attempt: attempt.parse().ok()?, offset: offset.parse().ok()? })
        };
        text.split_once('.').and_then(parsed).ok_or("is not a cursor")
    }
}

/// What tells a listed object from the others, and from a later one of its name.
pub fn identity_of(object: &serde_json::Value) -> &str {
    let metadata = &object["metadata"];
    metadata["uid"].as_str().or(metadata["name"].as_str()).unwrap_or_default()
}
