//! What is booked on nodes, cards and queues, and the check that guards every placement.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::adjustments::Adjustments;
use crate::amounts::Amounts;
use crate::card_fit::CardFit;
use crate::cards::{Card, FreeCard, CardUsage, Portion};
use crate::cpu_pinning::PinnedCores;
use crate::node::{Inventory, NodeId};
use crate::shape::Shape;
use crate::{HashMap, names};

use crate::placement::{CardCharge, Grant, Placement};

impl Placement {
    /// On the cards of `fit`, or on equal ones that are better linked.
    pub fn new(node: NodeId, usage: &NodeUsage, shape: &Shape, fit: &CardFit) -> Self {
        Self::exactly(node, usage, shape, fit.best_linked(usage).as_ref().unwrap_or(fit))
    }

    pub(crate) fn exactly(node: NodeId, usage: &NodeUsage, shape: &Shape, fit: &CardFit) -> Self {
        let mut picks = fit.picks.clone();
        picks.sort_unstable();
        let mut cards: Vec<CardCharge> = Vec::new();
        let mut grants = Vec::with_capacity(picks.len());
        for (ask, slot) in picks {
            let (ask, card) = (&shape.cards[ask as usize], &usage.cards[slot as usize]);
            let Portion { milli, memory_mib } = ask.share.on(card.memory_mib);
            let (container, id) = (ask.container.clone(), card.id.clone());
            grants.push(Grant { container, resource: names::GPU.into(), id, milli, memory_mib });

            let whole = ask.share.is_whole();
            if let Some(charge) = cards.iter_mut().find(|charge| charge.slot == slot) {
                charge.whole |= whole;
            } else {
                let taken = fit.taken[slot as usize];
                cards.push(CardCharge {
                    slot,
                    milli: taken.milli,
                    memory_mib: taken.memory_mib,
                    whole,
                });
            }
        }
        let gpu_micros = fit.quota_micros(&shape.cards, |slot| usage.cards[slot].memory_mib);
        let (resources, model) = (shape.resources.clone(), usage.model.clone());
        let (generation, cores) = (usage.generation, PinnedCores::new());
        Self { node, generation, resources, cards, gpu_micros, model, grants, cores }
    }

    /// What a quota counts of one resource.
    pub fn amount(&self, resource: &str) -> i128 {
        let is_gpu = resource == names::GPU
            || resource.strip_prefix(names::GPU_MODEL_PREFIX) == Some(&self.model);
        if is_gpu { self.gpu_micros } else { self.resources.get(resource) }
    }

