//! The items that can be offered now, in rank order for each queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_fairness::{PendingQueue, Rank};
use berth_model::HashMap;

use super::backlog::QueueItem;

#[derive(Default)]
pub struct ReadyItems {
    /// Replacements for lost members of gangs, which go ahead of every queue.
    pub replacements: PendingQueue<QueueItem>,
    /// A queue with no ready items has no entry.
    pub by_queue: BTreeMap<Arc<str>, PendingQueue<QueueItem>>,
    queue_of_item: HashMap<QueueItem, Arc<str>>,
}

impl ReadyItems {
    /// Adds or moves an item. An item with no `queue` replaces a gang's lost members.
    pub fn insert(&mut self, item: &QueueItem, queue: Option<Arc<str>>, rank: Rank) {
        self.remove(item);
        match queue {
            None => self.replacements.insert(item.clone(), rank),
            Some(queue) => {
                self.by_queue.entry(queue.clone()).or_default().insert(item.clone(), rank);
                self.queue_of_item.insert(item.clone(), queue);
            }
        }
    }

    pub fn remove(&mut self, item: &QueueItem) {
        self.replacements.remove(item);
        let Some(queue) = self.queue_of_item.remove(item) else { return };
        let Some(pending) = self.by_queue.get_mut(&queue) else { return };
        pending.remove(item);
        if pending.is_empty() {
            self.by_queue.remove(&queue);
        }
    }
}
