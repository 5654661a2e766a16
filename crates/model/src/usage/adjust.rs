//! Applies an operator's manual adjustments to a node.

use std::sync::Arc;

use super::NodeUsage;
use crate::adjustments::{Adjustments, AmountChanges};
use crate::amounts::{Amounts, MICROS_PER_GPU, format_amount};
use crate::card_fit::any_fit;
use crate::cards::{Card, CardRequest, ContainerRole, Share};
use crate::error::FieldError;
use crate::node::{CardSpec, Inventory, NodeId};
use crate::placement::Placement;
use crate::shape::Shape;
use crate::{limits, names};

fn refuse<T>(resource: &str, cause: impl Into<String>) -> Result<T, FieldError> {
    Err(FieldError::new(resource, cause))
}

impl NodeUsage {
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

    pub(super) fn adjust<T>(&mut self, change: impl FnOnce(&mut Adjustments) -> T) -> T {
        let mut adjustments = self.adjustments.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        let result = change(&mut adjustments);
        self.adjustments = (adjustments != Adjustments::default()).then(|| Arc::new(adjustments));
        result
    }

    fn declared(&self) -> Inventory {
        let card = |card: &Card| CardSpec { id: card.id.to_string(), memory_mib: card.memory_mib };
        let is_declared = |card: &&Card| card.present && !self.is_claimable(card);
        let declared =
            self.adjustments.as_ref().and_then(|adjustments| adjustments.declared.clone());
        declared.unwrap_or_else(|| Inventory {
            capacity: self.capacity.clone(),
            cards: self.cards.iter().filter(is_declared).map(card).collect(),
            devices: None,
            model: self.model.to_string(),
            device_topology: self.device_topology.clone(),
        })
    }

    fn check_settable(&self, resource: &str) -> Result<(), FieldError> {
        if self.has_agent() && resource.contains('/') {
            return refuse(resource, "is counted by the node's agent, device by device");
        }
        Ok(())
    }

    /// Empty `changes` restore the declared capacity. No capacity may fall below its usage.
    pub fn with_capacity(&self, changes: &AmountChanges) -> Result<Self, FieldError> {
        let mut usage = self.clone();
        let declared = self.declared();
        let present = self.capacity_with_gpus();
        if changes.is_empty() {
            usage.adjust(|adjustments| adjustments.capacity = Amounts::default());
        }
        for (resource, change) in changes {
            self.check_settable(resource)?;
            let amount = change.applied_to(present.get(resource));
            let max = match resource.as_str() {
                names::GPU if amount % MICROS_PER_GPU != 0 => {
                    return refuse(resource, "must be a whole number of cards");
                }
                names::GPU => MICROS_PER_GPU * i128::from(limits::CARDS_PER_NODE),
                _ => i64::MAX.into(),
            };
            if !(0..=max).contains(&amount) {
                let amount = format_amount(resource, amount);
                let max = format_amount(resource, max);
                return refuse(resource, format!("would be {amount}, not 0 to {max}"));
            }
            usage.adjust(|adjustments| adjustments.capacity.set(resource, amount));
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
                let size = format_amount(resource, self.capacity.get(resource));
                let used = format_amount(resource, used);
                return refuse(resource, format!("would be {size}, and {used} is in use"));
            }
        }
        let mut cards = self.cards.iter().zip(&before.cards);
        if let Some((card, _)) =
            cards.find(|(card, was)| was.present && !card.present && !card.is_idle())
        {
            return refuse(
                names::GPU,
                format!("would leave out card {}, which is in use", card.id),
            );
        }
        let has = |usage: &Self, core: u32| usage.cores().iter().any(|(number, _)| *number == core);
        match self.pinned.keys().find(|core| has(before, **core) && !has(self, **core)) {
            Some(core) => {
                refuse(names::CPU, format!("would leave out core {core}, which is pinned"))
            }
            None => Ok(()),
        }
    }

    /// Changes the adjustment `name` so that the node's usage matches `changes`. Empty `changes`
    /// remove the adjustment.
    pub fn with_usage(&self, name: &str, changes: &AmountChanges) -> Result<Self, FieldError> {
        let mut usage = self.clone();
        let present = self.used_with_gpus();
        let old = usage.adjust(|adjustments| adjustments.usage.remove(name));
        if let Some(old) = &old {
            usage.remove(old);
        }
        let mut wanted = Amounts::default();
        if let Some(old) = old.as_ref().filter(|_| !changes.is_empty()) {
            wanted.add_all(&old.resources, 1);
            wanted.add(names::GPU, old.gpu_micros);
        }
        let before = wanted.clone();
        for (resource, change) in changes {
            match resource.as_str() {
                names::PODS => return refuse(resource, "counts only pods"),
                names::GPU => {}
                _ => self.check_settable(resource)?,
            }
            let now = present.get(resource);
            let free = self.available().get(resource);
            let change = change.applied_to(now) - now;
            wanted.add(resource, change);
            let amount = |amount| format_amount(resource, amount);
            if wanted.get(resource) < 0 {
                let low = amount(now + change);
                let others = amount(now - before.get(resource));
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
        usage.adjust(|adjustments| adjustments.usage.insert(name.to_owned(), placement));
        Ok(usage)
    }

    /// Places `micros` of GPU as whole cards, and a share of one more card for the remainder.
    fn cards_for(&self, micros: i128) -> Result<Placement, FieldError> {
        let request = |count, milli| CardRequest {
            container: String::new(),
            role: ContainerRole::Main,
            count,
            share: Share { milli, memory_mib: None },
        };
        let whole = (micros / MICROS_PER_GPU) as u32;
        let milli = (micros % MICROS_PER_GPU / 1000) as u32;
        let mut cards = vec![request(whole, None), request(u32::from(milli > 0), Some(milli))];
        cards.retain(|request| request.count > 0);
        let shape = Shape { cards, ..Shape::default() };
        match any_fit(&shape.cards, &self.free_cards()) {
            _ if micros % 1000 != 0 => refuse(names::GPU, "is finer than a thousandth of a card"),
            Some(fit) => {
                let placement = Placement::exactly(NodeId(0), self, &shape, &fit);
                Ok(Placement { generation: 0, grants: Arc::default(), ..placement })
            }
            None => refuse(names::GPU, "does not fit on the cards as they are now shared"),
        }
    }
}
