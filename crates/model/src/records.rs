//! Stored objects with their present state, as the ledger or a simulation reports them.

use std::collections::BTreeMap;
use std::time::Duration;

use uuid::Uuid;

use crate::advance::AdvanceReservation;
use crate::amounts::Amounts;
use crate::cards::Card;
use crate::cpu_pinning::PinnedCores;
use crate::idle::Idle;
use crate::job::JobProgress;
use crate::node_info::{DeviceInfo, Lease, NodeInfo};
use crate::placement::Grant;
use crate::plugins::PluginAllocations;
use crate::pod::{Assignment, Outcome};
use crate::queue::{Binding, QueueMode};
use crate::reason::Reason;
use crate::run::RunStatus;
use crate::time::Timestamp;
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
    /// Annotations set after submission; `None` removes one.
    pub annotations: BTreeMap<String, Option<String>>,
    pub priority: i32,
    /// The binding's queue, if the pod has a binding.
    pub queue: String,
    pub node: Option<String>,
    pub grants: Vec<Grant>,
    pub cores: PinnedCores,
    pub plugin_allocations: PluginAllocations,
    /// The agent has yet to apply a resize.
    pub is_resizing: bool,
    pub outcome: Option<Outcome>,
    pub reason: Option<Reason>,
    pub evictions: u32,
    pub moves: u32,
    pub idle: Option<Idle>,
    /// The pod has been evicted, and is in its grace period.
    pub is_terminating: bool,
    /// How long after the start of a simulation the pod was placed.
    pub placed_after: Option<Duration>,
    /// The name of a token.
    pub submitted_by: Option<String>,
    pub trace_id: Option<String>,
    pub attempt: i32,
    /// The agent's last report.
    pub status: Option<RunStatus>,
    /// When its latest run began, in RFC 3339, and how long it has lasted.
    pub started: Option<String>,
    pub run_seconds: Option<f64>,
}

/// What remains of a deleted pod until the node has stopped it.
#[derive(Clone, Debug)]
pub struct TerminatingPod {
    pub uid: Uuid,
    pub namespace: String,
    pub name: String,
    pub queue: String,
    pub node: String,
    /// The `berth.dev/devices` annotation.
    pub devices: String,
    /// The end of the grace period, in RFC 3339.
    pub deadline: String,
}

#[derive(Clone, Debug)]
pub struct NodeRecord {
    pub stored: Stored,
    pub usage: NodeUsage,
    pub agent: Option<(Lease, NodeInfo)>,
}

#[derive(Clone, Debug)]
pub struct DeviceRecord {
    pub node: String,
    pub model: String,
    pub resource: String,
    pub card: Card,
    /// Reported by the node's agent.
    pub info: Option<DeviceInfo>,
    /// `NAMESPACE/NAME` of each pod on the device.
    pub pods: Vec<String>,
}

/// A queue's state. The amounts include its descendants'.
#[derive(Clone, Debug, Default)]
pub struct QueueRecord {
    pub stored: Stored,
    pub mode: QueueMode,
    /// The queue's guarantee, or else the sum of its children's. Empty once the budget is spent.
    pub guarantee: Amounts,
    pub share: Amounts,
    pub used: Amounts,
    /// What runs and what waits.
    pub demand: Amounts,
    pub waiting: i64,
    /// GPU-hours so far in this period, if the queue has a budget.
    pub spent: Option<f64>,
    pub is_over_budget: bool,
    pub is_terminating: bool,
    /// What its weight is scaled by for its past usage, from 1 for none. `None` if that does not count.
    pub standing: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct ReservationRecord {
    pub stored: Stored,
    pub reservation: AdvanceReservation,
    pub now: Timestamp,
    /// Where it would be if it were needed now.
    pub nodes: Vec<String>,
    /// How many of its members have no node.
    pub missing: u32,
    pub running: usize,
}

impl ReservationRecord {
    pub const STATES: [&str; 4] = ["Booked", "Active", "Short", "Ended"];

    pub fn state(&self) -> &'static str {
        if self.now >= self.reservation.end() {
            "Ended"
        } else if self.missing > 0 {
            "Short"
        } else if self.now >= self.reservation.start {
            "Active"
        } else {
            "Booked"
        }
    }
}

/// One event in a pod's history.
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
    /// The submitter's token, and the value of a label, if the time is summed by these.
    pub user: Option<String>,
    pub label: Option<String>,
    pub gpu_hours: f64,
    /// What evictions threw away, of the runs that ended in the period.
    pub lost_gpu_hours: f64,
    /// The part of `gpu_hours` whose cards were measured, and the part of that in which they were busy.
    pub measured_gpu_hours: f64,
    pub used_gpu_hours: f64,
    /// Core-hours that were requested, if they are summed.
    pub cpu_hours: Option<f64>,
}

#[derive(Clone, Debug)]
pub struct BindingRecord {
    pub stored: Stored,
    pub binding: Binding,
    /// Members that have been given a node, finished or not.
    pub scheduled: i64,
    pub waiting: i64,
}

#[derive(Clone, Debug)]
pub struct JobRecord {
    pub stored: Stored,
    pub progress: JobProgress,
    /// The name of a token.
    pub submitted_by: Option<String>,
    pub outcome: Option<Outcome>,
    /// A reason and a message.
    pub failure: Option<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct RuleRecord {
    pub stored: Stored,
    /// Unfinished pods that the rule matches now.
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

/// A run whose cards were measured, and were not always busy.
#[derive(Clone, Debug)]
pub struct WasteRecord {
    pub namespace: String,
    /// `None` once the pod has been deleted.
    pub pod: Option<String>,
    pub queue: String,
    pub user: String,
    pub gpu_hours: f64,
    pub used_gpu_hours: f64,
}
