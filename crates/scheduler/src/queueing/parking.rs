//! Turns that were refused, kept out of line until a change, or a time, could help them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_fairness::Rank;
use berth_model::amounts::Amounts;
use berth_model::batch::{ReservationNeed, WaitFor};
use berth_model::changes::Changes;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::pod::{LaneId, PodUid};
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

use super::backlog::Turn;
use super::standing::Queues;

/// With more eased nodes than this, asking an allocator is cheaper than testing each.
const NODES_TESTED_MAX: usize = 64;
/// Moving a hold costs a look at every node, so the more there are, the longer it stays put.
const HOLD_STAYS_PER_NODE: Millis = 25;
const HOLD_STAYS_MAX: Millis = 60_000;
/// A search for victims or for room to hold looks at every node, and one that has long failed seldom
/// succeeds after the next pod's end. So it is repeated only after this part of the wait so far.
const BACKOFF_PARTS: Millis = 16;
const BACKOFF_MAX: Millis = 30 * 60_000;
/// A group that has waited less than this searches again after every change.
const BACKOFF_AFTER: Millis = 10 * 60_000;

pub struct Parked {
    pub wait_for: WaitFor,
    pub queue: Arc<str>,
    pub rank: Rank,
    pub shapes: Vec<Arc<Shape>>,
    pub ask: Amounts,
    /// A digest of a lone pod's shape, unless its quota, its evictions or other pods have a part in its refusal.
    pub likeness: Option<u64>,
    pub hold: Option<Arc<Reservation>>,
    /// When its first pod began to wait.
    pub since: Millis,
    pub at: Millis,
    /// The count of stirs that its reason is from, if it came with the refusal.
    pub explained_at: Option<u64>,
    pub wakes: Option<Millis>,
}

impl Parked {
    fn backoff(&self) -> Millis {
        (self.at.saturating_sub(self.since + BACKOFF_AFTER) / BACKOFF_PARTS).min(BACKOFF_MAX)
    }
}

#[derive(Default)]
pub struct Parking {
    parked: BTreeMap<Turn, Parked>,
    timers: BTreeSet<(Millis, Turn)>,
    /// Those that other pods' coming or going could help.
    mindful: BTreeSet<Turn>,
    /// Turns whose reason is recent enough to stand if they are refused again.
    explained: HashSet<Turn>,
    /// Parked turns whose reasons are being brought up to date, a few at a time.
    /// Like ones come together, since an allocator explains those at one stroke.
    to_refresh: BTreeSet<(Option<u64>, Turn)>,
    /// How often the ledger has changed, and how often it had when `to_refresh` was last filled.
    pub stirs: u64,
    refreshed: u64,
    /// Some queue's use has risen, which may have given another the right to reclaim.
    use_has_risen: bool,
}

impl Parking {
    pub fn holds(&self, turn: &Turn) -> bool {
        self.parked.contains_key(turn)
    }

    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn has_mindful(&self) -> bool {
        !self.mindful.is_empty()
    }

    pub fn park(&mut self, turn: Turn, parked: Parked) {
        self.timers.extend(parked.wakes.map(|at| (at, turn.clone())));
        self.mindful.extend(parked.wait_for.neighbours.then(|| turn.clone()));
        self.parked.insert(turn, parked);
    }

    /// Whether it was parked. Its reason still stands.
    pub fn unpark(&mut self, turn: &Turn) -> bool {
        let Some(parked) = self.parked.remove(turn) else { return false };
        self.mindful.remove(turn);
        parked.wakes.into_iter().for_each(|at| _ = self.timers.remove(&(at, turn.clone())));
        true
    }

    /// A pod ahead of the one that was refused may be able to evict more.
    pub fn unpark_if_outranked(&mut self, turn: &Turn, rank: Rank) {
        if self.parked.get(turn).is_some_and(|parked| rank < parked.rank) {
            self.unpark(turn);
        }
    }

    pub fn next_timer(&self) -> Option<Millis> {
        self.timers.first().map(|(at, _)| *at)
    }

    pub fn backfill_until(&self, lane: LaneId) -> Option<Millis> {
        self.parked.get(&Turn::Lane(lane))?.wait_for.backfill_until
    }

    pub fn narrow_backfill(&mut self, lane: LaneId, until: Option<Millis>) {
        if let Some(Parked { wait_for, .. }) = self.parked.get_mut(&Turn::Lane(lane)) {
            wait_for.backfill_until = wait_for.backfill_until.min(until);
        }
    }

    pub fn is_explained(&self, turn: &Turn) -> bool {
        matches!(turn, Turn::Backfill(_)) || self.explained.contains(turn)
    }

