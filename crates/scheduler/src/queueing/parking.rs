//! Unschedulable items, which are not offered again until a change, or a time, could help them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_fairness::Rank;
use berth_model::amounts::Amounts;
use berth_model::batch::{ReservationNeed, WaitFor};
use berth_model::changes::Changes;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::pod::LaneId;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

use super::backlog::QueueItem;
use super::queues::Queues;

/// With more freed nodes than this, asking an allocator is cheaper than testing each node.
const NODES_TESTED_MAX: usize = 64;
/// Moving a reservation costs a look at every node, so on a larger cluster it moves less often.
const MOVE_DELAY_PER_NODE: Duration = Duration::from_millis(25);
const MOVE_DELAY_MAX: Duration = Duration::from_secs(60);
/// A search for victims or for a reservation looks at every node, and one that has long failed
/// seldom succeeds after the next pod's end. So the backoff is the wait so far divided by this.
const BACKOFF_DIVISOR: u32 = 16;
const BACKOFF_MAX: Duration = Duration::from_secs(30 * 60);
/// A group that has waited less than this searches again after every change.
const BACKOFF_AFTER: Duration = Duration::from_secs(10 * 60);

pub struct Parked {
    pub wait_for: WaitFor,
    pub queue: Arc<str>,
    pub rank: Rank,
    pub shapes: Vec<Arc<Shape>>,
    pub min_charge: Amounts,
    /// A hash of a lone pod's fit key. `None` if quota, earlier evictions or other pods have a part
    /// in the refusal.
    pub fit_key_hash: Option<u64>,
    pub reservation: Option<Arc<Reservation>>,
    /// When the item's first pod began to wait.
    pub queued_at: Timestamp,
    pub parked_at: Timestamp,
    /// The [`Parking::change_count`] at the refusal, if the refusal came with a reason.
    pub explained_at_change: Option<u64>,
    pub wakes_at: Option<Timestamp>,
}

impl Parked {
    fn backoff(&self) -> Duration {
        (self.parked_at.since(self.queued_at + BACKOFF_AFTER) / BACKOFF_DIVISOR).min(BACKOFF_MAX)
    }

    /// The earliest time for another search that looks at every node.
    fn next_search(&self, node_count: usize) -> Timestamp {
        let delay = (MOVE_DELAY_PER_NODE * node_count as u32).min(MOVE_DELAY_MAX);
        self.parked_at + delay.max(self.backoff())
    }

    fn is_non_preemptible(&self) -> bool {
        self.shapes.iter().any(|shape| shape.preemption.non_preemptible)
    }

    /// Such a group evicts whoever has borrowed its room, so free capacity says nothing of its chances.
    fn has_advance_reservation(&self) -> bool {
        self.shapes.iter().any(|shape| shape.constraints.advance_reservation.is_some())
    }

    fn outranks_running_pods(&self, queues: &Queues) -> bool {
        queues.has_lower_priority_pods(&self.queue, self.rank.priority())
    }
}

#[derive(Default)]
pub struct Parking {
    parked: BTreeMap<QueueItem, Parked>,
    timers: BTreeSet<(Timestamp, QueueItem)>,
    /// The items that another pod's start or end could help, through ports, affinity or spread.
    awaits_affinity: BTreeSet<QueueItem>,
    /// The items whose reason is recent enough to be kept if they are refused again.
    explained: HashSet<QueueItem>,
    /// The parked items whose reasons are being brought up to date, a few at a time. Items with one
    /// fit key come together, since an allocator explains all such items at once.
    to_refresh: BTreeSet<(Option<u64>, QueueItem)>,
    /// How often the ledger has changed.
    pub change_count: u64,
    /// The `change_count` when `to_refresh` was last filled.
    refreshed_at_change: u64,
    /// Some queue's usage has risen, which may entitle another queue to reclaim.
    usage_has_risen: bool,
}

