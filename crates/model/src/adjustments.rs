//! What an operator has set by hand on a node: capacity, and usage that no pod accounts for.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::{Amounts, MICROS_PER_GPU, format_amount};
use crate::cards::{Card, CardRequest, ContainerRole, Share};
use crate::error::FieldError;
use crate::node::{CardSpec, Inventory, NodeId};
use crate::shape::Shape;
use crate::usage::NodeUsage;
use crate::placement::Placement;
use crate::{limits, names};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adjustments {
    /// These win over what the node's manifest or agent states.
    pub capacity: Amounts,
    /// What that last stated, while `capacity` is not empty.
    #[serde(rename = "stated")]
    declared: Option<Inventory>,
    /// By name. The book counts them as it does claims.
    pub usage: BTreeMap<String, Placement>,
}

/// A new amount, or a change to the present one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    To(i128),
    By(i128),
}

pub type Settings = BTreeMap<String, Setting>;

impl Setting {
    pub fn applied_to(self, present: i128) -> i128 {
        match self {
            Self::To(amount) => amount,
            Self::By(change) => present + change,
        }
    }
}

fn refuse<T>(resource: &str, cause: impl Into<String>) -> Result<T, FieldError> {
    Err(FieldError::new(resource, cause))
}

impl Adjustments {
    /// Remembers `stated`, and gives it as adjusted.
    pub(crate) fn overlay(&mut self, declared: &Inventory) -> Inventory {
        self.declared = (!self.capacity.is_empty()).then(|| declared.clone());
        let mut inventory = declared.clone();
        for (resource, amount) in self.capacity.iter() {
            if declared.device_topology.is_some() && resource.contains('/') {
                continue;
            }
            if resource == names::GPU {
                let memory_mib = declared.cards.first().map_or(0, |card| card.memory_mib);
                let card = |slot| CardSpec { id: Card::counted_id(slot), memory_mib };
                inventory.cards = (0..(amount / MICROS_PER_GPU) as usize).map(card).collect();
            } else {
                inventory.capacity.set(resource, amount);
            }
        }
        inventory
    }
}

impl NodeUsage {
    /// With its GPUs.
    pub fn capacity_with_gpus(&self) -> Amounts {
        let mut capacity = self.capacity.clone();
        capacity.add(names::GPU, self.load(names::GPU).1);
        capacity
    }

    pub fn used_with_gpus(&self) -> Amounts {
        let mut usage = self.used.clone();
        usage.add(names::GPU, self.load(names::GPU).0);
        usage
    }

    pub(crate) fn adjust<T>(&mut self, change: impl FnOnce(&mut Adjustments) -> T) -> T {
        let mut own = self.adjustments.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        let result = change(&mut own);
        self.adjustments = (own != Adjustments::default()).then(|| Arc::new(own));
        result
    }

    fn declared(&self) -> Inventory {
        let card = |card: &Card| CardSpec { id: card.id.clone(), memory_mib: card.memory_mib };
        self.adjustments.as_ref().and_then(|own| own.declared.clone()).unwrap_or_else(|| Inventory {
            capacity: self.capacity.clone(),
            cards: self.cards.iter().filter(|card| card.present).map(card).collect(),
            model: self.model.to_string(),
            device_topology: self.device_topology.clone(),
        })
    }

    fn check_settable(&self, resource: &str) -> Result<(), FieldError> {
        match self.has_agent() && resource.contains('/') {
            true => refuse(resource, "is counted by the node's agent, device by device"),
            false => Ok(()),
        }
    }

    /// With no `settings`, goes back to what is stated. No capacity may fall below its usage.
    pub fn with_capacity(&self, settings: &Settings) -> Result<Self, FieldError> {
        let (mut usage, declared, present) = (self.clone(), self.declared(), self.capacity_with_gpus());
        if settings.is_empty() {
            usage.adjust(|own| own.capacity = Amounts::default());
        }
        for (resource, setting) in settings {
            self.check_settable(resource)?;
            let amount = setting.applied_to(present.get(resource));
            let most = match resource.as_str() {
                names::GPU if amount % MICROS_PER_GPU != 0 => {
                    return refuse(resource, "must be a whole number of cards");
                }
                names::GPU => MICROS_PER_GPU * i128::from(limits::CARDS_PER_NODE),
                _ => i64::MAX.into(),
            };
            if !(0..=most).contains(&amount) {
                let [amount, most] = [amount, most].map(|own| format_amount(resource, own));
                return refuse(resource, format!("would be {amount}, not 0 to {most}"));
            }
            usage.adjust(|own| own.capacity.set(resource, amount));
        }
        usage.set_inventory(&declared);
        usage.check_shrunken_from(self)?;
        let is_same = Self { generation: self.generation, ..usage.clone() } == *self;
        Ok(if is_same { self.clone() } else { usage })
    }

