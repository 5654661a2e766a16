//! Stored objects with their present state, as the ledger or a simulation reports them.

use std::time::Duration;
use uuid::Uuid;

use crate::amounts::Amounts;
use crate::job::JobProgress;
use crate::pod::{Assignment, Outcome};
use crate::reason::Reason;
use crate::placement::Grant;
use crate::usage::NodeUsage;

/// What every stored object has.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    pub uid: Uuid,
    /// JSON, as submitted.
    pub manifest: String,
    /// RFC 3339. A simulation has no calendar.
    pub created: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct PodRecord {
    pub stored: Stored,
    pub name: String,
    pub job_index: Option<u32>,
    pub binding: Option<String>,
    pub is_mirrored: bool,
    pub assignment: Assignment,
    /// Annotations set after it was submitted; `None` removes one.
    pub annotations: std::collections::BTreeMap<String, Option<String>>,
    pub priority: i32,
    /// Its binding's, if it has one.
    pub queue: String,
    pub node: Option<String>,
    pub grants: Vec<Grant>,
    pub cores: crate::cpu_pinning::PinnedCores,
    pub plugin_parts: crate::plugins::PluginParts,
    /// Its agent has yet to apply a resize.
    pub is_resizing: bool,
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    pub preemptions: u32,
    /// It has been evicted, and is in its grace period.
    pub is_terminating: bool,
    /// How long after the start of a simulation the pod was placed.
    pub placed_after: Option<Duration>,
    /// The name of a token.
    pub submitted_by: Option<String>,
    pub trace_id: Option<String>,
    pub attempt: i32,
    /// As its agent last said.
    pub status: Option<crate::run::RunStatus>,
}

/// All that is left of a pod that has been deleted, until its node has stopped it.
#[derive(Clone, Debug)]
pub struct TerminatingPod {
    pub uid: Uuid,
    pub namespace: String,
    pub name: String,
    pub queue: String,
    pub node: String,
    /// The `berth.dev/devices` annotation.
    pub devices: String,
    /// The end of its grace period, in RFC 3339.
    pub deadline: String,
}

#[derive(Clone, Debug)]
pub struct NodeRecord {
    pub stored: Stored,
    pub usage: NodeUsage,
    pub agent: Option<(crate::node_info::Lease, crate::node_info::NodeInfo)>,
}

#[derive(Clone, Debug)]
pub struct DeviceRecord {
    pub node: String,
    pub model: String,
    pub resource: String,
    pub card: crate::cards::Card,
    /// From its agent.
    pub info: Option<crate::node_info::DeviceInfo>,
    /// `NAMESPACE/NAME` of each pod on it.
    pub pods: Vec<String>,
}

/// Its amounts take in the queues below it.
#[derive(Clone, Debug, Default)]
pub struct QueueRecord {
    pub stored: Stored,
    pub mode: crate::queue::QueueMode,
    /// Its own, or its children's sum; none once its budget is spent.
    pub guarantee: Amounts,
    pub share: Amounts,
    pub used: Amounts,
    /// What runs and what waits.
    pub demand: Amounts,
    pub pending: i64,
    /// GPU-hours so far in this period, if it has a budget.
    pub spent: Option<f64>,
    pub is_over_budget: bool,
}

/// One step in a pod's story.
#[derive(Clone, Debug)]
pub struct EventRecord {
    pub id: String,
    /// RFC 3339.
    pub time: String,
    pub namespace: String,
    pub pod: String,
    pub reason: String,
    pub message: String,
}

/// The GPU time that some pods took.
#[derive(Clone, Debug)]
pub struct UsageRecord {
    pub queue: String,
    pub namespace: String,
    pub model: String,
    pub gpu_hours: f64,
    /// What evictions threw away, of the runs that ended in the period.
    pub lost_gpu_hours: f64,
}

#[derive(Clone, Debug)]
pub struct BindingRecord {
    pub stored: Stored,
    pub binding: crate::queue::Binding,
    /// Members that have been given a node, finished or not.
    pub scheduled: i64,
    pub pending: i64,
}

#[derive(Clone, Debug)]
pub struct JobRecord {
    pub stored: Stored,
    pub progress: JobProgress,
    /// The name of a token.
    pub submitted_by: Option<String>,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug)]
pub struct RuleRecord {
    pub stored: Stored,
    /// Unfinished pods that it matches now.
    pub matching_pods: i64,
}

/// What someone did to one object.
#[derive(Clone, Debug)]
pub struct ChangeRecord {
    /// Unique, and in order of time.
    pub id: String,
    /// RFC 3339.
    pub time: String,
    pub actor: String,
    pub action: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub trace_id: Option<String>,
}
