//! Finds the capacity that will be free soonest, to reserve for a group that has waited long.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use berth_model::amounts::Amounts;
use berth_model::batch::Group;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::PodUid;
use berth_model::reason::counted;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_model::{HashMap, HashSet, names};
use berth_planner::{InterPodState, Placements, Request, ShapeGroup, group_by_shape};

use super::allocations::Running;
use super::node_victims::{
    conflicting_pods, gpu_shortfall, is_large_enough, select_victims, select_victims_after,
};
use super::request::{GroupRequest, RequiredMembers, device_limits, total_charge};
use super::reservations::{is_awaited, nodes_of};
use super::view::View;

/// When some pods will all have ended. Field order is the ranking: a known end beats an unknown
/// one, and few unknown ends beat many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartEstimate {
    unknown_ends: usize,
    last_end: Timestamp,
    /// Some end is an estimate, and not declared.
    is_estimated: bool,
}

impl StartEstimate {
    /// A pod that has overrun could end at any time, so its end counts as unknown.
    fn and_after(self, running: &Running, now: Timestamp) -> Self {
        match running.frees_at.filter(|at| *at >= now || running.is_terminating) {
            Some(end) => Self {
                last_end: self.last_end.max(end),
                is_estimated: self.is_estimated || running.allocation.frees_at() != Some(end),
                ..self
            },
            None => Self { unknown_ends: self.unknown_ends + 1, ..self },
        }
    }

    fn after<'a>(awaited: impl IntoIterator<Item = &'a Running>, now: Timestamp) -> Self {
        awaited.into_iter().fold(Self::default(), |start, running| start.and_after(running, now))
    }

    pub fn of(view: &View, reservation: &Reservation) -> Self {
        let on_nodes = nodes_of(reservation).into_iter().flat_map(|node| view.allocations.on(node));
        Self::after(on_nodes.filter(|running| is_awaited(running, reservation)), view.now)
    }

    /// Estimates change as pods age, and a reservation that moved with each change would drain no node.
    pub fn is_well_before(self, other: Self, now: Timestamp) -> bool {
        match self.time().zip(other.time()) {
            Some((this, others)) if self.is_estimated || other.is_estimated => {
                2 * this.since(now) < others.since(now)
            }
            _ => self < other,
        }
    }

    /// Whether a stored start is still right, or for an estimate near enough.
    pub fn is_about(self, stored: Option<Timestamp>, now: Timestamp) -> bool {
        match self.time().zip(stored) {
            Some((this, stored)) if self.is_estimated => {
                this.since(now).abs_diff(stored.since(now)) <= this.since(now) / 2
            }
            _ => self.time() == stored,
        }
    }

    pub fn time(self) -> Option<Timestamp> {
        (self.unknown_ends == 0).then_some(self.last_end)
    }
}

/// Where a group could start, once some pods have ended.
pub struct FutureFit {
    start: StartEstimate,
    placements: Placements,
    awaited_pods: Vec<PodUid>,
}

impl FutureFit {
    /// The caller fills in `starts_at`.
    pub fn into_reservation(self, view: &View, request: &GroupRequest) -> Reservation {
        let reservation = request.reservation_of(self.placements, view.now);
        let note = format!("room is held for it on {}", describe_nodes(view, &reservation));
        Reservation { awaited_pods: self.awaited_pods.into_iter().collect(), note, ..reservation }
    }
}

/// "node a", or "3 nodes".
pub fn describe_nodes(view: &View, reservation: &Reservation) -> String {
    let nodes = nodes_of(reservation);
    match nodes.first().and_then(|id| view.planner.node(*id)).filter(|_| nodes.len() == 1) {
        Some(node) => format!("node {}", node.spec.name),
        None => counted(nodes.len(), "node"),
    }
}

/// Whether reserving `charge` too would stay within `reservation_percent`. One group always may reserve.
pub fn is_within_reservation_percent(view: &View, charge: &Amounts) -> bool {
    let fraction = |charge: &Amounts, resource| {
        charge.get(resource) as f64 / view.capacity.amounts.get(resource).max(1) as f64
    };
    let share = |charge: &Amounts| match fraction(charge, names::GPU) {
        0.0 => fraction(charge, names::CPU).max(fraction(charge, names::MEMORY)),
        of_gpus => of_gpus,
    };
    let reserved = || {
        let waiting = view.reservations.all().filter(|reservation| !reservation.is_preemption);
        waiting.flat_map(|reservation| reservation.placements())
    };
    reserved().next().is_none()
        || reserved().map(|placement| share(&placement.charge())).sum::<f64>() + share(charge)
            <= view.options.reservation_percent / 100.0
}

