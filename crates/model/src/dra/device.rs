//! The devices that ResourceSlices publish for one node. Quantities are in millionths.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::allocation::ClaimAllocation;
use super::device_id::DeviceId;
use crate::amounts::{Amounts, MICROS_PER_GPU, format_amount};
use crate::taint::Taint;
use crate::{is_default, names};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attribute {
    Int(i64),
    Bool(bool),
    String(String),
    Version(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceCapacity {
    pub value: i128,
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: RequestPolicy,
}

/// The amounts in which a shareable device gives out a capacity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestPolicy {
    pub default: Option<i128>,
    pub valid_values: Vec<i128>,
    pub valid_range: Option<ValidRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValidRange {
    pub min: i128,
    pub max: Option<i128>,
    pub step: Option<i128>,
}

impl DeviceCapacity {
    /// What a share that asks for `asked` consumes. `None` if no valid amount is large enough.
    fn consumed_by(&self, asked: Option<i128>) -> Option<i128> {
        let RequestPolicy { default, valid_values, valid_range } = &self.policy;
        let amount = match (asked, valid_range) {
            (None, _) => default.unwrap_or(self.value),
            (Some(asked), Some(ValidRange { min, max, step })) => {
                let above = (asked - min).max(0);
                let rounded = match step.filter(|step| *step > 0) {
                    Some(step) => min + (above + step - 1) / step * step,
                    None => min + above,
                };
                Some(rounded).filter(|rounded| max.is_none_or(|max| *rounded <= max))?
            }
            (Some(asked), None) if valid_values.is_empty() => asked,
            (Some(asked), None) => *valid_values.iter().filter(|valid| **valid >= asked).min()?,
        };
        (amount <= self.value).then_some(amount)
    }
}

/// What a device counts as in a quota.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Gpu {
        model: String,
    },
    /// A GPU as a virtual machine gets it. It is no card, since its GPU is published too.
    Passthrough {
        model: String,
    },
    Mig {
        profile: String,
    },
    #[default]
    Other,
}

/// Why a device is given to nobody.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Unusable {
    IncompletePool,
    InvalidPool,
    BindingConditions,
    CountersSpanNodes,
    /// A device plugin gives out the same GPUs.
    OfferedByPlugin,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: DeviceId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kind: DeviceKind,
    /// Named as in the slice, where a name in the driver's domain may be bare.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attributes: BTreeMap<String, Attribute>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub capacity: BTreeMap<String, DeviceCapacity>,
    /// `allowMultipleAllocations`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_shareable: bool,
    /// What the device draws while it is in use, by position in [`NodeDevices::counters`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub draws: Vec<(usize, i128)>,
    /// Only those that keep requests away.
    #[serde(default, skip_serializing_if = "is_default")]
    pub taints: Vec<Taint>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub unusable: Option<Unusable>,
}