    pub fn set_explained(&mut self, turn: &Turn, is_explained: bool) {
        if is_explained {
            self.explained.insert(turn.clone())
        } else {
            self.explained.remove(turn)
        };
    }

    /// The turn itself has changed, so its refusal and its reason no longer hold.
    pub fn forget(&mut self, turn: &Turn) {
        self.unpark(turn);
        self.explained.remove(turn);
    }

    pub fn forget_all(&mut self) {
        *self = Self::default();
    }

    /// Lets go of the turns that `changes` could help, and gives them.
    pub fn wake(&mut self, changes: &Changes, queues: &Queues) -> Vec<Turn> {
        self.use_has_risen |= !(changes.queues.is_empty() && changes.holds.is_empty());
        let holds_ended = !changes.removed_reservations.is_empty();
        let is_eased = holds_ended
            || changes.capacity.is_some()
            || !(changes.nodes.is_empty() && changes.freed_queues.is_empty());
        let mut woken = Vec::new();
        if is_eased {
            let freed_queues: HashSet<&str> =
                changes.freed_queues.iter().map(String::as_str).collect();
            let nodes = changes
                .nodes
                .iter()
                .map(|node| node.id)
                .chain(changes.removed_nodes.iter().copied());
            let nodes: HashSet<NodeId> = nodes.collect();
            let has_room = |shape: &Arc<Shape>| {
                changes.nodes.len() > NODES_TESTED_MAX
                    || changes.nodes.iter().any(|node| shape.might_fit(node))
            };
            let has_quota = |parked: &Parked| {
                freed_queues.contains(&*parked.queue)
                    || parked.shapes.iter().any(|shape| shape.preemption.non_preemptible)
                    || queues.tree.is_bound_by_others(queues.tree.seat_of_claim(&parked.queue))
                    || holds_ended
            };
            let could_go = |parked: &Parked| {
                let wait_for = &parked.wait_for;
                (wait_for.quota && has_quota(parked))
                    || (wait_for.room && parked.shapes.iter().any(has_room))
                    || (wait_for.hold == ReservationNeed::Crowded
                        && (holds_ended || !changes.holds.is_empty()))
                    || parked
                        .hold
                        .iter()
                        .flat_map(|hold| hold.placements())
                        .any(|at| nodes.contains(&at.node))
                    || (wait_for.victims
                        && queues.has_lower_priority_pods(&parked.queue, parked.rank.priority()))
            };
            woken.extend(
                self.parked
                    .iter()
                    .filter(|(_, parked)| could_go(parked))
                    .map(|(turn, _)| turn.clone()),
            );
            woken.extend(self.reclaimers(queues, changes.now));
            self.let_holds_move(queues.nodes);
        }
        woken.extend(
            self.timers
                .iter()
                .take_while(|(at, _)| *at <= changes.now)
                .map(|(_, turn)| turn.clone()),
        );
        woken.retain(|turn| self.unpark(turn));
        woken
    }

    /// Lets go of the turns whose ports, affinity or spread take account of a pod that has changed.
    pub fn wake_mindful(&mut self, is_affected: impl Fn(&PodAttributes) -> bool) -> Vec<Turn> {
        let waits_for_it = |turn: &&Turn| {
            self.parked[*turn].shapes.iter().any(|shape| is_affected(&shape.attributes))
        };
        let mut woken: Vec<Turn> = self.mindful.iter().filter(waits_for_it).cloned().collect();
        woken.retain(|turn| self.unpark(turn));
        woken
    }

    /// The turns that have room held, and have evicted nobody for it.
    fn reservations(&self) -> impl Iterator<Item = (&Turn, &Parked)> {
        let held = self.parked.range(Turn::Held(PodUid(Default::default()))..);
        held.filter(|(_, parked)| parked.hold.as_ref().is_some_and(|hold| !hold.is_preemption))
    }

    /// Pods that started since have used up the quota that these need, so their room must be let go.
    fn holders_past_quota(&self, queues: &Queues) -> Vec<Turn> {
        let is_past_quota = |parked: &Parked| {
            let seat = queues.tree.seat_of_claim(&parked.queue);
            let non_preemptible = parked.shapes.iter().any(|shape| shape.preemption.non_preemptible);
            let ceilings = queues.tree.ceilings(seat, non_preemptible, &Default::default(), false);
            ceilings.iter().any(|ceiling| parked.ask.get(&ceiling.resource) > ceiling.left)
        };
        self.reservations()
            .filter(|(_, parked)| is_past_quota(parked))
            .map(|(turn, _)| turn.clone())
            .collect()
    }

