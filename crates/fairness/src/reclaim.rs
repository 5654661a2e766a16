//! Who may reclaim capacity from whom. Two queues are compared where their paths to the root meet.
//!
//! A reclaim for a fair share must leave the reclaimer's ratio no higher than the victim's. The
//! same rule therefore cannot undo the reclaim, and equals never evict each other.

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::guarantee::Shortage;
use crate::tree::{LeafId, QueueTree};

/// A gap that is under both of these fractions, of the cluster and of the higher share, evicts
/// nobody. With many queues, evening out every last pod would stop a large part of all work.
const MIN_GAP_OF_CLUSTER: f64 = 0.001;
const MIN_GAP_OF_SHARE: f64 = 0.25;

/// Why a queue may reclaim capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReclaimReason {
    Guarantee,
    FairShare,
}

/// What a branch borrows, relative to its weight. A branch with no weight has no share, and so
/// ranks above every branch that has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShareRatio {
    is_weightless: bool,
    /// The bits of an `f32`, which rounds away the noise between two ways of computing one number.
    weighted_share: u32,
}

/// The children of one branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SiblingGroup(usize);

impl ShareRatio {
    pub(crate) fn of_fraction(fraction: f64) -> Self {
        Self { is_weightless: false, weighted_share: (fraction as f32).to_bits() }
    }
}

impl QueueTree {
    pub(crate) fn share_ratio_at(&self, index: usize, weighted_share: f64) -> ShareRatio {
        ShareRatio {
            is_weightless: self.branches[index].weight == 0.0,
            ..ShareRatio::of_fraction(weighted_share)
        }
    }

    pub(crate) fn share_ratio(&self, index: usize) -> ShareRatio {
        self.share_ratio_at(index, self.branches[index].weighted_share)
    }

    /// The branches from `leaf` up to, but not including, its lowest common ancestor with `other`.
    fn path_to_common_ancestor(&self, leaf: LeafId, other: LeafId) -> impl Iterator<Item = usize> {
        self.path(leaf.0).take_while(move |index| self.path(other.0).all(|common| common != *index))
    }

    /// The highest branch that contains `leaf` but not `other`.
    pub(crate) fn side(&self, leaf: LeafId, other: LeafId) -> usize {
        self.path_to_common_ancestor(leaf, other).last().unwrap_or(leaf.0)
    }

    /// The ratio of `victim`'s side of the tree, and then of `victim` itself. Of equal victims, the
    /// one with the highest ratios is evicted first.
    pub fn victim_share_ratios(
        &self,
        victim: LeafId,
        reclaimer: LeafId,
    ) -> (ShareRatio, ShareRatio) {
        (self.share_ratio(self.side(victim, reclaimer)), self.share_ratio(victim.0))
    }

    /// Whether `victim`'s side of the tree has no weight, and so gets only what `reclaimer` leaves.
    pub fn has_no_share(&self, victim: LeafId, reclaimer: LeafId) -> bool {
        self.share_ratio(self.side(victim, reclaimer)).is_weightless
    }

    /// Why `reclaimer`, which has been charged `charge` already, might reclaim from `victim`.
    pub fn reclaim_reason(
        &self,
        reclaimer: LeafId,
        charge: &Amounts,
        shortage: &Shortage,
        victim: LeafId,
    ) -> Option<ReclaimReason> {
        let borrows = |index: usize| self.branches[index].weighted_share > 0.0;
        if reclaimer == victim || !self.path_to_common_ancestor(victim, reclaimer).all(borrows) {
            return None;
        }
        if self
            .path_to_common_ancestor(reclaimer, victim)
            .any(|index| self.branches[index].is_within_guarantee(charge, 0, shortage))
        {
            return Some(ReclaimReason::Guarantee);
        }
        let reclaimer_side = self.side(reclaimer, victim);
        let victim_side = self.side(victim, reclaimer);
        self.is_well_below(
            reclaimer_side,
            self.branches[reclaimer_side].weighted_share,
            victim_side,
        )
        .then_some(ReclaimReason::FairShare)
    }

    /// Whether branch `index`, at `weighted_share`, is far enough below sibling `other` to reclaim.
    fn is_well_below(&self, index: usize, weighted_share: f64, other: usize) -> bool {
        let ratio = self.share_ratio_at(index, weighted_share);
        let sibling = &self.branches[other];
        let gap = sibling.weighted_share - weighted_share;
        let is_small = sibling.weight > 0.0
            && gap * sibling.weight < MIN_GAP_OF_CLUSTER
            && gap < MIN_GAP_OF_SHARE * sibling.weighted_share;
        !ratio.is_weightless && ratio < self.share_ratio(other) && !is_small
    }

