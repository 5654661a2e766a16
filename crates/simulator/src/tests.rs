//! What must hold of any queue tree and any workload. `PROPTEST_CASES` runs more.

use std::collections::BTreeMap;

use berth_manifest::Intake;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{Options, Scenario, World};

/// Far more than any of these runs needs, unless it never ends.
const INSTANTS_MAX: usize = 2000;

#[derive(Clone, Debug)]
struct Queue {
    parent: Option<Index>,
    guarantee: u32,
    /// Above its guarantee.
    limit: Option<u32>,
    lends: Option<u32>,
    weight: u32,
    min_run: u32,
    reserve_after: u32,
}

#[derive(Clone, Debug)]
struct Group {
    queue: Index,
    /// Each member's thousandths of a GPU, and its cores.
    members: Vec<(u32, u32)>,
    elastic: usize,
    priority: i32,
    at: u32,
    lasts: u32,
    grace: u32,
    is_fixed: bool,
    checkpoint_every: Option<u32>,
}

impl Group {
    fn minimum(&self) -> usize {
        self.members.len().saturating_sub(self.elastic).max(1)
    }
}

#[derive(Clone, Debug)]
struct Case {
    /// Cards and cores.
    nodes: Vec<(u32, u32)>,
    queues: Vec<Queue>,
    groups: Vec<Group>,
    /// Of all its times. In the longer ones, work grows too old to be evicted at once.
    unit: &'static str,
}

fn any_queue() -> impl Strategy<Value = Queue> {
    let amounts = (select(vec![0, 0, 1, 2, 4]), weighted(0.25, 0..6_u32), weighted(0.15, 0..3_u32));
    let times = (select(vec![0, 0, 0, 7]), select(vec![0, 0, 5, 300]));
    (weighted(0.4, any::<Index>()), amounts, select(vec![0, 1, 1, 2, 3]), times).prop_map(
        |(parent, (guarantee, limit, lends), weight, (min_run, reserve_after))| Queue {
            parent,
            guarantee,
            limit,
            lends,
            weight,
            min_run,
            reserve_after,
        },
    )
}

fn any_group(sizes: &[u32], cores: u32, fixed: f64) -> impl Strategy<Value = Group> + use<> {
    let member = (select(sizes.to_vec()), 0..=cores);
    let members = prop_oneof![3 => vec(member.clone(), 1), 1 => vec(member, 2..5)];
    let times = (0..40_u32, 1..60_u32, select(vec![0, 0, 3, 10]), weighted(0.2, 1..20_u32));
    (any::<Index>(), members, select(vec![0, 0, 1, 3]), 0..3, times, prop::bool::weighted(fixed))
        .prop_map(
            |(
                queue,
                members,
                elastic,
                priority,
                (at, lasts, grace, checkpoint_every),
                is_fixed,
            )| Group {
                queue,
                members,
                elastic,
                priority,
                at,
                lasts,
                grace,
                is_fixed,
                checkpoint_every,
            },
        )
}

fn any_case(group: impl Strategy<Value = Group>) -> impl Strategy<Value = Case> {
    let node = (select(vec![2, 4, 4, 8]), select(vec![8, 32]));
    (vec(node, 1..5), vec(any_queue(), 1..6), vec(group, 1..25), select(vec!["s", "m", "h", "d"]))
        .prop_map(|(nodes, queues, groups, unit)| Case { nodes, queues, groups, unit })
}

fn mixed_case() -> impl Strategy<Value = Case> {
    any_case(any_group(&[0, 250, 600, 1000, 1000, 1000, 2000, 4000], 4, 0.1))
}

impl Case {
    fn parent(&self, queue: usize) -> Option<usize> {
        self.queues[queue].parent.filter(|_| queue > 0).map(|parent| parent.index(queue))
    }

    fn is_under(&self, queue: usize, top: usize) -> bool {
        std::iter::successors(Some(queue), |at| self.parent(*at)).any(|at| at == top)
    }

