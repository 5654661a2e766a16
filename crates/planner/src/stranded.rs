//! Stranded GPUs: the idle GPU that a pod drawn from the workload could not use, on average, for
//! want of a large enough hole, of CPU or memory beside it, or of the right model.

use std::collections::BTreeMap;

use berth_model::changes::NodeState;
use berth_model::shape::Shape;
use berth_model::HashMap;

/// Past this many, the rarest shapes are left out.
const SHAPES_MAX: usize = 512;

/// In cards.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuUse {
    pub total: f64,
    pub idle: f64,
    /// Part of `idle`.
    pub stranded: f64,
}

/// `workload` is shapes, each with how many pods have it.
pub fn gpu_use_by_model<'a>(
    nodes: &[NodeState],
    workload: impl Iterator<Item = (&'a Shape, u64)>,
) -> BTreeMap<String, GpuUse> {
    let workload = GpuPods::new(workload);
    let mut by_model: BTreeMap<String, GpuUse> = BTreeMap::new();
    for node in nodes.iter().filter(|node| node.book.present_cards() > 0) {
        let sum = by_model.entry(node.spec.gpu_model().to_owned()).or_default();
        let idle = node.book.cards.iter().map(|card| card.room().usable_milli()).sum::<u32>();
        sum.total += node.book.present_cards() as f64;
        sum.idle += f64::from(idle) / 1000.0;
        sum.stranded += if idle > 0 { workload.stranded_on(node) } else { 0.0 };
    }
    by_model
}

/// The workload's GPU pods, each shape with its share of them.
struct GpuPods<'a>(Vec<(&'a Shape, f64)>);

impl<'a> GpuPods<'a> {
    fn new(shapes: impl Iterator<Item = (&'a Shape, u64)>) -> Self {
        let mut counts: HashMap<&Shape, f64> = HashMap::default();
        shapes
            .filter(|(shape, _)| !shape.cards.is_empty())
            .for_each(|(shape, pods)| *counts.entry(shape).or_default() += pods as f64);
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
        counts.truncate(SHAPES_MAX);
        let total: f64 = counts.iter().map(|(_, count)| count).sum();
        Self(counts.into_iter().map(|(shape, count)| (shape, count / total)).collect())
    }

    /// In cards.
    fn stranded_on(&self, node: &NodeState) -> f64 {
        let cards = node.book.free_cards();
        let is_closed = node.book.is_overbooked();
        let unusable = |shape: &Shape| {
            let fits = !is_closed && shape.might_fit(node);
            let lost = cards.iter().filter(|card| {
                !(fits
                    && shape.cards.iter().any(|ask| ask.share.on(card.card_mib).within(card.free)))
            });
            f64::from(lost.map(|card| card.usable_milli()).sum::<u32>()) / 1000.0
        };
        self.0.iter().fold(0.0, |sum, (shape, share)| sum + share * unusable(shape))
    }
}
