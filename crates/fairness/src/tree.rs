//! The queue tree, and the usage of each branch.

use std::sync::Arc;
use std::time::Duration;

use berth_model::amounts::Amounts;
use berth_model::changes::QueueState;
use berth_model::queue::{QueueMode, QueuePreemption};
use berth_model::{HashMap, names};

const RESERVE_AFTER_DEFAULT: Duration = Duration::from_secs(300);

/// A leaf of the tree, where the pods that name one queue are counted. A queue with children gets
/// an extra leaf beside them, with a weight of 1 and no guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeafId(pub(crate) usize);

pub(crate) const ROOT: usize = 0;
/// The leaf for prebound pods that name a queue that does not exist.
const UNKNOWN_QUEUE: usize = 1;

/// A queue with its descendants, or the extra leaf of a queue that has children.
#[derive(Clone, Default)]
pub(crate) struct Branch {
    pub name: Arc<str>,
    pub parent: usize,
    pub children: Vec<usize>,
    /// `configured_weight` times `standing`.
    pub weight: f64,
    pub configured_weight: f64,
    pub past_usage: Option<f64>,
    /// From 1, for a branch that has borrowed nothing in the past or whose past does not count, towards 0.
    pub standing: f64,
    pub guarantee: Amounts,
    pub limit: Amounts,
    /// The part of the guarantee that is never lent.
    pub withheld: Amounts,
    /// The usage of the pods that will stay, and of preemptors that wait for their victims.
    pub used: Amounts,
    /// The part of `used` whose pods the guarantee does not cover.
    uncovered: Amounts,
    /// The usage of all placed pods, terminating ones too. Kept only under a limit.
    pub allocated: Amounts,
    /// Usage, with each child counted for at least what the child does not lend.
    pub used_or_withheld: Amounts,
    /// The usage of non-preemptible pods, with each child counted for at least its guarantee.
    pub unreclaimable: Amounts,
    /// See [`QueueTree::weighted_share_with`].
    pub weighted_share: f64,
    /// The effective mode, and the branch that set it.
    mode: (QueueMode, usize),
    reserve_after: Duration,
    min_run_time: Duration,
    max_priority: Option<i32>,
    preemption: QueuePreemption,
}

#[derive(Clone)]
pub struct QueueTree {
    /// Parents come before their children.
    pub(crate) branches: Vec<Branch>,
    /// Each queue's branch and leaf.
    pub(crate) by_name: HashMap<Arc<str>, (usize, LeafId)>,
    pub(crate) capacity: Amounts,
    /// Some queue does not lend all of its guarantee.
    pub(crate) withholds: bool,
    guarantees_more_than_gpus: bool,
}

impl Default for QueueTree {
    fn default() -> Self {
        Self::new([], Amounts::default())
    }
}

