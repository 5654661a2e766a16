//! The constraints that depend on other pods: ports, pod affinity, spread and volumes.
//!
//! Classes of nodes ignore these constraints, so a pod that has any is checked node by node.

mod failure;
mod filter;
mod pod_index;
mod volumes;

use std::sync::Arc;

use berth_model::HashMap;
use berth_model::inter_pod::{PodAffinityTerm, PodAttributes};
use berth_model::node::NodeSpec;
use berth_model::queue::Topology;
use berth_model::shape::Shape;

use self::failure::{FilterFailure, rules_of};
use self::filter::FilterState;
use self::volumes::AssumedVolumes;

pub use self::filter::AffinityScore;
pub use self::pod_index::PodIndex;

/// How the cluster's pods constrain the members of one group. Updated as members are placed.
#[derive(Clone, Default)]
pub struct InterPodState {
    filters: Vec<FilterState>,
    /// The pod labels that any relevant selector reads. Members that differ only in other labels
    /// share a filter.
    selected_labels: Arc<Vec<String>>,
    /// Each member's position in `filters`, keyed by the addresses of its attributes and
    /// constraints.
    positions: Arc<HashMap<(usize, usize), usize>>,
    assumed_volumes: AssumedVolumes,
}

fn address_of(member: &Shape) -> (usize, usize) {
    (Arc::as_ptr(&member.attributes).addr(), Arc::as_ptr(&member.constraints).addr())
}

impl InterPodState {
    pub(crate) fn position(&self, member: &Shape) -> Option<usize> {
        self.positions.get(&address_of(member)).copied().or_else(|| {
            self.filters.iter().position(|filter| filter.is_of(member, &self.selected_labels))
        })
    }

    pub(crate) fn filter(&self, member: &Shape) -> &FilterState {
        &self.filters[self.position(member).expect("the state covers every member of its group")]
    }

    pub(crate) fn check(
        &self,
        member: &Shape,
        node: &NodeSpec,
    ) -> Result<AffinityScore, FilterFailure> {
        self.filter(member).check(node, &self.assumed_volumes)
    }

    /// Turns affinity among `members` into levels of `topology`. Placed one by one, the members
    /// would all follow the first and never undo that choice; with a topology, every domain is
    /// tried.
    pub fn narrow_topology(&self, members: &[&Shape], topology: &mut Topology) {
        let is_target = |term: &PodAffinityTerm, member: &Shape| term.matches(&member.attributes);
        let unsatisfied = self.filters.iter().filter(|filter| !filter.has_affinity_targets());
        for term in unsatisfied.flat_map(|filter| &rules_of(&filter.attributes).affinity) {
            let targets = members.iter().filter(|member| is_target(term, member)).count();
            if targets == 0 || topology.levels().contains(&term.topology.as_str()) {
                continue;
            }
            let is_colocated = |member: &&Shape| {
                rules_of(&member.attributes).affinity.contains(term)
                    || (targets == 1 && is_target(term, member))
            };
            if topology.is_empty() && members.iter().all(is_colocated) {
                topology.required = Some(term.topology.clone());
            } else {
                topology.preferred.push(term.topology.clone());
            }
        }
    }

    pub fn admits(&self, member: &Shape, node: &NodeSpec) -> bool {
        self.check(member, node).is_ok()
    }

    /// Adds `pods` such pods to `node`, or removes them if negative. Spread constraints ignore
    /// terminating pods.
    pub fn count(&mut self, pod: &PodAttributes, node: &NodeSpec, pods: i64, is_terminating: bool) {
        for filter in &mut self.filters {
            filter.count(pod, node, pods, is_terminating);
        }
        if pods > 0 {
            self.assumed_volumes.take(pod, node);
        }
    }

    pub fn add_member(&mut self, member: &Shape, node: &NodeSpec) {
        self.count(&member.attributes, node, 1, false);
    }

    /// Whether the members could take the given nodes, one after another in some order.
    pub fn admits_all(mut self, mut unplaced: Vec<(&Shape, &NodeSpec)>) -> bool {
        loop {
            let before = unplaced.len();
            unplaced.retain(|(member, node)| {
                let is_admitted = self.admits(member, node);
                if is_admitted {
                    self.add_member(member, node);
                }
                !is_admitted
            });
            if unplaced.is_empty() || unplaced.len() == before {
                return unplaced.is_empty();
            }
        }
    }
}
