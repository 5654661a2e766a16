//! Places a gang: by the policy, largest member first, and failing that by a search.

use berth_model::shape::Shape;

use crate::capacity::Demand;
use crate::planner::Planner;
use crate::request::{Placements, Request, ShapeGroup, group_by_shape};
use crate::search::search;

impl Planner {
    pub(crate) fn place_gang(&mut self, request: Request) -> Option<Placements> {
        let groups = group_by_shape(request.members);
        let could_fit =
            groups.iter().map(|group| self.copies_at_most(group.shape, group.members.len()));
        if could_fit.sum::<usize>() < request.min_members {
            return None;
        }
        self.place_oldest(request).or_else(|| {
            // The search knows neither cores nor claims' devices.
            let is_beyond_search = |shape: &Shape| {
                shape.pins_cpu || shape.claims.as_ref().is_some_and(|it| !it.claims.is_empty())
            };
            if !request.may_search || groups.iter().any(|group| is_beyond_search(group.shape)) {
                return None;
            }
            let placed = if groups.iter().any(|group| group.shape.claims.is_some()) {
                self.search_without_classes(request)?
            } else {
                search(&mut self.cluster, &groups, request)?
            };
            for (_, placement) in &placed {
                self.allocate(placement);
            }
            Some(placed)
        })
    }

    /// Searches the nodes that offer the members' extended resources themselves.
    fn search_without_classes(&mut self, request: Request) -> Option<Placements> {
        let plain = request.members.iter().map(|&shape| Shape { claims: None, ..shape.clone() });
        let plain: Vec<Shape> = plain.collect();
        let members: Vec<&Shape> = plain.iter().collect();
        search(
            &mut self.cluster,
            &group_by_shape(&members),
            Request { members: &members, ..request },
        )
    }

    /// An upper bound on the copies of `shape` that fit the cluster. Counting stops at `enough`.
    pub(crate) fn copies_at_most(&mut self, shape: &Shape, enough: usize) -> usize {
        self.cluster.refresh();
        let eligible = self.cluster.eligible(&shape.constraints);
        let demand = Demand::of(shape, &self.cluster.resources);
        let mut copies = 0;
        for (free, nodes) in self.cluster.capacities_of(&eligible) {
            copies += free.copies_at_most(&demand).min(enough as u64) as usize * nodes.len();
            if copies >= enough {
                return enough;
            }
        }
        copies
    }

    fn place_oldest(&mut self, request: Request) -> Option<Placements> {
        let mut quota = request.quota.clone();
        let mut placed = Placements::with_capacity(request.min_members);
        for ShapeGroup { shape, members } in
            group_by_shape(request.members.get(..request.min_members)?)
        {
            for member in members {
                let within_limit = quota.exceeded(&shape.resources).is_none();
                let Some(choice) =
                    within_limit.then(|| self.choose_within(shape, &quota)).flatten()
                else {
                    self.release_all(&placed);
                    return None;
                };
                self.allocate(&choice.placement);
                quota.add(&choice.placement);
                placed.push((member, choice.placement));
            }
        }
        Some(placed)
    }
}
