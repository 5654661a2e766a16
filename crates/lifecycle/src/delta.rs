//! The rows that a transition changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::AllocationId;
use berth_model::node::{NodeId, NodeSpec};
use berth_model::node_info::NodeMetrics;
use berth_model::pod::PodUid;
use berth_model::queue::{BindingKey, QueueSpec};
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::usage::ClusterUsage;

use crate::agent::AgentRow;
use crate::allocation::{AllocationRow, EndedAllocation};
use crate::follow_ups::FollowUps;
use crate::job::JobRow;
use crate::pod::{FinishedPod, JobUid, NewPod, PodRow, PodTemplate};
use crate::state::IdSource;

/// Each row is given whole, as it is to be. In a map, `None` deletes the row. Large rows are boxed,
/// because a map allocates for eleven even to hold one.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    /// For each item of a command that may be refused item by item, whether it was carried out:
    /// a plan's groups, or an agent's runs, where it means that the run should go on.
    pub accepted: Vec<bool>,

    /// In order of arrival.
    pub new_pods: Vec<NewPod>,
    pub pods: BTreeMap<PodUid, Option<Box<PodRow>>>,
    /// Those of `pods` that finish.
    pub finished_pods: Vec<FinishedPod>,
    pub templates: BTreeMap<PodUid, Arc<PodTemplate>>,

    /// New and changed ones.
    pub allocations: BTreeMap<AllocationId, Box<AllocationRow>>,
    pub ended_allocations: BTreeMap<AllocationId, Box<EndedAllocation>>,
    pub reservations: BTreeMap<ReservationId, Option<Arc<Reservation>>>,
    pub raises_plan_version: bool,

    pub jobs: BTreeMap<JobUid, Option<JobRow>>,
    /// The gangs that lose a running member, which starts the wait for a replacement.
    pub gangs_that_lost_members: BTreeSet<BindingKey>,

    pub agents: BTreeMap<String, Option<AgentRow>>,
    /// For nodes among `agents`.
    pub node_metrics: BTreeMap<String, NodeMetrics>,
    pub node_specs: BTreeMap<String, Arc<NodeSpec>>,
    /// Those of `node_specs` for which no Node had been applied.
    pub new_nodes: Vec<String>,
    pub removed_nodes: Vec<NodeId>,
    pub queues: Vec<(String, QueueSpec)>,
    /// Only the nodes and queues whose usage changes.
    pub usage: ClusterUsage,

    /// What is left of the state's ids.
    pub ids: IdSource,
    pub follow_ups: FollowUps,
}
