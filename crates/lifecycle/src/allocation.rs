//! An allocation, with all that the ledger keeps of it.

use std::sync::Arc;
use std::time::Duration;

use berth_model::allocation::{Allocation, AllocationId, AllocationMeta, EvictionCause};
use berth_model::names;
use berth_model::placement::{Grant, Placement};
use berth_model::plugins::PluginAllocations;
use berth_model::run::{DeviceAllocation, RunId, RunStatus};
use berth_model::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::resize::{ResizeState, ResizeTicket};

#[derive(Clone, Debug)]
pub struct AllocationRow {
    pub id: AllocationId,
    /// The pod, and which of its attempts this is.
    pub owner: RunId,
    pub state: AllocationState,
    pub executor: Executor,
    pub queue: Arc<str>,
    pub placement: Placement,
    pub meta: AllocationMeta,
    pub started_at: Timestamp,
    /// When the pod's duration is over.
    pub ends_at: Option<Timestamp>,
    pub eviction: Option<Arc<EvictionRecord>>,
    pub plugin_allocations: Option<PluginAllocations>,
    /// What device plugins gave the pod, once its agent has reported that.
    pub devices: Option<Vec<DeviceAllocation>>,
    /// The agent's last report of the pod.
    pub status: Option<Arc<RunStatus>>,
    pub resize: Option<Arc<ResizeState>>,
}

/// In every state the capacity is still taken. `deadline` is the end of the grace period.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllocationState {
    Placed,
    /// The pod has been evicted, must fail, or is terminating in Kubernetes.
    Stopping {
        deadline: Timestamp,
    },
    /// The pod's row is gone, so its name is kept here. Older releases kept only the namespace.
    Deleted {
        deadline: Timestamp,
        namespace: String,
        name: Option<String>,
    },
}

/// What runs a pod. With an executor, only that executor's report ends the allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    /// The node is only described by a manifest, and the pod ends by the clock.
    None,
    Agent,
    Kubelet,
}

/// When and why a pod was evicted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EvictionRecord {
    pub at: Timestamp,
    pub cause: EvictionCause,
    pub message: String,
    #[serde(rename = "namespace")]
    pub preemptor_namespace: Option<String>,
    #[serde(rename = "name")]
    pub preemptor_name: Option<String>,
}

/// An allocation whose capacity a transition frees.
#[derive(Clone, Debug)]
pub struct EndedAllocation {
    pub row: AllocationRow,
    pub namespace: String,
    /// For an eviction: how long the pod had run since its last checkpoint.
    pub lost_work: Option<Duration>,
}

impl AllocationRow {
    pub fn is_placed(&self) -> bool {
        self.state == AllocationState::Placed
    }

    pub fn grace_ends_at(&self) -> Option<Timestamp> {
        match self.state {
            AllocationState::Placed => None,
            AllocationState::Stopping { deadline } | AllocationState::Deleted { deadline, .. } => {
                Some(deadline)
            }
        }
    }

    /// The grants of device plugins' devices, as against cards.
    pub fn plugin_devices(&self) -> impl Iterator<Item = &Grant> {
        self.placement
            .grants
            .iter()
            .filter(|grant| grant.resource != names::GPU && grant.claim.is_none())
    }

    /// The ticket of the allocation's last resize.
    pub fn resize_ticket(&self, is_change: bool) -> ResizeTicket {
        let number = self.resize.as_ref().map_or(0, |resize| resize.number);
        ResizeTicket { pod: self.owner.pod.0, attempt: self.owner.attempt, number, is_change }
    }

    /// The allocation as the scheduler sees it.
    pub fn view(&self) -> Allocation {
        Allocation {
            pod: self.owner.pod,
            queue: self.queue.clone(),
            placement: self.placement.clone(),
            meta: self.meta.clone(),
            started_at: self.started_at,
            ends_at: self.ends_at,
            grace_ends_at: self.grace_ends_at(),
        }
    }
}

/// Whether two placements count alike toward the usage of a node and a queue.
pub(crate) fn is_same_size(one: &Placement, other: &Placement) -> bool {
    one.resources == other.resources
        && one.cards == other.cards
        && one.gpu_micros == other.gpu_micros
        && one.cores == other.cores
        && one.claims == other.claims
}
