//! Who goes next in one queue: higher priority first, then older.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::Hash;

use berth_model::HashMap;

/// A position in a queue. The lowest goes first. Arrivals are unique, so no two ranks are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<i32>,
    arrival: i64,
}

impl Rank {
    pub fn new(priority: i32, arrival: i64) -> Self {
        Self { priority: Reverse(priority), arrival }
    }

    pub fn priority(self) -> i32 {
        self.priority.0
    }

    pub fn with_priority(self, priority: i32) -> Self {
        Self::new(priority, self.arrival)
    }
}

/// Keys, such as lanes and gangs, in order of each key's first waiting item. A key that cannot go
/// is kept out, so finding the next item never looks at that key.
#[derive(Debug)]
pub struct PendingQueue<K> {
    by_rank: BTreeMap<Rank, K>,
    ranks: HashMap<K, Rank>,
}

impl<K> Default for PendingQueue<K> {
    fn default() -> Self {
        Self { by_rank: BTreeMap::new(), ranks: HashMap::default() }
    }
}

impl<K: Clone + Eq + Hash> PendingQueue<K> {
    /// Adds `key`, or changes its rank.
    pub fn insert(&mut self, key: K, rank: Rank) {
        self.remove(&key);
        self.ranks.insert(key.clone(), rank);
        if let Some(displaced) = self.by_rank.insert(rank, key) {
            // The displaced key's first item has moved to `key`, so a new rank will follow.
            self.ranks.remove(&displaced);
        }
    }

    pub fn remove(&mut self, key: &K) {
        if let Some(rank) = self.ranks.remove(key) {
            self.by_rank.remove(&rank);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Rank, &K)> {
        self.by_rank.iter().map(|(rank, key)| (*rank, key))
    }

    pub fn is_empty(&self) -> bool {
        self.by_rank.is_empty()
    }

    /// Every key's items, merged in rank order. `items` gives one key's items in order, and is
    /// called only once the key's first item is due.
    pub fn in_order<'a, T, I>(
        &'a self,
        mut items: impl FnMut(&'a K) -> I,
    ) -> impl Iterator<Item = (Rank, T)>
    where
        I: Iterator<Item = (Rank, T)>,
    {
        let mut unopened = self.by_rank.iter().peekable();
        let mut opened: Vec<std::iter::Peekable<I>> = Vec::new();
        let mut heads: BinaryHeap<Reverse<(Rank, usize)>> = BinaryHeap::new();
        std::iter::from_fn(move || {
            while let Some((_, key)) = unopened
                .next_if(|(rank, _)| heads.peek().is_none_or(|Reverse((head, _))| *rank < head))
            {
                let mut items = items(key).peekable();
                if let Some((rank, _)) = items.peek() {
                    heads.push(Reverse((*rank, opened.len())));
                }
                opened.push(items);
            }
            let Reverse((_, from)) = heads.pop()?;
            let item = opened[from].next()?;
            if let Some((rank, _)) = opened[from].peek() {
                heads.push(Reverse((*rank, from)));
            }
            Some(item)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(lanes: &[&[(&'static str, i32, i64)]]) -> Vec<&'static str> {
        let ranked = |&(name, priority, arrival): &(&'static str, i32, i64)| {
            (Rank::new(priority, arrival), name)
        };
        let mut pending = PendingQueue::default();
        for (number, items) in lanes.iter().enumerate() {
            pending.insert(number, ranked(&items[0]).0);
        }
        pending.in_order(|&number| lanes[number].iter().map(ranked)).map(|(_, name)| name).collect()
    }

    #[test]
    fn higher_priority_goes_first_and_then_the_older() {
        let pods: [&[_]; 4] = [&[("a", 0, 1)], &[("b", 10, 3)], &[("c", 10, 2)], &[("d", -1, 0)]];
        assert_eq!(order(&pods), ["c", "b", "a", "d"]);
    }

    #[test]
    fn the_items_of_different_keys_are_interleaved_by_rank() {
        let lanes: [&[_]; 2] =
            [&[("a1", 5, 4), ("a2", 0, 1), ("a3", 0, 5)], &[("b1", 0, 0), ("b2", 0, 2)]];
        assert_eq!(order(&lanes), ["a1", "b1", "a2", "b2", "a3"]);
    }
}
