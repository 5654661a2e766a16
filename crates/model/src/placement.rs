//! What one pod takes from one node.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::Amounts;
use crate::cards::CardCharge;
use crate::cpu_pinning::PinnedCores;
use crate::dra::ClaimAllocation;
use crate::names;
use crate::node::NodeId;

/// An entry of the `berth.dev/devices` annotation: one container on one card.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub container: String,
    pub resource: String,
    pub id: String,
    pub milli: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    /// For a device of a ResourceClaim, which has no one container: `CLAIM/REQUEST`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<ClaimAllocation>,
}

impl Grant {
    /// The container that has the device, or else its claim.
    pub fn holder(&self) -> String {
        match self.claim.as_deref() {
            Some(claim) => format!("claim {}", claim.trim_start_matches('/')),
            None => self.container.clone(),
        }
    }
}

impl Placement {
    /// The grants of cards, as against device plugins' devices.
    pub fn card_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.resource == names::GPU && grant.claim.is_none())
    }

    /// Replaces the grants of device plugins' devices, and keeps those of cards and of claims.
    pub fn set_plugin_devices(&mut self, devices: impl IntoIterator<Item = Grant>) {
        let claimed = self.grants.iter().filter(|grant| grant.claim.is_some());
        self.grants = self.card_grants().chain(claimed).cloned().chain(devices).collect();
    }

    /// What a quota counts of one resource.
    pub fn amount(&self, resource: &str) -> i128 {
        if !self.claims.is_empty() {
            return self.charge().get(resource);
        }
        let is_gpu = resource == names::GPU
            || resource.strip_prefix(names::GPU_MODEL_PREFIX) == Some(&self.model);
        if is_gpu { self.gpu_micros } else { self.resources.get(resource) }
    }

    /// What a quota counts of all resources.
    pub fn charge(&self) -> Amounts {
        let mut charge = Amounts::clone(&self.resources);
        self.add_devices_to(&mut charge, 1);
        charge
    }

    /// Adds what a quota counts of cards and of claims, whose GPUs each count for their own model.
    pub(crate) fn add_devices_to(&self, total: &mut Amounts, sign: i128) {
        let mut unclaimed_micros = self.gpu_micros;
        for claim in self.claims.iter().filter(|claim| claim.is_charged) {
            total.add_all(&claim.charge, sign);
            unclaimed_micros -= claim.charge.get(names::GPU);
        }
        total.add_gpus(&self.model, sign * unclaimed_micros);
    }

    /// The claims that other pods may share, and that this pod is charged for.
    pub fn charged_shared_claims(&self) -> impl Iterator<Item = &ClaimAllocation> {
        self.claims.iter().filter(|claim| claim.shared.is_some() && claim.is_charged)
    }

    /// The resources that the node gives: all but those that a claim stands for.
    pub(crate) fn resources_of_node(&self) -> Cow<'_, Amounts> {
        let mut resources = Cow::Borrowed(&*self.resources);
        for resource in self.claims.iter().flat_map(|claim| &claim.replaces) {
            resources.to_mut().take(resource);
        }
        resources
    }
}
