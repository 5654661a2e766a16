//! Pods that arrive with a node. They are recorded there whether or not they fit.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use crate::fitting::booking_order;
use crate::{
    Card, CardFit, CardRoom, CardUse, NodeBook, NodeId, Placement, Shape, any_fit, limits,
};

/// A card that the pod's own `berth.dev/devices` annotation says it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedCard {
    pub container: String,
    #[serde(default)]
    pub id: String,
}

/// Chooses a fact's cards: those it names, else any that fit, else the emptiest.
///
/// A node with too few cards gains absent ones, and takes nothing more while they are in use. A
/// fact for which no cores are free is not pinned.
pub fn place_fact(
    node: NodeId,
    book: &mut NodeBook,
    shape: &Shape,
    named: &[NamedCard],
) -> Placement {
    let fit = named_fit(book, shape, named)
        .or_else(|| any_fit(&shape.cards, &book.card_rooms()))
        .unwrap_or_else(|| forced_fit(book, shape));
    let placement = Placement::exactly(node, book, shape, &fit);
    shape
        .pins_cpu
        .then(|| placement.pinned(book, &Default::default()))
        .flatten()
        .unwrap_or(placement)
}

impl NodeBook {
    /// Until its agent has joined, the cards that pods name are taken to be there.
    pub fn expect_cards(&mut self, named: &[NamedCard]) {
        let memory_mib = self.cards.first().map_or(0, |card| card.memory_mib);
        for NamedCard { id, .. } in named {
            let has_room = self.cards.len() < limits::CARDS_PER_NODE as usize;
            if has_room && !self.has_agent() && self.cards.iter().all(|card| card.id != *id) {
                self.cards.push(Card {
                    id: id.clone(),
                    memory_mib,
                    present: false,
                    used: CardUse::default(),
                });
            }
        }
    }
}

fn add_absent_cards(book: &mut NodeBook, up_to: usize) {
    for slot in book.cards.len()..up_to.min(limits::CARDS_PER_NODE as usize) {
        let id = Card::counted_id(slot);
        book.cards.push(Card { id, memory_mib: 0, present: false, used: CardUse::default() });
    }
}

pub(crate) fn named_fit(
    book: &mut NodeBook,
    shape: &Shape,
    named: &[NamedCard],
) -> Option<CardFit> {
    let counted_slots = named.iter().filter_map(|card| card.id.strip_prefix("gpu-")?.parse().ok());
    add_absent_cards(book, counted_slots.max().map_or(0, |slot: u16| usize::from(slot) + 1));

    let mut fit = CardFit::new(book.cards.len());
    for ask in booking_order(&shape.cards) {
        let own = named.iter().filter(|card| card.container == shape.cards[ask].container);
        let slots = own.map(|named| book.cards.iter().position(|card| card.id == named.id));
        let slots = slots.collect::<Option<std::collections::BTreeSet<usize>>>()?;
        if slots.len() != shape.cards[ask].count as usize {
            return None;
        }
        for slot in slots {
            fit.pick(
                ask,
                slot,
                fit.peak_with(&shape.cards, ask, slot, book.cards[slot].memory_mib),
            );
        }
    }
    Some(fit)
}

fn forced_fit(book: &mut NodeBook, shape: &Shape) -> CardFit {
    let counts = || shape.cards.iter().map(|ask| ask.count as usize);
    if book.cards.iter().all(|card| !card.present) {
        // The node is not known yet: assume that it has enough, so that facts do not pile up.
        let in_use = book.cards.iter().filter(|card| !card.is_idle()).count();
        add_absent_cards(book, in_use + counts().sum::<usize>());
        let rooms: Vec<CardRoom> = book.cards.iter().map(Card::unbooked).collect();
        if let Some(fit) = any_fit(&shape.cards, &rooms) {
            return fit;
        }
    }
    add_absent_cards(book, counts().max().unwrap_or(0));

    let mut fit = CardFit::new(book.cards.len());
    for ask in booking_order(&shape.cards) {
        let mut slots: Vec<usize> = (0..book.cards.len()).collect();
        slots.sort_by_key(|&slot| {
            let card = &book.cards[slot];
            Reverse((card.present, card.unbooked().free.minus(fit.taken[slot])))
        });
        for &slot in slots.iter().take(shape.cards[ask].count as usize) {
            fit.pick(
                ask,
                slot,
                fit.peak_with(&shape.cards, ask, slot, book.cards[slot].memory_mib),
            );
        }
    }
    fit
}
