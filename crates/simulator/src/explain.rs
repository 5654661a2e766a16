//! Why one pod waits, behind whom, what would let it start, and when that may be.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_fairness::{Rank, Tree};
use berth_model::{
    Amounts, BindingKey, Capacity, Cause, Claim, Group, HashMap, MICROS_PER_GPU, Member, PodUid,
    Reason, Snapshot, counted, format_amount, names,
};
use serde::{Deserialize, Serialize};

use crate::world::Pod;
use crate::{Outlook, Scenario, World};

const HOLDERS_SHOWN: usize = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub queue: String,
    /// Absent if nothing blocks it.
    pub reason: Option<String>,
    pub message: String,
    pub waited_seconds: f64,
    /// Among the pods that wait in its queue, from 1.
    pub position: usize,
    pub waiting_in_queue: usize,
    /// The queues with waiting pods that go before its own.
    pub queues_ahead: Vec<String>,
    /// The first few of the pods that have what it needs.
    pub holders: Vec<Holder>,
    pub holder_count: usize,
    pub remedies: Vec<String>,
    /// If nothing else arrives and every duration is kept.
    pub starts_in_seconds: Option<f64>,
    pub starts_on: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    /// Absent if the caller may not see it.
    pub pod: Option<String>,
    pub queue: String,
    pub node: String,
    pub gpus: f64,
    pub priority: i32,
    pub ends_in_seconds: Option<f64>,
}

/// `None` unless the snapshot has such a pod, and it waits.
pub fn explain(
    snapshot: Snapshot,
    (namespace, name): (&str, &str),
    outlook: Outlook,
) -> Option<Explanation> {
    let is_it = |pod: &berth_model::SnapshotPod| {
        pod.name == name
            && snapshot.lanes[pod.lane].namespace == namespace
            && pod.claim.is_none()
            && !pod.has_succeeded
    };
    let number = snapshot.pods.iter().position(is_it)?;
    let scenario = Scenario::on(snapshot, Vec::new()).ok()?;
    let mut world = World::new(&scenario, outlook.options);
    let pod = &world.pods[number];
    let mut explanation = Explanation {
        pod: format!("{namespace}/{name}"),
        queue: pod.queue.to_string(),
        message: "nothing blocks it, and it is about to be placed".to_owned(),
        waited_seconds: world.now.saturating_sub(pod.since) as f64 / 1000.0,
        ..Explanation::default()
    };
    world.find_place_in_line(number, &mut explanation);
    world.settle_now();
    let reason = world.pods[number].is_waiting().then(|| world.reason_finder()(number)).flatten();
    if let Some(reason) = reason {
        let (holders, remedies) = world.obstacles(number, &reason);
        explanation.holder_count = holders.len();
        explanation.holders =
            holders.iter().take(HOLDERS_SHOWN).map(|claim| world.holder(claim, outlook)).collect();
        (explanation.reason, explanation.message) =
            (Some(reason.cause.to_string()), reason.message);
        explanation.remedies = remedies;
    }
    let start = world.foresee(number..number + 1, outlook).pods.pop()?;
    Some(Explanation { starts_in_seconds: start.in_seconds, starts_on: start.node, ..explanation })
}

/// For a cause that the nodes' use has no part in.
fn remedy_for(cause: Cause, pod: &Pod) -> Option<String> {
    let (queue, gang) =
        (&pod.queue, pod.lane.gang().map(|key| key.to_string()).unwrap_or_default());
    Some(match cause {
        Cause::SchedulingGated => "submit it again without spec.schedulingGates".to_owned(),
        Cause::UnsupportedConstraint => "submit it again without that constraint".to_owned(),
        Cause::QueueNotFound => format!("create queue \"{queue}\", or label the pod with another"),
        Cause::QueueNotAllowed => {
            format!("add \"{}\" to the namespaces of queue \"{queue}\"", pod.lane.namespace)
        }
        Cause::QueueClosed => format!("open queue \"{queue}\", or label the pod with another"),
        Cause::QueuePaused => "resume the queue, with `berth queue resume`".to_owned(),
        Cause::BindingNotFound => format!("create QueueBinding {gang}"),
        Cause::GangIncomplete => format!("submit the rest of gang {gang}, or lower its minMember"),
        Cause::NoNodes => "add a node".to_owned(),
        Cause::NodeMismatch => {
            "change its node selector or affinity, or add a node that matches".to_owned()
        }
        Cause::UntoleratedTaint => "give it a toleration, or remove the taint".to_owned(),
        _ => return None,
    })
}