    /// Whether a guarantee protects a running pod of `victim`, charged `loss`, from `reclaimer`.
    pub fn is_guaranteed_against(
        &self,
        reclaimer: LeafId,
        shortage: &Shortage,
        victim: LeafId,
        loss: &Amounts,
    ) -> bool {
        self.path_to_common_ancestor(victim, reclaimer)
            .any(|index| self.branches[index].is_within_guarantee(loss, 0, shortage))
    }

    /// Takes `loss` off `victim`, if `reason` allows that much.
    pub fn try_reclaim(
        &mut self,
        reclaimer: LeafId,
        reason: ReclaimReason,
        shortage: &Shortage,
        victim: LeafId,
        loss: &Amounts,
    ) -> bool {
        if self.is_guaranteed_against(reclaimer, shortage, victim, loss) {
            return false;
        }
        self.charge(victim, loss, false, -1);
        let keeps_guarantee = |index: usize| self.branches[index].keeps_guarantee(loss, shortage);
        let is_fair = reason == ReclaimReason::Guarantee
            || (self.share_ratio(self.side(reclaimer, victim))
                <= self.share_ratio(self.side(victim, reclaimer))
                && self.path_to_common_ancestor(victim, reclaimer).all(keeps_guarantee));
        if !is_fair {
            self.charge(victim, loss, false, 1);
        }
        is_fair
    }

    /// A pod of `victim` can be reclaimed for a fair share only if it uses no more than this of
    /// some named resource. `None` if there is no such bound.
    pub fn max_reclaimable(&self, reclaimer: LeafId, victim: LeafId) -> Option<Amounts> {
        let reclaimer_side = &self.branches[self.side(reclaimer, victim)];
        let victim_side = &self.branches[self.side(victim, reclaimer)];
        let slack = victim_side.used.iter().filter_map(|(resource, used)| {
            // A little less, since weighted shares are compared after rounding.
            let keeps = 0.999_99
                * reclaimer_side.weighted_share
                * victim_side.weight
                * self.capacity.get(resource) as f64;
            let is_shared = resource != names::PODS && !names::is_model(resource);
            let counts = is_shared || victim_side.guarantee.named(resource).is_some();
            Some((resource, used - keeps as i128)).filter(|(_, slack)| counts && *slack >= 0)
        });
        (victim_side.weight > 0.0 && reclaimer_side.weighted_share > 0.0).then(|| slack.collect())
    }

    /// The group of siblings that `reclaimer` is in, and its share ratio with `charge` added. `None`
    /// if a guarantee, a quota on a GPU model or a preemption policy applies. Of two siblings with
    /// the same charge, the one with the lower ratio can reclaim all that the other can, if it has
    /// waited as long.
    pub fn sibling_share_ratio(
        &self,
        reclaimer: LeafId,
        charge: &Amounts,
    ) -> Option<(SiblingGroup, ShareRatio)> {
        let is_guaranteed =
            self.path(reclaimer.0).any(|index| self.branches[index].guarantees_part_of(charge));
        let has_policy = self.preemption(reclaimer) != Default::default();
        (!is_guaranteed && !has_policy && !self.has_model_quota(reclaimer)).then(|| {
            (
                SiblingGroup(self.branches[reclaimer.0].parent),
                self.share_ratio_at(reclaimer.0, self.weighted_share_with(reclaimer.0, charge)),
            )
        })
    }

    /// False only if no guarantee lets `reclaimer` reclaim for `charge`, which is not charged yet.
    pub fn might_be_guaranteed(&self, reclaimer: LeafId, charge: &Amounts) -> bool {
        let best = self.on_guaranteed_model(reclaimer, charge);
        self.path(reclaimer.0)
            .any(|index| self.branches[index].guarantees_part_of(best.as_ref().unwrap_or(charge)))
    }

    /// False only if `reclaimer` can reclaim nothing for `charge`, which is not charged yet.
    pub fn might_reclaim(&self, reclaimer: LeafId, charge: &Amounts) -> bool {
        let best = self.on_guaranteed_model(reclaimer, charge);
        let charge = best.as_ref().unwrap_or(charge);
        let mut is_guaranteed = false;
        self.path(reclaimer.0).any(|index| {
            is_guaranteed |= self.branches[index].guarantees_part_of(charge);
            let siblings = self.branches[self.branches[index].parent].children.iter();
            let weighted_share = self.weighted_share_with(index, charge);
            siblings
                .filter(|other| **other != index && self.branches[**other].weighted_share > 0.0)
                .any(|other| is_guaranteed || self.is_well_below(index, weighted_share, *other))
        })
    }
}