pub fn blocking_pods(view: &mut View, group: &Group) -> Option<Vec<PodUid>> {
    let request = GroupRequest::new(view, group)?;
    let fit = earliest_fit(view, &request, &QueueUsage::default(), &HashSet::default(), None)?;
    Some(fit.awaited_pods)
}

/// The search avoids `excluded_nodes`, and may skip any fit that would start after `to_beat`.
pub fn earliest_fit(
    view: &mut View,
    request: &GroupRequest,
    quota: &QueueUsage,
    excluded_nodes: &HashSet<NodeId>,
    to_beat: Option<StartEstimate>,
) -> Option<FutureFit> {
    let RequiredMembers { indexes, shapes } = request.required_members();
    let domains = view.planner.domains(request.locality()).pop()?;
    view.effort += 4 * view.planner.nodes().len();
    let fits = domains.into_iter().filter_map(|domain| {
        let nodes = domain.into_iter().map(|index| &view.planner.nodes()[index]);
        let nodes: Vec<_> = nodes.filter(|node| !excluded_nodes.contains(&node.id)).collect();
        let search = FutureFitSearch {
            view,
            quota,
            device_quota: device_limits(quota),
            to_beat,
            usages: HashMap::default(),
            awaited_pods: HashSet::default(),
            inter_pod: request.inter_pod.clone(),
        };
        search.run(&nodes, &shapes)
    });
    let fits = fits.filter(|fit| quota.exceeded(&total_charge(&fit.placements)).is_none());
    if let Some(mut fit) = fits.min_by_key(|fit| fit.start) {
        for (member, _) in &mut fit.placements {
            *member = indexes[*member];
        }
        return Some(fit);
    }

    // Members of different shapes may fit only as they would in an empty cluster.
    if group_by_shape(&shapes).len() <= 1 {
        return None;
    }
    let alone = Request { inter_pod: None, ..request.for_planner(quota) };
    let placements = view.empty_cluster().dry_run(alone)?;
    let nodes: BTreeSet<NodeId> = placements.iter().map(|(_, placement)| placement.node).collect();
    if nodes.iter().any(|node| excluded_nodes.contains(node)) {
        return None;
    }
    let awaited = || nodes.iter().flat_map(|node| view.allocations.on(*node));
    Some(FutureFit {
        start: StartEstimate::after(awaited(), view.now),
        awaited_pods: awaited().map(|running| running.pod).collect(),
        placements,
    })
}

/// Gives each member in turn the node, within one topology domain, where it could start soonest.
struct FutureFitSearch<'v> {
    view: &'v View,
    quota: &'v QueueUsage,
    /// Which devices the remaining members' claims may get.
    device_quota: QueueUsage,
    to_beat: Option<StartEstimate>,
    /// The future usage of the nodes that members have taken.
    usages: HashMap<NodeId, NodeUsage>,
    awaited_pods: HashSet<PodUid>,
    inter_pod: Option<InterPodState>,
}

