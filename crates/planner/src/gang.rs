//! Places a gang: by the policy, largest member first, and failing that by a search.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_model::shape::Shape;
use berth_model::placement::Placement;
use berth_model::names;

use crate::Planner;
use crate::group::Request;
use crate::room::Need;
use crate::search::search;

/// The members of a gang that have one shape.
pub struct Alike<'a> {
    pub shape: &'a Shape,
    /// Their indexes, oldest first.
    pub members: Vec<usize>,
}

/// Largest first, in an order that does not depend on how the members were submitted.
pub fn by_shape<'a>(members: &[&'a Shape]) -> Vec<Alike<'a>> {
    let mut indexes: BTreeMap<&Shape, Vec<usize>> = BTreeMap::new();
    for (index, shape) in members.iter().enumerate() {
        indexes.entry(shape).or_default().push(index);
    }
    let mut groups: Vec<Alike> =
        indexes.into_iter().map(|(shape, members)| Alike { shape, members }).collect();
    groups.sort_by_key(|Alike { shape, .. }| {
        Reverse((
            shape.gpu_milli(),
            shape.resources.get(names::CPU),
            shape.resources.get(names::MEMORY),
        ))
    });
    groups
}

impl Planner {
    pub(crate) fn place_gang(&mut self, request: Request) -> Option<Vec<(usize, Placement)>> {
        let groups = by_shape(request.members);
        let could_fit =
            groups.iter().map(|alike| self.copies_at_most(alike.shape, alike.members.len()));
        if could_fit.sum::<usize>() < request.need {
            return None;
        }
        self.place_oldest(request).or_else(|| {
            // The search knows nothing of cores.
            let may_search = request.is_thorough && !groups.iter().any(|own| own.shape.pins_cpu);
            let placed = may_search.then(|| search(&mut self.cluster, &groups, request))??;
            placed.iter().for_each(|(_, placement)| self.book(placement));
            Some(placed)
        })
    }

    /// Stops counting at `enough`.
    pub(crate) fn copies_at_most(&mut self, shape: &Shape, enough: usize) -> usize {
        self.cluster.settle();
        let reach = self.cluster.reach(&shape.constraints);
        let need = Need::of(shape, &self.cluster.resources);
        let mut copies = 0;
        for (room, nodes) in self.cluster.rooms_in(&reach) {
            copies += room.copies_at_most(&need).min(enough as u64) as usize * nodes.len();
            if copies >= enough {
                return enough;
            }
        }
        copies
    }

    fn place_oldest(&mut self, request: Request) -> Option<Vec<(usize, Placement)>> {
        let mut quota = request.quota.clone();
        let mut placed: Vec<(usize, Placement)> = Vec::with_capacity(request.need);
        for Alike { shape, members } in by_shape(request.members.get(..request.need)?) {
            for member in members {
                let within_limit = quota.exceeded(&shape.resources).is_none();
                let Some(choice) =
                    within_limit.then(|| self.choose_within(shape, &quota)).flatten()
                else {
                    placed.iter().rev().for_each(|(_, placement)| self.release(placement));
                    return None;
                };
                self.book(&choice.placement);
                quota.add(&choice.placement);
                placed.push((member, choice.placement));
            }
        }
        Some(placed)
    }
}
