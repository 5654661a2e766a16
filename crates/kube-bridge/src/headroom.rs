//! How much more each queue's limits would admit, if the cluster had the nodes.

use berth_model::amounts::Amounts;
use berth_model::catalog::Catalog;
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, limits};

pub struct Headroom<'c> {
    catalog: &'c Catalog,
    /// By queue, with what its descendants use.
    used: HashMap<String, Amounts>,
}

/// The limits of `queue` and of its ancestors. An edit that has yet to be refused may make a cycle.
pub fn limits_over<'c>(
    catalog: &'c Catalog,
    queue: &'c str,
) -> impl Iterator<Item = (&'c str, &'c Amounts)> {
    let limits = catalog
        .ancestry(queue)
        .take(limits::NESTING)
        .filter_map(|name| Some((name, &catalog.queues.get(name)?.limit)));
    limits.filter(|(_, limit)| !limit.is_empty())
}

impl<'c> Headroom<'c> {
    /// `usage` is what each queue's own pods use.
    pub fn new(catalog: &'c Catalog, usage: &[(String, QueueUsage)]) -> Self {
        let mut headroom = Self { catalog, used: HashMap::default() };
        for (queue, usage) in usage {
            headroom.charge(queue, &usage.used);
        }
        headroom
    }

    pub fn charge(&mut self, queue: &str, amounts: &Amounts) {
        for (name, _) in limits_over(self.catalog, queue) {
            self.used.entry(name.to_owned()).or_default().add_all(amounts, 1);
        }
    }

    /// Charges nothing if a limit is in the way, and returns the queue that has it.
    pub fn try_charge(&mut self, queue: &str, amounts: &Amounts) -> Result<(), String> {
        for (name, limit) in limits_over(self.catalog, queue) {
            let used = |resource| self.used.get(name).map_or(0, |used| used.get(resource));
            let is_over = |(resource, amount)| {
                amount > 0
                    && limit.named(resource).is_some_and(|most| used(resource) + amount > most)
            };
            if amounts.iter().any(is_over) {
                return Err(name.to_owned());
            }
        }
        self.charge(queue, amounts);
        Ok(())
    }
}
