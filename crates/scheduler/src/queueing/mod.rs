//! The deciding part of queue-binding: order, gangs, and what waits for what.
//!
//! One batch is in flight at a time, with the best-ranked groups in order, so nothing ranked lower
//! overtakes a group that an allocator has not refused.

mod advance;
mod backlog;
mod offer;
mod parking;
mod queues;
mod ready;
mod reconcile;
mod reservations;
mod results;
mod strict_order;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::batch::{Batch, Directive, GroupResult};
use berth_model::changes::Changes;
use berth_model::inter_pod::PodAttributes;
use berth_model::pod::{LaneId, PodPhase, PodUid};
use berth_model::queue::{BindingKey, QueueMode};
use berth_model::reason::Reason;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

use self::advance::Windows;
use self::backlog::{Backlog, QueueItem};
use self::offer::InFlight;
use self::parking::Parking;
use self::queues::Queues;
use self::ready::ReadyItems;
use self::reservations::ReservationQueue;
use self::turns::Turns;
pub use self::turns::take_turns;

/// Batches start this small and grow while they are of use, so that one freed card does not send
/// a thousand pods to be refused.
const BATCH_SIZE_MIN: usize = 32;

#[allow(clippy::large_enum_variant, reason = "an event is handled at once, and never stored")]
pub enum Event {
    Changed(Changes),
    /// A batch can be sent.
    Ready,
    /// One result for each directive or group of the batch in flight.
    Answered(Vec<GroupResult>),
    /// The batch may or may not have been committed; a later `Changed` will show which.
    Unanswered,
    /// Bring the numbers in up to this many reasons up to date.
    Refresh(usize),
}

pub enum Effect {
    Place(Batch),
    /// Store why each lane waits. `None` clears a lane's reason.
    Explain(BTreeMap<LaneId, Option<Reason>>),
    /// The view of these pods may be wrong.
    Reread(Vec<PodUid>),
}

#[derive(Default)]
pub struct Core {
    now: Timestamp,
    backlog: Backlog,
    queues: Queues,
    ready: ReadyItems,
    turns: Turns,
    windows: Windows,
    parking: Parking,
    reservation_queue: ReservationQueue,
    /// Directives are sent ahead of any group.
    directives: BTreeSet<Directive>,
    /// When each gang that has lost a member is evicted, unless the member is replaced.
    replacement_deadlines: BTreeMap<Arc<BindingKey>, Timestamp>,
    reasons: HashMap<LaneId, Reason>,
    unsent_reasons: BTreeMap<LaneId, Option<Reason>>,
    in_flight: Option<InFlight>,
    /// Changes that arrived while a batch was in flight. They are applied after the batch's results,
    /// so that they wake the items that the batch parks.
    deferred: Vec<Changes>,
    batch_size: usize,
    batch_size_max: usize,
}

impl Core {
    pub fn new(batch_size_max: usize) -> Self {
        Self { batch_size: BATCH_SIZE_MIN.min(batch_size_max), batch_size_max, ..Self::default() }
    }

    /// With nothing parked, the core has no use for changes to nodes.
    pub fn has_parked(&self) -> bool {
        !self.parking.is_empty()
    }

