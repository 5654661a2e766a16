//! A group, in the terms that the planner and the queue tree take.

use std::sync::Arc;

use berth_fairness::{Ceiling, Seat, Shortage, Tree, Unusable};
use berth_model::allocation::{Allocation, AllocationMeta};
use berth_model::amounts::Amounts;
use berth_model::batch::{Group, MayReserve};
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::queue::Topology;
use berth_model::reservation::Reservation;
use berth_model::shape::{Shape, PreemptionPolicy};
use berth_model::strategy::Strategy;
use berth_model::time::Timestamp;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_model::placement::Placement;
use berth_planner::{Alike, Company, Locality, Places, Replicas, Request, by_shape};

use super::clearing::is_large_enough;
use super::shortage::shortage_on;
use super::view::View;

/// Queues can evict each other in a ring, by priority, guarantee and fair share in turn. So that every
/// ring ends, pods that have both been evicted this often evict each other only to reclaim a guarantee.
const OFTEN_EVICTED: u32 = 10;

pub struct Asking<'g> {
    pub group: &'g Group,
    pub seat: Seat,
    /// Of any member.
    pub preemption: PreemptionPolicy,
    /// How often it has been evicted, by the member that has been least.
    pub evictions: u32,
    shapes: Vec<&'g Shape>,
    unusable: Unusable,
    topology: Topology,
    /// See [`berth_model::queue::QueueSpec::topology_levels`].
    hierarchy: Vec<String>,
    pub strategy: Option<Strategy>,
    anchors: Vec<NodeId>,
    pub company: Option<Company>,
    /// Set if there are more members than are needed.
    least: Option<Vec<usize>>,
}

pub fn quota_under(ceilings: &[Ceiling]) -> QueueUsage {
    let limit = ceilings.iter().map(|ceiling| (&*ceiling.resource, ceiling.left)).collect();
    QueueUsage { limit, ..QueueUsage::default() }
}

fn charge_of<'p>(placements: impl Iterator<Item = &'p Placement>) -> Amounts {
    let mut total = QueueUsage::default();
    for placement in placements {
        total.add(placement);
    }
    total.used
}

pub fn total_charge(places: &Places) -> Amounts {
    charge_of(places.iter().map(|(_, placement)| placement))
}

/// The indexes of the `need` smallest members that some node could take.
fn smallest(view: &View, shapes: &[&Shape], need: usize) -> Vec<usize> {
    let mut kinds = by_shape(shapes);
    kinds.reverse();
    kinds.sort_by_cached_key(|Alike { shape, .. }| {
        let mut nodes = view.planner.nodes().iter();
        !nodes.any(|node| {
            is_large_enough(&node.book, shape) && shape.constraints.judge(&node.spec).is_ok()
        })
    });
    let mut indexes: Vec<usize> =
        kinds.into_iter().flat_map(|alike| alike.members).take(need).collect();
    indexes.sort_unstable();
    indexes
}

impl<'g> Asking<'g> {
    /// `None` if the sender is behind: the queue has been deleted, or some of the pods have been
    /// deleted or placed.
    pub fn new(view: &View, group: &'g Group) -> Option<Self> {
        if group.members.iter().any(|member| view.claims.get(member.uid).is_some()) {
            return None;
        }
        let seat = view.tree.seat(&group.queue)?;
        let shapes: Vec<&Shape> = group.members.iter().map(|member| &*member.shape).collect();
        let binding =
            group.gang.as_ref().and_then(|key| view.bindings.get(key)).map(|own| &own.spec);
        let preemption = PreemptionPolicy {
            non_preemptible: shapes.iter().any(|shape| shape.preemption.non_preemptible),
            never_preempts: shapes.iter().any(|shape| shape.preemption.never_preempts)
                || binding.is_some_and(|spec| spec.never_preempts),
            ..PreemptionPolicy::default()
        };
        let mut topology = binding.map(|spec| spec.topology.clone()).unwrap_or_default();
        let (strategy, mut anchors) = (binding.and_then(|spec| spec.strategy), Vec::new());
        if let Some(gang) =
            group.gang.as_ref().filter(|_| !topology.is_empty() || strategy.is_some())
        {
            let staying = view.claims.of_gang(gang).filter(|claim| claim.leaves.is_none());
            let coming =
                view.holds.all().filter(|hold| hold.is_preemption && hold.terms.gang == group.gang);
            let placements = staying
                .map(|claim| &claim.placement)
                .chain(coming.flat_map(|hold| hold.placements()));
            anchors = placements.map(|placement| placement.node).collect();
        }
        let least = (shapes.len() > group.need).then(|| smallest(view, &shapes, group.need));
        let expected = view.holds.expected_beside(group);
        let company = view.claims.neighbourhood.company(&shapes, &expected, &view.planner);
        let hierarchy = if topology.is_empty() {
            Vec::new()
        } else {
            view.topology_levels(&group.queue).to_vec()
        };
        if let Some(company) = company.as_ref().filter(|_| group.need > 1 && strategy.is_none()) {
            company.narrow_topology(&shapes, &mut topology);
        }
        let unusable = view.unusable(&shapes.first()?.constraints, preemption.non_preemptible);
        (1..=shapes.len()).contains(&group.need).then_some(Self {
            group,
            seat,
            preemption,
            evictions: group.members.iter().map(|member| member.evictions).min()?,
            shapes,
            unusable,
            topology,
            hierarchy,
            strategy,
            anchors,
            company,
            least,
        })
    }

    pub fn is_often_evicted(&self) -> bool {
        self.evictions >= OFTEN_EVICTED
    }

