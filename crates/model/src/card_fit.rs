//! The ways in which one pod's containers fit on one node's cards.

use std::ops::ControlFlow;

use smallvec::{SmallVec, smallvec};

use crate::cards::{CardRequest, FreeCard, Portion, ContainerRole};

type PerCard<T> = SmallVec<[T; 8]>;

/// Bounds the search, and so its recursion. Ordinary pods take a handful of steps.
const STEPS_MAX: u32 = 2500;

/// One choice of cards for a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardFit {
    /// (index of the ask, slot of the card), one for each container and card.
    pub picks: PerCard<(u32, u32)>,
    /// What the pod books on each slot: its peak, since init containers reuse the others' cards.
    pub taken: PerCard<Portion>,
}

impl CardFit {
    pub fn new(cards: usize) -> Self {
        Self { picks: SmallVec::new(), taken: smallvec![Portion::default(); cards] }
    }

    /// What the pod would book on `slot` if `ask` used it too. Init containers must come last.
    pub(crate) fn peak_with(&self, asks: &[CardRequest], ask: usize, slot: usize, mib: u32) -> Portion {
        let portion = asks[ask].share.on(mib);
        if asks[ask].role != ContainerRole::Init {
            return self.taken[slot].plus(portion);
        }
        let running_beside = self.picks.iter().filter(|&&(other, at)| {
            at as usize == slot
                && (other as usize) < ask
                && asks[other as usize].role == ContainerRole::Sidecar
        });
        let sum = running_beside
            .fold(portion, |sum, &(other, _)| sum.plus(asks[other as usize].share.on(mib)));
        self.taken[slot].raised_to(sum)
    }

    pub(crate) fn pick(&mut self, ask: usize, slot: usize, peak: Portion) {
        self.picks.push((ask as u32, slot as u32));
        self.taken[slot] = peak;
    }

    /// What a quota counts: each share by itself, or the cards booked if init containers need more.
    pub fn quota_micros(&self, asks: &[CardRequest], mib_of_slot: impl Fn(usize) -> u32) -> i128 {
        let by_share = self.picks.iter().filter_map(|&(ask, slot)| {
            let (ask, mib) = (&asks[ask as usize], mib_of_slot(slot as usize));
            (ask.role != ContainerRole::Init).then(|| ask.share.on(mib).quota_micros(mib))
        });
        let by_card = self
            .taken
            .iter()
            .enumerate()
            .map(|(slot, taken)| taken.quota_micros(mib_of_slot(slot)));
        by_share.sum::<i128>().max(by_card.sum())
    }

    pub fn left_on(&self, cards: &[FreeCard]) -> PerCard<FreeCard> {
        let left = |(card, taken): (&FreeCard, &Portion)| FreeCard {
            free: card.free.minus(*taken),
            ..*card
        };
        cards.iter().zip(&self.taken).map(left).collect()
    }
}

/// Indexes of `asks`, with the containers that keep running ahead of the init containers.
pub(crate) fn allocation_order(asks: &[CardRequest]) -> PerCard<usize> {
    let mut order: PerCard<usize> = (0..asks.len()).collect();
    order.sort_by_key(|&ask| asks[ask].role == ContainerRole::Init);
    order
}

/// Visits each distinct fit, tightest cards first. Of cards that are alike, the first is taken.
pub fn each_fit(
    asks: &[CardRequest],
    cards: &[FreeCard],
    visit: &mut dyn FnMut(&CardFit) -> ControlFlow<()>,
) {
    let has_enough = |ask: &CardRequest| {
        let fitting = cards.iter().filter(|card| ask.share.on(card.card_mib).within(card.free));
        fitting.count() >= ask.count as usize
    };
    if !asks.iter().all(has_enough) {
        return;
    }
    let mut slots: PerCard<usize> = (0..cards.len()).collect();
    slots.sort_by_key(|&slot| cards[slot]);
    let fit = CardFit::new(cards.len());
    let mut search =
        Search { asks, cards, order: allocation_order(asks), slots, fit, steps: 0, visit };
    let _ = search.next_ask(0);
}

pub fn any_fit(asks: &[CardRequest], cards: &[FreeCard]) -> Option<CardFit> {
    let mut found = None;
    each_fit(asks, cards, &mut |fit| {
        found = Some(fit.clone());
        ControlFlow::Break(())
    });
    found
}

struct Search<'a> {
    asks: &'a [CardRequest],
    cards: &'a [FreeCard],
    order: PerCard<usize>,
    slots: PerCard<usize>,
    fit: CardFit,
    steps: u32,
    visit: &'a mut dyn FnMut(&CardFit) -> ControlFlow<()>,
}

impl Search<'_> {
    fn next_ask(&mut self, turn: usize) -> ControlFlow<()> {
        match self.order.get(turn) {
            None => (self.visit)(&self.fit),
            Some(&ask) if self.asks[ask].role == ContainerRole::Init => self.reuse(turn, ask),
            Some(&ask) => self.next_card(turn, self.asks[ask].count as usize, 0),
        }
    }

    fn peak_if_fits(&self, ask: usize, slot: usize) -> Option<Portion> {
        let card = self.cards[slot];
        Some(self.fit.peak_with(self.asks, ask, slot, card.card_mib))
            .filter(|p| p.within(card.free))
    }

    fn next_card(&mut self, turn: usize, wanted: usize, from: usize) -> ControlFlow<()> {
        if wanted == 0 {
            return self.next_ask(turn + 1);
        }
        let ask = self.order[turn];
        let mut last_tried = None;
        for position in from..=self.slots.len().saturating_sub(wanted) {
            let slot = self.slots[position];
            let before = self.fit.taken[slot];
            let state = Some((self.cards[slot], before));
            if std::mem::replace(&mut last_tried, state) == state {
                continue;
            }
            let Some(peak) = self.peak_if_fits(ask, slot) else { continue };
            self.steps += 1;
            if self.steps > STEPS_MAX {
                return ControlFlow::Break(());
            }
            self.fit.pick(ask, slot, peak);
            self.next_card(turn, wanted - 1, position + 1)?;
            self.fit.picks.pop();
            self.fit.taken[slot] = before;
        }
        ControlFlow::Continue(())
    }

    /// An init container takes the cards on which it adds least to what the pod holds anyway.
    fn reuse(&mut self, turn: usize, ask: usize) -> ControlFlow<()> {
        let fitting =
            self.slots.iter().filter_map(|&slot| Some((slot, self.peak_if_fits(ask, slot)?)));
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_by_key(|&(slot, peak)| peak.minus(self.fit.taken[slot]));
        let Some(chosen) = fitting.get(..self.asks[ask].count as usize) else {
            return ControlFlow::Continue(());
        };
        let before = self.fit.clone();
        for &(slot, peak) in chosen {
            self.fit.pick(ask, slot, peak);
        }
        self.next_ask(turn + 1)?;
        self.fit = before;
        ControlFlow::Continue(())
    }
}
