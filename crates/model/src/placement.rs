//! What one pod takes from one node.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::Amounts;
use crate::cpu_pinning::PinnedCores;
use crate::names;
use crate::node::NodeId;

/// What a pod is allocated on one card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardCharge {
    pub slot: u32,
    pub milli: u32,
    pub memory_mib: u32,
    pub whole: bool,
}

/// An entry of the `berth.dev/devices` annotation: one container on one card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub container: String,
    pub resource: String,
    pub id: String,
    pub milli: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
}

/// Everything that one pod takes from one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub node: NodeId,
    /// The node's generation at the time of planning.
    pub generation: i64,
    /// Everything but GPUs.
    pub resources: Arc<Amounts>,
    pub cards: Vec<CardCharge>,
    /// What the cards count for in a quota.
    pub gpu_micros: i128,
    pub model: Arc<str>,
    /// Shared, since a placement is copied at each step of its pod's life.
    pub grants: Arc<[Grant]>,
    #[serde(default, skip_serializing_if = "PinnedCores::is_empty")]
    pub cores: PinnedCores,
}

impl Placement {
    /// The grants of cards, as against device plugins' devices.
    pub fn card_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.resource == names::GPU)
    }

    /// Replaces the grants of device plugins' devices, and keeps those of cards.
    pub fn set_plugin_devices(&mut self, devices: impl IntoIterator<Item = Grant>) {
        self.grants = self.card_grants().cloned().chain(devices).collect();
    }

    /// What a quota counts of one resource.
    pub fn amount(&self, resource: &str) -> i128 {
        let is_gpu = resource == names::GPU
            || resource.strip_prefix(names::GPU_MODEL_PREFIX) == Some(&self.model);
        if is_gpu { self.gpu_micros } else { self.resources.get(resource) }
    }

    /// What a quota counts of all resources.
    pub fn charge(&self) -> Amounts {
        let mut charge = Amounts::clone(&self.resources);
        charge.add_gpus(&self.model, self.gpu_micros);
        charge
    }
}
