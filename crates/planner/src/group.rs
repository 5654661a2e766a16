//! Places one group within its quota, or says what stops it.

use berth_model::reason::Reason;
use berth_model::shape::Shape;
use berth_model::placement::Placement;
use berth_model::usage::QueueUsage;
use berth_model::names;

use crate::{Company, Locality, Planner, Replicas};

/// `need` of `members` together, or none.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub quota: &'a QueueUsage,
    /// Oldest first.
    pub members: &'a [&'a Shape],
    pub need: usize,
    pub locality: Option<Locality<'a>>,
    pub replicas: Option<Replicas<'a>>,
    /// Set if other pods matter to some member.
    pub company: Option<&'a Company>,
    /// Whether to search for another arrangement if the policy's own does not fit.
    pub is_thorough: bool,
}

impl<'a> Request<'a> {
    pub fn new(quota: &'a QueueUsage, members: &'a [&'a Shape], need: usize) -> Self {
        Self {
            quota,
            members,
            need,
            locality: None,
            replicas: None,
            company: None,
            is_thorough: true,
        }
    }

    /// Whether what it is charged depends on where it goes, or on which members do.
    pub fn charge_varies(&self) -> bool {
        let asks = || self.members.iter().flat_map(|shape| &shape.cards);
        asks().any(|ask| ask.share.memory_mib.is_some())
            || asks().count() > self.members.len()
            || self.members.len() > self.need
            || self.quota.limit.iter().any(|(resource, _)| names::is_model(resource))
    }
}

/// Each chosen member's index, and its place.
pub type Places = Vec<(usize, Placement)>;

/// A resource of which a group asks more than its quota has left, and how much it asks.
pub type Excess = (String, i128);

impl Planner {
    /// Books the group in the planner's view. A refusal leaves the view as it was.
    pub fn place(&mut self, request: Request) -> Option<Places> {
        if self.certain_excess(request).is_some() {
            return None;
        }
        if let Some(replicas) = request.replicas {
            let mut placed = self.place_replicas(request, replicas).ok();
            let is_unsuited = |places: &mut Places| {
                let places = places.iter().map(|(member, at)| (request.members[*member], at));
                request.company.is_some_and(|company| !self.suits(company.clone(), places))
            };
            placed.take_if(is_unsuited).into_iter().for_each(|places| self.unbook(&places));
            if placed.is_some() || replicas.strategy.is_binding() {
                return placed;
            }
        }
        if let (None, Some(company)) = (request.locality, request.company) {
            return self.place_in_company(request, company);
        }
        match (request.locality, request.members) {
            (Some(locality), _) => self.place_in_a_domain(request, locality),
            (None, [shape]) => {
                let placement = self.choose_within(shape, request.quota)?.placement;
                self.book(&placement);
                Some(vec![(0, placement)])
            }
            (None, _) => self.place_gang(request),
        }
    }

    /// Where the group would go, with nothing booked.
    pub fn try_out(&mut self, request: Request) -> Option<Places> {
        let places = self.place(request)?;
        self.unbook(&places);
        Some(places)
    }

    /// What even the cheapest members, on the largest cards, would ask too much of.
    pub fn certain_excess(&mut self, request: Request) -> Option<Excess> {
        self.cluster.settle();
        request.quota.limit.iter().find_map(|(resource, limit)| {
            let amounts = request.members.iter().map(|shape| match resource {
                names::GPU => shape.gpu_micros_on(self.cluster.card_mib),
                _ => shape.resources.get(resource),
            });
            let asked = least_total(amounts, request.need);
            let passes = asked > 0 && request.quota.used.get(resource) + asked > limit;
            passes.then(|| (resource.to_owned(), asked))
        })
    }

    /// For a refused group that the nodes do have room for: what it would ask too much of.
    pub fn excess_in_place(&mut self, request: Request) -> Option<Excess> {
        let mut total = QueueUsage::default();
        let places = self.try_out(Request { quota: &total, ..request })?;
        places.iter().for_each(|(_, placement)| total.add(placement));
        request.quota.exceeded(&total.used).map(|(resource, asked)| (resource.to_owned(), asked))
    }

    /// For a group that the nodes have no room for.
    pub fn explain(&mut self, request: Request) -> Reason {
        if let Some(replicas) = request.replicas.filter(|own| own.strategy.is_binding()) {
            return self.explain_replicas(request, replicas);
        }
        if let (None, Some(company)) = (request.locality, request.company)
            && let Some(reason) = self.explain_in_company(request, company)
        {
            return reason;
        }
        match (request.locality, request.members) {
            (Some(locality), _) => self.explain_topology(request, locality),
            (None, [shape]) => self.explain_pod(shape),
            (None, _) => self.explain_gang(request),
        }
    }
}

/// The sum of the `need` smallest of `amounts`.
pub(crate) fn least_total(amounts: impl Iterator<Item = i128>, need: usize) -> i128 {
    let mut amounts: Vec<i128> = amounts.collect();
    amounts.sort_unstable();
    amounts.into_iter().take(need).sum()
}
