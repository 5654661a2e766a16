//! The advance reservations in an allocator's view, and what they mean for other pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::advance::{AdvanceReservation, NOTICE, may_borrow};
use berth_model::amounts::{Amounts, MICROS_PER_GPU};
use berth_model::calendar::{Calendar, Room, Rooms};
use berth_model::cards::WHOLE_MILLI;
use berth_model::changes::NodeState;
use berth_model::names;
use berth_model::node::{NodeId, NodeSpec};
use berth_model::shape::Shape;
use berth_model::taint::{Taint, TaintEffect};
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;

use super::View;
use crate::allocator::allocations::Running;

#[derive(Default)]
pub struct AdvanceReservations {
    /// Oldest first.
    pub all: Vec<AdvanceReservation>,
    /// Assigned when a batch first needs them.
    rooms: Option<Rooms>,
    /// While a group that may not borrow is decided: the most that is reserved on each node at once.
    hidden: BTreeMap<NodeId, Amounts>,
    /// The nodes that are closed for maintenance, each with its spec as the ledger has it.
    closed: BTreeMap<NodeId, Arc<NodeSpec>>,
}

impl AdvanceReservations {
    pub fn named(&self, name: &str) -> Option<&AdvanceReservation> {
        self.all.iter().find(|reservation| *reservation.name == *name)
    }

    /// Each reservation with its room. Empty until [`View::assign_rooms`] has run in this batch.
    pub fn with_rooms(&self) -> impl Iterator<Item = (&AdvanceReservation, &Room)> {
        self.all.iter().zip(self.rooms.iter().flatten())
    }

    pub fn is_hidden_on(&self, node: NodeId) -> bool {
        self.hidden.contains_key(&node)
    }

    pub fn hidden_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.hidden.keys().copied()
    }

    pub fn closed_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.closed.keys().copied()
    }

    pub(super) fn forget_rooms(&mut self) {
        self.rooms = None;
    }

    pub(super) fn forget_node(&mut self, node: NodeId) {
        self.closed.remove(&node);
    }
}

impl View {
    pub fn assign_rooms(&mut self) {
        if self.advance.rooms.is_none() {
            let allocations = self.allocations.all().map(|running| &*running.allocation);
            let holds = self.reservations.all().map(Arc::as_ref);
            let calendar = Calendar::new(self.planner.nodes(), allocations, holds, self.now);
            self.advance.rooms = Some(calendar.assign(&self.advance.all));
            self.effort += self.planner.nodes().len();
        }
    }

    /// Nobody may evict a busy pod from its advance reservation before the reservation's end.
    pub fn protected_until(&self, running: &Running) -> Option<Timestamp> {
        let reservation = self.advance.named(running.meta.advance_reservation.as_ref()?)?;
        Some(reservation.end()).filter(|end| *end > self.now)
    }

    /// Whether a pod must stay out of reserved room: it might not be gone when the room is needed.
    pub fn must_avoid_rooms(&self, shape: &Shape) -> bool {
        let gone_at = self.now + self.grace_of(shape.preemption) + NOTICE;
        self.advance.all.iter().filter(|reservation| reservation.end() > self.now).any(
            |reservation| {
                !may_borrow(shape.preemption, &shape.attributes)
                    || (!reservation.is_maintenance()
                        && self.now < reservation.start
                        && reservation.start <= gone_at)
            },
        )
    }

    /// Shows the planner all reserved room as in use, until [`Self::show_rooms`].
    pub fn hide_rooms(&mut self) {
        self.assign_rooms();
        let mut by_node: BTreeMap<NodeId, Vec<(&AdvanceReservation, u32)>> = BTreeMap::new();
        for (reservation, room) in self.advance.with_rooms() {
            for (node, members) in &room.members_by_node {
                by_node.entry(*node).or_default().push((reservation, *members));
            }
        }
        let peak_on = |(id, booked): (NodeId, Vec<_>)| {
            Some((id, peak(&self.planner.node(id)?.usage, &booked)))
        };
        self.advance.hidden = by_node.into_iter().filter_map(peak_on).collect();
        for node in Vec::from_iter(self.advance.hidden_nodes()) {
            self.hide_reserved(node);
        }
    }

