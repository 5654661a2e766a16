//! The reservations in an allocator's view, indexed by id, pod and node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use berth_model::allocation::{Admission, Allocation};
use berth_model::batch::Group;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;

#[derive(Default)]
pub struct Reservations {
    by_id: BTreeMap<ReservationId, Arc<Reservation>>,
    by_pod: HashMap<PodUid, Arc<Reservation>>,
    by_node: BTreeMap<NodeId, Vec<Arc<Reservation>>>,
    /// The few reservations that have [`Reservation::member_attributes`].
    with_attributes: BTreeSet<ReservationId>,
}

pub fn nodes_of(reservation: &Reservation) -> BTreeSet<NodeId> {
    reservation.placements().map(|placement| placement.node).collect()
}

/// Whether `allocation` was let into reserved capacity after `reservation` was made.
fn borrows_from(allocation: &Allocation, reservation: &Reservation) -> bool {
    let may_borrow = match allocation.meta.admission {
        Admission::Backfill => true,
        Admission::Override => !reservation.is_preemption,
        Admission::Placed | Admission::Prebound => false,
    };
    may_borrow && allocation.started_at >= reservation.created_at
}

/// Whether `allocation`, which is on a node of `reservation`, must end before the reservation starts.
pub fn is_awaited(allocation: &Allocation, reservation: &Reservation) -> bool {
    // A move awaits only the runs that it evicted, and such a pod may have started again.
    let is_same_run = !reservation.is_move() || allocation.grace_ends_at.is_some();
    (is_same_run && reservation.awaited_pods.contains(&allocation.pod))
        || borrows_from(allocation, reservation)
}

/// When `allocation` counts as having overrun, if it is backfill in `reservation`.
pub fn overruns_at(allocation: &Allocation, reservation: &Reservation) -> Option<Timestamp> {
    /// A pod that ends on time may be reported a moment late.
    const SLACK: Duration = Duration::from_secs(1);
    let is_backfill = allocation.meta.admission == Admission::Backfill
        && borrows_from(allocation, reservation)
        && reservation.placements().any(|placement| placement.node == allocation.placement.node);
    allocation.ends_at.filter(|_| is_backfill).map(|ends_at| ends_at + SLACK)
}

impl Reservations {
    /// No reservation with the same id may be present.
    pub fn insert(&mut self, reservation: Arc<Reservation>) {
        for (pod, _) in &reservation.members {
            self.by_pod.insert(*pod, reservation.clone());
        }
        for node in nodes_of(&reservation) {
            self.by_node.entry(node).or_default().push(reservation.clone());
        }
        if !reservation.member_attributes.is_empty() {
            self.with_attributes.insert(reservation.id());
        }
        self.by_id.insert(reservation.id(), reservation);
    }

    pub fn remove(&mut self, id: ReservationId) -> Option<Arc<Reservation>> {
        let reservation = self.by_id.remove(&id)?;
        self.with_attributes.remove(&id);
        for (pod, _) in &reservation.members {
            self.by_pod.remove(pod);
        }
        for node in nodes_of(&reservation) {
            let on_node = self.by_node.entry(node).or_default();
            on_node.retain(|other| other.id() != id);
            if on_node.is_empty() {
                self.by_node.remove(&node);
            }
        }
        Some(reservation)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.by_id.values()
    }

    pub fn of(&self, pod: PodUid) -> Option<&Arc<Reservation>> {
        self.by_pod.get(&pod)
    }

    pub fn on(&self, node: NodeId) -> &[Arc<Reservation>] {
        self.by_node.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Other groups' reservations whose ports and anti-affinity `group` must keep clear of.
    pub fn constraining(&self, group: &Group) -> Vec<&Reservation> {
        let is_for_group = |id: ReservationId| {
            group.members.iter().any(|member| ReservationId::for_group(member.uid) == id)
        };
        let others = self.with_attributes.iter().filter(|id| !is_for_group(**id));
        others.map(|id| &*self.by_id[id]).collect()
    }

    pub fn with_attributes(&self) -> Vec<&Reservation> {
        self.with_attributes.iter().map(|id| &*self.by_id[id]).collect()
    }

    /// The place of a moved pod of Kubernetes, which `group` can take as the pod's successor.
    pub fn inherited_by(&self, group: &Group) -> Option<&Arc<Reservation>> {
        let [member] = &group.members[..] else { return None };
        if !member.shape.preemption.is_movable || group.gang.is_some() {
            return None;
        }
        self.all().find(|reservation| {
            reservation.queue == group.queue
                && reservation.successors_shape().is_some_and(|shape| {
                    shape.fit_key_ref() == member.shape.fit_key_ref()
                        && shape.attributes.namespace == member.shape.attributes.namespace
                })
        })
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.by_node.keys().copied()
    }
}
