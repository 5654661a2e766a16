//! Takes in an allocator's answer.

use std::hash::BuildHasher;

use berth_model::batch::{ReservationNeed, MayReserve, Directive, GroupResult, WaitFor};
use berth_model::pod::PodUid;
use berth_model::reason::{Cause, Reason};
use berth_model::HashMap;

use super::backlog::Turn;
use super::offer::{Offer, Sent};
use super::parking::Parked;
use super::{BATCH_SIZE_MIN, Core};

impl Core {
    /// Gives the pods that an allocator could not decide on.
    pub(super) fn take_verdicts(&mut self, verdicts: Vec<GroupResult>) -> Option<Vec<PodUid>> {
        let offers = match self.sent.take()? {
            Sent::Offers(offers) => offers,
            Sent::Orders(orders) => {
                let done =
                    orders.iter().zip(verdicts).filter(|(_, verdict)| *verdict == GroupResult::Done);
                done.for_each(|(order, _)| self.order_is_done(order));
                return None;
            }
        };
        let (mut doubted, mut useful) = (Vec::new(), 0);
        let mut placed = Vec::new();
        for (offer, verdict) in offers.into_iter().zip(verdicts) {
            match verdict {
                GroupResult::Placed(uids) => {
                    useful += uids.len();
                    self.parking.stirs += 1;
                    self.hopefuls.line.leave(&offer.turn);
                    self.queues.note_priority(&offer.group.queue, offer.group.priority);
                    placed.extend(uids);
                }
                GroupResult::Done => {
                    useful += 1;
                    self.hopefuls.line.leave(&offer.turn);
                }
                GroupResult::Refused { wait_for, .. } if matches!(offer.turn, Turn::Backfill(_)) => {
                    self.narrow_backfill(&offer, wait_for);
                }
                GroupResult::Refused { .. } if self.parking.holds(&offer.turn) => {}
                GroupResult::Refused { wait_for, reason } => {
                    useful += 1;
                    self.park(offer, wait_for, reason);
                }
                GroupResult::Deferred => {}
                GroupResult::Retry => {
                    doubted.extend(offer.group.members.iter().map(|member| member.uid))
                }
            }
        }
        // After the refusals, some of which were made before these pods were placed.
        self.wake_neighbours_of(&placed);
        for uid in placed {
            self.backlog.mark_placed(uid);
        }
        self.batch_size = (4 * useful).max(BATCH_SIZE_MIN).min(self.batch_size_max);
        (!doubted.is_empty()).then_some(doubted)
    }

    fn order_is_done(&mut self, order: &Directive) {
        self.orders.remove(order);
        match order {
            Directive::EndHold(id) => self.forget_hold(*id),
            Directive::ReleaseGang(key) => {
                self.backlog.gangs.get_mut(key).into_iter().for_each(|gang| gang.settle_loss());
                self.backlog.changed.insert(Turn::Gang(key.clone()));
            }
            Directive::Drain(_) => {}
        }
    }

    /// A pod that seemed short enough was not, so only shorter ones are worth offering.
    fn narrow_backfill(&mut self, offer: &Offer, wait_for: WaitFor) {
        let member = &offer.group.members[0];
        let shorter = (self.now + member.duration.unwrap_or(0)).saturating_sub(1);
        // If it should have fitted, something else than its length stops it.
        let until = wait_for.backfill_until.filter(|until| *until <= shorter);
        self.parking.narrow_backfill(member.lane, until);
        self.line_up(&offer.turn);
    }

    fn park(&mut self, offer: Offer, wait_for: WaitFor, reason: Option<Reason>) {
        let (turn, group) = (&offer.turn, &offer.group);
        let explained_at = reason.is_some().then_some(self.parking.stirs);
        if let Some(reason) = reason {
            // A quota's reason always comes, and must not outlast the quota's refusal.
            let is_of_quota = matches!(reason.cause, Cause::QueueLimit | Cause::GuaranteedToOthers);
            self.parking.set_explained(turn, !is_of_quota);
            self.explain_group(group, reason);
        }
        if wait_for.victims {
            self.queues.note_outranking(&group.queue, group.priority, wait_for.has_lower_priority_pods);
        }
        self.hopefuls.line.leave(turn);
        let (due, mut wakes) = (self.hold_due(&offer), wait_for.time);
        match wait_for.hold {
            ReservationNeed::Wanted if due > self.now => wakes = wakes.into_iter().chain([due]).min(),
            ReservationNeed::Wanted => {
                self.hopefuls.line.enter(turn.clone(), offer.rank);
                let is_first =
                    self.hopefuls.line.contenders().next().is_some_and(|(_, first)| first == turn);
                if is_first && group.may_reserve != MayReserve::No {
                    self.hopefuls.denied = Some(turn.clone());
                }
            }
            ReservationNeed::Needless | ReservationNeed::Crowded => {}
        }

        let shapes: HashMap<_, _> =
            group.members.iter().map(|own| (own.lane, own.shape.clone())).collect();
        let is_plain = matches!(turn, Turn::Lane(_))
            && group.gang.is_none()
            && group.members[0].evictions == 0
            && !wait_for.quota
            && !wait_for.neighbours;
        let parked = Parked {
            likeness: is_plain.then(|| shapes.hasher().hash_one(&group.members[0].shape)),
            wait_for,
            queue: group.queue.clone(),
            rank: offer.rank,
            shapes: shapes.into_values().collect(),
            ask: offer.ask(),
            hold: if let Turn::Held(id) = turn {
                self.backlog.holds.get(id).cloned()
            } else {
                None
            },
            since: offer.since,
            at: self.now,
            explained_at,
            wakes,
        };
        self.lines.leave(turn);
        self.parking.park(turn.clone(), parked);
        if let Turn::Lane(lane) = turn {
            self.line_up(&Turn::Backfill(*lane));
        }
    }
}
