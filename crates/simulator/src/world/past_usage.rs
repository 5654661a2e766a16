//! What each queue has borrowed in the past, in virtual time.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fairness::QueueTree;
use berth_fairness::past_usage::{decay, update_interval};
use berth_model::changes::QueueState;
use berth_model::snapshot::Snapshot;
use berth_model::time::Timestamp;

use super::World;

pub struct PastUsage {
    half_lives: Vec<(String, Duration)>,
    /// Up to date at `counted_to`.
    counted: BTreeMap<String, f64>,
    counted_to: Timestamp,
    /// What the scheduler was last told, and when.
    told: BTreeMap<String, f64>,
    told_at: Timestamp,
}

impl PastUsage {
    pub fn new(start: &Snapshot) -> Self {
        let half_life = |name: &String| {
            Some((name.clone(), start.catalog.usage_half_life(name, start.usage_half_life)?))
        };
        let half_lives: Vec<_> = start.catalog.queues.keys().filter_map(half_life).collect();
        let mut counted = start.past_usage.clone();
        for (queue, _) in &half_lives {
            counted.entry(queue.clone()).or_default();
        }
        Self {
            half_lives,
            told: counted.clone(),
            counted,
            counted_to: start.now,
            told_at: start.now,
        }
    }

    pub fn of(&self, queue: &str) -> Option<f64> {
        self.told.get(queue).copied()
    }

    pub fn next_update(&self) -> Option<Timestamp> {
        let shortest = self.half_lives.iter().map(|(_, half_life)| *half_life).min()?;
        Some(self.told_at + update_interval(shortest))
    }
}

impl World<'_> {
    /// Counts the time up to now, during all of which the present usage must have held.
    pub(super) fn count_past_usage(&mut self) {
        let Some(next_update) = self.past_usage.next_update() else { return };
        let names = self.scenario.start.catalog.queues.keys();
        let queues: Vec<QueueState> = names.filter_map(|name| self.queue_state(name)).collect();
        let tree = QueueTree::with_usage(&queues, self.capacity.amounts.clone());
        let past = &mut self.past_usage;
        let elapsed = self.now.since(std::mem::replace(&mut past.counted_to, self.now));
        for (queue, half_life) in &past.half_lives {
            let usage = past.counted.entry(queue.clone()).or_default();
            *usage = decay(*usage, tree.borrowed(queue), elapsed, *half_life);
        }
        if next_update <= self.now {
            past.told.clone_from(&past.counted);
            past.told_at = self.now;
            self.pending_changes
                .touched
                .queues
                .extend(past.half_lives.iter().map(|(queue, _)| queue.clone()));
        }
    }
}
