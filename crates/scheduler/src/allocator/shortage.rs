//! What a group lacks on each node, which decides whose guarantees count there.

use berth_fairness::{Ceiling, Shortage};
use berth_model::amounts::{Amounts, MICROS_PER_GPU};
use berth_model::names;
use berth_model::usage::NodeUsage;

/// The shortage for as many members as the node could ever take. `charge` is the total of all `members`.
pub fn shortage_on(
    usage: &NodeUsage,
    charge: &Amounts,
    members: usize,
    ceilings: &[Ceiling],
) -> Shortage {
    let members = members as i128;
    let requested =
        || charge.iter().filter(|(resource, amount)| *amount > 0 && !names::is_model(resource));
    let capacity = |resource: &str| match resource {
        names::GPU => Some(usage.present_cards() as i128 * MICROS_PER_GPU),
        _ => usage.capacity.named(resource),
    };
    // A GPU share may not fit beside another, so only idle cards are sure to be of use.
    let idle_cards = usage.cards.iter().filter(|card| card.present && card.is_idle()).count();
    let free = |resource: &str| match resource {
        names::GPU => Some(idle_cards as i128 * MICROS_PER_GPU),
        _ => usage.free_devices(resource).or_else(|| usage.free(resource)),
    };
    let fitting =
        requested().filter_map(|(resource, amount)| Some(capacity(resource)? * members / amount));
    let copies = fitting.min().unwrap_or(members).clamp(1, members);
    let on_node = requested().filter(|(resource, amount)| {
        free(resource).is_some_and(|free| free < amount * copies / members)
    });
    let under_ceiling =
        ceilings.iter().filter(|ceiling| charge.get(&ceiling.resource) > ceiling.left);
    let on_node = on_node.map(|(resource, _)| resource);
    Shortage::of(on_node.chain(under_ceiling.map(|ceiling| ceiling.resource.as_str())))
}
