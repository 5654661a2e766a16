//! Works out, for each lane or gang that has changed, whether it is blocked or ready to be offered.

use std::sync::Arc;

use berth_model::pod::LaneId;
use berth_model::queue::BindingKey;
use berth_model::reason::Reason;

use super::Core;
use super::backlog::{QueueItem, WaitingLane};
use super::queues::{gang_incomplete, role_incomplete};
use super::ready::Owner;

impl Core {
    pub(super) fn reconcile_changed(&mut self) {
        if self.backlog.changed.is_empty() {
            return;
        }
        for lane in std::mem::take(&mut self.backlog.emptied_lanes) {
            // A pod that moves from its lane to a reservation, or back, empties the lane only briefly.
            if self.backlog.lanes.contains_key(&lane) {
                self.parking.unpark(&QueueItem::Lane(lane));
                continue;
            }
            self.withdraw(&QueueItem::Lane(lane));
            self.set_reason(lane, None);
        }
        for item in std::mem::take(&mut self.backlog.changed) {
            match item {
                QueueItem::Lane(id) => {
                    let Some(WaitingLane { lane, .. }) = self.backlog.lanes.get(&id) else {
                        continue;
                    };
                    let of_queue = || self.queues.blocker(&lane.queue, &lane.namespace);
                    let blocker = lane.shape.blocker.clone().or_else(of_queue);
                    self.reconcile_lane(id, blocker, true);
                }
                QueueItem::Gang(key) => self.reconcile_gang(&key),
                QueueItem::Reserved(_) | QueueItem::Backfill(_) => {}
            }
        }
        self.reconcile_reservations();
    }

    fn reconcile_gang(&mut self, key: &Arc<BindingKey>) {
        let item = QueueItem::Gang(key.clone());
        self.withdraw(&item);
        self.backlog.forget_gang_if_empty(key);
        self.reconcile_replacement_deadline(key);
        let Some(gang) = self.backlog.gangs.get(key).filter(|gang| !gang.lanes.is_empty()) else {
            return;
        };

        let lane_blocker = |id: &LaneId| self.backlog.lanes[id].lane.shape.blocker.as_ref();
        let unblocked = self.backlog.unblocked_members(gang);
        let has_reservation = self.backlog.has_reservation(gang);
        let gang_blocker = self.queues.gang_blocker(key, gang).or_else(|| {
            if unblocked < gang.missing_members() {
                let member_blocker = gang.lanes.iter().find_map(lane_blocker);
                return Some(gang_incomplete(key, gang, unblocked, member_blocker));
            }
            let (role, missing) = self.backlog.incomplete_role(gang)?;
            Some(role_incomplete(key, role, missing))
        });
        // Once one more member is enough, each member can start by itself.
        let starts_together = gang.missing_members() > 1;
        let mut lanes = Vec::new();
        for id in &gang.lanes {
            let is_offered_alone = gang.can_start_alone(&self.backlog.lanes[id].lane);
            let mut blocker = lane_blocker(id).or(gang_blocker.as_ref()).cloned();
            if !starts_together && !is_offered_alone && blocker.is_none() {
                let role = gang.missing_roles().next();
                blocker = role.map(|(role, missing)| role_incomplete(key, role, missing));
            }
            lanes.push((*id, blocker, is_offered_alone));
        }
        for (lane, blocker, is_offered_alone) in lanes {
            self.reconcile_lane(lane, blocker, is_offered_alone);
        }
        if starts_together && gang_blocker.is_none() && !has_reservation {
            self.enqueue(&item);
        }
    }

    fn reconcile_replacement_deadline(&mut self, key: &Arc<BindingKey>) {
        let Some(gang) = self.backlog.gangs.get_mut(key) else {
            self.replacement_deadlines.remove(key);
            return;
        };
        let Some((broken_at, binding)) = gang.broken_at().zip(gang.binding.as_ref()) else {
            gang.resolve_loss();
            self.replacement_deadlines.remove(key);
            return;
        };
        let deadline =
            *gang.first_loss.get_or_insert(broken_at) + binding.spec.replacement_timeout();
        let is_newly_broken = self.replacement_deadlines.insert(key.clone(), deadline).is_none();
        if is_newly_broken {
            for lane in &gang.lanes {
                self.parking.forget(&QueueItem::Lane(*lane));
            }
        }
    }

    /// `is_offered_alone` is false for a lane whose pods are offered as members of their gang.
    fn reconcile_lane(&mut self, id: LaneId, blocker: Option<Reason>, is_offered_alone: bool) {
        let item = QueueItem::Lane(id);
        if blocker.is_none() && is_offered_alone {
            self.enqueue(&item);
        } else {
            self.withdraw(&item);
        }
        if blocker.is_some()
            || self.reasons.get(&id).is_some_and(|reason| !reason.cause.needs_allocator())
        {
            self.set_reason(id, blocker);
        }
    }

    pub(super) fn withdraw(&mut self, item: &QueueItem) {
        self.ready.remove(item);
        self.parking.forget(item);
        self.reservation_queue.pending.remove(item);
        if let QueueItem::Lane(lane) = item {
            self.ready.remove(&QueueItem::Backfill(*lane));
        }
    }

    /// Makes an unblocked item ready, at the rank of its first pod, unless the item is parked.
    pub(super) fn enqueue(&mut self, item: &QueueItem) {
        if matches!(item, QueueItem::Reserved(_) | QueueItem::Gang(_))
            && self.parking.contains(item)
        {
            return;
        }
        let Some((lane, key)) = self.head_of(item) else {
            self.ready.remove(item);
            self.reservation_queue.pending.remove(item);
            return;
        };
        let gang = self.backlog.gang_of(lane);
        let queue = self.backlog.queue_of(lane);
        let owner = (!self.is_replacement(item, gang)).then(|| Owner {
            queue: queue.into(),
            person: self.queues.person_of(queue, lane).into(),
        });
        let rank = self.rank_in(gang, key);
        if let QueueItem::Lane(id) = item {
            self.parking.unpark_if_outranked(item, rank);
            if self.parking.contains(item) {
                self.enqueue(&QueueItem::Backfill(*id));
                return;
            }
            self.ready.remove(&QueueItem::Backfill(*id));
        }
        self.ready.insert(item, owner, rank);
    }
}
