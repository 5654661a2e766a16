//! Which nodes keep each advance reservation.
//!
//! The choice is not stored. It follows from the nodes and their pods, so a reservation whose node
//! fails is on another at the next look.

mod admission;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::admission::offered_start;
use crate::advance::{AdvanceReservation, LEAD_TIME, may_borrow};
use crate::allocation::{Admission, Allocation, AllocationMeta};
use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::changes::NodeState;
use crate::node::{Capacity, NodeId};
use crate::placement::Placement;
use crate::reservation::Reservation;
use crate::time::Timestamp;
use crate::{HashMap, names};

/// Bounds the search for the earliest start.
const STARTS_TRIED: usize = 256;

/// Where one reservation is.
#[derive(Clone, Debug, Default)]
pub struct Room {
    pub members_by_node: BTreeMap<NodeId, u32>,
    /// How many members have no node.
    pub missing: u32,
}

/// In the order of the reservations that they were assigned for.
pub type Rooms = Vec<Room>;

/// A pod that no reservation can evict.
struct FixedPod<'a> {
    placement: &'a Placement,
    ends_at: Option<Timestamp>,
    /// Such as a DaemonSet's pod, which stays through maintenance.
    is_daemon: bool,
    reservation: Option<&'a str>,
}

struct Occupancy<'a> {
    node: &'a NodeState,
    fixed: Vec<FixedPod<'a>>,
    /// What the pods of each reservation have here.
    owned: BTreeMap<&'a str, Amounts>,
    lent_gpu_micros: i128,
}

impl Occupancy<'_> {
    fn fixed_at(&self, time: Timestamp) -> impl Iterator<Item = &FixedPod<'_>> {
        self.fixed.iter().filter(move |pod| pod.ends_at.is_none_or(|end| end > time))
    }

    /// The capacity that can be had at `time`. A card counts only if no fixed pod has a part of it.
    /// The pods of the reservations for which `is_counted` are left out.
    fn clearable_at(&self, time: Timestamp, is_counted: impl Fn(&str) -> bool) -> Amounts {
        let mut left = Capacity::of([&self.node.usage]).amounts;
        let mut slots = BTreeSet::new();
        for FixedPod { placement, .. } in
            self.fixed_at(time).filter(|pod| !pod.reservation.is_some_and(&is_counted))
        {
            left.add_all(&placement.resources, -1);
            slots.extend(placement.cards.iter().map(|card| card.slot));
        }
        left.add_gpus(&self.node.usage.model, -(slots.len() as i128) * MICROS_PER_GPU);
        left
    }

    fn can_keep(&self, reservation: &AdvanceReservation) -> bool {
        let spec = &self.node.spec;
        (reservation.nodes.is_empty() || reservation.nodes.contains(&spec.name))
            && (reservation.is_maintenance() || !spec.is_out_of_service())
            && (reservation.node_selector.iter()).all(|(key, it)| spec.labels.get(key) == Some(it))
    }

    /// How many members the reservation's own pods have begun to use.
    fn members_in_use(&self, reservation: &AdvanceReservation) -> u32 {
        let Some(owned) = self.owned.get(&*reservation.name) else { return 0 };
        let by_resource = reservation.resources.iter();
        let members = by_resource.map(|(name, each)| (owned.get(name) + each - 1) / each);
        members.fold(1, i128::max) as u32
    }
}

/// The nodes, as far as they matter to advance reservations.
pub struct Calendar<'a> {
    /// The nodes that are cheapest to clear come first.
    nodes: Vec<Occupancy<'a>>,
    now: Timestamp,
}

impl<'a> Calendar<'a> {
    pub fn new(
        nodes: &'a [NodeState],
        allocations: impl Iterator<Item = &'a Allocation>,
        holds: impl Iterator<Item = &'a Reservation>,
        now: Timestamp,
    ) -> Self {
        let empty = |node| Occupancy {
            node,
            fixed: Vec::new(),
            owned: BTreeMap::new(),
            lent_gpu_micros: 0,
        };
        let mut by_id: HashMap<NodeId, Occupancy> =
            nodes.iter().map(|node| (node.id, empty(node))).collect();
        let mut count = |meta: &'a AllocationMeta, placement: &'a Placement, ends_at| {
            let Some(node) = by_id.get_mut(&placement.node) else { return };
            if let Some(name) = &meta.advance_reservation {
                node.owned.entry(name).or_default().add_all(&placement.charge(), 1);
            }
            if may_borrow(meta.preemption, &meta.attributes) {
                node.lent_gpu_micros += placement.gpu_micros;
            } else {
                let is_daemon = meta.admission == Admission::Prebound && placement.cards.is_empty();
                node.fixed.push(FixedPod {
                    placement,
                    ends_at,
                    is_daemon,
                    reservation: meta.advance_reservation.as_deref(),
                });
            }
        };
        for allocation in allocations.filter(|allocation| allocation.grace_ends_at.is_none()) {
            // A pod that has overrun could end at any time.
            let ends_at = allocation.ends_at.filter(|end| *end >= now);
            count(&allocation.meta, &allocation.placement, ends_at);
        }
        for hold in holds.filter(|hold| hold.meta.advance_reservation.is_some()) {
            for placement in hold.placements() {
                count(&hold.meta, placement, None);
            }
        }
        let mut nodes: Vec<Occupancy> = by_id.into_values().collect();
        nodes.sort_unstable_by_key(|it| {
            (!it.node.spec.taints.is_empty(), it.lent_gpu_micros, &it.node.spec.name)
        });
        Self { nodes, now }
    }

