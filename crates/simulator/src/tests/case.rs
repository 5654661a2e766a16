//! A random cluster, queue tree and workload, and what must hold at every instant of its run.

use std::collections::BTreeMap;
use std::fmt;

use berth_manifest::Intake;
use berth_model::time::Timestamp;
use proptest::collection::vec;
use proptest::option::weighted;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::{Options, Scenario, World};

/// Far more than any of these runs needs, unless it never ends.
const INSTANTS_MAX: usize = 2000;

#[derive(Clone, Debug)]
pub struct Queue {
    pub parent: Option<Index>,
    pub guarantee: u32,
    /// How far the queue's limit is above its guarantee.
    pub limit: Option<u32>,
    pub lends: Option<u32>,
    pub weight: u32,
    pub min_run: u32,
    pub reserve_after: u32,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub queue: Index,
    /// Each member's thousandths of a GPU, and its cores.
    pub members: Vec<(u32, u32)>,
    pub elastic: usize,
    pub priority: i32,
    pub at: u32,
    pub lasts: u32,
    pub grace: u32,
    pub non_preemptible: bool,
    pub checkpoint_every: Option<u32>,
    /// The one node that the group's selector accepts.
    pub node: Option<Index>,
}

impl Group {
    pub fn minimum(&self) -> usize {
        self.members.len().saturating_sub(self.elastic).max(1)
    }
}

#[derive(Clone)]
pub struct Case {
    /// Cards and cores.
    pub nodes: Vec<(u32, u32)>,
    pub queues: Vec<Queue>,
    pub groups: Vec<Group>,
    /// The unit of every time in the case. With longer units, work grows too old to be evicted at
    /// once.
    pub unit: &'static str,
    /// If false, the pods run for ever.
    pub pods_end: bool,
}

/// Prints the manifests, so that `berth simulate` can replay a case that fails.
impl fmt::Debug for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        for manifest in self.manifests() {
            write!(formatter, "\n{manifest}")?;
        }
        Ok(())
    }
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

pub fn any_group(sizes: &[u32], cores: u32, fixed: f64) -> impl Strategy<Value = Group> + use<> {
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
                non_preemptible,
            )| Group {
                queue,
                members,
                elastic,
                priority,
                at,
                lasts,
                grace,
                non_preemptible,
                checkpoint_every,
                node: None,
            },
        )
}

pub fn any_case(group: impl Strategy<Value = Group>) -> impl Strategy<Value = Case> {
    let node = (select(vec![2, 4, 4, 8]), select(vec![8, 32]));
    (vec(node, 1..5), vec(any_queue(), 1..6), vec(group, 1..25), select(vec!["s", "m", "h", "d"]))
        .prop_map(|(nodes, queues, groups, unit)| Case {
            nodes,
            queues,
            groups,
            unit,
            pods_end: false,
        })
}

pub fn mixed_case() -> impl Strategy<Value = Case> {
    let group = any_group(&[0, 250, 600, 1000, 1000, 1000, 2000, 4000], 4, 0.1);
    let node = weighted(0.25, any::<Index>());
    any_case((group, node).prop_map(|(group, node)| Group { node, ..group }))
}

impl Case {
    pub fn parent(&self, queue: usize) -> Option<usize> {
        self.queues[queue].parent.filter(|_| queue > 0).map(|parent| parent.index(queue))
    }

    fn is_under(&self, queue: usize, top: usize) -> bool {
        std::iter::successors(Some(queue), |at| self.parent(*at)).any(|at| at == top)
    }

    /// The sum of the guarantees of a queue and its descendants.
    pub fn guarantee(&self, top: usize) -> u32 {
        (0..self.queues.len())
            .filter(|at| self.is_under(*at, top))
            .map(|at| self.queues[at].guarantee)
            .sum()
    }

    fn limit(&self, queue: usize) -> Option<u32> {
        self.queues[queue].limit.map(|above| self.guarantee(queue) + above)
    }

    pub fn queue_of(&self, group: &Group) -> usize {
        group.queue.index(self.queues.len())
    }