impl<'v> FutureFitSearch<'v> {
    fn run(mut self, nodes: &[&'v NodeState], shapes: &[&Shape]) -> Option<FutureFit> {
        let view = self.view;
        let mut placements = Placements::new();
        let mut awaited = Vec::new();
        for ShapeGroup { shape, members, .. } in group_by_shape(shapes) {
            let gpu_milli = shape.gpu_milli();
            let cpu = shape.resources.get(names::CPU);
            let booked = view.planner.nodes_of_shared_claims(shape);
            let lower_bounds = nodes.iter().enumerate().filter_map(|(index, node)| {
                let start = self.start_lower_bound(node, gpu_milli, cpu)?;
                let can_reach = booked.iter().all(|id| *id == node.id);
                (can_reach && is_large_enough(&node.usage, shape))
                    .then_some(Reverse((start, index)))
            });
            let mut candidates: BinaryHeap<_> = lower_bounds.collect();
            for member in members {
                let (node, blocking) = loop {
                    let Reverse((_, index)) = candidates.pop()?;
                    let Some(blocking) = self.blocking_on(nodes[index], shapes[member]) else {
                        continue;
                    };
                    let start = StartEstimate::after(blocking.iter().copied(), view.now);
                    candidates.push(Reverse((start, index)));
                    if candidates.peek() == Some(&Reverse((start, index))) {
                        break (nodes[index], blocking);
                    }
                };
                let usage =
                    self.usages.entry(node.id).or_insert_with(|| view.actual_usage(node).clone());
                for running in &blocking {
                    usage.remove(&running.placement);
                }
                let placement = Placement::within(node.id, usage, shape, &self.device_quota)?;
                self.device_quota.add(&placement);
                usage.add(&placement);
                placements.push((member, placement));
                if let Some(inter_pod) = &mut self.inter_pod {
                    for running in &blocking {
                        view.count_pod(inter_pod, running, -1);
                    }
                    inter_pod.add_member(shapes[member], &node.spec);
                }
                self.awaited_pods.extend(blocking.iter().map(|running| running.pod));
                awaited.extend(blocking);
            }
        }
        let members = placements.iter().map(|(member, placement)| (shapes[*member], placement));
        if !view.planner.keeps_shared_claims_whole(members) {
            return None;
        }
        let awaited_pods = awaited.iter().map(|running| running.pod).collect();
        Some(FutureFit { start: StartEstimate::after(awaited, view.now), placements, awaited_pods })
    }

    fn usage_of(&self, node: &'v NodeState) -> &NodeUsage {
        self.usages.get(&node.id).unwrap_or_else(|| self.view.actual_usage(node))
    }

    /// The node's pods that are not awaited yet: earliest end first, and overrunning pods last.
    fn remaining_on(&self, node: NodeId) -> impl Iterator<Item = &'v Running> {
        let on_node = self.view.allocations.on(node);
        let overrun = on_node
            .iter()
            .take_while(|running| running.frees_at.is_some_and(|at| at < self.view.now))
            .count();
        on_node[overrun..].iter().chain(&on_node[..overrun]).filter(|running| {
            self.awaited_pods.is_empty() || !self.awaited_pods.contains(&running.pod)
        })
    }

    /// The earliest that a pod could start on `node`, going only by the sums of GPU and CPU.
    fn start_lower_bound(
        &self,
        node: &'v NodeState,
        gpu_milli: i128,
        mut cpu: i128,
    ) -> Option<StartEstimate> {
        let usage = self.usage_of(node);
        if gpu_milli > 1000 * usage.cards.len() as i128 {
            return None;
        }
        let mut remaining = self.remaining_on(node.id);
        let mut start = StartEstimate::default();
        let mut gpu_lacking = gpu_shortfall(usage, gpu_milli);
        // The free CPU is dearer to look up, and the GPUs alone rule out most nodes.
        let mut free_cpu = None;
        while gpu_lacking > 0
            || cpu > *free_cpu.get_or_insert_with(|| usage.free(names::CPU).unwrap_or(0))
        {
            let running = remaining.next()?;
            gpu_lacking -= running.gpu_milli;
            cpu -= running.cpu;
            start = start.and_after(running, self.view.now);
            if self.to_beat.is_some_and(|to_beat| start > to_beat) {
                return None;
            }
        }
        Some(start)
    }

    /// The pods that must end before `shape` can start on `node`.
    fn blocking_on(&mut self, node: &'v NodeState, shape: &Shape) -> Option<Vec<&'v Running>> {
        shape.constraints.check(&node.spec).ok()?;
        let card_mib = node.usage.cards.first().map_or(0, |card| card.memory_mib);
        let gpu_quota = self.quota.gpu_headroom(&node.usage.model);
        if gpu_quota.is_some_and(|left| shape.gpu_micros_on(card_mib) > left) {
            return None;
        }
        let quota = &self.device_quota;
        if self.inter_pod.is_none() {
            return select_victims(self.usage_of(node), shape, quota, self.remaining_on(node.id));
        }
        let remaining: Vec<_> = self.remaining_on(node.id).collect();
        let conflicting =
            conflicting_pods(self.inter_pod.as_mut()?, shape, &node.spec, &remaining)?;
        select_victims_after(self.usage_of(node).clone(), shape, quota, conflicting, remaining)
    }
}
