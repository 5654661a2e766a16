//! Places a group member by member, each where the pods around it allow.

use std::collections::BTreeMap;

use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::placement::Placement;

use super::Company;
use super::ranking::Ranking;
use crate::{Places, Planner, Request, by_shape};

/// Why other pods keep a group off every node, however much room there is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutOut {
    /// A pod that it must be near does not run.
    NeighbourMissing,
    /// On each node that it accepts, some pod is in its way.
    NeighboursConflict,
}

/// Those that fitted, which are booked, with the company as they leave it.
struct Attempt {
    places: Places,
    company: Company,
    first_left: Option<usize>,
}

impl Planner {
    /// A member that finds no node is tried again after the others, whom it may need beside it.
    fn attempt(&mut self, request: Request, company: &Company) -> Attempt {
        let oldest =
            by_shape(&request.members[..request.need]).into_iter().flat_map(|mut alike| {
                // Members that can share a ranking go one after another.
                alike.members.sort_by_key(|member| company.position(request.members[*member]));
                alike.members
            });
        let mut left: Vec<usize> = oldest.chain(request.need..request.members.len()).collect();
        let (mut places, mut company, mut quota) =
            (Places::new(), company.clone(), request.quota.clone());
        loop {
            let before = places.len();
            let mut ranking = None::<Ranking>;
            let mut is_exhausted = false;
            left.retain(|&member| {
                let shape = request.members[member];
                if places.len() == request.need
                    || quota.exceeded(&shape.resources).is_some()
                    || company.outlook(shape).lacks_sought_pods()
                {
                    return true;
                }
                let ranking = match &mut ranking {
                    Some(known) if known.is_for(&company, shape) => known,
                    other => {
                        is_exhausted = false;
                        other.insert(Ranking::new(self, &company, shape, &quota))
                    }
                };
                if is_exhausted {
                    return true;
                }
                let Some(placement) = ranking.place(self, &mut company, shape, &quota) else {
                    is_exhausted = true;
                    return true;
                };
                quota.add(&placement);
                places.push((member, placement));
                false
            });
            if places.len() == request.need || places.len() == before {
                return Attempt { places, company, first_left: left.first().copied() };
            }
        }
    }

    /// Set if not even the first member of a group can be placed, for other pods alone.
    pub fn shuts_out(&self, request: Request, company: &Company) -> Option<ShutOut> {
        let mut kinds = request.members.to_vec();
        kinds.sort_by_key(|member| company.position(member));
        kinds.dedup_by_key(|member| company.position(member));
        if kinds.iter().all(|member| company.outlook(member).lacks_sought_pods()) {
            return Some(ShutOut::NeighbourMissing);
        }
        let is_admitted = |member: &&Shape| {
            let mut nodes = self.nodes().iter().map(|node| &node.spec);
            nodes.any(|node| company.admits(member, node) && member.constraints.judge(node).is_ok())
        };
        (!kinds.iter().any(is_admitted)).then_some(ShutOut::NeighboursConflict)
    }

    pub(crate) fn unbook(&mut self, places: &Places) {
        places.iter().rev().for_each(|(_, placement)| self.release(placement));
    }

    pub(crate) fn place_in_company(
        &mut self,
        request: Request,
        company: &Company,
    ) -> Option<Places> {
        let places = self.attempt(request, company).places;
        if places.len() < request.need {
            self.unbook(&places);
            return None;
        }
        Some(places)
    }

    /// For places that were chosen with no regard to other pods.
    pub fn suits<'p>(
        &self,
        company: Company,
        places: impl Iterator<Item = (&'p Shape, &'p Placement)>,
    ) -> bool {
        let places = places.map(|(shape, at)| Some((shape, &*self.node(at.node)?.spec)));
        places.collect::<Option<_>>().is_some_and(|places| company.admits_all(places))
    }

    /// `None` if other pods have no part in it but the room that they take.
    pub(crate) fn explain_in_company(
        &mut self,
        request: Request,
        company: &Company,
    ) -> Option<Reason> {
        let Attempt { places, company, first_left } = self.attempt(request, company);
        let mut objections = BTreeMap::new();
        if let Some(shape) = first_left.map(|member| request.members[member]) {
            let mut counts = BTreeMap::new();
            for node in self.nodes().iter().filter(|node| shape.might_fit(node)) {
                if let Err(objection) = company.judge(shape, &node.spec) {
                    *counts.entry(objection).or_insert(0) += 1;
                }
            }
            for (objection, nodes) in counts {
                *objections.entry(objection.describe(&shape.attributes)).or_insert(0) += nodes;
            }
        }
        self.unbook(&places);
        let (total, roomy) = (self.nodes().len(), objections.values().sum::<usize>());
        let each = objections.iter().map(|(why, nodes)| format!("{nodes} {why}"));
        let rest =
            (roomy < total).then(|| format!("{} without room, or not selected", total - roomy));
        let mut message =
            format!("0/{total} nodes fit: {}", each.chain(rest).collect::<Vec<_>>().join("; "));
        if request.need > 1 {
            let (need, found) = (counted(request.need, "pod"), places.len());
            message = format!(
                "{need} must start together, and there is room for {found}; for the next, {message}"
            );
        }
        (roomy > 0).then(|| Reason::new(Cause::NeighbourConflict, message))
    }
}
