//! The deciding part of queue-binding: order, gangs, and what waits for what.
//!
//! One batch is out at a time, and holds the best-ranked groups in order, so nothing ranked lower
//! overtakes a group that an allocator has not refused.

mod backlog;
mod holding;
mod lines;
mod offer;
mod parking;
mod review;
mod standing;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::batch::{Batch, Directive, GroupResult};
use berth_model::changes::Changes;
use berth_model::inter_pod::PodAttributes;
use berth_model::pod::{LaneId, PodUid, PodPhase};
use berth_model::queue::{BindingKey, QueueMode};
use berth_model::reason::Reason;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

use self::backlog::{Backlog, Turn};
use self::holding::Hopefuls;
use self::lines::Lines;
use self::offer::Sent;
use self::parking::Parking;
use self::standing::Queues;

/// Batches start this small and grow while they are of use, so that one freed card does not send
/// a thousand pods to be refused.
const BATCH_SIZE_MIN: usize = 32;

#[allow(clippy::large_enum_variant, reason = "an event is handled at once, and never stored")]
pub enum Event {
    Changed(Changes),
    /// A batch can be sent.
    Ready,
    /// One verdict for each order or group of the batch that is out.
    Answered(Vec<GroupResult>),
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
    now: Millis,
    backlog: Backlog,
    queues: Queues,
    lines: Lines,
    parking: Parking,
    hopefuls: Hopefuls,
    /// To be sent ahead of any group.
    orders: BTreeSet<Directive>,
    /// When each gang that has lost a member is released, unless that is replaced.
    deadlines: BTreeMap<Arc<BindingKey>, Millis>,
    reasons: HashMap<LaneId, Reason>,
    unsaid_reasons: BTreeMap<LaneId, Option<Reason>>,
    /// The batch that is out.
    sent: Option<Sent>,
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

    /// When it next needs a `Changed`, even if nothing has.
    pub fn next_timer(&self) -> Option<Millis> {
        let deadlines = self.deadlines.values().copied().filter(|at| *at > self.now);
        deadlines.chain(self.parking.next_timer()).min()
    }

    pub fn step(&mut self, event: Event) -> Vec<Effect> {
        let mut effects = Vec::new();
        match event {
            Event::Changed(changes) => self.deferred.push(changes),
            Event::Ready if self.sent.is_none() => {
                effects.extend(self.next_batch().map(Effect::Place))
            }
            Event::Answered(verdicts) => {
                effects.extend(self.take_verdicts(verdicts).map(Effect::Reread))
            }
            Event::Unanswered => {
                (self.sent, self.batch_size) = (None, BATCH_SIZE_MIN.min(self.batch_size_max))
            }
            Event::Refresh(most) if self.sent.is_none() => {
                self.parking.refresh(most).iter().for_each(|turn| self.line_up(turn));
            }
            Event::Ready | Event::Refresh(_) => {}
        }
        if self.sent.is_none() {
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

    fn take_in(&mut self, mut changes: Changes) {
        if changes.reset {
            *self = Self::new(self.batch_size_max);
        }
        self.now = changes.now;
        self.parking.stirs += u64::from(changes.has_writes);
        let is_restated = self.queues.take_in(&changes);
        let frees_neighbours = self.ends_hold_with_presences(&changes);
        self.take_in_holds(&changes);
        if is_restated {
            self.backlog.set_priority_caps(self.queues.priority_caps());
        }
        let removed = changes.removed_bindings.drain(..).map(|key| (key, None));
        for (key, binding) in
            removed.chain(changes.bindings.drain(..).map(|own| (own.key.clone(), Some(own))))
        {
            let gang = self.backlog.set_binding(key, binding);
            gang.lanes.iter().for_each(|lane| self.parking.forget(&Turn::Lane(*lane)));
        }
        // A pod that no longer waits may have been placed, by a commit whose answer was lost.
        let placed =
            changes.pods.iter().filter(|pod| pod.stage == PodPhase::Placed).map(|pod| pod.uid);
        let arrived: Vec<PodUid> = placed.chain(changes.removed_pods.iter().copied()).collect();
        self.wake_neighbours_of(&arrived);
        changes.removed_pods.drain(..).for_each(|uid| self.backlog.remove_pod(uid));
        for pod in changes.pods.drain(..) {
            if pod.stage == PodPhase::Placed {
                self.queues.note_priority(self.backlog.queue_of(&pod.lane), pod.priority);
            }
            self.backlog.set_pod(pod);
        }
        // Before the review, which withdraws any of them that these same changes bar.
        let mut woken = self.parking.wake(&changes, &self.queues);
        if changes.capacity.is_some() || frees_neighbours {
            woken.extend(self.parking.wake_mindful(|_| true));
        } else if !changes.neighbours.is_empty() {
            woken.extend(self.parking.wake_mindful(|pod| changes.neighbours.constrain(pod)));
        }
        woken.iter().for_each(|turn| self.line_up(turn));
        if is_restated {
            self.parking.forget_all();
            self.backlog.mark_all_changed();
            self.orders.retain(|order| !matches!(order, Directive::Drain(_)));
        }
        let restated = self.queues.states.values().take_while(|_| is_restated);
        for queue in restated.chain(&changes.queues).filter(|queue| !queue.used.is_empty()) {
            if self.queues.mode(&queue.name) == QueueMode::Draining {
                self.orders.insert(Directive::Drain(queue.name.as_str().into()));
            }
        }
        self.review_changed();
    }

    /// For waiting pods that are being placed.
    fn wake_neighbours_of(&mut self, pods: &[PodUid]) {
        if !self.parking.has_mindful() {
            return;
        }
        let lanes = pods.iter().filter_map(|uid| Some(&self.backlog.waiting(*uid)?.0.lane));
        let arrived: HashSet<&PodAttributes> = lanes.map(|lane| &*lane.shape.attributes).collect();
        let woken = self
            .parking
            .wake_mindful(|pod| arrived.iter().any(|other| pod.is_constrained_by(other)));
        for turn in woken {
            self.line_up(&turn);
        }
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
