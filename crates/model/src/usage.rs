//! What is allocated on nodes, cards and queues, and the check that guards every placement.

mod adjust;
mod claimed;
mod cores;
mod linked_cards;
mod place;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::adjustments::Adjustments;
use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::cards::{Card, CardCharge, CardUsage, FreeCard, Portion};
use crate::device_topology::DeviceTopology;
use crate::dra::{Bookings, NodeDevices};
use crate::node::{Capacity, Inventory, NodeId};
use crate::placement::Placement;
use crate::{HashMap, names};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeUsage {
    /// Rises whenever the inventory is set, which voids earlier plans.
    pub generation: i64,
    /// Everything but GPUs.
    pub capacity: Amounts,
    pub used: Amounts,
    pub cards: Vec<Card>,
    /// The cards' model; empty if unknown.
    pub model: Arc<str>,
    /// Set on just the nodes that have an agent.
    #[serde(default, rename = "wiring")]
    pub device_topology: Option<Arc<DeviceTopology>>,
    /// Thousandths of each core that is pinned at all.
    #[serde(default)]
    pub pinned: BTreeMap<u32, i64>,
    #[serde(default)]
    pub adjustments: Option<Arc<Adjustments>>,
    /// The devices of the node's ResourceSlices.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devices: Option<Arc<NodeDevices>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bookings: Option<Arc<Bookings>>,
}

impl NodeUsage {
    pub fn has_agent(&self) -> bool {
        self.device_topology.is_some()
    }

    /// Cards that are gone from `inventory` keep their slots and their allocations.
    pub fn set_inventory(&mut self, inventory: &Inventory) {
        self.with_derived_cards(|usage| {
            if let Some(devices) = &inventory.devices {
                usage.set_devices(devices);
            }
            let inventory = usage.adjust(|adjustments| adjustments.overlay(inventory));
            usage.set_capacity_and_cards(&inventory);
        });
    }

    fn set_capacity_and_cards(&mut self, inventory: &Inventory) {
        self.generation += 1;
        self.capacity = inventory.capacity.clone();
        self.model = inventory.model.as_str().into();
        self.device_topology = inventory.device_topology.clone();
        for card in &mut self.cards {
            card.present = false;
        }
        for spec in inventory.cards.iter().chain(&self.cards_of_slices(inventory)) {
            match self.cards.iter_mut().find(|card| *card.id == spec.id) {
                Some(card) => {
                    card.memory_mib = spec.memory_mib;
                    card.present = true;
                }
                None => self.cards.push(Card {
                    id: spec.id.as_str().into(),
                    memory_mib: spec.memory_mib,
                    present: true,
                    used: CardUsage::default(),
                }),
            }
        }
    }

    pub fn present_cards(&self) -> usize {
        self.cards.iter().filter(|card| card.present).count()
    }

    /// Negative if overcommitted. `None` means no cap, which is possible only for `pods`.
    pub fn free(&self, resource: &str) -> Option<i128> {
        match self.capacity.named(resource) {
            None if resource == names::PODS => None,
            capacity => Some(capacity.unwrap_or(0) - self.used.get(resource)),
        }
    }

    /// Allocatable minus requests, never below zero, with GPUs in millionths.
    pub fn available(&self) -> Amounts {
        let left = |(name, capacity): (_, i128)| (name, (capacity - self.used.get(name)).max(0));
        let mut available: Amounts = self.capacity.iter().map(left).collect();
        if self.present_cards() > 0 {
            let milli = self.cards.iter().map(|card| i128::from(card.free().usable_milli()));
            available.set(names::GPU, milli.sum::<i128>() * 1000);
        }
        available
    }

    /// A node over capacity in anything takes nothing more. On a node with an agent, a device that
    /// fails under its pod stops only the pods that need the device.
    pub fn is_overbooked(&self) -> bool {
        let is_over = |resource: &str| {
            self.free(resource).is_some_and(|free| free < 0)
                && !(self.has_agent() && resource.contains('/'))
        };
        self.used.iter().any(|(resource, _)| is_over(resource))
            || self.has_overbooked_core()
            || self
                .cards
                .iter()
                .any(|card| card.is_overbooked() && !self.is_harmlessly_absent(card))
    }

