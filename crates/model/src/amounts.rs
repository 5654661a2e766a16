//! Amounts of named resources.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::names;
use crate::quantity::Quantity;

/// Quotas count GPUs this finely so that three thirds of a card's memory add up to one card.
pub const MICROS_PER_GPU: i128 = 1_000_000;

/// CPU is in millicores, GPUs in millionths of a card, and the rest in whole units.
///
/// No quantity exceeds 1e30 units, so sums cannot wrap. Copies share their map until one is changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Amounts(Arc<BTreeMap<Arc<str>, i128>>);

impl Amounts {
    /// A quantity in the unit that `resource` is counted in.
    pub fn in_unit(resource: &str, quantity: Quantity) -> i128 {
        match resource {
            names::CPU => quantity.millis(),
            names::GPU => quantity.micros(),
            _ if names::is_model(resource) => quantity.micros(),
            _ => quantity.units(),
        }
    }

    /// The amount, if the resource is named at all. For a limit, zero and absent differ.
    pub fn named(&self, resource: &str) -> Option<i128> {
        self.0.get(resource).copied()
    }

    pub fn get(&self, resource: &str) -> i128 {
        self.named(resource).unwrap_or(0)
    }

    pub fn set(&mut self, resource: &str, amount: i128) {
        Arc::make_mut(&mut self.0).insert(resource.into(), amount);
    }

    pub fn take(&mut self, resource: &str) -> i128 {
        Arc::make_mut(&mut self.0).remove(resource).unwrap_or(0)
    }

    /// Adds `amount`, and forgets a resource that comes to zero.
    pub fn add(&mut self, resource: &str, amount: i128) {
        add_to(Arc::make_mut(&mut self.0), resource, amount);
    }

    pub fn add_all(&mut self, other: &Self, times: i128) {
        let totals = Arc::make_mut(&mut self.0);
        for (resource, amount) in other.iter() {
            add_to(totals, resource, amount * times);
        }
    }

    /// Adds GPUs as a quota counts them: to the total, and to their model if the model is known.
    pub fn add_gpus(&mut self, model: &str, micros: i128) {
        self.add(names::GPU, micros);
        if micros != 0 && !model.is_empty() {
            self.add(&names::gpu_of_model(model), micros);
        }
    }

    /// Raises each amount to at least `other`'s.
    pub fn raise_to(&mut self, other: &Self) {
        for (resource, amount) in other.iter() {
            self.add(resource, (amount - self.get(resource)).max(0));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i128)> {
        self.0.iter().map(|(resource, amount)| (&**resource, *amount))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As a Kubernetes resource list.
    pub fn to_quantities(&self) -> BTreeMap<String, String> {
        self.iter().map(|(name, amount)| (name.to_owned(), format_amount(name, amount))).collect()
    }
}

impl<S: Into<Arc<str>>> FromIterator<(S, i128)> for Amounts {
    fn from_iter<I: IntoIterator<Item = (S, i128)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|(resource, amount)| (resource.into(), amount));
        Self(Arc::new(pairs.collect()))
    }
}

fn add_to(totals: &mut BTreeMap<Arc<str>, i128>, resource: &str, amount: i128) {
    match totals.get_mut(resource) {
        Some(total) if *total == -amount => {
            totals.remove(resource);
        }
        Some(total) => *total += amount,
        None if amount != 0 => {
            totals.insert(resource.into(), amount);
        }
        None => {}
    }
}

/// An amount as an exact Kubernetes quantity.
pub fn format_amount(resource: &str, amount: i128) -> String {
    match resource {
        names::CPU => decimal(amount, 3),
        names::GPU => decimal(amount, 6),
        _ if names::is_model(resource) => decimal(amount, 6),
        names::MEMORY | names::EPHEMERAL_STORAGE => bytes(amount),
        _ if resource.starts_with(names::HUGEPAGES_PREFIX) => bytes(amount),
        _ => amount.to_string(),
    }
}

fn decimal(amount: i128, places: usize) -> String {
    let unit = 10_i128.pow(places as u32);
    let sign = if amount < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:0places$}", amount.abs() / unit, amount.abs() % unit);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

fn bytes(amount: i128) -> String {
    [(40, "Ti"), (30, "Gi"), (20, "Mi"), (10, "Ki")]
        .into_iter()
        .find(|(shift, _)| amount != 0 && amount % (1 << shift) == 0)
        .map_or_else(|| amount.to_string(), |(shift, unit)| format!("{}{unit}", amount >> shift))
}
