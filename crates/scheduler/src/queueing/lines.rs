//! The turns that can be offered now, in a line for each queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_fairness::{Line, Rank};
use berth_model::HashMap;

use super::backlog::Turn;

#[derive(Default)]
pub struct Lines {
    /// Replacements for lost members of gangs, which go ahead of every queue.
    pub urgent: Line<Turn>,
    /// None is empty.
    pub by_queue: BTreeMap<Arc<str>, Line<Turn>>,
    queue_of: HashMap<Turn, Arc<str>>,
}

impl Lines {
    /// With no queue, it is urgent.
    pub fn enter(&mut self, turn: &Turn, queue: Option<Arc<str>>, rank: Rank) {
        self.leave(turn);
        match queue {
            None => self.urgent.enter(turn.clone(), rank),
            Some(queue) => {
                self.by_queue.entry(queue.clone()).or_default().enter(turn.clone(), rank);
                self.queue_of.insert(turn.clone(), queue);
            }
        }
    }

    pub fn leave(&mut self, turn: &Turn) {
        self.urgent.leave(turn);
        let Some(queue) = self.queue_of.remove(turn) else { return };
        if self.by_queue.get_mut(&queue).is_some_and(|line| {
            line.leave(turn);
            line.is_empty()
        }) {
            self.by_queue.remove(&queue);
        }
    }
}
