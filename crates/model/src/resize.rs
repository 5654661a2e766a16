//! A pod at another size, on the cards that it has.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::prebound::named_fit;
use crate::amounts::{Amounts, format_amount};
use crate::cards::Portion;
use crate::prebound::NamedCard;
use crate::shape::Shape;
use crate::placement::{CardCharge, Placement};
use crate::usage::NodeUsage;
use crate::names;

/// What a container is held to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub cpu_milli: Option<i64>,
    pub memory_bytes: Option<i64>,
}

/// What an agent is to apply, and then to confirm by its number.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeRequest {
    pub number: u32,
    /// By container.
    pub limits: BTreeMap<String, Limits>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResizeResult {
    pub number: u32,
    /// If set, the pod is as it was.
    pub failure: Option<String>,
}

impl Placement {
    /// `book` is the node's without this placement.
    pub fn resized(&self, usage: &NodeUsage, shape: &Shape) -> Result<Self, String> {
        let cards = self.grants.iter().filter(|grant| grant.resource == names::GPU);
        let named =
            cards.map(|own| NamedCard { container: own.container.clone(), id: own.id.clone() });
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

    /// Room for either size. The two are on the same cards, and its grants stay this one's.
    pub fn covering(&self, other: &Self) -> Self {
        let (mut resources, mut both) = (Amounts::clone(&self.resources), self.clone());
        resources.raise_to(&other.resources);
        both.resources = Arc::new(resources);
        both.gpu_micros = self.gpu_micros.max(other.gpu_micros);
        for own in &mut both.cards {
            let slot = own.slot;
            for other in other.cards.iter().filter(|other| other.slot == slot) {
                let (milli, memory_mib) =
                    (own.milli.max(other.milli), own.memory_mib.max(other.memory_mib));
                *own = CardCharge { slot, milli, memory_mib, whole: own.whole || other.whole };
            }
        }
        for (core, milli) in &other.cores {
            let own = both.cores.entry(*core).or_default();
            *own = *milli.max(own);
        }
        both
    }

    /// What a node lacks for this to grow into `larger`. `book` is the node's without this placement.
    pub fn obstacle_to(&self, larger: &Self, usage: &NodeUsage) -> Option<String> {
        let by_resource = larger.resources.iter().find_map(|(resource, needs)| {
            let most = usage.free(resource)?.max(self.resources.get(resource));
            let [needs, most] =
                (needs > most).then_some([needs, most])?.map(|n| format_amount(resource, n));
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
