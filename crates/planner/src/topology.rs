//! Places a gang in the tightest topology domain that fits the gang.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::HashSet;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason};

use crate::capacity::Demand;
use crate::planner::Planner;
use crate::request::{Locality, Placements, Request, group_by_shape};

/// A domain that seems to fit can still fail, at the cost of a search. Past this many failures, the
/// other domains get only the policy's arrangement.
const SEARCHES_MAX: usize = 8;
/// Keeps the sums of a pod that asks for next to nothing from overflowing.
const COPIES_MAX: u64 = 1 << 20;

impl<'a> Locality<'a> {
    /// For each of the topology's levels, widest first, the labels that together name a domain.
    fn paths(self) -> Vec<Vec<&'a str>> {
        let path = |key: &'a str| match self.topology_levels.iter().position(|level| level == key) {
            Some(depth) => self.topology_levels[..=depth].iter().map(String::as_str).collect(),
            None => vec![key],
        };
        self.topology.levels().into_iter().map(path).collect()
    }
}

/// Positions among the planner's nodes.
type Domain = Vec<usize>;

/// Splits `domain` by the values of the labels in `path`. A node that lacks one is in no part.
fn split(nodes: &[NodeState], domain: &[usize], path: &[&str]) -> Vec<Domain> {
    let Some((key, narrower)) = path.split_first() else { return vec![domain.to_vec()] };
    let mut parts: BTreeMap<&String, Domain> = BTreeMap::new();
    for &node in domain {
        if let Some(value) = nodes[node].spec.labels.get(*key) {
            parts.entry(value).or_default().push(node);
        }
    }
    parts.values().flat_map(|part| split(nodes, part, narrower)).collect()
}

impl Planner {
    /// For each level from the narrowest, the domains that a gang may use, as positions in
    /// [`Self::nodes`]. The last level is the required one, or else the whole cluster.
    pub fn domains(&self, locality: Option<Locality>) -> Vec<Vec<Vec<usize>>> {
        let nodes = self.nodes();
        let mut levels = vec![vec![(0..nodes.len()).collect::<Domain>()]];
        let Some(locality @ Locality { topology, placed_nodes, .. }) = locality else {
            return levels;
        };
        let placed_nodes: HashSet<NodeId> = placed_nodes.iter().copied().collect();
        let has_placed_member = |domain: &Domain| {
            domain.iter().any(|position| placed_nodes.contains(&nodes[*position].id))
        };
        for path in locality.paths() {
            let wider = &levels[levels.len() - 1];
            let mut parts: Vec<Domain> =
                wider.iter().flat_map(|domain| split(nodes, domain, &path)).collect();
            if parts.iter().any(has_placed_member) {
                parts.retain(has_placed_member);
            }
            levels.push(parts);
        }
        if let Some(key) = topology.required.as_ref().filter(|_| locality.includes_plain_nodes) {
            let is_plain = |node: &NodeState| {
                node.usage.devices.is_none() && !node.spec.labels.contains_key(key)
            };
            let plain: Domain = (0..nodes.len()).filter(|at| is_plain(&nodes[*at])).collect();
            levels.iter_mut().flatten().for_each(|domain| domain.extend(&plain));
        }
        levels.into_iter().skip(usize::from(topology.required.is_some())).rev().collect()
    }

    /// For each node, an upper bound on how many members fit.
    fn copies_by_node(&mut self, request: Request) -> Vec<u64> {
        self.cluster.refresh();
        let mut copies = vec![0; self.nodes().len()];
        for group in group_by_shape(request.members) {
            let eligible = self.cluster.eligible(&group.shape.constraints);
            let demand = Demand::of(group.shape, &self.cluster.resources);
            // Beside the workers, a launcher that fits everywhere says nothing of tightness.
            let most = if group.members.len() < request.members.len() {
                group.members.len() as u64
            } else {
                COPIES_MAX
            };
            let booked = self.nodes_of_shared_claims(group.shape);
            for (free, nodes) in self.cluster.capacities_of(&eligible) {
                let fitting = free.copies_at_most(&demand).min(most);
                let can_reach =
                    |node: &&usize| booked.iter().all(|id| *id == self.nodes()[**node].id);
                for node in nodes.iter().filter(can_reach) {
                    copies[*node] += fitting;
                }
            }
        }
        copies
    }

