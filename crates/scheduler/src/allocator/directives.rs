//! Plans queue-binding's directives, which need no search.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::HashSet;
use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::batch::{Directive, PlannedGroup};
use berth_model::time::{format_span, millis};

use super::allocations::Running;
use super::view::View;

pub fn execute(view: &mut View, directive: &Directive) -> PlannedGroup {
    let evictions = match directive {
        Directive::EndReservation(id) => {
            let ended_reservations = view.end_reservation(*id).iter().map(|_| *id).collect();
            return PlannedGroup { ended_reservations, ..PlannedGroup::default() };
        }
        Directive::EvictBrokenGang(gang) => {
            let timeout = view.bindings.get(gang).map(|binding| binding.spec.replacement_timeout());
            let within = format_span(millis(timeout.unwrap_or_default()) as f64 / 1000.0);
            let message =
                format!("gang {gang} lost a member, and no other could start within {within}");
            let members = view.allocations.of_gang(gang).collect();
            evictions_of(view, members, EvictionCause::GangReleased, &message)
        }
        Directive::ClearForMaintenance => return clear_for_maintenance(view),
        Directive::Drain(queue) => {
            let message = format!("queue \"{queue}\" is draining");
            let in_queue = view.allocations.all().filter(|running| running.queue == *queue);
            evictions_of(view, in_queue.collect(), EvictionCause::QueueDrained, &message)
        }
    };
    for eviction in &evictions {
        view.evict(eviction);
    }
    PlannedGroup { evictions, ..PlannedGroup::default() }
}

fn clear_for_maintenance(view: &mut View) -> PlannedGroup {
    let nodes = Vec::from_iter(view.advance.closed_nodes());
    let held = nodes.iter().flat_map(|node| view.reservations.on(*node));
    let ended: BTreeSet<_> = held.map(|reservation| reservation.id()).collect();
    let mut victims = BTreeMap::new();
    for running in
        nodes.iter().flat_map(|node| view.allocations.on(*node)).filter(|it| it.is_evictable())
    {
        if !victims.contains_key(&running.pod) {
            victims
                .extend(view.with_its_gang(running).into_iter().map(|victim| (victim.pod, victim)));
        }
    }
    let message = "its node, or one of its gang's, is due for maintenance";
    let evictions = victims
        .into_values()
        .map(|victim| view.eviction_of(victim, EvictionCause::Reserved, message));
    let planned = PlannedGroup {
        evictions: evictions.collect(),
        ended_reservations: ended.into_iter().collect(),
        ..PlannedGroup::default()
    };
    for id in &planned.ended_reservations {
        view.end_reservation(*id);
    }
    for eviction in &planned.evictions {
        view.evict(eviction);
    }
    planned
}

fn evictions_of(
    view: &View,
    mut victims: Vec<&Running>,
    cause: EvictionCause,
    message: &str,
) -> Vec<Eviction> {
    // A gang with a member that cannot be evicted is not broken up.
    let spared_gangs: HashSet<_> = victims
        .iter()
        .filter(|victim| victim.meta.preemption.non_preemptible)
        .filter_map(|victim| victim.meta.gang.clone())
        .collect();
    victims.retain(|victim| {
        let is_spared = victim.meta.gang.as_ref().is_some_and(|gang| spared_gangs.contains(gang));
        victim.is_evictable() && !is_spared
    });
    victims.sort_by_key(|victim| victim.pod);
    victims.into_iter().map(|victim| view.eviction_of(victim, cause, message)).collect()
}