    pub fn covers(&self, resources: &Amounts) -> bool {
        resources.iter().all(|(name, amount)| self.free(name).is_none_or(|free| amount <= free))
    }

    /// What is free for containers' requests, which the cards of a slice are not.
    pub fn free_cards(&self) -> SmallVec<[FreeCard; 8]> {
        if self.cards_need_claims() {
            return self.cards.iter().map(|_| FreeCard::default()).collect();
        }
        self.cards.iter().map(Card::free).collect()
    }

    /// The same node with no pods. Manual usage stays, and so do the claims that no pod has.
    pub fn without_pods(&self) -> Self {
        let mut usage = Self { used: Amounts::default(), pinned: BTreeMap::new(), ..self.clone() };
        for card in &mut usage.cards {
            card.used = CardUsage::default();
        }
        usage.bookings = None;
        if let Some(devices) = &self.devices {
            usage.with_derived_cards(|usage| usage.book(&devices.held, 1));
        }
        if let Some(adjustments) = &self.adjustments {
            for placement in adjustments.usage.values() {
                usage.add(placement);
            }
        }
        usage
    }

    /// Leaves free only what is also free in `other`, another state of the same node.
    pub fn narrow_to(&mut self, other: &Self) {
        self.used.raise_to(&other.used);
        for (core, milli) in &other.pinned {
            let pinned = self.pinned.entry(*core).or_default();
            *pinned = *milli.max(pinned);
        }
        for (Card { used, .. }, other) in self.cards.iter_mut().zip(&other.cards) {
            used.milli = used.milli.max(other.used.milli);
            used.memory_mib = used.memory_mib.max(other.used.memory_mib);
            used.whole = used.whole.max(other.used.whole);
        }
        if self.bookings.is_some() || other.bookings.is_some() {
            let other = other.bookings.clone().unwrap_or_default();
            self.with_derived_cards(|usage| {
                Arc::make_mut(usage.bookings.get_or_insert_default()).narrow_to(&other);
            });
        }
    }

    pub fn admits(&self, placement: &Placement) -> bool {
        let card_admits = |charge: &CardCharge| {
            let portion = Portion { milli: charge.milli, memory_mib: charge.memory_mib };
            self.cards
                .get(charge.slot as usize)
                .is_some_and(|card| portion.within(card.free().free))
        };
        placement.generation == self.generation
            && !self.is_overbooked()
            && self.covers(&placement.resources_of_node())
            && placement.cards.iter().all(|charge| charge.is_claimed || card_admits(charge))
            && self.admits_claims(&placement.claims)
            && self.admits_pins(&placement.cores)
    }

    pub fn add(&mut self, placement: &Placement) {
        self.charge(placement, 1);
    }

    pub fn remove(&mut self, placement: &Placement) {
        self.charge(placement, -1);
    }

    fn charge(&mut self, placement: &Placement, sign: i64) {
        self.used.add_all(&placement.resources_of_node(), sign.into());
        if !placement.claims.is_empty() {
            self.with_derived_cards(|usage| usage.book(&placement.claims, sign));
        }
        for (core, milli) in &placement.cores {
            *self.pinned.entry(*core).or_default() += sign * i64::from(*milli);
            self.pinned.retain(|_, milli| *milli != 0);
        }
        for charge in placement.cards.iter().filter(|charge| !charge.is_claimed) {
            // Only a damaged ledger lacks the card, and an audit must still be able to run.
            if let Some(card) = self.cards.get_mut(charge.slot as usize) {
                card.used.add(charge, sign);
            }
        }
    }
}

