//! Deploy strategies: how many replicas go to each node.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::copies::Fit;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum StrategyKind {
    /// To the node with the fewest replicas.
    Auto,
    /// To the node that would be least used.
    Global,
    /// Bin packing: uses up ("drains") the node with the least free capacity first. This has
    /// nothing to do with draining a node of its pods.
    Drained,
    /// A fixed number on each of the largest nodes.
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
    /// For EACH and FILL, how many nodes. If absent, every node that fits a replica.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
}

/// How replicas fit a node, and how many the node has already.
#[derive(Clone, Copy, Debug)]
pub struct NodeReplicas {
    pub fit: Fit,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    /// Too few replicas fit, or for EACH and FILL too few nodes qualify.
    TooFewFit {
        found: u64,
        needed: u64,
    },
    /// No node fits its number of replicas.
    NoNodeFits,
    AlreadyFilled,
}

/// (index of the node, new replicas), in the order chosen.
pub type Deployment = Vec<(usize, u64)>;

impl Strategy {
    /// Whether the strategy rules nodes out, and does not merely rank them.
    pub fn is_hard(self) -> bool {
        self.per_node.is_some() || matches!(self.kind, StrategyKind::Each | StrategyKind::Fill)
    }
}

impl std::fmt::Display for StrategyKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl StrategyKind {
    /// For EACH and FILL, `replicas` go on each of `limit` nodes. For AUTO, `limit` caps one node.
    /// A `limit` of zero is no limit. Ties go to the earlier node.
    pub fn deploy(
        self,
        candidates: &[NodeReplicas],
        replicas: u64,
        limit: u64,
    ) -> Result<Deployment, Shortfall> {
        let copies = |index: &usize| candidates[*index].fit.copies;
        let mut order: Vec<usize> = (0..candidates.len()).collect();
        let nodes = if limit == 0 { candidates.len() } else { limit as usize };
        let take_enough = |order: &mut Vec<usize>| {
            order.truncate(nodes);
            let short =
                Shortfall::TooFewFit { found: order.len() as u64, needed: nodes.max(1) as u64 };
            if order.len() < nodes.max(1) { Err(short) } else { Ok(()) }
        };
        match self {
            Self::Auto => one_at_a_time(candidates, replicas, |node, added| {
                let count = node.count + added;
                (limit == 0 || count < limit).then_some((count, Reverse(node.fit.copies - added)))
            }),
            Self::Global => {
                one_at_a_time(candidates, replicas, |NodeReplicas { fit, .. }, added| {
                    Some(in_billionths(fit.usage + fit.rate * (added + 1) as f64))
                })
            }
            Self::Drained => one_at_a_time(candidates, replicas, |NodeReplicas { fit, .. }, _| {
                Some((fit.copies, Reverse(in_billionths(fit.usage))))
            }),
            Self::Each => {
                order.retain(|index| copies(index) >= replicas);
                if order.is_empty() && nodes <= candidates.len() {
                    return Err(Shortfall::NoNodeFits);
                }
                order.sort_by_key(|index| Reverse(copies(index)));
                take_enough(&mut order)?;
                Ok(order.into_iter().map(|index| (index, replicas)).collect())
            }
            Self::Fill => {
                order.retain(|index| {
                    candidates[*index].count.saturating_add(copies(index)) >= replicas
                });
                order.sort_by_key(|index| Reverse((candidates[*index].count, copies(index))));
                take_enough(&mut order)?;
                let top_up =
                    |index: usize| (index, replicas.saturating_sub(candidates[index].count));
                let plan: Deployment = order.into_iter().map(top_up).collect();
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

/// Gives each replica to the node of the lowest `rank`, which sees how many the node has gained.
fn one_at_a_time<R: Ord>(
    candidates: &[NodeReplicas],
    replicas: u64,
    rank: impl Fn(&NodeReplicas, u64) -> Option<R>,
) -> Result<Deployment, Shortfall> {
    let entry = |index: usize, added: u64| {
        let rank =
            (added < candidates[index].fit.copies).then(|| rank(&candidates[index], added))??;
        Some(Reverse((rank, index, added)))
    };
    let mut best: BinaryHeap<_> =
        (0..candidates.len()).filter_map(|index| entry(index, 0)).collect();
    let mut plan = Deployment::new();
    for found in 0..replicas {
        let Reverse((_, index, added)) =
            best.pop().ok_or(Shortfall::TooFewFit { found, needed: replicas })?;
        if let Some(next) = entry(index, added + 1) {
            best.push(next);
        }
        plan.push((index, 1));
    }
    Ok(plan)
}
