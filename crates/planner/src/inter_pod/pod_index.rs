//! Where the placed pods are, grouped by their attributes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::Allocation;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::{HashMap, HashSet};

use super::failure::rules_of;
use super::filter::FilterState;
use super::{InterPodState, address_of};
use crate::cluster::Cluster;
use crate::planner::Planner;

#[derive(Default)]
pub struct PodIndex {
    /// The number of pods by (node, whether terminating).
    locations: HashMap<Arc<PodAttributes>, BTreeMap<(NodeId, bool), i64>>,
    /// The pods whose anti-affinity or preferred terms can affect a pod with no rules.
    with_outward_rules: HashSet<Arc<PodAttributes>>,
}

/// The keys of the pod labels that the rules of `pod` read.
fn selected_labels(pod: &PodAttributes) -> impl Iterator<Item = &String> {
    let rules = rules_of(pod);
    let terms = rules
        .affinity
        .iter()
        .chain(&rules.anti_affinity)
        .chain(rules.preferred.iter().map(|(_, term)| term));
    let selectors =
        terms.map(|term| &term.selector).chain(rules.spreads.iter().map(|spread| &spread.selector));
    selectors.flatten().flatten().map(|requirement| &requirement.key)
}

fn depends_on_other_pods<'a>(
    others: impl Iterator<Item = &'a Arc<PodAttributes>>,
    pod: &PodAttributes,
) -> bool {
    pod.inter_pod.is_some()
        || others.flat_map(|other| &other.inter_pod).any(|other| {
            let mut all =
                other.anti_affinity.iter().chain(other.preferred.iter().map(|(_, term)| term));
            all.any(|term| term.matches(pod))
        })
}

/// Counts the conflicts of a reservation's members against every filter in `state`.
fn count_reserved(state: &mut InterPodState, reservation: &Reservation, cluster: &Cluster) {
    for (attributes, positions) in &reservation.member_attributes {
        for node in positions
            .iter()
            .filter_map(|position| cluster.node(reservation.members[*position].1.node))
        {
            for filter in &mut state.filters {
                filter.count_reserved(attributes, &node.spec);
            }
        }
    }
}

impl PodIndex {
    pub fn count(&mut self, allocation: &Allocation, sign: i64) {
        let attributes = &allocation.meta.attributes;
        let location = (allocation.placement.node, allocation.grace_ends_at.is_some());
        let by_node = self.locations.entry(attributes.clone()).or_default();
        let pods = by_node.entry(location).or_default();
        *pods += sign;
        if *pods == 0 {
            by_node.remove(&location);
        }
        let inter_pod = attributes.inter_pod.as_ref();
        if by_node.is_empty() {
            self.locations.remove(attributes);
            self.with_outward_rules.remove(attributes);
        } else if inter_pod
            .is_some_and(|rules| !(rules.anti_affinity.is_empty() && rules.preferred.is_empty()))
        {
            self.with_outward_rules.insert(attributes.clone());
        }
    }

    /// How many distinct sets of attributes [`Self::inter_pod_state`] looks at.
    pub fn kinds(&self) -> usize {
        self.locations.len()
    }

    /// `None` if no member depends on other pods. The members of `reservations` have yet to start,
    /// so they keep their ports, anti-affinity and volumes clear, but satisfy no pod's affinity.
    pub fn inter_pod_state(
        &self,
        members: &[&Shape],
        reservations: &[&Reservation],
        planner: &Planner,
    ) -> Option<InterPodState> {
        let reserved = reservations
            .iter()
            .flat_map(|reservation| &reservation.member_attributes)
            .map(|(attributes, _)| attributes);
        let with_outward_rules = self.with_outward_rules.iter().chain(reserved);
        if !members
            .iter()
            .any(|member| depends_on_other_pods(with_outward_rules.clone(), &member.attributes))
        {
            return None;
        }
        let relevant = members.iter().map(|member| &member.attributes).chain(with_outward_rules);
        let selected: BTreeSet<&String> = relevant.flat_map(|pod| selected_labels(pod)).collect();
        let selected_labels = Arc::new(selected.into_iter().cloned().collect());
        let mut state = InterPodState { selected_labels, ..InterPodState::default() };
        for member in members {
            let position = state.position(member).unwrap_or_else(|| {
                state.filters.push(FilterState::new(member, planner.nodes()));
                state.filters.len() - 1
            });
            Arc::make_mut(&mut state.positions).insert(address_of(member), position);
        }
        for (other, by_node) in &self.locations {
            if !state.filters.iter().any(|filter| filter.is_affected_by(other)) {
                continue;
            }
            for (&(node, is_terminating), pods) in by_node {
                if let Some(node) = planner.node(node) {
                    state.count(other, &node.spec, *pods, is_terminating);
                }
            }
        }
        for reservation in reservations {
            count_reserved(&mut state, reservation, &planner.cluster);
        }
        Some(state)
    }
}