impl Parking {
    pub fn contains(&self, item: &QueueItem) -> bool {
        self.parked.contains_key(item)
    }

    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn items_of(&self, queue: &str) -> impl Iterator<Item = &QueueItem> {
        self.parked.iter().filter(move |(_, parked)| *parked.queue == *queue).map(|(item, _)| item)
    }

    pub fn any_awaits_affinity(&self) -> bool {
        !self.awaits_affinity.is_empty()
    }

    pub fn park(&mut self, item: QueueItem, parked: Parked) {
        if let Some(at) = parked.wakes_at {
            self.timers.insert((at, item.clone()));
        }
        if parked.wait_for.other_pods {
            self.awaits_affinity.insert(item.clone());
        }
        self.parked.insert(item, parked);
    }

    /// Returns whether the item was parked. The item keeps its reason.
    pub fn unpark(&mut self, item: &QueueItem) -> bool {
        let Some(parked) = self.parked.remove(item) else { return false };
        self.awaits_affinity.remove(item);
        if let Some(at) = parked.wakes_at {
            self.timers.remove(&(at, item.clone()));
        }
        true
    }

    /// Unparks `items`, and returns the ones that were parked, each once.
    fn unpark_all(&mut self, mut items: Vec<QueueItem>) -> Vec<QueueItem> {
        items.retain(|item| self.unpark(item));
        items
    }

    /// A pod that ranks ahead of the refused pod may be able to evict more.
    pub fn unpark_if_outranked(&mut self, item: &QueueItem, rank: Rank) {
        if self.parked.get(item).is_some_and(|parked| rank < parked.rank) {
            self.unpark(item);
        }
    }

    pub fn next_timer(&self) -> Option<Timestamp> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn backfill_until(&self, lane: LaneId) -> Option<Timestamp> {
        self.parked.get(&QueueItem::Lane(lane))?.wait_for.backfill_until
    }

    pub fn narrow_backfill(&mut self, lane: LaneId, until: Option<Timestamp>) {
        if let Some(Parked { wait_for, .. }) = self.parked.get_mut(&QueueItem::Lane(lane)) {
            wait_for.backfill_until = wait_for.backfill_until.min(until);
        }
    }

    pub fn is_explained(&self, item: &QueueItem) -> bool {
        matches!(item, QueueItem::Backfill(_)) || self.explained.contains(item)
    }

    pub fn set_explained(&mut self, item: &QueueItem, is_explained: bool) {
        if is_explained {
            self.explained.insert(item.clone());
        } else {
            self.explained.remove(item);
        }
    }

    /// Drops the refusal and the reason of an item that has itself changed.
    pub fn forget(&mut self, item: &QueueItem) {
        self.unpark(item);
        self.explained.remove(item);
    }

    pub fn forget_all(&mut self) {
        *self = Self::default();
    }

    /// Unparks and returns the items that `changes` could help.
    pub fn wake(&mut self, changes: &Changes, queues: &Queues) -> Vec<QueueItem> {
        self.usage_has_risen |= !changes.queues.is_empty() || !changes.reservations.is_empty();
        let is_anything_freed = !changes.removed_reservations.is_empty()
            || changes.capacity.is_some()
            || !changes.nodes.is_empty()
            || !changes.freed_queues.is_empty();
        let mut woken = Vec::new();
        if is_anything_freed {
            woken = self.helped_by(changes, queues);
            woken.extend(self.reclaimers(queues, changes.now));
            self.schedule_reservation_moves(queues.node_count);
            self.schedule_searches_for_moves(queues.node_count);
        }
        if changes.has_new_idle_pods {
            let may_evict = self.parked.iter().filter(|(_, parked)| parked.wait_for.victims);
            woken.extend(may_evict.map(|(item, _)| item.clone()));
        }
        let due = self.timers.iter().take_while(|(at, _)| *at <= changes.now);
        woken.extend(due.map(|(_, item)| item.clone()));
        self.unpark_all(woken)
    }

