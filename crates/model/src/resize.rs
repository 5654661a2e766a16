//! Resizing a running pod on the cards that it already has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::{Amounts, format_amount};
use crate::cards::{CardCharge, Portion};
use crate::names;
use crate::placement::Placement;
use crate::prebound::{NamedCard, named_fit};
use crate::shape::Shape;
use crate::usage::NodeUsage;

/// A container's CPU and memory limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_milli: Option<i64>,
    pub memory_bytes: Option<i64>,
}

/// A resize that an agent is to apply, and then to confirm by `number`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeRequest {
    pub number: u32,
    /// Keyed by container name.
    pub limits: BTreeMap<String, Limits>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeResult {
    pub number: u32,
    /// If set, the pod keeps its old size.
    pub failure: Option<String>,
}

impl Placement {
    /// `usage` is the node's usage without this placement.
    pub fn resized(&self, usage: &NodeUsage, shape: &Shape) -> Result<Self, String> {
        if !self.claims.is_empty() {
            return Err("it has ResourceClaims".to_owned());
        }
        let named = self
            .card_grants()
            .map(|grant| NamedCard { container: grant.container.clone(), id: grant.id.clone() });
        let fit = named_fit(&mut usage.clone(), shape, &named.collect::<Vec<_>>());
        let fit = fit.filter(|fit| fit.taken.len() == usage.cards.len());
        let fit =
            fit.ok_or("a running pod keeps the cards that it has, and cannot gain or lose one")?;
        let resized =
            Self { model: self.model.clone(), ..Self::exactly(self.node, usage, shape, &fit) };
        let cpu = resized.resources.get(names::CPU);
        match self.cores.values().map(|milli| i128::from(*milli)).sum::<i128>() {
            0 => Ok(resized),
            pinned if pinned == cpu => Ok(Self { cores: self.cores.clone(), ..resized }),
            _ => resized.pinned(usage, &self.cores).ok_or_else(|| {
                format!("its node has no free cores to pin {} cpu", format_amount(names::CPU, cpu))
            }),
        }
    }

    /// A placement large enough for either size, with the grants of `self`. Both sizes must be on
    /// the same cards.
    pub fn covering(&self, other: &Self) -> Self {
        let mut resources = Amounts::clone(&self.resources);
        let mut both = self.clone();
        resources.raise_to(&other.resources);
        both.resources = Arc::new(resources);
        both.gpu_micros = self.gpu_micros.max(other.gpu_micros);
        for charge in &mut both.cards {
            let slot = charge.slot;
            for other in other.cards.iter().filter(|other| other.slot == slot) {
                charge.milli = charge.milli.max(other.milli);
                charge.memory_mib = charge.memory_mib.max(other.memory_mib);
                charge.whole |= other.whole;
            }
        }
        for (core, milli) in &other.cores {
            let pinned = both.cores.entry(*core).or_default();
            *pinned = *milli.max(pinned);
        }
        both
    }

    /// What the node lacks for this placement to grow into `larger`. `usage` is the node's usage
    /// without this placement.
    pub fn obstacle_to(&self, larger: &Self, usage: &NodeUsage) -> Option<String> {
        let by_resource = larger.resources.iter().find_map(|(resource, needs)| {
            let most = usage.free(resource)?.max(self.resources.get(resource));
            if needs <= most {
                return None;
            }
            let needs = format_amount(resource, needs);
            let most = format_amount(resource, most);
            Some(format!("it needs {needs} {resource}, and its node has room for {most}"))
        });
        let mut grown = larger.cards.iter().filter(|charge| !self.cards.contains(charge));
        by_resource.or_else(|| {
            grown.find_map(|&CardCharge { slot, milli, memory_mib, .. }| {
                let card = usage.cards.get(slot as usize)?;
                let free = card.free().free;
                (!Portion { milli, memory_mib }.within(free)).then(|| {
                    format!(
                        "it needs {milli} gpu-milli and {memory_mib} MiB of card {}, which has room for {} and {} MiB",
                        card.id, free.milli, free.memory_mib
                    )
                })
            })
        })
    }
}
