//! The constraints that depend on other pods: ports, pod affinity, spread and volumes.
//!
//! Classes of nodes know nothing of these, so such a pod is judged node by node.

mod neighbourhood;
mod outlook;
mod placing;
mod volumes;

use std::sync::Arc;

use berth_model::{NodeSpec, Presence, Shape};

pub use self::neighbourhood::Neighbourhood;
use self::outlook::{Objection, Outlook, Standing};
use self::volumes::Supplies;

/// How the pods in the cluster bear on the members of one group. It follows a plan as that is made.
#[derive(Clone, Default)]
pub struct Company {
    outlooks: Vec<Outlook>,
    supplies: Supplies,
}

impl Company {
    fn outlook(&self, member: &Shape) -> Option<&Outlook> {
        let mut same = self.outlooks.iter();
        same.find(|own| Arc::ptr_eq(&own.presence, &member.presence.0))
            .or_else(|| self.outlooks.iter().find(|own| own.is_of(member)))
    }

    fn judge(&self, member: &Shape, node: &NodeSpec) -> Result<Standing, Objection> {
        let outlook = self.outlook(member).expect("a company is asked only of its own members");
        outlook.judge(node, &self.supplies)
    }

    pub fn admits(&self, member: &Shape, node: &NodeSpec) -> bool {
        self.judge(member, node).is_ok()
    }

    /// Adds `pods` like this one to a node, or takes them away. Spread passes over those that are leaving.
    pub fn count(&mut self, pod: &Presence, node: &NodeSpec, pods: i64, is_leaving: bool) {
        self.outlooks.iter_mut().for_each(|own| own.count(pod, node, pods, is_leaving));
        if pods > 0 {
            self.supplies.take(pod, node);
        }
    }

    pub fn seat(&mut self, member: &Shape, node: &NodeSpec) {
        self.count(&member.presence, node, 1, false);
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
