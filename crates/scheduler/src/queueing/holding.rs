//! Which waiting groups may have room held, and whether those that have still should.
//!
//! Holds go in order of rank. While the first in line is denied one, so are all behind it, or small
//! groups would fill the bound for ever.

use berth_fairness::Line;
use berth_model::batch::{MayReserve, Directive};
use berth_model::changes::Changes;
use berth_model::pod::PodUid;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;

use super::Core;
use super::backlog::Turn;
use super::offer::Offer;

/// Refused turns that have waited long enough for a hold.
#[derive(Default)]
pub struct Hopefuls {
    pub line: Line<Turn>,
    /// It has asked, and no hold has ended since.
    pub denied: Option<Turn>,
}

impl Core {
    pub(super) fn take_in_holds(&mut self, changes: &Changes) {
        changes.removed_reservations.iter().for_each(|id| self.forget_hold(*id));
        for hold in &changes.holds {
            self.uncount_former(hold);
            self.queues.count_hold(hold, 1);
            self.backlog.set_hold(hold.id(), Some(hold.clone()));
        }
    }

    /// Whether a hold that kept ports or anti-affinity clear ends or moves. Ask before taking it in.
    pub(super) fn ends_hold_with_presences(&self, changes: &Changes) -> bool {
        let restated = changes.holds.iter().map(|hold| hold.id());
        let mut ids = changes.removed_reservations.iter().copied().chain(restated);
        ids.any(|id| self.backlog.holds.get(&id).is_some_and(|hold| !hold.member_attributes.is_empty()))
    }

    fn uncount_former(&mut self, hold: &Reservation) {
        if let Some(old) = self.backlog.holds.get(&hold.id()) {
            self.queues.count_hold(old, -1);
            if old.is_preemption != hold.is_preemption {
                self.hopefuls.denied = None;
            }
            self.parking.unpark(&Turn::Held(hold.id()));
        }
    }

    pub(super) fn forget_hold(&mut self, id: PodUid) {
        if let Some(hold) = self.backlog.holds.get(&id) {
            self.queues.count_hold(hold, -1);
            self.backlog.set_hold(id, None);
            self.withdraw(&Turn::Held(id));
            self.orders.remove(&Directive::EndHold(id));
            self.hopefuls.denied = None;
        }
    }

    pub(super) fn review_holds(&mut self) {
        let holds = self.backlog.holds.values();
        for (id, is_wanted) in
            holds.map(|hold| (hold.id(), self.is_wanted(hold))).collect::<Vec<_>>()
        {
            if is_wanted {
                self.orders.remove(&Directive::EndHold(id));
                self.line_up(&Turn::Held(id));
            } else {
                self.withdraw(&Turn::Held(id));
                self.orders.insert(Directive::EndHold(id));
            }
        }
    }

    fn is_wanted(&self, hold: &Reservation) -> bool {
        let gang =
            hold.terms.gang.as_ref().and_then(|key| Some((key, self.backlog.gangs.get(key)?)));
        let still_waits = |uid: PodUid| {
            self.backlog.waiting(uid).is_some_and(|(pod, _)| {
                pod.lane.binding.as_ref() == hold.terms.gang.as_ref().map(|key| &key.name)
                    && gang.map_or(Some(&*pod.lane.queue), |(_, gang)| gang.queue())
                        == Some(&*hold.queue)
            })
        };
        let namespace = self.backlog.waiting(hold.id()).map_or("", |(pod, _)| &pod.lane.namespace);
        gang.map_or(1, |(_, gang)| gang.need().max(1)) == hold.members.len()
            && hold.members.iter().all(|(uid, _)| still_waits(*uid))
            && self.queues.bar(&hold.queue, namespace).is_none()
    }

    /// When it will have waited long enough for a hold.
    pub(super) fn hold_due(&self, offer: &Offer) -> Millis {
        offer.since + self.queues.reserve_after(&offer.group.queue)
    }

    pub(super) fn may_reserve(&self, offer: &Offer) -> MayReserve {
        let first_other =
            || self.hopefuls.line.contenders().find(|(_, other)| **other != offer.turn);
        let is_next = self.hold_due(offer) <= self.now
            && !matches!(offer.turn, Turn::Backfill(_))
            && first_other().is_none_or(|(first, _)| offer.rank < first);
        if is_next { MayReserve::WithinBound } else { MayReserve::No }
    }

    /// Lets the first in line for a hold ask again, if it might now get one.
    pub(super) fn wake_first_hopeful(&mut self) {
        let first = self.hopefuls.line.contenders().next().map(|(_, turn)| turn.clone());
        if let Some(first) = first.filter(|first| Some(first) != self.hopefuls.denied.as_ref())
            && self.parking.unpark(&first)
        {
            self.line_up(&first);
        }
    }
}
