//! The devices that one claim has been given.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::device_id::DeviceId;
use crate::amounts::Amounts;
use crate::cards::CardCharge;
use crate::is_default;

/// An entry of a claim's `status.allocation.devices.results`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceResult {
    pub request: String,
    pub device: DeviceId,
    pub class: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_admin_access: bool,
    /// For a share: what it takes of each capacity, in millionths.
    #[serde(default, skip_serializing_if = "is_default")]
    pub share: Option<Amounts>,
}

/// One of a placed pod's claims. It holds the whole result, so any kube-bridge can write it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimAllocation {
    /// The name of the entry in `spec.resourceClaims`. Empty for the claim of extended resources.
    pub name: String,
    /// The UID of a claim that pods may share.
    #[serde(skip_serializing_if = "is_default")]
    pub shared: Option<Uuid>,
    /// Sorted, so that equal allocations compare equal.
    pub results: Vec<DeviceResult>,
    /// The digest of the spec that Berth chose the devices for. `None` if Kubernetes had them first.
    #[serde(skip_serializing_if = "is_default")]
    pub chosen_for: Option<Uuid>,
    /// The extended resources that the devices stand for, which the node is not charged.
    #[serde(skip_serializing_if = "is_default")]
    pub replaces: Vec<String>,
    /// What a quota counts for the devices.
    #[serde(skip_serializing_if = "is_default")]
    pub charge: Amounts,
    #[serde(skip_serializing_if = "is_default")]
    pub cards: Vec<CardCharge>,
    /// Of the pods that share a claim, this is true for just one.
    pub is_charged: bool,
}

impl ClaimAllocation {
    /// Whether `recorded` has each of the claims that Kubernetes `shows`, with the same devices.
    pub fn are_among(shows: &[Self], recorded: &[Self]) -> bool {
        shows.iter().all(|shown| {
            recorded.iter().any(|claim| claim.name == shown.name && claim.results == shown.results)
        })
    }
}