impl QueueTree {
    /// A tree with nothing in use. A queue whose parent is missing is left out.
    pub fn new<'a>(queues: impl IntoIterator<Item = &'a QueueState>, capacity: Amounts) -> Self {
        let root = Branch { reserve_after: RESERVE_AFTER_DEFAULT, ..Branch::default() };
        let mut tree = Self {
            branches: vec![root],
            by_name: HashMap::default(),
            capacity,
            withholds: false,
            guarantees_more_than_gpus: false,
        };
        tree.add_branch(ROOT, "".into());

        let mut children: HashMap<Option<&str>, Vec<&QueueState>> = HashMap::default();
        let queues = Vec::from_iter(queues);
        for &queue in &queues {
            children.entry(queue.spec.parent.as_deref()).or_default().push(queue);
        }
        let mut to_visit = vec![(None, ROOT, false)];
        while let Some((name, parent, is_over_budget)) = to_visit.pop() {
            for queue in children.remove(&name).unwrap_or_default() {
                let is_over_budget = is_over_budget || queue.is_over_budget;
                let index = tree.add_queue(queue, parent, is_over_budget);
                let name = tree.branches[index].name.clone();
                let has_children = children.contains_key(&Some(&*queue.name));
                let leaf = if has_children { tree.add_branch(index, name.clone()) } else { index };
                tree.by_name.insert(name, (index, LeafId(leaf)));
                to_visit.push((Some(&queue.name), index, is_over_budget));
            }
        }
        tree.sum_guarantees();
        tree.update_past_usage(queues);
        tree
    }

    fn add_branch(&mut self, parent: usize, name: Arc<str>) -> usize {
        let index = self.branches.len();
        let Branch { mode, reserve_after, min_run_time, max_priority, preemption, .. } =
            self.branches[parent];
        self.branches[parent].children.push(index);
        self.branches.push(Branch {
            name,
            parent,
            weight: 1.0,
            configured_weight: 1.0,
            standing: 1.0,
            mode,
            reserve_after,
            min_run_time,
            max_priority,
            preemption,
            ..Branch::default()
        });
        index
    }

    fn add_queue(&mut self, queue: &QueueState, parent: usize, is_over_budget: bool) -> usize {
        let index = self.add_branch(parent, queue.name.as_str().into());
        let branch = &mut self.branches[index];
        let spec = &queue.spec;
        branch.weight = spec.weight.unwrap_or(1.0);
        branch.configured_weight = branch.weight;
        branch.limit = spec.limit.clone();
        if !is_over_budget {
            branch.guarantee = spec.guaranteed.clone();
            // Until `sum_guarantees` runs, `withheld` is the lending limit.
            branch.withheld = spec.lending_limit.clone();
        }
        if spec.mode > branch.mode.0 {
            branch.mode = (spec.mode, index);
        }
        branch.reserve_after = spec.reserve_after.unwrap_or(branch.reserve_after);
        branch.min_run_time = spec.min_run_time.unwrap_or(branch.min_run_time);
        branch.preemption = spec.preemption.or(branch.preemption);
        branch.max_priority = spec.max_priority.into_iter().chain(branch.max_priority).min();
        index
    }

    fn sum_guarantees(&mut self) {
        let mut sums = vec![Amounts::default(); self.branches.len()];
        for index in (UNKNOWN_QUEUE..self.branches.len()).rev() {
            let branch = &mut self.branches[index];
            if branch.guarantee.is_empty() {
                branch.guarantee = std::mem::take(&mut sums[index]);
            }
            let withheld = branch
                .withheld
                .iter()
                .map(|(name, lent)| (name, branch.guarantee.get(name) - lent));
            branch.withheld = withheld.filter(|(_, withheld)| *withheld > 0).collect();
            self.withholds |= !branch.withheld.is_empty();

            for (resource, amount) in branch.guarantee.iter() {
                // A guarantee of zero is kept, since it says that all of the resource is borrowed.
                let sum = &mut sums[branch.parent];
                sum.set(resource, sum.get(resource) + amount);
                self.guarantees_more_than_gpus |=
                    resource != names::GPU && !names::is_model(resource);
            }
            let mut used_or_withheld = branch.used_or_withheld.clone();
            let mut unreclaimable = branch.unreclaimable.clone();
            used_or_withheld.raise_to(&branch.withheld);
            unreclaimable.raise_to(&branch.guarantee);
            let parent = branch.parent;
            self.branches[parent].used_or_withheld.add_all(&used_or_withheld, 1);
            self.branches[parent].unreclaimable.add_all(&unreclaimable, 1);
        }
    }

    /// A tree that is charged with what the queues use, all as if preemptible.
    pub fn with_usage(queues: &[QueueState], capacity: Amounts) -> Self {
        let mut tree = Self::new(queues, capacity);
        for queue in queues {
            tree.charge(tree.leaf_or_unknown(&queue.name), &queue.used, false, 1);
        }
        tree
    }

    pub fn leaf(&self, queue: &str) -> Option<LeafId> {
        self.by_name.get(queue).map(|(_, leaf)| *leaf)
    }

    /// For a pod whose queue may be missing.
    pub fn leaf_or_unknown(&self, queue: &str) -> LeafId {
        self.leaf(queue).unwrap_or(LeafId(UNKNOWN_QUEUE))
    }

    pub fn capacity(&self) -> &Amounts {
        &self.capacity
    }

    /// If false, a group's shortage makes no difference to whom the group may evict.
    pub fn guarantees_more_than_gpus(&self) -> bool {
        self.guarantees_more_than_gpus
    }

    /// From a branch up to, but not including, the root.
    pub(crate) fn path(&self, from: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(from), |index| Some(self.branches[*index].parent))
            .take_while(|index| *index != ROOT)
    }

    pub fn used(&self, leaf: LeafId) -> &Amounts {
        &self.branches[leaf.0].used
    }

    pub fn borrows(&self, leaf: LeafId) -> bool {
        self.branches[leaf.0].weighted_share > 0.0
    }

    /// The effective mode, and the name of the queue that set it.
    pub fn mode(&self, leaf: LeafId) -> (QueueMode, &str) {
        let (mode, set_by) = self.branches[leaf.0].mode;
        (mode, &self.branches[set_by].name)
    }

    pub fn reserve_after(&self, leaf: LeafId) -> Duration {
        self.branches[leaf.0].reserve_after
    }

    pub fn min_run_time(&self, leaf: LeafId) -> Duration {
        self.branches[leaf.0].min_run_time
    }

    pub fn max_priority(&self, leaf: LeafId) -> Option<i32> {
        self.branches[leaf.0].max_priority
    }

    pub fn preemption(&self, leaf: LeafId) -> QueuePreemption {
        self.branches[leaf.0].preemption
    }

    /// Whether the queue or any ancestor has a guarantee.
    pub fn has_guarantee(&self, leaf: LeafId) -> bool {
        self.path(leaf.0).any(|index| !self.branches[index].guarantee.is_empty())
    }

    /// Whether a guarantee or a limit over `leaf` names a GPU model.
    pub fn has_model_quota(&self, leaf: LeafId) -> bool {
        self.path(leaf.0).map(|index| &self.branches[index]).any(|branch| {
            branch
                .guarantee
                .iter()
                .chain(branch.limit.iter())
                .any(|(name, _)| names::is_model(name))
        })
    }

    /// Counts `charge` as in use, or with a `sign` of -1 stops counting it.
    pub fn charge(&mut self, leaf: LeafId, charge: &Amounts, non_preemptible: bool, sign: i128) {
        if self.withholds {
            self.charge_beyond_set_asides(leaf, charge, sign, |b| {
                (&mut b.used_or_withheld, &b.withheld)
            });
        }
        let mut index = leaf.0;
        while index != ROOT {
            let branch = &mut self.branches[index];
            branch.used.add_all(charge, sign);
            if !branch.guarantee.is_empty() && !branch.covers(charge) {
                branch.uncovered.add_all(charge, sign);
            }
            self.branches[index].weighted_share =
                self.weighted_share_with(index, &Amounts::default());
            index = self.branches[index].parent;
        }
        self.branches[ROOT].used.add_all(charge, sign);
        if non_preemptible {
            self.charge_beyond_set_asides(leaf, charge, sign, |b| {
                (&mut b.unreclaimable, &b.guarantee)
            });
        }
    }

    /// A branch's set-aside (its guarantee, or the unlent part of the guarantee) counts against the
    /// parent even while idle, so the parent is charged only for usage beyond the set-aside.
    fn charge_beyond_set_asides(
        &mut self,
        leaf: LeafId,
        charge: &Amounts,
        sign: i128,
        usage_and_set_aside: fn(&mut Branch) -> (&mut Amounts, &Amounts),
    ) {
        for (resource, amount) in charge.iter() {
            let mut index = leaf.0;
            let mut change = sign * amount;
            while change != 0 {
                let (usage, set_aside) = usage_and_set_aside(&mut self.branches[index]);
                let before = usage.get(resource);
                let set_aside = set_aside.get(resource);
                usage.add(resource, change);
                change = if index == ROOT {
                    0
                } else {
                    (before + change).max(set_aside) - before.max(set_aside)
                };
                index = self.branches[index].parent;
            }
        }
    }

    /// Counts `charge` against the hard limits, which bind until a pod is gone.
    pub fn charge_limits(&mut self, leaf: LeafId, charge: &Amounts, sign: i128) {
        let mut index = leaf.0;
        while index != ROOT {
            let branch = &mut self.branches[index];
            if !branch.limit.is_empty() {
                branch.allocated.add_all(charge, sign);
            }
            index = branch.parent;
        }
    }

    /// The branch's dominant share divided by its weight, with `more` in use. Only borrowed usage
    /// counts, which is usage beyond the guarantee.
    ///
    /// Pods that the guarantee covers also use resources that it does not name. Those count in
    /// proportion: if the guarantee names only GPUs and a quarter of the GPUs in use are borrowed,
    /// so is a quarter of these pods' CPU.
    pub(crate) fn weighted_share_with(&self, index: usize, more: &Amounts) -> f64 {
        let branch = &self.branches[index];
        let used = |resource: &str| (branch.used.get(resource) + more.get(resource)) as f64;
        let of_cluster = |resource: &str, amount: f64| match self.capacity.get(resource) {
            0 => 0.0,
            capacity => amount / capacity as f64,
        };
        let mut share = 0.0_f64;
        let mut fraction = f64::from(branch.guarantee.is_empty());
        for (resource, guarantee) in branch.guarantee.iter() {
            let usage_against_guarantee =
                branch.usage_against_guarantee(resource, more.get(resource)) as f64;
            let borrowed = usage_against_guarantee - guarantee as f64;
            if borrowed > 0.0 {
                share = share.max(of_cluster(resource, borrowed));
                fraction = fraction.max(borrowed / usage_against_guarantee);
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

    /// `charge`, as it would be charged on a GPU model that the queue has guarantee left for.
    pub(crate) fn on_guaranteed_model(&self, leaf: LeafId, charge: &Amounts) -> Option<Amounts> {
        let gpus = charge.named(names::GPU)?;
        let (model, _) = self.path(leaf.0).find_map(|index| {
            let branch = &self.branches[index];
            branch.guarantee.iter().find(|(resource, guarantee)| {
                names::is_model(resource) && branch.used.get(resource) + gpus <= *guarantee
            })
        })?;
        let mut charge = charge.clone();
        charge.set(model, gpus);
        Some(charge)
    }
}