    /// Its own part, and its children's.
    fn guarantee(&self, top: usize) -> u32 {
        (0..self.queues.len())
            .filter(|at| self.is_under(*at, top))
            .map(|at| self.queues[at].guarantee)
            .sum()
    }

    fn limit(&self, queue: usize) -> Option<u32> {
        self.queues[queue].limit.map(|above| self.guarantee(queue) + above)
    }

    fn queue_of(&self, group: &Group) -> usize {
        group.queue.index(self.queues.len())
    }

    fn manifests(&self, pods_end: bool) -> Vec<Value> {
        let object = |kind: &str, name: String, rest: Value| {
            let version = if kind.starts_with("Queue") { "berth.dev/v1alpha1" } else { "v1" };
            let mut object = json!({"apiVersion": version, "kind": kind, "metadata": {}});
            object.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
            object["metadata"]["name"] = name.into();
            object
        };
        let gpus = |amount: Option<u32>| {
            amount.map_or(json!({}), |amount| json!({"nvidia.com/gpu": amount}))
        };
        let time = |count: u32| format!("{count}{}", self.unit);
        let mut objects = Vec::new();
        for (at, (cards, cores)) in self.nodes.iter().enumerate() {
            objects.push(object(
                "Node",
                format!("n{at}"),
                json!({"status": {"allocatable": {"nvidia.com/gpu": cards, "cpu": cores}}}),
            ));
        }
        for (at, queue) in self.queues.iter().enumerate() {
            let guarantee = Some(self.guarantee(at)).filter(|amount| *amount > 0);
            let spec = json!({
                "parent": self.parent(at).map(|parent| format!("q{parent}")),
                "guaranteed": gpus(guarantee),
                "limit": gpus(self.limit(at)),
                "lendingLimit": gpus(guarantee.and(queue.lends)),
                "weight": queue.weight,
                "minRunTime": time(queue.min_run),
                "reserveAfter": time(queue.reserve_after),
            });
            objects.push(object("Queue", format!("q{at}"), json!({"spec": spec})));
        }
        for (at, group) in self.groups.iter().enumerate() {
            let spec = json!({"queue": format!("q{}", self.queue_of(group)), "minMember": group.minimum()});
            objects.extend(
                (group.members.len() > 1)
                    .then(|| object("QueueBinding", format!("g{at}"), json!({"spec": spec}))),
            );
            for (nth, (milli, cores)) in group.members.iter().enumerate() {
                let mut limits = json!({"cpu": cores, "nvidia.com/gpu": milli.div_ceil(1000)});
                if milli % 1000 > 0 {
                    limits["berth.dev/gpu-milli"] = (*milli).into();
                }
                let mut metadata = json!({
                    "labels": {"berth.dev/queue": spec["queue"], "berth.dev/preemptible": (!group.is_fixed).to_string()},
                    "annotations": {"berth.dev/submit-at": time(group.at)},
                });
                if group.members.len() > 1 {
                    metadata["labels"]["berth.dev/queue-binding"] = format!("g{at}").into();
                }
                if pods_end {
                    metadata["annotations"]["berth.dev/duration"] = time(group.lasts).into();
                }
                if let Some(every) = group.checkpoint_every {
                    metadata["annotations"]["berth.dev/checkpoint-every"] = time(every).into();
                }
                let containers = json!([{"name": "main", "resources": {"limits": limits}}]);
                let spec = json!({"priority": group.priority, "terminationGracePeriodSeconds": group.grace, "containers": containers});
                objects.push(object(
                    "Pod",
                    format!("g{at}-{nth}"),
                    json!({"metadata": metadata, "spec": spec}),
                ));
            }
        }
        objects
    }

    fn scenario(&self, pods_end: bool) -> Scenario {
        let mut intake = Intake::default();
        let objects = self
            .manifests(pods_end)
            .into_iter()
            .map(|json| intake.admit(json.to_string().as_bytes()).unwrap().unwrap());
        Scenario::new(objects.collect()).unwrap()
    }

