//! Places one group within its quota, or says what stops the group.

use berth_model::names;
use berth_model::reason::Reason;
use berth_model::usage::QueueUsage;

use crate::planner::Planner;
use crate::request::{Placements, Request, least_total};

/// A resource of which a group requests more than its quota has left, and the amount requested.
pub type QuotaExcess = (String, i128);

impl Planner {
    /// Allocates the group in the planner's view. A refusal leaves the view unchanged.
    pub fn place(&mut self, request: Request) -> Option<Placements> {
        let placements = self.place_by_its_rules(request)?;
        let members = placements.iter().map(|(member, it)| (request.members[*member], it));
        if self.keeps_shared_claims_whole(members) {
            return Some(placements);
        }
        self.release_all(&placements);
        None
    }

    fn place_by_its_rules(&mut self, request: Request) -> Option<Placements> {
        if self.min_quota_excess(request).is_some() {
            return None;
        }
        if let Some(replicas) = request.replicas {
            let mut placed = self.place_replicas(request, replicas).ok();
            let breaks_rules = |placements: &mut Placements| {
                let placements = placements
                    .iter()
                    .map(|(member, placement)| (request.members[*member], placement));
                request
                    .inter_pod
                    .is_some_and(|state| !self.satisfies_inter_pod(state.clone(), placements))
            };
            if let Some(placements) = placed.take_if(breaks_rules) {
                self.release_all(&placements);
            }
            if placed.is_some() || replicas.strategy.is_hard() {
                return placed;
            }
        }
        if let (None, Some(state)) = (request.locality, request.inter_pod) {
            return self.place_with_inter_pod(request, state);
        }
        match (request.locality, request.members) {
            (Some(locality), _) => self.place_in_a_domain(request, locality),
            (None, [shape]) => {
                let placement = self.choose_within(shape, request.quota)?.placement;
                self.allocate(&placement);
                Some(vec![(0, placement)])
            }
            (None, _) => self.place_gang(request),
        }
    }

    /// Where the group would go. Nothing stays allocated.
    pub fn dry_run(&mut self, request: Request) -> Option<Placements> {
        let placements = self.place(request)?;
        self.release_all(&placements);
        Some(placements)
    }

    pub(crate) fn release_all(&mut self, placements: &Placements) {
        for (_, placement) in placements.iter().rev() {
            self.release(placement);
        }
    }

    /// The limit that even the smallest members, on the largest cards, would exceed.
    pub fn min_quota_excess(&mut self, request: Request) -> Option<QuotaExcess> {
        self.cluster.refresh();
        request.quota.limit.iter().find_map(|(resource, limit)| {
            let amounts = request.members.iter().map(|shape| match resource {
                names::GPU => shape.gpu_micros_on(self.cluster.card_mib),
                _ => shape.resources.get(resource) + shape.least_claimed(resource),
            });
            let requested = least_total(amounts, request.min_members);
            let exceeds = requested > 0 && request.quota.used.get(resource) + requested > limit;
            exceeds.then(|| (resource.to_owned(), requested))
        })
    }

    /// For a refused group that fits the nodes: the limit that its placements would exceed.
    pub fn quota_excess_if_placed(&mut self, request: Request) -> Option<QuotaExcess> {
        let mut total = QueueUsage::default();
        let placements = self.dry_run(Request { quota: &total, ..request })?;
        for (_, placement) in &placements {
            total.add(placement);
        }
        request
            .quota
            .exceeded(&total.used)
            .map(|(resource, requested)| (resource.to_owned(), requested))
    }

    /// Explains a group that does not fit the nodes.
    pub fn explain(&mut self, request: Request) -> Reason {
        if let Some(replicas) = request.replicas.filter(|replicas| replicas.strategy.is_hard()) {
            return self.explain_replicas(request, replicas);
        }
        if let (None, Some(state)) = (request.locality, request.inter_pod)
            && let Some(reason) = self.explain_with_inter_pod(request, state)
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
