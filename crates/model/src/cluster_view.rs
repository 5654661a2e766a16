//! The cluster as the dashboard draws it, live or simulated. GPUs are in cards, and times in
//! seconds.

use std::sync::Arc;

use crate::amounts::{Amounts, MICROS_PER_GPU};
use crate::cards::CardCharge;
use crate::node::NodeId;
use crate::placement::Placement;
use crate::queue::{QueueMode, QueueSpec};
use crate::records::QueueRecord;
use crate::{HashMap, names};

#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub at: f64,
    pub gpus: f64,
    pub allocated: f64,
    pub waiting: f64,
    pub longest_wait: f64,
}

/// What each queue has of some nodes' cards.
#[derive(Clone, Debug, Default)]
pub struct CardShares(pub HashMap<NodeId, Vec<(Arc<str>, CardCharge)>>);

impl CardShares {
    pub fn add(&mut self, queue: &Arc<str>, placement: &Placement) {
        self.0
            .entry(placement.node)
            .or_default()
            .extend(placement.cards.iter().map(|charge| (queue.clone(), *charge)));
    }

    pub fn on(&self, node: NodeId, slot: usize) -> impl Iterator<Item = &(Arc<str>, CardCharge)> {
        self.0
            .get(&node)
            .into_iter()
            .flatten()
            .filter(move |(_, charge)| charge.slot as usize == slot)
    }
}

#[derive(Clone, Debug)]
pub struct CardFault {
    pub node: String,
    pub card: String,
    pub why: String,
}

/// A queue's figures, including its descendants'.
#[derive(Clone, Debug)]
pub struct QueueSummary {
    pub name: String,
    pub parent: Option<String>,
    pub mode: QueueMode,
    /// Only Kubernetes may change the queue.
    pub is_mirrored: bool,
    pub is_closed: bool,
    pub is_over_budget: bool,
    pub guarantee: f64,
    pub share: f64,
    pub used: f64,
    pub demand: f64,
    pub limit: Option<f64>,
    pub standing: Option<f64>,
    pub running: i64,
    pub waiting: i64,
}

impl QueueSummary {
    pub fn new(name: &str, spec: &QueueSpec, record: &QueueRecord) -> Self {
        let cards = |micros: i128| micros as f64 / MICROS_PER_GPU as f64;
        let gpus = |amounts: &Amounts| {
            let of_models = || {
                amounts
                    .iter()
                    .filter(|(name, _)| names::is_model(name))
                    .map(|(_, amount)| amount)
                    .sum()
            };
            cards(amounts.named(names::GPU).unwrap_or_else(of_models))
        };
        Self {
            name: name.to_owned(),
            parent: spec.parent.clone(),
            mode: record.mode,
            is_mirrored: false,
            is_closed: spec.closed,
            is_over_budget: record.is_over_budget,
            guarantee: gpus(&record.guarantee),
            share: gpus(&record.share),
            used: gpus(&record.used),
            demand: gpus(&record.demand),
            limit: spec.limit.named(names::GPU).map(cards),
            standing: record.standing,
            running: record.used.get(names::PODS) as i64,
            waiting: record.waiting,
        }
    }
}
