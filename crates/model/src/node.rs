//! Nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::accounts::NodeAccounts;
use crate::amounts::Amounts;
use crate::cards::Card;
use crate::device_topology::DeviceTopology;
use crate::dra::NodeDevices;
use crate::labels::Labels;
use crate::plugins::PluginRequests;
use crate::taint::Taint;
use crate::taint::TaintEffect;
use crate::{is_default, names};

/// The ledger's number for a node. A node that is deleted and applied again gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NodeId(pub i64);

/// What a pod's constraints are checked against.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub cordoned: bool,
    /// The node's agent has stopped reporting, or cannot start pods.
    #[serde(rename = "is_silent")]
    pub is_not_ready: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub accounts: NodeAccounts,
    /// The node's resources, as passed to resource plugins.
    #[serde(skip_serializing_if = "is_default")]
    pub plugins: PluginRequests,
    /// How many volumes of each driver can be attached.
    #[serde(skip_serializing_if = "is_default")]
    pub attach_limits: BTreeMap<String, usize>,
    /// Set for a Kubernetes node: all that the kubelet offers but GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "kubelet")]
    pub kubelet_allocatable: Option<Amounts>,
    /// A digest of what ResourceSlices and others' claims say of the node, if they say anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices_digest: Option<uuid::Uuid>,
    /// The model of the GPUs in the node's slices, which is empty if they differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub devices_model: Option<String>,
}

impl NodeSpec {
    pub fn is_mirrored(&self) -> bool {
        self.kubelet_allocatable.is_some()
    }

    /// Whether the node takes no ordinary pods for now.
    pub fn is_out_of_service(&self) -> bool {
        let is_condition = |taint: &Taint| {
            taint.effect != TaintEffect::PreferNoSchedule
                && taint.key.starts_with("node.kubernetes.io/")
        };
        self.cordoned || self.is_not_ready || self.taints.iter().any(is_condition)
    }

    pub fn gpu_model(&self) -> &str {
        let model = self.devices_model.as_ref().or(self.labels.get(names::GPU_PRODUCT_LABEL));
        model.map_or("", String::as_str)
    }
}

/// A node as its manifest describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeDraft {
    pub spec: NodeSpec,
    /// Everything but GPUs.
    pub capacity: Amounts,
    pub card_count: u32,
    /// The memory of each card; 0 if unknown.
    pub card_mib: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub devices: Arc<NodeDevices>,
}

impl NodeDraft {
    pub fn inventory(&self) -> Inventory {
        let card = |slot| CardSpec { id: Card::counted_id(slot), memory_mib: self.card_mib };
        let cards = (0..self.card_count as usize).map(card).collect();
        Inventory {
            capacity: self.capacity.clone(),
            cards,
            model: self.spec.gpu_model().to_owned(),
            device_topology: None,
            devices: Some(self.devices.clone()),
        }
    }
}

/// What a node offers, card by card.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub capacity: Amounts,
    pub cards: Vec<CardSpec>,
    #[serde(default)]
    pub model: String,
    #[serde(default, rename = "wiring")]
    pub device_topology: Option<Arc<DeviceTopology>>,
    /// The devices of the node's ResourceSlices. `None` leaves them as they are.
    #[serde(skip)]
    pub devices: Option<Arc<NodeDevices>>,
}

/// What all the nodes offer together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Named as quotas name them, with GPUs also by model.
    pub amounts: Amounts,
    pub nodes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardSpec {
    pub id: String,
    pub memory_mib: u32,
}
