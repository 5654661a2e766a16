//! How much more a queue may use, however much capacity the nodes have free.

use berth_model::amounts::{Amounts, format_amount};
use berth_model::reason::{Cause, Reason};

use crate::tree::{Branch, LeafId, QueueTree, ROOT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bound {
    Limit,
    /// The rest is other queues' guarantees, which those queues do not lend.
    LendingLimit,
    /// The rest is other queues' guarantees, which a non-preemptible pod may not borrow.
    OthersGuarantee,
}

#[derive(Clone, Debug)]
pub struct Ceiling {
    pub resource: String,
    /// Never negative.
    pub left: i128,
    bound: Bound,
    /// The branch that sets the bound.
    branch: usize,
}

/// Capacity that the cluster has, but could not serve a guarantee with.
#[derive(Clone, Debug, Default)]
pub struct UnusableCapacity {
    /// What is idle on nodes that are out of service.
    pub idle: Amounts,
    /// For a non-preemptible pod: the capacity of the nodes that the pod cannot use, less what
    /// non-preemptible pods have there.
    pub on_ineligible_nodes: Amounts,
}

/// Keeps the lowest ceiling on each resource.
fn lower(ceilings: &mut Vec<Ceiling>, resource: &str, left: i128, bound: Bound, branch: usize) {
    let ceiling = Ceiling { resource: resource.to_owned(), left: left.max(0), bound, branch };
    match ceilings.iter_mut().find(|known| known.resource == resource) {
        Some(known) if known.left <= ceiling.left => {}
        Some(known) => *known = ceiling,
        None => ceilings.push(ceiling),
    }
}

impl QueueTree {
    /// Whether a pod's ceilings depend on [`UnusableCapacity`].
    pub fn depends_on_unusable(&self, non_preemptible: bool) -> bool {
        self.withholds || non_preemptible
    }

    /// The lowest ceiling on each resource that has one. `with_terminating` counts terminating pods
    /// too.
    pub fn ceilings(
        &self,
        leaf: LeafId,
        non_preemptible: bool,
        unusable: &UnusableCapacity,
        with_terminating: bool,
    ) -> Vec<Ceiling> {
        let mut ceilings = self.limits(leaf, with_terminating);
        let mut lower =
            |resource: &str, left, bound, index| lower(&mut ceilings, resource, left, bound, index);
        for index in self.path(leaf.0).chain([ROOT]) {
            let branch = &self.branches[index];

            let sizes = if index == ROOT { &self.capacity } else { &branch.limit };
            for (resource, size) in
                sizes.iter().filter(|_| self.depends_on_unusable(non_preemptible))
            {
                let less =
                    |part: &Amounts| if index == ROOT { size - part.get(resource) } else { size };
                let left = |size, parts| {
                    self.headroom_with_set_asides(leaf, index, (resource, size), parts)
                };
                // Where no queue withholds anything, only the nodes can say that nothing is free.
                let idle = less(&unusable.idle) - branch.used.get(resource);
                let withheld = self
                    .withholds
                    .then(|| left(less(&unusable.idle), |b| (&b.used_or_withheld, &b.withheld)));
                if let Some(left) = withheld.filter(|left| *left < idle) {
                    lower(resource, left, Bound::LendingLimit, index);
                }
                let has_guarantee =
                    |child: &usize| self.branches[*child].guarantee.get(resource) > 0;
                if non_preemptible && branch.children.iter().any(has_guarantee) {
                    let left = left(less(&unusable.on_ineligible_nodes), |b| {
                        (&b.unreclaimable, &b.guarantee)
                    });
                    lower(resource, left, Bound::OthersGuarantee, index);
                }
            }
        }
        ceilings
    }

    /// The ceilings that queues' limits set.
    pub fn limits(&self, leaf: LeafId, with_terminating: bool) -> Vec<Ceiling> {
        let mut ceilings = Vec::new();
        for index in self.path(leaf.0) {
            let branch = &self.branches[index];
            for (resource, limit) in branch.limit.iter() {
                let allocated = if with_terminating { branch.allocated.get(resource) } else { 0 };
                let left = limit - branch.used.get(resource).max(allocated);
                lower(&mut ceilings, resource, left, Bound::Limit, index);
            }
        }
        ceilings
    }

    /// False if a limit has been lowered below what is in use.
    pub fn is_within_limits(&self, leaf: LeafId) -> bool {
        let mut branches = self.path(leaf.0).map(|index| &self.branches[index]);
        branches
            .all(|branch| branch.limit.iter().all(|(name, limit)| branch.used.get(name) <= limit))
    }

    /// How much more of `resource` `leaf` may use, if the branch `top` has `size` in all. A
    /// set-aside is an amount that counts against a branch's parent even while idle: the branch's
    /// guarantee, or the unlent part of the guarantee. So the headroom is what `top` has left, plus
    /// the unused set-asides of `leaf` and of its ancestors below `top`.
    fn headroom_with_set_asides(
        &self,
        leaf: LeafId,
        top: usize,
        (resource, size): (&str, i128),
        usage_and_set_aside: fn(&Branch) -> (&Amounts, &Amounts),
    ) -> i128 {
        let unused_set_asides = self.path(leaf.0).take_while(|index| *index != top).map(|index| {
            let (usage, set_aside) = usage_and_set_aside(&self.branches[index]);
            (set_aside.get(resource) - usage.get(resource)).max(0)
        });
        let (usage, _) = usage_and_set_aside(&self.branches[top]);
        (size - usage.get(resource)).max(0) + unused_set_asides.sum::<i128>()
    }

    /// Whether evicting a pod of `victim` could raise `ceiling`.
    pub fn eviction_may_raise(&self, ceiling: &Ceiling, victim: LeafId) -> bool {
        ceiling.bound != Bound::OthersGuarantee
            && self.path(victim.0).chain([ROOT]).any(|index| index == ceiling.branch)
    }

    /// If the ceiling is a queue's limit: the queue's name, and its usage of the resource.
    pub fn limit_of(&self, ceiling: &Ceiling) -> Option<(&str, i128)> {
        let branch = &self.branches[ceiling.branch];
        (ceiling.bound == Bound::Limit).then(|| (&*branch.name, branch.used.get(&ceiling.resource)))
    }

    /// Whether a change in other queues' usage can raise a ceiling of `leaf`.
    pub fn is_bound_by_others(&self, leaf: LeafId) -> bool {
        self.withholds
            || self.path(leaf.0).skip(1).any(|index| !self.branches[index].limit.is_empty())
    }

    /// Why `who`, which waits in `leaf`, cannot have `requested` under `ceiling`.
    pub fn explain(&self, leaf: LeafId, ceiling: &Ceiling, who: &str, requested: i128) -> Reason {
        let resource = &*ceiling.resource;
        let branch = &self.branches[ceiling.branch];
        let queue = &self.branches[leaf.0].name;
        let above = &branch.name;
        let amount = |amount| format_amount(resource, amount);
        let left = amount(ceiling.left);
        let needs = format!("{who} needs {}", amount(requested));
        let among =
            if ceiling.branch == ROOT { String::new() } else { format!(" under \"{above}\"") };
        match ceiling.bound {
            Bound::Limit => {
                let limit = branch.limit.get(resource);
                let used = branch.used.get(resource).max(branch.allocated.get(resource));
                let advice = if requested > limit { ", so the limit must be raised" } else { "" };
                let place = if above == queue {
                    String::new()
                } else {
                    format!(", above queue \"{queue}\",")
                };
                let limit = amount(limit);
                let used = amount(used);
                let message = format!(
                    "queue \"{above}\"{place} is limited to {limit} {resource}: {used} in use, and {needs}{advice}"
                );
                Reason::new(Cause::QueueLimit, message)
            }
            Bound::LendingLimit => Reason::new(
                Cause::GuaranteedToOthers,
                format!(
                    "queue \"{queue}\" may take {left} more {resource}, and {needs}: the rest is in use, or is kept by the lendingLimit of {}{among}",
                    self.withholding_queues(leaf, ceiling, |branch| &branch.withheld)
                ),
            ),
            Bound::OthersGuarantee => Reason::new(
                Cause::GuaranteedToOthers,
                format!(
                    "pods of queue \"{queue}\" that are not preemptible may take {left} more {resource}, and {needs}: the rest of the usable nodes is held by such pods, or is guaranteed to {}{among}",
                    self.withholding_queues(leaf, ceiling, |branch| &branch.guarantee)
                ),
            ),
        }
    }

    /// Names the other queues whose guarantee, or unlent part of one, lowers `ceiling`.
    fn withholding_queues(
        &self,
        leaf: LeafId,
        ceiling: &Ceiling,
        set_aside: fn(&Branch) -> &Amounts,
    ) -> String {
        const NAMED: usize = 3;
        let withholding_queues = self.branches.iter().enumerate().filter(|(index, branch)| {
            set_aside(branch).get(&ceiling.resource) > 0
                && self.path(*index).skip(1).chain([ROOT]).any(|above| above == ceiling.branch)
                && self.path(leaf.0).all(|on_path| on_path != *index)
        });
        let names: Vec<String> = withholding_queues
            .take(NAMED + 1)
            .map(|(_, branch)| format!("\"{}\"", branch.name))
            .collect();
        match names.len() {
            0 => "no other queue".to_owned(),
            1 => format!("queue {}", names[0]),
            2..=NAMED => format!("queues {}", names.join(", ")),
            _ => format!("queues {} and others", names[..NAMED].join(", ")),
        }
    }
}
