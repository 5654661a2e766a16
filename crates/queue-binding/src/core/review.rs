//! Works out, for a lane or gang that has changed, whether it is barred or takes a turn.

use std::sync::Arc;

use berth_model::{BindingKey, Cause, LaneId, Reason};

use super::Core;
use super::backlog::{Gang, Turn, WaitingLane};
use super::standing::incomplete;

/// Whether an allocator gave this cause, so that it stands until an allocator says otherwise.
fn is_about_room(cause: Cause) -> bool {
    !matches!(
        cause,
        Cause::QueueNotFound
            | Cause::QueueNotAllowed
            | Cause::QueueClosed
            | Cause::BindingNotFound
            | Cause::GangIncomplete
            | Cause::UnsupportedConstraint
            | Cause::SchedulingGated
    )
}

impl Core {
    pub(super) fn review_changed(&mut self) {
        for lane in std::mem::take(&mut self.backlog.emptied_lanes) {
            self.withdraw(&Turn::Lane(lane));
            self.set_reason(lane, None);
        }
        for turn in std::mem::take(&mut self.backlog.changed) {
            match turn {
                Turn::Lane(id) => {
                    let Some(WaitingLane { lane, .. }) = self.backlog.lanes.get(&id) else {
                        continue;
                    };
                    let bar = lane
                        .shape
                        .blocker
                        .clone()
                        .or_else(|| self.queues.bar(&lane.queue, &lane.namespace));
                    self.review_lane(id, bar, true);
                }
                Turn::Gang(key) => self.review_gang(&key),
            }
        }
    }

    fn review_gang(&mut self, key: &Arc<BindingKey>) {
        let turn = Turn::Gang(key.clone());
        self.withdraw(&turn);
        self.backlog.forget_gang_if_empty(key);
        let Some(gang) = self.backlog.gangs.get(key).filter(|gang| !gang.lanes.is_empty()) else {
            return;
        };

        let blocker = |id: &LaneId| self.backlog.lanes[id].lane.shape.blocker.as_ref();
        let ready: usize = self.free_lanes(gang).map(|waiting| waiting.pods.len()).sum();
        let bar = self.queues.bar_gang(key, gang);
        let bar = bar.or_else(|| {
            (ready < gang.need())
                .then(|| incomplete(key, gang, ready, gang.lanes.iter().find_map(blocker)))
        });
        // Once one more member is enough, each can go on its own.
        let goes_together = gang.need() > 1;
        let lanes: Vec<_> =
            gang.lanes.iter().map(|id| (*id, blocker(id).or(bar.as_ref()).cloned())).collect();
        for (lane, bar) in lanes {
            self.review_lane(lane, bar, !goes_together);
        }
        if goes_together && bar.is_none() {
            self.line_up(&turn);
        }
    }

    fn review_lane(&mut self, id: LaneId, bar: Option<Reason>, takes_own_turn: bool) {
        let turn = Turn::Lane(id);
        if bar.is_none() && takes_own_turn {
            self.line_up(&turn)
        } else {
            self.withdraw(&turn)
        }
        if bar.is_some() || self.reasons.get(&id).is_some_and(|reason| !is_about_room(reason.cause))
        {
            self.set_reason(id, bar);
        }
    }

    fn withdraw(&mut self, turn: &Turn) {
        self.line.leave(turn);
        self.parking.forget(turn);
    }

    /// Puts a turn that is not barred in line, at the rank of its first pod, unless it is parked.
    pub(super) fn line_up(&mut self, turn: &Turn) {
        if !self.parking.holds(turn)
            && let Some(rank) = self.rank_of(turn)
        {
            self.line.enter(turn.clone(), rank);
        }
    }

    /// A gang's lanes whose pods have no blocker of their own.
    pub(super) fn free_lanes<'a>(
        &'a self,
        gang: &'a Gang,
    ) -> impl Iterator<Item = &'a WaitingLane> {
        gang.lanes
            .iter()
            .map(|id| &self.backlog.lanes[id])
            .filter(|waiting| waiting.lane.shape.blocker.is_none())
    }

    pub(super) fn explain_turn(&mut self, turn: &Turn, reason: Reason) {
        match turn {
            Turn::Lane(lane) => self.set_reason(*lane, Some(reason)),
            Turn::Gang(key) => {
                let reason =
                    Reason { message: format!("gang {key}: {}", reason.message), ..reason };
                let lanes =
                    self.backlog.gangs.get(key).into_iter().flat_map(|gang| self.free_lanes(gang));
                for lane in lanes.map(|waiting| waiting.lane.id).collect::<Vec<_>>() {
                    self.set_reason(lane, Some(reason.clone()));
                }
            }
        }
    }
}
