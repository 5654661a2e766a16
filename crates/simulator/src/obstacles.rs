//! The pods that occupy what a waiting pod needs, and what would let the waiting pod start.

use std::cmp::Reverse;

use berth_fairness::QueueTree;
use berth_model::allocation::Allocation;
use berth_model::amounts::{Amounts, format_amount};
use berth_model::batch::{Group, Member};
use berth_model::names;
use berth_model::pod::PodUid;
use berth_model::queue::{MayEvict, QueueSpec};
use berth_model::reason::{Cause, Reason, counted};
use berth_model::time::Timestamp;

use crate::world::{Pod, World};

pub const REMEDY_IF_NEVER_FITS: &str = "asking for less, or adding or uncordoning nodes: it would not fit even if the open ones were empty";

/// The remedy for a cause that does not depend on what is running.
fn remedy_for(cause: Cause, pod: &Pod, spec: Option<&QueueSpec>) -> Option<String> {
    let queue = &pod.queue;
    let gang = pod.lane.gang().map(|key| key.to_string()).unwrap_or_default();
    Some(match cause {
        Cause::SchedulingGated => "submit it again without spec.schedulingGates".to_owned(),
        Cause::UnsupportedConstraint => "submit it again without that constraint".to_owned(),
        Cause::VolumeUnavailable => {
            "create its claim, or the volume that the claim waits for".to_owned()
        }
        Cause::ResourceClaimUnavailable => {
            "create the ResourceClaim, template or DeviceClass that it waits for".to_owned()
        }
        Cause::SelectorError => "guard the selector with has(), or correct it".to_owned(),
        Cause::NotAdmitted => "fix the problem in the message, and create the pod again".to_owned(),
        Cause::NeighbourConflict => {
            "add a node, change the pods around it, or loosen its ports, affinity or spread"
                .to_owned()
        }
        Cause::QueueNotFound => format!("create queue \"{queue}\", or label the pod with another"),
        Cause::QueueNotAllowed => {
            format!("add \"{}\" to the namespaces of queue \"{queue}\"", pod.lane.namespace)
        }
        Cause::QueueOrder => format!(
            "the start or the deletion of what is ahead of it, a higher priority, or `order: BestEffort` on queue \"{queue}\""
        ),
        Cause::QueueClosed if spec.is_some_and(|spec| spec.is_terminating) => {
            format!("create queue \"{queue}\" again, or label the pod with another")
        }
        Cause::QueueClosed => format!("open queue \"{queue}\", or label the pod with another"),
        Cause::QueuePaused => "resume the queue, with `berth queue resume`".to_owned(),
        Cause::BindingNotFound => format!("create QueueBinding {gang}"),
        Cause::GangIncomplete => format!("submit the rest of gang {gang}, or lower its minMember"),
        Cause::ReservationUnavailable => format!(
            "a reservation that its queue may use, or submitting it without the label {}",
            names::RESERVATION_LABEL
        ),
        Cause::ReservationNotStarted => "the reservation's start".to_owned(),
        Cause::ReservationFull => {
            "the end of other pods in the reservation, or a larger reservation".to_owned()
        }
        Cause::NoNodes => "add a node".to_owned(),
        Cause::NodeMismatch => {
            "change its node selector or affinity, or add a node that matches".to_owned()
        }
        Cause::UntoleratedTaint => "give it a toleration, or remove the taint".to_owned(),
        _ => return None,
    })
}

