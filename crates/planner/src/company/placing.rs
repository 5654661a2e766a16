//! Places a group member by member, each where the pods around it allow.

use std::collections::BTreeMap;

use berth_model::{Cause, Placement, Reason, Shape, counted};

use super::{Company, Outlook, Standing};
use crate::{Places, Planner, Request, by_shape};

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
            by_shape(&request.members[..request.need]).into_iter().flat_map(|own| own.members);
        let mut left: Vec<usize> = oldest.chain(request.need..request.members.len()).collect();
        let (mut places, mut company, mut quota) =
            (Places::new(), company.clone(), request.quota.clone());
        loop {
            let (before, mut refused) = (places.len(), None::<&Shape>);
            left.retain(|&member| {
                let shape = request.members[member];
                let is_hopeless = places.len() == request.need
                    || refused
                        .is_some_and(|own| own == shape && own.presence.0 == shape.presence.0)
                    || quota.exceeded(&shape.resources).is_some();
                if is_hopeless {
                    return true;
                }
                let has_wishes = company.outlook(shape).is_some_and(Outlook::has_wishes);
                let judge = |node: &_| company.judge(shape, node).ok();
                let Some(placement) =
                    self.choose_judged::<Standing>(shape, &quota, has_wishes, judge)
                else {
                    refused = Some(shape);
                    return true;
                };
                self.book(&placement);
                quota.add(&placement);
                self.node(placement.node)
                    .into_iter()
                    .for_each(|node| company.seat(shape, &node.spec));
                places.push((member, placement));
                false
            });
            if places.len() == request.need || places.len() == before {
                return Attempt { places, company, first_left: left.first().copied() };
            }
        }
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
            for node in self.nodes().iter().filter(|node| shape.might_fit(node)) {
                if let Err(objection) = company.judge(shape, &node.spec) {
                    *objections.entry(objection.describe(&shape.presence)).or_insert(0) += 1;
                }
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
