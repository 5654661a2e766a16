//! The planner against brute force, and the index against a full scan.

use std::sync::Arc;

use berth_model::amounts::Amounts;
use berth_model::card_fit::any_fit;
use berth_model::cards::{CardRequest, ContainerRole, Share};
use berth_model::changes::{Churn, NodeState};
use berth_model::constraints::Constraints;
use berth_model::names;
use berth_model::node::{NodeDraft, NodeId, NodeSpec};
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::{ClusterUsage, NodeUsage, QueueUsage};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Planner, Policy, Request};

const CARD_MIB: u32 = 1000;

#[derive(Clone, Debug)]
struct TestNode {
    cpu: i128,
    cards: u32,
    zone: u8,
}

/// Each container requests (cards, thousandths of compute, MiB); zeros for both mean whole cards.
#[derive(Clone, Debug)]
struct TestPod {
    cpu: i128,
    containers: Vec<(u32, u32, u32)>,
    zone: Option<u8>,
}

fn node_state(number: usize, node: &TestNode) -> NodeState {
    let labels =
        [("zone".into(), node.zone.to_string()), ("host".into(), number.to_string())].into();
    let spec = NodeSpec { name: format!("n{number}"), labels, ..NodeSpec::default() };
    let capacity = [(names::CPU, node.cpu * 1000)].into_iter().collect();
    let draft = NodeDraft {
        spec,
        capacity,
        card_count: node.cards,
        card_mib: CARD_MIB,
        devices: Default::default(),
    };
    let mut usage = NodeUsage::default();
    usage.set_inventory(&draft.inventory());
    NodeState { id: NodeId(number as i64), spec: Arc::new(draft.spec), usage }
}

fn shape(pod: &TestPod) -> Shape {
    let resources: Amounts = [(names::CPU, pod.cpu * 1000), (names::PODS, 1)].into_iter().collect();
    let card_request = |(number, &(count, milli, mib)): (usize, &(u32, u32, u32))| {
        let share =
            Share { milli: (milli > 0).then_some(milli), memory_mib: (mib > 0).then_some(mib) };
        CardRequest { container: format!("c{number}"), role: ContainerRole::Main, count, share }
    };
    let selector = pod.zone.iter().map(|zone| ("zone".into(), zone.to_string())).collect();
    Shape {
        resources: Arc::new(resources),
        cards: pod.containers.iter().enumerate().map(card_request).collect(),
        constraints: Arc::new(Constraints { selector, ..Constraints::default() }),
        ..Shape::default()
    }
}

fn planner_for(policy: Policy, nodes: &[TestNode]) -> Planner {
    let mut planner = Planner::new(policy, 1);
    for (number, node) in nodes.iter().enumerate() {
        planner.set_node(node_state(number, node));
    }
    planner
}

/// Free CPU, and free (compute, memory) of each card.
type Bin = (i128, Vec<(u32, u32)>);

/// Tries every subset of pods, every node and every set of cards, with none of the planner's code.
fn brute_force(
    nodes: &[TestNode],
    bins: &[Bin],
    pods: &[TestPod],
    min_members: usize,
    milli_left: i64,
) -> bool {
    let [pod, rest @ ..] = pods else { return min_members == 0 };
    if min_members == 0 {
        return true;
    }
    let quota: u32 = pod
        .containers
        .iter()
        .map(|&(n, milli, mib)| n * if milli + mib == 0 { 1000 } else { milli.max(mib) })
        .sum();
    let on_some_node = (0..nodes.len()).any(|position| {
        let allowed =
            pod.zone.is_none_or(|zone| zone == nodes[position].zone) && bins[position].0 >= pod.cpu;
        allowed
            && i64::from(quota) <= milli_left
            && card_outcomes(&bins[position].1, &pod.containers).into_iter().any(|cards| {
                let mut bins = bins.to_vec();
                bins[position] = (bins[position].0 - pod.cpu, cards);
                brute_force(nodes, &bins, rest, min_members - 1, milli_left - i64::from(quota))
            })
    });
    on_some_node
        || (rest.len() >= min_members && brute_force(nodes, bins, rest, min_members, milli_left))
}

fn card_outcomes(cards: &[(u32, u32)], containers: &[(u32, u32, u32)]) -> Vec<Vec<(u32, u32)>> {
    let Some((&(count, milli, mib), rest)) = containers.split_first() else {
        return vec![cards.to_vec()];
    };
    let (milli, mib) = match (milli, mib) {
        (0, 0) => (1000, CARD_MIB),
        (milli, 0) => (milli, milli * CARD_MIB / 1000),
        both => both,
    };
    let subsets = (0..1_u32 << cards.len()).filter(|subset| subset.count_ones() == count);
    let after = subsets.filter_map(|subset| {
        let take = |(slot, card): (usize, &(u32, u32))| match subset >> slot & 1 {
            1 => Some((card.0.checked_sub(milli)?, card.1.checked_sub(mib)?)),
            _ => Some(*card),
        };
        cards.iter().enumerate().map(take).collect::<Option<Vec<_>>>()
    });
    after.flat_map(|cards| card_outcomes(&cards, rest)).collect()
}

fn bins_of(planner: &Planner) -> Vec<Bin> {
    let bin = |node: &NodeState| {
        let cards =
            node.usage.cards.iter().map(|card| {
                (1000 - card.used.milli as u32, CARD_MIB - card.used.memory_mib as u32)
            });
        (node.usage.free(names::CPU).unwrap() / 1000, cards.collect())
    };
    planner.nodes().iter().map(bin).collect()
}

