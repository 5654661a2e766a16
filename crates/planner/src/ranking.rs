//! The nodes in order of preference for similar members of a group. The order is kept from one
//! member to the next, so that a gang costs its members plus the nodes, and not their product.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::HashMap;
use berth_model::constraints::Preference;
use berth_model::placement::Placement;
use berth_model::shape::Shape;
use berth_model::usage::QueueUsage;

use crate::index::Candidate;
use crate::inter_pod::{AffinityScore, InterPodState};
use crate::planner::Planner;

/// With no more domains than this, all are scored again for each member.
const DOMAINS_RESCORED_MAX: usize = 64;

/// A node's cost, and the node's position in the cluster.
type Scored = Reverse<(Candidate, usize)>;
/// A domain, ranked by its best node. Field order is the ranking, and the lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head {
    preference: Preference,
    score: AffinityScore,
    candidate: Candidate,
    domain: usize,
}

pub struct Ranking<'s> {
    member: &'s Shape,
    /// Nodes that the pod's affinity and spread cannot tell apart.
    domains: Vec<BinaryHeap<Scored>>,
    heads: BinaryHeap<Reverse<Head>>,
    /// The domains that are not in `heads`, but may qualify after more members are placed.
    set_aside: Vec<usize>,
}

impl<'s> Ranking<'s> {
    pub fn new(
        planner: &mut Planner,
        state: &InterPodState,
        member: &'s Shape,
        quota: &QueueUsage,
    ) -> Self {
        let scored = planner.score_nodes(member, quota);
        let labels = state.filter(member).domain_labels();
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

    pub fn is_for(&self, state: &InterPodState, member: &Shape) -> bool {
        state.position(self.member) == state.position(member)
            && self.member.fit_key_ref() == member.fit_key_ref()
    }

    /// Allocates the best place for the next member, and adds the member to `state`.
    pub fn place(
        &mut self,
        planner: &mut Planner,
        state: &mut InterPodState,
        member: &Shape,
        quota: &QueueUsage,
    ) -> Option<Placement> {
        if self.domains.len() <= DOMAINS_RESCORED_MAX {
            self.set_aside.extend(self.heads.drain().map(|Reverse(head)| head.domain));
        }
        let mut has_rescored = false;
        loop {
            if self.heads.is_empty() && !std::mem::replace(&mut has_rescored, true) {
                for domain in std::mem::take(&mut self.set_aside) {
                    self.push_head(planner, state, domain);
                }
            }
            let Reverse(head) = self.heads.pop()?;
            let domain = head.domain;
            // The members placed since the domain was pushed may have changed its score.
            let Some(current) = self.head_of(planner, state, domain) else { continue };
            if current != head {
                self.heads.push(Reverse(current));
                continue;
            }
            let Reverse((candidate, node)) = self.domains[domain].pop()?;
            let placement = planner.place_on(member, node, candidate.preference, quota);
            if let Some(placement) = &placement {
                planner.allocate(placement);
                state.add_member(member, &planner.nodes()[node].spec);
                if let Some(rescored) =
                    planner.score_node(member, node, candidate.preference, quota)
                {
                    self.domains[domain].push(Reverse((rescored, node)));
                }
            }
            self.push_head(planner, state, domain);
            if placement.is_some() {
                return placement;
            }
        }
    }

    fn push_head(&mut self, planner: &Planner, state: &InterPodState, domain: usize) {
        if let Some(head) = self.head_of(planner, state, domain) {
            self.heads.push(Reverse(head));
        }
    }

    /// Drops the nodes that are ruled out for good, and sets aside a domain that is ruled out for
    /// now.
    fn head_of(&mut self, planner: &Planner, state: &InterPodState, domain: usize) -> Option<Head> {
        loop {
            let Reverse((candidate, node)) = *self.domains[domain].peek()?;
            match state.check(self.member, &planner.nodes()[node].spec) {
                Ok(score) => {
                    return Some(Head {
                        preference: candidate.preference,
                        score,
                        candidate,
                        domain,
                    });
                }
                Err(failure) if failure.is_temporary() => {
                    self.set_aside.push(domain);
                    return None;
                }
                Err(_) => {
                    self.domains[domain].pop();
                }
            }
        }
    }
}
