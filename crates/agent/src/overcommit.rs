//! The node's check that a pod's cards have free capacity for the pod. The ledger guarantees this,
//! unless it had forgotten another pod when it placed this one, or another scheduler placed the pod.

use berth_model::cards::WHOLE_MILLI;
use berth_model::node_info::DeviceInfo;
use berth_model::placement::Grant;
use berth_model::run::DesiredRun;

/// A card of `desired` on which its share does not fit beside those of `runs`. Memory is checked
/// only on the `cards` whose size is known.
pub fn overcommitted_card<'d, 'r>(
    desired: &'d DesiredRun,
    runs: impl Iterator<Item = &'r DesiredRun>,
    cards: &[DeviceInfo],
) -> Option<&'d str> {
    let others: Vec<&DesiredRun> = runs.filter(|run| run.id != desired.id).collect();
    let is_overcommitted = |id: &&str| {
        let on_card = |grant: &&Grant| grant.id == *id;
        let exceeds = |size: u32, amount: fn(&Grant) -> u32| {
            // A pod's containers may use the pod's share one after another.
            let share = |run: &DesiredRun| run.cards.iter().filter(on_card).map(amount).max();
            let used = others.iter().filter_map(|run| share(run)).reduce(u32::saturating_add);
            used.zip(share(desired))
                .is_some_and(|(used, requested)| used.saturating_add(requested) > size)
        };
        let card = cards.iter().find(|card| card.id == *id && card.memory_mib > 0);
        exceeds(WHOLE_MILLI, |grant| grant.milli)
            || card.is_some_and(|card| exceeds(card.memory_mib, |grant| grant.memory_mib))
    };
    desired.cards.iter().map(|card| card.id.as_str()).find(is_overcommitted)
}
