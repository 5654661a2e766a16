//! Which waiting groups may get a reservation, and which reservations are still needed.
//!
//! Reservations go in order of rank. While the first group is denied one, so are all groups behind
//! it, or small groups would fill the bound for ever.

use berth_fairness::PendingQueue;
use berth_model::batch::{Directive, MayReserve};
use berth_model::changes::Changes;
use berth_model::pod::PodUid;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;

use super::Core;
use super::backlog::QueueItem;
use super::offer::Offer;

/// The unschedulable items that have waited long enough for a reservation.
#[derive(Default)]
pub struct ReservationQueue {
    pub pending: PendingQueue<QueueItem>,
    /// The item that was last denied a reservation, if no reservation has ended since.
    pub denied: Option<QueueItem>,
}

impl ReservationQueue {
    pub fn first(&self) -> Option<&QueueItem> {
        self.pending.iter().next().map(|(_, item)| item)
    }
}

impl Core {
    pub(super) fn apply_reservations(&mut self, changes: &Changes) {
        for id in &changes.removed_reservations {
            self.forget_reservation(*id);
        }
        for reservation in &changes.reservations {
            let id = reservation.id();
            if let Some(old) = self.backlog.reservations.get(&id) {
                self.queues.remove_reservation(old);
                if old.is_preemption != reservation.is_preemption {
                    self.reservation_queue.denied = None;
                }
                self.parking.unpark(&QueueItem::Reserved(id));
            }
            self.queues.add_reservation(reservation);
            self.backlog.set_reservation(id, Some(reservation.clone()));
        }
    }

    /// Whether `changes`, not yet applied, end or move a reservation that kept ports or
    /// anti-affinity clear.
    pub(super) fn lifts_inter_pod_reservation(&self, changes: &Changes) -> bool {
        let updated = changes.reservations.iter().map(|reservation| reservation.id());
        let ids = changes.removed_reservations.iter().copied().chain(updated);
        ids.filter_map(|id| self.backlog.reservations.get(&id))
            .any(|reservation| !reservation.member_attributes.is_empty())
    }

    pub(super) fn forget_reservation(&mut self, id: ReservationId) {
        if let Some(reservation) = self.backlog.reservations.get(&id) {
            self.queues.remove_reservation(reservation);
            self.backlog.set_reservation(id, None);
            self.withdraw(&QueueItem::Reserved(id));
            self.directives.remove(&Directive::EndReservation(id));
            self.reservation_queue.denied = None;
        }
    }

    pub(super) fn reconcile_reservations(&mut self) {
        let reservations = self.backlog.reservations.iter();
        let needed: Vec<_> =
            reservations.map(|(id, reservation)| (*id, self.is_needed(reservation))).collect();
        for (id, is_needed) in needed {
            if is_needed {
                self.directives.remove(&Directive::EndReservation(id));
                self.enqueue(&QueueItem::Reserved(id));
            } else {
                self.withdraw(&QueueItem::Reserved(id));
                self.directives.insert(Directive::EndReservation(id));
            }
        }
    }

    fn is_needed(&self, reservation: &Reservation) -> bool {
        let gang_key = reservation.meta.gang.as_ref();
        let gang = gang_key.and_then(|key| self.backlog.gangs.get(key));
        let still_waits = |uid: PodUid| {
            self.backlog.waiting(uid).is_some_and(|(pod, _)| {
                let queue = gang.map_or(Some(&*pod.lane.queue), |gang| gang.queue());
                pod.lane.binding.as_ref() == gang_key.map(|key| &key.name)
                    && queue == Some(&*reservation.queue)
                    && pod.lane.shape.blocker.is_none()
            })
        };
        let first_pod = self.backlog.waiting(reservation.first_pod());
        let namespace = first_pod.map_or("", |(pod, _)| &pod.lane.namespace);
        gang.map_or(1, |gang| gang.missing_members().max(1)) == reservation.members.len()
            && reservation.members.iter().all(|(uid, _)| still_waits(*uid))
            && self.queues.blocker(&reservation.queue, namespace).is_none()
    }

    /// When the offered group will have waited long enough for a reservation.
    pub(super) fn reservation_due(&self, offer: &Offer) -> Timestamp {
        offer.queued_at + self.queues.reserve_after(&offer.group.queue)
    }

    pub(super) fn may_reserve(&self, offer: &Offer) -> MayReserve {
        let first_other =
            || self.reservation_queue.pending.iter().find(|(_, other)| **other != offer.item);
        let is_next = self.reservation_due(offer) <= self.now
            && !matches!(offer.item, QueueItem::Backfill(_))
            && first_other().is_none_or(|(first, _)| offer.rank < first);
        if is_next { MayReserve::WithinReservationPercent } else { MayReserve::No }
    }

    /// Lets the first item in the reservation queue ask again, if it might now succeed.
    pub(super) fn wake_next_to_reserve(&mut self) {
        if let Some(first) = self.reservation_queue.first().cloned()
            && self.reservation_queue.denied.as_ref() != Some(&first)
            && self.parking.unpark(&first)
        {
            self.enqueue(&first);
        }
    }
}
