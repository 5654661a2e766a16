//! A group, in the form that the planner and the queue tree take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_fairness::{Ceiling, LeafId, QueueTree, Shortage, UnusableCapacity};
use berth_model::allocation::{Allocation, AllocationMeta};
use berth_model::amounts::Amounts;
use berth_model::batch::{Group, MayReserve};
use berth_model::dra::PodClaims;
use berth_model::inter_pod::PodAttributes;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::queue::{BindingKey, Topology};
use berth_model::reservation::Reservation;
use berth_model::shape::{PreemptionPolicy, Shape};
use berth_model::strategy::Strategy;
use berth_model::time::Timestamp;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_planner::{
    InterPodState, Locality, Placements, Replicas, Request, ShapeGroup, group_by_shape,
};

use super::node_victims::is_large_enough;
use super::shortage::shortage_on;
use super::view::View;

/// Queues can evict each other in a cycle, by priority, guarantee and fair share in turn. So that
/// every cycle ends, pods that have both been evicted this often evict each other only to reclaim a
/// guarantee.
const OFTEN_EVICTED: u32 = 10;

pub struct GroupRequest<'g> {
    pub group: &'g Group,
    pub leaf: LeafId,
    /// Each flag is set if any member sets it.
    pub preemption: PreemptionPolicy,
    /// The lowest eviction count among the members.
    pub evictions: u32,
    shapes: Vec<&'g Shape>,
    /// What no one member's shape counts.
    shared_claims_charge: Amounts,
    unusable: UnusableCapacity,
    topology: Topology,
    /// See [`berth_model::queue::QueueSpec::topology_levels`].
    topology_levels: Vec<String>,
    /// See [`Locality::includes_plain_nodes`].
    includes_plain_nodes: bool,
    pub strategy: Option<Strategy>,
    /// The nodes of the gang's other members, if a topology or a strategy depends on them.
    placed_nodes: Vec<NodeId>,
    pub inter_pod: Option<InterPodState>,
    /// The indexes of the smallest members, if the group has more than its minimum.
    smallest_members: Option<Vec<usize>>,
}

/// The members that an eviction or a reservation must free capacity for.
pub struct RequiredMembers<'g> {
    /// Positions in the group.
    pub indexes: Vec<usize>,
    pub shapes: Vec<&'g Shape>,
}

pub fn quota_under(ceilings: &[Ceiling]) -> QueueUsage {
    let limit = ceilings.iter().map(|ceiling| (&*ceiling.resource, ceiling.left)).collect();
    QueueUsage { limit, ..QueueUsage::default() }
}

/// The limits of `quota` that decide which devices a claim may get: all but those of GPUs in general.
pub fn device_limits(quota: &QueueUsage) -> QueueUsage {
    let limits = quota.limit.iter().filter(|(name, _)| name.contains('/') && *name != names::GPU);
    QueueUsage { limit: limits.collect(), ..QueueUsage::default() }
}

pub fn charge_of<'p>(placements: impl Iterator<Item = &'p Placement>) -> Amounts {
    let mut total = QueueUsage::default();
    for placement in placements {
        total.add(placement);
    }
    total.used
}

pub fn total_charge(placements: &Placements) -> Amounts {
    charge_of(placements.iter().map(|(_, placement)| placement))
}

/// The indexes of the `count` smallest members, preferring members that some node could take.
fn smallest_members(view: &View, shapes: &[&Shape], count: usize) -> Vec<usize> {
    let mut shape_groups = group_by_shape(shapes);
    shape_groups.reverse();
    shape_groups.sort_by_cached_key(|ShapeGroup { shape, .. }| {
        let mut nodes = view.planner.nodes().iter();
        !nodes.any(|node| {
            is_large_enough(&node.usage, shape) && shape.constraints.check(&node.spec).is_ok()
        })
    });
    let mut indexes: Vec<usize> =
        shape_groups.into_iter().flat_map(|same_shape| same_shape.members).take(count).collect();
    indexes.sort_unstable();
    indexes
}

