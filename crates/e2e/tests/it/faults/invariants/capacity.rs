//! Cards, cores, memory, seats, limits and guarantees, and the evictions that free them.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::allocation::EvictionCause::{Moved, Overran, Preempted, Reclaimed, Reserved};
use berth_model::placement::Placement;
use berth_model::reservation::Reservation;

use super::step::{Allocated, Check, Step, ensure};
use crate::faults::nodes::{self, CARD_MIB, CARDS, CORES, MEMORY_GIB, SEATS, SEATS_IN_ALL};
use crate::faults::workload::{GUARANTEES, LIMITS, Workload};

#[derive(Default)]
struct NodeTotals {
    cores: u32,
    memory_gib: u32,
    pinned_cores: BTreeSet<u32>,
    card_milli: BTreeMap<u32, u32>,
    card_mib: BTreeMap<u32, u32>,
}

/// `preemptions` are the reservations that the step has made for capacity that it evicts.
pub fn check(step: &Step, preemptions: &[&Reservation]) -> Check {
    fit_together(step.workload, step.allocated().map(name_and_placement))?;
    seats_suffice(step)?;
    limits_are_kept(step)?;
    guarantees_can_be_served(step)?;
    for reservation in preemptions {
        will_fit(step, reservation)?;
    }
    for pod in step.evicted() {
        let cause = pod.row.eviction.as_ref().map(|eviction| eviction.cause);
        if matches!(cause, Some(Preempted | Reclaimed | Overran | Moved | Reserved)) {
            let name = &pod.name;
            ensure(!step.group(pod).non_preemptible, || format!("{name} may not be evicted"))?;
            ensure(!preemptions.is_empty(), || format!("{name} was evicted for nobody"))?;
        }
    }
    let mut reserved = BTreeSet::new();
    for (uid, _) in step.state.reservations.values().flat_map(|reservation| &reservation.members) {
        ensure(reserved.insert(uid), || "a pod has two reservations".to_owned())?;
    }
    Ok(())
}

fn name_and_placement(pod: &Allocated) -> (&str, &Placement) {
    (&pod.name, &pod.row.placement)
}

fn fit_together<'a>(
    workload: &Workload,
    pods: impl Iterator<Item = (&'a str, &'a Placement)>,
) -> Check {
    let mut totals = BTreeMap::new();
    for (name, placement) in pods {
        let group = workload.group_of(name);
        let node: &mut NodeTotals = totals.entry(placement.node).or_default();
        let slots = BTreeSet::from_iter(placement.cards.iter().map(|card| card.slot));
        let has_cards =
            slots.len() as u32 == group.gpus.cards() && slots.iter().all(|slot| *slot < CARDS);
        ensure(has_cards, || format!("{name} lacks a card"))?;
        for slot in &slots {
            let milli = node.card_milli.entry(*slot).or_default();
            *milli += group.gpus.milli_of_each();
            ensure(*milli <= 1000, || format!("{name} overcommits a card's compute"))?;
            let mib = node.card_mib.entry(*slot).or_default();
            *mib += group.gpus.mib_of_each();
            ensure(*mib <= CARD_MIB, || format!("{name} overcommits a card's memory"))?;
        }
        node.cores += group.cores;
        ensure(node.cores <= CORES, || format!("{name} overcommits a node's cores"))?;
        node.memory_gib += group.memory_gib;
        ensure(node.memory_gib <= MEMORY_GIB, || format!("{name} overcommits a node's memory"))?;

        let cores_to_pin = if group.pins_cores { group.cores } else { 0 };
        ensure(placement.cores.len() as u32 == cores_to_pin, || {
            format!("{name} has the pinned cores {:?}", placement.cores)
        })?;
        for core in placement.cores.keys() {
            ensure(node.pinned_cores.insert(*core), || format!("{name} shares a pinned core"))?;
            let numa_node = nodes::numa_node_of_core(*core);
            ensure(slots.iter().any(|slot| nodes::numa_node_of_card(*slot) == numa_node), || {
                format!("{name} is pinned away from its cards")
            })?;
        }
    }
    Ok(())
}

fn seats_suffice(step: &Step) -> Check {
    let seated =
        Vec::from_iter(step.allocated().filter(|pod| step.group(pod).needs_seat(&pod.name)));
    for pod in &seated {
        ensure(pod.row.plugin_allocations.is_some(), || format!("{} has no seat", pod.name))?;
        let on_node = seated.iter().filter(|other| other.node == pod.node).count();
        ensure(on_node as u32 <= SEATS, || format!("{} overcommits a node's seats", pod.name))?;
    }
    ensure(seated.len() as u32 <= SEATS_IN_ALL, || "the seats are overcommitted".to_owned())
}

fn limits_are_kept(step: &Step) -> Check {
    for (queues, limit) in LIMITS {
        let groups = step.allocated().map(|pod| step.group(pod));
        let counted = groups.filter(|group| queues.contains(&group.queue));
        let used: u32 = counted.map(|group| group.gpus.charge()).sum();
        ensure(used <= limit, || format!("{queues:?} are past their limit"))?;
    }
    Ok(())
}

/// Beyond their queues' guarantees, non-preemptible pods take only what is guaranteed to nobody.
fn guarantees_can_be_served(step: &Step) -> Check {
    // A deleted pod's capacity comes back within its grace period, as a victim's does.
    let pods = Vec::from_iter(step.placed().filter(|pod| step.group(pod).non_preemptible));
    let mut unavailable = 0;
    for (queue, guaranteed) in GUARANTEES {
        let groups = pods.iter().map(|pod| step.group(pod)).filter(|group| group.queue == queue);
        unavailable += groups.map(|group| group.gpus.charge()).sum::<u32>().max(guaranteed);
    }
    // Guarantees are for the whole cluster, whichever platform a node is on.
    let nodes = step.workload.nodes as u32 + u32::from(step.workload.has_kubernetes_node);
    ensure(unavailable <= nodes * CARDS * 1000, || {
        let names = Vec::from_iter(pods.iter().map(|pod| &pod.name));
        format!("non-preemptible pods take capacity that is guaranteed to others: {names:?}")
    })
}

/// The preemptor fits once its victims have gone, and the pods whose durations end before then.
fn will_fit(step: &Step, reservation: &Reservation) -> Check {
    let ends_first = |pod: &Allocated| {
        // A commit that is late puts off its pods' ends, and the end of its victims' grace, alike.
        let delay = if step.is_new(pod) {
            step.clock.since(reservation.created_at)
        } else {
            pod.commit_delay
        };
        let times = pod.row.ends_at.zip(reservation.starts_at);
        times.is_some_and(|(ends_at, starts_at)| ends_at <= starts_at + delay)
    };
    let staying = step.placed().filter(|pod| !ends_first(pod)).map(name_and_placement);
    let members = reservation.members.iter();
    let members =
        members.map(|(uid, placement)| (step.state.pod(*uid).unwrap().name.as_str(), placement));
    fit_together(step.workload, staying.chain(members))
        .map_err(|why| format!("after its evictions, {why}"))
}
