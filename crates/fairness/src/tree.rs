//! The queue tree, and what each part of it uses.

use std::sync::Arc;

use berth_model::amounts::Amounts;
use berth_model::changes::QueueState;
use berth_model::queue::QueueMode;
use berth_model::time::Timestamp;
use berth_model::{HashMap, names};

const RESERVE_AFTER_DEFAULT: Millis = 300_000;

/// A leaf of the tree: where one queue's own pods are counted. A parent's own pods sit beside its
/// children, with a weight of 1 and no guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Seat(pub(crate) usize);

pub(crate) const ROOT: usize = 0;
/// For facts that name a queue that does not exist.
const STRAYS: usize = 1;

#[derive(Clone, Default)]
pub(crate) struct Branch {
    pub name: Arc<str>,
    pub parent: usize,
    pub children: Vec<usize>,
    pub weight: f64,
    pub guarantee: Amounts,
    pub limit: Amounts,
    /// The part of the guarantee that is never lent.
    pub unlent: Amounts,
    /// By the pods that will stay, and those that pods are being evicted for.
    pub used: Amounts,
    /// The part of `used` whose pods the guarantee does not cover.
    uncovered: Amounts,
    /// By all pods that are placed, those that are leaving too. Kept only under a limit.
    pub booked: Amounts,
    /// Use, with each child counted for at least what it does not lend.
    pub unavailable: Amounts,
    /// Use by fixed pods, with each child counted for at least its guarantee.
    pub promised: Amounts,
    /// See [`Tree::level_with`].
    pub level: f64,
    mode: (QueueMode, usize),
    reserve_after: Millis,
    min_run_time: Millis,
    max_priority: Option<i32>,
}

#[derive(Clone)]
pub struct Tree {
    /// Parents come before their children.
    pub(crate) branches: Vec<Branch>,
    /// Each queue's branch, and its seat.
    pub(crate) by_name: HashMap<Arc<str>, (usize, Seat)>,
    pub(crate) capacity: Amounts,
    pub(crate) withholds: bool,
    guarantees_more_than_gpus: bool,
}

impl Default for Tree {
    fn default() -> Self {
        Self::new([], Amounts::default())
    }
}