/// The label of the domain that a gang must stay in for its claims' sake: the node, if all members
/// share a claim, or the NVLink domain, if any joins a ComputeDomain.
fn level_that_claims_require(view: &View, shapes: &[&Shape]) -> Option<&'static str> {
    let claims: Vec<&PodClaims> = shapes.iter().filter_map(|it| it.claims.as_deref()).collect();
    let with_devices = || view.planner.nodes().iter().filter(|node| node.usage.devices.is_some());
    let is_shared_by_all = |(uid, _)| {
        claims.len() == shapes.len()
            && claims.iter().all(|it| it.unallocated_shared().any(|(other, _)| other == uid))
    };
    if claims.first()?.unallocated_shared().any(is_shared_by_all)
        && shapes.len() > 1
        && with_devices().all(|node| node.spec.labels.contains_key(names::HOSTNAME_LABEL))
    {
        return Some(names::HOSTNAME_LABEL);
    }
    let needs_nvlink = claims.iter().any(|claims| claims.asks_for_nvlink())
        && with_devices().any(|node| node.spec.labels.contains_key(names::NVLINK_DOMAIN_LABEL));
    needs_nvlink.then_some(names::NVLINK_DOMAIN_LABEL)
}

/// The least that the shared claims of `shapes` would be charged, but for those booked already.
fn charge_of_shared_claims(view: &View, shapes: &[&Shape]) -> Amounts {
    let claims = shapes.iter().filter_map(|shape| shape.claims.as_deref());
    let specs: BTreeMap<_, _> = claims.flat_map(PodClaims::unallocated_shared).collect();
    let mut total = Amounts::default();
    for (uid, spec) in specs {
        if !view.planner.nodes().iter().any(|node| view.actual_usage(node).has_shared_claim(uid)) {
            total.add_all(&spec.least_charge(), 1);
        }
    }
    total
}

/// Where a gang's members run, or will run once their victims have gone.
fn nodes_of_gang(view: &View, gang: &BindingKey) -> Vec<NodeId> {
    let staying = view.allocations.of_gang(gang).filter(|running| !running.is_terminating);
    let preempting = view.reservations.all().filter(|reservation| {
        reservation.is_preemption && reservation.meta.gang.as_deref() == Some(gang)
    });
    let placements = staying
        .map(|running| &running.placement)
        .chain(preempting.flat_map(|reservation| reservation.placements()));
    placements.map(|placement| placement.node).collect()
}

impl<'g> GroupRequest<'g> {
    /// `None` if queue-binding's view is stale: the queue has been deleted, or some of the pods
    /// have been deleted or placed.
    pub fn new(view: &View, group: &'g Group) -> Option<Self> {
        if group.members.iter().any(|member| view.allocations.get(member.uid).is_some()) {
            return None;
        }
        let leaf = view.tree.leaf(&group.queue)?;
        let shapes: Vec<&Shape> = group.members.iter().map(|member| &*member.shape).collect();
        let binding = group.gang.as_ref().and_then(|key| Some(&view.bindings.get(key)?.spec));
        let preemption = PreemptionPolicy {
            non_preemptible: shapes.iter().any(|shape| shape.preemption.non_preemptible),
            never_preempts: shapes.iter().any(|shape| shape.preemption.never_preempts)
                || binding.is_some_and(|spec| spec.never_preempts),
            ..PreemptionPolicy::default()
        };
        let mut topology = binding.map(|spec| spec.topology.clone()).unwrap_or_default();
        let mut includes_plain_nodes = false;
        if topology.required.is_none() && group.gang.is_some() {
            let level = level_that_claims_require(view, &shapes);
            includes_plain_nodes = level.is_some() && shapes.iter().any(|it| it.claims.is_none());
            topology.required = level.map(str::to_owned);
        }
        let strategy = binding.and_then(|spec| spec.strategy);
        let placed_nodes = match &group.gang {
            Some(gang) if !topology.is_empty() || strategy.is_some() => nodes_of_gang(view, gang),
            _ => Vec::new(),
        };
        let smallest_members = (shapes.len() > group.min_members)
            .then(|| smallest_members(view, &shapes, group.min_members));
        let expected = view.reservations.constraining(group);
        let inter_pod =
            view.allocations.pod_index.inter_pod_state(&shapes, &expected, &view.planner);
        let topology_levels = if topology.is_empty() {
            Vec::new()
        } else {
            view.topology_levels(&group.queue).to_vec()
        };
        if let Some(inter_pod) = &inter_pod
            && group.min_members > 1
            && strategy.is_none()
        {
            inter_pod.narrow_topology(&shapes, &mut topology);
        }
        let unusable = view.unusable(&shapes.first()?.constraints, preemption.non_preemptible);
        (1..=shapes.len()).contains(&group.min_members).then_some(Self {
            group,
            leaf,
            preemption,
            evictions: group.members.iter().map(|member| member.evictions).min()?,
            shared_claims_charge: charge_of_shared_claims(view, &shapes),
            shapes,
            unusable,
            topology,
            topology_levels,
            includes_plain_nodes,
            strategy,
            placed_nodes,
            inter_pod,
            smallest_members,
        })
    }

