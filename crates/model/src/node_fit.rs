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
        self.cards.iter().all(has_cards) && usage.covers(&self.resources)
    }
}
