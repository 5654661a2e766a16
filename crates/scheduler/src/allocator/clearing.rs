//! What must leave one node for a pod to fit there.

use berth_model::card_fit::any_fit;
use berth_model::node::NodeId;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use berth_model::placement::Placement;

use super::claims::Running;

pub fn fits(book: &NodeUsage, shape: &Shape) -> bool {
    shape.might_fit_in(book)
        && !book.is_overbooked()
        && (shape.cards.len() <= 1 || any_fit(&shape.cards, &book.free_cards()).is_some())
        && (!shape.pins_cpu || Placement::on(NodeId(0), book, shape).is_some())
}

/// False only if the pod would not fit on the node even alone.
pub fn is_large_enough(book: &NodeUsage, shape: &Shape) -> bool {
    shape.cards.iter().all(|ask| ask.count as usize <= book.cards.len())
        && shape.resources.iter().all(|(name, amount)| {
            book.capacity
                .named(name)
                .map_or(name == berth_model::names::PODS, |size| amount <= size)
        })
}

/// Thousandths of GPU compute that the pod lacks on the node, were they all in the right places.
pub fn gpu_shortfall(book: &NodeUsage, gpu_milli: i128) -> i128 {
    gpu_milli - book.cards.iter().map(|card| i128::from(card.room().free.milli)).sum::<i128>()
}

/// The earliest of `claims` that make room, less any that turn out not to be needed.
pub fn clear<'c>(
    book: &NodeUsage,
    shape: &Shape,
    claims: impl IntoIterator<Item = &'c Running>,
) -> Option<Vec<&'c Running>> {
    let (mut book, mut claims, mut leaving) = (book.clone(), claims.into_iter(), Vec::new());
    while !fits(&book, shape) {
        let claim = claims.next()?;
        book.remove(&claim.placement);
        leaving.push(claim);
    }
    for at in (0..leaving.len().saturating_sub(1)).rev() {
        book.add(&leaving[at].placement);
        if fits(&book, shape) {
            leaving.remove(at);
        } else {
            book.remove(&leaving[at].placement);
        }
    }
    Some(leaving)
}
