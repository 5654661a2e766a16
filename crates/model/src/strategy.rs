//! Deploy strategies: how many replicas go to each node.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::copies::Fit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum StrategyKind {
    /// To the node with the fewest.
    Auto,
    /// To the node that would be least used.
    Global,
    /// Filling the node with the least room first.
    Drained,
    /// So many on each of the largest nodes.
    Each,
    /// Topping up the nodes that have most already.
    Fill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Strategy {
    #[serde(rename = "type")]
    pub kind: StrategyKind,
    /// For AUTO the most on a node, and for EACH and FILL how many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_node: Option<u32>,
    /// For EACH and FILL. Without it, every node that has room for one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
}

/// A node, and the replicas that it has already.
#[derive(Clone, Copy, Debug)]
pub struct NodeReplicas {
    pub fit: Fit,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// There are just so many places, or for EACH and FILL so many nodes, of those needed.
    Resource {
        found: u64,
        needed: u64,
    },
    /// No node has room for its part.
    Capacity,
    AlreadyFilled,
}

/// New replicas by position among the sites, in the order chosen.
pub type Deployment = Vec<(usize, u64)>;

impl Strategy {
    /// Whether it rules places out, and does not merely rank them.
    pub fn is_binding(self) -> bool {
        self.per_node.is_some() || matches!(self.kind, StrategyKind::Each | StrategyKind::Fill)
    }
}

impl std::fmt::Display for StrategyKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl StrategyKind {
    /// For EACH and FILL `need` is for each of `limit` nodes; for AUTO `limit` caps a node. Zero is
    /// no limit. Ties go to the earlier site.
    pub fn deploy(self, sites: &[NodeReplicas], need: u64, limit: u64) -> Result<Deployment, Shortfall> {
        let room = |at: &usize| sites[*at].fit.copies;
        let mut order: Vec<usize> = (0..sites.len()).collect();
        let nodes = if limit == 0 { sites.len() } else { limit as usize };
        let enough = |order: &mut Vec<usize>| {
            order.truncate(nodes);
            let short =
                Shortfall::Resource { found: order.len() as u64, needed: nodes.max(1) as u64 };
            if order.len() < nodes.max(1) { Err(short) } else { Ok(()) }
        };
        match self {
            Self::Auto => one_at_a_time(sites, need, |site, added| {
                let count = site.count + added;
                (limit == 0 || count < limit)
                    .then_some((count, Reverse(site.fit.copies - added)))
            }),
            Self::Global => one_at_a_time(sites, need, |NodeReplicas { fit, .. }, added| {
                Some(in_billionths(fit.usage + fit.rate * (added + 1) as f64))
            }),
            Self::Drained => one_at_a_time(sites, need, |NodeReplicas { fit, .. }, _| {
                Some((fit.copies, Reverse(in_billionths(fit.usage))))
            }),
            Self::Each => {
                order.retain(|at| room(at) >= need);
                if order.is_empty() && nodes <= sites.len() {
                    return Err(Shortfall::Capacity);
                }
                order.sort_by_key(|at| Reverse(room(at)));
                enough(&mut order)?;
                Ok(order.into_iter().map(|at| (at, need)).collect())
            }
            Self::Fill => {
                order.retain(|at| sites[*at].count.saturating_add(room(at)) >= need);
                order.sort_by_key(|at| Reverse((sites[*at].count, room(at))));
                enough(&mut order)?;
                let lack = |at: usize| (at, need.saturating_sub(sites[at].count));
                let plan: Deployment = order.into_iter().map(lack).collect();
                if plan.iter().all(|(_, new)| *new == 0) {
                    Err(Shortfall::AlreadyFilled)
                } else {
                    Ok(plan)
                }
            }
        }
    }
}

/// So that rounding errors do not break ties.
fn in_billionths(part: f64) -> i64 {
    (part * 1e9).round() as i64
}

/// Each replica to the site of the lowest rank, given how many have been added there.
fn one_at_a_time<R: Ord>(
    sites: &[NodeReplicas],
    need: u64,
    rank: impl Fn(&NodeReplicas, u64) -> Option<R>,
) -> Result<Deployment, Shortfall> {
    let entry = |at: usize, added: u64| {
        let rank = (added < sites[at].fit.copies).then(|| rank(&sites[at], added))??;
        Some(Reverse((rank, at, added)))
    };
    let mut best: BinaryHeap<_> = (0..sites.len()).filter_map(|at| entry(at, 0)).collect();
    let mut plan = Deployment::new();
    for found in 0..need {
        let Reverse((_, at, added)) =
            best.pop().ok_or(Shortfall::Resource { found, needed: need })?;
        best.extend(entry(at, added + 1));
        plan.push((at, 1));
    }
    Ok(plan)
}
