//! What an agent reports about its machine.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::accounts::NodeAccounts;
use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::device_topology::{CardTopology, DeviceTopology};
use crate::idle::QuietTimes;
use crate::labels::Labels;
use crate::node::{CardSpec, Inventory};
use crate::pod::PodUid;
use crate::run_usage::RunUsage;
use crate::{is_default, limits, names};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    #[default]
    Healthy,
    Failed(String),
    /// The device takes no new pods, and its pods go on.
    Degraded(String),
    /// The device's plugin is away, so the device's health is unknown.
    Unreachable,
}

impl Health {
    pub fn word(&self) -> &'static str {
        match self {
            Self::Healthy => "Healthy",
            Self::Failed(_) => "Unhealthy",
            Self::Degraded(_) => "Degraded",
            Self::Unreachable => "Unreachable",
        }
    }

    /// What is wrong with a device that has failed or is degraded.
    pub fn fault(&self) -> Option<&str> {
        match self {
            Self::Failed(why) | Self::Degraded(why) => Some(why),
            Self::Healthy | Self::Unreachable => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceInfo {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub model: String,
    #[serde(skip_serializing_if = "is_default")]
    pub memory_mib: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub numa: Option<u32>,
    /// The number of NVLinks to each peer.
    #[serde(skip_serializing_if = "is_default")]
    pub links: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub health: Health,
    /// The device is not healthy, and a pod still has it.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "isStranded")]
    pub is_unhealthy_in_use: bool,
}

pub fn is_device_id(text: &str) -> bool {
    (1..=limits::DEVICE_ID_BYTES).contains(&text.len())
        && text.bytes().all(|c| c.is_ascii_graphic())
}

impl DeviceInfo {
    pub fn is_healthy(&self) -> bool {
        self.health == Health::Healthy
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub version: String,
    /// The address at which other nodes reach this one.
    pub address: String,
    pub architecture: String,
    /// Everything but devices.
    pub capacity: Amounts,
    /// The cores that pods may run on, each with its NUMA node.
    pub cores: BTreeMap<u32, Option<u32>>,
    pub runs_processes: bool,
    pub runs_containers: bool,
    pub has_fake_cards: bool,
    /// The agent only hands out cards, and a kubelet runs the pods.
    #[serde(skip_serializing_if = "is_default")]
    pub serves_kubelet: bool,
    /// Why the agent cannot start pods for now.
    #[serde(skip_serializing_if = "is_default", rename = "trouble")]
    pub problem: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub accounts: NodeAccounts,
    /// Keyed by resource name.
    pub devices: BTreeMap<String, Vec<DeviceInfo>>,
}

impl NodeInfo {
    pub fn cards(&self) -> &[DeviceInfo] {
        self.devices.get(names::GPU).map_or(&[], Vec::as_slice)
    }

    /// The cards and MIG instances that have failed, each with its resource and the cause.
    pub fn failed_gpus(&self) -> impl Iterator<Item = (&str, &str, &str)> {
        let gpus = self.devices.iter().filter(|(resource, _)| {
            *resource == names::GPU || resource.starts_with(names::MIG_PREFIX)
        });
        gpus.flat_map(|(resource, devices)| {
            devices.iter().filter_map(|device| match &device.health {
                Health::Failed(why) => Some((resource.as_str(), device.id.as_str(), why.as_str())),
                Health::Healthy | Health::Degraded(_) | Health::Unreachable => None,
            })
        })
    }

    /// Several models are joined into one name, which no selector of a single model matches.
    fn model(&self) -> String {
        let models: BTreeSet<&str> = self.cards().iter().map(|card| card.model.as_str()).collect();
        names::model_of_product(&Vec::from_iter(models).join("_"))
    }

    /// The labels that the agent sets. They override the labels in the node's manifest.
    pub fn labels(&self, node: &str) -> Labels {
        let flag = |is_set: bool| is_set.then(|| "true".to_owned());
        let memory = self.cards().iter().map(|card| card.memory_mib).min().filter(|mib| *mib > 0);
        let labels = [
            (names::HOSTNAME_LABEL, Some(node.to_owned()).filter(|name| name.len() <= 63)),
            ("kubernetes.io/os", Some("linux".to_owned())),
            ("kubernetes.io/arch", Some(self.architecture.clone())),
            (names::GPU_PRODUCT_LABEL, Some(self.model())),
            (names::GPU_MEMORY_LABEL, memory.map(|mib| mib.to_string())),
            (names::AGENT_LABEL, flag(true)),
            (names::RUNS_PROCESSES_LABEL, flag(self.runs_processes)),
            (names::RUNS_CONTAINERS_LABEL, flag(self.runs_containers)),
            (names::FAKE_GPUS_LABEL, flag(self.has_fake_cards)),
        ];
        let is_kubelets = |key: &str| self.serves_kubelet && key.starts_with("kubernetes.io/");
        let given = labels.into_iter().filter(|(key, _)| !is_kubelets(key));
        let given = given.filter_map(|(key, value)| Some((key.to_owned(), value?)));
        given.filter(|(_, value)| !value.is_empty()).collect()
    }

    fn amounts(&self, counts: impl Fn(&DeviceInfo) -> bool) -> Amounts {
        let mut amounts = self.capacity.clone();
        for (resource, devices) in &self.devices {
            let unit = if resource == names::GPU { MICROS_PER_GPU } else { 1 };
            amounts.set(
                resource,
                unit * devices.iter().filter(|device| counts(device)).count() as i128,
            );
        }
        amounts
    }

    /// The capacity in a Node's status, which counts every device.
    pub fn capacity_with_gpus(&self) -> Amounts {
        self.amounts(|_| true)
    }

    pub fn allocatable(&self) -> Amounts {
        self.amounts(DeviceInfo::is_healthy)
    }

    /// Unhealthy devices in use count, so that capacity minus usage is the free healthy devices.
    pub fn inventory(&self) -> Inventory {
        let mut capacity = self.amounts(|device| device.is_healthy() || device.is_unhealthy_in_use);
        capacity.take(names::GPU);
        let healthy = self.cards().iter().filter(|card| card.is_healthy());
        let device_topology = |card: &DeviceInfo| {
            (card.id.clone(), CardTopology { numa: card.numa, links: card.links.clone() })
        };
        Inventory {
            capacity,
            cards: healthy
                .map(|card| CardSpec { id: card.id.clone(), memory_mib: card.memory_mib })
                .collect(),
            model: self.model(),
            devices: None,
            device_topology: Some(Arc::new(DeviceTopology {
                cards: self.cards().iter().map(device_topology).collect(),
                cores: self.cores.clone(),
            })),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lease {
    Ready,
    /// The node takes no new pods, and keeps its allocations.
    Silent,
    /// The node's pods have been requeued.
    Lost,
}

impl Lease {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Silent => "silent",
            Self::Lost => "lost",
        }
    }

    pub fn named(name: &str) -> Self {
        [Self::Ready, Self::Lost]
            .into_iter()
            .find(|lease| lease.name() == name)
            .unwrap_or(Self::Silent)
    }
}

/// Measured use at one moment, as opposed to what is allocated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMetrics {
    pub cards: Vec<CardMetrics>,
    pub pods: Vec<PodMetrics>,
    /// For the runs whose cards are measured.
    #[serde(skip_serializing_if = "is_default")]
    pub activity: Vec<RunActivity>,
}

/// What an agent has measured of one run's cards.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RunActivity {
    pub pod: PodUid,
    pub attempt: i32,
    pub mean_busy_percent: u8,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub quiet_times: QuietTimes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CardMetrics {
    pub id: String,
    pub busy_percent: Option<u32>,
    pub used_memory_mib: Option<u64>,
    pub memory_mib: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMetrics {
    pub namespace: String,
    pub name: String,
    pub cpu_milli: u64,
    pub memory_mib: u64,
    /// `None` if no driver reports the figure.
    pub gpu_memory_mib: Option<u64>,
    pub gpu_share_mib: u64,
    /// `None` for a pod with whole cards, or with no cap.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_cap: Option<GpuCap>,
    /// Since the run began.
    pub usage: RunUsage,
}

/// What keeps a pod within its share of GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GpuCap {
    Library,
    /// The driver's own limit, beside the library.
    Driver,
}
