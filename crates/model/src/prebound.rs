//! Pods that arrive already bound to a node. They are recorded there whether or not they fit.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::card_fit::{CardFit, allocation_order, any_fit};
use crate::cards::{Card, CardUsage, FreeCard};
use crate::dra::ClaimAllocation;
use crate::limits;
use crate::node::NodeId;
use crate::placement::Placement;
use crate::shape::Shape;
use crate::usage::NodeUsage;

/// A card that the pod's `berth.dev/devices` annotation names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedCard {
    pub container: String,
    #[serde(default)]
    pub id: String,
}

/// Chooses a prebound pod's cards: the named cards, else any that fit, else the emptiest.
///
/// A node with too few cards gains absent cards, and takes nothing more while one is in use. A
/// prebound pod for which no cores are free is not pinned. `claims` are those that Kubernetes has
/// allocated for the pod.
pub fn place_prebound(
    node: NodeId,
    usage: &mut NodeUsage,
    shape: &Shape,
    named: &[NamedCard],
    claims: &[ClaimAllocation],
) -> Placement {
    if !claims.is_empty() {
        let replaced = claims.iter().flat_map(|claim| &claim.replaces);
        let rest = shape.without_claims(replaced.map(String::as_str));
        let placement = place_prebound(node, usage, &rest, named, &[]);
        return Placement { resources: shape.resources.clone(), ..placement }
            .with_claims(usage, claims.to_vec());
    }
    let fit = named_fit(usage, shape, named)
        .or_else(|| any_fit(&shape.cards, &usage.free_cards()))
        .unwrap_or_else(|| forced_fit(usage, shape));
    let placement = Placement::exactly(node, usage, shape, &fit);
    if shape.pins_cpu
        && let Some(pinned) = placement.pinned(usage, &Default::default())
    {
        return pinned;
    }
    placement
}

impl NodeUsage {
    /// Until the node's agent has joined, the cards that pods name are assumed to exist.
    pub fn expect_cards(&mut self, named: &[NamedCard]) {
        let memory_mib = self.cards.first().map_or(0, |card| card.memory_mib);
        for NamedCard { id, .. } in named {
            let is_below_limit = self.cards.len() < limits::CARDS_PER_NODE as usize;
            if is_below_limit && !self.has_agent() && self.cards.iter().all(|card| *card.id != **id)
            {
                self.cards.push(Card {
                    id: id.as_str().into(),
                    memory_mib,
                    present: false,
                    used: CardUsage::default(),
                });
            }
        }
    }
}

fn add_absent_cards(usage: &mut NodeUsage, up_to: usize) {
    for slot in usage.cards.len()..up_to.min(limits::CARDS_PER_NODE as usize) {
        let id = Card::counted_id(slot);
        usage.cards.push(Card {
            id: id.into(),
            memory_mib: 0,
            present: false,
            used: CardUsage::default(),
        });
    }
}

pub(crate) fn named_fit(
    usage: &mut NodeUsage,
    shape: &Shape,
    named: &[NamedCard],
) -> Option<CardFit> {
    let counted_slots = named.iter().filter_map(|card| card.id.strip_prefix("gpu-")?.parse().ok());
    add_absent_cards(usage, counted_slots.max().map_or(0, |slot: u16| usize::from(slot) + 1));

    let mut fit = CardFit::new(usage.cards.len());
    for request in allocation_order(&shape.cards) {
        let of_container =
            named.iter().filter(|card| card.container == shape.cards[request].container);
        let slots =
            of_container.map(|named| usage.cards.iter().position(|card| *card.id == named.id));
        let slots = slots.collect::<Option<BTreeSet<usize>>>()?;
        if slots.len() != shape.cards[request].count as usize {
            return None;
        }
        for slot in slots {
            fit.pick(
                request,
                slot,
                fit.peak_with(&shape.cards, request, slot, usage.cards[slot].memory_mib),
            );
        }
    }
    Some(fit)
}

fn forced_fit(usage: &mut NodeUsage, shape: &Shape) -> CardFit {
    let counts = || shape.cards.iter().map(|request| request.count as usize);
    if !usage.offers(crate::names::GPU) {
        // The node is not known yet, or its plugin has gone. Assume enough cards, so that prebound
        // pods do not pile up.
        let is_taken = |card: &&Card| !card.is_idle() || usage.is_claimable(card);
        let taken = usage.cards.iter().filter(is_taken).count();
        add_absent_cards(usage, taken + counts().sum::<usize>());
        let unallocated = usage.cards.iter().map(|card| match usage.is_claimable(card) {
            true => FreeCard::default(),
            false => card.unallocated(),
        });
        let unallocated: Vec<FreeCard> = unallocated.collect();
        if let Some(fit) = any_fit(&shape.cards, &unallocated) {
            return fit;
        }
    }
    add_absent_cards(usage, counts().max().unwrap_or(0));

    let mut fit = CardFit::new(usage.cards.len());
    for request in allocation_order(&shape.cards) {
        let mut slots: Vec<usize> = (0..usage.cards.len()).collect();
        slots.sort_by_key(|&slot| {
            let card = &usage.cards[slot];
            Reverse((card.present, card.unallocated().free.minus(fit.taken[slot])))
        });
        for &slot in slots.iter().take(shape.cards[request].count as usize) {
            fit.pick(
                request,
                slot,
                fit.peak_with(&shape.cards, request, slot, usage.cards[slot].memory_mib),
            );
        }
    }
    fit
}