    /// What a quota counts.
    pub fn charge(&self) -> Amounts {
        let mut charge = Amounts::clone(&self.resources);
        charge.add_gpus(&self.model, self.gpu_micros);
        charge
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeUsage {
    /// Rises whenever the node is restated, which voids plans made before.
    pub generation: i64,
    /// Everything but GPUs.
    pub capacity: Amounts,
    pub used: Amounts,
    pub cards: Vec<Card>,
    /// Of the cards; empty if unknown.
    pub model: Arc<str>,
    /// Set on just the nodes that have an agent.
    #[serde(default, rename = "wiring")]
    pub device_topology: Option<Arc<crate::device_topology::DeviceTopology>>,
    /// Thousandths of each core that is pinned at all.
    #[serde(default)]
    pub pinned: BTreeMap<u32, i64>,
    #[serde(default)]
    pub adjustments: Option<Arc<Adjustments>>,
}

impl NodeUsage {
    pub fn has_agent(&self) -> bool {
        self.device_topology.is_some()
    }

    /// Takes on a new inventory. Cards that are gone keep their slots and their claims.
    pub fn set_inventory(&mut self, inventory: &Inventory) {
        let inventory = self.adjust(|own| own.overlay(inventory));
        self.generation += 1;
        self.capacity = inventory.capacity.clone();
        self.model = inventory.model.as_str().into();
        self.device_topology = inventory.device_topology.clone();
        for card in &mut self.cards {
            card.present = false;
        }
        for spec in &inventory.cards {
            let (id, memory_mib) = (spec.id.clone(), spec.memory_mib);
            match self.cards.iter_mut().find(|card| card.id == id) {
                Some(card) => (card.memory_mib, card.present) = (memory_mib, true),
                None => self.cards.push(Card {
                    id,
                    memory_mib,
                    present: true,
                    used: CardUsage::default(),
                }),
            }
        }
    }

    pub fn present_cards(&self) -> usize {
        self.cards.iter().filter(|card| card.present).count()
    }

    /// Negative if overbooked. `None` means no cap, which holds only for pods.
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

    /// A node over capacity in anything takes nothing more. Where an agent looks after the devices,
    /// one that fails under its pod stops only what needs it.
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
                .any(|card| card.is_overbooked() && (card.present || !self.has_agent()))
    }

    pub fn covers(&self, resources: &Amounts) -> bool {
        resources.iter().all(|(name, amount)| self.free(name).is_none_or(|free| amount <= free))
    }

    pub fn free_cards(&self) -> SmallVec<[FreeCard; 8]> {
        self.cards.iter().map(Card::room).collect()
    }

    /// The same node with no pod on it.
    pub fn without_pods(&self) -> Self {
        let mut usage = Self { used: Amounts::default(), pinned: BTreeMap::new(), ..self.clone() };
        usage.cards.iter_mut().for_each(|card| card.used = CardUsage::default());
        self.adjustments.iter().flat_map(|own| own.usage.values()).for_each(|own| usage.add(own));
        usage
    }

    /// Leaves free only what is free in `other`, a book of the same node, too.
    pub fn narrow_to(&mut self, other: &Self) {
        self.used.raise_to(&other.used);
        for (core, milli) in &other.pinned {
            let own = self.pinned.entry(*core).or_default();
            *own = *milli.max(own);
        }
        for (Card { used, .. }, other) in self.cards.iter_mut().zip(&other.cards) {
            used.milli = used.milli.max(other.used.milli);
            used.memory_mib = used.memory_mib.max(other.used.memory_mib);
            used.whole = used.whole.max(other.used.whole);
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
            && self.covers(&placement.resources)
            && placement.cards.iter().all(card_admits)
            && self.admits_pins(&placement.cores)
    }

    pub fn add(&mut self, placement: &Placement) {
        self.charge(placement, 1);
    }

    pub fn remove(&mut self, placement: &Placement) {
        self.charge(placement, -1);
    }

    fn charge(&mut self, placement: &Placement, sign: i64) {
        self.used.add_all(&placement.resources, sign.into());
        for (core, milli) in &placement.cores {
            *self.pinned.entry(*core).or_default() += sign * i64::from(*milli);
            self.pinned.retain(|_, milli| *milli != 0);
        }
        for charge in &placement.cards {
            // Only a damaged ledger lacks the card, and an audit must still be able to count it.
            let Some(Card { used, .. }) = self.cards.get_mut(charge.slot as usize) else {
                continue;
            };
            used.milli += sign * i64::from(charge.milli);
            used.memory_mib += sign * i64::from(charge.memory_mib);
            used.whole += sign * i64::from(charge.whole);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueUsage {
    pub parent: Option<String>,
    pub limit: Amounts,
    pub used: Amounts,
}

impl QueueUsage {
    /// What is left under the limit, if it names `resource`.
    pub fn headroom(&self, resource: &str) -> Option<i128> {
        self.limit.named(resource).map(|limit| limit - self.used.get(resource))
    }

    /// A resource for which `asked` would pass the limit, and the amount asked.
    pub fn exceeded<'a>(&self, asked: &'a Amounts) -> Option<(&'a str, i128)> {
        asked.iter().find(|&(name, amount)| {
            amount > 0 && self.headroom(name).is_some_and(|left| amount > left)
        })
    }

    /// How much GPU of `model` is left under the limits, if any names it.
    pub fn gpu_budget(&self, model: &str) -> Option<i128> {
        let limits = self.limit.iter().filter(|(name, _)| {
            *name == names::GPU || name.strip_prefix(names::GPU_MODEL_PREFIX) == Some(model)
        });
        limits.map(|(name, limit)| (limit - self.used.get(name)).max(0)).min()
    }

    pub fn add(&mut self, placement: &Placement) {
        self.used.add_all(&placement.resources, 1);
        self.used.add_gpus(&placement.model, placement.gpu_micros);
    }

    pub fn remove(&mut self, placement: &Placement) {
        self.used.add_all(&placement.resources, -1);
        self.used.add_gpus(&placement.model, -placement.gpu_micros);
    }
}

/// The books that a write may change: rows locked in Postgres, or all of them in a simulation.
#[derive(Clone, Debug, Default)]
pub struct ClusterUsage {
    pub nodes: HashMap<NodeId, NodeUsage>,
    /// Each counts its own pods only.
    pub queues: HashMap<String, QueueUsage>,
    /// What the queues below a queue use, wherever a limit is to be checked against that.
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

    /// A queue, and those above it.
    pub fn ancestry<'a>(
        &'a self,
        queue: &'a str,
    ) -> impl Iterator<Item = (&'a str, Option<&'a QueueUsage>)> {
        std::iter::successors(Some(queue), |name| self.queues.get(*name)?.parent.as_deref())
            .map(|name| (name, self.queues.get(name)))
    }

    /// A resource of which `asked` would pass the queue's own limit, and what is left of that.
    pub fn exceeded_limit<'a>(&self, queue: &str, asked: &'a Amounts) -> Option<(&'a str, i128)> {
        asked.iter().find_map(|(resource, asked)| {
            let below = self.below.get(queue).map_or(0, |below| below.get(resource));
            let left = self.queues.get(queue)?.headroom(resource)? - below;
            (asked > left).then_some((resource, left))
        })
    }

    /// Books without a check.
    pub fn record(&mut self, queue: &str, placement: &Placement) {
        self.nodes.get_mut(&placement.node).into_iter().for_each(|node| node.add(placement));
        self.queues.get_mut(queue).into_iter().for_each(|queue| queue.add(placement));
        self.count_below(queue, placement, 1);
    }

    pub fn release(&mut self, queue: &str, placement: &Placement) {
        self.nodes.get_mut(&placement.node).into_iter().for_each(|node| node.remove(placement));
        self.queues.get_mut(queue).into_iter().for_each(|queue| queue.remove(placement));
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
