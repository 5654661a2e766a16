//! What is asked, kept and answered in resizing a running pod.

use std::collections::BTreeMap;

use berth_model::cpu_pinning::PinnedCores;
use berth_model::placement::Placement;
use berth_model::plugins::PluginAllocations;
use berth_model::resize::{Limits, ResizeRequest, ResizeResult};
use berth_model::shape::Shape;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

#[derive(Clone, Copy, Debug)]
pub enum ResizeAction<'a> {
    Resources {
        container: &'a str,
        changes: &'a BTreeMap<String, String>,
    },
    RollBack,
    /// Rolls back the resize of this number, if the pod's agent has still not answered.
    GiveUp(u32),
}

/// An allocation's resizes so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ResizeState {
    /// The number of the last resize.
    pub number: u32,
    pub(crate) pending: Option<PendingResize>,
    pub(crate) failure: Option<ResizeResult>,
    pub undo: Option<Undo>,
}

/// A resize that the agent has yet to confirm. Meanwhile the allocation covers both sizes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PendingResize {
    pub size: PodSize,
    pub limits: BTreeMap<String, Limits>,
    /// What stays allocated if the agent fails.
    pub fallback: Placement,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PodSize {
    /// A JSON patch from the submitted manifest to the effective one.
    pub patch: Vec<Value>,
    pub shape: Shape,
    pub placement: Placement,
}

/// How to take back the last resize.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Undo {
    Size {
        patch: Vec<Value>,
        cores: PinnedCores,
    },
    /// The allocations as they were, and by plugin what was added to its usage.
    Plugins {
        #[serde(rename = "parts")]
        allocations: PluginAllocations,
        deltas: BTreeMap<String, Value>,
    },
}

/// Names one resize, so that its outcome can be looked up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ResizeTicket {
    pub pod: Uuid,
    pub attempt: i32,
    pub number: u32,
    /// False if the pod had that size already.
    pub is_change: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResizeOutcome {
    Pending,
    Applied,
    Failed(String),
}

impl ResizeState {
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// What the agent is to apply, with the cores that the pod has by then.
    pub fn request(self) -> Option<(ResizeRequest, PinnedCores)> {
        let PendingResize { size, limits, .. } = self.pending?;
        Some((ResizeRequest { number: self.number, limits }, size.placement.cores))
    }

    pub fn outcome(&self, ticket: ResizeTicket) -> ResizeOutcome {
        if let Some(ResizeResult { number, failure: Some(why) }) = &self.failure
            && *number == ticket.number
            && ticket.is_change
        {
            ResizeOutcome::Failed(why.clone())
        } else if self.is_pending() && self.number == ticket.number {
            ResizeOutcome::Pending
        } else {
            ResizeOutcome::Applied
        }
    }
}
