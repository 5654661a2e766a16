//! Places a gang in the tightest domain of nodes that has room for it.

use std::collections::BTreeMap;

use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::queue::Topology;
use berth_model::reason::{Cause, Reason};

use crate::Planner;
use crate::gang::by_shape;
use crate::group::{Places, Request};
use crate::room::Need;

/// Domains that seem to have room can still fail, each at the cost of a search. Past this many,
/// the rest get only the policy's own arrangement.
const SEARCHES_MAX: usize = 8;
/// Keeps the sums of a pod that asks for next to nothing from overflowing.
const COPIES_MAX: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Locality<'a> {
    pub topology: &'a Topology,
    /// Label keys, widest first, each of which names a domain only within the one before.
    pub hierarchy: &'a [String],
    /// The nodes of the members that have a place already.
    pub anchors: &'a [NodeId],
    /// How many members would like to start.
    pub wanted: usize,
}

impl<'a> Locality<'a> {
    /// For each of the topology's levels, widest first, the labels that together name a domain.
    fn paths(self) -> Vec<Vec<&'a str>> {
        let path = |key: &'a str| match self.hierarchy.iter().position(|level| level == key) {
            Some(depth) => self.hierarchy[..=depth].iter().map(String::as_str).collect(),
            None => vec![key],
        };
        self.topology.levels().into_iter().map(path).collect()
    }
}

/// Positions among the planner's nodes.
type Domain = Vec<usize>;

/// By the values of some labels. A node that lacks one is in no part.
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
        let Some(locality @ Locality { topology, anchors, .. }) = locality else { return levels };
        let anchors: berth_model::HashSet<NodeId> = anchors.iter().copied().collect();
        let is_anchored =
            |domain: &Domain| domain.iter().any(|at| anchors.contains(&nodes[*at].id));
        for path in locality.paths() {
            let wider = &levels[levels.len() - 1];
            let mut parts: Vec<Domain> =
                wider.iter().flat_map(|domain| split(nodes, domain, &path)).collect();
            if parts.iter().any(is_anchored) {
                parts.retain(is_anchored);
            }
            levels.push(parts);
        }
        levels.into_iter().skip(usize::from(topology.required.is_some())).rev().collect()
    }

    /// For each node, no more of the members than this fit on it.
    fn copies_by_node(&mut self, request: Request) -> Vec<u64> {
        self.cluster.settle();
        let mut copies = vec![0; self.nodes().len()];
        for alike in by_shape(request.members) {
            let reach = self.cluster.reach(&alike.shape.constraints);
            let need = Need::of(alike.shape, &self.cluster.resources);
            // Beside the workers, a launcher that fits everywhere says nothing of tightness.
            let most = if alike.members.len() < request.members.len() {
                alike.members.len() as u64
            } else {
                COPIES_MAX
            };
            for (room, nodes) in self.cluster.rooms_in(&reach) {
                let fitting = room.copies_at_most(&need).min(most);
                nodes.iter().for_each(|node| copies[*node] += fitting);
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
    ) -> Option<Places> {
        let copies = self.copies_by_node(request);
        let room = |domain: &[usize]| domain.iter().map(|node| copies[*node]).sum::<u64>();
        let (need, wanted) = (request.need as u64, locality.wanted.max(request.need) as u64);
        let (levels, keys) = (self.domains(Some(locality)), locality.paths());
        let mut failures = 0;
        for (narrower, mut domains) in levels.into_iter().enumerate() {
            domains.retain(|domain| room(domain) >= need);
            // The least room that takes every member; failing that, the most.
            domains.sort_by_cached_key(|domain| {
                (room(domain) < wanted, room(domain).abs_diff(wanted))
            });
            for domain in domains {
                let fewest =
                    self.fewest_parts(&domain, &keys[keys.len() - narrower..], need, &room);
                let whole = (fewest.len() < domain.len()).then_some(domain);
                for mut nodes in [fewest].into_iter().chain(whole) {
                    nodes.retain(|node| copies[*node] > 0);
                    let is_thorough = request.is_thorough && failures < SEARCHES_MAX;
                    let request = Request { locality: None, is_thorough, ..request };
                    if let Some(places) = self.scratch_of(&nodes).place(request) {
                        places.iter().for_each(|(_, placement)| self.book(placement));
                        return Some(places);
                    }
                    failures += 1;
                }
            }
        }
        None
    }

    /// The nodes of as few of a domain's parts as have room for `need`, level by level.
    fn fewest_parts(
        &self,
        domain: &[usize],
        keys: &[Vec<&str>],
        mut need: u64,
        room: &impl Fn(&[usize]) -> u64,
    ) -> Domain {
        let Some((key, narrower)) = keys.split_first() else { return domain.to_vec() };
        let mut parts = split(self.nodes(), domain, key);
        parts.sort_by_cached_key(|part| room(part));
        let mut chosen = Vec::new();
        loop {
            if let Some(last) = parts.iter().find(|part| room(part) >= need) {
                chosen.extend(self.fewest_parts(last, narrower, need, room));
                return chosen;
            }
            let Some(largest) = parts.pop() else { return domain.to_vec() };
            need -= room(&largest);
            chosen.extend(largest);
        }
    }

    pub(crate) fn explain_topology(&mut self, request: Request, locality: Locality) -> Reason {
        let anywhere = Request { locality: None, ..request };
        let Some(key) = &locality.topology.required else { return self.explain(anywhere) };
        let copies = self.copies_by_node(request);
        let domains = self.domains(Some(locality)).pop().unwrap_or_default();
        let room = |domain: &&Domain| domain.iter().map(|node| copies[*node]).sum::<u64>();
        let Some(roomiest) = domains.iter().rev().max_by_key(room) else {
            let message = format!(
                "it must start within one {key}, and 0/{} nodes have that label",
                copies.len()
            );
            return Reason::new(Cause::TopologyUnmet, message);
        };
        let value = &self.nodes()[roomiest[0]].spec.labels[key];
        let place = match locality.anchors {
            [] => format!(
                "it must start within one {key}, and 0/{} have room; in {value}, which has most",
                domains.len()
            ),
            _ => format!("it must start beside its gang, in {key}={value}; there"),
        };
        let there = self.scratch_of(roomiest).explain(anywhere);
        Reason::new(Cause::TopologyUnmet, format!("{place}, {}", there.message))
    }
}
