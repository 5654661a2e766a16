//! The turns that people take within a queue, by start-time fair queueing.
//!
//! Each start costs its submitter the group's GPUs. Of equal priorities, the person who has been
//! charged least goes next, and nobody saves up turns while they have nothing waiting.

use std::iter::Peekable;
use std::sync::Arc;

use berth_fairness::Rank;
use berth_model::HashMap;
use berth_model::batch::Group;

/// What a start costs at least, in thousandths of a GPU.
const COST_MIN: u64 = 100;

/// The lowest goes first.
pub type VirtualTime = u64;

pub fn cost_of(group: &Group) -> u64 {
    let members = group.members.iter().take(group.min_members);
    members.map(|member| member.shape.gpu_milli() as u64).sum::<u64>().max(COST_MIN)
}

#[derive(Default)]
struct QueueTurns {
    /// The turn of the last start.
    current: VirtualTime,
    /// Only for the people whose next turn is later than that.
    next: HashMap<String, VirtualTime>,
    first_person: Option<String>,
    is_shared: bool,
}

#[derive(Default)]
pub struct Turns(HashMap<Arc<str>, QueueTurns>);

impl Turns {
    pub fn of(&self, queue: &str, person: &str) -> VirtualTime {
        self.0
            .get(queue)
            .map_or(0, |turns| turns.next.get(person).copied().unwrap_or(turns.current))
    }

    /// Whether several people have used the queue.
    pub fn is_shared(&self, queue: &str) -> bool {
        self.0.get(queue).is_some_and(|turns| turns.is_shared)
    }

    pub fn record_offer(&mut self, queue: &Arc<str>, person: &str) {
        let turns = self.0.entry(queue.clone()).or_default();
        turns.is_shared |= turns.first_person.get_or_insert_with(|| person.to_owned()) != person;
    }

    pub fn record_start(&mut self, group: &Group, person: &str) {
        let current = self.of(&group.queue, person);
        let turns = self.0.entry(group.queue.clone()).or_default();
        turns.current = current;
        let next = current + cost_of(group);
        match turns.next.get_mut(person) {
            Some(turn) => *turn = next,
            None => drop(turns.next.insert(person.to_owned(), next)),
        }
        turns.next.retain(|_, turn| *turn > current);
    }
}

/// Merges each person's items, which come with the person's next turn, as if every item will start.
pub fn take_turns<T>(
    people: Vec<(VirtualTime, impl Iterator<Item = (Rank, T)>)>,
    cost: impl Fn(&T) -> u64,
) -> impl Iterator<Item = (Rank, T)> {
    let mut people: Vec<(VirtualTime, Peekable<_>)> =
        people.into_iter().map(|(turn, items)| (turn, items.peekable())).collect();
    std::iter::from_fn(move || {
        let heads = people.iter_mut().enumerate();
        let heads =
            heads.filter_map(|(at, (turn, items))| Some((order(items.peek()?.0, *turn), at)));
        let (_, first) = heads.min()?;
        let (turn, items) = &mut people[first];
        let (rank, item) = items.next()?;
        *turn += cost(&item);
        Some((rank, item))
    })
}

/// Within one queue, the lowest goes first.
pub fn order(rank: Rank, turn: VirtualTime) -> (std::cmp::Reverse<i32>, VirtualTime, Rank) {
    (std::cmp::Reverse(rank.priority()), turn, rank)
}