    /// The items that wait for the capacity, quota or reservations that `changes` free.
    fn helped_by(&self, changes: &Changes, queues: &Queues) -> Vec<QueueItem> {
        let reservations_ended = !changes.removed_reservations.is_empty();
        let reservations_changed = reservations_ended || !changes.reservations.is_empty();
        let freed_queues: HashSet<&str> = changes.freed_queues.iter().map(String::as_str).collect();
        let changed_nodes: HashSet<NodeId> = changes
            .nodes
            .iter()
            .map(|node| node.id)
            .chain(changes.removed_nodes.iter().copied())
            .collect();
        let might_fit = |shape: &Arc<Shape>| {
            changes.nodes.len() > NODES_TESTED_MAX
                || changes.nodes.iter().any(|node| shape.might_fit(node))
        };
        let might_have_quota = |parked: &Parked| {
            freed_queues.contains(&*parked.queue)
                || parked.is_non_preemptible()
                || queues.tree.is_bound_by_others(queues.tree.leaf_or_unknown(&parked.queue))
                || reservations_ended
        };
        let is_on_changed_node = |reservation: &Reservation| {
            reservation.placements().any(|placement| changed_nodes.contains(&placement.node))
        };
        let is_helped = |parked: &Parked| {
            let wait_for = &parked.wait_for;
            (wait_for.quota && might_have_quota(parked))
                || (wait_for.capacity && parked.shapes.iter().any(might_fit))
                || (wait_for.capacity && parked.has_advance_reservation())
                || (wait_for.reservation == ReservationNeed::Contended && reservations_changed)
                || parked.reservation.as_deref().is_some_and(is_on_changed_node)
                || (wait_for.victims && parked.outranks_running_pods(queues))
        };
        let helped = self.parked.iter().filter(|(_, parked)| is_helped(parked));
        helped.map(|(item, _)| item.clone()).collect()
    }

    /// Unparks and returns the items whose ports, affinity or spread are affected by a changed pod.
    pub fn wake_awaiting_affinity(
        &mut self,
        is_affected: impl Fn(&PodAttributes) -> bool,
    ) -> Vec<QueueItem> {
        let affected = self.awaits_affinity.iter().filter(|item| {
            self.parked[*item].shapes.iter().any(|shape| is_affected(&shape.attributes))
        });
        self.unpark_all(affected.cloned().collect())
    }

    /// The items that have a reservation, and have evicted nobody for it.
    fn with_movable_reservations(&self) -> impl Iterator<Item = (&QueueItem, &Parked)> {
        let reserved = self.parked.range(QueueItem::Reserved(ReservationId(Default::default()))..);
        reserved.filter(|(_, parked)| {
            parked.reservation.as_ref().is_some_and(|reservation| !reservation.is_preemption)
        })
    }

    /// The items that must give up their reservations, since later pods have used up their quota.
    fn reserved_over_quota(&self, queues: &Queues) -> Vec<QueueItem> {
        let is_over_quota = |parked: &Parked| {
            let leaf = queues.tree.leaf_or_unknown(&parked.queue);
            let ceilings =
                queues.tree.ceilings(leaf, parked.is_non_preemptible(), &Default::default(), false);
            ceilings.iter().any(|ceiling| parked.min_charge.get(&ceiling.resource) > ceiling.left)
        };
        self.with_movable_reservations()
            .filter(|(_, parked)| is_over_quota(parked))
            .map(|(item, _)| item.clone())
            .collect()
    }

    /// Sets a timer for each reserved group, since other capacity may now be free sooner.
    fn schedule_reservation_moves(&mut self, node_count: usize) {
        let timers: Vec<_> = self
            .with_movable_reservations()
            .map(|(item, parked)| (item.clone(), parked.next_search(node_count)))
            .collect();
        for (item, at) in timers {
            self.wake_by(item, at);
        }
    }

    /// Sets a timer for each group that moves could help, since a moved pod may now have a place to go.
    fn schedule_searches_for_moves(&mut self, node_count: usize) {
        let waiting = self.parked.iter().filter(|(_, parked)| parked.wait_for.moves);
        let timers: Vec<_> =
            waiting.map(|(item, parked)| (item.clone(), parked.next_search(node_count))).collect();
        for (item, at) in timers {
            self.wake_by(item, at);
        }
    }