impl Tree {
    /// With nothing in use. A queue whose parent is missing is left out.
    pub fn new<'a>(queues: impl IntoIterator<Item = &'a QueueState>, capacity: Amounts) -> Self {
        let root = Branch { reserve_after: RESERVE_AFTER_DEFAULT, ..Branch::default() };
        let mut tree = Self {
            branches: vec![root],
            by_name: HashMap::default(),
            capacity,
            withholds: false,
            guarantees_more_than_gpus: false,
        };
        tree.sprout(ROOT, "".into());

        let mut children: HashMap<Option<&str>, Vec<&QueueState>> = HashMap::default();
        for queue in queues {
            children.entry(queue.spec.parent.as_deref()).or_default().push(queue);
        }
        let mut unplanted = vec![(None, ROOT, false)];
        while let Some((name, parent, is_spent)) = unplanted.pop() {
            for queue in children.remove(&name).unwrap_or_default() {
                let is_spent = is_spent || queue.is_over_budget;
                let at = tree.plant(queue, parent, is_spent);
                let name = tree.branches[at].name.clone();
                let has_children = children.contains_key(&Some(&*queue.name));
                let seat = if has_children { tree.sprout(at, name.clone()) } else { at };
                tree.by_name.insert(name, (at, Seat(seat)));
                unplanted.push((Some(&queue.name), at, is_spent));
            }
        }
        tree.sum_guarantees();
        tree
    }

    fn sprout(&mut self, parent: usize, name: Arc<str>) -> usize {
        let at = self.branches.len();
        let Branch { mode, reserve_after, min_run_time, max_priority, .. } = self.branches[parent];
        self.branches[parent].children.push(at);
        self.branches.push(Branch {
            name,
            parent,
            weight: 1.0,
            mode,
            reserve_after,
            min_run_time,
            max_priority,
            ..Branch::default()
        });
        at
    }

    fn plant(&mut self, queue: &QueueState, parent: usize, is_spent: bool) -> usize {
        let at = self.sprout(parent, queue.name.as_str().into());
        let (branch, spec) = (&mut self.branches[at], &queue.spec);
        branch.weight = spec.weight.unwrap_or(1.0);
        branch.limit = spec.limit.clone();
        if !is_spent {
            branch.guarantee = spec.guaranteed.clone();
            // Until the guarantees are summed, this holds the lending limit.
            branch.unlent = spec.lending_limit.clone();
        }
        if spec.mode > branch.mode.0 {
            branch.mode = (spec.mode, at);
        }
        branch.reserve_after = spec.reserve_after.unwrap_or(branch.reserve_after);
        branch.min_run_time = spec.min_run_time.unwrap_or(branch.min_run_time);
        branch.max_priority = spec.max_priority.into_iter().chain(branch.max_priority).min();
        at
    }

    fn sum_guarantees(&mut self) {
        let mut sums = vec![Amounts::default(); self.branches.len()];
        for at in (STRAYS..self.branches.len()).rev() {
            let branch = &mut self.branches[at];
            if branch.guarantee.is_empty() {
                branch.guarantee = std::mem::take(&mut sums[at]);
            }
            let unlent =
                branch.unlent.iter().map(|(name, lent)| (name, branch.guarantee.get(name) - lent));
            branch.unlent = unlent.filter(|(_, unlent)| *unlent > 0).collect();
            self.withholds |= !branch.unlent.is_empty();

            for (resource, amount) in branch.guarantee.iter() {
                // A guarantee of zero is kept, since it says that all of the resource is borrowed.
                let sum = &mut sums[branch.parent];
                sum.set(resource, sum.get(resource) + amount);
                self.guarantees_more_than_gpus |=
                    resource != names::GPU && !names::is_model(resource);
            }
            let (mut unavailable, mut promised) =
                (branch.unavailable.clone(), branch.promised.clone());
            unavailable.raise_to(&branch.unlent);
            promised.raise_to(&branch.guarantee);
            let parent = branch.parent;
            self.branches[parent].unavailable.add_all(&unavailable, 1);
            self.branches[parent].promised.add_all(&promised, 1);
        }
    }

    pub fn seat(&self, queue: &str) -> Option<Seat> {
        self.by_name.get(queue).map(|(_, seat)| *seat)
    }

    /// For a pod that runs, whose queue may be missing.
    pub fn seat_of_claim(&self, queue: &str) -> Seat {
        self.seat(queue).unwrap_or(Seat(STRAYS))
    }

    pub fn capacity(&self) -> &Amounts {
        &self.capacity
    }

    /// If not, what a group is short of makes no difference to whom it may evict.
    pub fn guarantees_more_than_gpus(&self) -> bool {
        self.guarantees_more_than_gpus
    }

    /// From a branch up to, but not including, the root.
    pub(crate) fn path(&self, from: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(from), |at| Some(self.branches[*at].parent))
            .take_while(|at| *at != ROOT)
    }

    pub fn used(&self, seat: Seat) -> &Amounts {
        &self.branches[seat.0].used
    }

    pub fn borrows(&self, seat: Seat) -> bool {
        self.branches[seat.0].level > 0.0
    }

    /// With the queue that set it.
    pub fn mode(&self, seat: Seat) -> (QueueMode, &str) {
        let (mode, set_by) = self.branches[seat.0].mode;
        (mode, &self.branches[set_by].name)
    }

    pub fn reserve_after(&self, seat: Seat) -> Millis {
        self.branches[seat.0].reserve_after
    }

    pub fn min_run_time(&self, seat: Seat) -> Millis {
        self.branches[seat.0].min_run_time
    }

    pub fn max_priority(&self, seat: Seat) -> Option<i32> {
        self.branches[seat.0].max_priority
    }

    /// Its own, or that of a queue above it.
    pub fn has_guarantee(&self, seat: Seat) -> bool {
        self.path(seat.0).any(|at| !self.branches[at].guarantee.is_empty())
    }

    /// Whether a guarantee or a limit over `seat` names a GPU model.
    pub fn minds_models(&self, seat: Seat) -> bool {
        self.path(seat.0).map(|at| &self.branches[at]).any(|branch| {
            branch
                .guarantee
                .iter()
                .chain(branch.limit.iter())
                .any(|(name, _)| names::is_model(name))
        })
    }

    /// Counts `charge` as in use, or with a `sign` of -1 stops counting it.
    pub fn charge(&mut self, seat: Seat, charge: &Amounts, non_preemptible: bool, sign: i128) {
        if self.withholds {
            self.charge_above_floors(seat, charge, sign, |b| (&mut b.unavailable, &b.unlent));
        }
        let mut at = seat.0;
        while at != ROOT {
            let branch = &mut self.branches[at];
            branch.used.add_all(charge, sign);
            if !branch.guarantee.is_empty() && !branch.covers(charge) {
                branch.uncovered.add_all(charge, sign);
            }
            self.branches[at].level = self.level_with(at, &Amounts::default());
            at = self.branches[at].parent;
        }
        self.branches[ROOT].used.add_all(charge, sign);
        if non_preemptible {
            self.charge_above_floors(seat, charge, sign, |b| (&mut b.promised, &b.guarantee));
        }
    }

    /// A parent feels only the part of a change that lies above its child's floor.
    fn charge_above_floors(
        &mut self,
        seat: Seat,
        charge: &Amounts,
        sign: i128,
        tally_and_floor: fn(&mut Branch) -> (&mut Amounts, &Amounts),
    ) {
        for (resource, amount) in charge.iter() {
            let (mut at, mut change) = (seat.0, sign * amount);
            while change != 0 {
                let (tally, floor) = tally_and_floor(&mut self.branches[at]);
                let (before, floor) = (tally.get(resource), floor.get(resource));
                tally.add(resource, change);
                change =
                    if at == ROOT { 0 } else { (before + change).max(floor) - before.max(floor) };
                at = self.branches[at].parent;
            }
        }
    }

    /// Counts `charge` against the hard limits, which bind until a pod is gone.
    pub fn book(&mut self, seat: Seat, charge: &Amounts, sign: i128) {
        let mut at = seat.0;
        while at != ROOT {
            let branch = &mut self.branches[at];
            if !branch.limit.is_empty() {
                branch.booked.add_all(charge, sign);
            }
            at = branch.parent;
        }
    }

    /// What a branch would borrow with `more` in use: its largest share of any of the cluster's
    /// resources, over its weight. Of a resource that the guarantee does not name, the pods that it
    /// covers borrow the same fraction as they do of one that it does.
    pub(crate) fn level_with(&self, at: usize, more: &Amounts) -> f64 {
        let branch = &self.branches[at];
        let used = |resource: &str| (branch.used.get(resource) + more.get(resource)) as f64;
        let of_cluster = |resource: &str, amount: f64| match self.capacity.get(resource) {
            0 => 0.0,
            capacity => amount / capacity as f64,
        };
        let (mut share, mut fraction) = (0.0_f64, f64::from(branch.guarantee.is_empty()));
        for (resource, guarantee) in branch.guarantee.iter() {
            let spoken_for = branch.spoken_for(resource, more.get(resource)) as f64;
            let borrowed = spoken_for - guarantee as f64;
            if borrowed > 0.0 {
                share = share.max(of_cluster(resource, borrowed));
                fraction = fraction.max(borrowed / spoken_for);
            }
        }
        if !branch.guarantee.is_empty() && branch.guarantee.named(names::GPU).is_none() {
            share = share.max(of_cluster(names::GPU, branch.gpus_beyond_models(more) as f64));
        }
        let is_uncovered = !branch.guarantee.is_empty() && !branch.covers(more);
        for (resource, _) in branch.used.iter().chain(more.iter()) {
            let is_shared = resource != names::PODS && !names::is_model(resource);
            if is_shared && branch.guarantee.named(resource).is_none() {
                let uncovered =
                    branch.uncovered.get(resource) + i128::from(is_uncovered) * more.get(resource);
                let borrowed = uncovered as f64 + fraction * (used(resource) - uncovered as f64);
                share = share.max(of_cluster(resource, borrowed));
            }
        }
        if branch.weight > 0.0 { share / branch.weight } else { share }
    }

    /// `ask`, as it would be charged on a GPU model that its queue still has a guarantee of.
    pub(crate) fn at_best(&self, seat: Seat, ask: &Amounts) -> Option<Amounts> {
        let gpus = ask.named(names::GPU)?;
        let (model, _) = self.path(seat.0).find_map(|at| {
            let branch = &self.branches[at];
            branch.guarantee.iter().find(|(resource, guarantee)| {
                names::is_model(resource) && branch.used.get(resource) + gpus <= *guarantee
            })
        })?;
        let mut ask = ask.clone();
        ask.set(model, gpus);
        Some(ask)
    }
}