impl Capacity {
    pub fn of<'a>(usages: impl IntoIterator<Item = &'a NodeUsage>) -> Self {
        let mut capacity = Self::default();
        for usage in usages {
            capacity.nodes += 1;
            capacity.amounts.add_all(&usage.capacity, 1);
            capacity.amounts.add_gpus(&usage.model, usage.present_cards() as i128 * MICROS_PER_GPU);
            capacity.amounts.add_all(&usage.extra_capacity(), 1);
        }
        capacity
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueUsage {
    pub parent: Option<String>,
    pub limit: Amounts,
    pub used: Amounts,
}

impl QueueUsage {
    /// What is left under the limit, if the limit names `resource`.
    pub fn headroom(&self, resource: &str) -> Option<i128> {
        self.limit.named(resource).map(|limit| limit - self.used.get(resource))
    }

    /// A resource of which `requested` would exceed the limit, and the amount requested.
    pub fn exceeded<'a>(&self, requested: &'a Amounts) -> Option<(&'a str, i128)> {
        requested.iter().find(|&(name, amount)| {
            amount > 0 && self.headroom(name).is_some_and(|left| amount > left)
        })
    }

    /// How much GPU of `model` is left, if any limit applies to the model.
    pub fn gpu_headroom(&self, model: &str) -> Option<i128> {
        let limits = self.limit.iter().filter(|(name, _)| {
            *name == names::GPU || name.strip_prefix(names::GPU_MODEL_PREFIX) == Some(model)
        });
        limits.map(|(name, limit)| (limit - self.used.get(name)).max(0)).min()
    }

    pub fn add(&mut self, placement: &Placement) {
        self.used.add_all(&placement.resources, 1);
        placement.add_devices_to(&mut self.used, 1);
    }

    pub fn remove(&mut self, placement: &Placement) {
        self.used.add_all(&placement.resources, -1);
        placement.add_devices_to(&mut self.used, -1);
    }
}

/// The usage that a write may change: the rows locked in Postgres, or everything in a simulation.
#[derive(Clone, Debug, Default)]
pub struct ClusterUsage {
    pub nodes: HashMap<NodeId, NodeUsage>,
    /// A queue's usage leaves out its descendants' pods.
    pub queues: HashMap<String, QueueUsage>,
    /// The usage of a queue's descendants, for each queue whose limit is to be checked.
    pub below: HashMap<String, Amounts>,
}

impl ClusterUsage {
    /// Whether every card, node resource and queue limit allows the placement.
    pub fn admits(&self, queue: &str, placement: &Placement) -> bool {
        self.ancestry(queue).all(|(name, usage)| {
            usage.is_some_and(|usage| {
                usage.limit.is_empty() || self.exceeded_limit(name, &placement.charge()).is_none()
            })
        }) && self.nodes.get(&placement.node).is_some_and(|node| node.admits(placement))
    }

    /// A queue, and then its ancestors.
    pub fn ancestry<'a>(
        &'a self,
        queue: &'a str,
    ) -> impl Iterator<Item = (&'a str, Option<&'a QueueUsage>)> {
        std::iter::successors(Some(queue), |name| self.queues.get(*name)?.parent.as_deref())
            .map(|name| (name, self.queues.get(name)))
    }

    /// A resource of which `requested` would exceed this one queue's limit, and what is left of it.
    pub fn exceeded_limit<'a>(
        &self,
        queue: &str,
        requested: &'a Amounts,
    ) -> Option<(&'a str, i128)> {
        requested.iter().find_map(|(resource, requested)| {
            let below = self.below.get(queue).map_or(0, |below| below.get(resource));
            let left = self.queues.get(queue)?.headroom(resource)? - below;
            (requested > left).then_some((resource, left))
        })
    }

    /// Adds the placement without checking that it fits.
    pub fn record(&mut self, queue: &str, placement: &Placement) {
        if let Some(node) = self.nodes.get_mut(&placement.node) {
            node.add(placement);
        }
        if let Some(queue) = self.queues.get_mut(queue) {
            queue.add(placement);
        }
        self.count_below(queue, placement, 1);
    }

    pub fn release(&mut self, queue: &str, placement: &Placement) {
        if let Some(node) = self.nodes.get_mut(&placement.node) {
            node.remove(placement);
        }
        if let Some(queue) = self.queues.get_mut(queue) {
            queue.remove(placement);
        }
        self.count_below(queue, placement, -1);
    }

    fn count_below(&mut self, queue: &str, placement: &Placement, sign: i128) {
        let parent = |name: &str| self.queues.get(name)?.parent.as_deref();
        for ancestor in std::iter::successors(parent(queue), |name| parent(name)) {
            if let Some(below) = self.below.get_mut(ancestor) {
                below.add_all(&placement.charge(), sign);
            }
        }
    }
}
