//! Finds classes by their fragments. A fragment is the free part of a partly used card.

use std::collections::BTreeSet;

use berth_model::cards::WHOLE_MILLI;

use crate::capacity::Demand;
use crate::cluster::Cluster;
use crate::mix::PodKind;

#[derive(Default)]
pub struct Fragments {
    /// (thousandths free, class). Dead classes stay until the index is next rebuilt.
    by_size: BTreeSet<(u32, usize)>,
    /// The classes before this one are in `by_size`.
    cursor: usize,
}

impl Fragments {
    /// The live classes with a fragment that fits a share of `demand`, tightest first.
    pub fn tightest_for<'a>(
        &'a mut self,
        cluster: &'a Cluster,
        demand: &Demand,
    ) -> impl Iterator<Item = usize> + use<'a> {
        for (number, class) in cluster.classes.iter().enumerate().skip(self.cursor) {
            let sizes = class.free.cards.iter().map(|card| card.usable_milli());
            self.by_size.extend(
                sizes.filter(|size| (1..WHOLE_MILLI).contains(size)).map(|size| (size, number)),
            );
        }
        self.cursor = cluster.classes.len();
        let kind = PodKind::of(demand, cluster.card_mib);
        let least = if kind.count == 0 { WHOLE_MILLI } else { kind.milli };
        let classes = self.by_size.range((least, 0)..).map(|(_, class)| *class);
        classes.filter(|class| !cluster.classes[*class].nodes.is_empty())
    }
}
