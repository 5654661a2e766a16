//! What a pod's ResourceClaims ask for, with their DeviceClasses filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::allocation::DeviceResult;
use super::selector::DeviceSelector;
use crate::amounts::Amounts;
use crate::taint::Toleration;
use crate::{is_default, names};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PodClaims {
    #[serde(skip_serializing_if = "is_default")]
    pub claims: Vec<PodClaim>,
    /// Each applies only on the nodes that do not offer its resource themselves.
    #[serde(skip_serializing_if = "is_default")]
    pub extended: Vec<ExtendedRequest>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodClaim {
    /// The name of the entry in `spec.resourceClaims`.
    pub name: String,
    /// Set for a claim that the pod names, which other pods may share. A template's is the pod's alone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: Option<Uuid>,
    pub spec: Arc<ClaimSpec>,
    /// The devices of a shared claim that is allocated already.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allocated: Option<Vec<DeviceResult>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimSpec {
    pub requests: Vec<DeviceRequest>,
    #[serde(skip_serializing_if = "is_default")]
    pub constraints: Vec<DeviceConstraint>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceRequest {
    pub name: String,
    /// In order of preference. An `exactly` request has one.
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Alternative {
    /// As results name it: `REQUEST`, or `REQUEST/SUBREQUEST`.
    pub name: String,
    pub class: String,
    pub class_selectors: Vec<DeviceSelector>,
    #[serde(skip_serializing_if = "is_default")]
    pub selectors: Vec<DeviceSelector>,
    pub count: DeviceCount,
    #[serde(skip_serializing_if = "is_default")]
    pub has_admin_access: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub tolerations: Vec<Toleration>,
    /// In millionths.
    #[serde(skip_serializing_if = "is_default")]
    pub capacity: BTreeMap<String, i128>,
    /// It stands for `nvidia.com/gpu`, so only whole cards will do.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_whole_cards: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub estimate: Estimate,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum DeviceCount {
    Exactly(u32),
    #[default]
    All,
}

impl DeviceCount {
    pub fn at_least(self) -> u32 {
        match self {
            Self::Exactly(count) => count,
            Self::All => 1,
        }
    }
}

/// What is known of an alternative before a node is chosen, from all the devices that match it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Estimate {
    /// The least that one device is charged, whatever its model.
    pub charge: Amounts,
    /// Each device is a whole card.
    pub is_whole_card: bool,
    /// Some node has a device that matches.
    pub matches_local: bool,
    /// Devices that belong to no one node match too.
    #[serde(skip_serializing_if = "is_default")]
    pub matches_remote: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ConstraintKind {
    Match,
    Distinct,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceConstraint {
    pub kind: ConstraintKind,
    pub attribute: String,
    /// Empty for all the claim's requests.
    pub requests: Vec<String>,
}

impl DeviceConstraint {
    pub(super) fn covers(&self, request: &DeviceRequest, alternative: &Alternative) -> bool {
        let is_named = |name: &String| *name == request.name || *name == alternative.name;
        self.requests.is_empty() || self.requests.iter().any(is_named)
    }
}

/// A container's extended resource that a DeviceClass serves.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExtendedRequest {
    pub container: String,
    pub resource: String,
    pub request: DeviceRequest,
    /// The init containers that use the same devices, each in its turn.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reused_by: Vec<String>,
}

impl ClaimSpec {
    /// Covers all that decides which devices will do.
    pub fn digest(&self) -> Uuid {
        let mut spec = self.clone();
        for alternative in spec.requests.iter_mut().flat_map(|request| &mut request.alternatives) {
            alternative.estimate = Estimate::default();
        }
        let json = serde_json::to_vec(&spec).expect("its keys are strings");
        Uuid::from_slice(&Sha256::digest(json)[..16]).expect("16 bytes")
    }

    pub fn alternatives(&self) -> impl Iterator<Item = &Alternative> {
        self.requests.iter().flat_map(|request| &request.alternatives)
    }

    /// The sum over the requests of the least `amount` that any alternative has for all its devices.
    fn least(&self, amount: impl Fn(&Estimate) -> i128) -> i128 {
        let of_alternative = |alternative: &Alternative| {
            amount(&alternative.estimate) * i128::from(alternative.count.at_least())
        };
        let of_request =
            |request: &DeviceRequest| request.alternatives.iter().map(of_alternative).min();
        self.requests.iter().filter_map(of_request).sum()
    }

    /// The least that the claim could be charged.
    pub fn least_charge(&self) -> Amounts {
        let mut charge = Amounts::default();
        for (resource, _) in self.alternatives().flat_map(|each| each.estimate.charge.iter()) {
            let least = self.least(|estimate| estimate.charge.get(resource));
            charge.add(resource, least - charge.get(resource));
        }
        charge
    }
}

impl PodClaims {
    /// The claims that the pod alone uses. A shared one may cost it nothing.
    fn unshared(&self) -> impl Iterator<Item = &ClaimSpec> {
        self.claims.iter().filter(|claim| claim.shared.is_none()).map(|claim| &*claim.spec)
    }

    /// The least that the pod is charged for its claims.
    pub fn least_charge(&self) -> Amounts {
        let mut total = Amounts::default();
        for spec in self.unshared() {
            total.add_all(&spec.least_charge(), 1);
        }
        total
    }

    /// The fewest idle cards with which the claims could be met.
    pub fn least_whole_cards(&self) -> u32 {
        let cards = self.unshared().map(|spec| spec.least(|each| each.is_whole_card.into()));
        u32::try_from(cards.sum::<i128>()).unwrap_or(u32::MAX)
    }

    /// The shared claims that are not known to be allocated, which all their pods must find on one node.
    pub fn unallocated_shared(&self) -> impl Iterator<Item = (Uuid, &ClaimSpec)> {
        let unallocated = self.claims.iter().filter(|claim| claim.allocated.is_none());
        unallocated.filter_map(|claim| Some((claim.shared?, &*claim.spec)))
    }

    pub fn serves(&self, resource: &str) -> bool {
        self.extended.iter().any(|extended| extended.resource == resource)
    }

    fn alternatives(&self) -> impl Iterator<Item = &Alternative> {
        self.claims.iter().flat_map(|claim| claim.spec.alternatives())
    }

    /// See [`DeviceSelector::cost`]. A selector that is repeated is evaluated once.
    pub fn selector_cost(&self) -> u64 {
        let all = self.alternatives().flat_map(|it| it.class_selectors.iter().chain(&it.selectors));
        BTreeSet::from_iter(all).into_iter().map(DeviceSelector::cost).sum()
    }

    pub fn asks_for_gpus(&self) -> bool {
        self.alternatives().any(|alternative| alternative.estimate.charge.get(names::GPU) > 0)
    }

    /// Whether the pod joins a ComputeDomain, which is NVLink between nodes.
    pub fn asks_for_nvlink(&self) -> bool {
        self.alternatives().any(|alternative| alternative.class == names::NVLINK_CHANNEL_CLASS)
    }
}
