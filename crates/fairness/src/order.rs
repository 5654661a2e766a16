//! Which queue goes next: work that a guarantee covers first, and then the queue that borrows least.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::amounts::Amounts;
use berth_model::HashMap;

use crate::tree::ROOT;
use crate::{Rank, Seat, Shortage, Tree, Wealth};

/// A branch's claim to go next, with the first item of the best line under it. The lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bid {
    borrows: bool,
    /// For work within a guarantee, how much of that is used.
    wealth: Wealth,
    rank: Rank,
    line: usize,
}

type Head<T> = Option<(Rank, Amounts, T)>;

struct Contest<'t, T> {
    tree: &'t mut Tree,
    /// For each branch, its children's bids.
    bids: HashMap<usize, BinaryHeap<Reverse<Bid>>>,
    heads: Vec<Head<T>>,
}

impl<T> Contest<'_, T> {
    /// Enters a branch's bid with its parent. A leaf bids for `line`.
    fn bid(&mut self, at: usize, line: Option<usize>) {
        let below = self.bids.get(&at).and_then(|bids| Some(bids.peek()?.0));
        let Some(line) = line.or(below.map(|bid| bid.line)) else { return };
        let Some((rank, ask, _)) = &self.heads[line] else { return };
        let branch = &self.tree.branches[at];
        let borrows =
            below.is_none_or(|bid| bid.borrows) && !branch.guarantees(ask, 1, &Shortage::default());
        let wealth = if borrows {
            self.tree.wealth(at)
        } else {
            let guarantee = branch.guarantee.iter().filter(|(_, amount)| *amount > 0);
            let used = guarantee.map(|(name, amount)| branch.used.get(name) as f64 / amount as f64);
            Wealth::of_fraction(used.fold(0.0, f64::max))
        };
        let bid = Bid { borrows, wealth, rank: *rank, line };
        self.bids.entry(branch.parent).or_default().push(Reverse(bid));
    }
}

impl Tree {
    /// Gives `take` the items of every line in the order in which they would start if all fitted,
    /// until it returns false. Each item comes with what it asks. The tree ends as it began.
    pub fn interleave<T>(
        &mut self,
        mut lines: Vec<(Seat, impl Iterator<Item = (Rank, Amounts, T)>)>,
        mut take: impl FnMut(T) -> bool,
    ) {
        let lines_count = lines.len();
        let mut next = |tree: &Tree, line: usize| {
            let (seat, items) = &mut lines[line];
            let head = items
                .next()
                .map(|(rank, ask, item)| (rank, tree.at_best(*seat, &ask).unwrap_or(ask), item));
            (*seat, head)
        };
        let (seats, heads): (Vec<Seat>, Vec<Head<T>>) =
            (0..lines_count).map(|line| next(self, line)).unzip();
        let mut inner: Vec<usize> =
            seats.iter().flat_map(|seat| self.path(seat.0).skip(1)).collect();
        inner.sort_unstable();
        inner.dedup();

        let mut contest = Contest { tree: self, bids: HashMap::default(), heads };
        seats.iter().enumerate().for_each(|(line, seat)| contest.bid(seat.0, Some(line)));
        inner.into_iter().rev().for_each(|at| contest.bid(at, None));

        let mut charged = Vec::new();
        while let Some(&Reverse(Bid { line, .. })) =
            contest.bids.get(&ROOT).and_then(BinaryHeap::peek)
        {
            let (_, ask, item) = contest.heads[line].take().expect("a line that bids has a head");
            if !take(item) {
                break;
            }
            let seat = seats[line];
            contest.tree.charge(seat, &ask, false, 1);
            charged.push((seat, ask));
            contest.heads[line] = next(contest.tree, line).1;
            let mut at = seat.0;
            while at != ROOT {
                let parent = contest.tree.branches[at].parent;
                contest.bids.entry(parent).or_default().pop();
                contest.bid(at, (at == seat.0).then_some(line));
                at = parent;
            }
        }
        charged.iter().for_each(|(seat, ask)| self.charge(*seat, ask, false, -1));
    }
}
