//! Which waiting groups may get a reservation, and which reservations are still needed.
//!
//! Reservations go in order of rank. While the first group is denied one, so are all groups behind
//! it, or small groups would fill the bound for ever.

use std::time::Duration;

use berth_fairness::{PendingQueue, Rank};
use berth_model::batch::{Directive, MayReserve};
use berth_model::changes::Changes;
use berth_model::pod::PodUid;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;

use super::Core;
use super::backlog::QueueItem;
use super::offer::Offer;
use super::turns::{VirtualTime, order};

/// The unschedulable items that have waited long enough for a reservation.
#[derive(Default)]
pub struct ReservationQueue {
    pub pending: PendingQueue<QueueItem>,
    /// The item that was last denied a reservation, if no reservation has ended since.
    pub denied: Option<QueueItem>,
}

/// How long a controller on Kubernetes has to replace a moved pod, once that should have stopped.
const SUCCESSOR_TIMEOUT: Duration = Duration::from_secs(60);

/// Until when a moved pod's place is kept for a successor.
fn successor_deadline(reservation: &Reservation) -> Option<Timestamp> {
    reservation.successors_shape().and(reservation.starts_at).map(|at| at + SUCCESSOR_TIMEOUT)
}

/// Where a waiting item stands.
struct Position<'c> {
    queue: &'c str,
    turn: VirtualTime,
    rank: Rank,
}

impl Position<'_> {
    fn is_before(&self, other: &Self) -> bool {
        if self.queue == other.queue {
            order(self.rank, self.turn) < order(other.rank, other.turn)
        } else {
            self.rank < other.rank
        }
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

    pub(super) fn successor_deadlines(&self) -> impl Iterator<Item = Timestamp> {
        self.backlog.reservations.values().filter_map(|reservation| successor_deadline(reservation))
    }

    fn is_needed(&self, reservation: &Reservation) -> bool {
        let is_moving =
            reservation.is_move() && self.backlog.is_terminating(reservation.first_pod());
        if is_moving || successor_deadline(reservation).is_some_and(|deadline| self.now < deadline)
        {
            return true;
        }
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

    fn position_of(&self, item: &QueueItem) -> Option<Position<'_>> {
        let (lane, key) = self.head_of(item)?;
        let queue = self.backlog.queue_of(lane);
        let turn = self.turns.of(queue, self.queues.person_of(queue, lane));
        Some(Position { queue, turn, rank: self.rank_in(self.backlog.gang_of(lane), key) })
    }

    /// The oldest item that wants a reservation, or a colleague's whose turn comes sooner.
    pub(super) fn next_to_reserve(&self) -> Option<&QueueItem> {
        let mut pending = self.reservation_queue.pending.iter().map(|(_, item)| item);
        let mut next = pending.next()?;
        let Some(mut best) = self.position_of(next).filter(|it| self.turns.is_shared(it.queue))
        else {
            return Some(next);
        };
        for item in pending {
            if let Some(other) =
                self.position_of(item).filter(|it| it.queue == best.queue && it.is_before(&best))
            {
                (next, best) = (item, other);
            }
        }
        Some(next)
    }

    /// Says of each offer whether it may get a reservation, and whose reservations it goes ahead of.
    pub(super) fn rank_against_reservations(&self, offers: &mut [Offer]) {
        let next = self.next_to_reserve();
        let next_position = next.and_then(|item| self.position_of(item));
        let movable = self
            .backlog
            .reservations
            .iter()
            .filter(|(_, it)| !it.is_preemption && self.turns.is_shared(&it.queue));
        let held = Vec::from_iter(
            movable.filter_map(|(id, _)| Some((*id, self.position_of(&QueueItem::Reserved(*id))?))),
        );
        for offer in offers.iter_mut().filter(|offer| offer.group.may_reserve == MayReserve::No) {
            let is_due = self.reservation_due(offer) <= self.now
                && !matches!(offer.item, QueueItem::Backfill(_));
            if !is_due && held.is_empty() {
                continue;
            }
            let queue = self.backlog.queue_of(&offer.lane);
            let offered = Position {
                queue,
                turn: self.turns.of(queue, self.queues.person_of(queue, &offer.lane)),
                rank: offer.rank,
            };
            let is_next = next == Some(&offer.item)
                || next_position.as_ref().is_none_or(|next| offered.is_before(next));
            if is_due && is_next {
                offer.group.may_reserve = MayReserve::WithinReservationPercent;
            }
            let passed = held.iter().filter(|(_, other)| {
                other.queue == queue && offered.turn < other.turn && offered.is_before(other)
            });
            offer.group.ahead_of = passed.map(|(id, _)| *id).collect();
        }
    }

    /// Lets the first item in the reservation queue ask again, if it might now succeed.
    pub(super) fn wake_next_to_reserve(&mut self) {
        if let Some(first) = self.next_to_reserve().cloned()
            && self.reservation_queue.denied.as_ref() != Some(&first)
            && self.parking.unpark(&first)
        {
            self.enqueue(&first);
        }
    }
}
