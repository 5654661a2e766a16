//! The constraints that depend on other pods: ports, pod affinity, spread and volumes.
//!
//! Classes of nodes know nothing of these, so such a pod is judged node by node.

mod neighbourhood;
mod outlook;
mod placing;
mod ranking;
mod volumes;

use std::sync::Arc;

use berth_model::inter_pod::{PodAffinityTerm, PodAttributes};
use berth_model::node::NodeSpec;
use berth_model::queue::Topology;
use berth_model::shape::Shape;
use berth_model::HashMap;

pub use self::neighbourhood::Neighbourhood;
use self::outlook::{Objection, Outlook, Standing, manners_of};
pub use self::placing::ShutOut;
use self::volumes::Supplies;

/// How the pods in the cluster bear on the members of one group. It follows a plan as that is made.
#[derive(Clone, Default)]
pub struct Company {
    outlooks: Vec<Outlook>,
    /// The pod labels that any selector in play reads. Members that differ in others share an outlook.
    selected_labels: Arc<Vec<String>>,
    /// Members' positions in `outlooks`, by the addresses of their presence and constraints.
    positions: Arc<HashMap<(usize, usize), usize>>,
    supplies: Supplies,
}

fn address_of(member: &Shape) -> (usize, usize) {
    (Arc::as_ptr(&member.attributes).addr(), Arc::as_ptr(&member.constraints).addr())
}

impl Company {
    fn position(&self, member: &Shape) -> Option<usize> {
        self.positions.get(&address_of(member)).copied().or_else(|| {
            self.outlooks.iter().position(|outlook| outlook.is_of(member, &self.selected_labels))
        })
    }

    fn outlook(&self, member: &Shape) -> &Outlook {
        &self.outlooks[self.position(member).expect("a company is asked only of its own members")]
    }

    fn judge(&self, member: &Shape, node: &NodeSpec) -> Result<Standing, Objection> {
        self.outlook(member).judge(node, &self.supplies)
    }

    /// Members that need each other nearby go wherever the first of them does, and placing them one
    /// by one never undoes that choice. As a topology, every domain is tried.
    pub fn narrow_topology(&self, members: &[&Shape], topology: &mut Topology) {
        let is_sought = |term: &PodAffinityTerm, member: &Shape| term.include(&member.attributes);
        let unanchored = self.outlooks.iter().filter(|outlook| !outlook.has_sought_pods());
        for term in unanchored.flat_map(|outlook| &manners_of(&outlook.attributes).seeks) {
            let sought = members.iter().filter(|member| is_sought(term, member)).count();
            if sought == 0 || topology.levels().contains(&term.topology.as_str()) {
                continue;
            }
            let is_tied = |member: &&Shape| {
                manners_of(&member.attributes).seeks.contains(term)
                    || (sought == 1 && is_sought(term, member))
            };
            if topology.is_empty() && members.iter().all(is_tied) {
                topology.required = Some(term.topology.clone());
            } else {
                topology.preferred.push(term.topology.clone());
            }
        }
    }

    pub fn admits(&self, member: &Shape, node: &NodeSpec) -> bool {
        self.judge(member, node).is_ok()
    }

    /// Adds `pods` like this one to a node, or takes them away. Spread passes over those that are leaving.
    pub fn count(&mut self, pod: &PodAttributes, node: &NodeSpec, pods: i64, is_leaving: bool) {
        self.outlooks.iter_mut().for_each(|own| own.count(pod, node, pods, is_leaving));
        if pods > 0 {
            self.supplies.take(pod, node);
        }
    }

    pub fn seat(&mut self, member: &Shape, node: &NodeSpec) {
        self.count(&member.attributes, node, 1, false);
    }

    /// Whether these members could take these nodes, one after another in some order.
    pub fn admits_all(mut self, mut places: Vec<(&Shape, &NodeSpec)>) -> bool {
        loop {
            let before = places.len();
            places.retain(|(member, node)| {
                let is_admitted = self.admits(member, node);
                if is_admitted {
                    self.seat(member, node);
                }
                !is_admitted
            });
            if places.is_empty() || places.len() == before {
                return places.is_empty();
            }
        }
    }
}
