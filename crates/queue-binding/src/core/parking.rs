//! Turns that were refused, kept out of line until a change could help them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::{Changes, HashSet, Shape, WaitFor};

use super::backlog::Turn;

/// With more eased nodes than this, asking an allocator is cheaper than testing each.
const NODES_TESTED_MAX: usize = 64;

pub struct Parked {
    pub wait_for: WaitFor,
    pub queue: Arc<str>,
    pub shapes: Vec<Arc<Shape>>,
}

#[derive(Default)]
pub struct Parking {
    parked: BTreeMap<Turn, Parked>,
    /// Turns whose reason is recent enough to stand if they are refused again.
    explained: HashSet<Turn>,
    /// Parked turns whose reasons are being brought up to date, a few at a time.
    to_refresh: BTreeSet<Turn>,
    /// The ledger has changed since `to_refresh` was last filled.
    pub stirred: bool,
}

impl Parking {
    pub fn holds(&self, turn: &Turn) -> bool {
        self.parked.contains_key(turn)
    }

    pub fn is_empty(&self) -> bool {
        self.parked.is_empty()
    }

    pub fn park(&mut self, turn: Turn, parked: Parked) {
        self.parked.insert(turn, parked);
    }

    pub fn is_explained(&self, turn: &Turn) -> bool {
        self.explained.contains(turn)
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
        self.parked.remove(turn);
        self.explained.remove(turn);
    }

    pub fn forget_all(&mut self) {
        *self = Self::default();
    }

    /// Lets go of the turns that `changes` could help, and gives them.
    pub fn wake(&mut self, changes: &Changes) -> Vec<Turn> {
        if changes.nodes.is_empty() && changes.queues.is_empty() {
            return Vec::new();
        }
        let eased_queues: HashSet<&str> =
            changes.queues.iter().map(|queue| queue.name.as_str()).collect();
        let has_room = |shape: &Arc<Shape>| {
            changes.nodes.len() > NODES_TESTED_MAX
                || changes.nodes.iter().any(|node| shape.might_fit(node))
        };
        let woken = self.parked.extract_if(.., |_, Parked { wait_for, queue, shapes }| {
            (wait_for.quota && eased_queues.contains(&**queue))
                || (wait_for.room && shapes.iter().any(has_room))
        });
        woken.map(|(turn, _)| turn).collect()
    }

    /// Lets go of up to `most` turns whose reasons may be out of date, and gives them.
    pub fn refresh(&mut self, most: usize) -> Vec<Turn> {
        if self.to_refresh.is_empty() && std::mem::take(&mut self.stirred) {
            self.to_refresh = self.parked.keys().cloned().collect();
        }
        let due = std::iter::from_fn(|| self.to_refresh.pop_first());
        let turns: Vec<Turn> =
            due.filter(|turn| self.parked.contains_key(turn)).take(most).collect();
        turns.iter().for_each(|turn| self.forget(turn));
        turns
    }
}
