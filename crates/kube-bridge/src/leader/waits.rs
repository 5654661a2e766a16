//! Why each pending pod waits, and whether more nodes would help it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use berth_ledger::Result;
use berth_model::amounts::Amounts;
use berth_model::reason::{Cause, Reason};
use berth_model::shape::Shape;
use berth_model::{HashMap, names};
use uuid::Uuid;

use super::Leader;
use crate::headroom::{Headroom, limits_over};
use crate::view::{Node, ParsedPod, Pod, gang_key};

/// Whether a new node could end a wait with this cause.
pub fn needs_nodes(cause: Cause) -> bool {
    use Cause::*;
    matches!(
        cause,
        NoNodes
            | NodeMismatch
            | UntoleratedTaint
            | NodesUnavailable
            | InsufficientResources
            | InsufficientGpu
            | InsufficientDevices
            | NeighbourConflict
            | GangDoesNotFit
            | TopologyUnmet
            | StrategyUnmet
            | EvictionTooCostly
            | RoomHeld
    )
}

struct Waiting<'v> {
    uid: Uuid,
    pod: &'v Pod,
    parsed: &'v ParsedPod,
}

impl Leader<'_> {
    pub(super) async fn read_waits(&self) -> Result<HashMap<Uuid, Reason>> {
        let is_pending = |(uid, pod): &(&Uuid, &Pod)| {
            pod.node.is_none() && pod.outcome.is_none() && !self.cache.allocations.contains_key(uid)
        };
        let mut pending = self.view.pods.iter().filter(is_pending).peekable();
        let mut waits = HashMap::default();
        if pending.peek().is_none() {
            return Ok(waits);
        }
        let catalog = &self.view.policies.catalog;
        let reasons = self.bridge.ledger.wait_reasons().await?;
        let mut limited = Vec::new();
        for (&uid, pod) in pending {
            let Some(parsed) = &pod.parsed else { continue };
            let of_lane = reasons.by_lane.get(&parsed.lane).cloned();
            let reason = match reasons.reserved.get(&uid) {
                Some(reservation) => {
                    Some(Reason::of_reserved(of_lane, reservation.is_preemption, &reservation.note))
                }
                None => of_lane,
            };
            // A pod that has yet to be tried keeps its turn, as when it has just replaced a placeholder.
            let cause = reason.as_ref().map_or(Cause::Queued, |reason| reason.cause);
            let will_be_charged =
                needs_nodes(cause) || [Cause::Preempting, Cause::Queued].contains(&cause);
            if will_be_charged && limits_over(catalog, &parsed.queue).next().is_some() {
                limited.push(Waiting { uid, pod, parsed });
            }
            waits.extend(reason.map(|reason| (uid, reason)));
        }
        if !limited.is_empty() {
            let headroom = Headroom::new(catalog, &self.bridge.ledger.queue_usage().await?);
            self.apply_limits(limited, headroom, &mut waits);
        }
        Ok(waits)
    }

    /// Changes the reason of each pod that its queue's limits would not admit after those ahead of it.
    fn apply_limits(
        &self,
        mut pods: Vec<Waiting>,
        mut headroom: Headroom,
        waits: &mut HashMap<Uuid, Reason>,
    ) {
        pods.sort_by_cached_key(|&Waiting { uid, pod, parsed }| {
            (
                waits.get(&uid).is_none_or(|reason| reason.cause != Cause::Preempting),
                Reverse(parsed.priority),
                self.submitted(pod),
                &pod.name,
            )
        });
        let largest_card = self
            .view
            .nodes
            .values()
            .filter_map(Node::card_mib)
            .max()
            .unwrap_or(Shape::VAST_CARD_MIB);
        let mut charges = HashMap::default();
        for group in self.starting_together(&pods) {
            let mut total = Amounts::default();
            for Waiting { parsed, .. } in &group {
                let Some(shape) = &parsed.shape else { continue };
                let charge =
                    || shape.charge_on(self.sole_model(&parsed.queue, shape), largest_card);
                total.add_all(charges.entry(parsed.lane).or_insert_with(charge), 1);
            }
            let Err(queue) = headroom.try_charge(&group[0].parsed.queue, &total) else { continue };
            for Waiting { uid, .. } in group {
                if let Some(reason) = waits.get_mut(uid).filter(|reason| needs_nodes(reason.cause))
                {
                    reason.cause = Cause::QueueLimit;
                    reason.message += &format!(
                        "; more nodes would not help, given the limit of queue \"{queue}\""
                    );
                }
            }
        }
    }

    /// When the pod's workload was created, and its name. A workload's pods are younger than the
    /// placeholders of the workloads behind it.
    fn submitted<'p>(&'p self, pod: &'p Pod) -> (&'p str, &'p str) {
        let workload = pod.member_of().map(|member_of| member_of.workload);
        match workload.and_then(|uid| self.view.workloads.by_uid.get(&uid)) {
            Some(workload) => (&workload.created, &workload.name),
            None => (&pod.created, &pod.name),
        }
    }

    /// A gang's first members up to its minimum are one group. Any other pod is alone.
    fn starting_together<'w>(&self, pods: &'w [Waiting<'w>]) -> Vec<Vec<&'w Waiting<'w>>> {
        let mut groups = Vec::<Vec<&Waiting>>::new();
        let mut gangs = HashMap::default();
        for waiting in pods {
            let namespace = &waiting.pod.namespace;
            let Some(name) = &waiting.parsed.queue_binding else {
                groups.push(vec![waiting]);
                continue;
            };
            let (position, minimum) = *gangs.entry((namespace, name)).or_insert_with(|| {
                let gang = self.view.catalog.gang(&gang_key(namespace, name));
                (groups.len(), gang.map_or(1, |gang| gang.min_member as usize))
            });
            match groups.get_mut(position).filter(|group| group.len() < minimum) {
                Some(group) => group.push(waiting),
                None => groups.push(vec![waiting]),
            }
        }
        groups
    }

    /// The model of every GPU node that suits the pod. Empty if they differ, or if no limit depends on it.
    fn sole_model(&self, queue: &str, shape: &Shape) -> &str {
        let mut limits =
            limits_over(&self.view.policies.catalog, queue).flat_map(|(_, limit)| limit.iter());
        if !limits.any(|(resource, _)| names::is_model(resource)) {
            return "";
        }
        let nodes = self.view.nodes.values().filter_map(|node| node.spec.as_ref());
        let models =
            nodes.filter(|node| shape.constraints.check(node).is_ok()).map(|node| node.gpu_model());
        let models: BTreeSet<&str> = models.filter(|model| !model.is_empty()).collect();
        models.first().filter(|_| models.len() == 1).map_or("", |model| model)
    }
}
