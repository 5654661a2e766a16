//! Scales each queue's weight by what it has borrowed in the past, relative to its siblings.

use std::time::Duration;

use berth_model::amounts::Amounts;
use berth_model::changes::QueueState;

use crate::tree::{LeafId, QueueTree};

/// The standing of a queue that has borrowed as much as is usual among its siblings. With two
/// siblings, this gives Slurm's classic fair-share factor.
const USUAL_STANDING: f64 = 0.25;
/// So that a weight is never scaled to nothing.
const STANDING_MIN: f64 = 0.001;
/// A smaller share of the cluster is forgotten.
const PAST_USAGE_MIN: f64 = 1e-9;
/// One standing counts as better than another only by this factor.
const STANDING_MARGIN: f64 = 1.1;

/// The past usage, once the queue has borrowed the share `borrowed` for a further `elapsed`.
pub fn decay(past_usage: f64, borrowed: f64, elapsed: Duration, half_life: Duration) -> f64 {
    let kept = 0.5_f64.powf(elapsed.div_duration_f64(half_life));
    let usage = kept * past_usage + (1.0 - kept) * borrowed;
    if usage < PAST_USAGE_MIN { 0.0 } else { usage }
}

/// How often the scheduler is told of past usage that has this half-life.
pub fn update_interval(half_life: Duration) -> Duration {
    (half_life / 100).clamp(Duration::from_secs(1), Duration::from_secs(60))
}

impl QueueTree {
    /// The share of the cluster that `queue` and its descendants borrow now.
    pub fn borrowed(&self, queue: &str) -> f64 {
        let Some((index, _)) = self.by_name.get(queue) else { return 0.0 };
        let branch = &self.branches[*index];
        branch.weighted_share * if branch.weight > 0.0 { branch.weight } else { 1.0 }
    }

    pub fn standing(&self, queue: &str) -> Option<f64> {
        let branch = &self.branches[self.by_name.get(queue)?.0];
        branch.past_usage.map(|_| branch.standing)
    }

    /// Takes the past usage of these queues, and leaves that of the others.
    pub fn update_past_usage<'a>(&mut self, queues: impl IntoIterator<Item = &'a QueueState>) {
        let mut parents = Vec::new();
        for queue in queues {
            let Some((index, _)) = self.by_name.get(&*queue.name) else { continue };
            let branch = &mut self.branches[*index];
            if std::mem::replace(&mut branch.past_usage, queue.past_usage) != queue.past_usage {
                parents.push(branch.parent);
            }
        }
        parents.sort_unstable();
        parents.dedup();
        for parent in parents {
            self.scale_weights_below(parent);
        }
    }

    fn scale_weights_below(&mut self, parent: usize) {
        let children = self.branches[parent].children.clone();
        let per_weight = |tree: &Self, child: usize| {
            let branch = &tree.branches[child];
            let usage = branch.past_usage.filter(|_| branch.configured_weight > 0.0)?;
            Some((usage, usage / branch.configured_weight))
        };
        // Each sibling counts as much as it has borrowed, so that unused queues change nothing.
        let counted = || children.iter().filter_map(|child| per_weight(self, *child));
        let total: f64 = counted().map(|(usage, _)| usage).sum();
        let usual = counted().map(|(usage, per_weight)| usage * per_weight).sum::<f64>() / total;
        for &child in &children {
            let standing = match per_weight(self, child) {
                _ if total == 0.0 => 1.0,
                Some((_, per_weight)) => USUAL_STANDING.powf(per_weight / usual).max(STANDING_MIN),
                // The parent's own pods have no past of their own.
                None => USUAL_STANDING,
            };
            let branch = &mut self.branches[child];
            branch.standing = standing;
            branch.weight = branch.configured_weight * standing;
            self.branches[child].weighted_share =
                self.weighted_share_with(child, &Amounts::default());
        }
    }

    /// Whether past usage gives `leaf` its turn before a group of `other` with this `charge`.
    pub fn goes_first_by_past(&self, leaf: LeafId, other: LeafId, charge: &Amounts) -> bool {
        let side = self.side(leaf, other);
        let other_side = self.side(other, leaf);
        self.branches[side].standing > STANDING_MARGIN * self.branches[other_side].standing
            && self.share_ratio(side) <= self.share_ratio(other_side)
            && !self.might_be_guaranteed(other, charge)
    }
}