impl World<'_> {
    /// The pod alone, or as many of the oldest members of its gang as must start together.
    fn group_of(&self, number: usize, priority: i32) -> Group {
        let pod = &self.pods[number];
        let gang = pod.lane.gang();
        let mut members = vec![number];
        if let Some(binding) = gang.as_ref().and_then(|key| self.scenario.bindings.get(key)) {
            let is_member = |other: &Pod| {
                other.lane.binding == pod.lane.binding && other.lane.namespace == pod.lane.namespace
            };
            let (waiting, started): (Vec<usize>, Vec<usize>) = (0..self.pods.len())
                .filter(|at| is_member(&self.pods[*at]))
                .partition(|at| self.pods[*at].is_waiting());
            let min_members = (binding.spec.min_member as usize).saturating_sub(started.len());
            if min_members > 1 {
                members = waiting.into_iter().take(min_members).collect();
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
            min_members: members.len(),
            members,
            priority,
            gang,
            ..Group::default()
        }
    }

    /// The allocations that block a waiting pod, soonest to end first, and what would let the pod
    /// start.
    pub(crate) fn obstacles(
        &mut self,
        number: usize,
        reason: &Reason,
    ) -> (Vec<Allocation>, Vec<String>) {
        let pod = &self.pods[number];
        let queue = self.scenario.start.catalog.queues.get(&*pod.queue);
        if let Some(remedy) = remedy_for(reason.cause, pod, queue) {
            return (Vec::new(), vec![remedy]);
        }
        let tree = self.queue_tree();
        let group = self.group_of(number, self.ranks(&tree)[&number].priority());
        let request = self
            .charge_of(&group.members.iter().map(|member| member.uid.number()).collect::<Vec<_>>());
        let (mut blocking_pods, mut remedies) = match reason.cause {
            Cause::QueueLimit | Cause::GuaranteedToOthers => {
                self.quota_obstacles(&tree, &group, &request)
            }
            Cause::Preempting => {
                let reservation = self.reservations().find(|reservation| {
                    reservation.members.iter().any(|(uid, _)| uid.number() == number)
                });
                let is_there = |allocation: &&Allocation| {
                    reservation.is_some_and(|reservation| {
                        reservation.placements().any(|at| at.node == allocation.placement.node)
                    })
                };
                let leaving = self
                    .allocations()
                    .filter(|allocation| allocation.grace_ends_at.is_some())
                    .filter(is_there);
                (
                    leaving.cloned().collect(),
                    vec!["the end of its victims' grace periods".to_owned()],
                )
            }
            _ => self.capacity_obstacles(&tree, &group, &request),
        };
        if reason.cause == Cause::EvictionTooCostly {
            remedies.push(format!(
                "the annotation {} on the pods in its way, which makes them cheap to evict",
                names::CHECKPOINT_EVERY
            ));
        }
        remedies.extend(self.card_repair_remedy(&group));
        blocking_pods.sort_by_key(|allocation| {
            (
                allocation.frees_at().unwrap_or(Timestamp::MAX),
                Reverse(allocation.placement.gpu_micros),
            )
        });
        (blocking_pods, remedies)
    }

    /// The remedy of repairing failed cards, if the nodes that the group accepts have any.
    fn card_repair_remedy(&self, group: &Group) -> Option<String> {
        const NAMED: usize = 3;
        let shape = group
            .members
            .iter()
            .map(|member| &member.shape)
            .find(|shape| !shape.cards.is_empty())?;
        let mut failed = Vec::new();
        for node in &self.scenario.start.nodes {
            let is_accepted =
                node.spec.as_ref().is_some_and(|spec| shape.constraints.check(spec).is_ok());
            let Some(device_topology) = node.usage.device_topology.as_ref().filter(|_| is_accepted)
            else {
                continue;
            };
            let is_present =
                |id: &String| node.usage.cards.iter().any(|card| card.present && *card.id == **id);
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
        tree: &QueueTree,
        group: &Group,
        request: &Amounts,
    ) -> (Vec<Allocation>, Vec<String>) {
        let non_preemptible =
            group.members.iter().any(|member| member.shape.preemption.non_preemptible);
        let asked = |resource: &str| {
            request.get(if names::is_model(resource) { names::GPU } else { resource })
        };
        let mut ceilings = self.allocator.ceilings(group);
        ceilings.retain(|ceiling| asked(&ceiling.resource) > ceiling.left);
        ceilings.sort_by_key(|ceiling| names::is_model(&ceiling.resource));
        let Some(ceiling) = ceilings.first() else { return Default::default() };
        let resource = &*ceiling.resource;
        let asked = asked(&ceiling.resource);
        let needs_guarantee = non_preemptible && tree.limit_of(ceiling).is_none();
        let blocking_pods = self.allocations().filter(|allocation| {
            let counts = if needs_guarantee {
                allocation.meta.preemption.non_preemptible
            } else {
                tree.eviction_may_raise(ceiling, tree.leaf_or_unknown(&allocation.queue))
            };
            counts && allocation.placement.amount(resource) > 0
        });
        let blocking_pods: Vec<Allocation> = blocking_pods.cloned().collect();
        let short = asked - ceiling.left;
        let occupied = blocking_pods
            .iter()
            .map(|allocation| allocation.placement.amount(resource))
            .sum::<i128>();
        let amount = |amount| format!("{} {resource}", format_amount(resource, amount));
        let mut remedies = Vec::new();
        if occupied >= short {
            remedies.push(format!("the end of pods that hold {} of it", amount(short)));
        }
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
        if needs_guarantee {
            remedies.push(format!("submitting it without the label {}", names::PREEMPTIBLE_LABEL));
        }
        (blocking_pods, remedies)
    }

    fn capacity_obstacles(
        &mut self,
        tree: &QueueTree,
        group: &Group,
        request: &Amounts,
    ) -> (Vec<Allocation>, Vec<String>) {
        let Some(pods) = self.allocator.blocking_pods(group) else {
            return (Vec::new(), vec![REMEDY_IF_NEVER_FITS.to_owned()]);
        };
        let blocking_pods: Vec<Allocation> = pods
            .iter()
            .filter_map(|uid| self.pods[uid.number()].allocation.as_deref().cloned())
            .collect();
        if blocking_pods.is_empty()
            && self.reservations().next().is_none()
            && !self.scenario.start.advance_reservations.is_empty()
        {
            return (
                blocking_pods,
                vec!["the end of the reservation, or submitting it as preemptible".to_owned()],
            );
        }
        if blocking_pods.is_empty() {
            let remedy = format!(
                "the start of the group that the room is held for, or a {} that ends before then",
                names::DURATION
            );
            return (blocking_pods, vec![remedy]);
        }
        let mut remedies =
            vec![format!("the end of the {} in its way", counted(blocking_pods.len(), "pod"))];
        remedies.extend(self.eviction_remedy(tree, group, request, &blocking_pods));
        if blocking_pods
            .iter()
            .all(|allocation| allocation.meta.movable.is_none() && allocation.meta.gang.is_none())
            && self.has_free_capacity_for(request)
        {
            remedies.push(format!(
                "the label {} on the pods in its way, which would let them be moved",
                names::MOVABLE_LABEL
            ));
        }
        remedies.push("more nodes that it fits".to_owned());
        (blocking_pods, remedies)
    }

    /// Whether the cluster as a whole has the GPUs free, so that only their spread is in the way.
    fn has_free_capacity_for(&self, request: &Amounts) -> bool {
        let allocated: i128 =
            self.allocations().map(|allocation| allocation.placement.gpu_micros).sum();
        (1..=self.capacity.amounts.get(names::GPU) - allocated).contains(&request.get(names::GPU))
    }

    /// What the group or its queue lacks to evict the pods in its way.
    fn eviction_remedy(
        &self,
        tree: &QueueTree,
        group: &Group,
        request: &Amounts,
        blocking_pods: &[Allocation],
    ) -> Option<String> {
        if group.members.iter().any(|member| member.shape.preemption.never_preempts)
            || blocking_pods.iter().any(|allocation| allocation.meta.preemption.non_preemptible)
        {
            return None;
        }
        let queue = &group.queue;
        let leaf = tree.leaf_or_unknown(queue);
        let policy = tree.preemption(leaf);
        let highest = blocking_pods.iter().map(|allocation| allocation.meta.priority).max()?;
        let mut needs = Vec::new();
        if blocking_pods.iter().all(|allocation| allocation.queue == *queue) {
            if highest >= group.priority {
                needs.push(format!("a priority above {highest}"));
            }
            if policy.within_queue == Some(MayEvict::Never) {
                needs.push(format!("`preemption.withinQueue: LowerPriority` on queue \"{queue}\""));
            }
            let remedy = format!("{}, which could evict what is in its way", needs.join(" and "));
            return (!needs.is_empty()).then_some(remedy);
        }
        let borrows = |allocation: &Allocation| {
            allocation.queue != *queue && tree.borrows(tree.leaf_or_unknown(&allocation.queue))
        };
        let gpus = request.named(names::GPU).filter(|_| blocking_pods.iter().all(borrows))?;
        let enough = tree.used(leaf).get(names::GPU) + gpus;
        let spec = self.scenario.start.catalog.queues.get(&**queue)?;
        if spec.guaranteed.get(names::GPU) < enough {
            let enough = format_amount(names::GPU, enough);
            needs.push(format!("a guarantee of {enough} {} for queue \"{queue}\"", names::GPU));
        }
        if !MayEvict::allows(policy.for_guarantee, group.priority, highest) {
            needs.push(format!("`preemption.forGuarantee: Any` on queue \"{queue}\""));
        }
        let remedy = format!("{}, which could reclaim what they borrow", needs.join(" and "));
        (!needs.is_empty()).then_some(remedy)
    }
}
