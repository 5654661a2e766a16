//! Which queue goes next: work that a guarantee covers first, and then the queue that borrows least.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::HashMap;
use berth_model::amounts::Amounts;

use crate::guarantee::Shortage;
use crate::pending::Rank;
use crate::reclaim::ShareRatio;
use crate::tree::{LeafId, QueueTree, ROOT};

/// A branch's rank among its siblings, by the next item of its best leaf. The lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueRank {
    borrows: bool,
    /// For work within a guarantee, the fraction of the guarantee that is used.
    share_ratio: ShareRatio,
    /// Decides between queues that borrow nothing now.
    standing: Reverse<ShareRatio>,
    rank: Rank,
    /// The index of the leaf's items among the sources of the merge.
    source: usize,
}

type Head<T> = Option<(Rank, Amounts, T)>;

struct Merge<'t, T> {
    tree: &'t mut QueueTree,
    /// For each branch, the ranks of its children.
    ranks: HashMap<usize, BinaryHeap<Reverse<QueueRank>>>,
    heads: Vec<Head<T>>,
}

impl<T> Merge<'_, T> {
    /// Ranks a branch among its siblings. `source` is set for a leaf.
    fn rank_branch(&mut self, index: usize, source: Option<usize>) {
        let below = self.ranks.get(&index).and_then(|ranks| Some(ranks.peek()?.0));
        let Some(source) = source.or(below.map(|queue_rank| queue_rank.source)) else { return };
        let Some((rank, charge, _)) = &self.heads[source] else { return };
        let branch = &self.tree.branches[index];
        let borrows = below.is_none_or(|queue_rank| queue_rank.borrows)
            && !branch.is_within_guarantee(charge, 1, &Shortage::default());
        let share_ratio = if borrows {
            self.tree.share_ratio(index)
        } else {
            let guarantee = branch.guarantee.iter().filter(|(_, amount)| *amount > 0);
            let used = guarantee.map(|(name, amount)| branch.used.get(name) as f64 / amount as f64);
            ShareRatio::of_fraction(used.fold(0.0, f64::max))
        };
        let standing =
            Reverse(ShareRatio::of_fraction(if borrows { branch.standing } else { 1.0 }));
        let queue_rank = QueueRank { borrows, share_ratio, standing, rank: *rank, source };
        self.ranks.entry(branch.parent).or_default().push(Reverse(queue_rank));
    }
}

impl QueueTree {
    /// Gives `take` the items of every source, in the order in which they would start if all
    /// fitted, until `take` returns false. Each item comes with its charge. The tree is left
    /// unchanged.
    pub fn interleave<T>(
        &mut self,
        mut sources: Vec<(LeafId, impl Iterator<Item = (Rank, Amounts, T)>)>,
        mut take: impl FnMut(T) -> bool,
    ) {
        let source_count = sources.len();
        let mut next = |tree: &QueueTree, source: usize| {
            let (leaf, items) = &mut sources[source];
            let head = items.next().map(|(rank, charge, item)| {
                (rank, tree.on_guaranteed_model(*leaf, &charge).unwrap_or(charge), item)
            });
            (*leaf, head)
        };
        let (leaves, heads): (Vec<LeafId>, Vec<Head<T>>) =
            (0..source_count).map(|source| next(self, source)).unzip();
        let mut inner: Vec<usize> =
            leaves.iter().flat_map(|leaf| self.path(leaf.0).skip(1)).collect();
        inner.sort_unstable();
        inner.dedup();

        let mut merge = Merge { tree: self, ranks: HashMap::default(), heads };
        for (source, leaf) in leaves.iter().enumerate() {
            merge.rank_branch(leaf.0, Some(source));
        }
        for index in inner.into_iter().rev() {
            merge.rank_branch(index, None);
        }

        let mut charged = Vec::new();
        while let Some(&Reverse(QueueRank { source, .. })) =
            merge.ranks.get(&ROOT).and_then(BinaryHeap::peek)
        {
            let (_, charge, item) = merge.heads[source].take().expect("a ranked source has a head");
            if !take(item) {
                break;
            }
            let leaf = leaves[source];
            merge.tree.charge(leaf, &charge, false, 1);
            charged.push((leaf, charge));
            merge.heads[source] = next(merge.tree, source).1;
            let mut index = leaf.0;
            while index != ROOT {
                let parent = merge.tree.branches[index].parent;
                merge.ranks.entry(parent).or_default().pop();
                merge.rank_branch(index, (index == leaf.0).then_some(source));
                index = parent;
            }
        }
        for (leaf, charge) in &charged {
            self.charge(*leaf, charge, false, -1);
        }
    }
}