    fn wake_by(&mut self, item: QueueItem, at: Timestamp) {
        let Some(parked) = self.parked.get_mut(&item) else { return };
        if parked.wakes_at.is_some_and(|wakes_at| wakes_at <= at) {
            return;
        }
        if let Some(later) = parked.wakes_at.replace(at) {
            self.timers.remove(&(later, item.clone()));
        }
        self.timers.insert((at, item));
    }

    /// The items that might now reclaim from another queue.
    ///
    /// Of pods with one fit key in sibling queues, only the pod of the lowest share is returned: if
    /// that pod starts, its queue's usage rises and the next has its turn. An item that is backing
    /// off, and has no guarantee to reclaim, gets a timer instead.
    fn reclaimers(&mut self, queues: &Queues, now: Timestamp) -> Vec<QueueItem> {
        if queues.states.len() <= 1 {
            return Vec::new();
        }
        let tree = &queues.tree;
        let mut candidates = Vec::new();
        let mut lowest_shares = HashMap::default();
        for (item, parked) in self.parked.iter().filter(|(_, parked)| parked.wait_for.victims) {
            let leaf = tree.leaf_or_unknown(&parked.queue);
            // An item that preempts lower priorities may reclaim more than its share suggests.
            if let Some(hash) = parked.fit_key_hash
                && !parked.outranks_running_pods(queues)
                && let Some((siblings, share_ratio)) =
                    tree.sibling_share_ratio(leaf, &parked.min_charge)
            {
                let entry = (share_ratio, item, leaf);
                let lowest = lowest_shares.entry((hash, siblings)).or_insert(entry);
                *lowest = entry.min(*lowest);
            } else {
                candidates.push((item, leaf));
            }
        }
        candidates.extend(lowest_shares.into_values().map(|(_, item, leaf)| (item, leaf)));

        let mut due = Vec::new();
        let mut timers = Vec::new();
        for (item, leaf) in candidates {
            let parked = &self.parked[item];
            // This tree has only each queue's sums, so `might_reclaim` can miss that a queue borrows.
            let at = if tree.might_be_guaranteed(leaf, &parked.min_charge) {
                parked.parked_at
            } else if tree.might_reclaim(leaf, &parked.min_charge)
                || parked.outranks_running_pods(queues)
            {
                parked.parked_at + parked.backoff()
            } else {
                continue;
            };
            if at <= now {
                due.push(item.clone());
            } else {
                timers.push((item.clone(), at));
            }
        }
        for (item, at) in timers {
            self.wake_by(item, at);
        }
        due
    }

    /// Unparks and returns the items that a rise in usage affects. Usage rises with every batch, so
    /// call this only when nothing else is left to offer.
    pub fn wake_reclaimers(&mut self, queues: &Queues, now: Timestamp) -> Vec<QueueItem> {
        if !std::mem::take(&mut self.usage_has_risen) {
            return Vec::new();
        }
        // A pod that has started in reserved capacity may have put off the reservation's start.
        self.schedule_reservation_moves(queues.node_count);
        let mut woken = self.reclaimers(queues, now);
        woken.extend(self.reserved_over_quota(queues));
        self.unpark_all(woken)
    }

    /// Unparks and returns up to `limit` items whose reasons may be out of date.
    pub fn refresh(&mut self, limit: usize) -> Vec<QueueItem> {
        if self.to_refresh.is_empty() && self.refreshed_at_change != self.change_count {
            self.refreshed_at_change = self.change_count;
            self.to_refresh = self
                .parked
                .iter()
                .map(|(item, parked)| (parked.fit_key_hash, item.clone()))
                .collect();
        }
        let mut items = Vec::new();
        while items.len() < limit
            && let Some((_, item)) = self.to_refresh.pop_first()
        {
            let parked = self.parked.get(&item);
            if parked.is_some_and(|parked| parked.explained_at_change != Some(self.change_count)) {
                items.push(item);
            }
        }
        for item in &items {
            self.forget(item);
        }
        items
    }
}
