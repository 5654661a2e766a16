//! Who goes next in one queue: higher priority first, then older.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::Hash;

use berth_model::HashMap;

/// A place in line. The lowest goes first; arrivals are unique, so no two are equal.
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

/// Contenders in order of their first waiting item. Those that cannot go are kept out of it, so
/// finding who is next never looks at them.
#[derive(Debug)]
pub struct Line<K> {
    by_rank: BTreeMap<Rank, K>,
    ranks: HashMap<K, Rank>,
}

impl<K> Default for Line<K> {
    fn default() -> Self {
        Self { by_rank: BTreeMap::new(), ranks: HashMap::default() }
    }
}

impl<K: Clone + Eq + Hash> Line<K> {
    /// Joins the line, or moves within it.
    pub fn enter(&mut self, contender: K, rank: Rank) {
        self.leave(&contender);
        self.ranks.insert(contender.clone(), rank);
        if let Some(displaced) = self.by_rank.insert(rank, contender) {
            // Its first item has passed to the newcomer, so its own rank is about to be restated.
            self.ranks.remove(&displaced);
        }
    }

    pub fn leave(&mut self, contender: &K) {
        if let Some(rank) = self.ranks.remove(contender) {
            self.by_rank.remove(&rank);
        }
    }

    pub fn contenders(&self) -> impl Iterator<Item = (Rank, &K)> {
        self.by_rank.iter().map(|(rank, contender)| (*rank, contender))
    }

    pub fn is_empty(&self) -> bool {
        self.by_rank.is_empty()
    }

    /// Every contender's items, merged in rank order. `items` gives one contender's, in order, and
    /// is called only once that contender's turn has come.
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
            while let Some((_, contender)) = unopened
                .next_if(|(rank, _)| heads.peek().is_none_or(|Reverse((head, _))| *rank < head))
            {
                let mut items = items(contender).peekable();
                heads.extend(items.peek().map(|(rank, _)| Reverse((*rank, opened.len()))));
                opened.push(items);
            }
            let Reverse((_, from)) = heads.pop()?;
            let item = opened[from].next()?;
            heads.extend(opened[from].peek().map(|(rank, _)| Reverse((*rank, from))));
            Some(item)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(contenders: &[&[(&'static str, i32, i64)]]) -> Vec<&'static str> {
        let ranked = |&(name, priority, arrival): &(&'static str, i32, i64)| {
            (Rank::new(priority, arrival), name)
        };
        let mut line = Line::default();
        for (number, items) in contenders.iter().enumerate() {
            line.enter(number, ranked(&items[0]).0);
        }
        line.in_order(|&number| contenders[number].iter().map(ranked))
            .map(|(_, name)| name)
            .collect()
    }

    #[test]
    fn higher_priority_goes_first_and_then_the_older() {
        let pods: [&[_]; 4] = [&[("a", 0, 1)], &[("b", 10, 3)], &[("c", 10, 2)], &[("d", -1, 0)]];
        assert_eq!(order(&pods), ["c", "b", "a", "d"]);
    }

    #[test]
    fn contenders_items_are_interleaved_by_rank() {
        let lanes: [&[_]; 2] =
            [&[("a1", 5, 4), ("a2", 0, 1), ("a3", 0, 5)], &[("b1", 0, 0), ("b2", 0, 2)]];
        assert_eq!(order(&lanes), ["a1", "b1", "a2", "b2", "a3"]);
    }
}
