//! The nodes in order of preference for like members of a group. It is kept from one member to the
//! next, so that a gang costs its members plus the nodes, and not their product.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::constraints::Preference;
use berth_model::shape::Shape;
use berth_model::placement::Placement;
use berth_model::usage::QueueUsage;
use berth_model::HashMap;

use super::{Company, Standing};
use crate::Planner;
use crate::index::Candidate;

/// With no more domains than this, all are judged afresh for each member.
const DOMAINS_REJUDGED_MAX: usize = 64;

/// A node with its cost, by its position in the cluster.
type Scored = Reverse<(Candidate, usize)>;
/// A domain, by its best node.
type Head = Reverse<(Preference, Standing, Candidate, usize)>;

pub struct Ranking<'s> {
    member: &'s Shape,
    /// Nodes that the pod's affinity and spread cannot tell apart.
    domains: Vec<BinaryHeap<Scored>>,
    heads: BinaryHeap<Head>,
    /// The domains that are not among the heads, and may be of use after more members are placed.
    set_aside: Vec<usize>,
}

impl<'s> Ranking<'s> {
    pub fn new(
        planner: &mut Planner,
        company: &Company,
        member: &'s Shape,
        quota: &QueueUsage,
    ) -> Self {
        let scored = planner.score_nodes(member, quota);
        let labels = company.outlook(member).domain_labels();
        let mut positions: HashMap<Vec<Option<&String>>, usize> = HashMap::default();
        let mut domains: Vec<Vec<Scored>> = Vec::new();
        let mut values = Vec::new();
        for (candidate, node) in scored {
            values.clear();
            values.extend(labels.iter().map(|key| planner.nodes()[node].spec.labels.get(*key)));
            match positions.get(&values) {
                Some(position) => domains[*position].push(Reverse((candidate, node))),
                None => {
                    positions.insert(values.clone(), domains.len());
                    domains.push(vec![Reverse((candidate, node))]);
                }
            }
        }
        Self {
            member,
            set_aside: (0..domains.len()).collect(),
            domains: domains.into_iter().map(BinaryHeap::from).collect(),
            heads: BinaryHeap::new(),
        }
    }

    pub fn is_for(&self, company: &Company, member: &Shape) -> bool {
        company.position(self.member) == company.position(member) && self.member == member
    }

    /// Books the best place for the next member, and adds that to `company`.
    pub fn place(
        &mut self,
        planner: &mut Planner,
        company: &mut Company,
        member: &Shape,
        quota: &QueueUsage,
    ) -> Option<Placement> {
        if self.domains.len() <= DOMAINS_REJUDGED_MAX {
            self.set_aside.extend(self.heads.drain().map(|Reverse((.., domain))| domain));
        }
        let mut has_rejudged = false;
        loop {
            if self.heads.is_empty() && !std::mem::replace(&mut has_rejudged, true) {
                for domain in std::mem::take(&mut self.set_aside) {
                    self.enter(planner, company, domain);
                }
            }
            let head @ Reverse((.., domain)) = self.heads.pop()?;
            // The members placed since it was entered may have changed its standing.
            let Some(current) = self.judge(planner, company, domain) else { continue };
            if current != head {
                self.heads.push(current);
                continue;
            }
            let Reverse((candidate, node)) = self.domains[domain].pop()?;
            let placement = planner.place_on(member, (node, candidate.preference), quota);
            if let Some(placement) = &placement {
                planner.book(placement);
                company.seat(member, &planner.nodes()[node].spec);
                let again = planner.score_node(member, (node, candidate.preference), quota);
                self.domains[domain].extend(again.map(|candidate| Reverse((candidate, node))));
            }
            self.enter(planner, company, domain);
            if placement.is_some() {
                return placement;
            }
        }
    }

    fn enter(&mut self, planner: &Planner, company: &Company, domain: usize) {
        if let Some(head) = self.judge(planner, company, domain) {
            self.heads.push(head);
        }
    }

    /// Drops the nodes that are ruled out for good, and sets the domain aside if it is for now.
    fn judge(&mut self, planner: &Planner, company: &Company, domain: usize) -> Option<Head> {
        loop {
            let Reverse((candidate, node)) = *self.domains[domain].peek()?;
            match company.judge(self.member, &planner.nodes()[node].spec) {
                Ok(standing) => {
                    return Some(Reverse((candidate.preference, standing, candidate, domain)));
                }
                Err(objection) if objection.may_pass() => {
                    self.set_aside.push(domain);
                    return None;
                }
                Err(_) => drop(self.domains[domain].pop()),
            }
        }
    }
}