    /// Other room may now free sooner than what they hold.
    fn let_holds_move(&mut self, nodes: usize) {
        let stays = (HOLD_STAYS_PER_NODE * nodes as Millis).min(HOLD_STAYS_MAX);
        let due: Vec<_> = self
            .reservations()
            .map(|(turn, parked)| (turn.clone(), parked.at + stays.max(parked.backoff())))
            .collect();
        for (turn, at) in due {
            self.wake_by(turn, at);
        }
    }

    fn wake_by(&mut self, turn: Turn, at: Millis) {
        let Some(parked) = self.parked.get_mut(&turn) else { return };
        if parked.wakes.is_some_and(|wakes| wakes <= at) {
            return;
        }
        if let Some(later) = parked.wakes.replace(at) {
            self.timers.remove(&(later, turn.clone()));
        }
        self.timers.insert((at, turn));
    }

    /// The turns that might now take room from another queue. Of like pods in sibling queues only the
    /// poorest is given: if that succeeds, its queue's use rises and the next has its turn.
    /// A turn that has no guarantee to claim, and is backing off, gets a timer instead.
    fn reclaimers(&mut self, queues: &Queues, now: Millis) -> Vec<Turn> {
        let tree = &queues.tree;
        // By preempting lower priorities, a turn may gain a right that it lacks as things stand.
        let has_lower_priority_pods =
            |parked: &Parked| queues.has_lower_priority_pods(&parked.queue, parked.rank.priority());
        let mut turns = Vec::new();
        let mut poorest = HashMap::default();
        for (turn, parked) in self
            .parked
            .iter()
            .filter(|(_, parked)| parked.wait_for.victims && queues.states.len() > 1)
        {
            let seat = tree.seat_of_claim(&parked.queue);
            let likeness = parked.likeness.filter(|_| !has_lower_priority_pods(parked));
            match likeness
                .and_then(|likeness| Some((likeness, tree.among_siblings(seat, &parked.ask)?)))
            {
                Some((likeness, (siblings, wealth))) => {
                    let first = poorest.entry((likeness, siblings)).or_insert((wealth, turn, seat));
                    *first = (wealth, turn, seat).min(*first);
                }
                None => turns.push((turn, seat)),
            }
        }
        turns.extend(poorest.into_values().map(|(_, turn, seat)| (turn, seat)));
        turns.retain(|(turn, seat)| {
            let parked = &self.parked[turn];
            // This tree has only each queue's sums, so it can miss that a queue borrows.
            tree.might_reclaim(*seat, &parked.ask)
                || tree.might_be_guaranteed(*seat, &parked.ask)
                || has_lower_priority_pods(parked)
        });
        let with_time = |(turn, seat): (&Turn, _)| {
            let parked = &self.parked[turn];
            let backoff =
                if tree.might_be_guaranteed(seat, &parked.ask) { 0 } else { parked.backoff() };
            (turn.clone(), parked.at + backoff)
        };
        let (due, later): (Vec<_>, Vec<_>) =
            turns.into_iter().map(with_time).partition(|(_, at)| *at <= now);
        for (turn, at) in later {
            self.wake_by(turn, at);
        }
        due.into_iter().map(|(turn, _)| turn).collect()
    }

    /// For when nothing else is left to offer, since use rises with every batch.
    pub fn wake_reclaimers(&mut self, queues: &Queues, now: Millis) -> Vec<Turn> {
        if !std::mem::take(&mut self.use_has_risen) {
            return Vec::new();
        }
        // A pod that has started in held room may have put off the time when that frees.
        self.let_holds_move(queues.nodes);
        let mut woken = [self.reclaimers(queues, now), self.holders_past_quota(queues)].concat();
        woken.retain(|turn| self.unpark(turn));
        woken
    }

    /// Lets go of up to `most` turns whose reasons may be out of date, and gives them.
    pub fn refresh(&mut self, most: usize) -> Vec<Turn> {
        if self.to_refresh.is_empty()
            && std::mem::replace(&mut self.refreshed, self.stirs) != self.stirs
        {
            self.to_refresh =
                self.parked.iter().map(|(turn, parked)| (parked.likeness, turn.clone())).collect();
        }
        let is_stale = |turn: &Turn| {
            self.parked.get(turn).is_some_and(|own| own.explained_at != Some(self.stirs))
        };
        let due = std::iter::from_fn(|| Some(self.to_refresh.pop_first()?.1));
        let turns: Vec<Turn> = due.filter(is_stale).take(most).collect();
        turns.iter().for_each(|turn| self.forget(turn));
        turns
    }
}