impl World<'_> {
    fn tree(&self) -> Tree {
        let start = &self.scenario.start;
        let queues: Vec<_> =
            start.catalog.queues.keys().filter_map(|name| self.queue_state(name)).collect();
        let nodes = start.nodes.iter().filter(|node| node.spec.is_some());
        let mut tree = Tree::new(&queues, Capacity::of(nodes.map(|node| &node.book)).amounts);
        for claim in self.claims() {
            let (seat, charge) = (tree.seat_of_claim(&claim.queue), claim.placement.charge());
            tree.charge(seat, &charge, claim.terms.tenure.is_fixed, 1);
        }
        tree
    }

    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.pods.iter().filter_map(|pod| pod.claim.as_deref())
    }

    /// Of each pod that waits, by its number. A gang's members have its priority.
    fn ranks(&self, tree: &Tree) -> BTreeMap<usize, Rank> {
        let mut of_gangs: HashMap<std::sync::Arc<BindingKey>, i32> = HashMap::default();
        for pod in self.pods.iter().filter(|pod| pod.outcome.is_none()) {
            let Some(key) = pod.lane.gang() else { continue };
            let own = self
                .scenario
                .bindings
                .get(&key)
                .and_then(|binding| binding.priority)
                .unwrap_or(pod.priority);
            of_gangs.entry(key).and_modify(|highest| *highest = own.max(*highest)).or_insert(own);
        }
        let waiting = self.pods.iter().enumerate().filter(|(_, pod)| pod.is_waiting());
        let rank = |(number, pod): (usize, &Pod)| {
            let cap = tree.max_priority(tree.seat_of_claim(&pod.queue)).unwrap_or(i32::MAX);
            let priority = pod.lane.gang().map_or(pod.priority, |key| of_gangs[&key]);
            (number, Rank::new(priority.min(cap), number as i64))
        };
        waiting.map(rank).collect()
    }

    fn find_place_in_line(&self, number: usize, explanation: &mut Explanation) {
        let mut tree = self.tree();
        let (ranks, queue) = (self.ranks(&tree), &self.pods[number].queue);
        let mut heads: BTreeMap<&str, (Rank, usize)> = BTreeMap::new();
        for (&other, &rank) in &ranks {
            let its_queue = &self.pods[other].queue;
            heads
                .entry(its_queue)
                .and_modify(|head| *head = (rank, other).min(*head))
                .or_insert((rank, other));
            explanation.waiting_in_queue += usize::from(its_queue == queue);
            explanation.position += usize::from(its_queue == queue && rank <= ranks[&number]);
        }
        let lines = heads.into_iter().filter_map(|(name, (rank, head))| {
            Some((tree.seat(name)?, std::iter::once((rank, self.charge_of(&[head]), name))))
        });
        let lines = lines.collect();
        if tree.seat(queue).is_some() {
            tree.interleave(lines, |name| {
                explanation.queues_ahead.extend((name != &**queue).then(|| name.to_owned()));
                name != &**queue
            });
        }
    }

    fn charge_of(&self, pods: &[usize]) -> Amounts {
        let cards = self.scenario.start.nodes.iter().filter_map(|node| node.book.cards.first());
        let (card_mib, mut total) =
            (cards.map(|card| card.memory_mib).max().unwrap_or(0), Amounts::default());
        pods.iter()
            .for_each(|pod| total.add_all(&self.pods[*pod].lane.shape.charge_on("", card_mib), 1));
        total
    }

    /// The pod, or the oldest members of its gang that must start with it.
    fn group_of(&self, number: usize, priority: i32) -> Group {
        let pod = &self.pods[number];
        let (gang, mut members) = (pod.lane.gang(), vec![number]);
        if let Some(binding) = gang.as_ref().and_then(|key| self.scenario.bindings.get(key)) {
            let is_member = |other: &Pod| {
                other.lane.binding == pod.lane.binding && other.lane.namespace == pod.lane.namespace
            };
            let (waiting, started): (Vec<usize>, Vec<usize>) = (0..self.pods.len())
                .filter(|at| is_member(&self.pods[*at]))
                .partition(|at| self.pods[*at].is_waiting());
            let need = (binding.spec.min_member as usize).saturating_sub(started.len());
            if need > 1 {
                members = waiting.into_iter().take(need).collect();
            }
        }
        let member = |number: usize| {
            let Pod { lane, duration, .. } = &self.pods[number];
            Member {
                uid: PodUid::numbered(number),
                lane: lane.id,
                shape: lane.shape.clone(),
                duration: *duration,
                first_try: false,
            }
        };
        let members: Vec<Member> = members.into_iter().map(member).collect();
        Group {
            queue: pod.queue.clone(),
            need: members.len(),
            members,
            priority,
            gang,
            ..Group::default()
        }
    }

    /// The claims that have what it needs, soonest to end first, and what would let it start.
    fn obstacles(&mut self, number: usize, reason: &Reason) -> (Vec<Claim>, Vec<String>) {
        if let Some(remedy) = remedy_for(reason.cause, &self.pods[number]) {
            return (Vec::new(), vec![remedy]);
        }
        let tree = self.tree();
        let group = self.group_of(number, self.ranks(&tree)[&number].priority());
        let ask = self
            .charge_of(&group.members.iter().map(|member| member.uid.number()).collect::<Vec<_>>());
        let (mut holders, remedies) = match reason.cause {
            Cause::QueueLimit | Cause::GuaranteedToOthers => {
                self.quota_obstacles(&tree, &group, &ask)
            }
            Cause::Preempting => {
                let hold = self
                    .holds
                    .values()
                    .find(|hold| hold.members.iter().any(|(uid, _)| uid.number() == number));
                let is_there = |claim: &&Claim| {
                    hold.is_some_and(|hold| {
                        hold.placements().any(|at| at.node == claim.placement.node)
                    })
                };
                let leaving = self.claims().filter(|claim| claim.leaves.is_some()).filter(is_there);
                (
                    leaving.cloned().collect(),
                    vec!["the end of its victims' grace periods".to_owned()],
                )
            }
            _ => self.room_obstacles(&tree, &group, &ask),
        };
        holders.sort_by_key(|claim| {
            (claim.frees().unwrap_or(u64::MAX), Reverse(claim.placement.gpu_micros))
        });
        (holders, remedies)
    }

    fn quota_obstacles(
        &self,
        tree: &Tree,
        group: &Group,
        ask: &Amounts,
    ) -> (Vec<Claim>, Vec<String>) {
        let is_fixed = group.members.iter().any(|member| member.shape.tenure.is_fixed);
        let asked =
            |resource: &str| ask.get(if names::is_model(resource) { names::GPU } else { resource });
        let mut ceilings = tree.ceilings(tree.seat_of_claim(&group.queue), is_fixed, false);
        ceilings.retain(|ceiling| asked(&ceiling.resource) > ceiling.left);
        ceilings.sort_by_key(|ceiling| names::is_model(&ceiling.resource));
        let Some(ceiling) = ceilings.first() else { return Default::default() };
        let (resource, asked) = (&*ceiling.resource, asked(&ceiling.resource));
        let is_promised = is_fixed && tree.limit_of(ceiling).is_none();
        let holders = self.claims().filter(|claim| {
            let counts = if is_promised {
                claim.terms.tenure.is_fixed
            } else {
                tree.relieves(ceiling, tree.seat_of_claim(&claim.queue))
            };
            counts && claim.placement.amount(resource) > 0
        });
        let holders: Vec<Claim> = holders.cloned().collect();
        let (short, held) = (
            asked - ceiling.left,
            holders.iter().map(|own| own.placement.amount(resource)).sum::<i128>(),
        );
        let amount = |amount| format!("{} {resource}", format_amount(resource, amount));
        let mut remedies = Vec::from_iter(
            (held >= short).then(|| format!("the end of pods that hold {} of it", amount(short))),
        );
        remedies.push(match tree.limit_of(ceiling) {
            Some((queue, used)) => {
                format!("a limit of {} on queue \"{queue}\"", amount(used + asked))
            }
            None => format!(
                "a guarantee for queue \"{}\" that is {} larger",
                group.queue,
                amount(short)
            ),
        });
        remedies.extend(
            is_promised
                .then(|| format!("submitting it without the label {}", names::PREEMPTIBLE_LABEL)),
        );
        (holders, remedies)
    }

    fn room_obstacles(
        &mut self,
        tree: &Tree,
        group: &Group,
        ask: &Amounts,
    ) -> (Vec<Claim>, Vec<String>) {
        let Some(pods) = self.allocator.in_the_way(group) else {
            let remedy = "asking for less, or adding or uncordoning nodes: it would not fit even if the open ones were empty";
            return (Vec::new(), vec![remedy.to_owned()]);
        };
        let holders: Vec<Claim> = pods
            .iter()
            .filter_map(|uid| self.pods[uid.number()].claim.as_deref().cloned())
            .collect();
        if holders.is_empty() {
            let remedy = format!(
                "the start of the group that the room is held for, or a {} that ends before then",
                names::DURATION
            );
            return (holders, vec![remedy]);
        }
        let mut remedies =
            vec![format!("the end of the {} in its way", counted(holders.len(), "pod"))];
        let (seat, may_preempt) = (
            tree.seat_of_claim(&group.queue),
            !group.members.iter().any(|own| own.shape.tenure.never_preempts),
        );
        if may_preempt && holders.iter().all(|claim| !claim.terms.tenure.is_fixed) {
            let highest = holders.iter().map(|claim| claim.terms.priority).max().unwrap_or(0);
            let borrows = |claim: &Claim| {
                claim.queue != group.queue && tree.borrows(tree.seat_of_claim(&claim.queue))
            };
            if holders.iter().all(|claim| claim.queue == group.queue) && highest >= group.priority {
                remedies.push(format!("a priority above {highest}, which could evict them"));
            } else if let Some(gpus) = ask.named(names::GPU).filter(|_| holders.iter().all(borrows))
            {
                let enough = format_amount(names::GPU, tree.used(seat).get(names::GPU) + gpus);
                remedies.push(format!("a guarantee of {enough} {} for queue \"{}\", which could reclaim what they borrow", names::GPU, group.queue));
            }
        }
        remedies.push("more nodes that it fits".to_owned());
        (holders, remedies)
    }

    fn holder(&self, claim: &Claim, outlook: Outlook) -> Holder {
        Holder {
            pod: self.name_of(claim.pod.number(), outlook),
            queue: claim.queue.to_string(),
            node: self.node_names[claim.placement.node.0 as usize].to_owned(),
            gpus: claim.placement.gpu_micros as f64 / MICROS_PER_GPU as f64,
            priority: claim.terms.priority,
            ends_in_seconds: claim.frees().map(|at| at.saturating_sub(self.now) as f64 / 1000.0),
        }
    }
}
