//! How much more a queue may use, whatever room the nodes have.

use berth_model::amounts::{Amounts, format_amount};
use berth_model::reason::{Cause, Reason};

use crate::tree::{Branch, ROOT};
use crate::{Seat, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bound {
    Limit,
    /// The rest is other queues' guarantees, which they do not lend.
    Unlent,
    /// The rest is other queues' guarantees, which a pod that cannot be evicted may not borrow.
    Promised,
}

#[derive(Clone, Debug)]
pub struct Ceiling {
    pub resource: String,
    /// Never negative.
    pub left: i128,
    bound: Bound,
    at: usize,
}

/// What the cluster has, but could not serve a guarantee with.
#[derive(Clone, Debug, Default)]
pub struct Unusable {
    /// What is idle on nodes that are out of service.
    pub idle: Amounts,
    /// For a pod that cannot be evicted: all of the nodes that it cannot use, less what such pods
    /// hold there.
    pub reclaimable: Amounts,
}

impl Tree {
    /// Whether a pod's ceilings depend on what is [`Unusable`].
    pub fn minds_unusable(&self, non_preemptible: bool) -> bool {
        self.withholds || non_preemptible
    }

    /// The lowest ceiling on each resource that has one. `right_now` counts the pods that are
    /// leaving too.
    pub fn ceilings(
        &self,
        seat: Seat,
        non_preemptible: bool,
        unusable: &Unusable,
        right_now: bool,
    ) -> Vec<Ceiling> {
        let mut ceilings: Vec<Ceiling> = Vec::new();
        let mut lower = |resource: &str, left: i128, bound, at| {
            let ceiling = Ceiling { resource: resource.to_owned(), left: left.max(0), bound, at };
            match ceilings.iter_mut().find(|known| known.resource == resource) {
                Some(known) if known.left <= ceiling.left => {}
                Some(known) => *known = ceiling,
                None => ceilings.push(ceiling),
            }
        };
        for at in self.path(seat.0).chain([ROOT]) {
            let branch = &self.branches[at];
            for (resource, limit) in branch.limit.iter() {
                let booked = if right_now { branch.booked.get(resource) } else { 0 };
                lower(resource, limit - branch.used.get(resource).max(booked), Bound::Limit, at);
            }
            let sizes = if at == ROOT { &self.capacity } else { &branch.limit };
            for (resource, size) in sizes.iter().filter(|_| self.minds_unusable(non_preemptible)) {
                let less =
                    |part: &Amounts| if at == ROOT { size - part.get(resource) } else { size };
                let left = |size, parts| self.left_above_floors(seat, at, (resource, size), parts);
                // Where nothing is kept back, only the nodes can say that there is no room.
                let idle = less(&unusable.idle) - branch.used.get(resource);
                let unlent = self
                    .withholds
                    .then(|| left(less(&unusable.idle), |b| (&b.unavailable, &b.unlent)));
                if let Some(left) = unlent.filter(|left| *left < idle) {
                    lower(resource, left, Bound::Unlent, at);
                }
                let is_promised = |child: &usize| self.branches[*child].guarantee.get(resource) > 0;
                if non_preemptible && branch.children.iter().any(is_promised) {
                    let left = left(less(&unusable.reclaimable), |b| (&b.promised, &b.guarantee));
                    lower(resource, left, Bound::Promised, at);
                }
            }
        }
        ceilings
    }

    /// What is left of `size` at `top`, and of the floors on the way there.
    fn left_above_floors(
        &self,
        seat: Seat,
        top: usize,
        (resource, size): (&str, i128),
        tally_and_floor: fn(&Branch) -> (&Amounts, &Amounts),
    ) -> i128 {
        let own = self.path(seat.0).take_while(|at| *at != top).map(|at| {
            let (tally, floor) = tally_and_floor(&self.branches[at]);
            (floor.get(resource) - tally.get(resource)).max(0)
        });
        let (tally, _) = tally_and_floor(&self.branches[top]);
        (size - tally.get(resource)).max(0) + own.sum::<i128>()
    }

    /// Whether evicting a pod of `victim` could raise `ceiling`.
    pub fn relieves(&self, ceiling: &Ceiling, victim: Seat) -> bool {
        ceiling.bound != Bound::Promised
            && self.path(victim.0).chain([ROOT]).any(|at| at == ceiling.at)
    }

    /// If the ceiling is a queue's limit: that queue, and how much of the resource it uses.
    pub fn limit_of(&self, ceiling: &Ceiling) -> Option<(&str, i128)> {
        let branch = &self.branches[ceiling.at];
        (ceiling.bound == Bound::Limit).then(|| (&*branch.name, branch.used.get(&ceiling.resource)))
    }

    /// Whether what other queues use can raise a ceiling of `seat`.
    pub fn is_bound_by_others(&self, seat: Seat) -> bool {
        self.withholds || self.path(seat.0).skip(1).any(|at| !self.branches[at].limit.is_empty())
    }

    /// Why `who`, of `seat`, cannot have `asked` under `ceiling`.
    pub fn explain(&self, seat: Seat, ceiling: &Ceiling, who: &str, asked: i128) -> Reason {
        let (resource, branch) = (&*ceiling.resource, &self.branches[ceiling.at]);
        let (queue, above) = (&self.branches[seat.0].name, &branch.name);
        let amount = |amount| format_amount(resource, amount);
        let (left, needs) = (amount(ceiling.left), format!("{who} needs {}", amount(asked)));
        let among = if ceiling.at == ROOT { String::new() } else { format!(" under \"{above}\"") };
        match ceiling.bound {
            Bound::Limit => {
                let limit = branch.limit.get(resource);
                let used = branch.used.get(resource).max(branch.booked.get(resource));
                let outlook = if asked > limit { ", so the limit must be raised" } else { "" };
                let place = if above == queue {
                    String::new()
                } else {
                    format!(", above queue \"{queue}\",")
                };
                let (limit, used) = (amount(limit), amount(used));
                let message = format!(
                    "queue \"{above}\"{place} is limited to {limit} {resource}: {used} in use, and {needs}{outlook}"
                );
                Reason::new(Cause::QueueLimit, message)
            }
            Bound::Unlent => Reason::new(
                Cause::GuaranteedToOthers,
                format!(
                    "queue \"{queue}\" may take {left} more {resource}, and {needs}: the rest is in use, or is kept by the lendingLimit of {}{among}",
                    self.keepers(seat, ceiling, |branch| &branch.unlent)
                ),
            ),
            Bound::Promised => Reason::new(
                Cause::GuaranteedToOthers,
                format!(
                    "pods of queue \"{queue}\" that are not preemptible may take {left} more {resource}, and {needs}: the rest of the usable nodes is held by such pods, or is guaranteed to {}{among}",
                    self.keepers(seat, ceiling, |branch| &branch.guarantee)
                ),
            ),
        }
    }

    fn keepers(&self, seat: Seat, ceiling: &Ceiling, floor: fn(&Branch) -> &Amounts) -> String {
        const NAMED: usize = 3;
        let keepers = self.branches.iter().enumerate().filter(|(at, branch)| {
            floor(branch).get(&ceiling.resource) > 0
                && self.path(*at).skip(1).chain([ROOT]).any(|above| above == ceiling.at)
                && self.path(seat.0).all(|own| own != *at)
        });
        let names: Vec<String> =
            keepers.take(NAMED + 1).map(|(_, branch)| format!("\"{}\"", branch.name)).collect();
        match names.len() {
            0 => "no other queue".to_owned(),
            1 => format!("queue {}", names[0]),
            2..=NAMED => format!("queues {}", names.join(", ")),
            _ => format!("queues {} and others", names[..NAMED].join(", ")),
        }
    }
}
