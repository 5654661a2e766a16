//! Each queue's fair share, as a number to show. Scheduling compares queues directly, and comes to
//! these numbers when one resource is scarce and pods are small.

use std::collections::BTreeMap;

use berth_model::amounts::Amounts;
use berth_model::names;

use crate::tree::ROOT;
use crate::{Seat, Tree};

/// Of a queue and all below it.
#[derive(Clone, Debug, Default)]
pub struct QueueShare {
    pub guarantee: Amounts,
    pub share: Amounts,
    pub used: Amounts,
    pub demand: Amounts,
}

/// One branch's part in the division of one resource.
#[derive(Clone, Copy, Default)]
struct Part {
    /// What it would use or keep, within its limit.
    wants: f64,
    gets: f64,
}

impl Tree {
    /// `waiting` is what each seat asks beyond what it uses.
    pub fn shares(&self, waiting: &[(Seat, Amounts)]) -> BTreeMap<String, QueueShare> {
        let mut demands: Vec<Amounts> = self.branches.iter().map(|b| b.used.clone()).collect();
        for (seat, asked) in waiting {
            self.path(seat.0).for_each(|at| demands[at].add_all(asked, 1));
        }
        let mut shares = vec![Amounts::default(); self.branches.len()];
        let is_shared = |resource: &str| resource != names::PODS && !names::is_model(resource);
        for (resource, capacity) in self.capacity.iter().filter(|(name, _)| is_shared(name)) {
            for (at, part) in self.divide(resource, capacity, &demands).into_iter().enumerate() {
                shares[at]
                    .add(resource, (part.gets.round() as i128).min(demands[at].get(resource)));
            }
        }
        let of_queue = |at: usize| QueueShare {
            guarantee: self.branches[at].guarantee.clone(),
            share: shares[at].clone(),
            used: self.branches[at].used.clone(),
            demand: demands[at].clone(),
        };
        self.by_name.iter().map(|(name, (at, _))| (name.to_string(), of_queue(*at))).collect()
    }

    fn divide(&self, resource: &str, capacity: i128, demands: &[Amounts]) -> Vec<Part> {
        let mut parts = vec![Part::default(); self.branches.len()];
        for (at, branch) in self.branches.iter().enumerate().skip(1).rev() {
            let wants = if branch.children.is_empty() {
                demands[at].get(resource) as f64
            } else {
                parts[at].wants
            };
            let limit = branch.limit.named(resource).map_or(f64::MAX, |limit| limit as f64);
            parts[at].wants = wants.min(limit).max(branch.unlent.get(resource) as f64);
            parts[branch.parent].wants += parts[at].wants;
        }
        parts[ROOT].gets = capacity as f64;
        for (at, branch) in self.branches.iter().enumerate() {
            let guarantee = |child: usize| {
                let guarantee = &self.branches[child].guarantee;
                let by_model = guarantee
                    .iter()
                    .filter(|(name, _)| resource == names::GPU && names::is_model(name));
                guarantee.named(resource).unwrap_or_else(|| by_model.map(|(_, n)| n).sum()) as f64
            };
            let weight = |child: usize| self.branches[child].weight;
            let mut left = parts[at].gets;
            // Guarantees, in proportion if they cannot all be met; then the weighted; then the rest.
            left = pour(&mut parts, &branch.children, left, |child| {
                (guarantee(child), guarantee(child))
            });
            left = pour(&mut parts, &branch.children, left, |child| (weight(child), f64::MAX));
            pour(&mut parts, &branch.children, left, |_| (1.0, f64::MAX));
        }
        parts
    }
}

/// Deals `amount` out by weight, to each no more than its cap or its wants. Gives what is left.
fn pour(
    parts: &mut [Part],
    children: &[usize],
    mut amount: f64,
    weight_and_cap: impl Fn(usize) -> (f64, f64),
) -> f64 {
    let thirsts = children.iter().filter_map(|&child| {
        let (weight, cap) = weight_and_cap(child);
        (weight > 0.0).then(|| (child, weight, parts[child].wants.min(cap) - parts[child].gets))
    });
    let mut thirsts: Vec<(usize, f64, f64)> = thirsts.collect();
    thirsts.sort_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
    let mut weights: f64 = thirsts.iter().map(|(_, weight, _)| weight).sum();
    for (child, weight, thirst) in thirsts {
        let given = thirst.min(amount * (weight / weights.max(weight))).max(0.0);
        parts[child].gets += given;
        amount -= given;
        weights -= weight;
    }
    amount
}
