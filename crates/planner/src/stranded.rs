//! Stranded GPUs: the idle GPU that a pod drawn from the workload could not use, on average, for
//! want of a large enough fragment, of CPU or memory on the node, or of the right model.

use std::collections::BTreeMap;

use berth_model::HashMap;
use berth_model::changes::NodeState;
use berth_model::placement::Placement;
use berth_model::shape::{FitKeyRef, Shape};

/// Past this many, the rarest shapes are left out.
const SHAPES_MAX: usize = 512;

/// In cards.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuUsage {
    pub total: f64,
    pub idle: f64,
    /// Part of `idle`.
    pub stranded: f64,
}

/// `workload` gives shapes, each with its number of pods.
pub fn gpu_usage_by_model<'a>(
    nodes: &[NodeState],
    workload: impl Iterator<Item = (&'a Shape, u64)>,
) -> BTreeMap<String, GpuUsage> {
    let workload = GpuPods::new(workload);
    let mut by_model: BTreeMap<String, GpuUsage> = BTreeMap::new();
    for node in nodes.iter().filter(|node| node.usage.present_cards() > 0) {
        let sum = by_model.entry(node.spec.gpu_model().to_owned()).or_default();
        let idle = node.usage.cards.iter().map(|card| card.free().usable_milli()).sum::<u32>();
        sum.total += node.usage.present_cards() as f64;
        sum.idle += f64::from(idle) / 1000.0;
        sum.stranded += if idle > 0 { workload.stranded_on(node) } else { 0.0 };
    }
    by_model
}

/// The shapes of the workload's GPU pods, each with its share of those pods.
struct GpuPods<'a>(Vec<(&'a Shape, f64)>);

impl<'a> GpuPods<'a> {
    fn new(shapes: impl Iterator<Item = (&'a Shape, u64)>) -> Self {
        let mut counts: HashMap<FitKeyRef, (&Shape, f64)> = HashMap::default();
        for (shape, pods) in shapes.filter(|(shape, _)| shape.asks_for_gpus()) {
            counts.entry(shape.fit_key_ref()).or_insert((shape, 0.0)).1 += pods as f64;
        }
        let mut counts: Vec<_> = counts.into_values().collect();
        counts.sort_by(|a, b| {
            b.1.total_cmp(&a.1).then_with(|| a.0.fit_key_ref().cmp(&b.0.fit_key_ref()))
        });
        counts.truncate(SHAPES_MAX);
        let total: f64 = counts.iter().map(|(_, count)| count).sum();
        Self(counts.into_iter().map(|(shape, count)| (shape, count / total)).collect())
    }

    /// In cards.
    fn stranded_on(&self, node: &NodeState) -> f64 {
        let cards: Vec<_> = node.usage.cards.iter().map(|card| card.free()).collect();
        let is_over_capacity = node.usage.is_overbooked();
        let unusable = |shape: &Shape| {
            let fits = !is_over_capacity && shape.might_fit(node);
            let fits = fits
                && (shape.claims.is_none() || Placement::on(node.id, &node.usage, shape).is_some());
            let lost = cards.iter().filter(|card| {
                let mut requests = shape.cards.iter();
                let is_usable = match &shape.claims {
                    Some(claims) if shape.cards.is_empty() => {
                        claims.least_whole_cards() == 0 || card.is_empty()
                    }
                    _ => requests.any(|request| request.share.on(card.card_mib).within(card.free)),
                };
                !(fits && is_usable)
            });
            f64::from(lost.map(|card| card.usable_milli()).sum::<u32>()) / 1000.0
        };
        self.0.iter().fold(0.0, |sum, (shape, share)| sum + share * unusable(shape))
    }
}
