//! What must hold of any queue tree and any workload. `PROPTEST_CASES` runs more.

mod case;
mod snapshots;

use berth_model::time::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::case::{Case, Group, Queue, any_case, any_group, group_named_in, mixed_case};
use crate::World;

/// Whether the members fit in these whole cards and cores, by trying every way.
fn can_pack(free: &mut [(u32, u32)], members: &[(u32, u32)]) -> bool {
    let Some((&(milli, cores), rest)) = members.split_first() else { return true };
    (0..free.len()).any(|at| {
        let before = free[at];
        let Some(after) = before.0.checked_sub(milli / 1000).zip(before.1.checked_sub(cores))
        else {
            return false;
        };
        free[at] = after;
        let fits = can_pack(free, rest);
        free[at] = before;
        fits
    })
}

fn config() -> ProptestConfig {
    let usual = ProptestConfig::default();
    ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_global_rejects: u32::MAX,
        ..usual
    }
}

proptest! {
    #![proptest_config(config())]

    /// `Case::run` asserts both.
    #[test]
    fn no_limit_is_passed_and_evictions_stop(case in mixed_case()) {
        case.run(&case.scenario(), None);
    }

    /// Over thousands of cases this test finds the rare misses that `docs/limits.md` states.
    #[test]
    fn nothing_is_left_undone_for_want_of_a_wake_up(case in mixed_case()) {
        let scenario = case.scenario();
        let mut world = case.run(&scenario, None);
        let waiting = |world: &World| world.pods.iter().filter(|pod| pod.is_waiting()).count();
        let evictions_before = world.evicted.len();
        let waiting_before = waiting(&world);
        world.refresh_reasons();
        if let Some(evicted) = world.evicted.get(evictions_before) {
            // A gang's search is greedy, in an order of cost that time alone can change.
            let preemptor = &case.groups[group_named_in(&world.pods[evicted.preemptor.unwrap()].name)];
            prop_assert!(preemptor.minimum() > 1, "{:?} came only with a refresh", evicted.eviction);
        } else {
            prop_assert_eq!(waiting(&world), waiting_before);
        }
    }

    #[test]
    fn every_group_that_can_fit_starts_in_the_end(case in mixed_case().prop_map(|case| Case { pods_end: true, ..case })) {
        let scenario = case.scenario();
        let world = case.run(&scenario, None);
        prop_assert!(world.reservations().next().is_none());
        for (at, group) in case.groups.iter().enumerate() {
            let has_run = |world: &World, group| world.pods.iter().any(|pod| group_named_in(&pod.name) == group && pod.outcome.is_some());
            if !has_run(&world, at) {
                let alone = Case { groups: vec![group.clone()], ..case.clone() };
                prop_assert!(!has_run(&alone.run(&alone.scenario(), None), 0), "g{} could have run", at);
            }
        }
    }

    #[test]
    fn a_guarantee_that_fits_is_served(case in any_case(any_group(&[1000, 1000, 2000, 4000], 0, 0.15))) {
        let guaranteed: u32 = case.queues.iter().map(|queue| queue.guarantee).sum();
        prop_assume!(guaranteed <= case.nodes.iter().map(|(cards, _)| cards).sum());
        let scenario = case.scenario();
        let world = case.run(&scenario, None);
        for pod in world.pods.iter().filter(|pod| pod.is_waiting()) {
            let (group, (milli, _)) = case.member(&pod.name);
            let group = &case.groups[group];
            let queue = case.queue_of(group);
            let is_leaf = (0..case.queues.len()).all(|other| case.parent(other) != Some(queue));
            // On several nodes, only one card is sure to fit whatever the others keep.
            let surely_fits = group.members.len() == 1 && (milli == 1000 || case.nodes.len() == 1);
            let is_within = case.used_under(&world, queue) + milli <= case.guarantee(queue) * 1000;
            // A queue may spend its guarantee on a reservation for one of its earlier groups.
            let is_behind_reservation = world.reservations().any(|reservation| reservation.queue == pod.queue && !reservation.members.iter().any(|(uid, _)| world.pods[uid.number()].name == pod.name));
            prop_assert!(is_behind_reservation || !(is_leaf && surely_fits && is_within), "{} waits: {:?}", pod.name, world.reasons.get(&pod.lane.id));
        }
    }

    #[test]
    fn no_victim_is_needless_and_none_is_missed(
        mut case in any_case(any_group(&[0, 1000, 1000, 2000, 4000], 4, 0.1)),
        preemptor in any_group(&[1000, 2000, 4000], 6, 0.0),
        by_guarantee: bool,
    ) {
        let queue = |guarantee| Queue { parent: None, guarantee, limit: None, lends: None, weight: 1, min_run: 0, reserve_after: 300 };
        case.queues = vec![queue(0), queue(if by_guarantee { 100 } else { 0 })];
        let picks = |wanted| case.groups.iter().chain([&preemptor]).map(|group| group.queue).find(|index| index.index(2) == wanted);
        let Some((losers, owners)) = picks(0).zip(picks(usize::from(by_guarantee))) else { return Ok(()) };
        for group in &mut case.groups {
            *group = Group { queue: losers, at: 0, grace: 5, ..group.clone() };
        }
        case.groups.push(Group { queue: owners, priority: 9, at: 50, elastic: 0, ..preemptor.clone() });
        case.unit = "s";
        let scenario = case.scenario();
        let world = case.run(&scenario, Some(Timestamp::from_millis(50_000)));
        let preemptor_number = case.groups.len() - 1;
        if world.pods.iter().any(|pod| group_named_in(&pod.name) == preemptor_number && pod.allocation.is_some()) {
            prop_assert!(world.evicted.is_empty());
            return Ok(());
        }

        let fits_without = |is_gone: &dyn Fn(usize) -> bool| {
            let mut free = case.nodes.clone();
            for (_, pod) in world.pods.iter().enumerate().filter(|(number, _)| !is_gone(*number)) {
                if let Some(allocation) = &pod.allocation {
                    let (cards, cores) = &mut free[allocation.placement.node.0 as usize];
                    let (_, asked) = case.member(&pod.name);
                    *cards -= asked.0 / 1000;
                    *cores -= asked.1;
                }
            }
            can_pack(&mut free, &preemptor.members)
        };
        // Groups that waited may evict in turn, to use the capacity that is left over.
        let for_preemptor = world.evicted.iter().filter(|evicted| group_named_in(&world.pods[evicted.preemptor.unwrap()].name) == preemptor_number);
        let victims: Vec<usize> = for_preemptor.map(|evicted| evicted.allocation.pod.number()).collect();
        let is_victim = |number: usize| victims.contains(&number);
        prop_assert_eq!(fits_without(&is_victim), fits_without(&|number| !world.pods[number].lane.shape.preemption.non_preemptible));
        prop_assert_eq!(fits_without(&is_victim), !victims.is_empty());
        for &victim in &victims {
            let group_of = |number: usize| group_named_in(&world.pods[number].name);
            let mut members = (0..world.pods.len()).filter(|at| group_of(*at) == group_of(victim) && world.pods[*at].allocation.is_some());
            let goes_whole = case.groups[group_of(victim)].minimum() > 1 && members.all(is_victim);
            let is_spared = |number: usize| number == victim || (goes_whole && group_of(number) == group_of(victim));
            prop_assert!(!fits_without(&|number| is_victim(number) && !is_spared(number)), "{} is needless", world.pods[victim].name);
        }
    }
}
