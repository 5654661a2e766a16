//! The classes by the size of their partly used cards.

use std::collections::BTreeSet;

use berth_model::cards::WHOLE_MILLI;

use crate::cluster::Cluster;
use crate::mix::PodKind;
use crate::room::Need;

#[derive(Default)]
pub struct Holes {
    /// (thousandths free, class). Dead classes stay until the index is next rebuilt.
    by_size: BTreeSet<(u32, usize)>,
    /// Classes before this one have been filed.
    cursor: usize,
}

impl Holes {
    /// The live classes with a hole for a share of `need`, tightest first.
    pub fn tightest_for<'a>(
        &'a mut self,
        cluster: &'a Cluster,
        need: &Need,
    ) -> impl Iterator<Item = usize> + use<'a> {
        for (number, class) in cluster.classes.iter().enumerate().skip(self.cursor) {
            let sizes = class.room.cards.iter().map(|card| card.usable_milli());
            self.by_size.extend(
                sizes.filter(|size| (1..WHOLE_MILLI).contains(size)).map(|size| (size, number)),
            );
        }
        self.cursor = cluster.classes.len();
        let kind = PodKind::of(need, cluster.card_mib);
        let least = if kind.count == 0 { WHOLE_MILLI } else { kind.milli };
        let classes = self.by_size.range((least, 0)..).map(|(_, class)| *class);
        classes.filter(|class| !cluster.classes[*class].nodes.is_empty())
    }
}
