//! Turns a choice of cards into a placement.

use super::NodeUsage;
use crate::card_fit::CardFit;
use crate::cards::{CardCharge, Portion};
use crate::cpu_pinning::PinnedCores;
use crate::names;
use crate::node::NodeId;
use crate::placement::{Grant, Placement};
use crate::shape::Shape;

impl Placement {
    /// Places the pod on the cards of `fit`, or on equal cards that are better linked.
    pub fn new(node: NodeId, usage: &NodeUsage, shape: &Shape, fit: &CardFit) -> Self {
        Self::exactly(node, usage, shape, fit.best_linked(usage).as_ref().unwrap_or(fit))
    }

    pub(crate) fn exactly(node: NodeId, usage: &NodeUsage, shape: &Shape, fit: &CardFit) -> Self {
        let mut picks = fit.picks.clone();
        picks.sort_unstable();
        let mut cards: Vec<CardCharge> = Vec::new();
        let mut grants = Vec::with_capacity(picks.len());
        for (request, slot) in picks {
            let request = &shape.cards[request as usize];
            let card = &usage.cards[slot as usize];
            let Portion { milli, memory_mib } = request.share.on(card.memory_mib);
            grants.push(Grant {
                container: request.container.clone(),
                resource: names::GPU.into(),
                id: card.id.to_string(),
                milli,
                memory_mib,
                claim: None,
            });

            let whole = request.share.is_whole();
            if let Some(charge) = cards.iter_mut().find(|charge| charge.slot == slot) {
                charge.whole |= whole;
            } else {
                let Portion { milli, memory_mib } = fit.taken[slot as usize];
                cards.push(CardCharge { slot, milli, memory_mib, whole, is_claimed: false });
            }
        }
        Self {
            node,
            generation: usage.generation,
            resources: shape.resources.clone(),
            cards,
            gpu_micros: fit.quota_micros(&shape.cards, |slot| usage.cards[slot].memory_mib),
            model: usage.model.clone(),
            grants: grants.into(),
            cores: PinnedCores::new(),
            claims: Vec::new(),
        }
    }
}