    fn scratch_of(&self, domain: &[usize]) -> Self {
        Self::scratch(domain.iter().map(|node| self.nodes()[*node].clone()))
    }

    pub(crate) fn place_in_a_domain(
        &mut self,
        request: Request,
        locality: Locality,
    ) -> Option<Placements> {
        let copies = self.copies_by_node(request);
        let slots = |domain: &[usize]| domain.iter().map(|node| copies[*node]).sum::<u64>();
        let min_members = request.min_members as u64;
        let wanted = locality.desired_members.max(request.min_members) as u64;
        let levels = self.domains(Some(locality));
        let keys = locality.paths();
        let mut failures = 0;
        for (narrower, mut domains) in levels.into_iter().enumerate() {
            domains.retain(|domain| slots(domain) >= min_members);
            // The smallest domain that takes every member comes first; failing that, the largest.
            domains.sort_by_cached_key(|domain| {
                (slots(domain) < wanted, slots(domain).abs_diff(wanted))
            });
            for domain in domains {
                let fewest =
                    self.fewest_parts(&domain, &keys[keys.len() - narrower..], min_members, &slots);
                let whole = (fewest.len() < domain.len()).then_some(domain);
                for mut nodes in [fewest].into_iter().chain(whole) {
                    nodes.retain(|node| copies[*node] > 0);
                    let may_search = request.may_search && failures < SEARCHES_MAX;
                    let request = Request { locality: None, may_search, ..request };
                    if let Some(placements) = self.scratch_of(&nodes).place(request) {
                        for (_, placement) in &placements {
                            self.allocate(placement);
                        }
                        return Some(placements);
                    }
                    failures += 1;
                }
            }
        }
        None
    }

    /// The nodes of the fewest parts of `domain` that fit `members`, level by level.
    fn fewest_parts(
        &self,
        domain: &[usize],
        keys: &[Vec<&str>],
        mut members: u64,
        slots: &impl Fn(&[usize]) -> u64,
    ) -> Domain {
        let Some((key, narrower)) = keys.split_first() else { return domain.to_vec() };
        let mut parts = split(self.nodes(), domain, key);
        parts.sort_by_cached_key(|part| slots(part));
        let mut chosen = Vec::new();
        loop {
            if let Some(last) = parts.iter().find(|part| slots(part) >= members) {
                chosen.extend(self.fewest_parts(last, narrower, members, slots));
                return chosen;
            }
            let Some(largest) = parts.pop() else { return domain.to_vec() };
            members -= slots(&largest);
            chosen.extend(largest);
        }
    }

    pub(crate) fn explain_topology(&mut self, request: Request, locality: Locality) -> Reason {
        let anywhere = Request { locality: None, ..request };
        let Some(key) = &locality.topology.required else { return self.explain(anywhere) };
        let copies = self.copies_by_node(request);
        let domains = self.domains(Some(locality)).pop().unwrap_or_default();
        let slots = |domain: &&Domain| domain.iter().map(|node| copies[*node]).sum::<u64>();
        let Some(largest_domain) = domains.iter().rev().max_by_key(slots) else {
            let message = format!(
                "it must start within one {key}, and 0/{} nodes have that label",
                copies.len()
            );
            return Reason::new(Cause::TopologyUnmet, message);
        };
        let value = &self.nodes()[largest_domain[0]].spec.labels[key];
        let no_room = format!("it must start within one {key}, and 0/{} have room", domains.len());
        let (place, nodes) = match locality.placed_nodes {
            // With no room anywhere, any one domain may be one that the gang cannot use at all.
            [] if slots(&largest_domain) == 0 => {
                let all = BTreeSet::from_iter(domains.iter().flatten().copied());
                (format!("{no_room}; in all together"), Vec::from_iter(all))
            }
            [] => (format!("{no_room}; in {value}, which has most"), largest_domain.clone()),
            _ => {
                let place = format!("it must start beside its gang, in {key}={value}; there");
                (place, largest_domain.clone())
            }
        };
        let there = self.scratch_of(&nodes).explain(anywhere);
        Reason::new(Cause::TopologyUnmet, format!("{place}, {}", there.message))
    }
}
