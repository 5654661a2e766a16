//! Applies an allocator's results for the batch in flight.

use std::hash::BuildHasher;
use std::time::Duration;

use berth_model::HashMap;
use berth_model::batch::{Directive, Group, GroupResult, MayReserve, ReservationNeed, WaitFor};
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason};

use super::backlog::QueueItem;
use super::offer::{InFlight, Offer};
use super::parking::Parked;
use super::{BATCH_SIZE_MIN, Core};

impl Core {
    /// Returns the pods that the allocator could not decide on, because some view was stale.
    pub(super) fn apply_results(&mut self, results: Vec<GroupResult>) -> Vec<PodUid> {
        match self.in_flight.take() {
            Some(InFlight::Offers(offers)) => return self.apply_group_results(offers, results),
            Some(InFlight::Directives(directives)) => {
                for (directive, result) in directives.iter().zip(results) {
                    if result == GroupResult::Done {
                        self.complete_directive(directive);
                    }
                }
            }
            None => {}
        }
        Vec::new()
    }

    fn apply_group_results(
        &mut self,
        offers: Vec<Offer>,
        results: Vec<GroupResult>,
    ) -> Vec<PodUid> {
        let mut stale = Vec::new();
        let mut placed = Vec::new();
        let mut useful = 0;
        for (offer, result) in offers.into_iter().zip(results) {
            let person = self.queues.person_of(&offer.group.queue, &offer.lane);
            self.turns.record_offer(&offer.group.queue, person);
            match result {
                GroupResult::Placed(uids) => {
                    useful += uids.len();
                    self.turns.record_start(&offer.group, person);
                    self.parking.change_count += 1;
                    self.reservation_queue.pending.remove(&offer.item);
                    self.queues.record_start(&offer.group.queue, offer.group.priority);
                    placed.extend(uids);
                }
                GroupResult::Done => {
                    useful += 1;
                    self.reservation_queue.pending.remove(&offer.item);
                }
                GroupResult::Unschedulable { wait_for, .. }
                    if matches!(offer.item, QueueItem::Backfill(_)) =>
                {
                    self.narrow_backfill(&offer, wait_for);
                }
                GroupResult::Unschedulable { .. } if self.parking.contains(&offer.item) => {}
                GroupResult::Unschedulable { wait_for, reason } => {
                    useful += 1;
                    self.park(offer, wait_for, reason);
                }
                GroupResult::Deferred => {}
                GroupResult::Retry => {
                    stale.extend(offer.group.members.iter().map(|member| member.uid))
                }
            }
        }
        // Waking comes after parking, since some refusals were made before these pods were placed.
        self.wake_constrained_by(&placed);
        for uid in placed {
            self.backlog.mark_placed(uid);
        }
        self.batch_size = (4 * useful).max(BATCH_SIZE_MIN).min(self.batch_size_max);
        stale
    }

    fn complete_directive(&mut self, directive: &Directive) {
        self.directives.remove(directive);
        match directive {
            Directive::EndReservation(id) => self.forget_reservation(*id),
            Directive::EvictBrokenGang(key) => {
                if let Some(gang) = self.backlog.gangs.get_mut(key) {
                    gang.resolve_loss();
                }
                self.backlog.changed.insert(QueueItem::Gang(key.clone()));
            }
            Directive::Drain(_) | Directive::ClearForMaintenance => {}
        }
    }

    /// A pod that seemed short enough for backfill was not, so only shorter pods are worth offering.
    fn narrow_backfill(&mut self, offer: &Offer, wait_for: WaitFor) {
        let member = &offer.group.members[0];
        let just_before_end =
            self.now + member.duration.unwrap_or_default() - Duration::from_millis(1);
        // If the pod would have ended in time, something other than its duration stops the lane.
        let until = wait_for.backfill_until.filter(|until| *until <= just_before_end);
        self.parking.narrow_backfill(member.lane, until);
        self.enqueue(&offer.item);
    }

    fn park(&mut self, offer: Offer, wait_for: WaitFor, reason: Option<Reason>) {
        let Offer { item, group, .. } = &offer;
        let explained_at_change = reason.is_some().then_some(self.parking.change_count);
        if let Some(reason) = reason {
            // A refusal for quota always has a reason, which must not outlast that refusal.
            let is_of_quota = matches!(reason.cause, Cause::QueueLimit | Cause::GuaranteedToOthers);
            self.parking.set_explained(item, !is_of_quota);
            self.set_group_reason(group, reason);
        }
        if wait_for.victims {
            let were_seen = wait_for.has_lower_priority_pods;
            self.queues.record_lower_priority_pods(&group.queue, group.priority, were_seen);
        }
        self.reservation_queue.pending.remove(item);
        let due = self.reservation_due(&offer);
        let mut wakes_at = wait_for.time;
        match wait_for.reservation {
            ReservationNeed::Wanted if due > self.now => {
                wakes_at = wakes_at.into_iter().chain([due]).min();
            }
            ReservationNeed::Wanted => {
                self.reservation_queue.pending.insert(item.clone(), offer.rank);
                if group.may_reserve != MayReserve::No && self.next_to_reserve() == Some(item) {
                    self.reservation_queue.denied = Some(item.clone());
                }
            }
            ReservationNeed::NotNeeded | ReservationNeed::Contended => {}
        }

        let shapes: HashMap<_, _> =
            group.members.iter().map(|member| (member.lane, member.shape.clone())).collect();
        let first = &group.members[0];
        let is_plain = matches!(item, QueueItem::Lane(_))
            && group.gang.is_none()
            && first.evictions == 0
            && !wait_for.quota
            && !wait_for.other_pods;
        let reservation = match item {
            QueueItem::Reserved(id) => self.backlog.reservations.get(id).cloned(),
            QueueItem::Lane(_) | QueueItem::Gang(_) | QueueItem::Backfill(_) => None,
        };
        let parked = Parked {
            fit_key_hash: is_plain.then(|| shapes.hasher().hash_one(first.shape.fit_key_ref())),
            wait_for,
            queue: group.queue.clone(),
            rank: offer.rank,
            shapes: shapes.into_values().collect(),
            min_charge: offer.min_charge(),
            reservation,
            queued_at: offer.queued_at,
            parked_at: self.now,
            explained_at_change,
            wakes_at,
        };
        self.ready.remove(item);
        self.parking.park(item.clone(), parked);
        if let QueueItem::Lane(lane) = item {
            self.enqueue(&QueueItem::Backfill(*lane));
        }
    }

    fn set_group_reason(&mut self, group: &Group, reason: Reason) {
        let Some(key) = group.gang.as_ref().filter(|_| group.min_members > 1) else {
            self.set_reason(group.members[0].lane, Some(reason));
            return;
        };
        let Some(gang) = self.backlog.gangs.get(key) else { return };
        let reason = Reason { message: format!("gang {key}: {}", reason.message), ..reason };
        let lanes: Vec<_> =
            self.backlog.unblocked_lanes(gang).map(|waiting| waiting.lane.id).collect();
        for lane in lanes {
            self.set_reason(lane, Some(reason.clone()));
        }
    }
}