    /// The name of the advance reservation that any member must run in.
    pub fn advance_reservation(&self) -> Option<&'g str> {
        self.shapes.iter().find_map(|shape| shape.constraints.advance_reservation.as_deref())
    }

    pub fn is_often_evicted(&self) -> bool {
        self.evictions >= OFTEN_EVICTED
    }

    /// Whether evicting `allocation` could be one more round of an eviction cycle.
    pub fn spares_often_evicted(&self, allocation: &Allocation) -> bool {
        self.is_often_evicted() && allocation.meta.evictions >= OFTEN_EVICTED
    }

    pub fn locality(&self) -> Option<Locality<'_>> {
        (!self.topology.is_empty()).then_some(Locality {
            topology: &self.topology,
            topology_levels: &self.topology_levels,
            placed_nodes: &self.placed_nodes,
            desired_members: self.group.waiting,
            includes_plain_nodes: self.includes_plain_nodes,
        })
    }

    pub fn ceilings(&self, tree: &QueueTree, count_terminating: bool) -> Vec<Ceiling> {
        tree.ceilings(self.leaf, self.preemption.non_preemptible, &self.unusable, count_terminating)
    }

    /// Whether the group's queue could be charged for `placements`, once terminating pods have gone.
    pub fn has_quota_for<'p>(
        &self,
        tree: &QueueTree,
        placements: impl Iterator<Item = &'p Placement>,
    ) -> bool {
        quota_under(&self.ceilings(tree, false)).exceeded(&charge_of(placements)).is_none()
    }

    pub fn for_planner<'a>(&'a self, quota: &'a QueueUsage) -> Request<'a> {
        let replicas =
            self.strategy.map(|strategy| Replicas { strategy, placed_nodes: &self.placed_nodes });
        Request {
            locality: self.locality(),
            replicas,
            inter_pod: self.inter_pod.as_ref(),
            ..Request::new(quota, &self.shapes, self.group.min_members)
        }
    }

    pub fn shapes(&self) -> &[&'g Shape] {
        &self.shapes
    }

    pub fn required_members(&self) -> RequiredMembers<'g> {
        let (indexes, shapes) = match &self.smallest_members {
            Some(indexes) => indexes.iter().map(|index| (*index, self.shapes[*index])).unzip(),
            None => self.shapes.iter().copied().enumerate().unzip(),
        };
        RequiredMembers { indexes, shapes }
    }

    /// What the required members would be charged on nodes with cards like those of `node`.
    pub fn charge_on(&self, model: &str, node: &NodeUsage) -> Amounts {
        self.charge(model, node.cards.first().map_or(0, |card| card.memory_mib))
    }

    /// What the required members would be charged on the largest card that there could be.
    pub fn min_charge(&self) -> Amounts {
        self.charge("", Shape::VAST_CARD_MIB)
    }

    fn charge(&self, model: &str, card_mib: u32) -> Amounts {
        let mut total = self.shared_claims_charge.clone();
        let shared_micros = total.take(names::GPU);
        total.add_gpus(model, shared_micros);
        for shape in self.required_members().shapes {
            total.add_all(&shape.charge_on(model, card_mib), 1);
        }
        total
    }

    /// The longest member's duration, if every member has one.
    pub fn duration(&self) -> Option<Duration> {
        let mut members = self.group.members.iter();
        members.try_fold(Duration::ZERO, |longest, member| Some(member.duration?.max(longest)))
    }

    pub fn meta(&self) -> AllocationMeta {
        AllocationMeta {
            priority: self.group.priority,
            gang: self.group.gang.clone(),
            preemption: self.preemption,
            ..AllocationMeta::default()
        }
    }

    /// The [`Reservation::member_attributes`] of a reservation of `placements`.
    pub fn member_attributes(
        &self,
        placements: &Placements,
    ) -> Vec<(Arc<PodAttributes>, Vec<usize>)> {
        if self.inter_pod.is_none() {
            return Vec::new();
        }
        let mut indexes: Vec<usize> = placements.iter().map(|(index, _)| *index).collect();
        indexes.sort_unstable();
        let shapes: Vec<&Shape> = indexes.into_iter().map(|index| self.shapes[index]).collect();
        group_by_shape(&shapes)
            .into_iter()
            .map(|ShapeGroup { shape, members, .. }| (shape.attributes.clone(), members))
            .collect()
    }

    /// The caller fills in `awaited_pods`, `member_attributes`, `starts_at` and `note`.
    pub fn reservation_of(&self, mut placements: Placements, now: Timestamp) -> Reservation {
        placements.sort_by_key(|(index, _)| *index);
        Reservation {
            members: placements
                .into_iter()
                .map(|(index, placement)| (self.group.members[index].uid, placement))
                .collect(),
            queue: Arc::clone(&self.group.queue),
            meta: self.meta(),
            is_preemption: false,
            awaited_pods: Default::default(),
            member_attributes: Vec::new(),
            starts_at: None,
            created_at: now,
            note: String::new(),
        }
    }

    /// Whether this group outranks the holder of `reservation`: by priority or turn within one queue,
    /// or else by past usage or because this group could reclaim from the holder's queue.
    pub fn overrides(
        &self,
        tree: &mut QueueTree,
        reservation: &Reservation,
        node: &NodeUsage,
    ) -> bool {
        if reservation.is_preemption {
            return false;
        }
        if self.group.may_reserve == MayReserve::Always {
            return true;
        }
        let victim = tree.leaf_or_unknown(&reservation.queue);
        if victim == self.leaf {
            return reservation.meta.priority < self.group.priority
                || self.group.ahead_of.contains(&reservation.id());
        }
        let charge = self.charge_on(&node.model, node);
        let reserved = charge_of(reservation.placements());
        if tree.goes_first_by_past(self.leaf, victim, &reserved) {
            return true;
        }
        let shortage = if tree.guarantees_more_than_gpus() {
            shortage_on(node, &charge, self.group.min_members, &[])
        } else {
            Shortage::default()
        };
        tree.charge(self.leaf, &charge, false, 1);
        tree.charge(victim, &reserved, false, 1);
        let reason = tree.reclaim_reason(self.leaf, &charge, &shortage, victim);
        let is_reclaimed = reason.is_some_and(|reason| {
            tree.try_reclaim(self.leaf, reason, &shortage, victim, &reserved)
        });
        if !is_reclaimed {
            tree.charge(victim, &reserved, false, -1);
        }
        tree.charge(self.leaf, &charge, false, -1);
        is_reclaimed
    }
}