    /// Whether evicting `claim` could be one more round of a ring.
    pub fn spares_often_evicted(&self, claim: &Allocation) -> bool {
        self.is_often_evicted() && claim.terms.evictions >= OFTEN_EVICTED
    }

    pub fn locality(&self) -> Option<Locality<'_>> {
        let (topology, anchors) = (&self.topology, &self.anchors[..]);
        (!topology.is_empty()).then_some(Locality {
            topology,
            hierarchy: &self.hierarchy,
            anchors,
            wanted: self.group.waiting,
        })
    }

    /// `right_now` counts the pods that are leaving too.
    pub fn ceilings(&self, tree: &Tree, right_now: bool) -> Vec<Ceiling> {
        tree.ceilings(self.seat, self.preemption.non_preemptible, &self.unusable, right_now)
    }

    /// Whether its queue could be charged for `placements`, once the pods that are leaving have gone.
    pub fn has_quota_for<'p>(
        &self,
        tree: &Tree,
        placements: impl Iterator<Item = &'p Placement>,
    ) -> bool {
        quota_under(&self.ceilings(tree, false)).exceeded(&charge_of(placements)).is_none()
    }

    pub fn request<'a>(&'a self, quota: &'a QueueUsage) -> Request<'a> {
        let replicas = self.strategy.map(|strategy| Replicas { strategy, anchors: &self.anchors });
        Request {
            locality: self.locality(),
            replicas,
            company: self.company.as_ref(),
            ..Request::new(quota, &self.shapes, self.group.need)
        }
    }

    pub fn shapes(&self) -> &[&'g Shape] {
        &self.shapes
    }

    /// The indexes and shapes of the members that room is made for.
    pub fn least_members(&self) -> (Vec<usize>, Vec<&'g Shape>) {
        match &self.least {
            Some(indexes) => indexes.iter().map(|at| (*at, self.shapes[*at])).unzip(),
            None => self.shapes.iter().copied().enumerate().unzip(),
        }
    }

    /// What those would be charged on nodes like this one.
    pub fn charge_on(&self, model: &str, like: &NodeUsage) -> Amounts {
        self.charge(model, like.cards.first().map_or(0, |card| card.memory_mib))
    }

    /// The same on the largest card that there could be.
    pub fn least_charge(&self) -> Amounts {
        self.charge("", Shape::VAST_CARD_MIB)
    }

    fn charge(&self, model: &str, card_mib: u32) -> Amounts {
        let mut total = Amounts::default();
        for shape in self.least_members().1 {
            total.add_all(&shape.charge_on(model, card_mib), 1);
        }
        total
    }

    /// Until its last member would end, if every member has a duration.
    pub fn duration(&self) -> Option<Millis> {
        self.group.members.iter().try_fold(0, |longest, member| Some(member.duration?.max(longest)))
    }

    pub fn terms(&self) -> AllocationMeta {
        let (priority, gang) = (self.group.priority, self.group.gang.clone());
        AllocationMeta { priority, gang, preemption: self.preemption, ..AllocationMeta::default() }
    }

    /// See [`Reservation::member_attributes`], for a hold on `places`.
    pub fn presences_in(&self, places: &Places) -> Vec<(Arc<PodAttributes>, Vec<usize>)> {
        if self.company.is_none() {
            return Vec::new();
        }
        let mut indexes: Vec<usize> = places.iter().map(|(index, _)| *index).collect();
        indexes.sort_unstable();
        let shapes: Vec<&Shape> = indexes.into_iter().map(|index| self.shapes[index]).collect();
        let kinds = by_shape(&shapes).into_iter();
        kinds.map(|alike| (alike.shape.attributes.clone(), alike.members)).collect()
    }

    /// With no `awaits`, `presences`, `starts` or `note` yet.
    pub fn hold_on(&self, places: Places, now: Millis) -> Reservation {
        let mut members: Vec<_> = places.into_iter().collect();
        members.sort_by_key(|(index, _)| *index);
        Reservation {
            members: members
                .into_iter()
                .map(|(at, place)| (self.group.members[at].uid, place))
                .collect(),
            queue: Arc::clone(&self.group.queue),
            terms: self.terms(),
            is_preemption: false,
            awaits: Default::default(),
            member_attributes: Vec::new(),
            starts: None,
            made: now,
            note: String::new(),
        }
    }

    /// Whether it outranks the held group: by priority in its own queue, or else by a right to reclaim.
    pub fn overrides(&self, tree: &mut Tree, hold: &Reservation, like: &NodeUsage) -> bool {
        let victim = tree.seat_of_claim(&hold.queue);
        match self.group.may_reserve {
            _ if hold.is_preemption => return false,
            MayReserve::Always => return true,
            _ if victim == self.seat => return hold.terms.priority < self.group.priority,
            _ => {}
        }
        let ask = self.charge_on(&like.model, like);
        let held = charge_of(hold.placements());
        let shortage = match tree.guarantees_more_than_gpus() {
            true => shortage_on(like, &ask, self.group.need, &[]),
            false => Shortage::default(),
        };
        tree.charge(self.seat, &ask, false, 1);
        tree.charge(victim, &held, false, 1);
        let right = tree.right(self.seat, &ask, &shortage, victim);
        let is_taken =
            right.is_some_and(|right| tree.take(self.seat, right, &shortage, victim, &held));
        if !is_taken {
            tree.charge(victim, &held, false, -1);
        }
        tree.charge(self.seat, &ask, false, -1);
        is_taken
    }
}