    fn manifests(&self) -> Vec<Value> {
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
                json!({
                    "metadata": {"labels": {"number": at.to_string()}},
                    "status": {"allocatable": {"nvidia.com/gpu": cards, "cpu": cores}},
                }),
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
            if group.members.len() > 1 {
                objects.push(object("QueueBinding", format!("g{at}"), json!({"spec": spec})));
            }
            for (nth, (milli, cores)) in group.members.iter().enumerate() {
                let mut limits = json!({"cpu": cores, "nvidia.com/gpu": milli.div_ceil(1000)});
                if milli % 1000 > 0 {
                    limits["berth.dev/gpu-milli"] = (*milli).into();
                }
                let mut metadata = json!({
                    "labels": {"berth.dev/queue": spec["queue"], "berth.dev/preemptible": (!group.non_preemptible).to_string()},
                    "annotations": {"berth.dev/submit-at": time(group.at)},
                });
                if group.members.len() > 1 {
                    metadata["labels"]["berth.dev/queue-binding"] = format!("g{at}").into();
                }
                if self.pods_end {
                    metadata["annotations"]["berth.dev/duration"] = time(group.lasts).into();
                }
                if let Some(every) = group.checkpoint_every {
                    metadata["annotations"]["berth.dev/checkpoint-every"] = time(every).into();
                }
                let containers = json!([{"name": "main", "resources": {"limits": limits}}]);
                let mut spec = json!({"priority": group.priority, "terminationGracePeriodSeconds": group.grace, "containers": containers});
                if let Some(node) = group.node {
                    spec["nodeSelector"] =
                        json!({"number": node.index(self.nodes.len()).to_string()});
                }
                objects.push(object(
                    "Pod",
                    format!("g{at}-{nth}"),
                    json!({"metadata": metadata, "spec": spec}),
                ));
            }
        }
        objects
    }

    pub fn scenario(&self) -> Scenario {
        let mut intake = Intake::default();
        let objects = self
            .manifests()
            .into_iter()
            .map(|json| intake.admit(json.to_string().as_bytes()).unwrap().unwrap());
        Scenario::new(objects.collect()).unwrap()
    }

    /// A pod's group, and its thousandths of a GPU and cores, by the pod's name.
    pub fn member(&self, name: &str) -> (usize, (u32, u32)) {
        let group = group_named_in(name);
        let nth = name.split_once('-').unwrap().1;
        (group, self.groups[group].members[nth.parse::<usize>().unwrap()])
    }

    /// The thousandths of a GPU that placed pods use in a queue and its descendants.
    pub fn used_under(&self, world: &World, top: usize) -> u32 {
        let placed = world
            .pods
            .iter()
            .filter(|pod| pod.allocation.is_some())
            .map(|pod| self.member(&pod.name));
        placed
            .filter(|(group, _)| self.is_under(self.queue_of(&self.groups[*group]), top))
            .map(|(_, (milli, _))| milli)
            .sum()
    }

    /// Checks, at every instant, each limit and that no gang runs short of its minimum.
    pub fn run<'a>(&self, scenario: &'a Scenario, until: Option<Timestamp>) -> World<'a> {
        let mut world =
            World::new(scenario, Options { reservation_percent: 30.0, ..Options::default() });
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
                *staying += usize::from(
                    pod.allocation
                        .as_ref()
                        .is_some_and(|allocation| allocation.grace_ends_at.is_none()),
                );
                *succeeded += usize::from(pod.outcome.is_some());
                assert!(!(pod.lane.shape.preemption.non_preemptible && pod.evictions > 0));
            }
            for (group, (staying, succeeded)) in counts {
                assert!(
                    staying == 0 || staying + succeeded >= self.groups[group].minimum(),
                    "g{group} is split"
                );
            }
        }
        let last = world.evicted.iter().rev().take(8).map(|evicted| {
            (
                evicted.at,
                &world.pods[evicted.allocation.pod.number()].name,
                evicted.preemptor.map(|at| &world.pods[at].name),
                &evicted.eviction.message,
            )
        });
        panic!("the run does not end; the last evictions: {:#?}", last.collect::<Vec<_>>());
    }
}

pub fn group_named_in(pod: &str) -> usize {
    pod[1..].split('-').next().unwrap().parse().unwrap()
}