impl Device {
    fn find<'a, T>(&self, named: &'a BTreeMap<String, T>, name: &str) -> Option<&'a T> {
        let wanted = self.id.qualify(name);
        named.iter().find(|(key, _)| self.id.qualify(key) == wanted).map(|(_, value)| value)
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.find(&self.attributes, name)
    }

    pub fn is_card(&self) -> bool {
        matches!(self.kind, DeviceKind::Gpu { .. }) && self.unusable.is_none()
    }

    /// 0 if unknown.
    pub fn memory_mib(&self) -> u32 {
        let micros = self.find(&self.capacity, names::MEMORY).map_or(0, |memory| memory.value);
        u32::try_from((micros / 1_000_000) >> 20).unwrap_or(0)
    }

    /// Whether the device, if idle, could meet a request for the capacities `asked`.
    pub(super) fn can_give(&self, asked: &BTreeMap<String, i128>) -> bool {
        let has_enough = |(name, amount): (&String, &i128)| {
            self.find(&self.capacity, name).is_some_and(|capacity| *amount <= capacity.value)
        };
        asked.iter().all(has_enough) && (!self.is_shareable || self.share(asked).is_some())
    }

    /// What a share takes of every capacity. `None` for a device that is not shareable.
    pub(crate) fn share(&self, asked: &BTreeMap<String, i128>) -> Option<Amounts> {
        let consumed =
            self.is_shareable.then_some(&self.capacity)?.iter().map(|(name, capacity)| {
                Some((name.as_str(), capacity.consumed_by(self.find(asked, name).copied())?))
            });
        consumed.collect()
    }

    /// The largest fraction of a capacity that `consumed` is, in millionths.
    pub(super) fn fraction(&self, consumed: &Amounts) -> i128 {
        let sized = self.capacity.iter().filter(|(_, capacity)| capacity.value > 0);
        let fractions = sized.map(|(name, capacity)| {
            consumed.get(name).min(capacity.value) * MICROS_PER_GPU / capacity.value
        });
        fractions.max().unwrap_or(MICROS_PER_GPU).max(1)
    }

    /// What a quota counts for the device, or for a `share` of it, when it is given through `class`.
    pub(crate) fn charge(&self, class: &str, share: Option<&Amounts>) -> Amounts {
        let mut charge = Amounts::default();
        match &self.kind {
            DeviceKind::Gpu { model } | DeviceKind::Passthrough { model } => {
                charge.add_gpus(model, share.map_or(MICROS_PER_GPU, |share| self.fraction(share)));
            }
            DeviceKind::Mig { profile } => charge.add(&names::mig_of_profile(profile), 1),
            DeviceKind::Other => charge.add(&names::device_of_class(class), 1),
        }
        charge
    }
}

/// One of the `sharedCounters` that partitions draw on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    /// Equal for the counters of one counter set.
    pub set: usize,
    pub size: i128,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeDevices {
    /// A digest of `devices`, under which selectors' results are cached.
    pub digest: Uuid,
    pub devices: Vec<Device>,
    #[serde(skip_serializing_if = "is_default")]
    pub counters: Vec<Counter>,
    /// Set if a pool is incomplete or invalid, so that nobody knows what all the devices are.
    #[serde(skip_serializing_if = "is_default")]
    pub unsettled: Option<Unusable>,
    /// For each resource of a quota but GPUs, the positions of the devices that count as it.
    #[serde(skip_serializing_if = "is_default")]
    pub by_resource: BTreeMap<String, Vec<usize>>,
    /// What Kubernetes has allocated to claims that no pod in the ledger accounts for.
    #[serde(skip_serializing_if = "is_default")]
    pub held: Vec<ClaimAllocation>,
}

impl NodeDevices {
    pub fn position(&self, id: &DeviceId) -> Option<usize> {
        self.devices.iter().position(|device| device.id == *id)
    }

    pub fn cards(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.is_card())
    }

    /// The model of each card.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        self.cards().filter_map(|card| match &card.kind {
            DeviceKind::Gpu { model } => Some(model.as_str()),
            _ => None,
        })
    }

    /// The model of the cards, if there are some and they agree.
    pub fn sole_model(&self) -> Option<&str> {
        let mut models = self.models();
        let first = models.next()?;
        models.all(|model| model == first).then_some(first)
    }

    /// What the devices add to the cluster's capacity beyond the node's cards and its one model:
    /// other devices, and cards of mixed models.
    pub fn extra_capacity(&self) -> Amounts {
        let is_mixed = self.sole_model().is_none();
        let counts = self.by_resource.iter().map(|(name, all)| (name.as_str(), all.len() as i128));
        let mut extra: Amounts = counts.collect();
        for card in self.cards().filter(|_| is_mixed) {
            if let DeviceKind::Gpu { model } = &card.kind
                && !model.is_empty()
            {
                extra.add(&names::gpu_of_model(model), MICROS_PER_GPU);
            }
        }
        extra
    }

    /// The counter set that a partition, or a GPU that can be partitioned, draws on.
    pub(crate) fn counter_set_of(&self, device: &Device) -> Option<usize> {
        device.draws.first().map(|(counter, _)| self.counters[*counter].set)
    }
}

/// Millionths as a Kubernetes quantity.
pub fn format_quantity(micros: i128) -> String {
    match micros % 1_000_000 {
        0 => format_amount(names::MEMORY, micros / 1_000_000),
        _ => format_amount(names::GPU, micros),
    }
}