    pub fn show_rooms(&mut self) {
        for node in std::mem::take(&mut self.advance.hidden).into_keys() {
            self.hide_reserved(node);
        }
    }

    /// A node's usage with only its fixed pods and its hidden room. The room takes the cards that
    /// are lent already, so that the free ones are left.
    pub(super) fn usage_with_hidden_room(&self, node: &NodeState) -> Option<NodeUsage> {
        let mut room = self.advance.hidden.get(&node.id)?.clone();
        let actual = self.actual_usage(node);
        let mut usage = actual.clone();
        for running in self.allocations.on(node.id) {
            if running.is_terminating
                || may_borrow(running.meta.preemption, &running.meta.attributes)
            {
                usage.remove(&running.placement);
            }
        }
        let cards = room.take(names::GPU).unsigned_abs().div_ceil(MICROS_PER_GPU as u128);
        let mut slots: Vec<usize> = (0..usage.cards.len()).collect();
        slots.retain(|slot| usage.cards[*slot].present && usage.cards[*slot].is_idle());
        slots.sort_by_key(|slot| actual.cards[*slot].is_idle());
        for slot in slots.into_iter().take(cards as usize) {
            usage.cards[slot].used.milli = WHOLE_MILLI.into();
            usage.cards[slot].used.whole = 1;
        }
        for (resource, amount) in room.iter() {
            let free = usage.free(resource).unwrap_or(0).max(0);
            usage.used.add(resource, amount.min(free));
        }
        Some(usage)
    }

    /// A taint closes a node on every path by which a pod can get room.
    pub(super) fn taint_for_maintenance(&mut self) {
        let mut due: BTreeMap<&str, &str> = BTreeMap::new();
        for reservation in
            self.advance.all.iter().filter(|it| it.is_maintenance() && it.is_needed_at(self.now))
        {
            due.extend(reservation.nodes.iter().map(|node| (node.as_str(), &*reservation.name)));
        }
        if due.is_empty() && self.advance.closed.is_empty() {
            return;
        }
        let mut changed = Vec::new();
        for node in self.planner.nodes() {
            let spec = match (due.get(&*node.spec.name), self.advance.closed.contains_key(&node.id))
            {
                (Some(name), false) => {
                    self.advance.closed.insert(node.id, node.spec.clone());
                    let mut spec = NodeSpec::clone(&node.spec);
                    let key = names::MAINTENANCE_TAINT.to_owned();
                    spec.taints.push(Taint {
                        key,
                        value: (*name).to_owned(),
                        effect: TaintEffect::NoSchedule,
                    });
                    Some(Arc::new(spec))
                }
                (None, true) => self.advance.closed.remove(&node.id),
                _ => None,
            };
            changed.extend(spec.map(|spec| NodeState { spec, ..node.clone() }));
        }
        for node in changed {
            self.empty_cluster = None;
            self.fits_when_empty.clear();
            self.update_restrictions(&node);
            self.planner.set_node(node);
        }
    }

    /// The reservations whose room is on any of `nodes`.
    pub fn advance_reservations_on(
        &self,
        nodes: &BTreeSet<NodeId>,
    ) -> impl Iterator<Item = &AdvanceReservation> {
        let on_nodes = self
            .advance
            .with_rooms()
            .filter(|(_, room)| room.members_by_node.keys().any(|node| nodes.contains(node)));
        on_nodes.map(|(reservation, _)| reservation)
    }
}

/// The most that `booked` needs of one node at any time.
fn peak(node: &NodeUsage, booked: &[(&AdvanceReservation, u32)]) -> Amounts {
    let mut peak = Amounts::default();
    for (first, _) in booked {
        let mut at_once = Amounts::default();
        for (other, members) in booked.iter().filter(|(other, _)| other.is_needed_at(first.start)) {
            at_once.add_all(&other.member_on(node), (*members).into());
        }
        peak.raise_to(&at_once);
    }
    peak
}
