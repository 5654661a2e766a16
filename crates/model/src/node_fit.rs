//! Quick tests of whether a pod could fit a node.

use crate::cards::CardRequest;
use crate::changes::NodeState;
use crate::shape::Shape;
use crate::usage::NodeUsage;

impl Shape {
    /// False only if the pod certainly does not fit. Cheap enough to ask for every parked shape.
    pub fn might_fit(&self, node: &NodeState) -> bool {
        self.might_fit_in(&node.usage) && self.constraints.check(&node.spec).is_ok()
    }

    /// Like [`Self::might_fit`], but by free capacity alone.
    pub fn might_fit_in(&self, usage: &NodeUsage) -> bool {
        let has_cards = |request: &CardRequest| {
            let cards = usage.cards.iter();
            let fitting =
                cards.filter(|card| request.share.on(card.memory_mib).within(card.free().free));
            fitting.count() >= request.count as usize
        };
        let Some(claims) = &self.claims else {
            return self.cards.iter().all(has_cards)
                && usage.covers(&self.resources)
                && (self.cards.is_empty() || !usage.cards_need_claims());
        };
        let idle_cards = usage.cards.iter().filter(|card| card.present && card.is_idle()).count();
        let is_covered = |(name, amount): (&str, i128)| {
            usage.free(name).is_none_or(|free| amount <= free)
                || (claims.serves(name) && !usage.offers(name))
        };
        self.cards.iter().all(has_cards)
            && idle_cards >= claims.least_whole_cards() as usize
            && self.resources.iter().all(is_covered)
    }
}