fn any_node() -> impl Strategy<Value = TestNode> {
    (2..9_i128, 0..4_u32, 0..2_u8).prop_map(|(cpu, cards, zone)| TestNode { cpu, cards, zone })
}

fn any_pod() -> impl Strategy<Value = TestPod> {
    let size = || prop::sample::select(vec![0, 0, 200, 300, 500, 700]);
    let container = (prop::sample::select(vec![1, 1, 1, 2]), size(), size());
    (1..5_i128, vec(container, 0..3), prop::option::weighted(0.3, 0..2_u8))
        .prop_map(|(cpu, containers, zone)| TestPod { cpu, containers, zone })
}

fn any_policy() -> impl Strategy<Value = Policy> {
    prop::sample::select(Policy::ALL.to_vec())
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config(3000))]

    #[test]
    fn a_group_is_placed_exactly_when_brute_force_can_place_it(
        policy in any_policy(),
        nodes in vec(any_node(), 1..5),
        running in vec(any_pod(), 0..3),
        gang in vec(any_pod(), 1..6),
        spare in 0..2_usize,
        limit_milli in prop::option::weighted(0.3, 500..4000_i64),
    ) {
        let mut planner = planner_for(policy, &nodes);
        for pod in running.iter().map(shape) {
            planner.record_arrivals(&pod, 1);
            if let Some(choice) = planner.choose(&pod) { planner.allocate(&choice.placement); }
        }
        let min_members = (gang.len() - spare).max(1);
        let before = bins_of(&planner);
        let limit = limit_milli.iter().map(|milli| (names::GPU, i128::from(*milli) * 1000)).collect();
        let quota = QueueUsage { limit, ..QueueUsage::default() };
        let mut usage = ClusterUsage {
            nodes: planner.nodes().iter().map(|node| (node.id, node.usage.clone())).collect(),
            queues: [("q".to_owned(), quota.clone())].into_iter().collect(),
            ..ClusterUsage::default()
        };

        let shapes: Vec<Shape> = gang.iter().map(shape).collect();
        let members: Vec<&Shape> = shapes.iter().collect();
        let request = Request::new(&quota, &members, min_members);
        let outcome = planner.place(request);

        prop_assert_eq!(outcome.is_some(), brute_force(&nodes, &before, &gang, min_members, limit_milli.unwrap_or(i64::MAX)));
        match outcome {
            Some(placed) => {
                prop_assert_eq!(placed.len(), min_members);
                for (member, placement) in &placed {
                    let zone = nodes[placement.node.0 as usize].zone;
                    prop_assert!(gang[*member].zone.is_none_or(|wanted| wanted == zone));
                prop_assert!(usage.admits("q", placement));
                usage.record("q", placement);
                }
            }
            None => {
                prop_assert!(planner.explain(request).message.contains(|c: char| c.is_ascii_digit()));
                prop_assert_eq!(bins_of(&planner), before);
            }
        }
    }
}

proptest! {
    #![proptest_config(config(40))]

    #[test]
    fn the_index_finds_the_least_cost_of_a_full_scan(
        policy in any_policy(),
        nodes in vec(any_node(), 1..120),
        kinds in vec(any_pod(), 1..30),
        steps in vec((any::<prop::sample::Index>(), 0..10_u8), 400),
    ) {
        let mut planner = planner_for(policy, &nodes);
        let mut running: Vec<(Placement, bool)> = Vec::new();
        for (pick, action) in steps {
            if action < 3 && !running.is_empty() {
                let (placement, is_movable) = running.swap_remove(pick.index(running.len()));
                planner.release(&placement);
                planner.count_movable(&placement, -i64::from(is_movable));
                planner.record_churn(Churn { started: 0, ended: 1 });
                continue;
            }
            let mut pod = shape(pick.get(&kinds));
            pod.preemption.is_movable = action % 2 == 0;
            if action == 9 {
                let selector = [("host".into(), pick.index(nodes.len()).to_string())].into();
                pod.constraints = Arc::new(Constraints { selector, ..Constraints::default() });
            }
            planner.record_arrivals(&pod, 1);
            let scanned = planner.choose_by_scan(&pod);
            let chosen = planner.choose(&pod);
            prop_assert_eq!(scanned.map(|choice| choice.cost), chosen.as_ref().map(|choice| choice.cost));
            let fits_somewhere = planner.nodes().iter().any(|node| {
                pod.might_fit(node) && any_fit(&pod.cards, &node.usage.free_cards()).is_some()
            });
            prop_assert_eq!(chosen.is_some(), fits_somewhere);
            if let Some(choice) = chosen {
                planner.allocate(&choice.placement);
                planner.record_churn(Churn { started: 1, ended: 0 });
                planner.count_movable(&choice.placement, i64::from(pod.preemption.is_movable));
                running.push((choice.placement, pod.preemption.is_movable));
            }
        }
    }
}

#[test]
fn a_pod_of_a_rare_size_still_takes_the_last_capacity_that_fits_it() {
    let nodes = vec![TestNode { cpu: 100_000, cards: 1, zone: 0 }; 1];
    let mut planner = planner_for(Policy::Room, &nodes);
    let pod = |cpu, milli| shape(&TestPod { cpu, containers: vec![(1, milli, 0)], zone: None });
    for cpu in 1..3000 {
        planner.record_arrivals(&pod(cpu * 7, 1 + cpu as u32 % 999), 1);
    }
    let first = planner.choose(&pod(30_001, 333)).unwrap();
    planner.allocate(&first.placement);

    assert!(planner.choose(&pod(69_999, 667)).is_some());
    assert!(planner.choose(&pod(69_999, 668)).is_none());
}