    pub fn waiting_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.backlog.lanes.keys().copied()
    }

    /// When the core next needs a `Changed`, even if the ledger has not changed.
    pub fn next_timer(&self) -> Option<Timestamp> {
        let deadlines = self.replacement_deadlines.values().copied().filter(|at| *at > self.now);
        let successors = self.successor_deadlines().filter(|at| *at > self.now);
        deadlines
            .chain(successors)
            .chain(self.parking.next_timer())
            .chain(self.windows.next_change())
            .min()
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        let mut effects = Vec::new();
        match event {
            Event::Changed(changes) => self.deferred.push(changes),
            Event::Ready | Event::Refresh(_) if self.in_flight.is_some() => {}
            Event::Ready => {
                if let Some(batch) = self.next_batch() {
                    effects.push(Effect::Place(batch));
                }
            }
            Event::Answered(results) => {
                let stale_pods = self.apply_results(results);
                if !stale_pods.is_empty() {
                    effects.push(Effect::Reread(stale_pods));
                }
            }
            Event::Unanswered => {
                self.in_flight = None;
                self.batch_size = BATCH_SIZE_MIN.min(self.batch_size_max);
            }
            Event::Refresh(limit) => {
                for item in self.parking.refresh(limit) {
                    self.enqueue(&item);
                }
            }
        }
        if self.in_flight.is_none() {
            self.reconcile_changed();
            for changes in std::mem::take(&mut self.deferred) {
                self.apply(changes);
            }
        }
        if !self.unsent_reasons.is_empty() {
            effects.push(Effect::Explain(std::mem::take(&mut self.unsent_reasons)));
        }
        effects
    }

    fn apply(&mut self, mut changes: Changes) {
        if changes.reset {
            *self = Self::new(self.batch_size_max);
        }
        let before = std::mem::replace(&mut self.now, changes.now);
        self.parking.change_count += u64::from(changes.has_writes);
        let are_queues_reconfigured = self.queues.apply(&changes);
        let lifts_inter_pod_reservation = self.lifts_inter_pod_reservation(&changes);
        self.apply_reservations(&changes);
        if are_queues_reconfigured {
            self.backlog.set_priority_caps(self.queues.priority_caps());
        }
        self.apply_bindings(&mut changes);
        self.apply_pods(&mut changes);

        // Waking comes before reconciling, which withdraws any woken item that these changes block.
        let mut woken = self.parking.wake(&changes, &self.queues);
        if changes.capacity.is_some() || lifts_inter_pod_reservation {
            woken.extend(self.parking.wake_awaiting_affinity(|_| true));
        } else if !changes.changed_pods.is_empty() {
            woken.extend(
                self.parking.wake_awaiting_affinity(|pod| changes.changed_pods.may_affect(pod)),
            );
        }
        for item in woken {
            self.enqueue(&item);
        }
        let have_windows_changed =
            self.windows.advance(changes.advance_reservations.take(), self.now);
        if have_windows_changed && self.windows.has_maintenance_at(self.now) {
            self.directives.insert(Directive::ClearForMaintenance);
        }
        if are_queues_reconfigured || have_windows_changed {
            self.parking.forget_all();
            self.backlog.mark_all_changed();
        }
        if are_queues_reconfigured {
            self.directives.retain(|directive| !matches!(directive, Directive::Drain(_)));
        }
        let reconfigured = self.queues.states.values().take_while(|_| are_queues_reconfigured);
        for queue in reconfigured.chain(&changes.queues).filter(|queue| !queue.used.is_empty()) {
            if self.queues.mode(&queue.name) == QueueMode::Draining {
                self.directives.insert(Directive::Drain(queue.name.as_str().into()));
            }
        }
        self.reconcile_changed();
        if self.successor_deadlines().any(|at| before < at && at <= self.now) {
            self.reconcile_reservations();
        }
    }
    fn apply_bindings(&mut self, changes: &mut Changes) {
        let removed = changes.removed_bindings.drain(..).map(|key| (key, None));
        let updated =
            changes.bindings.drain(..).map(|binding| (binding.key.clone(), Some(binding)));
        for (key, binding) in removed.chain(updated) {
            for lane in &self.backlog.set_binding(key, binding).lanes {
                self.parking.forget(&QueueItem::Lane(*lane));
            }
        }
    }

    fn apply_pods(&mut self, changes: &mut Changes) {
        // A pod that no longer waits may have been placed, by a commit whose answer was lost.
        let placed =
            changes.pods.iter().filter(|pod| pod.phase == PodPhase::Placed).map(|pod| pod.uid);
        let maybe_placed: Vec<PodUid> =
            placed.chain(changes.removed_pods.iter().copied()).collect();
        self.wake_constrained_by(&maybe_placed);
        for uid in changes.removed_pods.drain(..) {
            self.backlog.remove_pod(uid);
        }
        for pod in changes.pods.drain(..) {
            if pod.phase == PodPhase::Placed {
                self.queues.record_start(self.backlog.queue_of(&pod.lane), pod.priority);
            }
            self.backlog.set_pod(pod);
        }
    }

    /// Wakes the items whose inter-pod rules take account of `pods`, which are being placed and
    /// must still be in the backlog.
    fn wake_constrained_by(&mut self, pods: &[PodUid]) {
        if !self.parking.any_awaits_affinity() {
            return;
        }
        let lanes = pods.iter().filter_map(|uid| Some(&self.backlog.waiting(*uid)?.0.lane));
        let placed: HashSet<&PodAttributes> = lanes.map(|lane| &*lane.shape.attributes).collect();
        let woken = self
            .parking
            .wake_awaiting_affinity(|pod| placed.iter().any(|other| pod.is_constrained_by(other)));
        for item in woken {
            self.enqueue(&item);
        }
    }

    fn set_reason(&mut self, lane: LaneId, reason: Option<Reason>) {
        if self.reasons.get(&lane) != reason.as_ref() {
            match &reason {
                Some(reason) => self.reasons.insert(lane, reason.clone()),
                None => self.reasons.remove(&lane),
            };
            self.unsent_reasons.insert(lane, reason);
        }
    }
}
