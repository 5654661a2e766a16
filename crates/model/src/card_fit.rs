//! The ways in which one pod's containers fit on one node's cards.

use std::ops::ControlFlow;

use smallvec::{SmallVec, smallvec};

use crate::cards::{CardRequest, ContainerRole, FreeCard, Portion};

type PerCard<T> = SmallVec<[T; 8]>;

/// Bounds the search, and so the depth of recursion. Ordinary pods take a handful of steps.
const STEPS_MAX: u32 = 2500;

/// One choice of cards for a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardFit {
    /// (index of the request, slot of the card), one for each container and card.
    pub picks: PerCard<(u32, u32)>,
    /// The pod's peak use of each slot. Init containers reuse the other containers' cards.
    pub taken: PerCard<Portion>,
}

impl CardFit {
    pub fn new(cards: usize) -> Self {
        Self { picks: SmallVec::new(), taken: smallvec![Portion::default(); cards] }
    }

    /// The pod's peak on `slot` if `request` used the slot too. Init containers must come last.
    pub(crate) fn peak_with(
        &self,
        requests: &[CardRequest],
        request: usize,
        slot: usize,
        mib: u32,
    ) -> Portion {
        let portion = requests[request].share.on(mib);
        if requests[request].role != ContainerRole::Init {
            return self.taken[slot].plus(portion);
        }
        let running_beside = self.picks.iter().filter(|&&(other, other_slot)| {
            other_slot as usize == slot
                && (other as usize) < request
                && requests[other as usize].role == ContainerRole::Sidecar
        });
        let sum = running_beside
            .fold(portion, |sum, &(other, _)| sum.plus(requests[other as usize].share.on(mib)));
        self.taken[slot].raised_to(sum)
    }

    pub(crate) fn pick(&mut self, request: usize, slot: usize, peak: Portion) {
        self.picks.push((request as u32, slot as u32));
        self.taken[slot] = peak;
    }

    /// What a quota counts: the sum of the shares, or the cards' peaks if init containers need
    /// more.
    pub fn quota_micros(
        &self,
        requests: &[CardRequest],
        mib_of_slot: impl Fn(usize) -> u32,
    ) -> i128 {
        let by_share = self.picks.iter().filter_map(|&(request, slot)| {
            let (request, mib) = (&requests[request as usize], mib_of_slot(slot as usize));
            (request.role != ContainerRole::Init).then(|| request.share.on(mib).quota_micros(mib))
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

/// Indexes of `requests`, with the containers that keep running ahead of the init containers.
pub(crate) fn allocation_order(requests: &[CardRequest]) -> PerCard<usize> {
    let mut order: PerCard<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&request| requests[request].role == ContainerRole::Init);
    order
}

/// Visits each distinct fit, tightest cards first. Of cards that are alike, the first is taken.
pub fn each_fit(
    requests: &[CardRequest],
    cards: &[FreeCard],
    visit: &mut dyn FnMut(&CardFit) -> ControlFlow<()>,
) {
    let has_enough = |request: &CardRequest| {
        let fitting = cards.iter().filter(|card| request.share.on(card.card_mib).within(card.free));
        fitting.count() >= request.count as usize
    };
    if !requests.iter().all(has_enough) {
        return;
    }
    let mut slots: PerCard<usize> = (0..cards.len()).collect();
    slots.sort_by_key(|&slot| cards[slot]);
    let fit = CardFit::new(cards.len());
    let mut search =
        Search { requests, cards, order: allocation_order(requests), slots, fit, steps: 0, visit };
    let _ = search.next_request(0);
}

pub fn any_fit(requests: &[CardRequest], cards: &[FreeCard]) -> Option<CardFit> {
    let mut found = None;
    each_fit(requests, cards, &mut |fit| {
        found = Some(fit.clone());
        ControlFlow::Break(())
    });
    found
}

struct Search<'a> {
    requests: &'a [CardRequest],
    cards: &'a [FreeCard],
    order: PerCard<usize>,
    slots: PerCard<usize>,
    fit: CardFit,
    steps: u32,
    visit: &'a mut dyn FnMut(&CardFit) -> ControlFlow<()>,
}

impl Search<'_> {
    fn next_request(&mut self, depth: usize) -> ControlFlow<()> {
        match self.order.get(depth) {
            None => (self.visit)(&self.fit),
            Some(&request) if self.requests[request].role == ContainerRole::Init => {
                self.reuse(depth, request)
            }
            Some(&request) => self.next_card(depth, self.requests[request].count as usize, 0),
        }
    }

    fn peak_if_fits(&self, request: usize, slot: usize) -> Option<Portion> {
        let card = self.cards[slot];
        Some(self.fit.peak_with(self.requests, request, slot, card.card_mib))
            .filter(|p| p.within(card.free))
    }

    fn next_card(&mut self, depth: usize, wanted: usize, from: usize) -> ControlFlow<()> {
        if wanted == 0 {
            return self.next_request(depth + 1);
        }
        let request = self.order[depth];
        let mut last_tried = None;
        for position in from..=self.slots.len().saturating_sub(wanted) {
            let slot = self.slots[position];
            let before = self.fit.taken[slot];
            let state = Some((self.cards[slot], before));
            if std::mem::replace(&mut last_tried, state) == state {
                continue;
            }
            let Some(peak) = self.peak_if_fits(request, slot) else { continue };
            self.steps += 1;
            if self.steps > STEPS_MAX {
                return ControlFlow::Break(());
            }
            self.fit.pick(request, slot, peak);
            self.next_card(depth, wanted - 1, position + 1)?;
            self.fit.picks.pop();
            self.fit.taken[slot] = before;
        }
        ControlFlow::Continue(())
    }

    /// An init container takes the cards on which it adds least to the pod's peak.
    fn reuse(&mut self, depth: usize, request: usize) -> ControlFlow<()> {
        let fitting =
            self.slots.iter().filter_map(|&slot| Some((slot, self.peak_if_fits(request, slot)?)));
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_by_key(|&(slot, peak)| peak.minus(self.fit.taken[slot]));
        let Some(chosen) = fitting.get(..self.requests[request].count as usize) else {
            return ControlFlow::Continue(());
        };
        let before = self.fit.clone();
        for &(slot, peak) in chosen {
            self.fit.pick(request, slot, peak);
        }
        self.next_request(depth + 1)?;
        self.fit = before;
        ControlFlow::Continue(())
    }
}