    /// Each pod's group, and its thousandths and cores, by its name.
    fn member(&self, name: &str) -> (usize, (u32, u32)) {
        let (group, nth) = (group_named_in(name), name.split_once('-').unwrap().1);
        (group, self.groups[group].members[nth.parse::<usize>().unwrap()])
    }

    /// In thousandths, by the pods that have a place.
    fn used_under(&self, world: &World, top: usize) -> u32 {
        let placed =
            world.pods.iter().filter(|pod| pod.claim.is_some()).map(|pod| self.member(&pod.name));
        placed
            .filter(|(group, _)| self.is_under(self.queue_of(&self.groups[*group]), top))
            .map(|(_, (milli, _))| milli)
            .sum()
    }

    /// Checks, at every instant, each limit and that no gang runs short of its minimum.
    fn run<'a>(&self, scenario: &'a Scenario, until: Option<u64>) -> World<'a> {
        let mut world = World::new(scenario, Options { hold_percent: 30.0, ..Options::default() });
        for _ in 0..INSTANTS_MAX {
            if !world.advance(until) {
                return world;
            }
            for queue in 0..self.queues.len() {
                assert!(
                    self.limit(queue)
                        .is_none_or(|limit| self.used_under(&world, queue) <= limit * 1000)
                );
            }
            let mut counts: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
            for pod in &world.pods {
                let (staying, succeeded) = counts.entry(self.member(&pod.name).0).or_default();
                *staying +=
                    usize::from(pod.claim.as_ref().is_some_and(|claim| claim.leaves.is_none()));
                *succeeded += usize::from(pod.outcome.is_some());
                assert!(!(pod.lane.shape.tenure.is_fixed && pod.preemptions > 0));
            }
            for (group, (staying, succeeded)) in counts {
                assert!(
                    staying == 0 || staying + succeeded >= self.groups[group].minimum(),
                    "g{group} is split"
                );
            }
        }
        let last = world.evicted.iter().rev().take(8).map(|own| {
            (
                own.at,
                &world.pods[own.claim.pod.number()].name,
                own.taker.map(|at| &world.pods[at].name),
                &own.eviction.message,
            )
        });
        panic!("the run does not end; the last evictions: {:#?}", last.collect::<Vec<_>>());
    }
}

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

    #[test]
    fn no_limit_is_passed_and_evictions_stop(case in mixed_case()) {
        let scenario = case.scenario(false);
        let mut world = case.run(&scenario, None);
        // Nothing was left undone for want of a wake-up.
        let before = (world.evicted.len(), world.pods.iter().filter(|pod| pod.is_waiting()).count());
        world.refresh_reasons();
        prop_assert_eq!(before, (world.evicted.len(), world.pods.iter().filter(|pod| pod.is_waiting()).count()));
    }

    #[test]
    fn every_group_that_can_fit_starts_in_the_end(case in mixed_case()) {
        let scenario = case.scenario(true);
        let world = case.run(&scenario, None);
        prop_assert!(world.holds.is_empty());
        for (at, group) in case.groups.iter().enumerate() {
            let has_run = |world: &World, group| world.pods.iter().any(|pod| group_named_in(&pod.name) == group && pod.outcome.is_some());
            if !has_run(&world, at) {
                let alone = Case { groups: vec![group.clone()], ..case.clone() };
                prop_assert!(!has_run(&alone.run(&alone.scenario(true), None), 0), "g{} could have run", at);
            }
        }
    }

    #[test]
    fn a_guarantee_that_fits_is_served(case in any_case(any_group(&[1000, 1000, 2000, 4000], 0, 0.15))) {
        let promised: u32 = case.queues.iter().map(|queue| queue.guarantee).sum();
        prop_assume!(promised <= case.nodes.iter().map(|(cards, _)| cards).sum());
        let scenario = case.scenario(false);
        let world = case.run(&scenario, None);
        for pod in world.pods.iter().filter(|pod| pod.is_waiting()) {
            let (group, (milli, _)) = case.member(&pod.name);
            let (group, queue) = (&case.groups[group], case.queue_of(&case.groups[group]));
            let is_leaf = (0..case.queues.len()).all(|other| case.parent(other) != Some(queue));
            // On several nodes, only one card is sure to fit whatever the others keep.
            let surely_fits = group.members.len() == 1 && (milli == 1000 || case.nodes.len() == 1);
            let is_within = case.used_under(&world, queue) + milli <= case.guarantee(queue) * 1000;
            // A queue may spend its guarantee on room that is held for an earlier group of its own.
            let is_behind_own = world.holds.values().any(|hold| hold.queue == pod.queue && !hold.members.iter().any(|(uid, _)| world.pods[uid.number()].name == pod.name));
            prop_assert!(is_behind_own || !(is_leaf && surely_fits && is_within), "{} waits: {:?}", pod.name, world.reasons.get(&pod.lane.id));
        }
    }

    #[test]
    fn no_victim_is_needless_and_none_is_missed(
        mut case in any_case(any_group(&[0, 1000, 1000, 2000, 4000], 4, 0.1)),
        taker in any_group(&[1000, 2000, 4000], 6, 0.0),
        by_guarantee: bool,
    ) {
        let queue = |guarantee| Queue { parent: None, guarantee, limit: None, lends: None, weight: 1, min_run: 0, reserve_after: 300 };
        case.queues = vec![queue(0), queue(if by_guarantee { 100 } else { 0 })];
        let picks = |wanted| case.groups.iter().chain([&taker]).map(|own| own.queue).find(|index| index.index(2) == wanted);
        let Some((losers, owners)) = picks(0).zip(picks(usize::from(by_guarantee))) else { return Ok(()) };
        case.groups.iter_mut().for_each(|group| *group = Group { queue: losers, at: 0, grace: 5, ..group.clone() });
        case.groups.push(Group { queue: owners, priority: 9, at: 50, elastic: 0, ..taker.clone() });
        case.unit = "s";
        let scenario = case.scenario(false);
        let world = case.run(&scenario, Some(50_000));
        let taker_number = case.groups.len() - 1;
        if world.pods.iter().any(|pod| group_named_in(&pod.name) == taker_number && pod.claim.is_some()) {
            prop_assert!(world.evicted.is_empty());
            return Ok(());
        }

        let fits_without = |is_gone: &dyn Fn(usize) -> bool| {
            let mut free = case.nodes.clone();
            for (_, pod) in world.pods.iter().enumerate().filter(|(number, _)| !is_gone(*number)) {
                if let Some(claim) = &pod.claim {
                    let ((cards, cores), (_, asked)) = (&mut free[claim.placement.node.0 as usize], case.member(&pod.name));
                    (*cards, *cores) = (*cards - asked.0 / 1000, *cores - asked.1);
                }
            }
            can_pack(&mut free, &taker.members)
        };
        let is_victim = |number: usize| world.pods[number].preemptions > 0;
        prop_assert_eq!(fits_without(&is_victim), fits_without(&|number| !world.pods[number].lane.shape.tenure.is_fixed));
        prop_assert_eq!(fits_without(&is_victim), !world.evicted.is_empty());
        for victim in (0..world.pods.len()).filter(|number| is_victim(*number)) {
            let group_of = |number: usize| group_named_in(&world.pods[number].name);
            let mut members = (0..world.pods.len()).filter(|at| group_of(*at) == group_of(victim) && world.pods[*at].claim.is_some());
            let goes_whole = case.groups[group_of(victim)].minimum() > 1 && members.all(is_victim);
            let is_spared = |number: usize| number == victim || (goes_whole && group_of(number) == group_of(victim));
            prop_assert!(!fits_without(&|number| is_victim(number) && !is_spared(number)), "{} is needless", world.pods[victim].name);
        }
    }
}

fn group_named_in(pod: &str) -> usize {
    pod[1..].split('-').next().unwrap().parse().unwrap()
}
