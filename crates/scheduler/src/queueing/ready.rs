//! The items that can be offered now, in rank order for each person in each queue.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_fairness::{PendingQueue, Rank};
use berth_model::HashMap;

use super::backlog::QueueItem;

/// A person with no ready items has no entry. In a queue of strict order, all are one person.
pub type ByPerson = BTreeMap<Arc<str>, PendingQueue<QueueItem>>;

#[derive(Clone)]
pub struct Owner {
    pub queue: Arc<str>,
    pub person: Arc<str>,
}

#[derive(Default)]
pub struct ReadyItems {
    /// Replacements for lost members of gangs, which go ahead of every queue.
    pub replacements: PendingQueue<QueueItem>,
    /// A queue with no ready items has no entry.
    pub by_queue: BTreeMap<Arc<str>, ByPerson>,
    owners: HashMap<QueueItem, Owner>,
}

impl ReadyItems {
    /// Adds or moves an item. An item with no `owner` replaces a gang's lost members.
    pub fn insert(&mut self, item: &QueueItem, owner: Option<Owner>, rank: Rank) {
        self.remove(item);
        let Some(owner) = owner else { return self.replacements.insert(item.clone(), rank) };
        let people = self.by_queue.entry(owner.queue.clone()).or_default();
        people.entry(owner.person.clone()).or_default().insert(item.clone(), rank);
        self.owners.insert(item.clone(), owner);
    }

    pub fn remove(&mut self, item: &QueueItem) {
        self.replacements.remove(item);
        let Some(Owner { queue, person }) = self.owners.remove(item) else { return };
        let Some(people) = self.by_queue.get_mut(&queue) else { return };
        let Some(pending) = people.get_mut(&person) else { return };
        pending.remove(item);
        if pending.is_empty() {
            people.remove(&person);
        }
        if people.is_empty() {
            self.by_queue.remove(&queue);
        }
    }
}
