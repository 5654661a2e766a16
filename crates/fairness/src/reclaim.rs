//! Who may take room from whom. Two queues are compared where their paths to the root meet.
//!
//! Taking for a fair share must leave the taker no better off than the loser, so it cannot be
//! undone by the same rule, and equals never evict each other.

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::{Seat, Shortage, Tree};

/// A gap under both of these, of the cluster and of the richer side's level, evicts nobody. With many
/// queues, evening out every last pod would stop a large part of all work.
const SMALL_OF_CLUSTER: f64 = 0.001;
const SMALL_OF_LEVEL: f64 = 0.25;

/// On what ground a queue takes room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Guarantee,
    FairShare,
}

/// How far above its share a branch is. A branch with no weight has no share, and so is above
/// every branch that has one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wealth {
    is_weightless: bool,
    /// The bits of an `f32`, which rounds away the noise of two ways to one number.
    level: u32,
}

/// The children of one branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Siblings(usize);

impl Wealth {
    pub(crate) fn of_fraction(fraction: f64) -> Self {
        Self { is_weightless: false, level: (fraction as f32).to_bits() }
    }
}

impl Tree {
    pub(crate) fn wealth_at(&self, at: usize, level: f64) -> Wealth {
        Wealth { is_weightless: self.branches[at].weight == 0.0, ..Wealth::of_fraction(level) }
    }

    pub(crate) fn wealth(&self, at: usize) -> Wealth {
        self.wealth_at(at, self.branches[at].level)
    }

    /// The branches from `seat` up to, but not including, the first that `other` is under too.
    fn apart(&self, seat: Seat, other: Seat) -> impl Iterator<Item = usize> {
        self.path(seat.0).take_while(move |at| self.path(other.0).all(|common| common != *at))
    }

    fn side(&self, seat: Seat, other: Seat) -> usize {
        self.apart(seat, other).last().unwrap_or(seat.0)
    }

    /// The wealth of `victim`'s side of the tree, and then its own. Of equal victims, the richest loses first.
    pub fn wealth_beside(&self, victim: Seat, taker: Seat) -> (Wealth, Wealth) {
        (self.wealth(self.side(victim, taker)), self.wealth(victim.0))
    }

    /// Whether `victim` only scavenges beside `taker`: its side of the tree has no weight.
    pub fn has_no_share(&self, victim: Seat, taker: Seat) -> bool {
        self.wealth(self.side(victim, taker)).is_weightless
    }

    /// On what ground `taker`, which has been charged `ask` already, might take from `victim`.
    pub fn right(
        &self,
        taker: Seat,
        ask: &Amounts,
        shortage: &Shortage,
        victim: Seat,
    ) -> Option<Right> {
        let borrows = |at: usize| self.branches[at].level > 0.0;
        if taker == victim || !self.apart(victim, taker).all(borrows) {
            return None;
        }
        if self.apart(taker, victim).any(|at| self.branches[at].guarantees(ask, 0, shortage)) {
            return Some(Right::Guarantee);
        }
        let (own, theirs) = (self.side(taker, victim), self.side(victim, taker));
        self.is_well_below(own, self.branches[own].level, theirs).then_some(Right::FairShare)
    }

    /// Whether `own`, at `level`, is far enough below its sibling `other` to take from it.
    fn is_well_below(&self, own: usize, level: f64, other: usize) -> bool {
        let (wealth, theirs) = (self.wealth_at(own, level), &self.branches[other]);
        let gap = theirs.level - level;
        let is_small = theirs.weight > 0.0
            && gap * theirs.weight < SMALL_OF_CLUSTER
            && gap < SMALL_OF_LEVEL * theirs.level;
        !wealth.is_weightless && wealth < self.wealth(other) && !is_small
    }

    /// Whether a guarantee keeps `taker` from a running pod of `victim` that is charged `loss`.
    pub fn is_guaranteed_against(
        &self,
        taker: Seat,
        shortage: &Shortage,
        victim: Seat,
        loss: &Amounts,
    ) -> bool {
        self.apart(victim, taker).any(|at| self.branches[at].guarantees(loss, 0, shortage))
    }

    /// Takes `loss` off `victim`, if `right` allows that much.
    pub fn take(
        &mut self,
        taker: Seat,
        right: Right,
        shortage: &Shortage,
        victim: Seat,
        loss: &Amounts,
    ) -> bool {
        if self.is_guaranteed_against(taker, shortage, victim, loss) {
            return false;
        }
        self.charge(victim, loss, false, -1);
        let keeps_guarantee = |at: usize| self.branches[at].keeps_guarantee(loss, shortage);
        let is_fair = right == Right::Guarantee
            || (self.wealth(self.side(taker, victim)) <= self.wealth(self.side(victim, taker))
                && self.apart(victim, taker).all(keeps_guarantee));
        if !is_fair {
            self.charge(victim, loss, false, 1);
        }
        is_fair
    }

    /// A pod of `victim` can be taken for a fair share only if it holds no more than this of some
    /// resource that is named. `None` if there is no such bound.
    pub fn slack(&self, taker: Seat, victim: Seat) -> Option<Amounts> {
        let (own, theirs) =
            (&self.branches[self.side(taker, victim)], &self.branches[self.side(victim, taker)]);
        let slack = theirs.used.iter().filter_map(|(resource, used)| {
            // A little less, since levels are compared after rounding.
            let keeps = 0.999_99 * own.level * theirs.weight * self.capacity.get(resource) as f64;
            let is_shared = resource != names::PODS && !names::is_model(resource);
            let counts = is_shared || theirs.guarantee.named(resource).is_some();
            Some((resource, used - keeps as i128)).filter(|(_, slack)| counts && *slack >= 0)
        });
        (theirs.weight > 0.0 && own.level > 0.0).then(|| slack.collect())
    }

    /// Among siblings that ask the same and have no guarantee for it, a poorer one can take whatever
    /// a richer one that has waited no longer can. This gives which siblings `taker` has, and how rich it would be.
    pub fn among_siblings(&self, taker: Seat, ask: &Amounts) -> Option<(Siblings, Wealth)> {
        let is_guaranteed = self.path(taker.0).any(|at| self.branches[at].guarantees_part_of(ask));
        (!is_guaranteed && !self.minds_models(taker)).then(|| {
            (
                Siblings(self.branches[taker.0].parent),
                self.wealth_at(taker.0, self.level_with(taker.0, ask)),
            )
        })
    }

    /// False only if no guarantee lets `taker` take anything for `ask`, which it has not been charged.
    pub fn might_be_guaranteed(&self, taker: Seat, ask: &Amounts) -> bool {
        let best = self.at_best(taker, ask);
        self.path(taker.0)
            .any(|at| self.branches[at].guarantees_part_of(best.as_ref().unwrap_or(ask)))
    }

    /// False only if `taker` can take nothing for `ask`, which it has not been charged.
    pub fn might_reclaim(&self, taker: Seat, ask: &Amounts) -> bool {
        let best = self.at_best(taker, ask);
        let (ask, mut is_guaranteed) = (best.as_ref().unwrap_or(ask), false);
        self.path(taker.0).any(|at| {
            is_guaranteed |= self.branches[at].guarantees_part_of(ask);
            let siblings = self.branches[self.branches[at].parent].children.iter();
            let level = self.level_with(at, ask);
            siblings
                .filter(|other| **other != at && self.branches[**other].level > 0.0)
                .any(|other| is_guaranteed || self.is_well_below(at, level, *other))
        })
    }
}
