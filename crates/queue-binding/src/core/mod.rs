//! The deciding part of queue-binding: order, gangs, and what waits for what.
//!
//! One batch is out at a time, and holds the best-ranked groups in order, so nothing ranked lower
//! overtakes a group that an allocator has not refused.

mod backlog;
mod offer;
mod parking;
mod review;
mod standing;

use std::collections::BTreeMap;

use berth_fairness::Line;
use berth_model::{Batch, Cause, Changes, HashMap, LaneId, PodUid, Reason, Verdict};

use self::backlog::{Backlog, Turn};
use self::offer::Offer;
use self::parking::Parking;
use self::standing::Queues;

/// Batches start this small and grow while they are of use, so that one freed card does not send
/// a thousand pods to be refused.
const BATCH_SIZE_MIN: usize = 32;

pub enum Event {
    Changed(Changes),
    /// A batch can be sent.
    Ready,
    /// One verdict for each group of the batch that is out.
    Answered(Vec<Verdict>),
    /// The batch may or may not have been placed; the ledger will tell.
    Unanswered,
    /// Time to bring the numbers in up to this many reasons up to date.
    Refresh(usize),
}

pub enum Effect {
    Place(Batch),
    /// `None` clears a lane's reason.
    Explain(BTreeMap<LaneId, Option<Reason>>),
    /// The view of these pods may be wrong.
    Reread(Vec<PodUid>),
}

#[derive(Default)]
pub struct Core {
    backlog: Backlog,
    queues: Queues,
    line: Line<Turn>,
    parking: Parking,
    reasons: HashMap<LaneId, Reason>,
    unsaid_reasons: BTreeMap<LaneId, Option<Reason>>,
    /// The groups of the batch that is out.
    offers: Option<Vec<Offer>>,
    /// Changes heard while it is out. They are taken in after its verdicts, so that they wake what
    /// it parks.
    deferred: Vec<Changes>,
    batch_size: usize,
    batch_size_max: usize,
}

impl Core {
    pub fn new(batch_size_max: usize) -> Self {
        Self { batch_size: BATCH_SIZE_MIN.min(batch_size_max), batch_size_max, ..Self::default() }
    }

    /// If not, it has no use for news of nodes.
    pub fn has_parked(&self) -> bool {
        !self.parking.is_empty()
    }

    pub fn waiting_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.backlog.lanes.keys().copied()
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        let mut effects = Vec::new();
        match event {
            Event::Changed(changes) => self.deferred.push(changes),
            Event::Ready if self.offers.is_none() => {
                effects.extend(self.next_batch().map(Effect::Place))
            }
            Event::Answered(verdicts) => {
                effects.extend(self.take_verdicts(verdicts).map(Effect::Reread))
            }
            Event::Unanswered => {
                (self.offers, self.batch_size) = (None, BATCH_SIZE_MIN.min(self.batch_size_max))
            }
            Event::Refresh(most) if self.offers.is_none() => {
                self.parking.refresh(most).iter().for_each(|turn| self.line_up(turn));
            }
            Event::Ready | Event::Refresh(_) => {}
        }
        if self.offers.is_none() {
            self.review_changed();
            for changes in std::mem::take(&mut self.deferred) {
                self.take_in(changes);
            }
        }
        if !self.unsaid_reasons.is_empty() {
            effects.push(Effect::Explain(std::mem::take(&mut self.unsaid_reasons)));
        }
        effects
    }

    fn take_in(&mut self, changes: Changes) {
        if changes.reset {
            *self = Self::new(self.batch_size_max);
        }
        self.parking.stirred |= changes.stirred;
        // Before the review, which withdraws any of them that these same changes bar.
        self.parking.wake(&changes).iter().for_each(|turn| self.line_up(turn));

        let mut restated = !changes.removed_queues.is_empty();
        changes.removed_queues.iter().for_each(|name| drop(self.queues.0.remove(name)));
        for queue in changes.queues {
            restated |= self.queues.0.get(&queue.name) != Some(&queue.spec);
            self.queues.0.insert(queue.name, queue.spec);
        }
        if restated {
            self.backlog.set_priority_caps(self.queues.priority_caps());
        }
        let removed = changes.removed_bindings.into_iter().map(|key| (key, None));
        for (key, binding) in removed
            .chain(changes.bindings.into_iter().map(|binding| (binding.key.clone(), Some(binding))))
        {
            let gang = self.backlog.set_binding(key, binding);
            gang.lanes.iter().for_each(|lane| self.parking.forget(&Turn::Lane(*lane)));
        }
        changes.removed_pods.into_iter().for_each(|uid| self.backlog.remove_pod(uid));
        changes.pods.into_iter().for_each(|pod| self.backlog.set_pod(pod));
        if restated {
            self.parking.forget_all();
            self.backlog.mark_all_changed();
        }
        self.review_changed();
    }

    /// Gives the pods that an allocator could not decide on.
    fn take_verdicts(&mut self, verdicts: Vec<Verdict>) -> Option<Vec<PodUid>> {
        let (mut doubted, mut useful) = (Vec::new(), 0);
        for (offer, verdict) in self.offers.take()?.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Placed(uids) => {
                    useful += uids.len();
                    self.parking.stirred = true;
                    uids.into_iter().for_each(|uid| self.backlog.mark_placed(uid));
                }
                Verdict::Refused { .. } if self.parking.holds(&offer.turn) => {}
                Verdict::Refused { wait_for, reason } => {
                    useful += 1;
                    if let Some(reason) = reason {
                        // A limit's reason always comes, and must not outlast the limit's refusal.
                        self.parking.set_explained(&offer.turn, reason.cause != Cause::QueueLimit);
                        self.explain_turn(&offer.turn, reason);
                    }
                    self.line.leave(&offer.turn);
                    self.parking.park(offer.turn.clone(), offer.parked(wait_for));
                }
                Verdict::Retry => doubted.extend(offer.members.iter().map(|member| member.uid)),
            }
        }
        self.batch_size = (4 * useful).max(BATCH_SIZE_MIN).min(self.batch_size_max);
        (!doubted.is_empty()).then_some(doubted)
    }

    fn set_reason(&mut self, lane: LaneId, reason: Option<Reason>) {
        if self.reasons.get(&lane) != reason.as_ref() {
            match &reason {
                Some(reason) => self.reasons.insert(lane, reason.clone()),
                None => self.reasons.remove(&lane),
            };
            self.unsaid_reasons.insert(lane, reason);
        }
    }
}
