//! Where the pods of each presence are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::Allocation;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeId;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::{HashMap, HashSet};

use super::{Company, Outlook, address_of, manners_of};
use crate::Planner;

#[derive(Default)]
pub struct Neighbourhood {
    /// How many are on each node, by whether they are leaving.
    whereabouts: HashMap<Arc<PodAttributes>, BTreeMap<(NodeId, bool), i64>>,
    /// Those that shun other pods, or lean toward or away from them.
    opinionated: HashSet<Arc<PodAttributes>>,
}

/// The keys of the pod labels that its rules read.
fn selected_labels(pod: &PodAttributes) -> impl Iterator<Item = &String> {
    let rules = manners_of(pod);
    let terms =
        rules.seeks.iter().chain(&rules.shuns).chain(rules.leanings.iter().map(|(_, term)| term));
    let selectors =
        terms.map(|term| &term.selector).chain(rules.spreads.iter().map(|spread| &spread.selector));
    selectors.flatten().flatten().map(|requirement| &requirement.key)
}

fn bears_on<'a>(others: impl Iterator<Item = &'a Arc<PodAttributes>>, pod: &PodAttributes) -> bool {
    pod.inter_pod.is_some()
        || others.flat_map(|other| &other.inter_pod).any(|other| {
            let mut all = other.shuns.iter().chain(other.leanings.iter().map(|(_, own)| own));
            all.any(|peers| peers.include(pod))
        })
}

/// Counts the members of `hold` against every member of `company`.
fn count_expected(company: &mut Company, hold: &Reservation, planner: &Planner) {
    for (attributes, positions) in &hold.member_attributes {
        for node in positions.iter().filter_map(|at| planner.node(hold.members[*at].1.node)) {
            for outlook in &mut company.outlooks {
                outlook.count_conflicts(attributes, &node.spec, 1);
            }
        }
    }
}

impl Neighbourhood {
    pub fn count(&mut self, claim: &Allocation, sign: i64) {
        let (attributes, place) =
            (&claim.terms.attributes, (claim.placement.node, claim.leaves.is_some()));
        let places = self.whereabouts.entry(attributes.clone()).or_default();
        let pods = places.entry(place).or_default();
        *pods += sign;
        if *pods == 0 {
            places.remove(&place);
        }
        let inter_pod = attributes.inter_pod.as_ref();
        if places.is_empty() {
            self.whereabouts.remove(attributes);
            self.opinionated.remove(attributes);
        } else if inter_pod.is_some_and(|own| !(own.shuns.is_empty() && own.leanings.is_empty())) {
            self.opinionated.insert(attributes.clone());
        }
    }

    /// How many kinds of pod making a [`Company`] looks at.
    pub fn kinds(&self) -> usize {
        self.whereabouts.len()
    }

    /// `None` if other pods matter to no member. The members of `holds` have yet to start, so they
    /// keep their ports and anti-affinity clear, but satisfy no pod's affinity.
    pub fn company(
        &self,
        members: &[&Shape],
        holds: &[&Reservation],
        planner: &Planner,
    ) -> Option<Company> {
        let expected = holds.iter().flat_map(|hold| &hold.member_attributes).map(|(attributes, _)| attributes);
        let opinionated = self.opinionated.iter().chain(expected);
        if !members.iter().any(|member| bears_on(opinionated.clone(), &member.attributes)) {
            return None;
        }
        let in_play = members.iter().map(|member| &member.attributes).chain(opinionated);
        let selected: BTreeSet<&String> = in_play.flat_map(|pod| selected_labels(pod)).collect();
        let selected_labels = Arc::new(selected.into_iter().cloned().collect());
        let mut company = Company { selected_labels, ..Company::default() };
        for member in members {
            let position = company.position(member).unwrap_or_else(|| {
                company.outlooks.push(Outlook::new(member, planner.nodes()));
                company.outlooks.len() - 1
            });
            Arc::make_mut(&mut company.positions).insert(address_of(member), position);
        }
        for (other, places) in &self.whereabouts {
            if !company.outlooks.iter().any(|own| own.minds(other)) {
                continue;
            }
            for (&(node, is_leaving), pods) in places {
                if let Some(node) = planner.node(node) {
                    company.count(other, &node.spec, *pods, is_leaving);
                }
            }
        }
        for hold in holds {
            count_expected(&mut company, hold, planner);
        }
        Some(company)
    }
}
