//! Who has what a waiting pod needs, and what would let it start.

use std::cmp::Reverse;

use berth_fairness::Tree;
use berth_model::allocation::Allocation;
use berth_model::amounts::{Amounts, format_amount};
use berth_model::batch::{Group, Member};
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::names;

use crate::World;
use crate::world::Pod;

/// For a cause that the nodes' use has no part in.
fn remedy_for(cause: Cause, pod: &Pod) -> Option<String> {
    let (queue, gang) =
        (&pod.queue, pod.lane.gang().map(|key| key.to_string()).unwrap_or_default());
    Some(match cause {
        Cause::SchedulingGated => "submit it again without spec.schedulingGates".to_owned(),
        Cause::UnsupportedConstraint => "submit it again without that constraint".to_owned(),
        Cause::VolumeUnavailable => {
            "create its claim, or the volume that the claim waits for".to_owned()
        }
        Cause::NotAdmitted => "mend what the message names, and create the pod again".to_owned(),
        Cause::NeighbourConflict => {
            "add a node, change the pods around it, or loosen its ports, affinity or spread"
                .to_owned()
        }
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
                evictions: 0,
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
    pub(crate) fn obstacles(
        &mut self,
        number: usize,
        reason: &Reason,
    ) -> (Vec<Allocation>, Vec<String>) {
        if let Some(remedy) = remedy_for(reason.cause, &self.pods[number]) {
            return (Vec::new(), vec![remedy]);
        }
        let tree = self.tree();
        let group = self.group_of(number, self.ranks(&tree)[&number].priority());
        let ask = self
            .charge_of(&group.members.iter().map(|member| member.uid.number()).collect::<Vec<_>>());
        let (mut holders, mut remedies) = match reason.cause {
            Cause::QueueLimit | Cause::GuaranteedToOthers => {
                self.quota_obstacles(&tree, &group, &ask)
            }
            Cause::Preempting => {
                let hold = self
                    .holds
                    .values()
                    .find(|hold| hold.members.iter().any(|(uid, _)| uid.number() == number));
                let is_there = |claim: &&Allocation| {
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
        if reason.cause == Cause::EvictionTooCostly {
            remedies.push(format!(
                "the annotation {} on the pods in its way, which makes them cheap to evict",
                names::CHECKPOINT_EVERY
            ));
        }
        remedies.extend(self.mending_cards(&group));
        holders.sort_by_key(|claim| {
            (claim.frees().unwrap_or(u64::MAX), Reverse(claim.placement.gpu_micros))
        });
        (holders, remedies)
    }

    /// The cards that are out of service on nodes that the group accepts.
    fn mending_cards(&self, group: &Group) -> Option<String> {
        const NAMED: usize = 3;
        let shape = group
            .members
            .iter()
            .map(|member| &member.shape)
            .find(|shape| !shape.cards.is_empty())?;
        let mut failed = Vec::new();
        for node in &self.scenario.start.nodes {
            let is_accepted =
                node.spec.as_ref().is_some_and(|spec| shape.constraints.judge(spec).is_ok());
            let Some(device_topology) = node.book.device_topology.as_ref().filter(|_| is_accepted) else { continue };
            let is_present =
                |id: &String| node.book.cards.iter().any(|card| card.present && card.id == *id);
            let absent = device_topology.cards.keys().filter(|id| !is_present(id));
            failed.extend(absent.map(|id| format!("{id} of node {}", node.name)));
        }
        let more = if failed.len() > NAMED { ", and others" } else { "" };
        let named = failed[..failed.len().min(NAMED)].join(", ");
        (!failed.is_empty())
            .then(|| format!("mending {}: {named}{more}", counted(failed.len(), "failed card")))
    }

    fn quota_obstacles(
        &self,
        tree: &Tree,
        group: &Group,
        ask: &Amounts,
    ) -> (Vec<Allocation>, Vec<String>) {
        let non_preemptible = group.members.iter().any(|member| member.shape.preemption.non_preemptible);
        let asked =
            |resource: &str| ask.get(if names::is_model(resource) { names::GPU } else { resource });
        let mut ceilings = self.allocator.ceilings(group);
        ceilings.retain(|ceiling| asked(&ceiling.resource) > ceiling.left);
        ceilings.sort_by_key(|ceiling| names::is_model(&ceiling.resource));
        let Some(ceiling) = ceilings.first() else { return Default::default() };
        let (resource, asked) = (&*ceiling.resource, asked(&ceiling.resource));
        let is_promised = non_preemptible && tree.limit_of(ceiling).is_none();
        let holders = self.claims().filter(|claim| {
            let counts = if is_promised {
                claim.terms.preemption.non_preemptible
            } else {
                tree.relieves(ceiling, tree.seat_of_claim(&claim.queue))
            };
            counts && claim.placement.amount(resource) > 0
        });
        let holders: Vec<Allocation> = holders.cloned().collect();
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
    ) -> (Vec<Allocation>, Vec<String>) {
        let Some(pods) = self.allocator.in_the_way(group) else {
            let remedy = "asking for less, or adding or uncordoning nodes: it would not fit even if the open ones were empty";
            return (Vec::new(), vec![remedy.to_owned()]);
        };
        let holders: Vec<Allocation> = pods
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
            !group.members.iter().any(|own| own.shape.preemption.never_preempts),
        );
        if may_preempt && holders.iter().all(|claim| !claim.terms.preemption.non_preemptible) {
            let highest = holders.iter().map(|claim| claim.terms.priority).max().unwrap_or(0);
            let borrows = |claim: &Allocation| {
                claim.queue != group.queue && tree.borrows(tree.seat_of_claim(&claim.queue))
            };
            if holders.iter().all(|claim| claim.queue == group.queue) && highest >= group.priority {
                remedies.push(format!(
                    "a priority above {highest}, which could evict what is in its way"
                ));
            } else if let Some(gpus) = ask.named(names::GPU).filter(|_| holders.iter().all(borrows))
            {
                let enough = format_amount(names::GPU, tree.used(seat).get(names::GPU) + gpus);
                remedies.push(format!("a guarantee of {enough} {} for queue \"{}\", which could reclaim what they borrow", names::GPU, group.queue));
            }
        }
        remedies.push("more nodes that it fits".to_owned());
        (holders, remedies)
    }
}
