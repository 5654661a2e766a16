//! Finds where a group goes within its advance reservation, and which borrowers must leave.

use std::collections::BTreeMap;

use berth_model::HashSet;
use berth_model::advance::AdvanceReservation;
use berth_model::amounts::Amounts;
use berth_model::changes::NodeState;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::PodUid;
use berth_model::shape::Shape;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_planner::{InterPodState, Placements, group_by_shape};

use super::allocations::Running;
use super::eviction_cost::EvictionCost;
use super::node_victims::{conflicting_pods, select_victims_after};
use super::request::{GroupRequest, RequiredMembers};
use super::view::View;

pub struct RoomFit {
    pub placements: Placements,
    pub victims: Vec<Running>,
}

/// One node of the reservation, as the search has changed it.
#[derive(Clone)]
struct RoomNode<'v> {
    node: &'v NodeState,
    /// Once the evicted pods have gone, and those of any advance reservation have started.
    usage: NodeUsage,
    /// What is left here of the reservation.
    left: Amounts,
}

struct RoomSearch<'v> {
    view: &'v View,
    reservation: &'v AdvanceReservation,
    nodes: BTreeMap<NodeId, RoomNode<'v>>,
    victims: Vec<&'v Running>,
    taken: HashSet<PodUid>,
    inter_pod: Option<InterPodState>,
}

pub fn fit_in_room(
    view: &View,
    request: &GroupRequest,
    reservation: &AdvanceReservation,
) -> Option<RoomFit> {
    let (_, room) = view.advance.with_rooms().find(|(other, _)| other.name == reservation.name)?;
    let room_node = |(id, members): (&NodeId, &u32)| {
        Some((*id, RoomNode::new(view, view.planner.node(*id)?, reservation, *members)))
    };
    let all: BTreeMap<NodeId, RoomNode> =
        room.members_by_node.iter().filter_map(room_node).collect();
    let RequiredMembers { indexes, shapes } = request.required_members();
    let inter_pod = view.inter_pod_after_evictions(request);

    view.planner.domains(request.locality()).into_iter().flatten().find_map(|domain| {
        let ids = domain.into_iter().map(|position| view.planner.nodes()[position].id);
        let nodes = ids.filter_map(|id| Some((id, all.get(&id)?.clone()))).collect();
        let mut search = RoomSearch {
            view,
            reservation,
            nodes,
            victims: Vec::new(),
            taken: HashSet::default(),
            inter_pod: inter_pod.clone(),
        };
        let members = group_by_shape(&shapes).into_iter().flat_map(|group| group.members);
        let placed = members.map(|member| Some((indexes[member], search.place(shapes[member])?)));
        let placements: Placements = placed.collect::<Option<_>>()?;
        let members = placements.iter().map(|(member, it)| (request.shapes()[*member], it));
        view.planner.keeps_shared_claims_whole(members).then(|| RoomFit {
            placements: placements.clone(),
            victims: search.victims.into_iter().cloned().collect(),
        })
    })
}

impl<'v> RoomNode<'v> {
    fn new(
        view: &View,
        node: &'v NodeState,
        reservation: &AdvanceReservation,
        members: u32,
    ) -> Self {
        let member = reservation.member_on(&node.usage);
        let total = member.iter().map(|(name, each)| (name, each * i128::from(members)));
        let mut room = Self { node, usage: view.actual_usage(node).clone(), left: total.collect() };
        for running in view.allocations.on(node.id) {
            if running.is_terminating {
                room.usage.remove(&running.placement);
            } else if running.meta.advance_reservation.as_ref() == Some(&reservation.name) {
                room.charge(&running.placement);
            }
        }
        for hold in view.reservations.on(node.id) {
            let Some(name) = &hold.meta.advance_reservation else { continue };
            for placement in hold.placements().filter(|placement| placement.node == node.id) {
                room.usage.add(placement);
                if *name == reservation.name {
                    room.charge(placement);
                }
            }
        }
        room
    }

    fn charge(&mut self, placement: &Placement) {
        self.left =
            self.left.iter().map(|(name, left)| (name, left - placement.amount(name))).collect();
    }

    fn has_left(&self, charge: &Amounts) -> bool {
        // An amount that has run out may not be listed.
        let is_bounded = |name: &str| {
            name == names::GPU || (name != names::PODS && self.usage.capacity.named(name).is_some())
        };
        charge.iter().all(|(name, amount)| !is_bounded(name) || amount <= self.left.get(name))
    }
}

impl<'v> RoomSearch<'v> {
    /// Takes the node of the cheapest victims, and of those the one with the least room left.
    fn place(&mut self, shape: &Shape) -> Option<Placement> {
        let mut best: Option<((EvictionCost, Amounts), NodeId, Vec<&Running>)> = None;
        for id in Vec::from_iter(self.nodes.keys().copied()) {
            let Some(victims) = self.victims_on(id, shape) else { continue };
            let rank =
                (EvictionCost::of_work(&victims, self.view.now), self.nodes[&id].left.clone());
            if best.as_ref().is_none_or(|(best, ..)| rank < *best) {
                best = Some((rank, id, victims));
            }
        }
        let (_, id, victims) = best?;
        for victim in victims {
            self.take(victim);
        }
        let room = self.nodes.get_mut(&id)?;
        let placement =
            Placement::on(id, &room.usage, shape).filter(|it| room.has_left(&it.charge()))?;
        room.usage.add(&placement);
        room.charge(&placement);
        if let Some(inter_pod) = &mut self.inter_pod {
            inter_pod.add_member(shape, &room.node.spec);
        }
        Some(placement)
    }

    /// The borrowers that must leave for `shape` to fit, with the rest of their gangs.
    fn victims_on(&mut self, id: NodeId, shape: &Shape) -> Option<Vec<&'v Running>> {
        let view = self.view;
        let room = &self.nodes[&id];
        let card_mib = room.usage.cards.first().map_or(0, |card| card.memory_mib);
        if !room.has_left(&shape.charge_on(&room.usage.model, card_mib))
            || shape.constraints.check(&room.node.spec).is_err()
        {
            return None;
        }
        // The pods of a reservation that ends as this one starts must be gone by then too.
        let is_borrower = |running: &&Running| {
            running.is_evictable()
                && !self.taken.contains(&running.pod)
                && view.protected_until(running).is_none_or(|end| end <= self.reservation.start)
                && running
                    .meta
                    .attributes
                    .disruption_budget
                    .as_ref()
                    .is_none_or(|it| it.allowed > 0)
        };
        let mut borrowers: Vec<&Running> =
            view.allocations.on(id).iter().filter(is_borrower).collect();
        borrowers.sort_by_cached_key(|running| {
            (!running.gives_way(), EvictionCost::of_work(&view.with_its_gang(running), view.now))
        });
        let conflicting = match &mut self.inter_pod {
            Some(inter_pod) => conflicting_pods(inter_pod, shape, &room.node.spec, &borrowers)?,
            None => Vec::new(),
        };
        let victims = select_victims_after(
            room.usage.clone(),
            shape,
            &QueueUsage::default(),
            conflicting,
            borrowers,
        )?;
        Some(victims.into_iter().flat_map(|victim| view.with_its_gang(victim)).collect())
    }

    fn take(&mut self, victim: &'v Running) {
        if !self.taken.insert(victim.pod) {
            return;
        }
        self.victims.push(victim);
        if let Some(room) = self.nodes.get_mut(&victim.placement.node) {
            room.usage.remove(&victim.placement);
        }
        if let Some(inter_pod) = &mut self.inter_pod {
            self.view.count_pod(inter_pod, victim, -1);
        }
    }
}
