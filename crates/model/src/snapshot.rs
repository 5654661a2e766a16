//! A cluster at one moment, from which a simulation can go on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::advance::AdvanceReservation;
use crate::allocation::Allocation;
use crate::catalog::Catalog;
use crate::durations::PastRun;
use crate::job::{JobProgress, JobSpec};
use crate::node::NodeSpec;
use crate::object::ObjectKey;
use crate::pod::Lane;
use crate::queue::Binding;
use crate::reservation::Reservation;
use crate::rule::Rule;
use crate::time::{Timestamp, as_optional_millis};
use crate::usage::NodeUsage;

/// Node ids and pod UIDs are positions in `nodes` and `pods`, in allocations and reservations too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub now: Timestamp,
    /// The moment from which budget periods are counted.
    pub origin: Timestamp,
    pub catalog: Catalog,
    /// GPU-hours so far in this period, for each queue that has a budget.
    pub spent: BTreeMap<String, f64>,
    pub nodes: Vec<SnapshotNode>,
    pub rules: Vec<Rule>,
    pub bindings: Vec<Binding>,
    pub jobs: Vec<SnapshotJob>,
    pub lanes: Vec<Arc<Lane>>,
    /// The pods that wait or run, and the members of gangs that have succeeded, oldest first.
    pub pods: Vec<SnapshotPod>,
    #[serde(rename = "holds")]
    pub reservations: Vec<Arc<Reservation>>,
    /// Oldest first.
    pub advance_reservations: Vec<AdvanceReservation>,
    /// See [`crate::changes::QueueState::past_usage`].
    pub past_usage: BTreeMap<String, f64>,
    /// For the top-level queues. Without it their past usage stays as it is.
    #[serde(default, with = "as_optional_millis")]
    pub usage_half_life: Option<Duration>,
    /// The newest, oldest first.
    pub past_runs: Vec<PastRun>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotNode {
    pub name: String,
    /// `None` if only prebound pods have named the node.
    pub spec: Option<Arc<NodeSpec>>,
    #[serde(rename = "book")]
    pub usage: NodeUsage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotJob {
    pub key: ObjectKey,
    pub spec: Box<JobSpec>,
    pub priority: i32,
    pub progress: JobProgress,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotPod {
    pub name: String,
    pub lane: usize,
    pub priority: i32,
    #[serde(rename = "since")]
    pub queued_at: Timestamp,
    #[serde(default, with = "as_optional_millis")]
    pub duration: Option<Duration>,
    pub evictions: u32,
    /// The Job's position in `jobs`, and the pod's completion index.
    pub job: Option<(usize, u32)>,
    #[serde(rename = "claim")]
    pub allocation: Option<Arc<Allocation>>,
    pub has_succeeded: bool,
}
