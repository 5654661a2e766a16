//! Queues whose order is strict: a group that cannot start holds up those behind it.

use berth_fairness::{PendingQueue, Rank};
use berth_model::pod::LaneId;
use berth_model::reason::{Cause, Reason};

use super::Core;
use super::backlog::QueueItem;

impl Core {
    /// Such a group neither holds others up nor is held up.
    fn has_advance_reservation(&self, item: &QueueItem) -> bool {
        self.head_of(item)
            .is_some_and(|(lane, _)| lane.shape.constraints.advance_reservation.is_some())
    }

    /// The rank of the first group in `queue` that an allocator has refused.
    fn first_refused(&self, queue: &str) -> Option<Rank> {
        let rank = |item| {
            let (lane, key) = self.head_of(item).filter(|_| !self.has_advance_reservation(item))?;
            Some(self.rank_in(self.backlog.gang_of(lane), key))
        };
        self.parking.items_of(queue).filter_map(rank).min()
    }

    /// The first ready item, unless a refused group is ahead of it. One group goes at a time, since
    /// an allocator goes on after a refusal. A group with a reservation is always offered, or it
    /// could keep that capacity from the group that holds it up.
    pub(super) fn next_in_strict_order<'a>(
        &self,
        queue: &str,
        pending: &'a PendingQueue<QueueItem>,
    ) -> Vec<&'a QueueItem> {
        let refused = self.first_refused(queue);
        let may_go = |position: usize, rank: Rank, item: &QueueItem| {
            let is_first = position == 0 && refused.is_none_or(|refused| rank < refused);
            is_first || matches!(item, QueueItem::Reserved(_)) || self.has_advance_reservation(item)
        };
        let items =
            pending.iter().enumerate().filter(|(at, (rank, item))| may_go(*at, *rank, item));
        items.map(|(_, (_, item))| item).collect()
    }

    /// Call this when nothing can be offered, so that every ready item is being held up.
    pub(super) fn explain_strict_order(&mut self) {
        let mut held_up: Vec<(QueueItem, LaneId, Reason)> = Vec::new();
        for (queue, people) in
            self.ready.by_queue.iter().filter(|(queue, _)| self.queues.is_strict(queue))
        {
            for (_, item) in people.values().flat_map(PendingQueue::iter) {
                let lanes: Vec<LaneId> = match item {
                    QueueItem::Lane(lane) => vec![*lane],
                    QueueItem::Gang(key) => {
                        let lanes = self.backlog.unblocked_lanes(&self.backlog.gangs[key]);
                        lanes.map(|waiting| waiting.lane.id).collect()
                    }
                    QueueItem::Reserved(_) | QueueItem::Backfill(_) => continue,
                };
                for lane in lanes {
                    if self.reasons.get(&lane).is_none_or(|known| known.cause != Cause::QueueOrder)
                    {
                        let message = format!(
                            "queue \"{queue}\" keeps strict order, and a group ahead of it waits"
                        );
                        held_up.push((item.clone(), lane, Reason::new(Cause::QueueOrder, message)));
                    }
                }
            }
        }
        for (item, lane, reason) in held_up {
            self.parking.set_explained(&item, false);
            self.set_reason(lane, Some(reason));
        }
    }
}
