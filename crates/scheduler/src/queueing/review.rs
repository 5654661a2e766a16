//! Works out, for a lane or gang that has changed, whether it is barred or takes a turn.

use std::sync::Arc;

use berth_model::batch::Group;
use berth_model::pod::LaneId;
use berth_model::queue::BindingKey;
use berth_model::reason::Reason;

use super::Core;
use super::backlog::{Gang, Turn, WaitingLane};
use super::standing::incomplete;

impl Core {
    pub(super) fn review_changed(&mut self) {
        if self.backlog.changed.is_empty() {
            return;
        }
        for lane in std::mem::take(&mut self.backlog.emptied_lanes) {
            // A pod that passes from its lane to a hold, or back, empties it only in passing.
            if self.backlog.lanes.contains_key(&lane) {
                self.parking.unpark(&Turn::Lane(lane));
                continue;
            }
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
                Turn::Held(_) | Turn::Backfill(_) => {}
            }
        }
        self.review_holds();
    }

    fn review_gang(&mut self, key: &Arc<BindingKey>) {
        let turn = Turn::Gang(key.clone());
        self.withdraw(&turn);
        self.backlog.forget_gang_if_empty(key);
        self.review_loss(key);
        let Some(gang) = self.backlog.gangs.get(key).filter(|gang| !gang.lanes.is_empty()) else {
            return;
        };

        let blocker = |id: &LaneId| self.backlog.lanes[id].lane.shape.blocker.as_ref();
        let ready: usize =
            self.free_lanes(gang).map(|waiting| waiting.pods.len() + waiting.held).sum();
        let has_hold = self.free_lanes(gang).any(|waiting| waiting.held > 0);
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
        if goes_together && bar.is_none() && !has_hold {
            self.line_up(&turn);
        }
    }

    fn review_loss(&mut self, key: &Arc<BindingKey>) {
        let Some(gang) = self.backlog.gangs.get_mut(key) else {
            self.deadlines.remove(key);
            return;
        };
        match gang.broken_at().zip(gang.binding.as_ref()) {
            Some((at, binding)) => {
                if self
                    .deadlines
                    .insert(
                        key.clone(),
                        *gang.first_loss.get_or_insert(at) + binding.spec.patience(),
                    )
                    .is_none()
                {
                    gang.lanes.iter().for_each(|lane| self.parking.forget(&Turn::Lane(*lane)));
                }
            }
            None => {
                gang.settle_loss();
                self.deadlines.remove(key);
            }
        }
    }

    fn review_lane(&mut self, id: LaneId, bar: Option<Reason>, takes_own_turn: bool) {
        let turn = Turn::Lane(id);
        if bar.is_none() && takes_own_turn {
            self.line_up(&turn)
        } else {
            self.withdraw(&turn)
        }
        if bar.is_some()
            || self.reasons.get(&id).is_some_and(|reason| !reason.cause.needs_allocator())
        {
            self.set_reason(id, bar);
        }
    }

    pub(super) fn withdraw(&mut self, turn: &Turn) {
        self.lines.leave(turn);
        self.parking.forget(turn);
        self.hopefuls.line.leave(turn);
        if let Turn::Lane(lane) = turn {
            self.lines.leave(&Turn::Backfill(*lane));
        }
    }

    /// Puts a turn that is not barred in line, at the rank of its first pod, unless it is parked.
    pub(super) fn line_up(&mut self, turn: &Turn) {
        if matches!(turn, Turn::Held(_) | Turn::Gang(_)) && self.parking.holds(turn) {
            return;
        }
        let Some((lane, key)) = self.head_of(turn) else {
            self.lines.leave(turn);
            self.hopefuls.line.leave(turn);
            return;
        };
        let gang = self.backlog.gang_of(lane);
        let queue = (!self.is_urgent(turn, gang)).then(|| self.backlog.queue_of(lane).into());
        let rank = self.rank_in(gang, key);
        if let Turn::Lane(id) = turn {
            self.parking.unpark_if_outranked(turn, rank);
            if self.parking.holds(turn) {
                return self.line_up(&Turn::Backfill(*id));
            }
            self.lines.leave(&Turn::Backfill(*id));
        }
        self.lines.enter(turn, queue, rank);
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

    pub(super) fn explain_group(&mut self, group: &Group, reason: Reason) {
        let Some(key) = group.gang.as_ref().filter(|_| group.need > 1) else {
            return self.set_reason(group.members[0].lane, Some(reason));
        };
        let reason = Reason { message: format!("gang {key}: {}", reason.message), ..reason };
        let lanes = self.backlog.gangs.get(key).into_iter().flat_map(|gang| self.free_lanes(gang));
        for lane in lanes.map(|waiting| waiting.lane.id).collect::<Vec<_>>() {
            self.set_reason(lane, Some(reason.clone()));
        }
    }
}
