//! Each queue's fair share, as a number to show. Scheduling compares queues directly, and comes to
//! these numbers when one resource is scarce and pods are small.

use std::collections::BTreeMap;

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::tree::{LeafId, QueueTree, ROOT};

/// A queue's figures, including its descendants'.
#[derive(Clone, Debug, Default)]
pub struct QueueShare {
    pub guarantee: Amounts,
    pub share: Amounts,
    pub used: Amounts,
    pub demand: Amounts,
}

/// One branch's part in the division of one resource.
#[derive(Clone, Copy, Default)]
struct Allotment {
    /// What the branch would use or withhold, within its limit.
    demand: f64,
    share: f64,
}

impl QueueTree {
    /// `waiting` is what each leaf requests beyond its usage.
    pub fn shares(&self, waiting: &[(LeafId, Amounts)]) -> BTreeMap<String, QueueShare> {
        let mut demands: Vec<Amounts> = self.branches.iter().map(|b| b.used.clone()).collect();
        for (leaf, requested) in waiting {
            for index in self.path(leaf.0) {
                demands[index].add_all(requested, 1);
            }
        }
        let mut shares = vec![Amounts::default(); self.branches.len()];
        let is_shared = |resource: &str| resource != names::PODS && !names::is_model(resource);
        for (resource, capacity) in self.capacity.iter().filter(|(name, _)| is_shared(name)) {
            for (index, part) in self.divide(resource, capacity, &demands).into_iter().enumerate() {
                shares[index]
                    .add(resource, (part.share.round() as i128).min(demands[index].get(resource)));
            }
        }
        let of_queue = |index: usize| QueueShare {
            guarantee: self.branches[index].guarantee.clone(),
            share: shares[index].clone(),
            used: self.branches[index].used.clone(),
            demand: demands[index].clone(),
        };
        self.by_name.iter().map(|(name, (index, _))| (name.to_string(), of_queue(*index))).collect()
    }

    fn divide(&self, resource: &str, capacity: i128, demands: &[Amounts]) -> Vec<Allotment> {
        let mut parts = vec![Allotment::default(); self.branches.len()];
        for (index, branch) in self.branches.iter().enumerate().skip(1).rev() {
            let demand = if branch.children.is_empty() {
                demands[index].get(resource) as f64
            } else {
                parts[index].demand
            };
            let limit = branch.limit.named(resource).map_or(f64::MAX, |limit| limit as f64);
            parts[index].demand = demand.min(limit).max(branch.withheld.get(resource) as f64);
            parts[branch.parent].demand += parts[index].demand;
        }
        parts[ROOT].share = capacity as f64;
        for (index, branch) in self.branches.iter().enumerate() {
            let guarantee = |child: usize| {
                let guarantee = &self.branches[child].guarantee;
                let by_model = guarantee
                    .iter()
                    .filter(|(name, _)| resource == names::GPU && names::is_model(name));
                guarantee.named(resource).unwrap_or_else(|| by_model.map(|(_, n)| n).sum()) as f64
            };
            let weight = |child: usize| self.branches[child].weight;
            let mut left = parts[index].share;
            // Guarantees, in proportion if they cannot all be met; then the weighted; then the rest.
            left = distribute(&mut parts, &branch.children, left, |child| {
                (guarantee(child), guarantee(child))
            });
            left =
                distribute(&mut parts, &branch.children, left, |child| (weight(child), f64::MAX));
            distribute(&mut parts, &branch.children, left, |_| (1.0, f64::MAX));
        }
        parts
    }
}

/// What one child could still take in a round of [`distribute`].
struct Unmet {
    child: usize,
    weight: f64,
    amount: f64,
}

/// Divides `amount` by weight, giving no child more than its cap or demand. Returns what is left.
fn distribute(
    parts: &mut [Allotment],
    children: &[usize],
    mut amount: f64,
    weight_and_cap: impl Fn(usize) -> (f64, f64),
) -> f64 {
    let unmet = children.iter().filter_map(|&child| {
        let (weight, cap) = weight_and_cap(child);
        (weight > 0.0).then(|| Unmet {
            child,
            weight,
            amount: parts[child].demand.min(cap) - parts[child].share,
        })
    });
    let mut unmet: Vec<Unmet> = unmet.collect();
    unmet.sort_by(|a, b| (a.amount / a.weight).total_cmp(&(b.amount / b.weight)));
    let mut weights: f64 = unmet.iter().map(|child| child.weight).sum();
    for Unmet { child, weight, amount: wanted } in unmet {
        let given = wanted.min(amount * (weight / weights.max(weight))).max(0.0);
        parts[child].share += given;
        amount -= given;
        weights -= weight;
    }
    amount
}