    fn has_node(&self, name: &str) -> bool {
        self.nodes.iter().any(|it| it.node.spec.name == name)
    }

    /// `reservations` are oldest first. If not all can be kept, the oldest are.
    pub fn assign(&self, reservations: &[AdvanceReservation]) -> Rooms {
        let mut by_age: Vec<usize> = (0..reservations.len()).collect();
        by_age.retain(|at| reservations[*at].end() > self.now);
        let mut by_start = by_age.clone();
        by_start.sort_by_key(|at| {
            let it = &reservations[*at];
            (it.nodes.is_empty(), it.node_selector.is_empty(), it.start)
        });
        let rooms = self.assign_in_order(reservations, &by_start);
        if missing(&rooms) == 0 { rooms } else { self.assign_in_order(reservations, &by_age) }
    }

    fn assign_in_order(&self, reservations: &[AdvanceReservation], order: &[usize]) -> Rooms {
        let mut rooms = vec![Room::default(); reservations.len()];
        // For each node, the reservations that are on it, with their members.
        let mut booked: Vec<Vec<(&AdvanceReservation, u32)>> = vec![Vec::new(); self.nodes.len()];
        for &at in order {
            let reservation = &reservations[at];
            let room = &mut rooms[at];
            room.missing = reservation.count;
            for (node, on_node) in self.nodes.iter().zip(&mut booked) {
                let members = node.members_in_use(reservation);
                if members > 0 && node.can_keep(reservation) {
                    room.add(node, members);
                    on_node.push((reservation, members));
                }
            }
        }
        for &at in order {
            let reservation = &reservations[at];
            let room = &mut rooms[at];
            for (node, on_node) in self.nodes.iter().zip(&mut booked) {
                if room.missing == 0 {
                    break;
                }
                if !node.can_keep(reservation) {
                    continue;
                }
                let members = self.members_that_fit(reservation, node, on_node).min(room.missing);
                if members > 0 {
                    room.add(node, members);
                }
                // Maintenance closes its nodes even if something stays on them.
                if members > 0 || reservation.is_maintenance() {
                    on_node.push((reservation, members));
                }
            }
        }
        rooms
    }

    fn members_that_fit(
        &self,
        reservation: &AdvanceReservation,
        node: &Occupancy,
        booked: &[(&AdvanceReservation, u32)],
    ) -> u32 {
        let start = reservation.start.max(self.now);
        let mut overlapping = booked.iter().filter(|(other, _)| other.overlaps(reservation));
        if reservation.is_maintenance() {
            let is_clear = overlapping.all(|(other, _)| other.is_maintenance())
                && node.fixed_at(start).all(|pod| pod.is_daemon);
            return is_clear.into();
        }
        let mut left = node
            .clearable_at(start, |name| overlapping.clone().any(|(other, _)| *other.name == *name));
        for (other, members) in overlapping {
            if other.is_maintenance() {
                return 0;
            }
            let mut taken = other.resources.clone();
            // One reservation may ask for GPUs by model, and the other for any.
            let model = names::gpu_of_model(&node.node.usage.model);
            let gpus = taken.take(names::GPU).max(taken.take(&model));
            taken.add_gpus(&node.node.usage.model, gpus);
            left.add_all(&taken, -i128::from(*members));
        }
        let by_resource = reservation.resources.iter().map(|(name, each)| left.get(name) / each);
        by_resource.min().unwrap_or(0).clamp(0, u32::MAX.into()) as u32
    }

    /// The first start, from its own on, at which `new` could be kept beside `others` and would
    /// take nothing from them. `None` if there is no such start.
    pub fn earliest_start(
        &self,
        others: &[AdvanceReservation],
        new: &AdvanceReservation,
    ) -> Option<Timestamp> {
        let lead = if new.is_maintenance() { LEAD_TIME } else { Duration::ZERO };
        let fixed_ends =
            self.nodes.iter().flat_map(|node| &node.fixed).filter_map(|pod| pod.ends_at);
        let ends = others.iter().map(|other| other.end() + lead).chain(fixed_ends);
        let whole_seconds =
            ends.map(|end| Timestamp::from_millis(end.as_millis().next_multiple_of(1000)));
        let later: BTreeSet<Timestamp> = whole_seconds.filter(|end| *end > new.start).collect();
        let starts = later.iter().take(STARTS_TRIED).chain(later.last()).copied();

        let missing_before = missing(&self.assign(others));
        let mut all = others.to_vec();
        all.push(new.clone());
        [new.start].into_iter().chain(starts).find(|start| {
            all[others.len()].start = *start;
            let rooms = self.assign(&all);
            rooms[others.len()].missing == 0 && missing(&rooms) <= missing_before
        })
    }
}

impl Room {
    fn add(&mut self, node: &Occupancy, members: u32) {
        *self.members_by_node.entry(node.node.id).or_default() += members;
        self.missing = self.missing.saturating_sub(members);
    }
}

fn missing(rooms: &[Room]) -> u64 {
    rooms.iter().map(|room| u64::from(room.missing)).sum()
}