    fn check_shrunken_from(&self, before: &Self) -> Result<(), FieldError> {
        for (resource, used) in self.used.iter() {
            let free = self.free(resource);
            if free.is_some_and(|free| free < before.free(resource).unwrap_or(0).min(0)) {
                let [size, used] =
                    [self.capacity.get(resource), used].map(|own| format_amount(resource, own));
                return refuse(resource, format!("would be {size}, and {used} is in use"));
            }
        }
        let mut cards = self.cards.iter().zip(&before.cards);
        if let Some((card, _)) =
            cards.find(|(own, was)| was.present && !own.present && !own.is_idle())
        {
            return refuse(
                names::GPU,
                format!("would leave out card {}, which is in use", card.id),
            );
        }
        let has = |usage: &Self, core: u32| usage.cores().iter().any(|(own, _)| *own == core);
        match self.pinned.keys().find(|core| has(before, **core) && !has(self, **core)) {
            Some(core) => {
                refuse(names::CPU, format!("would leave out core {core}, which is pinned"))
            }
            None => Ok(()),
        }
    }

    /// Changes the adjustment `name` so that the node's usage is as `settings` say. With none, removes it.
    pub fn with_usage(&self, name: &str, settings: &Settings) -> Result<Self, FieldError> {
        let (mut usage, present) = (self.clone(), self.used_with_gpus());
        let old = usage.adjust(|own| own.usage.remove(name));
        old.iter().for_each(|old| usage.remove(old));
        let mut wanted = Amounts::default();
        if let Some(old) = old.as_ref().filter(|_| !settings.is_empty()) {
            wanted.add_all(&old.resources, 1);
            wanted.add(names::GPU, old.gpu_micros);
        }
        let before = wanted.clone();
        for (resource, setting) in settings {
            match resource.as_str() {
                names::PODS => return refuse(resource, "counts only pods"),
                names::GPU => {}
                _ => self.check_settable(resource)?,
            }
            let (now, free) = (present.get(resource), self.available().get(resource));
            let change = setting.applied_to(now) - now;
            wanted.add(resource, change);
            let amount = |amount| format_amount(resource, amount);
            if wanted.get(resource) < 0 {
                let (low, others) = (amount(now + change), amount(now - before.get(resource)));
                let cause = format!("would be {low}, and pods and other adjustments use {others}");
                return refuse(resource, cause);
            }
            if change > free {
                let cause =
                    format!("would rise by {}, and {} is free", amount(change), amount(free));
                return refuse(resource, cause);
            }
        }
        if wanted.is_empty() {
            return Ok(usage);
        }
        let micros = wanted.take(names::GPU);
        let cards = match old.filter(|old| old.gpu_micros == micros) {
            Some(old) => old,
            None => usage.cards_for(micros)?,
        };
        let placement = Placement { resources: Arc::new(wanted), ..cards };
        usage.add(&placement);
        usage.adjust(|own| own.usage.insert(name.to_owned(), placement));
        Ok(usage)
    }

    /// Whole cards, and a share of one more.
    fn cards_for(&self, micros: i128) -> Result<Placement, FieldError> {
        let ask = |count, milli| CardRequest {
            container: String::new(),
            role: ContainerRole::Main,
            count,
            share: Share { milli, memory_mib: None },
        };
        let (whole, milli) =
            ((micros / MICROS_PER_GPU) as u32, (micros % MICROS_PER_GPU / 1000) as u32);
        let mut cards = vec![ask(whole, None), ask(u32::from(milli > 0), Some(milli))];
        cards.retain(|ask| ask.count > 0);
        let shape = Shape { cards, ..Shape::default() };
        match crate::card_fit::any_fit(&shape.cards, &self.free_cards()) {
            _ if micros % 1000 != 0 => refuse(names::GPU, "is finer than a thousandth of a card"),
            Some(fit) => {
                let placement = Placement::exactly(NodeId(0), self, &shape, &fit);
                Ok(Placement { generation: 0, grants: Vec::new(), ..placement })
            }
            None => refuse(names::GPU, "does not fit on the cards as they are now shared"),
        }
    }
}
