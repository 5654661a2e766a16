//! A cluster at one moment, from which a simulation can go on.

use std::time::Duration;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::allocation::Allocation;
use crate::catalog::Catalog;
use crate::job::{JobProgress, JobSpec};
use crate::node::NodeSpec;
use crate::object::ObjectKey;
use crate::pod::Lane;
use crate::queue::Binding;
use crate::reservation::Reservation;
use crate::rule::Rule;
use crate::time::Timestamp;
use crate::usage::NodeUsage;

/// Nodes and pods are numbered by their positions here, in claims and holds too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub now: Timestamp,
    /// From which budgets' periods are counted.
    pub origin: Timestamp,
    pub catalog: Catalog,
    /// GPU-hours so far in this period, for each queue that has a budget.
    pub spent: BTreeMap<String, f64>,
    pub nodes: Vec<SnapshotNode>,
    pub rules: Vec<Rule>,
    pub bindings: Vec<Binding>,
    pub jobs: Vec<SnapshotJob>,
    pub lanes: Vec<Arc<Lane>>,
    /// Those that wait or run, and the members of gangs that have succeeded, oldest first.
    pub pods: Vec<SnapshotPod>,
    #[serde(rename = "holds")]
    pub reservations: Vec<Arc<Reservation>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotNode {
    pub name: String,
    /// `None` if only facts have named it.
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
    #[serde(default, with = "crate::time::as_optional_millis")]
    pub duration: Option<Duration>,
    pub evictions: u32,
    /// Its Job, and its index there.
    pub job: Option<(usize, u32)>,
    #[serde(rename = "claim")]
    pub allocation: Option<Arc<Allocation>>,
    pub has_succeeded: bool,
}
