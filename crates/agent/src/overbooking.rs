//! The node's own check that a pod's cards have room for it. The ledger rules out anything else,
//! unless it had forgotten a pod when it placed this one, or another scheduler placed it.

use berth_model::cards::WHOLE_MILLI;
use berth_model::node_info::DeviceInfo;
use berth_model::run::DesiredRun;
use berth_model::placement::Grant;

/// A card of `order` that cannot hold it beside `runs`. `cards` are those whose memory is known.
pub fn overbooked_card<'o, 'r>(
    order: &'o DesiredRun,
    runs: impl Iterator<Item = &'r DesiredRun>,
    cards: &[DeviceInfo],
) -> Option<&'o str> {
    let others: Vec<&DesiredRun> = runs.filter(|run| run.id != order.id).collect();
    let is_over = |id: &&str| {
        let on_card = |grant: &&Grant| grant.id == *id;
        let exceeds = |size: u32, amount: fn(&Grant) -> u32| {
            // A pod's containers may use its share one after another.
            let share = |run: &DesiredRun| run.cards.iter().filter(on_card).map(amount).max();
            let taken = others.iter().filter_map(|run| share(run)).reduce(u32::saturating_add);
            taken.zip(share(order)).is_some_and(|(taken, own)| taken.saturating_add(own) > size)
        };
        let card = cards.iter().find(|card| card.id == *id && card.memory_mib > 0);
        exceeds(WHOLE_MILLI, |grant| grant.milli)
            || card.is_some_and(|card| exceeds(card.memory_mib, |grant| grant.memory_mib))
    };
    order.cards.iter().map(|card| card.id.as_str()).find(is_over)
}
